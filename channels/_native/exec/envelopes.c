/* A Mailbox's traffic with its peers. */
#include "mailbox.h"

/* For a peer on another host. Its relay takes this much without a block of its own. */
#define LONGEST_PIECE (16 << 10)

static int bytes_add(Bytes *self, const void *data, size_t length) {
    if (self->end + length > self->room) {
        size_t kept = self->end - self->start, room = 2 * (kept + length) + TW_INLINE_BYTES;
        char *at = PyMem_Malloc(room);
        if (!at) return PyErr_NoMemory(), -1;
        if (kept) memcpy(at, self->at + self->start, kept);
        PyMem_Free(self->at);
        *self = (Bytes){at, 0, kept, room};
    }
    if (length) memcpy(self->at + self->end, data, length);
    self->end += length;
    return 0;
}

static void bytes_remove(Bytes *self, size_t length) {
    if ((self->start += length) == self->end) self->start = self->end = 0;
}

int peer_post(Mailbox *self, int number, Envelope envelope, const void *bytes) {
    Peer *peer = &self->peers[number];
    if (self->is_closed) return 0;
    if (!peer->writer) return PyErr_SetString(PyExc_ValueError, "no link leads there"), -1;
    self->is_dirty = true;
    if (bytes_add(&peer->unsent, &envelope, sizeof envelope)) return -1;
    if (!bytes_add(&peer->unsent, bytes, envelope.length)) return 0;
    peer->unsent.end -= sizeof envelope;
    return -1;
}

static int post_on_edge(Activation *activation, const Edge *edge, Envelope envelope,
                        PyObject *bytes) {
    envelope.execution = activation->number;
    envelope.priority = activation->priority;
    envelope.channel = (uint32_t)edge->channel & 0xffffff;
    envelope.length = bytes ? (uint32_t)PyBytes_GET_SIZE(bytes) : 0;
    const char *data = bytes ? PyBytes_AS_STRING(bytes) : NULL;
    for (int i = 0; i < edge->peers.count; i++)
        if (peer_post(activation->mailbox, edge->peers.at[i], envelope, data)) return -1;
    return 0;
}

static bool goes_inline(const Edge *edge, PyObject *message) {
    return edge->inlines && PyBytes_CheckExact(message) &&
           PyBytes_GET_SIZE(message) <= MAX_INLINE_BYTES;
}

/* Does all that can fail, and takes the snapshot. A function has sent its message by then. */
PyObject *edge_stage(Edge *edge, PyObject *message) {
    if (goes_inline(edge, message)) return Py_NewRef(message);
    PyObject *carrier = Py_XNewRef(edge->carrier);
    if (!carrier) return raise_closed();
    PyObject *staged = Py_IS_TYPE(carrier, &RingWriter_Type)
                           ? prepared_stage((RingWriter *)carrier, message)
                           : PyObject_CallOneArg(carrier, message);
    Py_DECREF(carrier);
    return staged;
}

int edge_send(Activation *activation, int number, uint64_t index, PyObject *staged) {
    Mailbox *mailbox = activation->mailbox;
    Edge *edge = &mailbox->edges[number];
    if (mailbox->is_closed) return 0;
    bool is_inline = goes_inline(edge, staged), is_sent = PyLong_CheckExact(staged);
    uint64_t weight = is_sent ? PyLong_AsUnsignedLongLongMask(staged) : prepared_bytes(staged);
    if (!is_inline && !is_sent) {
        if (PyList_Append(edge->queue, staged)) return -1;
        mailbox->queued_edges += PyList_GET_SIZE(edge->queue) == 1;
        mailbox->is_dirty = true;
    }
    EdgeState *state = &activation->edges[number];
    state->bytes += state->last_weight = weight;
    state->last_index = index;
    edge->count++;
    edge->bytes += weight;
    Envelope envelope = {.index = index, .weight = weight};
    envelope.kind = is_inline ? ENVELOPE_VALUE : ENVELOPE_BESIDE;
    return edge->announces ? post_on_edge(activation, edge, envelope, is_inline ? staged : NULL)
                           : 0;
}

int edge_end(Activation *activation, int number, uint64_t index, PyObject *failure) {
    const Edge *edge = &activation->mailbox->edges[number];
    if (edge->direction == EDGE_LOCAL) return edge_deliver_end(activation, number, index, failure);
    Envelope envelope = {.index = index, .kind = failure ? ENVELOPE_ERROR : ENVELOPE_END};
    return post_on_edge(activation, edge, envelope, failure);
}

static void flush_edge(Mailbox *self, Edge *edge) {
    RingWriter *ring = (RingWriter *)edge->carrier;
    Py_ssize_t sent = 0, count = PyList_GET_SIZE(edge->queue);
    Watch unused;
    for (; sent < count && writer_probe((PyObject *)ring, &unused); sent++)
        if (!writer_is_closed(ring)) writer_publish(ring, PyList_GET_ITEM(edge->queue, sent));
    if (sent && !writer_is_closed(ring)) writer_wake_readers(ring);
    PyList_SetSlice(edge->queue, 0, sent, NULL);
    self->queued_edges -= sent == count;
}

