/* Which of a mailbox's blocks are ready, and running them. */
#include "blocks.h"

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

Outlook examine_ports(const BlockState *state, const Block *block, uint64_t ahead, Why *why) {
    const Activation *activation = state->activation;
    Outlook outlook = RUN;
    for (int i = block->first_port; i < block->last_port; i++) {
        const PortState *queue = &activation->ports[i];
        const Port *port = &activation->mailbox->ports[i];
        uint64_t own = port->mode == PORT_HELD ? 0 : ahead;
        const Token *token = port_ahead(queue, own);
        if (!token && queue->cursor + own >= queue->end)
            return (why->failure = queue->failure) ? FAIL : END;
        if (!token && outlook == RUN) outlook = waits_for(why, 'p', i);
        if (port->wanted < 0) continue;
        if (!token) return WAIT;
        if (port->wanted == WANTS_ROUTE) continue;
        if (is_true(token) != port->wanted) return port->mode == PORT_ITEMS ? SKIP : UNCHOSEN;
    }
    return outlook;
}

static Outlook examine_next(const BlockState *state, Why *why) {
    const Activation *activation = state->activation;
    const Block *block = block_of(state);
    uint64_t index = state->index + state->taken;
    if (index >= state->limit) return (why->failure = state->failure) ? FAIL : CLOSE;
    Outlook outlook = examine_ports(state, block, state->taken, why);
    if (outlook != RUN) return outlook;
    if (block->flags & BLOCK_PASSIVE) return waits_for(why, 'b', block_number(state));
    for (int i = 0; i < block->leaders.count; i++) {
        const BlockState *leader = &activation->blocks[block->leaders.at[i]];
        int lag = block->lags.at[i];
        if (leader->is_complete) continue;
        if (lag != LAG_END && leader->index + (lag == LAG_PREVIOUS_ITEM) > index) continue;
        if (leader->phase == BLOCK_FINISHED) return why->failure = leader->failure, FAIL;
        return waits_for(why, 'b', block->leaders.at[i]);
    }
    for (int i = 0; i < block->edges.count; i++)
        if (!edge_has_room(activation, block->edges.at[i], index))
            return waits_for(why, 'e', block->edges.at[i]);
    return RUN;
}

Outlook block_examine(const BlockState *state, Why *why) {
    if (!state->taken) return examine_next(state, why);
    /* A batched block looks past the calls that it has taken, and ends only after those. */
    const Block *block = block_of(state);
    if (state->calls < block->lookahead && !(block->flags & BLOCK_ONCE)) {
        Outlook outlook = examine_next(state, why);
        if (outlook == RUN || outlook == SKIP || outlook == WAIT) return outlook;
    }
    return waits_for(why, 'b', block_number(state));
}

/* A local reader, whose `ready_ns` is 0, comes before any priority. */
static Rank rank_of(const Link *link) {
    const BlockState *state = LINK_OWNER(link, BlockState);
    return (Rank){state->ready_ns ? -state->activation->priority : FIRST_LEVEL, state->ready_ns};
}

static bool is_before(Rank one, Rank other) {
    return one.level != other.level ? one.level < other.level : one.ns < other.ns;
}

/* It looks from both ends, as the usual places are the last and one of the first. */
static Link *place_for(Link *list, Rank rank) {
    for (Link *front = list->next, *back = list->previous;; front = front->next) {
        if (back == list || !is_before(rank, rank_of(back))) return back->next;
        if (is_before(rank, rank_of(front))) return front;
        back = back->previous;
    }
}

static void insert_by_rank(Link *list, Link *link) {
    link_insert(place_for(list, rank_of(link)), link);
}

static void enqueue(BlockState *state, Outlook outlook, bool goes_first) {
    Mailbox *mailbox = state->activation->mailbox;
    const Block *block = block_of(state);
    bool is_brief = block->flags & BLOCK_BRIEF;
    state->phase = BLOCK_QUEUED;
    state->ready_ns = mailbox->now_ns;
    if (block->lookahead) {
        insert_by_rank(&mailbox->gathering, &state->link);
    } else if (goes_first) {
        mailbox->has_cut_in = true;
        state->ready_ns = 0;
        Link *before = mailbox->cut_ins ? mailbox->cut_ins : mailbox->ready.next;
        link_insert(is_brief ? place_for(&mailbox->brief, rank_of(&state->link)) : before,
                    &state->link);
    } else {
        /* What starts an execution must not make it miss the next batch. */
        bool is_start = mailbox->has_batches && is_brief && !state->index;
        /* Nor must a replica, or the end of a stream, wait for this actor's steps. */
        bool is_urgent = is_start || outlook == END || block->flags & (BLOCK_CHOOSES | BLOCK_ROUTES);
        insert_by_rank(is_urgent ? &mailbox->brief : &mailbox->ready, &state->link);
    }
}

void block_wake(BlockState *state, bool goes_first) {
    Why why;
    bool may_go_on = state->phase == BLOCK_IDLE || (state->taken && state->phase == BLOCK_SUSPENDED);
    Outlook outlook = may_go_on ? block_examine(state, &why) : WAIT;
    if (outlook != WAIT) enqueue(state, outlook, goes_first);
}

