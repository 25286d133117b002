/* A FastPath does a relay's work for short messages, on the threads that write and wait for them.
 * Each call is one step that neither blocks nor runs Python code, so Ctrl-C cannot split it.
 * transport/tcp/records.py has the format.
 *
 * F1  It touches a connection only while `is_open`. The relay sets that when every connection is
 *     between records, with nothing left to send or to publish, and clears it before it works.
 * F2  It leaves whatever else it meets where it is, in the ring or in the socket. It then closes
 *     itself, and wakes the relay.
 */
#include "core.h"

#include <endian.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define PEEK_BYTES 4096
#define EVENTS 64

enum { KIND_BYTES = 0, KIND_CREDIT = 4 };

typedef struct __attribute__((packed)) {
    uint32_t route;
    uint8_t kind;
    uint64_t number; /* the length of the body, or a credit's count */
} Head;

typedef struct {
    PyObject_HEAD
    uint64_t count, credited;
} Window;

/* One route on one connection. */
typedef struct {
    int fd;
    uint32_t route;
    unsigned long long capacity;
    Window *window;
    RingReader *source; /* if this end sends */
    RingWriter *target; /* if it receives */
    PyObject *unsent;   /* a bytearray, which the connection's routes share */
} Route;

struct FastPath {
    PyObject_HEAD
    Notifier *waiters, *relay;
    int sockets, wakeups;
    PyObject *read_rest; /* or None */
    PyObject *described; /* the tuples that own what `routes` points to */
    Route *routes, *end;
    bool is_open, is_taken, has_unsent;
};

static bool hand_over(FastPath *self) {
    self->is_open = false;
    notifier_interrupt(self->relay);
    return false;
}

/* With no memory, it ends the connection, so that the loss is reported and nothing follows it. */
static bool resize_unsent(const Route *route, size_t length) {
    if (!PyByteArray_Resize(route->unsent, (Py_ssize_t)length)) return true;
    PyErr_Clear();
    shutdown(route->fd, SHUT_RDWR);
    return false;
}

static void append(const Route *route, uint8_t kind, uint64_t number, const char *body) {
    Head head = {htole32(route->route), kind, htole64(number)};
    size_t before = (size_t)PyByteArray_GET_SIZE(route->unsent), length = body ? number : 0;
    if (!resize_unsent(route, before + sizeof head + length)) return;
    char *at = PyByteArray_AS_STRING(route->unsent) + before;
    memcpy(at, &head, sizeof head);
    if (body) memcpy(at + sizeof head, body, length);
}

/* What the socket does not take is the relay's to send, and so is any error to find. */
static void flush(FastPath *self, const Route *route) {
    Py_ssize_t length = PyByteArray_GET_SIZE(route->unsent);
    if (!length) return;
    char *bytes = PyByteArray_AS_STRING(route->unsent);
    ssize_t sent = send(route->fd, bytes, (size_t)length, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) {
        memmove(bytes, bytes + sent, (size_t)(length - sent));
        resize_unsent(route, (size_t)(length - sent));
    }
    if (sent < length) self->has_unsent = true, hand_over(self);
}

/* The message that follows the first `count` of the route's ring, or NULL. */
static const tw_slot *slot_after(const Route *route, uint64_t count) {
    const tw_slot *slot = tw_slot_at(&route->source->end, count);
    return slot->sequence == count + 1 ? slot : NULL;
}

static bool can_send_all(const Route *route) {
    if (route->source->arena->left || route->source->end.ring->state != TW_OPEN) return false;
    const tw_slot *slot;
    for (uint64_t count = route->window->count; (slot = slot_after(route, count)); count++)
        if (slot->header.frames || slot->header.block || slot->header.bytes > TW_INLINE_BYTES ||
            count - route->window->credited >= route->capacity)
            return false;
    return true;
}

/* All or nothing, so that an execution's messages to one host share a packet. */
bool fast_path_send(FastPath *self) {
    if (!self->is_open) return false;
    for (Route *route = self->routes; route < self->end; route++)
        if (route->source && !can_send_all(route)) return hand_over(self);
    for (Route *route = self->routes; route < self->end; route++)
        for (const tw_slot *slot; route->source && (slot = slot_after(route, route->window->count));
             route->window->count++)
            append(route, KIND_BYTES, Py_MIN(slot->header.bytes, TW_INLINE_BYTES), slot->payload);
    for (Route *route = self->routes; route < self->end; route++) {
        if (!route->source) continue;
        flush(self, route);
        while (route->source->end.position < route->window->count)
            if (tw_ring_consume(&route->source->end))
                arena_notify_member(route->source->arena, TW_WRITER);
    }
    return true;
}

