/* How few rows read w and apply its scales, and the space in which they do it. */
#ifndef HT_MATMUL_KERNELS_GEMV_SCALING_H
#define HT_MATMUL_KERNELS_GEMV_SCALING_H

#include "matmul/kernels/gemv.h"
#include "matmul/kernels/gemv_part.h"

/* What the workspace holds at a time. */
enum {
    MOST_ROWS = MOST_PASSES * PASS_ROWS, /* of x */
    X_WORDS = 32768,
    WIDTH = 2048,         /* rows of w */
    MOST_COLUMNS = 16384, /* of w, and scales */
    STAGED_FLOATS = 8192
};

typedef struct {
    uint32_t x[X_WORDS + MOST_ROWS * LANES];
    float totals[MOST_ROWS * (WIDTH + LANES)];
    float scales[MOST_COLUMNS + SPAN_ELEMENTS];
    float staged[STAGED_FLOATS];
} workspace;
_Static_assert(sizeof(workspace) <= HT_FEW_ROWS_SCRATCH_BYTES, "the scratch is too small");

/* Where w's scales are applied. */
typedef enum {
    NO_SCALES,
    ON_TOTALS,
    ON_SEGMENTS,
    ON_X,
    ON_READING
} scaling;

/* The choice looks only at strides and blocks, so that the bits of a sum do not depend on which
 * rows of w come with it. */
typedef struct {
    workspace *space;
    bool along_rows; /* which of the two loops */
    bool in_place;   /* or through the matrix reader, as f32 */
    scaling scales;
    bool repairs; /* replaces only the sums that are not finite */
} route;

static bool has_fine_segments(const ht_matrix *w)
{
    ht_scale_axis along = w->scales.columns;
    return may_be_fine(w->dtype) && w->column_stride == 1 && along.block == FINEST_SEGMENT &&
           along.origin == 0;
}

static bool has_long_segments(const ht_matrix *w, bool along_rows)
{
    ht_scale_axis along = w->scales.columns;
    bool whole_spans = along.block % SPAN_ELEMENTS == 0 && along.origin % SPAN_ELEMENTS == 0;
    return along.block >= FINEST_SEGMENT && (!along_rows || whole_spans || has_fine_segments(w));
}

static route choose_route(const ht_matrix *w, workspace *space)
{
    int64_t bytes = ht_element_bytes(w->dtype);
    route chosen = {space, .along_rows = w->column_stride == bytes || w->row_stride != bytes};
    bool is_dense = w->column_stride == bytes || w->row_stride == bytes;
    if (!w->scales.data)
        chosen.scales = NO_SCALES;
    else if (ht_has_f32_range(w->dtype) || !is_dense)
        chosen.scales = ON_READING;
    else if (w->scales.columns.stride == 0)
        chosen.scales = ON_TOTALS;
    else if (has_long_segments(w, chosen.along_rows))
        chosen.scales = ON_SEGMENTS;
    else
        chosen.scales = w->scales.rows.stride == 0 ? ON_X : ON_READING;
    chosen.in_place = is_dense && chosen.scales != ON_READING;
    return chosen;
}

static bool suits_pairs(const ht_matrix *w, const route *way)
{
    ht_scale_axis along = segments_of(w);
    bool whole_pairs = way->along_rows ? along.stride == 0 || along.block >= SPAN_ELEMENTS
                                       : along.stride == 0 || (along.block | along.origin) % 2 == 0;
    return HAS_BF16_PAIRS && (w->dtype == HT_BF16 || (WIDENS_BY_TABLE && ht_is_fp8(w->dtype))) &&
           way->in_place && way->scales != ON_X && whole_pairs;
}

static bool is_mixed(const ht_matrix *w, const route *way)
{
    return way->in_place && decodes_mixed(w->dtype);
}

#endif
