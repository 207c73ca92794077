/* What the guards compare a row's errors with. */
#pragma once

#include "matmul/kernels/epilogue.h"

/* What the epilogue will do to some sums. */
typedef struct ht_addends {
    ht_column_terms terms;
    const float *add; /* NULL, or it lies as the sums do */
    bool is_activated;
} ht_addends;

#ifdef HT_TARGET
#include "vector/span.h"

/* A row's sums of squares, by lane: of its results, and of those without what is added. */
typedef struct {
    f32v whole, bare;
} row_squares;

INLINE void add_squares(row_squares *to, const float *sums, const ht_addends *addends,
                        int64_t start, int64_t at, int64_t count)
{
    f32v result = load_first(sums + start + at, count);
    if (addends->terms.scale)
        result *= load_first(addends->terms.scale + at, count);
    to->bare = fmadd(result, result, to->bare);
    if (addends->terms.bias)
        result += load_first(addends->terms.bias + at, count);
    if (addends->add)
        result += load_first(addends->add + start + at, count);
    to->whole = fmadd(result, result, to->whole);
}

/* Of the row that starts so far into the sums. */
INLINE row_squares squares_of_row(const float *sums, const ht_addends *addends, int64_t start,
                                  int64_t columns)
{
    row_squares squares = {0};
    if (columns == SPAN_ELEMENTS) {
        UNROLLED_FOR (i, SPAN_VECTORS)
            add_squares(&squares, sums, addends, start, i * LANES, LANES);
        return squares;
    }
    for (int64_t at = 0; at < columns; at += LANES)
        add_squares(&squares, sums, addends, start, at, ht_min(columns - at, LANES));
    return squares;
}

/* From the totals. An activation may take away what the addends gave, so then those cannot raise
 * it. */
INLINE float energy_of(float whole, float bare, const ht_addends *addends)
{
    return addends->is_activated && bare < whole ? bare : whole;
}

INLINE float row_energy(const float *sums, const ht_addends *addends, int64_t start,
                        int64_t columns)
{
    row_squares squares = squares_of_row(sums, addends, start, columns);
    return energy_of(sum_lanes(squares.whole), sum_lanes(squares.bare), addends);
}
#endif
