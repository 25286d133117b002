/* The Python face of a Mailbox, and waiting on one. */
#include "mailbox.h"

/* In executions. Each costs the driver about a kilobyte until the actor has caught up. */
#define MAX_LAG 65536

typedef struct {
    PyObject_HEAD
    Mailbox *mailbox;
} Condition;

int mailbox_append(PyObject *list, PyObject *stolen) {
    int failed = !stolen || PyList_Append(list, stolen);
    Py_XDECREF(stolen);
    return -failed;
}

/* Runs no Python code. A user's object is left for Python to free where the actor's steps run. */
void mailbox_drop(Mailbox *self, PyObject *stolen, bool is_users) {
    if (!stolen) return;
    bool is_inert = Py_REFCNT(stolen) > 1 || PyBytes_CheckExact(stolen) ||
                    PyLong_CheckExact(stolen) || PyFloat_CheckExact(stolen) ||
                    PyUnicode_CheckExact(stolen);
    if (!is_inert && PyList_Append(is_users ? self->garbage : self->trash, stolen)) PyErr_Clear();
    Py_DECREF(stolen);
}

void mailbox_empty_trash(Mailbox *self) {
    if (PyList_GET_SIZE(self->trash)) PyList_SetSlice(self->trash, 0, PY_SSIZE_T_MAX, NULL);
}

static bool has_work(Mailbox *self) { return mailbox_has_events(self) || mailbox_next_ready(self); }

static Py_ssize_t count_backlogs(const Mailbox *self) {
    Py_ssize_t count = self->queued_edges;
    for (int i = 0; i < self->peer_count; i++) count += self->peers[i].unsent.end != 0;
    return count;
}

/* After a change from any thread. In an actor, only the scheduler's thread sends. */
int mailbox_publish(Mailbox *self) {
    if (!self->alarm) {
        if (self->is_dirty || has_work(self)) notifier_interrupt(self->notifier);
        return 0;
    }
    int failed = mailbox_flush(self);
    /* The thread that answers the alarm watches only the rings that were full when it looked. */
    Py_ssize_t backlogs = self->is_dirty ? count_backlogs(self) : 0;
    if (backlogs > self->backlogs) notifier_signal((PyObject *)self->alarm);
    self->backlogs = backlogs;
    mailbox_empty_trash(self);
    return failed;
}

static int exchange(Mailbox *self) {
    if (mailbox_receive(self)) return -1;
    self->replication.exchanges++;
    if (self->alarm) return inputs_send_large(self) ? -1 : mailbox_publish(self);
    int failed = mailbox_flush(self);
    mailbox_empty_trash(self);
    return failed;
}

static bool is_closed(const Mailbox *self) {
    return self->is_closed || self->peers[0].reader->arena->left;
}

static Mailbox *mailbox_of(PyObject *source) {
    return is_condition(source) ? ((Condition *)source)->mailbox : (Mailbox *)source;
}

size_t mailbox_watch_count(PyObject *source) {
    const Mailbox *self = mailbox_of(source);
    return 1 + 2 * (size_t)self->peer_count +
           (size_t)(self->edge_count + self->replication.lane_carriers);
}

static void watch_ring(Mailbox *self, PyObject *ring, AddWatch add, void *waiting) {
    Watch watch = {.arena = self->peers[0].reader->arena};
    if (ring && Py_IS_TYPE(ring, &RingReader_Type)) {
        RingReader *reader = (RingReader *)ring;
        if (reader->arena->left ||
            (reader->end.ring->state != TW_OPEN && !tw_ring_peek(&reader->end)))
            return;
        watch = (Watch){tw_ring_arrival(&reader->end, reader->end.position), reader->arena};
    } else if (!ring || !Py_IS_TYPE(ring, &RingWriter_Type)) {
        return;
    } else if (writer_probe(ring, &watch)) { /* room has come since the flush */
        watch.condition = (tw_condition){.counter = &self->notifier->interruptions};
    }
    add(waiting, &watch);
}

/* Whether `source.is_met()`. Another thread may receive while that runs, and then it is asked
 * again, so that no change falls between its answer and the watches. */
