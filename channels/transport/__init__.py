"""How the values of an edge travel: through shared memory, over TCP, or between devices."""
