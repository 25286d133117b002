/* Arena: one member's attachment, from joining until its last lease ends. */
#include "core.h"

#include <fcntl.h>
#include <unistd.h>

/* Smaller messages are not worth asking `admit` about. */
#define ADMIT_MIN_BYTES (1 << 20)

/* Far above any use. Rings are reserved without asking `admit`. */
#define MAX_MEMBERS (1 << 16)
#define MAX_CAPACITY (1 << 20)

static Link arenas = {&arenas, &arenas};
static uint64_t generation; /* the forks between this process and the one that loaded us */

PyObject *raise_closed(void) {
    PyErr_SetNone(RingClosed);
    return NULL;
}

static PyObject *raise_errno(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

Notifier *arena_notifier(const Arena *self) {
    return (Notifier *)PyTuple_GET_ITEM(self->notifiers, self->view.member);
}

void arena_notify_member(Arena *self, uint32_t member) {
    notifier_signal(PyTuple_GET_ITEM(self->notifiers, member));
}

tw_ring *arena_find_ring(Arena *self, Py_ssize_t index) {
    if (self->left) return (tw_ring *)raise_closed();
    if (index >= 0 && index < (Py_ssize_t)self->view.header->rings)
        return tw_arena_ring(&self->view, (uint32_t)index);
    PyErr_Format(PyExc_IndexError, "the arena has no ring %zd", index);
    return NULL;
}

/* An end counts from 0, so a second one would take slots and blocks that are not its own. */
int arena_open_end(Arena *self, Py_ssize_t index) {
    if (!self->opened[index]) return self->opened[index] = true, 0;
    PyErr_Format(PyExc_ValueError, "this member has opened ring %zd already", index);
    return -1;
}

void arenas_count_fork(void) { generation++; }

/* Destructors can run in a child before Python's fork hooks do, or after a fork that runs none.
 * They must leave alone what is the parent's. */
bool arena_is_inherited(const Arena *self) { return self->generation != generation; }

/* Finishes leaving, as soon as nothing has the arena pinned. */
void arena_finish(Arena *self) {
    if (!self->left || self->pins || !self->view.header) return;
    if (!self->swept) {
        self->swept = true;
        mappings_clear(self);
        tw_arena_sweep(&self->view);
    }
    if (!self->leases) tw_arena_close(&self->view);
}

void arena_pin(Arena *self) {
    Py_INCREF(self);
    self->pins++;
}

void arena_unpin(Arena *self) {
    self->pins--;
    arena_finish(self);
    Py_DECREF(self);
}

static void leave(Arena *self) {
    if (self->left) return;
    self->left = true;
    if (!arena_is_inherited(self)) tw_arena_depart(&self->view, self->view.member, TW_LEFT);
    notifier_interrupt(arena_notifier(self));
    arena_finish(self);
}

void arenas_uncache_mappings(void) {
    for (Link *link = arenas.next; link != &arenas; link = link->next)
        mappings_clear(LINK_OWNER(link, Arena));
}

void arenas_drop_after_fork(void) {
    for (Link *link = arenas.next; link != &arenas; link = link->next) {
        Arena *arena = LINK_OWNER(link, Arena);
        arena->left = true; /* without departing: the membership is the parent's */
        mappings_clear(arena);
        tw_arena_close(&arena->view);
    }
}

/* The caller has pinned the arena. Returns whether there was anything to free. */
static bool free_chain(Arena *self, uint32_t chain) {
    if (!chain) return false;
    Py_BEGIN_ALLOW_THREADS
    tw_pool_punch(&self->view, chain);
    Py_END_ALLOW_THREADS
    if (!self->left) tw_pool_recycle(&self->pool, chain);
    return true;
}

static uint32_t allocation_failed(int error, uint64_t bytes) {
    if (error == EMLINK)
        PyErr_Format(PyExc_MemoryError,
                     "readers hold %u shared-memory blocks from this process, which is the limit",
                     TW_MAX_BLOCKS);
    else
        PyErr_Format(PyExc_MemoryError, "cannot reserve %llu bytes of shared memory: %s%s",
                     (unsigned long long)bytes, strerror(error),
                     error == EFBIG ? " (the file size limit, ulimit -f, applies to it)" : "");
    return 0;
}

static uint32_t allocate_new(Arena *self, uint64_t bytes, uint64_t *to_follow) {
    if (bytes + *to_follow >= ADMIT_MIN_BYTES) {
        unsigned long long wanted = tw_block_bytes(bytes) + *to_follow;
        PyObject *admitted = PyObject_CallFunction(self->admit, "K", wanted);
        if (!admitted) return 0;
        Py_DECREF(admitted);
        *to_follow = 0;
    }
    if (self->left) return raise_closed(), 0;
    int64_t grown = tw_pool_grow(&self->pool, bytes);
    if (grown < 0) return allocation_failed((int)-grown, bytes);
    uint32_t number = (uint32_t)grown;
    tw_block *block = tw_block_at(&self->view, number);
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = tw_arena_reserve(self->view.fd, block->offset, block->bytes);
    if (error) tw_pool_punch(&self->view, number);
    Py_END_ALLOW_THREADS
    if (self->left) return raise_closed(), 0;
    if (!error) return number;
    tw_pool_abandon(&self->pool, number);
    return allocation_failed(-error, bytes);
}

/* The caller has pinned the arena. Returns 0 with an exception set on failure.
 *
 * A message's first new block is admitted together with the bytes `to_follow`, which are then
 * zeroed. Block by block, a message that cannot fit would fill the machine before it failed. */
uint32_t arena_allocate(Arena *self, uint64_t bytes, uint64_t *to_follow) {
    if (self->left) return raise_closed(), 0;
    uint32_t number = tw_pool_reuse(&self->pool, bytes);
    if (number) return number;
    free_chain(self, tw_pool_outgrown(&self->pool, bytes));
    number = allocate_new(self, bytes, to_follow);
    if (number || self->left || !PyErr_ExceptionMatches(PyExc_MemoryError)) return number;
    if (!free_chain(self, tw_pool_expire(&self->pool, 0, 0))) return 0;
    PyErr_Clear();
    return allocate_new(self, bytes, to_follow);
}

static bool lists_members_once(PyObject *readers, Py_ssize_t members, uint32_t *list) {
    uint8_t seen[MAX_MEMBERS / 8];
    memset(seen, 0, (size_t)(members + 7) / 8);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(readers); i++) {
        Py_ssize_t member = PyLong_AsSsize_t(PyTuple_GET_ITEM(readers, i));
        if (member < 1 || member >= members || seen[member / 8] >> member % 8 & 1) return false;
        seen[member / 8] |= 1 << member % 8;
        list[i] = (uint32_t)member;
    }
    return PyTuple_GET_SIZE(readers) > 0;
}

