#include "kernels/product.h"

#include "kernels/vector/segments.h"
#include "kernels/vector/tile.h"
#include "kernels/vector/weights.h"

enum {
    PANEL = SPAN_ELEMENTS,
    STRIP_COLUMNS = STRIP_VECTORS * LANES,
    DEPTH = 256,        /* of a panel, that is turned into words at a time */
    READY_DEPTH = 2048, /* where it is pairs already */
    SHORT_DEPTH =
        128, /* where memory sets the pace, and needs the first cache's misses to itself */
    STEPS_PER_FETCH = 8
};

/* The next block of weights, which is fetched a few lines at a time while this one is multiplied.
 */
typedef struct {
    uintptr_t run, at;
    int64_t run_bytes, stride, runs_left;
    int pace; /* lines per STEPS_PER_FETCH */
} fetcher;

static fetcher fetch_runs(const char *data, int64_t runs, int64_t bytes, int64_t stride,
                          int64_t chances)
{
    uintptr_t run = (uintptr_t)data;
    int64_t lines = runs * ht_ceil_div(bytes + (int64_t)(run % HT_CACHE_LINE), HT_CACHE_LINE);
    return (fetcher){
        run, run & -HT_CACHE_LINE, bytes, stride, runs, (int)ht_ceil_div(lines, chances)};
}

static fetcher start_fetching(const ht_panel *panel, const char *data, int64_t columns,
                              int64_t chances)
{
    const ht_matrix *w = &panel->w;
    bool along_rows = ht_abs(w->column_stride) < ht_abs(w->row_stride);
    int64_t runs = along_rows ? w->rows : columns;
    int64_t stride = along_rows ? w->row_stride : w->column_stride;
    int64_t lanes = panel->is_packed ? PANEL : w->rows;
    int64_t bytes = along_rows ? columns * w->column_stride : lanes * w->row_stride;
    if (!data || bytes <= 0 || bytes > 4 * HT_I16_BLOCK)
        return (fetcher){0};
    return bytes == stride ? fetch_runs(data, 1, runs * bytes, 0, chances)
                           : fetch_runs(data, runs, bytes, stride, chances);
}

INLINE void fetch_some(fetcher *ahead)
{
    uintptr_t at = ahead->at, end = ahead->run + (uintptr_t)ahead->run_bytes;
    for (int left = ahead->pace; left > 0; left--) {
        __builtin_prefetch((const void *)at, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
        at += HT_CACHE_LINE;
        if (__builtin_expect(at >= end, false)) {
            ahead->run += (uintptr_t)ahead->stride;
            at = ahead->run & -HT_CACHE_LINE;
            end += (uintptr_t)ahead->stride;
            if (--ahead->runs_left == 0)
                left = ahead->pace = 0;
        }
    }
    ahead->at = at;
}

/* Some steps of a block of rows and of a panel. */
typedef struct {
    float *sums;
    bool accumulate;
    const uint32_t *x, *w;
    int64_t rows, columns, x_pitch, steps;
    const float *x_scales, *w_scales;
    int64_t first_end, segment_steps;
    fetcher ahead;
    const ht_epilogue *epilogue; /* NULL until these are the last steps */
    ht_row_finisher *finish;
} block;

/* Sums that are made and finished at once reuse the same few cache lines. */
INLINE float *sums_of(const block *b, int64_t row)
{
    return b->sums + (b->epilogue && !b->accumulate ? 0 : row * PANEL);
}

INLINE void store_tile(const block *b, int64_t row, int64_t column, int64_t segment,
                       const tile *sums, tile_shape shape)
{
    float *to = sums_of(b, row) + column;
    f32v values[HT_STRIP_ROWS][STRIP_VECTORS];
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            values[r][i] = tile_sum(sums, shape.kind, r, i);
    if (shape.kind != DOT_F32 && b->w_scales) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] *= load(b->w_scales + segment * PANEL + column + i * LANES);
    }
    if (shape.kind != DOT_F32 && b->x_scales) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] *= b->x_scales[row + r];
    }
    if (b->accumulate || segment > 0) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] += load(to + r * PANEL + i * LANES);
    }
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            store(to + r * PANEL + i * LANES, values[r][i]);
}

INLINE void multiply_strip(block *b, int64_t row, int64_t column, tile_shape shape)
{
    tile_operand x = {b->x + row * b->x_pitch, 1, b->x_pitch}, w = {b->w + column, PANEL, 0};
    for (int64_t segment = 0, step = 0, end = b->first_end; step < b->steps; segment++) {
        tile sums;
        clear_tile(&sums, shape);
        do {
            int64_t steps = b->ahead.pace ? ht_min(end - step, STEPS_PER_FETCH) : end - step;
            fetch_some(&b->ahead);
            multiply_tile(&sums, shape, x, w, steps);
            x.words = (const uint32_t *)x.words + steps;
            w.words = (const uint32_t *)w.words + steps * PANEL;
            step += steps;
        } while (step < end);
        store_tile(b, row, column, segment, &sums, shape);
        if (shape.kind != DOT_BF16)
            break;
        end = ht_min(end + b->segment_steps, b->steps);
    }
}

