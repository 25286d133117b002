"""Edges that keep tensors on an accelerator, by a communicator or by CUDA IPC."""
