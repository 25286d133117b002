/* An activation's ports, and the credit of the edges that feed them (M2, M3). */
#include "mailbox.h"

/* No writer is ever this far ahead of its credit. */
#define ABSURD_ITEMS 1024

#define FOR_TAPS(tap, mailbox, numbers) \
    for (int i_ = 0; i_ < (numbers).count && (tap = &(mailbox)->taps[(numbers).at[i_]]); i_++)

/* A long text counts too, as local items have no byte limit. */
bool is_mutable(const Mailbox *mailbox, PyObject *value) {
    if (value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
        PyFloat_CheckExact(value))
        return false;
    Py_ssize_t length = PyBytes_CheckExact(value)     ? PyBytes_GET_SIZE(value)
                        : PyUnicode_CheckExact(value) ? 4 * PyUnicode_GET_LENGTH(value)
                                                      : -1;
    return length < 0 || (uint64_t)length > mailbox->max_bytes / mailbox->max_items;
}

static int make_room(const Mailbox *mailbox, PortState *port, uint64_t index) {
    if (index - port->cursor < port->room) return 0;
    if (index > Py_MAX(port->top, port->cursor) + mailbox->max_items + ABSURD_ITEMS)
        return PyErr_SetString(PyExc_ValueError, "an envelope is malformed"), -1;
    uint64_t room = 4 * port->room;
    while (index - port->cursor >= room) room *= 2;
    Token *tokens = PyMem_Calloc(room, sizeof(Token));
    if (!tokens) return PyErr_NoMemory(), -1;
    for (uint64_t i = port->cursor; i < port->top; i++)
        tokens[i & (room - 1)] = *port_token(port, i);
    if (port->tokens != &port->first) PyMem_Free(port->tokens);
    port->tokens = tokens;
    port->room = room;
    return 0;
}

static void port_changed(Activation *self, int number, bool goes_first) {
    PortState *port = &self->ports[number];
    int block = self->mailbox->ports[number].block;
    if (block >= 0) block_wake(&self->blocks[block], goes_first);
    if (port->is_complete || !(port->is_closed || (port->arrived == port->end && !port->failure)))
        return;
    port->is_complete = true;
    self->missing--;
}

static int tell_writers(Activation *self, int port);

int edge_deliver(Activation *self, int number, uint64_t index, PyObject *value, uint64_t weight) {
    Mailbox *mailbox = self->mailbox;
    Edge *edge = &mailbox->edges[number];
    bool is_local = edge->direction == EDGE_LOCAL, mutable = is_local && is_mutable(mailbox, value);
    uint64_t queued = 0;
    const Tap *tap;
    FOR_TAPS(tap, mailbox, edge->taps) {
        PortState *port = &self->ports[tap->port];
        uint64_t at = index + (uint64_t)tap->offset;
        if (port->is_closed || at < port->cursor) {
            self->freed[tap - mailbox->taps] += weight;
            continue;
        }
        if (make_room(mailbox, port, at)) return -1;
        Token *token = port_token(port, at);
        if (token->is_there) return PyErr_SetString(PyExc_ValueError, "an item came twice"), -1;
        *token =
            (Token){Py_NewRef(value), weight, (int)(tap - mailbox->taps), true, !is_local, mutable};
        port->mutables += mutable;
        port->arrived++;
        port->largest = Py_MAX(port->largest, weight);
        port->top = Py_MAX(port->top, at + 1);
        queued = Py_MAX(queued, port->top - port->cursor);
        if (!at && mailbox->alarm && mailbox->ports[tap->port].mode == PORT_ITEMS)
            activation_time_first_item(self, tap->port);
        /* At once, before another execution can change the object. */
        port_changed(self, tap->port, is_local && !tap->offset);
        if (edge->is_routed && !edge->is_stream && tell_writers(self, tap->port)) return -1; /* P5 */
    }
    self->edges[number].bytes += weight;
    edge->count++;
    edge->bytes += weight;
    edge->queued_sum += queued;
    edge->queued_peak = Py_MAX(edge->queued_peak, queued);
    return edge_give_credit(self, number, false) ? -1 : activation_changed(self);
}

