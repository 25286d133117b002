/* Rounds: the base of Messenger. It runs the rounds of a collective in which nothing goes wrong,
 * and calls the subclass for everything else. messenger.py has the protocol. */
#include "core.h"

#define NUMBER_BYTES 8
#define FEW_MEMBERS 8
#define PLANS 32
#define LOOKS 256

typedef struct {
    PyObject *link, *inbox;
    RingWriter *writer;
    RingReader *reader;
    Py_ssize_t rank;
} Peer;

/* How to allreduce arrays of one dtype and size. `words` is None if the subclass must do it. */
typedef struct {
    PyObject *dtype, *op, *words, *reducer;
    Py_ssize_t bytes, piece_bytes;
} Plan;

typedef struct {
    PyObject_HEAD
    Peer *peers;
    Py_ssize_t peer_count, rank;
    unsigned long long calls;
    unsigned long thread;
    double brief;
    PyObject *header, *notice, *array_type, *locate, *make_plan;
    Plan plans[PLANS];
} Rounds;

static PyObject *dtype_name, *append_name, *popleft_name;

static int begin(Rounds *self, PyObject *words) {
    PyObject *header = PyBytes_FromStringAndSize(NULL, NUMBER_BYTES + PyBytes_GET_SIZE(words));
    if (!header) return -1;
    char *bytes = PyBytes_AS_STRING(header);
    self->calls++;
    for (int i = 0; i < NUMBER_BYTES; i++)
        bytes[NUMBER_BYTES - 1 - i] = (char)(self->calls >> 8 * i);
    memcpy(bytes + NUMBER_BYTES, PyBytes_AS_STRING(words), (size_t)PyBytes_GET_SIZE(words));
    self->thread = PyThread_get_thread_ident();
    Py_XSETREF(self->header, header);
    Py_XSETREF(self->notice, Py_NewRef(Py_None));
    return 0;
}

