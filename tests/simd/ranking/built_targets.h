/* In place of the build's own list, so that the test is the same in every build. */
#define HT_EACH_TARGET(X, argument)                                                                \
    X(portable, portable, 0, argument)                                                             \
    X(avx2, avx2, HT_CPU_AVX2, argument)                                                           \
    X(vnni, vnni, HT_CPU_AVX2 | HT_CPU_AVX512_VNNI, argument)                                      \
    X(bf16, bf16, HT_CPU_AVX2 | HT_CPU_AVX512_BF16, argument)
