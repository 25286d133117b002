/* What blocks.c and batches.c share. */
#ifndef TW_PY_BLOCKS_H
#define TW_PY_BLOCKS_H

#include "mailbox.h"

/* The lower goes first. `level` is the negated priority, and `ns` is since when it has waited. */
typedef struct {
    int level;
    uint64_t ns;
} Rank;

/* Of what is no step, or must run at once. */
#define FIRST_LEVEL (-32768)

static inline const Block *block_of(const BlockState *state) {
    return &state->activation->mailbox->blocks[block_number(state)];
}

/* blocks.c */
Outlook examine_ports(const BlockState *state, const Block *block, uint64_t ahead, Why *why);
int next_item(BlockState *state, const Block *block);
/* Steals `slots`. */
int run_actions(BlockState *state, int first, PyObject *first_action, PyObject *slots,
                uint64_t elsewhere_ns);
int block_serve(BlockState *state, uint64_t until_ns);
BlockState *first_unheld(Mailbox *mailbox, Link *list);

/* batches.c */
int mailbox_gather(Mailbox *mailbox);

#endif
