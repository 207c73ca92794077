/* Chooses a product's route, and cuts it into tasks. */
#include "ops/product.h"
#include "ops/row_block.h"

enum {
    MOST_DOTTED_ROWS = 9,      /* where the rows of w are dense */
    MOST_SEGMENTED_ROWS = 6,   /* of pairs, where scales change along them too */
    DOTTED_DEPTH_PER_ROW = 32, /* in words, that repays summing the lanes */
    MOST_SWEPT_ROWS = 12,      /* where its columns are */
    SWEPT_DEPTH_PER_ROW = 16,
    MOST_STREAMING_ROWS = 40,
    FEWEST_I16_ROWS = 16,
    FEWEST_I16_COLUMNS = 32,
    SLAB = 32 * HT_I16_BLOCK, /* of x's depth, that a block holds at a time */
    BLOCK_BYTES = 4 << 20,    /* it is read in order, so it need not fit a near cache */
    TASKS_PER_WORKER = 4,
    TASK_STEPS = 16384, /* of one row and one panel */
    MOST_BAND_PANELS = 32,
    NEAR_WEIGHT_BYTES = 256 << 10,
    NEAR_BLOCK_BYTES = 48 << 10, /* beside such weights; any less, and starting tasks shows */
    FEW_ROWS_TASK_BYTES = 4 << 20,
    WIDEST_FEW_ROWS_TASK = 2048
};

static bool x_suits_bf16(const ht_product *product)
{
    const ht_tensor *x = ht_x_of(product);
    if (product->layer)
        return ht_image_suits_bf16(x);
    if (x->scales.data && x->scales.strides[x->rank - 1] != 0)
        return false;
    return ht_is_exact_in_bf16(x->dtype) && !(x->scales.data && ht_has_f32_range(x->dtype));
}

ht_words ht_choose_words(const ht_product *product, int target, const ht_tensor *w)
{
    const ht_product_kernels *kernels = ht_product_kernels_by_target[target];
    if (product->math == HT_MATH_STRICT)
        return HT_F32_WORDS;
    if (kernels->has_bf16_pairs && x_suits_bf16(product) && ht_is_exact_in_bf16(w->dtype) &&
        ht_scales_suit_pairs(w))
        return HT_BF16_PAIRS;
    bool worthwhile = product->rows >= FEWEST_I16_ROWS && product->columns >= FEWEST_I16_COLUMNS &&
                      product->depth >= FEWEST_I16_COLUMNS;
    return product->math == HT_MATH_FAST && kernels->has_i16_pairs && worthwhile ? HT_I16_PAIRS
                                                                                 : HT_F32_WORDS;
}

static bool has_dense_columns(const ht_weights *w)
{
    return w->panels || w->tensor.strides[w->tensor.rank - 2] == 1;
}

static bool suits_few_rows(const ht_product *product)
{
    int64_t rows = product->rows;
    if (product->math == HT_MATH_STRICT || product->w->kind != HT_F32_WORDS)
        return false;
    if (has_dense_columns(product->w))
        return rows <= 4 ||
               (rows <= MOST_SWEPT_ROWS && product->depth >= rows * SWEPT_DEPTH_PER_ROW);
    const ht_scales *scales = &product->w->tensor.scales;
    bool in_segments = scales->data && scales->strides[product->w->tensor.rank - 1] != 0;
    return rows <= (in_segments && product->x_is_bf16 ? MOST_SEGMENTED_ROWS : MOST_DOTTED_ROWS) &&
           product->depth >> product->x_is_bf16 >= rows * DOTTED_DEPTH_PER_ROW;
}

static void plan_few_rows(ht_product *product, int workers)
{
    product->block_rows = product->rows;
    if (product->columns <= product->width)
        return;
    const ht_tensor *w = &product->w->tensor;
    int64_t panels = ht_ceil_div(product->columns, product->width);
    int64_t row_bytes = ht_max(product->depth, 1) * ht_element_bytes(w->dtype);

    /* Weights that are dense across the rows need wide tasks, to be read in long runs. */
    bool across = !product->w->panels && has_dense_columns(product->w);
    int64_t widest = across ? WIDEST_FEW_ROWS_TASK
                            : ht_min(FEW_ROWS_TASK_BYTES / row_bytes, WIDEST_FEW_ROWS_TASK);
    int64_t tasks = ht_ceil_div(panels, ht_max(widest / product->width, 1));
    tasks = ht_round_up(tasks, ht_ceil_div(workers, product->batches));
    product->sums_pitch = product->width *= ht_ceil_div(panels, tasks);
}

