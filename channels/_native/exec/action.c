/* Actions for an Executor that read, call and write without a Python frame of their own. Each takes
 * a list of slots. They do only what usually happens: for anything else they call `otherwise`, with
 * the slots and the exception. RingClosed from a ring is left to propagate. */
#include "../py/core.h"

#define MAX_ARGUMENTS 8

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *target; /* the ring, or the function */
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
static int offer_loans(Action *self, PyObject *slots, PyObject *message) {
    const Arena *arena = ((RingWriter *)self->target)->arena;
    int found = unwrap_loans(arena, message);
    if (found <= 0) return found;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->spent); i++) {
        Py_ssize_t slot = PyLong_AsSsize_t(PyTuple_GET_ITEM(self->spent, i));
        if (PyErr_Occurred() || PyList_SetItem(slots, slot, Py_NewRef(Py_None))) return -1;
    }
    mark_kept_loans(arena, message);
    return 0;
}

static PyObject *write_value(PyObject *action, PyObject *const *args, size_t flags,
                             PyObject *keys) {
    Action *self = (Action *)action;
    PyObject *slots = slots_of(self, args, flags, keys);
    if (!slots) return NULL;
    PyObject *value = Py_NewRef(PyList_GET_ITEM(slots, self->slot));
    PyObject *message = dump_plain(NULL, value);
    if (message == Py_None) Py_SETREF(message, PyObject_CallOneArg(self->helper, value));
    Py_DECREF(value);
    bool is_ready = message && !(self->spent && offer_loans(self, slots, message));
    PyObject *sent = is_ready ? writer_send((RingWriter *)self->target, message, TW_FOREVER) : NULL;
    if (!sent && !PyErr_ExceptionMatches(RingClosed)) sent = fall_back(self, slots, message);
    Py_XDECREF(message);
    return sent;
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
