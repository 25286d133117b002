"""The driver's side of an unordered graph, whose executions overtake each other."""