static bool take_credit(const Route *route, uint64_t count) {
    if (count <= route->window->credited || count > route->window->count) return false;
    route->window->credited = count;
    return true;
}

static bool publish(FastPath *self, const Route *route, const char *body, uint64_t length) {
    Watch unused;
    if (writer_is_closed(route->target) || !writer_probe((PyObject *)route->target, &unused))
        return false;
    PyObject *message = PyBytes_FromStringAndSize(body, (Py_ssize_t)length);
    if (!message) return PyErr_Clear(), false;
    writer_publish(route->target, message);
    Py_DECREF(message);
    writer_wake_readers(route->target);
    Window *window = route->window;
    if (2 * (++window->count - window->credited) >= route->capacity) {
        append(route, KIND_CREDIT, window->credited = window->count, NULL);
        flush(self, route);
    }
    return true;
}

/* Returns the length of the first record, or 0 if that has to be left. */
static size_t take_record(FastPath *self, int fd, const char *data, size_t length) {
    Head head;
    if (length < sizeof head) return 0;
    memcpy(&head, data, sizeof head);
    uint64_t number = le64toh(head.number);
    const Route *route = self->routes;
    while (route < self->end && (route->fd != fd || route->route != le32toh(head.route))) route++;
    if (route == self->end) return 0;
    if (route->source)
        return head.kind == KIND_CREDIT && take_credit(route, number) ? sizeof head : 0;
    if (head.kind != KIND_BYTES || number > Py_MIN(length - sizeof head, TW_INLINE_BYTES)) return 0;
    return publish(self, route, data + sizeof head, number) ? sizeof head + number : 0;
}

/* Returns false if the socket has something that must be left, such as its end. */
static bool receive(FastPath *self, struct epoll_event event) {
    if (event.events & EPOLLERR) return false; /* even a peek would use the error up */
    int fd = event.data.fd;
    char data[PEEK_BYTES];
    ssize_t got = recv(fd, data, sizeof data, MSG_DONTWAIT | MSG_PEEK);
    if (got <= 0) return got < 0 && errno == EAGAIN;
    size_t done = 0;
    for (size_t one; (one = take_record(self, fd, data + done, (size_t)got - done));) done += one;
    if (!done || recv(fd, data, done, MSG_DONTWAIT) != (ssize_t)done) return false;
    return done == (size_t)got || got == sizeof data;
}

static bool receive_all(FastPath *self) {
    if (self->routes == self->end) return false; /* as with TLS */
    struct epoll_event events[EVENTS];
    bool is_done = true;
    for (int i = epoll_wait(self->sockets, events, EVENTS, 0); i > 0 && self->is_open; i--)
        is_done &= receive(self, events[i - 1]);
    return is_done;
}

static void let_sockets_wake_relay(const FastPath *self, uint32_t events) {
    struct epoll_event event = {.events = events, .data.fd = self->sockets};
    if (self->sockets >= 0) epoll_ctl(self->wakeups, EPOLL_CTL_MOD, self->sockets, &event);
}

int fast_path_take(FastPath *self) {
    if (!self->is_open || self->is_taken) return -1;
    Py_INCREF(self);
    self->is_taken = true;
    let_sockets_wake_relay(self, 0);
    return self->sockets;
}

int fast_path_give_back(FastPath *self, bool has_input, bool may_run_python) {
    bool has_failed = false;
    if (has_input && self->is_open && !receive_all(self) && self->is_open) {
        PyObject *read_rest = Py_NewRef(self->read_rest);
        if (may_run_python && read_rest != Py_None) {
            PyObject *result = PyObject_CallNoArgs(read_rest);
            has_failed = !result;
            Py_XDECREF(result);
        } else {
            hand_over(self);
        }
        Py_DECREF(read_rest);
    }
    let_sockets_wake_relay(self, EPOLLIN);
    self->is_taken = false;
    Py_DECREF(self);
    return -has_failed;
}

