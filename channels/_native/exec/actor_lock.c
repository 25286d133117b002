/* An ActorLock lets an actor do one thing at a time: a call, or a step. Waiters get it in the order
 * in which they came, so nobody starves.
 *
 * It has two levels. A step of a graph that the actor itself drives takes only the inner one, and
 * all else takes both. Whoever has both lends the inner one out while it waits for a graph. So the
 * actor's own graph can run while a call waits for it, and nothing else can.
 */
#include "actor_lock.h"

#include <semaphore.h>

/* How often a waiter looks for a signal, and for whether it has been cancelled. */
#define CHECK_NS 50000000

typedef struct {
    Link link;
    unsigned long thread;
    sem_t woken;
} Waiter;

/* The lock of which this thread last took both levels. It is kept alive. */
static _Thread_local ActorLock *held;
/* `on_wait` runs a step for the lock's owner, so a wait in there has nothing to lend. */
static _Thread_local bool is_in_on_wait;

static void give_up(LockLevel *level, unsigned long thread) {
    if (level->next == thread) level->next = 0;
    if (level->owner != thread) return;
    level->owner = level->next;
    level->next = 0;
    if (level->owner || level->waiters.next == &level->waiters) return;
    Link *link = level->waiters.next;
    Waiter *first = LINK_OWNER(link, Waiter);
    link_remove(link);
    level->owner = first->thread;
    sem_post(&first->woken);
}

static void sleep_briefly(Waiter *waiter) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + CHECK_NS) / 1000000000;
    until.tv_nsec = (until.tv_nsec + CHECK_NS) % 1000000000;
    Py_BEGIN_ALLOW_THREADS
    sem_timedwait(&waiter->woken, &until);
    Py_END_ALLOW_THREADS
}

static int wait_in_line(ActorLock *self, LockLevel *level, unsigned long thread,
                        const bool *is_cancelled) {
    Waiter waiter = {.thread = thread};
    sem_init(&waiter.woken, 0, 0);
    link_insert(&level->waiters, &waiter.link);
    while (level->owner != thread && !PyErr_Occurred()) {
        if (is_cancelled && *is_cancelled) {
            raise_closed();
            break;
        }
        bool was_in_on_wait = is_in_on_wait;
        is_in_on_wait = true;
        PyObject *result = PyObject_CallNoArgs(self->on_wait);
        is_in_on_wait = was_in_on_wait;
        if (!result) break;
        Py_DECREF(result);
        if (level->owner != thread) sleep_briefly(&waiter);
        PyErr_CheckSignals();
    }
    link_remove(&waiter.link);
    sem_destroy(&waiter.woken);
    if (!PyErr_Occurred()) return 0;
    give_up(level, thread);
    return -1;
}

static int take(ActorLock *self, LockLevel *level, unsigned long thread, const bool *is_cancelled) {
    if (!level->owner) level->owner = thread;
    return level->owner == thread ? 0 : wait_in_line(self, level, thread, is_cancelled);
}

int actor_lock_acquire(ActorLock *self, bool is_own_graph, const bool *is_cancelled) {
    unsigned long thread = PyThread_get_thread_ident();
    if (!is_own_graph && take(self, &self->outer, thread, is_cancelled)) return -1;
    if (take(self, &self->inner, thread, is_cancelled)) return give_up(&self->outer, thread), -1;
    if (is_own_graph || held == self) return 0;
    Py_XSETREF(held, (ActorLock *)Py_NewRef(self));
    return 0;
}

void actor_lock_release(ActorLock *self, unsigned long thread) {
    if (self->caller == thread) usage_end_other(&self->usage), self->caller = 0;
    give_up(&self->inner, thread);
    give_up(&self->outer, thread);
}

ActorLock *actor_lock_to_lend(void) {
    ActorLock *lock = held;
    bool has_both = lock && lock->own_graphs && lock->outer.owner == PyThread_get_thread_ident();
    return has_both && !is_in_on_wait ? lock : NULL;
}

void actor_lock_lend(ActorLock *self) {
    usage_end_other(&self->usage);
    give_up(&self->inner, PyThread_get_thread_ident());
}

