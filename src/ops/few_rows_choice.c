#include "ops/few_rows_choice.h"

#include "kernels/light_tiles.h"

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

static bool has_dense_rows(const ht_tensor *tensor)
{
    return tensor->strides[tensor->rank - 1] == 1;
}

static bool is_plain(const ht_tensor *tensor)
{
    return !tensor->scales.data && !ht_is_fp8(tensor->dtype);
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
        return rows <= 2 ||
               (rows <= ONE_SWEEP_ROWS && (weight_count(product) > FEWEST_SWEPT_WEIGHTS ||
                                           product->columns >= 4 * product->width)) ||
               (rows <= MOST_SWEPT_ROWS && product->columns >= 2 * product->width &&
                weight_count(product) > NEAR_WEIGHTS &&
                product->depth >= rows * SWEPT_DEPTH_PER_ROW);
    bool in_segments = w->scales.data && w->scales.strides[w->rank - 1] != 0;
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
           (w->tensor.dtype != HT_BF16 && product->rows != 4 && product->rows <= MOST_SWEPT_ROWS);
}

static bool allows_column_tiles(const ht_product *product)
{
    const ht_weights *w = product->w;
    bool is_scattered = !w->in_panels && product->columns > 2 * product->width &&
                        weight_count(product) > CACHED_WEIGHTS;
    return !is_scattered && product->rows <= MOST_LIGHT_ROWS && ht_has_dense_weight_columns(w) &&
           is_plain(&w->tensor) && product->kind != HT_I16_PAIRS &&
           (w->kind == HT_F32_WORDS || product->x_is_bf16) &&
           (product->width >= 64 || suits_small_tiles(product));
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
    double quads, whole;   /* the columns, in whole fours and in whole vectors */
    double vectors, words; /* along the depth: of f32, and of the product's kind */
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
    ht_dtype x_type = s->lanes < 16 && !pairs ? product->x->dtype : HT_F32;
    double step = x_type == HT_BF16 ? 2 : x_type == HT_F16 ? 1.45 : 1.12;
    double lane_sums = (s->lanes < 16 ? 6.5 : 4.4) * s->quads *
                       (double)ht_parts_of(product->depth, ht_dotted_slab(product));
    bool in_place = is_dotted_in_place(w, product->x) && !is_shallow;
    double reading_w = s->columns * (in_place ? 1.6 * words : 6 * words + 20);
    if (!has_dense_rows(w))
        reading_w =
            11 * words * (product->columns > 4 ? s->whole : 2 * s->columns) + 20 * s->columns;
    double reading_x = (has_dense_rows(product->x) ? 0.5 : 6) * words + (is_shallow ? 20 : 7);
    return s->rows * (s->columns * step * words + lane_sums + reading_x) + reading_w;
}

static double cost_of_column_tiles(const sizes *s)
{
    return s->words * (s->rows * (s->whole + (double)s->lanes / 2) + 1.2 * s->whole);
}

static double cost_of_others(const ht_product *product, const sizes *s)
{
    bool has_columns = ht_has_dense_weight_columns(product->w);
    double lanes = (double)s->lanes;
    if (!has_columns && suits_decoding_loops(product))
        return 1200 +
               s->rows * (1.6 * s->quads * s->words + 3.4 * s->whole + 0.6 * lanes * s->vectors) +
               s->columns * (s->words + 24);
    double used = HT_KERNELS(ht_product_kernels, product)->folds ? s->quads : s->whole;
    double reading_w = (has_columns ? 4 : 9) + 0.2 * (double)ht_min(product->rows, 12);
    return 600 + s->rows * (s->words * (used + lanes / 2) + 0.15 * s->whole) +
           s->whole * s->words * reading_w;
}

/* The others read large weights faster, unless dot tiles have much to gain in arithmetic. */
static bool allows_dot_tiles(const ht_product *product)
{
    const ht_tensor *w = dotted_weights(product);
    if (!w || product->columns <= MOST_DOTTED_COLUMNS)
        return w;
    return product->rows <= MOST_LIGHT_ROWS &&
           (weight_count(product) <= CACHED_WEIGHTS ||
            (product->rows > 2 && (product->kind == HT_F32_WORDS || product->rows <= 4) &&
             !ht_is_fp8(w->dtype)));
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
    double cost = by_columns ? cost_of_column_tiles(&s) : cost_of_others(product, &s);
    double dotted = by_dots ? cost_of_dot_tiles(product, &s) : cost;
    product->few.kernel = dotted < cost ? HT_DOT_TILES : HT_COLUMN_TILES;
    /* A multiply-add takes 0.12 ns, but so light a task gains less than most from a thread. */
    *nanoseconds = ((dotted < cost ? dotted : cost) + 400) * 0.1;
    return by_columns || dotted < cost;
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
