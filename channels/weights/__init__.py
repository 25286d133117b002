"""WeightChannel, which moves the newest version of a model between differently sharded processes.

Each writer's part of a version is a *segment* in shared memory, and so is each copy that a reader
fetches for its host. The creator's *coordinator* only keeps the list of segments. It sends each
process the part of that list that concerns its host, called the *board*.
"""
