/* Drives tw_copy as if on machines of several sizes, with helpers that fail to start, stall in
 * mid-chunk or end, with two callers at once, and after a fork.
 * Built with small chunks, and with the linker's --wrap for the three calls below. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "copy.h"

static unsigned cores, refusals; /* a bit of `refusals` for each thread */
static size_t started, refused;
static _Atomic size_t helped;
static _Thread_local bool is_caller;

static int is_blocked(int signal) {
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    return sigismember(&mask, signal);
}

int __wrap_sched_getaffinity(pid_t pid, size_t bytes, cpu_set_t *allowed) {
    (void)pid;
    CPU_ZERO_S(bytes, allowed);
    for (unsigned core = 0; core < cores; core++) CPU_SET(core, allowed);
    return cores ? 0 : -1;
}

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
    (void)attributes; /* they name cores that may not exist */
    assert(is_blocked(SIGINT) && !is_blocked(SIGSEGV) && !is_blocked(SIGBUS));
    unsigned refuse = refusals & 1;
    refusals >>= 1;
    if (refuse) return refused++, EAGAIN;
    started++;
    return __real_pthread_create(thread, NULL, run, argument) || pthread_detach(*thread);
}

/* The caller pauses, so that helpers get chunks. Some of those then outlast its spinning. The
 * counter is relaxed, or it would order the threads and hide a race. */
void *__wrap_memcpy(void *to, const void *from, size_t bytes) {
    static _Thread_local unsigned calls;
    if (++calls % (is_caller ? 16 : 5) == 0) usleep(is_caller ? 1 : 300);
    if (!is_caller) atomic_fetch_add_explicit(&helped, 1, memory_order_relaxed);
    return memmove(to, from, bytes);
}

static void copy_and_compare(size_t bytes) {
    static _Thread_local unsigned char fill;
    char *from = malloc(bytes), *to = calloc(bytes, 1);
    fill++;
    for (size_t i = 0; i < bytes; i++) from[i] = (char)(1 + (i + fill) % 251);
    tw_copy(to, from, bytes);
    assert(!memcmp(to, from, bytes));
    assert(!is_blocked(SIGINT) && is_blocked(SIGUSR1));
    free(from);
    free(to);
}

static void *copy_many(void *unused) {
    is_caller = true;
    for (size_t i = 0; i < 100; i++) copy_and_compare(300 * CHUNK_BYTES + i);
    return unused;
}

int main(void) {
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    is_caller = true;
    const size_t chunks[] = {12, 128, 32, 33, 256};
    for (cores = 0; cores <= 5; cores++)
        for (unsigned choice = 0; choice < 3 * 8; choice++) {
            refusals = choice / 3;
            for (size_t i = 0; i < sizeof chunks / sizeof *chunks; i++)
                copy_and_compare(chunks[i] * CHUNK_BYTES + choice % 3 - 1);
            if (choice % 2) usleep(2 * LINGER_NS / 1000);
        }
    pthread_t other;
    __real_pthread_create(&other, NULL, copy_many, NULL);
    copy_many(NULL);
    pthread_join(other, NULL);
    assert(helped);

/* Neither ThreadSanitizer nor qemu lets a child of several threads start one. */
#if !defined(__SANITIZE_THREAD__) && !defined(EMULATED)
    int status;
    if (!fork()) {
        helped = 0;
        copy_many(NULL);
        _exit(!helped);
    }
    assert(wait(&status) > 0 && !status);
#endif
    printf("started %zu\nrefused %zu\n", started, refused);
    return 0;
}
