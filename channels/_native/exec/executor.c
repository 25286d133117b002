/* An Executor calls a fixed list of actions, and keeps count of them in a file that another process
 * can read even while this one is paused or holds the GIL. The file is an array of uint64:
 *
 *   | Header | OpStats of action 0 | OpStats of action 1 | ...
 *
 * Only the running thread writes it. A reader may see one action's update half made.
 * While it records, each action also leaves an Event in private memory.
 *
 * With an ActorLock, each action has a mode, which says whether it runs under that lock.
 */
#include "executor.h"

#include <fcntl.h>
#include <sys/mman.h>

/* A longer run gains little by leaving the driver's core, and would crowd those on the others. */
#define BRIEF_RUN_NS 25000u

/* What else the actor has done since the first run began. */
typedef struct {
    uint64_t graphs_ns; /* the steps of other graphs */
    uint64_t behind_ns; /* their waits for other actors, in which they keep the thread */
    uint64_t calls_ns;
} Others;

typedef struct {
    uint64_t token;         /* tells this file from another with the same path */
    uint64_t finished;      /* whole runs */
    uint64_t first_ns;      /* when the first began */
    uint64_t current;       /* 1 + the action in progress, or 0 between runs */
    uint64_t since_ns;      /* when that began */
    uint64_t waiting_since; /* not 0 while it is blocked in a wait of the core */
    uint64_t waited_ns;     /* in its waits that have ended */
    uint64_t is_queued;     /* not 0 while the action waits for the ActorLock */
    uint64_t execution, item; /* of the action in progress, or the last */
    uint64_t progress_ns;     /* when a step of an unordered execution's own scope began or ended */
    Others others, latest_others; /* until the last run ended, and until the last `read` */
} Header;

enum {
    UNLOCKED = 'u',
    LOCKED = 'l',
    STEP = 's',         /* locked, after those who wait for the lock have had it */
    COMMUNICATES = 'c', /* locked until the executor is closed, as it may never return */
};

typedef struct {
    uint64_t count, ns, waited_ns;
    uint64_t bytes, queued_sum, queued_peak; /* of its reader, if it has one */
} OpStats;

typedef struct {
    uint64_t run, action, start_ns, end_ns, waited_ns, woken_ns, item;
} Event;

struct Executor {
    PyObject_HEAD
    Link link;
    Header *header;
    size_t bytes;
    PyObject *readers; /* by action: a RingReader, or None */
    uint64_t began_ns, woken_ns;
    Event *events;
    size_t event_count, event_room, event_limit;
    ActorLock *lock;
    ThreadUsage *thread;
    Usage own;
    Others earlier; /* from before the first run */
    PyObject *modes; /* bytes, by action */
    PyObject *rooms; /* by action: (a later action, what that needs room in) for each of its writes */
    PyObject *on_state, *on_error;
    PyObject *state;      /* the last that `on_state` was given */
    PyObject *step_error; /* from `fail_step` */
    unsigned long holder; /* the thread, while this executor has the lock */
    Executor *outer;      /* that this thread was running before `executor_enter` */
    bool is_own_graph, is_closed;
};

_Thread_local Executor *running_executor;
static Link mapped = {&mapped, &mapped};

void executor_blocks(Executor *self) { self->header->waiting_since = tw_now_ns(); }

void executor_wakes(Executor *self) {
    self->woken_ns = tw_now_ns();
    self->header->waited_ns += self->woken_ns - self->header->waiting_since;
    self->header->waiting_since = 0;
}

static void add_event(Executor *self, Event event) {
    if (self->event_count == self->event_room) {
        size_t room = self->event_room ? 2 * self->event_room : 1024;
        Event *events = PyMem_Realloc(self->events, room * sizeof(Event));
        if (!events) {
            self->event_limit = self->event_count;
            return;
        }
        self->events = events;
        self->event_room = room;
    }
    self->events[self->event_count++] = event;
}

/* Whatever a step waits for, it has the actor meanwhile. */
static uint64_t wait_in(const Executor *self, Py_ssize_t action, uint64_t ns, uint64_t waited_ns) {
    bool is_step = self->modes && PyBytes_AS_STRING(self->modes)[action] == STEP;
    return is_step ? 0 : Py_MIN(waited_ns, ns);
}

