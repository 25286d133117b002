/* Blocks hold what does not fit in a ring slot. They are numbered from 1; 0 means none.
 *
 *            reuse / grow           share            last release
 *   spare  --------------> writing -------> shared --------------> returned
 *     ^                     |   ^                                     |
 *     |             discard v   | reuse                               | harvest
 *     +-- trim, outgrown -- idle  <-----------------------------------+
 *
 * While a block is shared, each reader's hold goes QUEUED -> (LEASED ->) NONE.
 *
 * P1  The writer touches a block again only after every reader has released it.
 * P2  A file offset is given out once, so an offset names a block's incarnation, and a stale
 *     mapping can never show another block.
 * P3  Holds live in the arena. Once the writer is gone, any member can free the blocks that
 *     no living member needs.
 * P4  A block that the writer has lent to its own process is not reused or freed until the loan
 *     ends, whether or not it has been sent. The writer's hold says so; `holders` leaves it out.
 */
#ifndef TW_POOL_H
#define TW_POOL_H

#include "arena.h"

#define TW_SIZE_CLASSES 256

enum tw_hold { TW_NONE, TW_QUEUED, TW_LEASED };

typedef struct {
    _Atomic uint64_t offset, bytes; /* bytes is 0 while the record is spare */
    uint64_t idle_since;            /* the writer's alone; TW_FOREVER while a loan is handed on */
    _Atomic uint32_t holders;
    uint32_t next; /* link in the one list that has the block */
    _Atomic uint8_t holds[];
} tw_block;

/* The writer's private state. Calls on one pool must not overlap. */
typedef struct {
    tw_arena *arena;
    uint64_t end;
    uint32_t spare;
    uint32_t idle[TW_SIZE_CLASSES];
} tw_pool;

static inline tw_block *tw_block_at(const tw_arena *arena, uint32_t number) {
    tw_header *header = arena->header;
    return (tw_block *)((char *)header + header->table + (number - 1) * header->record_bytes);
}

uint64_t tw_block_bytes(uint64_t wanted);

void tw_pool_init(tw_pool *pool, tw_arena *arena);
/* An idle block that fits, or 0. */
uint32_t tw_pool_reuse(tw_pool *pool, uint64_t wanted);
/* After `reuse` has found nothing: a chain of at most one idle block that is slightly too small.
 * The new block will fit its messages too, so the caller punches and recycles it. */
uint32_t tw_pool_outgrown(tw_pool *pool, uint64_t wanted);
/* A new block, or a negative errno. The caller reserves its pages, which is slow. */
int64_t tw_pool_grow(tw_pool *pool, uint64_t wanted);
/* Takes back a new block whose pages could not be reserved, once it is punched. */
void tw_pool_abandon(tw_pool *pool, uint32_t number);
/* Takes back a block that was never shared. */
void tw_pool_discard(tw_pool *pool, uint32_t number);
/* Lends a block that was just allocated. Once handed on, it is also discarded or shared as ever. */
void tw_pool_lend(tw_pool *pool, uint32_t number);
void tw_pool_hand_on(tw_pool *pool, uint32_t number);
void tw_pool_end_loan(tw_pool *pool, uint32_t number);
/* Trimming has three steps so that the slow one, punch, may overlap other calls. Expire
 * returns a chain of the blocks idle for `age_ns`, sparing up to `keep` bytes of them. */
uint32_t tw_pool_expire(tw_pool *pool, uint64_t age_ns, uint64_t keep);
void tw_pool_punch(const tw_arena *arena, uint32_t chain);
void tw_pool_recycle(tw_pool *pool, uint32_t chain);

void tw_block_share(tw_arena *arena, uint32_t number, const uint32_t *members, uint32_t count);
/* Whether the caller is the only holder left, and so may write to the block. */
bool tw_block_is_exclusive(const tw_arena *arena, uint32_t number);
void tw_block_lease(tw_arena *arena, uint32_t number);
void tw_block_release(tw_arena *arena, uint32_t number);
void tw_arena_sweep(tw_arena *arena);

#endif
