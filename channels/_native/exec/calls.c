/* The calls that wait for a batched step. This is the work that is done for each call. Python does
 * what is done for each batch, and whatever is unusual (dag/runtime/worker/unordered/batches.py).
 *
 * A Call and its CallQueue refer to each other until the call is taken out, or the queue is emptied.
 */
#include "blocks.h"

typedef struct {
    PyObject_HEAD
    Activation *activation;
    PyObject *calls, *on_close, *then;
    uint64_t agreed;
    bool is_busy;
} CallQueue;

typedef struct {
    PyObject_HEAD
    Link link; /* among those that wait, which holds a reference */
    CallQueue *queue;
    PyObject *args, *key, *problem;
    uint64_t item, since_ns, added_ns;
    double size;
    int level;
} Call;

typedef struct {
    PyObject_HEAD
    Mailbox *mailbox;
    Link waiting; /* by level, and then oldest first */
    Py_ssize_t count;
    int block;
} CallList;

static PyObject *CallQueue_close(CallQueue *self, PyObject *then) {
    Py_XSETREF(self->then, Py_NewRef(then));
    return PyObject_CallOneArg(self->on_close, (PyObject *)self);
}

static void CallQueue_dealloc(CallQueue *self) {
    Py_XDECREF(self->calls);
    Py_XDECREF(self->on_close);
    Py_XDECREF(self->then);
    Py_XDECREF(self->activation);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef CallQueue_methods[] = {
    {"close", METHOD(CallQueue_close), METH_O, NULL},
    {0},
};

static PyMemberDef CallQueue_members[] = {
    {"activation", T_OBJECT_EX, offsetof(CallQueue, activation), READONLY, NULL},
    {"calls", T_OBJECT_EX, offsetof(CallQueue, calls), READONLY, NULL},
    {"then", T_OBJECT, offsetof(CallQueue, then), 0, NULL},
    {"agreed", T_ULONGLONG, offsetof(CallQueue, agreed), 0, NULL},
    {"is_busy", T_BOOL, offsetof(CallQueue, is_busy), 0, NULL},
    {0},
};

PyTypeObject CallQueue_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.CallQueue",
    .tp_basicsize = sizeof(CallQueue),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)CallQueue_dealloc,
    .tp_methods = CallQueue_methods,
    .tp_members = CallQueue_members,
};

static void Call_dealloc(Call *self) {
    Py_XDECREF(self->args);
    Py_XDECREF(self->key);
    Py_XDECREF(self->problem);
    Py_XDECREF(self->queue);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef Call_members[] = {
    {"queue", T_OBJECT_EX, offsetof(Call, queue), READONLY, NULL},
    {"item", T_ULONGLONG, offsetof(Call, item), READONLY, NULL},
    {"level", T_INT, offsetof(Call, level), READONLY, NULL},
    {"since_ns", T_ULONGLONG, offsetof(Call, since_ns), READONLY, NULL},
    {"added_ns", T_ULONGLONG, offsetof(Call, added_ns), READONLY, NULL},
    {"args", T_OBJECT_EX, offsetof(Call, args), 0, NULL},
    {"size", T_DOUBLE, offsetof(Call, size), 0, NULL},
    {"key", T_OBJECT, offsetof(Call, key), 0, NULL},
    {"problem", T_OBJECT, offsetof(Call, problem), 0, NULL},
    {0},
};

PyTypeObject Call_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Call",
    .tp_basicsize = sizeof(Call),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Call_dealloc,
    .tp_members = Call_members,
};

static Call *call_at(Link *link) { return LINK_OWNER(link, Call); }

static Call *as_call(const CallList *self, PyObject *object) {
    Call *call = (Call *)object;
    if (Py_IS_TYPE(call, &Call_Type) && call->queue->activation->mailbox == self->mailbox)
        return call;
    return PyErr_BadArgument(), NULL;
}

