/* The register tiles of an engine, whose file first defines DOT as its dot_kind, and IS_FAST. It
 * gets multiply_tiles. */
#pragma once

#include "matmul/engines/engine.h"
#include "matmul/kernels/finish.h"
#include "vector/tile.h"

enum {
    PANEL = SPAN_ELEMENTS,
    NR = PRODUCT_VECTORS * LANES,
    CLOSE_STEPS = PANEL > 32 ? 128 : 256 /* of a panel, that stay in the first cache */
};

/* What the tiles that apply the epilogue have done. They are in doubt if a scaled sum of theirs was
 * not finite, and so needs redoing. */
typedef struct {
    int64_t finished_rows;
    bool in_doubt;
} outcome;

/* A tile's sums as floats. */
typedef f32v values[HT_TALL_MR][SPAN_VECTORS];

INLINE void add_piece(tile *sums, ht_tiles *t, const char *const *x, const ht_piece *piece,
                      tile_shape shape)
{
    const uint32_t *w = t->w.words + piece->w;
    for (int64_t at = piece->x, end = at + piece->steps; at < end;) {
        int64_t stop = end;
        if (t->w_ahead.pace | t->x_ahead.pace) {
            stop = ht_min(end, at + HT_STEPS_PER_PREFETCH);
            ht_prefetch_some(&t->w_ahead);
            ht_prefetch_some(&t->x_ahead);
        }
        do {
            u32v columns[PRODUCT_VECTORS];
            UNROLLED_FOR (i, shape.vectors)
                columns[i] = (u32v)in_register(load(w + i * LANES));
            UNROLLED_FOR (r, shape.rows) {
                uint32_t word;
                memcpy(&word, x[r] + 4 * at, sizeof word);
                UNROLLED_FOR (i, shape.vectors)
                    add_dot(sums, DOT, r, i, word, columns[i]);
            }
            w += PANEL;
        } while (++at < stop);
    }
}

/* The lowest tile repeats the last row where there are too few. */
INLINE int64_t row_in_tile(const ht_tiles *t, int64_t first, int r, tile_shape shape)
{
    return shape.rows == HT_LEAST_MR ? ht_min(first + r, t->rows - 1) : first + r;
}

INLINE void add_values(values v, const float *from, tile_shape shape)
{
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            v[r][i] += load(from + r * PANEL + i * LANES);
}

INLINE void store_values(float *to, values v, tile_shape shape)
{
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            store(to + r * PANEL + i * LANES, v[r][i]);
}

INLINE void scale_values(values v, const ht_tiles *t, int64_t row, int64_t group, tile_shape shape)
{
    if (t->w.scales) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                v[r][i] *= load(t->w.scales + group * PANEL + i * LANES);
    }
    if (t->x_scales) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                v[r][i] *= t->x_scales[row_in_tile(t, row, r, shape)];
    }
}

/* It may also say no of huge values. */
INLINE bool are_all_finite(values v, tile_shape shape)
{
    f32v totals[PRODUCT_VECTORS];
    UNROLLED_FOR (i, shape.vectors) {
        totals[i] = v[0][i];
        UNROLLED_FOR (r, shape.rows - 1)
            totals[i] += v[r + 1][i];
        totals[0] = i == 0 ? totals[0] : totals[0] + totals[i];
    }
    return !any(is_nan(totals[0] * 0));
}

INLINE void finish_values(const ht_tiles *t, int64_t row, values v, tile_shape shape)
{
    const ht_plain_epilogue *out = &t->out;
    int64_t last_lanes = t->columns - (shape.vectors - 1) * LANES;
    span extent = {shape.vectors, last_lanes};
    if (shape.vectors == 3) { /* a span has one, two or four */
        extent = RAGGED_SPAN(4, 2 * LANES + last_lanes);
        UNROLLED_FOR (r, shape.rows)
            v[r][3] = v[r][2];
    }
    finish_plainly(out, row * out->row_stride, 0, (sum_rows){v, shape.rows, extent}, shape.rows);
}

