/* The loop nest of the GEMM routes, which matmul.h draws. */
#include "matmul/gemm.h"

#include "matmul/kernels/redo.h"

#include <string.h>

typedef struct {
    ht_gemm_rows x;
    float *sums, *terms; /* the first are [panel of a set][row][panel_width] */
    double *noise;       /* [panel of a set][row] */
    int64_t sums_per_panel;
    ht_piece *pieces;
    char *words;   /* of a set's panels, unless they were packed so */
    float *scales; /* likewise */
    void *staging; /* also for redoing */
} worker;

/* Of a part of a panel, as words. */
static int64_t panel_bytes(const ht_engine *engine, int64_t steps)
{
    return engine->panel_bytes ? engine->panel_bytes : steps * engine->panel_width * 4;
}

size_t ht_lay_out_gemm_worker(const ht_product *product, char *base)
{
    const ht_gemm_plan *plan = &product->gemm;
    const ht_grid_axis *axes = product->grid.axes;
    int64_t width = plan->engine->panel_width, steps = ht_part_steps(product);
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), unplaced, *made = place ? place : &unplaced;
    made->sums_per_panel = (axes[HT_ROW_AXIS].largest + HT_LEAST_MR) * width;
    made->sums = ht_take(&arena, plan->set_panels * made->sums_per_panel, sizeof(float));
    made->noise = ht_take(&arena, plan->set_panels * made->sums_per_panel / width, sizeof(double));
    made->terms = ht_take_terms(&arena, axes[HT_COLUMN_AXIS].largest);
    made->pieces = ht_take(&arena, steps, sizeof(ht_piece));
    made->words = ht_take(
        &arena, plan->set_panels * panel_bytes(plan->engine, steps) + HT_SPARE_STEPS * width * 4,
        1);
    made->scales = ht_take(&arena, plan->set_panels * HT_MOST_SCALE_GROUPS, (size_t)width * 4);
    ht_lay_out_gemm_rows(&made->x, product, &arena);
    made->staging = ht_take(&arena, plan->may_redo ? HT_REDO_SCRATCH_BYTES : HT_STAGING_BYTES, 1);
    return arena.used;
}

typedef struct {
    ht_range columns;
    ht_panel part; /* the current one, as words */
} panel;

/* A block of rows by a band of columns, in one batch. */
typedef struct {
    const ht_product *product;
    const ht_engine *engine;
    worker *own;
    int64_t number; /* of the task */
    ht_range batches, band;
    const ht_row_list *rows;
    ht_memory_runs x; /* where those lie, if groups are prefetched */
    ht_weight_matrix w;
    ht_sums result;         /* for the band */
    ht_epilogue epilogue;   /* likewise, if it finishes each group of rows as that is done */
    bool finishes_groups;   /* or else each panel, once the set is done */
    bool finishes_in_tiles; /* from the registers, which is quickest */

    panel set[HT_MOST_SET_PANELS];
    int64_t panels;
    int64_t chances; /* to prefetch, in HT_TALL_MR rows of a part */
    ht_tiles tiles;
} block;

static int64_t chances_in(const block *b, int64_t rows)
{
    return ht_max(ht_ceil_div(rows * b->chances, HT_TALL_MR), 1);
}

/* What to prefetch for a part of the weights: nothing, if neither axis is dense. */
static ht_memory_runs memory_of(const ht_weight_matrix *w)
{
    const ht_matrix *codes = &w->codes;
    uintptr_t start = (uintptr_t)codes->data;
    if (w->format == HT_LOW_BIT_CODES)
        return ht_low_bit_memory(&w->low_bit);
    if (w->panel_bytes) {
        int shift = ht_is_pair_format(w->format);
        int64_t step = codes->column_stride << shift, used = codes->rows * codes->row_stride;
        if (used + HT_CACHE_LINE <= step)
            return (ht_memory_runs){start, codes->columns >> shift, used, step};
        return (ht_memory_runs){start, ht_ceil_div(codes->rows, w->panel_rows),
                                codes->columns * codes->column_stride, w->panel_bytes};
    }
    if (ht_is_row_major(w))
        return (ht_memory_runs){start, codes->rows, ht_code_bytes(w->format, codes->columns),
                                codes->row_stride};
    return (ht_memory_runs){start, ht_is_column_major(w) ? codes->columns : 0,
                            codes->rows * codes->row_stride, codes->column_stride};
}

