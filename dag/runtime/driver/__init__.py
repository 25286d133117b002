"""The driver's side of a running graph: launching it, submitting to it and supervising it."""
