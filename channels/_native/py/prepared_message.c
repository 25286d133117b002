/* A PreparedMessage is a message copied into the arena but not yet published. Staging does all that
 * is slow or can fail, so that publishing is neither. Short bytes need no staging and stand for
 * themselves. A prepared message that is dropped gives its blocks back.
 *
 * A large frame may be staged blank, as its length, and then filled straight from a socket. */
#include "core.h"

#include <poll.h>
#include <sys/socket.h>

#include "../shm/copy.h"

#define UNLOCKED_COPY_BYTES (256 << 10)
#define FEW_FRAMES 8
/* More than any machine has. Sums stop here, so that they cannot wrap. */
#define ABSURD_BYTES (UINT64_C(1) << 62)
/* One call reads a socket for this long at most, so that other connections are served too. */
#define RECEIVE_NS 5000000u

typedef struct {
    PyObject_VAR_HEAD
    RingWriter *writer; /* NULL once published */
    tw_slot_header header;
    uint64_t total_bytes;
    uint64_t unadmitted_bytes; /* of the blocks that staging has yet to add */
    char payload[TW_INLINE_BYTES];
    uint32_t block_count;
    uint32_t blocks[];
} PreparedMessage;

static uint32_t add_block(PreparedMessage *self, uint64_t bytes, Mapping *mapping) {
    Arena *arena = self->writer->arena;
    self->unadmitted_bytes -= Py_MIN(self->unadmitted_bytes, tw_block_bytes(bytes));
    uint32_t number = arena_allocate(arena, bytes, &self->unadmitted_bytes);
    if (!number) return 0;
    self->blocks[self->block_count++] = number;
    return mapping_take(arena, number, mapping) ? 0 : number;
}

static uint32_t copy_into_block(PreparedMessage *self, const Py_buffer *frame) {
    uint32_t number = self->writer->takes_loans ? take_loan(self->writer->arena, frame) : 0;
    if (number) return self->blocks[self->block_count++] = number;
    Mapping mapping;
    number = add_block(self, (uint64_t)frame->len, &mapping);
    if (!number) return 0;
    if (frame->buf) {
        PyThreadState *thread = frame->len >= UNLOCKED_COPY_BYTES ? PyEval_SaveThread() : NULL;
        tw_copy(mapping.address, frame->buf, (size_t)frame->len);
        if (thread) PyEval_RestoreThread(thread);
    }
    mapping_return(self->writer->arena, number, mapping);
    return number;
}

static int fill_payload(PreparedMessage *self, char *payload, const Py_buffer *frames,
                        Py_ssize_t count) {
    char *next = payload + self->header.frames * sizeof(FrameEntry);
    for (Py_ssize_t i = 0; i < count; i++) {
        FrameEntry entry = {.bytes = (uint64_t)frames[i].len};
        if (frames[i].len >= LEASE_MIN_BYTES) {
            if (!(entry.block = copy_into_block(self, &frames[i]))) return -1;
        } else if (frames[i].len) {
            memcpy(next, frames[i].buf, entry.bytes);
            next += entry.bytes;
        }
        if (self->header.frames) memcpy(payload + (size_t)i * sizeof entry, &entry, sizeof entry);
    }
    return 0;
}

static void expect_block(PreparedMessage *self, uint64_t bytes) {
    self->unadmitted_bytes = Py_MIN(self->unadmitted_bytes + tw_block_bytes(bytes), ABSURD_BYTES);
}

static int fill(PreparedMessage *self, const Py_buffer *frames, Py_ssize_t count) {
    tw_slot_header *header = &self->header;
    header->bytes = header->frames * sizeof(FrameEntry);
    for (Py_ssize_t i = 0; i < count; i++) {
        self->total_bytes += (uint64_t)frames[i].len;
        if (frames[i].len < LEASE_MIN_BYTES)
            header->bytes += (uint64_t)frames[i].len;
        else if (!self->writer->takes_loans || !is_loan(self->writer->arena, &frames[i]))
            expect_block(self, (uint64_t)frames[i].len);
    }
    if (header->bytes <= TW_INLINE_BYTES) return fill_payload(self, self->payload, frames, count);
    Mapping mapping;
    expect_block(self, header->bytes);
    if (!(header->block = add_block(self, header->bytes, &mapping))) return -1;
    int result = fill_payload(self, mapping.address, frames, count);
    mapping_return(self->writer->arena, header->block, mapping);
    return result;
}