static int check(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Says why, if the error is that a ring is shut, or that leaving has emptied an inbox. */
static int fail(Rounds *self, const Peer *peer) {
    if (!PyErr_ExceptionMatches(RingClosed) && !PyErr_ExceptionMatches(PyExc_IndexError)) return -1;
    PyErr_Clear();
    return check(PyObject_CallMethod((PyObject *)self, "_raise_why_shut", "O", peer->link)), -1;
}

static uint64_t brief_deadline(const Rounds *self) {
    return tw_now_ns() + (uint64_t)(self->brief * 1e9);
}

/* Returns 1 if it is sent, and 0 if there was no room. */
static int send_piece(Rounds *self, const Peer *peer, const Py_buffer *piece) {
    PyObject *header = Py_NewRef(self->header); /* staging may let other threads run */
    Py_buffer frames[] = {{.buf = PyBytes_AS_STRING(header), .len = PyBytes_GET_SIZE(header)},
                          *piece};
    PyObject *staged =
        prepared_stage_buffers(peer->writer, frames, 2, (tw_slot_header){.frames = 2});
    Py_DECREF(header);
    PyObject *sent = staged ? writer_send(peer->writer, staged, 0) : NULL;
    if (sent == Py_False) Py_SETREF(sent, writer_send(peer->writer, staged, brief_deadline(self)));
    Py_XDECREF(staged);
    return check(sent) ? -1 : sent == Py_True;
}

/* The header of a message, if it has the form of a piece or of a notice. */
static PyObject *header_of(PyObject *message) {
    if (!PyList_Check(message) || PyList_GET_SIZE(message) != 2) return NULL;
    PyObject *header = PyList_GET_ITEM(message, 0);
    return PyByteArray_Check(header) && PyByteArray_GET_SIZE(header) > NUMBER_BYTES ? header : NULL;
}

static bool is_awaited(const Rounds *self, PyObject *message) {
    PyObject *header = header_of(message);
    Py_ssize_t bytes = PyBytes_GET_SIZE(self->header);
    return header && PyByteArray_GET_SIZE(header) == bytes &&
           !memcmp(PyByteArray_AS_STRING(header), PyBytes_AS_STRING(self->header), (size_t)bytes);
}

/* Members that are in step miss each other by less than it costs to begin a real wait. */
static tw_slot *imminent_slot(RingReader *reader) {
    tw_slot *slot = NULL;
    if (!reader->arena->left && !PyList_GET_SIZE(reader->unread))
        for (int looks = 0; !slot && looks < LOOKS; looks++) slot = tw_ring_peek(&reader->end);
    return slot;
}

/* The inbox comes before the ring, even if another thread or a signal's handler fills it during the
 * wait: the pieces of one call have one header, so only their order tells them apart. */
static PyObject *oldest_message(Rounds *self, const Peer *peer) {
    if (PyObject_Size(peer->inbox) <= 0) {
        tw_slot *slot = imminent_slot(peer->reader);
        if (slot) return reader_take(peer->reader, slot);
        if (wait_until((PyObject **)&peer->reader, 1, brief_deadline(self)) == WAIT_FAILED)
            return NULL;
        if (PyObject_Size(peer->inbox) <= 0) return reader_receive(peer->reader, 0);
    }
    return PyObject_CallMethodNoArgs(peer->inbox, popleft_name);
}

static PyObject *next_message(Rounds *self, const Peer *peer) {
    PyObject *message = oldest_message(self, peer);
    if (!message || is_awaited(self, message)) return message;
    int failed =
        message != Py_None && check(PyObject_CallMethod(peer->inbox, "appendleft", "(O)", message));
    Py_DECREF(message);
    return failed ? NULL : PyObject_CallMethod((PyObject *)self, "_await_piece", "O", peer->link);
}

/* A member that comes after a peer has given up must fail too, though the peer's piece is here.
 * Otherwise one might repeat the call while the other went on. */
static int look_for_notice(Rounds *self, const Peer *peer) {
    RingReader *reader = peer->reader;
    for (tw_slot *slot; !reader->arena->left && (slot = tw_ring_peek(&reader->end));) {
        PyObject *message = reader_take(reader, slot);
        int failed =
            !message || check(PyObject_CallMethodOneArg(peer->inbox, append_name, message));
        Py_XDECREF(message);
        if (failed) return -1;
    }
    for (Py_ssize_t i = 0; i < PyObject_Size(peer->inbox); i++) {
        PyObject *message = PySequence_GetItem(peer->inbox, i);
        if (!message) return -1;
        PyObject *header = header_of(message);
        bool is_piece = header && PyByteArray_AS_STRING(header)[NUMBER_BYTES] != '!';
        Py_DECREF(message);
        if (!is_piece)
            return check(PyObject_CallMethod((PyObject *)self, "_catch_up", "O", peer->link));
    }
    return 0;
}

/* Copies, as a traceback may keep them for longer than the caller keeps its arrays. */
static int await_room(Rounds *self, const Py_buffer *pieces, const Peer *first) {
    PyObject *unsent = PyDict_New();
    for (const Peer *peer = first; unsent && peer < self->peers + self->peer_count; peer++) {
        PyObject *piece = PyBytes_FromStringAndSize(pieces[peer->rank].buf, pieces[peer->rank].len);
        if (!piece || PyDict_SetItem(unsent, peer->link, piece)) Py_CLEAR(unsent);
        Py_XDECREF(piece);
    }
    return unsent ? check(PyObject_CallMethod((PyObject *)self, "_await_room", "N", unsent)) : -1;
}

/* One round. `pieces` are by rank, and each peer's is replaced by what that peer has sent. The
 * caller releases them all, even after a failure. */
static int swap(Rounds *self, Py_buffer *pieces) {
    const Peer *end = self->peers + self->peer_count;
    for (const Peer *peer = self->peers; peer < end; peer++) {
        int sent = send_piece(self, peer, &pieces[peer->rank]);
        if (sent < 0 || (!sent && await_room(self, pieces, peer))) return fail(self, peer);
        if (!sent) break;
    }
    for (const Peer *peer = self->peers; peer < end; peer++) {
        Py_buffer *piece = &pieces[peer->rank];
        PyBuffer_Release(piece);
        PyObject *message = next_message(self, peer);
        PyObject *payload = message ? PyList_GetItem(message, 1) : NULL;
        int failed = !payload || PyObject_GetBuffer(payload, piece, PyBUF_SIMPLE);
        Py_XDECREF(message);
        if (failed || look_for_notice(self, peer)) return fail(self, peer);
    }
    return 0;
}

static void release_all(Py_buffer *pieces, Py_ssize_t count) {
    while (count) PyBuffer_Release(&pieces[--count]);
}

static PyObject *Rounds_swap(Rounds *self, PyObject *list) {
    Py_ssize_t size = self->peer_count + 1, held = 0;
    if (!self->header || !PyList_Check(list) || PyList_GET_SIZE(list) != size)
        return PyErr_Format(PyExc_ValueError, "a round needs a call, and %zd pieces", size);
    Py_buffer *pieces = PyMem_New(Py_buffer, (size_t)size);
    if (!pieces) return PyErr_NoMemory();
    for (PyObject *piece; held < size && (piece = PyList_GetItem(list, held)); held++)
        if (PyObject_GetBuffer(piece, &pieces[held], PyBUF_SIMPLE)) break;
    int failed = held < size || swap(self, pieces);
    for (Py_ssize_t rank = 0; !failed && rank < size; rank++)
        failed = rank != self->rank && PyList_SetItem(list, rank, Py_NewRef(pieces[rank].obj));
    release_all(pieces, held);
    PyMem_Free(pieces);
    return failed ? NULL : Py_NewRef(Py_None);
}

/* The dtype of an array whose memory is its elements, after filling `view`. Otherwise NULL, with
 * or without an error. */
static PyObject *open_array(Rounds *self, PyObject *array, Py_buffer *view, int flags) {
    if (Py_IS_TYPE(array, (PyTypeObject *)self->array_type)) {
        if (PyObject_GetBuffer(array, view, flags)) return PyErr_Clear(), NULL;
        return PyObject_GetAttr(array, dtype_name);
    }
    PyObject *found = PyObject_CallOneArg(self->locate, array), *dtype = NULL;
    if (found && PyTuple_Check(found) && PyTuple_GET_SIZE(found) == 3) {
        view->buf = PyLong_AsVoidPtr(PyTuple_GET_ITEM(found, 0));
        view->len = PyLong_AsSsize_t(PyTuple_GET_ITEM(found, 1));
        if (!PyErr_Occurred()) dtype = Py_NewRef(PyTuple_GET_ITEM(found, 2));
    }
    Py_XDECREF(found);
    return dtype;
}

static void clear_plan(Plan *plan) {
    Py_CLEAR(plan->dtype);
    Py_CLEAR(plan->op);
    Py_CLEAR(plan->words);
    Py_CLEAR(plan->reducer);
}

static const Plan *find_plan(Rounds *self, PyObject *dtype, Py_ssize_t bytes, PyObject *op) {
    uint64_t key = (uintptr_t)dtype + 3 * (uintptr_t)op + (uint64_t)bytes;
    Plan *plan = &self->plans[(key * UINT64_C(0x9e3779b97f4a7c15) >> 56) % PLANS];
    if (plan->dtype == dtype && plan->op == op && plan->bytes == bytes) return plan;
    PyObject *found = PyObject_CallFunction(self->make_plan, "OOnO", self, dtype, bytes, op);
    PyObject *words = Py_None, *reducer = Py_None;
    Py_ssize_t piece_bytes = 0;
    if (!found) return NULL;
    if (found != Py_None && !PyArg_ParseTuple(found, "SOn", &words, &reducer, &piece_bytes))
        return Py_DECREF(found), NULL;
    Plan old = *plan;
    *plan = (Plan){Py_NewRef(dtype),   Py_NewRef(op), Py_NewRef(words),
                   Py_NewRef(reducer), bytes,         piece_bytes};
    clear_plan(&old);
    Py_DECREF(found);
    return plan;
}

/* `arrays` are those of this member's own piece, and of `out`. */
static int reduce_pieces(PyObject *reducer, PyObject *const *arrays, const Py_buffer *out,
                         const Py_buffer *pieces, Py_ssize_t count) {
    Kernel kernel = kernel_of(reducer);
    if (kernel) return reduce_buffers(kernel, out, pieces, (size_t)count);
    PyObject *parts = PyList_New(0);
    for (const Py_buffer *piece = pieces; parts && piece < pieces + count; piece++) {
        PyObject *part =
            piece->obj ? Py_NewRef(piece->obj) : span_in(arrays[0], piece->buf, piece->len);
        if (!part || PyList_Append(parts, part)) Py_CLEAR(parts);
        Py_XDECREF(part);
    }
    if (!parts) return -1;
    PyObject *target = span_in(arrays[1], out->buf, out->len);
    return check(PyObject_CallFunction(reducer, "NN", target, parts));
}

/* As the direct way of `algorithms.reduce`, message for message. */
static int allreduce(Rounds *self, Plan plan, PyObject *const *arrays, char *source, char *target) {
    Py_ssize_t size = self->peer_count + 1, at = 0;
    Py_buffer few[FEW_MEMBERS];
    Py_buffer *pieces = size <= FEW_MEMBERS ? few : PyMem_New(Py_buffer, (size_t)size);
    if (!pieces) return PyErr_NoMemory(), -1;
    Py_INCREF(plan.reducer); /* a signal's handler could replace the plan */
    int failed = begin(self, plan.words);
    while (!failed) {
        Py_buffer out = {.buf = target + at, .len = Py_MIN(plan.piece_bytes, plan.bytes - at)};
        for (Py_ssize_t rank = 0; rank < size; rank++)
            pieces[rank] = (Py_buffer){.buf = source + at, .len = out.len};
        failed = swap(self, pieces) || reduce_pieces(plan.reducer, arrays, &out, pieces, size);
        release_all(pieces, size);
        if ((at += out.len) == plan.bytes) break;
        failed = failed || PyErr_CheckSignals();
    }
    Py_DECREF(plan.reducer);
    if (pieces != few) PyMem_Free(pieces);
    return failed;
}

static bool are_same_or_apart(const Py_buffer *one, const Py_buffer *other) {
    uintptr_t first = (uintptr_t)one->buf, second = (uintptr_t)other->buf;
    uintptr_t distance = first > second ? first - second : second - first;
    return one->len == other->len && (!distance || distance >= (uintptr_t)one->len);
}

static PyObject *Rounds_allreduce(Rounds *self, PyObject *const *args, Py_ssize_t count) {
    if (check_arity("allreduce", count, 3, 3)) return NULL;
    if (!self->peer_count) Py_RETURN_FALSE;
    Py_buffer target = {0}, apart = {0}, *source = args[0] == args[1] ? &target : &apart;
    PyObject *dtype = open_array(self, args[1], &target, PyBUF_WRITABLE);
    if (dtype && source != &target) {
        PyObject *other = open_array(self, args[0], source, PyBUF_SIMPLE);
        if (other != dtype || !are_same_or_apart(source, &target)) Py_CLEAR(dtype);
        Py_XDECREF(other);
    }
    const Plan *plan = dtype ? find_plan(self, dtype, target.len, args[2]) : NULL;
    bool is_done =
        plan && plan->words != Py_None && !allreduce(self, *plan, args, source->buf, target.buf);
    Py_XDECREF(dtype);
    PyBuffer_Release(&apart);
    PyBuffer_Release(&target);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_done);
}

