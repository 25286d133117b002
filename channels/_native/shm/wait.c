#define _GNU_SOURCE
#include "wait.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "clock.h"
#include "backoff.h"

static _Thread_local tw_backoff backoff = TW_BACKOFF_INIT;

void tw_notifier_signal(int notifier) { eventfd_write(notifier, 1); }

int tw_notifier_subscribe(int notifier) {
    int subscription = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event edge = {.events = EPOLLIN | EPOLLET};
    if (subscription < 0 || epoll_ctl(subscription, EPOLL_CTL_ADD, notifier, &edge) == 0)
        return subscription;
    int error = errno;
    close(subscription);
    errno = error;
    return -1;
}

void tw_subscription_clear(int subscription) {
    struct epoll_event event;
    epoll_wait(subscription, &event, 1, 0);
}

static bool any_met(const tw_wait_set *set) {
    for (size_t i = 0; i < set->condition_count; i++) {
        const tw_condition *condition = &set->conditions[i];
        /* Sequentially consistent, to stay behind the stores in tw_arm (R3). */
        if (condition->counter && atomic_load(condition->counter) >= condition->target) return true;
        if (condition->state && atomic_load(condition->state)) return true;
    }
    return false;
}

static bool any_ready(const tw_wait_set *set) {
    return any_met(set) ||
           (set->descriptor_count && poll(set->polled, set->descriptor_count, 0) > 0);
}

bool tw_arm(const tw_wait_set *set) {
    for (size_t i = 0; i < set->condition_count; i++)
        if (set->conditions[i].asleep) atomic_store(set->conditions[i].asleep, 1);
    return any_met(set);
}

static inline void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool linger_from(const tw_wait_set *set, uint64_t now, uint64_t deadline) {
    for (unsigned spins = tw_backoff_spins(&backoff); spins; spins--) {
        if (any_met(set)) return true;
        relax();
    }
    uint64_t stop = now + tw_backoff_yield_ns(&backoff, now);
    if (stop > deadline) stop = deadline;
    for (now = tw_now_ns(); !any_ready(set);) {
        if (now >= stop) return false;
        sched_yield();
        uint64_t before = now;
        now = tw_now_ns();
        tw_backoff_yielded(&backoff, now - before, now);
    }
    return true;
}

bool tw_linger(const tw_wait_set *set, uint64_t deadline) {
    return linger_from(set, tw_now_ns(), deadline);
}

/* Blocks once. Returns 1 if a descriptor is ready, -1 on a signal, and otherwise 0. */
static int block(tw_wait_set *set, int timeout_ms) {
    if (set->subscriber_count == 1 && !set->descriptor_count && set->subscribers[0].epoll >= 0) {
        struct epoll_event event;
        return epoll_wait(set->subscribers[0].epoll, &event, 1, timeout_ms) < 0 ? -1 : 0;
    }
    struct pollfd *subscriptions = set->polled + set->descriptor_count;
    for (size_t i = 0; i < set->subscriber_count; i++)
        subscriptions[i] = (struct pollfd){.fd = set->subscribers[i].epoll, .events = POLLIN};
    if (poll(set->polled, set->descriptor_count + set->subscriber_count, timeout_ms) < 0) return -1;
    for (size_t i = 0; i < set->subscriber_count; i++)
        if (subscriptions[i].revents) tw_subscription_clear(subscriptions[i].fd);
    for (size_t i = 0; i < set->descriptor_count; i++)
        if (set->polled[i].revents) return 1;
    return 0;
}

bool tw_sleep(tw_wait_set *set, uint64_t deadline) {
    uint64_t longest_ms = INT_MAX;
    for (size_t i = 0; i < set->subscriber_count; i++) {
        tw_subscriber *subscriber = &set->subscribers[i];
        if (subscriber->epoll < 0) subscriber->epoll = tw_notifier_subscribe(subscriber->notifier);
        if (subscriber->epoll < 0) longest_ms = 1; /* out of descriptors: poll, rather than fail */
    }
    while (!tw_arm(set)) {
        uint64_t now = tw_now_ns();
        if (now >= deadline) return false;
        uint64_t left_ms = (deadline - now - 1) / 1000000 + 1;
        int woken = block(set, (int)(left_ms < longest_ms ? left_ms : longest_ms));
        if (woken) return woken > 0;
        if (any_met(set)) break; /* without arming again, which would cost the peer a system call */
    }
    return true;
}

bool tw_wait(tw_wait_set *set, uint64_t deadline) {
    uint64_t start = tw_now_ns();
    if (linger_from(set, start, deadline)) {
        tw_backoff_ended(&backoff, 0);
        return true;
    }
    bool ready = tw_sleep(set, deadline);
    tw_backoff_ended(&backoff, ready ? tw_now_ns() - start : TW_FOREVER);
    return ready;
}

bool tw_should_step_aside(int cpu, uint64_t now) {
    return tw_backoff_should_move(&backoff, cpu >= 0 && cpu == sched_getcpu(), now);
}

void tw_step_aside(int cpu) {
    cpu_set_t allowed, mask;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    mask = allowed;
    CPU_CLR((size_t)cpu, &mask);
    /* Narrowing the mask moves the thread at once, and widening it again does not move it back. */
    if (!CPU_COUNT(&mask) || sched_setaffinity(0, sizeof mask, &mask)) return;
    /* The kernel remembers what was asked for. A thread that was free must follow its cpuset. */
    memset(&mask, 0xff, sizeof mask);
    if (sched_setaffinity(0, sizeof mask, &mask) || sched_getaffinity(0, sizeof mask, &mask) ||
        !CPU_EQUAL(&mask, &allowed))
        sched_setaffinity(0, sizeof allowed, &allowed);
}
