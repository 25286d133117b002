"""Launches a Plan, runs it on the actors, and supervises it. Reaches Ray only through `Cluster`."""
