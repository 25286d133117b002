/* Waiting on Python objects: probe each source with the GIL, wait without it, probe again. */
#include "../exec/actor_lock.h"

#include <math.h>

/* A signal may go to any thread, or come just before we sleep, so the thread that runs
 * Python's handlers also looks for one this often. */
#define SIGNAL_CHECK_NS 50000000u
#define FEW_SOURCES 4

unsigned long main_thread;

typedef struct {
    tw_condition conditions[2]; /* the source's own, and an interruption of its notifier */
    tw_subscriber subscriber;
    struct pollfd polled[2]; /* the source's own or its subscription, and a fast path's sockets */
    Arena *arena;
    Notifier *notifier;
} SourceRoom;

/* A wait set, and the objects pinned for it. */
typedef struct {
    tw_wait_set set;
    Arena **arenas;
    Notifier **notifiers;
    size_t arena_count;
    size_t room, used; /* a mailbox may gain peers during a wait, and then need more */
    void *allocated;
    FastPath *taken; /* whose sockets are the last descriptor */
    SourceRoom few[FEW_SOURCES];
} Waiting;

int check_arity(const char *name, Py_ssize_t count, Py_ssize_t least, Py_ssize_t most) {
    if (count >= least && count <= most) return 0;
    PyErr_Format(PyExc_TypeError, "%s() takes %zd to %zd arguments", name, least, most);
    return -1;
}

int parse_deadline(PyObject *timeout, uint64_t *deadline) {
    *deadline = TW_FOREVER;
    if (!timeout || timeout == Py_None) return 0;
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) return -1;
    if (isnan(seconds) || seconds <= 0)
        *deadline = 0;
    else if (seconds < 1e9)
        *deadline = tw_now_ns() + (uint64_t)(seconds * 1e9);
    return 0;
}

static int waiting_init(Waiting *self, PyObject *const *sources, Py_ssize_t source_count) {
    size_t count = 0;
    for (Py_ssize_t i = 0; i < source_count; i++)
        count += has_mailbox(sources[i]) ? mailbox_watch_count(sources[i]) : 1;
    char *room = (char *)self->few;
    self->allocated = NULL;
    if (count > FEW_SOURCES && !(room = self->allocated = PyMem_New(SourceRoom, count)))
        return PyErr_NoMemory(), -1;
    self->set = (tw_wait_set){.conditions = (tw_condition *)room};
    self->arenas = (Arena **)(self->set.conditions + 2 * count);
    self->notifiers = (Notifier **)(self->arenas + count);
    self->set.subscribers = (tw_subscriber *)(self->notifiers + count);
    self->set.polled = (struct pollfd *)(self->set.subscribers + count);
    self->arena_count = self->used = 0;
    self->room = count;
    return 0;
}

static void waiting_reset(Waiting *self) {
    for (size_t i = 0; i < self->set.subscriber_count; i++)
        notifier_unpin(self->notifiers[i], self->set.subscribers[i]);
    for (size_t i = 0; i < self->arena_count; i++) arena_unpin(self->arenas[i]);
    self->set.condition_count = self->set.subscriber_count = self->set.descriptor_count = 0;
    self->arena_count = self->used = 0;
}

static void waiting_end(Waiting *self) {
    waiting_reset(self);
    PyMem_Free(self->allocated);
}

static void add_watch(void *waiting, const Watch *watch) {
    Waiting *self = waiting;
    tw_wait_set *set = &self->set;
    if (++self->used > self->room) return;
    set->conditions[set->condition_count++] = watch->condition;
    arena_pin(self->arenas[self->arena_count++] = watch->arena);
    Notifier *notifier = arena_notifier(watch->arena);
    for (size_t i = 0; i < set->subscriber_count; i++)
        if (self->notifiers[i] == notifier) return;
    /* No Python code has run since the probe, so any later change interrupts the wait. */
    set->conditions[set->condition_count++] =
        (tw_condition){.counter = &notifier->interruptions, .target = notifier->interruptions + 1};
    self->notifiers[set->subscriber_count] = notifier;
    set->subscribers[set->subscriber_count++] = notifier_pin(notifier);
}