static void add_usage(Usage *usage, uint64_t ns, uint64_t wait_ns) {
    usage->work_ns += ns - wait_ns;
    usage->wait_ns += wait_ns;
}

static void count_usage(Executor *self, Py_ssize_t action, uint64_t now) {
    uint64_t ns = now - self->header->since_ns;
    uint64_t wait_ns = wait_in(self, action, ns, self->header->waited_ns);
    add_usage(&self->own, ns, wait_ns);
    add_usage(&self->thread->usage, ns, wait_ns);
    if (self->lock) add_usage(&self->lock->usage, ns, wait_ns);
}

/* Without a lock, the graphs of other threads run at the same time, and hold up nothing. */
static Others ended_others(const Executor *self, uint64_t now) {
    const Usage *thread = &self->thread->usage, *lock = self->lock ? &self->lock->usage : NULL;
    return (Others){
        (lock ? lock : thread)->work_ns - self->own.work_ns + usage_other_ns(thread, now),
        thread->wait_ns - self->own.wait_ns, lock ? usage_other_ns(lock, now) : 0};
}

/* With the actions that are in progress. */
static Others all_others(const Executor *self, uint64_t now) {
    Others others = ended_others(self, now);
    for (Link *link = mapped.next; link != &mapped; link = link->next) {
        const Executor *other = LINK_OWNER(link, Executor);
        const Header *header = other->header;
        bool has_our_thread = other->thread == self->thread;
        if (other == self || !header->current || header->is_queued || now < header->since_ns ||
            !(has_our_thread || (self->lock && other->lock == self->lock)))
            continue;
        uint64_t ns = now - header->since_ns, since = header->waiting_since;
        uint64_t waited_ns = header->waited_ns + (since && now > since ? now - since : 0);
        uint64_t wait_ns = wait_in(other, (Py_ssize_t)header->current - 1, ns, waited_ns);
        others.graphs_ns += ns - wait_ns;
        others.behind_ns += has_our_thread ? wait_ns : 0;
    }
    return others;
}

static Others others_since(Others now, Others then) {
    return (Others){now.graphs_ns - Py_MIN(now.graphs_ns, then.graphs_ns),
                    now.behind_ns - Py_MIN(now.behind_ns, then.behind_ns),
                    now.calls_ns - Py_MIN(now.calls_ns, then.calls_ns)};
}

static void begin_run(Executor *self) {
    Header *header = self->header;
    header->since_ns = tw_now_ns();
    if (header->first_ns) return;
    header->first_ns = header->since_ns;
    self->earlier = all_others(self, header->since_ns);
}

static void end_run(Executor *self) {
    self->header->current = 0;
    self->header->others = others_since(ended_others(self, self->header->since_ns), self->earlier);
}

static void count_action(Executor *self, Py_ssize_t action, uint64_t elsewhere_ns, bool is_done) {
    Header *header = self->header;
    uint64_t now = tw_now_ns();
    count_usage(self, action, now);
    header->since_ns -= elsewhere_ns;
    OpStats *op_stats = (OpStats *)(header + 1) + action;
    op_stats->count += is_done;
    op_stats->ns += now - header->since_ns;
    op_stats->waited_ns += header->waited_ns;
    PyObject *source = PyList_GET_ITEM(self->readers, action);
    if (source != Py_None) {
        const RingReader *reader = (RingReader *)source;
        op_stats->bytes = reader->received_bytes;
        op_stats->queued_sum = reader->queued_sum;
        op_stats->queued_peak = reader->queued_peak;
    }
    if (self->event_count < self->event_limit)
        add_event(self, (Event){header->execution, (uint64_t)action, header->since_ns, now,
                                header->waited_ns, self->woken_ns, header->item});
    header->since_ns = now;
    header->waited_ns = 0;
}

static void unlock(Executor *self) {
    if (self->holder) actor_lock_release(self->lock, self->holder);
    self->holder = 0;
}

static int discard(PyObject *result) { return result ? (Py_DECREF(result), 0) : -1; }

/* `close` lets go of the callback, perhaps on another thread while it runs. */
static int call_back(PyObject **member, PyObject *arguments) {
    PyObject *callback = Py_XNewRef(*member);
    int failed = !arguments || (callback && discard(PyObject_Call(callback, arguments, NULL)));
    Py_XDECREF(callback);
    Py_XDECREF(arguments);
    return -failed;
}

