"""Rings and blocks in shared memory, between the processes of one host."""
