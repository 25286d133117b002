/* A large copy is cut into chunks. Its own thread takes them from the front, and helper threads
 * from the back, so a helper that is late or never runs costs only the call that wakes it. */
#define _GNU_SOURCE
#include "copy.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "clock.h"

#ifndef CHUNK_BYTES
#define CHUNK_BYTES (64u << 10)
#endif
/* The smallest shares that are worth waking a thread for, and starting one. */
#define WAKING_BYTES (6 * CHUNK_BYTES)
#define STARTING_BYTES (64 * CHUNK_BYTES)
/* The C library copies past the cache only what is large, so the chunks of a huge copy are. */
#define MAX_CHUNKS 32
#define MAX_HELPERS 3
/* A helper ends when it has had no work for this long. */
#ifndef LINGER_NS
#define LINGER_NS 20000000u
#endif
#define SPIN_NS 30000u

typedef struct {
    pthread_t thread;
    bool is_running;
} Helper;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    Helper helpers[MAX_HELPERS];
    cpu_set_t cores;  /* where the running helpers were last sent */
    uint64_t last_ns; /* when the last shared copy ended */
    bool is_taken;
    /* These stay as they are while any chunk is unfinished. */
    char *to;
    const char *from;
    size_t bytes, chunk_bytes;
    _Atomic uint32_t unclaimed; /* the first chunk << 16 | the end */
    _Atomic uint32_t unfinished;
} Copy;

#define NO_COPY \
    {.lock = PTHREAD_MUTEX_INITIALIZER, \
     .posted = PTHREAD_COND_INITIALIZER, \
     .finished = PTHREAD_COND_INITIALIZER}

static Copy shared = NO_COPY;

static void forget_after_fork(void) { shared = (Copy)NO_COPY; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_after_fork);
}

static bool has_chunks(uint32_t range) { return range >> 16 < (range & 0xffff); }

/* Returns whether it finished the last. */
static bool copy_chunks(bool from_front) {
    for (uint32_t range; has_chunks(range = shared.unclaimed);) {
        uint32_t rest = from_front ? range + (1 << 16) : range - 1;
        if (!atomic_compare_exchange_weak(&shared.unclaimed, &range, rest)) continue;
        size_t at = (from_front ? range >> 16 : rest & 0xffff) * shared.chunk_bytes;
        size_t left = shared.bytes - at;
        if (left > shared.chunk_bytes) left = shared.chunk_bytes;
        memcpy(shared.to + at, shared.from + at, left);
        if (!--shared.unfinished) return true;
    }
    return false;
}

static void *help(void *argument) {
    for (bool is_needed = true; is_needed;) {
        bool was_last = copy_chunks(false);
        struct timespec end;
        clock_gettime(CLOCK_REALTIME, &end);
        end.tv_sec += (end.tv_nsec + LINGER_NS) / 1000000000;
        end.tv_nsec = (end.tv_nsec + LINGER_NS) % 1000000000;
        pthread_mutex_lock(&shared.lock);
        if (was_last) pthread_cond_signal(&shared.finished);
        if (!has_chunks(shared.unclaimed))
            is_needed = !pthread_cond_timedwait(&shared.posted, &shared.lock, &end);
        ((Helper *)argument)->is_running = is_needed;
        pthread_mutex_unlock(&shared.lock);
    }
    return NULL;
}

static void start(Helper *helper, const cpu_set_t *allowed) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return;
    pthread_attr_setaffinity_np(&attributes, sizeof *allowed, allowed);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    /* Signals are for the program's own threads. But a fault that is blocked skips its handler,
     * and ends the process with no traceback. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    helper->is_running = !pthread_create(&helper->thread, &attributes, help, helper);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

/* All of them, as a signal may wake any. */
static void send_helpers_to(const cpu_set_t *cores) {
    if (CPU_EQUAL(cores, &shared.cores)) return;
    shared.cores = *cores;
    for (Helper *helper = shared.helpers; helper < shared.helpers + MAX_HELPERS; helper++)
        if (helper->is_running) pthread_setaffinity_np(helper->thread, sizeof *cores, cores);
}

/* Keeps them away from our own core, where the kernel would often leave them to wait for us.
 * Returns how many there are. */
static size_t ready_helpers(size_t bytes) {
    cpu_set_t allowed;
    int cpu = sched_getcpu();
    if (cpu < 0 || sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
    CPU_CLR((size_t)cpu, &allowed);
    send_helpers_to(&allowed);
    bool is_in_a_run = tw_now_ns() - shared.last_ns < LINGER_NS;
    size_t shares = bytes / (is_in_a_run ? WAKING_BYTES : STARTING_BYTES), count = 0;
    for (size_t i = 0; i < MAX_HELPERS && i + 1 < shares && i < (size_t)CPU_COUNT(&allowed); i++) {
        Helper *helper = &shared.helpers[i];
        if (!helper->is_running) start(helper, &allowed);
        count += helper->is_running;
    }
    return count;
}

/* Returns false if another thread has the helpers. */
static bool post(char *to, const char *from, size_t bytes) {
    pthread_mutex_lock(&shared.lock);
    bool is_ours = !shared.is_taken;
    size_t helpers = 0;
    if (is_ours) {
        size_t chunk_bytes = ((bytes - 1) / CHUNK_BYTES / MAX_CHUNKS + 1) * CHUNK_BYTES;
        shared.is_taken = true;
        shared.to = to, shared.from = from, shared.bytes = bytes, shared.chunk_bytes = chunk_bytes;
        uint32_t chunks = (uint32_t)((bytes - 1) / chunk_bytes + 1);
        shared.unfinished = chunks;
        shared.unclaimed = chunks; /* last, as a helper may claim one at once */
        helpers = ready_helpers(bytes);
    }
    pthread_mutex_unlock(&shared.lock);
    while (helpers--) pthread_cond_signal(&shared.posted);
    return is_ours;
}

/* A helper that lost its core in mid-chunk might wait long for it, while ours is idle. */
static void lend_own_core(void) {
    cpu_set_t own;
    int cpu = sched_getcpu();
    if (cpu < 0) return;
    CPU_ZERO(&own);
    CPU_SET((size_t)cpu, &own);
    send_helpers_to(&own);
}

void tw_copy(char *to, const char *from, size_t bytes) {
    if (bytes < 2 * WAKING_BYTES || !post(to, from, bytes)) {
        memcpy(to, from, bytes);
        return;
    }
    uint64_t began = tw_now_ns();
    copy_chunks(true);
    /* We have copied at least a few chunks, so a helper that is running needs far less time. */
    uint64_t now = tw_now_ns(), stop = now + (now - began) / 4 + SPIN_NS;
    while (shared.unfinished && tw_now_ns() < stop) continue;
    pthread_mutex_lock(&shared.lock);
    if (shared.unfinished) lend_own_core();
    while (shared.unfinished) pthread_cond_wait(&shared.finished, &shared.lock);
    shared.is_taken = false;
    shared.last_ns = tw_now_ns();
    pthread_mutex_unlock(&shared.lock);
}
