/* What the guards compare a row's errors with. */
#pragma once

#include "core/common.h"

/* What the epilogue will add to some sums. Either may be NULL; the second lies as the sums do. */
typedef struct ht_addends {
    const float *bias, *add;
    bool is_activated;
} ht_addends;

#ifdef HT_TARGET
#include "simd/simd.h"

INLINE f32v add_square(f32v squares, const float *sums, const float *bias, const float *add,
                       int64_t at, int64_t count)
{
    f32v result = load_first(sums + at, count);
    if (bias)
        result += load_first(bias + at, count);
    if (add)
        result += load_first(add + at, count);
    return fmadd(result, result, squares);
}

INLINE float sum_of_squares(const float *sums, const float *bias, const float *add, int64_t columns)
{
    f32v squares = {0};
    int64_t at = 0;
    for (; at + LANES <= columns; at += LANES)
        squares = add_square(squares, sums, bias, add, at, LANES);
    return sum_lanes(at < columns ? add_square(squares, sums, bias, add, at, columns - at)
                                  : squares);
}

/* Of the results of the row that starts so far into the sums. An activation may take away what the
 * addends gave, so then those cannot raise it. */
INLINE float row_energy(const float *sums, const ht_addends *addends, int64_t start,
                        int64_t columns)
{
    if (!addends->bias && !addends->add)
        return sum_of_squares(sums + start, NULL, NULL, columns);
    float whole = sum_of_squares(sums + start, addends->bias,
                                 addends->add ? addends->add + start : NULL, columns);
    float bare = addends->is_activated ? sum_of_squares(sums + start, NULL, NULL, columns) : whole;
    return bare < whole ? bare : whole;
}
#endif
