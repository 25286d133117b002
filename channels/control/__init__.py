"""The slow path between processes: authenticated connections, served by one background thread."""
