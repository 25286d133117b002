/* A Mailbox is one party's end of an unordered graph. It sorts what arrives by execution, keeps
 * count of credit, and knows which steps are ready.
 *
 *   peer ==envelopes==> edge --tap--> port --> block --> edge ==envelopes==> peer
 *                                       ^------tap-------'
 *
 * Two parties talk in envelopes, which are a stream of bytes on one ring each way. A small value
 * follows its envelope there. Any other goes on its edge's own ring, in the order of the envelopes.
 *
 * An Activation is one execution's state in one party. Its ports are addressed by item index, so
 * items may come in any order and from several edges, and one that a branch skips is never sent.
 *
 * M1  Sending never waits: what a ring has no room for is kept. Receiving empties the rings. So no
 *     execution holds up another, and credit alone bounds the memory.
 * M2  Item i of a stream is made only while, for each reader, i is within `max_items` of its
 *     credit, and less than `max_bytes` is uncredited. A reader gives credit at half of either, so
 *     a writer that has reached a limit is sure to hear. A back edge may hold one item more.
 * M3  A local reader gets the object itself, which its writer may change and whose size is unknown.
 *     So such an item must be used up before the next is made.
 * M4  Every actor that has blocks hears of every execution, and says DONE once for each. Whatever
 *     comes for it later is dropped. A replica hears only of its calls: see replicas.h.
 * M5  In the driver no Python code runs between taking an envelope and acting on it, so its calls
 *     are atomic against threads and Ctrl-C. What they drop is freed at their end.
 */
#ifndef TW_PY_MAILBOX_H
#define TW_PY_MAILBOX_H

#include "executor.h"
#include "latencies.h"
#include "replicas.h"

#define NEVER UINT64_MAX

typedef enum {
    ENVELOPE_VALUE,  /* with the message */
    ENVELOPE_BESIDE, /* the message is the next on the edge's ring */
    ENVELOPE_END,    /* `index` is the count of items */
    ENVELOPE_ERROR,  /* in the place of item `index`, with the report */
    ENVELOPE_HELLO,  /* tells a window's reader where to send credit */
    ENVELOPE_CREDIT, /* for the items before `index`, and for `weight` bytes in all */
    ENVELOPE_CANCEL,
    ENVELOPE_DONE,
    ENVELOPE_NOTICE, /* with bytes for the peer's Python side */
    ENVELOPE_ASSIGNED, /* to the driver, with an Assignment */
    ENVELOPE_ANSWERED, /* to the chooser. `index` has the ANSWER bits */
    ENVELOPE_PING,
    ENVELOPE_ECHO, /* all that came before the ping has been received */
    ENVELOPE_OVER, /* from the driver: every party is done with the execution */
} EnvelopeKind;

typedef struct {
    uint64_t execution : 48;
    int64_t priority : 16; /* in each, as any may be the first of its execution to arrive */
    uint64_t index, weight;
    uint32_t channel : 24, kind : 8;
    uint32_t length; /* of the bytes that follow */
} Envelope;

#define MAX_INLINE_BYTES (TW_INLINE_BYTES - (int)sizeof(Envelope))

typedef struct {
    int count, *at;
} Numbers;

/* How one edge's messages travel, to all of its peers or on one lane. */
typedef struct {
    Link link; /* in `backlogged` or `awaiting`, while its queue is not empty */
    int edge;
    int peer; /* of a lane, or of an edge that comes in */
    bool inlines, announces;
    /* A RingReader or RingWriter, a function that sends a message and returns its size, or NULL. */
    PyObject *end;
    PyObject *pack;       /* a lane's, which takes the place of the action's */
    PyObject *on_arrival; /* replaces each message that comes on the ring, or NULL */
    PyObject *queue; /* out: staged messages. In: (activation, index, weight) of those to come */
} Carrier;

typedef struct {
    uint32_t party; /* NOBODY once it has been detached */
    PyObject
        *writer; /* a RingWriter, a function that returns whether it took some bytes, or NULL */
    RingReader *reader;
    Bytes unsent, unparsed;
    bool has_blocks, is_awaited;
    bool is_watched; /* Python knows that its function has left something unsent */
    Carrier *carriers; /* by edge, if it is attached by a lane. Those with no queue are unused */
    uint64_t expected, taken; /* messages that come beside their envelopes */
    Membership member;
    Receipts receipts;
} Peer;

typedef enum { EDGE_LOCAL, EDGE_IN, EDGE_OUT } Direction;

