/* ResultTable: commits requests, and matches replies to them. */
#include "result_table.h"

#define FEW_WRITERS 8
#define FAILURE_TAG 'F' /* codec/wire.py */

static uint64_t last_id;
/* The table to which this thread is committing an entry that is exempt from holds. */
static _Thread_local ResultTable *exempt_from;

PyObject *take_exception(bool with_traceback) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (with_traceback && traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

static void count_completed(ResultTable *self) {
    uint64_t least = self->submitted;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->readers); i++)
        if (reader_at(self, i)->end.position < least) least = reader_at(self, i)->end.position;
    for (; self->completed < least; self->completed++) {
        const Timing *timing = timing_of(self, self->completed);
        latencies_end(self->latencies, timing->began_ns, timing->arrived_ns, timing->outcome);
    }
}

static bool is_failure(PyObject *reply) {
    if (PyBytes_CheckExact(reply)) return PyBytes_AS_STRING(reply)[0] == FAILURE_TAG;
    if (!PyList_Check(reply)) return true;
    if (PyList_GET_SIZE(reply) != 1) return false;
    Py_buffer frame; /* a long report comes as one frame */
    if (PyObject_GetBuffer(PyList_GET_ITEM(reply, 0), &frame, PyBUF_SIMPLE))
        return PyErr_Clear(), false;
    bool has_tag = frame.len && *(const char *)frame.buf == FAILURE_TAG;
    PyBuffer_Release(&frame);
    return has_tag;
}

static int make_room_for_timing(ResultTable *self) {
    if (self->submitted - self->completed < self->timing_room) return 0;
    uint64_t room = self->timing_room ? 2 * self->timing_room : 16;
    Timing *timings = PyMem_New(Timing, room);
    if (!timings) return PyErr_NoMemory(), -1;
    for (uint64_t number = self->completed; number < self->submitted; number++)
        timings[number & (room - 1)] = *timing_of(self, number);
    PyMem_Free(self->timings);
    self->timings = timings;
    self->timing_room = room;
    return 0;
}

static bool record_next_reply(ResultTable *self, Py_ssize_t i) {
    RingReader *reader = reader_at(self, i);
    if (result_table_is_closed(self) || reader->arena->left) return false;
    tw_slot *slot = tw_ring_peek(&reader->end);
    if (!slot) return false;
    uint64_t number = reader->end.position, arrived_ns = slot->header.published_ns;
    PyObject *reply = reader_take(reader, slot);
    if (!reply) {
        int collecting = PyGC_Disable();
        reply = take_exception(false);
        if (collecting) PyGC_Enable();
    }
    Timing *timing = timing_of(self, number);
    if (timing) {
        timing->arrived_ns = Py_MAX(timing->arrived_ns, arrived_ns);
        if (is_failure(reply)) note_failure(&timing->outcome);
    }
    Entry *entry = self->awaited[i];
    while (entry && entry->number < number) entry = entry->newer; /* received by someone else */
    bool wanted = entry && entry->number == number;
    self->awaited[i] = wanted ? entry->newer : entry;
    /* The garbage collector empties the list of an entry that is garbage. */
    if (wanted && entry->replies && i < PyList_GET_SIZE(entry->replies))
        PyList_SetItem(entry->replies, i, reply);
    else
        Py_DECREF(reply); /* may run Python code, so it comes last */
    return true;
}

void result_table_drain(ResultTable *self) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->readers); i++)
        while (record_next_reply(self, i)) {
        }
    count_completed(self);
}

/* Ready when request `number` is complete, or never will be. Only just after a drain. */
int result_table_probe_reply(ResultTable *self, uint64_t number, Watch *watch) {
    if (number < self->completed || result_table_is_closed(self)) return 1;
    Py_ssize_t i = 0; /* drain has just counted, so some reader is behind */
    while (reader_at(self, i)->end.position > number) i++;
    RingReader *reader = reader_at(self, i);
    if (reader->arena->left) return 1;
    /* The state first: a message published before the ring closed is then seen, and drained. */
    if (reader->end.ring->state != TW_OPEN && !tw_ring_peek(&reader->end)) return 1;
    /* Sleep through earlier replies, but wake to drain them before the ring fills. */
    uint64_t position = reader->end.position + reader->end.ring->capacity / 2;
    if (position > number) position = number;
    *watch = (Watch){tw_ring_arrival(&reader->end, position), reader->arena};
    return 0;
}

