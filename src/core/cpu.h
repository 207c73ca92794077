/* What the processor and the operating system let this process run. */
#pragma once

typedef enum ht_feature {
    HT_CPU_AVX2 = 1 << 0,   /* with FMA, F16C and BMI2 */
    HT_CPU_AVX512 = 1 << 1, /* F, BW, DQ and VL */
    HT_CPU_AVX_VNNI = 1 << 2,
    HT_CPU_AVX512_VNNI = 1 << 3,
    HT_CPU_AVX512_BF16 = 1 << 4,
    HT_CPU_AVX512_VBMI = 1 << 5,
    HT_CPU_NEON_BF16 = 1 << 6,
} ht_feature;

typedef struct ht_cpu {
    unsigned features;
    unsigned slow; /* features that this maker's CPUs are faster without */
} ht_cpu;

ht_cpu ht_detect_cpu(void);