typedef struct {
    Direction direction;
    int channel, block, first_credit;
    Numbers peers, taps;
    bool is_stream, is_back_edge;
    Carrier carrier;
    /* If it has lanes: the party at the other end. That is a pool, or this party is a replica. */
    int far_party;
    bool is_routed; /* the far party is a pool */
    bool is_window; /* it carries only an end and credit, for items that replicas send (P5) */
    int route_port; /* of its block, if it goes to a pool */
    int route_of;   /* in the driver: the pool whose route it carries, or -1 */
    uint64_t count, bytes, queued_sum, queued_peak;
    uint64_t dropped; /* came when their execution was over */
} Edge;

typedef struct {
    int edge, port, offset;
} Tap;

#define WANTS_ROUTE 2
enum { PORT_ITEMS, PORT_SINGLE, PORT_HELD };

typedef struct {
    int mode, wanted; /* -1 unless it is a guard, or WANTS_ROUTE */
    int block;        /* -1 in the driver */
    Numbers taps;
} Port;

enum { LAG_SAME_ITEM, LAG_PREVIOUS_ITEM, LAG_END };
enum {
    BLOCK_BRIEF = 1,    /* runs ahead of others, and what is to be sent waits for it */
    BLOCK_EXPANDS = 2,  /* keeps its input until an action says EXHAUSTED */
    BLOCK_PASSIVE = 4,  /* never runs: Python reads its port */
    BLOCK_NOTIFIES = 8, /* its end is an event */
    BLOCK_ONCE = 16,    /* has one item */
    BLOCK_CHOOSES = 256, /* has no actions: it gives a route. Its last port may have a key */
    BLOCK_ANSWERS = 512, /* on a replica, its first item answers the call */
    BLOCK_ROUTES = 1024, /* sends a value to a replica */
};

typedef struct {
    int first_action, last_action, first_port, last_port, flags;
    Numbers edges, leaders, lags, followers;
    PyObject *blank; /* its slots */
    uint64_t lookahead; /* if it is batched: how many calls of one activation may wait. Else 0 */
    int pool;        /* that it chooses for */
} Block;

/* What an action may say to cut its block's run short. */
enum { VERDICT_NONE, VERDICT_SUSPENDED, VERDICT_EXHAUSTED, VERDICT_ENDED, VERDICT_STOPPED };

typedef struct {
    PyObject *value; /* NULL once taken */
    uint64_t weight;
    int tap;
    bool is_there, is_message, is_mutable;
} Token;

typedef struct {
    Token *tokens, first; /* item i is at i % room */
    uint64_t room, cursor, top, arrived, end, mutables, largest;
    PyObject *failure; /* in the place of item `end` */
    bool is_closed, is_complete;
} PortState;

typedef struct {
    uint64_t index, bytes;
} Credit;

typedef struct {
    uint64_t bytes, last_index, last_weight;
    bool has_ended, is_full;
    bool has_begun; /* something has been sent, or has come from `writer` */
    Route writer;
} EdgeState;

typedef enum { BLOCK_IDLE, BLOCK_QUEUED, BLOCK_RUNNING, BLOCK_SUSPENDED, BLOCK_FINISHED } Phase;

typedef struct {
    Link link;
    struct Activation *activation;
    uint64_t index, limit, ready_ns;
    uint64_t taken, calls; /* if batched: the items from `index` on that it has passed, and kept */
    PyObject *failure; /* in the place of item `limit` */
    PyObject *memo;
    Phase phase;
    bool is_complete;
} BlockState;

typedef struct Activation {
    PyObject_HEAD
    struct Mailbox *mailbox;
    uint64_t number, began_ns, changes;
    Py_ssize_t pins;    /* it leaves the table with the last */
    Py_ssize_t missing; /* in the driver: ports that are not complete, and awaited DONEs */
    Py_ssize_t full_edges;
    short priority;
    uint64_t key; /* in the table: its number, or on a replica its call's ticket */
    CallState call;
    BlockState *blocks;
    PortState *ports;
    EdgeState *edges;
    Credit *credits;
    uint64_t arrived_ns; /* these four are for the driver's Latencies */
    Py_ssize_t timed_missing;
    Outcome outcome;
    bool is_timed;
    uint64_t *freed; /* by tap: the bytes that its port is done with */
    PyObject *watchers, *owner, *failure;
    bool is_live, is_submitted, is_abandoned, is_cancelled, has_failed;
    bool never_pauses; /* credit is given for each item as it comes */
    bool is_answered; /* in the driver: live only for actors that its result does not wait for */
} Activation;