/* Past the horizon, a request counts while it is unfinished, and then while its entry lives. */
static bool is_at_limit(ResultTable *self) {
    uint64_t limit = (uint64_t)self->in_flight_limit;
    if (!limit) return false;
    uint64_t first = self->completed > self->horizon ? self->completed : self->horizon;
    uint64_t count = self->submitted - first;
    if (count + (uint64_t)self->in_flight < limit) return false;
    for (Entry *entry = self->oldest_in_flight; entry && entry->number < first; entry = entry->newer)
        count++;
    return count >= limit;
}

/* Ready when a commit would not wait. */
int result_table_probe(PyObject *table, Watch *watch) {
    ResultTable *self = (ResultTable *)table;
    /* A caller that only submits keeps the replies moving too. */
    if (self->in_flight_limit || self->submitted - self->completed >= 8) result_table_drain(self);
    if (result_table_is_closed(self)) return 1;
    if (self->holds && (exempt_from != self || self->holds_exempt))
        return *watch = (Watch){.arena = result_table_home(self)}, 0;
    if (is_at_limit(self)) return 1;
    /* A caller who has read an early failure must not be refused for it, so that one waits. */
    uint64_t limit = (uint64_t)self->in_flight_limit;
    if (limit && self->submitted - self->completed >= limit &&
        !result_table_probe_reply(self, self->completed, watch))
        return 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->writers); i++)
        if (!writer_probe((PyObject *)writer_at(self, i), watch)) return 0;
    return 1;
}

static PyObject *list_predecessors(ResultTable *self) {
    Py_ssize_t count = PyList_GET_SIZE(self->neighbours), bytes = 0;
    uint64_t pair[2];
    PyObject *listed = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof pair);
    for (Py_ssize_t i = 0; listed && i < count; i++) {
        ResultTable *other = (ResultTable *)PyList_GET_ITEM(self->neighbours, i);
        if (!Py_IS_TYPE(other, &ResultTable_Type) || other->completed == other->submitted) continue;
        pair[0] = other->id, pair[1] = other->submitted;
        memcpy(PyBytes_AS_STRING(listed) + bytes, pair, sizeof pair);
        bytes += (Py_ssize_t)sizeof pair;
    }
    if (listed) _PyBytes_Resize(&listed, bytes);
    return listed;
}

/* Makes *first the list of predecessors (L3). Returns 1 if it needed a block: other threads may
 * have committed meanwhile, so the caller comes again, with the same *listed. -1 is an error. */
static int stage_predecessors(ResultTable *self, PyObject **first, PyObject **listed) {
    PyObject *now = list_predecessors(self);
    if (!now) return -1;
    if (*listed && PyObject_RichCompareBool(now, *listed, Py_EQ)) return Py_DECREF(now), 0;
    Py_XSETREF(*listed, now);
    PyObject *staged = prepared_stage(writer_at(self, 0), now);
    if (!staged) return -1;
    Py_SETREF(*first, staged);
    return staged != now;
}

static PyObject *refuse(ResultTable *self, Entry *entry) {
    entry_abandon(entry);
    return result_table_is_closed(self) ? raise_closed() : (PyErr_SetNone(ResultTableFull), NULL);
}