int actor_lock_take_back(ActorLock *self) {
    unsigned long thread = PyThread_get_thread_ident();
    int failed = take(self, &self->inner, thread, NULL);
    if (self->caller == thread) usage_begin_other(&self->usage);
    if (!failed) return 0;
    /* The caller may catch a signal handler's exception and go on, so no further step may begin. */
    *(self->inner.owner ? &self->inner.next : &self->inner.owner) = thread;
    return -1;
}

void actor_lock_forget_after_fork(void) { held = NULL; }

PyObject *lends_actor(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(actor_lock_to_lend() != NULL);
}

/* For a wait for a graph that is not one of the core's. */
PyObject *call_lending_actor(PyObject *Py_UNUSED(module), PyObject *function) {
    ActorLock *lock = actor_lock_to_lend();
    if (!lock) return PyObject_CallNoArgs(function);
    actor_lock_lend(lock);
    PyObject *result = PyObject_CallNoArgs(function), *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!actor_lock_take_back(lock)) return PyErr_Restore(type, value, traceback), result;
    Py_XDECREF(result);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return NULL;
}

static PyObject *ActorLock_acquire(ActorLock *self, PyObject *args) {
    int is_own_graph = false;
    if (!PyArg_ParseTuple(args, "|p:acquire", &is_own_graph)) return NULL;
    return actor_lock_acquire(self, is_own_graph, NULL) ? NULL : Py_NewRef(Py_None);
}

static PyObject *ActorLock_release(ActorLock *self, PyObject *Py_UNUSED(none)) {
    actor_lock_release(self, PyThread_get_thread_ident());
    Py_RETURN_NONE;
}

static PyObject *ActorLock_time_call(ActorLock *self, PyObject *Py_UNUSED(none)) {
    self->caller = PyThread_get_thread_ident();
    usage_begin_other(&self->usage);
    Py_RETURN_NONE;
}

static PyObject *ActorLock_wake_waiters(ActorLock *self, PyObject *Py_UNUSED(none)) {
    Link *lists[] = {&self->outer.waiters, &self->inner.waiters};
    for (size_t i = 0; i < 2; i++)
        for (Link *link = lists[i]->next; link != lists[i]; link = link->next)
            sem_post(&LINK_OWNER(link, Waiter)->woken);
    Py_RETURN_NONE;
}

static PyObject *ActorLock_owner(ActorLock *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLong(self->inner.owner ? self->inner.owner : self->outer.owner);
}

static PyObject *ActorLock_is_wanted(ActorLock *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->outer.waiters.next != &self->outer.waiters ||
                           self->inner.waiters.next != &self->inner.waiters);
}

static PyObject *ActorLock_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *on_wait;
    if (!PyArg_ParseTuple(args, "O:ActorLock", &on_wait)) return NULL;
    ActorLock *self = (ActorLock *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->outer.waiters = (Link){&self->outer.waiters, &self->outer.waiters};
    self->inner.waiters = (Link){&self->inner.waiters, &self->inner.waiters};
    self->on_wait = Py_NewRef(on_wait);
    return (PyObject *)self;
}

static void ActorLock_dealloc(ActorLock *self) {
    Py_DECREF(self->on_wait);
    Py_XDECREF(self->state);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef ActorLock_methods[] = {
    {"acquire", METHOD(ActorLock_acquire), METH_VARARGS, NULL},
    {"release", METHOD(ActorLock_release), METH_NOARGS, NULL},
    {"time_call", METHOD(ActorLock_time_call), METH_NOARGS, NULL},
    {"wake_waiters", METHOD(ActorLock_wake_waiters), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef ActorLock_members[] = {
    {"state", T_OBJECT, offsetof(ActorLock, state), 0, NULL},
    {"own_graphs", T_PYSSIZET, offsetof(ActorLock, own_graphs), 0, NULL},
    {0},
};

static PyGetSetDef ActorLock_properties[] = {
    {"owner", (getter)ActorLock_owner, NULL, NULL, NULL},
    {"is_wanted", (getter)ActorLock_is_wanted, NULL, NULL, NULL},
    {0},
};

PyTypeObject ActorLock_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.ActorLock",
    .tp_basicsize = sizeof(ActorLock),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = ActorLock_new,
    .tp_dealloc = (destructor)ActorLock_dealloc,
    .tp_methods = ActorLock_methods,
    .tp_members = ActorLock_members,
    .tp_getset = ActorLock_properties,
};
