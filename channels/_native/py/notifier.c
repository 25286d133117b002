/* Notifier, the Subscription that an event loop watches, and Latch. */
#include "core.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <unistd.h>

static Link notifiers = {&notifiers, &notifiers};

static void close_descriptors(Notifier *self) {
    while (self->subscription_count) close(self->subscriptions[--self->subscription_count]);
    if (self->watched != self->fd) close(self->watched);
    if (self->fd >= 0) close(self->fd);
    self->fd = self->watched = -1;
}

void notifier_signal(PyObject *notifier) {
    if (notifier != Py_None && ((Notifier *)notifier)->fd >= 0)
        tw_notifier_signal(((Notifier *)notifier)->fd);
}

void notifier_interrupt(Notifier *self) {
    self->interruptions++;
    if (self->pins) notifier_signal((PyObject *)self);
}

tw_subscriber notifier_pin(Notifier *self) {
    Py_INCREF(self);
    self->pins++;
    int epoll = self->subscription_count ? self->subscriptions[--self->subscription_count] : -1;
    return (tw_subscriber){self->watched, epoll};
}

void notifier_unpin(Notifier *self, tw_subscriber subscriber) {
    if (subscriber.epoll >= 0) {
        if (self->subscription_count < KEPT_SUBSCRIPTIONS && self->fd >= 0)
            self->subscriptions[self->subscription_count++] = subscriber.epoll;
        else
            close(subscriber.epoll);
    }
    if (--self->pins == 0 && self->closed) close_descriptors(self);
    Py_DECREF(self);
}

void notifiers_drop_after_fork(void) {
    for (Link *link = notifiers.next; link != &notifiers; link = link->next) {
        Notifier *notifier = LINK_OWNER(link, Notifier);
        notifier->closed = true;
        close_descriptors(notifier);
    }
}

static PyObject *Notifier_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, may_include = false;
    if (!PyArg_ParseTuple(args, "i|p:Notifier", &fd, &may_include)) return NULL;
    Notifier *self = (Notifier *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    link_insert(&notifiers, &self->link);
    self->fd = self->watched = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (self->fd >= 0 && may_include) self->watched = tw_notifier_subscribe(self->fd);
    if (self->watched >= 0) return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static void Notifier_dealloc(Notifier *self) {
    link_remove(&self->link);
    close_descriptors(self);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Notifier_interrupt(Notifier *self, PyObject *Py_UNUSED(none)) {
    notifier_interrupt(self);
    Py_RETURN_NONE;
}

static PyObject *Notifier_close(Notifier *self, PyObject *Py_UNUSED(none)) {
    self->closed = true;
    if (!self->pins) close_descriptors(self);
    Py_RETURN_NONE;
}

typedef struct {
    PyObject_HEAD
    Notifier *notifier;
    tw_subscriber subscriber;
} Subscription;

static PyObject *Notifier_subscribe(Notifier *self, PyObject *Py_UNUSED(none)) {
    if (self->closed) return raise_closed();
    Subscription *subscription = PyObject_New(Subscription, &Subscription_Type);
    if (!subscription) return NULL;
    subscription->notifier = self;
    subscription->subscriber = notifier_pin(self);
    if (subscription->subscriber.epoll < 0)
        subscription->subscriber.epoll = tw_notifier_subscribe(self->watched);
    if (subscription->subscriber.epoll >= 0) return (PyObject *)subscription;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(subscription);
    return NULL;
}

static PyObject *change_included(Notifier *self, PyObject *other, int how) {
    if (!Py_IS_TYPE(other, &Notifier_Type)) return PyErr_BadArgument(), NULL;
    if (self->closed || ((Notifier *)other)->closed) Py_RETURN_NONE;
    struct epoll_event edge = {.events = EPOLLIN | EPOLLET};
    if (epoll_ctl(self->watched, how, ((Notifier *)other)->fd, &edge))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *Notifier_include(Notifier *self, PyObject *other) {
    return change_included(self, other, EPOLL_CTL_ADD);
}

static PyObject *Notifier_exclude(Notifier *self, PyObject *other) {
    return change_included(self, other, EPOLL_CTL_DEL);
}

static PyMethodDef Notifier_methods[] = {
    {"include", METHOD(Notifier_include), METH_O, NULL},
    {"exclude", METHOD(Notifier_exclude), METH_O, NULL},
    {"interrupt", METHOD(Notifier_interrupt), METH_NOARGS, NULL},
    {"subscribe", METHOD(Notifier_subscribe), METH_NOARGS, NULL},
    {"close", METHOD(Notifier_close), METH_NOARGS, NULL},
    {0},
};

PyTypeObject Notifier_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Notifier",
    .tp_basicsize = sizeof(Notifier),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Notifier_new,
    .tp_dealloc = (destructor)Notifier_dealloc,
    .tp_methods = Notifier_methods,
};

static PyObject *Subscription_fileno(Subscription *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromLong(self->notifier ? self->subscriber.epoll : -1);
}

static PyObject *Subscription_clear(Subscription *self, PyObject *Py_UNUSED(none)) {
    /* After a fork the notifier is closed, and the edge belongs to the parent. */
    if (self->notifier && self->notifier->fd >= 0) tw_subscription_clear(self->subscriber.epoll);
    Py_RETURN_NONE;
}

static PyObject *Subscription_close(Subscription *self, PyObject *Py_UNUSED(none)) {
    if (self->notifier) notifier_unpin(self->notifier, self->subscriber);
    self->notifier = NULL;
    Py_RETURN_NONE;
}

static void Subscription_dealloc(Subscription *self) {
    if (self->notifier) notifier_unpin(self->notifier, self->subscriber);
    PyObject_Free(self);
}

static PyMethodDef Subscription_methods[] = {
    {"fileno", METHOD(Subscription_fileno), METH_NOARGS, NULL},
    {"clear", METHOD(Subscription_clear), METH_NOARGS, NULL},
    {"close", METHOD(Subscription_close), METH_NOARGS, NULL},
    {0},
};

PyTypeObject Subscription_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Subscription",
    .tp_basicsize = sizeof(Subscription),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Subscription_dealloc,
    .tp_methods = Subscription_methods,
};

static PyObject *Latch_set(Latch *self, PyObject *Py_UNUSED(none)) {
    self->is_set = 1;
    Py_RETURN_NONE;
}

static PyObject *Latch_clear(Latch *self, PyObject *Py_UNUSED(none)) {
    self->is_set = 0;
    Py_RETURN_NONE;
}

static PyMethodDef Latch_methods[] = {
    {"set", METHOD(Latch_set), METH_NOARGS, NULL},
    {"clear", METHOD(Latch_clear), METH_NOARGS, NULL},
    {0},
};

PyTypeObject Latch_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Latch",
    .tp_basicsize = sizeof(Latch),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_methods = Latch_methods,
};
