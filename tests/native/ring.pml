/* The protocol of ring.c, pool.c and wait.c: publishing, leases, wake-ups and the final sweep.
 *
 * Memory is sequentially consistent; whether the C asks for enough ordering is for stress.c to
 * check. Nobody dies. Sleeping, blocks and sweeps can each be left out, to afford more of the rest.
 *
 *   a lost wake-up                        ends with a process blocked: an invalid end state
 *   early reuse of a slot or block        fails an assertion on what a reader finds in it
 *   a block that outlives its holders     fails the assertion of the last member to finish
 *
 * The switches with no default break the protocol on purpose; test_model.py tries each.
 */
#ifndef MESSAGES
#define MESSAGES 3
#endif
#ifndef READERS
#define READERS 2
#endif
#ifndef CAPACITY
#define CAPACITY 2
#endif
#ifndef BYSTANDERS /* more sleepers on the first reader's notifier and flag */
#define BYSTANDERS 1
#endif
#ifndef SLEEPS /* whether a wait uses flags and notifiers, or just blocks */
#define SLEEPS 1
#endif
#ifndef BLOCKS /* whether each message has a block */
#define BLOCKS 1
#endif
#ifndef SWEEPS /* whether members leave at the end, and free blocks */
#define SWEEPS 1
#endif

/* Member 0 writes. Each member is a sleeper, and the bystanders follow. Blocks count from 1. */
#define MEMBERS (READERS + 1)
#define SLEEPERS (MEMBERS + BYSTANDERS)
#define MEMBER_OF(sleeper) ((sleeper) < MEMBERS -> (sleeper) : 1)
#define SLOT(n) ((n) % CAPACITY)
#define HOLD(block, member) holds[(block) * MEMBERS + (member)]

#define NONE 0
#define QUEUED 1
#define LEASED 2
#define PUNCHED 0
#define SCRIBBLED 100

byte sequence[CAPACITY], slot_block[CAPACITY], slot_number[CAPACITY];
byte cursor[MEMBERS];
bit asleep[MEMBERS];
bit edge[SLEEPERS]; /* what each sleeper's own epoll instance has pending */

byte records, contents[MESSAGES + 1], holders[MESSAGES + 1], holds[(MESSAGES + 1) * MEMBERS];
byte returned; /* a set of blocks */
bit departed[MEMBERS];
byte finished;
hidden byte each;

inline wake(member) {
    if
    :: SLEEPS && asleep[member] ->
        /* Only one of several callers wins the exchange. */
        if
        :: atomic { asleep[member] -> asleep[member] = 0 }
            d_step {
                for (each : 0 .. SLEEPERS - 1) {
                    edge[each] = edge[each] || MEMBER_OF(each) == member
                }
                skip
            }
        :: !asleep[member]
        fi
    :: else
    fi
}

inline sleep(sleeper) {
#ifdef SHARED_SUBSCRIPTION
    atomic { edge[MEMBER_OF(sleeper)] -> edge[MEMBER_OF(sleeper)] = 0 }
#else
    atomic { edge[sleeper] -> edge[sleeper] = 0 }
#endif
}

inline await(sleeper, condition) {
#if !SLEEPS
    condition
#else
    do
    :: condition -> break
    :: else ->
        asleep[MEMBER_OF(sleeper)] = 1;
#ifdef CHECK_BEFORE_ARM
        sleep(sleeper);
#else
        if
        :: condition
        :: else -> sleep(sleeper)
        fi;
#endif
#ifdef SLEEPER_CLEARS_FLAG
        asleep[MEMBER_OF(sleeper)] = 0;
#endif
    od
#endif
}

inline punch_unless_needed(block) {
    other = 1;
    do
    :: other == MEMBERS -> contents[block] = PUNCHED; break
    :: else ->
#ifdef HOLD_BEFORE_PRESENCE
        hold = HOLD(block, other);
        gone = departed[other];
#else
        gone = departed[other];
        hold = HOLD(block, other);
#endif
        if
        :: atomic { hold == LEASED || (hold == QUEUED && !gone) -> hold = 0; gone = 0 }; break
        :: atomic { else -> hold = 0; gone = 0; other++ }
        fi
    od;
    other = 0
}

