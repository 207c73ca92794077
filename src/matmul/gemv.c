/* The GEMV routes. One operand has few rows, and the other is read once, a band to a task. */
#include "matmul/kernels/gemv.h"
#include "matmul/routes.h"

#include <stdatomic.h>
#include <string.h>

enum {
    SUMMED_COLUMNS = 16,                 /* whose lanes the row-major loop adds up together */
    SLICE_UNIT = 128,                    /* so that blocks of scales stay whole */
    MOST_EXPERT_ROWS = 4,                /* at a time: so many cost hardly more than one */
    CLOSE_SUMS = HT_CLOSE_BYTES * 3 / 16 /* of f32, that leave a quarter of it for x */
};

typedef struct {
    float *sums, *more_sums, *terms; /* the second are a later slice's, or the first transposed */
    float *gathered;                 /* rows of x; NULL unless a ragged grid's are uneven */
    void *kernel_scratch, *loader;
} worker;

static size_t lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    int64_t rows = product->grid.axes[HT_ROW_AXIS].largest, pitch = product->gemv.pitch;
    made->sums = ht_take(&arena, rows * pitch, sizeof(float));
    made->more_sums = ht_take(&arena, rows * pitch, sizeof(float));
    made->terms = ht_take_terms(&arena, ht_max(pitch, rows));
    made->kernel_scratch = ht_take(&arena, HT_GEMV_SCRATCH_BYTES, 1);
    const ht_loader *x = product->x;
    ht_load_plan plan = {product->target, false, product->gemv.few_are_bf16, rows};
    bool gathers = product->gemv.height > 1 && !x->is_even;
    made->gathered = gathers ? ht_take(&arena, rows, (size_t)product->depth * sizeof(float)) : NULL;
    made->loader = x->is_matrix ? NULL : x->lay_out(x, &plan, &arena);
    return arena.used;
}

/* With split-K, each band's last task to end adds up the slices. */
typedef struct {
    const ht_product *product;
    _Atomic int64_t *slices_done; /* a band's count is at its first column / SUMMED_COLUMNS */
    float *slice_sums;            /* [slice][row][pitch] */
    int64_t pitch;
} job;

static size_t lay_out_job(job *made, const ht_product *product, char *base)
{
    const ht_grid_axis *axes = product->grid.axes;
    int64_t slices = product->gemv.splits_k ? product->gemv.slices : 0;
    ht_arena arena = {.base = base};
    made->product = product;
    made->pitch = ht_round_up(axes[HT_COLUMN_AXIS].count, SUMMED_COLUMNS);
    made->slices_done = ht_take(&arena, slices ? made->pitch / SUMMED_COLUMNS : 0, sizeof(int64_t));
    made->slice_sums =
        ht_take(&arena, slices * axes[HT_ROW_AXIS].count * made->pitch, sizeof(float));
    return arena.used;
}

/* A task's operands. */
typedef struct {
    int64_t batch, first_row, first_column;
    ht_matrix few;
    ht_weight_matrix band;
} operands;

static void multiply_slice(float *sums, int64_t pitch, const ht_product *product,
                           const operands *given, int64_t slice, worker *own)
{
    const ht_tensor *few = product->gemv.swaps ? &product->w->tensor : product->x->x;
    ht_gemv gemv = {sums,
                    pitch,
                    &given->few,
                    &given->band,
                    product->grid.axes[HT_COLUMN_AXIS].count,
                    product->gemv.few_are_bf16,
                    ht_has_f32_range(few->dtype) || few->scales.data,
                    product->gemv.height};
    operands part;
    if (product->gemv.slices > 1) {
        ht_range depth = ht_range_from(slice * product->gemv.slice_depth, product->gemv.slice_depth,
                                       product->depth);
        part.few = ht_submatrix(&given->few, 0, given->few.rows, depth.first, ht_length(depth));
        ht_take_weights(&part.band, &given->band, (ht_range){0, given->band.codes.rows}, depth);
        gemv.x = &part.few;
        gemv.w = &part.band;
    }
    HT_KERNELS(ht_gemv_kernels, product)->multiply(&gemv, own->kernel_scratch);
}

/* Rows have room for a multiple of 16, which lets a compiler use vectors. */
static void add_sums(float *restrict to, int64_t pitch, const float *restrict from,
                     int64_t from_pitch, const operands *given)
{
    for (int64_t row = 0; row < given->few.rows; row++)
        for (int64_t at = 0; at < given->band.codes.rows; at += SUMMED_COLUMNS)
            for (int i = 0; i < SUMMED_COLUMNS; i++)
                to[row * pitch + at + i] += from[row * from_pitch + at + i];
}