static int ask(Mailbox *self, PyObject *source) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("is_met"))) return -1;
    for (;;) {
        uint64_t changes = self->changes + self->notifier->interruptions;
        PyObject *answer = PyObject_CallMethodNoArgs(source, name);
        int is_met = answer ? PyObject_IsTrue(answer) : -1;
        Py_XDECREF(answer);
        if (is_met || changes == self->changes + self->notifier->interruptions) return is_met;
    }
}

/* Only Python can wait for room in a link that is no ring. */
static bool has_unwatched_link(const Mailbox *self) {
    for (const Peer *peer = self->peers; peer < self->peers + self->peer_count; peer++)
        if (peer->unsent.end && !peer->is_watched && !Py_IS_TYPE(peer->writer, &RingWriter_Type))
            return true;
    return false;
}

int mailbox_probe(PyObject *source, AddWatch add, void *waiting) {
    Mailbox *self = mailbox_of(source);
    if (is_closed(self)) return 1;
    if (exchange(self)) return -1;
    int ready = is_condition(source) ? ask(self, source) : has_work(self);
    if (ready || is_closed(self)) return ready ? ready : 1;
    if (self->is_dirty && has_unwatched_link(self)) return 1;
    add(waiting, &(Watch){.arena = self->peers[0].reader->arena});
    for (int i = 0; i < self->peer_count; i++) {
        watch_ring(self, (PyObject *)self->peers[i].reader, add, waiting);
        if (self->peers[i].unsent.end) watch_ring(self, self->peers[i].writer, add, waiting);
    }
    Link *lists[] = {&self->backlogged, &self->awaiting};
    for (size_t i = 0; i < 2; i++)
        for (Link *link = lists[i]->next; link != lists[i]; link = link->next)
            watch_ring(self, LINK_OWNER(link, Carrier)->end, add, waiting);
    return 0;
}

static PyObject *Mailbox_exchange(Mailbox *self, PyObject *Py_UNUSED(none)) {
    return exchange(self) ? NULL : Py_NewRef(Py_None);
}

static PyObject *Mailbox_begin(Mailbox *self, PyObject *Py_UNUSED(none)) {
    return (PyObject *)activation_new(self);
}

static bool needs_route(const Edge *edge) { return edge->is_routed || edge->route_of >= 0; }

static PyObject *Mailbox_stage(Mailbox *self, PyObject *messages) {
    if (!self->alarm || !PyTuple_Check(messages)) return PyErr_BadArgument(), NULL;
    PyObject *staged = PyTuple_New(PyTuple_GET_SIZE(messages));
    for (Py_ssize_t done = 0, i = 0; staged && done < PyTuple_GET_SIZE(messages); done++, i++) {
        while (i < self->edge_count && self->edges[i].direction != EDGE_OUT) i++;
        PyObject *one = PyTuple_GET_ITEM(messages, done);
        if (i < self->edge_count && !needs_route(&self->edges[i]))
            one = carrier_stage(&self->edges[i].carrier, one);
        else if (i < self->edge_count || PyLong_CheckExact(one))
            Py_INCREF(one);
        else
            one = NULL, PyErr_BadArgument();
        if (!one) return Py_DECREF(staged), NULL;
        PyTuple_SET_ITEM(staged, done, one);
    }
    return staged;
}

static bool has_room(const Mailbox *self, bool is_exempt) {
    Py_ssize_t live = PyDict_GET_SIZE(self->table);
    /* An actor in a branch that was not chosen may lag, unless large inputs pile up for it. */
    if (!self->queued_edges) live -= Py_MIN(self->answered, MAX_LAG);
    if (self->holds && (!is_exempt || self->holds_exempt)) return false;
    /* If full executions may have all of a loop's places, those behind them are not running. */
    bool is_paused = self->max_active && self->full >= self->max_active;
    return (is_paused || live - self->full < self->max_running) &&
           (!self->max_live || live < self->max_live);
}

static PyObject *Mailbox_has_room(Mailbox *self, PyObject *is_exempt) {
    return PyBool_FromLong(has_room(self, is_exempt == Py_True));
}