inline leave(member) {
#if SWEEPS
    departed[member] = 1;
    if
    :: departed[0] -> for (i : 1 .. records) { punch_unless_needed(i) }; i = 0
    :: else
    fi
#else
    skip
#endif
}

inline finish() {
    d_step {
        finished++;
        for (each : 1 .. MESSAGES) {
            assert(!SWEEPS || finished < MEMBERS || contents[each] == PUNCHED)
        }
        skip
    }
}

inline fill_slot() {
    slot_number[SLOT(n)] = n + 1;
#if BLOCKS
    d_step {
        slot_block[SLOT(n)] = block;
        for (each : 1 .. READERS) { HOLD(block, each) = QUEUED };
        holders[block] = READERS;
        block = 0
    }
#endif
}

active proctype writer() {
    byte n, i, block, idle, other, hold;
    bit gone;
    for (n : 0 .. MESSAGES - 1) {
#if BLOCKS
        d_step { /* harvest, then reuse or grow */
            idle = idle | returned;
            returned = 0;
            block = 1;
            do
            :: block <= records && !(idle & 1 << block) -> block++
            :: else -> break
            od;
            idle = idle & ~(1 << block);
            records = (block > records -> block : records)
        }
        contents[block] = n + 1;
#endif
#ifdef IGNORE_LAST_READER
        for (i : 1 .. READERS - 1) { await(0, cursor[i] + CAPACITY > n) };
#else
        for (i : 1 .. READERS) { await(0, cursor[i] + CAPACITY > n) };
#endif
#if defined(PUBLISH_BEFORE_FILL)
        sequence[SLOT(n)] = n + 1;
        fill_slot();
        for (i : 1 .. READERS) { wake(i) };
#elif defined(WAKE_BEFORE_PUBLISH) /* what a mere release store would allow */
        fill_slot();
        for (i : 1 .. READERS) { wake(i) };
        sequence[SLOT(n)] = n + 1;
#else
        fill_slot();
        sequence[SLOT(n)] = n + 1;
        for (i : 1 .. READERS) { wake(i) };
#endif
    }
    leave(0);
    finish()
}

inline release(block) {
    HOLD(block, me) = NONE;
    if
    :: atomic { holders[block] == 1 -> holders[block] = 0 }; returned = returned | 1 << block
    :: atomic { holders[block] != 1 -> holders[block]-- }
    fi;
#if SWEEPS && !defined(NO_PUNCH_AT_RELEASE)
    if
    :: departed[0] -> punch_unless_needed(block)
    :: else
    fi
#endif
}

inline end_lease() {
    if
    :: held ->
        assert(contents[held] == expected);
        release(held);
        d_step { held = 0; expected = 0 }
    :: else
    fi
}

inline take_block() {
    if
    :: true -> /* copy it */
#ifdef RELEASE_BEFORE_READ
        release(block);
        assert(contents[block] == n + 1)
#else
        assert(contents[block] == n + 1);
        release(block)
#endif
    :: true -> /* lease it, in place of the value held so far */
        end_lease();
        d_step { HOLD(block, me) = LEASED; held = block; expected = n + 1 }
        if
#ifdef WRITE_WHILE_SHARED
        :: true ->
#else
        :: holders[block] == 1 ->
#endif
            d_step { expected = SCRIBBLED; contents[block] = SCRIBBLED }
        :: else
        fi
    fi
}

active [READERS] proctype reader() {
    byte me = _pid, n, i, block, held, expected, other, hold;
    bit gone;
    for (n : 0 .. MESSAGES - 1) {
        await(me, sequence[SLOT(n)] > n);
#ifdef CONSUME_BEFORE_READ
        cursor[me] = n + 1;
#endif
        atomic { assert(slot_number[SLOT(n)] == n + 1); block = slot_block[SLOT(n)] }
#if BLOCKS
        assert(block);
        take_block();
#endif
        d_step { cursor[me] = n + 1; block = 0 }
        wake(0)
    }
    leave(me);
    end_lease();
    finish()
}

#if BYSTANDERS
active [BYSTANDERS] proctype bystander() {
    byte n;
    select (n : 0 .. MESSAGES - 1);
    await(_pid, sequence[SLOT(n)] > n);
    n = 0
}
#endif
