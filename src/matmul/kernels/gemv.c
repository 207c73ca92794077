/* Around GEMV's inner loops: lays x out as they read it, and applies the scales of w. */
#include "matmul/kernels/gemv_marks.h"
#include "matmul/kernels/words.h"

/* What the workspace holds at a time. */
enum {
    X_WORDS = 32768,
    MOST_COLUMNS = 16384, /* of w; also the most scales */
    DEEP_PANEL = 128      /* columns; so few always fit, and panels of more are taken one by one */
};

typedef struct {
    uint32_t x[X_WORDS + MOST_STAGED_ROWS * LANES];
    float totals[MOST_STAGED_ROWS * (HT_GEMV_BAND + LANES)];
    float scales[MOST_COLUMNS + SPAN_ELEMENTS];
    float read[X_WORDS / 2 + HT_GEMV_ROWS * LANES]; /* x, if it is not words; or for the marks */
} workspace;
_Static_assert(sizeof(workspace) <= HT_GEMV_SCRATCH_BYTES &&
                   (int)HT_REDO_SCRATCH_BYTES <= (int)HT_GEMV_SCRATCH_BYTES,
               "the scratch is too small");

/* Where the scales of w are applied. */
typedef enum {
    NO_SCALES,
    ON_TOTALS, /* each row of w has one */
    ON_GROUPS, /* on the sums of each scale group */
    ON_X,      /* they change along K, but all rows of w share them */
    ON_WEIGHTS /* before anything else, which GEMV does not do */
} scaling;

static bool has_fine_groups(const ht_weight_matrix *w)
{
    ht_scale_axis along = w->codes.scales.columns;
    return may_be_fine(w->format) && ht_is_row_major(w) && along.block == FINE_GROUP &&
           along.origin == 0;
}

static scaling scaling_of(const ht_weight_matrix *w)
{
    const ht_matrix *codes = &w->codes;
    ht_scale_axis along = codes->scales.columns;
    if (!codes->scales.data)
        return NO_SCALES;
    if (ht_has_f32_range(codes->dtype))
        return ON_WEIGHTS;
    if (along.stride == 0)
        return ON_TOTALS;
    bool whole_spans = (along.block | along.origin) % SPAN_ELEMENTS == 0;
    if (along.block >= FINE_GROUP && (!ht_is_row_major(w) || whole_spans || has_fine_groups(w)))
        return ON_GROUPS;
    return codes->scales.rows.stride == 0 ? ON_X : ON_WEIGHTS;
}

static bool accepts(const ht_weight_matrix *w)
{
    return (ht_is_row_major(w) || ht_is_column_major(w)) && scaling_of(w) != ON_WEIGHTS;
}

static bool suits_pairs(const ht_weight_matrix *w, scaling scales)
{
    ht_scale_axis along = w->codes.scales.columns;
    return may_pair(w->format) && scales != ON_X &&
           (scales != ON_GROUPS || (ht_is_row_major(w) ? along.block >= SPAN_ELEMENTS
                                                       : (along.block | along.origin) % 2 == 0));
}

static void mix_floats(float *values, int64_t count, bool undoes)
{
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        f32v pair[] = {load(values + at), load(values + at + LANES)};
        (undoes ? unmix_pair : mix_pair)(pair);
        store_floats(values + at, pair, (span){2, LANES});
    }
}

/* A span of words, and zeros past the `left` bytes that there are. */
INLINE void load_words(f32v *words, int vectors, const char *from, int64_t left)
{
    UNROLLED_FOR (i, vectors)
        words[i] = left >= vectors * VECTOR_BYTES
                       ? load(from + i * VECTOR_BYTES)
                       : (f32v)load_bytes(from + i * VECTOR_BYTES,
                                          piece_of(left, i * VECTOR_BYTES, VECTOR_BYTES));
}

/* Where FP8 codes load too small (see fp8.h), x is made larger to match, unless fine scales are.
 * Returns whether the row has a tiny value. */
