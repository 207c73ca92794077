/* What the processor and the operating system let this process run. */
#ifndef HT_CORE_CPU_H
#define HT_CORE_CPU_H

typedef enum ht_feature {
    HT_CPU_AVX2 = 1 << 0,   /* with FMA, F16C and BMI2 */
    HT_CPU_AVX512 = 1 << 1, /* F, BW, DQ and VL */
    HT_CPU_AVX_VNNI = 1 << 2,
    HT_CPU_AVX512_VNNI = 1 << 3,
    HT_CPU_AVX512_BF16 = 1 << 4,
    HT_CPU_AVX512_VBMI = 1 << 5,
} ht_feature;

unsigned ht_cpu_features(void);

#endif
