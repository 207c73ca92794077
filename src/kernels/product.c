#include "kernels/product.h"

#include "kernels/vector/segments.h"
#include "kernels/vector/strips.h"

/* How many steps of a panel are multiplied at a time. */
enum {
    /* Their words stay in the first cache. */
    CLOSE_STEPS = 8192 / PANEL < 256 ? 8192 / PANEL : 256,
    /* Where they are pairs already. */
    READY_STEPS = 1024,
    /* Where memory sets the pace, and needs the first cache's misses to itself. */
    STREAMED_STEPS = 64
};

/* Rows are finished this many at a time, while their sums are in the first cache. */
enum {
    GROUP_ROWS = TALL_ROWS
};

/* Some steps of a block of rows and of a panel. */
typedef struct {
    const ht_row_block *x;
    float *sums;
    bool accumulate;
    int64_t columns, first_step, steps;
    const uint32_t *w;
    const float *x_scales, *w_scales;
    int64_t first_end, segment_steps;
    strips inner;
} block;

static fetcher fetch_weights(const ht_panel *panel, const char *data, int64_t columns,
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
    return fetch_runs(data, runs, bytes, stride, chances);
}

/* Each part of the depth fetches its share. */
static fetcher fetch_next_block(const ht_lines *next, int64_t at, int64_t depth, int64_t whole,
                                int64_t chances)
{
    int64_t end = ht_min(at + depth, whole);
    if (next->count == 1) {
        int64_t start = next->bytes * at / whole;
        return fetch_runs(next->data + start, 1, next->bytes * end / whole - start, 0, chances);
    }
    int64_t first = next->count * at / whole;
    return fetch_runs(next->data + first * next->stride, next->count * end / whole - first,
                      next->bytes, next->stride, chances);
}

/* For the part of the panel from column `at` on that `b` is about to multiply. */
static void choose_fetching(block *b, const ht_panel *panel, int64_t at, int64_t depth)
{
    const ht_row_block *x = b->x;
    b->inner.ahead.pace = 0;
    if (panel->use == HT_NEAR && x->next.count == 0)
        return;
    const ht_matrix *w = &panel->w;
    int64_t tiles = ht_ceil_div(x->rows, w->rows <= LANES ? TALL_ROWS : HT_STRIP_ROWS);
    int64_t chances =
        tiles * ht_ceil_div(w->rows, STRIP_COLUMNS) * ht_ceil_div(b->steps, STEPS_PER_FETCH);
    int64_t rest = w->columns - at - depth;
    if (panel->use == HT_NEAR)
        b->inner.ahead = fetch_next_block(&x->next, at, depth, w->columns, chances);
    else if (rest > 0)
        b->inner.ahead = fetch_weights(panel, w->data + (at + depth) * w->column_stride,
                                       ht_min(rest, depth), chances);
    else
        b->inner.ahead = fetch_weights(panel, panel->next, ht_min(w->columns, depth), chances);
}

static void find_segments(block *b, const ht_matrix *w, ht_words kind)
{
    b->first_end = b->segment_steps = b->steps;
    if (kind == HT_BF16_PAIRS && segments_of(w).stride != 0) {
        b->segment_steps = w->scales.columns.block / 2;
        b->first_end = ht_min(b->segment_steps - w->scales.columns.origin / 2, b->steps);
    }
}

static int64_t block_depth(const ht_row_block *x, const ht_panel *panel)
{
    if (x->kind == HT_I16_PAIRS)
        return HT_I16_BLOCK;
    if (x->kind == HT_F32_WORDS)
        return panel->use == HT_REUSED ? HT_I16_BLOCK : CLOSE_STEPS;
    if (panel->use == HT_STREAMED)
        return 2 * (panel->is_packed ? STREAMED_STEPS : CLOSE_STEPS);
    return panel->kind == x->kind && segments_of(&panel->w).stride == 0 ? 2 * READY_STEPS
                                                                        : HT_I16_BLOCK;
}

/* Returns false if int16 cannot hold some of the weights. */
static bool read_part(block *b, const ht_panel *part, void *scratch)
{
    ht_words kind = b->x->kind;
    find_segments(b, &part->w, kind);
    b->w = HT_HERE(ht_panel_kernels).read_panel(scratch, &b->w_scales, part, kind);
    bool fits = true;
    for (int64_t i = 0; kind == HT_I16_PAIRS && i < PANEL; i += LANES)
        fits &= !any(is_nan(load(b->w_scales + i)));
    return fits;
}