INLINE void multiply_rows(ht_tiles *t, outcome *done, int64_t row, tile_shape shape)
{
    ht_range taken = {0, t->pieces->group_end};
    const char *x[HT_TALL_MR];
    if (t->row_starts) {
        UNROLLED_FOR (r, shape.rows)
            x[r] = t->x + t->row_starts[row_in_tile(t, row, r, shape)];
    } else {
        x[0] = t->x + row * t->x_stride;
        UNROLLED_FOR (r, shape.rows - 1)
            x[r + 1] = x[r] + (row_in_tile(t, row, r + 1, shape) > row + r ? t->x_stride : 0);
    }
    ht_prefetch_results(t, row, shape.rows);
    float *own_sums = t->sums + row * PANEL, totals[HT_TALL_MR * PANEL];
    const float *earlier = t->accumulates ? own_sums : NULL;
    values v;
    for (int64_t group = 0;; group++) {
        tile sums;
        clear_tile(&sums, shape);
        for (; taken.first < taken.end; taken.first++)
            add_piece(&sums, t, x, t->pieces + taken.first, shape);
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                v[r][i] = tile_sum(&sums, DOT, r, i);
        if (shape.kind != DOT_F32)
            scale_values(v, t, row, group, shape);
        if (earlier)
            add_values(v, earlier, shape);
        if (shape.kind != DOT_BF16 || taken.end == t->piece_count)
            break;
        store_values(totals, v, shape);
        earlier = totals;
        taken.end = t->pieces[taken.end].group_end;
    }
    /* Without masks, the end of a row costs more than finishing here saves. */
    if (!MASKED_MOVES || shape.rows < HT_MR || !t->out.data) {
        store_values(own_sums, v, shape);
        return;
    }
    if (shape.kind != DOT_F32 && (t->w.scales || t->x_scales))
        done->in_doubt |= !are_all_finite(v, shape);
    finish_values(t, row, v, shape);
    done->finished_rows = row + shape.rows;
}

/* Whether a tile of `height` would leave none of one or two rows. */
INLINE bool suits_tile(int64_t left, int height)
{
    return left == height || left >= height + HT_LEAST_MR;
}

INLINE void multiply_strip(ht_tiles *t, outcome *done, int vectors)
{
    if (vectors > PRODUCT_VECTORS || !IS_FAST)
        return;
    int64_t row = 0, rows = t->rows;
    for (; 2 * vectors <= PRODUCT_VECTORS && suits_tile(rows - row, HT_TALL_MR); row += HT_TALL_MR)
        multiply_rows(t, done, row, (tile_shape){DOT, HT_TALL_MR, vectors});
    for (; suits_tile(rows - row, HT_MR); row += HT_MR)
        multiply_rows(t, done, row, (tile_shape){DOT, HT_MR, vectors});
    for (; suits_tile(rows - row, 4); row += 4)
        multiply_rows(t, done, row, (tile_shape){DOT, 4, vectors});
    if (rows - row == 5)
        multiply_rows(t, done, row, (tile_shape){DOT, 5, vectors});
    else if (row < rows)
        multiply_rows(t, done, row, (tile_shape){DOT, HT_LEAST_MR, vectors});
}

/* Apart, as gcc allocates registers badly in a function of many loops. */
// clang-format off
static void multiply_1_vector(ht_tiles *t, outcome *done) { multiply_strip(t, done, 1); }
static void multiply_2_vectors(ht_tiles *t, outcome *done) { multiply_strip(t, done, 2); }
static void multiply_3_vectors(ht_tiles *t, outcome *done) { multiply_strip(t, done, 3); }
static void multiply_4_vectors(ht_tiles *t, outcome *done) { multiply_strip(t, done, 4); }
// clang-format on

static int64_t multiply_tiles(ht_tiles *t)
{
    static void (*const by_vectors[])(ht_tiles *, outcome *) = {
        multiply_1_vector, multiply_2_vectors, multiply_3_vectors, multiply_4_vectors};
    _Static_assert(!MASKED_MOVES || (int)NR == (int)PANEL, "tiles that finish are a panel wide");
    outcome done = {0};
    by_vectors[(ht_min(t->columns, NR) - 1) / LANES](t, &done);
    if ((int)NR < (int)PANEL && t->columns > NR) { /* it is two tiles wide */
        ht_tiles right = *t;
        right.w = (ht_panel){.words = t->w.words + NR, t->w.scales ? t->w.scales + NR : NULL};
        right.sums += NR;
        right.far->bytes = 0; /* the list ends at its first empty run */
        by_vectors[(t->columns - NR - 1) / LANES](&right, &done);
        t->w_ahead = right.w_ahead;
        t->x_ahead = right.x_ahead;
    }
    if (!done.in_doubt)
        return done.finished_rows;
    /* Tiles that finish leave the earlier sums as they were, so they can start again. */
    ht_tiles again = *t;
    again.rows = done.finished_rows;
    again.out.data = NULL;
    by_vectors[(t->columns - 1) / LANES](&again, &done);
    return 0;
}