static PyObject *commit_staged(ResultTable *self, PyObject **staged, Entry *entry,
                               uint64_t deadline) {
    Py_ssize_t count = PyTuple_GET_SIZE(self->writers), ready;
    PyObject *listed = NULL;
    int again = 0;
    do {
        ResultTable *outer = exempt_from;
        exempt_from = entry->is_exempt ? self : NULL;
        ready = wait_until((PyObject **)&self, 1, deadline);
        exempt_from = outer;
        bool has_neighbours = !ready && PyList_GET_SIZE(self->neighbours);
        again = has_neighbours ? stage_predecessors(self, &staged[0], &listed) : 0;
    } while (again > 0);
    Py_XDECREF(listed);
    if (again || ready == WAIT_FAILED) return NULL;
    if (entry->state == ENTRY_SUBMITTED) return Py_NewRef(entry); /* by another thread */
    if (entry->state == ENTRY_NEW && self->refuses) return raise_closed();
    if (entry->state == ENTRY_ABANDONED) return refuse(self, entry);
    if (ready == WAIT_TIMED_OUT) Py_RETURN_NONE;
    if (result_table_is_closed(self) || is_at_limit(self)) return refuse(self, entry);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (writer_is_closed(writer_at(self, i))) return raise_closed();
        if (prepared_check(writer_at(self, i), staged[i])) return NULL;
    }
    if (make_room_for_timing(self)) return NULL;
    /* The commit point. Nothing below can fail, block or run Python code (L1, L3). */
    entry_append(entry);
    tw_ring_note_cpu(writer_at(self, 0)->end.ring);
    for (Py_ssize_t i = 0; i < count; i++)
        writer_publish(writer_at(self, i), staged[i]);
    uint64_t now = tw_now_ns(); /* only now, while the request is on its way */
    *timing_of(self, entry->number) = (Timing){.began_ns = now};
    latencies_begin(self->latencies, now);
    for (Py_ssize_t i = 0; i < count; i++) writer_wake_readers(writer_at(self, i));
    return Py_NewRef(entry);
}

static PyObject *ResultTable_commit(ResultTable *self, PyObject *const *args,
                                    Py_ssize_t argument_count) {
    uint64_t deadline;
    if (check_arity("commit", argument_count, 2, 3) || parse_deadline(args[1], &deadline))
        return NULL;
    Entry *begun = argument_count > 2 ? (Entry *)args[2] : NULL;
    if (begun && (!Py_IS_TYPE(begun, &Entry_Type) || begun->table != self ||
                  begun->state == ENTRY_MARKER))
        return PyErr_Format(PyExc_TypeError, "expected an entry from this table's begin()");
    if (begun && begun->state == ENTRY_SUBMITTED) return Py_NewRef(begun);
    Py_ssize_t count = PyTuple_GET_SIZE(self->writers), done = 0;
    if (!PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != count)
        return PyErr_Format(PyExc_ValueError, "expected a tuple of %zd messages", count);
    PyObject *few[FEW_WRITERS], *result = NULL;
    PyObject **staged = count <= FEW_WRITERS ? few : PyMem_New(PyObject *, (size_t)count);
    if (!staged) return PyErr_NoMemory();
    while (done < count &&
           (staged[done] = prepared_stage(writer_at(self, done), PyTuple_GET_ITEM(args[0], done))))
        done++;
    Entry *entry = done < count ? NULL : begun ? (Entry *)Py_NewRef(begun) : entry_new(self);
    if (entry) result = commit_staged(self, staged, entry, deadline);
    Py_XDECREF(entry);
    while (done) Py_DECREF(staged[--done]);
    if (staged != few) PyMem_Free(staged);
    return result;
}