void mailbox_release_held(Mailbox *self) {
    while (self->held.next != &self->held) {
        Link *link = self->held.next;
        bool is_batched = block_of(LINK_OWNER(link, BlockState))->lookahead;
        link_remove(link);
        insert_by_rank(is_batched ? &self->gathering : &self->ready, link);
    }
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

int next_item(BlockState *state, const Block *block) {
    if (!(block->flags & BLOCK_EXPANDS) && advance_ports(state, block)) return -1;
    state->index++;
    state->taken -= state->taken != 0;
    if (block->flags & BLOCK_ANSWERS && call_answer(state->activation, false)) return -1;
    wake_followers(state);
    /* A block of the execution's own scope may have no port to tell it that it has ended. */
    return block->flags & BLOCK_ONCE ? block_finish(state, END, NULL) : 0;
}

/* For a suspended block that has no actions. */
int block_finish_item(BlockState *state) {
    state->phase = BLOCK_IDLE;
    if (next_item(state, block_of(state))) return -1;
    block_wake(state, false);
    return 0;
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
int run_actions(BlockState *state, int first, PyObject *first_action, PyObject *slots,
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

/* For what came while it waited for the lock. */
static bool must_make_way(BlockState *state) {
    Mailbox *mailbox = state->activation->mailbox;
    if (state->phase == BLOCK_FINISHED || mailbox_has_events(mailbox)) return true;
    const BlockState *next = state->ready_ns ? mailbox_next_ready(mailbox) : NULL;
    return next && next->activation->priority > state->activation->priority;
}

/* Returns whether it has made way, or -1. */
static int run_item(BlockState *state, const Block *block) {
    if (block->flags & BLOCK_CHOOSES) return block_choose(state);
    Mailbox *mailbox = state->activation->mailbox;
    /* The step may take long, and what is finished must not wait for it. */
    if (!(block->flags & BLOCK_BRIEF) && mailbox_flush(mailbox)) return -1;
    int result = executor_enter(mailbox->executor, block->first_action, state->activation->number,
                                state->index);
    if (result > 0) result = mailbox_receive(mailbox) ? -1 : must_make_way(state);
    if (!result)
        result = run_actions(state, block->first_action, NULL,
                             PyList_GetSlice(block->blank, 0, PY_SSIZE_T_MAX), 0);
    mailbox->now_ns = executor_leave(mailbox->executor);
    return result;
}

static int serve_items(BlockState *state, uint64_t until_ns) {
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
    if (result > 0 && state->phase == BLOCK_IDLE) { /* it keeps its place */
        state->phase = BLOCK_QUEUED;
        insert_by_rank(&mailbox->ready, &state->link);
    }
    block_wake(state, false);
    return result < 0 ? -1 : 0;
}

int block_serve(BlockState *state, uint64_t until_ns) {
    PyObject *activation = Py_NewRef(state->activation);
    int failed = serve_items(state, until_ns);
    Py_DECREF(activation);
    return failed;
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

BlockState *first_unheld(Mailbox *self, Link *list) {
    for (Link *link; (link = list->next) != list;) {
        BlockState *state = LINK_OWNER(link, BlockState);
        if (state->activation->number >= self->held_below) return state;
        link_remove(&state->link);
        link_insert(&self->held, &state->link);
    }
    return NULL;
}

static BlockState *next_ranked(Mailbox *self, Rank *rank) {
    BlockState *state = first_unheld(self, &self->brief);
    *rank = (Rank){FIRST_LEVEL, 0};
    if (state) return state;
    if ((state = first_unheld(self, &self->ready))) *rank = rank_of(&state->link);
    BlockState *batched = rank->ns || !state ? first_unheld(self, &self->gathering) : NULL;
    if (!batched) return state;
    *rank = (Rank){FIRST_LEVEL, 0};
    return batched;
}

BlockState *mailbox_next_ready(Mailbox *self) {
    Rank rank;
    return next_ranked(self, &rank);
}

/* Runs blocks for a short while, until there is an event or new calls for a batch, or until the
 * next block comes after `rival`. */
static int dispatch_before(Mailbox *self, Rank rival) {
    uint64_t until_ns = (self->now_ns = tw_now_ns()) + SHORT_RUN_NS;
    BlockState *state;
    Rank rank;
    do {
        if (mailbox_receive(self)) return -1;
        if (mailbox_has_events(self) || !(state = next_ranked(self, &rank))) break;
        if (block_of(state)->lookahead) {
            if (mailbox_flush(self) || mailbox_gather(self)) return -1;
            break;
        }
        if (is_before(rival, rank)) break;
        if (block_serve(state, until_ns)) return -1;
    } while (self->now_ns < until_ns);
    int failed = mailbox_flush(self);
    mailbox_empty_trash(self);
    return failed;
}

int mailbox_dispatch(Mailbox *self) { return dispatch_before(self, (Rank){INT_MAX, NEVER}); }

PyObject *Mailbox_dispatch_before(Mailbox *self, PyObject *rank) {
    int level;
    unsigned long long ns;
    if (!PyArg_Parse(rank, "(iK)", &level, &ns)) return NULL;
    if (!self->actions || self->peers[0].reader->arena->left) return raise_closed();
    if (dispatch_before(self, (Rank){level, ns})) return NULL;
    return PyBool_FromLong(mailbox_has_events(self));
}

PyObject *Mailbox_rank(Mailbox *self, void *Py_UNUSED(closure)) {
    Rank rank = {FIRST_LEVEL, 0};
    if (!mailbox_has_events(self) && !next_ranked(self, &rank)) Py_RETURN_NONE;
    return Py_BuildValue("iK", rank.level, (unsigned long long)rank.ns);
}
