"""Communicators: the interface, and those that come with tensorwire."""
