/* How actors agree to enter a communicator, with three parties and three groups that overlap.
 *
 * Members vote to the group's first party when they have their inputs. It sends RESERVE down the
 * parties, in one global order. Each takes its one reservation, first come first served, and passes
 * the message on; one that is cancelled passes on a refusal. The last sends GO to all. Entering
 * blocks a party until all members have entered. One group may be cancelled, which each of its
 * members learns at a time of its own.
 *
 *   a deadlock                            an invalid end state
 *   some members run and others skip      fails an assertion in `decide`
 *
 * The environment chooses the groups, and can remove a rule; test_dataflow_models.py tries each.
 */
#define PARTIES 3
#define GROUPS 3
#define NONE 9

bool is_triangle;
bool no_vote, no_common_order, no_single_reservation, no_refusal, no_entry_once_cancelled;

mtype = { VOTE, RESERVE, GO, RAN, SKIPPED };
chan link[PARTIES * PARTIES] = [2 * GROUPS] of { mtype, byte, bool };
chan waiting[PARTIES] = [GROUPS] of { byte };

/* Bit p of a set is party p. */
byte members[GROUPS], voted[GROUPS], votes[GROUPS], reserved[GROUPS], entered[GROUPS];
byte settled[GROUPS], to_be_told, doomed;
mtype outcome[GROUPS];

#define IN(set, p) (((set) >> (p)) & 1)
#define LOWEST(set) ((set) & 1 -> 0 : ((set) & 2 -> 1 : ((set) & 4 -> 2 : NONE)))
#define HIGHEST(set) ((set) & 4 -> 2 : ((set) & 2 -> 1 : ((set) & 1 -> 0 : NONE)))
#define IS_REVERSED(g) (no_common_order && g == 0)
#define FIRST(g) (IS_REVERSED(g) -> HIGHEST(members[g]) : LOWEST(members[g]))
#define NEXT(g) (IS_REVERSED(g) -> HIGHEST(members[g] & ((1 << me) - 1)) \
                                 : LOWEST(members[g] & ~((2 << me) - 1)))
#define IS_CANCELLED(g) (g == doomed && !IN(to_be_told, me))
#define IS_FREE (no_single_reservation || !IN(reserved[0] | reserved[1] | reserved[2], me))
/* Outside the triangle, the last party's input for group 2 is its result of group 1. */
#define HAS_INPUTS(g) (is_triangle || g != 2 || me != 2 || IN(settled[1], me))
#define CAN_VOTE(g) (IN(members[g] & ~voted[g], me) && !IS_CANCELLED(g) && (no_vote || HAS_INPUTS(g)))

inline send(to, kind, g, flag) { link[me * PARTIES + to] ! kind, g, flag }

inline decide(g, how) {
    assert(outcome[g] == 0 || outcome[g] == how);
    assert(how == RAN || g == doomed);
    outcome[g] = how
}

inline settle(g) { settled[g] = settled[g] | 1 << me }

inline vote(g) {
    voted[g] = voted[g] | 1 << me;
    peer = FIRST(g);
    send(peer, VOTE, g, true);
    peer = 0
}

inline pass_on(g, flag) {
    peer = NEXT(g);
    if
    :: peer != NONE -> send(peer, RESERVE, g, flag)
    :: else ->
        for (peer : 0 .. PARTIES - 1) {
            if
            :: IN(members[g], peer) -> send(peer, GO, g, flag)
            :: else
            fi
        }
    fi;
    peer = 0
}

inline receive(from) {
    link[from * PARTIES + me] ? message, group, runs;
    if
    :: message == VOTE ->
        votes[group] = votes[group] | 1 << from;
        if
        :: votes[group] == members[group] -> waiting[me] ! group
        :: else
        fi
    :: message == RESERVE && runs -> waiting[me] ! group
    :: message == RESERVE && !runs -> pass_on(group, false)
    :: message == GO ->
        if
        :: runs && !(no_entry_once_cancelled && IS_CANCELLED(group)) ->
            HAS_INPUTS(group);
            decide(group, RAN);
            entered[group] = entered[group] | 1 << me;
            entered[group] == members[group]
        :: else -> decide(group, SKIPPED)
        fi;
        settle(group);
        reserved[group] = reserved[group] & ~(1 << me)
    fi;
    message = 0; group = 0; runs = false
}

proctype party(byte me) {
    mtype message;
    byte group, peer;
    bool runs;
end:
    do
    :: atomic { CAN_VOTE(0) -> vote(0) }
    :: atomic { CAN_VOTE(1) -> vote(1) }
    :: atomic { CAN_VOTE(2) -> vote(2) }
    :: atomic { receive(0) }
    :: atomic { receive(1) }
    :: atomic { receive(2) }
    :: atomic {
        IS_FREE && len(waiting[me]) > 0 -> waiting[me] ? group;
        if
        :: !IS_CANCELLED(group) -> reserved[group] = reserved[group] | 1 << me; pass_on(group, true)
        :: IS_CANCELLED(group) && !no_refusal -> pass_on(group, false)
        :: else
        fi;
        group = 0
    }
    :: atomic {
        IN(to_be_told, me) -> to_be_told = to_be_told & ~(1 << me);
        if
        :: !IN(reserved[doomed] | settled[doomed], me) -> decide(doomed, SKIPPED); settle(doomed)
        :: else
        fi
    }
    od
}

init {
    atomic {
        c_code {
            now.is_triangle = getenv("TRIANGLE") != 0;
            now.no_vote = getenv("NO_VOTE") != 0;
            now.no_common_order = getenv("NO_COMMON_ORDER") != 0;
            now.no_single_reservation = getenv("NO_SINGLE_RESERVATION") != 0;
            now.no_refusal = getenv("NO_REFUSAL") != 0;
            now.no_entry_once_cancelled = getenv("NO_ENTRY_ONCE_CANCELLED") != 0;
        };
        members[0] = 3; members[1] = (is_triangle -> 5 : 7); members[2] = 6;
        if :: doomed = 0 :: doomed = 1 :: doomed = 2 fi;
        to_be_told = members[doomed];
        run party(0); run party(1); run party(2)
    };
    /* Once nothing can move, every member must have run or skipped every group. */
    timeout;
    settled[0] == members[0] && settled[1] == members[1] && settled[2] == members[2]
}
