/* Most 256-bit instructions do what the first half of their 512-bit form does. */

// clang-format off
MODEL __m512 whole_ps(__m256 a) { return (zmm){.half_ps = {a}}.ps; }
MODEL __m512i whole_si(__m256i a) { return (zmm){.half = {a}}.si; }
MODEL __m256 half_ps(__m512 a) { return ZMM(a).half_ps[0]; }
MODEL __m256i half_si(__m512i a) { return ZMM(a).half[0]; }

MODEL __m256 _mm256_fmadd_ps(__m256 a, __m256 b, __m256 c) { return half_ps(_mm512_fmadd_ps(whole_ps(a), whole_ps(b), whole_ps(c))); }
MODEL __m256 _mm256_min_ps(__m256 a, __m256 b) { return half_ps(_mm512_min_ps(whole_ps(a), whole_ps(b))); }
MODEL __m256 _mm256_max_ps(__m256 a, __m256 b) { return half_ps(_mm512_max_ps(whole_ps(a), whole_ps(b))); }
MODEL __m256 _mm256_sqrt_ps(__m256 a) { return half_ps(_mm512_sqrt_ps(whole_ps(a))); }
MODEL __m256 _mm256_round_ps(__m256 a, int rounding) { return half_ps(_mm512_roundscale_ps(whole_ps(a), rounding)); }
MODEL __m256i _mm256_min_epi32(__m256i a, __m256i b) { return half_si(_mm512_min_epi32(whole_si(a), whole_si(b))); }
MODEL __m256i _mm256_max_epi32(__m256i a, __m256i b) { return half_si(_mm512_max_epi32(whole_si(a), whole_si(b))); }
MODEL __m256i _mm256_madd_epi16(__m256i a, __m256i b) { return half_si(_mm512_madd_epi16(whole_si(a), whole_si(b))); }
MODEL __m256i _mm256_maddubs_epi16(__m256i a, __m256i b) { return half_si(_mm512_maddubs_epi16(whole_si(a), whole_si(b))); }
MODEL __m256i _mm256_dpbusd_avx_epi32(__m256i sum, __m256i a, __m256i b) { return half_si(_mm512_dpbusd_epi32(whole_si(sum), whole_si(a), whole_si(b))); }
MODEL __m256i _mm256_dpwssd_avx_epi32(__m256i sum, __m256i a, __m256i b) { return half_si(_mm512_dpwssd_epi32(whole_si(sum), whole_si(a), whole_si(b))); }

MODEL __m256 _mm256_cvtph_ps(__m128i a) { return half_ps(_mm512_cvtph_ps(_mm256_zextsi128_si256(a))); }
MODEL __m128i _mm256_cvtps_ph(__m256 a, int rounding) { return _mm256_castsi256_si128(_mm512_cvtps_ph(whole_ps(a), rounding)); }
MODEL __m256i _mm256_cvtps_epi32(__m256 a) { return half_si(_mm512_cvtps_epi32(whole_ps(a))); }
MODEL __m256i _mm256_cvtepi8_epi32(__m128i a) { return half_si(_mm512_cvtepi8_epi32(a)); }
MODEL __m256i _mm256_cvtepu8_epi32(__m128i a) { return half_si(_mm512_cvtepu8_epi32(a)); }
MODEL __m256i _mm256_cvtepi8_epi16(__m128i a) { return half_si(_mm512_cvtepi8_epi16(_mm256_zextsi128_si256(a))); }
MODEL __m256i _mm256_packs_epi32(__m256i a, __m256i b) { return half_si(_mm512_packs_epi32(whole_si(a), whole_si(b))); }
MODEL __m256i _mm256_packus_epi32(__m256i a, __m256i b) { return half_si(_mm512_packus_epi32(whole_si(a), whole_si(b))); }
MODEL __m256i _mm256_packs_epi16(__m256i a, __m256i b) { return half_si(_mm512_packs_epi16(whole_si(a), whole_si(b))); }
MODEL __m256i _mm256_packus_epi16(__m256i a, __m256i b) { return half_si(_mm512_packus_epi16(whole_si(a), whole_si(b))); }

MODEL __m256 _mm256_unpacklo_ps(__m256 a, __m256 b) { return half_ps(_mm512_unpacklo_ps(whole_ps(a), whole_ps(b))); }
MODEL __m256 _mm256_unpackhi_ps(__m256 a, __m256 b) { return half_ps(_mm512_unpackhi_ps(whole_ps(a), whole_ps(b))); }
MODEL __m256 _mm256_shuffle_ps(__m256 a, __m256 b, int choices) { return half_ps(_mm512_shuffle_ps(whole_ps(a), whole_ps(b), choices)); }
MODEL __m256i _mm256_shuffle_epi8(__m256i a, __m256i order) { return half_si(_mm512_shuffle_epi8(whole_si(a), whole_si(order))); }

/* The rest have no such form. */
MODEL __m256 _mm256_cmp_ps(__m256 a, __m256 b, int predicate) { LANEWISE(whole_ps(a), whole_ps(b), i32, -model_compare(x.f32[i], y.f32[i], predicate)).half_ps[0]; }
MODEL __m256i _mm256_min_epu8(__m256i a, __m256i b) { LANEWISE(whole_si(a), whole_si(b), u8, x.u8[i] < y.u8[i] ? x.u8[i] : y.u8[i]).half[0]; }
MODEL int _mm256_movemask_ps(__m256 a) { MASK_WHERE(whole_ps(a), (__m512i){0}, 8, x.i32[i] < 0); }
MODEL int _mm256_movemask_epi8(__m256i a) { MASK_WHERE(whole_si(a), (__m512i){0}, 32, x.i8[i] < 0); }
MODEL __m256 _mm256_blendv_ps(__m256 a, __m256 b, __m256 signs) { return half_ps(_mm512_mask_blend_ps(_mm256_movemask_ps(signs), whole_ps(a), whole_ps(b))); }
MODEL __m256i _mm256_permutevar8x32_epi32(__m256i a, __m256i order) { LANEWISE(whole_si(a), whole_si(order), u32, x.u32[y.u32[i] % 8]).half[0]; }
// clang-format on

MODEL __m256i _mm256_permute4x64_epi64(__m256i a, int choices)
{
    __m256i result = {0};
    EACH_BELOW (i, 4)
        result[i] = a[model_choice(choices, i)];
    return result;
}

MODEL __m256 _mm256_permute2f128_ps(__m256 a, __m256 b, int choices)
{
    model_expect(choices & 0x88, 0);
    zmm both = {.half_ps = {a, b}};
    return (__m256)_mm256_set_m128i(both.quarter[choices >> 4 & 3], both.quarter[choices & 3]);
}
