/* What the things that graphs share in an actor have been used for: its lock, and each thread that
 * runs steps. A graph's executor takes its own part away, to tell what else has held it up. */
#ifndef TW_PY_USAGE_H
#define TW_PY_USAGE_H

#include "../py/core.h"

typedef struct {
    uint64_t work_ns, wait_ns;          /* in the executors' actions that have ended */
    uint64_t other_ns, other_since_ns;  /* a lock's calls, or a thread's waits for its turn */
} Usage;

typedef struct {
    PyObject_HEAD
    Usage usage;
} ThreadUsage;

static inline uint64_t usage_other_ns(const Usage *usage, uint64_t now) {
    uint64_t since = usage->other_since_ns;
    return usage->other_ns + (since && now > since ? now - since : 0);
}

static inline void usage_begin_other(Usage *usage) {
    if (!usage->other_since_ns) usage->other_since_ns = tw_now_ns();
}

static inline void usage_end_other(Usage *usage) {
    if (usage->other_since_ns) usage->other_ns = usage_other_ns(usage, tw_now_ns());
    usage->other_since_ns = 0;
}

#endif
