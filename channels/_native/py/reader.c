/* RingReader: one reader's end of a ring. Threads that share one get a message each. */
#include "core.h"

#include <unistd.h>

int reader_probe(PyObject *reader, Watch *watch) {
    RingReader *self = (RingReader *)reader;
    if (PyList_GET_SIZE(self->unread)) return 1;
    if (self->arena->left || tw_ring_peek(&self->end) || self->end.ring->state != TW_OPEN) return 1;
    *watch = (Watch){tw_ring_arrival(&self->end, self->end.position), self->arena};
    return 0;
}

/* A stray write in any process can reach the arena. It must cost one message, and not a wild
 * read or another value's block, so nothing that a slot says is used unchecked. */
static PyObject *raise_corrupt(void) {
    PyErr_SetString(PyExc_ValueError, "a message in shared memory has been overwritten");
    return NULL;
}

static bool is_queued(const Arena *arena, uint64_t number, uint64_t bytes) {
    if (!number || number > arena->view.header->records) return false;
    const tw_block *block = tw_block_at(&arena->view, (uint32_t)number);
    return block->holds[arena->view.member] == TW_QUEUED && bytes <= block->bytes;
}

static PyObject *unpack_frame(Arena *arena, FrameEntry entry, const char **next, const char *end) {
    if (entry.block)
        return is_queued(arena, entry.block, entry.bytes) && entry.bytes >= LEASE_MIN_BYTES
                   ? receive_block(arena, (uint32_t)entry.block, entry.bytes)
                   : raise_corrupt();
    if (entry.bytes > (uint64_t)(end - *next)) return raise_corrupt();
    *next += entry.bytes;
    return PyByteArray_FromStringAndSize(*next - entry.bytes, (Py_ssize_t)entry.bytes);
}

static void release_if_queued(Arena *arena, uint64_t number) {
    if (is_queued(arena, number, 0)) tw_block_release(&arena->view, (uint32_t)number);
}

/* Ends or leases this member's hold on each frame's block, even when it fails. */
static PyObject *unpack_frames(RingReader *self, const tw_slot_header *header,
                               const char *payload) {
    Arena *arena = self->arena;
    uint32_t count = header->frames;
    if (count * sizeof(FrameEntry) > header->bytes) return raise_corrupt();
    PyObject *frames = PyList_New(count);
    const char *next = payload + count * sizeof(FrameEntry);
    for (uint32_t i = 0; i < count; i++) {
        FrameEntry entry;
        memcpy(&entry, payload + i * sizeof entry, sizeof entry);
        PyObject *frame =
            frames ? unpack_frame(arena, entry, &next, payload + header->bytes) : NULL;
        if (frame) {
            PyList_SET_ITEM(frames, i, frame);
            self->received_bytes += entry.bytes;
        } else {
            Py_CLEAR(frames);
            release_if_queued(arena, entry.block);
        }
    }
    return frames;
}

/* Without calling the type, whose constructor would be Python code. */
static PyObject *as_subclass(PyTypeObject *type, PyObject *frames) {
    PyObject *list = type->tp_alloc(type, 0);
    if (list && PyList_SetSlice(list, 0, 0, frames)) Py_CLEAR(list);
    return list;
}

static PyObject *report_if_unfetched(PyObject *report, PyObject *message) {
    if (!PyList_Check(message) || !PyList_GET_SIZE(message)) Py_RETURN_NONE;
    PyObject *references = PyObject_GetAttrString(message, "references");
    if (references != Py_None) return references;
    Py_DECREF(references);
    PyObject *first_frame = PyList_GetItem(message, 0);
    return first_frame ? PyObject_CallOneArg(report, first_frame) : NULL;
}

PyObject *unfetched_finalizer(PyObject *Py_UNUSED(module), PyObject *report) {
    static PyMethodDef definition = {"__del__", report_if_unfetched, METH_O, NULL};
    PyObject *function = PyCFunction_New(&definition, report);
    if (function) Py_SETREF(function, PyInstanceMethod_New(function));
    return function;
}

