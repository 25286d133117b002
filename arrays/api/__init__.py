"""What users call: NumPy's interface and its rules, on top of `plan` and `run`."""
