/* Activation: one execution's state in one party. */
#include "mailbox.h"

/* No driver has the memory for so many unfinished ones. */
#define ABSURD_EXECUTIONS (1 << 24)

Activation *activation_new(Mailbox *mailbox) {
    Activation *self = (Activation *)Activation_Type.tp_alloc(&Activation_Type, 0);
    if (!self) return NULL;
    self->mailbox = (Mailbox *)Py_NewRef(mailbox);
    size_t bytes = (size_t)mailbox->block_count * sizeof(BlockState) +
                   (size_t)mailbox->port_count * sizeof(PortState) +
                   (size_t)mailbox->edge_count * sizeof(EdgeState) +
                   (size_t)mailbox->credit_count * sizeof(Credit) +
                   (size_t)mailbox->tap_count * sizeof(uint64_t) +
                   (size_t)mailbox->replication.pool_count * sizeof(Route);
    if (!(self->blocks = PyMem_Calloc(1, bytes))) return Py_DECREF(self), PyErr_NoMemory(), NULL;
    self->ports = (PortState *)(self->blocks + mailbox->block_count);
    self->edges = (EdgeState *)(self->ports + mailbox->port_count);
    self->credits = (Credit *)(self->edges + mailbox->edge_count);
    self->freed = (uint64_t *)(self->credits + mailbox->credit_count);
    self->call.routes = (Route *)(self->freed + mailbox->tap_count);
    for (int i = 0; i < mailbox->block_count; i++)
        self->blocks[i] = (BlockState){.activation = self, .limit = NEVER};
    for (int i = 0; i < mailbox->port_count; i++) {
        PortState *port = &self->ports[i];
        port->tokens = &port->first;
        port->room = 1;
        port->end = mailbox->ports[i].mode == PORT_ITEMS ? NEVER : 1;
    }
    self->pins = mailbox->block_count;
    self->missing = mailbox->port_count;
    for (int i = 0; mailbox->alarm && i < mailbox->peer_count; i++) {
        self->pins += mailbox->peers[i].has_blocks;
        self->missing += mailbox->peers[i].is_awaited;
    }
    return self;
}

int activation_enter(Activation *self, uint64_t number) {
    PyObject *key = PyLong_FromUnsignedLongLong(number);
    int failed = !key || PyDict_SetItem(self->mailbox->table, key, (PyObject *)self);
    Py_XDECREF(key);
    if (failed) return -1;
    self->number = self->key = number;
    self->began_ns = tw_now_ns();
    self->is_live = self->is_submitted = true;
    return 0;
}

/* Whether an actor hears of this execution for the first time (M4), or -1. */
static int is_new(Mailbox *self, uint64_t number, PyObject *key) {
    if (number < self->submitted) return PySet_Discard(self->unseen, key);
    if (number - self->submitted > ABSURD_EXECUTIONS)
        return PyErr_SetString(PyExc_ValueError, "an envelope is malformed"), -1;
    for (; self->submitted < number; self->submitted++) {
        PyObject *passed = PyLong_FromUnsignedLongLong(self->submitted);
        int failed = !passed || PySet_Add(self->unseen, passed);
        Py_XDECREF(passed);
        if (failed) return -1;
    }
    self->submitted++;
    return 1;
}

/* A borrowed reference, or NULL if the execution is over here. */
int activation_find(Mailbox *mailbox, uint64_t number, const Envelope *first, Activation **found) {
    if ((*found = mailbox->latest) && mailbox->latest->key == number) return 0;
    PyObject *key = PyLong_FromUnsignedLongLong(number);
    if (!key) return -1;
    Activation *self = (Activation *)PyDict_GetItem(mailbox->table, key);
    bool is_replica = mailbox->replication.role;
    int makes = self || mailbox->alarm || mailbox->is_closed ? 0
                : !is_replica                                ? is_new(mailbox, number, key)
                : first                                      ? call_is_new(mailbox, number, key)
                                                             : 0;
    Py_DECREF(key);
    if (makes < 0 || (makes && !(self = activation_new(mailbox)))) return -1;
    if (makes) {
        self->priority = first ? first->priority : 0;
        int failed = activation_enter(self, number);
        if (!failed && is_replica)
            self->number = first->execution, failed = call_begin(self, first->index);
        Py_DECREF(self);
        if (failed) return -1;
    }
    *found = mailbox->latest = self;
    return 0;
}

