/* Chooses a replica for each call, and holds calls back while all are full (P1). */
#include "mailbox.h"

enum { ALL_FULL = -1, NO_MEMBER = -2 };

int pools_lay_out(Mailbox *self, PyObject *layout) {
    Replication *own = &self->replication;
    if (!(own->unstaged = PyList_New(0)) || !(own->lost = PyList_New(0)) ||
        !(own->unsent = PyList_New(0)) || !(own->early = PyList_New(0)))
        return -1;
    if (!layout) return 0;
    PyObject *pools;
    int role;
    if (!PyArg_ParseTuple(layout, "IIiO!", &own->party, &own->pool, &role, &PyTuple_Type, &pools) ||
        check_number(role, self->alarm ? 1 : TAKES_ITEMS + 1) ||
        !(own->next_tickets = PyDict_New()) || !(own->departed = PySet_New(NULL)))
        return -1;
    own->role = role;
    if (!(own->pools = PyMem_Calloc((size_t)PyTuple_GET_SIZE(pools), sizeof(Pool))))
        return PyErr_NoMemory(), -1;
    for (; own->pool_count < PyTuple_GET_SIZE(pools); own->pool_count++) {
        Pool *pool = &own->pools[own->pool_count];
        int is_keyed, is_awaited, is_chosen_here;
        if (!PyArg_Parse(PyTuple_GET_ITEM(pools, own->pool_count), "(Inppp)", &pool->party,
                         &pool->limit, &is_keyed, &is_awaited, &is_chosen_here))
            return -1;
        pool->is_keyed = is_keyed, pool->is_awaited = is_awaited;
        own->chooses |= (pool->is_chosen_here = is_chosen_here) && self->alarm;
        pool->waiting = (Link){&pool->waiting, &pool->waiting};
    }
    return 0;
}

uint64_t pool_capacity(const Mailbox *self, int number) {
    const Pool *pool = &self->replication.pools[number];
    return pool->limit ? (uint64_t)pool->limit * (uint64_t)Py_MAX(pool->members, 1) : NEVER;
}

/* The finalizer of SplitMix64. */
static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

static bool serves(const Peer *peer, const Pool *pool) {
    return peer->member.is_enabled && peer->member.pool == pool->party;
}

static bool is_full(const Peer *peer, Py_ssize_t limit) {
    return peer->member.unanswered >= (limit ? limit : PY_SSIZE_T_MAX / 4);
}

/* The calls of executions that a pause holds keep their places, and must not hold up the others. */
static Py_ssize_t limit_for(const Activation *activation, const Pool *pool) {
    uint64_t held_below = activation->mailbox->held_below;
    return held_below && activation->number >= held_below ? 0 : pool->limit;
}

/* A peer. Among equals they take turns. */
static int pick(const Mailbox *self, const Pool *pool, Py_ssize_t limit, const uint64_t *key) {
    int best = pool->members ? ALL_FULL : NO_MEMBER;
    uint64_t best_score = 0;
    for (int step = 1; step <= self->peer_count; step++) {
        int number = (pool->turn + step) % self->peer_count;
        const Peer *peer = &self->peers[number];
        if (!serves(peer, pool) || (!key && is_full(peer, limit))) continue;
        uint64_t score = key ? mix(*key ^ peer->member.seed) : ~(uint64_t)peer->member.open;
        if (best < 0 || score > best_score) best = number, best_score = score;
    }
    return best >= 0 && is_full(&self->peers[best], limit) ? ALL_FULL : best;
}

static bool may_assign(const Mailbox *self, const Pool *pool) {
    return self->held_below || pick(self, pool, pool->limit, NULL) != ALL_FULL;
}

static int assign(Activation *activation, Pool *pool, int peer, uint64_t item, Route *route) {
    Mailbox *mailbox = activation->mailbox;
    *route = (Route){0, NOBODY};
    if (peer >= 0) {
        Membership *member = &mailbox->peers[pool->turn = peer].member;
        member->unanswered++, member->open++;
        route->party = mailbox->peers[peer].party;
        route->ticket = (uint64_t)mailbox->replication.party << TICKET_BITS | ++member->tickets;
    }
    Assignment assignment = {route->ticket, route->party, pool->party};
    Envelope envelope = {activation->number, activation->priority, item,
                         .kind = ENVELOPE_ASSIGNED, .length = sizeof assignment};
    return mailbox->alarm ? call_assigned(mailbox, envelope, assignment)
                          : peer_post(mailbox, 0, envelope, (Address){0}, &assignment);
}

