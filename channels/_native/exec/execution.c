/* ExecutionBase: what the refs of one execution of an unordered graph share, in the driver. It has
 * the short ways to submit a plain value and to read plain results. */
#include "mailbox.h"

typedef struct {
    PyObject_HEAD
    Mailbox *mailbox; /* where a Condition has it */
    Activation *activation;
    PyObject *outcome;
    PyObject *weak_references;
} Execution;

static PyObject *Execution_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *mailbox = PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : Py_None;
    if (!Py_IS_TYPE(mailbox, &Mailbox_Type) || !((Mailbox *)mailbox)->alarm ||
        type == &ExecutionBase_Type)
        return PyErr_Format(PyExc_TypeError, "subclass it, and give it the driver's Mailbox first");
    Execution *self = (Execution *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->mailbox = (Mailbox *)Py_NewRef(mailbox);
    if (!(self->activation = activation_new(self->mailbox))) Py_CLEAR(self);
    return (PyObject *)self;
}

static bool is_settled(const Execution *self) {
    return !self->activation->missing || self->activation->failure;
}

static PyObject *Execution_is_met(Execution *self, PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(is_settled(self));
}

static PyObject *Execution_is_settled(Execution *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(is_settled(self));
}

static PyObject *Execution_wait(Execution *self, PyObject *timeout) {
    uint64_t deadline;
    if (is_settled(self)) Py_RETURN_TRUE;
    if (parse_deadline(timeout, &deadline)) return NULL;
    Py_ssize_t ready = wait_until((PyObject **)&self, 1, deadline);
    return ready == WAIT_FAILED ? NULL : PyBool_FromLong(ready != WAIT_TIMED_OUT);
}

static int has_room(Mailbox *mailbox) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("has_room"))) return -1;
    PyObject *answer = PyObject_CallMethodOneArg((PyObject *)mailbox, name, Py_False);
    Py_XDECREF(answer);
    return answer ? answer == Py_True : -1;
}

/* No Python code runs from the last look at `inputs` to the commit. So a thread that has emptied
 * that list knows that nothing more is submitted here. Without room, the commit would receive, and
 * that may run some. */
static PyObject *commit_message(Execution *self, PyObject *inputs, PyObject *message) {
    Py_ssize_t count = PyList_GET_SIZE(inputs);
    PyObject *staged = PyTuple_New(count), *result = NULL;
    PyObject *owner = staged ? PyWeakref_NewRef((PyObject *)self, NULL) : NULL;
    int may_commit = !owner ? -1 : PyList_GET_SIZE(inputs) == count ? has_room(self->mailbox) : 0;
    if (may_commit > 0) {
        for (Py_ssize_t i = 0; i < count; i++) {
            PyObject *input = PyList_GET_ITEM(inputs, i);
            PyTuple_SET_ITEM(staged, i, Py_NewRef(input == Py_None ? message : input));
        }
        self->activation->owner = Py_NewRef(owner);
        result = mailbox_commit(self->mailbox, self->activation, staged, false);
    }
    Py_XDECREF(owner);
    Py_XDECREF(staged);
    if (result || (may_commit && !PyErr_ExceptionMatches(RingClosed))) return result;
    PyErr_Clear();
    Py_RETURN_FALSE;
}

static PyObject *Execution_commit_plain(Execution *self, PyObject *const *args, Py_ssize_t count) {
    if (check_arity("commit_plain", count, 2, 2)) return NULL;
    if (!PyList_Check(args[0]) || self->activation->owner || self->activation->is_submitted)
        return PyErr_BadArgument(), NULL;
    if (!PyList_GET_SIZE(args[0])) Py_RETURN_FALSE;
    PyObject *message = dump_plain(NULL, args[1]);
    if (!message) return NULL;
    Py_SETREF(message,
              message == Py_None ? Py_NewRef(Py_False) : commit_message(self, args[0], message));
    return message;
}

static PyObject *Execution_set_result(Execution *self, PyObject *outcome) {
    if (!self->outcome) self->outcome = Py_NewRef(outcome);
    return Py_NewRef(self->outcome);
}

static PyObject *Execution_set_plain_result(Execution *self, PyObject *Py_UNUSED(none)) {
    Activation *activation = self->activation;
    if (activation->missing || activation->failure) Py_RETURN_NONE;
    int count = self->mailbox->port_count;
    PyObject *values = PyList_New(count);
    /* Making a list may let another thread finish, and close the ports. */
    for (int i = 0; values && i < count; i++) {
        const Token *token = port_head(&activation->ports[i]);
        PyObject *message = token ? Py_XNewRef(token->value) : NULL;
        PyObject *value = message ? load_plain(message) : NULL;
        Py_XDECREF(message);
        if (value)
            PyList_SET_ITEM(values, i, value);
        else
            Py_CLEAR(values);
    }
    if (!values) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Py_SETREF(values, Execution_set_result(self, values));
    int failed = 0;
    for (int i = 0; !failed && i < count; i++) failed = port_close(activation, i);
    if (failed || mailbox_publish(self->mailbox)) Py_CLEAR(values);
    return values;
}

static int Execution_traverse(Execution *self, visitproc visit, void *arg) {
    Py_VISIT(self->outcome);
    return 0;
}

static int Execution_clear(Execution *self) {
    Py_CLEAR(self->outcome);
    return 0;
}

static void Execution_dealloc(Execution *self) {
    PyObject_GC_UnTrack(self);
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Execution_clear(self);
    Py_XDECREF(self->activation);
    Py_XDECREF(self->mailbox);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef Execution_methods[] = {
    {"is_met", METHOD(Execution_is_met), METH_NOARGS, NULL},
    {"wait", METHOD(Execution_wait), METH_O, NULL},
    {"commit_plain", METHOD(Execution_commit_plain), METH_FASTCALL, NULL},
    {"set_result", METHOD(Execution_set_result), METH_O, NULL},
    {"set_plain_result", METHOD(Execution_set_plain_result), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef Execution_members[] = {
    {"mailbox", T_OBJECT, offsetof(Execution, mailbox), READONLY, NULL},
    {"activation", T_OBJECT, offsetof(Execution, activation), READONLY, NULL},
    {"outcome", T_OBJECT, offsetof(Execution, outcome), READONLY, NULL},
    {0},
};

static PyGetSetDef Execution_properties[] = {
    {"is_settled", (getter)Execution_is_settled, NULL, NULL, NULL},
    {0},
};

PyTypeObject ExecutionBase_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.ExecutionBase",
    .tp_basicsize = sizeof(Execution),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = Execution_new,
    .tp_dealloc = (destructor)Execution_dealloc,
    .tp_traverse = (traverseproc)Execution_traverse,
    .tp_clear = (inquiry)Execution_clear,
    .tp_weaklistoffset = offsetof(Execution, weak_references),
    .tp_methods = Execution_methods,
    .tp_members = Execution_members,
    .tp_getset = Execution_properties,
};
