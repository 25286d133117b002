/* Actions for an Executor that read, call and write without a Python frame of their own. Each takes
 * a list of slots. They do only what usually happens: for anything else they call `otherwise`, with
 * the slots and the exception. RingClosed from a ring is left to propagate. */
#include "mailbox.h"

#define MAX_ARGUMENTS 8

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *target; /* the ring, the mailbox or the function */
    PyObject *helper; /* unpack, pack, or the two types of arguments that must not be passed */
    PyObject *otherwise;
    PyObject *stopped; /* a Latch, for a call */
    PyObject *spent;   /* a tuple of slots or NULL, for a write */
    Py_ssize_t slot, highest_slot, argument_count, arguments[MAX_ARGUMENTS];
} Action;

static PyObject *slots_of(Action *self, PyObject *const *args, size_t flags, PyObject *keys) {
    bool is_list = PyVectorcall_NARGS(flags) == 1 && !keys && PyList_CheckExact(args[0]);
    if (is_list && self->target && self->highest_slot < PyList_GET_SIZE(args[0])) return args[0];
    PyErr_SetString(PyExc_TypeError, "an action takes a list that has all of its slots");
    return NULL;
}

/* `unsent` is passed too, if there is one. */
static PyObject *fall_back(Action *self, PyObject *slots, PyObject *unsent) {
    PyObject *error = PyErr_Occurred() ? take_exception(true) : Py_NewRef(Py_None);
    PyObject *result = PyObject_CallFunctionObjArgs(self->otherwise, slots, error, unsent, NULL);
    Py_DECREF(error);
    return result;
}

static PyObject *store(Action *self, PyObject *slots, PyObject *value) {
    return PyList_SetItem(slots, self->slot, value) ? NULL : Py_NewRef(Py_None);
}

static PyObject *read_value(PyObject *action, PyObject *const *args, size_t flags, PyObject *keys) {
    Action *self = (Action *)action;
    PyObject *slots = slots_of(self, args, flags, keys);
    if (!slots) return NULL;
    PyObject *message = reader_receive((RingReader *)self->target, TW_FOREVER), *value = NULL;
    if (message && !(value = load_plain(message)))
        value = PyObject_CallOneArg(self->helper, message);
    Py_XDECREF(message);
    if (value) return store(self, slots, value);
    return PyErr_ExceptionMatches(RingClosed) ? NULL : fall_back(self, slots, NULL);
}

/* A loan is handed over only if nothing else refers to it, so the slots let go of it first. */
static int offer_loans(Action *self, RingWriter *ring, PyObject *slots, PyObject *message) {
    const Arena *arena = ring->arena;
    int found = unwrap_loans(arena, message);
    if (found <= 0) return found;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->spent); i++) {
        Py_ssize_t slot = PyLong_AsSsize_t(PyTuple_GET_ITEM(self->spent, i));
        if (PyErr_Occurred() || PyList_SetItem(slots, slot, Py_NewRef(Py_None))) return -1;
    }
    mark_kept_loans(arena, message);
    return 0;
}

static PyObject *pack_value(Action *self, PyObject *slots, PyObject *pack, bool may_be_plain) {
    PyObject *value = Py_NewRef(PyList_GET_ITEM(slots, self->slot));
    PyObject *message = may_be_plain ? dump_plain(NULL, value) : Py_NewRef(Py_None);
    if (message == Py_None) Py_SETREF(message, PyObject_CallOneArg(pack, value));
    Py_DECREF(value);
    return message;
}

static PyObject *write_value(PyObject *action, PyObject *const *args, size_t flags,
                             PyObject *keys) {
    Action *self = (Action *)action;
    PyObject *slots = slots_of(self, args, flags, keys);
    if (!slots) return NULL;
    RingWriter *ring = (RingWriter *)self->target;
    PyObject *message = pack_value(self, slots, self->helper, true);
    bool is_ready = message && !(self->spent && offer_loans(self, ring, slots, message));
    PyObject *sent = is_ready ? writer_send(ring, message, TW_FOREVER) : NULL;
    if (!sent && !PyErr_ExceptionMatches(RingClosed)) sent = fall_back(self, slots, message);
    Py_XDECREF(message);
    return sent;
}

static BlockState *running_block(Action *self) {
    BlockState *state = ((Mailbox *)self->target)->current;
    if (!state) PyErr_SetString(PyExc_RuntimeError, "no block is running");
    return state;
}

