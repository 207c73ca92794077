/* Chooses a product's route, and how its operands go through the caches. */
#include "matmul/gemm_cuts.h"
#include "matmul/gemv.h"

enum {
    FEWEST_STREAMING_ROWS = 12,
    MOST_STREAMING_ROWS = 40,
    FEWEST_I16_ROWS = 16,
    FEWEST_I16_COLUMNS = 32,
    MOST_BORROWING_PANELS = 4, /* any more repay staging a layer's pixels */
    SLAB = 32 * HT_I16_BLOCK,  /* of x's depth, that a block holds at a time */
    BLOCK_BYTES = 4 << 20,     /* it is read in order, so it need not fit a near cache */
    FEWEST_BLOCK_ROWS = 16 * HT_STRIP_ROWS,
    NEAR_BYTES = 256 << 10, /* stay in the second cache beside the other operand */
    SET_BYTES = 512 << 10,  /* likewise, when that goes past */
    CLOSE_BYTES = 32 << 10, /* stay in the first */
    HELD_BYTES = 384 << 10,
    FETCHED_BYTES = 8 << 10, /* the processor keeps up with less by itself */
    FAR_BYTES = 1 << 20,
    FAR_RESULT_BYTES = 8 << 20,
    BYTES_PER_NANOSECOND = 64, /* about the most that one core reads from memory */
    MOST_LENT_BLOCKS = 4       /* of sums, in a task */
};

