/* Chooses how a GEMM's operands go through the caches. */
#include "matmul/gemm.h"

enum {
    DEEPEST_BLOCK = 32 * HT_KC, /* deeper x is packed late, which bounds the scratch */
    FEWEST_BLOCK_ROWS = 4 * HT_MR,
    FEWEST_NEAR_BLOCK_ROWS = 16 * HT_MR, /* for which the weights are made into words again */
    UNPREFETCHED_BYTES = 8 << 10,        /* the processor keeps up with so few by itself */
    MOST_BAND_PANELS = 32,
    TASKS_PER_WORKER = 8
};

/* What the steps of a plan learn on the way. */
typedef struct {
    ht_product *product;
    ht_gemm_plan *plan;
    const ht_engine *engine;
    bool reads_x_as_it_goes; /* from where it lies, rather than a block at a time */
    bool w_is_words, w_is_small;
    bool streams_w; /* past so few rows that memory sets the pace */
} planner;

static double bytes_of(const ht_product *product, int64_t columns, ht_dtype dtype)
{
    return (double)product->batches * (double)product->rows * (double)columns *
           (double)ht_element_bytes(dtype);
}

/* Late words are made again for each set of panels, but in the first cache. A block is made once,
 * which is better for many panels if it stays near, or has few rows. */
static bool gains_from_packing_late(const planner *p)
{
    const ht_product *product = p->product;
    double part = (double)ht_min(product->depth, HT_KC) * (double)product->columns * 4;
    double block = (double)ht_min(product->rows, HT_MC) * (double)product->depth * 4;
    if (product->columns <= p->engine->panel_width)
        return true;
    return p->engine->words != HT_I16_PAIRS && product->rows > HT_MOST_STREAMING_ROWS &&
           (part <= HT_SET_BYTES || block > 1.5 * HT_NEAR_BYTES);
}

static void plan_x(planner *p)
{
    const ht_product *product = p->product;
    const ht_loader *loader = product->x;
    const ht_tensor *x = loader->x;
    ht_gemm_plan *plan = p->plan;
    ht_weight_format words = p->engine->words;
    if (!loader->is_matrix) {
        plan->x_is_words = words != HT_I16_PAIRS;
        plan->x_is_runs = plan->x_is_words && loader->offers_runs(loader, words == HT_BF16_PAIRS);
        return;
    }
    bool is_plain =
        x->strides[x->rank - 1] == 1 && loader->is_even && !loader->choose_rows && !x->scales.data;
    plan->x_is_words =
        is_plain && (words == HT_F32_CODES ? x->dtype == HT_F32
                                           : words == HT_BF16_PAIRS && x->dtype == HT_BF16 &&
                                                 product->depth % 2 == 0);
    plan->packs_late = !plan->x_is_words &&
                       (product->depth > DEEPEST_BLOCK || (is_plain && gains_from_packing_late(p)));
    p->reads_x_as_it_goes = is_plain && (plan->x_is_words || plan->packs_late);
}

static void plan_prefetching(planner *p)
{
    const ht_product *product = p->product;
    ht_gemm_plan *plan = p->plan;
    int64_t width = p->engine->panel_width;
    double weights = ht_bytes_of_weights(product);
    bool are_few = product->rows <= HT_MOST_STREAMING_ROWS;
    bool streams_x =
        product->x->is_matrix && product->columns <= width &&
        product->rows > ht_clamp(2 * product->columns, HT_TALL_MR, HT_MOST_STREAMING_ROWS);
    bool w_is_near = streams_x || (p->w_is_small && (!are_few || p->w_is_words));
    p->streams_w = are_few && !w_is_near;
    plan->prefetches_weights =
        !w_is_near || (p->reads_x_as_it_goes && weights > UNPREFETCHED_BYTES &&
                       weights * (double)product->batches > HT_NEAR_BYTES);
    plan->prefetches_groups =
        p->reads_x_as_it_goes && product->rows > 1 &&
        bytes_of(product, product->depth, product->x->x->dtype) > HT_FAR_BYTES;
    plan->prefetches_blocks =
        w_is_near && !p->reads_x_as_it_goes && !plan->packs_late && !product->grid.ragged_rows;
    plan->result_is_far =
        product->columns > 2 * width &&
        bytes_of(product, product->columns, product->result->out.dtype) > HT_FAR_BYTES;
}

