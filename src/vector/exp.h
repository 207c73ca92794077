/* The exponential, and the rule by which softmax states are joined. */
#pragma once

#include "simd/simd.h"

#include <math.h>

#define LOG2_E 1.44269504F

/* The highest power comes first. */
INLINE f32v polynomial(f32v x, const float *coefficients, int degree)
{
    f32v sum = splat(coefficients[0]);
    UNROLLED_FOR (i, degree)
        sum = fmadd(sum, x, splat(coefficients[i + 1]));
    return sum;
}

/* The degree of the polynomial, and its largest relative error. */
typedef enum {
    EXP_COARSE = 3, /* 8.6e-5 */
    EXP_MEDIUM = 4, /* 2.9e-6 */
    EXP_FULL = 5,   /* 9.4e-8 */
} exp_grade;

/* 2^x for x below 128, -inf and NaN included. Exactly 1 at 0. It may be 0 below 2^-126. */
INLINE f32v exp2v(f32v x, exp_grade grade)
{
    static const float minimax[][EXP_FULL] = {
        [EXP_COARSE] = {0.0770670474F, 0.22764498F, 0.695116818F},
        [EXP_MEDIUM] = {0.0134266838F, 0.0522424765F, 0.241280198F, 0.693044841F},
        [EXP_FULL] = {0.00186713017F, 0.00901702978F, 0.0557999127F, 0.240164444F, 0.693151295F},
    };
    f32v f = fraction(x), p = polynomial(f, minimax[grade], (int)grade - 1);
    return times_exp2_floor(fmadd(p, f, splat(1)), x);
}

INLINE f32v expv(f32v x, exp_grade grade)
{
    return exp2v(x * LOG2_E, grade);
}

/* What to subtract from scores whose maximum is `top`. With none visible, it avoids inf - inf. */
INLINE f32v softmax_shift(f32v top)
{
    return blend(equal(top, splat(-INFINITY)), splat(0), top);
}

/* exp(score - shift), and 0 in place of a subnormal, which some CPUs are slow over. */
INLINE f32v softmax_weight(f32v score, f32v shift)
{
    f32v power = (score - shift) * LOG2_E;
#ifdef HAS_EXPONENT_SCALING
    power = blend(less(power, splat(-126)), splat(-INFINITY), power);
#endif
    return exp2v(power, EXP_FULL);
}

/* The factor that moves sums taken under the maximum `old_top` to the maximum `top`. */
INLINE f32v softmax_shrink(f32v old_top, f32v top)
{
    return expv(old_top - softmax_shift(top), EXP_FULL);
}

/* The factor that finishes a row. One that has seen no key becomes zero. */
INLINE f32v softmax_reciprocal(f32v sum)
{
    return blend(equal(sum, splat(0)), splat(0), 1 / sum);
}
