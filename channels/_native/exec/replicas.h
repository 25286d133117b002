/* Replicated steps. The steps that run on one replica together are one party of the plan, a *pool*.
 * Each of its *members* is a process with a mailbox of its own, and has a *lane* to each process that
 * it talks to. Lanes come and go while the graph runs.
 *
 *   chooser --route--> other writers --values--> member --results--> readers
 *      |  '--------------values------------------^  |
 *      |  ^---------------ANSWERED------------------|
 *      '--ASSIGNED--> driver <--------DONE----------'
 *
 * A *call* is a member's share of an execution: all of it, or one item. It is an Activation there.
 * Its *route* names the member and a ticket, and travels through the graph as any value does.
 *
 * P1  One block, or the driver, chooses for a pool. It holds calls back while each member has
 *     `limit` unanswered, and a value leaves its writer only once the route is known.
 * P2  Each chooser numbers its tickets for a member from 1. So the first envelope of a call can be
 *     told from one that comes after its end, whoever sends it, and no call runs twice.
 * P3  The driver hears of every call, and is not done with the execution until the call is DONE. It
 *     passes on cancels and notices, to the calls that it hears of later too.
 * P4  A member says DONE only when nothing that the call has sent can be lost with its process. So
 *     a death fails the calls that are not DONE, and no others.
 * P5  Members that take single items send no end and get no credit. The chooser does both for them,
 *     on a *window*: an edge to the same ports that has no items.
 */
#ifndef TW_PY_REPLICAS_H
#define TW_PY_REPLICAS_H

#include "../py/core.h"

#define NOBODY UINT32_MAX
/* A ticket has its chooser's party above these. */
#define TICKET_BITS 40
#define ROUTE_BYTES 12

/* It follows each envelope on a link that has a replica at either end. A ticket, or 0. */
typedef struct {
    uint64_t to, from;
} Address;

typedef struct {
    uint64_t ticket;
    uint32_t party; /* NOBODY if the pool has no member */
} Route;

typedef struct {
    uint64_t ticket;
    uint32_t member, pool;
} Assignment;

enum { ANSWER_FREES = 1, ANSWER_ENDS = 2 };

typedef struct {
    uint32_t party;
    Py_ssize_t limit; /* 0 is none */
    bool is_keyed, is_awaited, is_chosen_here;
    int members, turn;
    Link waiting; /* blocks, by priority and then by age */
} Pool;

/* What is known of a peer that is a member. */
typedef struct {
    uint32_t pool; /* 0 for any other peer */
    uint64_t seed; /* for rendezvous hashing */
    bool is_enabled;
    uint64_t tickets;
    Py_ssize_t unanswered, open; /* of the calls that this party has given it */
    Py_ssize_t undone;           /* in the driver, of all its calls */
} Membership;

typedef struct {
    char *at;
    size_t start, end, room;
} Bytes;

/* Peers that share a bit only make a call ask for a receipt that it does not need. */
static inline uint64_t recipient_bit(int peer) { return (uint64_t)(peer > 0) << (peer & 63); }

/* For P4. */
typedef struct {
    Bytes asked, later; /* the calls that wait for this peer's next echo, and for the one after */
    bool may_lose;
    int owed;        /* echoes */
    uint64_t due_at; /* the count of messages that must have been taken first */
    bool hears_of_ends;
} Receipts;

typedef struct {
    Assignment assignment;
    uint64_t item;
    bool is_done; /* before the driver heard of it */
} OpenCall;

typedef struct {
    /* In the driver. */
    OpenCall *calls;
    int count, room;
    PyObject *notices; /* (pool, bytes) */
    PyObject *inputs;  /* while it is held back */
    Link link;
    Route *routes; /* by pool */
    /* On a replica. */
    uint64_t item, recipients;
    bool is_answered;
} CallState;

typedef enum { NO_REPLICA, TAKES_EXECUTIONS, TAKES_ITEMS } Role;

typedef struct {
    uint32_t party, pool;
    Role role;
    Pool *pools;
    int pool_count, lane_carriers;
    /* In the driver. */
    bool chooses, is_tended;
    Link held_back;
    uint64_t exchanges;
    PyObject *unstaged; /* (activation, edge, message) of large inputs that have their routes */
    PyObject *lost;     /* (activation, pool, item, the member or an error), each with a pin */
    PyObject *unsent;   /* messages with references, for Python to withdraw */
    /* On a replica. */
    PyObject *next_tickets, *departed; /* by chooser */
    PyObject *early; /* (chooser, bits) of the answers that were due before their lanes came */
} Replication;

#endif
