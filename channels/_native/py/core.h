/* The Python interface of the core; _core.pyi documents each call.
 *
 * The GIL is the only lock. A call that releases it pins the arena and the notifier it uses, and
 * closing either one is put off until the last pin is gone. Between a state check and the
 * change that relies on it, no Python code may run: that is what makes each call atomic
 * against other threads and against Ctrl-C.
 */
#ifndef TW_PY_CORE_H
#define TW_PY_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "../shm/clock.h"
#include "../shm/pool.h"
#include "../shm/ring.h"

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* A frame this large gets a block of its own, which readers lease. */
#define LEASE_MIN_BYTES (64 << 10)

/* A message is bytes (header.frames is 0), or a list of frames with this payload:
 *
 *   | FrameEntry x frames | the bytes of each frame that has no block, in order |
 */
typedef struct {
    uint64_t bytes;
    uint64_t block;
} FrameEntry;

#define SLOT_TRACKED 1u /* the message was a subclass of list, and arrives as one */

/* Lists of live objects, for the fork hooks. */
typedef struct Link {
    struct Link *previous, *next;
} Link;

#define LINK_OWNER(link, type) ((type *)((char *)(link) - offsetof(type, link)))

static inline void link_insert(Link *list, Link *link) {
    *link = (Link){list->previous, list};
    list->previous->next = link;
    list->previous = link;
}

static inline void link_remove(Link *link) {
    if (!link->next) return;
    link->previous->next = link->next;
    link->next->previous = link->previous;
    *link = (Link){NULL, NULL};
}

#define KEPT_SUBSCRIPTIONS 4

typedef struct FastPath FastPath;

typedef struct {
    PyObject_HEAD
    Link link;
    int fd;
    int watched; /* what a sleeper subscribes to: `fd`, or an epoll that has it and others */
    bool closed;
    size_t pins;
    _Atomic uint64_t interruptions;
    int subscriptions[KEPT_SUBSCRIPTIONS];
    int subscription_count;
    FastPath *fast_path; /* or NULL; it clears this before it goes */
} Notifier;

typedef struct {
    PyObject_HEAD
    _Atomic uint32_t is_set;
} Latch;

typedef struct {
    char *address;
    uint64_t offset, bytes;
} Mapping;

typedef struct {
    PyObject_HEAD
    Link link;
    tw_arena view;
    tw_pool pool;
    PyObject *notifiers; /* by member: a Notifier, or None for one we never signal */
    PyObject *admit;
    Mapping *mappings; /* idle mappings, by block number */
    size_t mapping_slots;
    bool *opened; /* by ring: whether this member has made its end */
    size_t pins, leases;
    uint64_t generation;
    bool left, swept;
} Arena;

typedef struct {
    PyObject_HEAD
    Arena *arena;
    tw_end end;
    Notifier *alarm; /* signalled when `alarm_reader` blocks the writer */
    uint32_t alarm_reader;
    uint64_t byte_budget;
    uint64_t sent_bytes;
    uint64_t *sent_before; /* by slot: sent_bytes before that message */
    uint64_t budget_floor;
    char takes_loans; /* whether it sends a lent block itself, in place of a copy */
    char is_relayed;  /* whether its last reader is the relay of its notifier's fast path */
} RingWriter;

typedef struct {
    PyObject_HEAD
    Arena *arena;
    tw_end end;
    PyTypeObject *tracked_type;
    PyObject *unread; /* a list of the messages that were put back, the next one last */
    uint64_t received_bytes;
    uint64_t arrived; /* no message before this one is still to come */
    uint64_t queued_sum, queued_peak;
    bool holds_slots; /* the cursor moves only at `release` */
} RingReader;

typedef struct Executor Executor;

/* What a source that is not ready is waiting for. */
typedef struct {
    tw_condition condition;
    Arena *arena;
} Watch;

/* Returns 1 if the source is ready, 0 after filling `watch`, and -1 on error. */
typedef int (*Probe)(PyObject *source, Watch *watch);