static int follow_state(Executor *self) {
    PyObject *state = self->lock->state;
    if (state == self->state || !state || state == Py_None || self->is_closed) return 0;
    Py_INCREF(state);
    Py_XSETREF(self->state, Py_NewRef(state));
    return call_back(&self->on_state, Py_BuildValue("(N)", state));
}

/* So that no write waits for a slow reader while the actor is locked. */
static int wait_for_room(Executor *self, PyObject *rooms) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rooms); i++) {
        PyObject *pair = PyTuple_GET_ITEM(rooms, i), *room = PyTuple_GET_ITEM(pair, 1);
        Py_ssize_t write = PyLong_AsSsize_t(PyTuple_GET_ITEM(pair, 0));
        self->header->current = (uint64_t)write + 1;
        if (Py_IS_TYPE(room, &RingWriter_Type) ? wait_until(&room, 1, TW_FOREVER) == WAIT_FAILED
                                               : discard(PyObject_CallNoArgs(room)))
            return -1;
        if (self->header->waited_ns) count_action(self, write, 0, false);
    }
    return 0;
}

static int lock(Executor *self) {
    if (self->is_closed) return raise_closed(), -1;
    if (self->holder) return 0;
    bool waits = self->lock->inner.owner || (self->lock->outer.owner && !self->is_own_graph);
    self->header->is_queued = waits;
    int failed = actor_lock_acquire(self->lock, self->is_own_graph, &self->is_closed);
    self->header->is_queued = 0;
    if (failed) return -1;
    self->holder = PyThread_get_thread_ident();
    if (self->is_closed) return raise_closed(), -1;
    if (waits) self->header->since_ns = tw_now_ns(); /* that time was not the action's */
    return follow_state(self);
}

static int call_action(Executor *self, Py_ssize_t action, PyObject *call, PyObject *argument) {
    int failed = discard(PyObject_CallOneArg(call, argument));
    PyObject *error = self->step_error;
    self->step_error = NULL;
    if (error && !failed)
        failed = call_back(&self->on_error, Py_BuildValue("OnO", argument, action, error));
    Py_XDECREF(error);
    return failed;
}

static int run_guarded(Executor *self, Py_ssize_t action, PyObject *call, PyObject *argument) {
    if (self->is_closed) return raise_closed(), -1;
    char mode = PyBytes_AS_STRING(self->modes)[action];
    PyObject *rooms = Py_NewRef(PyTuple_GET_ITEM(self->rooms, action));
    if (mode == UNLOCKED || mode == STEP || PyTuple_GET_SIZE(rooms)) unlock(self);
    int failed = wait_for_room(self, rooms);
    Py_DECREF(rooms);
    if (failed) return -1;
    self->header->current = (uint64_t)action + 1;
    if (mode == UNLOCKED ? follow_state(self) : lock(self)) return -1;
    return call_action(self, action, call, argument);
}

int executor_enter(Executor *self, Py_ssize_t action, uint64_t execution, uint64_t item) {
    Header *header = self->header;
    header->current = (uint64_t)action + 1;
    header->execution = execution;
    header->item = item;
    begin_run(self);
    uint64_t began = header->since_ns;
    self->outer = running_executor;
    running_executor = self;
    if (self->is_closed) return raise_closed(), -1;
    if (self->lock && lock(self)) return -1;
    return self->header->since_ns != began;
}

int executor_perform(Executor *self, Py_ssize_t action, PyObject *call, PyObject *slots) {
    if (self->is_closed) return raise_closed(), -1;
    self->header->current = (uint64_t)action + 1;
    return self->lock && lock(self) ? -1 : call_action(self, action, call, slots);
}

void executor_count(Executor *self, Py_ssize_t action, uint64_t elsewhere_ns, bool is_done) {
    count_action(self, action, elsewhere_ns, is_done);
}

void executor_move(Executor *self, uint64_t execution, uint64_t item) {
    self->header->execution = execution;
    self->header->item = item;
}

uint64_t executor_leave(Executor *self) {
    unlock(self);
    running_executor = self->outer;
    end_run(self);
    return self->header->since_ns;
}

