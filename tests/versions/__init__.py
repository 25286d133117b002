"""A short suite on each Python, with the oldest to the newest Ray, torch and NumPy."""
