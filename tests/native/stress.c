/* One writer, a trimmer, several readers and a bystander, to run under sanitizers.
 *
 * ThreadSanitizer tracks addresses, so the threads stand in for processes and share one mapping
 * of the arena and one of all its blocks. Payloads are plain memory: only the core's own ordering
 * keeps their accesses from being races.
 *
 * Usage: stress MESSAGES SEED
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "clock.h"
#include "pool.h"
#include "ring.h"

#define READERS 3
#define CAPACITY 4
#define HELD 3
#define SPAN (1ull << 30)
#define DEADLINE_NS 60000000000ull

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))

typedef struct {
    uint32_t block;
    uint64_t bytes, pattern;
} Held;

typedef struct {
    tw_arena arena;
    tw_end end;
    tw_subscriber subscriber;
    unsigned seed;
    Held held[HELD];
    /* Counted so that the test can tell that each path was taken. */
    unsigned long sleeps, reused, trimmed, leased, scribbled;
} Party;

static uint64_t messages;
static char *file;
static int notifiers[READERS + 1];
static tw_pool pool;
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER; /* stands in for the GIL */
static bool writer_has_left;                                  /* under pool_lock */

static void fail(const char *condition, int line) {
    fprintf(stderr, "line %d: failed: %s\n", line, condition);
    _exit(1);
}

static unsigned below(Party *self, unsigned limit) { return (unsigned)rand_r(&self->seed) % limit; }

static void fill(void *payload, uint64_t bytes, uint64_t pattern) {
    for (uint64_t i = 0; i < bytes / 8; i++) ((uint64_t *)payload)[i] = pattern << 20 | (i + 1);
}

static void verify(const void *payload, uint64_t bytes, uint64_t pattern) {
    for (uint64_t i = 0; i < bytes / 8; i++)
        CHECK(((const uint64_t *)payload)[i] == (pattern << 20 | (i + 1)));
}

static char *contents(const Party *self, uint32_t block) {
    return file + tw_block_at(&self->arena, block)->offset;
}

static void await(Party *self, tw_condition condition) {
    struct pollfd room;
    tw_wait_set set = {&condition, &self->subscriber, &room, 1, 1, 0};
    uint64_t deadline = tw_now_ns() + DEADLINE_NS;
    bool sleeps = below(self, 2);
    self->sleeps += sleeps;
    (sleeps ? tw_sleep : tw_wait)(&set, deadline);
    bool was_woken = tw_now_ns() < deadline;
    CHECK(was_woken);
}

static uint32_t allocate(Party *self, uint64_t bytes) {
    pthread_mutex_lock(&pool_lock);
    uint32_t reused = tw_pool_reuse(&pool, bytes);
    uint32_t outgrown = reused ? 0 : tw_pool_outgrown(&pool, bytes);
    if (outgrown) {
        pthread_mutex_unlock(&pool_lock);
        tw_pool_punch(&self->arena, outgrown);
        pthread_mutex_lock(&pool_lock);
        tw_pool_recycle(&pool, outgrown);
    }
    int64_t number = reused ? reused : tw_pool_grow(&pool, bytes);
    CHECK(number > 0 && pool.end <= SPAN);
    pthread_mutex_unlock(&pool_lock);
    tw_block *block = tw_block_at(&self->arena, (uint32_t)number);
    if (!reused) CHECK(!tw_arena_reserve(self->arena.fd, block->offset, block->bytes));
    self->reused += reused != 0;
    return (uint32_t)number;
}

static void send_one(Party *self, uint64_t number) {
    tw_ring *ring = self->end.ring;
    tw_slot_header header = {.bytes = below(self, 2) ? below(self, TW_INLINE_BYTES + 1)
                                              : TW_INLINE_BYTES + 1 + below(self, 6000)};
    if (header.bytes > TW_INLINE_BYTES) {
        header.block = allocate(self, header.bytes);
        fill(contents(self, header.block), header.bytes, number);
    }
    tw_condition room;
    while (!tw_ring_reached(&self->end, tw_ring_floor(&self->end), &room)) await(self, room);
    tw_slot *slot = tw_slot_at(&self->end, number);
    slot->header = header;
    if (header.block)
        tw_block_share(&self->arena, header.block, ring->members, ring->readers);
    else
        fill(slot->payload, header.bytes, number);
    tw_ring_publish(&self->end);
    for (uint32_t i = 0; i < READERS; i++)
        if (tw_take_sleeper(&self->end.reader_asleep[i]))
            tw_notifier_signal(notifiers[ring->members[i]]);
}

static void *run_writer(void *party) {
    Party *self = party;
    for (uint64_t number = 0; number < messages; number++) send_one(self, number);
    tw_ring_shut(self->end.ring, TW_CLOSED, "");
    for (uint32_t member = 1; member <= READERS; member++) tw_notifier_signal(notifiers[member]);
    pthread_mutex_lock(&pool_lock);
    writer_has_left = true;
    tw_arena_depart(&self->arena, TW_WRITER, TW_LEFT);
    pthread_mutex_unlock(&pool_lock);
    tw_arena_sweep(&self->arena);
    return NULL;
}

