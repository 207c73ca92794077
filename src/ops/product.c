#include "ops/product.h"

#include "kernels/few_rows.h"
#include "ops/operand.h"

#include <math.h>
#include <string.h>

enum {
    MOST_FEW_BF16_ROWS = 4,
    MOST_FEW_ROWS = 8,
    MOST_FEW_UNPACKED_ROWS = 12, /* in f32, where making words of the weights costs most */
    MOST_STREAMING_ROWS = 24,
    FEWEST_I16_ROWS = 16,
    FEWEST_I16_COLUMNS = 32,
    SLAB = 32 * HT_I16_BLOCK, /* of x's depth, that a block holds at a time */
    BLOCK_BYTES = 4 << 20,    /* it is read in order, so it need not fit a near cache */
    TASKS_PER_WORKER = 4,
    NEAR_WEIGHT_BYTES = 256 << 10,
    NEAR_BLOCK_BYTES = 24 << 10, /* beside such weights, a block stays in the first cache */
    MOST_BORROWING_PANELS = 4,
    FEW_ROWS_TASK_BYTES = 1 << 20,
    WIDEST_FEW_ROWS_TASK = 2048,
    QUANTIZED_ROWS = 4 * HT_STRIP_ROWS, /* at a time */
    PADDING = 32                        /* words, which also keep rows off one cache set */
};

static const ht_tensor *x_of(const ht_product *product)
{
    return product->layer ? product->layer->x : product->x;
}

static bool x_suits_bf16(const ht_product *product)
{
    const ht_tensor *x = x_of(product);
    for (int axis = product->layer ? 1 : x->rank - 1; x->scales.data && axis < x->rank; axis++)
        if (x->scales.strides[axis] != 0)
            return false;
    return ht_is_exact_in_bf16(x->dtype) && !(x->scales.data && ht_has_f32_range(x->dtype));
}

ht_words ht_choose_words(const ht_product *product, int target, const ht_tensor *w)
{
    const ht_product_kernels *kernels = ht_product_kernels_by_target[target];
    if (product->math == HT_MATH_STRICT)
        return HT_F32_WORDS;
    if (kernels->has_bf16_pairs && x_suits_bf16(product) && ht_is_exact_in_bf16(w->dtype) &&
        ht_scales_suit_pairs(w))
        return HT_BF16_PAIRS;
    bool worthwhile = product->rows >= FEWEST_I16_ROWS && product->columns >= FEWEST_I16_COLUMNS &&
                      product->depth >= FEWEST_I16_COLUMNS;
    return product->math == HT_MATH_FAST && kernels->has_i16_pairs && worthwhile ? HT_I16_PAIRS
                                                                                 : HT_F32_WORDS;
}

/* Which rows a worker's block holds, so that its next task need not read them again. */
typedef struct {
    int64_t batch, first, start;
    ht_words kind;
} block_name;

typedef struct {
    block_name held;
    bool fits; /* int16 holds all of it */
    ht_row_block block;
    uint32_t *words;
    float *x_scales, *unquantized, *sums, *plain_sums, *bias;
    void *kernel_scratch, *lines;
} worker;

static int64_t pitch_for(int64_t depth, ht_words kind)
{
    return ht_round_up(kind == HT_F32_WORDS ? depth : ht_ceil_div(depth, 2), PADDING) + PADDING / 2;
}

static size_t lay_out_worker(const ht_product *product, char *base)
{
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    made->held = (block_name){.first = -1, .kind = product->kind};
    bool i16 = product->kind == HT_I16_PAIRS;
    bool may_redo = i16 || (product->kind == HT_BF16_PAIRS &&
                            (x_of(product)->scales.data || product->w->tensor.scales.data));
    int64_t rows = product->block_rows, depth = ht_min(product->depth, product->slab);
    size_t row_bytes = (size_t)pitch_for(depth, may_redo ? HT_F32_WORDS : product->kind) * 4;
    made->words = ht_take(&arena, rows, row_bytes);
    made->unquantized = ht_take(&arena, i16 ? QUANTIZED_ROWS : 0, row_bytes);
    made->x_scales = ht_take(&arena, i16 ? depth / HT_I16_BLOCK + 1 : 1, HT_BLOCK_ROWS * 4);
    made->sums = ht_take(&arena, rows * product->width, sizeof(float));
    made->plain_sums =
        ht_take(&arena, may_redo || product->few_rows ? rows * product->width : 0, sizeof(float));
    made->bias = ht_take(&arena, product->width, sizeof(float));
    made->kernel_scratch =
        ht_take(&arena, 1, product->few_rows ? HT_FEW_ROWS_SCRATCH_BYTES : HT_PANEL_SCRATCH_BYTES);
    made->lines = ht_take(&arena, 1, product->layer ? ht_line_cache_bytes(product->layer) : 0);
    if (place && product->layer)
        ht_clear_line_cache(product->layer, made->lines);
    return arena.used;
}

