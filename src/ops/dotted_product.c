#include "ops/dotted_product.h"

#include "kernels/dot_tiles.h"
#include "ops/operand.h"

enum {
    MOST_ROWS = 24, /* unless the columns are few */
    MOST_COLUMNS = 48,
    WIDEST_TASK = 64,
    TALLEST_TASK = 256,
    SLAB_BYTES = 16 << 10, /* of the rows that are used again and again */
    SHALLOWEST_SLAB = 512,
    NEAR_ELEMENTS = 1 << 18,
    CACHED_ELEMENTS = 1 << 20
};

typedef struct {
    float *sums, *bias, *copies;
    size_t bytes;
} worker;

static inline worker lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker own;
    own.sums = ht_take(&arena, product->block_rows * product->sums_pitch, sizeof(float));
    own.bias = ht_take(&arena, product->width, sizeof(float));
    own.copies = ht_take(&arena, (HT_DOTTED_ROWS + product->width) * ht_dotted_pitch(product->slab),
                         sizeof(float));
    own.bytes = arena.used;
    return own;
}

static int64_t even_share(int64_t count, int64_t parts, int64_t unit)
{
    return parts == 1 ? count : ht_min(ht_round_up(ht_ceil_div(count, parts), unit), count);
}

/* What decides the cost of a product. */
typedef struct {
    double rows, columns;
    double vectors; /* of f32, along the depth */
    int64_t lanes;
    bool x_is_dense, w_is_dense; /* along the depth */
    bool w_in_place;
    bool has_pairs, dots_pairs; /* on the other routes, and on this */
} traits;

static bool has_dense_rows(const ht_tensor *tensor)
{
    return tensor->strides[tensor->rank - 1] == 1;
}

static bool is_exact_in_bf16(const ht_tensor *tensor)
{
    return ht_is_exact_in_bf16(tensor->dtype) && !tensor->scales.data;
}

static traits traits_of(const ht_product *product)
{
    const ht_tensor *x = product->x, *w = &product->w->tensor;
    int64_t lanes = HT_KERNELS(ht_dot_tile_kernels, product)->lanes;
    bool has_pairs = ht_choose_words(product, product->target, w) != HT_F32_WORDS;
    bool x_in_place = has_dense_rows(x) && !x->scales.data;
    return (traits){
        .rows = (double)product->rows,
        .columns = (double)product->columns,
        .vectors = (double)((product->depth + lanes - 1) >> __builtin_ctzll((uint64_t)lanes)),
        .lanes = lanes,
        .x_is_dense = has_dense_rows(x),
        .w_is_dense = has_dense_rows(w),
        .w_in_place = has_dense_rows(w) && !w->scales.data && !ht_is_fp8(w->dtype) &&
                      product->depth >= lanes &&
                      (w->dtype == HT_F32 || (w->dtype == x->dtype && x_in_place)),
        .has_pairs = has_pairs,
        .dots_pairs = HT_KERNELS(ht_product_kernels, product)->has_bf16_pairs &&
                      is_exact_in_bf16(x) && is_exact_in_bf16(w) && product->depth >= 2 * lanes};
}

/* It orders the sums, so it must not depend on the tasks. */
static int64_t slab_for(const ht_product *product, const traits *t)
{
    if (product->depth <= SHALLOWEST_SLAB)
        return product->depth;
    int64_t reused = ht_min(product->rows, product->columns) * ht_element_bytes(product->x->dtype);
    if (!t->w_in_place)
        reused = 4 * (product->rows <= HT_DOTTED_ROWS && t->w_is_dense ? ht_max(product->rows, 4)
                                                                       : product->columns);
    int64_t most = ht_max(SLAB_BYTES / reused, SHALLOWEST_SLAB);
    return even_share(product->depth, ht_parts_of(product->depth, most), 64);
}

static double whole_vectors(const ht_product *product, const traits *t)
{
    return (double)((product->columns + t->lanes - 1) & -t->lanes);
}

/* Costs are in multiply-adds of vectors, for one batch. They were fitted on Zen 5. */
static double cost_of_dots(const ht_product *product, const traits *t)
{
    double words = t->dots_pairs ? t->vectors / 2 : t->vectors;
    /* With few registers, tiles are small, and widening in them competes with the arithmetic. */
    ht_dtype x_type = t->lanes < 16 && !t->dots_pairs ? product->x->dtype : HT_F32;
    double step = x_type == HT_BF16 ? 1.7 : x_type == HT_F16 ? 1.25 : 1.05;
    double lane_sums = 5.0 * (double)ht_parts_of(product->depth, product->slab);
    double reading_w = t->w_in_place ? 1.6 * t->columns * words : t->columns * (6 * t->vectors + 8);
    if (!t->w_is_dense)
        reading_w =
            11.5 * words * (product->columns > 4 ? whole_vectors(product, t) : 2 * t->columns) +
            8 * t->columns;
    double reading_x = 0.7 * t->vectors + (product->depth < t->lanes ? 16 : 0);
    return t->rows * (t->columns * (step * words + lane_sums) + reading_x) + reading_w;
}

