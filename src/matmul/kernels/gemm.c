/* A block of rows times a set of panels. The depth is taken a part at a time: its weights are made
 * into words, and then each group of rows goes through all the panels. */
#include "matmul/kernels/gemm.h"

#include "matmul/kernels/lookahead.h"
#include "matmul/kernels/passes.h"

enum {
    GROUP_WORDS = 4096, /* of x, which stay in the first cache */
    MOST_GROUP_ROWS = 8 * TALL_ROWS,
    SHARED_GROUP_ROWS = 4 * TALL_ROWS, /* with their sums, or with other panels */
    MOST_REPEATED_STEPS = 48,          /* of a row */
    LONGEST_JOINED_ROW = 128,          /* in steps */
    MOST_SEGMENTS = HT_I16_BLOCK / HT_FINEST_PAIR_SEGMENT + 1
};

/* The current part of one panel. */
typedef struct {
    panel_passes passes;
    int64_t column, columns;
    const uint64_t *used;
    bool has_scales, fits;
    bool magnifies;                           /* some scale of a sum is above 1 */
    bool in_tiles;                            /* they write the result by themselves */
    alignas(VECTOR_BYTES) float gains[PANEL]; /* each column's largest scale, or 1 */
    float scales[MOST_SEGMENTS * PANEL];
} ready_panel;

typedef struct {
    float column_totals[PANEL], totals[TALL_ROWS * PANEL], sums[SHARED_GROUP_ROWS * PANEL];
    uint32_t rows[TALL_ROWS * (HT_MOST_PART_STEPS + 2 * LANES)];
    cut_steps cut;
    piece chosen[HT_MOST_SKIPPED_RUNS];

    ready_panel panels[HT_MOST_SET_PANELS];
    alignas(HT_CACHE_LINE) char words[]; /* each panel's are read where the last one's end */
} workspace;
_Static_assert(sizeof(workspace) + HT_PANEL_WORDS_BYTES <= HT_PANEL_SCRATCH_BYTES,
               "the scratch is too small");

typedef struct {
    const ht_row_block *x;
    const ht_panel_set *w;
    ht_set_sums *sums;
    workspace *space;
    int64_t panels;

    /* Of the current part. */
    int64_t at, depth, chances;
    const float *x_scales;
    bool makes_rows;
    bool checks; /* the sums, which are of codes */
    const ht_epilogue *epilogue;
    strips inner;
} job;

static int64_t chances_in(const job *j, int64_t rows)
{
    return ht_max(ht_ceil_div(rows * j->chances, TALL_ROWS), 1);
}

static void fetch_next_part(job *j)
{
    const ht_panel *panel = &j->w->first;
    const ht_matrix *w = &panel->w;
    prefetcher *ahead = &j->inner.ahead;
    ahead->pace = 0;
    if (panel->use == HT_NEAR && j->x->next.count == 0)
        return;
    int64_t chances = chances_in(j, j->x->rows);
    int64_t end = j->at + j->depth, rest = w->columns - end;
    if (panel->use == HT_NEAR)
        *ahead = fetch_next_block(&j->x->next, j->at, j->depth, w->columns, chances);
    else if (rest > 0)
        *ahead =
            fetch_weights(j->w, w->data + end * w->column_stride, ht_min(rest, j->depth), chances);
    else
        *ahead = fetch_weights(j->w, panel->next, ht_min(w->columns, j->w->part_depth), chances);
}

/* The group after these rows, which past the block's end is a guess at the next task's first. */
static void fetch_next_rows(job *j, int64_t row, int64_t rows)
{
    const ht_matrix *x = j->x->source;
    int64_t at = j->at, depth = j->depth;
    row += rows;
    if (row == j->x->rows && depth < x->columns) {
        at = at + depth < x->columns ? at + depth : 0;
        row = at > 0 ? 0 : row;
        depth = ht_min(x->columns - at, j->w->part_depth);
    }
    j->inner.rows_ahead = prefetch_runs(x->data + row * x->row_stride + at * x->column_stride,
                                        ht_max(rows, TALL_ROWS), depth * x->column_stride,
                                        x->row_stride, chances_in(j, rows));
}