static int add_descriptor(Waiting *self, PyObject *source) {
    short events = POLLIN;
    if (PyTuple_Check(source) && !PyArg_ParseTuple(source, "Oh:wait", &source, &events)) return -1;
    int fd = PyObject_AsFileDescriptor(source);
    if (fd < 0) return -1;
    struct pollfd *polled = &self->set.polled[self->set.descriptor_count++];
    *polled = (struct pollfd){.fd = fd, .events = events};
    return poll(polled, 1, 0) > 0;
}

static Probe probe_for(PyObject *source) {
    if (Py_IS_TYPE(source, &RingReader_Type)) return reader_probe;
    if (Py_IS_TYPE(source, &RingWriter_Type)) return writer_probe;
    if (Py_IS_TYPE(source, &Entry_Type)) return entry_probe;
    return Py_IS_TYPE(source, &ResultTable_Type) ? result_table_probe : NULL;
}

static int add_source(Waiting *self, PyObject *source) {
    if (self->used >= self->room) return self->used++, 0;
    if (Py_IS_TYPE(source, &Latch_Type)) {
        self->used++;
        _Atomic uint32_t *is_set = &((Latch *)source)->is_set;
        self->set.conditions[self->set.condition_count++] = (tw_condition){.state = is_set};
        return (int)*is_set;
    }
    Probe probe = probe_for(source);
    if (!probe && has_mailbox(source)) return mailbox_probe(source, add_watch, self);
    if (!probe) return self->used++, add_descriptor(self, source);
    Watch watch;
    int ready = probe(source, &watch);
    if (!ready) add_watch(self, &watch);
    return ready;
}

/* The index of the first ready source. WAIT_TIMED_OUT means none, and a filled wait set. */
static Py_ssize_t probe_all(Waiting *self, PyObject *const *sources, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        int ready = add_source(self, sources[i]);
        if (ready) return ready < 0 ? WAIT_FAILED : i;
    }
    if (self->used <= self->room) return WAIT_TIMED_OUT;
    waiting_end(self);
    return waiting_init(self, sources, count) ? WAIT_FAILED : probe_all(self, sources, count);
}

static ActorLock *lock_to_lend(PyObject *const *sources, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++)
        if (Py_IS_TYPE(sources[i], &Entry_Type) || Py_IS_TYPE(sources[i], &ResultTable_Type) ||
            is_condition(sources[i]))
            return actor_lock_to_lend();
    return NULL;
}

/* A thread that waits for messages from other hosts reads them itself, if nobody else is doing so.
 * It has the sockets only while it is without the GIL, so no code of the user's can hold them up. */
static void take_sockets(Waiting *self) {
    self->taken = NULL;
    for (size_t i = 0; i < self->set.subscriber_count && !self->taken; i++) {
        FastPath *fast_path = self->notifiers[i]->fast_path;
        int fd = fast_path ? fast_path_take(fast_path) : -1;
        if (fd < 0) continue;
        self->taken = fast_path;
        self->set.polled[self->set.descriptor_count++] = (struct pollfd){fd, POLLIN, 0};
    }
}

static int give_back_sockets(Waiting *self, bool may_run_python) {
    if (!self->taken) return 0;
    bool has_input = self->set.polled[self->set.descriptor_count - 1].revents;
    return fast_path_give_back(self->taken, has_input, may_run_python);
}