static PyObject *ResultTable_commit_plain(ResultTable *self, PyObject *value) {
    if (PyTuple_GET_SIZE(self->writers) != 2) Py_RETURN_NONE;
    PyObject *staged[] = {PyBytes_FromStringAndSize(NULL, 0), dump_plain(NULL, value)};
    PyObject *result = NULL;
    if (staged[0] && staged[1] == Py_None) {
        result = Py_NewRef(Py_None);
    } else if (staged[0] && staged[1]) {
        Entry *entry = entry_new(self);
        if (entry) result = commit_staged(self, staged, entry, 0);
        Py_XDECREF(entry);
    }
    Py_XDECREF(staged[0]);
    Py_XDECREF(staged[1]);
    if (result || !(PyErr_ExceptionMatches(RingClosed) || PyErr_ExceptionMatches(ResultTableFull)))
        return result;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *ResultTable_begin(ResultTable *self, PyObject *const *args, Py_ssize_t count) {
    if (check_arity("begin", count, 0, 1)) return NULL;
    Entry *entry = entry_new(self);
    if (!entry) return NULL;
    if (self->refuses) return Py_DECREF(entry), raise_closed();
    entry->state = ENTRY_PENDING;
    entry->is_exempt = count && args[0] == Py_True;
    entry->thread = PyThread_get_thread_ident();
    link_insert(&self->pending, &entry->pending);
    return (PyObject *)entry;
}

static PyObject *ResultTable_pending(ResultTable *self, PyObject *Py_UNUSED(none)) {
    PyObject *entries = PyList_New(0);
    for (Link *link = self->pending.previous; entries && link != &self->pending;
         link = link->previous)
        if (PyList_Append(entries, (PyObject *)((char *)link - offsetof(Entry, pending)))) Py_CLEAR(entries);
    return entries;
}

static PyObject *ResultTable_drain(ResultTable *self, PyObject *Py_UNUSED(none)) {
    result_table_drain(self);
    Py_RETURN_NONE;
}

static PyObject *ResultTable_fail(ResultTable *self, PyObject *args) {
    unsigned long long number;
    PyObject *failure;
    if (!PyArg_ParseTuple(args, "KO:fail", &number, &failure)) return NULL;
    if (timing_of(self, number)) note_failure(&timing_of(self, number)->outcome);
    Entry *entry = self->newest;
    while (entry && entry->number > number) entry = entry->older;
    if (!entry || entry->number != number || !Py_REFCNT(entry)) Py_RETURN_NONE;
    if (number >= self->completed && !entry->failure && !self->closed) {
        entry->failure = Py_NewRef(failure);
        notifier_interrupt(arena_notifier(result_table_home(self)));
    }
    return Py_NewRef(entry);
}

static PyObject *ResultTable_count_cancel(ResultTable *self, PyObject *argument) {
    Timing *timing = timing_of(self, PyLong_AsUnsignedLongLong(argument));
    if (PyErr_Occurred()) return NULL;
    if (timing && timing->outcome != OUTCOME_FAILED)
        latencies_cancel(self->latencies, &timing->outcome);
    Py_RETURN_NONE;
}

static PyObject *ResultTable_marker(ResultTable *self, PyObject *Py_UNUSED(none)) {
    return self->submitted ? (PyObject *)entry_new_marker(self) : Py_NewRef(Py_None);
}

static PyObject *ResultTable_without_result(ResultTable *self, PyObject *Py_UNUSED(none)) {
    PyObject *entries = PyList_New(0);
    for (Entry *entry = self->newest; entries && entry; entry = entry->older) {
        /* Python may put off a deeply nested deallocation. */
        if (!Py_REFCNT(entry) || !entry->replies) continue;
        if (PyList_Append(entries, (PyObject *)entry)) Py_CLEAR(entries);
    }
    return entries;
}

static PyObject *ResultTable_hold(ResultTable *self, PyObject *argument) {
    Py_ssize_t holds = PyLong_AsSsize_t(argument);
    if (holds == -1 && PyErr_Occurred()) return NULL;
    self->holds = holds;
    notifier_interrupt(arena_notifier(result_table_home(self)));
    Py_RETURN_NONE;
}

static PyObject *ResultTable_close(ResultTable *self, PyObject *Py_UNUSED(none)) {
    result_table_drain(self);
    self->closed = true;
    notifier_interrupt(arena_notifier(result_table_home(self)));
    Py_RETURN_NONE;
}

static bool all_of_type(PyObject *items, PyTypeObject *type) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items); i++)
        if (!Py_IS_TYPE(PyTuple_GET_ITEM(items, i), type)) return false;
    return PyTuple_GET_SIZE(items) > 0;
}

