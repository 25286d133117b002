/* Turns a received block into a writable buffer that no other process can see or change.
 *
 *   the only holder left      lease the shared mapping: no copy
 *   others hold it, large     lease a private mapping: pages are copied when written. The hold
 *                             stays, because unwritten pages would show the block's next use
 *   otherwise                 copy, and release the block at once
 *
 * A large lease that has not been written to is copied by another private mapping of its block.
 *
 * A writer can also lease a block of its own arena, as a loan. A frame that begins where a loan
 * does is then sent without a copy, once, unless the writer is found to have kept the loan.
 */
#include "core.h"

#include <sys/mman.h>

#define PRIVATE_MIN_BYTES (512 << 10)
#define MAX_LEASES 16384

typedef struct Lease {
    PyObject_HEAD
    Link link;
    Link unsent; /* of a loan that no frame has taken */
    Arena *arena; /* NULL once the memory is this process's own */
    uint32_t number;
    bool is_private;
    bool is_kept;           /* of a loan */
    struct Lease *original; /* of a copy, which has no arena: it holds the block for both */
    size_t copies;
    Mapping mapping;
    Py_ssize_t bytes;
} Lease;

static Link leases = {&leases, &leases}, loans = {&loans, &loans};
static size_t lease_count, forks_under_way;

/* In two steps: when PyByteArray_FromStringAndSize runs out of memory, some versions of Python
 * free an object whose count of exports is not yet set, and print a SystemError. */
static PyObject *copy_frame(const char *address, uint64_t bytes) {
    PyObject *copy = PyByteArray_FromStringAndSize(NULL, 0);
    if (copy && PyByteArray_Resize(copy, (Py_ssize_t)bytes)) Py_CLEAR(copy);
    if (copy) memcpy(PyByteArray_AS_STRING(copy), address, bytes);
    return copy;
}

static PyObject *copy_block(Arena *arena, uint32_t number, uint64_t bytes) {
    Mapping mapping;
    if (mapping_take(arena, number, &mapping)) return NULL;
    PyObject *copy = copy_frame(mapping.address, bytes);
    mapping_return(arena, number, mapping);
    return copy;
}

static Lease *new_lease(Arena *arena, uint32_t number, uint64_t bytes, bool is_private) {
    Mapping mapping;
    if ((is_private ? mapping_private : mapping_take)(arena, number, &mapping)) return NULL;
    Lease *self = (Lease *)Lease_Type.tp_alloc(&Lease_Type, 0);
    if (!self) return mapping_drop(mapping), NULL;
    self->number = number;
    self->is_private = is_private;
    self->mapping = mapping;
    self->bytes = (Py_ssize_t)bytes;
    lease_count++;
    return self;
}

static PyObject *lease_block(Arena *arena, uint32_t number, uint64_t bytes, bool is_private) {
    Lease *self = new_lease(arena, number, bytes, is_private);
    if (!self) return NULL;
    self->arena = (Arena *)Py_NewRef(arena);
    link_insert(&leases, &self->link);
    arena->leases++;
    tw_block_lease(&arena->view, number);
    return (PyObject *)self;
}

/* Takes over this member's hold on the block, even when it fails. */
PyObject *receive_block(Arena *arena, uint32_t number, uint64_t bytes) {
    bool exclusive = tw_block_is_exclusive(&arena->view, number);
    bool leased = (exclusive || bytes >= PRIVATE_MIN_BYTES) && lease_count < MAX_LEASES &&
                  !forks_under_way;
    PyObject *frame =
        leased ? lease_block(arena, number, bytes, !exclusive) : copy_block(arena, number, bytes);
    if (!leased || !frame) tw_block_release(&arena->view, number);
    return frame;
}