/* The first set's share of some columns. Panels lie at multiples of their width. */
static ht_range set_from(const block *b, ht_range columns)
{
    int64_t width = b->engine->panel_width;
    return (ht_range){
        columns.first,
        ht_min((columns.first & -width) + b->product->gemm.set_panels * width, columns.end)};
}

/* The batch and the columns that this worker will probably take next. False if there are none. */
static bool find_next_band(const block *b, int64_t *batch, ht_range *band)
{
    *band = b->band;
    if (++*batch < b->batches.end)
        return true;
    const ht_grid *grid = &b->product->grid;
    ht_range task[HT_GRID_AXES];
    for (int64_t next = b->number + 1; next < ht_min(b->number + 3, grid->tasks); next++)
        if (ht_find_task(task, grid, next)) {
            *batch = task[HT_BATCH_AXIS].first;
            *band = task[HT_COLUMN_AXIS];
            return true;
        }
    return false;
}

/* The next part of this set, or else the first of the next set. */
static ht_memory_runs next_weights(const block *b, ht_range columns, ht_range depth)
{
    const ht_product *product = b->product;
    int64_t batch = b->rows->batch;
    if (depth.end == product->depth) {
        ht_range left = {columns.end, b->band.end};
        if (left.first == left.end && !find_next_band(b, &batch, &left))
            return (ht_memory_runs){0};
        columns = set_from(b, left);
        depth.end = 0;
    }
    ht_weight_matrix other, part;
    if (batch != b->rows->batch)
        ht_place_weights(&other, product, batch);
    ht_take_weights(&part, batch != b->rows->batch ? &other : &b->w, columns,
                    ht_range_from(depth.end, product->gemm.kc, product->depth));
    return memory_of(&part);
}

/* The group after these rows, which past the block's end is a guess at the next block's first. */
static ht_memory_runs next_group(const block *b, ht_range rows, ht_range depth)
{
    const ht_product *product = b->product;
    int64_t row = rows.end;
    if (row == b->rows->count && ht_length(depth) < product->depth) {
        row = depth.end < product->depth ? 0 : row;
        depth = ht_range_from(depth.end < product->depth ? depth.end : 0, product->gemm.kc,
                              product->depth);
    }
    int64_t bytes = ht_element_bytes(product->x->x->dtype);
    return (ht_memory_runs){b->x.start + (uintptr_t)(row * b->x.stride + depth.first * bytes),
                            ht_max(ht_length(rows), HT_TALL_MR), ht_length(depth) * bytes,
                            b->x.stride};
}

static void pack_part(block *b, ht_range depth)
{
    const ht_runs *runs = &b->own->x.block.runs;
    ht_weight_format words = b->engine->words;
    ht_range steps = {ht_steps_in(depth.first, words), ht_steps_in(depth.end, words)};
    int64_t width = b->engine->panel_width;
    ht_scale_axis groups = {0};
    b->chances = 0;
    for (int64_t i = 0; i < b->panels; i++) {
        panel *p = &b->set[i];
        ht_weight_matrix part;
        ht_take_weights(&part, &b->w, p->columns, depth);
        ht_panel_room room = {
            b->own->words + i * panel_bytes(b->engine, ht_length(steps)),
            b->own->scales + i * HT_MOST_SCALE_GROUPS * width, b->own->staging, depth.first,
            ht_terms_from(b->result.terms, p->columns.first - b->band.first).scale};
        b->engine->pack_w(&p->part, &room, &part);
        b->chances += ht_prefetch_chances(b->engine, ht_length(p->columns), ht_length(steps));
        if (words == HT_BF16_PAIRS && part.codes.scales.data)
            groups = part.codes.scales.columns;
        if (words == HT_BF16_PAIRS && part.format == HT_LOW_BIT_CODES)
            groups = (ht_scale_axis){1, ht_part_group(part.low_bit.all), 0};
    }
    b->tiles.piece_count = ht_cut_pieces(b->own->pieces, runs, steps, groups, width);
}

