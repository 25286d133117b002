"""The communicator on torch's Gloo."""
