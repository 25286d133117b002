/* The one way to wait: for any of several counters and descriptors.
 *
 * A notifier is an eventfd that is written and never read. Each sleeper listens through an epoll
 * instance of its own, edge-triggered, so one write wakes them all and none can take another's
 * wake-up. Any number of threads and event loops thus share a notifier with no lock or leader.
 * For the same reason a sleeper never clears the `asleep` flag; only whoever signals it does.
 */
#ifndef TW_WAIT_H
#define TW_WAIT_H

#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Met when the counter reaches the target, or the state is not 0. Any pointer may be NULL. */
typedef struct {
    const _Atomic uint64_t *counter;
    uint64_t target;
    _Atomic uint32_t *asleep;
    const _Atomic uint32_t *state;
} tw_condition;

typedef struct {
    int notifier;
    int epoll; /* -1 until first needed; the caller keeps or closes it */
} tw_subscriber;

typedef struct {
    tw_condition *conditions;
    tw_subscriber *subscribers;
    struct pollfd *polled; /* the descriptors to watch, then room for one entry per subscriber */
    size_t condition_count, subscriber_count, descriptor_count;
} tw_wait_set;

void tw_notifier_signal(int notifier);
int tw_notifier_subscribe(int notifier); /* -> subscription, or -1 with errno */
void tw_subscription_clear(int subscription);

/* Asks to be signalled, and returns whether a condition is met already. Subscribe first. */
bool tw_arm(const tw_wait_set *set);
/* Spins and yields, for as long as this thread's recent waits suggest, up to `deadline`. */
bool tw_linger(const tw_wait_set *set, uint64_t deadline);
/* False at the deadline, or when a signal arrives. */
bool tw_sleep(tw_wait_set *set, uint64_t deadline);
/* Linger, then sleep. */
bool tw_wait(tw_wait_set *set, uint64_t deadline);
/* After a short piece of work for a thread that was last seen on this CPU. See backoff.h. */
bool tw_should_step_aside(int cpu, uint64_t now);
void tw_step_aside(int cpu);

#endif
