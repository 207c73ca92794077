/* Each smooth activation is x times a gate with gate(x) + gate(-x) = 1. So it is also
 *
 *     max(x, 0) - t * gate(-t),    t = |x|
 *
 * which keeps the negative tail's relative accuracy. The gates come out 2^GATE_BIAS too large, so
 * that nothing underflows before the last step. */
#pragma once

#include "vector/exp.h"
#include "vector/span.h"

#define GATE_BIAS 64.0F
#define GATE_UNBIAS 0x1p-64F

/* t / (1 + e^u), given GATE_BIAS - u / ln 2. */
INLINE f32v logistic_tail(f32v t, f32v exponent, bool for_f32)
{
    f32v e = for_f32 ? exp2v(exponent, EXP_FULL) : exp2v(exponent, EXP_COARSE);
    return times(t, e) / fmadd(e, splat(GATE_UNBIAS), splat(1));
}

INLINE f32v silu_tail(f32v t, bool for_f32)
{
    return logistic_tail(t, fmadd(t, splat(-LOG2_E), splat(GATE_BIAS)), for_f32);
}

/* Few enough of t's bits that their cube is exact. Far out, an exponent's own rounding is most of
 * the error, so f32 results take its large part exactly. */
INLINE f32v leading_bits(f32v t)
{
    return (f32v)((u32v)t & 0xFFFC0000);
}

INLINE f32v gelu_tanh_tail(f32v t, bool for_f32)
{
    const float linear = -2.30220820F, cubic = -0.102943240F;
    if (!for_f32) {
        f32v slope = fmadd(times(t, t), splat(cubic), splat(linear));
        return logistic_tail(t, fmadd(t, slope, splat(GATE_BIAS)), false);
    }
    const float cubic_high = -53.0F / 512, cubic_low = 5.72385420e-4F;
    f32v high = leading_bits(t), square = times(high, high), cube = times(square, high);
    f32v rest = times(t - high, fmadd(t, t + high, square));
    f32v small = fmadd(t, splat(linear), fmadd(rest, splat(cubic), times(cube, splat(cubic_low))));
    return logistic_tail(t, fmadd(cube, splat(cubic_high), splat(GATE_BIAS)) + small, true);
}

/* Minimax fits: to GATE_BIAS + log2 Phi(-t), and to Phi(-t) e^(t^2 / 2) / s at s = 1 / (t + 3). */
INLINE f32v gelu_tail(f32v t, bool for_f32)
{
    static const float logarithm[] = {3.41307782e-08F, -2.09939799e-06F, 5.53332611e-05F,
                                      -0.00082758686F, 0.00790829677F,   -0.0523170084F,
                                      -0.460539222F,   -1.15027487F,     62.9999275F};
    static const float mills_ratio[] = {165.296036F, -152.088577F, 3.86840725F, 19.8480186F,
                                        5.5052228F,  3.35466719F,  1.18909764F, 0.399085522F};
    if (!for_f32)
        return times(t, exp2v(polynomial(t, logarithm, 8), EXP_COARSE));
    const float square_high = -739.0F / 1024, square_low = 3.32167056e-4F;
    f32v high = leading_bits(t), square = times(high, high), s = 1 / (t + 3);
    f32v small =
        fmadd(times(t - high, t + high), splat(-LOG2_E / 2), times(square, splat(square_low)));
    f32v gaussian = exp2v(fmadd(square, splat(square_high), splat(GATE_BIAS)) + small, EXP_FULL);
    return times(t, gaussian * s * polynomial(s, mills_ratio, 7));
}

/* With `for_f32` it is within 1e-5, relative; without, within 1 ulp once rounded to 16 bits. */
INLINE f32v activate(f32v x, ht_activation activation, bool for_f32)
{
    /* Past these limits the tail rounds to zero. */
    f32v t = absolute(x), tail = {0};
    switch (activation) {
    case HT_NO_ACTIVATION: return x;
    case HT_RELU: return max(splat(0), x);
    case HT_GELU_TANH: tail = gelu_tanh_tail(min(t, splat(11)), for_f32); break;
    case HT_GELU: tail = gelu_tail(min(t, splat(14.5F)), for_f32); break;
    case HT_SILU: tail = silu_tail(min(t, splat(110)), for_f32); break;
    }
    return fmadd(tail, splat(-GATE_UNBIAS), max(splat(-0.0F), x));
}

INLINE void activate_each(f32v *values, ht_activation activation, bool for_f32, span extent)
{
    if (for_f32) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = activate(values[i], activation, true);
    } else {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = activate(values[i], activation, false);
    }
}

/* The same for a span, whose vectors share the branches. */
INLINE void activate_span(f32v *values, ht_activation activation, bool for_f32, span extent)
{
    switch (activation) {
    case HT_NO_ACTIVATION: break;
    case HT_GELU_TANH: activate_each(values, HT_GELU_TANH, for_f32, extent); break;
    case HT_GELU: activate_each(values, HT_GELU, for_f32, extent); break;
    case HT_SILU: activate_each(values, HT_SILU, for_f32, extent); break;
    case HT_RELU: activate_each(values, HT_RELU, false, extent); break;
    }
}
