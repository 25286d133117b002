/* Which of a mailbox's blocks are ready, and running them. */
#include "mailbox.h"

static const Block *block_of(const BlockState *state) {
    return &state->activation->mailbox->blocks[block_number(state)];
}

/* A bool's plain pickle has its opcode third. */
static bool is_true(const Token *token) {
    PyObject *value = token->value;
    if (!token->is_message) return value == Py_True;
    return PyBytes_CheckExact(value) && PyBytes_GET_SIZE(value) == 4 &&
           (unsigned char)PyBytes_AS_STRING(value)[2] == 0x88;
}

static Outlook waits_for(Why *why, char cause, int number) {
    *why = (Why){NULL, cause, number};
    return WAIT;
}

static Outlook examine_ports(const BlockState *state, const Block *block, Why *why) {
    const Activation *activation = state->activation;
    Outlook outlook = RUN;
    for (int i = block->first_port; i < block->last_port; i++) {
        const PortState *queue = &activation->ports[i];
        const Port *port = &activation->mailbox->ports[i];
        const Token *token = port_head(queue);
        if (!token && queue->cursor >= queue->end)
            return (why->failure = queue->failure) ? FAIL : END;
        if (!token && outlook == RUN) outlook = waits_for(why, 'p', i);
        if (port->wanted < 0) continue;
        if (!token) return WAIT;
        if (is_true(token) != port->wanted) return port->mode == PORT_ITEMS ? SKIP : UNCHOSEN;
    }
    return outlook;
}

Outlook block_examine(const BlockState *state, Why *why) {
    const Activation *activation = state->activation;
    const Block *block = block_of(state);
    if (state->index >= state->limit) return (why->failure = state->failure) ? FAIL : CLOSE;
    Outlook outlook = examine_ports(state, block, why);
    if (outlook != RUN) return outlook;
    if (block->flags & BLOCK_PASSIVE) return waits_for(why, 'b', block_number(state));
    for (int i = 0; i < block->leaders.count; i++) {
        const BlockState *leader = &activation->blocks[block->leaders.at[i]];
        int lag = block->lags.at[i];
        if (leader->is_complete) continue;
        if (lag != LAG_END && leader->index + (lag == LAG_PREVIOUS_ITEM) > state->index) continue;
        if (leader->phase == BLOCK_FINISHED) return why->failure = leader->failure, FAIL;
        return waits_for(why, 'b', block->leaders.at[i]);
    }
    for (int i = 0; i < block->edges.count; i++)
        if (!edge_has_room(activation, block->edges.at[i], state->index))
            return waits_for(why, 'e', block->edges.at[i]);
    return RUN;
}

static void enqueue(BlockState *state, bool goes_first) {
    Mailbox *mailbox = state->activation->mailbox;
    state->phase = BLOCK_QUEUED;
    mailbox->has_cut_in |= goes_first;
    state->ready_ns = goes_first ? 0 : mailbox->now_ns;
    if (goes_first && block_of(state)->flags & BLOCK_BRIEF)
        link_insert(&mailbox->brief, &state->link);
    else
        link_insert(goes_first ? mailbox->ready.next : &mailbox->ready, &state->link);
}

void block_wake(BlockState *state, bool goes_first) {
    Why why;
    if (state->phase == BLOCK_IDLE && block_examine(state, &why) != WAIT)
        enqueue(state, goes_first);
}

static void wake_followers(BlockState *state) {
    const Numbers *followers = &block_of(state)->followers;
    for (int i = 0; i < followers->count; i++)
        block_wake(&state->activation->blocks[followers->at[i]], false);
}

