#include "matmul/kernels/redo.h"

#include "vector/lanes.h"

#include <float.h>

enum {
    PANEL = SPAN_ELEMENTS,
    ROWS = 4 * HT_TALL_MR,
    DEPTH = 128
};

typedef struct {
    char staging[HT_STAGING_BYTES];
    float x[ROWS * DEPTH], words[(DEPTH + HT_SPARE_STEPS) * PANEL];
    float scales[HT_MOST_SCALE_GROUPS * PANEL], sums[ROWS * PANEL];
} workspace;
_Static_assert(sizeof(workspace) <= HT_REDO_SCRATCH_BYTES, "the scratch is too small");

/* Where columns are alike their errors are too, and a row's is a single normal draw. So there must
 * be room for five standard deviations. An infinite energy says nothing of the finite results. */
INLINE bool hides_noise(float energy, double noise)
{
    return noise * (5 * 5 * 0x1p18) <= energy && energy <= FLT_MAX;
}

/* A vector of rows has its lanes added up together. */
static bool mark_noisy_rows(const ht_noisy_sums *given)
{
    const ht_noisy_sums p = *given;
    bool has_marked = false;
    for (int64_t first = 0; first < p.rows; first += LANES) {
        int64_t count = ht_min(p.rows - first, LANES);
        f32v wholes[LANES], bares[LANES];
        for (int64_t i = 0; i < count; i++) {
            row_squares squares =
                squares_of_row(p.sums, &p.addends, (first + i) * PANEL, p.columns);
            wholes[i] = squares.whole;
            bares[i] = squares.bare;
        }
        f32v whole = sum_each_of(wholes, count);
        f32v bare = p.addends.is_activated ? sum_each_of(bares, count) : whole;
        for (int64_t i = 0; i < count; i++) {
            if (hides_noise(energy_of(whole[i], bare[i], &p.addends), p.noise[first + i]))
                continue;
            has_marked = true;
            UNROLLED_FOR (j, SPAN_VECTORS)
                store(p.sums + (first + i) * PANEL + j * LANES, splat(NAN));
        }
    }
    return has_marked;
}

static bool has_marks(const float *sums, int64_t pitch, int64_t rows, int64_t columns)
{
    return !are_finite(sums, pitch, rows, columns);
}

/* For the listed rows of x. */
static void multiply_panel(workspace *space, const ht_matrix *x, const int64_t *rows, int64_t count,
                           const ht_weight_matrix *w, ht_range columns)
{
    const ht_engine *engine = &HT_HERE(ht_f32_engine);
    ht_piece piece = {.group_end = 1};
    ht_tiles tiles = {count,
                      ht_length(columns),
                      (const char *)space->x,
                      4 * DEPTH,
                      .pieces = &piece,
                      .piece_count = 1,
                      .sums = space->sums};
    for (int64_t at = 0; at < w->codes.columns; at += DEPTH, tiles.accumulates = true) {
        ht_range depth = ht_range_from(at, DEPTH, w->codes.columns);
        for (int64_t i = 0, run; i < count; i += run) {
            for (run = 1; i + run < count && rows[i + run] == rows[i] + run;)
                run++;
            ht_matrix x_part = ht_submatrix(x, rows[i], run, at, ht_length(depth));
            engine->pack_x(&(ht_packed_rows){(char *)(space->x + i * DEPTH), .stride = 4 * DEPTH},
                           &x_part, NULL);
        }
        ht_weight_matrix w_part;
        ht_take_weights(&w_part, w, columns, depth);
        engine->pack_w(&tiles.w,
                       &(ht_panel_room){space->words, space->scales, .staging = space->staging},
                       &w_part);
        piece.steps = (int16_t)ht_length(depth);
        engine->multiply(&tiles);
    }
}

static void redo(float *sums, int64_t pitch, const ht_matrix *x, const ht_weight_matrix *w,
                 void *scratch)
{
    workspace *space = scratch;
    for (int64_t column = 0; column < w->codes.rows; column += PANEL)
        for (int64_t row = 0; row < x->rows;) {
            ht_range columns = ht_range_from(column, PANEL, w->codes.rows);
            int64_t rows[ROWS], count = 0;
            for (; row < x->rows && count < ROWS; row++)
                if (has_marks(sums + row * pitch + column, 0, 1, ht_length(columns)))
                    rows[count++] = row;
            if (count > 0)
                multiply_panel(space, x, rows, count, w, columns);
            for (int64_t n = 0; n < count; n++) {
                float *marked = sums + rows[n] * pitch + column;
                for (int64_t i = 0; i < ht_length(columns); i++)
                    marked[i] = isfinite(marked[i]) ? marked[i] : space->sums[n * PANEL + i];
            }
        }
}

const ht_redo_kernels HT_HERE(ht_redo_kernels) = {
    .mark_noisy_rows = mark_noisy_rows, .has_marks = has_marks, .redo = redo};