static int check_staged(Mailbox *self, PyObject *staged) {
    Py_ssize_t next = 0;
    for (int i = 0; i < self->edge_count; i++) {
        if (self->edges[i].direction != EDGE_OUT) continue;
        PyObject *one = PyTuple_GetItem(staged, next++);
        if (!one) return -1;
        if (needs_route(&self->edges[i])) continue;
        bool is_short = PyBytes_CheckExact(one) && PyBytes_GET_SIZE(one) <= TW_INLINE_BYTES;
        if (!is_short && !Py_IS_TYPE(one, &PreparedMessage_Type)) return PyErr_BadArgument(), -1;
        if (prepared_check((RingWriter *)self->edges[i].carrier.end, one)) return -1;
    }
    const Pool *pool = self->replication.pools;
    for (int i = 0; i < self->replication.pool_count; i++, pool++)
        if (pool->is_chosen_here && pool->is_keyed && !PyTuple_GetItem(staged, next++)) return -1;
    return 0;
}

PyObject *mailbox_commit(Mailbox *self, Activation *activation, PyObject *staged, bool is_exempt) {
    if (!has_room(self, is_exempt) && exchange(self)) return NULL;
    if (activation->is_submitted) Py_RETURN_TRUE;
    if (is_closed(self)) return raise_closed();
    if (!has_room(self, is_exempt) || activation->is_abandoned) Py_RETURN_FALSE;
    if (check_staged(self, staged) || activation_enter(activation, self->submitted)) return NULL;
    activation_start_timing(activation);
    self->submitted++;
    self->changes++;
    for (int i = 0, next = 0; i < self->edge_count; i++) {
        if (self->edges[i].direction != EDGE_OUT) continue;
        PyObject *one = PyTuple_GET_ITEM(staged, next++);
        if (!needs_route(&self->edges[i]) && edge_send(activation, i, 0, one)) return NULL;
    }
    if (self->replication.chooses && (inputs_hold(activation, staged) || inputs_send_large(self)))
        return NULL;
    return mailbox_publish(self) ? NULL : Py_NewRef(Py_True);
}

static PyObject *Mailbox_commit(Mailbox *self, PyObject *const *args, Py_ssize_t count) {
    if (check_arity("commit", count, 3, 3)) return NULL;
    Activation *activation = (Activation *)args[0];
    if (!self->alarm || !Py_IS_TYPE(activation, &Activation_Type) || activation->mailbox != self)
        return PyErr_BadArgument(), NULL;
    return mailbox_commit(self, activation, args[1], args[2] == Py_True);
}

static PyObject *Mailbox_find(Mailbox *self, PyObject *argument) {
    uint64_t number = PyLong_AsUnsignedLongLong(argument);
    Activation *found;
    if (PyErr_Occurred() || activation_find(self, number, NULL, &found)) return NULL;
    return Py_NewRef(found ? (PyObject *)found : Py_None);
}

static PyObject *Mailbox_live(Mailbox *self, PyObject *Py_UNUSED(none)) {
    return PyDict_Values(self->table);
}

