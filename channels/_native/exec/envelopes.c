/* A Mailbox's traffic with its peers. */
#include "mailbox.h"

/* For a peer on another host. Its relay takes this much without a block of its own. */
#define LONGEST_PIECE (16 << 10)

int bytes_add(Bytes *self, const void *data, size_t length) {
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

static size_t head_bytes(const Mailbox *self, const Peer *peer) {
    return sizeof(Envelope) + (self->replication.role || peer->member.pool ? sizeof(Address) : 0);
}

int peer_post(Mailbox *self, int number, Envelope envelope, Address address, const void *bytes) {
    if (self->is_closed || number < 0) return 0;
    Peer *peer = &self->peers[number];
    if (!peer->writer) return PyErr_SetString(PyExc_ValueError, "no link leads there"), -1;
    self->is_dirty = true;
    struct {
        Envelope envelope;
        Address address;
    } head = {envelope, address};
    if (bytes_add(&peer->unsent, &head, head_bytes(self, peer))) return -1;
    if (!bytes_add(&peer->unsent, bytes, envelope.length)) return 0;
    peer->unsent.end -= head_bytes(self, peer);
    return -1;
}

int post_on_edge(Activation *activation, int number, Envelope envelope, PyObject *bytes) {
    Mailbox *mailbox = activation->mailbox;
    const Edge *edge = &mailbox->edges[number];
    envelope.execution = activation->number;
    envelope.priority = activation->priority;
    envelope.channel = (uint32_t)edge->channel & 0xffffff;
    envelope.length = bytes ? (uint32_t)PyBytes_GET_SIZE(bytes) : 0;
    const char *data = bytes ? PyBytes_AS_STRING(bytes) : NULL;
    Route route;
    const Carrier *lane = edge->far_party < 0 ? NULL : edge_carrier(activation, number, &route);
    if (lane) {
        activation->call.recipients |= recipient_bit(lane->peer);
        return peer_post(mailbox, lane->peer, envelope, (Address){route.ticket, activation->key},
                         data);
    }
    for (int i = 0; i < edge->peers.count; i++)
        if (peer_post(mailbox, edge->peers.at[i], envelope, (Address){0}, data)) return -1;
    return 0;
}

bool goes_inline(const Carrier *carrier, PyObject *message) {
    return carrier->inlines && PyBytes_CheckExact(message) &&
           PyBytes_GET_SIZE(message) <= MAX_INLINE_BYTES;
}

/* Does all that can fail, and takes the snapshot. A function has sent its message by then. */
PyObject *carrier_stage(Carrier *carrier, PyObject *message) {
    if (goes_inline(carrier, message)) return Py_NewRef(message);
    PyObject *end = Py_XNewRef(carrier->end);
    if (!end) return raise_closed();
    PyObject *staged = Py_IS_TYPE(end, &RingWriter_Type)
                           ? prepared_stage((RingWriter *)end, message)
                           : PyObject_CallOneArg(end, message);
    Py_DECREF(end);
    return staged;
}

int edge_send(Activation *activation, int number, uint64_t index, PyObject *staged) {
    Mailbox *mailbox = activation->mailbox;
    Edge *edge = &mailbox->edges[number];
    Route route;
    Carrier *carrier = mailbox->is_closed ? NULL : edge_carrier(activation, number, &route);
    if (!carrier) return 0;
    bool is_inline = goes_inline(carrier, staged), is_sent = PyLong_CheckExact(staged);
    uint64_t weight = is_sent ? PyLong_AsUnsignedLongLongMask(staged) : prepared_bytes(staged);
    if (!is_inline && !is_sent) {
        if (PyList_Append(carrier->queue, staged)) return -1;
        if (!carrier->link.next) link_insert(&mailbox->backlogged, &carrier->link);
        mailbox->queued_edges += PyList_GET_SIZE(carrier->queue) == 1;
        mailbox->is_dirty = true;
    }
    if (edge->far_party >= 0) {
        activation->call.recipients |= recipient_bit(carrier->peer);
        mailbox->peers[carrier->peer].receipts.may_lose |= is_sent;
    }
    EdgeState *state = &activation->edges[number];
    state->bytes += state->last_weight = weight;
    state->last_index = index;
    state->has_begun = true;
    edge->count++;
    edge->bytes += weight;
    Envelope envelope = {.index = index, .weight = weight};
    envelope.kind = is_inline ? ENVELOPE_VALUE : ENVELOPE_BESIDE;
    if (!carrier->announces) return 0;
    return post_on_edge(activation, number, envelope, is_inline ? staged : NULL);
}

int edge_end(Activation *activation, int number, uint64_t index, PyObject *failure) {
    const Edge *edge = &activation->mailbox->edges[number];
    if (edge->direction == EDGE_LOCAL) return edge_deliver_end(activation, number, index, failure);
    Envelope envelope = {.index = index, .kind = failure ? ENVELOPE_ERROR : ENVELOPE_END};
    return post_on_edge(activation, number, envelope, failure);
}

static void flush_carrier(Mailbox *self, Carrier *carrier) {
    RingWriter *ring = (RingWriter *)carrier->end;
    Py_ssize_t sent = 0, count = PyList_GET_SIZE(carrier->queue);
    Watch unused;
    for (; sent < count && writer_probe((PyObject *)ring, &unused); sent++)
        if (!writer_is_closed(ring)) writer_publish(ring, PyList_GET_ITEM(carrier->queue, sent));
    if (sent && !writer_is_closed(ring)) writer_wake_readers(ring);
    PyList_SetSlice(carrier->queue, 0, sent, NULL);
    if (sent < count) return;
    self->queued_edges--;
    link_remove(&carrier->link);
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

static int flush_peers(Mailbox *self, int first, int last) {
    for (int i = first; i < last; i++) {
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

/* Leaves `is_dirty` set while something has found no room. */
int mailbox_flush(Mailbox *self) {
    if (!self->is_dirty || self->is_closed) return 0;
    for (Link *link = self->backlogged.next, *next; link != &self->backlogged; link = next) {
        next = link->next;
        flush_carrier(self, LINK_OWNER(link, Carrier));
    }
    if (self->replication.role && (flush_peers(self, 1, self->peer_count) || calls_settle(self)))
        return -1;
    self->is_dirty = self->queued_edges;
    return flush_peers(self, 0, self->peer_count);
}

static tw_slot *peek(const RingReader *reader) {
    return reader->arena->left ? NULL : tw_ring_peek(&reader->end);
}

/* The message that is next on the carrier's ring, or else `error`. An error in receiving it stands
 * in its place too. */
static int take_beside(Mailbox *self, Carrier *carrier, Activation *activation, uint64_t index,
                       uint64_t weight, PyObject *error) {
    RingReader *ring = (RingReader *)carrier->end;
    if (!error) self->arrived_ns = Py_MAX(self->arrived_ns, (uint64_t)peek(ring)->header.published_ns);
    PyObject *message = error ? Py_NewRef(error) : reader_take(ring, peek(ring));
    if (!message) message = take_exception(false);
    bool is_tracked = Py_IS_TYPE(message, ring->tracked_type);
    int failed = self->alarm && is_tracked && activation &&
                 mailbox_append(self->tracked, PyWeakref_NewRef(message, NULL));
    if (carrier->on_arrival) {
        Py_SETREF(message, PyObject_CallOneArg(carrier->on_arrival, message));
        if (!message) return -1;
    }
    if (!failed && activation)
        failed = edge_deliver(activation, carrier->edge, index, message, weight);
    self->edges[carrier->edge].dropped += !activation;
    mailbox_drop(self, message, false);
    self->peers[carrier->peer].taken++;
    return -(failed || peer_echo(self, carrier->peer));
}

/* With an `error`, that stands for each message that has not come. */
static int take_awaited(Mailbox *self, Carrier *carrier, PyObject *error) {
    while (PyList_GET_SIZE(carrier->queue)) {
        bool has_come = peek((RingReader *)carrier->end);
        if (!has_come && !error) break;
        PyObject *entry = Py_NewRef(PyList_GET_ITEM(carrier->queue, 0));
        PyObject *first = PyTuple_GET_ITEM(entry, 0);
        Activation *activation = first == Py_None ? NULL : (Activation *)first;
        PyList_SetSlice(carrier->queue, 0, 1, NULL);
        if (!PyList_GET_SIZE(carrier->queue)) self->awaited_edges--, link_remove(&carrier->link);
        self->arrived_ns = 0;
        int failed = take_beside(self, carrier, activation,
                                 PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(entry, 1)),
                                 PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(entry, 2)),
                                 has_come ? NULL : error) ||
                     (activation && activation_unpin(activation));
        mailbox_drop(self, entry, false);
        if (failed) return -1;
    }
    return 0;
}

/* Its peer has gone. */
int carrier_abandon(Mailbox *self, Carrier *carrier, PyObject *error) {
    if (!carrier->link.next) return 0;
    if (self->edges[carrier->edge].direction == EDGE_IN) return take_awaited(self, carrier, error);
    self->queued_edges--;
    link_remove(&carrier->link);
    return 0;
}

/* The envelope can be ahead of its message, which a slower reader or another socket holds up. */
static int expect_beside(Mailbox *self, Carrier *carrier, Activation *activation,
                         Envelope envelope) {
    self->peers[carrier->peer].expected++;
    if (!PyList_GET_SIZE(carrier->queue) && peek((RingReader *)carrier->end))
        return take_beside(self, carrier, activation, envelope.index, envelope.weight, NULL);
    PyObject *owner = activation ? (PyObject *)activation : Py_None;
    if (mailbox_append(carrier->queue,
                       Py_BuildValue("OKK", owner, envelope.index, envelope.weight)))
        return -1;
    if (!carrier->link.next) self->awaited_edges++, link_insert(&self->awaiting, &carrier->link);
    if (activation) activation->pins++;
    return 0;
}

static void take_credit(Activation *activation, const Edge *edge, int peer, Envelope envelope) {
    Credit credit = {envelope.index, envelope.weight};
    if (edge->far_party >= 0) activation->credits[edge->first_credit] = credit;
    for (int i = 0; i < edge->peers.count; i++)
        if (edge->peers.at[i] == peer) activation->credits[edge->first_credit + i] = credit;
    block_wake(&activation->blocks[edge->block], false);
}

static int raise_malformed(void) {
    PyErr_SetString(PyExc_ValueError, "an envelope is malformed");
    return -1;
}

/* Of the edge that an envelope is about, or NULL if it makes no sense. */
static Carrier *carrier_for(const Mailbox *self, int peer, Envelope envelope) {
    int number = (int)envelope.channel < self->channel_count ? self->edge_of[envelope.channel] : -1;
    if (number < 0) return NULL;
    Edge *edge = &self->edges[number];
    Carrier *lanes = self->peers[peer].carriers;
    Carrier *carrier = edge->far_party < 0 ? &edge->carrier : lanes ? &lanes[number] : NULL;
    if (!carrier || !carrier->queue) return NULL;
    if (envelope.kind == ENVELOPE_CREDIT)
        return edge->direction == EDGE_OUT && edge->block >= 0 ? carrier : NULL;
    bool has_ring = envelope.kind != ENVELOPE_BESIDE || carrier->end;
    return edge->direction == EDGE_IN && has_ring ? carrier : NULL;
}

/* A reader learns which replica writes its stream only from what that sends. */
static int meet_writer(Mailbox *self, int peer, int number, Activation *activation,
                       Envelope envelope, uint64_t ticket) {
    const Edge *edge = &self->edges[number];
    if (!edge->is_routed || !edge->is_stream || envelope.kind == ENVELOPE_CREDIT) return 0;
    if (activation) {
        activation->edges[number].has_begun = true;
        activation->edges[number].writer = (Route){ticket, self->peers[peer].party};
        return 0;
    }
    if (envelope.kind == ENVELOPE_END || envelope.kind == ENVELOPE_ERROR) return 0;
    envelope.kind = ENVELOPE_CREDIT, envelope.index = NEVER, envelope.length = 0;
    return peer_post(self, peer, envelope, (Address){ticket, 0}, NULL);
}

static int open_on_edge(Mailbox *self, int peer, Envelope envelope, Address address,
                        const char *data) {
    Carrier *carrier = carrier_for(self, peer, envelope);
    if (!carrier) return raise_malformed();
    int number = carrier->edge;
    Activation *activation;
    uint64_t key = self->replication.role ? address.to : envelope.execution;
    if (activation_find(self, key, &envelope, &activation) ||
        meet_writer(self, peer, number, activation, envelope, address.from))
        return -1;
    /* A notice, which has no priority, may have been the first to name the execution. */
    if (activation && envelope.priority) activation->priority = envelope.priority;
    if (envelope.kind == ENVELOPE_BESIDE) return expect_beside(self, carrier, activation, envelope);
    if (!activation) return self->edges[number].dropped += envelope.kind == ENVELOPE_VALUE, 0;
    switch (envelope.kind) {
    case ENVELOPE_CREDIT: return take_credit(activation, &self->edges[number], peer, envelope), 0;
    case ENVELOPE_HELLO: /* a waiter may have kept items for which it could give no credit yet */
        return edge_give_credit(activation, number, false) ? -1 : activation_changed(activation);
    case ENVELOPE_END: return edge_deliver_end(activation, number, envelope.index, NULL);
    }
    PyObject *bytes = PyBytes_FromStringAndSize(data, envelope.length);
    int failed =
        !bytes || (envelope.kind == ENVELOPE_ERROR
                       ? edge_deliver_end(activation, number, envelope.index, bytes)
                       : edge_deliver(activation, number, envelope.index, bytes, envelope.weight));
    Py_XDECREF(bytes);
    return -failed;
}

/* A value that has come on a lane with no envelope, as a communicator's does. */
PyObject *Mailbox_deliver(Mailbox *self, PyObject *args) {
    unsigned party;
    int number;
    short priority;
    unsigned long long execution, index, weight, to, from;
    PyObject *value;
    if (!PyArg_ParseTuple(args, "IiO(KKKhKK):deliver", &party, &number, &value, &execution, &index,
                          &weight, &priority, &to, &from))
        return NULL;
    if (self->is_closed) return raise_closed();
    int peer = peer_of(self, party);
    if (check_number(number, self->edge_count) || check_number(peer, self->peer_count)) return NULL;
    Envelope envelope = {execution, priority, index, weight,
                         (uint32_t)self->edges[number].channel & 0xffffff, ENVELOPE_VALUE, 0};
    Activation *activation;
    if (activation_find(self, self->replication.role ? to : execution, &envelope, &activation) ||
        meet_writer(self, peer, number, activation, envelope, from))
        return NULL;
    self->edges[number].dropped += !activation;
    if (activation && priority) activation->priority = priority;
    if (activation && edge_deliver(activation, number, index, value, weight)) return NULL;
    Py_RETURN_NONE;
}

static int open_about_execution(Mailbox *self, int peer, Envelope envelope, Address address,
                                const char *data) {
    Activation *activation;
    uint64_t key = self->replication.role ? address.to : envelope.execution;
    if (activation_find(self, key, &envelope, &activation)) return -1;
    if (!activation) return 0;
    if (envelope.kind == ENVELOPE_CANCEL) return activation_cancel(activation);
    if (envelope.kind == ENVELOPE_NOTICE)
        return mailbox_append(self->events,
                              Py_BuildValue("y#O", data, (Py_ssize_t)envelope.length, activation));
    if (self->peers[peer].member.pool) return call_done(activation, peer, address.from);
    activation->missing -= self->peers[peer].is_awaited;
    return activation_changed(activation) ? -1 : activation_unpin(activation);
}

static int open_envelope(Mailbox *self, int number, Envelope envelope, Address address,
                         const char *data) {
    if (envelope.kind <= ENVELOPE_CREDIT)
        return open_on_edge(self, number, envelope, address, data);
    Peer *peer = &self->peers[number];
    Assignment assignment;
    switch (envelope.kind) {
    case ENVELOPE_NOTICE:
        if (address.to) return open_about_execution(self, number, envelope, address, data);
        self->changes++;
        return mailbox_append(self->events,
                              Py_BuildValue("(y#)", data, (Py_ssize_t)envelope.length));
    case ENVELOPE_CANCEL:
    case ENVELOPE_DONE: return open_about_execution(self, number, envelope, address, data);
    case ENVELOPE_ASSIGNED:
        if (!self->alarm || envelope.length != sizeof assignment) break;
        memcpy(&assignment, data, sizeof assignment);
        return call_assigned(self, envelope, assignment);
    case ENVELOPE_ANSWERED: return take_answer(self, number, envelope.index);
    case ENVELOPE_PING:
        peer->receipts.owed++;
        peer->receipts.due_at = peer->expected;
        return peer_echo(self, number);
    case ENVELOPE_ECHO: return take_echo(self, number);
    case ENVELOPE_OVER:
        return mailbox_append(self->events, PyLong_FromUnsignedLongLong(envelope.execution));
    }
    return raise_malformed();
}

static int receive_from(Mailbox *self, int number) {
    Peer *peer = &self->peers[number];
    Bytes *unparsed = &peer->unparsed;
    size_t head = head_bytes(self, peer);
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
        while (!failed && unparsed->end - unparsed->start >= head) {
            Envelope envelope;
            Address address = {0};
            const char *next = unparsed->at + unparsed->start;
            memcpy(&envelope, next, sizeof envelope);
            if (head > sizeof envelope) memcpy(&address, next + sizeof envelope, sizeof address);
            if (unparsed->end - unparsed->start - head < envelope.length) break;
            bytes_remove(unparsed, head + envelope.length);
            failed = open_envelope(self, number, envelope, address, next + head);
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
    for (Link *link = self->awaiting.next, *next; !failed && link != &self->awaiting; link = next) {
        next = link->next;
        if (self->alarm && collecting < 0) collecting = PyGC_Disable();
        failed = take_awaited(self, LINK_OWNER(link, Carrier), NULL);
    }
    self->arrived_ns = 0;
    if (collecting > 0) PyGC_Enable();
    return -(failed != 0);
}
