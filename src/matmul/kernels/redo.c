#include "matmul/kernels/redo.h"

#include "vector/lanes.h"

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

static bool has_marks(const float *sums, int64_t pitch, int64_t rows, int64_t columns)
{
    return !are_finite(sums, pitch, rows, columns);
}

static void multiply_panel(workspace *space, const ht_matrix *x, const ht_weight_matrix *w,
                           ht_range columns)
{
    const ht_engine *engine = &HT_HERE(ht_f32_engine);
    ht_piece piece = {.group_end = 1};
    ht_tiles tiles = {x->rows,          ht_length(columns), (const char *)space->x, 4 * DEPTH,
                      .pieces = &piece, .piece_count = 1,   .sums = space->sums};
    for (int64_t at = 0; at < w->codes.columns; at += DEPTH, tiles.accumulates = true) {
        ht_range depth = ht_range_from(at, DEPTH, w->codes.columns);
        ht_matrix x_part = ht_submatrix(x, 0, x->rows, at, ht_length(depth));
        ht_weight_matrix w_part;
        ht_take_weights(&w_part, w, columns, depth);
        engine->pack_x(&(ht_packed_rows){(char *)space->x, .stride = 4 * DEPTH}, &x_part, NULL);
        engine->pack_w(&tiles.w, &(ht_panel_room){space->words, space->scales, space->staging},
                       &w_part);
        piece.steps = (int16_t)ht_length(depth);
        engine->multiply(&tiles);
    }
}

static void redo(float *sums, int64_t pitch, const ht_matrix *x, const ht_weight_matrix *w,
                 void *scratch)
{
    workspace *space = scratch;
    for (int64_t first = 0; first < x->rows; first += ROWS)
        for (int64_t column = 0; column < w->codes.rows; column += PANEL) {
            ht_matrix rows = ht_matrix_rows(x, first, ht_min(x->rows - first, ROWS));
            ht_range columns = ht_range_from(column, PANEL, w->codes.rows);
            float *marked = sums + first * pitch + column;
            if (!has_marks(marked, pitch, rows.rows, ht_length(columns)))
                continue;
            multiply_panel(space, &rows, w, columns);
            for (int64_t row = 0; row < rows.rows; row++, marked += pitch)
                for (int64_t i = 0; i < ht_length(columns); i++)
                    marked[i] = isfinite(marked[i]) ? marked[i] : space->sums[row * PANEL + i];
        }
}

const ht_redo_kernels HT_HERE(ht_redo_kernels) = {.has_marks = has_marks, .redo = redo};