static PyObject *Mailbox_notice(Mailbox *self, PyObject *args) {
    unsigned party;
    const char *bytes;
    Py_ssize_t length;
    unsigned long long ticket = 0;
    if (!PyArg_ParseTuple(args, "Iy#|K:notice", &party, &bytes, &length, &ticket)) return NULL;
    int peer = peer_of(self, party);
    Envelope envelope = {.kind = ENVELOPE_NOTICE, .length = (uint32_t)length};
    if ((peer < 0 && !self->replication.pools && check_number(party, 0)) ||
        peer_post(self, peer, envelope, (Address){ticket, 0}, bytes) ||
        (self->alarm && mailbox_publish(self)))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *Mailbox_flush(Mailbox *self, PyObject *Py_UNUSED(none)) {
    return mailbox_flush(self) ? NULL : Py_NewRef(Py_None);
}

static PyObject *Mailbox_unsent(Mailbox *self, PyObject *Py_UNUSED(none)) {
    PyObject *peers = PyList_New(0);
    for (int i = 0; peers && i < self->peer_count; i++)
        if ((self->peers[i].is_watched = self->peers[i].unsent.end) &&
            mailbox_append(peers, PyLong_FromUnsignedLong(self->peers[i].party)))
            Py_CLEAR(peers);
    return peers;
}

static PyObject *Mailbox_attach(Mailbox *self, PyObject *args) {
    PyObject *executor, *actions;
    if (!PyArg_ParseTuple(args, "O!O!:attach", &Executor_Type, &executor, &PyTuple_Type, &actions))
        return NULL;
    bool fits = !self->executor && !self->is_closed &&
                PyTuple_GET_SIZE(actions) == executor_action_count((Executor *)executor);
    for (int i = 0; i < self->block_count; i++)
        fits &= self->blocks[i].first_action >= 0 &&
                self->blocks[i].last_action <= PyTuple_GET_SIZE(actions);
    if (!fits) return PyErr_Format(PyExc_ValueError, "attach() comes once, and covers each action");
    self->executor = (Executor *)Py_NewRef(executor);
    self->actions = Py_NewRef(actions);
    Py_RETURN_NONE;
}

static PyObject *Mailbox_dispatch(Mailbox *self, PyObject *Py_UNUSED(none)) {
    if (!self->actions || is_closed(self)) return raise_closed();
    return mailbox_dispatch(self) ? NULL : PyBool_FromLong(mailbox_has_events(self));
}

static PyObject *Mailbox_hold(Mailbox *self, PyObject *argument) {
    uint64_t below = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    self->held_below = below;
    mailbox_release_held(self);
    Py_RETURN_NONE;
}

/* The messages of an edge that its slowest reader here has yet to take, in all executions. */
static uint64_t count_unread(const Mailbox *self, const Edge *edge) {
    uint64_t sum = 0;
    PyObject *activation;
    for (Py_ssize_t position = 0; PyDict_Next(self->table, &position, NULL, &activation);) {
        uint64_t most = 0;
        for (int i = 0; edge->direction == EDGE_IN && i < edge->taps.count; i++) {
            int tap = edge->taps.at[i];
            const PortState *port = &((Activation *)activation)->ports[self->taps[tap].port];
            uint64_t count = 0;
            for (uint64_t at = port->cursor; at < port->top; at++) {
                const Token *token = port_token(port, at);
                count += token->value && token->is_message && token->tap == tap;
            }
            most = Py_MAX(most, count);
        }
        sum += most;
    }
    return sum;
}

static PyObject *Mailbox_traffic(Mailbox *self, PyObject *Py_UNUSED(none)) {
    PyObject *rows = PyList_New(0);
    for (Edge *edge = self->edges; rows && edge < self->edges + self->edge_count; edge++)
        if (mailbox_append(rows, Py_BuildValue("KKKKKK", edge->count, edge->bytes, edge->queued_sum,
                                               edge->queued_peak, edge->dropped,
                                               count_unread(self, edge))))
            Py_CLEAR(rows);
    return rows;
}

static PyObject *Mailbox_close(Mailbox *self, PyObject *Py_UNUSED(none)) {
    if (self->is_closed) Py_RETURN_NONE;
    if (self->alarm && mailbox_receive(self)) PyErr_Clear(); /* waiters get the cause of closing */
    self->is_closed = true;
    self->latest = NULL;
    notifier_interrupt(self->notifier);
    PyObject *live = PyDict_Values(self->table);
    if (!live) return NULL;
    int failed = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(live); i++) {
        Activation *activation = (Activation *)PyList_GET_ITEM(live, i);
        activation->pins++; /* it stays unfinished */
        failed = failed ||
                 (self->alarm ? activation_changed(activation) : activation_cancel(activation));
        PyObject *owner = activation->owner;
        activation->owner = NULL;
        failed = inputs_drop(activation) || failed;
        mailbox_drop(self, owner, false);
    }
    PyDict_Clear(self->table);
    PyList_SetSlice(self->replication.lost, 0, PY_SSIZE_T_MAX, NULL);
    PyList_SetSlice(self->replication.unstaged, 0, PY_SSIZE_T_MAX, NULL);
    Py_DECREF(live);
    mailbox_clear_layout(self);
    mailbox_empty_trash(self);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *Mailbox_activation(Mailbox *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->current ? (PyObject *)self->current->activation : Py_None);
}

static PyObject *Mailbox_item(Mailbox *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(self->current ? self->current->index + self->ahead : 0);
}