static Py_ssize_t wait_for(PyObject *const *sources, Py_ssize_t count, uint64_t deadline,
                           bool may_linger) {
    Waiting waiting;
    if (waiting_init(&waiting, sources, count)) return WAIT_FAILED;
    Py_ssize_t found;
    bool woken = true, has_lent = false;
    while ((found = probe_all(&waiting, sources, count)) == WAIT_TIMED_OUT) {
        /* Even a caller that only polls lends the actor once, or its graph would never run. */
        ActorLock *lent = lock_to_lend(sources, count);
        bool may_end = !lent || has_lent;
        if (!deadline && may_end) break;
        uint64_t stop = deadline;
        bool takes_signals = PyThread_get_thread_ident() == main_thread;
        if (takes_signals || lent || deadline != TW_FOREVER) {
            uint64_t now = tw_now_ns();
            if (now >= deadline && may_end) break;
            if ((takes_signals || lent) && deadline > now + SIGNAL_CHECK_NS)
                stop = now + SIGNAL_CHECK_NS;
        }
        Executor *executor = running_executor;
        if (executor) executor_blocks(executor);
        if (lent) actor_lock_lend(lent), has_lent = true;
        take_sockets(&waiting);
        Py_BEGIN_ALLOW_THREADS
        woken = (woken && may_linger ? tw_wait : tw_sleep)(&waiting.set, stop);
        Py_END_ALLOW_THREADS
        /* Only a wait that neither Ctrl-C nor the clock can end may read a long message. */
        int failed = give_back_sockets(&waiting, stop == TW_FOREVER);
        if (executor) executor_wakes(executor);
        waiting_reset(&waiting);
        if (failed || (lent && actor_lock_take_back(lent)) ||
            (takes_signals && PyErr_CheckSignals())) {
            found = WAIT_FAILED;
            break;
        }
    }
    waiting_end(&waiting);
    return found;
}

/* When this returns a source, no Python code has run since it was found ready. */
Py_ssize_t wait_until(PyObject *const *sources, Py_ssize_t count, uint64_t deadline) {
    return wait_for(sources, count, deadline, true);
}

static int check_sources(PyObject *sources) {
    if (PyTuple_Check(sources)) return 0;
    PyErr_SetString(PyExc_TypeError, "sources must be a tuple");
    return -1;
}

PyObject *wait_for_any(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    uint64_t deadline;
    if (check_arity("wait", count, 1, 2) || check_sources(args[0]) ||
        parse_deadline(count > 1 ? args[1] : NULL, &deadline))
        return NULL;
    PyObject *const *sources = PySequence_Fast_ITEMS(args[0]);
    Py_ssize_t found = wait_until(sources, PyTuple_GET_SIZE(args[0]), deadline);
    if (found == WAIT_FAILED) return NULL;
    return found == WAIT_TIMED_OUT ? Py_NewRef(Py_None) : PyLong_FromSsize_t(found);
}

PyObject *sleep_for_any(PyObject *Py_UNUSED(module), PyObject *sources) {
    if (check_sources(sources)) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(sources);
    Py_ssize_t found = wait_for(PySequence_Fast_ITEMS(sources), count, TW_FOREVER, false);
    return found == WAIT_FAILED ? NULL : PyLong_FromSsize_t(found);
}

/* Lingers until `deadline`, or arms the sources if that is 0. Returns whether one is ready. */
static PyObject *prepare(PyObject *sources, uint64_t deadline) {
    Waiting waiting;
    if (check_sources(sources)) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(sources), found;
    if (waiting_init(&waiting, PySequence_Fast_ITEMS(sources), count)) return NULL;
    while ((found = probe_all(&waiting, PySequence_Fast_ITEMS(sources), count)) == WAIT_TIMED_OUT) {
        bool changed;
        if (deadline) {
            take_sockets(&waiting);
            Py_BEGIN_ALLOW_THREADS
            changed = tw_linger(&waiting.set, deadline);
            Py_END_ALLOW_THREADS
            give_back_sockets(&waiting, false);
        } else {
            changed = tw_arm(&waiting.set);
        }
        if (!changed) break;
        waiting_reset(&waiting);
    }
    waiting_end(&waiting);
    return found == WAIT_FAILED ? NULL : PyBool_FromLong(found != WAIT_TIMED_OUT);
}

PyObject *linger(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    uint64_t deadline;
    if (check_arity("linger", count, 2, 2) || parse_deadline(args[1], &deadline)) return NULL;
    return prepare(args[0], deadline ? deadline : 1);
}

PyObject *arm(PyObject *Py_UNUSED(module), PyObject *sources) { return prepare(sources, 0); }