static void keep_scales(ready_panel *p, const job *j, const float *scales, int64_t segments)
{
    f32v top = splat(1);
    for (int64_t column = 0; column < p->columns; column += LANES) {
        f32v gains = splat(1);
        for (int64_t at = column; at < segments * PANEL; at += PANEL) {
            f32v scale = load(scales + at);
            store(p->scales + at, scale);
            gains = max(absolute(scale), gains);
            p->fits &= j->x->kind != HT_I16_PAIRS || !any(is_nan(scale));
        }
        store(p->gains + column, gains);
        top = max(gains, top);
    }
    for (int64_t row = 0; j->x_scales && row < j->x->rows; row += LANES)
        top = max(absolute(load_first(j->x_scales + row, ht_min(j->x->rows - row, LANES))), top);
    p->magnifies = j->x->kind == HT_BF16_PAIRS && any(less(splat(1), top));
}

static void read_part(ready_panel *p, const job *j, const ht_panel *part, void *room)
{
    const cut_steps *cut = &j->space->cut;
    const float *scales;
    const uint32_t *words = HT_HERE(ht_panel_kernels).read_panel(room, &scales, part, j->x->kind);
    plan_passes(&p->passes, cut, words, p->columns);
    /* Strips leave out what all their rows can, which must not show in the results. */
    p->used = j->x->runs.count && !cut->has_segments ? j->x->runs.used : NULL;
    if (p->used && !part->is_finite && !has_finite_words(cut, words, p->columns))
        p->used = NULL;
    p->has_scales = scales;
    p->magnifies = false;
    if (scales || j->x_scales)
        keep_scales(p, j, scales,
                    cut->has_segments ? ht_scales_used(part->w.scales.columns, part->w.columns)
                                      : scales != NULL);
}

static void read_parts(job *j)
{
    const ht_panel *first = &j->w->first;
    const ht_epilogue *e = j->epilogue;
    int shift = j->x->kind != HT_F32_WORDS;
    ht_range steps = {j->at >> shift, (j->at + j->depth + shift) >> shift};
    ht_panel part = *first;
    if (j->depth < first->w.columns)
        part.w = ht_submatrix(&first->w, 0, first->w.rows, j->at, j->depth);
    cut_into_pieces(&j->space->cut, j->x, steps, &part.w);
    j->chances = 0;
    for (int64_t i = 0;; i++) {
        ready_panel *p = &j->space->panels[i];
        part.w.rows = p->columns = ht_min(first->w.rows - i * PANEL, PANEL);

        p->column = i * PANEL;
        p->fits = j->at == 0 || p->fits;
        read_part(p, j, &part, j->space->words + i * (steps.end - steps.first) * PANEL * 4);
        p->in_tiles = MASKS_ARE_CHEAP && e && p->fits && !p->magnifies &&
                      j->sums->sound[i] == j->x->rows && ht_is_plain_epilogue(e) && !e->add.data;
        j->sums->sound[i] = p->fits ? j->sums->sound[i] : 0;
        j->chances += p->passes.chances;
        if (i == j->panels - 1)
            return;
        ht_next_panel(&part, j->w->stride, PANEL);
    }
}

static bool source_is_words(const job *j)
{
    const ht_row_block *x = j->x;
    bool pairs = x->kind == HT_BF16_PAIRS;
    return x->source->dtype == (pairs ? HT_BF16 : HT_F32) && !(pairs && j->depth % 2 != 0) &&
           x->rows >= HT_LEAST_STRIP_ROWS;
}

/* Short rows are left as close as they came, so that they can be read as one. */
static int64_t pitch_of_made_rows(const cut_steps *cut)
{
    int64_t steps = cut->steps.end - cut->steps.first;
    return steps <= LONGEST_JOINED_ROW ? steps : ht_round_up(steps, LANES) | LANES;
}

/* What the reading of rows leaves alone: half a word at the end of each, or the rows that fill a
 * strip. */
static void pad_made_rows(const job *j, int64_t rows)
{
    int64_t pitch = j->inner.x_stride / 4;
    if (j->x->rows < HT_LEAST_STRIP_ROWS)
        memset(j->space->rows, 0, HT_LEAST_STRIP_ROWS * (size_t)pitch * 4);
    for (int64_t row = 0; j->x->kind == HT_BF16_PAIRS && j->depth % 2 != 0 && row < rows; row++)
        j->space->rows[row * pitch + j->depth / 2] = 0;
}

