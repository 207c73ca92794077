#include "ops/few_rows.h"

#include "kernels/few_rows.h"
#include "ops/product_task.h"

enum {
    MOST_DOTTED_ROWS = 9,      /* where the rows of w are dense */
    MOST_SEGMENTED_ROWS = 6,   /* of pairs, where scales change along them too */
    DOTTED_DEPTH_PER_ROW = 32, /* in words, that repays summing the lanes */
    DOTTED_COLUMNS = 16,       /* that are summed together */
    MOST_SWEPT_ROWS = 12,      /* where its columns are */
    MOST_PAIRED_ROWS = 2,      /* where they are packed as pairs, which tiles take as they are */
    FEWEST_PAIRED_WEIGHTS = 1 << 15,
    SWEPT_DEPTH_PER_ROW = 16,
    SLAB = 16384,    /* of x's depth, that is held at a time */
    SLAB_UNIT = 128, /* so that blocks of scales stay whole */
    NEAR_WEIGHT_BYTES = 256 << 10,
    MOST_SLICED_COLUMNS = 512,
    SHALLOWEST_SLICE = 512,
    SLICE_DEPTH_PER_ROW = 128, /* that repays adding the slices up */
    SLICE_STEPS = 1 << 18,     /* the fewest multiply-adds that repay one */
    MOST_SLICES = 16,
    TASK_BYTES = 4 << 20,
    WIDEST_TASK = 2048
};

typedef struct {
    ht_held_rows x;
    float *sums, *slab_sums, *bias;
    float *slice_sums; /* [slice][band][row][width]; all use the first worker's */
    void *kernel_scratch;
} worker;

static bool has_dense_columns(const ht_weights *w)
{
    return w->in_panels || w->tensor.strides[w->tensor.rank - 2] == 1;
}

/* Few panels do not share out evenly, so their depth is cut too. That orders the sums, so it must
 * not depend on the workers. */
static int64_t slices_of(const ht_product *product)
{
    if (product->layer || product->batches > 1 || product->columns > MOST_SLICED_COLUMNS ||
        !has_dense_columns(product->w))
        return 1;
    int64_t slices = 1, steps = (product->rows + 2) * ht_max(product->columns, 32);
    /* Each further cut must gain more, as few machines have the cores for it. */
    for (int64_t depth = product->depth / 2; slices < MOST_SLICES; slices *= 2, depth /= 8)
        if (depth < ht_max(SHALLOWEST_SLICE, product->rows * SLICE_DEPTH_PER_ROW) ||
            depth < SLICE_STEPS / steps)
            break;
    return slices;
}

static size_t lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    ht_lay_out_rows(&made->x, product, HT_F32_WORDS, &arena);
    made->sums = ht_take(&arena, product->rows * product->width, sizeof(float));
    made->slab_sums = ht_take(&arena, product->rows * product->width, sizeof(float));
    made->bias = ht_take(&arena, product->width, sizeof(float));
    made->slice_sums = ht_take(
        &arena,
        product->slices > 1 ? product->slices * product->bands * product->rows * product->width : 0,
        sizeof(float));
    made->kernel_scratch = ht_take(&arena, 1, HT_FEW_ROWS_SCRATCH_BYTES);
    return arena.used;
}

static bool suits_few_rows(const ht_product *product)
{
    int64_t rows = product->rows;
    const ht_tensor *w = &product->w->tensor;
    double weight_count = (double)product->columns * (double)product->depth;
    if (product->math == HT_MATH_STRICT)
        return false;
    if (product->w->kind != HT_F32_WORDS)
        return product->w->kind == HT_BF16_PAIRS && product->x_is_bf16 && !product->layer &&
               !w->scales.data && rows <= MOST_PAIRED_ROWS && weight_count > FEWEST_PAIRED_WEIGHTS;
    if (product->w->in_panels && w->dtype == HT_F32 && !w->scales.data &&
        weight_count * sizeof(float) <= NEAR_WEIGHT_BYTES)
        return rows < HT_LEAST_STRIP_ROWS; /* there is nothing to decode */
    if (has_dense_columns(product->w))
        return rows <= 4 || (rows <= MOST_SWEPT_ROWS && product->columns >= product->width &&
                             product->depth >= rows * SWEPT_DEPTH_PER_ROW);
    bool in_segments = w->scales.data && w->scales.strides[w->rank - 1] != 0;
    return rows <= (in_segments && product->x_is_bf16 ? MOST_SEGMENTED_ROWS : MOST_DOTTED_ROWS) &&
           product->depth >> product->x_is_bf16 >= rows * DOTTED_DEPTH_PER_ROW;
}

static void plan_bands(ht_product *product, int workers)
{
    if (product->columns <= product->width && workers == 1)
        return;
    const ht_weights *w = product->w;
    int64_t unit = has_dense_columns(w) ? product->width : DOTTED_COLUMNS;
    int64_t units = ht_parts_of(product->columns, unit);
    int64_t row_bytes = ht_max(product->depth, 1) * ht_element_bytes(w->tensor.dtype);

    /* Weights that are dense across the rows need wide tasks, to be read in long runs. */
    bool across = !w->in_panels && has_dense_columns(w);
    int64_t widest =
        across ? WIDEST_TASK : ht_clamp(TASK_BYTES / row_bytes, product->width, WIDEST_TASK);
    int64_t tasks = ht_round_up(ht_parts_of(units, widest / unit),
                                ht_parts_of(workers, product->batches * product->slices));
    product->sums_pitch = product->width = unit * ht_parts_of(units, tasks);
}

