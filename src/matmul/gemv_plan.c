/* Cuts a product of few rows into tasks. What orders the sums must not depend on the workers. */
#include "matmul/gemv.h"

#include "matmul/gemv_choice.h"
#include "matmul/kernels/light_tiles.h"

enum {
    SLAB = 16384, /* of x's depth, that is held at a time */
    TILED_SLAB = 4096,
    SLAB_UNIT = 128, /* so that blocks of scales stay whole */
    NEAR_ELEMENTS = 1 << 18,

    MOST_SLICED_COLUMNS = 512,
    SHALLOWEST_SLICE = 512,
    SLICE_DEPTH_PER_ROW = 128, /* that repays adding the slices up */
    SLICE_STEPS = 1 << 18,     /* the fewest multiply-adds that repay one */
    MOST_SLICES = 16,

    SUMMED_COLUMNS = 16, /* whose lanes the decoding loops add up together */
    TASK_BYTES = 4 << 20,
    WIDEST_TASK = 2048,
    TILED_SUMS = 6144, /* of a task, which stay in the first cache */
    WIDEST_DOTTED_TASK = 64,
    TALLEST_DOTTED_TASK = 256
};

static int64_t even_share(int64_t count, int64_t parts, int64_t unit)
{
    return parts == 1 ? count : ht_min((ht_ceil_div(count, parts) + unit - 1) & -unit, count);
}

/* Few panels do not share out evenly, so their depth is cut too. */
static int64_t slices_of(const ht_product *product)
{
    if (product->depth < 2 * SHALLOWEST_SLICE || product->layer || product->batches > 1 ||
        product->columns > MOST_SLICED_COLUMNS || !ht_has_dense_weight_columns(product->w))
        return 1;
    int64_t slices = 1, steps = (product->rows + 2) * ht_max(product->columns, 32);
    int64_t least =
        ht_max(ht_max(SHALLOWEST_SLICE, product->rows * SLICE_DEPTH_PER_ROW), SLICE_STEPS / steps);
    /* Each further cut must gain more, as few machines have the cores for it. */
    for (int64_t depth = product->depth / 2; slices < MOST_SLICES && depth >= least; depth /= 8)
        slices *= 2;
    return slices;
}

static int64_t slab_of(const ht_product *product)
{
    if (product->layer)
        return ht_max(product->depth, 1);
    int64_t most = product->few.kernel == HT_COLUMN_TILES ? TILED_SLAB : SLAB;

    int64_t slabs =
        (ht_parts_of(product->depth, most) + product->few.slices - 1) & -product->few.slices;
    int64_t unit = product->w->kind == HT_I16_PAIRS ? HT_I16_BLOCK : SLAB_UNIT;
    return ht_max(even_share(product->depth, slabs, unit), 1);
}

static void plan_bands(ht_product *product, int workers)
{
    product->block_rows = product->rows;
    if (product->columns <= product->width && workers == 1)
        return;
    const ht_weights *w = product->w;
    int64_t unit = product->few.kernel == HT_COLUMN_TILES || ht_has_dense_weight_columns(w)
                       ? product->width
                       : SUMMED_COLUMNS;
    int64_t units = (product->columns + unit - 1) >> __builtin_ctzll((uint64_t)unit);
    if (workers == 1 && product->columns * product->rows <= TILED_SUMS &&
        product->columns <= WIDEST_TASK) {
        product->sums_pitch = product->width = unit * units;
        return;
    }
    int64_t row_bytes = ht_max(product->depth, 1) * ht_element_bytes(w->tensor.dtype);

    /* Weights that are dense across the rows need wide tasks, to be read in long runs. */
    bool across = !w->in_panels && ht_has_dense_weight_columns(w);
    int64_t widest = across ? WIDEST_TASK : TASK_BYTES / row_bytes;
    if (product->few.kernel == HT_COLUMN_TILES)
        widest = ht_min(widest, TILED_SUMS / product->rows);
    int64_t tasks =
        ht_round_up(ht_parts_of(units, ht_clamp(widest, product->width, WIDEST_TASK) / unit),
                    ht_parts_of(workers, product->batches * product->few.slices));
    product->sums_pitch = product->width = unit * ht_parts_of(units, tasks);
}

bool ht_plan_few_rows(const ht_call *call, ht_product *product)
{
    product->x_is_bf16 = product->kind == HT_BF16_PAIRS && !ht_x_of(product)->scales.data;
    double nanoseconds;
    product->few_rows = ht_choose_few_rows_kernel(product, &nanoseconds);
    if (!product->few_rows)
        return false;
    product->kind = HT_F32_WORDS;
    product->patch_source = HT_COPIED_ROWS;
    double elements = (double)product->batches * (double)(product->rows + product->columns) *
                      (double)product->depth;
    product->use = elements > NEAR_ELEMENTS ? HT_STREAMED : HT_NEAR;
    product->few.holds_x = product->few.kernel == HT_DECODING_LOOPS || !ht_has_even_rows(product);
    product->few.slices = slices_of(product);
    product->slab = slab_of(product);

    int workers = ht_workers_for_product(call, product, (double)product->batches * nanoseconds);
    plan_bands(product, workers);
    product->blocks = ht_parts_of(product->rows, product->block_rows);
    product->bands = ht_parts_of(product->columns, product->width);
    product->workers = (int)ht_min(workers, product->batches * product->blocks * product->bands *
                                                product->few.slices);
    product->worker_bytes = ht_few_rows_worker_bytes(product);
    return true;
}