extern PyTypeObject Arena_Type, Notifier_Type, Entry_Type, Latch_Type, Lease_Type, ResultTable_Type,
    Subscription_Type, PreparedMessage_Type, RingReader_Type, RingWriter_Type, Span_Type;
extern PyObject *RingClosed, *ResultTableFull;

/* exec/action.c */
extern PyTypeObject Action_Type;
extern PyTypeObject Call_Type, CallQueue_Type, CallList_Type;
PyObject *reading(PyObject *module, PyObject *args);
PyObject *writing(PyObject *module, PyObject *args);
PyObject *calling(PyObject *module, PyObject *args);
PyObject *taking(PyObject *module, PyObject *args);
PyObject *putting(PyObject *module, PyObject *args);

/* exec/mailbox.c. A Mailbox, or an instance of a direct subclass of Condition, is a source that
 * needs many watches. */
extern PyTypeObject Mailbox_Type, Activation_Type, Condition_Type;
typedef void (*AddWatch)(void *waiting, const Watch *watch);
size_t mailbox_watch_count(PyObject *source);
int mailbox_probe(PyObject *source, AddWatch add, void *waiting);
int mailbox_add_constants(PyObject *module);

/* exec/execution.c. An instance of any subclass is such a source too. */
extern PyTypeObject ExecutionBase_Type;

static inline bool is_condition(PyObject *source) {
    PyTypeObject *type = Py_TYPE(source);
    return type->tp_flags & Py_TPFLAGS_HEAPTYPE &&
           (type->tp_base == &Condition_Type || PyType_IsSubtype(type, &ExecutionBase_Type));
}

static inline bool has_mailbox(PyObject *source) {
    return Py_IS_TYPE(source, &Mailbox_Type) || is_condition(source);
}

/* plain.c */
PyObject *dump_plain(PyObject *module, PyObject *value);
PyObject *load_plain(PyObject *message);

/* notifier.c */
void notifier_signal(PyObject *notifier_or_none);
void notifier_interrupt(Notifier *notifier);
tw_subscriber notifier_pin(Notifier *notifier);
void notifier_unpin(Notifier *notifier, tw_subscriber subscriber);
void notifiers_drop_after_fork(void);

/* fast_path.c */
extern PyTypeObject FastPath_Type, Window_Type;
/* Returns whether it has taken all that was in the relay's rings. */
bool fast_path_send(FastPath *path);
/* Returns a descriptor for the caller to wait on in the relay's place, or -1. */
int fast_path_take(FastPath *path);
/* Reads first, if the descriptor was ready. Fails only if it may run Python code. */
int fast_path_give_back(FastPath *path, bool has_input, bool may_run_python);

/* descriptor.c */
extern PyTypeObject Descriptor_Type;
void descriptors_drop_after_fork(void);
PyObject *call_memfd_create(PyObject *module, PyObject *args);
PyObject *call_pidfd_open(PyObject *module, PyObject *args);

/* arena.c */
Notifier *arena_notifier(const Arena *arena);
void arena_notify_member(Arena *arena, uint32_t member);
tw_ring *arena_find_ring(Arena *arena, Py_ssize_t index);
int arena_open_end(Arena *arena, Py_ssize_t index);
bool arena_is_inherited(const Arena *arena);
void arena_pin(Arena *arena);
void arena_unpin(Arena *arena);
void arena_finish(Arena *arena);
uint32_t arena_allocate(Arena *arena, uint64_t bytes, uint64_t *to_follow);
PyObject *raise_closed(void);
PyObject *create_arena(PyObject *module, PyObject *args);
void arenas_uncache_mappings(void);
void arenas_count_fork(void);
void arenas_drop_after_fork(void);