static void place_rows(job *j, int64_t row, int64_t rows)
{
    const ht_row_block *x = j->x;
    strips *s = &j->inner;
    s->rows = rows;
    s->x_scales = j->x_scales ? j->x_scales + row : NULL;
    s->row_starts = x->runs.count ? x->runs.row_starts + row : NULL;
    if (!x->source) {
        s->x =
            (const char *)(x->runs.count ? x->words
                                         : x->words + row * x->pitch + j->space->cut.steps.first);
        return;
    }
    const ht_matrix *all = x->source;
    char *data = all->data + row * all->row_stride + j->at * all->column_stride;
    s->x = j->makes_rows ? (const char *)j->space->rows : data;
    if (!j->makes_rows)
        return;
    if (x->kind == HT_BF16_PAIRS)
        HT_HERE(ht_words_kernels)
            .copy_rows(j->space->rows, s->x_stride, true,
                       &(ht_matrix){data, all->dtype, rows, j->depth, all->row_stride,
                                    .column_stride = all->column_stride});
    else
        HT_HERE(ht_cast_kernels)
            .decode((float *)j->space->rows, s->x_stride / 4,
                    &(ht_rows){data, all->row_stride, all->dtype}, rows, j->depth);
}

/* With a `result`, the tiles write it and leave the sums as they were. */
static void run_passes(job *j, const ready_panel *panel, float *sums, const ht_epilogue *result,
                       int64_t row)
{
    strips *s = &j->inner;
    s->used = panel->used ? panel->used + row : NULL;
    s->result.to = NULL;
    for (const pass *p = panel->passes.passes, *end = p + panel->passes.count; p < end; p++) {
        s->sums = sums + p->first;
        s->w = p->w;
        s->pieces = p->pieces;
        s->columns = p->columns;
        s->w_scales = panel->has_scales ? panel->scales + p->first : NULL;
        if (result) {
            int64_t column = panel->column + p->first;
            s->result.to = result->out.data + row * result->out.row_stride +
                           column * result->out.column_stride;
            s->result.bias = result->bias ? result->bias + column : NULL;
            s->result.totals = j->space->column_totals + p->first;
        }
        p->multiply(s);
    }
}

/* A bf16 dot flushes subnormals, which a large scale would have made normal. Sums that are small
 * enough to miss them become NaN, and so are made again from the scaled values. */
static void spoil_small_sums(const strips *s, const ready_panel *p, float *sums)
{
    for (int64_t row = 0; row < s->rows; row++, sums += PANEL) {
        f32v x_gain = max(absolute(splat(s->x_scales ? s->x_scales[row] : 1)), splat(1));
        for (int64_t column = 0; column < p->columns; column += LANES) {
            f32v gain = x_gain * load(p->gains + column), sum = load(sums + column);
            f32v least = blend(less(splat(1), gain), gain * 0x1p-80F, splat(0));
            store(sums + column, blend(less(absolute(sum), least), splat(NAN), sum));
        }
    }
}

static void finish_rows(const job *j, const ready_panel *p, const float *sums, int64_t row)
{
    ht_epilogue e = *j->epilogue;
    ht_move_epilogue(&e, p->column);
    e.out.columns = p->columns;
    ht_row_finisher *finish = HT_HERE(ht_epilogue_kernels).finisher(&e);
    finish(&e, sums, PANEL, row, j->inner.rows);
}

/* False if the group must be done again, with care. */
static bool finish_in_tiles(job *j, const ready_panel *p, float *sums, int64_t row)
{
    strip_result *result = &j->inner.result;
    bool has_totals = result->checks || (!ROUNDS_NAN_TO_BF16 && result->dtype == HT_BF16);
    result->in_doubt = false;
    if (has_totals)
        memset(j->space->column_totals, 0, sizeof j->space->column_totals);
    run_passes(j, p, sums, j->epilogue, row);
    return !result->in_doubt &&
           (!has_totals || are_finite(j->space->column_totals, 0, 1, p->columns));
}

static void multiply_group(job *j, int64_t number, int64_t row)
{
    strips *s = &j->inner;
    ready_panel *p = &j->space->panels[number];
    float *kept = j->sums->values + number * j->sums->stride + row * PANEL;
    if (j->epilogue && p->in_tiles && s->rows % HT_STRIP_ROWS == 0) {
        if (finish_in_tiles(j, p, kept, row))
            return;
        p->in_tiles = false;
    }
    int64_t *sound = &j->sums->sound[number];
    bool is_sound = *sound == j->x->rows, finishes = j->epilogue && is_sound;
    /* Sums that are made and finished at once reuse the same few cache lines. */
    float *sums =
        finishes && !s->accumulate && s->rows <= SHARED_GROUP_ROWS ? j->space->sums : kept;
    run_passes(j, p, sums, NULL, row);
    if (p->magnifies)
        spoil_small_sums(s, p, sums);
    if (j->checks && is_sound && !are_finite(sums, PANEL, s->rows, p->columns)) {
        *sound = row;
        memmove(kept, sums, (size_t)s->rows * PANEL * sizeof *sums);
    } else if (finishes) {
        finish_rows(j, p, sums, row);
    }
}