int activation_changed(Activation *self) {
    self->changes++;
    self->mailbox->changes++;
    if (self->is_timed) activation_time_change(self);
    if (self->mailbox->alarm && self->is_live && !self->missing && !self->is_answered) {
        self->is_answered = true;
        self->mailbox->answered++;
    }
    PyObject *watchers = self->watchers, *token, *woken;
    if (!watchers) return 0;
    self->watchers = NULL;
    int failed = 0;
    for (Py_ssize_t position = 0; PyDict_Next(watchers, &position, &token, &woken);)
        failed |= PyList_Append(woken, token);
    mailbox_drop(self->mailbox, watchers, false);
    return failed;
}

int activation_unpin(Activation *self) {
    Mailbox *mailbox = self->mailbox;
    if (--self->pins || !self->is_live) return 0;
    self->is_live = false;
    mailbox->completed++;
    mailbox->answered -= self->is_answered;
    mailbox->full -= self->full_edges != 0;
    self->full_edges = 0;
    if (mailbox->latest == self) mailbox->latest = NULL;
    PyObject *key = PyLong_FromUnsignedLongLong(self->key), *owner = self->owner;
    self->owner = NULL;
    mailbox_drop(mailbox, owner, false);
    /* The callers may go on using it, until the trash is emptied. */
    int failed = !key || PyList_Append(mailbox->trash, (PyObject *)self) ||
                 PyDict_DelItem(mailbox->table, key) || activation_changed(self);
    Py_XDECREF(key);
    if (failed) return -1;
    Envelope envelope = {self->number, .kind = mailbox->alarm ? ENVELOPE_OVER : ENVELOPE_DONE};
    for (int i = 0; mailbox->alarm && mailbox->replication.pools && i < mailbox->peer_count; i++)
        if (mailbox->peers[i].receipts.hears_of_ends &&
            peer_post(mailbox, i, envelope, (Address){0}, NULL))
            return -1;
    if (mailbox->alarm) return 0;
    if (mailbox->executor) executor_note_finished(mailbox->executor);
    if (mailbox->replication.role) return call_answer(self, true);
    return peer_post(mailbox, 0, envelope, (Address){0}, NULL);
}

/* The driver tells the actors, and keeps what has arrived. */
int activation_cancel(Activation *self) {
    Mailbox *mailbox = self->mailbox;
    if (self->is_cancelled || !self->is_live) return 0;
    self->is_cancelled = true;
    note_failure(&self->outcome); /* an actor whose step has failed cancels it too */
    for (int i = 0; mailbox->alarm && i < mailbox->peer_count; i++)
        if (mailbox->peers[i].has_blocks &&
            peer_post(mailbox, i, (Envelope){self->number, .kind = ENVELOPE_CANCEL}, (Address){0},
                      NULL))
            return -1;
    if (mailbox->alarm && (calls_cancel(self) || inputs_drop(self))) return -1;
    for (int i = 0; i < mailbox->block_count; i++)
        if (block_finish(&self->blocks[i], CLOSE, NULL)) return -1;
    return activation_changed(self);
}

static int parse_number(PyObject *argument, int count, int *number) {
    Py_ssize_t parsed = PyLong_AsSsize_t(argument);
    *number = (int)parsed;
    return PyErr_Occurred() ? -1 : check_number(parsed, count);
}

static BlockState *parse_block(Activation *self, PyObject *argument) {
    int block;
    return parse_number(argument, self->mailbox->block_count, &block) ? NULL : &self->blocks[block];
}

static PyObject *published(Activation *self, int failed) {
    return failed || mailbox_publish(self->mailbox) ? NULL : Py_NewRef(Py_None);
}

static PyObject *Activation_peek(Activation *self, PyObject *const *args, Py_ssize_t count) {
    int number;
    if (check_arity("peek", count, 1, 2) ||
        parse_number(args[0], self->mailbox->port_count, &number))
        return NULL;
    PyObject *result = PyTuple_New(3); /* first, as a collection could run Python code */
    uint64_t ahead = count > 1 ? PyLong_AsUnsignedLongLongMask(args[1]) : 0;
    const PortState *port = &self->ports[number];
    const Token *token = ahead < port->room ? port_token(port, port->cursor + ahead) : NULL;
    if (!result || !token || !token->value)
        return Py_XDECREF(result), PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyTuple_SET_ITEM(result, 0, PyLong_FromUnsignedLongLong(port->cursor + ahead));
    PyTuple_SET_ITEM(
        result, 1, PyLong_FromLong(token->is_message ? self->mailbox->taps[token->tap].edge : -1));
    PyTuple_SET_ITEM(result, 2, Py_NewRef(token->value));
    if (PyErr_Occurred()) Py_CLEAR(result);
    return result;
}