static int get_blank(PyObject *length, Py_buffer *frame) {
    *frame = (Py_buffer){.len = PyNumber_AsSsize_t(length, PyExc_MemoryError)};
    if (frame->len >= LEASE_MIN_BYTES) return 0;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "only a large frame can be blank");
    return -1;
}

/* An exporter may run Python code, so the list may change between one frame and the next. */
static int get_frame(PyObject *message, Py_ssize_t index, Py_buffer *frame) {
    PyObject *item = Py_XNewRef(PyList_Check(message) ? PyList_GetItem(message, index) : message);
    int result = !item                     ? -1
                 : PyLong_CheckExact(item) ? get_blank(item, frame)
                                           : PyObject_GetBuffer(item, frame, PyBUF_SIMPLE);
    Py_XDECREF(item);
    return result;
}

PyObject *prepared_stage_buffers(RingWriter *writer, const Py_buffer *frames, Py_ssize_t count,
                                 tw_slot_header header) {
    PreparedMessage *self = PyObject_NewVar(PreparedMessage, &PreparedMessage_Type, count + 1);
    if (!self) return NULL;
    self->writer = (RingWriter *)Py_NewRef(writer);
    self->header = header;
    self->total_bytes = self->unadmitted_bytes = self->block_count = 0;
    arena_pin(writer->arena);
    if (fill(self, frames, count)) Py_CLEAR(self);
    arena_unpin(writer->arena);
    return (PyObject *)self;
}

static PyObject *stage_frames(RingWriter *writer, PyObject *message, Py_ssize_t count,
                              tw_slot_header header) {
    Py_buffer few[FEW_FRAMES];
    Py_buffer *frames = count <= FEW_FRAMES ? few : PyMem_New(Py_buffer, (size_t)count);
    if (!frames) return PyErr_NoMemory();
    Py_ssize_t held = 0;
    while (held < count && !get_frame(message, held, &frames[held])) held++;
    PyObject *self = held == count ? prepared_stage_buffers(writer, frames, count, header) : NULL;
    while (held) PyBuffer_Release(&frames[--held]);
    if (frames != few) PyMem_Free(frames);
    return self;
}

PyObject *prepared_stage(RingWriter *writer, PyObject *message) {
    if (PyBytes_CheckExact(message)) {
        Py_ssize_t bytes = PyBytes_GET_SIZE(message);
        if (bytes <= TW_INLINE_BYTES) return Py_NewRef(message);
        return stage_frames(writer, message, 1,
                            (tw_slot_header){.frames = bytes >= LEASE_MIN_BYTES});
    }
    if (Py_IS_TYPE(message, &PreparedMessage_Type)) return Py_NewRef(message);
    if (!PyList_Check(message) || !PyList_GET_SIZE(message))
        return PyErr_Format(PyExc_TypeError, "a message is bytes or a list of frames, not %s",
                            Py_TYPE(message)->tp_name);
    tw_slot_header header = {.frames = (uint32_t)PyList_GET_SIZE(message),
                      .flags = PyList_CheckExact(message) ? 0 : SLOT_TRACKED};
    return stage_frames(writer, message, PyList_GET_SIZE(message), header);
}

int prepared_check(RingWriter *writer, PyObject *staged) {
    if (PyBytes_CheckExact(staged) || ((PreparedMessage *)staged)->writer == writer) return 0;
    PyErr_SetString(PyExc_ValueError,
                    "a prepared message is sent once, by the writer that staged it");
    return -1;
}

uint64_t prepared_bytes(PyObject *staged) {
    return PyBytes_CheckExact(staged) ? (uint64_t)PyBytes_GET_SIZE(staged)
                                      : ((PreparedMessage *)staged)->total_bytes;
}

/* Fills the slot, and returns the message's size. */
uint64_t prepared_fill_slot(RingWriter *writer, PyObject *staged, tw_slot *slot) {
    if (PyBytes_CheckExact(staged)) {
        uint64_t bytes = (uint64_t)PyBytes_GET_SIZE(staged);
        slot->header = (tw_slot_header){.bytes = bytes};
        memcpy(slot->payload, PyBytes_AS_STRING(staged), bytes);
        return bytes;
    }
    PreparedMessage *self = (PreparedMessage *)staged;
    tw_ring *ring = writer->end.ring;
    slot->header = self->header;
    if (!self->header.block) memcpy(slot->payload, self->payload, self->header.bytes);
    for (uint32_t i = 0; i < self->block_count; i++)
        tw_block_share(&writer->arena->view, self->blocks[i], ring->members, ring->readers);
    Py_CLEAR(self->writer); /* the caller has a reference too */
    return self->total_bytes;
}

