/* RingWriter: the writing end of a ring. Any number of threads may share one. */
#include "core.h"

/* However large they are, this many messages may be queued, so that a pipeline can overlap. */
#define MIN_QUEUED 4

bool writer_is_closed(const RingWriter *self) {
    return self->arena->left || self->end.ring->state != TW_OPEN;
}

/* There is room when a slot is free and the queue is within its byte budget. */
int writer_probe(PyObject *writer, Watch *watch) {
    RingWriter *self = (RingWriter *)writer;
    if (writer_is_closed(self)) return 1;
    uint64_t floor = self->budget_floor;
    if (tw_ring_reached(&self->end, floor, &watch->condition)) return 1;
    if (self->alarm && self->end.cursors[self->alarm_reader].consumed < floor)
        notifier_signal((PyObject *)self->alarm);
    watch->arena = self->arena;
    return 0;
}

static void raise_floor(RingWriter *self) {
    uint64_t floor = tw_ring_floor(&self->end);
    if (floor < self->budget_floor) floor = self->budget_floor;
    while (self->end.position - floor >= MIN_QUEUED &&
           self->sent_bytes - self->sent_before[floor % self->end.ring->capacity] >=
               self->byte_budget)
        floor++;
    self->budget_floor = floor;
}

/* Cannot fail. The caller has seen room, and wakes the readers afterwards. */
void writer_publish(RingWriter *self, PyObject *staged) {
    tw_slot *slot = tw_slot_at(&self->end, self->end.position);
    self->sent_before[slot - self->end.slots] = self->sent_bytes;
    self->sent_bytes += prepared_fill_slot(self, staged, slot);
    if (self->alarm) slot->header.published_ns = tw_now_ns() & INT64_MAX;
    tw_ring_publish(&self->end);
    /* The driver takes over a result's references at once, even if nobody is waiting for it. */
    if (self->alarm && !PyBytes_CheckExact(staged) && slot->header.flags & SLOT_TRACKED)
        notifier_signal((PyObject *)self->alarm);
    raise_floor(self);
}

static void wake_reader(RingWriter *self, uint32_t reader) {
    if (tw_take_sleeper(&self->end.reader_asleep[reader]))
        arena_notify_member(self->arena, self->end.ring->members[reader]);
}

void writer_wake_readers(RingWriter *self) {
    uint32_t count = self->end.ring->readers - self->is_relayed;
    for (uint32_t i = 0; i < count; i++) wake_reader(self, i);
    if (!self->is_relayed || self->end.cursors[count].consumed == self->end.position) return;
    FastPath *fast_path = arena_notifier(self->arena)->fast_path;
    if (!fast_path || !fast_path_send(fast_path)) wake_reader(self, count);
}

static PyObject *send_staged(RingWriter *self, PyObject *staged, uint64_t deadline) {
    Py_ssize_t ready = wait_until((PyObject **)&self, 1, deadline);
    if (ready == WAIT_FAILED) return NULL;
    if (ready == WAIT_TIMED_OUT) Py_RETURN_FALSE;
    if (writer_is_closed(self)) return raise_closed();
    if (prepared_check(self, staged)) return NULL;
    writer_publish(self, staged);
    if (!tw_ring_accepted(&self->end, self->end.position - 1)) return raise_closed();
    writer_wake_readers(self);
    Py_RETURN_TRUE;
}

PyObject *writer_send(RingWriter *self, PyObject *message, uint64_t deadline) {
    PyObject *staged = prepared_stage(self, message);
    if (!staged) return NULL;
    PyObject *sent = send_staged(self, staged, deadline);
    Py_DECREF(staged);
    return sent;
}

static PyObject *RingWriter_send(RingWriter *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t deadline;
    if (check_arity("send", count, 1, 2) || parse_deadline(count > 1 ? args[1] : NULL, &deadline))
        return NULL;
    return writer_send(self, args[0], deadline);
}

static PyObject *RingWriter_absent_readers(RingWriter *self, void *Py_UNUSED(closure)) {
    unsigned long absent = 0;
    for (uint32_t i = 0; !self->arena->left && i < self->end.ring->readers; i++)
        absent += !self->end.cursors[i].is_open;
    return PyLong_FromUnsignedLong(absent);
}

static PyObject *RingWriter_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Arena *arena;
    Py_ssize_t index;
    unsigned long long byte_budget;
    Notifier *alarm = NULL;
    unsigned alarm_reader = 0;
    if (!PyArg_ParseTuple(args, "O!nK|O!I:RingWriter", &Arena_Type, &arena, &index, &byte_budget,
                          &Notifier_Type, &alarm, &alarm_reader))
        return NULL;
    tw_ring *ring = arena_find_ring(arena, index);
    if (!ring) return NULL;
    if (arena->view.member != TW_WRITER || alarm_reader >= ring->readers)
        return PyErr_Format(PyExc_ValueError, "cannot write ring %zd as this member", index);
    if (arena_open_end(arena, index)) return NULL;
    RingWriter *self = (RingWriter *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->arena = (Arena *)Py_NewRef(arena);
    self->alarm = (Notifier *)Py_XNewRef(alarm);
    self->alarm_reader = alarm_reader;
    self->byte_budget = byte_budget;
    tw_end_init(&self->end, ring, 0);
    tw_ring_tail(ring)->has_writer = true;
    if ((self->sent_before = PyMem_Calloc(ring->capacity, sizeof(uint64_t))))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void RingWriter_dealloc(RingWriter *self) {
    PyMem_Free(self->sent_before);
    Py_XDECREF(self->alarm);
    Py_DECREF(self->arena);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef RingWriter_methods[] = {
    {"stage", METHOD(prepared_stage), METH_O, NULL},
    {"send", METHOD(RingWriter_send), METH_FASTCALL, NULL},
    {0},
};

static PyGetSetDef RingWriter_properties[] = {
    {"absent_readers", (getter)RingWriter_absent_readers, NULL, NULL, NULL},
    {0},
};

static PyMemberDef RingWriter_members[] = {
    {"takes_loans", T_BOOL, offsetof(RingWriter, takes_loans), 0, NULL},
    {"is_relayed", T_BOOL, offsetof(RingWriter, is_relayed), 0, NULL},
    {0},
};

PyTypeObject RingWriter_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.RingWriter",
    .tp_basicsize = sizeof(RingWriter),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = RingWriter_new,
    .tp_dealloc = (destructor)RingWriter_dealloc,
    .tp_methods = RingWriter_methods,
    .tp_getset = RingWriter_properties,
    .tp_members = RingWriter_members,
};
