/* How the guarded int16 engine holds a run of each operand, and makes it. */
#pragma once

#include "formats/weights/codes.h"
#include "matmul/engines/dither.h"
#include "matmul/kernels/words.h"
#include "vector/crossed_tile.h"

enum {
    PANEL = SPAN_ELEMENTS,
    MOST_OUTLIERS = 7,
    ROWS_TOGETHER = 8,
    OUTLIER_SQUARE = 49, /* over the run's mean square; Gaussian data has none so large */
    LARGEST = SPARE_ADDERS ? 16382 : 32766 /* the crossed tile adds two, and dither may add 1 */
};

/* A run of one row. Its outliers stay in f32 and meet the weights' own values, so they neither
 * coarsen the rest nor magnify the weights' errors. */
typedef struct {
    uint32_t words[RUN_LENGTH / 2];
    float outliers[MOST_OUTLIERS];
    uint8_t places[MOST_OUTLIERS], outlier_count;
    float scale;
    int32_t dither_term;
    uint32_t own_term;
    double variance, squares; /* of an element's error; and of all but the outliers, summed */
} row_run;

/* A run of a panel's own values. */
typedef struct {
    const char *data;
    ht_weight_format format; /* a constant in loops: see WITH_PLAIN_FORMAT */
} panel_values;

/* A run of each column of a panel. */
typedef struct {
    uint32_t words[RUN_LENGTH / 2 * PANEL];
    float decoded[(RUN_LENGTH + HT_SPARE_STEPS) * PANEL];
    float scales[PANEL];
    u32v start[SPAN_VECTORS]; /* of a tile's sums */
    double variance, squares; /* as a row's, summed over the columns */
    panel_values values;      /* where they were packed, or else `decoded` */
} panel_run;

/* Calls an INLINE `function` whose first argument is a format of unscaled panels that are read
 * where they lie. To decode these first, as the others are, is slower: a run of f32 overflows the
 * first cache. */
#define WITH_PLAIN_FORMAT(format, function, ...)                                                   \
    switch (format) {                                                                              \
    case HT_F16_CODES: function(HT_F16_CODES, __VA_ARGS__); break;                                 \
    case BF16_PANELS: function(BF16_PANELS, __VA_ARGS__); break;                                   \
    default: function(HT_F32_CODES, __VA_ARGS__); break;                                           \
    }
#define BF16_PANELS (HAS_BF16_PAIRS ? HT_BF16_PAIRS : HT_BF16_CODES)

INLINE bool is_plain_format(ht_weight_format format)
{
    return format == HT_F32_CODES || format == HT_F16_CODES || format == BF16_PANELS;
}

/* Each column's element at `place` along K. */
INLINE void load_values(ht_weight_format format, f32v *to, const char *values, int64_t place)
{
    code_run run = {format, SPAN_VECTORS, PANEL, values + ht_code_bytes(format, place * PANEL),
                    .is_odd = place & 1};
    load_codes(to, run, AS_F32, NULL);
}

/* The crossed tile takes two at a time. */
INLINE int64_t steps_in_run(int64_t count)
{
    return (count + 3) / 4 * 2;
}

/* Moves those above `limit` from `from` to the run, while there is room, and the others to `rest`.
 */
static void take_outliers(row_run *run, float *rest, const char *from, int64_t count, float limit)
{
    uint64_t found[RUN_LENGTH / 64] = {0};
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        f32v two[2];
        load_two(two, from, at, count);
        UNROLLED_FOR (i, 2) {
            store(rest + at + i * LANES, two[i]);
            found[at / 64] |= (uint64_t)lane_bits(less(splat(limit), absolute(two[i])))
                              << (at % 64 + i * LANES);
        }
    }
    UNROLLED_FOR (i, RUN_LENGTH / 64)
        for (; found[i] && run->outlier_count < MOST_OUTLIERS; found[i] &= found[i] - 1) {
            int place = 64 * i + __builtin_ctzll(found[i]);
            run->places[run->outlier_count] = (uint8_t)place;
            run->outliers[run->outlier_count++] = rest[place];
            rest[place] = 0;
        }
}

/* The sum of those squares that pass `limit`. */
INLINE float squares_above(const char *from, int64_t count, float limit)
{
    f32v totals[2] = {0};
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        f32v two[2];
        load_two(two, from, at, count);
        UNROLLED_FOR (i, 2)
            totals[i] += blend(less(splat(limit), two[i] * two[i]), two[i] * two[i], splat(0));
    }
    return sum_lanes(totals[0] + totals[1]);
}

/* A run of one row on its way. */
typedef struct {
    const char *values;
    run_size size;
    f32v scale, factor;
} row_state;

/* What is left goes to `rest`. Outliers that hold under half the squares stay: they cost the rest
 * at most a bit, and a GELU leaves some in most runs, each of which every panel would pay for. */
