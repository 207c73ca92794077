#include "matmul/gemv.h"

#include "matmul/kernels/gemv.h"
#include "matmul/kernels/light_tiles.h"
#include "matmul/task.h"

typedef struct {
    float *sums, *slab_sums, *bias;
    float *slice_sums; /* [slice][band][row][pitch]; all use the first worker's */
    float *copies;
    void *kernel_scratch;
    ht_held_rows x;
} worker;

static void lay_out_kernel(worker *made, const ht_product *product, ht_arena *arena)
{
    int64_t copied_rows = 0;
    size_t bytes = HT_FEW_ROWS_SCRATCH_BYTES;
    if (product->few.kernel != HT_DECODING_LOOPS) {
        copied_rows = product->rows;
        bytes = HT_PANEL_WORDS_BYTES;
    }
    made->copies = ht_take(arena, copied_rows * ht_copy_pitch(product->slab), sizeof(float));
    made->kernel_scratch = ht_take(arena, 1, bytes);
}

static inline size_t lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    int64_t count = product->block_rows * product->sums_pitch;
    made->sums = ht_take(&arena, count, sizeof(float));
    made->bias = ht_take(&arena, product->width, sizeof(float));
    lay_out_kernel(made, product, &arena);
    if (product->few.slices > 1)
        made->slice_sums =
            ht_take(&arena, product->few.slices * product->bands * count, sizeof(float));
    if (product->few.holds_x) {
        made->slab_sums = ht_take(&arena, count, sizeof(float));
        ht_lay_out_rows(&made->x, product, HT_F32_WORDS, &arena);
    }
    return arena.used;
}

size_t ht_few_rows_worker_bytes(const ht_product *planned)
{
    return lay_out_worker(planned, NULL);
}

/* For rows of a panel's width, or of a multiple of 16, which lets a compiler use vectors. */
static void add_sums(float *restrict to, const float *restrict from, int64_t count)
{
    for (int64_t i = 0; i < (count & -16); i++)
        to[i] += from[i];
}

static void place_x(ht_matrix *x, const ht_product_task *task, worker *own, int64_t start)
{
    const ht_product *product = task->product;
    ht_row_range rows = task->rows;
    if (!product->few.holds_x) {
        ht_place_rows(x, product->x, rows.batch * product->rows + rows.first, rows.end - rows.first,
                      start, product->slab);
        return;
    }
    ht_hold_rows(&own->x, rows, start, HT_F32_WORDS);
    const ht_row_block *block = &own->x.block;
    *x = ht_f32_matrix((const float *)block->words, block->rows,
                       ht_min(product->depth - start, product->slab), block->pitch);
}

static void decode_and_multiply(const ht_light_product *part, const ht_product *product,
                                worker *own)
{
    const ht_tensor *given = ht_x_of(product);
    ht_few_rows x = {(const float *)part->x->data, part->x->row_stride / (int64_t)sizeof(float),
                     part->x->rows, part->x_is_bf16,
                     ht_has_f32_range(given->dtype) || given->scales.data};
    HT_KERNELS(ht_few_rows_kernels, product)
        ->multiply_weights(part->accumulates ? own->slab_sums : part->sums, part->pitch, &x,
                           part->w, (ht_band){product->columns, part->panel_bytes},
                           own->kernel_scratch);
    if (part->accumulates)
        add_sums(part->sums, own->slab_sums, x.rows * part->pitch);
}

/* The slabs go to the slices in turn. */
static void multiply_slice(float *sums, const ht_product_task *task, worker *own,
                           const ht_panel *panel, int64_t slice)
{
    const ht_product *product = task->product;
    ht_matrix x;
    ht_panel slab;
    ht_light_product part = {sums,
                             product->sums_pitch,
                             &x,
                             .streams = product->use == HT_STREAMED,
                             .x_is_bf16 = product->x_is_bf16,
                             .kind = panel->kind,
                             .panel_bytes = panel->is_packed ? product->w->panel_bytes : 0,
                             .copies = own->copies,
                             .panel_scratch = own->kernel_scratch};
    for (int64_t start = slice * product->slab; start < product->depth;
         start += product->few.slices * product->slab) {
        place_x(&x, task, own, start);
        part.w = &ht_slab_of(&slab, panel, start, product->slab)->w;
        if (product->few.kernel == HT_COLUMN_TILES)
            HT_KERNELS(ht_column_tile_kernels, product)->multiply(&part);
        else
            decode_and_multiply(&part, product, own);
        part.accumulates = true;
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
    multiply_slice(own->sums, &task, own, &panel, 0);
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
    multiply_slice(own->slice_sums + number * product->rows * sums.pitch, &task, own, &panel,
                   number / product->bands);
}

static void join_slices(const ht_product *product, worker *own)
{
    int64_t count = product->rows * product->sums_pitch;
    for (int64_t band = 0; band < product->bands; band++) {
        ht_product_task task;
        ht_sums sums;
        ht_panel panel;
        ht_start_task(&task, &sums, &panel, product, band, own->slice_sums + band * count,
                      own->bias);
        for (int64_t slice = 1; slice < product->few.slices; slice++)
            add_sums(sums.values, sums.values + slice * product->bands * count, count);
        ht_finish_task(&task, sums, 0);
    }
}

void ht_run_few_rows(const ht_call *call, const ht_product *product)
{
    for (int i = 0; i < call->workers; i++)
        lay_out_worker(product, ht_worker_scratch(call, i));
    if (product->few.slices == 1) {
        ht_parallel(call, product->batches * product->blocks * product->bands, run_task, product);
        return;
    }
    worker *first = ht_worker_scratch(call, 0);
    for (int i = 1; i < call->workers; i++)
        ((worker *)ht_worker_scratch(call, i))->slice_sums = first->slice_sums;
    ht_parallel(call, product->few.slices * product->bands, run_slice, product);
    join_slices(product, first);
}
