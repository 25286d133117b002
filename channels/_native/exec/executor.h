/* What a Mailbox needs of an Executor, to run a few of its actions at a time. */
#ifndef TW_PY_EXECUTOR_H
#define TW_PY_EXECUTOR_H

#include "actor_lock.h"

/* A step may run no Python code, and only that passes the GIL to a thread that waits for it. So
 * a serving loop returns after so many runs, or after one that is not short. */
#define RUNS_PER_CALL 32
#define SHORT_RUN_NS 200000u

/* Takes the actor's lock, if it has one. Returns whether that had to wait, or -1. */
int executor_enter(Executor *executor, Py_ssize_t action, uint64_t execution, uint64_t item);
/* Between the two. It counts an action that has been suspended only once it is resumed, with the
 * time that it took elsewhere. */
int executor_perform(Executor *executor, Py_ssize_t action, PyObject *call, PyObject *slots);
void executor_count(Executor *executor, Py_ssize_t action, uint64_t elsewhere_ns, bool is_done);
/* The actions that follow are for this item. */
void executor_move(Executor *executor, uint64_t execution, uint64_t item);
/* Returns when the last action ended. */
uint64_t executor_leave(Executor *executor);
void executor_note_progress(Executor *executor);
void executor_note_finished(Executor *executor);
Py_ssize_t executor_action_count(const Executor *executor);

#endif