static void *run_trimmer(void *party) {
    Party *self = party;
    pthread_mutex_lock(&pool_lock);
    while (!writer_has_left) {
        uint32_t chain = tw_pool_expire(&pool, 0, below(self, 2) * tw_page_bytes());
        self->trimmed += chain != 0;
        pthread_mutex_unlock(&pool_lock);
        tw_pool_punch(&self->arena, chain);
        usleep(1000);
        pthread_mutex_lock(&pool_lock);
        if (!writer_has_left) tw_pool_recycle(&pool, chain);
    }
    pthread_mutex_unlock(&pool_lock);
    return NULL;
}

static void let_go(Party *self, Held *held) {
    if (!held->block) return;
    verify(contents(self, held->block), held->bytes, held->pattern);
    tw_block_release(&self->arena, held->block);
    held->block = 0;
}

static void take_block(Party *self, Held taken) {
    if (below(self, 2)) {
        let_go(self, &taken);
        return;
    }
    verify(contents(self, taken.block), taken.bytes, taken.pattern);
    tw_block_lease(&self->arena, taken.block);
    self->leased++;
    if (tw_block_is_exclusive(&self->arena, taken.block)) {
        fill(contents(self, taken.block), taken.bytes, taken.pattern += messages);
        self->scribbled++;
    }
    Held *place = &self->held[below(self, HELD)];
    let_go(self, place);
    *place = taken;
}

static tw_slot *next_message(Party *self) {
    tw_slot *slot;
    while (!(slot = tw_ring_peek(&self->end))) {
        if (self->end.ring->state != TW_OPEN) return tw_ring_peek(&self->end);
        await(self, tw_ring_arrival(&self->end, self->end.position));
    }
    return slot;
}

static void *run_reader(void *party) {
    Party *self = party;
    for (tw_slot *slot; (slot = next_message(self));) {
        uint64_t number = self->end.position;
        if (slot->header.block)
            take_block(self, (Held){slot->header.block, slot->header.bytes, number});
        else
            verify(slot->payload, slot->header.bytes, number);
        if (tw_ring_consume(&self->end)) tw_notifier_signal(notifiers[TW_WRITER]);
        /* After consuming, so that the cursor's ordering does not cover for the block's. */
        if (!below(self, 4)) let_go(self, &self->held[below(self, HELD)]);
    }
    CHECK(self->end.position == messages);
    tw_arena_depart(&self->arena, self->arena.member, TW_LEFT);
    tw_arena_sweep(&self->arena);
    for (int i = 0; i < HELD; i++) let_go(self, &self->held[i]);
    return NULL;
}

/* Shares the first reader's notifier and flag, as a thread that waits for a later reply does. */
static void *run_bystander(void *party) {
    Party *self = party;
    for (uint64_t number = 0; number < messages; number += 1 + below(self, 3 * CAPACITY))
        await(self, tw_ring_arrival(&self->end, number));
    return NULL;
}

static uint64_t resident_bytes(int fd) {
    struct stat status;
    CHECK(!fstat(fd, &status));
    return 512 * (uint64_t)status.st_blocks;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    messages = strtoull(argv[1], NULL, 10);
    int fd = tw_arena_create(READERS + 1, 1,
                             &(tw_ring_shape){CAPACITY, READERS, (uint32_t[]){1, 2, 3}});
    tw_arena arena;
    CHECK(fd >= 0 && !tw_arena_open(&arena, fd, TW_WRITER));
    /* With larger pages than its host's, qemu maps nothing beyond the end of a file. */
    CHECK(!ftruncate(fd, SPAN));
    CHECK((file = mmap(NULL, SPAN, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) != MAP_FAILED);
    for (int member = 0; member <= READERS; member++)
        CHECK((notifiers[member] = eventfd(0, 0)) >= 0);
    tw_pool_init(&pool, &arena);

    struct {
        void *(*run)(void *);
        uint32_t member;
    } roles[] = {{run_writer, 0}, {run_trimmer, 0}, {run_reader, 1},
                 {run_reader, 2}, {run_reader, 3},  {run_bystander, 1}};
    enum { ROLES = sizeof roles / sizeof *roles };
    Party parties[ROLES], total = {0};
    pthread_t threads[ROLES];
    for (unsigned i = 0; i < ROLES; i++) {
        uint32_t member = roles[i].member;
        parties[i] = (Party){.arena = {arena.header, fd, member},
                             .subscriber = {notifiers[member], -1},
                             .seed = (unsigned)atoi(argv[2]) * ROLES + i};
        tw_end_init(&parties[i].end, tw_arena_ring(&arena, 0), member ? member - 1 : 0);
        CHECK(!pthread_create(&threads[i], NULL, roles[i].run, &parties[i]));
    }
    for (unsigned i = 0; i < ROLES; i++) {
        pthread_join(threads[i], NULL);
        total.sleeps += parties[i].sleeps;
        total.reused += parties[i].reused;
        total.trimmed += parties[i].trimmed;
        total.leased += parties[i].leased;
        total.scribbled += parties[i].scribbled;
    }

    /* The last to go has freed every block (P3), so there is nothing left to punch. */
    uint64_t resident = resident_bytes(fd);
    tw_arena_punch(fd, arena.header->blocks, SPAN);
    CHECK(resident_bytes(fd) == resident);
    printf("sleeps %lu\nreused %lu\ntrimmed %lu\nleased %lu\nscribbled %lu\n", total.sleeps,
           total.reused, total.trimmed, total.leased, total.scribbled);
    tw_arena_close(&arena);
    return 0;
}
