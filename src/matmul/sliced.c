/* The int8 route, for low-bit weights. A task is a block of rows by a band of columns:
 *
 *     make the rows into slices, unless the worker has them already       kernels/slices.h
 *     for each block of 64 columns
 *         multiply                                                        engines/int8.h
 *         if the slices are rounded: find the rows that are in doubt,     kernels/slice_guard.h
 *             and multiply exact slices of those
 *         redo any marked sums, and apply the epilogue */
#include "matmul/engines/int8.h"
#include "matmul/kernels/redo.h"
#include "matmul/routes.h"

#include <string.h>

enum {
    WIDTH = HT_GUARDED_COLUMNS,
    READ_ROWS = 16,    /* of x at a time */
    DOUBTFUL_ROWS = 4, /* likewise */
    ROWS_PER_PROBE_TERM = 16,
    MOST_PROBE_TERMS = 8
};

typedef struct {
    ht_row_list held;
    ht_sliced_rows x, exact_x;
    ht_guarded_rows guarded;
    ht_energies energies;
    ht_probes *probes;
    int64_t *doubtful;
    float *values, *sums, *exact_sums, *bias, *addends;
    void *scratch; /* for each kernel in turn */
} worker;

static int64_t parts_in(const ht_product *product)
{
    return ht_ceil_div(product->depth, HT_PART);
}

static void lay_out_slices(ht_sliced_rows *x, ht_arena *arena, const ht_product *product,
                           int64_t rows, int slices)
{
    int64_t parts = parts_in(product),
            each = rows * (slices ? slices : HT_MOST_SLICES) + 1; /* against cache conflicts */
    int64_t outliers = rows * (HT_MOST_OUTLIERS + (slices ? 0 : HT_MOST_LEFTOVERS));
    x->how = HT_KERNELS(ht_int8_engine, product)->slicing_for(&product->w->low_bit, slices);
    x->parts = ht_take(arena, parts, sizeof *x->parts);
    ht_int8_slice *all_slices = ht_take(arena, parts, (size_t)each * sizeof *all_slices);
    ht_outlier *all_outliers = ht_take(arena, parts, (size_t)outliers * sizeof *all_outliers);
    for (int64_t i = 0; x->parts && i < parts; i++)
        x->parts[i] = (ht_sliced_part){all_slices + i * each, all_outliers + i * outliers, 0, 0};
}

static void lay_out_guard(worker *made, ht_arena *arena, const ht_product *product, int64_t rows)
{
    int group = made->x.how.group;
    int64_t groups = ht_ceil_div(product->depth, group),
            lanes = HT_KERNELS(ht_int8_engine, product)->lanes;
    made->guarded = (ht_guarded_rows){.groups = groups,
                                      .group = group,
                                      .is_probed = product->slices == 1,
                                      .bound = product->math == HT_MATH_INT8 ? 0x1p-6F : 0x1p-9F};
    made->guarded.noise = ht_take(arena, rows, (size_t)groups * sizeof(float));
    made->guarded.errors = ht_take(arena, rows, sizeof *made->guarded.errors);
    made->energies.groups = ht_take(arena, groups + lanes + 1, (size_t)lanes * sizeof(float));
    made->probes = made->guarded.is_probed ? ht_take(arena, 1, sizeof *made->probes) : NULL;
    made->doubtful = ht_take(arena, rows, sizeof *made->doubtful);
    made->addends = ht_take(arena, product->result->add.data ? rows * WIDTH : 0, sizeof(float));
    made->exact_sums = ht_take(arena, DOUBTFUL_ROWS * WIDTH, sizeof(float));
    lay_out_slices(&made->exact_x, arena, product, DOUBTFUL_ROWS, 0);
}

static size_t lay_out_worker(const ht_product *product, char *base)
{
    int64_t rows = product->grid.axes[HT_ROW_AXIS].largest;
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    made->held.count = 0;
    made->sums = ht_take(&arena, rows * WIDTH, sizeof(float));
    made->bias = ht_take(&arena, WIDTH, sizeof(float));
    made->values = ht_take(&arena, ht_min(rows, READ_ROWS) * HT_PART, sizeof(float));
    lay_out_slices(&made->x, &arena, product, rows, product->slices);
    if (product->slices)
        lay_out_guard(made, &arena, product, rows);
    made->scratch = ht_take(
        &arena,
        ht_max(HT_INT8_SCRATCH_BYTES, ht_max(HT_REDO_SCRATCH_BYTES, HT_PROBE_SCRATCH_BYTES)), 1);
    return arena.used;
}

static void slice_part(ht_sliced_rows *to, worker *own, const ht_product *product,
                       const ht_row_list *rows, ht_range columns)
{
    ht_sliced_part *part = &to->parts[columns.first / HT_PART];
    part->slice_count = part->outlier_count = 0;
    for (int64_t row = 0; row < rows->count;) {
        ht_row_list rest = ht_some_rows(rows, row, READ_ROWS);
        ht_matrix x;
        product->x->view(&x, product->x, NULL, &rest);
        x = ht_submatrix(&x, 0, x.rows, columns.first, ht_length(columns));
        HT_KERNELS(ht_matrix_kernels, product)->read(own->values, HT_PART, &x);
        for (float *values = own->values; x.rows-- > 0; values += HT_PART, row++) {
            HT_KERNELS(ht_slice_kernels, product)->add_row(part, &to->how, values, x.columns, row);
            if (to->how.slices)
                HT_KERNELS(ht_slice_guard_kernels, product)
                    ->measure(&own->guarded, row, columns.first, values, x.columns, own->probes);
        }
    }
}