/* It orders the sums, so under strict math it may not follow the number of rows. */
static int64_t choose_kc(const planner *p)
{
    const ht_product *product = p->product;
    bool has_groups = ht_has_scale_groups(&product->w->tensor);
    if (product->w->format == HT_LOW_BIT_CODES) { /* which are decoded in whole parts */
        const ht_low_bit *w = &product->w->low_bit;
        bool has_many_terms =
            w->group % HT_FINEST_SCALE_GROUP || ht_has_flag(w->format, HT_HAS_MINS);
        return p->engine->words == HT_BF16_PAIRS && has_many_terms ? HT_PART : p->engine->kc;
    }
    if (product->math == HT_MATH_STRICT)
        return p->engine->short_kc;
    int64_t most = p->streams_w ? p->engine->short_kc
                   : p->w_is_words && !has_groups
                       ? ht_max(p->engine->long_kc >> p->plan->packs_late, p->engine->kc)
                       : p->engine->kc;
    if (product->depth <= most || p->engine->words == HT_I16_PAIRS)
        return most;
    /* A shallow last part would be too short to prefetch the next in. */
    return ht_round_up(ht_even_share(product->depth, most), has_groups ? 128 : 64);
}

/* Panels share each group of rows where that saves making it again, and where they are so shallow
 * that the result is best written along its rows. */
static void plan_sets(const planner *p)
{
    const ht_product *product = p->product;
    const ht_tensor *out = &product->result->out;
    ht_gemm_plan *plan = p->plan;
    int64_t width = p->engine->panel_width, steps = ht_part_steps(product);
    plan->set_panels = 1;
    if (product->columns > width && steps > 0 && out->strides[out->rank - 1] == 1) {
        int64_t close = p->engine->is_guarded ? HT_CLOSE_BYTES / 2 : HT_CLOSE_BYTES;
        int64_t panels = (plan->packs_late ? HT_SET_BYTES : close) / (steps * width * 4);
        plan->set_panels =
            ht_clamp(ht_min(panels, ht_ceil_div(product->columns, width)), 1, HT_MOST_SET_PANELS);
    }
    plan->group_rows = plan->set_panels > 1 ? HT_MOST_GROUP_ROWS / 2 : HT_MOST_GROUP_ROWS;
    bool transposes = plan->packs_late && !p->reads_x_as_it_goes; /* which needs many rows */
    while (!transposes && plan->group_rows > HT_TALL_MR &&
           plan->group_rows * steps * 4 > HT_GROUP_BYTES)
        plan->group_rows /= 2;
    /* Rows that are redone together share the reading of their panel. */
    if (p->engine->is_guarded && plan->set_panels == 1 && !plan->packs_late)
        plan->group_rows = HT_GUARDED_MC;
}

/* Each block makes the weights into words again. */
static int64_t choose_mc(const planner *p)
{
    const ht_product *product = p->product;
    const ht_gemm_plan *plan = p->plan;
    /* Where memory sets the pace, what it prefetches past a part should last until the next. */
    if (plan->prefetches_groups && product->depth > plan->kc &&
        2 * product->columns <= p->engine->panel_width)
        return HT_MC;
    if (p->reads_x_as_it_goes)
        return plan->set_panels <= 4 ? 4 * HT_MC : HT_MC;
    if (plan->x_is_runs || plan->packs_late || product->rows <= FEWEST_BLOCK_ROWS)
        return HT_MC;
    if (p->engine->row_bytes && !plan->prefetches_blocks) {
        int64_t row_bytes = ht_ceil_div(product->depth + 1, plan->kc) * p->engine->row_bytes;
        return ht_min(HT_GUARDED_BLOCK_BYTES / row_bytes, HT_GUARDED_MC) / HT_MR * HT_MR;
    }
    int64_t row_bytes = ht_row_stride(ht_steps_in(product->depth, p->engine->words) + 1);
    int64_t rows = !plan->prefetches_blocks ? HT_BLOCK_BYTES / row_bytes
                   : p->w_is_words && p->w_is_small
                       ? HT_CLOSE_BYTES * 3 / 2 / row_bytes
                       : ht_max(HT_NEAR_BYTES / row_bytes, FEWEST_NEAR_BLOCK_ROWS);
    return ht_clamp(rows, FEWEST_BLOCK_ROWS, HT_MC) / HT_MR * HT_MR;
}