void executor_note_progress(Executor *self) { self->header->progress_ns = self->header->since_ns; }

void executor_note_finished(Executor *self) { self->header->finished++; }

Py_ssize_t executor_action_count(const Executor *self) { return PyList_GET_SIZE(self->readers); }

static PyObject *run(Executor *self, PyObject *actions, PyObject *argument) {
    if (!PyTuple_Check(actions) || PyTuple_GET_SIZE(actions) != PyList_GET_SIZE(self->readers))
        return PyErr_Format(PyExc_ValueError, "run() takes a tuple of the actions");
    Executor *outer = running_executor;
    running_executor = self;
    begin_run(self);
    self->began_ns = self->header->since_ns;
    self->header->execution = self->header->finished;
    int failed = 0;
    for (Py_ssize_t action = 0; !failed && action < PyTuple_GET_SIZE(actions); action++) {
        PyObject *call = PyTuple_GET_ITEM(actions, action);
        self->header->current = (uint64_t)action + 1;
        failed = self->lock ? run_guarded(self, action, call, argument)
                            : discard(PyObject_CallOneArg(call, argument));
        if (!failed) count_action(self, action, 0, true);
    }
    unlock(self);
    running_executor = outer;
    if (failed) return NULL;
    self->header->finished++;
    end_run(self);
    Py_RETURN_NONE;
}

static char current_mode(Executor *self) {
    uint64_t current = self->header->current;
    return self->holder && current ? PyBytes_AS_STRING(self->modes)[current - 1] : UNLOCKED;
}

PyObject *fail_step(PyObject *Py_UNUSED(module), PyObject *error) {
    Executor *self = running_executor;
    if (!self || current_mode(self) != STEP) Py_RETURN_FALSE;
    if (!self->step_error) self->step_error = Py_NewRef(error);
    Py_RETURN_TRUE;
}

static bool are_rooms(PyObject *rooms, Py_ssize_t actions) {
    for (Py_ssize_t i = 0; PyTuple_Check(rooms) && i < PyTuple_GET_SIZE(rooms); i++) {
        PyObject *pair = PyTuple_GET_ITEM(rooms, i), *room;
        Py_ssize_t write;
        if (!PyTuple_Check(pair) || !PyArg_ParseTuple(pair, "nO", &write, &room)) return false;
        if (!PyLong_Check(PyTuple_GET_ITEM(pair, 0)) || write < 0 || write >= actions) return false;
    }
    return PyTuple_Check(rooms);
}

static PyObject *Executor_guard(Executor *self, PyObject *args) {
    PyObject *lock, *modes, *rooms, *on_state, *on_error;
    int is_own_graph;
    if (!PyArg_ParseTuple(args, "O!pSO!OO:guard", &ActorLock_Type, &lock, &is_own_graph, &modes,
                          &PyTuple_Type, &rooms, &on_state, &on_error))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(self->readers);
    bool fits = !self->lock && !self->is_closed && !self->header->first_ns &&
                PyBytes_GET_SIZE(modes) == count &&
                PyTuple_GET_SIZE(rooms) == count;
    for (Py_ssize_t i = 0; fits && i < count; i++) fits = are_rooms(PyTuple_GET_ITEM(rooms, i), count);
    if (!fits) return PyErr_Format(PyExc_ValueError, "guard() comes first, and covers each action");
    self->lock = (ActorLock *)Py_NewRef(lock);
    self->is_own_graph = is_own_graph;
    self->modes = Py_NewRef(modes);
    self->rooms = Py_NewRef(rooms);
    self->on_state = Py_NewRef(on_state);
    self->on_error = Py_NewRef(on_error);
    Py_RETURN_NONE;
}

static PyObject *Executor_run_on(Executor *self, PyObject *thread) {
    if (!Py_IS_TYPE(thread, &ThreadUsage_Type) || self->header->first_ns)
        return PyErr_Format(PyExc_ValueError, "run_on() comes first, and takes a ThreadUsage");
    Py_SETREF(self->thread, (ThreadUsage *)Py_NewRef(thread));
    Py_RETURN_NONE;
}

static PyObject *Executor_unlock(Executor *self, PyObject *Py_UNUSED(none)) {
    unlock(self);
    Py_RETURN_NONE;
}

