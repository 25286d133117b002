"""Looking inside a graph: its plan, what it is doing now, and where its time has gone."""
