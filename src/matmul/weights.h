/* The weights of a product: where they lie, or packed into panels. */
#pragma once

#include "formats/weights/matrix.h"
#include "matmul/engines/engine.h"

#include <halftile/products.h>

typedef struct ht_weights {
    /* [..., N, K], with one matrix for each batch. Its type is one that holds every code. For
     * weights in panels, only its shape, type and scales count; for low-bit ones, only its shape.
     */
    ht_tensor tensor;
    ht_weight_format format;
    int64_t panel_width, panel_bytes; /* 0 unless they are in panels */
    char *panels;                     /* NULL until they are made; each group starts a new one */
    int64_t matrix_bytes;             /* from one expert's panels to the next's */
    ht_low_bit low_bit;               /* only for HT_LOW_BIT_CODES */
} ht_weights;

static inline void ht_leave_in_place(ht_weights *weights, const ht_tensor *w)
{
    weights->tensor = *w;
    weights->format = ht_format_of(w->dtype);
    weights->panel_width = weights->panel_bytes = 0;
}

/* These two check weights, and leave them in place. The first takes int8 with scales too. */
ht_status ht_open_weights(const char *operation, const char *name, ht_weights *weights,
                          const ht_tensor *w);
ht_status ht_open_quantized(const char *operation, const char *name, ht_weights *weights,
                            const ht_quantized *w);

/* One batch's matrix of so many rows. Groups follow each other as the rows of a single one. */
void ht_place_weight_matrix(ht_weight_matrix *matrix, const ht_weights *w, int64_t batch,
                            int64_t rows, bool is_group);

/* Whether the scales of a matrix change along its rows. */
static inline bool ht_has_scale_groups(const ht_tensor *matrix)
{
    return matrix->scales.data && matrix->scales.strides[matrix->rank - 1] != 0;
}

/* Whether a bf16 holds each code, and the scales can wait for the sums: none ends within a pair, or
 * too soon to be worth it. */
static inline bool ht_weights_suit_bf16(const ht_tensor *w)
{
    const ht_scales *scales = &w->scales;
    int axis = w->rank - 1;
    if (!ht_is_exact_in_bf16(w->dtype) || (scales->data && ht_has_f32_range(w->dtype)))
        return false;
    return !ht_has_scale_groups(w) || (scales->block[axis] >= HT_FINEST_SCALE_GROUP &&
                                       (scales->block[axis] | scales->origin[axis]) % 2 == 0);
}