static double cost_of_others(const ht_product *product, const traits *t)
{
    double words = t->has_pairs ? t->vectors / 2 : t->vectors, columns = whole_vectors(product, t);
    double reading_x = (t->x_is_dense ? 2.7 : 1) * t->vectors;
    double each = 1.15 * words + 0.6, reading_w = 7 * words;
    if (!t->w_is_dense || product->w->in_panels) {
        reading_w = 2.4 * t->vectors;
        each *= product->columns <= t->lanes && product->rows <= 8 ? 1.7 : 1;
    } else if (product->rows <= 9) {
        reading_w = words + 12;
        each = (product->rows > 2 ? 1.5 : 1.15) * words + 0.6;
    }
    return 500 + t->rows * (columns * each + reading_x) + columns * reading_w;
}

/* The other routes read large weights faster, unless these tiles have much to gain in arithmetic.
 */
static bool is_bound_by_memory(const ht_product *product, const traits *t)
{
    return product->columns > WIDEST_TASK &&
           t->columns * (double)product->depth > CACHED_ELEMENTS &&
           (product->rows <= 2 || (t->has_pairs && product->rows > 4) ||
            ht_is_fp8(product->w->tensor.dtype));
}

bool ht_plan_dotted_product(const ht_call *call, ht_product *product)
{
    if (product->math == HT_MATH_STRICT || product->depth == 0 || !product->w->tensor.data ||
        (product->rows > MOST_ROWS && product->columns > MOST_COLUMNS))
        return false;
    product->target = call->target;
    traits t = traits_of(product);
    product->slab = slab_for(product, &t);
    double cost = cost_of_dots(product, &t);
    if (cost > cost_of_others(product, &t) || is_bound_by_memory(product, &t))
        return false;

    /* A multiply-add takes 0.12 ns, but so light a task gains less than most from a thread. */
    int workers = ht_workers_for(call, INT64_MAX, (double)product->batches * (cost + 400) * 0.1);
    int64_t blocks = ht_parts_of(product->rows, TALLEST_TASK),
            bands = ht_parts_of(product->columns, WIDEST_TASK);
    if (workers > 1 && product->batches < 4 * workers && product->batches % workers != 0) {
        int64_t *longer = product->rows > product->columns ? &blocks : &bands;
        *longer = ht_round_up(*longer, workers);
    }
    product->use = (double)product->batches * (double)(product->rows + product->columns) *
                               (double)product->depth >
                           NEAR_ELEMENTS
                       ? HT_STREAMED
                       : HT_NEAR;
    product->block_rows = even_share(product->rows, blocks, product->rows > 32 ? 4 : 1);
    product->width = even_share(product->columns, bands, product->columns > 32 ? 4 : 1);
    product->sums_pitch = product->width + 3;
    product->blocks = ht_parts_of(product->rows, product->block_rows);
    product->bands = ht_parts_of(product->columns, product->width);
    product->workers = (int)ht_min(workers, product->batches * product->blocks * product->bands);
    product->worker_bytes = lay_out_worker(product, NULL).bytes;
    return true;
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    const ht_tensor *weights = &product->w->tensor;
    worker own = lay_out_worker(product, scratch);
    int64_t place[3], index[HT_MAX_RANK];
    ht_unravel(place, number, 3, (int64_t[]){product->batches, product->blocks, product->bands});
    int64_t above = place[1] * product->block_rows, first = place[0] * product->rows + above;
    int64_t rows = ht_min(product->rows - above, product->block_rows),
            column = place[2] * product->width;
    int64_t columns = ht_min(product->columns - column, product->width);
    int rank = weights->rank;
    ht_unravel(index, place[0], rank - 2, weights->shape);
    index[rank - 2] = column;
    for (int64_t start = 0; start < product->depth; start += product->slab) {
        ht_matrix x, w;
        index[rank - 1] = start;
        ht_place_matrix(&w, weights, index, rank - 2, rank - 1);
        w.rows = columns;
        w.columns = ht_min(w.columns, product->slab);
        for (int64_t row = 0; row < rows; row += x.rows) {
            ht_place_rows(&x, product->x, first + row, rows - row, start, product->slab);
            HT_KERNELS(ht_dot_tile_kernels, product)
                ->multiply(own.sums + row * product->sums_pitch, product->sums_pitch, &x, &w,
                           (ht_dotting){start > 0, product->use == HT_STREAMED}, own.copies);
        }
    }
    ht_sums sums = {own.sums, product->sums_pitch, column, columns,
                    ht_read_bias(product->result, own.bias, column, columns)};
    ht_finish_rows(product->result, &sums, first, rows);
}

void ht_run_dotted_product(const ht_call *call, const ht_product *product)
{
    ht_parallel(call, product->batches * product->blocks * product->bands, run_task, product);
}