static PyObject *Activation_ending(Activation *self, PyObject *argument) {
    int number;
    if (parse_number(argument, self->mailbox->port_count, &number)) return NULL;
    const PortState *port = &self->ports[number];
    if (port_head(port)) Py_RETURN_NONE;
    if (port->cursor >= port->end) return Py_NewRef(port->failure ? port->failure : Py_True);
    if (!port->is_closed) Py_RETURN_NONE;
    int block = self->mailbox->ports[number].block;
    return Py_NewRef(block >= 0 && self->blocks[block].failure ? self->blocks[block].failure
                                                               : Py_False);
}

/* `del activation[port, first, count]`. Unlike a call, the statement is followed by no check for
 * signals, so Ctrl-C cannot come between using items up and returning them. */
static int Activation_use_up(Activation *self, PyObject *key, PyObject *value) {
    int number;
    unsigned long long first, count;
    if (value || !PyTuple_Check(key)) return PyErr_BadArgument(), -1;
    if (!PyArg_ParseTuple(key, "iKK", &number, &first, &count) ||
        check_number(number, self->mailbox->port_count))
        return -1;
    PortState *port = &self->ports[number];
    if (port->cursor != first || port->is_closed || first + count > port->top)
        return PyErr_SetString(PyExc_IndexError, "those items are gone"), -1;
    while (count--)
        if (port_advance(self, number)) return -1;
    int block = self->mailbox->ports[number].block;
    if (block >= 0)
        self->blocks[block].index = port->cursor, block_wake(&self->blocks[block], false);
    return mailbox_publish(self->mailbox);
}

static PyObject *Activation_is_complete(Activation *self, PyObject *argument) {
    int number;
    if (parse_number(argument, self->mailbox->port_count, &number)) return NULL;
    return PyBool_FromLong(self->ports[number].is_complete);
}

static PyObject *Activation_close_port(Activation *self, PyObject *argument) {
    int port;
    return published(
        self, parse_number(argument, self->mailbox->port_count, &port) || port_close(self, port));
}

static PyObject *Activation_keep_all(Activation *self, PyObject *Py_UNUSED(none)) {
    int failed = 0;
    for (int i = 0; !failed && i < self->mailbox->edge_count; i++)
        failed = edge_give_credit(self, i, true);
    return published(self, failed);
}

static bool is_out_of_reach(const Mailbox *mailbox) {
    return mailbox->is_closed || arena_is_inherited(mailbox->peers[0].reader->arena);
}

static PyObject *Activation_keep_rest(Activation *self, PyObject *Py_UNUSED(none)) {
    if (!self->is_live || is_out_of_reach(self->mailbox)) Py_RETURN_NONE;
    self->never_pauses = true;
    return Activation_keep_all(self, NULL);
}

/* It is a finalizer too, which a forked child may run before its arenas have been left. */
static PyObject *Activation_cancel(Activation *self, PyObject *Py_UNUSED(none)) {
    const Mailbox *mailbox = self->mailbox;
    if (is_out_of_reach(mailbox)) Py_RETURN_NONE;
    if (self->failure) notifier_interrupt(mailbox->notifier); /* for those who await last items */
    if (self->missing && self->is_live && !self->is_cancelled) activation_count_cancel(self);
    return published(self, (self->missing || self->has_failed) && activation_cancel(self));
}

static PyObject *Activation_notify(Activation *self, PyObject *Py_UNUSED(none)) {
    int failed = activation_changed(self);
    notifier_interrupt(self->mailbox->notifier);
    return published(self, failed);
}

static PyObject *Activation_fail(Activation *self, PyObject *args) {
    PyObject *failure;
    int is_cancel = false;
    if (!PyArg_ParseTuple(args, "O|p:fail", &failure, &is_cancel)) return NULL;
    if (self->failure) Py_RETURN_TRUE;
    if (!self->missing) Py_RETURN_FALSE;
    if (is_cancel) activation_count_cancel(self);
    self->failure = Py_NewRef(failure);
    self->has_failed = true;
    notifier_interrupt(self->mailbox->notifier);
    return activation_changed(self) ? NULL : Py_NewRef(Py_True);
}