INLINE bool stage_row(uint32_t *to, int64_t span_pitch, const char *from, const float *scales,
                      const gemv_part *p, bool pairs)
{
    const int vectors = SPAN_VECTORS >> pairs;
    bool is_tiny = false, is_mixed = !pairs && loads_mixed(p->w->format);
    bool may_underflow = p->w->codes.scales.data && !scales;
    float factor = p->fine ? 1 : shortfall_of(p->w->format);
    int64_t bytes = p->w->codes.columns * (pairs ? 2 : 4);
    for (int64_t at = 0; at < bytes; at += vectors * VECTOR_BYTES, to += span_pitch) {
        f32v words[SPAN_VECTORS], factors[SPAN_VECTORS];
        load_words(words, vectors, from + at, bytes - at);
        if (may_underflow) {
            UNROLLED_FOR (i, vectors)
                is_tiny |= has_tiny_value(words[i], pairs);
        }
        if (!pairs && scales) {
            load_words(factors, vectors, (const char *)scales + at, bytes - at);
            UNROLLED_FOR (i, vectors)
                words[i] *= factors[i];
        }
        if (is_mixed) {
            UNROLLED_FOR (i, vectors)
                words[i] *= factor;
            UNROLLED_FOR (i, vectors / 2)
                if (p->is_row_major)
                    mix_pair(words + 2 * i);
        }
        store_floats(to, words, (span){vectors, LANES});
    }
    return is_tiny;
}

static bool is_words(const ht_matrix *x, bool pairs)
{
    return x->dtype == (pairs ? HT_BF16 : HT_F32) && !x->scales.data && ht_has_dense_rows(x);
}

static ht_rows rows_as_words(const ht_matrix *x, bool pairs, float *room)
{
    if (is_words(x, pairs))
        return ht_rows_of(x);
    int64_t pitch = ht_round_up(x->columns, LANES);
    if (pairs)
        HT_HERE(ht_words_kernels).read_bf16(room, pitch, x);
    else
        HT_HERE(ht_matrix_kernels).read(room, pitch, x);
    return (ht_rows){(char *)room, pitch * (pairs ? 2 : 4), pairs ? HT_BF16 : HT_F32};
}

/* Returns a bit for each row that has a tiny value. */
static uint32_t stage_x(gemv_part *p, const ht_matrix *x, scaling scales, workspace *space)
{
    if (scales == ON_X) {
        ht_matrix first_row = ht_matrix_rows(&p->w->codes, 0, 1),
                  first_column = ht_transposed(&first_row);
        read_group_scales(space->scales, 0, &first_column);
    }
    ht_rows source = rows_as_words(x, p->pairs, space->read);
    int64_t words = SPAN_ELEMENTS >> p->pairs;
    p->x_pitch = ht_ceil_div(x->columns, SPAN_ELEMENTS) * words + LANES;
    int64_t row_pitch = p->is_row_major ? words : p->x_pitch,
            span_pitch = p->is_row_major ? p->rows * words : words;
    uint32_t tiny_rows = 0;
    for (int64_t first = 0; first < p->passes * p->rows; first += p->rows)
        for (int64_t i = 0; i < p->rows; i++) {
            int64_t row = ht_min(first + i, x->rows - 1);
            uint32_t *to = space->x + first * p->x_pitch + i * row_pitch;
            bool is_tiny = HAS_BF16_PAIRS && p->pairs
                               ? stage_row(to, span_pitch, ht_row(&source, row), NULL, p, true)
                               : stage_row(to, span_pitch, ht_row(&source, row),
                                           scales == ON_X ? space->scales : NULL, p, false);
            tiny_rows |= (uint32_t)is_tiny << row;
        }
    return tiny_rows;
}

/* As [scale group][row], with rows padded to whole spans. Returns that pitch. */
static int64_t read_scales_by_group(float *scales, const ht_matrix *w)
{
    int64_t pitch = ht_round_up(w->rows, SPAN_ELEMENTS);
    if (pitch > w->rows)
        memset(scales, 0,
               (size_t)(ht_scales_used(w->scales.columns, w->columns) * pitch) * sizeof(float));
    read_group_scales(scales, pitch, w);
    return pitch;
}

