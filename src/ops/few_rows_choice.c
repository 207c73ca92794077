#include "ops/few_rows_choice.h"

#include "kernels/light_tiles.h"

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

static bool has_dense_rows(const ht_tensor *tensor)
{
    return tensor->strides[tensor->rank - 1] == 1;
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

/* NULL where there is none. */
static const ht_tensor *dotted_weights(const ht_product *product)
{
    const ht_weights *w = product->w->in_panels ? product->w->as_rows : product->w;
    return w ? &w->tensor : NULL;
}

static bool is_dotted_in_place(const ht_tensor *w, const ht_tensor *x)
{
    return has_dense_rows(w) && is_plain(w) &&
           (w->dtype == HT_F32 || (w->dtype == x->dtype && has_dense_rows(x) && is_plain(x)));
}

int64_t ht_dotted_slab(const ht_product *product)
{
    if (product->depth <= SHALLOWEST_SLAB)
        return SHALLOWEST_SLAB;
    const ht_tensor *w = dotted_weights(product);
    int64_t reused = ht_min(product->rows, product->columns) * ht_element_bytes(product->x->dtype);
    if (!is_dotted_in_place(w, product->x))
        reused =
            4 * (product->rows <= HT_DOTTED_ROWS && has_dense_rows(w) ? ht_max(product->rows, 4)
                                                                      : product->columns);
    return ht_max(SLAB_BYTES / reused, SHALLOWEST_SLAB);
}

/* Costs are in multiply-adds of vectors, for one batch. They were fitted on Zen 5. */
typedef struct {
    int64_t lanes;
    double rows, columns;
    double quads, whole, doubles; /* the columns in whole fours, vectors and pairs of vectors */
    double vectors, words;        /* along the depth: of f32, and of the product's kind */
} sizes;

static sizes sizes_of(const ht_product *product)
{
    int64_t lanes = product->width / 4, columns = product->columns;
    double vectors = (double)((product->depth + lanes - 1) >> __builtin_ctzll((uint64_t)lanes));
    return (sizes){lanes,
                   (double)product->rows,
                   (double)columns,
                   (double)((columns + 3) & -4),
                   (double)((columns + lanes - 1) & -lanes),
                   (double)((columns + 2 * lanes - 1) & -(2 * lanes)),
                   vectors,
                   product->kind == HT_F32_WORDS ? vectors : vectors / 2};
}

static double cost_of_dot_tiles(const ht_product *product, const sizes *s)
{
    const ht_tensor *w = dotted_weights(product);
    bool is_shallow = product->depth < s->lanes;
    bool pairs = product->x_is_bf16 && !w->scales.data && product->depth >= 2 * s->lanes;
    double words = pairs ? s->words : s->vectors;
    /* With few registers, tiles are small, and widening in them competes with the arithmetic. */
    ht_dtype x_type = !has_wide_vectors(product) && !pairs ? product->x->dtype : HT_F32;
    double step = x_type == HT_BF16 ? 2 : x_type == HT_F16 ? 1.45 : 1.12;
    double lane_sums = (!has_wide_vectors(product) ? 6.5 : 4.4) * s->quads *
                       (double)ht_parts_of(product->depth, ht_dotted_slab(product));
    bool in_place = is_dotted_in_place(w, product->x) && !is_shallow;
    double reading_w = s->columns * (in_place ? 1.6 * words : 6 * words + 20);
    if (!has_dense_rows(w))
        reading_w = 8.5 * (product->columns > 4 ? words * s->whole : 2 * s->vectors * s->columns) +
                    20 * s->columns;
    double reading_x = (has_dense_rows(product->x) ? 0.5 : 6) * words + (is_shallow ? 20 : 7);
    return s->rows * (s->columns * step * words + lane_sums + reading_x) + reading_w + 4 * s->quads;
}

static double cost_of_starting_panels(const ht_product *product, const sizes *s)
{
    return (product->w->tensor.scales.data ? 7 : 2) * s->whole;
}

static double cost_of_column_tiles(const ht_product *product, const sizes *s)
{
    double broadcasts = (double)s->lanes / 2, fp8 = ht_is_fp8(product->w->tensor.dtype);
    if (has_plain_columns(product->w))
        return s->words * (s->rows * (s->whole + broadcasts) + 1.2 * s->whole);
    double vectors = (double)product->depth / (double)s->lanes;
    double reading_w = ht_has_dense_weight_columns(product->w)
                           ? 4.8 * s->doubles * vectors
                           : (6 + 3 * fp8) * s->whole * s->vectors;
    return 300 + s->rows * (vectors * (0.9 * s->whole + 1.4 * broadcasts) + 0.6 * s->whole) +
           reading_w + cost_of_starting_panels(product, s);
}

static double cost_of_decoding_loops(const ht_product *product, const sizes *s)
{
    double reading_x = (double)s->lanes * s->vectors;
    if (ht_has_dense_weight_columns(product->w))
        return 1200 + s->rows * (1.05 * s->doubles * s->words + s->whole + reading_x) +
               1.7 * s->doubles * s->vectors;
    return 1200 + s->rows * (1.6 * s->quads * s->words + 3 * s->whole + 0.6 * reading_x) +
           s->columns * (s->words + 24);
}

static double cost_of_register_tile(const ht_product *product, const sizes *s)
{
    const ht_weights *w = product->w;
    double used = HT_KERNELS(ht_product_kernels, product)->folds ? s->quads : s->whole;
    double reading_w = (ht_has_dense_weight_columns(w) ? 3.5 : 9.8) * s->whole * s->words;
    if (ht_has_dense_weight_columns(w) && ht_is_fp8(w->tensor.dtype))
        reading_w = 5 * s->doubles * s->vectors;
    double starting = 0.15 * (double)ht_min(product->rows, 12) * s->words * s->whole +
                      cost_of_starting_panels(product, s);
    return 1150 + s->rows * s->words * (used + 0.4 * (double)s->lanes) + reading_w + starting;
}

/* The others read large weights faster, unless dot tiles have much to gain in arithmetic. */
static bool allows_dot_tiles(const ht_product *product)
{
    const ht_tensor *w = dotted_weights(product);
    if (!w || product->columns <= MOST_DOTTED_COLUMNS)
        return w;
    return product->rows <= MOST_LIGHT_ROWS &&
           (weight_count(product) <= CACHED_WEIGHTS ||
            (product->rows > 2 && product->kind == HT_F32_WORDS && !ht_is_fp8(w->dtype)));
}

/* Reading a weight costs about as much as four rows, a result as 32 steps, and a row as 16 columns.
 */
static double nanoseconds_to_decode(const ht_product *product)
{
    return (double)(product->rows + 4) * (double)(product->columns + 16) *
           (double)(product->depth + 32) * (1.0 / 120);
}

static bool choose_light_tiles(ht_product *product, double *nanoseconds)
{
    bool by_columns = allows_column_tiles(product), by_dots = allows_dot_tiles(product);
    if (!by_columns && !by_dots)
        return false;
    sizes s = sizes_of(product);
    double columns = by_columns ? cost_of_column_tiles(product, &s) : INFINITY;
    double dots = by_dots ? cost_of_dot_tiles(product, &s) : INFINITY;
    double cost = dots < columns ? dots : columns;
    product->few.kernel = dots < columns ? HT_DOT_TILES : HT_COLUMN_TILES;
    /* A multiply-add takes 0.12 ns, but so light a task gains less than most from a thread. */
    *nanoseconds = (cost + 400 + 0.5 * s.rows * s.whole) * 0.1;
    return (by_columns && has_plain_columns(product->w)) ||
           cost < (suits_decoding_loops(product) ? cost_of_decoding_loops
                                                 : cost_of_register_tile)(product, &s);
}

bool ht_choose_few_rows_kernel(ht_product *product, double *nanoseconds)
{
    if (product->math == HT_MATH_STRICT)
        return false;
    if (!product->layer && product->depth > 0 && choose_light_tiles(product, nanoseconds))
        return true;
    product->few.kernel = HT_DECODING_LOOPS;
    *nanoseconds = nanoseconds_to_decode(product);
    return suits_decoding_loops(product);
}
