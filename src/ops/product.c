/* Runs the tasks of a planned product. */
#include "ops/product.h"

#include "kernels/few_rows.h"
#include "ops/operand.h"
#include "ops/row_block.h"

#include <math.h>
#include <string.h>

typedef struct {
    ht_held_rows x;
    float *sums, *plain_sums, *bias;
    void *kernel_scratch;
} worker;

static size_t lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    bool scaled = ht_x_of(product)->scales.data || product->w->tensor.scales.data;
    bool may_redo = product->kind == HT_I16_PAIRS || (product->kind == HT_BF16_PAIRS && scaled);
    int64_t rows = product->block_rows;
    ht_lay_out_rows(&made->x, product, may_redo ? HT_F32_WORDS : product->kind, &arena);
    made->sums = ht_take(&arena, rows * product->width, sizeof(float));
    made->plain_sums =
        ht_take(&arena, may_redo || product->few_rows ? rows * product->width : 0, sizeof(float));
    made->bias = ht_take(&arena, product->width, sizeof(float));
    made->kernel_scratch =
        ht_take(&arena, 1, product->few_rows ? HT_FEW_ROWS_SCRATCH_BYTES : HT_PANEL_SCRATCH_BYTES);
    return arena.used;
}

size_t ht_product_worker_bytes(const ht_product *planned)
{
    return lay_out_worker(planned, NULL);
}

/* One task. */
typedef struct {
    const ht_product *product;
    worker *own;
    ht_row_range rows;
    int64_t column, columns;
} part;

/* Once for each block, where its rows are one run of memory. */
static void find_next_block(const part *task)
{
    const ht_product *product = task->product;
    ht_row_block *block = &task->own->x.block;
    block->next = NULL;
    if (product->use != HT_NEAR || product->layer || task->column > 0 ||
        task->rows.end == product->rows)
        return;
    ht_matrix run =
        ht_run_of_rows(product->x, task->rows.end, product->block_rows, 0, product->depth);
    block->next_bytes = run.rows * run.columns * ht_element_bytes(run.dtype);
    if (ht_has_dense_rows(&run) && run.row_stride == run.columns * run.column_stride)
        block->next = run.data;
}

/* Some rows of w, which are within one panel if it has them, for the slab from `start` on. */
static ht_panel panel_at(const part *task, int64_t column, int64_t columns, int64_t start)
{
    const ht_product *product = task->product;
    const ht_weights *w = product->w;
    int rank = w->tensor.rank;
    int64_t index[HT_MAX_RANK];
    ht_unravel(index, task->rows.batch, rank - 2, w->tensor.shape);
    index[rank - 2] = (product->layer ? task->rows.batch * product->columns : 0) + column;
    index[rank - 1] = start;
    ht_panel panel = {ht_matrix_at(&w->tensor, index, rank - 2, rank - 1), w->kind,
                      w->panels != NULL, product->use, NULL};
    panel.w.rows = columns;
    panel.w.columns = ht_min(product->depth - start, product->slab);
    int64_t to_next = columns * panel.w.row_stride;
    if (w->panels) {
        int64_t number =
            task->rows.batch * ht_ceil_div(product->columns, w->width) + column / w->width;
        panel.w.row_stride = ht_element_bytes(panel.w.dtype);
        panel.w.column_stride = panel.w.row_stride * w->width;
        panel.w.data = w->panels + number * w->panel_bytes + start * panel.w.column_stride;
        to_next = w->panel_bytes;
    }
    if (column + columns < product->columns)
        panel.next = panel.w.data + to_next;
    return panel;
}

/* Returns whether the kind of words held the operands and sums. If so, it has used the epilogue. */
static bool multiply_block(const part *task, float *sums, ht_words kind,
                           const ht_epilogue *epilogue)
{
    const ht_product *product = task->product;
    worker *own = task->own;
    bool fits = true;
    for (int64_t start = 0; start < product->depth; start += product->slab) {
        ht_hold_rows(&own->x, task->rows, start, kind);
        if (own->x.block.rows == 0)
            break;
        find_next_block(task);
        fits &= own->x.fits;
        bool finishes = fits && product->depth - start <= product->slab;
        ht_panel panel = panel_at(task, task->column, task->columns, start);
        fits &= HT_KERNELS(ht_product_kernels, product)
                    ->multiply(sums, start > 0, &own->x.block, &panel, finishes ? epilogue : NULL,
                               own->kernel_scratch);
    }
    return fits;
}