static PyObject *Executor_run_aside(Executor *self, PyObject *args) {
    Py_ssize_t action;
    PyObject *call;
    unsigned long long execution = self->header->execution, item = self->header->item;
    if (!PyArg_ParseTuple(args, "nO|KK:run_aside", &action, &call, &execution, &item)) return NULL;
    if (action < 0 || action >= executor_action_count(self)) return PyErr_BadArgument(), NULL;
    bool has_entered = executor_enter(self, action, execution, item) >= 0;
    PyObject *result = has_entered ? PyObject_CallNoArgs(call) : NULL;
    Py_CLEAR(self->step_error);
    executor_leave(self);
    return result;
}

static PyObject *Executor_run(Executor *self, PyObject *const *args, Py_ssize_t count) {
    return check_arity("run", count, 2, 2) ? NULL : run(self, args[0], args[1]);
}

/* Returns whether the run was short, or -1. */
static int run_next(Executor *self, RingReader *clock, PyObject *actions, PyObject *blank) {
    if (clock->arena->left) return raise_closed(), -1;
    int cpu = atomic_load_explicit(&clock->end.ring->writer_cpu, memory_order_relaxed) - 1;
    PyObject *slots = PyList_GetSlice(blank, 0, PY_SSIZE_T_MAX);
    PyObject *result = slots ? run(self, actions, slots) : NULL;
    Py_XDECREF(slots);
    if (!result) return -1;
    Py_DECREF(result);
    uint64_t now = self->header->since_ns, took = now - self->began_ns;
    if (tw_should_step_aside(took < BRIEF_RUN_NS ? cpu : -1, now)) {
        Py_BEGIN_ALLOW_THREADS
        tw_step_aside(cpu);
        Py_END_ALLOW_THREADS
    }
    return took < SHORT_RUN_NS;
}

static PyObject *Executor_run_next(Executor *self, PyObject *args) {
    PyObject *actions, *blank;
    RingReader *clock;
    if (!PyArg_ParseTuple(args, "O!OO!:run_next", &RingReader_Type, &clock, &actions, &PyList_Type,
                          &blank))
        return NULL;
    return run_next(self, clock, actions, blank) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *Executor_serve(Executor *self, PyObject *args) {
    PyObject *sources[2], *actions, *blank;
    RingReader *clock;
    if (!PyArg_ParseTuple(args, "O!O!O!OO!:serve", &Latch_Type, &sources[0], &RingReader_Type,
                          &sources[1], &RingReader_Type, &clock, &actions, &PyList_Type, &blank))
        return NULL;
    for (int run = 0, was_short = 1; run < RUNS_PER_CALL && was_short; run++) {
        Py_ssize_t ready = wait_until(sources, 2, TW_FOREVER);
        if (ready != 1) return ready == WAIT_FAILED ? NULL : Py_NewRef(Py_False);
        PyObject *tick = reader_receive(clock, TW_FOREVER);
        if (!tick) return NULL;
        Py_DECREF(tick);
        if ((was_short = run_next(self, clock, actions, blank)) < 0) return NULL;
    }
    Py_RETURN_TRUE;
}

static PyObject *Executor_read(Executor *self, PyObject *Py_UNUSED(none)) {
    if (self->header->first_ns)
        self->header->latest_others = others_since(all_others(self, tw_now_ns()), self->earlier);
    return PyBytes_FromStringAndSize((char *)self->header, (Py_ssize_t)self->bytes);
}

static PyObject *Executor_record(Executor *self, PyObject *argument) {
    size_t limit = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return NULL;
    Py_ssize_t bytes = (Py_ssize_t)(self->event_count * sizeof(Event));
    PyObject *recorded = PyBytes_FromStringAndSize((char *)self->events, bytes);
    PyMem_Free(self->events);
    self->events = NULL;
    self->event_count = self->event_room = 0;
    self->event_limit = limit;
    return recorded;
}

/* Puts private memory with the same contents in the file's place. */
static void detach(Executor *self) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    Header *copy = mmap(NULL, self->bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (copy == MAP_FAILED) return;
    memcpy(copy, self->header, self->bytes);
    munmap(self->header, self->bytes);
    self->header = copy;
    link_remove(&self->link);
}

void executors_detach_after_fork(void) {
    actor_lock_forget_after_fork();
    for (Link *link = mapped.next, *next; link != &mapped; link = next) {
        next = link->next;
        detach(LINK_OWNER(link, Executor));
    }
}

static PyObject *Executor_close(Executor *self, PyObject *Py_UNUSED(none)) {
    self->is_closed = true;
    if (current_mode(self) == COMMUNICATES) unlock(self);
    Py_CLEAR(self->rooms);
    Py_CLEAR(self->on_state);
    Py_CLEAR(self->on_error);
    Py_CLEAR(self->state);
    if (self->link.next) detach(self);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(self->readers); i++)
        PyList_SetItem(self->readers, i, Py_NewRef(Py_None));
    Py_RETURN_NONE;
}