/* If Python has something to clean up, the block's pin on its activation goes to the event. */
int block_finish(BlockState *state, Outlook how, PyObject *failure) {
    Activation *activation = state->activation;
    Mailbox *mailbox = activation->mailbox;
    const Block *block = block_of(state);
    if (state->phase == BLOCK_FINISHED) return 0;
    link_remove(&state->link);
    state->phase = BLOCK_FINISHED;
    state->is_complete = how != FAIL;
    Py_XSETREF(state->failure, how == FAIL ? Py_NewRef(failure) : NULL);
    for (int i = 0; !activation->is_cancelled && i < block->edges.count; i++) {
        int edge = block->edges.at[i];
        bool ends = how == FAIL || (how == END && mailbox->edges[edge].is_stream);
        if (ends && edge_end(activation, edge, state->index, state->failure)) return -1;
    }
    for (int i = block->first_port; i < block->last_port; i++)
        if (port_close(activation, i)) return -1;
    wake_followers(state);
    if (!(state->memo || block->flags & BLOCK_NOTIFIES || PyList_GET_SIZE(mailbox->garbage)))
        return activation_unpin(activation);
    PyObject *memo = state->memo ? state->memo : Py_NewRef(Py_None);
    state->memo = NULL;
    PyObject *is_unchosen = how == UNCHOSEN ? Py_True : Py_False;
    return mailbox_append(
        mailbox->events, Py_BuildValue("OiNO", activation, block_number(state), memo, is_unchosen));
}

/* It runs no item from `limit` on. With no failure it ends in silence. */
int block_stop(BlockState *state, uint64_t limit, PyObject *failure) {
    if (state->phase == BLOCK_FINISHED || limit >= state->limit) return 0;
    state->limit = limit;
    Py_XSETREF(state->failure, Py_XNewRef(failure));
    if (state->index < limit) return 0;
    Mailbox *mailbox = state->activation->mailbox;
    if (mailbox->current != state) return block_finish(state, failure ? FAIL : CLOSE, failure);
    mailbox->verdict = VERDICT_STOPPED;
    return 0;
}

static int advance_ports(BlockState *state, const Block *block) {
    for (int i = block->first_port; i < block->last_port; i++)
        if (state->activation->mailbox->ports[i].mode != PORT_HELD &&
            port_advance(state->activation, i))
            return -1;
    return 0;
}

static int next_item(BlockState *state, const Block *block) {
    if (!(block->flags & BLOCK_EXPANDS) && advance_ports(state, block)) return -1;
    state->index++;
    wake_followers(state);
    /* A block of the execution's own scope may have no port to tell it that it has ended. */
    return block->flags & BLOCK_ONCE ? block_finish(state, END, NULL) : 0;
}

static int conclude(BlockState *state, const Block *block, int verdict) {
    if (state->phase == BLOCK_FINISHED) return 0;
    switch (verdict) {
    case VERDICT_SUSPENDED: return state->phase = BLOCK_SUSPENDED, 0;
    case VERDICT_EXHAUSTED: return advance_ports(state, block);
    case VERDICT_ENDED: return block_finish(state, END, NULL);
    case VERDICT_STOPPED: return block_finish(state, state->failure ? FAIL : CLOSE, state->failure);
    }
    return next_item(state, block);
}

/* With the actor's lock, under which the slots let go of their values too. */
static int run_actions(BlockState *state, int first, PyObject *first_action, PyObject *slots,
                       uint64_t elsewhere_ns) {
    Mailbox *mailbox = state->activation->mailbox;
    const Block *block = block_of(state);
    int failed = !slots;
    mailbox->current = state;
    mailbox->verdict = VERDICT_NONE;
    if (block->flags & BLOCK_ONCE) executor_note_progress(mailbox->executor);
    for (int i = first; !failed && !mailbox->verdict && i < block->last_action; i++) {
        PyObject *action =
            i == first && first_action ? first_action : PyTuple_GET_ITEM(mailbox->actions, i);
        failed = executor_perform(mailbox->executor, i, action, slots);
        if (!failed && mailbox->verdict != VERDICT_SUSPENDED)
            executor_count(mailbox->executor, i, i == first ? elsewhere_ns : 0,
                           mailbox->verdict != VERDICT_EXHAUSTED);
    }
    if (block->flags & BLOCK_ONCE) executor_note_progress(mailbox->executor);
    mailbox->current = NULL;
    Py_XDECREF(slots);
    return failed ? -1 : conclude(state, block, mailbox->verdict);
}

