/* A ResultTable matches requests with replies: request n is message n on each of its writers, and
 * its reply is message n on each of its readers.
 *
 * L1  Numbering a request and publishing all of its messages is one call, which either does
 *     it all or does nothing.
 * L2  Consuming a reply and recording it in its Entry is one call.
 * L3  With neighbours, a request's first message lists its predecessors: for each neighbour that
 *     has unfinished requests, two uint64s, which are its id and how many it has committed.
 * L4  The result table does not keep entries alive, so dropping one needs no Python destructor.
 * L5  An entry from `begin` is pending until it is either submitted or abandoned, once. Any thread
 *     may commit it, even after the table has started to refuse new requests.
 *
 * Live entries that were submitted and not cancelled form one list, in the order of their numbers:
 *
 *   oldest ... | claimed or passed over | oldest_in_flight ... newest |
 *                                    horizon
 */
#ifndef TW_PY_RESULT_TABLE_H
#define TW_PY_RESULT_TABLE_H

#include "latencies.h"

typedef struct ResultTable ResultTable;

typedef enum { ENTRY_NEW, ENTRY_PENDING, ENTRY_SUBMITTED, ENTRY_ABANDONED, ENTRY_MARKER } EntryState;

typedef struct Entry {
    PyObject_HEAD
    ResultTable *table;
    EntryState state;
    Link pending;
    unsigned long thread; /* the one that began it */
    PyObject *messages;   /* while pending, for others to commit */
    PyObject *weak_references;
    struct Entry *older, *newer;
    uint64_t number;
    PyObject *replies; /* a list, until the result is set */
    PyObject *failure, *outcome;
    bool claimed, is_awaited;
    bool is_exempt;    /* from the table's holds */
    bool is_cancelled; /* it has left the list, and counts as if it had been dropped */
} Entry;

/* Of a request that is not complete, whether or not its entry is alive. */
typedef struct {
    uint64_t began_ns, arrived_ns;
    Outcome outcome;
} Timing;

struct ResultTable {
    PyObject_HEAD
    PyObject *writers, *readers;
    PyObject *neighbours; /* a list of the result tables whose requests keep an order with ours */
    uint64_t id;          /* unique in the process */
    Link pending;
    Entry *newest;
    Entry **awaited; /* by reader: the oldest entry that lacks its reply */
    Entry *oldest_in_flight;
    uint64_t submitted, completed;
    Latencies *latencies;
    Timing *timings; /* that of request n is at n % timing_room */
    uint64_t timing_room;
    uint64_t horizon; /* one past the newest entry that was claimed */
    Py_ssize_t in_flight, passed_over, in_flight_limit, holds;
    bool holds_exempt; /* exempt entries wait for the holds too */
    bool refuses, closed;
};

static inline RingWriter *writer_at(ResultTable *self, Py_ssize_t i) {
    return (RingWriter *)PyTuple_GET_ITEM(self->writers, i);
}

static inline RingReader *reader_at(ResultTable *self, Py_ssize_t i) {
    return (RingReader *)PyTuple_GET_ITEM(self->readers, i);
}

/* NULL unless that request has been submitted, and is not complete. */
static inline Timing *timing_of(ResultTable *self, uint64_t number) {
    bool is_running = number >= self->completed && number < self->submitted;
    return is_running ? &self->timings[number & (self->timing_room - 1)] : NULL;
}

static inline Arena *result_table_home(ResultTable *self) { return writer_at(self, 0)->arena; }

static inline bool result_table_is_closed(ResultTable *self) {
    return self->closed || result_table_home(self)->left;
}

/* result_table.c. May run Python code, but leaves `completed` up to date. */
void result_table_drain(ResultTable *table);
int result_table_probe_reply(ResultTable *table, uint64_t number, Watch *watch);

/* entry.c */
Entry *entry_new(ResultTable *table);
void entry_append(Entry *entry);
void entry_abandon(Entry *entry);
Entry *entry_new_marker(ResultTable *table);

#endif
