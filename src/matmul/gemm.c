/* Runs the tasks of a planned product on the register tile. */
#include "matmul/gemm.h"

#include "matmul/gemm_cuts.h"
#include "matmul/gemv.h"

#include <math.h>

typedef struct {
    ht_held_rows x;
    float *sums, *plain_sums, *bias;
    void *kernel_scratch;
    bool flushes;
} worker;

static size_t lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    bool scaled = ht_x_of(product)->scales.data || product->w->tensor.scales.data;
    bool may_redo = product->kind == HT_I16_PAIRS || (product->kind == HT_BF16_PAIRS && scaled);
    int64_t rows = product->block_rows;
    ht_lay_out_rows(&made->x, product, may_redo ? HT_F32_WORDS : product->kind, &arena);
    made->sums = ht_take(&arena, rows * product->sums_pitch * product->set_panels, sizeof(float));
    made->plain_sums = ht_take(&arena, may_redo ? rows * product->sums_pitch : 0, sizeof(float));
    made->bias = ht_take(&arena, product->width, sizeof(float));
    made->kernel_scratch = ht_take(
        &arena, HT_PANEL_SCRATCH_BYTES + (product->set_panels - 1) * ht_part_bytes(product), 1);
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
    if (product->use != HT_NEAR || product->lends_x || task->column > 0 ||
        row == product->batches * product->rows)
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

static void multiply_set(const ht_product_task *task, worker *own, ht_set_sums *sums,
                         const ht_panel_set *set, ht_words kind, const ht_epilogue *epilogue)
{
    const ht_product *product = task->product;
    ht_held_rows *x = &own->x;
    for (int64_t start = 0; start < product->depth; start += product->slab) {
        ht_hold_rows(x, task->rows, start, kind);
        for (int64_t i = 0; i < product->set_panels; i++)
            sums->sound[i] =
                x->fits && (start == 0 || sums->sound[i] == x->block.rows) ? x->block.rows : 0;
        if (x->block.rows == 0)
            return;
        find_next_block(task, own, start);
        ht_panel_set slab;
        if (product->slab < product->depth) {
            slab = *set;
            ht_slab_of(&slab.first, &set->first, start, product->slab);
        }
        HT_KERNELS(ht_product_kernels, product)
            ->multiply_set(sums, start > 0, &x->block, product->slab < product->depth ? &slab : set,
                           product->depth - start <= product->slab ? epilogue : NULL,
                           own->kernel_scratch);
    }
}

/* Only the sums that are not finite are replaced, so that the others do not depend on their
 * neighbours. */
static void redo_in_f32(const ht_product_task *task, worker *own, const ht_sums *sums,
                        ht_panel_set set, int64_t number, int64_t first)
{
    ht_next_panel(&set.first, number * set.stride, number * sums->pitch);
    set.first.w.rows = sums->columns;

    set.part_depth = ht_close_steps(sums->pitch);
    multiply_set(task, own, &(ht_set_sums){.values = own->plain_sums}, &set, HT_F32_WORDS, NULL);
    for (int64_t row = first; row < own->x.block.rows; row++)
        for (int64_t at = row * sums->pitch, i = 0; i < sums->columns; i++, at++)
            sums->values[at] = isfinite(sums->values[at]) ? sums->values[at] : own->plain_sums[at];
}

/* Does what the kernel has left of each panel, and moves the sums past them. */
static void finish_set(const ht_product_task *task, worker *own, ht_sums *sums,
                       const ht_set_sums *made, const ht_panel_set *set, bool finished)
{
    for (int64_t i = 0, left = set->first.w.rows; left > 0; i++, left -= sums->columns) {
        sums->values = made->values + i * made->stride;
        sums->columns = ht_min(left, sums->pitch);
        bool is_sound = made->sound[i] == own->x.block.rows;
        if (!is_sound)
            redo_in_f32(task, own, sums, *set, i, made->sound[i]);
        if (!finished || !is_sound)
            ht_finish_task(task, *sums, finished ? made->sound[i] : 0);
        sums->column += sums->columns;
        sums->bias = sums->bias ? sums->bias + sums->columns : NULL;
    }
}

/* After a last set: the first again, for the next block; or a guess at the next batch's. */
static const char *next_weights(const ht_product_task *task, const ht_panel_set *set)
{
    const ht_product *product = task->product;
    const ht_tensor *w = &product->w->tensor;
    const char *first =
        set->first.w.data -
        (task->column >> __builtin_ctzll((uint64_t)product->sums_pitch)) * set->stride;
    if (task->rows.end < product->rows)
        return product->layer && product->batches > 1 ? NULL : first;
    if (w->rank == 2 || task->rows.batch + 1 == product->batches || w->shape[w->rank - 3] == 1)
        return NULL;
    return first + w->strides[w->rank - 3] * ht_element_bytes(w->dtype);
}

/* Set by set. Sums are finished while they are fresh, if the result's layout allows. */
static void multiply_band(ht_product_task *task, worker *own, ht_sums *sums, ht_panel_set *set)
{
    const ht_product *product = task->product;
    ht_panel *first = &set->first;
    int64_t rows = task->rows.end - task->rows.first;
    ht_epilogue epilogue;
    ht_place_epilogue(&epilogue, product->result, sums, ht_first_result(task) + task->rows.first,
                      rows);
    epilogue.flushes = own->flushes;
    epilogue.is_far = product->result_is_far;
    bool finishes = epilogue.out.rows == rows && ht_is_dense_epilogue(&epilogue) &&
                    !(product->layer && product->layer->wanted);
    ht_set_sums made = {.values = sums->values, .stride = product->block_rows * sums->pitch};
    set->stride = first->is_packed                 ? product->w->panel_bytes
                  : product->columns > sums->pitch ? sums->pitch * first->w.row_stride
                                                   : 0;
    set->part_depth = product->part_depth;
    for (int64_t end = task->column + task->columns;; task->column += task->columns) {
        task->columns = first->w.rows =
            ht_min(end - task->column, product->set_panels * sums->pitch);
        bool is_last = task->column + task->columns == product->columns;
        int64_t bytes =
            is_last ? 0 : (task->columns >> __builtin_ctzll((uint64_t)sums->pitch)) * set->stride;
        first->next = is_last ? next_weights(task, set) : first->w.data + bytes;

        multiply_set(task, own, &made, set, product->kind, finishes ? &epilogue : NULL);
        finish_set(task, own, sums, &made, set, finishes);
        if (task->column + task->columns == end)
            return;
        ht_next_panel(first, bytes, task->columns);
        ht_move_epilogue(&epilogue, task->columns);
    }
}

static void take_turn(const void *job, int64_t turn, void *scratch)
{
    const ht_product *product = job;
    worker *own = scratch;
    int64_t first = turn * product->tasks_in_turn;
    for (int64_t number = first; number < ht_min(first + product->tasks_in_turn, product->tasks);
         number++) {
        ht_product_task task;
        ht_sums sums;
        ht_panel_set set;
        if (ht_find_cut(&task, product, number) &&
            ht_open_task(&task, &sums, &set.first, own->sums, own->bias))
            multiply_band(&task, own, &sums, &set);
    }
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
    ht_parallel(call, ht_parts_of(product->tasks, product->tasks_in_turn), take_turn, product);
}
