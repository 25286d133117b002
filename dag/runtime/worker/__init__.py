"""An actor's side of a running graph: joining it, and running its operations."""
