/* Moves between lanes. */

/* The two bits of an immediate that steer the element at `place` in its group of four. */
static inline int model_choice(int choices, int place)
{
    return choices >> (place % 4 * 2) & 3;
}

// clang-format off
MODEL __m512 _mm512_unpacklo_ps(__m512 a, __m512 b) { LANEWISE(a, b, u32, (i % 2 ? &y : &x)->u32[i / 4 * 4 + i % 4 / 2]).ps; }
MODEL __m512 _mm512_unpackhi_ps(__m512 a, __m512 b) { LANEWISE(a, b, u32, (i % 2 ? &y : &x)->u32[i / 4 * 4 + i % 4 / 2 + 2]).ps; }
MODEL __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { LANEWISE(a, b, u8, (i % 2 ? &y : &x)->u8[i / 16 * 16 + i % 16 / 2]).si; }
MODEL __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) { LANEWISE(a, b, u8, (i % 2 ? &y : &x)->u8[i / 16 * 16 + i % 16 / 2 + 8]).si; }
MODEL __m512i _mm512_unpacklo_epi16(__m512i a, __m512i b) { LANEWISE(a, b, u16, (i % 2 ? &y : &x)->u16[i / 8 * 8 + i % 8 / 2]).si; }
MODEL __m512i _mm512_unpackhi_epi16(__m512i a, __m512i b) { LANEWISE(a, b, u16, (i % 2 ? &y : &x)->u16[i / 8 * 8 + i % 8 / 2 + 4]).si; }
MODEL __m512 _mm512_shuffle_ps(__m512 a, __m512 b, int choices) { LANEWISE(a, b, u32, (i % 4 < 2 ? &x : &y)->u32[i / 4 * 4 + model_choice(choices, i)]).ps; }
MODEL __m512 _mm512_shuffle_f32x4(__m512 a, __m512 b, int choices) { LANEWISE(a, b, quarter, (i < 2 ? &x : &y)->quarter[model_choice(choices, i)]).ps; }
MODEL __m512i _mm512_shuffle_epi8(__m512i a, __m512i order) { LANEWISE(a, order, u8, y.i8[i] < 0 ? 0 : x.u8[i / 16 * 16 + y.u8[i] % 16]).si; }
MODEL __m512i _mm512_permutexvar_epi32(__m512i order, __m512i a) { LANEWISE(a, order, u32, x.u32[y.u32[i] % 16]).si; }
MODEL __m512i _mm512_permutexvar_epi16(__m512i order, __m512i a) { LANEWISE(a, order, u16, x.u16[y.u16[i] % 32]).si; }
MODEL __m512i _mm512_maskz_permutexvar_epi16(__mmask32 mask, __m512i order, __m512i a) { LANEWISE(a, order, u16, mask >> i & 1 ? x.u16[y.u16[i] % 32] : 0).si; }

/* Each index picks from the `count` elements of the first operand, and then those of the second. */
#define FROM_TWO(a, order, b, kind, count)                                                         \
    zmm at = ZMM(order);                                                                           \
    LANEWISE(a, b, kind, (at.kind[i] & (count) ? &y : &x)->kind[at.kind[i] % (count)])
MODEL __m512 _mm512_permutex2var_ps(__m512 a, __m512i order, __m512 b) { FROM_TWO(a, order, b, u32, 16).ps; }
MODEL __m512i _mm512_permutex2var_epi16(__m512i a, __m512i order, __m512i b) { FROM_TWO(a, order, b, u16, 32).si; }
MODEL __m512i _mm512_permutex2var_epi8(__m512i a, __m512i order, __m512i b) { FROM_TWO(a, order, b, u8, 64).si; }
// clang-format on
