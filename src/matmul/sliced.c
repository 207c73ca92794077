/* The plan and the tasks of the int8 route, which sliced.h draws. */
#include "matmul/sliced.h"

#include "matmul/kernels/redo.h"

#include <string.h>

enum {
    WIDTH = HT_GUARDED_COLUMNS
};

static size_t lay_out_worker(const ht_product *product, char *base)
{
    int64_t rows = product->grid.axes[HT_ROW_AXIS].largest;
    ht_arena arena = {.base = base};
    ht_sliced_worker *place = ht_take(&arena, 1, sizeof *place), unplaced;
    ht_sliced_worker *made = place ? place : &unplaced;
    made->product = product;
    made->held.count = 0;
    made->sums = ht_take(&arena, rows * WIDTH, sizeof(float));
    made->terms = ht_take_terms(&arena, WIDTH);
    made->values = ht_take(&arena, ht_min(rows, HT_READ_ROWS), sizeof *made->values);
    made->scratch = ht_take(
        &arena,
        ht_max(HT_INT8_SCRATCH_BYTES, ht_max(HT_REDO_SCRATCH_BYTES, HT_PROBE_SCRATCH_BYTES)), 1);
    ht_lay_out_slices(&made->x, &arena, product, rows, product->slices);
    if (product->slices)
        ht_lay_out_sliced_guard(made, &arena, rows);
    return arena.used;
}

static void hold_rows(ht_sliced_worker *own, ht_row_list rows, const ht_low_bit_window *w)
{
    if (rows.count == own->held.count && rows.first == own->held.first &&
        rows.batch == own->held.batch)
        return;
    own->held = rows;
    if (own->product->slices)
        ht_slice_guarded_rows(own, w);
    else
        for (int64_t at = 0; at < own->product->depth; at += HT_PART)
            ht_slice_part(&own->x, own, &rows, at, NULL, NULL);
}

static void redo_marked_sums(const ht_sliced_worker *own, const ht_weight_matrix *w)
{
    const ht_product *product = own->product;
    const ht_redo_kernels *kernels = HT_KERNELS(ht_redo_kernels, product);
    if (!kernels->has_marks(own->sums, WIDTH, own->held.count, w->codes.rows))
        return;
    ht_matrix x;
    for (int64_t row = 0; row < own->held.count; row += x.rows) {
        ht_row_list rest = ht_some_rows(&own->held, row, own->held.count);
        product->x->view(&x, product->x, NULL, &rest);
        kernels->redo(own->sums + row * WIDTH, WIDTH, &x, w, own->scratch);
    }
}

static void multiply_block(ht_sliced_worker *own, const ht_weight_matrix *all, ht_range columns)
{
    const ht_product *product = own->product;
    ht_weight_matrix w;
    ht_take_weights(&w, all, columns, (ht_range){0, product->depth});
    memset(own->sums, 0, (size_t)own->held.count * WIDTH * sizeof *own->sums);
    ht_int8_block block = {own->sums, &own->x, w.low_bit,
                           product->slices ? &own->guard.energies : NULL};
    HT_KERNELS(ht_int8_engine, product)->multiply(&block, own->scratch);
    ht_sums sums = {
        own->sums, WIDTH, columns.first, w.codes.rows,
        ht_read_terms(product->result, own->terms, own->held.batch, columns.first, w.codes.rows)};
    if (product->slices)
        ht_guard_block(own, &w.low_bit, &sums);
    redo_marked_sums(own, &w);
    ht_finish_rows(product->result, &sums, ht_first_held_row(own), own->held.count);
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    ht_range task[HT_GRID_AXES];
    if (!ht_find_task(task, &product->grid, number))
        return;
    if (ht_starts_worker(scratch))
        lay_out_worker(product, scratch);
    int64_t batch = task[HT_BATCH_AXIS].first;
    ht_weight_matrix w;
    ht_place_weights(&w, product, batch);
    hold_rows(scratch,
              (ht_row_list){batch, task[HT_ROW_AXIS].first, ht_length(task[HT_ROW_AXIS]), NULL},
              &w.low_bit);
    for (ht_range band = task[HT_COLUMN_AXIS]; band.first < band.end; band.first += WIDTH)
        multiply_block(scratch, &w, ht_range_from(band.first, WIDTH, band.end));
}

static void run(const ht_call *call, const ht_product *product, void *shared_scratch)
{
    (void)shared_scratch;
    ht_reset_workers(call);
    ht_parallel(call, product->grid.tasks, run_task, product);
}

void ht_plan_sliced(const ht_call *call, ht_product *product)
{
    int64_t slices = product->slices ? product->slices : HT_MOST_SLICES / 2;
    int64_t most_rows =
        ht_clamp(HT_BLOCK_BYTES / (slices * ht_parts_in(product) * (int64_t)sizeof(ht_int8_slice)),
                 HT_TALL_MR, HT_MC) /
        HT_MR * HT_MR;
    int64_t unit = product->slices ? WIDTH : WIDTH / 2;
    int64_t blocks =
        HT_SLICED_TASK_WORK / (ht_min(product->rows, most_rows) + 1) / (product->depth * WIDTH);
    ht_grid_axis *axes = product->grid.axes;
    axes[HT_BATCH_AXIS] = (ht_grid_axis){product->batches, 1, 1, .most = 1};
    /* Decoding a weight costs as much as a few rows, and slicing a row as many columns. */
    axes[HT_ROW_AXIS] = (ht_grid_axis){product->rows, HT_MR, HT_MR, most_rows, .overhead = 6};
    axes[HT_COLUMN_AXIS] = (ht_grid_axis){product->columns, unit, WIDTH, ht_max(blocks, 1) * WIDTH,
                                          .overhead = HT_SLICING_COLUMNS};
    product->grid.interleaves_batches = false;
    ht_partition(&product->grid, ht_workers_for_product(call, product, product->depth / 2 + 32));
    product->route = "int8";
    product->gemm.engine = NULL;
    product->run = run;
    product->shared_bytes = 0;
    product->worker_bytes = lay_out_worker(product, NULL);
}
