/* Attaches and detaches the peers of a mailbox that has replicas among them, or is one. In an actor
 * only the scheduler's thread does that, between blocks. */
#include "mailbox.h"

int peer_of(const Mailbox *self, uint32_t party) {
    for (int i = 0; party != NOBODY && i < self->peer_count; i++)
        if (self->peers[i].party == party) return i;
    return -1;
}

/* What takes this activation's next message on an edge that goes out, and to which call. NULL if
 * the route is not known, or its member has gone. */
Carrier *edge_carrier(const Activation *activation, int number, Route *route) {
    Mailbox *mailbox = activation->mailbox;
    Edge *edge = &mailbox->edges[number];
    *route = (Route){0, (uint32_t)edge->far_party};
    if (edge->far_party < 0) return &edge->carrier;
    for (int i = 0; mailbox->alarm && i < mailbox->replication.pool_count; i++)
        if ((int)mailbox->replication.pools[i].party == edge->far_party)
            *route = activation->call.routes[i];
    if (edge->route_port >= 0 && !block_route(activation, edge->route_port, route)) return NULL;
    int peer = peer_of(mailbox, route->party);
    Carrier *lanes = peer < 0 ? NULL : mailbox->peers[peer].carriers;
    return lanes && lanes[number].queue ? &lanes[number] : NULL;
}

PyObject *Mailbox_ticket_on(Mailbox *self, PyObject *edge) {
    Py_ssize_t number = PyLong_AsSsize_t(edge);
    Route route;
    if (PyErr_Occurred() || check_number(number, self->edge_count)) return NULL;
    if (!self->current || !edge_carrier(self->current->activation, (int)number, &route))
        return PyErr_Format(PyExc_RuntimeError, "no block is writing that edge");
    return PyLong_FromUnsignedLongLong(route.ticket);
}

void lane_clear(Mailbox *self, Peer *peer) {
    for (int i = 0; peer->carriers && i < self->edge_count; i++) {
        Carrier *carrier = &peer->carriers[i], was = *carrier;
        self->replication.lane_carriers -= carrier->queue != NULL;
        *carrier = (Carrier){0};
        PyObject *owned[] = {was.queue, was.end, was.pack, was.on_arrival};
        for (size_t n = 0; n < 4; n++) mailbox_drop(self, owned[n], false);
    }
}

static int raise_unfit(void) {
    PyErr_SetString(PyExc_TypeError, "the lane does not fit the mailbox");
    return -1;
}

static PyObject *optional(PyObject *value) { return value == Py_None ? NULL : Py_NewRef(value); }

static int add_carrier(Mailbox *self, int peer, PyObject *fields) {
    int number, inlines, announces;
    PyObject *end, *on_arrival, *pack;
    if (!PyTuple_Check(fields)) return raise_unfit();
    if (!PyArg_ParseTuple(fields, "ippOOO", &number, &inlines, &announces, &end, &on_arrival,
                          &pack) ||
        check_number(number, self->edge_count))
        return -1;
    const Edge *edge = &self->edges[number];
    bool fits = edge->direction == EDGE_IN
                    ? (end == Py_None || Py_IS_TYPE(end, &RingReader_Type)) &&
                          (!self->alarm || on_arrival == Py_None)
                    : !self->alarm || Py_IS_TYPE(end, &RingWriter_Type);
    Carrier *carrier = &self->peers[peer].carriers[number];
    if (!fits || edge->far_party < 0 || carrier->queue) return raise_unfit();
    PyObject *queue = PyList_New(0);
    if (!queue) return -1;
    *carrier = (Carrier){.edge = number, .peer = peer, .inlines = inlines, .announces = announces,
                         .end = optional(end), .pack = optional(pack),
                         .on_arrival = optional(on_arrival), .queue = queue};
    self->replication.lane_carriers++;
    return 0;
}

static int free_peer(Mailbox *self) {
    for (int i = 0; i < self->peer_count; i++)
        if (self->peers[i].party == NOBODY) return i;
    Peer *peers = PyMem_Realloc(self->peers, (size_t)(self->peer_count + 1) * sizeof(Peer));
    if (!peers) return PyErr_NoMemory(), -1;
    (self->peers = peers)[self->peer_count] = (Peer){.party = NOBODY};
    return self->peer_count++;
}