/* Returns whether any sum is marked. */
static bool mark_noisy_rows(const block *b, const panel *p, ht_range rows)
{
    const ht_result *result = b->product->result;
    int64_t width = b->engine->panel_width, skipped = p->columns.first - b->band.first;
    int64_t first = ht_first_result_row(b->product, b->rows->batch) + b->rows->first + rows.first;
    bool has_marks = false;
    for (int64_t at = 0; at < ht_length(rows); at += HT_MOST_GROUP_ROWS) {
        ht_sums part = {
            b->own->staging, width, b->result.column + skipped, ht_length(p->columns), {0}};
        ht_noisy_sums some = {b->tiles.sums + at * width,
                              b->tiles.noise + at,
                              ht_min(ht_length(rows) - at, HT_MOST_GROUP_ROWS),
                              part.columns,
                              {ht_terms_from(b->result.terms, skipped),
                               .is_activated = result->activation != HT_NO_ACTIVATION}};
        some.addends.add = ht_read_addends(result, &part, first + at, some.rows);
        has_marks |= HT_KERNELS(ht_redo_kernels, b->product)->mark_noisy_rows(&some);
    }
    return has_marks;
}

static void redo_marked_sums(const block *b, const panel *p, float *sums, ht_range rows)
{
    const ht_product *product = b->product;
    const ht_redo_kernels *kernels = HT_KERNELS(ht_redo_kernels, product);
    int64_t width = b->engine->panel_width;
    if (b->engine->is_guarded
            ? !mark_noisy_rows(b, p, rows)
            : !kernels->has_marks(sums, width, ht_length(rows), ht_length(p->columns)))
        return;
    ht_weight_matrix w;
    ht_take_weights(&w, &b->w, p->columns, (ht_range){0, product->depth});
    for (ht_matrix x; rows.first < rows.end; rows.first += x.rows, sums += x.rows * width) {
        ht_row_list rest = ht_some_rows(b->rows, rows.first, ht_length(rows));
        product->x->view(&x, product->x, b->own->x.values_loader, &rest);
        kernels->redo(sums, width, &x, &w, b->own->staging);
    }
}

/* From a row on, which need not exist. */
static ht_memory_runs memory_of_rows(const ht_matrix *matrix, int64_t row, ht_range columns)
{
    if (!matrix->data)
        return (ht_memory_runs){0};
    uintptr_t offset = (uintptr_t)row * (uintptr_t)matrix->row_stride +
                       (uintptr_t)(columns.first * matrix->column_stride);
    return (ht_memory_runs){(uintptr_t)matrix->data + offset, matrix->rows - row,
                            ht_length(columns) * matrix->column_stride, matrix->row_stride};
}

