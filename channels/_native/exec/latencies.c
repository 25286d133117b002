/* Latencies, and how the driver's mailbox fills them in. */
#include "mailbox.h"

static int shift_of(uint64_t ns) { return Py_MAX(63 - __builtin_clzll(ns | 1) - BUCKET_BITS, 0); }

static void add(Latencies *self, uint64_t ns) {
    int shift = shift_of(ns);
    self->buckets[((uint64_t)shift << BUCKET_BITS) + (ns >> shift)]++;
    self->sum_ns += ns;
    self->peak_ns = Py_MAX(self->peak_ns, ns);
}

Latencies *latencies_new(void) { return (Latencies *)Latencies_Type.tp_alloc(&Latencies_Type, 0); }

void latencies_begin(Latencies *self, uint64_t began_ns) {
    if (!self->running++) self->period_began_ns = self->period_ended_ns = began_ns;
    self->began_sum_ns += began_ns;
}

void latencies_end(Latencies *self, uint64_t began_ns, uint64_t ended_ns, Outcome outcome) {
    ended_ns = Py_MAX(ended_ns, began_ns);
    if (outcome == OUTCOME_SUCCEEDED) add(self, ended_ns - began_ns);
    self->failed += outcome == OUTCOME_FAILED;
    self->ended_sum_ns += ended_ns;
    self->period_ended_ns = Py_MAX(self->period_ended_ns, ended_ns);
    if (!--self->running) self->periods_ns += self->period_ended_ns - self->period_began_ns;
}

void latencies_cancel(Latencies *self, Outcome *outcome) {
    self->cancelled += *outcome != OUTCOME_CANCELLED;
    *outcome = OUTCOME_CANCELLED;
}

/* Those of the executions come first, and then those of each port's first items. */
static Latencies *latencies_at(const Mailbox *mailbox, int number) {
    PyObject *all = mailbox->latencies;
    if (!all || !PyTuple_Check(all) || number >= PyTuple_GET_SIZE(all)) return NULL;
    PyObject *one = PyTuple_GET_ITEM(all, number);
    return Py_IS_TYPE(one, &Latencies_Type) ? (Latencies *)one : NULL;
}

static uint64_t time_of_change(const Mailbox *mailbox) {
    return mailbox->arrived_ns ? mailbox->arrived_ns : tw_now_ns();
}

void activation_start_timing(Activation *self) {
    Latencies *latencies = latencies_at(self->mailbox, 0);
    if (!latencies) return;
    latencies_begin(latencies, self->began_ns);
    self->timed_missing = self->missing;
    self->is_timed = true;
}

/* The peers' rings are emptied one by one, so the last part to be taken may not be the latest. */
void activation_time_change(Activation *self) {
    if (self->missing == self->timed_missing && self->is_live) return;
    uint64_t changed_ns = time_of_change(self->mailbox);
    self->arrived_ns = Py_MAX(self->arrived_ns, changed_ns);
    self->timed_missing = self->missing;
    Latencies *latencies = latencies_at(self->mailbox, 0);
    if ((self->missing && self->is_live) || !latencies) return;
    self->is_timed = false;
    if (self->missing || self->has_failed) note_failure(&self->outcome);
    latencies_end(latencies, self->began_ns, self->arrived_ns, self->outcome);
}

/* What is left of one that has failed is cancelled too, and that does not count. */
void activation_count_cancel(Activation *self) {
    Latencies *latencies = self->is_timed ? latencies_at(self->mailbox, 0) : NULL;
    if (latencies && !self->has_failed) latencies_cancel(latencies, &self->outcome);
}

void activation_time_first_item(Activation *self, int port) {
    Latencies *latencies = latencies_at(self->mailbox, 1 + port);
    uint64_t arrived_ns = time_of_change(self->mailbox);
    if (latencies) add(latencies, Py_MAX(arrived_ns, self->began_ns) - self->began_ns);
}

static PyObject *Latencies_add(Latencies *self, PyObject *argument) {
    uint64_t ns = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    add(self, ns);
    Py_RETURN_NONE;
}

/* A dictionary of numbers is not tracked, so no collection can run Python code while it fills. */
static PyObject *Latencies_read(Latencies *self, PyObject *Py_UNUSED(none)) {
    PyObject *counts = PyDict_New();
    for (int i = 0; counts && i < BUCKET_COUNT; i++) {
        if (!self->buckets[i]) continue;
        int shift = Py_MAX((i >> BUCKET_BITS) - 1, 0);
        uint64_t lowest = (uint64_t)(i - (shift << BUCKET_BITS)) << shift;
        PyObject *middle = PyLong_FromUnsignedLongLong(lowest + ((uint64_t)1 << shift) / 2);
        PyObject *count = PyLong_FromUnsignedLongLong(self->buckets[i]);
        if (!middle || !count || PyDict_SetItem(counts, middle, count)) Py_CLEAR(counts);
        Py_XDECREF(middle);
        Py_XDECREF(count);
    }
    uint64_t now = tw_now_ns();
    uint64_t running_ns = self->ended_sum_ns + self->running * now - self->began_sum_ns;
    uint64_t periods_ns = self->periods_ns + (self->running ? now - self->period_began_ns : 0);
    return Py_BuildValue("NKKKKKKKK", counts, self->sum_ns, self->peak_ns, now, self->running,
                         running_ns, periods_ns, self->failed, self->cancelled);
}

static PyMethodDef Latencies_methods[] = {
    {"add", METHOD(Latencies_add), METH_O, NULL},
    {"read", METHOD(Latencies_read), METH_NOARGS, NULL},
    {0},
};

PyTypeObject Latencies_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Latencies",
    .tp_basicsize = sizeof(Latencies),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_methods = Latencies_methods,
};
