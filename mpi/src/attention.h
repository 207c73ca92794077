/* What both forms of sharded attention share: checking and placing the problem (problem.c), and
 * folding blocks of keys into a running f32 result (fold.c). */
#ifndef HALFTILE_MPI_ATTENTION_H
#define HALFTILE_MPI_ATTENTION_H

#include "group.h"

enum {
    HEAD_AXIS = -3,
    TOKEN_AXIS = -2,
    CHANNEL_AXIS = -1
};

/* A result of ht_attention, in f32. */
typedef struct partial {
    ht_tensor out, lse;
} partial;

typedef struct problem {
    ht_mpi_group *group;
    const ht_tensor *out, *q, *k, *v;
    ht_attention_options options;
    placement queries, keys;

    /* For each batch entry: the first query's position and the valid keys, in the whole sequence
     * and then as seen from the block in hand. */
    int64_t batch;
    int64_t *offsets, *lengths, *block_offsets, *block_lengths;
    int64_t least_offset, greatest_offset;

    partial total;
    float *part; /* room for one tile of one slice of the heads */
    ht_attention_report report;
    MPI_Request transfers[2]; /* to keep moving while a block is folded */
} problem;

/* Collective. Checks the arguments, of which `p` holds the tensors, and agrees on them. What only
 * the whole sequence shows to be wrong is noted for the next agreement. */
ht_status ht_mpi_pose(problem *p, const ht_attention_options *options);

/* Makes the total that of no keys at all: zero, with the sinks if `with_sinks`. */
void ht_mpi_start_total(problem *p, bool with_sinks);
/* `position` is that of the block's first key in the whole sequence. */
void ht_mpi_fold(problem *p, const ht_tensor *k, const ht_tensor *v, int64_t position);
/* Collective. Rounds the total into the results. */
ht_status ht_mpi_finish(problem *p);

/* 1 for an axis that the tensor lacks. */
static inline int64_t length_of(const ht_tensor *tensor, int axis)
{
    return tensor->rank + axis < 0 ? 1 : tensor->shape[tensor->rank + axis];
}

static inline int batch_axes(const problem *p)
{
    return (int)larger(p->out->rank + HEAD_AXIS, 0);
}

/* The rows in the total. */
static inline int64_t row_count(const problem *p)
{
    return p->batch * length_of(p->out, HEAD_AXIS) * length_of(p->out, TOKEN_AXIS);
}

#endif