static int send_route(Activation *activation, int edge, uint64_t index, Route route) {
    PyObject *value = PyBytes_FromStringAndSize((char *)&route, ROUTE_BYTES), *message = NULL;
    int failed = !value;
    if (!failed && activation->mailbox->edges[edge].direction == EDGE_LOCAL)
        failed = edge_deliver(activation, edge, index, value, 0);
    else if (!failed && edge_is_wanted(activation, edge, index))
        failed = !(message = dump_plain(NULL, value)) || edge_send(activation, edge, index, message);
    Py_XDECREF(value);
    Py_XDECREF(message);
    return -failed;
}

/* From another party it is a plain pickle, whose last byte comes after the route. */
bool block_route(const Activation *activation, int port, Route *route) {
    const Token *token = port_head(&activation->ports[port]);
    if (!token || !token->value || !PyBytes_CheckExact(token->value)) return false;
    Py_ssize_t start = PyBytes_GET_SIZE(token->value) - ROUTE_BYTES - token->is_message;
    if (start >= 0) memcpy(route, PyBytes_AS_STRING(token->value) + start, ROUTE_BYTES);
    return start >= 0;
}

/* Blocks that choose. */

static int give_route(BlockState *state, const Block *block, Pool *pool, int peer) {
    Activation *activation = state->activation;
    Route route;
    link_remove(&state->link);
    if (assign(activation, pool, peer, state->index, &route)) return -1;
    for (int i = 0; i < block->edges.count; i++) {
        int number = block->edges.at[i];
        const Edge *edge = &activation->mailbox->edges[number];
        if (!edge->is_window && send_route(activation, number, state->index, route)) return -1;
        if (!edge->is_window || edge->far_party < 0 || activation->edges[number].has_begun) continue;
        activation->edges[number].has_begun = true;
        if (post_on_edge(activation, number, (Envelope){.kind = ENVELOPE_HELLO}, NULL)) return -1;
    }
    return block_finish_item(state);
}

static int assign_blocks(Mailbox *self, Pool *pool) {
    for (Link *link = pool->waiting.next, *next; link != &pool->waiting; link = next) {
        next = link->next;
        BlockState *state = LINK_OWNER(link, BlockState);
        const Block *block = &self->blocks[block_number(state)];
        const Token *token = port_head(&state->activation->ports[block->last_port - 1]);
        bool has_key = pool->is_keyed && token && token->value && PyLong_CheckExact(token->value);
        uint64_t key = has_key ? PyLong_AsUnsignedLongLongMask(token->value) : 0;
        int peer = pick(self, pool, limit_for(state->activation, pool), has_key ? &key : NULL);
        if (peer != ALL_FULL && give_route(state, block, pool, peer)) return -1;
        if (!may_assign(self, pool)) break;
    }
    return 0;
}

int block_choose(BlockState *state) {
    Mailbox *mailbox = state->activation->mailbox;
    Pool *pool = &mailbox->replication.pools[mailbox->blocks[block_number(state)].pool];
    Link *link = pool->waiting.previous;
    while (link != &pool->waiting &&
           LINK_OWNER(link, BlockState)->activation->priority < state->activation->priority)
        link = link->previous;
    link_insert(link->next, &state->link);
    state->phase = BLOCK_SUSPENDED;
    return assign_blocks(mailbox, pool);
}

/* The driver, which chooses for all of its pools at once. Their keys follow the messages. */

static Activation *held_at(Link *link) {
    return (Activation *)((char *)link - offsetof(Activation, call.link));
}

static Py_ssize_t count_inputs(const Mailbox *self) {
    Py_ssize_t count = 0;
    for (int i = 0; i < self->edge_count; i++) count += self->edges[i].direction == EDGE_OUT;
    return count;
}

