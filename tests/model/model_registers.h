/* The registers, and moves to and from them. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef float __m256 __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));
typedef short __m512bh __attribute__((vector_size(64)));
typedef uint16_t __mmask16;
typedef uint32_t __mmask32;
typedef uint64_t __mmask64;

typedef union {
    __m512 ps;
    __m512i si;
    __m512bh bh;
    __m256 half_ps[2];
    __m256i half[2];
    __m128i quarter[4];
    float f32[16];
    int32_t i32[16];
    uint32_t u32[16];
    int16_t i16[32];
    uint16_t u16[32];
    int8_t i8[64];
    uint8_t u8[64];
} zmm;

/* Inlined, the loops would make the kernels far too slow to compile. */
#define MODEL static __attribute__((noinline, unused))
#define EACH_BELOW(i, count) for (int i = 0; i < (count); i++)
#define ZMM(vector) ((zmm){.si = (__m512i)(vector)})

/* Bytes that an intrinsic leaves undefined are NaN in every type, so that their use shows. */
MODEL zmm model_load(const void *from, size_t bytes)
{
    zmm result;
    memset(&result, 0xFF, sizeof result);
    memcpy(&result, from, bytes);
    return result;
}

// clang-format off
MODEL __m512i _mm512_castsi128_si512(__m128i x) { return model_load(&x, 16).si; }
MODEL __m512i _mm512_castsi256_si512(__m256i x) { return model_load(&x, 32).si; }
MODEL __m256i _mm256_castsi128_si256(__m128i x) { return model_load(&x, 16).half[0]; }
MODEL __m128i _mm512_castsi512_si128(__m512i x) { return ZMM(x).quarter[0]; }
MODEL __m256i _mm512_castsi512_si256(__m512i x) { return ZMM(x).half[0]; }
MODEL __m256i _mm512_extracti64x4_epi64(__m512i x, int half) { return ZMM(x).half[half]; }
MODEL __m128i _mm256_extracti128_si256(__m256i x, int half) { return model_load(&x, 32).quarter[half]; }
MODEL __m128i _mm256_castsi256_si128(__m256i x) { return _mm256_extracti128_si256(x, 0); }
MODEL __m256i _mm256_set_m128i(__m128i high, __m128i low) { return (zmm){.quarter = {low, high}}.half[0]; }
MODEL __m512i _mm512_zextsi256_si512(__m256i x) { return (zmm){.half = {x}}.si; }
MODEL __m256i _mm256_zextsi128_si256(__m128i x) { return _mm256_set_m128i((__m128i){0}, x); }
MODEL __m512i _mm512_broadcast_i32x4(__m128i x) { return (zmm){.quarter = {x, x, x, x}}.si; }
MODEL __m256i _mm256_broadcastsi128_si256(__m128i x) { return _mm256_set_m128i(x, x); }

MODEL __m128i _mm_loadl_epi64(const void *from) { return (__m128i){model_load(from, 8).si[0], 0}; }
MODEL __m128i _mm_loadu_si128(const void *from) { return model_load(from, 16).quarter[0]; }
MODEL __m256i _mm256_loadu_si256(const void *from) { return model_load(from, 32).half[0]; }
MODEL __m512i _mm512_loadu_si512(const void *from) { return model_load(from, 64).si; }
MODEL void _mm_storeu_si128(void *to, __m128i x) { memcpy(to, &x, sizeof x); }
MODEL void _mm256_storeu_si256(void *to, __m256i x) { memcpy(to, &x, sizeof x); }
MODEL void _mm512_storeu_si512(void *to, __m512i x) { memcpy(to, &x, sizeof x); }

MODEL unsigned char _kortestz_mask16_u8(__mmask16 a, __mmask16 b) { return (a | b) == 0; }
// clang-format on

MODEL uint64_t _bzhi_u64(uint64_t bits, unsigned count)
{
    count &= 0xFF;
    return count < 64 ? bits & ((1ULL << count) - 1) : bits;
}

MODEL __m512i _mm512_maskz_loadu_epi8(__mmask64 mask, const void *from)
{
    zmm result;
    EACH_BELOW (i, 64)
        result.u8[i] = mask >> i & 1 ? ((const uint8_t *)from)[i] : 0;
    return result.si;
}

MODEL void _mm512_mask_storeu_epi8(void *to, __mmask64 mask, __m512i x)
{
    zmm bytes = ZMM(x);
    EACH_BELOW (i, 64)
        if (mask >> i & 1)
            ((uint8_t *)to)[i] = bytes.u8[i];
}

MODEL __m512i _mm512_inserti32x4(__m512i x, __m128i quarter, int place)
{
    zmm result = ZMM(x);
    result.quarter[place] = quarter;
    return result.si;
}

MODEL __m256i _mm256_maskz_loadu_epi8(__mmask32 mask, const void *from)
{
    return _mm512_castsi512_si256(_mm512_maskz_loadu_epi8(mask, from));
}

MODEL void _mm256_mask_storeu_epi8(void *to, uint32_t mask, __m256i x)
{
    _mm512_mask_storeu_epi8(to, mask, _mm512_zextsi256_si512(x));
}

/* The body of an intrinsic that sets element `i` of each `kind` to `value`, given its first two
 * operands as the registers `x` and `y`. */
#define LANEWISE(a, b, kind, value)                                                                \
    __attribute__((unused)) zmm x = ZMM(a), y = ZMM(b), result;                                    \
    EACH_BELOW (i, (int)(sizeof result / sizeof *result.kind))                                     \
        result.kind[i] = (value);                                                                  \
    return result
