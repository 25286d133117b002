/* Builds a Mailbox from the tuples that _core.pyi describes, and checks every number in them. */
#include "mailbox.h"

int check_number(Py_ssize_t number, int count) {
    if (number >= 0 && number < count) return 0;
    PyErr_Format(PyExc_ValueError, "the mailbox has no number %zd of that kind", number);
    return -1;
}

static int add_number(Numbers *self, int number) {
    int *at = PyMem_Realloc(self->at, (size_t)(self->count + 1) * sizeof(int));
    if (!at) return PyErr_NoMemory(), -1;
    (self->at = at)[self->count++] = number;
    return 0;
}

static PyObject *optional(PyObject *value) { return value == Py_None ? NULL : Py_NewRef(value); }

static int check_fit(bool fits) {
    if (!fits)
        PyErr_SetString(PyExc_TypeError, "a part of the mailbox's layout has the wrong type");
    return -!fits;
}

static int parse_pair(PyObject *pair, int *first, int first_count, int *second, int second_count) {
    return -(check_fit(PyTuple_Check(pair)) || !PyArg_ParseTuple(pair, "ii", first, second) ||
             check_number(*first, first_count) || check_number(*second, second_count));
}

static int add_peer(Mailbox *self, int number, PyObject *fields) {
    PyObject *writer, *reader;
    int has_blocks, is_awaited, hears_of_ends = false;
    unsigned party = (unsigned)number;
    if (!PyArg_ParseTuple(fields, "OOpp|Ip", &writer, &reader, &has_blocks, &is_awaited, &party,
                          &hears_of_ends) ||
        check_fit(reader == Py_None || Py_IS_TYPE(reader, &RingReader_Type)) ||
        check_fit(number || reader != Py_None) ||
        check_fit(!self->alarm || Py_IS_TYPE(writer, &RingWriter_Type)))
        return -1;
    self->peers[number] = (Peer){party, optional(writer), (RingReader *)optional(reader),
                                 .has_blocks = has_blocks, .is_awaited = is_awaited && has_blocks,
                                 .receipts.hears_of_ends = hears_of_ends};
    return 0;
}

static int add_port(Mailbox *self, int number, PyObject *fields) {
    Port *port = &self->ports[number];
    port->block = -1;
    return -!PyArg_ParseTuple(fields, "ii", &port->mode, &port->wanted);
}

static int add_block(Mailbox *self, int number, PyObject *fields) {
    Block *block = &self->blocks[number];
    PyObject *follows, *blank;
    if (!PyArg_ParseTuple(fields, "iiiiiO!O!|i", &block->first_action, &block->last_action,
                          &block->first_port, &block->last_port, &block->flags, &PyTuple_Type,
                          &follows, &PyList_Type, &blank, &block->pool) ||
        (block->flags & BLOCK_CHOOSES && check_number(block->pool, self->replication.pool_count)))
        return -1;
    block->blank = Py_NewRef(blank);
    for (int port = block->first_port; port < block->last_port; port++) {
        if (check_number(port, self->port_count)) return -1;
        self->ports[port].block = number;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(follows); i++) {
        int leader, lag;
        if (parse_pair(PyTuple_GET_ITEM(follows, i), &leader, self->block_count, &lag,
                       LAG_END + 1) ||
            add_number(&block->leaders, leader) || add_number(&block->lags, lag) ||
            add_number(&self->blocks[leader].followers, number))
            return -1;
    }
    return 0;
}

static int add_taps(Mailbox *self, int number, PyObject *pairs) {
    size_t count = (size_t)(self->tap_count + PyTuple_GET_SIZE(pairs));
    Tap *taps = PyMem_Realloc(self->taps, count * sizeof(Tap));
    if (!taps) return PyErr_NoMemory(), -1;
    self->taps = taps;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs); i++, self->tap_count++) {
        Tap *tap = &taps[self->tap_count];
        tap->edge = number;
        if (parse_pair(PyTuple_GET_ITEM(pairs, i), &tap->port, self->port_count, &tap->offset, 2) ||
            add_number(&self->edges[number].taps, self->tap_count) ||
            add_number(&self->ports[tap->port].taps, self->tap_count))
            return -1;
    }
    return 0;
}

