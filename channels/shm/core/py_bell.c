/* Bell, the Listener that an event loop watches, and Latch. */
#include "py_core.h"

#include <fcntl.h>
#include <unistd.h>

static Link bells = {&bells, &bells};

static void close_descriptors(Bell *self) {
    while (self->listener_count) close(self->listeners[--self->listener_count]);
    if (self->fd >= 0) close(self->fd);
    self->fd = -1;
}

void bell_ring(PyObject *bell) {
    if (bell != Py_None && ((Bell *)bell)->fd >= 0) tw_bell_ring(((Bell *)bell)->fd);
}

void bell_interrupt(Bell *self) {
    self->interruptions++;
    if (self->pins) bell_ring((PyObject *)self);
}

tw_ear bell_pin(Bell *self) {
    Py_INCREF(self);
    self->pins++;
    return (tw_ear){self->fd, self->listener_count ? self->listeners[--self->listener_count] : -1};
}

void bell_unpin(Bell *self, tw_ear ear) {
    if (ear.listener >= 0) {
        if (self->listener_count < KEPT_LISTENERS && self->fd >= 0)
            self->listeners[self->listener_count++] = ear.listener;
        else
            close(ear.listener);
    }
    if (--self->pins == 0 && self->closed) close_descriptors(self);
    Py_DECREF(self);
}

void bells_drop_after_fork(void) {
    for (Link *link = bells.next; link != &bells; link = link->next) {
        Bell *bell = LINK_OWNER(link, Bell);
        bell->closed = true;
        close_descriptors(bell);
    }
}

static PyObject *Bell_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd;
    if (!PyArg_ParseTuple(args, "i:Bell", &fd)) return NULL;
    Bell *self = (Bell *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    link_insert(&bells, &self->link);
    self->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (self->fd >= 0) return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static void Bell_dealloc(Bell *self) {
    link_remove(&self->link);
    close_descriptors(self);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Bell_interrupt(Bell *self, PyObject *Py_UNUSED(none)) {
    bell_interrupt(self);
    Py_RETURN_NONE;
}

static PyObject *Bell_close(Bell *self, PyObject *Py_UNUSED(none)) {
    self->closed = true;
    if (!self->pins) close_descriptors(self);
    Py_RETURN_NONE;
}

typedef struct {
    PyObject_HEAD
    Bell *bell;
    tw_ear ear;
} Listener;

static PyObject *Bell_listen(Bell *self, PyObject *Py_UNUSED(none)) {
    if (self->closed) return raise_closed();
    Listener *listener = PyObject_New(Listener, &Listener_Type);
    if (!listener) return NULL;
    listener->bell = self;
    listener->ear = bell_pin(self);
    if (listener->ear.listener < 0) listener->ear.listener = tw_bell_listen(self->fd);
    if (listener->ear.listener >= 0) return (PyObject *)listener;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(listener);
    return NULL;
}

static PyMethodDef Bell_methods[] = {
    {"interrupt", METHOD(Bell_interrupt), METH_NOARGS, NULL},
    {"listen", METHOD(Bell_listen), METH_NOARGS, NULL},
    {"close", METHOD(Bell_close), METH_NOARGS, NULL},
    {0},
};

PyTypeObject Bell_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels.shm._core.Bell",
    .tp_basicsize = sizeof(Bell),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Bell_new,
    .tp_dealloc = (destructor)Bell_dealloc,
    .tp_methods = Bell_methods,
};

static PyObject *Listener_fileno(Listener *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromLong(self->bell ? self->ear.listener : -1);
}

static PyObject *Listener_clear(Listener *self, PyObject *Py_UNUSED(none)) {
    /* After a fork the bell is closed, and the edge belongs to the parent. */
    if (self->bell && self->bell->fd >= 0) tw_listener_clear(self->ear.listener);
    Py_RETURN_NONE;
}

static PyObject *Listener_close(Listener *self, PyObject *Py_UNUSED(none)) {
    if (self->bell) bell_unpin(self->bell, self->ear);
    self->bell = NULL;
    Py_RETURN_NONE;
}

static void Listener_dealloc(Listener *self) {
    if (self->bell) bell_unpin(self->bell, self->ear);
    PyObject_Free(self);
}

static PyMethodDef Listener_methods[] = {
    {"fileno", METHOD(Listener_fileno), METH_NOARGS, NULL},
    {"clear", METHOD(Listener_clear), METH_NOARGS, NULL},
    {"close", METHOD(Listener_close), METH_NOARGS, NULL},
    {0},
};

PyTypeObject Listener_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels.shm._core.Listener",
    .tp_basicsize = sizeof(Listener),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Listener_dealloc,
    .tp_methods = Listener_methods,
};

static PyObject *Latch_set(Latch *self, PyObject *Py_UNUSED(none)) {
    self->is_set = 1;
    Py_RETURN_NONE;
}

static PyMethodDef Latch_methods[] = {{"set", METHOD(Latch_set), METH_NOARGS, NULL}, {0}};

PyTypeObject Latch_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels.shm._core.Latch",
    .tp_basicsize = sizeof(Latch),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_methods = Latch_methods,
};