/* What int16 cannot hold has made its sums NaN, and sums of codes may have overflowed. Only those
 * are replaced, so that the others do not depend on their neighbours. */
static void redo_in_f32(const part *task)
{
    worker *own = task->own;
    multiply_block(task, own->plain_sums, HT_F32_WORDS, NULL);
    for (int64_t row = 0; row < own->x.block.rows; row++)
        for (int64_t at = row * task->product->width, i = 0; i < task->columns; i++, at++)
            own->sums[at] = isfinite(own->sums[at]) ? own->sums[at] : own->plain_sums[at];
}

/* Returns whether it has also finished the sums, which it does while they are fresh if it can. */
static bool multiply_tiles(const part *task, const ht_sums *sums, int64_t offset)
{
    const ht_product *product = task->product;
    int64_t rows = task->rows.end - task->rows.first;
    ht_epilogue epilogue;
    ht_place_epilogue(&epilogue, product->result, sums, offset + task->rows.first, rows);
    bool finishes = epilogue.out.rows == rows && ht_is_dense_epilogue(&epilogue) &&
                    !(product->layer && product->layer->wanted);
    if (multiply_block(task, sums->values, product->kind, finishes ? &epilogue : NULL))
        return finishes;
    redo_in_f32(task);
    return false;
}

static void multiply_few_rows(const part *task)
{
    const ht_product *product = task->product;
    worker *own = task->own;
    const ht_few_rows_kernels *kernels = HT_KERNELS(ht_few_rows_kernels, product);
    int64_t step = product->w->panels ? product->w->width : task->columns;
    for (int64_t start = 0; start < product->depth; start += product->slab) {
        ht_hold_rows(&own->x, task->rows, start, HT_F32_WORDS);
        float *sums = start == 0 ? own->sums : own->plain_sums;
        for (int64_t done = 0; done < task->columns; done += step) {
            ht_panel panel =
                panel_at(task, task->column + done, ht_min(task->columns - done, step), start);
            (product->x_is_bf16 ? kernels->multiply_bf16 : kernels->multiply)(
                sums + done, product->width, (const float *)own->x.block.words, own->x.block.pitch,
                own->x.block.rows, &panel.w, own->kernel_scratch);
        }
        for (int64_t row = 0; start > 0 && row < own->x.block.rows; row++)
            for (int64_t at = row * product->width, i = 0; i < task->columns; i++, at++)
                own->sums[at] += sums[at];
    }
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    int64_t index[3];
    ht_unravel(index, number, 3, (int64_t[]){product->batches, product->blocks, product->panels});
    part task = {product, scratch, .rows = {index[0], index[1] * product->block_rows, 0},
                 .column = index[2] * product->width};
    task.rows.end = ht_min(task.rows.first + product->block_rows, product->rows);
    task.columns = ht_min(product->columns - task.column, product->width);
    worker *own = task.own;

    int64_t column = task.column + (product->layer ? task.rows.batch * product->columns : 0);
    int64_t offset = product->layer ? 0 : task.rows.batch * product->rows;
    ht_sums sums = {own->sums, product->width, column, task.columns,
                    ht_read_bias(product->result, own->bias, column, task.columns)};
    if (product->depth == 0)
        memset(own->sums, 0, (size_t)(product->block_rows * product->width) * sizeof(float));
    else if (product->few_rows)
        multiply_few_rows(&task);
    else if (multiply_tiles(&task, &sums, offset))
        return;
    for (int64_t row = task.rows.first, rows;
         (rows = ht_next_run(product, &row, task.rows.end)) > 0; row += rows)
        ht_finish_rows(product->result, &sums, offset + row, rows);
}

void ht_run_product(const ht_call *call, const ht_product *product)
{
    for (int i = 0; i < call->workers; i++)
        lay_out_worker(product, ht_worker_scratch(call, i));
    ht_parallel(call, product->batches * product->blocks * product->panels, run_task, product);
}
