"""Named collective groups."""
