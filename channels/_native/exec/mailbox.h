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
 *     comes for it later is dropped.
 * M5  In the driver no Python code runs between taking an envelope and acting on it, so its calls
 *     are atomic against threads and Ctrl-C. What they drop is freed at their end.
 */
#ifndef TW_PY_MAILBOX_H
#define TW_PY_MAILBOX_H

#include "executor.h"
#include "latencies.h"

#define NEVER UINT64_MAX

typedef enum {
    ENVELOPE_VALUE,  /* with the message */
    ENVELOPE_BESIDE, /* the message is the next on the edge's ring */
    ENVELOPE_END,    /* `index` is the count of items */
    ENVELOPE_ERROR,  /* in the place of item `index`, with the report */
    ENVELOPE_CREDIT, /* for the items before `index`, and for `weight` bytes in all */
    ENVELOPE_CANCEL,
    ENVELOPE_DONE,
    ENVELOPE_NOTICE, /* with bytes for the peer's Python side */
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

typedef struct {
    char *at;
    size_t start, end, room;
} Bytes;

typedef struct {
    PyObject
        *writer; /* a RingWriter, a function that returns whether it took some bytes, or NULL */
    RingReader *reader;
    Bytes unsent, unparsed;
    bool has_blocks, is_awaited;
    bool is_watched; /* Python knows that its function has left something unsent */
} Peer;

typedef enum { EDGE_LOCAL, EDGE_IN, EDGE_OUT } Direction;

typedef struct {
    Direction direction;
    int channel, block, first_credit;
    Numbers peers, taps;
    bool is_stream, is_back_edge, inlines, announces;
    /* A RingReader or RingWriter, a function that sends a message and returns its size, or NULL. */
    PyObject *carrier;
    PyObject *on_arrival; /* replaces each message that comes on the ring, or NULL */
    PyObject *queue; /* out: staged messages. In: (activation, index, weight) of those to come */
    uint64_t count, bytes, queued_sum, queued_peak;
    uint64_t dropped; /* came when their execution was over */
} Edge;

typedef struct {
    int edge, port, offset;
} Tap;

enum { PORT_ITEMS, PORT_SINGLE, PORT_HELD };

typedef struct {
    int mode, wanted; /* -1 unless it is a guard */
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
};

typedef struct {
    int first_action, last_action, first_port, last_port, flags;
    Numbers edges, leaders, lags, followers;
    PyObject *blank; /* its slots */
    uint64_t lookahead; /* if it is batched: how many calls of one activation may wait. Else 0 */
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
    uint64_t room, cursor, top, arrived, end, mutables;
    PyObject *failure; /* in the place of item `end` */
    bool is_closed, is_complete;
} PortState;

typedef struct {
    uint64_t index, bytes;
} Credit;

typedef struct {
    uint64_t bytes, last_index, last_weight;
    bool has_ended, is_full;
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
    BlockState *blocks;
    PortState *ports;
    EdgeState *edges;
    Credit *credits;
    uint64_t arrived_ns; /* these three are for the driver's Latencies */
    Py_ssize_t timed_missing;
    bool is_timed;
    uint64_t *freed; /* by tap: the bytes that its port is done with */
    PyObject *watchers, *owner, *failure;
    bool is_live, is_submitted, is_abandoned, is_cancelled, has_failed;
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
int peer_post(Mailbox *mailbox, int peer, Envelope envelope, const void *bytes);
PyObject *edge_stage(Edge *edge, PyObject *message);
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
int activation_find(Mailbox *mailbox, uint64_t number, short priority, Activation **found);
int activation_changed(Activation *activation);
int activation_unpin(Activation *activation);
int activation_cancel(Activation *activation);

/* blocks.c */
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
