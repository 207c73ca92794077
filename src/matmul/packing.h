/* Weights as the products read them: where they lie, or copied into panels. */
#ifndef HT_MATMUL_PACKING_H
#define HT_MATMUL_PACKING_H

#include "core/call.h"
#include "matmul/pack_steps.h"

#include <stdatomic.h>

typedef struct ht_weights {
    /* [..., N, K], with one matrix for each batch. For panels: the shape, type and scales. */
    ht_tensor tensor;
    bool in_panels; /* or else the tensor holds the data */
    char *panels;   /* NULL until they are made; each group starts a new one */
    ht_words kind;
    int64_t width, panel_bytes;
    bool are_finite;      /* known only of filters that were packed beforehand */
    bool are_bf16_values; /* those in the panels, whatever their words */
} ht_weights;

static inline size_t ht_larger(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline bool ht_is_exact_in_bf16(ht_dtype dtype)
{
    return dtype == HT_BF16 || ht_is_fp8(dtype);
}

/* Whether the scales of a matrix change along its rows. */
static inline bool ht_has_segments(const ht_tensor *matrix)
{
    return matrix->scales.data && matrix->scales.strides[matrix->rank - 1] != 0;
}

/* Whether no scale of a matrix ends within a pair, or too soon to be worth applying to a sum. */
bool ht_scales_suit_pairs(const ht_tensor *w);

/* The copying of w [O, KH, KW, C] into panels. A linear layer's weights have one tap. */
typedef struct ht_packing {
    int target;
    ht_tensor source;
    ht_weights weights;
    int64_t groups, panels, channels_at_once;
    int64_t parts, tasks;      /* each task has one part of a panel's channels */
    bool skips_unused_vectors; /* may be set where only the tile will read the panels */
    int64_t spare_channels;    /* of zeros, after each tap's: 0 or 1 */
    size_t bytes, worker_bytes;
    atomic_bool *misfit; /* set if int16 cannot hold the values */
} ht_packing;

/* `dtype` is that of the codes, for HT_F32_WORDS. Scales stay with the weights, pointing to w's,
 * unless they go into the values: for int16, and on request. */
void ht_plan_packing(ht_packing *packing, int target, const ht_tensor *w, int64_t groups,
                     ht_words kind, ht_dtype dtype, bool applies_scales);
/* Into `bytes` of memory. False if int16 cannot hold the values. */
bool ht_run_packing(const ht_call *call, ht_packing *packing, void *memory);

#endif
