/* A Ledger matches requests with replies: request n is message n on each of its writers, and
 * its reply is message n on each of its readers.
 *
 * L1  Numbering a request and publishing all of its messages is one call, which either does
 *     it all or does nothing.
 * L2  Consuming a reply and recording it in its Entry is one call.
 * L3  Tickets rise across all ledgers of the process, in the order of publishing.
 * L4  The ledger does not keep entries alive, so dropping one needs no Python destructor.
 */
#include "py_core.h"

#define FEW_WRITERS 8

typedef struct Ledger Ledger;

typedef struct Entry {
    PyObject_HEAD
    Ledger *ledger;
    struct Entry *older, *newer;
    uint64_t number;
    PyObject *replies; /* a list, until the entry is settled */
    PyObject *failure, *outcome;
    bool claimed;
} Entry;

struct Ledger {
    PyObject_HEAD
    PyObject *writers, *readers;
    Entry *newest;
    Entry **awaited; /* by reader: the oldest entry that lacks its reply */
    Entry *oldest_in_flight;
    uint64_t submitted, completed;
    uint64_t horizon; /* one past the newest entry that was claimed */
    Py_ssize_t in_flight, passed_over, in_flight_limit, holds;
    bool closed;
};

static uint64_t last_ticket;

static RingWriter *writer_at(Ledger *self, Py_ssize_t i) {
    return (RingWriter *)PyTuple_GET_ITEM(self->writers, i);
}

static RingReader *reader_at(Ledger *self, Py_ssize_t i) {
    return (RingReader *)PyTuple_GET_ITEM(self->readers, i);
}

static Arena *home(Ledger *self) { return writer_at(self, 0)->arena; }

static bool is_closed(Ledger *self) { return self->closed || home(self)->left; }

static PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

static void count_completed(Ledger *self) {
    uint64_t least = self->submitted;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->readers); i++)
        if (reader_at(self, i)->end.position < least) least = reader_at(self, i)->end.position;
    self->completed = least;
}

static bool record_next_reply(Ledger *self, Py_ssize_t i) {
    RingReader *reader = reader_at(self, i);
    tw_slot *slot = is_closed(self) || reader->arena->left ? NULL : tw_ring_peek(&reader->end);
    if (!slot) return false;
    uint64_t number = reader->end.position;
    PyObject *reply = reader_take(reader, slot);
    if (!reply) {
        int collecting = PyGC_Disable();
        reply = take_exception();
        if (collecting) PyGC_Enable();
    }
    Entry *entry = self->awaited[i];
    bool wanted = entry && entry->number == number;
    if (wanted) self->awaited[i] = entry->newer;
    if (wanted && entry->replies)
        PyList_SetItem(entry->replies, i, reply);
    else
        Py_DECREF(reply); /* may run Python code, so it comes last */
    return true;
}

static void collect(Ledger *self) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->readers); i++)
        while (record_next_reply(self, i)) {
        }
    count_completed(self);
}

static bool is_at_limit(Ledger *self) {
    return self->in_flight_limit && self->in_flight >= self->in_flight_limit;
}

/* Ready when a commit would not wait. */
int ledger_probe(PyObject *ledger, Watch *watch) {
    Ledger *self = (Ledger *)ledger;
    /* A caller that only submits keeps the replies moving too. */
    if (self->submitted - self->completed >= 8) collect(self);
    if (is_closed(self)) return 1;
    if (self->holds) return *watch = (Watch){.arena = home(self)}, 0;
    if (is_at_limit(self)) return 1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->writers); i++)
        if (!writer_probe((PyObject *)writer_at(self, i), watch)) return 0;
    return 1;
}

static Entry *new_entry(Ledger *self) {
    Entry *entry = (Entry *)Entry_Type.tp_alloc(&Entry_Type, 0);
    if (!entry) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(self->readers);
    if (!(entry->replies = PyList_New(count))) return Py_DECREF(entry), NULL;
    for (Py_ssize_t i = 0; i < count; i++) PyList_SET_ITEM(entry->replies, i, Py_NewRef(Py_None));
    return entry;
}

