/* The Python face of a thread's Usage. */
#include "usage.h"

static PyObject *ThreadUsage_begin_wait(ThreadUsage *self, PyObject *Py_UNUSED(none)) {
    usage_begin_other(&self->usage);
    Py_RETURN_NONE;
}

static PyObject *ThreadUsage_end_wait(ThreadUsage *self, PyObject *Py_UNUSED(none)) {
    usage_end_other(&self->usage);
    Py_RETURN_NONE;
}

static PyMethodDef ThreadUsage_methods[] = {
    {"begin_wait", METHOD(ThreadUsage_begin_wait), METH_NOARGS, NULL},
    {"end_wait", METHOD(ThreadUsage_end_wait), METH_NOARGS, NULL},
    {0},
};

PyTypeObject ThreadUsage_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.ThreadUsage",
    .tp_basicsize = sizeof(ThreadUsage),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_methods = ThreadUsage_methods,
};