static int parse_shape(PyObject *item, Py_ssize_t members, tw_ring_shape *shape) {
    Py_ssize_t capacity;
    PyObject *readers;
    if (!PyArg_Parse(item, "(nO!)", &capacity, &PyTuple_Type, &readers)) return -1;
    uint32_t *list = PyMem_New(uint32_t, (size_t)PyTuple_GET_SIZE(readers));
    if (!list) return PyErr_NoMemory(), -1;
    *shape = (tw_ring_shape){(uint32_t)capacity, (uint32_t)PyTuple_GET_SIZE(readers), list};
    if (capacity > 0 && capacity <= MAX_CAPACITY && lists_members_once(readers, members, list))
        return 0;
    PyErr_Format(PyExc_ValueError, "a ring needs 1 to %d slots, and distinct members to read it",
                 MAX_CAPACITY);
    return -1;
}

PyObject *create_arena(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t members;
    PyObject *rings, *result = NULL;
    if (!PyArg_ParseTuple(args, "nO!:create_arena", &members, &PyTuple_Type, &rings)) return NULL;
    if (members < 1 || members > MAX_MEMBERS)
        return PyErr_Format(PyExc_ValueError, "an arena has 1 to %d members", MAX_MEMBERS);
    uint32_t count = (uint32_t)PyTuple_GET_SIZE(rings), done = 0;
    tw_ring_shape *shapes = PyMem_Calloc(count, sizeof *shapes);
    if (!shapes) return PyErr_NoMemory();
    while (done < count && !parse_shape(PyTuple_GET_ITEM(rings, done), members, &shapes[done]))
        done++;
    if (done == count) {
        int fd = tw_arena_create((uint32_t)members, count, shapes);
        result = fd < 0 ? raise_errno(-fd) : PyLong_FromLong(fd);
        if (fd >= 0 && !result) close(fd);
    }
    for (uint32_t i = 0; i < count; i++) PyMem_Free((void *)shapes[i].members);
    PyMem_Free(shapes);
    return result;
}

static bool notifiers_fit(PyObject *notifiers, const tw_arena *view) {
    if (PyTuple_GET_SIZE(notifiers) != (Py_ssize_t)view->header->members) return false;
    for (uint32_t i = 0; i < view->header->members; i++) {
        PyObject *notifier = PyTuple_GET_ITEM(notifiers, i);
        if (!Py_IS_TYPE(notifier, &Notifier_Type) && (notifier != Py_None || i == view->member))
            return false;
    }
    return true;
}

