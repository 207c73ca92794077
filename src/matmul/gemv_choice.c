#include "matmul/gemv_choice.h"

#include "matmul/kernels/light_tiles.h"

#include <math.h>

enum {
    MOST_LIGHT_ROWS = 24, /* unless the columns are few */
    MOST_DOTTED_COLUMNS = 48,
    SLAB_BYTES = 16 << 10, /* of the rows that dot tiles use again and again */
    SHALLOWEST_SLAB = 512,
    CACHED_WEIGHTS = 1 << 20,

    /* For the decoding loops. */
    MOST_DOTTED_ROWS = 9,      /* where the rows of w are dense */
    MOST_SEGMENTED_ROWS = 6,   /* of pairs, where scales change along them too */
    DOTTED_DEPTH_PER_ROW = 32, /* in words, that repays summing the lanes */
    MOST_SWEPT_ROWS = 12,      /* where its columns are */
    ONE_SWEEP_ROWS = 5,        /* that decode them only once */
    SWEPT_DEPTH_PER_ROW = 16,
    FEWEST_SWEPT_WEIGHTS = 1 << 13,
    NEAR_WEIGHTS = 1 << 16
};

static double weight_count(const ht_product *product)
{
    return (double)product->columns * (double)product->depth;
}

/* Those come with 32 registers, and with masks. */
static bool has_wide_vectors(const ht_product *product)
{
    return product->width >= 64;
}

static bool is_plain(const ht_tensor *tensor)
{
    return !tensor->scales.data && !ht_is_fp8(tensor->dtype);
}

/* Where vectors are wide, the register tile decodes small weights as cheaply. */
static bool suits_sweeps(const ht_product *product)
{
    int64_t rows = product->rows, columns = product->columns;
    bool is_wide = has_wide_vectors(product);
    if (rows <= (is_wide ? 2 : 4))
        return true;
    if (is_wide && rows <= ONE_SWEEP_ROWS)
        return weight_count(product) > FEWEST_SWEPT_WEIGHTS || columns >= 4 * product->width;
    return rows <= MOST_SWEPT_ROWS && product->depth >= rows * SWEPT_DEPTH_PER_ROW &&
           (is_wide ? columns >= 2 * product->width && weight_count(product) > NEAR_WEIGHTS
                    : columns >= product->width);
}

static bool suits_decoding_loops(const ht_product *product)
{
    int64_t rows = product->rows;
    const ht_tensor *w = &product->w->tensor;
    if (product->w->kind != HT_F32_WORDS)
        return false;
    if (product->w->in_panels && w->dtype == HT_F32 && !w->scales.data &&
        weight_count(product) <= NEAR_WEIGHTS)
        return rows < HT_LEAST_STRIP_ROWS; /* there is nothing to decode */
    if (ht_has_dense_weight_columns(product->w))
        return suits_sweeps(product);
    bool in_segments = ht_has_segments(w);
    return rows <= (in_segments && product->x_is_bf16 ? MOST_SEGMENTED_ROWS : MOST_DOTTED_ROWS) &&
           product->depth >> product->x_is_bf16 >= rows * DOTTED_DEPTH_PER_ROW;
}

/* With narrow vectors, a tile has three rows, no register to spare for widening bf16, and no masks
 * for a ragged end. */
static bool suits_small_tiles(const ht_product *product)
{
    const ht_weights *w = product->w;
    if (!w->in_panels && product->columns < product->width)
        return product->rows <= 3;
    return product->rows <= 2 || weight_count(product) <= FEWEST_SWEPT_WEIGHTS ||
           (w->tensor.dtype != HT_BF16 && product->rows <= MOST_SWEPT_ROWS);
}

static bool has_plain_columns(const ht_weights *w)
{
    return w->kind == HT_I16_PAIRS || (ht_has_dense_weight_columns(w) && is_plain(&w->tensor));
}

/* Weights that they must copy only gain from how little they prepare. */
static bool allows_column_tiles(const ht_product *product)
{
    const ht_weights *w = product->w;
    if (product->kind == HT_I16_PAIRS)
        return w->kind == HT_I16_PAIRS && product->rows < HT_LEAST_STRIP_ROWS;
    if (product->rows > MOST_LIGHT_ROWS)
        return false;
    if (!has_plain_columns(w))
        return w->kind == HT_F32_WORDS && has_wide_vectors(product) &&
               weight_count(product) <= NEAR_WEIGHTS;
    bool is_scattered = !w->in_panels && product->columns > 2 * product->width &&
                        weight_count(product) > CACHED_WEIGHTS;
    return !is_scattered && (w->kind == HT_F32_WORDS || product->x_is_bf16) &&
           (has_wide_vectors(product) || suits_small_tiles(product));
}

/* Reading a weight costs about as much as four rows, a result as 32 steps, and a row as 16 columns.
 */
static double nanoseconds_to_decode(const ht_product *product)
{
    return (double)(product->rows + 4) * (double)(product->columns + 16) *
           (double)(product->depth + 32) * (1.0 / 120);
}

bool ht_choose_few_rows_kernel(ht_product *product, double *nanoseconds)
{
    if (product->math == HT_MATH_STRICT)
        return false;
    *nanoseconds = nanoseconds_to_decode(product);
    bool by_columns = !product->layer && product->depth > 0 && has_plain_columns(product->w) &&
                      allows_column_tiles(product);
    product->few.kernel = by_columns ? HT_COLUMN_TILES : HT_DECODING_LOOPS;
    return by_columns || suits_decoding_loops(product);
}
