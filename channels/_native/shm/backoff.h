/* The waiting policy: how long a thread spins and yields before it sleeps.
 *
 * Sleeping costs tens of microseconds to undo, so it pays to stay awake through short waits.
 * It stops paying in three cases, each learned from the thread's own recent waits:
 *
 *   waits are long              the yielding time halves with each, down to nothing
 *   the core is shared          spinning only delays the peer, so go straight to yielding
 *   the neighbour is CPU-bound  a yield loses a whole time slice, whereas a sleeper is
 *                               woken ahead of it, so stop yielding for a while
 *
 * Ray's workers run at nice 15. A driver that shares a core with one yields in vain: the scheduler
 * owes it 28 times the worker's time. So a worker with brief steps that keeps finding itself there,
 * while neither sleeps, moves to another core.
 */
#ifndef TW_BACKOFF_H
#define TW_BACKOFF_H

#include <stdbool.h>
#include <stdint.h>

#define TW_SPINS 100u
#define TW_MAX_YIELD_NS 500000u
#define TW_MIN_YIELD_NS 4000u
#define TW_SWITCH_NS 1500u /* a longer yield ran someone else */
#define TW_SLICE_NS 1000000u
#define TW_MAX_SHY_NS 1000000000u
#define TW_FORGIVING_WAITS 32u
#define TW_MOVE_AFTER_RUNS 3u
#define TW_MOVE_EVERY_NS 2000000u

typedef struct {
    uint64_t yield_ns;
    uint64_t shy_ns, shy_until;
    uint32_t clean_waits; /* since a slice was last lost */
    uint32_t shared_runs; /* in a row, on the driver's core */
    uint64_t moved_at;
    bool crowded;
} tw_backoff;

#define TW_BACKOFF_INIT {.yield_ns = TW_MAX_YIELD_NS, .clean_waits = TW_FORGIVING_WAITS}

static inline unsigned tw_backoff_spins(const tw_backoff *backoff) {
    return backoff->crowded || !backoff->yield_ns ? 0 : TW_SPINS;
}

static inline uint64_t tw_backoff_yield_ns(const tw_backoff *backoff, uint64_t now) {
    return now < backoff->shy_until ? 0 : backoff->yield_ns;
}

static inline void tw_backoff_yielded(tw_backoff *backoff, uint64_t took, uint64_t now) {
    backoff->crowded = took > TW_SWITCH_NS;
    if (took < TW_SLICE_NS) return;
    /* One lost slice is noise. A run of them is a neighbour. */
    if (backoff->clean_waits >= TW_FORGIVING_WAITS)
        backoff->shy_ns = 0;
    else
        backoff->shy_ns = 4 * backoff->shy_ns + TW_SLICE_NS;
    if (backoff->shy_ns > TW_MAX_SHY_NS) backoff->shy_ns = TW_MAX_SHY_NS;
    backoff->shy_until = now + backoff->shy_ns;
    backoff->clean_waits = 0;
}

/* `slept_ns` is the length of a wait that slept, and 0 for one that did not. */
static inline void tw_backoff_ended(tw_backoff *backoff, uint64_t slept_ns) {
    if (!slept_ns && backoff->clean_waits < TW_FORGIVING_WAITS) backoff->clean_waits++;
    if (slept_ns < TW_MAX_YIELD_NS)
        backoff->yield_ns = TW_MAX_YIELD_NS;
    else
        backoff->yield_ns = backoff->yield_ns < TW_MIN_YIELD_NS ? 0 : backoff->yield_ns / 2;
}

static inline bool tw_backoff_should_move(tw_backoff *backoff, bool is_sharing, uint64_t now) {
    backoff->shared_runs = is_sharing ? backoff->shared_runs + 1 : 0;
    if (backoff->shared_runs < TW_MOVE_AFTER_RUNS || !tw_backoff_yield_ns(backoff, now) ||
        now - backoff->moved_at < TW_MOVE_EVERY_NS)
        return false;
    backoff->moved_at = now;
    return true;
}

#endif
