/* Makes a part of a panel, some steps deep, ready for the strips. */
#ifndef HT_MATMUL_KERNELS_PASSES_H
#define HT_MATMUL_KERNELS_PASSES_H

#include "formats/kernels/scale_groups.h"
#include "matmul/kernels/microkernel.h"

#include <stdalign.h>

/* Some steps of a block of rows, cut where a run of x ends, or a segment of w. */
typedef struct {
    const ht_row_block *x;
    ht_range steps;
    int64_t first_run, count;
    bool has_segments;
    uint64_t gaps; /* as the strips take them */
    piece pieces[HT_MOST_PART_STEPS];
} cut_steps;

/* Some columns that one function multiplies. */
typedef struct {
    strip_function *multiply;
    const uint32_t *w;
    const piece *pieces;
    int64_t first, columns;
} pass;

typedef struct {
    pass passes[PANEL / STRIP_COLUMNS + 1];
    int count;
    int64_t chances; /* to fetch, in TALL_ROWS rows */
} panel_passes;

static void cut_into_pieces(cut_steps *cut, const ht_row_block *x, ht_range steps,
                            const ht_matrix *w)
{
    const ht_runs *runs = &x->runs;
    ht_scale_axis along = segments_of(w);
    int64_t length = runs->count ? runs->bytes >> 2 : steps.end, segment_end = steps.end;
    cut->x = x;
    cut->steps = steps;
    cut->has_segments = x->kind == HT_BF16_PAIRS && along.stride != 0;
    if (cut->has_segments)
        segment_end =
            steps.first + ht_min((along.block - along.origin) / 2, steps.end - steps.first);
    int64_t run = cut->first_run = steps.first < length ? 0 : steps.first / length, count = 0;
    for (int64_t at = steps.first, first = 0; at < steps.end;) {
        int64_t end = ht_min((run + 1) * length, segment_end);
        int64_t start = runs->count ? (runs->run_starts[run] >> 2) - run * length : -steps.first;
        cut->pieces[count++] =
            (piece){start + at, (int32_t)((at - steps.first) * PANEL), (int16_t)(end - at), 0};
        cut->pieces[first].segment_end = (int16_t)count;
        run += end == (run + 1) * length;
        at = end;
        if (at == segment_end && at < steps.end) {
            first = count;
            segment_end += ht_min(along.block / 2, steps.end - at);
        }
    }
    cut->count = count;
    cut->gaps = 0;
    for (int64_t i = 1; runs->count && runs->used && !cut->has_segments && i < count; i++) {
        const piece *before = &cut->pieces[i - 1];
        cut->gaps |= (uint64_t)(before[1].x != before->x + before->steps) << i;
    }
}

INLINE void add_pass(panel_passes *to, const cut_steps *cut, pass added)
{
    const strip_kernels *kernels = &HT_HERE(ht_strip_kernels);
    ht_words kind = cut->x->kind;
    int64_t vectors = ht_ceil_div(added.columns, LANES);
    int64_t steps = cut->steps.end - cut->steps.first;
    added.multiply = kernels->plain[kind][vectors - 1];
    to->passes[to->count++] = added;
    to->chances += (strip_height(vectors) == TALL_ROWS ? 1 : 2) *
                   ht_max(ht_ceil_div(steps, STEPS_PER_FETCH), 1);
}

static void plan_passes(panel_passes *to, const cut_steps *cut, const uint32_t *words,
                        int64_t columns)
{
    to->count = 0;
    to->chances = 0;
    for (int64_t first = 0; first < columns; first += STRIP_COLUMNS)
        add_pass(to, cut,
                 (pass){NULL, words + first, cut->pieces, first,
                        ht_min(columns - first, STRIP_COLUMNS)});
}

static bool has_finite_words(const cut_steps *cut, const uint32_t *words, int64_t columns)
{
    u32v carries = {0};
    for (int64_t column = 0; column < columns; column += LANES)
        for (int64_t step = 0; step < cut->steps.end - cut->steps.first; step++)
            carries |= ((u32v)load(words + step * PANEL + column) & 0x7F807F80) + 0x00800080;
    if (cut->x->kind == HT_BF16_PAIRS)
        carries |= carries << 16;
    return !any(less_int((i32v)carries, splat_int(0)));
}

#endif
