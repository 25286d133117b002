/* Batched blocks. Each runs in two halves, and Python chooses the batches in between.
 *
 * B1  Gathering runs a block's actions up to that of its step, which keeps the call and suspends.
 *     The block then looks at its next item. Its index stays, and so do its ports' items and their
 *     credit, until the call has been given.
 * B2  A call is gathered only when its edges have room for it, so a batch's results are all
 *     written at once, under the same hold of the actor's lock as the step.
 * B3  The calls of one activation are given in the order in which they were gathered.
 */
#include "blocks.h"

static void settle(BlockState *state) {
    link_remove(&state->link);
    state->phase = state->taken ? BLOCK_SUSPENDED : BLOCK_IDLE;
}

static int take_call(BlockState *state, const Block *block) {
    Mailbox *mailbox = state->activation->mailbox;
    PyObject *slots = PyList_GetSlice(block->blank, 0, PY_SSIZE_T_MAX);
    int failed = !slots;
    executor_move(mailbox->executor, state->activation->number, state->index + state->taken);
    mailbox->current = state;
    mailbox->ahead = state->taken;
    mailbox->verdict = VERDICT_NONE;
    for (int i = block->first_action; !failed && !mailbox->verdict && i < block->last_action; i++) {
        PyObject *action = PyTuple_GET_ITEM(mailbox->actions, i);
        failed = executor_perform(mailbox->executor, i, action, slots);
        if (!failed && !mailbox->verdict) executor_count(mailbox->executor, i, 0, true);
    }
    mailbox->current = NULL;
    mailbox->ahead = 0;
    Py_XDECREF(slots);
    state->taken++;
    state->calls++;
    return -failed;
}

static int gather_one(BlockState *state, Outlook outlook, PyObject *failure) {
    if (outlook == RUN) return take_call(state, block_of(state));
    if (outlook == WAIT) return settle(state), 0;
    if (outlook != SKIP) return block_finish(state, outlook, failure);
    return state->taken ? (state->taken++, 0) : next_item(state, block_of(state));
}

/* It enters the executor only if it has a call to take, as that may wait for the actor's lock. */
static int gather(Mailbox *self, bool *has_entered) {
    int result = 0;
    for (BlockState *state; !result && (state = first_unheld(self, &self->gathering));) {
        Why why = {0};
        PyObject *activation = Py_NewRef(state->activation);
        Outlook outlook = block_examine(state, &why);
        if (outlook == RUN && !*has_entered) {
            *has_entered = true;
            result = executor_enter(self->executor, block_of(state)->first_action,
                                    state->activation->number, state->index + state->taken);
            if (result > 0) result = mailbox_receive(self);
        } else {
            result = gather_one(state, outlook, why.failure);
        }
        Py_DECREF(activation);
    }
    return result;
}

int mailbox_gather(Mailbox *self) {
    bool has_entered = false;
    int failed = gather(self, &has_entered);
    if (has_entered) self->now_ns = executor_leave(self->executor);
    return failed;
}

/* With no action, the slots have the step's results. An action runs even if the block has ended,
 * since the other members of a collective wait for it. */
static int give(BlockState *state, int position, PyObject *slots, PyObject *action, uint64_t *ns) {
    Mailbox *mailbox = state->activation->mailbox;
    const Block *block = block_of(state);
    if (state->phase != BLOCK_FINISHED) {
        if (!state->calls) return PyErr_SetString(PyExc_ValueError, "the block has no call"), -1;
        link_remove(&state->link);
        state->phase = BLOCK_RUNNING;
        state->calls--;
    } else if (!action) {
        return 0;
    }
    executor_move(mailbox->executor, state->activation->number, state->index);
    if (!action) executor_count(mailbox->executor, position, *ns, true);
    int failed = run_actions(state, position + !action, action, Py_NewRef(slots), action ? *ns : 0);
    *ns = 0;
    Why why;
    while (!failed && state->phase == BLOCK_RUNNING && state->taken) {
        if (state->index >= state->limit)
            failed = block_finish(state, state->failure ? FAIL : CLOSE, state->failure);
        else if (examine_ports(state, block, 0, &why) == SKIP)
            failed = next_item(state, block);
        else
            break;
    }
    if (state->phase == BLOCK_RUNNING) settle(state);
    block_wake(state, false);
    return failed;
}

