#include "matmul/task.h"

#include "formats/operand.h"

#include <string.h>

static void place_weights(ht_panel *panel, const ht_product_task *task)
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
    panel->is_finite = w->are_finite && !w->tensor.scales.data;
    panel->use = product->use;
    if (w->in_panels) {
        int64_t number =
            task->rows.batch * ht_ceil_div(product->columns, w->width) + task->column / w->width;
        panel->w.row_stride = ht_element_bytes(panel->w.dtype);
        panel->w.column_stride = panel->w.row_stride * w->width;
        panel->w.data = w->panels + number * w->panel_bytes;
    }
}

void ht_finish_task(const ht_product_task *task, ht_sums sums, int64_t skipped)
{
    sums.values += skipped * sums.pitch;
    for (int64_t row = task->rows.first + skipped, rows;
         (rows = ht_next_run(task->product, &row, task->rows.end)) > 0; row += rows)
        ht_finish_rows(task->product->result, &sums, ht_first_result(task) + row, rows);
}

void ht_find_block(ht_product_task *task, const ht_product *product, int64_t number)
{
    int64_t batch = 0, block = number;
    if (product->batches > 1) { /* groups share cache lines, so they take turns */
        batch = product->layer ? number % product->batches : number / product->blocks;
        block = product->layer ? number / product->batches : number % product->blocks;
    }
    int64_t first = block * product->block_rows;
    task->product = product;
    task->rows = (ht_row_range){batch, first, ht_min(first + product->block_rows, product->rows)};
}

bool ht_start_task(ht_product_task *task, ht_sums *sums, ht_panel *panel, const ht_product *product,
                   int64_t number, float *values, float *bias)
{
    int64_t index[2];
    ht_unravel(index, number, 2, (int64_t[]){INT64_MAX, product->bands});
    ht_find_block(task, product, index[0]);
    task->column = index[1] * product->width;
    task->columns = ht_min(product->columns - task->column, product->width);
    return ht_open_task(task, sums, panel, values, bias);
}

bool ht_open_task(const ht_product_task *task, ht_sums *sums, ht_panel *panel, float *values,
                  float *bias)
{
    const ht_product *product = task->product;
    int64_t column = task->column;
    column += product->layer ? task->rows.batch * product->columns : 0;
    *sums = (ht_sums){values, product->sums_pitch, column, task->columns,
                      ht_read_bias(product->result, bias, column, task->columns)};
    if (product->depth == 0) {
        memset(values, 0, (size_t)(product->block_rows * sums->pitch) * sizeof(float));
        ht_finish_task(task, *sums, 0);
        return false;
    }
    place_weights(panel, task);
    return true;
}