/* With `commits`, each pool is known to have room. */
static int pick_each(Activation *activation, bool commits) {
    Mailbox *mailbox = activation->mailbox;
    Py_ssize_t next = count_inputs(mailbox);
    for (int i = 0; i < mailbox->replication.pool_count; i++) {
        Pool *pool = &mailbox->replication.pools[i];
        if (!pool->is_chosen_here) continue;
        uint64_t key = 0;
        if (pool->is_keyed)
            key = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(activation->call.inputs, next++));
        int peer = pick(mailbox, pool, limit_for(activation, pool), pool->is_keyed ? &key : NULL);
        if (peer == ALL_FULL) return 0;
        if (commits && assign(activation, pool, peer, 0, &activation->call.routes[i])) return -1;
    }
    return 1;
}

static int withdraw(Mailbox *self, PyObject *message) {
    bool has_references = PyList_Check(message) && !PyList_CheckExact(message);
    return has_references ? PyList_Append(self->replication.unsent, message) : 0;
}

static int send_input(Activation *activation, int number, PyObject *message, bool is_wanted) {
    Mailbox *mailbox = activation->mailbox;
    const Edge *edge = &mailbox->edges[number];
    if (edge->route_of >= 0)
        return is_wanted ? send_route(activation, number, 0, activation->call.routes[edge->route_of])
                         : 0;
    if (!edge->is_routed) return 0;
    Route route;
    const Carrier *carrier = is_wanted ? edge_carrier(activation, number, &route) : NULL;
    if (!carrier) return withdraw(mailbox, message);
    if (goes_inline(carrier, message)) return edge_send(activation, number, 0, message);
    return mailbox_append(mailbox->replication.unstaged,
                          Py_BuildValue("OiO", activation, number, message));
}

static int release_inputs(Activation *activation, bool are_wanted) {
    Mailbox *mailbox = activation->mailbox;
    PyObject *inputs = activation->call.inputs;
    int failed = 0;
    activation->call.inputs = NULL;
    link_remove(&activation->call.link);
    for (int i = 0, next = 0; !failed && i < mailbox->edge_count; i++)
        if (mailbox->edges[i].direction == EDGE_OUT)
            failed = send_input(activation, i, PyTuple_GET_ITEM(inputs, next++), are_wanted);
    mailbox_drop(mailbox, inputs, false);
    activation->missing -= are_wanted;
    return -(failed || activation_unpin(activation));
}

int inputs_drop(Activation *activation) {
    return activation->call.inputs ? release_inputs(activation, false) : 0;
}

static bool may_assign_inputs(const Mailbox *self) {
    const Pool *pool = self->replication.pools;
    for (int i = 0; i < self->replication.pool_count; i++, pool++)
        if (pool->is_chosen_here && !may_assign(self, pool)) return false;
    return true;
}

static int assign_inputs(Mailbox *self) {
    Link *list = &self->replication.held_back;
    for (Link *link = list->next, *next; link != list && may_assign_inputs(self); link = next) {
        next = link->next;
        Activation *activation = held_at(link);
        if (pick_each(activation, false) &&
            (pick_each(activation, true) < 0 || release_inputs(activation, true)))
            return -1;
    }
    return 0;
}

int inputs_hold(Activation *activation, PyObject *staged) {
    Mailbox *mailbox = activation->mailbox;
    Replication *own = &mailbox->replication;
    Link *link = own->held_back.previous;
    while (link != &own->held_back && held_at(link)->priority < activation->priority)
        link = link->previous;
    link_insert(link->next, &activation->call.link);
    activation->call.inputs = Py_NewRef(staged);
    activation->pins++, activation->missing++;
    int collecting = PyGC_Disable(); /* M5 */
    int failed = assign_inputs(mailbox);
    if (collecting) PyGC_Enable();
    /* Answers may have come, of which the counts know nothing yet. */
    if (!failed && activation->call.inputs) failed = mailbox_receive(mailbox);
    if (activation->call.inputs && !own->is_tended) {
        own->is_tended = true;
        notifier_signal((PyObject *)mailbox->alarm);
    }
    return failed;
}