static void plan_few_rows(ht_product *product, int workers)
{
    product->block_rows = product->rows;
    if (product->columns <= product->width)
        return;
    const ht_tensor *w = &product->w->tensor;
    int64_t panels = ht_ceil_div(product->columns, product->width);
    int64_t row_bytes = ht_max(product->depth, 1) * ht_element_bytes(w->dtype);
    /* More rows than share one decoding read the weights again, which should be from a cache. */
    int64_t task_bytes = product->rows > 4 ? FEW_ROWS_TASK_BYTES / 4 : FEW_ROWS_TASK_BYTES;
    /* Weights that are dense across the rows need wide tasks, to be read in long runs. */
    bool across = !product->w->panels && w->strides[w->rank - 2] == 1;
    int64_t widest =
        across ? WIDEST_FEW_ROWS_TASK : ht_min(task_bytes / row_bytes, WIDEST_FEW_ROWS_TASK);
    int64_t tasks = ht_ceil_div(panels, ht_max(widest / product->width, 1));
    tasks = ht_round_up(tasks, ht_ceil_div(workers, product->batches));
    product->width *= ht_ceil_div(panels, tasks);
}

static ht_panel_use use_of_weights(const ht_product *product)
{
    const ht_weights *w = product->w;
    bool are_words = w->panels && w->kind == product->kind &&
                     (w->kind != HT_F32_WORDS || w->tensor.dtype == HT_F32);
    if (are_words &&
        ht_ceil_div(product->columns, w->width) <= NEAR_WEIGHT_BYTES / ht_max(w->panel_bytes, 1))
        return HT_NEAR;
    return product->rows <= MOST_STREAMING_ROWS ? HT_STREAMED : HT_REUSED;
}

static void plan_blocks(ht_product *product, int workers)
{
    int64_t row_bytes = 4 * pitch_for(ht_min(product->depth, product->slab), product->kind);
    int64_t most = ht_clamp((product->use == HT_NEAR ? NEAR_BLOCK_BYTES : BLOCK_BYTES) / row_bytes /
                                HT_STRIP_ROWS,
                            4, HT_BLOCK_ROWS / HT_STRIP_ROWS);
    int64_t strips = ht_ceil_div(product->rows, HT_STRIP_ROWS), blocks = ht_ceil_div(strips, most);
    int64_t others = product->batches * ht_ceil_div(product->columns, product->width);
    if (workers > 1 && others < (int64_t)workers * TASKS_PER_WORKER && others % workers != 0)
        blocks = ht_round_up(blocks, workers);
    product->block_rows = ht_ceil_div(strips, blocks) * HT_STRIP_ROWS;
}

void ht_plan_product(const ht_call *call, ht_product *product)
{
    const ht_weights *w = product->w;
    product->target = call->target;
    product->width = HT_KERNELS(ht_product_kernels, call)->panel_width;
    product->slab = product->layer ? ht_max(product->depth, 1) : SLAB;
    product->kind =
        w->kind == HT_I16_PAIRS ? w->kind : ht_choose_words(product, call->target, &w->tensor);
    product->x_is_bf16 = product->kind == HT_BF16_PAIRS && !x_of(product)->scales.data;
    int64_t few = w->panels ? MOST_FEW_ROWS : MOST_FEW_UNPACKED_ROWS;
    few = product->kind == HT_BF16_PAIRS ? MOST_FEW_BF16_ROWS : few;
    product->few_rows =
        product->rows <= few && product->math != HT_MATH_STRICT && w->kind == HT_F32_WORDS;
    if (product->few_rows)
        product->kind = HT_F32_WORDS;

    product->use = use_of_weights(product);

    /* Reading a weight costs about as much as four rows, and a result as 32 steps. */
    double work = (double)product->batches * (double)(product->rows + 4) *
                  (double)product->columns * (double)(product->depth + 32);
    int workers = ht_workers_for(call, INT64_MAX, work / 120);
    (product->few_rows ? plan_few_rows : plan_blocks)(product, workers);
    product->blocks = ht_ceil_div(product->rows, product->block_rows);
    product->panels = ht_ceil_div(product->columns, product->width);
    product->workers = (int)ht_min(workers, product->batches * product->blocks * product->panels);
    product->worker_bytes = lay_out_worker(product, NULL);
}

/* One task. */
typedef struct {
    const ht_product *product;
    worker *own;
    int64_t batch, first, end, column, columns;
} part;

/* The next rows that are to be computed: moves `row` to them, and returns how many. */
static int64_t next_run(const part *task, int64_t *row)
{
    const ht_layer *layer = task->product->layer;
    return layer && layer->wanted ? ht_next_wanted(layer, row, task->end) : task->end - *row;
}

