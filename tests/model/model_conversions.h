/* Conversions between element types. */

static inline float model_from_f16(uint32_t code)
{
    uint32_t exponent = code >> 10 & 31, mantissa = code & 0x3FF;
    zmm value;
    if (exponent == 0)
        value.f32[0] = (float)mantissa * 0x1p-24F;
    else if (exponent == 31)
        value.u32[0] = 0x7F800000 | mantissa << 13 | (mantissa ? 0x400000 : 0);
    else
        value.u32[0] = (exponent + 112) << 23 | mantissa << 13;
    value.u32[0] |= code >> 15 << 31;
    return value.f32[0];
}

static inline uint32_t model_shift_to_nearest(uint32_t bits, int dropped)
{
    return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline uint32_t model_size_to_f16(uint32_t size)
{
    int exponent = (int)(size >> 23) - 127;
    if (size > 0x7F800000)
        return 0x7E00 | (size >> 13 & 0x3FF);
    if (exponent > 15)
        return 0x7C00;
    if (exponent >= -14)
        return model_shift_to_nearest(size - (112 << 23), 13);
    return exponent < -25 ? 0 : model_shift_to_nearest((size & 0x7FFFFF) | 0x800000, -1 - exponent);
}

/* Subnormals are flushed in any mode. */
static inline uint32_t model_to_bf16(uint32_t bits)
{
    uint32_t size = bits & 0x7FFFFFFF;
    if (size > 0x7F800000)
        return bits >> 16 | 0x40;
    return size < 0x800000 ? (bits ^ size) >> 16 : model_shift_to_nearest(bits, 16);
}

MODEL __m256i _mm512_cvtps_ph(__m512 a, int rounding)
{
    model_expect(rounding, _MM_FROUND_TO_NEAREST_INT);
    LANEWISE(a, a, u16,
             model_size_to_f16(x.u32[i % 16] & 0x7FFFFFFF) | (x.u32[i % 16] >> 16 & 0x8000))
        .half[0];
}

/* Packing takes `count` elements from each operand in turn. */
#define PACKED(kind, count)                                                                        \
    (i / (count) % 2 ? &y : &x)->kind[i / (count) / 2 * (count) + i % (count)]

// clang-format off
#define FROM_HALF(a, kind, value) LANEWISE(_mm512_castsi256_si512(a), (__m512i){0}, kind, value)
MODEL __m512 _mm512_cvtph_ps(__m256i a) { FROM_HALF(a, f32, model_from_f16(x.u16[i])).ps; }
MODEL __m512i _mm512_cvtepi8_epi16(__m256i a) { FROM_HALF(a, i16, (int16_t)x.i8[i]).si; }
MODEL __m512i _mm512_cvtepi8_epi32(__m128i a) { FROM_HALF(_mm256_castsi128_si256(a), i32, (int32_t)x.i8[i]).si; }
MODEL __m512i _mm512_cvtepu8_epi32(__m128i a) { FROM_HALF(_mm256_castsi128_si256(a), u32, x.u8[i]).si; }
MODEL __m512i _mm512_cvtps_epi32(__m512 a) { LANEWISE(a, a, i32, fabsf(a[i]) < 0x1p31F ? (int32_t)rintf(a[i]) : INT32_MIN).si; }
MODEL __m512bh _mm512_cvtne2ps_pbh(__m512 a, __m512 b) { LANEWISE(a, b, u16, model_to_bf16(i < 16 ? y.u32[i] : x.u32[i - 16])).bh; }

MODEL __m512i _mm512_packs_epi32(__m512i a, __m512i b) { LANEWISE(a, b, i16, model_clamp(PACKED(i32, 4), INT16_MIN, INT16_MAX)).si; }
MODEL __m512i _mm512_packus_epi32(__m512i a, __m512i b) { LANEWISE(a, b, u16, model_clamp(PACKED(i32, 4), 0, UINT16_MAX)).si; }
MODEL __m512i _mm512_packs_epi16(__m512i a, __m512i b) { LANEWISE(a, b, i8, model_clamp(PACKED(i16, 8), INT8_MIN, INT8_MAX)).si; }
MODEL __m512i _mm512_packus_epi16(__m512i a, __m512i b) { LANEWISE(a, b, u8, model_clamp(PACKED(i16, 8), 0, UINT8_MAX)).si; }
// clang-format on