/* In pieces that fit in a slot, so that it needs no memory and runs no Python code. */
static int flush_to_ring(Bytes *unsent, RingWriter *ring) {
    Watch unused;
    bool has_sent = false;
    int failed = 0;
    while (unsent->end && writer_probe((PyObject *)ring, &unused)) {
        /* An odd length seldom ends between envelopes, so the reader can tell that more follows. */
        size_t length = unsent->end - unsent->start;
        if (length > TW_INLINE_BYTES) length = TW_INLINE_BYTES - 1;
        if (!writer_is_closed(ring)) {
            PyObject *piece =
                PyBytes_FromStringAndSize(unsent->at + unsent->start, (Py_ssize_t)length);
            if ((failed = !piece)) break;
            writer_publish(ring, piece);
            has_sent = true;
            Py_DECREF(piece);
        }
        bytes_remove(unsent, length);
    }
    if (has_sent && !writer_is_closed(ring)) writer_wake_readers(ring);
    return -failed;
}

static int flush_to_function(Bytes *unsent, PyObject *send) {
    for (bool is_taken = true; is_taken && unsent->end;) {
        size_t length = Py_MIN(unsent->end - unsent->start, LONGEST_PIECE);
        PyObject *taken =
            PyObject_CallFunction(send, "y#", unsent->at + unsent->start, (Py_ssize_t)length);
        if (!taken) return -1;
        if ((is_taken = taken == Py_True)) bytes_remove(unsent, length);
        Py_DECREF(taken);
    }
    return 0;
}

/* Leaves `is_dirty` set while something has found no room. */
int mailbox_flush(Mailbox *self) {
    if (!self->is_dirty || self->is_closed) return 0;
    for (int i = 0; self->queued_edges && i < self->edge_count; i++)
        if (self->edges[i].direction == EDGE_OUT && PyList_GET_SIZE(self->edges[i].queue))
            flush_edge(self, &self->edges[i]);
    self->is_dirty = self->queued_edges;
    for (int i = 0; i < self->peer_count; i++) {
        Peer *peer = &self->peers[i];
        if (!peer->unsent.end) continue;
        int failed = Py_IS_TYPE(peer->writer, &RingWriter_Type)
                         ? flush_to_ring(&peer->unsent, (RingWriter *)peer->writer)
                         : flush_to_function(&peer->unsent, peer->writer);
        peer->is_watched &= peer->unsent.end != 0;
        self->is_dirty |= failed || peer->unsent.end;
        if (failed) return -1;
    }
    return 0;
}

static tw_slot *peek(const RingReader *reader) {
    return reader->arena->left ? NULL : tw_ring_peek(&reader->end);
}

/* The message that is next on the edge's ring. An error in receiving it stands in its place. */
static int take_beside(Mailbox *self, int number, Activation *activation, uint64_t index,
                       uint64_t weight) {
    Edge *edge = &self->edges[number];
    RingReader *ring = (RingReader *)edge->carrier;
    self->arrived_ns = Py_MAX(self->arrived_ns, (uint64_t)peek(ring)->header.published_ns);
    PyObject *message = reader_take(ring, peek(ring));
    if (!message) message = take_exception(false);
    bool is_tracked = Py_IS_TYPE(message, ring->tracked_type);
    int failed = self->alarm && is_tracked && activation &&
                 mailbox_append(self->tracked, PyWeakref_NewRef(message, NULL));
    if (edge->on_arrival) {
        Py_SETREF(message, PyObject_CallOneArg(edge->on_arrival, message));
        if (!message) return -1;
    }
    if (!failed && activation) failed = edge_deliver(activation, number, index, message, weight);
    edge->dropped += !activation;
    mailbox_drop(self, message, false);
    return -failed;
}

static int take_awaited(Mailbox *self, int number) {
    Edge *edge = &self->edges[number];
    while (PyList_GET_SIZE(edge->queue) && peek((RingReader *)edge->carrier)) {
        PyObject *entry = Py_NewRef(PyList_GET_ITEM(edge->queue, 0));
        PyObject *first = PyTuple_GET_ITEM(entry, 0);
        Activation *activation = first == Py_None ? NULL : (Activation *)first;
        PyList_SetSlice(edge->queue, 0, 1, NULL);
        self->awaited_edges -= !PyList_GET_SIZE(edge->queue);
        self->arrived_ns = 0;
        int failed = take_beside(self, number, activation,
                                 PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(entry, 1)),
                                 PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(entry, 2))) ||
                     (activation && activation_unpin(activation));
        mailbox_drop(self, entry, false);
        if (failed) return -1;
    }
    return 0;
}

/* The envelope can be ahead of its message, which a slower reader or another socket holds up. */
static int expect_beside(Mailbox *self, int number, Activation *activation, Envelope envelope) {
    Edge *edge = &self->edges[number];
    if (!PyList_GET_SIZE(edge->queue) && peek((RingReader *)edge->carrier))
        return take_beside(self, number, activation, envelope.index, envelope.weight);
    PyObject *owner = activation ? (PyObject *)activation : Py_None;
    if (mailbox_append(edge->queue, Py_BuildValue("OKK", owner, envelope.index, envelope.weight)))
        return -1;
    self->awaited_edges += PyList_GET_SIZE(edge->queue) == 1;
    if (activation) activation->pins++;
    return 0;
}