static PyObject *Activation_watch(Activation *self, PyObject *args) {
    PyObject *token, *woken;
    if (!PyArg_ParseTuple(args, "OO!:watch", &token, &PyList_Type, &woken)) return NULL;
    PyObject *fresh = PyDict_New(); /* first, as a collection could run Python code */
    if (!fresh) return NULL;
    if (!self->watchers) self->watchers = Py_NewRef(fresh);
    Py_DECREF(fresh);
    return PyDict_SetItem(self->watchers, token, woken) ? NULL : Py_NewRef(Py_None);
}

static PyObject *Activation_unwatch(Activation *self, PyObject *token) {
    if (self->watchers && PyDict_DelItem(self->watchers, token)) PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *Activation_pin(Activation *self, PyObject *Py_UNUSED(none)) {
    self->pins++;
    Py_RETURN_NONE;
}

static PyObject *Activation_unpin(Activation *self, PyObject *Py_UNUSED(none)) {
    return activation_unpin(self) ? NULL : Py_NewRef(Py_None);
}

static PyObject *Activation_stop(Activation *self, PyObject *args) {
    PyObject *block, *failure;
    unsigned long long limit;
    if (!PyArg_ParseTuple(args, "OKO:stop", &block, &limit, &failure)) return NULL;
    if (failure != Py_None && !PyBytes_CheckExact(failure)) return PyErr_BadArgument(), NULL;
    BlockState *state = parse_block(self, block);
    if (!state || block_stop(state, limit, failure == Py_None ? NULL : failure)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *Activation_resume(Activation *self, PyObject *args) {
    PyObject *block, *action, *slots;
    int position;
    unsigned long long ns;
    if (!PyArg_ParseTuple(args, "OiOO!K:resume", &block, &position, &action, &PyList_Type, &slots,
                          &ns))
        return NULL;
    BlockState *state = parse_block(self, block);
    if (!state) return NULL;
    if (!self->mailbox->actions) return raise_closed();
    if (state->phase < BLOCK_SUSPENDED || self->mailbox->current ||
        position < self->mailbox->blocks[block_number(state)].first_action)
        return PyErr_Format(PyExc_ValueError, "the block cannot be resumed there");
    return block_resume(state, position, action, slots, ns) ? NULL : Py_NewRef(Py_None);
}

static PyObject *Activation_deliver(Activation *self, PyObject *args) {
    PyObject *message;
    int edge;
    unsigned long long index, weight;
    if (!PyArg_ParseTuple(args, "iKOK:deliver", &edge, &index, &message, &weight) ||
        check_number(edge, self->mailbox->edge_count) ||
        edge_deliver(self, edge, index, message, weight))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *Activation_memo(Activation *self, PyObject *const *args, Py_ssize_t count) {
    BlockState *state = check_arity("memo", count, 1, 2) ? NULL : parse_block(self, args[0]);
    if (!state) return NULL;
    PyObject *memo = state->memo ? state->memo : Py_None;
    if (count == 1 || state->phase == BLOCK_FINISHED) return Py_NewRef(memo);
    state->memo = args[1] == Py_None ? NULL : Py_NewRef(args[1]);
    return memo == Py_None ? Py_NewRef(memo) : memo;
}

static PyObject *Activation_is_finished(Activation *self, PyObject *block) {
    BlockState *state = parse_block(self, block);
    return state ? PyBool_FromLong(state->phase == BLOCK_FINISHED) : NULL;
}

static PyObject *Activation_progress(Activation *self, PyObject *block) {
    static const char *const phases[] = {"waiting", "ready", "running", "suspended", "finished"};
    BlockState *state = parse_block(self, block);
    if (!state) return NULL;
    Why why = {0};
    if (state->phase != BLOCK_IDLE || block_examine(state, &why) != WAIT) why.cause = 0;
    const char *cause = why.cause == 'p'   ? "port"
                        : why.cause == 'b' ? "block"
                        : why.cause        ? "edge"
                                           : NULL;
    if (state->phase == BLOCK_QUEUED) {
        Outlook outlook = block_examine(state, &why);
        if (outlook == SKIP || outlook == UNCHOSEN) cause = "guard";
    }
    return Py_BuildValue("sKzi", phases[state->phase], state->index, cause, why.number);
}

static void Activation_dealloc(Activation *self) {
    for (int i = 0; self->blocks && i < self->mailbox->block_count; i++) {
        link_remove(&self->blocks[i].link);
        Py_XDECREF(self->blocks[i].failure);
        Py_XDECREF(self->blocks[i].memo);
    }
    for (int i = 0; self->blocks && i < self->mailbox->port_count; i++) {
        PortState *port = &self->ports[i];
        for (uint64_t at = port->cursor; at < port->top; at++)
            Py_XDECREF(port_token(port, at)->value);
        if (port->tokens != &port->first) PyMem_Free(port->tokens);
        Py_XDECREF(port->failure);
    }
    link_remove(&self->call.link);
    PyMem_Free(self->call.calls);
    Py_XDECREF(self->call.notices);
    Py_XDECREF(self->call.inputs);
    PyMem_Free(self->blocks);
    Py_XDECREF(self->watchers);
    Py_XDECREF(self->owner);
    Py_XDECREF(self->failure);
    Py_DECREF(self->mailbox);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef Activation_methods[] = {
    {"peek", METHOD(Activation_peek), METH_FASTCALL, NULL},
    {"ending", METHOD(Activation_ending), METH_O, NULL},
    {"is_complete", METHOD(Activation_is_complete), METH_O, NULL},
    {"close_port", METHOD(Activation_close_port), METH_O, NULL},
    {"keep_all", METHOD(Activation_keep_all), METH_NOARGS, NULL},
    {"keep_rest", METHOD(Activation_keep_rest), METH_NOARGS, NULL},
    {"cancel", METHOD(Activation_cancel), METH_NOARGS, NULL},
    {"notify", METHOD(Activation_notify), METH_NOARGS, NULL},
    {"fail", METHOD(Activation_fail), METH_VARARGS, NULL},
    {"watch", METHOD(Activation_watch), METH_VARARGS, NULL},
    {"unwatch", METHOD(Activation_unwatch), METH_O, NULL},
    {"pin", METHOD(Activation_pin), METH_NOARGS, NULL},
    {"unpin", METHOD(Activation_unpin), METH_NOARGS, NULL},
    {"stop", METHOD(Activation_stop), METH_VARARGS, NULL},
    {"resume", METHOD(Activation_resume), METH_VARARGS, NULL},
    {"deliver", METHOD(Activation_deliver), METH_VARARGS, NULL},
    {"memo", METHOD(Activation_memo), METH_FASTCALL, NULL},
    {"is_finished", METHOD(Activation_is_finished), METH_O, NULL},
    {"limit", METHOD(Activation_limit), METH_O, NULL},
    {"tell_pool", METHOD(Activation_tell_pool), METH_VARARGS, NULL},
    {"calls", METHOD(Activation_calls), METH_NOARGS, NULL},
    {"progress", METHOD(Activation_progress), METH_O, NULL},
    {0},
};

static PyMemberDef Activation_members[] = {
    {"number", T_ULONGLONG, offsetof(Activation, number), READONLY, NULL},
    {"key", T_ULONGLONG, offsetof(Activation, key), READONLY, NULL},
    {"held_inputs", T_OBJECT, offsetof(Activation, call.inputs), READONLY, NULL},
    {"began_ns", T_ULONGLONG, offsetof(Activation, began_ns), READONLY, NULL},
    {"changes", T_ULONGLONG, offsetof(Activation, changes), READONLY, NULL},
    {"missing", T_PYSSIZET, offsetof(Activation, missing), READONLY, NULL},
    {"full_edges", T_PYSSIZET, offsetof(Activation, full_edges), READONLY, NULL},
    {"priority", T_SHORT, offsetof(Activation, priority), 0, NULL},
    {"is_live", T_BOOL, offsetof(Activation, is_live), READONLY, NULL},
    {"is_submitted", T_BOOL, offsetof(Activation, is_submitted), READONLY, NULL},
    {"is_cancelled", T_BOOL, offsetof(Activation, is_cancelled), READONLY, NULL},
    {"is_abandoned", T_BOOL, offsetof(Activation, is_abandoned), 0, NULL},
    {"has_failed", T_BOOL, offsetof(Activation, has_failed), 0, NULL},
    {"failure", T_OBJECT, offsetof(Activation, failure), READONLY, NULL},
    {"owner", T_OBJECT, offsetof(Activation, owner), 0, NULL},
    {0},
};

static PyMappingMethods Activation_mapping = {.mp_ass_subscript = (objobjargproc)Activation_use_up};

PyTypeObject Activation_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Activation",
    .tp_basicsize = sizeof(Activation),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Activation_dealloc,
    .tp_as_mapping = &Activation_mapping,
    .tp_methods = Activation_methods,
    .tp_members = Activation_members,
};
