"""The control messages between a driver and each actor of a graph.

actor -> driver   [JOIN, party]                the reply is [WELCOME], with descriptors
actor -> driver   [READY]                      its communicators are built, if it has any
actor -> driver   [BROKEN, report]             a communicator failed, so the graph must stop
actor -> driver   [CUT_OFF, parties, why]      it has lost its connection with them
actor -> driver   [FAILED, execution, report]  an error, ahead of the channels
                  [..., key, block, item]      the same in an unordered graph, which says where
actor -> driver   [LEFT, execution, key, block]  that block has stopped reading its stream
actor -> driver   [EXITING, step]              the step asked for its actor to end
actor -> driver   [WAKE]                       a call must bring the main thread to a step
actor -> driver   [CRASHED, traceback]         the actor's scheduler cannot serve this graph
actor -> driver   [HAS_TORCH_PEERS]            it is in a torch.distributed group
actor -> driver   [USES_NCCL]                  it has built an NCCL communicator
actor -> driver   [ABORTED, calls]             that has aborted them; for a lane, both end in True
driver -> actor   [FLUSH]                      answered by [FLUSHED], once its GPU has finished the
                                               NCCL calls that it has made so far
actor -> driver   [DRAINING]                   at STOP: some are unfinished, so ABORTED may follow
driver -> actor   [CANCEL, executions]         their steps that have not begun are to be skipped
driver -> actor   [GONE, member, why, is dead]  a replica has left the graph
driver -> actor   [ASK, number, *question]     answered by [ANSWER, number, body]
driver -> actor   [STOP, dead, suspected]      answered at once by [FINAL_COUNTERS, body as for
                                               RECORD], and once no step is running by [STOPPED,
                                               whether it has sent references]

    question                 body
    [TIME]                   [monotonic ns]
    [STATUS, with stacks,    [monotonic ns, its counters, stack, [other activity, seconds],
     executions]              in an unordered graph its mailbox, with the state of those executions]
    [RECORD, most events]    [monotonic ns, its counters, the events until now, its mailbox]
    [HOLD, below]            [monotonic ns]: no step of the executions under that number begins
    [IS_STILL, below]        [monotonic ns, whether they are held and none of their steps runs]

In an unordered graph the driver answers through the mailbox, in order with the executions:

    [CLOSE, execution, whether it answers a LEFT or a FAILED, blocks]
    [ABORT, execution, the blocks that go on, those of them that stop at the item, item, report]
    [MEMBERS, number, the replicas that take calls]    answered there by [number, process]
    [GONE, member]    to its choosers, so that no execution submitted later is given to it

A key is the execution's number, or on a replica its call's ticket. A replica is named by its
member's id, wherever another actor is named by its party.

A suspected actor is a party, a pid and its namespace: its connection from another host was reset,
as it also is when a process dies with messages unread, and only its neighbours can tell which. The
driver repeats STOP with any later deaths, and then closes the connection. An actor that has joined
never closes first, so a connection that the driver loses is a death. An actor on another host
gets its descriptors from that host's leader, and its connection is among them.
"""

JOIN = "join"
WELCOME = "welcome"
READY = "ready"
BROKEN = "broken"
CUT_OFF = "cut off"
FAILED = "failed"
EXITING = "exiting"
WAKE = "wake"
CRASHED = "crashed"
HAS_TORCH_PEERS = "has torch peers"
USES_NCCL = "uses nccl"
ABORTED = "aborted"
FLUSH = "flush"
FLUSHED = "flushed"
DRAINING = "draining"
CANCEL = "cancel"
LEFT = "left"
CLOSE = "close"
ABORT = "abort"
GONE = "gone"
MEMBERS = "members"
HOLD = "hold"
IS_STILL = "is still"
ASK = "ask"
ANSWER = "answer"
TIME = "time"
STATUS = "status"
RECORD = "record"
FINAL_COUNTERS = "final counters"
STOP = "stop"
STOPPED = "stopped"