/* A borrowed reference. */
static CallQueue *queue_of(BlockState *state, PyObject *on_close) {
    if (state->memo && !Py_IS_TYPE(state->memo, &CallQueue_Type)) return PyErr_BadArgument(), NULL;
    if (state->memo) return (CallQueue *)state->memo;
    CallQueue *queue = (CallQueue *)CallQueue_Type.tp_alloc(&CallQueue_Type, 0);
    if (!queue) return NULL;
    if (!(queue->calls = PyList_New(0))) return Py_DECREF(queue), NULL;
    queue->activation = (Activation *)Py_NewRef(state->activation);
    queue->on_close = Py_NewRef(on_close);
    queue->agreed = NEVER;
    state->memo = (PyObject *)queue;
    return queue;
}

/* From both ends, as in blocks.c. */
static Link *place_for(Link *list, int level) {
    for (Link *front = list->next, *back = list->previous;; front = front->next) {
        if (back == list || call_at(back)->level <= level) return back->next;
        if (call_at(front)->level > level) return front;
        back = back->previous;
    }
}

static PyObject *CallList_keep(CallList *self, PyObject *const *args, Py_ssize_t count) {
    if (check_arity("keep", count, 2, 2)) return NULL;
    BlockState *state = self->mailbox->current;
    if (!state || block_number(state) != self->block)
        return PyErr_Format(PyExc_RuntimeError, "the block is not running");
    CallQueue *queue = queue_of(state, args[1]);
    Call *call = queue ? (Call *)Call_Type.tp_alloc(&Call_Type, 0) : NULL;
    if (!call) return NULL;
    call->queue = (CallQueue *)Py_NewRef(queue);
    call->args = Py_NewRef(args[0]);
    call->item = state->index + state->taken;
    call->since_ns = state->ready_ns;
    call->added_ns = tw_now_ns();
    call->size = 1;
    call->level = -state->activation->priority;
    if (PyList_Append(queue->calls, (PyObject *)call)) return Py_DECREF(call), NULL;
    link_insert(place_for(&self->waiting, call->level), &call->link);
    self->count++;
    self->mailbox->verdict = VERDICT_SUSPENDED;
    return Py_NewRef(call);
}

static bool can_run(const CallList *self, const Call *call) {
    const CallQueue *queue = call->queue;
    const BlockState *state = &queue->activation->blocks[self->block];
    return (!call->problem || call->problem == Py_None) && !queue->is_busy &&
           state->phase != BLOCK_FINISHED && call->item < Py_MIN(state->limit, queue->agreed) &&
           queue->activation->number >= self->mailbox->held_below;
}

/* The list is made first, since a collection could run Python code. */
static PyObject *list_first(CallList *self, Py_ssize_t most, bool must_run) {
    PyObject *calls = PyList_New(0);
    for (Link *link = self->waiting.next; calls && most-- && link != &self->waiting;
         link = link->next) {
        if (must_run && !can_run(self, call_at(link))) return Py_DECREF(calls), Py_NewRef(Py_None);
        if (PyList_Append(calls, (PyObject *)call_at(link))) Py_CLEAR(calls);
    }
    return calls;
}

static PyObject *CallList_first(CallList *self, PyObject *argument) {
    Py_ssize_t most = PyLong_AsSsize_t(argument);
    return PyErr_Occurred() ? NULL : list_first(self, most, true);
}

static PyObject *CallList_iter(CallList *self) {
    PyObject *calls = list_first(self, PY_SSIZE_T_MAX, false);
    if (calls) Py_SETREF(calls, PyObject_GetIter(calls));
    return calls;
}

static PyObject *CallList_remove(CallList *self, PyObject *calls) {
    if (!PyList_Check(calls)) return PyErr_BadArgument(), NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(calls); i++) {
        Call *call = as_call(self, PyList_GET_ITEM(calls, i));
        if (!call) return NULL;
        if (!call->link.next) continue;
        link_remove(&call->link);
        self->count--;
        Py_DECREF(call);
    }
    Py_RETURN_NONE;
}

static int take_out(const CallList *self, Call *call) {
    CallQueue *queue = call->queue;
    if (!PyList_GET_SIZE(queue->calls) || PyList_GET_ITEM(queue->calls, 0) != (PyObject *)call)
        return PyErr_SetString(PyExc_ValueError, "the call is not the first of its queue"), -1;
    if (PyList_SetSlice(queue->calls, 0, 1, NULL)) return -1;
    BlockState *state = &queue->activation->blocks[self->block];
    if (!PyList_GET_SIZE(queue->calls) && state->memo == (PyObject *)queue) Py_CLEAR(state->memo);
    return 0;
}

