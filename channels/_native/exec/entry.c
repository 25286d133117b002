/* Entry: one request of a ResultTable, and its place in the result table's list. */
#include "result_table.h"

Entry *entry_new(ResultTable *table) {
    Entry *self = (Entry *)Entry_Type.tp_alloc(&Entry_Type, 0);
    if (!self) return NULL;
    self->table = (ResultTable *)Py_NewRef(table);
    Py_ssize_t count = PyTuple_GET_SIZE(table->readers);
    if (!(self->replies = PyList_New(count))) return Py_DECREF(self), NULL;
    for (Py_ssize_t i = 0; i < count; i++) PyList_SET_ITEM(self->replies, i, Py_NewRef(Py_None));
    return self;
}

static void set_state(Entry *self, EntryState state) {
    link_remove(&self->pending);
    self->state = state;
    if (self->is_awaited) notifier_interrupt(arena_notifier(result_table_home(self->table)));
}

void entry_abandon(Entry *self) {
    if (self->state == ENTRY_PENDING) set_state(self, ENTRY_ABANDONED);
}

/* Gives the entry its number. Cannot fail. */
void entry_append(Entry *self) {
    ResultTable *table = self->table;
    set_state(self, ENTRY_SUBMITTED);
    self->number = table->submitted++;
    if ((self->older = table->newest)) self->older->newer = self;
    table->newest = self;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(table->readers); i++)
        if (!table->awaited[i]) table->awaited[i] = self;
    if (!table->oldest_in_flight) table->oldest_in_flight = self;
    table->in_flight++;
}

Entry *entry_new_marker(ResultTable *table) {
    Entry *self = (Entry *)Entry_Type.tp_alloc(&Entry_Type, 0);
    if (!self) return NULL;
    self->table = (ResultTable *)Py_NewRef(table);
    self->number = table->submitted - 1;
    self->claimed = true;
    self->state = ENTRY_MARKER;
    return self;
}

/* Ready when every reply is in, a failure was reported, it was cancelled, or no more can come. */
int entry_probe(PyObject *entry, Watch *watch) {
    Entry *self = (Entry *)entry;
    ResultTable *table = self->table;
    if (self->state == ENTRY_ABANDONED || self->is_cancelled || result_table_is_closed(table)) return 1;
    if (self->state == ENTRY_PENDING) {
        self->is_awaited = true;
        return *watch = (Watch){.arena = result_table_home(table)}, 0;
    }
    if (self->number >= table->completed) result_table_drain(table);
    return self->failure || self->is_cancelled ||
           result_table_probe_reply(table, self->number, watch);
}

/* Claiming an entry takes it, and all older ones, out of flight. */
static void claim(Entry *self) {
    ResultTable *table = self->table;
    if (self->claimed || self->is_cancelled || self->state != ENTRY_SUBMITTED) return;
    if (self->number >= table->horizon) {
        table->horizon = self->number + 1;
        for (; table->oldest_in_flight != self->newer; table->in_flight--, table->passed_over++)
            table->oldest_in_flight = table->oldest_in_flight->newer;
    }
    table->passed_over--;
    self->claimed = true;
}

static PyObject *Entry_set_result(Entry *self, PyObject *outcome) {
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

static PyObject *Entry_set_plain_result(Entry *self, PyObject *Py_UNUSED(none)) {
    if (wait_until((PyObject **)&self, 1, TW_FOREVER) == WAIT_FAILED) return NULL;
    if (self->failure || !self->replies || self->number >= self->table->completed) Py_RETURN_NONE;
    PyObject *replies = Py_NewRef(self->replies); /* making a list may let another thread finish */
    PyObject *values = PyList_New(PyList_GET_SIZE(replies));
    for (Py_ssize_t i = 0; values && i < PyList_GET_SIZE(values); i++) {
        PyObject *reply = Py_NewRef(PyList_GET_ITEM(replies, i)), *value = load_plain(reply);
        Py_DECREF(reply);
        if (value)
            PyList_SET_ITEM(values, i, value);
        else
            Py_CLEAR(values);
    }
    Py_DECREF(replies);
    if (!values) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Py_SETREF(values, Entry_set_result(self, values));
    return values;
}

static PyObject *Entry_enter(Entry *self, PyObject *Py_UNUSED(none)) { return Py_NewRef(self); }

static PyObject *Entry_exit(Entry *self, PyObject *const *Py_UNUSED(args),
                            Py_ssize_t Py_UNUSED(count)) {
    entry_abandon(self);
    Py_CLEAR(self->messages);
    Py_RETURN_NONE;
}

static PyObject *Entry_is_submitted(Entry *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->state == ENTRY_SUBMITTED);
}