PyObject *lend_block(Arena *arena, PyObject *size) {
    Py_ssize_t bytes = PyNumber_AsSsize_t(size, PyExc_MemoryError);
    if (bytes == -1 && PyErr_Occurred()) return NULL;
    if (bytes <= 0 || arena->view.member != TW_WRITER)
        return PyErr_Format(PyExc_ValueError, "this member cannot lend %zd bytes", bytes);
    if (bytes > PY_SSIZE_T_MAX / 2) return PyErr_NoMemory();
    if (lease_count >= MAX_LEASES || forks_under_way) Py_RETURN_NONE;
    arena_pin(arena);
    uint32_t number = arena_allocate(arena, (uint64_t)bytes, &(uint64_t){0});
    /* Allocating lets other threads run, and one may have begun to fork. */
    PyObject *loan = !number           ? NULL
                     : forks_under_way ? Py_NewRef(Py_None)
                                       : lease_block(arena, number, (uint64_t)bytes, false);
    if (loan && loan != Py_None) {
        tw_pool_lend(&arena->pool, number);
        link_insert(&loans, &((Lease *)loan)->unsent);
    } else if (number) {
        tw_pool_discard(&arena->pool, number);
    }
    arena_unpin(arena);
    return loan;
}

/* The loan that this frame is, or NULL. A small part of a loan would pin all of it. */
static Lease *find_loan(const Arena *arena, const Py_buffer *frame) {
    for (Link *link = loans.previous; link != &loans && !arena->left; link = link->previous) {
        Lease *loan = (Lease *)((char *)link - offsetof(Lease, unsent));
        if (loan->mapping.address != frame->buf || loan->arena != arena) continue;
        return frame->len > loan->bytes || frame->len < loan->bytes / 2 ? NULL : loan;
    }
    return NULL;
}

bool is_loan(const Arena *arena, const Py_buffer *frame) {
    Lease *loan = find_loan(arena, frame);
    return loan && !loan->is_kept;
}

/* The loan that this item of a message is, or NULL. */
static Lease *loan_at(const Arena *arena, PyObject *message, Py_ssize_t index, Py_ssize_t *bytes) {
    Py_buffer frame;
    if (PyObject_GetBuffer(PyList_GET_ITEM(message, index), &frame, PyBUF_SIMPLE))
        return PyErr_Clear(), NULL; /* staging will meet the same error */
    Lease *loan = find_loan(arena, &frame);
    *bytes = frame.len;
    PyBuffer_Release(&frame);
    return loan;
}

/* Makes the frames that are loans refer to them directly, and no longer to the arrays around them.
 * Returns whether there are any, or -1. */
int unwrap_loans(const Arena *arena, PyObject *message) {
    if (loans.next == &loans || !PyList_Check(message)) return 0;
    int found = 0;
    for (Py_ssize_t i = 0, bytes; i < PyList_GET_SIZE(message); i++) {
        Lease *loan = loan_at(arena, message, i, &bytes);
        if (!loan) continue;
        PyObject *span = span_in((PyObject *)loan, loan->mapping.address, bytes);
        if (!span || PyList_SetItem(message, i, span)) return -1;
        found = 1;
    }
    return found;
}

/* After `unwrap_loans`, once the caller has dropped the value. Whoever else refers to a loan could
 * write to it after it is sent, or see its reader's writes. */
void mark_kept_loans(const Arena *arena, PyObject *message) {
    for (Py_ssize_t i = 0, bytes; i < PyList_GET_SIZE(message); i++) {
        Lease *loan = loan_at(arena, message, i, &bytes);
        if (loan) loan->is_kept = Py_REFCNT(loan) > 1;
    }
}

/* The block of the loan that this frame is, which the caller then owns as any other; or 0. */
uint32_t take_loan(Arena *arena, const Py_buffer *frame) {
    Lease *loan = find_loan(arena, frame);
    if (!loan || loan->is_kept) return 0;
    link_remove(&loan->unsent);
    tw_pool_hand_on(&arena->pool, loan->number);
    return loan->number;
}