typedef struct Mailbox {
    PyObject_HEAD
    Notifier *notifier;
    Notifier *alarm; /* the driver's, signalled when something is left unsent. NULL in an actor */
    Executor *executor;
    PyObject *actions;
    Peer *peers;
    Edge *edges;
    Tap *taps;
    Port *ports;
    Block *blocks;
    int *edge_of; /* by channel */
    int peer_count, edge_count, tap_count, port_count, block_count, channel_count, credit_count;
    uint64_t max_items, max_bytes;
    PyObject *table;    /* the live activations, by number */
    PyObject *unseen;   /* the numbers under `submitted` of which an actor has not heard */
    Activation *latest; /* the last that was looked up, while it is live */
    uint64_t submitted, completed, changes, held_below, now_ns;
    Py_ssize_t max_running, max_live, max_active, full, answered, holds;
    Py_ssize_t queued_edges, awaited_edges;
    Py_ssize_t backlogs; /* the rings for which the driver had something left, at the last look */
    Link backlogged, awaiting; /* the carriers that those two count */
    Replication replication;
    Link brief, ready, held;
    Link gathering; /* the batched blocks that are ready */
    Link *cut_ins;  /* the local readers of a batch's results, while it gives them */
    uint64_t ahead; /* of the current block's index, while it takes a call */
    bool has_batches;
    PyObject *latencies; /* in the driver: a tuple, as _core.pyi describes */
    uint64_t arrived_ns; /* when the message that is being received was published, or 0 */
    BlockState *current;
    int verdict;
    PyObject *events, *garbage, *trash, *tracked;
    bool is_dirty, is_closed, has_cut_in, holds_exempt;
} Mailbox;

static inline Token *port_token(const PortState *port, uint64_t index) {
    return &port->tokens[index & (port->room - 1)];
}

static inline Token *port_head(const PortState *port) {
    Token *token = port_token(port, port->cursor);
    return token->is_there ? token : NULL;
}

static inline Token *port_ahead(const PortState *port, uint64_t ahead) {
    Token *token = port_token(port, port->cursor + ahead);
    return ahead < port->room && token->is_there ? token : NULL;
}

static inline int block_number(const BlockState *state) {
    return (int)(state - state->activation->blocks);
}

static inline bool mailbox_has_events(const Mailbox *self) {
    return PyList_GET_SIZE(self->events) || PyList_GET_SIZE(self->garbage);
}

/* Functions that return int give -1 with an exception. */

/* mailbox.c */
int check_number(Py_ssize_t number, int count);
int mailbox_publish(Mailbox *mailbox);
/* Gives True, or False if there is no room. `staged` is a tuple from `Mailbox.stage`. */
PyObject *mailbox_commit(Mailbox *mailbox, Activation *activation, PyObject *staged, bool is_exempt);
int mailbox_append(PyObject *list, PyObject *stolen);
void mailbox_drop(Mailbox *mailbox, PyObject *stolen, bool is_users);
void mailbox_empty_trash(Mailbox *mailbox);

/* mailbox_layout.c */
PyObject *mailbox_new(PyTypeObject *type, PyObject *args, PyObject *keywords);
void mailbox_clear_layout(Mailbox *mailbox);
void mailbox_free_layout(Mailbox *mailbox);

/* envelopes.c */
int bytes_add(Bytes *bytes, const void *data, size_t length);
/* To a peer of -1 it sends nothing. */
int peer_post(Mailbox *mailbox, int peer, Envelope envelope, Address address, const void *bytes);
int post_on_edge(Activation *activation, int edge, Envelope envelope, PyObject *bytes);
bool goes_inline(const Carrier *carrier, PyObject *message);
PyObject *carrier_stage(Carrier *carrier, PyObject *message);
int carrier_abandon(Mailbox *mailbox, Carrier *carrier, PyObject *error);
int edge_send(Activation *activation, int edge, uint64_t index, PyObject *staged);
int edge_end(Activation *activation, int edge, uint64_t index, PyObject *failure);
int mailbox_flush(Mailbox *mailbox);
int mailbox_receive(Mailbox *mailbox);

/* ports.c */
bool is_mutable(const Mailbox *mailbox, PyObject *value);
int edge_deliver(Activation *activation, int edge, uint64_t index, PyObject *value,
                 uint64_t weight);
