#define _GNU_SOURCE
#include "pool.h"

#include <errno.h>

#include "clock.h"

/* A message may take a block up to three classes (up to 1.75 times) too large. */
#define LOOSEST_FIT 3

/* Four classes to each doubling, so that rounding wastes under a quarter. */
static uint32_t size_class(uint64_t bytes, uint64_t *rounded) {
    uint64_t page = tw_page_bytes();
    uint64_t last = bytes ? (bytes - 1) / page : 0;
    uint32_t shift = last < 8 ? 0 : 61 - (uint32_t)__builtin_clzll(last);
    if (rounded) *rounded = (((last >> shift) + 1) << shift) * page;
    return 4 * shift + (uint32_t)(last >> shift);
}

uint64_t tw_block_bytes(uint64_t wanted) {
    uint64_t rounded;
    size_class(wanted, &rounded);
    return rounded;
}

void tw_pool_init(tw_pool *pool, tw_arena *arena) {
    *pool = (tw_pool){.arena = arena, .end = arena->header->blocks};
}

void tw_pool_discard(tw_pool *pool, uint32_t number) {
    tw_block *block = tw_block_at(pool->arena, number);
    uint32_t *list = &pool->idle[size_class(block->bytes, NULL)];
    block->idle_since = tw_now_ns();
    /* Relaxed: only the writer changes its own hold. */
    if (atomic_load_explicit(&block->holds[TW_WRITER], memory_order_relaxed)) return; /* P4 */
    block->next = *list; /* last in, first out: warm blocks stay warm, the rest expire */
    *list = number;
}

static void harvest(tw_pool *pool) {
    _Atomic uint32_t *top = &pool->arena->header->returned;
    if (!atomic_load_explicit(top, memory_order_relaxed)) return;
    /* Acquire pairs with the push in tw_block_release (P1). Taking the whole stack at once
     * leaves no room for ABA. */
    uint32_t number = atomic_exchange_explicit(top, 0, memory_order_acquire);
    while (number) {
        uint32_t next = tw_block_at(pool->arena, number)->next;
        tw_pool_discard(pool, number);
        number = next;
    }
}

static uint32_t take_idle(tw_pool *pool, uint32_t first_class, uint32_t end_class) {
    for (uint32_t i = first_class; i < end_class; i++) {
        uint32_t number = pool->idle[i];
        if (!number) continue;
        tw_block *block = tw_block_at(pool->arena, number);
        pool->idle[i] = block->next;
        block->next = 0;
        return number;
    }
    return 0;
}

uint32_t tw_pool_reuse(tw_pool *pool, uint64_t wanted) {
    harvest(pool);
    uint32_t tightest = size_class(wanted, NULL);
    return take_idle(pool, tightest, tightest + LOOSEST_FIT + 1);
}

/* So the blocks that serve one message at a time are over LOOSEST_FIT classes apart, and add up to
 * under twice the largest. A block only ever gives way to a larger one, so any repeating
 * pattern of sizes stops allocating. */
uint32_t tw_pool_outgrown(tw_pool *pool, uint64_t wanted) {
    uint32_t tightest = size_class(wanted, NULL);
    return take_idle(pool, tightest < LOOSEST_FIT ? 0 : tightest - LOOSEST_FIT, tightest);
}

static int64_t new_record(tw_pool *pool) {
    tw_header *header = pool->arena->header;
    uint32_t number = pool->spare;
    if (number) {
        pool->spare = tw_block_at(pool->arena, number)->next;
        return number;
    }
    number = header->records;
    if (number == TW_MAX_BLOCKS) return -EMLINK;
    int error = tw_arena_reserve(pool->arena->fd, header->table + number * header->record_bytes,
                                 header->record_bytes);
    if (error) return error;
    return header->records = number + 1; /* after reserving: a sweep reads up to here */
}

int64_t tw_pool_grow(tw_pool *pool, uint64_t wanted) {
    int64_t number = new_record(pool);
    if (number < 0) return number;
    tw_block *block = tw_block_at(pool->arena, (uint32_t)number);
    /* Offset first: if we die in between, a sweep sees 0 bytes, not new bytes at an old
     * offset. Both come before the pages exist, so a sweep misses none. */
    block->offset = pool->end;
    block->bytes = tw_block_bytes(wanted);
    block->next = 0;
    pool->end += block->bytes;
    return number;
}

void tw_pool_abandon(tw_pool *pool, uint32_t number) {
    /* Nobody has mapped it, so its offset may be given out again (P2). Otherwise one message
     * over the file size limit would put all later blocks over it too. */
    tw_block *block = tw_block_at(pool->arena, number);
    if (block->offset + block->bytes == pool->end) pool->end = block->offset;
    tw_pool_recycle(pool, number);
}