static void multiply_group(block *b, int64_t number, ht_range rows, bool is_last)
{
    const panel *p = &b->set[number];
    const ht_epilogue *e = &b->epilogue;
    ht_tiles *t = &b->tiles;
    int64_t width = b->engine->panel_width;
    ht_range columns = {p->columns.first - b->band.first, p->columns.end - b->band.first};
    /* Sums that are made and finished at once reuse the same few cache lines. */
    bool are_kept = t->accumulates || !is_last || !b->finishes_groups;
    t->sums = b->own->sums + (are_kept ? number * b->own->sums_per_panel + rows.first * width : 0);
    t->noise = b->own->noise + ((t->sums - b->own->sums) >> __builtin_ctzll((uint64_t)width));
    t->columns = ht_length(columns);
    t->w = p->part;
    t->out.data = NULL;
    int64_t offset = rows.first * e->out.row_stride + columns.first * e->out.column_stride;
    if (is_last && b->finishes_in_tiles)
        t->out = (ht_plain_epilogue){e->out.data + offset,
                                     e->out.dtype,
                                     e->out.row_stride,
                                     ht_terms_from(e->terms, columns.first),
                                     e->add.data ? e->add.data + offset : NULL,
                                     e->activation == HT_RELU,
                                     b->product->result->flushes};
    t->far->bytes = 0;
    if (is_last && b->finishes_groups && b->product->gemm.result_is_far) {
        t->far[0] = memory_of_rows(&e->out, rows.first + HT_RESULT_LEAD_ROWS, columns);
        t->far[1] = memory_of_rows(&e->add, rows.first + HT_RESULT_LEAD_ROWS, columns);
    }
    int64_t finished = b->engine->multiply(t);
    rows.first += finished;
    if (!is_last || rows.first == rows.end)
        return;
    float *sums = t->sums + finished * width;
    if (b->product->gemm.may_redo)
        redo_marked_sums(b, p, sums, rows);
    if (b->finishes_groups)
        HT_KERNELS(ht_epilogue_kernels, b->product)->finish_part(e, sums, width, rows, columns);
}

static void multiply_part(block *b, ht_range depth)
{
    const ht_product *product = b->product;
    int64_t all = b->rows->count, most = product->gemm.group_rows;
    b->tiles.accumulates = depth.first > 0;
    for (ht_range rows = {0, 0}; rows.end < all;) {
        /* A last group of one or two rows would take as long as three. */
        rows = (ht_range){rows.end, all - rows.end < most + HT_LEAST_MR ? all : rows.end + most};
        ht_load_group(&b->tiles, &b->own->x, product, rows, depth, b->own->staging);
        if (product->gemm.prefetches_groups)
            b->tiles.x_ahead =
                ht_start_prefetcher(next_group(b, rows, depth), chances_in(b, ht_length(rows)));
        for (int64_t i = 0; i < b->panels; i++)
            multiply_group(b, i, rows, depth.end == product->depth);
    }
}

/* For a result that is strided or in pieces, which is best written many rows at a time. */
static void finish_panel(const block *b, int64_t number)
{
    ht_range columns = b->set[number].columns;
    int64_t skipped = columns.first - b->band.first;
    ht_sums sums = {b->own->sums + number * b->own->sums_per_panel, b->result.pitch,
                    b->result.column + skipped, ht_length(columns),
                    ht_terms_from(b->result.terms, skipped)};
    if (b->product->depth == 0)
        memset(sums.values, 0, (size_t)b->own->sums_per_panel * sizeof(float));
    for (int64_t at = 0; at < b->rows->count;) {
        ht_range run = ht_run_of_rows(b->rows, at);
        ht_finish_rows(b->product->result, &sums,
                       ht_first_result_row(b->product, b->rows->batch) + run.first, ht_length(run));
        at += ht_length(run);
    }
}

/* `next_block` is memory to prefetch meanwhile. */
static void multiply_set(block *b, ht_range columns, ht_memory_runs next_block)
{
    const ht_product *product = b->product;
    int64_t width = b->engine->panel_width, kc = product->gemm.kc;
    b->panels = 0;
    for (int64_t at = columns.first; at < columns.end; at = (at & -width) + width)
        b->set[b->panels++].columns = (ht_range){at, ht_min((at & -width) + width, columns.end)};
    for (int64_t at = 0; at < product->depth; at += kc) {
        ht_range depth = ht_range_from(at, kc, product->depth);
        pack_part(b, depth);
        int64_t chances = chances_in(b, b->rows->count);
        if (product->gemm.prefetches_weights)
            b->tiles.w_ahead = ht_start_prefetcher(next_weights(b, columns, depth), chances);
        if (next_block.count > 0 && at == 0)
            b->tiles.x_ahead =
                ht_start_prefetcher(next_block, chances * product->depth / depth.end);
        multiply_part(b, depth);
    }
    for (int64_t i = 0; !b->finishes_groups && i < b->panels; i++)
        finish_panel(b, i);
}

