"""Which accelerator this process has."""
