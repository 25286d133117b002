/* Mappings of blocks. Whoever uses one owns it, and hands it back to the arena's cache, so
 * that a reused block costs no system call and no page fault. */
#include "core.h"

#include <sys/mman.h>

/* With the limit on leases, this keeps a process under half of the kernel's 65,530. */
#define MAX_CACHED 8192
/* Less than the smallest block. */
#define PREFETCHED_BYTES 1024

static size_t cached;

static int map_block(Arena *arena, uint32_t number, int flags, Mapping *mapping) {
    tw_block *block = tw_block_at(&arena->view, number);
    *mapping = (Mapping){.offset = block->offset, .bytes = block->bytes};
    void *address = mmap(NULL, mapping->bytes, PROT_READ | PROT_WRITE, flags, arena->view.fd,
                         (off_t)mapping->offset);
    if (address != MAP_FAILED) return mapping->address = address, 0;
    PyErr_Format(PyExc_MemoryError,
                 "cannot map %llu bytes of shared memory: %s (see ulimit -v and vm.max_map_count)",
                 (unsigned long long)mapping->bytes, strerror(errno));
    return -1;
}

void mapping_drop(Mapping mapping) {
    if (mapping.address) munmap(mapping.address, mapping.bytes);
}

void mapping_prefetch(const Arena *arena, uint32_t number, uint64_t bytes) {
    const char *address = number < arena->mapping_slots ? arena->mappings[number].address : NULL;
    for (uint64_t at = 0; address && at < Py_MIN(bytes, PREFETCHED_BYTES); at += 64)
        __builtin_prefetch(address + at);
}

int mapping_take(Arena *arena, uint32_t number, Mapping *mapping) {
    if (number < arena->mapping_slots && arena->mappings[number].address) {
        *mapping = arena->mappings[number];
        arena->mappings[number].address = NULL;
        cached--;
        if (mapping->offset == tw_block_at(&arena->view, number)->offset) return 0; /* P2 */
        mapping_drop(*mapping);
    }
    return map_block(arena, number, MAP_SHARED, mapping);
}

/* Never MAP_POPULATE: on a writable private mapping it copies every page. */
int mapping_private(Arena *arena, uint32_t number, Mapping *mapping) {
    return map_block(arena, number, MAP_PRIVATE, mapping);
}

static bool make_slot(Arena *arena, uint32_t number) {
    if (number < arena->mapping_slots) return true;
    size_t slots = 2 * (size_t)number;
    Mapping *grown = PyMem_Realloc(arena->mappings, slots * sizeof *grown);
    if (!grown) return false;
    memset(grown + arena->mapping_slots, 0, (slots - arena->mapping_slots) * sizeof *grown);
    arena->mappings = grown;
    arena->mapping_slots = slots;
    return true;
}

void mapping_return(Arena *arena, uint32_t number, Mapping mapping) {
    /* Of every arena, or an idle one could keep the cache for good. Those in use come back. */
    if (cached >= MAX_CACHED) arenas_uncache_mappings();
    if (arena->left || !make_slot(arena, number) || arena->mappings[number].address) {
        mapping_drop(mapping);
        return;
    }
    arena->mappings[number] = mapping;
    cached++;
}

void mappings_clear(Arena *arena) {
    for (size_t i = 0; i < arena->mapping_slots; i++) {
        cached -= arena->mappings[i].address != NULL;
        mapping_drop(arena->mappings[i]);
    }
    PyMem_Free(arena->mappings);
    arena->mappings = NULL;
    arena->mapping_slots = 0;
}