/* `pitch` is in elements. `scales` is where the rows' scales go, if they are left out. */
static void read_rows(const part *task, char *to, int64_t pitch, float *scales, int64_t row,
                      int64_t rows, block_name name)
{
    const ht_product *product = task->product;
    ht_row_reader reader = {product->target, name.kind == HT_BF16_PAIRS, pitch, scales};
    if (product->layer) {
        ht_read_patches(product->layer, reader, to, task->batch, row, rows, task->own->lines);
        return;
    }
    for (int64_t done = 0; done < rows;) {
        ht_matrix run = ht_run_of_rows(product->x, task->batch * product->rows + row + done,
                                       rows - done, name.start, product->slab);
        ht_read_elements(&reader, to + done * pitch * ht_reader_bytes(&reader), &run);
        if (scales)
            HT_KERNELS(ht_words_kernels, product)->read_row_scales(scales + done, &run);
        done += run.rows;
    }
}

static void append_rows(const part *task, int64_t row, int64_t rows, int64_t depth)
{
    worker *own = task->own;
    ht_row_block *block = &own->block;
    if (block->kind != HT_I16_PAIRS) {
        uint32_t *to = block->words + block->rows * block->pitch;
        bool pairs = block->kind == HT_BF16_PAIRS;
        read_rows(task, (char *)to, block->pitch << pairs,
                  block->scales ? block->scales + block->rows : NULL, row, rows, own->held);
        for (int64_t i = 0; pairs && depth % 2 != 0 && i < rows; i++)
            memset((char *)(to + i * block->pitch) + 2 * depth, 0, 2);
        block->rows += rows;
        return;
    }
    int64_t pitch = pitch_for(depth, HT_F32_WORDS);
    for (int64_t end = row + rows; row < end; row += rows, block->rows += rows) {
        rows = ht_min(end - row, QUANTIZED_ROWS);
        read_rows(task, (char *)own->unquantized, pitch, NULL, row, rows, own->held);
        ht_matrix values = ht_f32_matrix(own->unquantized, rows, depth, pitch);
        own->fits &=
            HT_KERNELS(ht_words_kernels, task->product)->quantize_rows(block, block->rows, &values);
    }
}

static void pad_block(const ht_row_block *block, int64_t depth)
{
    size_t rows = (size_t)(ht_round_up(block->rows, HT_STRIP_ROWS) - block->rows);
    memset(block->words + block->rows * block->pitch, 0, rows * (size_t)block->pitch * 4);
    int64_t sets = block->kind == HT_I16_PAIRS ? ht_ceil_div(depth, HT_I16_BLOCK) : 1;
    for (int64_t set = 0; block->scales && set < sets; set++)
        memset(block->scales + set * HT_BLOCK_ROWS + block->rows, 0, rows * sizeof(float));
}

/* Rows that are words already are used where they lie, unless enough panels repay a copy. */
static bool borrow_block(const part *task, int64_t start)
{
    const ht_product *product = task->product;
    ht_row_block *block = &task->own->block;
    const ht_tensor *x = product->x;
    if (product->layer || (product->panels > MOST_BORROWING_PANELS && !product->few_rows) ||
        x->dtype != (block->kind == HT_F32_WORDS ? HT_F32 : HT_BF16) || x->scales.data)
        return false;
    int64_t rows = task->end - task->first;
    int64_t touched = product->few_rows ? rows : ht_round_up(rows, HT_STRIP_ROWS);
    ht_matrix run =
        ht_run_of_rows(x, task->batch * product->rows + task->first, touched, start, product->slab);
    int64_t bytes = ht_element_bytes(run.dtype);
    if (run.rows < touched || run.column_stride != bytes ||
        ((uintptr_t)run.data | (uintptr_t)run.row_stride | (uintptr_t)(run.columns * bytes)) % 4 !=
            0)
        return false;
    *block =
        (ht_row_block){block->kind, rows, run.row_stride / 4, (uint32_t *)run.data, .scales = NULL};
    return true;
}

static void hold_block(const part *task, int64_t start, ht_words kind)
{
    const ht_product *product = task->product;
    worker *own = task->own;
    const block_name *held = &own->held;
    if (held->first == task->first && held->batch == task->batch && held->start == start &&
        held->kind == kind)
        return;
    if (product->layer && held->kind != kind)
        ht_clear_line_cache(product->layer, own->lines);
    own->held = (block_name){task->batch, task->first, start, kind};
    own->fits = true;

    int64_t depth = ht_min(product->depth - start, product->slab);
    bool has_scales = x_of(product)->scales.data;
    bool keeps_scales = kind == HT_I16_PAIRS || (kind == HT_BF16_PAIRS && has_scales);
    own->block = (ht_row_block){kind, 0, pitch_for(depth, kind), own->words,
                                .scales = keeps_scales ? own->x_scales : NULL};
    if (!keeps_scales && borrow_block(task, start))
        return;
    for (int64_t row = task->first, rows; (rows = next_run(task, &row)) > 0; row += rows)
        append_rows(task, row, rows, depth);
    if (!product->few_rows)
        pad_block(&own->block, depth);
}