static void take_credit(Activation *activation, const Edge *edge, int peer, Envelope envelope) {
    for (int i = 0; i < edge->peers.count; i++)
        if (edge->peers.at[i] == peer)
            activation->credits[edge->first_credit + i] = (Credit){envelope.index, envelope.weight};
    block_wake(&activation->blocks[edge->block], false);
}

/* The edge that an envelope is about, or -1 if it makes no sense. */
static int edge_for(const Mailbox *self, Envelope envelope) {
    int number = (int)envelope.channel < self->channel_count ? self->edge_of[envelope.channel] : -1;
    if (number < 0) return -1;
    const Edge *edge = &self->edges[number];
    if (envelope.kind == ENVELOPE_CREDIT)
        return edge->direction == EDGE_OUT && edge->block >= 0 ? number : -1;
    bool has_ring = envelope.kind != ENVELOPE_BESIDE || edge->carrier;
    return edge->direction == EDGE_IN && has_ring ? number : -1;
}

static int open_envelope(Mailbox *self, int peer, Envelope envelope, const char *data) {
    Py_ssize_t length = envelope.length;
    if (envelope.kind == ENVELOPE_NOTICE)
        return mailbox_append(self->events, Py_BuildValue("(y#)", data, length));
    int number = envelope.kind <= ENVELOPE_CREDIT ? edge_for(self, envelope) : 0;
    if (number < 0 || envelope.kind > ENVELOPE_NOTICE)
        return PyErr_SetString(PyExc_ValueError, "an envelope is malformed"), -1;
    Activation *activation;
    if (activation_find(self, envelope.execution, envelope.priority, &activation)) return -1;
    /* A notice, which has no priority, may have been the first to name the execution. */
    if (activation && envelope.priority) activation->priority = envelope.priority;
    if (envelope.kind == ENVELOPE_BESIDE) return expect_beside(self, number, activation, envelope);
    if (!activation) return self->edges[number].dropped += envelope.kind == ENVELOPE_VALUE, 0;
    switch (envelope.kind) {
    case ENVELOPE_CREDIT: return take_credit(activation, &self->edges[number], peer, envelope), 0;
    case ENVELOPE_CANCEL: return activation_cancel(activation);
    case ENVELOPE_END: return edge_deliver_end(activation, number, envelope.index, NULL);
    case ENVELOPE_DONE:
        activation->missing -= self->peers[peer].is_awaited;
        return activation_changed(activation) ? -1 : activation_unpin(activation);
    }
    PyObject *bytes = PyBytes_FromStringAndSize(data, length);
    int failed =
        !bytes || (envelope.kind == ENVELOPE_ERROR
                       ? edge_deliver_end(activation, number, envelope.index, bytes)
                       : edge_deliver(activation, number, envelope.index, bytes, envelope.weight));
    Py_XDECREF(bytes);
    return -failed;
}

static int receive_from(Mailbox *self, int number) {
    Peer *peer = &self->peers[number];
    Bytes *unparsed = &peer->unparsed;
    tw_slot *slot;
    /* One ring's worth, so that a fast writer cannot keep this going. */
    for (uint32_t left = peer->reader->end.ring->capacity; left && (slot = peek(peer->reader));
         left--) {
        self->arrived_ns = slot->header.published_ns;
        PyObject *piece = reader_take(peer->reader, slot);
        char *data;
        Py_ssize_t length;
        int failed = !piece || PyBytes_AsStringAndSize(piece, &data, &length) ||
                     bytes_add(unparsed, data, (size_t)length);
        Py_XDECREF(piece);
        while (!failed && unparsed->end - unparsed->start >= sizeof(Envelope)) {
            Envelope envelope;
            const char *next = unparsed->at + unparsed->start;
            memcpy(&envelope, next, sizeof envelope);
            if (unparsed->end - unparsed->start - sizeof envelope < envelope.length) break;
            bytes_remove(unparsed, sizeof envelope + envelope.length);
            failed = open_envelope(self, number, envelope, next + sizeof envelope);
        }
        if (failed) return -1;
    }
    return 0;
}

int mailbox_receive(Mailbox *self) {
    if (self->is_closed) return 0;
    int failed = 0, collecting = -1;
    for (int i = 0; !failed && i < self->peer_count; i++) {
        if (!self->peers[i].reader || !peek(self->peers[i].reader)) continue;
        if (self->alarm && collecting < 0) collecting = PyGC_Disable(); /* M5 */
        self->now_ns = tw_now_ns();
        failed = receive_from(self, i);
    }
    for (int i = 0; !failed && self->awaited_edges && i < self->edge_count; i++) {
        if (self->edges[i].direction != EDGE_IN || !PyList_GET_SIZE(self->edges[i].queue)) continue;
        if (self->alarm && collecting < 0) collecting = PyGC_Disable();
        failed = take_awaited(self, i);
    }
    self->arrived_ns = 0;
    if (collecting > 0) PyGC_Enable();
    return -(failed != 0);
}
