/* Descriptor owns a file descriptor. It is in C so that Ctrl-C can come neither between opening
 * one and owning it, nor inside its destructor, and so that no fork finds one unlisted. */
#include "core.h"

#include <unistd.h>

typedef struct {
    PyObject_HEAD
    Link link;
    int fd;
} Descriptor;

static Link descriptors = {&descriptors, &descriptors};

static void release(Descriptor *self) {
    if (self->fd >= 0) close(self->fd);
    self->fd = -1;
}

void descriptors_drop_after_fork(void) {
    for (Link *link = descriptors.next; link != &descriptors; link = link->next)
        release(LINK_OWNER(link, Descriptor));
}

static PyObject *Descriptor_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd;
    if (!PyArg_ParseTuple(args, "i:Descriptor", &fd)) return NULL;
    Descriptor *self = (Descriptor *)type->tp_alloc(type, 0);
    if (!self) return close(fd), NULL;
    self->fd = fd;
    link_insert(&descriptors, &self->link);
    return (PyObject *)self;
}

static PyObject *Descriptor_opened(PyObject *type, PyObject *const *args, Py_ssize_t count) {
    if (check_arity("opened", count, 1, 8)) return NULL;
    PyObject *fd = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    if (fd) Py_SETREF(fd, PyObject_CallOneArg(type, fd));
    return fd;
}

static void Descriptor_dealloc(Descriptor *self) {
    link_remove(&self->link);
    release(self);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Descriptor_fileno(Descriptor *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromLong(self->fd);
}

static PyObject *Descriptor_close(Descriptor *self, PyObject *Py_UNUSED(none)) {
    release(self);
    Py_RETURN_NONE;
}

static PyMethodDef Descriptor_methods[] = {
    {"opened", METHOD(Descriptor_opened), METH_FASTCALL | METH_CLASS, NULL},
    {"fileno", METHOD(Descriptor_fileno), METH_NOARGS, NULL},
    {"close", METHOD(Descriptor_close), METH_NOARGS, NULL},
    {0},
};

PyTypeObject Descriptor_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Descriptor",
    .tp_basicsize = sizeof(Descriptor),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Descriptor_new,
    .tp_dealloc = (destructor)Descriptor_dealloc,
    .tp_methods = Descriptor_methods,
};