int edge_deliver_end(Activation *self, int number, uint64_t index, PyObject *failure) {
    const Edge *edge = &self->mailbox->edges[number];
    const Tap *tap;
    self->edges[number].has_ended = true;
    FOR_TAPS(tap, self->mailbox, edge->taps) {
        PortState *port = &self->ports[tap->port];
        uint64_t end = index + (uint64_t)tap->offset;
        if (port->is_closed || end >= port->end) continue;
        port->end = end;
        Py_XSETREF(port->failure, Py_XNewRef(failure));
        port_changed(self, tap->port, edge->direction == EDGE_LOCAL);
    }
    return edge_give_credit(self, number, false) ? -1 : activation_changed(self);
}

/* In the driver, an execution whose output is full does not count as running. */
static void note_fullness(Activation *self, int number, uint64_t top, const Credit *given) {
    Mailbox *mailbox = self->mailbox;
    EdgeState *state = &self->edges[number];
    bool is_window = mailbox->edges[number].is_window;
    uint64_t items = is_window ? Py_MAX(given->bytes, 1) : mailbox->max_items;
    bool is_full = !state->has_ended && given->index != NEVER &&
                   (top >= given->index + items ||
                    (!is_window && state->bytes - given->bytes >= mailbox->max_bytes));
    if (is_full == state->is_full || !self->is_live) return;
    state->is_full = is_full;
    self->full_edges += is_full ? 1 : -1;
    if (self->full_edges == is_full) mailbox->full += is_full ? 1 : -1;
}

static int post_credit(Activation *self, int number, Credit credit) {
    Mailbox *mailbox = self->mailbox;
    const Edge *edge = &mailbox->edges[number];
    Route writer = self->edges[number].writer;
    int peer = edge->far_party < 0 ? edge->peers.at[0]
               : edge->is_routed   ? peer_of(mailbox, writer.party)
                                   : peer_of(mailbox, (uint32_t)edge->far_party);
    Envelope envelope = {self->number, self->priority, credit.index, credit.bytes,
                         (uint32_t)edge->channel & 0xffffff, ENVELOPE_CREDIT, 0};
    return peer_post(mailbox, peer, envelope, (Address){writer.ticket, self->key}, NULL);
}

/* Replicas give their items in any order, and must not run ahead of a slow one without bound. */
static uint64_t first_absent(const PortState *port, uint64_t from) {
    uint64_t index = Py_MAX(port->cursor, Py_MIN(from, port->top));
    while (index < port->top && port_token(port, index)->is_there) index++;
    return index;
}

/* `for_all` covers the items that have not been read too. */
int edge_give_credit(Activation *self, int number, bool for_all) {
    Mailbox *mailbox = self->mailbox;
    const Edge *edge = &mailbox->edges[number];
    const EdgeState *state = &self->edges[number];
    if (edge->direction != EDGE_IN || !edge->is_stream) return 0;
    for_all |= self->never_pauses;
    Credit due = {NEVER, state->bytes}, *given = &self->credits[edge->first_credit];
    uint64_t top = 0, largest = 1;
    bool is_sized = false;
    const Tap *tap;
    FOR_TAPS(tap, mailbox, edge->taps) {
        const PortState *port = &self->ports[tap->port];
        if (port->is_closed) continue;
        uint64_t next = for_all ? Py_MAX(port->top, port->cursor) : port->cursor;
        if (for_all && edge->is_window) next = first_absent(port, given->index);
        due.index = Py_MIN(due.index, next - Py_MIN(next, (uint64_t)tap->offset));
        if (!for_all) due.bytes = Py_MIN(due.bytes, self->freed[tap - mailbox->taps]);
        top = Py_MAX(top, port->top);
        is_sized |= port->largest != 0;
        largest = Py_MAX(largest, port->largest);
    }
    bool is_needed = !state->has_ended && !self->is_cancelled && given->index != NEVER &&
                     (state->has_begun || !edge->is_routed);
    /* A window's writer sees no sizes, so in place of bytes it is told how many items will fit. */
    uint64_t fitting = Py_MIN(Py_MAX(mailbox->max_bytes / largest, 1), mailbox->max_items);
    bool is_due = edge->is_window ? due.index >= given->index + Py_MAX((given->bytes + 1) / 2, 1) ||
                                        (is_sized && (!given->bytes || 2 * fitting <= given->bytes))
                                  : due.index >= given->index + (mailbox->max_items + 1) / 2 ||
                                        due.bytes >= given->bytes + (mailbox->max_bytes + 1) / 2;
    if (is_needed && is_due) {
        *given = (Credit){Py_MAX(due.index, given->index),
                          edge->is_window ? fitting : Py_MAX(due.bytes, given->bytes)};
        if (post_credit(self, number, *given)) return -1;
    }
    if (mailbox->alarm) note_fullness(self, number, top, given);
    return 0;
}