static int attach_lane(Mailbox *self, Peer fresh, PyObject *carriers) {
    /* A replica has had its link with the driver from the start. */
    int number = peer_of(self, fresh.party);
    if (number < 0) {
        if (!Py_IS_TYPE(fresh.reader, &RingReader_Type) ||
            (self->alarm && !Py_IS_TYPE(fresh.writer, &RingWriter_Type)))
            return raise_unfit();
        if ((number = free_peer(self)) < 0) return -1;
        Py_INCREF(fresh.writer), Py_INCREF(fresh.reader);
        self->peers[number] = fresh;
    }
    Peer *peer = &self->peers[number];
    if (peer->carriers) return raise_unfit();
    if (!(peer->carriers = PyMem_Calloc((size_t)self->edge_count, sizeof(Carrier))))
        return PyErr_NoMemory(), -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(carriers); i++)
        if (add_carrier(self, number, PyTuple_GET_ITEM(carriers, i))) return -1;
    return calls_answer_early(self);
}

PyObject *Mailbox_attach_lane(Mailbox *self, PyObject *args) {
    Peer fresh = {0};
    PyObject *carriers;
    if (!PyArg_ParseTuple(args, "IIKOOO!:attach_lane", &fresh.party, &fresh.member.pool,
                          &fresh.member.seed, &fresh.writer, &fresh.reader, &PyTuple_Type,
                          &carriers))
        return NULL;
    if (self->is_closed) return raise_closed();
    int collecting = PyGC_Disable(); /* M5 */
    int failed = attach_lane(self, fresh, carriers);
    if (collecting) PyGC_Enable();
    notifier_interrupt(self->notifier); /* those who wait have more to watch */
    return failed ? NULL : Py_NewRef(Py_None);
}

static int close_lane(Mailbox *self, int number, PyObject *error) {
    Peer *peer = &self->peers[number];
    for (int i = 0; peer->carriers && i < self->edge_count; i++)
        if (carrier_abandon(self, &peer->carriers[i], error)) return -1;
    for (int i = 0; i < self->replication.pool_count; i++)
        if (self->replication.pools[i].party == peer->member.pool)
            self->replication.pools[i].members -= peer->member.is_enabled;
    if (receipts_close(self, &peer->receipts)) return -1;
    lane_clear(self, peer);
    mailbox_drop(self, peer->writer, false);
    mailbox_drop(self, (PyObject *)peer->reader, false);
    PyMem_Free(peer->unsent.at);
    PyMem_Free(peer->unparsed.at);
    PyMem_Free(peer->carriers);
    *peer = (Peer){.party = NOBODY};
    return 0;
}

/* Its blocks may have been waiting for the member's credit. The driver may not have heard of the
 * calls that the member chose. */
static int review_activations(Mailbox *self, uint32_t member) {
    PyObject *value;
    for (Py_ssize_t position = 0; PyDict_Next(self->table, &position, NULL, &value);) {
        Activation *activation = (Activation *)value;
        for (int i = 0; i < self->block_count; i++) block_wake(&activation->blocks[i], false);
        bool is_orphan = self->replication.role && activation->key >> TICKET_BITS == member;
        if (is_orphan && call_announce(activation)) return -1;
    }
    return 0;
}

static int detach(Mailbox *self, uint32_t member, PyObject *key, PyObject *error) {
    int number = peer_of(self, member);
    if (!number) return raise_unfit();
    if (number > 0) { /* so that it gets no call as its last answers are read */
        Membership *own = &self->peers[number].member;
        own->unanswered = own->open = PY_SSIZE_T_MAX / 2;
    }
    self->is_dirty = true;
    return mailbox_receive(self) || (number > 0 && close_lane(self, number, error)) ||
           (self->replication.role && PySet_Add(self->replication.departed, key)) ||
           (self->alarm ? calls_lose(self, member) : review_activations(self, member)) ||
           pools_assign(self);
}

PyObject *Mailbox_detach(Mailbox *self, PyObject *args) {
    PyObject *key, *error;
    if (!PyArg_ParseTuple(args, "O!O:detach", &PyLong_Type, &key, &error)) return NULL;
    if (self->is_closed) Py_RETURN_NONE;
    int collecting = PyGC_Disable(); /* M5 */
    int failed = detach(self, (uint32_t)PyLong_AsUnsignedLongMask(key), key, error);
    if (collecting) PyGC_Enable();
    notifier_interrupt(self->notifier);
    return failed || (self->alarm && mailbox_publish(self)) ? NULL : Py_NewRef(Py_None);
}
