/* actor_lock.c says what it is for. */
#ifndef TW_PY_ACTOR_LOCK_H
#define TW_PY_ACTOR_LOCK_H

#include "usage.h"

typedef struct {
    unsigned long owner; /* a thread, or 0 */
    unsigned long next;  /* a thread that gets it ahead of the waiters, or 0 */
    Link waiters;
} LockLevel;

typedef struct {
    PyObject_HEAD
    LockLevel outer, inner;
    PyObject *on_wait; /* called by each waiter before it sleeps */
    PyObject *state;   /* of the actor's thread, when its last call ended */
    Py_ssize_t own_graphs;
    Usage usage;
    unsigned long caller; /* the thread whose call is being timed, or 0 */
} ActorLock;

extern PyTypeObject ActorLock_Type;

/* Raises RingClosed if `*is_cancelled` becomes true while it waits. */
int actor_lock_acquire(ActorLock *lock, bool is_own_graph, const bool *is_cancelled);
void actor_lock_release(ActorLock *lock, unsigned long thread);

/* The lock that this thread must lend out while it waits for a graph, or NULL. */
ActorLock *actor_lock_to_lend(void);
void actor_lock_lend(ActorLock *lock);
int actor_lock_take_back(ActorLock *lock);
void actor_lock_forget_after_fork(void);
PyObject *lends_actor(PyObject *module, PyObject *none);
PyObject *call_lending_actor(PyObject *module, PyObject *function);

/* executor.c */
PyObject *fail_step(PyObject *module, PyObject *error);

#endif
