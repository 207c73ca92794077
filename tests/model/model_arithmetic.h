/* Arithmetic and comparison. An immediate that is not modelled aborts. */

static inline int model_clamp(int value, int low, int high)
{
    return value < low ? low : value > high ? high : value;
}

enum {
    _CMP_EQ_OQ = 0,
    _CMP_UNORD_Q = 3,
    _CMP_LT_OQ = 17,
    _MM_FROUND_TO_NEAREST_INT = 0,
    _MM_FROUND_TO_NEG_INF = 1,
    _MM_FROUND_NO_EXC = 8
};

static inline void model_expect(int immediate, int modelled)
{
    if (immediate != modelled)
        abort();
}

// clang-format off
MODEL __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { LANEWISE(a, b, f32, fmaf(a[i], b[i], c[i])).ps; }
MODEL __m512 _mm512_min_ps(__m512 a, __m512 b) { LANEWISE(a, b, f32, a[i] < b[i] ? a[i] : b[i]).ps; }
MODEL __m512 _mm512_max_ps(__m512 a, __m512 b) { LANEWISE(a, b, f32, a[i] > b[i] ? a[i] : b[i]).ps; }
MODEL __m512 _mm512_sqrt_ps(__m512 a) { LANEWISE(a, a, f32, sqrtf(a[i])).ps; }
MODEL __m512i _mm512_min_epi32(__m512i a, __m512i b) { LANEWISE(a, b, i32, x.i32[i] < y.i32[i] ? x.i32[i] : y.i32[i]).si; }
MODEL __m512i _mm512_abs_epi8(__m512i a) { LANEWISE(a, a, u8, (uint8_t)(x.i8[i] < 0 ? -y.i8[i] : y.i8[i])).si; }
MODEL __m512i _mm512_max_epi32(__m512i a, __m512i b) { LANEWISE(a, b, i32, x.i32[i] > y.i32[i] ? x.i32[i] : y.i32[i]).si; }
MODEL __m512 _mm512_mask_blend_ps(__mmask16 mask, __m512 a, __m512 b) { LANEWISE(a, b, u32, mask >> i & 1 ? y.u32[i] : x.u32[i]).ps; }
// clang-format on

MODEL __m512 _mm512_roundscale_ps(__m512 a, int rounding)
{
    model_expect(rounding, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    LANEWISE(a, a, f32, floorf(a[i])).ps;
}

/* The subtraction rounds down too, so the result is never 1. */
static inline float model_fraction(float value)
{
    float whole = floorf(value), rest = isinf(value) ? 0 : value - whole;
    return rest + whole > value ? nextafterf(rest, 0) : rest;
}

MODEL __m512 _mm512_reduce_ps(__m512 a, int rounding)
{
    model_expect(rounding, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    LANEWISE(a, a, f32, model_fraction(a[i])).ps;
}

MODEL __m512 _mm512_scalef_ps(__m512 a, __m512 b)
{
    LANEWISE(a, b, f32, (float)(a[i] * exp2((double)floorf(b[i])))).ps;
}

MODEL float _mm512_reduce_add_ps(__m512 a)
{
    for (int half = 8; half > 0; half /= 2)
        EACH_BELOW (i, half)
            a[i] += a[i + half];
    return a[0];
}

MODEL float _mm512_reduce_max_ps(__m512 a)
{
    for (int half = 8; half > 0; half /= 2)
        EACH_BELOW (i, half)
            a[i] = a[i] > a[i + half] ? a[i] : a[i + half];
    return a[0];
}

MODEL __m512i _mm512_madd_epi16(__m512i a, __m512i b)
{
    LANEWISE(a, b, u32,
             (uint32_t)(x.i16[2 * i] * y.i16[2 * i]) +
                 (uint32_t)(x.i16[2 * i + 1] * y.i16[2 * i + 1]))
        .si;
}

MODEL __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b)
{
    LANEWISE(sum, _mm512_madd_epi16(a, b), u32, x.u32[i] + y.u32[i]).si;
}

MODEL __m512i _mm512_maddubs_epi16(__m512i a, __m512i b)
{
    LANEWISE(a, b, i16,
             model_clamp(x.u8[2 * i] * y.i8[2 * i] + x.u8[2 * i + 1] * y.i8[2 * i + 1], INT16_MIN,
                         INT16_MAX))
        .si;
}

MODEL __m512i model_byte_dots(__m512i a, __m512i b)
{
    LANEWISE(a, b, i32,
             x.u8[4 * i] * y.i8[4 * i] + x.u8[4 * i + 1] * y.i8[4 * i + 1] +
                 x.u8[4 * i + 2] * y.i8[4 * i + 2] + x.u8[4 * i + 3] * y.i8[4 * i + 3])
        .si;
}

MODEL __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b)
{
    LANEWISE(sum, model_byte_dots(a, b), u32, x.u32[i] + y.u32[i]).si;
}

static inline float model_flush(float value)
{
    return fabsf(value) < 0x1p-126F ? copysignf(0, value) : value;
}

static inline float model_add_bf16_product(float sum, uint32_t a, uint32_t b)
{
    uint32_t bits[] = {a << 16, b << 16};
    float values[2];
    memcpy(values, bits, sizeof values);
    return model_flush(fmaf(model_flush(values[0]), model_flush(values[1]), model_flush(sum)));
}

/* The high pair is added first, and each sum is rounded. Subnormals are flushed in any mode. */
MODEL __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b)
{
    LANEWISE(
        a, b, f32,
        model_add_bf16_product(model_add_bf16_product(sum[i], x.u16[2 * i + 1], y.u16[2 * i + 1]),
                               x.u16[2 * i], y.u16[2 * i]))
        .ps;
}

/* The body of an intrinsic whose bit `i` says whether `condition` holds. */
#define MASK_WHERE(a, b, count, condition)                                                         \
    __attribute__((unused)) zmm x = ZMM(a), y = ZMM(b);                                            \
    uint64_t mask = 0;                                                                             \
    EACH_BELOW (i, count)                                                                          \
        mask |= (uint64_t)(condition) << i;                                                        \
    return mask

// clang-format off
MODEL __mmask64 _mm512_cmpeq_epi8_mask(__m512i a, __m512i b) { MASK_WHERE(a, b, 64, x.u8[i] == y.u8[i]); }
MODEL __mmask16 _mm512_cmplt_epi32_mask(__m512i a, __m512i b) { MASK_WHERE(a, b, 16, x.i32[i] < y.i32[i]); }
// clang-format on

static inline int model_compare(float a, float b, int predicate)
{
    if (predicate == _CMP_EQ_OQ)
        return a == b;
    if (predicate == _CMP_LT_OQ)
        return a < b;
    model_expect(predicate, _CMP_UNORD_Q);
    return isunordered(a, b);
}

MODEL __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int predicate)
{
    MASK_WHERE(a, b, 16, model_compare(a[i], b[i], predicate));
}

/* Like the comparisons, it sees no subnormals in the flushing mode. */
MODEL __mmask16 _mm512_fpclass_ps_mask(__m512 a, int classes)
{
    model_expect(classes, 0x20);
    MASK_WHERE(a, a, 16, a[i] != 0 && fabsf(a[i]) < 0x1p-126F);
}
