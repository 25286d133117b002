"""One member's part in a collective of a graph. `call.py` says how it goes."""
