/* Checks where tw_copy's helpers may run whenever it wakes one, which can be any of them. The cores
 * are pretended. Built with helpers that never end, and with --wrap for the calls below. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "copy.h"

#define HELPERS 3

/* Sets of cores have a bit for each. */
static unsigned allowed, places[HELPERS];
static int own_core;
static pthread_t threads[HELPERS];
static size_t started, woken;
static _Atomic bool must_stall, has_stalled;
static _Thread_local bool is_caller;

static unsigned bits_of(const cpu_set_t *cores) {
    unsigned bits = 0;
    for (unsigned core = 0; core < 8; core++) bits |= CPU_ISSET(core, cores) ? 1u << core : 0;
    return bits;
}

int __wrap_sched_getcpu(void) { return own_core; }

int __wrap_sched_getaffinity(pid_t pid, size_t bytes, cpu_set_t *cores) {
    (void)pid;
    CPU_ZERO_S(bytes, cores);
    for (unsigned core = 0; core < 8; core++)
        if (allowed >> core & 1) CPU_SET(core, cores);
    return 0;
}

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
    cpu_set_t cores;
    assert(started < HELPERS && !pthread_attr_getaffinity_np(attributes, sizeof cores, &cores));
    assert(!__real_pthread_create(thread, NULL, run, argument) && !pthread_detach(*thread));
    threads[started] = *thread, places[started] = bits_of(&cores);
    return started++, 0;
}

int __wrap_pthread_setaffinity_np(pthread_t thread, size_t bytes, const cpu_set_t *cores) {
    (void)bytes;
    for (size_t i = 0; i < started; i++)
        if (pthread_equal(threads[i], thread)) places[i] = bits_of(cores);
    if (bits_of(cores) == 1u << own_core) must_stall = false;
    return 0;
}

int __real_pthread_cond_signal(pthread_cond_t *);

int __wrap_pthread_cond_signal(pthread_cond_t *condition) {
    if (is_caller) {
        woken++;
        for (size_t i = 0; i < started; i++) assert(places[i] == (allowed & ~(1u << own_core)));
    }
    return __real_pthread_cond_signal(condition);
}

/* Helpers stall until they are lent the caller's core. */
void *__wrap_memcpy(void *to, const void *from, size_t bytes) {
    if (!is_caller) has_stalled = true;
    while (bytes >= CHUNK_BYTES && must_stall && !(is_caller && has_stalled)) usleep(100);
    return memmove(to, from, bytes);
}

static void copy(size_t chunks, size_t helpers) {
    static char from[256 * CHUNK_BYTES], to[sizeof from];
    woken = 0;
    tw_copy(to, from, chunks * CHUNK_BYTES);
    assert(woken == helpers);
}

int main(int count, char **arguments) {
    assert(count == 2);
    const char *change = arguments[1];
    is_caller = true, allowed = 0xff, must_stall = !strcmp(change, "lent");
    copy(256, HELPERS);
    if (!strcmp(change, "moved")) own_core = 1;
    if (!strcmp(change, "confined")) allowed = 0x03;
    copy(12, 1);
    return 0;
}