static void read_scales(gemv_part *p, float *scales)
{
    ht_matrix grid = ht_scales_of(&p->w->codes);
    p->scales = scales;
    if (!p->is_row_major) {
        p->scales_pitch = read_scales_by_group(scales, &p->w->codes);
        if (loads_mixed(p->w->format))
            mix_floats(scales, grid.columns * p->scales_pitch, false);
        return;
    }
    p->scales_pitch = grid.columns;
    if (is_words(&grid, false) &&
        ((uintptr_t)grid.data | (uintptr_t)grid.row_stride) % sizeof(float) == 0) {
        p->scales = (const float *)grid.data;
        p->scales_pitch = grid.row_stride / (int64_t)sizeof(float);
        return;
    }
    grid = ht_in_one_row(&grid);
    HT_HERE(ht_matrix_kernels).read(scales, grid.columns, &grid);
}

/* As many rows of w as have room for their scales. Deep panels are each one run of memory. */
static int64_t rows_at_once(const gemv_part *p, scaling scales)
{
    const ht_matrix *w = &p->w->codes;
    if (p->w->panel_bytes && w->columns > DEEP_PANEL)
        return SPAN_ELEMENTS;
    if (scales != ON_GROUPS)
        return w->rows;
    int64_t room = MOST_COLUMNS / ht_scales_used(w->scales.columns, w->columns);
    if (!p->is_row_major)
        return room / SPAN_ELEMENTS * SPAN_ELEMENTS;
    return ht_scales_used(w->scales.rows, w->rows) < room ? w->rows : room;
}

/* Returns whether a NaN among the weights was taken for a number. */
static bool multiply_part(const gemv_part *p, scaling scales, workspace *space)
{
    const ht_matrix *all = &p->w->codes;
    bool has_missed_nan = false;
    gemv_part inner = *p;
    ht_weight_matrix some;
    for (int64_t first = 0, step = rows_at_once(p, scales); first < all->rows; first += step) {
        if (step < all->rows) {
            ht_take_weights(&some, p->w, ht_range_from(first, step, all->rows),
                            (ht_range){0, all->columns});
            inner.w = &some;
        }
        inner.totals = p->totals + first;
        if (scales == ON_GROUPS)
            read_scales(&inner, space->scales);
        has_missed_nan |= p->is_row_major ? HT_HERE(ht_gemv_row_major)(&inner)
                                          : HT_HERE(ht_gemv_column_major)(&inner);
    }
    return has_missed_nan;
}

/* An even share of K, in whole spans, that the workspace has room for. */
static int64_t columns_at_once(const gemv_part *p, const ht_matrix *x, scaling scales)
{
    const ht_matrix *w = &p->w->codes;
    if (w->columns <= DEEP_PANEL)
        return DEEP_PANEL;
    int64_t words = is_words(x, p->pairs) ? X_WORDS : X_WORDS / 2;

    int64_t most = ht_min(words / (p->passes * p->rows) << p->pairs, MOST_COLUMNS);
    if (scales == ON_GROUPS && !p->is_row_major) {
        int64_t rows = p->w->panel_bytes ? SPAN_ELEMENTS : HT_GEMV_BAND;
        most =
            ht_min(most, (MOST_COLUMNS / rows - 1) * ht_min(w->scales.columns.block, MOST_COLUMNS));
    }
    return ht_even_share(ht_ceil_div(w->columns, SPAN_ELEMENTS), most / SPAN_ELEMENTS) *
           SPAN_ELEMENTS;
}

