/* A replica's side of its calls: beginning each once (P2), and answering its chooser. */
#include "mailbox.h"

/* No chooser has the memory for so many unfinished ones. */
#define ABSURD_TICKETS (1 << 24)

int call_is_new(Mailbox *self, uint64_t ticket, PyObject *key) {
    PyObject *tickets = self->replication.next_tickets;
    PyObject *chooser = PyLong_FromUnsignedLongLong(ticket >> TICKET_BITS);
    if (!chooser) return -1;
    PyObject *known = PyDict_GetItem(tickets, chooser), *later = NULL;
    uint64_t next = known ? PyLong_AsUnsignedLongLong(known)
                          : (ticket >> TICKET_BITS << TICKET_BITS) + 1;
    int result = 1;
    if (ticket < next)
        result = PySet_Discard(self->unseen, key);
    else if (ticket - next > ABSURD_TICKETS)
        result = (PyErr_SetString(PyExc_ValueError, "an envelope is malformed"), -1);
    else if (!(later = PyLong_FromUnsignedLongLong(ticket + 1)) ||
             PyDict_SetItem(tickets, chooser, later))
        result = -1;
    for (; result > 0 && next < ticket; next++) {
        PyObject *passed = PyLong_FromUnsignedLongLong(next);
        if (!passed || PySet_Add(self->unseen, passed)) result = -1;
        Py_XDECREF(passed);
    }
    Py_DECREF(chooser);
    Py_XDECREF(later);
    self->submitted += result > 0;
    return result;
}

/* For a call whose chooser has gone, perhaps before it told the driver. */
int call_announce(Activation *self) {
    const Replication *own = &self->mailbox->replication;
    Assignment assignment = {self->key, own->party, own->pool};
    Envelope envelope = {self->number, self->priority, self->call.item,
                         .kind = ENVELOPE_ASSIGNED, .length = sizeof assignment};
    return peer_post(self->mailbox, 0, envelope, (Address){0}, &assignment);
}

int call_begin(Activation *self, uint64_t item) {
    Mailbox *mailbox = self->mailbox;
    if (mailbox->replication.role == TAKES_ITEMS) {
        self->call.item = item;
        for (int i = 0; i < mailbox->block_count; i++)
            self->blocks[i].index = item, self->blocks[i].limit = item + 1;
        for (int i = 0; i < mailbox->port_count; i++)
            self->ports[i].cursor = self->ports[i].top = item;
    }
    if (!PySet_GET_SIZE(mailbox->replication.departed)) return 0;
    PyObject *chooser = PyLong_FromUnsignedLongLong(self->key >> TICKET_BITS);
    int is_orphan = chooser ? PySet_Contains(mailbox->replication.departed, chooser) : -1;
    Py_XDECREF(chooser);
    return is_orphan > 0 ? call_announce(self) : is_orphan;
}

/* A call can be cancelled before the lane to its new chooser has been attached. */
static int post_answer(Mailbox *self, uint32_t chooser, uint64_t bits) {
    int peer = peer_of(self, chooser);
    if (peer >= 0)
        return peer_post(self, peer, (Envelope){.index = bits, .kind = ENVELOPE_ANSWERED},
                         (Address){0}, NULL);
    PyObject *answer = Py_BuildValue("IK", chooser, bits);
    int has_gone =
        answer ? PySet_Contains(self->replication.departed, PyTuple_GET_ITEM(answer, 0)) : -1;
    int failed = has_gone < 0 || (!has_gone && PyList_Append(self->replication.early, answer));
    Py_XDECREF(answer);
    return -failed;
}

int calls_answer_early(Mailbox *self) {
    PyObject *early = self->replication.early;
    Py_ssize_t count = PyList_GET_SIZE(early);
    for (Py_ssize_t i = 0; i < count; i++) {
        unsigned chooser;
        unsigned long long bits;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(early, i), "IK", &chooser, &bits) ||
            post_answer(self, chooser, bits))
            return -1;
    }
    return PyList_SetSlice(early, 0, count, NULL);
}

int call_answer(Activation *self, bool is_over) {
    Mailbox *mailbox = self->mailbox;
    uint64_t bits = (self->call.is_answered ? 0 : ANSWER_FREES) | (is_over ? ANSWER_ENDS : 0);
    self->call.is_answered = true;
    if (!bits) return 0;
    if (is_over && call_end(self)) return -1;
    return post_answer(mailbox, (uint32_t)(self->key >> TICKET_BITS), bits);
}