static void enroll(Ledger *self, Entry *entry) {
    entry->ledger = (Ledger *)Py_NewRef(self);
    entry->number = self->submitted++;
    if ((entry->older = self->newest)) entry->older->newer = entry;
    self->newest = entry;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->readers); i++)
        if (!self->awaited[i]) self->awaited[i] = entry;
    if (!self->oldest_in_flight) self->oldest_in_flight = entry;
    self->in_flight++;
}

static PyObject *commit_staged(Ledger *self, PyObject **staged, Entry *entry, uint64_t deadline) {
    Py_ssize_t count = PyTuple_GET_SIZE(self->writers);
    Py_ssize_t ready = wait_until((PyObject **)&self, 1, deadline);
    if (ready == WAIT_FAILED) return NULL;
    if (ready == WAIT_TIMED_OUT) Py_RETURN_NONE;
    if (is_closed(self)) return raise_closed();
    if (is_at_limit(self)) return PyErr_SetNone(LedgerFull), NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (writer_is_closed(writer_at(self, i))) return raise_closed();
        if (parcel_check(writer_at(self, i), staged[i])) return NULL;
    }
    /* The commit point. Nothing below can fail, block or run Python code (L1, L3). */
    enroll(self, entry);
    last_ticket++;
    for (Py_ssize_t i = 0; i < count; i++) writer_publish(writer_at(self, i), staged[i], last_ticket);
    for (Py_ssize_t i = 0; i < count; i++) writer_wake_readers(writer_at(self, i));
    return Py_NewRef(entry);
}

static PyObject *Ledger_commit(Ledger *self, PyObject *const *args, Py_ssize_t argument_count) {
    uint64_t deadline;
    if (check_arity("commit", argument_count, 2, 2) || parse_deadline(args[1], &deadline))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(self->writers), done = 0;
    if (!PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != count)
        return PyErr_Format(PyExc_ValueError, "expected a tuple of %zd messages", count);
    PyObject *few[FEW_WRITERS], *result = NULL;
    PyObject **staged = count <= FEW_WRITERS ? few : PyMem_New(PyObject *, (size_t)count);
    if (!staged) return PyErr_NoMemory();
    while (done < count &&
           (staged[done] = parcel_stage(writer_at(self, done), PyTuple_GET_ITEM(args[0], done))))
        done++;
    Entry *entry = done == count ? new_entry(self) : NULL;
    if (entry) result = commit_staged(self, staged, entry, deadline);
    Py_XDECREF(entry);
    while (done) Py_DECREF(staged[--done]);
    if (staged != few) PyMem_Free(staged);
    return result;
}

static PyObject *Ledger_collect(Ledger *self, PyObject *Py_UNUSED(none)) {
    collect(self);
    Py_RETURN_NONE;
}

static PyObject *Ledger_fail(Ledger *self, PyObject *args) {
    unsigned long long number;
    PyObject *failure;
    if (!PyArg_ParseTuple(args, "KO:fail", &number, &failure)) return NULL;
    Entry *entry = number < self->completed ? NULL : self->newest;
    while (entry && entry->number > number) entry = entry->older;
    if (entry && entry->number == number && !entry->failure) {
        entry->failure = Py_NewRef(failure);
        bell_interrupt(arena_bell(home(self)));
    }
    Py_RETURN_NONE;
}

static PyObject *Ledger_marker(Ledger *self, PyObject *Py_UNUSED(none)) {
    if (!self->submitted) Py_RETURN_NONE;
    Entry *entry = (Entry *)Entry_Type.tp_alloc(&Entry_Type, 0);
    if (!entry) return NULL;
    entry->ledger = (Ledger *)Py_NewRef(self);
    entry->number = self->submitted - 1;
    entry->claimed = true;
    entry->older = entry->newer = entry; /* in no list */
    return (PyObject *)entry;
}

static PyObject *Ledger_unsettled(Ledger *self, PyObject *Py_UNUSED(none)) {
    PyObject *entries = PyList_New(0);
    for (Entry *entry = self->newest; entries && entry; entry = entry->older)
        if (entry->replies && PyList_Append(entries, (PyObject *)entry)) Py_CLEAR(entries);
    return entries;
}