/* Maps the block of a large frame, and pins the arena. Returns its number, or 0. */
static uint32_t open_frame(PreparedMessage *self, Py_ssize_t index, Py_ssize_t offset,
                           Py_ssize_t bytes, Mapping *mapping) {
    if (!self->writer || self->writer->arena->left) return raise_closed(), 0;
    Arena *arena = self->writer->arena;
    uint32_t first = self->header.block != 0;
    bool exists = index >= 0 && index < (Py_ssize_t)(self->block_count - first);
    uint32_t number = exists ? self->blocks[first + index] : 0;
    if (!exists || offset < 0 || bytes < 0 ||
        (uint64_t)offset + (uint64_t)bytes > tw_block_at(&arena->view, number)->bytes)
        return PyErr_SetString(PyExc_ValueError, "the prepared message has no such bytes"), 0;
    if (mapping_take(arena, number, mapping)) return 0;
    arena_pin(arena);
    return number;
}

static PyObject *PreparedMessage_put(PreparedMessage *self, PyObject *args) {
    Py_ssize_t index, offset;
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "nny*:put", &index, &offset, &data)) return NULL;
    Mapping mapping;
    uint32_t number = open_frame(self, index, offset, data.len, &mapping);
    if (number) {
        memcpy(mapping.address + offset, data.buf, (size_t)data.len);
        mapping_return(self->writer->arena, number, mapping);
        arena_unpin(self->writer->arena);
    }
    PyBuffer_Release(&data);
    return number ? Py_NewRef(Py_None) : NULL;
}

/* The count of bytes, 0 at the end of the connection, or a negative errno. */
static Py_ssize_t receive_awhile(int fd, char *address, Py_ssize_t bytes) {
    Py_ssize_t done = 0;
    for (uint64_t stop = tw_now_ns() + RECEIVE_NS; done < bytes && (!done || tw_now_ns() < stop);) {
        ssize_t got = recv(fd, address + done, (size_t)(bytes - done), MSG_DONTWAIT);
        if (got > 0)
            done += got;
        else if (!done)
            return got ? -errno : 0;
        else if (!got || errno != EAGAIN || poll(&(struct pollfd){fd, POLLIN, 0}, 1, 1) <= 0)
            break;
    }
    return done;
}

static PyObject *PreparedMessage_receive(PreparedMessage *self, PyObject *args) {
    Py_ssize_t index, offset, bytes, got;
    int fd;
    if (!PyArg_ParseTuple(args, "nnni:receive", &index, &offset, &bytes, &fd)) return NULL;
    Mapping mapping;
    uint32_t number = open_frame(self, index, offset, bytes, &mapping);
    if (!number) return NULL;
    Arena *arena = self->writer->arena;
    Py_BEGIN_ALLOW_THREADS
    got = receive_awhile(fd, mapping.address + offset, bytes);
    Py_END_ALLOW_THREADS
    mapping_return(arena, number, mapping);
    arena_unpin(arena);
    if (got >= 0) return PyLong_FromSsize_t(got);
    errno = (int)-got;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyMethodDef PreparedMessage_methods[] = {
    {"put", METHOD(PreparedMessage_put), METH_VARARGS, NULL},
    {"receive", METHOD(PreparedMessage_receive), METH_VARARGS, NULL},
    {0},
};

static void PreparedMessage_dealloc(PreparedMessage *self) {
    Arena *arena = self->writer ? self->writer->arena : NULL;
    if (arena && !arena->left && !arena_is_inherited(arena))
        for (uint32_t i = 0; i < self->block_count; i++)
            tw_pool_discard(&arena->pool, self->blocks[i]);
    Py_XDECREF(self->writer);
    PyObject_Free(self);
}

PyTypeObject PreparedMessage_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.PreparedMessage",
    .tp_basicsize = sizeof(PreparedMessage),
    .tp_itemsize = sizeof(uint32_t),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)PreparedMessage_dealloc,
    .tp_methods = PreparedMessage_methods,
};
