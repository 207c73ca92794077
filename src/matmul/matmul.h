/* Products. For each batch,
 *
 *     result[rows][columns] = epilogue(x[rows][depth] times the transpose of w[columns][depth])
 *
 * Four things vary, each behind one interface:
 *
 *     how weights are stored          a format    formats/weights/table.h
 *     which instruction multiplies    an engine   engines/engine.h
 *     where rows of x come from       a loader    loader.h
 *     what happens to the sums        epilogue    kernels/finish.h
 *
 * The partitioner (core/grid.h) cuts the result into tasks. No sum depends on those cuts. A GEMM
 * task is a block of at most `mc` rows by a band of columns:
 *
 *     make the block of x into words, unless it is already, or is made late
 *     for each set of panels in the band           nc columns, whose words stay in a near cache
 *         for each part of the depth               kc elements, which are summed in registers
 *             make that part of each panel into words, unless it was packed so
 *             for each group of rows               whose words stay in the first cache
 *                 (if x is made late, make this much of it into words)
 *                 for each panel of the set
 *                     for each tile                mr x nr: the engine's microkernel
 *                     after the last part: guard, redo marked sums, and apply the epilogue
 *
 * A word is 32 bits: one f32, or two bf16 or int16 that are neighbours along the depth. Packed
 * weights are panels, in which a step of the microkernel is one run of memory:
 *
 *                 panel 0                    panel 1
 *              w[0] w[1] ... w[63]        w[64] ... w[127]      64 columns on AVX-512
 *     step 0   k0,1 k0,1 ... k0,1         k0,1  ... k0,1
 *     step 1   k2,3 k2,3 ... k2,3         k2,3  ... k2,3        f16 and FP8 keep their width,
 *       ...                                                     and have one code to a step
 *
 * A plan takes the first of these routes that accepts the product and pays (plan.c, tuning.h):
 *
 *     route           accepts                                       pays for
 *     int8            low-bit weights: see sliced.h                 int8 math; or few rows
 *     swapped gemv    what gemv does, with x and w exchanged        very few columns
 *     gemv            weights with a dense axis, and scales that    few rows
 *                     can wait for the sums; not strict math
 *     gemm bf16       codes that a bf16 holds; not strict math      all that crossed int16 does not
 *     gemm int16      fast math                                     all but the smallest
 *     gemm f32        all                                           all
 */
#pragma once

#include "core/grid.h"
#include "matmul/loader.h"
#include "matmul/result.h"
#include "matmul/weights.h"

typedef struct ht_gemm_plan {
    const ht_engine *engine;

    bool x_is_words; /* as the loader gives it, so the engine need not pack it */
    bool x_is_runs;  /* of such words */
    bool packs_late; /* x: a group of rows at a time, rather than a block */
    bool may_redo;   /* since the engine may mark sums: see kernels/redo.h */
    /* While tiles run, they ask for the next part of w, and the next group or block of x. */
    bool prefetches_weights, prefetches_groups, prefetches_blocks;
    bool result_is_far;                 /* too large for the caches, so it is prefetched too */
    int64_t kc, set_panels, group_rows; /* the most in a part, a set and a group */
} ht_gemm_plan;

/* One operand has few rows: x, or w if the plan swaps them. Those are the grid's rows, and the
 * other operand's rows, which are read once, are its columns. */
typedef struct ht_gemv_plan {
    bool swaps;
    bool few_are_bf16;           /* so bf16 dots may serve */
    int64_t slices, slice_depth; /* of K, which are summed apart and then added in order */
    bool splits_k;               /* workers share out those slices, as the grid's batches */
    int64_t pitch;               /* of a task's sums */
    /* 0; or a ragged grid's rows are summed so many at a time, however few are left. */
    int64_t height;
} ht_gemv_plan;

/* Experts are the batches of a ragged grid: see windows.h. Then `batches` and `rows` are typical
 * counts, from which the route and the order of its sums are chosen, and a route learns which batch
 * and rows to compute only from ht_find_task. It must sum a row alike in a task of any height. */
typedef struct ht_product {
    int64_t batches, rows, columns, depth;
    /* Batches follow each other as rows of the result, and each has its own matrix of w. Groups
     * follow each other as its columns, and as the rows of one matrix. */
    bool batches_are_groups;
    const ht_loader *x;
    const ht_weights *w;
    const ht_result *result;
    ht_math math;

    /* The plan. */
    int target;
    const char *route;
    void (*run)(const ht_call *call, const struct ht_product *product, void *shared_scratch);
    ht_grid grid; /* its `ragged_rows` are set beforehand */
    size_t shared_bytes, worker_bytes;
    ht_gemm_plan gemm; /* its engine is NULL for the other routes */
    ht_gemv_plan gemv;
    int slices; /* of each row on the int8 route; 0 for as many as make it exact */
} ht_product;

/* It must be a tensor of values, with at least one axis. */
ht_status ht_check_operand(const char *operation, const char *name, const ht_tensor *tensor);
/* x [..., M, K] and w [..., N, K] have the same leading axes, or w has none. */
ht_status ht_multiply(ht_call *call, ht_result *result, const ht_tensor *x, const ht_weights *w,
                      ht_math math);

/* The engine that a GEMM would take, which looks only at the weights' format and scales. */
const ht_engine *ht_choose_engine(const ht_call *call, const ht_product *product);

static inline bool ht_rounds_to_int16(const ht_product *planned)
{
    return planned->gemm.engine && planned->gemm.engine->words == HT_I16_PAIRS;
}

/* Fills in the plan, for a result that is not empty. The caller reserves the grid's workers and the
 * plan's bytes, and then calls `run`. */
void ht_plan_product(const ht_call *call, ht_product *product);