static PyObject *Mailbox_holds_calls(Mailbox *self, void *Py_UNUSED(closure)) {
    const Replication *own = &self->replication;
    return PyBool_FromLong(own->held_back.next != &own->held_back ||
                           PyList_GET_SIZE(own->unstaged));
}

static PyObject *Mailbox_is_closed(Mailbox *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(is_closed(self));
}

static PyObject *Mailbox_oldest(Mailbox *self, void *Py_UNUSED(closure)) {
    PyObject *number;
    Py_ssize_t position = 0;
    return Py_NewRef(PyDict_Next(self->table, &position, &number, NULL) ? number : Py_None);
}

static void Mailbox_dealloc(Mailbox *self) {
    mailbox_free_layout(self);
    PyObject *owned[] = {(PyObject *)self->notifier,
                         (PyObject *)self->alarm,
                         self->latencies,
                         self->table,
                         self->unseen,
                         self->events,
                         self->garbage,
                         self->trash,
                         self->tracked,
                         self->replication.unstaged,
                         self->replication.lost,
                         self->replication.unsent,
                         self->replication.early,
                         self->replication.next_tickets,
                         self->replication.departed};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) Py_XDECREF(owned[i]);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef Mailbox_methods[] = {
    {"exchange", METHOD(Mailbox_exchange), METH_NOARGS, NULL},
    {"flush", METHOD(Mailbox_flush), METH_NOARGS, NULL},
    {"unsent", METHOD(Mailbox_unsent), METH_NOARGS, NULL},
    {"begin", METHOD(Mailbox_begin), METH_NOARGS, NULL},
    {"stage", METHOD(Mailbox_stage), METH_O, NULL},
    {"has_room", METHOD(Mailbox_has_room), METH_O, NULL},
    {"commit", METHOD(Mailbox_commit), METH_FASTCALL, NULL},
    {"find", METHOD(Mailbox_find), METH_O, NULL},
    {"live", METHOD(Mailbox_live), METH_NOARGS, NULL},
    {"notice", METHOD(Mailbox_notice), METH_VARARGS, NULL},
    {"attach", METHOD(Mailbox_attach), METH_VARARGS, NULL},
    {"dispatch", METHOD(Mailbox_dispatch), METH_NOARGS, NULL},
    {"dispatch_before", METHOD(Mailbox_dispatch_before), METH_O, NULL},
    {"batch", METHOD(Mailbox_batch), METH_VARARGS, NULL},
    {"run_batch", METHOD(Mailbox_run_batch), METH_VARARGS, NULL},
    {"hold", METHOD(Mailbox_hold), METH_O, NULL},
    {"traffic", METHOD(Mailbox_traffic), METH_NOARGS, NULL},
    {"attach_lane", METHOD(Mailbox_attach_lane), METH_VARARGS, NULL},
    {"detach", METHOD(Mailbox_detach), METH_VARARGS, NULL},
    {"ticket_on", METHOD(Mailbox_ticket_on), METH_O, NULL},
    {"deliver", METHOD(Mailbox_deliver), METH_VARARGS, NULL},
    {"enable", METHOD(Mailbox_enable), METH_O, NULL},
    {"loads", METHOD(Mailbox_loads), METH_NOARGS, NULL},
    {"is_idle", METHOD(Mailbox_is_idle), METH_O, NULL},
    {"close", METHOD(Mailbox_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef Mailbox_members[] = {
    {"submitted", T_ULONGLONG, offsetof(Mailbox, submitted), READONLY, NULL},
    {"completed", T_ULONGLONG, offsetof(Mailbox, completed), READONLY, NULL},
    {"held_below", T_ULONGLONG, offsetof(Mailbox, held_below), READONLY, NULL},
    {"max_items", T_ULONGLONG, offsetof(Mailbox, max_items), READONLY, NULL},
    {"unseen", T_OBJECT, offsetof(Mailbox, unseen), READONLY, NULL},
    {"is_dirty", T_BOOL, offsetof(Mailbox, is_dirty), READONLY, NULL},
    {"events", T_OBJECT, offsetof(Mailbox, events), READONLY, NULL},
    {"garbage", T_OBJECT, offsetof(Mailbox, garbage), READONLY, NULL},
    {"tracked", T_OBJECT, offsetof(Mailbox, tracked), READONLY, NULL},
    {"latencies", T_OBJECT, offsetof(Mailbox, latencies), 0, NULL},
    {"lost", T_OBJECT, offsetof(Mailbox, replication.lost), READONLY, NULL},
    {"unsent_inputs", T_OBJECT, offsetof(Mailbox, replication.unsent), READONLY, NULL},
    {"exchanges", T_ULONGLONG, offsetof(Mailbox, replication.exchanges), READONLY, NULL},
    {"is_tended", T_BOOL, offsetof(Mailbox, replication.is_tended), 0, NULL},
    {"verdict", T_INT, offsetof(Mailbox, verdict), 0, NULL},
    {"holds", T_PYSSIZET, offsetof(Mailbox, holds), 0, NULL},
    {"holds_exempt", T_BOOL, offsetof(Mailbox, holds_exempt), 0, NULL},
    {"max_running", T_PYSSIZET, offsetof(Mailbox, max_running), 0, NULL},
    {"max_active", T_PYSSIZET, offsetof(Mailbox, max_active), 0, NULL},
    {"max_live", T_PYSSIZET, offsetof(Mailbox, max_live), 0, NULL},
    {0},
};

static PyGetSetDef Mailbox_properties[] = {
    {"activation", (getter)Mailbox_activation, NULL, NULL, NULL},
    {"item", (getter)Mailbox_item, NULL, NULL, NULL},
    {"is_closed", (getter)Mailbox_is_closed, NULL, NULL, NULL},
    {"holds_calls", (getter)Mailbox_holds_calls, NULL, NULL, NULL},
    {"oldest", (getter)Mailbox_oldest, NULL, NULL, NULL},
    {"rank", (getter)Mailbox_rank, NULL, NULL, NULL},
    {"is_receiving", (getter)Mailbox_is_receiving, NULL, NULL, NULL},
    {0},
};

PyTypeObject Mailbox_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Mailbox",
    .tp_basicsize = sizeof(Mailbox),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = mailbox_new,
    .tp_dealloc = (destructor)Mailbox_dealloc,
    .tp_methods = Mailbox_methods,
    .tp_members = Mailbox_members,
    .tp_getset = Mailbox_properties,
};

static PyObject *Condition_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *mailbox = PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : Py_None;
    if (!Py_IS_TYPE(mailbox, &Mailbox_Type) || type->tp_base != &Condition_Type)
        return PyErr_Format(PyExc_TypeError,
                            "subclass Condition directly, and give it a Mailbox first");
    Condition *self = (Condition *)type->tp_alloc(type, 0);
    if (self) self->mailbox = (Mailbox *)Py_NewRef(mailbox);
    return (PyObject *)self;
}

static void Condition_dealloc(Condition *self) {
    Py_DECREF(self->mailbox);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef Condition_members[] = {
    {"mailbox", T_OBJECT, offsetof(Condition, mailbox), READONLY, NULL},
    {0},
};

PyTypeObject Condition_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Condition",
    .tp_basicsize = sizeof(Condition),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = Condition_new,
    .tp_dealloc = (destructor)Condition_dealloc,
    .tp_members = Condition_members,
};

int mailbox_add_constants(PyObject *module) {
    return PyModule_AddIntMacro(module, BLOCK_BRIEF) ||
           PyModule_AddIntMacro(module, BLOCK_EXPANDS) ||
           PyModule_AddIntMacro(module, BLOCK_PASSIVE) ||
           PyModule_AddIntMacro(module, BLOCK_NOTIFIES) ||
           PyModule_AddIntMacro(module, BLOCK_ONCE) ||
           PyModule_AddIntMacro(module, BLOCK_CHOOSES) ||
           PyModule_AddIntMacro(module, BLOCK_ANSWERS) ||
           PyModule_AddIntMacro(module, BLOCK_ROUTES) ||
           PyModule_AddIntMacro(module, WANTS_ROUTE) ||
           PyModule_AddIntMacro(module, VERDICT_SUSPENDED) ||
           PyModule_AddIntMacro(module, VERDICT_EXHAUSTED) ||
           PyModule_AddIntMacro(module, VERDICT_ENDED);
}