/* Returns whether the result was an ordinary one, or -1. */
static int spread(PyObject *result, PyObject *slots, PyObject *places) {
    Py_ssize_t count = PyTuple_GET_SIZE(places);
    bool is_sequence = PyTuple_CheckExact(result) || PyList_CheckExact(result);
    if (PyExceptionInstance_Check(result) ||
        (count > 1 && !(is_sequence && PySequence_Fast_GET_SIZE(result) == count)))
        return 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_ssize_t slot = PyLong_AsSsize_t(PyTuple_GET_ITEM(places, i));
        PyObject *part = count > 1 ? PySequence_Fast_GET_ITEM(result, i) : result;
        if (PyErr_Occurred() || PyList_SetItem(slots, slot, Py_NewRef(part))) return -1;
    }
    return 1;
}

static PyObject *CallList_take_out(CallList *self, PyObject *args) {
    PyObject *calls, *outcomes, *results = NULL, *places = NULL;
    if (!PyArg_ParseTuple(args, "O!O!|O!O!:take_out", &PyList_Type, &calls, &PyList_Type, &outcomes,
                          &PyList_Type, &results, &PyTuple_Type, &places))
        return NULL;
    if (self->mailbox->is_closed) return raise_closed();
    PyObject *left = PyList_New(0), *blank = self->mailbox->blocks[self->block].blank;
    for (Py_ssize_t i = 0; left && i < PyList_GET_SIZE(calls); i++) {
        PyObject *slots = PyList_GetSlice(blank, 0, PY_SSIZE_T_MAX), *result = NULL;
        Call *call = slots ? as_call(self, PyList_GET_ITEM(calls, i)) : NULL;
        bool is_ready = call && !take_out(self, call) &&
                        (!places || (result = PyList_GetItem(results, i)));
        int is_spread = !is_ready ? -1 : result ? spread(result, slots, places) : 0;
        if (is_spread < 0 ||
            mailbox_append(outcomes, PyTuple_Pack(3, call->queue->activation, slots, Py_None)) ||
            (!is_spread && mailbox_append(left, PyLong_FromSsize_t(i))))
            Py_CLEAR(left);
        Py_XDECREF(slots);
    }
    return left;
}

static Py_ssize_t CallList_length(CallList *self) { return self->count; }

static int CallList_contains(CallList *self, PyObject *object) {
    const Call *call = as_call(self, object);
    return call ? call->link.next != NULL : -1;
}

static PyObject *CallList_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Mailbox *mailbox;
    int block;
    if (!PyArg_ParseTuple(args, "O!i:CallList", &Mailbox_Type, &mailbox, &block) ||
        check_number(block, mailbox->block_count))
        return NULL;
    CallList *self = (CallList *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->mailbox = (Mailbox *)Py_NewRef(mailbox);
    self->waiting = (Link){&self->waiting, &self->waiting};
    self->block = block;
    return (PyObject *)self;
}

static void CallList_dealloc(CallList *self) {
    for (Link *link; (link = self->waiting.next) != &self->waiting;) {
        link_remove(link);
        Py_DECREF(call_at(link));
    }
    Py_DECREF(self->mailbox);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef CallList_methods[] = {
    {"keep", METHOD(CallList_keep), METH_FASTCALL, NULL},
    {"first", METHOD(CallList_first), METH_O, NULL},
    {"remove", METHOD(CallList_remove), METH_O, NULL},
    {"take_out", METHOD(CallList_take_out), METH_VARARGS, NULL},
    {0},
};

static PySequenceMethods CallList_sequence = {
    .sq_length = (lenfunc)CallList_length,
    .sq_contains = (objobjproc)CallList_contains,
};

PyTypeObject CallList_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.CallList",
    .tp_basicsize = sizeof(CallList),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = CallList_new,
    .tp_dealloc = (destructor)CallList_dealloc,
    .tp_iter = (getiterfunc)CallList_iter,
    .tp_as_sequence = &CallList_sequence,
    .tp_methods = CallList_methods,
};