static void write_sums(const ht_gemv *g, const gemv_part *p, scaling scales, workspace *space)
{
    int64_t columns = g->w->codes.rows;
    if (scales == ON_TOTALS)
        read_scales_by_group(space->scales, &g->w->codes);
    for (int64_t row = 0; row < g->x->rows; row++) {
        float *totals = p->totals + row * p->totals_pitch, *to = g->sums + row * g->pitch;
        if (loads_mixed(g->w->format) && !p->is_row_major)
            mix_floats(totals, columns, true);
        for (int64_t first = 0; first < columns; first += LANES) {
            f32v total = load(totals + first);
            if (scales == ON_TOTALS)
                total = fmadd(total, load(space->scales + first), splat(0));
            store_first(to + first, total, ht_min(columns - first, LANES));
        }
    }
}

static void multiply(const ht_gemv *g, void *scratch)
{
    workspace *space = scratch;
    const ht_matrix *x = g->x, *w = &g->w->codes;
    scaling scales = scaling_of(g->w);
    gemv_part p = {.is_row_major = ht_is_row_major(g->w),
                   .pairs = g->x_is_bf16 && suits_pairs(g->w, scales),
                   .fine = scales == ON_GROUPS && has_fine_groups(g->w),
                   .x = space->x,
                   .w = g->w,
                   .all_rows = g->all_rows,
                   .totals = space->totals,
                   .totals_pitch = ht_round_up(w->rows, SPAN_ELEMENTS) + LANES};
    int64_t rows = ht_max(x->rows, g->as_if_rows);
    p.passes = (int)ht_ceil_div(rows, most_pass_rows(g->w->format, p.is_row_major));
    p.rows = pass_rows_for(ht_ceil_div(rows, p.passes));
    for (int64_t at = 0; at < p.passes * p.rows * p.totals_pitch; at += LANES)
        store(p.totals + at, splat(0));

    bool has_missed_nan = false;
    uint32_t tiny_rows = 0;
    for (int64_t at = 0, most = columns_at_once(&p, x, scales); at < w->columns; at += most) {
        ht_weight_matrix w_part;
        ht_matrix x_part;
        if (most < w->columns) {
            ht_take_weights(&w_part, g->w, (ht_range){0, w->rows},
                            ht_range_from(at, most, w->columns));
            x_part = ht_submatrix(g->x, 0, g->x->rows, at, w_part.codes.columns);
            p.w = &w_part;
            x = &x_part;
        }
        tiny_rows |= stage_x(&p, x, scales, space);
        has_missed_nan |= multiply_part(&p, scales, space);
    }
    write_sums(g, &p, scales, space);
    if (has_missed_nan)
        mark_nans(g, space->read);
    if (tiny_rows && g->x_may_be_tiny)
        mark_underflows(g, tiny_rows, space->read);
}

static void multiply_floats(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch,
                            int64_t rows, const ht_matrix *w, void *scratch)
{
    ht_weight_matrix all = {*w, .format = ht_format_of(w->dtype)}, band;
    bool is_accepted = accepts(&all);
    for (int64_t first = 0; first < w->rows; first += HT_GEMV_BAND)
        for (int64_t row = 0; row < rows; row += HT_GEMV_ROWS) {
            ht_matrix some = ht_f32_matrix(x + row * x_pitch, ht_min(rows - row, HT_GEMV_ROWS),
                                           w->columns, x_pitch);
            ht_take_weights(&band, &all, ht_range_from(first, HT_GEMV_BAND, w->rows),
                            (ht_range){0, w->columns});
            ht_gemv g = {sums + row * sums_pitch + first, sums_pitch, &some, &band,
                         .all_rows = w->rows};
            if (is_accepted)
                multiply(&g, scratch);
            else
                mark_sums(&g, (1U << some.rows) - 1, (ht_range){0, band.codes.rows});
            if (!is_accepted || ht_gemv_marks_sums(&band))
                HT_HERE(ht_redo_kernels).redo(g.sums, sums_pitch, &some, &band, scratch);
        }
}

const ht_gemv_kernels HT_HERE(ht_gemv_kernels) = {
    .accepts = accepts, .multiply = multiply, .multiply_floats = multiply_floats};
