#define _GNU_SOURCE
#include "ring.h"

#include <sched.h>
#include <string.h>

_Static_assert(sizeof(tw_slot) == TW_SLOT_BYTES, "slots must keep to cache lines");
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics must work between processes");

static uint64_t head_bytes(uint32_t readers) {
    return tw_round_up(sizeof(tw_ring) + 2 * sizeof(uint32_t) * readers, TW_LINE);
}

static uint64_t tail_offset(uint32_t readers, uint32_t capacity) {
    return head_bytes(readers) + readers * sizeof(tw_cursor) + capacity * sizeof(tw_slot);
}

uint64_t tw_ring_bytes(const tw_ring_shape *shape) {
    return tail_offset(shape->readers, shape->capacity) + sizeof(tw_tail);
}

tw_tail *tw_ring_tail(tw_ring *ring) {
    return (tw_tail *)((char *)ring + tail_offset(ring->readers, ring->capacity));
}

void tw_ring_init(tw_ring *ring, const tw_ring_shape *shape) {
    ring->capacity = shape->capacity;
    ring->readers = shape->readers;
    for (uint32_t i = 0; i < shape->readers; i++) ring->members[i] = shape->members[i];
}

void tw_end_init(tw_end *end, tw_ring *ring, uint32_t reader) {
    tw_cursor *cursors = (tw_cursor *)((char *)ring + head_bytes(ring->readers));
    *end = (tw_end){
        .ring = ring,
        .reader_asleep = (_Atomic uint32_t *)&ring->members[ring->readers],
        .cursors = cursors,
        .slots = (tw_slot *)&cursors[ring->readers],
        .reader = reader,
    };
}

void tw_ring_shut(tw_ring *ring, uint32_t state, const char *cause) {
    tw_tail *tail = tw_ring_tail(ring);
    if (*cause && ring->state == TW_OPEN && !atomic_exchange(&tail->is_cause_taken, true)) {
        memcpy(tail->cause, cause, strnlen(cause, TW_CAUSE_BYTES));
        tail->cause_state = state;
    }
    /* At least a release: a reader that sees the ring shut also sees the last message. */
    uint32_t open = TW_OPEN;
    atomic_compare_exchange_strong(&ring->state, &open, state);
}

/* Of a ring that is shut. The writer is never more than the capacity ahead of any end. */
static uint64_t final_count(const tw_end *end) {
    _Atomic uint64_t *agreed = &tw_ring_tail(end->ring)->final_count;
    uint64_t seen = *agreed, count = end->position, most = count + end->ring->capacity;
    if (seen) return seen - 1;
    while (count < most && tw_slot_at(end, count)->sequence > count) count++;
    return atomic_compare_exchange_strong(agreed, &seen, count + 1) ? count : seen - 1;
}

bool tw_ring_accepted(const tw_end *end, uint64_t position) {
    return end->ring->state == TW_OPEN || position < final_count(end);
}

uint64_t tw_ring_floor(const tw_end *end) {
    uint32_t capacity = end->ring->capacity;
    return end->position < capacity ? 0 : end->position - capacity + 1;
}

bool tw_ring_reached(tw_end *end, uint64_t floor, tw_condition *condition) {
    if (end->slowest >= floor) return true; /* usually, so the cursors' lines stay put */
    uint64_t slowest = UINT64_MAX;
    for (uint32_t i = 0; i < end->ring->readers; i++) {
        /* Acquire: the reader's reads of the slot happen before we fill it again (R2). */
        uint64_t consumed = atomic_load_explicit(&end->cursors[i].consumed, memory_order_acquire);
        if (consumed < floor) {
            *condition = (tw_condition){.counter = &end->cursors[i].consumed,
                                        .target = floor,
                                        .asleep = &end->ring->writer_asleep,
                                        .state = &end->ring->state};
            return false;
        }
        if (consumed < slowest) slowest = consumed;
    }
    end->slowest = slowest;
    return true;
}

void tw_ring_publish(tw_end *end) {
    /* A release for the slot and its blocks (R1), and sequentially consistent so that the
     * look at the sleepers' flags cannot come first (R3). */
    atomic_store(&tw_slot_at(end, end->position)->sequence, end->position + 1);
    end->position++;
}

void tw_ring_note_cpu(tw_ring *ring) {
    int cpu = 1 + sched_getcpu();
    if (atomic_load_explicit(&ring->writer_cpu, memory_order_relaxed) != cpu)
        atomic_store_explicit(&ring->writer_cpu, cpu, memory_order_relaxed);
}

tw_slot *tw_ring_peek(const tw_end *end) {
    tw_slot *slot = tw_slot_at(end, end->position);
    /* An acquire for tw_ring_publish (R1), and sequentially consistent for R4. */
    bool has_message = slot->sequence > end->position;
    if (end->ring->state != TW_OPEN) has_message = end->position < final_count(end);
    return has_message ? slot : NULL;
}

tw_condition tw_ring_arrival(const tw_end *end, uint64_t position) {
    return (tw_condition){.counter = &tw_slot_at(end, position)->sequence,
                          .target = position + 1,
                          .asleep = &end->reader_asleep[end->reader],
                          .state = &end->ring->state};
}

bool tw_ring_consume(tw_end *end) { return tw_ring_release(end, ++end->position); }

bool tw_ring_release(tw_end *end, uint64_t count) {
    /* A release for our reads of the slot (R2), and sequentially consistent for R3. */
    atomic_store(&end->cursors[end->reader].consumed, count);
    return tw_take_sleeper(&end->ring->writer_asleep);
}
