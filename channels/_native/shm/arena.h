/* An arena is one sparse memfd with one writing member (member 0) and its readers.
 *
 *   0          +--------------------------------------+ --+
 *              | header, presence[members]            |   |
 *   directory  | offset of each ring                  |   | reserved at creation
 *              | ring 0, ring 1, ...        (ring.h)  |   |
 *   table      +--------------------------------------+ --+
 *              | block records              (pool.h)  |     reserved as it grows
 *   blocks     +--------------------------------------+ --- members map up to here
 *              | block | hole | block | block | ...   |     mapped block by block
 *              +--------------------------------------+
 *
 * Pages are reserved with fallocate before anyone touches them, so exhaustion is an error
 * code and never SIGBUS. Nothing in this folder knows about Python.
 */
#ifndef TW_ARENA_H
#define TW_ARENA_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TW_LINE 64
#define TW_WRITER 0u
#define TW_MAX_BLOCKS (1u << 20)

/* A member moves from PRESENT to one of the others, once. LEFT keeps its leases. */
enum tw_presence { TW_PRESENT, TW_LEFT, TW_DEAD };

typedef struct {
    uint64_t magic; /* includes the layout's version */
    uint32_t members, rings;
    uint64_t directory, table, record_bytes, blocks;
    alignas(TW_LINE) _Atomic uint32_t returned; /* top of the stack of released blocks */
    _Atomic uint32_t records;                   /* highest block number in use */
    alignas(TW_LINE) _Atomic uint8_t presence[];
} tw_header;

/* One member's view. */
typedef struct {
    tw_header *header;
    int fd;
    uint32_t member;
} tw_arena;

typedef struct {
    uint32_t capacity, readers;
    const uint32_t *members; /* the member behind each reader */
} tw_ring_shape;

static inline uint64_t tw_round_up(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit * unit;
}

uint64_t tw_page_bytes(void);

/* These return a negative errno on failure. */
int tw_arena_create(uint32_t members, uint32_t rings, const tw_ring_shape *shapes); /* -> fd */
int tw_arena_open(tw_arena *arena, int fd, uint32_t member); /* owns fd on success */
int tw_arena_reserve(int fd, uint64_t offset, uint64_t bytes);

void tw_arena_punch(int fd, uint64_t offset, uint64_t bytes);
void tw_arena_close(tw_arena *arena);
void tw_arena_depart(tw_arena *arena, uint32_t member, enum tw_presence how);
struct tw_ring *tw_arena_ring(const tw_arena *arena, uint32_t index);

#endif