INLINE void remove_outliers(row_run *run, row_state *row, float *rest, int64_t count)
{
    run->outlier_count = 0;
    for (int pass = 0; pass < MOST_OUTLIERS - run->outlier_count; pass++) {
        float top = row->size.top[0], squares = row->size.squares[0];
        float limit = squares * (OUTLIER_SQUARE / (float)count);
        if (!(top * top > limit) || squares_above(row->values, count, limit) < squares / 2)
            return;
        take_outliers(run, rest, row->values, count, square_root(splat(limit))[0]);
        row->values = (const char *)rest;
        row->size = measure_row(row->values, count);
    }
}

INLINE void round_row(row_run *run, const row_state *row, int64_t count, const dither *d)
{
    const f32v factor = row->factor, scale = row->scale;
    const char *from = row->values;
    i32v dither_terms = {0}, own_terms = {0};
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        f32v two[2];
        load_two(two, from, at, count);
        u32v words = round_neighbours(fmadd(two[0], factor, load(d->own + at)),
                                      fmadd(two[1], factor, load(d->own + at + LANES)));
        store(run->words + at / 2, (f32v)words);
        dither_terms = dot_i16(dither_terms, words, (u32v)load(d->others + at / 2));
        if (SPARE_ADDERS)
            own_terms = dot_i16(own_terms, words, (u32v)permute((f32v)words, lane_numbers() ^ 1));
    }
    run->scale = scale[0];
    run->dither_term = (int32_t)sum_lanes(to_float(dither_terms)) >> DITHER_BITS;
    run->own_term = 0;
    UNROLLED_FOR (i, SPARE_ADDERS ? LANES / 2 : 0)
        run->own_term += (uint32_t)own_terms[2 * i];
    run->variance = (double)scale[0] * scale[0] * (1.0 / 12);
    run->squares = row->size.squares[0];
}

/* Each step waits long for the one before, so several rows take it together. */
INLINE void pack_row_runs(row_run *runs, const ht_matrix *x, int64_t count, const dither *d)
{
    float rests[ROWS_TOGETHER][RUN_LENGTH];
    row_state rows[ROWS_TOGETHER];
    for (int64_t i = 0; i < x->rows; i++) {
        rows[i].values = x->data + i * x->row_stride;
        rows[i].size = measure_row(rows[i].values, count);
    }
    for (int64_t i = 0; i < x->rows; i++)
        remove_outliers(runs + i, rows + i, rests[i], count);
    for (int64_t i = 0; i < x->rows; i++)
        rows[i].factor = i16_factor(rows[i].size, LARGEST, &rows[i].scale);
    for (int64_t i = 0; i < x->rows; i++)
        round_row(runs + i, rows + i, count, d);
}

/* Runs are too short for the processor to follow. */
INLINE void prefetch_rows(const ht_matrix *x, int64_t row, int64_t column)
{
    int64_t bytes =
        ht_has_dense_rows(x) ? ht_min(x->columns - column, RUN_LENGTH) * x->column_stride : 0;
    for (int64_t end = ht_min(row + ROWS_TOGETHER, x->rows); row < end; row++)
        for (int64_t at = 0; at < bytes; at += HT_CACHE_LINE)
            ht_prefetch(x->data, row * x->row_stride + column * x->column_stride + at);
}

static void pack_x(const ht_packed_rows *to, const ht_matrix *x, void *staging)
{
    int64_t most = ht_has_dense_rows(x) ? STAGED_ROWS / 2 : STAGED_ROWS;
    for (int64_t first = 0; first < x->rows; first += most)
        for (int64_t at = 0; at < x->columns; at += RUN_LENGTH) {
            ht_matrix part = as_f32_rows(ht_submatrix(x, first, ht_min(x->rows - first, most), at,
                                                      ht_min(x->columns - at, RUN_LENGTH)),
                                         staging);
            row_run *runs = (row_run *)(to->words + at / RUN_LENGTH * to->part_stride) + first;
            bool is_last = at + RUN_LENGTH >= x->columns;
            dither d;
            draw_dither(&d, OF_X, to->first + at, part.columns);
            for (int64_t i = 0; i < part.rows; i += ROWS_TOGETHER) {
                ht_matrix some =
                    ht_submatrix(&part, i, ht_min(part.rows - i, ROWS_TOGETHER), 0, part.columns);
                prefetch_rows(x, first + i + (is_last ? most : 0), is_last ? 0 : at + RUN_LENGTH);
                if (some.columns == RUN_LENGTH)
                    pack_row_runs(runs + i, &some, RUN_LENGTH, &d);
                else
                    pack_row_runs(runs + i, &some, some.columns, &d);
            }
        }
}

