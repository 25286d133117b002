"""The control messages between a driver and each actor of a graph.

actor -> driver   [JOIN, party]                the reply is [WELCOME], with descriptors
actor -> driver   [FAILED, execution, report]  an error, ahead of the channels
actor -> driver   [QUIT, reason]               this actor can no longer serve the graph
driver -> actor   [ASK]                        answered by [ACTIVITY, text]
driver -> actor   [STOP, dead parties]         answered by closing the connection
"""

JOIN = "join"
WELCOME = "welcome"
FAILED = "failed"
QUIT = "quit"
ASK = "ask"
ACTIVITY = "activity"
STOP = "stop"
