"""The communicator for arrays in host memory, on tensorwire's own transports."""