static PyObject *Rounds_begin(Rounds *self, PyObject *words) {
    if (!PyBytes_Check(words)) return PyErr_Format(PyExc_TypeError, "a call's words are bytes");
    return begin(self, words) ? NULL : Py_NewRef(Py_None);
}

static int Rounds_init(Rounds *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *peers, *array_type, *locate, *make_plan;
    if (self->peers) return PyErr_SetString(PyExc_TypeError, "Rounds is initialized once"), -1;
    if (!PyArg_ParseTuple(args, "nO!O!OO:Rounds", &self->rank, &PyTuple_Type, &peers, &PyType_Type,
                          &array_type, &locate, &make_plan))
        return -1;
    if (!popleft_name && !((dtype_name = PyUnicode_InternFromString("dtype")) &&
                           (append_name = PyUnicode_InternFromString("append")) &&
                           (popleft_name = PyUnicode_InternFromString("popleft"))))
        return -1;
    Py_ssize_t count = PyTuple_GET_SIZE(peers);
    if (count >= MAX_PARTS) return PyErr_SetString(PyExc_ValueError, "too many members"), -1;
    if (!(self->peers = PyMem_New(Peer, (size_t)count))) return PyErr_NoMemory(), -1;
    self->array_type = Py_NewRef(array_type);
    self->locate = Py_NewRef(locate);
    self->make_plan = Py_NewRef(make_plan);
    for (Peer *peer = self->peers; self->peer_count < count; peer++, self->peer_count++) {
        if (!PyArg_Parse(PyTuple_GET_ITEM(peers, self->peer_count), "(OnO!O!O)", &peer->link,
                         &peer->rank, &RingWriter_Type, &peer->writer, &RingReader_Type,
                         &peer->reader, &peer->inbox))
            return -1;
        if ((size_t)peer->rank > (size_t)count || (size_t)self->rank > (size_t)count)
            return PyErr_SetString(PyExc_ValueError, "a rank is outside the group"), -1;
        Py_INCREF(peer->link), Py_INCREF(peer->inbox);
        Py_INCREF(peer->writer), Py_INCREF(peer->reader);
    }
    return 0;
}