/* A commit looks for one free slot on each writer, and one notifier interrupts every waiter. */
static bool ends_fit(ResultTable *self) {
    Notifier *notifier = arena_notifier(result_table_home(self));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->writers); i++) {
        if (arena_notifier(writer_at(self, i)->arena) != notifier) return false;
        for (Py_ssize_t earlier = 0; earlier < i; earlier++)
            if (writer_at(self, earlier) == writer_at(self, i)) return false;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->readers); i++)
        if (arena_notifier(reader_at(self, i)->arena) != notifier) return false;
    return true;
}

static PyObject *ResultTable_new(PyTypeObject *type, PyObject *args,
                                 PyObject *Py_UNUSED(keywords)) {
    PyObject *writers, *readers;
    Py_ssize_t in_flight_limit;
    if (!PyArg_ParseTuple(args, "O!O!n:ResultTable", &PyTuple_Type, &writers, &PyTuple_Type,
                          &readers, &in_flight_limit))
        return NULL;
    if (!all_of_type(writers, &RingWriter_Type) || !all_of_type(readers, &RingReader_Type))
        return PyErr_Format(PyExc_TypeError, "a result table needs ring writers and ring readers");
    ResultTable *self = (ResultTable *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->writers = Py_NewRef(writers);
    self->readers = Py_NewRef(readers);
    self->in_flight_limit = in_flight_limit;
    self->id = ++last_id;
    self->pending = (Link){&self->pending, &self->pending};
    if (!(self->neighbours = PyList_New(0)) || !(self->latencies = latencies_new()))
        return Py_DECREF(self), NULL;
    if (!ends_fit(self))
        PyErr_SetString(PyExc_ValueError,
                        "a result table's ends must be distinct, and share one Notifier");
    else if (!(self->awaited = PyMem_Calloc((size_t)PyTuple_GET_SIZE(readers), sizeof(Entry *))))
        PyErr_NoMemory();
    if (!self->awaited) Py_CLEAR(self);
    return (PyObject *)self;
}

static void ResultTable_dealloc(ResultTable *self) {
    PyMem_Free(self->awaited);
    PyMem_Free(self->timings);
    Py_XDECREF(self->latencies);
    Py_XDECREF(self->neighbours);
    Py_DECREF(self->writers);
    Py_DECREF(self->readers);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef ResultTable_methods[] = {
    {"begin", METHOD(ResultTable_begin), METH_FASTCALL, NULL},
    {"pending", METHOD(ResultTable_pending), METH_NOARGS, NULL},
    {"commit", METHOD(ResultTable_commit), METH_FASTCALL, NULL},
    {"drain", METHOD(ResultTable_drain), METH_NOARGS, NULL},
    {"fail", METHOD(ResultTable_fail), METH_VARARGS, NULL},
    {"count_cancel", METHOD(ResultTable_count_cancel), METH_O, NULL},
    {"commit_plain", METHOD(ResultTable_commit_plain), METH_O, NULL},
    {"marker", METHOD(ResultTable_marker), METH_NOARGS, NULL},
    {"without_result", METHOD(ResultTable_without_result), METH_NOARGS, NULL},
    {"hold", METHOD(ResultTable_hold), METH_O, NULL},
    {"close", METHOD(ResultTable_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef ResultTable_members[] = {
    {"id", T_ULONGLONG, offsetof(ResultTable, id), READONLY, NULL},
    {"neighbours", T_OBJECT, offsetof(ResultTable, neighbours), READONLY, NULL},
    {"latencies", T_OBJECT, offsetof(ResultTable, latencies), READONLY, NULL},
    {"refuses", T_BOOL, offsetof(ResultTable, refuses), 0, NULL},
    {"holds_exempt", T_BOOL, offsetof(ResultTable, holds_exempt), 0, NULL},
    {"submitted", T_ULONGLONG, offsetof(ResultTable, submitted), READONLY, NULL},
    {"completed", T_ULONGLONG, offsetof(ResultTable, completed), READONLY, NULL},
    {0},
};

PyTypeObject ResultTable_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.ResultTable",
    .tp_basicsize = sizeof(ResultTable),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = ResultTable_new,
    .tp_dealloc = (destructor)ResultTable_dealloc,
    .tp_methods = ResultTable_methods,
    .tp_members = ResultTable_members,
};