uint32_t tw_pool_expire(tw_pool *pool, uint64_t age_ns, uint64_t keep) {
    harvest(pool);
    uint64_t now = tw_now_ns();
    uint32_t chain = 0;
    for (uint32_t i = TW_SIZE_CLASSES; i-- > 0;) {
        for (uint32_t *link = &pool->idle[i]; *link;) {
            uint32_t number = *link;
            tw_block *block = tw_block_at(pool->arena, number);
            bool kept = block->bytes <= keep;
            if (kept) keep -= block->bytes;
            if (kept || now - block->idle_since < age_ns) {
                link = &block->next;
                continue;
            }
            *link = block->next;
            block->next = chain;
            chain = number;
        }
    }
    return chain;
}

void tw_pool_punch(const tw_arena *arena, uint32_t chain) {
    for (tw_block *block; chain; chain = block->next) {
        block = tw_block_at(arena, chain);
        tw_arena_punch(arena->fd, block->offset, block->bytes);
    }
}

void tw_pool_recycle(tw_pool *pool, uint32_t chain) {
    while (chain) {
        tw_block *block = tw_block_at(pool->arena, chain);
        uint32_t next = block->next;
        block->bytes = 0;
        block->next = pool->spare;
        pool->spare = chain;
        chain = next;
    }
}

void tw_block_share(tw_arena *arena, uint32_t number, const uint32_t *members, uint32_t count) {
    /* Relaxed: publishing the slot that names this block releases these stores too. */
    tw_block *block = tw_block_at(arena, number);
    for (uint32_t i = 0; i < count; i++)
        atomic_store_explicit(&block->holds[members[i]], TW_QUEUED, memory_order_relaxed);
    atomic_store_explicit(&block->holders, count, memory_order_relaxed);
}

bool tw_block_is_exclusive(const tw_arena *arena, uint32_t number) {
    /* Acquire: the other readers' last reads happen before our first write. */
    return atomic_load_explicit(&tw_block_at(arena, number)->holders, memory_order_acquire) == 1;
}

void tw_block_lease(tw_arena *arena, uint32_t number) {
    /* Relaxed: QUEUED protects the block as well until we depart, which releases this. */
    _Atomic uint8_t *hold = &tw_block_at(arena, number)->holds[arena->member];
    atomic_store_explicit(hold, TW_LEASED, memory_order_relaxed);
}

static void punch_unless_needed(tw_arena *arena, tw_block *block) {
    for (uint32_t member = 0; member < arena->header->members; member++) {
        /* Presence first: a member leases before it leaves, so after LEFT its hold can only
         * fall. The other order could read QUEUED, then LEFT, and miss the lease. */
        uint8_t presence = arena->header->presence[member];
        uint8_t hold = block->holds[member];
        if (hold == TW_QUEUED && presence == TW_PRESENT) return;
        if (hold == TW_LEASED && presence != TW_DEAD) return;
    }
    uint64_t bytes = block->bytes;
    if (bytes) tw_arena_punch(arena->fd, block->offset, bytes);
}

static bool writer_is_gone(const tw_arena *arena) {
    return arena->header->presence[TW_WRITER] != TW_PRESENT;
}

void tw_block_release(tw_arena *arena, uint32_t number) {
    tw_block *block = tw_block_at(arena, number);
    /* Sequentially consistent, against a departing writer: either its sweep sees our hold
     * gone, or we see it gone below (P3). */
    block->holds[arena->member] = TW_NONE;
    /* Acquire-release: the last holder gathers every reader's accesses, and its push hands
     * them on to the writer (P1). */
    if (atomic_fetch_sub_explicit(&block->holders, 1, memory_order_acq_rel) == 1) {
        _Atomic uint32_t *top = &arena->header->returned;
        uint32_t seen = atomic_load_explicit(top, memory_order_relaxed);
        do {
            block->next = seen;
        } while (!atomic_compare_exchange_weak_explicit(top, &seen, number, memory_order_release,
                                                        memory_order_relaxed));
    }
    if (writer_is_gone(arena)) punch_unless_needed(arena, block);
}

void tw_pool_lend(tw_pool *pool, uint32_t number) {
    tw_block_at(pool->arena, number)->idle_since = 0;
    tw_block_lease(pool->arena, number);
}

void tw_pool_hand_on(tw_pool *pool, uint32_t number) {
    tw_block_at(pool->arena, number)->idle_since = TW_FOREVER;
}

void tw_pool_end_loan(tw_pool *pool, uint32_t number) {
    tw_block *block = tw_block_at(pool->arena, number);
    /* Sequentially consistent, against a reader's release: one of us sees both holds gone. */
    block->holds[TW_WRITER] = TW_NONE;
    if (writer_is_gone(pool->arena))
        punch_unless_needed(pool->arena, block);
    else if (block->idle_since != TW_FOREVER)
        tw_pool_discard(pool, number);
}

void tw_arena_sweep(tw_arena *arena) {
    if (!writer_is_gone(arena)) return; /* it sweeps when it leaves */
    uint32_t records = arena->header->records;
    for (uint32_t number = 1; number <= records; number++)
        punch_unless_needed(arena, tw_block_at(arena, number));
}