static int give_each(Mailbox *self, int block, int position, PyObject *outcomes, uint64_t ns) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(outcomes); i++) {
        PyObject *outcome = PyList_GET_ITEM(outcomes, i), *slots, *action;
        Activation *activation;
        if (!PyArg_Parse(outcome, "(O!O!O)", &Activation_Type, &activation, &PyList_Type, &slots,
                         &action))
            return -1;
        if (activation->mailbox != self) return PyErr_BadArgument(), -1;
        Py_INCREF(outcome);
        int failed = give(&activation->blocks[block], position, slots,
                          action == Py_None ? NULL : action, &ns) ||
                     PyList_SetSlice(slots, 0, PY_SSIZE_T_MAX, NULL);
        Py_DECREF(outcome);
        if (failed) return -1;
    }
    return 0;
}

/* The local readers go first as always, and in the batch's order. */
static int give_all(Mailbox *self, int block, int position, PyObject *outcomes, uint64_t ns) {
    Link readers = {&readers, &readers};
    self->cut_ins = &readers;
    int failed = give_each(self, block, position, outcomes, ns);
    self->cut_ins = NULL;
    for (Link *last; (last = readers.previous) != &readers;) {
        link_remove(last);
        link_insert(self->ready.next, last);
    }
    return failed;
}

/* Such as the blocks that start a loop's next turn, whose values must travel with the results. */
static int run_brief_blocks(Mailbox *self) {
    for (BlockState *state; (state = first_unheld(self, &self->brief));)
        if (block_serve(state, 0)) return -1;
    return 0;
}

PyObject *Mailbox_run_batch(Mailbox *self, PyObject *args) {
    int block, position, may_make_way;
    unsigned long long execution, item, ns;
    PyObject *step;
    if (!PyArg_ParseTuple(args, "iiKKOKp:run_batch", &block, &position, &execution, &item, &step,
                          &ns, &may_make_way) ||
        check_number(block, self->block_count))
        return NULL;
    if (!self->actions) return raise_closed();
    const Block *layout = &self->blocks[block];
    if (self->current || !layout->lookahead || position < layout->first_action ||
        position >= layout->last_action)
        return PyErr_Format(PyExc_ValueError, "no batch can run there");
    PyObject *outcomes = mailbox_flush(self) ? NULL : PyList_New(0);
    if (!outcomes) return NULL;
    int waited = executor_enter(self->executor, position, execution, item);
    bool has_entered = true;
    int failed = waited < 0 || (may_make_way && (mailbox_receive(self) || gather(self, &has_entered)));
    /* What came while it waited for the lock may stop some of the calls. */
    if (!failed && !(may_make_way && waited && mailbox_has_events(self))) {
        executor_move(self->executor, execution, item);
        if (layout->flags & BLOCK_ONCE) executor_note_progress(self->executor);
        failed = executor_perform(self->executor, position, step, outcomes);
        self->now_ns = tw_now_ns();
        failed = failed || give_all(self, block, position, outcomes, ns);
    }
    /* An error's frames may refer to the list. */
    if (!failed) failed = PyList_SetSlice(outcomes, 0, PY_SSIZE_T_MAX, NULL);
    Py_DECREF(outcomes);
    executor_leave(self->executor);
    if (failed || run_brief_blocks(self) || mailbox_flush(self)) return NULL;
    mailbox_empty_trash(self);
    Py_RETURN_NONE;
}

PyObject *Mailbox_batch(Mailbox *self, PyObject *args) {
    int block;
    unsigned long long lookahead;
    if (!PyArg_ParseTuple(args, "iK:batch", &block, &lookahead) ||
        check_number(block, self->block_count))
        return NULL;
    if (self->executor) return PyErr_Format(PyExc_ValueError, "batch() comes before attach()");
    self->blocks[block].lookahead = lookahead;
    self->has_batches = true;
    Py_RETURN_NONE;
}

PyObject *Mailbox_is_receiving(Mailbox *self, void *Py_UNUSED(closure)) {
    bool is_receiving = self->awaited_edges;
    for (int i = 0; i < self->peer_count; i++) is_receiving |= self->peers[i].unparsed.end != 0;
    return PyBool_FromLong(is_receiving);
}

PyObject *Activation_limit(Activation *self, PyObject *argument) {
    Py_ssize_t block = PyLong_AsSsize_t(argument);
    if (PyErr_Occurred() || check_number(block, self->mailbox->block_count)) return NULL;
    const BlockState *state = &self->blocks[block];
    return PyLong_FromUnsignedLongLong(state->phase == BLOCK_FINISHED ? 0 : state->limit);
}