static PyObject *unpack(RingReader *self, const tw_slot_header *header, const char *payload) {
    if (!header->frames) {
        self->received_bytes += header->bytes;
        return PyBytes_FromStringAndSize(payload, (Py_ssize_t)header->bytes);
    }
    PyObject *frames = unpack_frames(self, header, payload);
    if (frames && header->flags & SLOT_TRACKED)
        Py_SETREF(frames, as_subclass(self->tracked_type, frames));
    return frames;
}

/* For a payload that cannot be mapped. */
static void release_frames(Arena *arena, const tw_slot_header *header) {
    uint64_t offset = tw_block_at(&arena->view, header->block)->offset;
    FrameEntry entry;
    for (uint32_t i = 0; i < header->frames; i++, offset += sizeof entry)
        if (pread(arena->view.fd, &entry, sizeof entry, (off_t)offset) > 0)
            release_if_queued(arena, entry.block);
}

static PyObject *unpack_block(RingReader *self, const tw_slot_header *header) {
    mapping_prefetch(self->arena, header->block, header->bytes);
    if (!is_queued(self->arena, header->block, header->bytes)) return raise_corrupt();
    PyObject *message = NULL;
    Mapping mapping;
    if (mapping_take(self->arena, header->block, &mapping)) {
        release_frames(self->arena, header);
    } else {
        message = unpack(self, header, mapping.address);
        mapping_return(self->arena, header->block, mapping);
    }
    release_if_queued(self->arena, header->block);
    return message;
}

/* Looks at each slot once or twice, and last at the one that the reader would watch next. */
static void count_queued(RingReader *self) {
    uint64_t position = self->end.position, most = position + self->end.ring->capacity;
    if (self->arrived <= position) self->arrived = position + 1;
    /* Relaxed: nothing is read from a slot on the strength of this. */
    for (; self->arrived < most; self->arrived++) {
        const tw_slot *slot = tw_slot_at(&self->end, self->arrived);
        if (atomic_load_explicit(&slot->sequence, memory_order_relaxed) <= self->arrived) break;
    }
    self->queued_sum += self->arrived - position;
    if (self->arrived - position > self->queued_peak) self->queued_peak = self->arrived - position;
}

/* Consumes the message even when it fails, so that the next one is not stuck behind it. */
PyObject *reader_take(RingReader *self, tw_slot *slot) {
    const tw_slot_header header = slot->header;
    count_queued(self);
    /* Making a list, or an exception, may start a collection, which would run Python code. */
    int collecting = PyGC_Disable();
    PyObject *message = header.block                     ? unpack_block(self, &header)
                        : header.bytes > TW_INLINE_BYTES ? raise_corrupt()
                                                        : unpack(self, &header, slot->payload);
    if (collecting) PyGC_Enable();
    if (self->holds_slots)
        self->end.position++;
    else if (tw_ring_consume(&self->end))
        arena_notify_member(self->arena, TW_WRITER);
    return message;
}

static PyObject *take_unread(RingReader *self) {
    Py_ssize_t last = PyList_GET_SIZE(self->unread) - 1;
    PyObject *message = Py_NewRef(PyList_GET_ITEM(self->unread, last));
    if (PyList_SetSlice(self->unread, last, last + 1, NULL)) Py_CLEAR(message);
    return message;
}

PyObject *reader_receive(RingReader *self, uint64_t deadline) {
    Py_ssize_t ready = wait_until((PyObject **)&self, 1, deadline);
    if (ready == WAIT_FAILED) return NULL;
    if (ready == WAIT_TIMED_OUT) Py_RETURN_NONE;
    if (PyList_GET_SIZE(self->unread)) return take_unread(self);
    /* Looks again: the last message may have come between the probe's two loads. */
    tw_slot *slot = self->arena->left ? NULL : tw_ring_peek(&self->end);
    return slot ? reader_take(self, slot) : raise_closed();
}

static PyObject *RingReader_receive(RingReader *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t deadline;
    if (check_arity("receive", count, 0, 1) || parse_deadline(count ? args[0] : NULL, &deadline))
        return NULL;
    return reader_receive(self, deadline);
}