static int parse_route(PyObject *item, Route *route) {
    PyObject *ring;
    if (!PyTuple_Check(item)) return PyErr_BadArgument(), -1;
    if (!PyArg_ParseTuple(item, "iYIKO!O:set_routes", &route->fd, &route->unsent, &route->route,
                          &route->capacity, &Window_Type, &route->window, &ring))
        return -1;
    route->source = Py_IS_TYPE(ring, &RingReader_Type) ? (RingReader *)ring : NULL;
    route->target = Py_IS_TYPE(ring, &RingWriter_Type) ? (RingWriter *)ring : NULL;
    return route->source || route->target ? 0 : (PyErr_BadArgument(), -1);
}

static PyObject *FastPath_set_routes(FastPath *self, PyObject *described) {
    if (!PyTuple_Check(described)) return PyErr_BadArgument(), NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(described);
    Route *routes = PyMem_New(Route, (size_t)count);
    if (!routes) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (parse_route(PyTuple_GET_ITEM(described, i), &routes[i])) return PyMem_Free(routes), NULL;
    PyMem_Free(self->routes);
    self->routes = routes, self->end = routes + count;
    Py_XSETREF(self->described, Py_NewRef(described));
    Py_RETURN_NONE;
}

static PyObject *FastPath_serve(FastPath *self, PyObject *args) {
    Notifier *waiters;
    PyObject *read_rest;
    if (!PyArg_ParseTuple(args, "O!O:serve", &Notifier_Type, &waiters, &read_rest)) return NULL;
    if (self->waiters || waiters->fast_path)
        return PyErr_Format(PyExc_ValueError, "a fast path and a notifier are joined only once");
    self->waiters = (Notifier *)Py_NewRef(waiters);
    waiters->fast_path = self;
    Py_SETREF(self->read_rest, Py_NewRef(read_rest));
    Py_RETURN_NONE;
}

/* A waiter may poll the number of `sockets` a little longer, which can only wake it in vain. */
static void release(FastPath *self) {
    self->is_open = false;
    self->sockets = -1;
    self->end = self->routes;
    if (self->waiters) self->waiters->fast_path = NULL;
    Py_CLEAR(self->waiters);
    Py_CLEAR(self->described);
}

static PyObject *FastPath_close(FastPath *self, PyObject *Py_UNUSED(none)) {
    release(self);
    Py_SETREF(self->read_rest, Py_NewRef(Py_None));
    Py_RETURN_NONE;
}

static PyObject *FastPath_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int sockets, wakeups;
    Notifier *relay;
    if (!PyArg_ParseTuple(args, "iiO!:FastPath", &sockets, &wakeups, &Notifier_Type, &relay))
        return NULL;
    FastPath *self = (FastPath *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->sockets = sockets, self->wakeups = wakeups;
    self->relay = (Notifier *)Py_NewRef(relay);
    self->read_rest = Py_NewRef(Py_None);
    return (PyObject *)self;
}

static void FastPath_dealloc(FastPath *self) {
    release(self);
    PyMem_Free(self->routes);
    Py_DECREF(self->read_rest);
    Py_DECREF(self->relay);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef FastPath_methods[] = {
    {"set_routes", METHOD(FastPath_set_routes), METH_O, NULL},
    {"serve", METHOD(FastPath_serve), METH_VARARGS, NULL},
    {"close", METHOD(FastPath_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef FastPath_members[] = {
    {"is_open", T_BOOL, offsetof(FastPath, is_open), 0, NULL},
    {"is_taken", T_BOOL, offsetof(FastPath, is_taken), READONLY, NULL},
    {"has_unsent", T_BOOL, offsetof(FastPath, has_unsent), 0, NULL},
    {0},
};

PyTypeObject FastPath_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.FastPath",
    .tp_basicsize = sizeof(FastPath),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = FastPath_new,
    .tp_dealloc = (destructor)FastPath_dealloc,
    .tp_methods = FastPath_methods,
    .tp_members = FastPath_members,
};

static PyMemberDef Window_members[] = {
    {"count", T_ULONGLONG, offsetof(Window, count), 0, NULL},
    {"credited", T_ULONGLONG, offsetof(Window, credited), 0, NULL},
    {0},
};

PyTypeObject Window_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Window",
    .tp_basicsize = sizeof(Window),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_members = Window_members,
};
