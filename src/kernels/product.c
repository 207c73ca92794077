#include "kernels/product.h"

#include "kernels/strips.h"
#include "kernels/vector/segments.h"

/* How many steps of a panel are multiplied at a time. */
enum {
    /* Their words stay in the first cache. */
    CLOSE_STEPS = 8192 / PANEL < 256 ? 8192 / PANEL : 256,
    /* Where they are pairs already. */
    READY_STEPS = 1024,
    /* Where memory sets the pace, and needs the first cache's misses to itself. */
    STREAMED_STEPS = 64,
    MOST_PIECES = READY_STEPS
};

/* Rows go through a panel this many at a time, so that they and their sums stay in the first cache,
 * and more where each is little work. */
enum {
    GROUP_ROWS = TALL_ROWS,
    LIGHT_GROUP_ROWS = 8 * TALL_ROWS
};

typedef struct {
    char panel[HT_PANEL_WORDS_BYTES];
    float totals[TALL_ROWS * PANEL];
    piece pieces[MOST_PIECES], folded_pieces[MOST_PIECES];
    piece chosen[HT_MOST_SKIPPED_RUNS];
    uint32_t quads[2 * READY_STEPS * LANES]; /* runs of at least a quad are less than doubled */
} workspace;
_Static_assert(sizeof(workspace) <= HT_PANEL_SCRATCH_BYTES, "the scratch is too small");

/* Some columns that one function multiplies. */
typedef struct {
    strip_function *multiply;
    const uint32_t *w;
    const piece *pieces;
    int64_t first, columns;
} pass;

