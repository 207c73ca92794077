/* Chooses a product's route, and cuts it into tasks. */
#include "ops/few_rows.h"
#include "ops/row_block.h"

enum {
    FEWEST_STREAMING_ROWS = 12,
    MOST_STREAMING_ROWS = 40,
    FOLDING_ROWS = 6, /* take as long to multiply as weights do to fold */
    FEWEST_I16_ROWS = 16,
    FEWEST_I16_COLUMNS = 32,
    SLAB = 32 * HT_I16_BLOCK, /* of x's depth, that a block holds at a time */
    BLOCK_BYTES = 4 << 20,    /* it is read in order, so it need not fit a near cache */
    FEWEST_BLOCK_STRIPS = 4,
    TASKS_PER_WORKER = 4,
    TASK_STEPS = 16384, /* of one row and one panel */
    MOST_BAND_PANELS = 32,
    NEAR_WEIGHT_BYTES = 256 << 10,
    NEAR_BLOCK_BYTES = 48 << 10 /* beside such weights; any less, and starting tasks shows */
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

static bool weights_are_small(const ht_product *product)
{
    return (double)product->columns * (double)product->depth *
               (double)ht_element_bytes(product->w->tensor.dtype) <=
           NEAR_WEIGHT_BYTES;
}

static bool weights_are_words(const ht_product *product)
{
    const ht_weights *w = product->w;
    return w->in_panels && w->kind == product->kind &&
           (w->kind != HT_F32_WORDS || w->tensor.dtype == HT_F32);
}

/* No other panel will want a block of x, so it goes past in slabs that stay in a near cache. */
static bool streams_x(const ht_product *product)
{
    return !product->layer && product->columns <= product->sums_pitch &&
           product->rows >
               ht_min(ht_max(2 * product->columns, FEWEST_STREAMING_ROWS), MOST_STREAMING_ROWS);
}

static ht_panel_use use_of_weights(const ht_product *product)
{
    bool are_few = product->rows <= MOST_STREAMING_ROWS;
    if (streams_x(product) ||
        (weights_are_small(product) && (!are_few || weights_are_words(product))))
        return HT_NEAR;
    /* Sums of reused weights are cut differently, which a strict row's bits must not show. */
    return are_few || product->math == HT_MATH_STRICT ? HT_STREAMED : HT_REUSED;
}

/* Folding changes the order of a sum, so the choice may not follow the threads, nor under strict
 * math the batch. Costs are for one row, in eighths of a cycle. */
static bool gains_from_folding(const ht_product *product)
{
    const ht_tensor *w = &product->w->tensor;
    bool pairs = product->kind == HT_BF16_PAIRS;
    if (!HT_KERNELS(ht_product_kernels, product)->folds || product->math == HT_MATH_STRICT ||
        product->kind == HT_I16_PAIRS ||
        (pairs && w->scales.data && w->scales.strides[w->rank - 1] != 0))
        return false;
    int64_t lanes = product->sums_pitch / 4, before_last = (product->columns - 1) & (4 * lanes - 1);
    int64_t vectors = (before_last & (lanes - 1)) / HT_QUAD + 1;
    int64_t runs = product->patch_source == HT_COPIED_ROWS ? 1 : ht_runs_in_patch(product->layer);
    int64_t steps = (product->depth + pairs) >> pairs, length = runs == 1 ? steps : steps / runs;
    double each_run = (double)(ht_round_up(length, HT_QUAD) * vectors + (length % HT_QUAD ? 4 : 0));
    double folded = (double)runs * each_run * (1 + FOLDING_ROWS / (double)product->rows) + 24;
    /* A tile of one plain vector waits for its loads. */
    return length >= HT_QUAD && folded < (double)steps * (before_last < lanes ? 4.6 : 3.6);
}

/* Each block makes words of the weights again, unless they are words already. */
static int64_t most_strips(const ht_product *product)
{
    if (product->patch_source != HT_COPIED_ROWS ||
        product->rows <= FEWEST_BLOCK_STRIPS * HT_STRIP_ROWS)
        return HT_BLOCK_ROWS / HT_STRIP_ROWS;
    int64_t strip_bytes =
        4 * HT_STRIP_ROWS * ht_row_pitch(ht_min(product->depth, product->slab), product->kind);
    int64_t bytes = BLOCK_BYTES, fewest = FEWEST_BLOCK_STRIPS;
    if (product->use == HT_NEAR) {
        bool are_ready = weights_are_words(product) && weights_are_small(product);
        bytes = are_ready ? NEAR_BLOCK_BYTES : NEAR_WEIGHT_BYTES;
        fewest *= are_ready ? 1 : 4;
    }
    return ht_clamp(bytes / strip_bytes, fewest, HT_BLOCK_ROWS / HT_STRIP_ROWS);
}

static void plan_blocks(ht_product *product, int workers)
{
    int64_t strips = ht_ceil_div(product->rows, HT_STRIP_ROWS),
            blocks = ht_parts_of(strips, most_strips(product));
    int64_t others = product->batches * ht_parts_of(product->columns, product->width);
    if (workers > 1 && others < (int64_t)workers * TASKS_PER_WORKER && others % workers != 0)
        blocks = ht_round_up(blocks, workers);
    product->block_rows = ht_parts_of(strips, blocks) * HT_STRIP_ROWS;
}

/* Panels that are little work share a task, and the cost of starting it. */
static void plan_bands(ht_product *product, int workers)
{
    int64_t panels = ht_parts_of(product->columns, product->width);
    if (panels == 1 || product->depth == 0 || product->depth > product->slab)
        return;
    int64_t most =
        ht_clamp(TASK_STEPS / (product->block_rows * (product->depth + 8)), 1, MOST_BAND_PANELS);
    int64_t others = product->batches * ht_parts_of(product->rows, product->block_rows);
    int64_t bands = ht_round_up(ht_parts_of(panels, most), ht_parts_of(workers, others));
    product->width *= ht_parts_of(panels, bands);
}

/* Reading a weight costs about as much as four rows, a result as 32 steps, and a row as 16 columns.
 */
static double nanoseconds_for(const ht_product *product)
{
    return (double)product->batches * (double)(product->rows + 4) *
           (double)(product->columns + 16) * (double)(product->depth + 32) * (1.0 / 120);
}

void ht_plan_product(const ht_call *call, ht_product *product)
{
    const ht_weights *w = product->w;
    product->target = call->target;
    product->sums_pitch = product->width = HT_KERNELS(ht_product_kernels, call)->panel_width;

    product->kind =
        w->kind == HT_I16_PAIRS ? w->kind : ht_choose_words(product, call->target, &w->tensor);
    if (ht_plan_few_rows(call, product))
        return;

    bool may_borrow = ht_gains_from_borrowing(product) && !w->tensor.scales.data;
    product->patch_source = product->layer
                                ? ht_choose_patch_source(product->layer, product->kind, may_borrow)
                                : HT_COPIED_ROWS;
    product->folds = gains_from_folding(product);
    product->use = use_of_weights(product);
    product->slab = product->layer ? ht_max(product->depth, 1) : SLAB;
    if (streams_x(product))
        product->slab = product->kind == HT_F32_WORDS ? HT_I16_BLOCK : 2 * HT_I16_BLOCK;

    int workers = ht_workers_for(call, INT64_MAX, nanoseconds_for(product));
    plan_blocks(product, workers);
    plan_bands(product, workers);
    product->blocks = ht_parts_of(product->rows, product->block_rows);
    product->bands = ht_parts_of(product->columns, product->width);
    product->workers = (int)ht_min(workers, product->batches * product->blocks * product->bands);
    product->worker_bytes = ht_product_worker_bytes(product);
}
