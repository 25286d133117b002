#define _GNU_SOURCE
#include "arena.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pool.h"
#include "ring.h"

#define MAGIC 0x7477617265610001ull
#define RESERVE_STEP (32ull << 20)

uint64_t tw_page_bytes(void) { return (uint64_t)getpagesize(); }

int tw_arena_reserve(int fd, uint64_t offset, uint64_t bytes) {
    /* In steps: a signal undoes a whole call, so one large call might never finish. */
    for (uint64_t done = 0; done < bytes;) {
        uint64_t step = bytes - done < RESERVE_STEP ? bytes - done : RESERVE_STEP;
        if (fallocate(fd, 0, (off_t)(offset + done), (off_t)step) == 0)
            done += step;
        else if (errno != EINTR)
            return -errno;
    }
    return 0;
}

void tw_arena_punch(int fd, uint64_t offset, uint64_t bytes) {
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    while (fallocate(fd, mode, (off_t)offset, (off_t)bytes) != 0 && errno == EINTR) {
    }
}

static int lay_out(int fd, uint32_t members, uint32_t rings, const tw_ring_shape *shapes) {
    uint64_t directory = tw_round_up(sizeof(tw_header) + members, TW_LINE);
    uint64_t first_ring = tw_round_up(directory + rings * sizeof(uint64_t), TW_LINE);
    uint64_t table = first_ring;
    for (uint32_t i = 0; i < rings; i++) table += tw_ring_bytes(&shapes[i]);
    table = tw_round_up(table, tw_page_bytes());
    uint64_t record_bytes = tw_round_up(sizeof(tw_block) + members, TW_LINE);
    uint64_t blocks = table + record_bytes * TW_MAX_BLOCKS;

    if (ftruncate(fd, (off_t)blocks) != 0) return -errno;
    int error = tw_arena_reserve(fd, 0, table);
    if (error) return error;
    char *base = mmap(NULL, table, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) return -errno;

    tw_header *header = (tw_header *)base;
    header->magic = MAGIC;
    header->members = members;
    header->rings = rings;
    header->directory = directory;
    header->table = table;
    header->record_bytes = record_bytes;
    header->blocks = blocks;
    uint64_t offset = first_ring;
    for (uint32_t i = 0; i < rings; i++) {
        ((uint64_t *)(base + directory))[i] = offset;
        tw_ring_init((tw_ring *)(base + offset), &shapes[i]);
        offset += tw_ring_bytes(&shapes[i]);
    }
    munmap(base, table);
    return 0;
}

int tw_arena_create(uint32_t members, uint32_t rings, const tw_ring_shape *shapes) {
    int fd = memfd_create("tensorwire", MFD_CLOEXEC);
    if (fd < 0) return -errno;
    int error = lay_out(fd, members, rings, shapes);
    if (error) close(fd);
    return error ? error : fd;
}

int tw_arena_open(tw_arena *arena, int fd, uint32_t member) {
    tw_header header;
    if (pread(fd, &header, sizeof header, 0) != (ssize_t)sizeof header || header.magic != MAGIC)
        return -EPROTO;
    if (member >= header.members) return -EINVAL;
    void *base = mmap(NULL, header.blocks, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) return -errno;
    /* A core dump would otherwise fault in the whole sparse table. */
    madvise(base, header.blocks, MADV_DONTDUMP);
    *arena = (tw_arena){.header = base, .fd = fd, .member = member};
    return 0;
}

void tw_arena_close(tw_arena *arena) {
    if (!arena->header) return;
    munmap(arena->header, arena->header->blocks);
    close(arena->fd);
    arena->header = NULL;
    arena->fd = -1;
}

void tw_arena_depart(tw_arena *arena, uint32_t member, enum tw_presence how) {
    /* Sequentially consistent, like the loads in a sweep: of two members that depart at
     * once, at least one sees both gone and frees what they shared. */
    uint8_t present = TW_PRESENT;
    atomic_compare_exchange_strong(&arena->header->presence[member], &present, (uint8_t)how);
}

tw_ring *tw_arena_ring(const tw_arena *arena, uint32_t index) {
    char *base = (char *)arena->header;
    return (tw_ring *)(base + ((uint64_t *)(base + arena->header->directory))[index]);
}
