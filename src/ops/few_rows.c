#include "ops/few_rows.h"

#include "kernels/few_rows.h"
#include "ops/product_task.h"

enum {
    MOST_DOTTED_ROWS = 9,      /* where the rows of w are dense */
    MOST_SEGMENTED_ROWS = 6,   /* of pairs, where scales change along them too */
    DOTTED_DEPTH_PER_ROW = 32, /* in words, that repays summing the lanes */
    DOTTED_COLUMNS = 16,       /* that are summed together */
    MOST_SWEPT_ROWS = 12,      /* where its columns are */
    SWEPT_DEPTH_PER_ROW = 16,
    SLAB = 16384, /* of x's depth, that is held at a time */
    NEAR_WEIGHT_BYTES = 256 << 10,
    TASK_BYTES = 4 << 20,
    WIDEST_TASK = 2048
};

typedef struct {
    ht_held_rows x;
    float *sums, *slab_sums, *bias;
    void *kernel_scratch;
} worker;

static size_t lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    ht_lay_out_rows(&made->x, product, HT_F32_WORDS, &arena);
    made->sums = ht_take(&arena, product->rows * product->width, sizeof(float));
    made->slab_sums = ht_take(&arena, product->rows * product->width, sizeof(float));
    made->bias = ht_take(&arena, product->width, sizeof(float));
    made->kernel_scratch = ht_take(&arena, 1, HT_FEW_ROWS_SCRATCH_BYTES);
    return arena.used;
}

static bool has_dense_columns(const ht_weights *w)
{
    return w->in_panels || w->tensor.strides[w->tensor.rank - 2] == 1;
}

static bool suits_few_rows(const ht_product *product)
{
    int64_t rows = product->rows;
    if (product->math == HT_MATH_STRICT || product->w->kind != HT_F32_WORDS)
        return false;
    const ht_tensor *w = &product->w->tensor;
    if (product->w->in_panels && w->dtype == HT_F32 && !w->scales.data &&
        (double)product->columns * (double)product->depth * sizeof(float) <= NEAR_WEIGHT_BYTES)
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
    int64_t tasks =
        ht_round_up(ht_parts_of(units, widest / unit), ht_parts_of(workers, product->batches));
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
    product->slab = product->layer ? ht_max(product->depth, 1) : SLAB;
    product->block_rows = product->rows;
    product->blocks = 1;

    int workers = ht_workers_for(call, INT64_MAX, nanoseconds_for(product));
    plan_bands(product, workers);
    product->bands = ht_parts_of(product->columns, product->width);
    product->workers = (int)ht_min(workers, product->batches * product->bands);
    product->worker_bytes = lay_out_worker(product, NULL);
    return true;
}

static void multiply(const ht_product_task *task, worker *own, const ht_panel *panel)
{
    const ht_product *product = task->product;
    const ht_row_block *block = &own->x.block;
    for (int64_t start = 0; start < product->depth; start += product->slab) {
        ht_hold_rows(&own->x, task->rows, start, HT_F32_WORDS);
        float *sums = start == 0 ? own->sums : own->slab_sums;
        ht_few_rows x = {(const float *)block->words, block->pitch, block->rows,
                         product->x_is_bf16};
        ht_panel slab;
        HT_KERNELS(ht_few_rows_kernels, product)
            ->multiply_weights(
                sums, product->width, &x, &ht_slab_of(&slab, panel, start, product->slab)->w,
                (ht_band){product->columns, panel->is_packed ? product->w->panel_bytes : 0},
                own->kernel_scratch);
        for (int64_t row = 0; start > 0 && row < own->x.block.rows; row++)
            for (int64_t at = row * product->width, i = 0; i < task->columns; i++, at++)
                own->sums[at] += sums[at];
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
    multiply(&task, own, &panel);
    ht_finish_task(&task, sums, 0);
}

void ht_run_few_rows(const ht_call *call, const ht_product *product)
{
    for (int i = 0; i < call->workers; i++)
        lay_out_worker(product, ht_worker_scratch(call, i));
    ht_parallel(call, product->batches * product->bands, run_task, product);
}