static void finish(const ht_product *product, const operands *given, worker *own)
{
    int64_t pitch = product->gemv.pitch, rows = given->few.rows, row = given->first_row;
    if (ht_gemv_marks_sums(&given->band))
        HT_KERNELS(ht_redo_kernels, product)
            ->redo(own->sums, pitch, &given->few, &given->band, own->kernel_scratch);
    ht_sums sums = {own->sums, pitch, given->first_column, given->band.codes.rows, {0}};
    if (product->gemv.swaps) {
        ht_matrix made = ht_f32_matrix(own->sums, rows, sums.columns, pitch),
                  wanted = ht_transposed(&made);
        HT_KERNELS(ht_matrix_kernels, product)->read(own->more_sums, rows, &wanted);
        sums = (ht_sums){own->more_sums, rows, row, rows, {0}};
        row = given->first_column;
        rows = wanted.rows;
    }
    sums.column += ht_first_result_column(product, given->batch);
    sums.terms =
        ht_read_terms(product->result, own->terms, given->batch, sums.column, sums.columns);
    ht_finish_rows(product->result, &sums, ht_first_result_row(product, given->batch) + row, rows);
}

static void multiply_all_slices(const ht_product *product, const operands *given, worker *own)
{
    int64_t pitch = product->gemv.pitch;
    multiply_slice(own->sums, pitch, product, given, 0, own);
    for (int64_t slice = 1; slice < product->gemv.slices; slice++) {
        multiply_slice(own->more_sums, pitch, product, given, slice, own);
        add_sums(own->sums, pitch, own->more_sums, pitch, given);
    }
    finish(product, given, own);
}

static void multiply_some_slices(const job *j, const operands *given, ht_range slices, worker *own)
{
    const ht_product *product = j->product;
    int64_t slice_pitch = given->few.rows * j->pitch, pitch = product->gemv.pitch;
    float *first = j->slice_sums + given->first_column;
    for (int64_t slice = slices.first; slice < slices.end; slice++)
        multiply_slice(first + slice * slice_pitch, j->pitch, product, given, slice, own);
    _Atomic int64_t *done = &j->slices_done[given->first_column / SUMMED_COLUMNS];
    if (atomic_fetch_add(done, ht_length(slices)) + ht_length(slices) < product->gemv.slices)
        return;
    for (int64_t row = 0; row < given->few.rows; row++)
        memcpy(own->sums + row * pitch, first + row * j->pitch,
               (size_t)given->band.codes.rows * sizeof *first);
    for (int64_t slice = 1; slice < product->gemv.slices; slice++)
        add_sums(own->sums, pitch, first + slice * slice_pitch, j->pitch, given);
    finish(product, given, own);
}

static void gather_rows(ht_matrix *few, const ht_product *product, const ht_row_list *rows,
                        float *room)
{
    for (int64_t done = 0; done < rows->count; done += few->rows) {
        ht_row_list rest = ht_some_rows(rows, done, rows->count);
        product->x->view(few, product->x, NULL, &rest);
        HT_KERNELS(ht_matrix_kernels, product)
            ->read(room + done * product->depth, product->depth, few);
    }
    *few = ht_f32_matrix(room, rows->count, product->depth, product->depth);
}

/* As many of the rows as are evenly spaced, or can be gathered. */
static void place_operands(operands *to, const ht_product *product, ht_range rows, ht_range columns,
                           worker *own)
{
    ht_weight_matrix all;
    if (product->gemv.swaps) {
        ht_place_weights(&all, product, to->batch);
        to->few = ht_matrix_rows(&all.codes, rows.first, ht_length(rows));
        ht_place_x_as_weights(&all, product, to->batch);
    } else {
        ht_row_list list = {to->batch, rows.first, ht_length(rows), NULL};
        if (own->gathered)
            gather_rows(&to->few, product, &list, own->gathered);
        else
            product->x->view(&to->few, product->x, own->loader, &list);
        to->few.columns = product->depth;
        ht_place_weights(&all, product, to->batch);
    }
    ht_take_weights(&to->band, &all, columns, (ht_range){0, product->depth});
    to->first_row = rows.first;
    to->first_column = columns.first;
}

static void run_task(const void *argument, int64_t number, void *scratch)
{
    const job *j = argument;
    const ht_product *product = j->product;
    worker *own = scratch;
    ht_range task[HT_GRID_AXES];
    if (!ht_find_task(task, &product->grid, number))
        return;
    if (ht_starts_worker(scratch))
        lay_out_worker(product, scratch);
    operands given;
    if (product->gemv.splits_k) {
        given.batch = 0;
        place_operands(&given, product, task[HT_ROW_AXIS], task[HT_COLUMN_AXIS], own);
        multiply_some_slices(j, &given, task[HT_BATCH_AXIS], own);
        return;
    }
    for (given.batch = task[HT_BATCH_AXIS].first; given.batch < task[HT_BATCH_AXIS].end;
         given.batch++)
        for (ht_range rows = task[HT_ROW_AXIS]; rows.first < rows.end;
             rows.first += given.few.rows) {
            place_operands(&given, product, rows, task[HT_COLUMN_AXIS], own);
            multiply_all_slices(product, &given, own);
        }
}