/* mapping.c */
/* Fetches a block's first bytes from the writer's core while the caller fetches its record. */
void mapping_prefetch(const Arena *arena, uint32_t number, uint64_t bytes);
int mapping_take(Arena *arena, uint32_t number, Mapping *mapping);
int mapping_private(Arena *arena, uint32_t number, Mapping *mapping);
void mapping_return(Arena *arena, uint32_t number, Mapping mapping);
void mapping_drop(Mapping mapping);
void mappings_clear(Arena *arena);

/* lease.c */
PyObject *receive_block(Arena *arena, uint32_t number, uint64_t bytes);
PyObject *lend_block(Arena *arena, PyObject *size);
bool is_loan(const Arena *arena, const Py_buffer *frame);
int unwrap_loans(const Arena *arena, PyObject *message);
void mark_kept_loans(const Arena *arena, PyObject *message);
uint32_t take_loan(Arena *arena, const Py_buffer *frame);
void leases_before_fork(void);
void leases_after_fork(bool in_child);

/* span.c */
PyObject *span_of(PyObject *module, PyObject *exporter);
PyObject *span_in(PyObject *owner, void *address, Py_ssize_t bytes);
PyObject *span_at(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *copy_to(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *copy_parts(PyObject *module, PyObject *arguments);
PyObject *copy_arrays(PyObject *module, PyObject *arrays);

/* prepared_message.c */
PyObject *prepared_stage(RingWriter *writer, PyObject *message);
PyObject *prepared_stage_buffers(RingWriter *writer, const Py_buffer *frames, Py_ssize_t count,
                                 tw_slot_header header);
int prepared_check(RingWriter *writer, PyObject *staged);
uint64_t prepared_bytes(PyObject *staged);
uint64_t prepared_fill_slot(RingWriter *writer, PyObject *staged, tw_slot *slot);

/* writer.c */
bool writer_is_closed(const RingWriter *writer);
int writer_probe(PyObject *writer, Watch *watch);
void writer_publish(RingWriter *writer, PyObject *staged);
void writer_wake_readers(RingWriter *writer);
PyObject *writer_send(RingWriter *writer, PyObject *message, uint64_t deadline);

/* reader.c */
PyObject *unfetched_finalizer(PyObject *module, PyObject *report);
int reader_probe(PyObject *reader, Watch *watch);
PyObject *reader_receive(RingReader *reader, uint64_t deadline);
PyObject *reader_take(RingReader *reader, tw_slot *slot);

/* reduce.c */
#define MAX_PARTS 1024
typedef void (*Kernel)(char *out, const char *const *parts, size_t part_count, size_t bytes);
PyObject *native_reducer(PyObject *module, PyObject *name);
Kernel kernel_of(PyObject *reducer); /* NULL unless it came from native_reducer */
int reduce_buffers(Kernel kernel, const Py_buffer *out, const Py_buffer *parts, size_t count);

/* rounds.c */
extern PyTypeObject Rounds_Type;

/* exec/result_table.c */
PyObject *take_exception(bool with_traceback);
int result_table_probe(PyObject *table, Watch *watch);

/* exec/entry.c */
int entry_probe(PyObject *entry, Watch *watch);

/* exec/latencies.c and exec/usage.c */
extern PyTypeObject Latencies_Type, ThreadUsage_Type;

/* exec/executor.c */
extern PyTypeObject Executor_Type;
extern _Thread_local Executor *running_executor;
void executor_blocks(Executor *executor);
void executor_wakes(Executor *executor);
void executors_detach_after_fork(void);

/* wait.c */
#define WAIT_TIMED_OUT (-1)
#define WAIT_FAILED (-2)
extern unsigned long main_thread;
int parse_deadline(PyObject *timeout, uint64_t *deadline);
int check_arity(const char *name, Py_ssize_t count, Py_ssize_t least, Py_ssize_t most);
Py_ssize_t wait_until(PyObject *const *sources, Py_ssize_t count, uint64_t deadline);
PyObject *wait_for_any(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *sleep_for_any(PyObject *module, PyObject *sources);
PyObject *linger(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *arm(PyObject *module, PyObject *sources);

#endif