/* Once for each block, where its rows are one run of memory. */
static void find_next_block(const part *task)
{
    const ht_product *product = task->product;
    ht_row_block *block = &task->own->block;
    block->next = NULL;
    if (product->use != HT_NEAR || product->layer || task->column > 0 || task->end == product->rows)
        return;
    ht_matrix run = ht_run_of_rows(product->x, task->end, product->block_rows, 0, product->depth);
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
    ht_unravel(index, task->batch, rank - 2, w->tensor.shape);
    index[rank - 2] = (product->layer ? task->batch * product->columns : 0) + column;
    index[rank - 1] = start;
    ht_panel panel = {ht_matrix_at(&w->tensor, index, rank - 2, rank - 1), w->kind,
                      w->panels != NULL, product->use, NULL};
    panel.w.rows = columns;
    panel.w.columns = ht_min(product->depth - start, product->slab);
    int64_t to_next = columns * panel.w.row_stride;
    if (w->panels) {
        int64_t number = task->batch * ht_ceil_div(product->columns, w->width) + column / w->width;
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
        hold_block(task, start, kind);
        if (own->block.rows == 0)
            break;
        find_next_block(task);
        fits &= own->fits;
        bool finishes = fits && product->depth - start <= product->slab;
        ht_panel panel = panel_at(task, task->column, task->columns, start);
        fits &= HT_KERNELS(ht_product_kernels, product)
                    ->multiply(sums, start > 0, &own->block, &panel, finishes ? epilogue : NULL,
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
    for (int64_t row = 0; row < own->block.rows; row++)
        for (int64_t at = row * task->product->width, i = 0; i < task->columns; i++, at++)
            own->sums[at] = isfinite(own->sums[at]) ? own->sums[at] : own->plain_sums[at];
}

/* Returns whether it has also finished the sums, which it does while they are fresh if it can. */
static bool multiply_tiles(const part *task, const ht_sums *sums, int64_t offset)
{
    const ht_product *product = task->product;
    int64_t rows = task->end - task->first;
    ht_epilogue epilogue;
    ht_place_epilogue(&epilogue, product->result, sums, offset + task->first, rows);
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
        hold_block(task, start, HT_F32_WORDS);
        float *sums = start == 0 ? own->sums : own->plain_sums;
        for (int64_t done = 0; done < task->columns; done += step) {
            ht_panel panel =
                panel_at(task, task->column + done, ht_min(task->columns - done, step), start);
            (product->x_is_bf16 ? kernels->multiply_bf16 : kernels->multiply)(
                sums + done, product->width, (const float *)own->block.words, own->block.pitch,
                own->block.rows, &panel.w, own->kernel_scratch);
        }
        for (int64_t row = 0; start > 0 && row < own->block.rows; row++)
            for (int64_t at = row * product->width, i = 0; i < task->columns; i++, at++)
                own->sums[at] += sums[at];
    }
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    int64_t index[3];
    ht_unravel(index, number, 3, (int64_t[]){product->batches, product->blocks, product->panels});
    part task = {product, scratch, index[0], .first = index[1] * product->block_rows,
                 .column = index[2] * product->width};
    task.end = ht_min(task.first + product->block_rows, product->rows);
    task.columns = ht_min(product->columns - task.column, product->width);
    worker *own = task.own;

    int64_t column = task.column + (product->layer ? task.batch * product->columns : 0);
    int64_t offset = product->layer ? 0 : task.batch * product->rows;
    ht_sums sums = {own->sums, product->width, column, task.columns,
                    ht_read_bias(product->result, own->bias, column, task.columns)};
    if (product->depth == 0)
        memset(own->sums, 0, (size_t)(product->block_rows * product->width) * sizeof(float));
    else if (product->few_rows)
        multiply_few_rows(&task);
    else if (multiply_tiles(&task, &sums, offset))
        return;
    for (int64_t row = task.first, rows; (rows = next_run(&task, &row)) > 0; row += rows)
        ht_finish_rows(product->result, &sums, offset + row, rows);
}

void ht_run_product(const ht_call *call, const ht_product *product)
{
    for (int i = 0; i < call->workers; i++)
        lay_out_worker(product, ht_worker_scratch(call, i));
    ht_parallel(call, product->batches * product->blocks * product->panels, run_task, product);
}