/* Returns whether it must make way for what came while it waited for the lock, or -1. */
static int run_item(BlockState *state, const Block *block) {
    Mailbox *mailbox = state->activation->mailbox;
    /* The step may take long, and what is finished must not wait for it. */
    if (!(block->flags & BLOCK_BRIEF) && mailbox_flush(mailbox)) return -1;
    int result = executor_enter(mailbox->executor, block->first_action, state->activation->number,
                                state->index);
    if (result > 0)
        result = mailbox_receive(mailbox)
                     ? -1
                     : state->phase == BLOCK_FINISHED || mailbox_has_events(mailbox);
    if (!result)
        result = run_actions(state, block->first_action, NULL,
                             PyList_GetSlice(block->blank, 0, PY_SSIZE_T_MAX), 0);
    mailbox->now_ns = executor_leave(mailbox->executor);
    return result;
}

static int serve(BlockState *state, uint64_t until_ns) {
    Mailbox *mailbox = state->activation->mailbox;
    const Block *block = block_of(state);
    int result = 0;
    link_remove(&state->link);
    state->phase = BLOCK_RUNNING;
    mailbox->has_cut_in = false;
    for (int run = 0; run < RUNS_PER_CALL && !result && state->phase == BLOCK_RUNNING; run++) {
        Why why;
        Outlook outlook = block_examine(state, &why);
        if (outlook == WAIT) break;
        result = outlook == RUN    ? run_item(state, block)
                 : outlook == SKIP ? next_item(state, block)
                                   : block_finish(state, outlook, why.failure);
        /* A local reader goes before the next item, which may take long. */
        if (mailbox->now_ns >= until_ns || mailbox->has_cut_in || mailbox_has_events(mailbox)) break;
    }
    if (state->phase == BLOCK_RUNNING) state->phase = BLOCK_IDLE;
    block_wake(state, result > 0);
    return result < 0 ? -1 : 0;
}

/* Goes on from `position`, with `action` in its place. A block that has been stopped meanwhile
 * sends nothing. */
int block_resume(BlockState *state, int position, PyObject *action, PyObject *slots, uint64_t ns) {
    Mailbox *mailbox = state->activation->mailbox;
    if (state->phase == BLOCK_SUSPENDED) state->phase = BLOCK_RUNNING;
    int failed = mailbox_flush(mailbox);
    if (failed) return -1;
    failed =
        executor_enter(mailbox->executor, position, state->activation->number, state->index) < 0 ||
        run_actions(state, position, action, Py_NewRef(slots), ns);
    if (state->phase != BLOCK_SUSPENDED && !failed)
        failed = PyList_SetSlice(slots, 0, PY_SSIZE_T_MAX, NULL);
    mailbox->now_ns = executor_leave(mailbox->executor);
    if (state->phase == BLOCK_RUNNING) state->phase = BLOCK_IDLE;
    block_wake(state, false);
    return -(failed != 0);
}

BlockState *mailbox_next_ready(Mailbox *self) {
    for (;;) {
        Link *link = self->brief.next != &self->brief ? self->brief.next : self->ready.next;
        if (link == &self->ready) return NULL;
        BlockState *state = LINK_OWNER(link, BlockState);
        if (state->activation->number >= self->held_below) return state;
        link_remove(link);
        link_insert(&self->held, link);
    }
}

/* Runs blocks for a short while, or until there is an event. */
int mailbox_dispatch(Mailbox *self) {
    uint64_t until_ns = (self->now_ns = tw_now_ns()) + SHORT_RUN_NS;
    BlockState *state;
    do {
        if (mailbox_receive(self)) return -1;
        if (mailbox_has_events(self) || !(state = mailbox_next_ready(self))) break;
        PyObject *activation = Py_NewRef(state->activation);
        int failed = serve(state, until_ns);
        Py_DECREF(activation);
        if (failed) return -1;
    } while (self->now_ns < until_ns);
    int failed = mailbox_flush(self);
    mailbox_empty_trash(self);
    return failed;
}
