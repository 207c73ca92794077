/* The inner loops of few_rows.c, for each type and number of rows. */
#ifndef HT_KERNELS_VECTOR_FEW_ROWS_LOOPS_H
#define HT_KERNELS_VECTOR_FEW_ROWS_LOOPS_H

#include "kernels/vector/few_rows_dots.h"
#include "kernels/vector/few_rows_sweeps.h"

/* With fewer registers, three rows would wait on their sums for as long as four take. */
INLINE int pass_rows_for(int64_t rows)
{
    return rows == 3 && SUMS < 16 ? PASS_ROWS : (int)rows;
}

INLINE bool with_constant_rows(bool (*loop)(const part *p, variant v), const part *p, variant v)
{
    if (p->rows == 1)
        return loop(p, (variant){v.pairs, v.fine, 1, v.dtype});
    if (p->rows == 2)
        return loop(p, (variant){v.pairs, v.fine, 2, v.dtype});
    if (pass_rows_for(3) == 3 && p->rows == 3)
        return loop(p, (variant){v.pairs, v.fine, 3, v.dtype});
    return loop(p, (variant){v.pairs, v.fine, PASS_ROWS, v.dtype});
}

INLINE bool with_constant_variant(bool (*loop)(const part *p, variant v), const part *p,
                                  ht_dtype dtype)
{
    if (HAS_BF16_PAIRS && (dtype == HT_BF16 || (WIDENS_BY_TABLE && ht_is_fp8(dtype))) && p->pairs)
        return with_constant_rows(loop, p, (variant){.pairs = true, .dtype = dtype});
    if (loop == dot_rows && ht_is_fp8(dtype) && (int)FINEST_SEGMENT < (int)SPAN_ELEMENTS && p->fine)
        return with_constant_rows(loop, p, (variant){.fine = true, .dtype = dtype});
    return with_constant_rows(loop, p, (variant){.dtype = dtype});
}

/* Apart, as gcc allocates registers badly in a function of many loops. */
// clang-format off
static bool dots_f32(const part *p) { return with_constant_variant(dot_rows, p, HT_F32); }
static bool dots_f16(const part *p) { return with_constant_variant(dot_rows, p, HT_F16); }
static bool dots_bf16(const part *p) { return with_constant_variant(dot_rows, p, HT_BF16); }
static bool dots_e4m3fn(const part *p) { return with_constant_variant(dot_rows, p, HT_E4M3FN); }
static bool dots_e5m2(const part *p) { return with_constant_variant(dot_rows, p, HT_E5M2); }
static bool dots_e4m3fnuz(const part *p) { return with_constant_variant(dot_rows, p, HT_E4M3FNUZ); }
static bool dots_e5m2fnuz(const part *p) { return with_constant_variant(dot_rows, p, HT_E5M2FNUZ); }
static bool sweep_f32(const part *p) { return with_constant_variant(sweep_columns, p, HT_F32); }
static bool sweep_f16(const part *p) { return with_constant_variant(sweep_columns, p, HT_F16); }
static bool sweep_bf16(const part *p) { return with_constant_variant(sweep_columns, p, HT_BF16); }
static bool sweep_e4m3fn(const part *p) { return with_constant_variant(sweep_columns, p, HT_E4M3FN); }
static bool sweep_e5m2(const part *p) { return with_constant_variant(sweep_columns, p, HT_E5M2); }
static bool sweep_e4m3fnuz(const part *p) { return with_constant_variant(sweep_columns, p, HT_E4M3FNUZ); }
static bool sweep_e5m2fnuz(const part *p) { return with_constant_variant(sweep_columns, p, HT_E5M2FNUZ); }
// clang-format on

/* Returns whether a NaN among the weights was taken for a number. */
static bool multiply_in_place(const part *p)
{
    static bool (*const by_type[][2])(const part *p) = {
        [HT_F32] = {sweep_f32, dots_f32},
        [HT_F16] = {sweep_f16, dots_f16},
        [HT_BF16] = {sweep_bf16, dots_bf16},
        [HT_E4M3FN] = {sweep_e4m3fn, dots_e4m3fn},
        [HT_E5M2] = {WIDENS_BY_TABLE ? sweep_e4m3fn : sweep_e5m2,
                     WIDENS_BY_TABLE ? dots_e4m3fn : dots_e5m2},
        [HT_E4M3FNUZ] = {sweep_e4m3fnuz, dots_e4m3fnuz},
        [HT_E5M2FNUZ] = {WIDENS_BY_TABLE ? sweep_e4m3fnuz : sweep_e5m2fnuz,
                         WIDENS_BY_TABLE ? dots_e4m3fnuz : dots_e5m2fnuz},
    };
    return by_type[p->w->dtype][p->along_rows](p);
}

#endif
