/* An Executor calls a fixed list of actions, and keeps count of them in a file that another process
 * can read even while this one is paused or holds the GIL. The file is an array of uint64:
 *
 *   | Header | OpStats of action 0 | OpStats of action 1 | ...
 *
 * Only the running thread writes it. A reader may see one action's update half made.
 * While it records, each action also leaves an Event in private memory.
 */
#include "../py/core.h"

#include <fcntl.h>
#include <sys/mman.h>

/* A longer run gains little by leaving the driver's core, and would crowd those on the others. */
#define BRIEF_RUN_NS 25000u
/* A step may run no Python code, and only that passes the GIL to a thread that waits for it. So
 * `serve` returns after so many runs, or after one that is not short. */
#define RUNS_PER_CALL 32
#define SHORT_RUN_NS 200000u

typedef struct {
    uint64_t token;         /* tells this file from another with the same path */
    uint64_t finished;      /* whole runs */
    uint64_t first_ns;      /* when the first began */
    uint64_t current;       /* 1 + the action in progress, or 0 between runs */
    uint64_t since_ns;      /* when that began */
    uint64_t waiting_since; /* not 0 while it is blocked in a wait of the core */
    uint64_t waited_ns;     /* in its waits that have ended */
} Header;

typedef struct {
    uint64_t count, ns, waited_ns;
    uint64_t bytes, queued_sum, queued_peak; /* of its reader, if it has one */
} OpStats;

typedef struct {
    uint64_t run, action, start_ns, end_ns, waited_ns, woken_ns;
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

static void count_action(Executor *self, Py_ssize_t action, uint64_t now) {
    Header *header = self->header;
    OpStats *op_stats = (OpStats *)(header + 1) + action;
    op_stats->count++;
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
        add_event(self, (Event){header->finished, (uint64_t)action, header->since_ns, now,
                                header->waited_ns, self->woken_ns});
    header->since_ns = now;
    header->waited_ns = 0;
}

static PyObject *run(Executor *self, PyObject *actions, PyObject *argument) {
    if (!PyTuple_Check(actions) || PyTuple_GET_SIZE(actions) != PyList_GET_SIZE(self->readers))
        return PyErr_Format(PyExc_ValueError, "run() takes a tuple of the actions");
    Executor *outer = running_executor;
    running_executor = self;
    self->header->since_ns = self->began_ns = tw_now_ns();
    if (!self->header->first_ns) self->header->first_ns = self->header->since_ns;
    for (Py_ssize_t action = 0; action < PyTuple_GET_SIZE(actions); action++) {
        self->header->current = (uint64_t)action + 1;
        PyObject *result = PyObject_CallOneArg(PyTuple_GET_ITEM(actions, action), argument);
        if (!result) return running_executor = outer, NULL;
        Py_DECREF(result);
        count_action(self, action, tw_now_ns());
    }
    self->header->finished++;
    self->header->current = 0;
    running_executor = outer;
    Py_RETURN_NONE;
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
    for (Link *link = mapped.next, *next; link != &mapped; link = next) {
        next = link->next;
        detach(LINK_OWNER(link, Executor));
    }
}

static PyObject *Executor_close(Executor *self, PyObject *Py_UNUSED(none)) {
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
    if (!(self->readers = PyList_GetSlice(readers, 0, PY_SSIZE_T_MAX)))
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
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Executor_current(Executor *self, void *Py_UNUSED(closure)) {
    uint64_t current = self->header->current;
    return current ? PyLong_FromUnsignedLongLong(current - 1) : Py_NewRef(Py_None);
}

static PyMethodDef Executor_methods[] = {
    {"run", METHOD(Executor_run), METH_FASTCALL, NULL},
    {"run_next", METHOD(Executor_run_next), METH_VARARGS, NULL},
    {"serve", METHOD(Executor_serve), METH_VARARGS, NULL},
    {"read", METHOD(Executor_read), METH_NOARGS, NULL},
    {"record", METHOD(Executor_record), METH_O, NULL},
    {"close", METHOD(Executor_close), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef Executor_properties[] = {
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