/* Reading a weight costs about as much as four rows, a result as 32 steps, and a row as 16 columns.
 */
static double nanoseconds_for(const ht_product *product)
{
    return (double)product->batches * (double)(product->rows + 4) *
           (double)(product->columns + 16) * (double)(product->depth + 32) * (1.0 / 120);
}

bool ht_plan_few_rows(const ht_call *call, ht_product *product)
{
    product->x_is_bf16 = product->kind == HT_BF16_PAIRS && !ht_x_of(product)->scales.data;
    product->few_rows = suits_few_rows(product);
    if (!product->few_rows)
        return false;
    product->kind = HT_F32_WORDS;
    product->patch_source = HT_COPIED_ROWS;
    product->slices = slices_of(product);
    product->slab = product->layer ? ht_max(product->depth, 1) : SLAB;
    if (product->slices > 1) {
        int64_t slabs = ht_round_up(ht_parts_of(product->depth, SLAB), product->slices);
        product->slab = ht_round_up(ht_ceil_div(product->depth, slabs), SLAB_UNIT);
    }
    product->block_rows = product->rows;
    product->blocks = 1;

    int workers = ht_workers_for(call, INT64_MAX, nanoseconds_for(product));
    plan_bands(product, workers);
    product->bands = ht_parts_of(product->columns, product->width);
    product->workers = (int)ht_min(workers, product->batches * product->slices * product->bands);
    product->worker_bytes = lay_out_worker(product, NULL);
    return true;
}

/* For whole rows of a band, which are a multiple of 8 wide. */
static void add_sums(float *restrict to, const float *restrict from, int64_t count)
{
    for (int64_t i = 0; i < (count & -8); i++)
        to[i] += from[i];
}

/* Takes every slab from `first` on that belongs to one slice. */
static void multiply(float *sums, const ht_product_task *task, worker *own, const ht_panel *panel,
                     int64_t first)
{
    const ht_product *product = task->product;
    const ht_row_block *block = &own->x.block;
    const ht_tensor *given = ht_x_of(product);
    ht_band band = {product->columns, panel->is_packed ? product->w->panel_bytes : 0,
                    panel->kind == HT_BF16_PAIRS};
    for (int64_t start = first; start < product->depth; start += product->slices * product->slab) {
        ht_hold_rows(&own->x, task->rows, start, HT_F32_WORDS);
        ht_few_rows x = {(const float *)block->words, block->pitch, block->rows, product->x_is_bf16,
                         ht_has_f32_range(given->dtype) || given->scales.data};
        ht_panel slab;
        HT_KERNELS(ht_few_rows_kernels, product)
            ->multiply_weights(start == first ? sums : own->slab_sums, product->width, &x,
                               &ht_slab_of(&slab, panel, start, product->slab)->w, band,
                               own->kernel_scratch);
        if (start > first)
            add_sums(sums, own->slab_sums, block->rows * product->width);
    }
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    worker *own = scratch;
    ht_product_task task;
    ht_sums sums;
    ht_panel panel;
    if (!ht_start_task(&task, &sums, &panel, job, number, own->sums, own->bias))
        return;
    multiply(own->sums, &task, own, &panel, 0);
    ht_finish_task(&task, sums, 0);
}

static void run_slice(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    worker *own = scratch;
    ht_product_task task;
    ht_sums sums;
    ht_panel panel;
    ht_start_task(&task, &sums, &panel, product, number % product->bands, own->sums, own->bias);
    multiply(own->slice_sums + number * product->rows * product->width, &task, own, &panel,
             number / product->bands * product->slab);
}

static void join_slices(const ht_product *product, worker *own)
{
    int64_t count = product->rows * product->width;
    for (int64_t band = 0; band < product->bands; band++) {
        ht_product_task task;
        ht_sums sums;
        ht_panel panel;
        ht_start_task(&task, &sums, &panel, product, band, own->slice_sums + band * count,
                      own->bias);
        for (int64_t slice = 1; slice < product->slices; slice++)
            add_sums(sums.values, sums.values + slice * product->bands * count, count);
        ht_finish_task(&task, sums, 0);
    }
}

void ht_run_few_rows(const ht_call *call, const ht_product *product)
{
    worker *first = ht_worker_scratch(call, 0);
    for (int i = 0; i < call->workers; i++) {
        worker *own = ht_worker_scratch(call, i);
        lay_out_worker(product, (char *)own);
        own->slice_sums = first->slice_sums;
    }
    ht_parallel(call, product->batches * product->slices * product->bands,
                product->slices > 1 ? run_slice : run_task, product);
    if (product->slices > 1)
        join_slices(product, first);
}