/* Some steps of a block of rows and of a panel. */
typedef struct {
    const ht_row_block *x;
    float *sums;
    ht_range steps;
    const uint64_t *used;
    int64_t columns, chances; /* to fetch, in all */
    const float *x_scales, *w_scales;
    bool magnifies;       /* some of those scales are above 1 */
    float w_gains[PANEL]; /* then each column's largest, or 1 */
    pass passes[PANEL / STRIP_COLUMNS + 1];
    int pass_count;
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
    int64_t chances = b->chances;
    int64_t rest = w->columns - at - depth;
    if (panel->use == HT_NEAR)
        b->inner.ahead = fetch_next_block(&x->next, at, depth, w->columns, chances);
    else if (rest > 0)
        b->inner.ahead = fetch_weights(panel, w->data + (at + depth) * w->column_stride,
                                       ht_min(rest, depth), chances);
    else
        b->inner.ahead = fetch_weights(panel, panel->next, ht_min(w->columns, depth), chances);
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

/* Cuts the steps where a run of x ends, or a segment of w. */
static void list_pieces(piece *to, block *b, const ht_matrix *w)
{
    const ht_runs *runs = &b->x->runs;
    strips *s = &b->inner;
    ht_range steps = b->steps;
    int64_t length = runs->count ? runs->bytes >> 2 : steps.end, segment_end = steps.end;
    bool has_segments = b->x->kind == HT_BF16_PAIRS && segments_of(w).stride != 0;
    if (has_segments)
        segment_end = steps.first + ht_min((w->scales.columns.block - w->scales.columns.origin) / 2,
                                           steps.end - steps.first);
    int64_t run = s->first_run = steps.first < length ? 0 : steps.first / length, count = 0;
    for (int64_t at = steps.first, first = 0; at < steps.end;) {
        int64_t end = ht_min((run + 1) * length, segment_end);
        to[count++] = (piece){at - run * length + (runs->count ? runs->run_starts[run] >> 2 : 0),
                              (int32_t)((at - steps.first) * PANEL), (int16_t)(end - at), 0};
        to[first].segment_end = (int16_t)count;
        run += end == (run + 1) * length;
        at = end;
        if (at == segment_end && at < steps.end) {
            first = count;
            segment_end += ht_min(w->scales.columns.block / 2, steps.end - at);
        }
    }
    s->piece_count = count;
    b->used = runs->count && !has_segments ? runs->used : NULL;
    s->gaps = s->ragged = 0;
    for (int64_t i = 1; b->used && i < count; i++) {
        s->gaps |= (uint64_t)(to[i].x != to[i - 1].x + to[i - 1].steps) << i;
        s->ragged |= (uint64_t)(to[i - 1].steps % QUAD != 0) << i;
    }
}

static void add_pass(block *b, pass added, bool folded)
{
    const strip_kernels *kernels = &HT_HERE(ht_strip_kernels);
    int64_t vectors =
        folded ? ht_ceil_div(added.columns, LANES / QUAD) : ht_ceil_div(added.columns, LANES);
    added.multiply = (folded ? kernels->folded : kernels->plain)[b->x->kind][vectors - 1];
    b->passes[b->pass_count++] = added;
    int64_t steps = b->steps.end - b->steps.first;
    b->chances += ht_ceil_div(b->x->rows, strip_height(b->x->kind == HT_BF16_PAIRS, vectors)) *
                  ht_ceil_div(folded ? ht_ceil_div(steps, QUAD) : steps, STEPS_PER_FETCH);
}

/* Up to four steps of a vector of columns. */
static void fold_quad(uint32_t *to, const uint32_t *from, int64_t steps, int64_t vectors)
{
    i32v lane = lane_numbers();
    f32v four[QUAD];
    UNROLLED_FOR (step, QUAD)
        four[step] = step < steps ? load(from + step * PANEL) : splat(0);
    for (int32_t i = 0; i < vectors; i++) {
        i32v column = (lane >> 2) + i * (LANES / QUAD);
        f32v quads = permute(four[0], column);
        UNROLLED_FOR (step, QUAD - 1)
            quads = blend(less_int(splat_int(step), lane & (QUAD - 1)),
                          permute(four[step + 1], column), quads);
        store(to + i * LANES, quads);
    }
}

/* Each piece starts a new quad. */
static void add_folded_pass(block *b, const uint32_t *words, int64_t first, workspace *space)
{
    int64_t columns = b->columns - first, vectors = ht_ceil_div(columns, LANES / QUAD), at = 0;
    words += first;
    for (int64_t i = 0; i < b->inner.piece_count; i++) {
        piece *p = &space->folded_pieces[i];
        *p = space->pieces[i];
        p->w = (int32_t)at;
        for (int64_t step = 0; step < p->steps; step += QUAD, at += vectors * LANES)
            fold_quad(space->quads + at, words + step * PANEL, p->steps - step, vectors);
        words += p->steps * PANEL;
    }
    add_pass(b, (pass){NULL, space->quads, space->folded_pieces, first, columns}, true);
}

static void plan_passes(block *b, const uint32_t *words, const ht_panel *part, workspace *space)
{
    const ht_runs *runs = &b->x->runs;
    bool folds = MASKS_ARE_CHEAP && part->folds && (runs->count == 0 || runs->bytes >= 4 * QUAD);
    int64_t plain = folds ? (b->columns - 1) / LANES * LANES : b->columns;
    list_pieces(space->pieces, b, &part->w);
    b->pass_count = 0;
    b->chances = 0;
    if (plain < b->columns)
        add_folded_pass(b, words, plain, space);
    for (int64_t first = 0; first < plain; first += STRIP_COLUMNS)
        add_pass(
            b,
            (pass){NULL, words + first, space->pieces, first, ht_min(plain - first, STRIP_COLUMNS)},
            false);
}

static void measure_scales(block *b, const ht_matrix *w)
{
    f32v top = splat(1);
    int64_t segments = b->w_scales ? ht_scales_used(w->scales.columns, w->columns) : 0;
    for (int64_t column = 0; column < b->columns; column += LANES) {
        f32v gains = splat(1);
        for (int64_t segment = 0; segment < segments; segment++)
            gains = max(absolute(load(b->w_scales + segment * PANEL + column)), gains);
        store(b->w_gains + column, gains);
        top = max(gains, top);
    }
    for (int64_t row = 0; b->x_scales && row < b->x->rows; row += LANES)
        top = max(absolute(load_first(b->x_scales + row, ht_min(b->x->rows - row, LANES))), top);
    b->magnifies = any(less(splat(1), top));
}

/* A bf16 dot flushes subnormals, which a large scale would have made normal. Sums that are small
 * enough to miss them become NaN, and so are made again from the scaled values. */
static void spoil_small_sums(const block *b, float *sums, int64_t first, int64_t rows)
{
    for (int64_t row = first; row < first + rows; row++, sums += PANEL) {
        f32v x_gain = max(absolute(splat(b->x_scales ? b->x_scales[row] : 1)), splat(1));
        for (int64_t column = 0; column < b->columns; column += LANES) {
            f32v gain = x_gain * load(b->w_gains + column), sum = load(sums + column);
            f32v least = blend(less(splat(1), gain), gain * 0x1p-80F, splat(0));
            store(sums + column, blend(less(absolute(sum), least), splat(NAN), sum));
        }
    }
}

static bool has_finite_words(const block *b, const uint32_t *words)
{
    u32v carries = {0};
    for (int64_t column = 0; column < b->columns; column += LANES)
        for (int64_t step = 0; step < b->steps.end - b->steps.first; step++)
            carries |= ((u32v)load(words + step * PANEL + column) & 0x7F807F80) + 0x00800080;
    if (b->x->kind == HT_BF16_PAIRS)
        carries |= carries << 16;
    return !any(less_int((i32v)carries, splat_int(0)));
}

/* Returns false if int16 cannot hold some of the weights. */
static bool read_part(block *b, const ht_panel *part, workspace *space)
{
    ht_words kind = b->x->kind;
    const uint32_t *words =
        HT_HERE(ht_panel_kernels).read_panel(space->panel, &b->w_scales, part, kind);
    plan_passes(b, words, part, space);
    /* Strips leave out what all their rows can, which must not show in the results. */
    if (b->used && !part->is_finite && !has_finite_words(b, words))
        b->used = NULL;
    b->magnifies = false;
    if (HAS_BF16_PAIRS && kind == HT_BF16_PAIRS && (b->x_scales || b->w_scales))
        measure_scales(b, &part->w);
    bool fits = true;
    for (int64_t i = 0; kind == HT_I16_PAIRS && i < PANEL; i += LANES)
        fits &= !any(is_nan(load(b->w_scales + i)));
    return fits;
}

static void place_rows(block *b, int64_t row)
{
    const ht_row_block *x = b->x;
    strips *s = &b->inner;
    s->x = x->runs.count ? x->words : x->words + row * x->pitch;
    s->x_pitch = x->pitch;
    s->row_starts = x->runs.count ? x->runs.row_starts + row : NULL;
    s->used = b->used ? b->used + row : NULL;
}

/* With a `result`, the tiles write it and leave the sums as they were. */
static void multiply_group(block *b, float *sums, const ht_epilogue *result, int64_t row,
                           int64_t rows)
{
    strips *s = &b->inner;
    s->rows = rows;
    place_rows(b, row);
    s->x_scales = b->x_scales ? b->x_scales + row : NULL;
    s->result.to = NULL;
    for (const pass *p = b->passes; p < b->passes + b->pass_count; p++) {
        s->sums = sums + p->first;
        s->w = p->w;
        s->pieces = p->pieces;
        s->columns = p->columns;
        s->w_scales = b->w_scales ? b->w_scales + p->first : NULL;
        if (result) {
            s->result.to = result->out.data + row * result->out.row_stride +
                           p->first * result->out.column_stride;
            s->result.bias = result->bias ? result->bias + p->first : NULL;
        }
        p->multiply(s);
    }
}

static int64_t rows_in_group(int64_t left, int most)
{
    if (left <= most)
        return left;
    return left >= most + HT_LEAST_STRIP_ROWS ? most : most > GROUP_ROWS ? most - GROUP_ROWS : left;
}

/* Returns how many rows the tiles could finish by themselves. */
static int64_t finish_in_tiles(block *b, bool checks, const ht_epilogue *e)
{
    strips *s = &b->inner;
    if (!MASKS_ARE_CHEAP || !e || !ht_is_plain_epilogue(e) || e->add.data || b->magnifies ||
        !suits_strip(b->x->rows, HT_STRIP_ROWS))
        return 0;
    s->result = (strip_result){.stride = e->out.row_stride,
                               .dtype = e->out.dtype,
                               .relu = e->activation == HT_RELU,
                               .checks = checks,
                               .flushes = e->flushes};
    bool is_light = b->pass_count == 1 || b->steps.end - b->steps.first <= 64;
    int64_t row = 0, rest = b->x->rows % HT_STRIP_ROWS;
    int64_t end = b->x->rows - rest - (rest > 0 && rest < HT_LEAST_STRIP_ROWS ? HT_STRIP_ROWS : 0);
    for (int64_t rows; row < end; row += rows) {
        rows = ht_min(end - row, is_light ? LIGHT_GROUP_ROWS : GROUP_ROWS);
        multiply_group(b, b->sums + row * PANEL, e, row, rows);
        if (s->result.in_doubt)
            break;
    }
    return row;
}

/* Returns the number of rows before the first group whose sums are checked and not finite. */
static int64_t multiply_block(block *b, bool checks, const ht_epilogue *epilogue)
{
    int64_t all = b->x->rows, sound = all, row = finish_in_tiles(b, checks, epilogue);
    if (row == all)
        return all;
    ht_row_finisher *finish = epilogue ? HT_HERE(ht_epilogue_kernels).finisher(epilogue) : NULL;
    for (int64_t rows; row < all; row += rows) {
        rows = rows_in_group(all - row, !finish && !checks && b->pass_count == 1 ? LIGHT_GROUP_ROWS
                                                                                 : GROUP_ROWS);
        bool finishes = finish && sound == all;
        /* Sums that are made and finished at once reuse the same few cache lines. */
        float *sums = b->sums + (finishes && !b->inner.accumulate ? 0 : row * PANEL);
        multiply_group(b, sums, NULL, row, rows);
        if (b->magnifies)
            spoil_small_sums(b, sums, row, rows);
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
    workspace *space = scratch;
    int shift = x->kind != HT_F32_WORDS;
    int64_t depth = block_depth(x, panel), sound = x->rows;
    bool sums_codes = x->kind == HT_BF16_PAIRS && (x->scales || w->scales.data), fits = true;
    block b;
    b.x = x;
    b.sums = sums;
    b.columns = w->rows;
    b.inner.totals = space->totals;
    b.inner.chosen = space->chosen;
    for (int64_t at = 0; at < w->columns; at += depth) {
        int64_t count = ht_min(w->columns - at, depth);
        bool last = at + count == w->columns;
        b.inner.accumulate = accumulate || at > 0;
        b.steps = (ht_range){at >> shift, (at + count + shift) >> shift};
        b.x_scales =
            x->kind == HT_I16_PAIRS ? x->scales + at / HT_I16_BLOCK * HT_BLOCK_ROWS : x->scales;
        ht_panel part;
        if (count < w->columns) {
            part = *panel;
            part.w = ht_submatrix(w, 0, w->rows, at, count);
        }
        fits &= read_part(&b, count < w->columns ? &part : panel, space);
        choose_fetching(&b, panel, at, depth);
        sound = multiply_block(&b, last && sums_codes, last && fits ? epilogue : NULL);
    }
    return fits ? sound : 0;
}

const ht_product_kernels HT_HERE(ht_product_kernels) = {.panel_width = PANEL,
                                                        .has_bf16_pairs = HAS_BF16_PAIRS,
                                                        .has_i16_pairs = FAST_I16_DOT,
                                                        .folds = MASKS_ARE_CHEAP,
                                                        .multiply = multiply};
