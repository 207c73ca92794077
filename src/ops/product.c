/* Runs the tasks of a planned product on the register tile. */
#include "ops/product.h"

#include "ops/few_rows.h"
#include "ops/product_task.h"

#include <math.h>

typedef struct {
    ht_held_rows x;
    float *sums, *plain_sums, *bias;
    void *kernel_scratch;
    bool flushes;
} worker;

static bool sorts_rows(const ht_product *product)
{
    return product->layer && ht_sorts_patches(product->layer, product->patch_source);
}

static size_t lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    bool scaled = ht_x_of(product)->scales.data || product->w->tensor.scales.data;
    bool may_redo = product->kind == HT_I16_PAIRS || (product->kind == HT_BF16_PAIRS && scaled);
    int64_t rows = product->block_rows;
    ht_lay_out_rows(&made->x, product, may_redo ? HT_F32_WORDS : product->kind, &arena);
    made->sums = ht_take(&arena, rows * product->sums_pitch, sizeof(float));
    made->plain_sums = ht_take(
        &arena, may_redo || sorts_rows(product) ? rows * product->sums_pitch : 0, sizeof(float));
    made->bias = ht_take(&arena, product->width, sizeof(float));
    made->kernel_scratch = ht_take(&arena, 1, HT_PANEL_SCRATCH_BYTES);
    return arena.used;
}

size_t ht_product_worker_bytes(const ht_product *planned)
{
    return lay_out_worker(planned, NULL);
}

/* The next slab of the same rows, or else the first of the next; once for each block. */
static void find_next_block(const ht_product_task *task, worker *own, int64_t start)
{
    const ht_product *product = task->product;
    bool goes_on = product->depth - start > product->slab;
    int64_t row = task->rows.batch * product->rows + (goes_on ? task->rows.first : task->rows.end);
    own->x.block.next.count = 0;
    if (product->use != HT_NEAR || task->column > 0 || row == product->batches * product->rows)
        return;
    if (product->layer) {
        ht_range results = {row, ht_min(row + product->block_rows, product->rows)};
        ht_find_next_pixels(product->layer, &own->x.block, results);
        return;
    }
    ht_matrix run;
    ht_place_rows(&run, product->x, row, product->block_rows, goes_on ? start + product->slab : 0,
                  product->slab);
    if (run.column_stride == ht_element_bytes(run.dtype))
        own->x.block.next =
            (ht_lines){run.data, run.rows, run.columns * run.column_stride, run.row_stride};
}

/* Returns how many of the first rows the kind of words could hold. It has used the epilogue on
 * them. */
static int64_t multiply_panel(const ht_product_task *task, worker *own, float *sums,
                              const ht_panel *panel, ht_words kind, const ht_epilogue *epilogue)
{
    const ht_product *product = task->product;
    ht_held_rows *x = &own->x;
    int64_t sound = INT64_MAX;
    for (int64_t start = 0; start < product->depth; start += product->slab) {
        ht_hold_rows(x, task->rows, start, kind);
        if (x->block.rows == 0)
            return 0;
        find_next_block(task, own, start);
        bool fits = x->fits && sound >= x->block.rows;
        bool last = product->depth - start <= product->slab;
        ht_panel slab;
        sound = HT_KERNELS(ht_product_kernels, product)
                    ->multiply(sums, start > 0, &x->block,
                               ht_slab_of(&slab, panel, start, product->slab),
                               fits && last ? epilogue : NULL, own->kernel_scratch);
        sound = fits ? sound : 0;
    }
    return sound;
}

/* What int16 cannot hold has made its sums NaN, and sums of codes may have overflowed. Only those
 * are replaced, so that the others do not depend on their neighbours. */
static void redo_in_f32(const ht_product_task *task, worker *own, const ht_panel *panel,
                        int64_t first)
{
    multiply_panel(task, own, own->plain_sums, panel, HT_F32_WORDS, NULL);
    for (int64_t row = first; row < own->x.block.rows; row++)
        for (int64_t at = row * task->product->sums_pitch, i = 0; i < task->columns; i++, at++)
            own->sums[at] = isfinite(own->sums[at]) ? own->sums[at] : own->plain_sums[at];
}

static void finish_sorted(const ht_product_task *task, worker *own, ht_sums sums)
{
    HT_KERNELS(ht_words_kernels, task->product)
        ->scatter_sums(own->plain_sums, own->x.patches.order, sums.values, own->x.block.rows,
                       sums.columns);
    sums.values = own->plain_sums;
    ht_finish_task(task, sums, 0);
}

static void move_epilogue(ht_epilogue *epilogue, int64_t columns)
{
    epilogue->out.data += columns * epilogue->out.column_stride;
    epilogue->add.data =
        epilogue->add.data ? epilogue->add.data + columns * epilogue->add.column_stride : NULL;
    epilogue->bias = epilogue->bias ? epilogue->bias + columns : NULL;
    epilogue->encoding.position += (uint64_t)columns;
}

static char *panel_after(const ht_panel *panel, const ht_product *product)
{
    return panel->w.data +
           (panel->is_packed ? product->w->panel_bytes : product->sums_pitch * panel->w.row_stride);
}

/* Panel by panel. Sums are finished while they are fresh, if the result's layout allows. */
static void multiply_tiles(ht_product_task task, worker *own, ht_sums sums, ht_panel *panel)
{
    const ht_product *product = task.product;
    int64_t width = product->sums_pitch, rows = task.rows.end - task.rows.first;
    ht_epilogue epilogue;
    ht_place_epilogue(&epilogue, product->result, &sums, ht_first_result(&task) + task.rows.first,
                      rows);
    epilogue.flushes = own->flushes;
    bool finishes = epilogue.out.rows == rows && ht_is_dense_epilogue(&epilogue) &&
                    !(product->layer && product->layer->wanted) && !sorts_rows(product);
    for (int64_t end = task.column + task.columns;; task.column += width) {
        task.columns = sums.columns = panel->w.rows = epilogue.out.columns =
            ht_min(end - task.column, width);
        panel->next = task.column + width < product->columns ? panel_after(panel, product) : NULL;
        panel->folds = product->folds && task.column + task.columns == product->columns;
        int64_t sound = multiply_panel(&task, own, sums.values, panel, product->kind,
                                       finishes ? &epilogue : NULL);
        if (sound < own->x.block.rows)
            redo_in_f32(&task, own, panel, sound);
        if (sorts_rows(product))
            finish_sorted(&task, own, sums);
        else if (!finishes || sound < rows)
            ht_finish_task(&task, sums, finishes ? sound : 0);
        if (task.column + width >= end)
            return;
        panel->w.data = panel_after(panel, product);
        if (panel->w.scales.data)
            panel->w.scales.data += ht_advance_scales(&panel->w.scales.rows, width);
        move_epilogue(&epilogue, width);
        sums.column += width;
        sums.bias = epilogue.bias;
    }
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    worker *own = scratch;
    ht_product_task task;
    ht_sums sums;
    ht_panel panel;
    if (ht_start_task(&task, &sums, &panel, product, number, own->sums, own->bias))
        multiply_tiles(task, own, sums, &panel);
}

void ht_run_product(const ht_call *call, const ht_product *product)
{
    if (product->few_rows) {
        ht_run_few_rows(call, product);
        return;
    }
    for (int i = 0; i < call->workers; i++) {
        worker *own = ht_worker_scratch(call, i);
        lay_out_worker(product, (char *)own);
        own->flushes = call->mode != HT_IEEE_MODE;
    }
    ht_parallel(call, product->batches * product->blocks * product->bands, run_task, product);
}