/* A value that is used again stays in its port, as it was loaded. */
static PyObject *take_item(PyObject *action, PyObject *const *args, size_t flags, PyObject *keys) {
    Action *self = (Action *)action;
    PyObject *slots = slots_of(self, args, flags, keys);
    BlockState *state = slots ? running_block(self) : NULL;
    if (!state) return NULL;
    Mailbox *mailbox = (Mailbox *)self->target;
    const Port *port = &mailbox->ports[self->arguments[0]];
    PortState *queue = &state->activation->ports[self->arguments[0]];
    uint64_t ahead = port->mode == PORT_ITEMS ? mailbox->ahead : 0;
    Token *token = port_ahead(queue, ahead);
    if (!token || !token->value) return PyErr_Format(PyExc_RuntimeError, "the port has no item");
    PyObject *value = token->value;
    bool stays = port->mode == PORT_HELD || mailbox->blocks[port->block].flags & BLOCK_EXPANDS;
    token->value = NULL;
    if (token->is_message) {
        PyObject *message = value;
        value = port->mode == PORT_HELD ? NULL : load_plain(message);
        if (!value)
            value =
                PyObject_CallFunction(self->helper, "iO", mailbox->taps[token->tap].edge, message);
        Py_DECREF(message);
        if (!value) return fall_back(self, slots, NULL);
    }
    if (stays && (token = port_head(queue)))
        token->value = Py_NewRef(value), token->is_message = false;
    return store(self, slots, value);
}

static PyObject *put_here(Action *self, BlockState *state, PyObject *slots) {
    Activation *activation = state->activation;
    PyObject *value = Py_NewRef(PyList_GET_ITEM(slots, self->slot));
    if (self->helper != Py_None && is_mutable(activation->mailbox, value))
        Py_SETREF(value, PyObject_CallOneArg(self->helper, value));
    if (!value) return fall_back(self, slots, NULL);
    int failed = edge_deliver(activation, (int)self->arguments[0], state->index, value, 0);
    Py_DECREF(value);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *put_item(PyObject *action, PyObject *const *args, size_t flags, PyObject *keys) {
    Action *self = (Action *)action;
    PyObject *slots = slots_of(self, args, flags, keys);
    BlockState *state = slots ? running_block(self) : NULL;
    if (!state) return NULL;
    int number = (int)self->arguments[0];
    Edge *edge = &((Mailbox *)self->target)->edges[number];
    if (state->phase == BLOCK_FINISHED || !edge_is_wanted(state->activation, number, state->index))
        Py_RETURN_NONE;
    if (edge->direction == EDGE_LOCAL) return put_here(self, state, slots);
    Route route;
    Carrier *carrier = edge_carrier(state->activation, number, &route);
    if (!carrier) Py_RETURN_NONE; /* its replica has gone */
    PyObject *pack = carrier->pack ? carrier->pack : self->helper;
    PyObject *message = pack_value(self, slots, pack, carrier->inlines), *result = NULL;
    bool lends = self->spent && carrier->end && Py_IS_TYPE(carrier->end, &RingWriter_Type);
    bool is_ready =
        message && !(lends && offer_loans(self, (RingWriter *)carrier->end, slots, message));
    PyObject *staged = is_ready ? carrier_stage(carrier, message) : NULL;
    if (staged && !edge_send(state->activation, number, state->index, staged))
        result = Py_NewRef(Py_None);
    else if (!staged && !PyErr_ExceptionMatches(RingClosed))
        result = fall_back(self, slots, message);
    Py_XDECREF(staged);
    Py_XDECREF(message);
    return result;
}

static bool is_refused(const Action *self, PyObject *value) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    return type == PyTuple_GET_ITEM(self->helper, 0) || type == PyTuple_GET_ITEM(self->helper, 1);
}

static PyObject *call(PyObject *action, PyObject *const *args, size_t flags, PyObject *keys) {
    Action *self = (Action *)action;
    PyObject *slots = slots_of(self, args, flags, keys);
    PyObject *room[1 + MAX_ARGUMENTS], **given = room + 1; /* a bound method puts self in front */
    if (!slots) return NULL;
    PyObject *last = PyList_GET_ITEM(slots, PyList_GET_SIZE(slots) - 1);
    bool may_call = !((Latch *)self->stopped)->is_set && !is_refused(self, last);
    for (Py_ssize_t i = 0; i < self->argument_count; i++) {
        given[i] = Py_NewRef(PyList_GET_ITEM(slots, self->arguments[i]));
        may_call &= !is_refused(self, given[i]);
    }
    size_t count = (size_t)self->argument_count | PY_VECTORCALL_ARGUMENTS_OFFSET;
    PyObject *result = may_call ? PyObject_Vectorcall(self->target, given, count, NULL) : NULL;
    for (Py_ssize_t i = 0; i < self->argument_count; i++) Py_DECREF(given[i]);
    return result ? store(self, slots, result) : fall_back(self, slots, NULL);
}