static int count_readers(const Edge *edge) {
    return edge->far_party >= 0 ? 1 : edge->peers.count;
}

static bool has_credit(const Activation *self, int number, uint64_t index) {
    const Mailbox *mailbox = self->mailbox;
    const Edge *edge = &mailbox->edges[number];
    const EdgeState *state = &self->edges[number];
    uint64_t bytes = state->bytes;
    if (edge->is_back_edge && state->last_index + 1 == index) bytes -= state->last_weight;
    for (int i = 0; i < count_readers(edge); i++) {
        const Credit *credit = &self->credits[edge->first_credit + i];
        if (credit->index == NEVER) continue;
        uint64_t items = mailbox->max_items;
        if (edge->is_window) { /* however large the items, each replica may have its calls */
            uint64_t least = pool_capacity(mailbox, mailbox->blocks[edge->block].pool);
            items = Py_MAX(credit->bytes, Py_MIN(items, least));
        } else if (bytes >= credit->bytes + mailbox->max_bytes) {
            return false;
        }
        if (index >= credit->index + items + edge->is_back_edge) return false;
    }
    return true;
}

bool edge_has_room(const Activation *self, int number, uint64_t index) {
    const Mailbox *mailbox = self->mailbox;
    const Edge *edge = &mailbox->edges[number];
    if (!edge->is_stream) return true;
    Route route;
    if (!has_credit(self, number, index)) /* which cannot come unless each knows the other */
        return (mailbox->replication.role && !self->edges[number].has_begun) ||
               !edge_carrier(self, number, &route);
    const Tap *tap;
    FOR_TAPS(tap, mailbox, edge->taps) {
        const PortState *port = &self->ports[tap->port];
        if (port->is_closed) continue;
        if (index >= port->cursor + mailbox->max_items) return false;
        if (!port->mutables) continue;
        /* A batched reader may have a batch of them. */
        uint64_t left = Py_MAX(1, mailbox->blocks[mailbox->ports[tap->port].block].lookahead);
        for (uint64_t at = port->cursor; at < Py_MIN(index, port->top); at++)
            if (port_token(port, at)->is_mutable && !--left) return false;
    }
    return true;
}

bool edge_is_wanted(const Activation *self, int number, uint64_t index) {
    const Edge *edge = &self->mailbox->edges[number];
    for (int i = 0; i < count_readers(edge); i++)
        if (self->credits[edge->first_credit + i].index != NEVER) return true;
    const Tap *tap;
    FOR_TAPS(tap, self->mailbox, edge->taps) {
        const PortState *port = &self->ports[tap->port];
        if (!port->is_closed && index + (uint64_t)tap->offset >= port->cursor) return true;
    }
    return false;
}

static void drop_token(Activation *self, PortState *port, Token *token) {
    if (!token->is_there) return;
    Token dropped = *token;
    *token = (Token){0};
    self->freed[dropped.tap] += dropped.weight;
    port->mutables -= dropped.is_mutable;
    mailbox_drop(self->mailbox, dropped.value, !dropped.is_message);
}

static int tell_writers(Activation *self, int port) {
    const Tap *tap;
    FOR_TAPS(tap, self->mailbox, self->mailbox->ports[port].taps) {
        const Edge *edge = &self->mailbox->edges[tap->edge];
        if (edge->direction == EDGE_LOCAL && edge->is_stream)
            block_wake(&self->blocks[edge->block], false);
        if (edge_give_credit(self, tap->edge, false)) return -1;
    }
    return 0;
}

/* Whether or not the item has come. */
int port_advance(Activation *self, int number) {
    PortState *port = &self->ports[number];
    if (port->is_closed) return 0;
    drop_token(self, port, port_token(port, port->cursor++));
    return tell_writers(self, number);
}

int port_close(Activation *self, int number) {
    PortState *port = &self->ports[number];
    if (port->is_closed) return 0;
    port->is_closed = true;
    for (uint64_t at = port->cursor; at < port->top; at++)
        drop_token(self, port, port_token(port, at));
    port_changed(self, number, false);
    return tell_writers(self, number) ? -1 : activation_changed(self);
}
