"""The accelerator of this process, and the edges that keep tensors on it."""