static bool x_suits_bf16(const ht_product *product)
{
    const ht_tensor *x = ht_x_of(product);
    if (product->layer)
        return ht_image_suits_bf16(x);
    if (ht_has_segments(x))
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

static double bytes_of_weights(const ht_product *product)
{
    return (double)product->columns * (double)product->depth *
           (double)ht_element_bytes(product->w->tensor.dtype);
}

static bool weights_are_small(const ht_product *product)
{
    return bytes_of_weights(product) <= NEAR_BYTES;
}

static bool weights_are_words(const ht_product *product)
{
    const ht_weights *w = product->w;
    return w->in_panels && w->kind == product->kind &&
           (w->kind != HT_F32_WORDS || w->tensor.dtype == HT_F32);
}

/* No other panel will want x. If it is held, it goes past in slabs that stay in a near cache. */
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

static bool can_lend_x(const ht_product *product)
{
    const ht_tensor *x = product->x;
    return !product->layer && product->kind != HT_I16_PAIRS && !x->scales.data &&
           x->strides[x->rank - 1] == 1 && ht_has_even_rows(product);
}

static bool x_is_words(const ht_product *product)
{
    return product->kind == HT_F32_WORDS ? product->x->dtype == HT_F32
                                         : product->x->dtype == HT_BF16 && product->depth % 2 == 0;
}

static int64_t deepest_part(const ht_product *product, bool makes_rows)
{
    int64_t close = ht_close_steps(product->sums_pitch);
    if (product->kind == HT_I16_PAIRS)
        return HT_I16_BLOCK;
    if (product->kind == HT_F32_WORDS)
        return product->math == HT_MATH_STRICT || product->use == HT_STREAMED ? close
                                                                              : HT_I16_BLOCK;
    if (product->use == HT_STREAMED)
        return 2 * close;
    if (!weights_are_words(product) || ht_has_segments(&product->w->tensor))
        return HT_I16_BLOCK;
    return makes_rows ? 2 * HT_I16_BLOCK : 2 * HT_MOST_PART_STEPS;
}

/* It decides the order of each sum. A shallow last part would be too short to fetch the next in. */
static int64_t part_depth_for(const ht_product *product, bool makes_rows)
{
    int64_t most = deepest_part(product, makes_rows);
    if (product->depth <= most || product->kind == HT_I16_PAIRS || product->math == HT_MATH_STRICT)
        return most;
    int64_t even = ht_ceil_div(product->depth, ht_ceil_div(product->depth, most));
    return ht_round_up(even, ht_has_segments(&product->w->tensor) ? 128 : 64);
}

/* Panels share each group of rows where that saves making it again, and where they are so shallow
 * that the result is best written along its rows. */
static int64_t set_panels_for(const ht_product *product, bool makes_rows)
{
    const ht_tensor *out = &product->result->out;
    if (product->columns <= product->sums_pitch || product->depth == 0 ||
        out->strides[out->rank - 1] != 1)
        return 1;
    int64_t bytes = makes_rows ? SET_BYTES : CLOSE_BYTES;
    int64_t panels =
        ht_min(bytes / ht_part_bytes(product), ht_ceil_div(product->columns, product->sums_pitch));
    return ht_clamp(panels, 1, HT_MOST_SET_PANELS);
}

static double bytes_of(const ht_product *product, int64_t columns, ht_dtype dtype)
{
    return (double)product->batches * (double)product->rows * (double)columns *
           (double)ht_element_bytes(dtype);
}

/* What the kernel fetches early. It fetches a lent x by itself, so weights may take their turn. */
static void plan_fetching(ht_product *product)
{
    double weights = bytes_of_weights(product);
    product->x_is_far = product->lends_x && product->rows > 1 &&
                        bytes_of(product, product->depth, product->x->dtype) > FAR_BYTES;
    product->result_is_far =
        product->columns > 2 * product->sums_pitch &&
        bytes_of(product, product->columns, product->result->out.dtype) > FAR_RESULT_BYTES;
    product->use = use_of_weights(product);
    if (product->lends_x && product->use == HT_NEAR && weights > FETCHED_BYTES &&
        weights * (double)product->batches > NEAR_BYTES)
        product->use = HT_REUSED;
}

/* The kernel makes words of a few rows just before it needs them, and again for each set. A held
 * block is made once, which is better for many panels if it stays near, or has few rows. */
static bool gains_from_making_late(const ht_product *product)
{
    double part = (double)ht_min(product->depth, HT_I16_BLOCK) * (double)product->columns * 4;
    double block = (double)ht_min(product->rows, HT_BLOCK_ROWS) * (double)product->depth * 4;
    return product->columns <= product->sums_pitch ||
           (product->rows > MOST_STREAMING_ROWS && (part <= SET_BYTES || block > HELD_BYTES));
}

static void plan_operands(ht_product *product)
{
    bool can_lend = can_lend_x(product), are_words = can_lend && x_is_words(product);
    bool makes_rows = can_lend && !are_words && gains_from_making_late(product);
    product->lends_x = are_words || makes_rows;
    plan_fetching(product);
    product->part_depth = part_depth_for(product, makes_rows);
    product->set_panels = set_panels_for(product, makes_rows);
    product->slab = product->layer || product->lends_x ? ht_max(product->depth, 1) : SLAB;
    if (streams_x(product) && !product->lends_x) {
        int64_t most = product->kind == HT_F32_WORDS ? HT_I16_BLOCK : 2 * HT_I16_BLOCK;
        product->slab = most < product->part_depth ? most : most - most % product->part_depth;
    }
}

/* Each block makes words of the weights again. */
static int64_t most_block_rows(const ht_product *product)
{
    /* Where memory sets the pace, what it fetches past a part should last until the next. */
    if (product->x_is_far && product->depth > product->part_depth &&
        2 * product->columns <= product->sums_pitch)
        return HT_BLOCK_ROWS;
    if (product->lends_x)
        return HT_BLOCK_ROWS * (product->set_panels <= 4 ? MOST_LENT_BLOCKS : 1);
    if (product->patch_source != HT_COPIED_ROWS || product->rows <= FEWEST_BLOCK_ROWS / 4)
        return HT_BLOCK_ROWS;
    int64_t row_bytes = 4 * ht_row_pitch(ht_min(product->depth, product->slab), product->kind);
    if (product->use != HT_NEAR)
        return ht_clamp(BLOCK_BYTES / row_bytes, FEWEST_BLOCK_ROWS / 4, HT_BLOCK_ROWS);
    bool are_ready = weights_are_words(product) && weights_are_small(product);
    return are_ready
               ? ht_clamp(CLOSE_BYTES * 3 / 2 / row_bytes, FEWEST_BLOCK_ROWS / 4, HT_BLOCK_ROWS)
               : ht_clamp(NEAR_BYTES / row_bytes, FEWEST_BLOCK_ROWS, HT_BLOCK_ROWS);
}

/* Reading a weight costs about as much as four rows, and a row as 16 columns. A result costs as
 * much as 32 steps, or 12 where nothing but the tile handles it. */
static double nanoseconds_for(const ht_product *product)
{
    int64_t steps = product->lends_x ? (product->depth >> (product->kind != HT_F32_WORDS)) + 12
                                     : product->depth + 32;
    return (double)product->batches * (double)(product->rows + 4) *
           (double)(product->columns + 16) * (double)steps * (1.0 / 120);
}

/* A model's weights are too many for the near caches, whatever one layer's size. So with few rows,
 * reading them takes longer than the arithmetic. */
int ht_workers_for_product(const ht_call *call, const ht_product *product, double nanoseconds)
{
    double reading =
        (double)product->batches * bytes_of_weights(product) * (1.0 / BYTES_PER_NANOSECOND);
    return ht_workers_for(call, INT64_MAX, reading > nanoseconds ? reading : nanoseconds);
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

    bool may_borrow =
        product->columns <= MOST_BORROWING_PANELS * product->sums_pitch && !w->tensor.scales.data;
    product->patch_source = product->layer ? ht_choose_patch_source(product->layer, product->kind,
                                                                    product->math, may_borrow)
                                           : HT_COPIED_ROWS;

    plan_operands(product);
    ht_cut_product(product, most_block_rows(product),
                   ht_workers_for_product(call, product, nanoseconds_for(product)));
    product->worker_bytes = ht_product_worker_bytes(product);
}