static ht_panel_use use_of_weights(const ht_product *product)
{
    const ht_weights *w = product->w;
    bool are_words = w->panels && w->kind == product->kind &&
                     (w->kind != HT_F32_WORDS || w->tensor.dtype == HT_F32);
    if (are_words &&
        ht_ceil_div(product->columns, w->width) <= NEAR_WEIGHT_BYTES / ht_max(w->panel_bytes, 1))
        return HT_NEAR;
    /* Sums of reused weights are cut differently, which a strict row's bits must not show. */
    return product->rows <= MOST_STREAMING_ROWS || product->math == HT_MATH_STRICT ? HT_STREAMED
                                                                                   : HT_REUSED;
}

static void plan_blocks(ht_product *product, int workers)
{
    int64_t row_bytes = 4 * ht_row_pitch(ht_min(product->depth, product->slab), product->kind);
    int64_t most = ht_clamp((product->use == HT_NEAR ? NEAR_BLOCK_BYTES : BLOCK_BYTES) / row_bytes /
                                HT_STRIP_ROWS,
                            4, HT_BLOCK_ROWS / HT_STRIP_ROWS);
    most = product->patch_source != HT_COPIED_ROWS ? HT_BLOCK_ROWS / HT_STRIP_ROWS : most;
    int64_t strips = ht_ceil_div(product->rows, HT_STRIP_ROWS), blocks = ht_ceil_div(strips, most);
    int64_t others = product->batches * ht_ceil_div(product->columns, product->width);
    if (workers > 1 && others < (int64_t)workers * TASKS_PER_WORKER && others % workers != 0)
        blocks = ht_round_up(blocks, workers);
    product->block_rows = ht_ceil_div(strips, blocks) * HT_STRIP_ROWS;
}

/* Panels that are little work share a task, and the cost of starting it. */
static void plan_bands(ht_product *product, int workers)
{
    int64_t panels = ht_ceil_div(product->columns, product->width);
    if (panels == 1 || product->depth == 0 || product->depth > product->slab)
        return;
    int64_t most =
        ht_clamp(TASK_STEPS / (product->block_rows * (product->depth + 8)), 1, MOST_BAND_PANELS);
    int64_t others = product->batches * ht_ceil_div(product->rows, product->block_rows);
    int64_t bands = ht_round_up(ht_ceil_div(panels, most), ht_ceil_div(workers, others));
    product->width *= ht_ceil_div(panels, bands);
}

void ht_plan_product(const ht_call *call, ht_product *product)
{
    const ht_weights *w = product->w;
    product->target = call->target;
    product->sums_pitch = product->width = HT_KERNELS(ht_product_kernels, call)->panel_width;
    product->slab = product->layer ? ht_max(product->depth, 1) : SLAB;
    product->kind =
        w->kind == HT_I16_PAIRS ? w->kind : ht_choose_words(product, call->target, &w->tensor);
    product->x_is_bf16 = product->kind == HT_BF16_PAIRS && !ht_x_of(product)->scales.data;
    product->few_rows = suits_few_rows(product);
    if (product->few_rows)
        product->kind = HT_F32_WORDS;

    bool may_borrow = ht_gains_from_borrowing(product) && !w->tensor.scales.data;
    product->patch_source = product->layer && !product->few_rows
                                ? ht_choose_patch_source(product->layer, product->kind, may_borrow)
                                : HT_COPIED_ROWS;
    product->use = use_of_weights(product);

    /* Reading a weight costs about as much as four rows, and a result as 32 steps. */
    double work = (double)product->batches * (double)(product->rows + 4) *
                  (double)product->columns * (double)(product->depth + 32);
    int workers = ht_workers_for(call, INT64_MAX, work / 120);
    if (product->few_rows) {
        plan_few_rows(product, workers);
    } else {
        plan_blocks(product, workers);
        plan_bands(product, workers);
    }
    product->blocks = ht_ceil_div(product->rows, product->block_rows);
    product->bands = ht_ceil_div(product->columns, product->width);
    product->workers = (int)ht_min(workers, product->batches * product->blocks * product->bands);
    product->worker_bytes = ht_product_worker_bytes(product);
}