static PyObject *RingReader_receive_into(RingReader *self, PyObject *const *args,
                                         Py_ssize_t count) {
    uint64_t deadline;
    if (check_arity("receive_into", count, 2, 2) || parse_deadline(args[1], &deadline)) return NULL;
    if (!PyList_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected a list");
    PyObject *message = reader_receive(self, deadline);
    if (!message) return NULL;
    int failed = message != Py_None && PyList_Append(args[0], message);
    Py_DECREF(message);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *RingReader_put_back(RingReader *self, PyObject *messages) {
    if (PyList_SetSlice(self->unread, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, messages)) return NULL;
    if (PyList_GET_SIZE(self->unread)) notifier_interrupt(arena_notifier(self->arena));
    Py_RETURN_NONE;
}

static PyObject *RingReader_release(RingReader *self, PyObject *argument) {
    uint64_t count = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    if (self->arena->left) Py_RETURN_NONE;
    if (count > self->end.position || count < self->end.cursors[self->end.reader].consumed)
        return PyErr_Format(PyExc_ValueError, "this reader holds no slot of message %R", argument);
    if (tw_ring_release(&self->end, count)) arena_notify_member(self->arena, TW_WRITER);
    Py_RETURN_NONE;
}

static PyObject *RingReader_has_message(RingReader *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(PyList_GET_SIZE(self->unread) ||
                           (!self->arena->left && tw_ring_peek(&self->end)));
}

static PyObject *RingReader_has_writer(RingReader *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(!self->arena->left && tw_ring_tail(self->end.ring)->has_writer);
}

static PyObject *RingReader_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Arena *arena;
    Py_ssize_t index;
    PyTypeObject *tracked_type;
    if (!PyArg_ParseTuple(args, "O!nO!:RingReader", &Arena_Type, &arena, &index, &PyType_Type,
                          &tracked_type))
        return NULL;
    if (!PyType_IsSubtype(tracked_type, &PyList_Type))
        return PyErr_Format(PyExc_TypeError, "%s is not a subclass of list", tracked_type->tp_name);
    tw_ring *ring = arena_find_ring(arena, index);
    if (!ring) return NULL;
    uint32_t reader = 0;
    while (reader < ring->readers && ring->members[reader] != arena->view.member) reader++;
    if (reader == ring->readers)
        return PyErr_Format(PyExc_ValueError, "cannot read ring %zd as this member", index);
    if (arena_open_end(arena, index)) return NULL;
    RingReader *self = (RingReader *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->arena = (Arena *)Py_NewRef(arena);
    self->tracked_type = (PyTypeObject *)Py_NewRef(tracked_type);
    tw_end_init(&self->end, ring, reader);
    self->end.cursors[reader].is_open = true;
    if (!(self->unread = PyList_New(0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void RingReader_dealloc(RingReader *self) {
    Py_XDECREF(self->unread);
    Py_DECREF(self->tracked_type);
    Py_DECREF(self->arena);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef RingReader_methods[] = {
    {"receive", METHOD(RingReader_receive), METH_FASTCALL, NULL},
    {"receive_into", METHOD(RingReader_receive_into), METH_FASTCALL, NULL},
    {"put_back", METHOD(RingReader_put_back), METH_O, NULL},
    {"release", METHOD(RingReader_release), METH_O, NULL},
    {0},
};

static PyGetSetDef RingReader_properties[] = {
    {"has_message", (getter)RingReader_has_message, NULL, NULL, NULL},
    {"has_writer", (getter)RingReader_has_writer, NULL, NULL, NULL},
    {0},
};

static PyMemberDef RingReader_members[] = {
    {"received", T_ULONGLONG, offsetof(RingReader, end.position), READONLY, NULL},
    {"holds_slots", T_BOOL, offsetof(RingReader, holds_slots), 0, NULL},
    {"received_bytes", T_ULONGLONG, offsetof(RingReader, received_bytes), 0, NULL},
    {"queued_sum", T_ULONGLONG, offsetof(RingReader, queued_sum), READONLY, NULL},
    {"queued_peak", T_ULONGLONG, offsetof(RingReader, queued_peak), READONLY, NULL},
    {0},
};

PyTypeObject RingReader_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.RingReader",
    .tp_basicsize = sizeof(RingReader),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = RingReader_new,
    .tp_dealloc = (destructor)RingReader_dealloc,
    .tp_methods = RingReader_methods,
    .tp_getset = RingReader_properties,
    .tp_members = RingReader_members,
};