static int64_t most_group_rows(const job *j)
{
    const cut_steps *cut = &j->space->cut;
    bool shares = j->panels > 1 || (j->epilogue && !j->space->panels->in_tiles);
    int64_t rows = shares ? SHARED_GROUP_ROWS : MOST_GROUP_ROWS;
    while (rows > TALL_ROWS && rows * (cut->steps.end - cut->steps.first) > GROUP_WORDS)
        rows /= 2;
    return rows;
}

/* Whole strips come first. The last group has from 3 to 8 rows, or all. But where the part is very
 * shallow, and its rows can be written twice, a last strip that overlaps them costs less. */
static void multiply_part(job *j)
{
    strips *s = &j->inner;
    int64_t all = j->x->rows, most = most_group_rows(j), rest = all % HT_STRIP_ROWS;
    ht_range steps = j->space->cut.steps;
    bool overlaps = j->space->panels->in_tiles && !s->accumulate && all > HT_STRIP_ROWS &&
                    (steps.end - steps.first) * (HT_STRIP_ROWS - rest) <= MOST_REPEATED_STEPS;
    int64_t whole =
        all - rest - (!overlaps && rest > 0 && rest < HT_LEAST_STRIP_ROWS ? HT_STRIP_ROWS : 0);
    s->first_run = j->space->cut.first_run;
    s->piece_count = j->space->cut.count;
    s->gaps = j->space->cut.gaps;

    j->makes_rows = j->x->source && !source_is_words(j);
    s->x_stride = j->x->source ? j->x->source->row_stride : 4 * j->x->pitch;
    if (j->makes_rows) {
        s->x_stride = 4 * pitch_of_made_rows(&j->space->cut);
        pad_made_rows(j, ht_min(all, most));
    }
    for (int64_t row = 0; row < all; row += s->rows) {
        int64_t rows = row < whole ? ht_min(whole - row, most)
                       : overlaps  ? HT_STRIP_ROWS
                                   : all - row;
        row = ht_min(row, all - rows);
        place_rows(j, row, rows);
        if (j->x->source && j->x->is_far)
            fetch_next_rows(j, row, s->rows);
        for (int64_t panel = 0; panel < j->panels; panel++)
            multiply_group(j, panel, row);
    }
}

static void multiply_set(ht_set_sums *sums, bool accumulate, const ht_row_block *x,
                         const ht_panel_set *set, const ht_epilogue *epilogue, void *scratch)
{
    const ht_matrix *w = &set->first.w;
    job j;
    j.x = x;
    j.w = set;
    j.sums = sums;
    j.space = scratch;
    j.panels = ht_ceil_div(w->rows, PANEL);
    j.inner.totals = j.space->totals;
    j.inner.chosen = j.space->chosen;
    j.inner.rows_ahead.pace = 0;
    for (j.at = 0; j.at < w->columns; j.at += j.depth) {
        j.depth = ht_min(w->columns - j.at, set->part_depth);
        bool last = j.at + j.depth == w->columns;
        j.checks = last && x->kind == HT_BF16_PAIRS && (x->scales || w->scales.data);
        j.epilogue = last ? epilogue : NULL;
        j.x_scales =
            x->kind == HT_I16_PAIRS ? x->scales + j.at / HT_I16_BLOCK * HT_BLOCK_ROWS : x->scales;
        j.inner.accumulate = accumulate || j.at > 0;
        if (j.epilogue)
            j.inner.result = (strip_result){.stride = epilogue->out.row_stride,
                                            .dtype = epilogue->out.dtype,
                                            .relu = epilogue->activation == HT_RELU,
                                            .checks = j.checks,
                                            .flushes = epilogue->flushes,
                                            .is_far = epilogue->is_far};
        read_parts(&j);
        fetch_next_part(&j);
        multiply_part(&j);
    }
}

const ht_product_kernels HT_HERE(ht_product_kernels) = {.panel_width = PANEL,
                                                        .has_bf16_pairs = HAS_BF16_PAIRS,
                                                        .has_i16_pairs = FAST_I16_DOT,

                                                        .multiply_set = multiply_set};