static PyObject *Entry_complete(Entry *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->number < self->table->completed);
}

static PyObject *Entry_unclaimed_before(Entry *self, void *Py_UNUSED(closure)) {
    ResultTable *table = self->table;
    if (self->state != ENTRY_SUBMITTED || self->is_cancelled || self->number < table->horizon)
        return PyLong_FromLong(0);
    Py_ssize_t count = table->passed_over;
    for (Entry *entry = table->oldest_in_flight; entry != self; entry = entry->newer) count++;
    return PyLong_FromSsize_t(count);
}

static int Entry_traverse(Entry *self, visitproc visit, void *arg) {
    Py_VISIT(self->messages);
    Py_VISIT(self->replies);
    Py_VISIT(self->failure);
    Py_VISIT(self->outcome);
    return 0;
}

static int Entry_clear(Entry *self) {
    Py_CLEAR(self->messages);
    Py_CLEAR(self->replies);
    Py_CLEAR(self->failure);
    Py_CLEAR(self->outcome);
    return 0;
}

static void withdraw(ResultTable *table, Entry *self) {
    if (self->older) self->older->newer = self->newer;
    if (self->newer) self->newer->older = self->older;
    if (table->newest == self) table->newest = self->older;
    if (table->oldest_in_flight == self) table->oldest_in_flight = self->newer;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(table->readers); i++)
        if (table->awaited[i] == self) table->awaited[i] = self->newer;
    if (self->number >= table->horizon)
        table->in_flight--;
    else if (!self->claimed)
        table->passed_over--;
}

static PyObject *Entry_cancel(Entry *self, PyObject *args) {
    PyObject *outcome, *numbers;
    if (!PyArg_ParseTuple(args, "OO!:cancel", &outcome, &PyList_Type, &numbers)) return NULL;
    Watch watch;
    if (self->state != ENTRY_SUBMITTED || entry_probe((PyObject *)self, &watch) || self->outcome)
        Py_RETURN_FALSE;
    PyObject *number = PyLong_FromUnsignedLongLong(self->number);
    int failed = !number || PyList_Append(numbers, number);
    Py_XDECREF(number);
    if (failed) return NULL;
    withdraw(self->table, self);
    self->is_cancelled = true;
    latencies_cancel(self->table->latencies, &timing_of(self->table, self->number)->outcome);
    self->outcome = Py_NewRef(outcome);
    notifier_interrupt(arena_notifier(result_table_home(self->table)));
    Py_CLEAR(self->replies); /* may run Python code, so it comes last */
    Py_RETURN_TRUE;
}

static void Entry_dealloc(Entry *self) {
    PyObject_GC_UnTrack(self);
    entry_abandon(self);
    if (self->state == ENTRY_SUBMITTED && !self->is_cancelled) withdraw(self->table, self);
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Entry_clear(self);
    Py_XDECREF(self->table);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef Entry_methods[] = {
    {"__enter__", METHOD(Entry_enter), METH_NOARGS, NULL},
    {"__exit__", METHOD(Entry_exit), METH_FASTCALL, NULL},
    {"cancel", METHOD(Entry_cancel), METH_VARARGS, NULL},
    {"wait", METHOD(Entry_wait), METH_O, NULL},
    {"set_plain_result", METHOD(Entry_set_plain_result), METH_NOARGS, NULL},
    {"set_result", METHOD(Entry_set_result), METH_O, NULL},
    {0},
};

static PyMemberDef Entry_members[] = {
    {"number", T_ULONGLONG, offsetof(Entry, number), READONLY, NULL},
    {"thread", T_ULONG, offsetof(Entry, thread), READONLY, NULL},
    {"messages", T_OBJECT, offsetof(Entry, messages), 0, NULL},
    {"replies", T_OBJECT, offsetof(Entry, replies), READONLY, NULL},
    {"failure", T_OBJECT, offsetof(Entry, failure), READONLY, NULL},
    {"outcome", T_OBJECT, offsetof(Entry, outcome), READONLY, NULL},
    {0},
};

static PyGetSetDef Entry_properties[] = {
    {"is_submitted", (getter)Entry_is_submitted, NULL, NULL, NULL},
    {"complete", (getter)Entry_complete, NULL, NULL, NULL},
    {"unclaimed_before", (getter)Entry_unclaimed_before, NULL, NULL, NULL},
    {0},
};

PyTypeObject Entry_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Entry",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = (destructor)Entry_dealloc,
    .tp_traverse = (traverseproc)Entry_traverse,
    .tp_clear = (inquiry)Entry_clear,
    .tp_weaklistoffset = offsetof(Entry, weak_references),
    .tp_methods = Entry_methods,
    .tp_members = Entry_members,
    .tp_getset = Entry_properties,
};
