/* Attention: out = softmax(q k^T) v, without ever holding the scores of all queries on all keys.
 *
 * A query meets its keys a block at a time, and keeps three things: `top`, its highest score so
 * far; `total`, the sum of its weights exp(score - top); and `sums`, the values times those
 * weights. When a block raises `top`, the other two shrink to match. The result is sums / total.
 *
 *     for each sequence, key head and split of its keys      plan.c: these two loops are shared
 *       for each cut of the queries that use that key head   out among threads, as tasks
 *         for each block of queries that fits in L2          tasks.c
 *           for each block of 96 keys: pack it, once         kernels/prefill.c
 *             for each tile of queries                       kernels/block_step.h
 *               scores, softmax, and weights times values
 *       the last split to finish joins it with the others    kernels/join.c
 *
 * That is prefill, the route for many queries. Queries lie across the lanes of a few vectors, a
 * tile, so the softmax never adds across lanes. The microkernel broadcasts one word of each key in
 * a micropanel of TILE_ROWS keys, and multiplies it by a row of the tile. A word is one f32, or two
 * int16 or bf16 that are neighbours along the sum:
 *
 *          keys                    queries                 scores, then weights
 *       k0 k1 .. k95            q0 q1 .. q47                  q0 q1 .. q47
 *     +-------------+         +-------------+               +-------------+
 *     | d0 d1       |    x    | d0 d1       |    =    k0    |             |
 *     | d2 d3  ...  |         | d2 d3  ...  |         k1 .. |             |
 *     +-------------+         +-------------+               +-------------+
 *         values                  weights                        sums
 *       c0 c1 .. Dv             q0 q1 .. q47                  q0 q1 .. q47
 *     +-------------+         +-------------+               +-------------+
 *     | k0 k1       |    x    | k0 k1       |   +=    c0    |             |
 *     | k2 k3  ...  |         | k2 k3  ...  |         c1 .. |             |
 *     +-------------+         +-------------+               +-------------+
 *
 * A few queries would leave most of those lanes empty. So decode packs nothing: it reads each row
 * of the cache in place, once for all the heads that share it. Its split is its only block.
 *
 *     Route          Accepts                              Is taken where
 *     decode         up to 24 queries on a key head       a tile would waste more than it saves
 *     prefill-bf16   a bf16 dot, and bf16 throughout      int16 would not repay its packing
 *     prefill-int16  a fast int16 dot, Dv >= 32, and a    there are enough scores to repay packing
 *                    result that need not be strict
 *     prefill-f32    everything                           none of those is
 *
 * The route and the splits decide how sums round, so they depend on one sequence's shape and the
 * options alone. How queries are cut changes no bit, so only that follows the thread count.
 * docs/attention.md explains the int16 route and its guard. */
#pragma once

#include "attention/batch.h"
#include "attention/kernels/task.h"
#include "core/call.h"

/* ht_attention's arguments, checked, and brought to one rank and one batch shape. */
typedef struct ht_attention_arguments {
    ht_attention_options options;
    ht_batch batch;
    int64_t heads, key_heads, depth, value_depth;
    /* [batch..., heads, rows, columns]. The data of one that was not given is NULL. */
    ht_tensor out, q, k, v, mask, sinks, lse;
    ht_tensor q_offsets; /* [batch...] */
    bool are_alike;      /* whether all sequences are sure to have the same lengths and positions */
} ht_attention_arguments;

ht_status ht_check_attention(const char *operation, ht_attention_arguments *checked,
                             const ht_tensor *out, const ht_tensor *q, const ht_tensor *k,
                             const ht_tensor *v, const ht_attention_options *options);

static inline bool ht_is_strict_attention(const ht_attention_arguments *arguments)
{
    ht_math math = arguments->options.math;
    return math == HT_MATH_STRICT || (math == HT_MATH_DEFAULT && arguments->out.dtype == HT_F32);
}

/* The plan sees a call as a list of these. */
typedef struct ht_attended {
    ht_sequence tokens;
    int64_t first_seen, last_seen; /* query i sees from the first plus i to the last plus i */
} ht_attended;
void ht_place_attended(ht_attended *sequence, const ht_attention_arguments *arguments,
                       int64_t number);

typedef struct ht_sequence_plan {
    const char *route_name;
    const ht_attention_route *route; /* NULL for a sequence without queries, which has no tasks */
    ht_attention_settings settings;
    int64_t first_key, split_keys, splits;
    double nanoseconds; /* of one split of one key head */
    /* The key heads are cut into runs, and so are the query heads of each, and their queries. */
    int64_t key_head_cuts, head_cuts, query_cuts;
    double first_cost; /* of the first query, where the last one's is 1 */
} ht_sequence_plan;

/* Of one sequence, or of all before one. */
typedef struct ht_attention_counts {
    int64_t tasks, partial_rows;
} ht_attention_counts;

typedef struct ht_attention_plan {
    const ht_call *call;
    const ht_attention_arguments *arguments;
    int64_t group; /* query heads on each key head */
    int workers;
    double nanoseconds; /* of the whole call, on one thread */
    /* Of the sequence with the longest splits. Others are cut into tasks of about the same time. */
    ht_sequence_plan longest;
    ht_attention_counts total; /* each is INT64_MAX if it overflows */
    size_t worker_bytes;       /* for the kernels */
    int64_t task_key_heads;    /* the most of any sequence */
} ht_attention_plan;

/* For a call that has results to write. */
void ht_plan_attention(ht_attention_plan *plan, const ht_call *call,
                       const ht_attention_arguments *arguments);
ht_sequence_plan ht_plan_sequence(const ht_attention_plan *plan, const ht_attended *sequence);
ht_attention_counts ht_count_tasks(const ht_attention_plan *plan, const ht_sequence_plan *own);
/* Where one of the `query_cuts` starts; the one after the last starts at the end. */
int64_t ht_first_query(const ht_sequence_plan *own, int64_t cut);

/* Reserves scratch, and runs the plan's tasks. */
ht_status ht_run_attention(ht_call *call, const ht_attention_plan *plan);