static Action *new_action(vectorcallfunc run, PyObject *target, PyObject *helper, Py_ssize_t slot,
                          PyObject *otherwise) {
    if (slot < 0) return (Action *)PyErr_Format(PyExc_ValueError, "a slot cannot be negative");
    Action *self = (Action *)Action_Type.tp_alloc(&Action_Type, 0);
    if (!self) return NULL;
    self->vectorcall = run;
    self->target = Py_NewRef(target);
    self->helper = Py_NewRef(helper);
    self->otherwise = Py_NewRef(otherwise);
    self->slot = self->highest_slot = slot;
    return self;
}

PyObject *reading(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *ring, *unpack, *otherwise;
    Py_ssize_t slot;
    if (!PyArg_ParseTuple(args, "O!OnO", &RingReader_Type, &ring, &unpack, &slot, &otherwise))
        return NULL;
    return (PyObject *)new_action(read_value, ring, unpack, slot, otherwise);
}

PyObject *writing(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *ring, *pack, *otherwise, *spent = NULL;
    Py_ssize_t slot;
    if (!PyArg_ParseTuple(args, "O!OnO|O!", &RingWriter_Type, &ring, &pack, &slot, &otherwise,
                          &PyTuple_Type, &spent))
        return NULL;
    Action *self = new_action(write_value, ring, pack, slot, otherwise);
    if (self && spent && PyTuple_GET_SIZE(spent)) self->spent = Py_NewRef(spent);
    return (PyObject *)self;
}

PyObject *taking(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *load, *otherwise;
    Mailbox *mailbox;
    Py_ssize_t port, slot;
    if (!PyArg_ParseTuple(args, "O!nOnO", &Mailbox_Type, &mailbox, &port, &load, &slot,
                          &otherwise) ||
        check_number(port, mailbox->port_count) ||
        check_number(mailbox->ports[port].block, mailbox->block_count))
        return NULL;
    Action *self = new_action(take_item, (PyObject *)mailbox, load, slot, otherwise);
    if (self) self->arguments[0] = port;
    return (PyObject *)self;
}

PyObject *putting(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *pack, *otherwise, *spent = NULL;
    Mailbox *mailbox;
    Py_ssize_t edge, slot;
    if (!PyArg_ParseTuple(args, "O!nOnO|O!", &Mailbox_Type, &mailbox, &edge, &pack, &slot,
                          &otherwise, &PyTuple_Type, &spent) ||
        check_number(edge, mailbox->edge_count) ||
        check_number(mailbox->edges[edge].block, mailbox->block_count))
        return NULL;
    Action *self = new_action(put_item, (PyObject *)mailbox, pack, slot, otherwise);
    if (self) self->arguments[0] = edge;
    if (self && spent && PyTuple_GET_SIZE(spent)) self->spent = Py_NewRef(spent);
    return (PyObject *)self;
}

PyObject *calling(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function, *arguments, *refused, *stopped, *otherwise;
    Py_ssize_t slot;
    if (!PyArg_ParseTuple(args, "OO!nO!O!O", &function, &PyTuple_Type, &arguments, &slot,
                          &PyTuple_Type, &refused, &Latch_Type, &stopped, &otherwise))
        return NULL;
    if (PyTuple_GET_SIZE(refused) != 2) return PyErr_Format(PyExc_TypeError, "expected two types");
    if (PyTuple_GET_SIZE(arguments) > MAX_ARGUMENTS) Py_RETURN_NONE;
    Action *self = new_action(call, function, refused, slot, otherwise);
    if (!self) return NULL;
    self->stopped = Py_NewRef(stopped);
    while (self->argument_count < PyTuple_GET_SIZE(arguments)) {
        Py_ssize_t own = PyLong_AsSsize_t(PyTuple_GET_ITEM(arguments, self->argument_count));
        if (own < 0) return Py_DECREF(self), PyErr_Format(PyExc_ValueError, "that is no slot");
        if (own > self->highest_slot) self->highest_slot = own;
        self->arguments[self->argument_count++] = own;
    }
    return (PyObject *)self;
}

static int Action_traverse(Action *self, visitproc visit, void *arg) {
    Py_VISIT(self->target);
    Py_VISIT(self->helper);
    Py_VISIT(self->otherwise);
    return 0;
}

static int Action_clear(Action *self) {
    Py_CLEAR(self->target);
    Py_CLEAR(self->helper);
    Py_CLEAR(self->otherwise);
    Py_CLEAR(self->stopped);
    Py_CLEAR(self->spent);
    return 0;
}

static void Action_dealloc(Action *self) {
    PyObject_GC_UnTrack(self);
    Action_clear(self);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject Action_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Action",
    .tp_basicsize = sizeof(Action),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Action, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_dealloc = (destructor)Action_dealloc,
    .tp_traverse = (traverseproc)Action_traverse,
    .tp_clear = (inquiry)Action_clear,
};
