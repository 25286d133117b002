/* The credit that bounds a stream, for one execution. An edge here is one edge and one reader.
 *
 * A block runs item i when its inputs have arrived and each of its edges has room. Items and
 * credits take any time to arrive. Each item is small or large, and W and B take several values.
 *
 *   a writer that waits for ever          an invalid end state
 *   an edge that holds too much           fails an assertion in `write`
 *
 * The environment chooses the graph, and can remove a rule; test_dataflow_models.py tries each.
 */
#define ITEMS 4
#define EDGES 4
#define LARGE 3
#define INFINITE 100

bool is_loop;
bool no_item_limit, no_byte_limit, no_credit_for_items, no_credit_for_bytes, no_credit_at_stop;
bool no_extra_item, no_extra_bytes;

byte W, B;

typedef Edge {
    bool is_back;
    chan items = [ITEMS] of { byte };
    chan credits = [ITEMS + 1] of { byte, byte };
    /* The writer's. */
    byte sent_bytes, last_bytes, credited, credited_bytes;
    /* The reader's. */
    byte used, used_bytes, told, told_bytes;
    bool has_stopped;
};
Edge edge[EDGES];

#define EXTRA_ITEM(e) (edge[e].is_back && !no_extra_item -> 1 : 0)
#define EXTRA_BYTES(e) (edge[e].is_back && !no_extra_bytes -> edge[e].last_bytes : 0)
#define ROOM(e) ((no_item_limit || i < edge[e].credited + W + EXTRA_ITEM(e)) && \
                 (no_byte_limit || edge[e].sent_bytes - EXTRA_BYTES(e) < edge[e].credited_bytes + B))
#define HAS(e) (len(edge[e].items) > 0)

/* Credit only adds room, so a writer that reads it only when it has none misses no case. */
inline wait_for_room(e) {
    do
    :: ROOM(e) -> break
    :: !ROOM(e) -> edge[e].credits ? edge[e].credited, edge[e].credited_bytes
    od
}

inline pick_size() {
    if
    :: size = 1
    :: size = LARGE
    fi
}

inline write(e) {
    if
    :: !edge[e].has_stopped ->
        assert(len(edge[e].items) < W + edge[e].is_back);
        assert(edge[e].sent_bytes - edge[e].used_bytes < B + edge[e].is_back * LARGE);
        edge[e].items ! size
    :: else
    fi;
    edge[e].sent_bytes = edge[e].sent_bytes + size;
    edge[e].last_bytes = (edge[e].is_back -> size : 0)
}

inline consume(e) {
    edge[e].items ? size;
    edge[e].used++;
    edge[e].used_bytes = edge[e].used_bytes + size;
    size = 0;
    if
    :: (!no_credit_for_items && edge[e].used - edge[e].told >= (W + 1) / 2) ||
       (!no_credit_for_bytes && edge[e].used_bytes - edge[e].told_bytes >= (B + 1) / 2) ->
        edge[e].told = edge[e].used;
        edge[e].told_bytes = edge[e].used_bytes;
        edge[e].credits ! edge[e].told, edge[e].told_bytes
    :: else
    fi
}

/* The diamond: a source feeds a join both directly and through a step, and a reader that leaves. */
proctype source() {
    byte i, size;
    do
    :: atomic {
        i < ITEMS -> wait_for_room(0); wait_for_room(1); wait_for_room(3);
        pick_size(); write(0); write(1); write(3); size = 0; i++
    }
    :: else -> break
    od
}

proctype middle() {
    byte i, size;
    do
    :: atomic { i < ITEMS && HAS(0) -> wait_for_room(2); consume(0); pick_size(); write(2); size = 0; i++ }
    :: i == ITEMS -> break
    od
}

proctype join() {
    byte size;
    do
    :: atomic { HAS(1) && HAS(2) -> consume(1); consume(2) }
    :: edge[1].used == ITEMS -> break
    od
}

proctype leaver() {
    byte size;
    atomic { HAS(3) -> consume(3) };
    atomic {
        edge[3].has_stopped = true;
        if
        :: !no_credit_at_stop -> edge[3].credits ! INFINITE, INFINITE
        :: else
        fi
    }
}

/* The loop: each of two steps reads what the other wrote in the last turn. Neither consumes that
 * item until it has room for this turn's, which is why a back edge holds one more. */
proctype turn(byte from; byte to) {
    byte i, size;
    do
    :: atomic {
        i < ITEMS && (i == 0 || HAS(from)) -> wait_for_room(to);
        if
        :: i > 0 -> consume(from)
        :: else
        fi;
        pick_size(); write(to); size = 0; i++
    }
    :: i == ITEMS -> break
    od
}

init {
    atomic {
        c_code {
            now.is_loop = getenv("LOOP") != 0;
            now.no_item_limit = getenv("NO_ITEM_LIMIT") != 0;
            now.no_byte_limit = getenv("NO_BYTE_LIMIT") != 0;
            now.no_credit_for_items = getenv("NO_CREDIT_FOR_ITEMS") != 0;
            now.no_credit_for_bytes = getenv("NO_CREDIT_FOR_BYTES") != 0;
            now.no_credit_at_stop = getenv("NO_CREDIT_AT_STOP") != 0;
            now.no_extra_item = getenv("NO_EXTRA_ITEM") != 0;
            now.no_extra_bytes = getenv("NO_EXTRA_BYTES") != 0;
        };
        if :: W = 1 :: W = 2 :: W = 3 fi;
        if :: B = 1 :: B = 3 :: B = 6 fi;
        if
        :: is_loop -> edge[0].is_back = true; edge[1].is_back = true; run turn(0, 1); run turn(1, 0)
        :: else -> run source(); run middle(); run join(); run leaver()
        fi
    }
}