static void run(const ht_call *call, const ht_product *product, void *shared_scratch)
{
    job j;
    lay_out_job(&j, product, shared_scratch);
    for (int64_t i = 0; product->gemv.splits_k && i < j.pitch / SUMMED_COLUMNS; i++)
        atomic_init(&j.slices_done[i], 0);
    ht_reset_workers(call);
    ht_parallel(call, product->grid.tasks, run_task, &j);
}

/* Few bands cannot keep many workers busy, so their depth is cut too. The cuts order the sums, so
 * they are made whether or not workers share them out. */
static void plan_slices(ht_product *product, const ht_weight_matrix *w, int64_t rows, int64_t unit)
{
    int64_t bands = ht_ceil_div(w->codes.rows, unit), slices = 1;
    /* The arithmetic of about four rows takes as long as reading does. */
    int64_t worthwhile =
        ht_code_bytes(w->format, product->depth) / (HT_SPLIT_K_BYTES / unit) * ht_ceil_div(rows, 4);
    if (worthwhile > 1 && product->batches == 1 && !product->grid.ragged_rows)
        slices = ht_min(worthwhile, ht_ceil_div(HT_SPLIT_K_TASKS, bands));
    product->gemv.slices = 1;
    if (slices == 1)
        return;
    product->gemv.slice_depth = ht_round_up(ht_ceil_div(product->depth, slices), SLICE_UNIT);
    product->gemv.slices = ht_ceil_div(product->depth, product->gemv.slice_depth);
}

void ht_plan_gemv(const ht_call *call, ht_product *product, const ht_weight_matrix *read_once,
                  bool swaps)
{
    ht_gemv_plan *plan = &product->gemv;
    int64_t all_rows = swaps ? product->columns : product->rows, most_rows = HT_GEMV_ROWS;
    if (product->grid.ragged_rows)
        most_rows = ht_min(all_rows, product->batches > 1 ? MOST_EXPERT_ROWS : HT_GEMV_ROWS);
    int64_t rows = ht_min(all_rows, most_rows);
    bool is_row_major = ht_is_row_major(read_once);
    int64_t unit = is_row_major ? SUMMED_COLUMNS : ht_panel_width(call->target);
    plan->swaps = swaps;
    plan->height = product->grid.ragged_rows ? most_rows : 0;
    plan_slices(product, read_once, rows, unit);

    /* Column-major weights that are not in panels need wide bands, to be read in long runs. */
    int64_t widest = ht_min(HT_GEMV_BAND, is_row_major ? HT_GEMV_BAND : CLOSE_SUMS / rows);
    if (is_row_major || read_once->panel_bytes)
        widest = ht_min(widest, HT_BLOCK_BYTES / ht_code_bytes(read_once->format, product->depth));
    ht_grid_axis *axes = product->grid.axes;
    axes[HT_BATCH_AXIS] = (ht_grid_axis){product->batches, 1, 1, .most = 1};
    axes[HT_ROW_AXIS] = (ht_grid_axis){all_rows, most_rows, most_rows, .most = most_rows};
    axes[HT_COLUMN_AXIS] =
        (ht_grid_axis){read_once->codes.rows, unit, unit, .most = ht_max(widest & -unit, unit)};
    product->grid.interleaves_batches = false;
    int workers =
        ht_workers_for_product(call, product, (product->depth >> plan->few_are_bf16) + 32);
    bool may_split = plan->slices > 1 && workers > 1 && all_rows == rows && product->x->is_even;
    if (may_split) /* adding up another worker's sums costs a little */
        axes[HT_BATCH_AXIS] = (ht_grid_axis){plan->slices, 1, 1, plan->slices,
                                             .overhead = 0.1 * (double)plan->slices};
    ht_partition(&product->grid, workers);
    plan->splits_k = may_split && axes[HT_BATCH_AXIS].cells > 1;
    if (may_split && !plan->splits_k)
        axes[HT_BATCH_AXIS].count = 1;

    plan->pitch = ht_round_up(axes[HT_COLUMN_AXIS].largest, SUMMED_COLUMNS);
    product->run = run;
    product->shared_bytes = lay_out_job(&(job){0}, product, NULL);
    product->worker_bytes = lay_out_worker(product, NULL);
}