static PyObject *Arena_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd;
    unsigned member;
    PyObject *notifiers, *admit;
    if (!PyArg_ParseTuple(args, "iIO!O:Arena", &fd, &member, &PyTuple_Type, &notifiers, &admit))
        return NULL;
    if ((fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) return raise_errno(errno);
    tw_arena view;
    int error = tw_arena_open(&view, fd, member);
    if (error) return close(fd), raise_errno(-error);
    Arena *self = NULL;
    bool *opened = PyMem_Calloc(view.header->rings, sizeof *opened);
    if (!opened)
        PyErr_NoMemory();
    else if (notifiers_fit(notifiers, &view))
        self = (Arena *)type->tp_alloc(type, 0);
    else
        PyErr_SetString(PyExc_ValueError, "expected a Notifier or None for each member");
    if (!self) return PyMem_Free(opened), tw_arena_close(&view), NULL;
    self->view = view;
    self->opened = opened;
    self->generation = generation;
    self->notifiers = Py_NewRef(notifiers);
    self->admit = Py_NewRef(admit);
    tw_pool_init(&self->pool, &self->view);
    link_insert(&arenas, &self->link);
    return (PyObject *)self;
}

static void Arena_dealloc(Arena *self) {
    link_remove(&self->link);
    leave(self);
    PyMem_Free(self->opened);
    Py_DECREF(self->notifiers);
    Py_DECREF(self->admit);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Arena_leave(Arena *self, PyObject *Py_UNUSED(none)) {
    leave(self);
    Py_RETURN_NONE;
}

static PyObject *Arena_mark_dead(Arena *self, PyObject *argument) {
    Py_ssize_t member = PyLong_AsSsize_t(argument);
    if (member < 0 || member >= PyTuple_GET_SIZE(self->notifiers) || member == self->view.member)
        return PyErr_Format(PyExc_ValueError, "%R is not another member", argument);
    if (self->view.header) {
        tw_arena_depart(&self->view, (uint32_t)member, TW_DEAD);
        tw_arena_sweep(&self->view);
    }
    Py_RETURN_NONE;
}

static PyObject *Arena_trim(Arena *self, PyObject *args) {
    double idle_seconds;
    unsigned long long keep;
    if (!PyArg_ParseTuple(args, "dK:trim", &idle_seconds, &keep)) return NULL;
    if (!(idle_seconds >= 0)) return PyErr_Format(PyExc_ValueError, "idle_seconds is below 0");
    if (!self->left && self->view.member == TW_WRITER) {
        /* One message of the size asked for must be kept, so round it up as its block is. */
        if (keep && keep < UINT64_MAX / 2) keep = tw_block_bytes(keep);
        uint64_t age_ns = idle_seconds < 1e9 ? (uint64_t)(idle_seconds * 1e9) : TW_FOREVER;
        arena_pin(self);
        free_chain(self, tw_pool_expire(&self->pool, age_ns, keep));
        arena_unpin(self);
    }
    Py_RETURN_NONE;
}

static PyObject *Arena_shut(Arena *self, PyObject *args) {
    Py_ssize_t index;
    unsigned state;
    const char *cause = "";
    if (!PyArg_ParseTuple(args, "nI|y:shut", &index, &state, &cause)) return NULL;
    if (self->left) Py_RETURN_NONE;
    tw_ring *ring = arena_find_ring(self, index);
    if (!ring) return NULL;
    tw_ring_shut(ring, state, cause);
    for (uint32_t i = 0; i < self->view.header->members; i++) arena_notify_member(self, i);
    Py_RETURN_NONE;
}

static PyObject *Arena_state(Arena *self, PyObject *argument) {
    Py_ssize_t index = PyLong_AsSsize_t(argument);
    tw_ring *ring = PyErr_Occurred() ? NULL : arena_find_ring(self, index);
    return ring ? PyLong_FromUnsignedLong(ring->state) : NULL;
}

static PyObject *Arena_cause(Arena *self, PyObject *argument) {
    Py_ssize_t index = PyLong_AsSsize_t(argument);
    tw_ring *ring = PyErr_Occurred() ? NULL : arena_find_ring(self, index);
    if (!ring) return NULL;
    const tw_tail *tail = tw_ring_tail(ring);
    bool has_cause = ring->state != TW_OPEN && tail->cause_state == ring->state;
    size_t bytes = has_cause ? strnlen(tail->cause, TW_CAUSE_BYTES) : 0;
    return PyBytes_FromStringAndSize(tail->cause, (Py_ssize_t)bytes);
}

static PyMethodDef Arena_methods[] = {
    {"leave", METHOD(Arena_leave), METH_NOARGS, NULL},
    {"mark_dead", METHOD(Arena_mark_dead), METH_O, NULL},
    {"lend", METHOD(lend_block), METH_O, NULL},
    {"trim", METHOD(Arena_trim), METH_VARARGS, NULL},
    {"shut", METHOD(Arena_shut), METH_VARARGS, NULL},
    {"state", METHOD(Arena_state), METH_O, NULL},
    {"cause", METHOD(Arena_cause), METH_O, NULL},
    {0},
};

PyTypeObject Arena_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Arena",
    .tp_basicsize = sizeof(Arena),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Arena_new,
    .tp_dealloc = (destructor)Arena_dealloc,
    .tp_methods = Arena_methods,
};
