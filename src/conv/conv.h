/* Convolution of x [N, H, W, C] with filters [O, KH, KW, C / groups].
 *
 * A call takes the first of these routes that accepts it and pays (tuning.h):
 *
 *     route        accepts                                   pays for
 *     depthwise    groups of at most 16 channels             groups that would leave a tile empty
 *     winograd     3 x 3 trained filters, at a stride of 1   enough channels and pixels
 *     a product    all; matmul.h has its routes              all
 *
 * Depthwise gives each filter a lane, and keeps seven neighbouring results in registers:
 *
 *     for each task: a rectangle of results, and some filters
 *         for each line, each seven results, and each vector of filters
 *             for each tap: multiply and add
 *
 * Winograd makes 4 x 4 results from 6 x 6 pixels, with 36 products in place of 144:
 *
 *     for each task: a block of tiles, and a panel of filters
 *         transform the tiles' pixels into 36 points each, and mark those that are unsafe
 *         for each point: a GEMM of [tiles][channels] by [channels][filters]
 *         transform the products into results
 *     compute the results of unsafe tiles as a product
 *
 * As a product, or implicit GEMM, each result is a row, each filter a column, and each group a
 * batch. A row is the patch of pixels under its result. The microkernel reads it from a padded copy
 * of those pixels as runs, one for each line of the filter:
 *
 *     . . a a a . . .      run 0
 *     . . b b b . . .      run 1       row = a a a b b b c c c, each with all its channels
 *     . . c c c . . .      run 2
 *
 * Packed filters are panels, as in matmul.h, whose steps go by [KH][KW][channel]. */
#pragma once

#include "conv/layer.h"
#include "conv/packed_filters.h"
#include "matmul/packing.h"
#include "matmul/result.h"

/* A checked call whose result is not empty. */
typedef struct ht_convolution {
    const ht_tensor *w; /* one of these two is NULL */
    const ht_packed_filters *packed;
    ht_math math;
    ht_layer layer;
    ht_result result;
} ht_convolution;

static inline const int64_t *ht_filter_shape(const ht_convolution *conv)
{
    return conv->packed ? conv->packed->shape : conv->w->shape;
}

static inline const ht_weights *ht_packed_weights(const ht_convolution *conv)
{
    return &conv->packed->packed.weights;
}

/* For a route that has its scratch, so that nothing can fail any more. */
void ht_start_convolution(ht_call *call, ht_convolution *conv, const char *route,
                          bool rounds_to_int16);

bool ht_depthwise_accepts(const int64_t w_shape[4]);
bool ht_depthwise_suits(int target, const int64_t w_shape[4], int64_t groups);
/* Into f32 panels that ignore the groups. */
void ht_plan_depthwise_packing(ht_packing *packing, int target, const ht_tensor *w);
ht_status ht_convolve_depthwise(ht_call *call, ht_convolution *conv);

/* As a product, or by Winograd's route. */
ht_status ht_convolve_dense(ht_call *call, ht_convolution *conv);
