/* A replica says that a call is DONE once all who were sent a part of it have that part (P4). A slow
 * peer delays only the calls that have sent it something. */
#include "mailbox.h"

typedef struct {
    struct {
        Envelope envelope;
        Address address;
    } done;
    int receipts_due;
} Ending;

static int post_done(Mailbox *self, const Ending *ending) {
    self->is_dirty = true;
    return bytes_add(&self->peers[0].unsent, &ending->done, sizeof ending->done);
}

/* With no `mailbox`, the driver is not told. */
static int release(Mailbox *self, Bytes *endings) {
    int failed = 0;
    for (size_t at = 0; at < endings->end; at += sizeof(Ending *)) {
        Ending *ending;
        memcpy(&ending, endings->at + at, sizeof ending);
        if (--ending->receipts_due) continue;
        failed = failed || (self && post_done(self, ending));
        PyMem_Free(ending);
    }
    endings->end = 0;
    return -failed;
}

int call_end(Activation *self) {
    Mailbox *mailbox = self->mailbox;
    Ending own = {{{self->number, .kind = ENVELOPE_DONE}, {0, self->key}}, 0}, *ending = NULL;
    for (int i = 1; self->call.recipients && i < mailbox->peer_count; i++) {
        Peer *peer = &mailbox->peers[i];
        if (!(self->call.recipients & recipient_bit(i)) || peer->party == NOBODY) continue;
        if (!ending && (ending = PyMem_Malloc(sizeof own))) *ending = own;
        if (!ending || bytes_add(&peer->receipts.later, &ending, sizeof ending)) {
            if (ending && !ending->receipts_due) PyMem_Free(ending);
            return PyErr_NoMemory(), -1;
        }
        ending->receipts_due++;
    }
    mailbox->is_dirty = true;
    return ending ? 0 : post_done(mailbox, &own);
}

/* What is in a ring outlives its writer. */
static bool may_lose(const Mailbox *self, const Peer *peer) {
    for (int i = 0; self->queued_edges && peer->carriers && i < self->edge_count; i++)
        if (self->edges[i].direction == EDGE_OUT && peer->carriers[i].link.next) return true;
    return peer->receipts.may_lose || peer->unsent.end || !Py_IS_TYPE(peer->writer, &RingWriter_Type);
}

/* After a flush to all but the driver, who gets DONE in order with the rest. */
int calls_settle(Mailbox *self) {
    for (int i = 1; i < self->peer_count; i++) {
        Peer *peer = &self->peers[i];
        Receipts *receipts = &peer->receipts;
        if (!receipts->later.end || receipts->asked.end) continue;
        if (!may_lose(self, peer)) {
            if (release(self, &receipts->later)) return -1;
            continue;
        }
        if (peer_post(self, i, (Envelope){.kind = ENVELOPE_PING}, (Address){0}, NULL)) return -1;
        Bytes empty = receipts->asked;
        receipts->asked = receipts->later, receipts->later = empty;
        receipts->may_lose = false;
    }
    return 0;
}

int take_echo(Mailbox *self, int peer) {
    self->is_dirty = true;
    return release(self, &self->peers[peer].receipts.asked);
}

int receipts_close(Mailbox *self, Receipts *receipts) {
    int failed = release(self, &receipts->asked) | release(self, &receipts->later);
    PyMem_Free(receipts->asked.at);
    PyMem_Free(receipts->later.at);
    *receipts = (Receipts){0};
    return failed;
}

int peer_echo(Mailbox *self, int number) {
    Peer *peer = &self->peers[number];
    for (; peer->receipts.owed && peer->taken >= peer->receipts.due_at; peer->receipts.owed--)
        if (peer_post(self, number, (Envelope){.kind = ENVELOPE_ECHO}, (Address){0}, NULL))
            return -1;
    return 0;
}
