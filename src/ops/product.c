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
    made->sums = ht_take(&arena, rows * product->sums_pitch, sizeof(float));
    made->plain_sums = ht_take(
        &arena, may_redo || product->few_rows ? rows * product->sums_pitch : 0, sizeof(float));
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

/* The next slab of the same rows, or else the first of the next; once for each block. */
static void find_next_block(const part *task, int64_t start)
{
    const ht_product *product = task->product;
    worker *own = task->own;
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

/* The task's columns of w; for panels, the first of them. */
static void place_weights(ht_panel *panel, const part *task)
{
    const ht_product *product = task->product;
    const ht_weights *w = product->w;
    int rank = w->tensor.rank;
    int64_t index[HT_MAX_RANK];
    ht_unravel(index, task->rows.batch, rank - 2, w->tensor.shape);
    index[rank - 2] = (product->layer ? task->rows.batch * product->columns : 0) + task->column;
    index[rank - 1] = 0;
    ht_place_matrix(&panel->w, &w->tensor, index, rank - 2, rank - 1);
    panel->w.rows = task->columns;
    panel->kind = w->kind;
    panel->is_packed = w->in_panels;
    panel->use = product->use;
    if (w->in_panels) {
        int64_t number =
            task->rows.batch * ht_ceil_div(product->columns, w->width) + task->column / w->width;
        panel->w.row_stride = ht_element_bytes(panel->w.dtype);
        panel->w.column_stride = panel->w.row_stride * w->width;
        panel->w.data = w->panels + number * w->panel_bytes;
    }
}

/* Returns the panel itself if it is all one slab, and else `some`. */
static const ht_panel *slab_of(ht_panel *some, const ht_panel *panel, int64_t start, int64_t slab)
{
    if (panel->w.columns <= slab)
        return panel;
    *some = *panel;
    some->w =
        ht_submatrix(&panel->w, 0, panel->w.rows, start, ht_min(panel->w.columns - start, slab));
    return some;
}

/* Returns how many of the first rows the kind of words could hold. It has used the epilogue on
 * them. */
static int64_t multiply_panel(const part *task, float *sums, const ht_panel *panel, ht_words kind,
                              const ht_epilogue *epilogue)
{
    const ht_product *product = task->product;
    ht_held_rows *x = &task->own->x;
    int64_t sound = INT64_MAX;
    for (int64_t start = 0; start < product->depth; start += product->slab) {
        ht_hold_rows(x, task->rows, start, kind);
        if (x->block.rows == 0)
            return 0;
        find_next_block(task, start);
        bool fits = x->fits && sound >= x->block.rows;
        bool last = product->depth - start <= product->slab;
        ht_panel slab;
        sound =
            HT_KERNELS(ht_product_kernels, product)
                ->multiply(sums, start > 0, &x->block, slab_of(&slab, panel, start, product->slab),
                           fits && last ? epilogue : NULL, task->own->kernel_scratch);
        sound = fits ? sound : 0;
    }
    return sound;
}

/* What int16 cannot hold has made its sums NaN, and sums of codes may have overflowed. Only those
 * are replaced, so that the others do not depend on their neighbours. */
static void redo_in_f32(const part *task, const ht_panel *panel, int64_t first)
{
    worker *own = task->own;
    multiply_panel(task, own->plain_sums, panel, HT_F32_WORDS, NULL);
    for (int64_t row = first; row < own->x.block.rows; row++)
        for (int64_t at = row * task->product->sums_pitch, i = 0; i < task->columns; i++, at++)
            own->sums[at] = isfinite(own->sums[at]) ? own->sums[at] : own->plain_sums[at];
}

/* The result's row that holds the first of the task's batch. */
static int64_t first_result(const part *task)
{
    return task->product->layer ? 0 : task->rows.batch * task->product->rows;
}

static void finish_from(const part *task, ht_sums sums, int64_t skipped)
{
    sums.values += skipped * sums.pitch;
    for (int64_t row = task->rows.first + skipped, rows;
         (rows = ht_next_run(task->product, &row, task->rows.end)) > 0; row += rows)
        ht_finish_rows(task->product->result, &sums, first_result(task) + row, rows);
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
static void multiply_tiles(part task, ht_sums sums, ht_panel *panel)
{
    const ht_product *product = task.product;
    int64_t width = product->sums_pitch, rows = task.rows.end - task.rows.first;
    ht_epilogue epilogue;
    ht_place_epilogue(&epilogue, product->result, &sums, first_result(&task) + task.rows.first,
                      rows);
    bool finishes = epilogue.out.rows == rows && ht_is_dense_epilogue(&epilogue) &&
                    !(product->layer && product->layer->wanted);
    for (int64_t end = task.column + task.columns;; task.column += width) {
        task.columns = sums.columns = panel->w.rows = epilogue.out.columns =
            ht_min(end - task.column, width);
        panel->next = task.column + width < product->columns ? panel_after(panel, product) : NULL;
        int64_t sound =
            multiply_panel(&task, sums.values, panel, product->kind, finishes ? &epilogue : NULL);
        if (sound < task.own->x.block.rows)
            redo_in_f32(&task, panel, sound);
        if (!finishes || sound < rows)
            finish_from(&task, sums, finishes ? sound : 0);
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

static void multiply_few_rows(const part *task, const ht_panel *panel)
{
    const ht_product *product = task->product;
    worker *own = task->own;
    const ht_row_block *block = &own->x.block;
    for (int64_t start = 0; start < product->depth; start += product->slab) {
        ht_hold_rows(&own->x, task->rows, start, HT_F32_WORDS);
        float *sums = start == 0 ? own->sums : own->plain_sums;
        ht_few_rows x = {(const float *)block->words, block->pitch, block->rows,
                         product->x_is_bf16};
        ht_panel slab;
        HT_KERNELS(ht_few_rows_kernels, product)
            ->multiply_weights(
                sums, product->width, &x, &slab_of(&slab, panel, start, product->slab)->w,
                (ht_band){product->columns, panel->is_packed ? product->w->panel_bytes : 0},
                own->kernel_scratch);
        for (int64_t row = 0; start > 0 && row < own->x.block.rows; row++)
            for (int64_t at = row * product->width, i = 0; i < task->columns; i++, at++)
                own->sums[at] += sums[at];
    }
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    int64_t index[3];
    ht_unravel(index, number, 3, (int64_t[]){product->batches, product->blocks, product->bands});
    if (product->layer && product->batches > 1) { /* groups share cache lines, so they take turns */
        int64_t turn = number / product->bands;
        index[0] = turn % product->batches;
        index[1] = turn / product->batches;
    }
    int64_t first = index[1] * product->block_rows, column = index[2] * product->width;
    part task = {product,
                 scratch,
                 {index[0], first, ht_min(first + product->block_rows, product->rows)},
                 column,
                 ht_min(product->columns - column, product->width)};
    worker *own = task.own;

    column += product->layer ? task.rows.batch * product->columns : 0;
    ht_sums sums = {own->sums, product->sums_pitch, column, task.columns,
                    ht_read_bias(product->result, own->bias, column, task.columns)};
    if (product->depth == 0) {
        memset(own->sums, 0, (size_t)(product->block_rows * sums.pitch) * sizeof(float));
        finish_from(&task, sums, 0);
        return;
    }
    ht_panel panel;
    place_weights(&panel, &task);
    if (product->few_rows) {
        multiply_few_rows(&task, &panel);
        finish_from(&task, sums, 0);
    } else {
        multiply_tiles(task, sums, &panel);
    }
}

void ht_run_product(const ht_call *call, const ht_product *product)
{
    for (int i = 0; i < call->workers; i++)
        lay_out_worker(product, ht_worker_scratch(call, i));
    ht_parallel(call, product->batches * product->blocks * product->bands, run_task, product);
}