static int add_lanes(Mailbox *self, Edge *edge) {
    for (int i = 0; i < self->replication.pool_count; i++)
        edge->is_routed |= (int)self->replication.pools[i].party == edge->far_party;
    self->credit_count++;
    if (edge->direction == EDGE_IN || self->alarm) return check_fit(!self->alarm || edge->is_routed);
    return edge->is_routed ? check_number(edge->route_port, self->port_count) : 0;
}

static int add_edge(Mailbox *self, int number, PyObject *fields) {
    Edge *edge = &self->edges[number];
    PyObject *peers, *taps, *carrier, *on_arrival;
    int is_stream, is_back_edge, inlines, announces, is_window = false;
    edge->far_party = edge->route_port = edge->route_of = -1;
    if (!PyArg_ParseTuple(fields, "iiO!O!ppppOO|ipii", &edge->channel, &edge->block, &PyTuple_Type,
                          &peers, &PyTuple_Type, &taps, &is_stream, &is_back_edge, &inlines,
                          &announces, &carrier, &on_arrival, &edge->far_party, &is_window,
                          &edge->route_port, &edge->route_of))
        return -1;
    edge->carrier = (Carrier){.edge = number, .inlines = inlines, .announces = announces,
                              .end = optional(carrier), .on_arrival = optional(on_arrival)};
    if (!(edge->carrier.queue = PyList_New(0)) || add_taps(self, number, taps) ||
        (edge->route_of >= 0 && check_number(edge->route_of, self->replication.pool_count)))
        return -1;
    edge->direction = edge->channel < 0 ? EDGE_LOCAL : edge->taps.count ? EDGE_IN : EDGE_OUT;
    edge->is_stream = is_stream, edge->is_back_edge = is_back_edge, edge->is_window = is_window;
    edge->first_credit = self->credit_count;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(peers); i++, self->credit_count++) {
        Py_ssize_t peer = PyLong_AsSsize_t(PyTuple_GET_ITEM(peers, i));
        if (PyErr_Occurred() || check_number(peer, self->peer_count) ||
            add_number(&edge->peers, (int)peer))
            return -1;
    }
    self->channel_count = Py_MAX(self->channel_count, edge->channel + 1);
    if (edge->far_party >= 0) {
        if (check_fit(!edge->peers.count) || add_lanes(self, edge)) return -1;
        if (edge->direction == EDGE_IN || self->alarm) return 0;
    }
    if (edge->peers.count) edge->carrier.peer = edge->peers.at[0];
    if (edge->direction == EDGE_IN)
        return check_fit(edge->peers.count == 1 && !(self->alarm && edge->carrier.on_arrival) &&
                         (carrier == Py_None || Py_IS_TYPE(carrier, &RingReader_Type)));
    if (self->alarm) return check_fit(edge->block < 0 && Py_IS_TYPE(carrier, &RingWriter_Type));
    return check_number(edge->block, self->block_count)
               ? -1
               : add_number(&self->blocks[edge->block].edges, number);
}

static int add_each(Mailbox *self, PyObject *all, int (*add)(Mailbox *, int, PyObject *)) {
    for (int i = 0; i < PyTuple_GET_SIZE(all); i++)
        if (check_fit(PyTuple_Check(PyTuple_GET_ITEM(all, i))) ||
            add(self, i, PyTuple_GET_ITEM(all, i)))
            return -1;
    return 0;
}

static int lay_out(Mailbox *self, PyObject *peers, PyObject *edges, PyObject *ports,
                   PyObject *blocks) {
    if (!(self->peers = PyMem_Calloc((size_t)PyTuple_GET_SIZE(peers), sizeof(Peer))) ||
        !(self->edges = PyMem_Calloc((size_t)PyTuple_GET_SIZE(edges), sizeof(Edge))) ||
        !(self->ports = PyMem_Calloc((size_t)PyTuple_GET_SIZE(ports), sizeof(Port))) ||
        !(self->blocks = PyMem_Calloc((size_t)PyTuple_GET_SIZE(blocks), sizeof(Block))))
        return PyErr_NoMemory(), -1;
    self->peer_count = (int)PyTuple_GET_SIZE(peers),
    self->edge_count = (int)PyTuple_GET_SIZE(edges);
    self->port_count = (int)PyTuple_GET_SIZE(ports),
    self->block_count = (int)PyTuple_GET_SIZE(blocks);
    if (check_fit(self->peer_count && self->max_items && self->max_bytes) ||
        add_each(self, peers, add_peer) || add_each(self, ports, add_port) ||
        add_each(self, blocks, add_block) || add_each(self, edges, add_edge))
        return -1;
    if (!(self->edge_of = PyMem_New(int, (size_t)self->channel_count))) return PyErr_NoMemory(), -1;
    for (int i = 0; i < self->channel_count; i++) self->edge_of[i] = -1;
    for (int i = 0; i < self->edge_count; i++)
        if (self->edges[i].channel >= 0) self->edge_of[self->edges[i].channel] = i;
    self->notifier = (Notifier *)Py_NewRef(arena_notifier(self->peers[0].reader->arena));
    return 0;
}

