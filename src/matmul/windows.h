/* Linear layers with a gate, with experts, or with both. These lie above the routes, which see only
 * products on ragged grids.
 *
 * Rows are sorted by expert, and each expert is a batch. Nothing is copied for that: the loader and
 * the result find each row through a map.
 *
 * With a gate, the result is made a window at a time:
 *
 *     for each window of rows and columns
 *         gates = activation(x times gate + gate_bias)     in f32, as scratch that stays in cache
 *         out   = (x times w + bias + add) * gates         with the one rounding
 *
 * Each of the two products is planned once, for the whole shape, so neither the windows nor the
 * experts' loads change any sum. */
#pragma once

#include "matmul/result.h"
#include "matmul/weights.h"

/* Checked operands. Without experts the weights are [N, K], and with them [E, N, K]. */
typedef struct ht_linear_layer {
    const ht_tensor *x;         /* with a row for each of the result's */
    const ht_weights *w, *gate; /* the second may be NULL */
    ht_matrix gate_bias;
    const ht_tensor *experts; /* NULL; or each row's */
    ht_math math;
} ht_linear_layer;

/* With a gate, the result's activation is the gate's. */
ht_status ht_multiply_in_windows(ht_call *call, ht_result *result, const ht_linear_layer *layer);