/* Makes the words, and the start of the sums. The first `vectors` are in use. */
INLINE void round_panel(ht_weight_format format, panel_run *run, int64_t steps, const f32v *factors,
                        const dither *d, int vectors)
{
    i32v dither_terms[SPAN_VECTORS] = {0}, own_terms[SPAN_VECTORS] = {0};
    const char *from = run->values.data;
    const float *own = d->own;
    const uint32_t *others = d->others;
    for (uint32_t *to = run->words, *end = to + steps * PANEL; to < end;) {
        u32v earlier[SPAN_VECTORS];
        UNROLLED_FOR (second, 2) {
            f32v low = splat(own[0]), high = splat(own[1]);
            u32v other = splat_bits(*others++);
            f32v values[2][SPAN_VECTORS];
            UNROLLED_FOR (place, 2)
                load_values(format, values[place], from, place);
            UNROLLED_FOR (i, SPAN_VECTORS) {
                u32v words = round_pairs(fmadd(values[0][i], factors[i], low),
                                         fmadd(values[1][i], factors[i], high));
                store(to + i * LANES, (f32v)words);
                dither_terms[i] = dot_i16(dither_terms[i], words, other);
                if (SPARE_ADDERS && second)
                    own_terms[i] = dot_i16(own_terms[i], earlier[i], words);
                earlier[i] = words;
            }
            from += ht_code_bytes(format, 2 * PANEL);
            to += PANEL;
            own += 2;
        }
    }
    UNROLLED_FOR (i, SPAN_VECTORS)
        run->start[i] = -(u32v)(dither_terms[i] >> DITHER_BITS) -
                        (is_crossed(i, vectors) ? (u32v)own_terms[i] : splat_bits(0));
}

/* They have zeros past the last column, and up to the end of the last step. */
static panel_values find_values(panel_run *run, const ht_panel_room *room,
                                const ht_weight_matrix *w)
{
    int64_t count = w->codes.columns, missing = 2 * steps_in_run(count) - count;
    if (w->panel_bytes && is_plain_format(w->format) && !w->codes.scales.data && missing == 0)
        return (panel_values){w->codes.data, w->format};
    if (w->codes.rows < PANEL)
        memset(run->decoded, 0, (size_t)count * PANEL * sizeof(float));
    HT_HERE(ht_panel_kernels)
        .read_values(&(ht_panel_room){run->decoded, room->scales, .staging = room->staging}, w);
    memset(run->decoded + count * PANEL, 0, (size_t)missing * PANEL * sizeof(float));
    return (panel_values){(const char *)run->decoded, HT_F32_CODES};
}

/* In doubles, as a gain may have any size. */
static void weigh_columns(panel_run *run, const float *squares, const float *gains, int64_t columns)
{
    run->variance = run->squares = 0;
    for (int64_t i = 0; i < columns; i++) {
        double gain = gains[i], step = gain * run->scales[i];
        run->variance += step * step * (1.0 / 12);
        run->squares += gain * gain * squares[i];
    }
}

INLINE void pack_values(ht_weight_format format, panel_run *run, const ht_matrix *w,
                        const ht_panel_room *room)
{
    int64_t columns = w->rows, count = w->columns, steps = steps_in_run(count);
    run_size sizes[SPAN_VECTORS] = {0};
    for (int64_t step = 0; step < steps; step++)
        UNROLLED_FOR (place, 2) {
            f32v values[SPAN_VECTORS];
            load_values(format, values, run->values.data + ht_code_bytes(format, 2 * step * PANEL),
                        place);
            UNROLLED_FOR (i, SPAN_VECTORS)
                add_to_size(&sizes[i], values[i]);
        }
    float column_squares[PANEL];
    f32v factors[SPAN_VECTORS], variances = {0}, squares = {0};
    UNROLLED_FOR (i, SPAN_VECTORS) {
        f32v scale;
        factors[i] = i16_factor(sizes[i], LARGEST, &scale);
        store(run->scales + i * LANES, scale);
        store(column_squares + i * LANES, sizes[i].squares);
        lanemask used = first_lanes(columns - i * LANES);
        scale *= 0x1p15F; /* whose square is then normal */
        variances += blend(used, scale * scale, splat(0));
        squares += blend(used, sizes[i].squares, splat(0));
    }
    run->variance = sum_lanes(variances) * (0x1p-30 / 12);
    run->squares = sum_lanes(squares);
    if (room->gains)
        weigh_columns(run, column_squares, room->gains, columns);
    dither d;
    draw_dither(&d, OF_W, room->first, count);
    round_panel(format, run, steps, factors, &d, (int)ht_ceil_div(columns, LANES));
}

static void pack_w(ht_panel *panel, const ht_panel_room *room, const ht_weight_matrix *w)
{
    panel_run *run = room->words;
    run->values = find_values(run, room, w);
    WITH_PLAIN_FORMAT(run->values.format, pack_values, run, &w->codes, room)
    *panel = (ht_panel){.words = run->words};
}
