/* Drives tw_copy as if on machines of several sizes, with each choice of threads failing to start.
 * Built with small shares, and with the linker's --wrap for the two calls below. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "copy.h"

static unsigned cores, refusals; /* a bit of `refusals` for each thread */
static size_t started, refused;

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
    return started++, __real_pthread_create(thread, NULL, run, argument);
}

static void copy_and_compare(size_t bytes) {
    static unsigned char fill;
    char *from = malloc(bytes), *to = calloc(bytes, 1);
    fill++;
    for (size_t i = 0; i < bytes; i++) from[i] = (char)(1 + (i + fill) % 251);
    tw_copy(to, from, bytes);
    assert(!memcmp(to, from, bytes));
    assert(!is_blocked(SIGINT) && is_blocked(SIGUSR1));
    free(from);
    free(to);
}

int main(void) {
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    for (cores = 0; cores <= 5; cores++)
        for (size_t shares = 1; shares <= 5; shares++)
            for (unsigned choice = 0; choice < 3 * 8; choice++) {
                refusals = choice / 3;
                copy_and_compare(shares * MIN_SHARE_BYTES + choice % 3 - 1);
            }
    printf("started %zu\nrefused %zu\n", started, refused);
    return 0;
}