static void place_result(block *b)
{
    const ht_product *product = b->product;
    const ht_row_list *rows = b->rows;
    ht_epilogue *e = &b->epilogue;
    int64_t column = ht_first_result_column(product, rows->batch) + b->band.first,
            columns = ht_length(b->band);
    ht_sums band = {NULL, b->engine->panel_width, column, columns,
                    ht_read_terms(product->result, b->own->terms, rows->batch, column, columns)};
    b->result = band;
    ht_place_epilogue(e, product->result, &band,
                      ht_first_result_row(product, rows->batch) + rows->first, rows->count);
    b->finishes_groups = product->depth > 0 && !rows->chosen && e->out.rows == rows->count &&
                         ht_is_dense_epilogue(e);
    /* Tiles in doubt are finished a second time, when an addend in the result would be gone. */
    bool may_lose_add = product->gemm.may_redo && e->add.data == e->out.data;
    b->finishes_in_tiles = b->finishes_groups && ht_is_plain_epilogue(e) && !may_lose_add;
}

static ht_memory_runs block_after(const ht_product *product, const ht_row_list *rows)
{
    ht_row_list next = {rows->batch, rows->first + rows->count, rows->count, NULL};
    if (next.first == product->rows)
        next = (ht_row_list){rows->batch + 1, .count = rows->count};
    next.count = ht_min(next.count, product->rows - next.first);
    return next.batch < product->batches ? product->x->source(product->x, &next)
                                         : (ht_memory_runs){0};
}

static void multiply_block(block *b, const ht_row_list *rows)
{
    const ht_product *product = b->product;
    bool is_new = ht_load_block(&b->own->x, product, rows, b->own->staging);
    b->rows = &b->own->x.list;
    if (b->rows->count == 0)
        return;
    place_result(b);
    ht_place_weights(&b->w, product, rows->batch);
    ht_memory_runs next_block = {0};
    if (product->gemm.prefetches_groups)
        b->x = product->x->source(product->x, rows);
    else if (is_new && product->gemm.prefetches_blocks && product->x->source && product->depth > 0)
        next_block = block_after(product, rows);
    for (ht_range left = b->band; left.first < left.end; next_block.count = 0) {
        ht_range columns = set_from(b, left);
        multiply_set(b, columns, next_block);
        left.first = columns.end;
    }
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_product *product = job;
    ht_range task[HT_GRID_AXES];
    if (!ht_find_task(task, &product->grid, number))
        return;
    block b;
    b.own = scratch;
    if (ht_starts_worker(scratch))
        ht_lay_out_gemm_worker(product, scratch);
    b.product = product;
    b.engine = product->gemm.engine;
    b.number = number;
    b.batches = task[HT_BATCH_AXIS];
    b.band = task[HT_COLUMN_AXIS];
    b.tiles.pieces = b.own->pieces;
    b.tiles.w_ahead.pace = b.tiles.x_ahead.pace = 0;
    for (int64_t batch = b.batches.first; batch < b.batches.end; batch++)
        multiply_block(
            &b, &(ht_row_list){batch, task[HT_ROW_AXIS].first, ht_length(task[HT_ROW_AXIS]), NULL});
}

void ht_run_gemm(const ht_call *call, const ht_product *product, void *shared_scratch)
{
    (void)shared_scratch;
    ht_reset_workers(call);
    ht_parallel(call, product->grid.tasks, run_task, product);
}