int edge_deliver_end(Activation *activation, int edge, uint64_t index, PyObject *failure);
int edge_give_credit(Activation *activation, int edge, bool for_all);
bool edge_has_room(const Activation *activation, int edge, uint64_t index);
bool edge_is_wanted(const Activation *activation, int edge, uint64_t index);
int port_advance(Activation *activation, int port);
int port_close(Activation *activation, int port);

/* activation.c */
Activation *activation_new(Mailbox *mailbox);
int activation_enter(Activation *activation, uint64_t number);
/* `first` describes the execution if it is new here. With NULL, a replica makes none. */
int activation_find(Mailbox *mailbox, uint64_t key, const Envelope *first, Activation **found);
int activation_changed(Activation *activation);
int activation_unpin(Activation *activation);
int activation_cancel(Activation *activation);

/* lanes.c */
int peer_of(const Mailbox *mailbox, uint32_t party);
Carrier *edge_carrier(const Activation *activation, int edge, Route *route);
void lane_clear(Mailbox *mailbox, Peer *peer);
PyObject *Mailbox_attach_lane(Mailbox *mailbox, PyObject *args);
PyObject *Mailbox_detach(Mailbox *mailbox, PyObject *args);
PyObject *Mailbox_ticket_on(Mailbox *mailbox, PyObject *edge);
PyObject *Mailbox_deliver(Mailbox *mailbox, PyObject *args);

/* choosing.c */
int pools_lay_out(Mailbox *mailbox, PyObject *pools);
uint64_t pool_capacity(const Mailbox *mailbox, int pool);
bool block_route(const Activation *activation, int port, Route *route);
int block_choose(BlockState *state);
int inputs_hold(Activation *activation, PyObject *staged);
int inputs_drop(Activation *activation);
int inputs_send_large(Mailbox *mailbox);
int pools_assign(Mailbox *mailbox);
int take_answer(Mailbox *mailbox, int peer, uint64_t bits);
PyObject *Mailbox_enable(Mailbox *mailbox, PyObject *members);
PyObject *Mailbox_loads(Mailbox *mailbox, PyObject *none);

/* assignments.c */
int call_assigned(Mailbox *mailbox, Envelope envelope, Assignment assignment);
int call_done(Activation *activation, int peer, uint64_t ticket);
int calls_cancel(Activation *activation);
int calls_lose(Mailbox *mailbox, uint32_t member);
int call_lose(Activation *activation, int pool, uint64_t item, PyObject *why);
PyObject *Activation_tell_pool(Activation *activation, PyObject *args);
PyObject *Activation_calls(Activation *activation, PyObject *none);
PyObject *Mailbox_is_idle(Mailbox *mailbox, PyObject *member);

/* replica.c */
int call_is_new(Mailbox *mailbox, uint64_t ticket, PyObject *key);
int call_begin(Activation *activation, uint64_t item);
int call_announce(Activation *activation);
int call_answer(Activation *activation, bool is_over);
int calls_answer_early(Mailbox *mailbox);

/* receipts.c */
int call_end(Activation *activation);
int calls_settle(Mailbox *mailbox);
int take_echo(Mailbox *mailbox, int peer);
int receipts_close(Mailbox *mailbox, Receipts *receipts);
int peer_echo(Mailbox *mailbox, int peer);

/* blocks.c */
int block_finish_item(BlockState *state);
typedef enum { WAIT, RUN, SKIP, END, FAIL, UNCHOSEN, CLOSE } Outlook;
typedef struct {
    PyObject *failure;
    char cause; /* of a wait: 'p' for a port, 'b' for a block, or 'e' for an edge */
    int number;
} Why;
Outlook block_examine(const BlockState *state, Why *why);
void block_wake(BlockState *state, bool goes_first);
int block_finish(BlockState *state, Outlook how, PyObject *failure);
int block_stop(BlockState *state, uint64_t limit, PyObject *failure);
int block_resume(BlockState *state, int position, PyObject *action, PyObject *slots, uint64_t ns);
BlockState *mailbox_next_ready(Mailbox *mailbox);
int mailbox_dispatch(Mailbox *mailbox);
void mailbox_release_held(Mailbox *mailbox);
PyObject *Mailbox_dispatch_before(Mailbox *mailbox, PyObject *rank);
PyObject *Mailbox_rank(Mailbox *mailbox, void *closure);

/* batches.c */
PyObject *Mailbox_batch(Mailbox *mailbox, PyObject *args);
PyObject *Mailbox_run_batch(Mailbox *mailbox, PyObject *args);
PyObject *Mailbox_is_receiving(Mailbox *mailbox, void *closure);
PyObject *Activation_limit(Activation *activation, PyObject *block);

#endif