static PyObject *Executor_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd;
    unsigned long long token;
    PyObject *readers;
    if (!PyArg_ParseTuple(args, "iKO!:Executor", &fd, &token, &PyList_Type, &readers)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(readers); i++)
        if (PyList_GET_ITEM(readers, i) != Py_None &&
            !Py_IS_TYPE(PyList_GET_ITEM(readers, i), &RingReader_Type))
            return PyErr_Format(PyExc_TypeError, "a reader must be a RingReader or None");
    size_t bytes = sizeof(Header) + (size_t)PyList_GET_SIZE(readers) * sizeof(OpStats);
    /* Reserved now, so that running out of memory is an error and not SIGBUS. */
    if ((errno = posix_fallocate(fd, 0, (off_t)bytes))) return PyErr_SetFromErrno(PyExc_OSError);
    Executor *self = (Executor *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    if (!(self->readers = PyList_GetSlice(readers, 0, PY_SSIZE_T_MAX)) ||
        !(self->thread = (ThreadUsage *)PyObject_CallNoArgs((PyObject *)&ThreadUsage_Type)))
        return Py_DECREF(self), NULL;
    Header *header = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (header == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError), Py_DECREF(self), NULL;
    self->header = header;
    self->bytes = bytes;
    header->token = token;
    link_insert(&mapped, &self->link);
    return (PyObject *)self;
}

static void Executor_dealloc(Executor *self) {
    link_remove(&self->link);
    if (self->header) munmap(self->header, self->bytes);
    PyMem_Free(self->events);
    Py_XDECREF(self->readers);
    Py_XDECREF(self->lock);
    Py_XDECREF(self->thread);
    Py_XDECREF(self->modes);
    Py_XDECREF(self->rooms);
    Py_XDECREF(self->on_state);
    Py_XDECREF(self->on_error);
    Py_XDECREF(self->state);
    Py_XDECREF(self->step_error);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Executor_current(Executor *self, void *Py_UNUSED(closure)) {
    uint64_t current = self->header->current;
    return current ? PyLong_FromUnsignedLongLong(current - 1) : Py_NewRef(Py_None);
}

static PyObject *Executor_is_running(Executor *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(running_executor == self);
}

static PyMethodDef Executor_methods[] = {
    {"run", METHOD(Executor_run), METH_FASTCALL, NULL},
    {"run_next", METHOD(Executor_run_next), METH_VARARGS, NULL},
    {"run_aside", METHOD(Executor_run_aside), METH_VARARGS, NULL},
    {"serve", METHOD(Executor_serve), METH_VARARGS, NULL},
    {"guard", METHOD(Executor_guard), METH_VARARGS, NULL},
    {"run_on", METHOD(Executor_run_on), METH_O, NULL},
    {"unlock", METHOD(Executor_unlock), METH_NOARGS, NULL},
    {"read", METHOD(Executor_read), METH_NOARGS, NULL},
    {"record", METHOD(Executor_record), METH_O, NULL},
    {"close", METHOD(Executor_close), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef Executor_properties[] = {
    {"is_running", (getter)Executor_is_running, NULL, NULL, NULL},
    {"current", (getter)Executor_current, NULL, NULL, NULL},
    {0},
};

PyTypeObject Executor_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Executor",
    .tp_basicsize = sizeof(Executor),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Executor_new,
    .tp_dealloc = (destructor)Executor_dealloc,
    .tp_methods = Executor_methods,
    .tp_getset = Executor_properties,
};
