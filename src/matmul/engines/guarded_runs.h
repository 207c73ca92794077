/* How the guarded int16 engine holds a run of each operand, and makes it. */
#pragma once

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

/* A run of each column of a panel. */
typedef struct {
    uint32_t words[RUN_LENGTH / 2 * PANEL];
    float values[(RUN_LENGTH + HT_SPARE_STEPS) * PANEL];
    float scales[PANEL];
    u32v start[SPAN_VECTORS]; /* of a tile's sums */
    double variance, squares; /* as a row's, summed over the columns */
} panel_run;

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

INLINE bool has_outlier(run_size size, int64_t count)
{
    return size.top[0] * size.top[0] * (float)count > OUTLIER_SQUARE * size.squares[0];
}

/* A run of one row on its way. */
typedef struct {
    const char *values;
    run_size size;
    f32v scale, factor;
} row_state;

/* What is left goes to `rest`. */
static void remove_outliers(row_run *run, row_state *row, float *rest, int64_t count)
{
    run->outlier_count = 0;
    for (int pass = 0; pass < MOST_OUTLIERS - run->outlier_count && has_outlier(row->size, count);
         pass++) {
        float limit = square_root(row->size.squares * (OUTLIER_SQUARE / (float)count))[0];
        take_outliers(run, rest, row->values, count, limit);
        row->values = (const char *)rest;
        row->size = measure_row(row->values, count);
    }
}

static void round_row(row_run *run, const row_state *row, int64_t count, const dither *d)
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
static void pack_row_runs(row_run *runs, const ht_matrix *x, const dither *d)
{
    float rests[ROWS_TOGETHER][RUN_LENGTH];
    row_state rows[ROWS_TOGETHER];
    for (int64_t i = 0; i < x->rows; i++) {
        rows[i].values = x->data + i * x->row_stride;
        rows[i].size = measure_row(rows[i].values, x->columns);
    }
    for (int64_t i = 0; i < x->rows; i++)
        remove_outliers(runs + i, rows + i, rests[i], x->columns);
    for (int64_t i = 0; i < x->rows; i++)
        rows[i].factor = i16_factor(rows[i].size, LARGEST, &rows[i].scale);
    for (int64_t i = 0; i < x->rows; i++)
        round_row(runs + i, rows + i, x->columns, d);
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
            dither d;
            draw_dither(&d, OF_X, to->first + at, part.columns);
            for (int64_t i = 0; i < part.rows; i += ROWS_TOGETHER) {
                ht_matrix some =
                    ht_submatrix(&part, i, ht_min(part.rows - i, ROWS_TOGETHER), 0, part.columns);
                pack_row_runs(runs + i, &some, &d);
            }
        }
}

/* Makes the words, and the start of the sums. The first `vectors` are in use. */
INLINE void round_panel(panel_run *run, int64_t steps, const f32v *factors, const dither *d,
                        int vectors)
{
    i32v dither_terms[SPAN_VECTORS] = {0}, own_terms[SPAN_VECTORS] = {0};
    const float *from = run->values, *own = d->own;
    const uint32_t *others = d->others;
    for (uint32_t *to = run->words, *end = to + steps * PANEL; to < end;) {
        u32v earlier[SPAN_VECTORS];
        UNROLLED_FOR (second, 2) {
            f32v low = splat(own[0]), high = splat(own[1]);
            u32v other = splat_bits(*others++);
            UNROLLED_FOR (i, SPAN_VECTORS) {
                u32v words = round_pairs(fmadd(load(from + i * LANES), factors[i], low),
                                         fmadd(load(from + PANEL + i * LANES), factors[i], high));
                store(to + i * LANES, (f32v)words);
                dither_terms[i] = dot_i16(dither_terms[i], words, other);
                if (SPARE_ADDERS && second)
                    own_terms[i] = dot_i16(own_terms[i], earlier[i], words);
                earlier[i] = words;
            }
            from += 2 * PANEL;
            to += PANEL;
            own += 2;
        }
    }
    UNROLLED_FOR (i, SPAN_VECTORS)
        run->start[i] = -(u32v)(dither_terms[i] >> DITHER_BITS) -
                        (is_crossed(i, vectors) ? (u32v)own_terms[i] : splat_bits(0));
}

static void pack_w(ht_panel *panel, const ht_panel_room *room, const ht_weight_matrix *w)
{
    panel_run *run = room->words;
    int64_t columns = w->codes.rows, count = w->codes.columns, steps = steps_in_run(count);
    if (columns < PANEL)
        memset(run->values, 0, (size_t)count * PANEL * sizeof(float));
    HT_HERE(ht_panel_kernels)
        .read_values(&(ht_panel_room){run->values, room->scales, .staging = room->staging}, w);
    memset(run->values + count * PANEL, 0, (size_t)(2 * steps - count) * PANEL * sizeof(float));
    run_size sizes[SPAN_VECTORS];
    measure_panel(sizes, run->values, count);
    f32v factors[SPAN_VECTORS], variances = {0}, squares = {0};
    UNROLLED_FOR (i, SPAN_VECTORS) {
        f32v scale;
        factors[i] = i16_factor(sizes[i], LARGEST, &scale);
        store(run->scales + i * LANES, scale);
        lanemask used = first_lanes(columns - i * LANES);
        scale *= 0x1p15F; /* whose square is then normal */
        variances += blend(used, scale * scale, splat(0));
        squares += blend(used, sizes[i].squares, splat(0));
    }
    run->variance = sum_lanes(variances) * (0x1p-30 / 12);
    run->squares = sum_lanes(squares);
    dither d;
    draw_dither(&d, OF_W, room->first, count);
    round_panel(run, steps, factors, &d, (int)ht_ceil_div(columns, LANES));
    *panel = (ht_panel){.words = run->words};
}
