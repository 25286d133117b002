/* Latencies keeps how long executions took, in a histogram of fixed size.
 *
 * A wait ends when its last message was published on a ring of the driver's, and not when the
 * driver looked: the ring's writer puts the time in the slot. That writer is on the driver's host.
 *
 * Each power of two is cut into 32 buckets, so a bucket's middle is within 1/64 of all that is in it.
 */
#ifndef TW_PY_LATENCIES_H
#define TW_PY_LATENCIES_H

#include "../py/core.h"

#define BUCKET_BITS 5
#define BUCKET_COUNT ((64 - BUCKET_BITS + 1) << BUCKET_BITS)

typedef enum { OUTCOME_SUCCEEDED, OUTCOME_FAILED, OUTCOME_CANCELLED } Outcome;

typedef struct {
    PyObject_HEAD
    uint64_t sum_ns, peak_ns; /* of what is in the buckets */
    /* The rest is of all executions, whatever their outcome. The sums may wrap around. */
    uint64_t running, began_sum_ns, ended_sum_ns;
    uint64_t period_began_ns, period_ended_ns, periods_ns; /* in which any was known to be running */
    uint64_t failed, cancelled; /* an execution is in at most one of these, or in a bucket */
    uint64_t buckets[BUCKET_COUNT];
} Latencies;

static inline void note_failure(Outcome *outcome) {
    if (*outcome != OUTCOME_CANCELLED) *outcome = OUTCOME_FAILED;
}

Latencies *latencies_new(void);
void latencies_begin(Latencies *latencies, uint64_t began_ns);
/* Only one that has succeeded goes in the histogram. */
void latencies_end(Latencies *latencies, uint64_t began_ns, uint64_t ended_ns, Outcome outcome);
/* It is counted at once, since its actors may never finish it. */
void latencies_cancel(Latencies *latencies, Outcome *outcome);

/* For the driver's mailbox. */
struct Activation;
void activation_start_timing(struct Activation *activation);
void activation_time_change(struct Activation *activation);
void activation_count_cancel(struct Activation *activation);
void activation_time_first_item(struct Activation *activation, int port);

#endif