static int send_large(Mailbox *self, PyObject *entry) {
    Activation *activation = (Activation *)PyTuple_GET_ITEM(entry, 0);
    int edge = (int)PyLong_AsLong(PyTuple_GET_ITEM(entry, 1));
    PyObject *message = PyTuple_GET_ITEM(entry, 2);
    Route route;
    Carrier *carrier = activation->is_cancelled ? NULL : edge_carrier(activation, edge, &route);
    if (!carrier) return withdraw(self, message);
    PyObject *staged = carrier_stage(carrier, message);
    if (staged) {
        int failed = edge_send(activation, edge, 0, staged);
        return Py_DECREF(staged), failed;
    }
    if (PyErr_ExceptionMatches(RingClosed)) return PyErr_Clear(), 0;
    bool is_its_own = PyErr_ExceptionMatches(PyExc_MemoryError);
    PyObject *error = take_exception(!is_its_own);
    if (is_its_own && activation->is_live) {
        activation->pins++;
        int failed = withdraw(self, message) ||
                     call_lose(activation, self->edges[edge].far_party, 0, error);
        return Py_DECREF(error), -failed;
    }
    /* Such as Ctrl-C. Another thread will send it. */
    if (!self->is_closed && !PyList_Append(self->replication.unstaged, entry))
        notifier_signal((PyObject *)self->alarm);
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    return Py_DECREF(error), -1;
}

/* Staging may run Python code, so it is done apart from choosing (M5). */
int inputs_send_large(Mailbox *self) {
    PyObject *unstaged = self->replication.unstaged;
    while (PyList_GET_SIZE(unstaged) && !self->is_closed) {
        PyObject *entry = Py_NewRef(PyList_GET_ITEM(unstaged, 0));
        int failed = PyList_SetSlice(unstaged, 0, 1, NULL) || send_large(self, entry);
        mailbox_drop(self, entry, false);
        if (failed) return -1;
    }
    return 0;
}

/* Both. */

int pools_assign(Mailbox *self) {
    if (self->alarm) return assign_inputs(self);
    for (int i = 0; i < self->replication.pool_count; i++)
        if (assign_blocks(self, &self->replication.pools[i])) return -1;
    return 0;
}

int take_answer(Mailbox *self, int peer, uint64_t bits) {
    Membership *member = &self->peers[peer].member;
    member->unanswered -= (bits & ANSWER_FREES) != 0;
    member->open -= (bits & ANSWER_ENDS) != 0;
    return pools_assign(self);
}

static int enable(Mailbox *self, PyObject *members) {
    for (int i = 0; i < self->replication.pool_count; i++) self->replication.pools[i].members = 0;
    for (Peer *peer = self->peers; peer < self->peers + self->peer_count; peer++) {
        peer->member.is_enabled = false;
        for (Py_ssize_t i = 0; peer->member.pool && i < PyTuple_GET_SIZE(members); i++)
            if (PyLong_AsUnsignedLongMask(PyTuple_GET_ITEM(members, i)) == peer->party)
                peer->member.is_enabled = true;
        for (int i = 0; i < self->replication.pool_count; i++)
            self->replication.pools[i].members += serves(peer, &self->replication.pools[i]);
    }
    return PyErr_Occurred() ? -1 : pools_assign(self);
}

PyObject *Mailbox_enable(Mailbox *self, PyObject *members) {
    if (!PyTuple_Check(members)) return PyErr_BadArgument(), NULL;
    if (self->is_closed) Py_RETURN_NONE;
    int collecting = PyGC_Disable(); /* M5 */
    int failed = enable(self, members);
    if (collecting) PyGC_Enable();
    return failed || mailbox_publish(self) ? NULL : Py_NewRef(Py_None);
}

static Py_ssize_t count_links(const Link *list) {
    Py_ssize_t count = 0;
    for (const Link *link = list->next; link != list; link = link->next) count++;
    return count;
}

PyObject *Mailbox_loads(Mailbox *self, PyObject *Py_UNUSED(none)) {
    PyObject *pools = PyList_New(0), *members = PyList_New(0);
    int failed = !pools || !members;
    for (int i = 0; !failed && i < self->replication.pool_count; i++) {
        const Pool *pool = &self->replication.pools[i];
        const Link *list = self->alarm ? &self->replication.held_back : &pool->waiting;
        if (pool->is_chosen_here)
            failed = mailbox_append(pools, Py_BuildValue("In", pool->party, count_links(list)));
    }
    for (int i = 0; !failed && i < self->peer_count; i++) {
        Peer peer = self->peers[i];
        if (peer.member.tickets)
            failed = mailbox_append(members, Py_BuildValue("IKn", peer.party, peer.member.tickets,
                                                           peer.member.open));
    }
    PyObject *result = failed ? NULL : PyTuple_Pack(2, pools, members);
    Py_XDECREF(pools);
    Py_XDECREF(members);
    return result;
}
