"""Runs scripts: the driver's graphs and devices, and the interpreter and store in each actor."""
