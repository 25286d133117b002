#define _GNU_SOURCE
#include "copy.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>

/* A share this large takes twenty times as long as starting its thread. */
#ifndef MIN_SHARE_BYTES
#define MIN_SHARE_BYTES (16u << 20)
#endif
#define MAX_THREADS 4

typedef struct {
    char *to;
    const char *from;
    size_t bytes;
    pthread_t thread;
    bool has_thread;
} Share;

static void *copy_share(void *argument) {
    Share *share = argument;
    return memcpy(share->to, share->from, share->bytes);
}

/* Away from our own core, where the kernel would often leave it to wait for us. */
static void start_helpers(Share *shares, size_t count, cpu_set_t *allowed) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return;
    int cpu = sched_getcpu();
    if (cpu >= 0) CPU_CLR((size_t)cpu, allowed);
    pthread_attr_setaffinity_np(&attributes, sizeof *allowed, allowed);
    /* Signals are for the program's own threads. But a fault that is blocked skips its handler,
     * and ends the process with no traceback. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    for (Share *share = shares; share < shares + count; share++)
        share->has_thread = !pthread_create(&share->thread, &attributes, copy_share, share);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

void tw_copy(char *to, const char *from, size_t bytes) {
    size_t count = bytes / MIN_SHARE_BYTES;
    cpu_set_t allowed;
    if (count < 2 || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < 2) {
        memcpy(to, from, bytes);
        return;
    }
    if (count > (size_t)CPU_COUNT(&allowed)) count = (size_t)CPU_COUNT(&allowed);
    if (count > MAX_THREADS) count = MAX_THREADS;
    Share shares[MAX_THREADS];
    size_t each = bytes / count / 4096 * 4096;
    for (size_t i = 0, at = 0; i < count; i++, at += each)
        shares[i] = (Share){to + at, from + at, i + 1 < count ? each : bytes - at, 0, false};
    start_helpers(shares + 1, count - 1, &allowed);
    for (size_t i = 0; i < count; i++)
        if (!shares[i].has_thread) copy_share(&shares[i]);
    for (size_t i = 0; i < count; i++)
        if (shares[i].has_thread) pthread_join(shares[i].thread, NULL);
}