/* A cell's overheads are what it costs to make a weight into words, in rows, and a row, in columns.
 * Cells side by side also fight over a cache line in each row of a shallow result. */
static void plan_grid(const planner *p, int workers)
{
    ht_product *product = p->product;
    ht_grid_axis *axes = product->grid.axes;
    int64_t width = p->engine->panel_width, set = p->plan->set_panels, mc = choose_mc(p);
    int64_t panels = HT_TASK_STEPS / ht_min(product->rows, mc) / (product->depth + 8);
    int64_t band = set * ht_clamp(panels / set, 1, MOST_BAND_PANELS / set);
    double row_cost = (p->engine->is_guarded                          ? HT_DITHERING_COLUMNS
                       : p->reads_x_as_it_goes && p->plan->x_is_words ? 4
                                                                      : 16) +
                      1200 / (double)(product->depth + 8);
    axes[HT_BATCH_AXIS] =
        (ht_grid_axis){product->batches, 1, 1, 1, .overhead = product->batches_are_groups};
    if (product->batches > 1)
        axes[HT_BATCH_AXIS].most = ht_max(ht_min(panels * width / product->columns,
                                                 product->batches / (TASKS_PER_WORKER * workers)),
                                          1);
    axes[HT_ROW_AXIS] = (ht_grid_axis){product->rows, HT_MR, HT_MR, mc,
                                       .overhead = p->w_is_words           ? 4
                                                   : p->engine->is_guarded ? 32
                                                                           : 8};
    /* A guard decides for a whole panel, which may not follow the thread count. */
    int64_t least = p->engine->is_guarded ? width : width / 2;
    axes[HT_COLUMN_AXIS] =
        (ht_grid_axis){product->columns, least, width, band * width, .overhead = row_cost};
    product->grid.interleaves_batches = product->batches_are_groups;
    ht_partition(&product->grid, workers);
}

void ht_plan_gemm(const ht_call *call, ht_product *product, const ht_engine *engine)
{
    const ht_weights *w = product->w;
    bool is_scaled =
        product->x->x->scales.data || w->tensor.scales.data || w->format == HT_LOW_BIT_CODES;
    ht_gemm_plan *plan = &product->gemm;
    *plan = (ht_gemm_plan){engine, .may_redo = engine->words == HT_I16_PAIRS ||
                                               (engine->words == HT_BF16_PAIRS && is_scaled)};
    planner p = {product, plan, engine,
                 .w_is_words = w->panel_bytes && w->format == engine->words &&
                               (w->format != HT_F32_CODES || !w->tensor.scales.data),
                 .w_is_small = ht_bytes_of_weights(product) <= HT_NEAR_BYTES};
    plan_x(&p);
    plan_prefetching(&p);
    plan->kc = choose_kc(&p);
    plan_sets(&p);
    /* A result costs as much as 32 steps, or 12 where nothing but the tile handles it. */
    int64_t steps = p.reads_x_as_it_goes ? ht_steps_in(product->depth, engine->words) + 12
                                         : product->depth + 32;
    plan_grid(&p, ht_workers_for_product(call, product, steps));
    product->route = engine->route;
    product->run = ht_run_gemm;
    product->shared_bytes = 0;
    product->worker_bytes = ht_lay_out_gemm_worker(product, NULL);
}