static PyObject *Ledger_hold(Ledger *self, PyObject *argument) {
    Py_ssize_t holds = PyLong_AsSsize_t(argument);
    if (holds == -1 && PyErr_Occurred()) return NULL;
    self->holds = holds;
    bell_interrupt(arena_bell(home(self)));
    Py_RETURN_NONE;
}

static PyObject *Ledger_close(Ledger *self, PyObject *Py_UNUSED(none)) {
    collect(self);
    self->closed = true;
    bell_interrupt(arena_bell(home(self)));
    Py_RETURN_NONE;
}

static bool all_of_type(PyObject *items, PyTypeObject *type) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items); i++)
        if (!Py_IS_TYPE(PyTuple_GET_ITEM(items, i), type)) return false;
    return PyTuple_GET_SIZE(items) > 0;
}

static PyObject *Ledger_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *writers, *readers;
    Py_ssize_t in_flight_limit;
    if (!PyArg_ParseTuple(args, "O!O!n:Ledger", &PyTuple_Type, &writers, &PyTuple_Type, &readers,
                          &in_flight_limit))
        return NULL;
    if (!all_of_type(writers, &RingWriter_Type) || !all_of_type(readers, &RingReader_Type))
        return PyErr_Format(PyExc_TypeError, "a ledger needs ring writers and ring readers");
    Ledger *self = (Ledger *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->writers = Py_NewRef(writers);
    self->readers = Py_NewRef(readers);
    self->in_flight_limit = in_flight_limit;
    if ((self->awaited = PyMem_Calloc((size_t)PyTuple_GET_SIZE(readers), sizeof(Entry *))))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void Ledger_dealloc(Ledger *self) {
    PyMem_Free(self->awaited);
    Py_DECREF(self->writers);
    Py_DECREF(self->readers);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef Ledger_methods[] = {
    {"commit", METHOD(Ledger_commit), METH_FASTCALL, NULL},
    {"collect", METHOD(Ledger_collect), METH_NOARGS, NULL},
    {"fail", METHOD(Ledger_fail), METH_VARARGS, NULL},
    {"marker", METHOD(Ledger_marker), METH_NOARGS, NULL},
    {"unsettled", METHOD(Ledger_unsettled), METH_NOARGS, NULL},
    {"hold", METHOD(Ledger_hold), METH_O, NULL},
    {"close", METHOD(Ledger_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef Ledger_members[] = {
    {"submitted", T_ULONGLONG, offsetof(Ledger, submitted), READONLY, NULL},
    {"completed", T_ULONGLONG, offsetof(Ledger, completed), READONLY, NULL},
    {0},
};

PyTypeObject Ledger_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels.shm._core.Ledger",
    .tp_basicsize = sizeof(Ledger),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Ledger_new,
    .tp_dealloc = (destructor)Ledger_dealloc,
    .tp_methods = Ledger_methods,
    .tp_members = Ledger_members,
};

/* Ready when every reply is in, a failure was reported, or no more can come. */
int entry_probe(PyObject *entry, Watch *watch) {
    Entry *self = (Entry *)entry;
    Ledger *ledger = self->ledger;
    if (self->number >= ledger->completed) collect(ledger);
    if (self->number < ledger->completed || self->failure || is_closed(ledger)) return 1;
    Py_ssize_t i = 0; /* collect has just counted, so some reader is behind */
    while (reader_at(ledger, i)->end.position > self->number) i++;
    RingReader *reader = reader_at(ledger, i);
    if (reader->arena->left) return 1;
    /* Sleep through earlier replies, but wake to collect them before the ring fills. */
    uint64_t position = reader->end.position + reader->end.ring->capacity / 2;
    if (position > self->number) position = self->number;
    *watch = (Watch){tw_ring_arrival(&reader->end, position), reader->arena};
    return 0;
}

/* Claiming an entry takes it, and all older ones, out of flight. */
static void claim(Entry *self) {
    Ledger *ledger = self->ledger;
    if (self->claimed) return;
    if (self->number >= ledger->horizon) {
        ledger->horizon = self->number + 1;
        for (; ledger->oldest_in_flight != self->newer; ledger->in_flight--, ledger->passed_over++)
            ledger->oldest_in_flight = ledger->oldest_in_flight->newer;
    }
    ledger->passed_over--;
    self->claimed = true;
}

static PyObject *Entry_settle(Entry *self, PyObject *outcome) {
    if (!self->outcome) {
        self->outcome = Py_NewRef(outcome);
        claim(self);
        Py_CLEAR(self->replies);
    }
    return Py_NewRef(self->outcome);
}

static PyObject *Entry_wait(Entry *self, PyObject *timeout) {
    uint64_t deadline;
    if (parse_deadline(timeout, &deadline)) return NULL;
    Py_ssize_t ready = wait_until((PyObject **)&self, 1, deadline);
    return ready == WAIT_FAILED ? NULL : PyBool_FromLong(ready != WAIT_TIMED_OUT);
}

static PyObject *Entry_complete(Entry *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->number < self->ledger->completed);
}

static PyObject *Entry_unclaimed_before(Entry *self, void *Py_UNUSED(closure)) {
    Ledger *ledger = self->ledger;
    if (self->claimed || self->number < ledger->horizon) return PyLong_FromLong(0);
    Py_ssize_t count = ledger->passed_over;
    for (Entry *entry = ledger->oldest_in_flight; entry != self; entry = entry->newer) count++;
    return PyLong_FromSsize_t(count);
}

static int Entry_traverse(Entry *self, visitproc visit, void *arg) {
    Py_VISIT(self->replies);
    Py_VISIT(self->failure);
    Py_VISIT(self->outcome);
    return 0;
}

static int Entry_clear(Entry *self) {
    Py_CLEAR(self->replies);
    Py_CLEAR(self->failure);
    Py_CLEAR(self->outcome);
    return 0;
}

static void withdraw(Ledger *ledger, Entry *self) {
    if (self->older) self->older->newer = self->newer;
    if (self->newer) self->newer->older = self->older;
    if (ledger->newest == self) ledger->newest = self->older;
    if (ledger->oldest_in_flight == self) ledger->oldest_in_flight = self->newer;
    if (self->number >= ledger->completed)
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(ledger->readers); i++)
            if (ledger->awaited[i] == self) ledger->awaited[i] = self->newer;
    if (self->number >= ledger->horizon)
        ledger->in_flight--;
    else if (!self->claimed)
        ledger->passed_over--;
}

static void Entry_dealloc(Entry *self) {
    PyObject_GC_UnTrack(self);
    if (self->ledger && self->older != self) withdraw(self->ledger, self);
    Entry_clear(self);
    Py_XDECREF(self->ledger);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef Entry_methods[] = {
    {"wait", METHOD(Entry_wait), METH_O, NULL},
    {"settle", METHOD(Entry_settle), METH_O, NULL},
    {0},
};

static PyMemberDef Entry_members[] = {
    {"number", T_ULONGLONG, offsetof(Entry, number), READONLY, NULL},
    {"replies", T_OBJECT, offsetof(Entry, replies), READONLY, NULL},
    {"failure", T_OBJECT, offsetof(Entry, failure), READONLY, NULL},
    {"outcome", T_OBJECT, offsetof(Entry, outcome), READONLY, NULL},
    {0},
};

static PyGetSetDef Entry_properties[] = {
    {"complete", (getter)Entry_complete, NULL, NULL, NULL},
    {"unclaimed_before", (getter)Entry_unclaimed_before, NULL, NULL, NULL},
    {0},
};

PyTypeObject Entry_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels.shm._core.Entry",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = (destructor)Entry_dealloc,
    .tp_traverse = (traverseproc)Entry_traverse,
    .tp_clear = (inquiry)Entry_clear,
    .tp_methods = Entry_methods,
    .tp_members = Entry_members,
    .tp_getset = Entry_properties,
};
