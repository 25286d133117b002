/* The driver's record of the calls that replicas have, for each execution (P3). */
#include "mailbox.h"

static const Pool *find_pool(const Mailbox *self, uint32_t party) {
    for (int i = 0; i < self->replication.pool_count; i++)
        if (self->replication.pools[i].party == party) return &self->replication.pools[i];
    return (Pool *)PyErr_Format(PyExc_ValueError, "an envelope is malformed");
}

static OpenCall *find_call(Activation *self, uint32_t member, uint64_t ticket) {
    for (OpenCall *call = self->call.calls; call < self->call.calls + self->call.count; call++)
        if (call->assignment.member == member && call->assignment.ticket == ticket) return call;
    return NULL;
}

static int add_call(Activation *self, OpenCall call) {
    CallState *own = &self->call;
    if (own->count == own->room) {
        OpenCall *calls = PyMem_Realloc(own->calls, (size_t)(2 * own->room + 1) * sizeof(OpenCall));
        if (!calls) return PyErr_NoMemory(), -1;
        own->calls = calls, own->room = 2 * own->room + 1;
    }
    own->calls[own->count++] = call;
    return 0;
}

static void remove_call(Activation *self, OpenCall *call) { *call = self->call.calls[--self->call.count]; }

/* It may be the first that the replica hears of the call, so it says which item that is. */
static int post_to_call(Mailbox *self, uint64_t execution, const OpenCall *call, PyObject *notice) {
    Envelope envelope = {execution, .index = call->item, .kind = ENVELOPE_CANCEL};
    if (notice) envelope.kind = ENVELOPE_NOTICE, envelope.length = (uint32_t)PyBytes_GET_SIZE(notice);
    return peer_post(self, peer_of(self, call->assignment.member), envelope,
                     (Address){call->assignment.ticket, 0},
                     notice ? PyBytes_AS_STRING(notice) : NULL);
}

/* A pin on the activation goes to Python, which fails the execution. */
int call_lose(Activation *self, int pool, uint64_t item, PyObject *why) {
    notifier_signal((PyObject *)self->mailbox->alarm);
    return mailbox_append(self->mailbox->replication.lost,
                          Py_BuildValue("OiKO", self, pool, item, why));
}

static int lose_with_member(Activation *self, const OpenCall *call) {
    PyObject *member = call->assignment.member == NOBODY
                           ? Py_NewRef(Py_None)
                           : PyLong_FromUnsignedLong(call->assignment.member);
    int failed = !member || call_lose(self, (int)call->assignment.pool, call->item, member);
    Py_XDECREF(member);
    return -failed;
}

static int catch_up(Activation *self, const OpenCall *call) {
    if (self->is_cancelled) return post_to_call(self->mailbox, self->number, call, NULL);
    for (Py_ssize_t i = 0; self->call.notices && i < PyList_GET_SIZE(self->call.notices); i++) {
        PyObject *pair = PyList_GET_ITEM(self->call.notices, i);
        if (PyLong_AsUnsignedLongMask(PyTuple_GET_ITEM(pair, 0)) == call->assignment.pool &&
            post_to_call(self->mailbox, self->number, call, PyTuple_GET_ITEM(pair, 1)))
            return -1;
    }
    return 0;
}

int call_assigned(Mailbox *self, Envelope envelope, Assignment assignment) {
    const Pool *pool = find_pool(self, assignment.pool);
    Activation *activation;
    if (!pool || activation_find(self, envelope.execution, NULL, &activation)) return -1;
    OpenCall call = {assignment, envelope.index, false};
    if (!activation) return post_to_call(self, envelope.execution, &call, NULL);
    OpenCall *known = find_call(activation, assignment.member, assignment.ticket);
    if (known) {
        if (known->is_done) remove_call(activation, known);
        return 0;
    }
    activation->pins++;
    activation->missing += pool->is_awaited;
    int peer = peer_of(self, assignment.member);
    if (peer < 0) return lose_with_member(activation, &call);
    self->peers[peer].member.undone++;
    return add_call(activation, call) ? -1 : catch_up(activation, &call);
}

int call_done(Activation *self, int number, uint64_t ticket) {
    Peer *peer = &self->mailbox->peers[number];
    const Pool *pool = find_pool(self->mailbox, peer->member.pool);
    if (!pool) return -1;
    OpenCall *call = find_call(self, peer->party, ticket);
    if (!call) return add_call(self, (OpenCall){{ticket, peer->party, pool->party}, 0, true});
    if (call->is_done) return 0;
    remove_call(self, call);
    peer->member.undone--;
    self->missing -= pool->is_awaited;
    return activation_changed(self) ? -1 : activation_unpin(self);
}

int calls_cancel(Activation *self) {
    for (OpenCall *call = self->call.calls; call < self->call.calls + self->call.count; call++)
        if (!call->is_done && post_to_call(self->mailbox, self->number, call, NULL)) return -1;
    return 0;
}

int calls_lose(Mailbox *self, uint32_t member) {
    PyObject *value;
    for (Py_ssize_t position = 0; PyDict_Next(self->table, &position, NULL, &value);) {
        Activation *activation = (Activation *)value;
        for (int i = activation->call.count - 1; i >= 0; i--) {
            OpenCall call = activation->call.calls[i];
            if (call.is_done || call.assignment.member != member) continue;
            remove_call(activation, &activation->call.calls[i]);
            if (lose_with_member(activation, &call)) return -1;
        }
    }
    return 0;
}

PyObject *Activation_tell_pool(Activation *self, PyObject *args) {
    unsigned pool;
    PyObject *notice, *fresh;
    if (!PyArg_ParseTuple(args, "IS:tell_pool", &pool, &notice) || !(fresh = PyList_New(0)))
        return NULL;
    if (!self->call.notices) self->call.notices = Py_NewRef(fresh);
    Py_DECREF(fresh);
    if (PyList_Append(self->call.notices, args)) return NULL;
    for (OpenCall *call = self->call.calls; call < self->call.calls + self->call.count; call++)
        if (!call->is_done && call->assignment.pool == pool &&
            post_to_call(self->mailbox, self->number, call, notice))
            return NULL;
    return mailbox_publish(self->mailbox) ? NULL : Py_NewRef(Py_None);
}

PyObject *Activation_calls(Activation *self, PyObject *Py_UNUSED(none)) {
    PyObject *rows = PyList_New(0);
    for (int i = 0; rows && i < self->call.count; i++) {
        OpenCall call = self->call.calls[i];
        if (!call.is_done && mailbox_append(rows, Py_BuildValue("IIK", call.assignment.pool,
                                                                call.assignment.member, call.item)))
            Py_CLEAR(rows);
    }
    return rows;
}

PyObject *Mailbox_is_idle(Mailbox *self, PyObject *member) {
    int number = peer_of(self, (uint32_t)PyLong_AsUnsignedLongMask(member));
    if (PyErr_Occurred()) return NULL;
    const Peer *peer = number < 0 ? NULL : &self->peers[number];
    return PyBool_FromLong(!peer || (!peer->member.undone && peer->taken == peer->expected));
}
