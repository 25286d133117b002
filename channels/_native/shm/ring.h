/* A ring carries numbered messages from one writer to every one of its readers.
 *
 *   +-----------------------------------------------------+
 *   | capacity, readers, state, writer_asleep, writer_cpu |  rarely written, so the lines
 *   | member[readers], reader_asleep[readers]             |  stay in everyone's cache
 *   +-----------------------------------------------------+
 *   | cursor of reader 0 | cursor of reader 1 | ...       |  a cache line each
 *   +-----------------------------------------------------+
 *   | slot 0 | slot 1 | ... | slot capacity-1             |  message n is in slot n % capacity
 *   +-----------------------------------------------------+
 *   | has_writer, final_count, cause                      |  for the start and the end only
 *   +-----------------------------------------------------+
 *
 * For a reader whose cursor is n, slot n % capacity is in one of two states:
 *
 *   sequence <= n      empty, or being filled: the reader looks at nothing else in it
 *   sequence == n + 1  holds message n, and keeps it until the cursor moves
 *
 * Readers watch the slot and not a shared head, so a short message costs one cache miss.
 *
 * R1  A message is visible whole or not at all, even if the writer dies filling the slot.
 * R2  A slot is filled again only after every reader has finished with it.
 * R3  No wake-up is lost. A sleeper sets its flag, then looks at the counter; the other side
 *     moves the counter, then looks at the flag. All four accesses are sequentially
 *     consistent, so at least one of the two sees the other.
 * R4  A message that races a shut reaches every reader, or none and its writer is told. Each end
 *     looks at the state after the slot. If that is OPEN, the message came first. If not, the
 *     first end to notice counts the messages, and all the others use its count.
 */
#ifndef TW_RING_H
#define TW_RING_H

#include "arena.h"
#include "wait.h"

#define TW_SLOT_BYTES 512
#define TW_INLINE_BYTES (TW_SLOT_BYTES - 32)
#define TW_CAUSE_BYTES 480

/* OPEN moves, once, to CLOSED or to BROKEN plus the number of the member that was lost.
 * Messages already published stay readable. */
enum { TW_OPEN, TW_CLOSED, TW_BROKEN };

/* What a slot says about its payload. The ring does not interpret it. */
typedef struct {
    uint64_t bytes;
    uint32_t frames;
    uint32_t block; /* has the payload if it is over TW_INLINE_BYTES */
    uint64_t flags : 1;
    uint64_t published_ns : 63; /* on a ring that a driver reads, and else 0 */
} tw_slot_header;

typedef struct {
    _Atomic uint64_t sequence;
    tw_slot_header header;
    char payload[TW_INLINE_BYTES];
} tw_slot;

typedef struct {
    alignas(TW_LINE) _Atomic uint64_t consumed;
    _Atomic bool is_open;
} tw_cursor;

typedef struct {
    alignas(TW_LINE) _Atomic uint64_t final_count; /* 1 + the count, or 0 (R4) */
    _Atomic uint32_t cause_state;                  /* the state that `cause` explains, or 0 */
    _Atomic bool has_writer, is_cause_taken;
    char cause[TW_CAUSE_BYTES];
} tw_tail;

typedef struct tw_ring {
    uint32_t capacity, readers;
    _Atomic uint32_t state, writer_asleep;
    _Atomic int32_t writer_cpu; /* 1 + its CPU, or 0: only a hint, for tw_step_aside */
    uint32_t members[];
} tw_ring;

/* One end's private view. `position` counts the messages it has written or consumed. */
typedef struct {
    tw_ring *ring;
    _Atomic uint32_t *reader_asleep;
    tw_cursor *cursors;
    tw_slot *slots;
    uint64_t position;
    uint64_t slowest; /* writer only: no cursor is below this */
    uint32_t reader;  /* reader only */
} tw_end;

uint64_t tw_ring_bytes(const tw_ring_shape *shape);
void tw_ring_init(tw_ring *ring, const tw_ring_shape *shape);
void tw_end_init(tw_end *end, tw_ring *ring, uint32_t reader);
tw_tail *tw_ring_tail(tw_ring *ring);
/* The caller then signals every member's notifier. `cause` is text for the others, or empty. */
void tw_ring_shut(tw_ring *ring, uint32_t state, const char *cause);
/* Whether the readers get this message, which has been published (R4). */
bool tw_ring_accepted(const tw_end *end, uint64_t position);

static inline tw_slot *tw_slot_at(const tw_end *end, uint64_t position) {
    return &end->slots[position % end->ring->capacity];
}

/* Whether every cursor has reached `floor`. If not, `condition` says what to wait for. */
bool tw_ring_reached(tw_end *end, uint64_t floor, tw_condition *condition);
/* How far the readers must be for the next slot to be free. */
uint64_t tw_ring_floor(const tw_end *end);
/* Publishes the filled slot. Then signal each reader for which tw_take_sleeper is true. */
void tw_ring_publish(tw_end *end);

void tw_ring_note_cpu(tw_ring *ring);

/* The next message, or NULL. */
tw_slot *tw_ring_peek(const tw_end *end);
tw_condition tw_ring_arrival(const tw_end *end, uint64_t position);
/* Gives the slot back, and returns whether the writer must be signalled. */
bool tw_ring_consume(tw_end *end);
/* The same for the first `count` messages, for a reader whose position is ahead of its cursor. */
bool tw_ring_release(tw_end *end, uint64_t count);

/* The load keeps the line shared in the common case; the exchange signals a sleeper once. */
static inline bool tw_take_sleeper(_Atomic uint32_t *asleep) {
    return atomic_load(asleep) && atomic_exchange(asleep, 0);
}

#endif