static void place_rows(strips *s, const ht_row_block *x, int64_t row)
{
    s->x_pitch = x->pitch;
    s->runs = x->runs;
    s->x = x->runs.count ? x->words : x->words + row * x->pitch;
    if (x->runs.count) {
        s->runs.row_starts += row;
        s->runs.used = x->runs.used ? x->runs.used + row : NULL;
    }
}

static void multiply_group(block *b, float *sums, int64_t row, int64_t rows)
{
    strips *s = &b->inner;
    s->rows = rows;
    place_rows(s, b->x, row);
    s->x_scales = b->x_scales ? b->x_scales + row : NULL;
    for (int64_t segment = 0, step = 0, end = b->first_end; step < b->steps; segment++) {
        s->first_step = b->first_step + step;
        s->steps = end - step;
        if (s->runs.count)
            s->runs_taken = (ht_range){4 * s->first_step / s->runs.bytes,
                                       ht_ceil_div(4 * (s->first_step + s->steps), s->runs.bytes)};
        s->accumulate = b->accumulate || segment > 0;
        for (int64_t column = 0; column < b->columns; column += STRIP_COLUMNS) {
            s->sums = sums + column;
            s->w = b->w + step * PANEL + column;
            s->w_scales = b->w_scales ? b->w_scales + segment * PANEL + column : NULL;
            multiply_columns(s, b->x->kind, b->columns - column);
        }
        step = end;
        end = ht_min(end + b->segment_steps, b->steps);
    }
}

/* Returns the number of rows before the first group whose sums are checked and not finite. */
static int64_t multiply_block(block *b, bool checks, const ht_epilogue *epilogue)
{
    ht_row_finisher *finish = epilogue ? HT_HERE(ht_epilogue_kernels).finisher(epilogue) : NULL;
    int64_t all = b->x->rows, sound = all;
    for (int64_t row = 0, rows; row < all; row += rows) {
        rows = suits_strip(all - row, GROUP_ROWS) ? GROUP_ROWS : all - row;
        bool finishes = finish && sound == all;
        /* Sums that are made and finished at once reuse the same few cache lines. */
        float *sums = b->sums + (finishes && !b->accumulate ? 0 : row * PANEL);
        multiply_group(b, sums, row, rows);
        if (checks && sound == all && !are_finite(sums, PANEL, rows, b->columns)) {
            sound = row;
            memmove(b->sums + row * PANEL, sums, (size_t)rows * PANEL * sizeof *sums);
        } else if (finishes) {
            finish(epilogue, sums, PANEL, row, rows);
        }
    }
    return sound;
}

static int64_t multiply(float *sums, bool accumulate, const ht_row_block *x, const ht_panel *panel,
                        const ht_epilogue *epilogue, void *scratch)
{
    const ht_matrix *w = &panel->w;
    int shift = x->kind != HT_F32_WORDS;
    int64_t depth = block_depth(x, panel), sound = x->rows;
    bool sums_codes = x->kind == HT_BF16_PAIRS && (x->scales || w->scales.data), fits = true;
    block b;
    b.x = x;
    b.sums = sums;
    b.columns = w->rows;
    for (int64_t at = 0; at < w->columns; at += depth) {
        int64_t count = ht_min(w->columns - at, depth);
        bool last = at + count == w->columns;
        b.accumulate = accumulate || at > 0;
        b.first_step = at >> shift;
        b.steps = (count + shift) >> shift;
        b.x_scales =
            x->kind == HT_I16_PAIRS ? x->scales + at / HT_I16_BLOCK * HT_BLOCK_ROWS : x->scales;
        choose_fetching(&b, panel, at, depth);
        ht_panel part;
        if (count < w->columns) {
            part = *panel;
            part.w = ht_submatrix(w, 0, w->rows, at, count);
        }
        fits &= read_part(&b, count < w->columns ? &part : panel, scratch);
        sound = multiply_block(&b, last && sums_codes, last && fits ? epilogue : NULL);
    }
    return fits ? sound : 0;
}

const ht_product_kernels HT_HERE(ht_product_kernels) = {.panel_width = PANEL,
                                                        .has_bf16_pairs = HAS_BF16_PAIRS,
                                                        .has_i16_pairs = FAST_I16_DOT,
                                                        .multiply = multiply};