/* Nothing that it holds refers back to it, so it takes no part in garbage collection. */
static void Rounds_dealloc(Rounds *self) {
    for (Peer *peer = self->peers; self->peer_count--; peer++) {
        Py_DECREF(peer->link), Py_DECREF(peer->inbox);
        Py_DECREF(peer->writer), Py_DECREF(peer->reader);
    }
    PyMem_Free(self->peers);
    for (int i = 0; i < PLANS; i++) clear_plan(&self->plans[i]);
    Py_XDECREF(self->header), Py_XDECREF(self->notice);
    Py_XDECREF(self->array_type), Py_XDECREF(self->locate), Py_XDECREF(self->make_plan);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef Rounds_methods[] = {
    {"_begin", METHOD(Rounds_begin), METH_O, NULL},
    {"_swap", METHOD(Rounds_swap), METH_O, NULL},
    {"allreduce", METHOD(Rounds_allreduce), METH_FASTCALL, NULL},
    {0},
};

static PyMemberDef Rounds_members[] = {
    {"rank", T_PYSSIZET, offsetof(Rounds, rank), READONLY, NULL},
    {"calls", T_ULONGLONG, offsetof(Rounds, calls), READONLY, NULL},
    {"_header", T_OBJECT, offsetof(Rounds, header), READONLY, NULL},
    {"_thread", T_ULONG, offsetof(Rounds, thread), 0, NULL},
    {"_brief", T_DOUBLE, offsetof(Rounds, brief), 0, NULL},
    {"_notice", T_OBJECT, offsetof(Rounds, notice), 0, NULL},
    {0},
};

PyTypeObject Rounds_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Rounds",
    .tp_basicsize = sizeof(Rounds),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)Rounds_init,
    .tp_dealloc = (destructor)Rounds_dealloc,
    .tp_methods = Rounds_methods,
    .tp_members = Rounds_members,
};
