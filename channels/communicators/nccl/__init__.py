"""The communicator on NCCL, through CuPy's binding."""
