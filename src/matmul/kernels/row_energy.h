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
#include "simd/simd.h"

INLINE f32v add_square(f32v squares, const float *sums, ht_column_terms terms, const float *add,
                       int64_t at, int64_t count)
{
    f32v result = load_first(sums + at, count);
    if (terms.scale)
        result *= load_first(terms.scale + at, count);
    if (terms.bias)
        result += load_first(terms.bias + at, count);
    if (add)
        result += load_first(add + at, count);
    return fmadd(result, result, squares);
}

INLINE float sum_of_squares(const float *sums, ht_column_terms terms, const float *add,
                            int64_t columns)
{
    f32v squares = {0};
    int64_t at = 0;
    for (; at + LANES <= columns; at += LANES)
        squares = add_square(squares, sums, terms, add, at, LANES);
    return sum_lanes(at < columns ? add_square(squares, sums, terms, add, at, columns - at)
                                  : squares);
}

/* Of the results of the row that starts so far into the sums. An activation may take away what the
 * addends gave, so then those cannot raise it. */
INLINE float row_energy(const float *sums, const ht_addends *addends, int64_t start,
                        int64_t columns)
{
    ht_column_terms scale = {addends->terms.scale, NULL};
    if (!addends->terms.bias && !addends->add)
        return sum_of_squares(sums + start, scale, NULL, columns);
    float whole = sum_of_squares(sums + start, addends->terms,
                                 addends->add ? addends->add + start : NULL, columns);
    float bare = addends->is_activated ? sum_of_squares(sums + start, scale, NULL, columns) : whole;
    return bare < whole ? bare : whole;
}

/* The most that the scale multiplies a squared error by. A guard knows only the total over its
 * columns, any of which may hold it all. */
INLINE double error_gain(const ht_addends *addends, int64_t columns)
{
    const float *scale = addends->terms.scale;
    if (!scale)
        return 1;
    f32v top = {0};
    for (int64_t at = 0; at < columns; at += LANES)
        top = max(top, absolute(load_first(scale + at, ht_min(columns - at, LANES))));
    double largest = max_lanes(top);
    return largest * largest;
}
#endif