PyObject *mailbox_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *peers, *edges, *ports, *blocks, *alarm, *pools = NULL;
    unsigned long long max_items, max_bytes;
    if (!PyArg_ParseTuple(args, "O!O!O!O!KKO|O!:Mailbox", &PyTuple_Type, &peers, &PyTuple_Type, &edges,
                          &PyTuple_Type, &ports, &PyTuple_Type, &blocks, &max_items, &max_bytes,
                          &alarm, &PyTuple_Type, &pools) ||
        check_fit(alarm == Py_None || Py_IS_TYPE(alarm, &Notifier_Type)))
        return NULL;
    Mailbox *self = (Mailbox *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->alarm = (Notifier *)optional(alarm);
    self->max_items = max_items, self->max_bytes = max_bytes;
    Link *lists[] = {&self->brief,      &self->ready,    &self->held, &self->gathering,
                     &self->backlogged, &self->awaiting, &self->replication.held_back};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) *lists[i] = (Link){lists[i], lists[i]};
    if (!(self->table = PyDict_New()) || !(self->unseen = PySet_New(NULL)) ||
        !(self->events = PyList_New(0)) || !(self->garbage = PyList_New(0)) ||
        !(self->trash = PyList_New(0)) || !(self->tracked = PyList_New(0)) ||
        pools_lay_out(self, pools) || lay_out(self, peers, edges, ports, blocks))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* Lets go of all that may refer back to the mailbox. */
void mailbox_clear_layout(Mailbox *self) {
    while (self->backlogged.next != &self->backlogged) link_remove(self->backlogged.next);
    while (self->awaiting.next != &self->awaiting) link_remove(self->awaiting.next);
    for (int i = 0; i < self->peer_count; i++) {
        Py_CLEAR(self->peers[i].writer);
        Py_CLEAR(self->peers[i].reader);
        lane_clear(self, &self->peers[i]);
    }
    for (int i = 0; i < self->edge_count; i++) {
        Py_CLEAR(self->edges[i].carrier.queue);
        Py_CLEAR(self->edges[i].carrier.end);
        Py_CLEAR(self->edges[i].carrier.on_arrival);
    }
    for (int i = 0; i < self->block_count; i++) Py_CLEAR(self->blocks[i].blank);
    Py_CLEAR(self->actions);
    Py_CLEAR(self->executor);
}

void mailbox_free_layout(Mailbox *self) {
    mailbox_clear_layout(self);
    for (int i = 0; i < self->peer_count; i++) {
        PyMem_Free(self->peers[i].unsent.at);
        PyMem_Free(self->peers[i].unparsed.at);
        PyMem_Free(self->peers[i].carriers);
        receipts_close(NULL, &self->peers[i].receipts);
    }
    PyMem_Free(self->replication.pools);
    for (int i = 0; i < self->edge_count; i++) {
        PyMem_Free(self->edges[i].peers.at);
        PyMem_Free(self->edges[i].taps.at);
    }
    for (int i = 0; i < self->port_count; i++) PyMem_Free(self->ports[i].taps.at);
    for (int i = 0; i < self->block_count; i++) {
        Block *block = &self->blocks[i];
        int *numbers[] = {block->edges.at, block->leaders.at, block->lags.at, block->followers.at};
        for (size_t n = 0; n < 4; n++) PyMem_Free(numbers[n]);
    }
    void *arrays[] = {self->peers, self->edges,  self->taps,
                      self->ports, self->blocks, self->edge_of};
    for (size_t i = 0; i < 6; i++) PyMem_Free(arrays[i]);
}