INLINE void multiply_block(block *b, dot_kind kind)
{
    for (int64_t row = 0; row < b->rows; row += HT_STRIP_ROWS) {
        for (int64_t column = 0; column < b->columns; column += STRIP_COLUMNS) {
            int64_t rows = b->rows - row, columns = b->columns - column;
            if (columns <= LANES)
                multiply_strip(b, row, column, (tile_shape){kind, HT_STRIP_ROWS, 1});
            else if (STRIP_VECTORS > 2 && columns <= 2 * LANES)
                multiply_strip(b, row, column, (tile_shape){kind, HT_STRIP_ROWS, 2});
            else if (rows > 4)
                multiply_strip(b, row, column, (tile_shape){kind, HT_STRIP_ROWS, STRIP_VECTORS});
            else if (rows > 2)
                multiply_strip(b, row, column, (tile_shape){kind, 4, STRIP_VECTORS});
            else
                multiply_strip(b, row, column, (tile_shape){kind, 2, STRIP_VECTORS});
        }
        if (b->epilogue)
            b->finish(b->epilogue, sums_of(b, row), PANEL, row,
                      ht_min(b->rows - row, HT_STRIP_ROWS));
    }
}

static __attribute__((noinline)) void multiply_words(block *b, ht_words kind)
{
    if (HAS_BF16_PAIRS && kind == HT_BF16_PAIRS)
        multiply_block(b, DOT_BF16);
    else if (FAST_I16_DOT && kind == HT_I16_PAIRS)
        multiply_block(b, DOT_I16);
    else
        multiply_block(b, DOT_F32);
}

static void find_segments(block *b, const ht_matrix *w, ht_words kind)
{
    b->first_end = b->segment_steps = b->steps;
    if (kind == HT_BF16_PAIRS && segments_of(w).stride != 0) {
        b->segment_steps = w->scales.columns.block / 2;
        b->first_end = ht_min(b->segment_steps - w->scales.columns.origin / 2, b->steps);
    }
}

/* For f32 it is fixed, so that a row's sums do not depend on how many rows there are. */
static int64_t block_depth(const ht_row_block *x, const ht_panel *panel)
{
    if (x->kind == HT_I16_PAIRS)
        return HT_I16_BLOCK;
    if (x->kind == HT_F32_WORDS || !panel->is_packed)
        return DEPTH;
    if (panel->use == HT_STREAMED)
        return SHORT_DEPTH;
    return panel->kind == x->kind && segments_of(&panel->w).stride == 0 ? READY_DEPTH : DEPTH;
}

static bool multiply(float *sums, bool accumulate, const ht_row_block *x, const ht_panel *panel,
                     const ht_epilogue *epilogue, void *scratch)
{
    const ht_matrix *w = &panel->w;
    int shift = x->kind != HT_F32_WORDS;
    int64_t depth = block_depth(x, panel);
    int64_t tiles = ht_ceil_div(x->rows, HT_STRIP_ROWS) * ht_ceil_div(w->rows, STRIP_COLUMNS);
    bool sums_codes = x->kind == HT_BF16_PAIRS && (x->scales || w->scales.data);
    bool fits = true;
    block b;
    b.sums = sums;
    b.rows = x->rows;
    b.columns = w->rows;
    b.x_pitch = x->pitch;
    b.finish = epilogue ? HT_HERE(ht_epilogue_kernels).finisher(epilogue) : NULL;
    for (int64_t at = 0; at < w->columns; at += depth) {
        int64_t count = ht_min(w->columns - at, depth), rest = w->columns - at - count;
        ht_panel part = *panel;
        part.w = ht_submatrix(w, 0, w->rows, at, count);
        b.accumulate = accumulate || at > 0;
        b.x = x->words + (at >> shift);
        b.steps = (count + shift) >> shift;
        b.x_scales =
            x->kind == HT_I16_PAIRS ? x->scales + at / HT_I16_BLOCK * HT_BLOCK_ROWS : x->scales;
        find_segments(&b, &part.w, x->kind);
        const char *next = rest ? part.w.data + count * w->column_stride : panel->next;
        int64_t chances = tiles * ht_ceil_div(b.steps, STEPS_PER_FETCH);
        if (panel->use == HT_NEAR && x->next && at == 0)
            b.ahead = fetch_runs(x->next, 1, x->next_bytes, 0, chances);
        else
            b.ahead = start_fetching(panel, panel->use == HT_NEAR ? NULL : next,
                                     ht_min(rest ? rest : w->columns, depth), chances);
        b.w = HT_HERE(ht_panel_kernels).read_panel(scratch, &b.w_scales, &part, x->kind);
        for (int64_t i = 0; x->kind == HT_I16_PAIRS && i < PANEL; i += LANES)
            fits &= !any(is_nan(load(b.w_scales + i)));
        b.epilogue = rest == 0 && fits && !sums_codes ? epilogue : NULL;
        multiply_words(&b, x->kind);
    }
    if (sums_codes) {
        fits = are_finite(sums, PANEL, x->rows, w->rows);
        if (fits && epilogue)
            b.finish(epilogue, sums, PANEL, 0, x->rows);
    }
    return fits;
}

const ht_product_kernels HT_HERE(ht_product_kernels) = {.panel_width = PANEL,
                                                        .has_bf16_pairs = HAS_BF16_PAIRS,
                                                        .has_i16_pairs = FAST_I16_DOT,
                                                        .multiply = multiply};