static void end_lease(Lease *self, bool release) {
    Arena *arena = self->arena;
    self->arena = NULL;
    link_remove(&self->link);
    link_remove(&self->unsent);
    if (release && !arena_is_inherited(arena)) {
        if (arena->view.member == TW_WRITER)
            tw_pool_end_loan(&arena->pool, self->number);
        else
            tw_block_release(&arena->view, self->number);
    }
    arena->leases--;
    arena_finish(arena);
    Py_DECREF(arena);
}

static void end_copy(Lease *self) {
    link_remove(&self->link);
    self->original->copies--;
    Py_CLEAR(self->original);
}

/* Replaces the block's pages by copies, in place. Other threads may be writing meanwhile:
 * a write lands in the block before its page is copied, or in the copy after. */
static bool make_own(Lease *self) {
    Mapping *mapping = &self->mapping;
    if (!self->is_private &&
        mmap(mapping->address, mapping->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
             self->arena->view.fd, (off_t)mapping->offset) == MAP_FAILED)
        return false;
    self->is_private = true;
    uint64_t page = tw_page_bytes();
    for (uint64_t at = 0; at < (uint64_t)self->bytes; at += page) {
        /* A store of the same value: a compiler may turn "or 0" into a plain load. */
        volatile _Atomic char *byte = (_Atomic char *)(mapping->address + at);
        char seen = *byte;
        atomic_compare_exchange_strong(byte, &seen, seen);
    }
    return true;
}

/* A child must not share writes with its parent, nor see a block reused. So held values become
 * ordinary private memory first, and until the fork is over, new ones are copied. */
void leases_before_fork(void) {
    forks_under_way++;
    while (leases.next != &leases) { /* ending one may run Python code that ends others */
        Link *link = leases.next;
        Lease *lease = LINK_OWNER(link, Lease);
        /* Failing that, the block stays held for good, so that it is never reused. */
        bool owned = make_own(lease);
        lease->is_private = true;
        if (lease->original)
            end_copy(lease);
        else
            end_lease(lease, owned);
    }
}

void leases_after_fork(bool in_child) {
    if (in_child)
        forks_under_way = 0;
    else if (forks_under_way)
        forks_under_way--;
}

static void Lease_dealloc(Lease *self) {
    if (self->is_private)
        mapping_drop(self->mapping);
    else
        mapping_return(self->arena, self->number, self->mapping);
    if (self->original) end_copy(self);
    if (self->arena) end_lease(self, true);
    lease_count--;
    PyObject_Free(self);
}

static PyObject *Lease_copy(Lease *self, PyObject *Py_UNUSED(none)) {
    if (!self->arena || arena_is_inherited(self->arena) || self->bytes < PRIVATE_MIN_BYTES ||
        lease_count >= MAX_LEASES || forks_under_way)
        return copy_frame(self->mapping.address, (uint64_t)self->bytes);
    Lease *copy = new_lease(self->arena, self->number, (uint64_t)self->bytes, true);
    if (!copy) return NULL;
    copy->original = (Lease *)Py_NewRef(self);
    self->copies++;
    link_insert(leases.next, &copy->link); /* first, so that a fork ends it before its original */
    return (PyObject *)copy;
}

static PyObject *Lease_backs_copies(Lease *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->copies && !self->is_private);
}

static PyMethodDef Lease_methods[] = {
    {"copy", METHOD(Lease_copy), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef Lease_properties[] = {
    {"backs_copies", (getter)Lease_backs_copies, NULL, NULL, NULL},
    {0},
};

static int Lease_getbuffer(Lease *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->mapping.address, self->bytes, 0, flags);
}

static PyBufferProcs Lease_buffer = {.bf_getbuffer = (getbufferproc)Lease_getbuffer};

PyTypeObject Lease_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Lease",
    .tp_basicsize = sizeof(Lease),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Lease_dealloc,
    .tp_as_buffer = &Lease_buffer,
    .tp_methods = Lease_methods,
    .tp_getset = Lease_properties,
};