static void slice_rows(ht_sliced_rows *to, worker *own, const ht_product *product,
                       const ht_row_list *rows, const ht_weight_matrix *w)
{
    ht_low_bit_window probed = w->low_bit;
    to->rows = rows->count;
    for (int64_t at = 0; at < product->depth; at += HT_PART) {
        probed.columns = ht_range_from(at, HT_PART, product->depth);
        if (to->how.slices == 1)
            HT_KERNELS(ht_slice_guard_kernels, product)
                ->make_probes(own->probes, &probed,
                              ht_clamp(product->rows / ROWS_PER_PROBE_TERM, 1, MOST_PROBE_TERMS),
                              own->scratch);
        slice_part(to, own, product, rows, probed.columns);
    }
}

static int64_t first_result_row(const worker *own, const ht_product *product)
{
    return ht_first_result_row(product, own->held.batch) + own->held.first;
}

static int64_t find_doubtful_rows(worker *own, const ht_product *product, const ht_sums *sums)
{
    const ht_result *result = product->result;
    ht_sums room = {own->addends, WIDTH, sums->column, sums->columns, NULL};
    ht_addends addends = {
        sums->bias, ht_read_addends(result, &room, first_result_row(own, product), own->held.count),
        result->activation != HT_NO_ACTIVATION};
    own->guarded.rows = own->held.count;
    return HT_KERNELS(ht_slice_guard_kernels, product)
        ->find_doubtful(own->doubtful, &own->guarded, &own->energies, sums->values, &addends,
                        sums->columns);
}

static void multiply_doubtful_rows(worker *own, const ht_product *product,
                                   const ht_weight_matrix *w, int64_t count)
{
    for (int64_t first = 0; first < count; first += DOUBTFUL_ROWS) {
        int64_t chosen[DOUBTFUL_ROWS];
        ht_row_list rows = {own->held.batch, 0, ht_min(count - first, DOUBTFUL_ROWS), chosen};
        for (int64_t i = 0; i < rows.count; i++)
            chosen[i] = own->held.first + own->doubtful[first + i];
        slice_rows(&own->exact_x, own, product, &rows, w);
        HT_KERNELS(ht_int8_engine, product)
            ->multiply(&(ht_int8_block){own->exact_sums, &own->exact_x, w->low_bit, NULL},
                       own->scratch);
        for (int64_t i = 0; i < rows.count; i++)
            memcpy(own->sums + own->doubtful[first + i] * WIDTH, own->exact_sums + i * WIDTH,
                   WIDTH * sizeof(float));
    }
}

static void redo_marked_sums(worker *own, const ht_product *product, const ht_weight_matrix *w)
{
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

static void multiply_block(worker *own, const ht_product *product, const ht_weight_matrix *all,
                           ht_range columns)
{
    const ht_row_list *rows = &own->held;
    ht_weight_matrix w;
    ht_take_weights(&w, all, columns, (ht_range){0, product->depth});
    ht_int8_block block = {own->sums, &own->x, w.low_bit, product->slices ? &own->energies : NULL};
    HT_KERNELS(ht_int8_engine, product)->multiply(&block, own->scratch);
    ht_sums sums = {
        own->sums, WIDTH, columns.first, w.codes.rows,
        ht_read_bias(product->result, own->bias, rows->batch, columns.first, w.codes.rows)};
    if (product->slices)
        multiply_doubtful_rows(own, product, &w, find_doubtful_rows(own, product, &sums));
    redo_marked_sums(own, product, &w);
    ht_finish_rows(product->result, &sums, first_result_row(own, product), rows->count);
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    worker *own = scratch;
    ht_range task[HT_GRID_AXES];
    if (!ht_find_task(task, &product->grid, number))
        return;
    if (ht_starts_worker(scratch))
        lay_out_worker(product, scratch);
    ht_row_list rows = {task[HT_BATCH_AXIS].first, task[HT_ROW_AXIS].first,
                        ht_length(task[HT_ROW_AXIS]), NULL};
    ht_weight_matrix w;
    ht_place_weights(&w, product, rows.batch);
    if (rows.count != own->held.count || rows.first != own->held.first ||
        rows.batch != own->held.batch)
        slice_rows(&own->x, own, product, &rows, &w);
    own->held = rows;
    ht_range band = task[HT_COLUMN_AXIS];
    for (; band.first < band.end; band.first += WIDTH)
        multiply_block(own, product, &w, ht_range_from(band.first, WIDTH, band.end));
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
        ht_clamp(HT_BLOCK_BYTES / (slices * parts_in(product) * (int64_t)sizeof(ht_int8_slice)),
                 HT_TALL_MR, HT_MC) /
        HT_MR * HT_MR;
    int64_t unit = product->slices ? WIDTH : WIDTH / 2;
    int64_t blocks =
        HT_SLICED_TASK_WORK / (ht_min(product->rows, most_rows) + 1) / (product->depth * WIDTH);
    ht_grid_axis *axes = product->grid.axes;
    axes[HT_BATCH_AXIS] = (ht_grid_axis){product->batches, 1, 1, .most = 1};
    /* Decoding a weight costs as much as a few rows, and slicing a row as many columns. */
    axes[HT_ROW_AXIS] = (ht_grid_axis){product->rows, HT_MR, HT_MR, most_rows, .overhead = 4};
    axes[HT_COLUMN_AXIS] =
        (ht_grid_axis){product->columns, unit, WIDTH, ht_max(blocks, 1) * WIDTH, .overhead = 64};
    product->grid.interleaves_batches = false;
    ht_partition(&product->grid, ht_workers_for_product(call, product, product->depth / 2 + 32));
    product->route = "int8";
    product->gemm.engine = NULL;
    product->run = run;
    product->shared_bytes = 0;
    product->worker_bytes = lay_out_worker(product, NULL);
}
