/* Asks the processor and the operating system which instructions may run. */
#include "core/cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <stdbool.h>

typedef struct {
    unsigned a, b, c, d;
} registers;

/* All zero for a leaf that the CPU lacks. */
static registers cpuid(unsigned leaf, unsigned subleaf)
{
    registers r = {0};
    __get_cpuid_count(leaf, subleaf, &r.a, &r.b, &r.c, &r.d);
    return r;
}

static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

/* The register files that the operating system saves across a task switch. */
static unsigned saved_state(void)
{
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static unsigned usable_features(void)
{
    enum {
        YMM_STATE = 0x06,
        ZMM_STATE = 0xE6,
        AVX_VNNI = 1 << 4,
        AVX512_BF16 = 1 << 5
    };
    registers basic = cpuid(1, 0), extended = cpuid(7, 0);
    registers newer = extended.a >= 1 ? cpuid(7, 1) : (registers){0};
    if (!has_all(basic.c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
        !has_all(extended.b, bit_AVX2 | bit_BMI2) || !has_all(saved_state(), YMM_STATE))
        return 0;

    unsigned features = HT_CPU_AVX2 | (newer.a & AVX_VNNI ? HT_CPU_AVX_VNNI : 0);
    if (!has_all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
        !has_all(saved_state(), ZMM_STATE))
        return features;
    return features | HT_CPU_AVX512 | (extended.c & bit_AVX512VNNI ? HT_CPU_AVX512_VNNI : 0) |
           (extended.c & bit_AVX512VBMI ? HT_CPU_AVX512_VBMI : 0) |
           (newer.a & AVX512_BF16 ? HT_CPU_AVX512_BF16 : 0);
}

/* Intel's vdpbf16ps does half the multiplications a cycle that its FMA does. AMD's does twice. */
ht_cpu ht_detect_cpu(void)
{
    bool intel = cpuid(0, 0).b == signature_INTEL_ebx;
    return (ht_cpu){usable_features(), intel ? HT_CPU_AVX512_BF16 : 0};
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static unsigned long maker(void)
{
    unsigned long id = 0;
    if (getauxval(AT_HWCAP) & HWCAP_CPUID) /* the kernel answers this read */
        __asm__ volatile("mrs %0, midr_el1" : "=r"(id));
    return id >> 24 & 0xFF;
}

/* Apple's bfdot does fewer multiplications a cycle than its fmla does. Arm's does twice as many. */
ht_cpu ht_detect_cpu(void)
{
    enum {
        BF16 = 1 << 14, /* HWCAP2_BF16, which older C libraries do not name */
        APPLE = 0x61
    };
    return (ht_cpu){getauxval(AT_HWCAP2) & BF16 ? HT_CPU_NEON_BF16 : 0,
                    maker() == APPLE ? HT_CPU_NEON_BF16 : 0};
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

ht_cpu ht_detect_cpu(void)
{
    int bf16 = 0;
    size_t size = sizeof bf16;
    sysctlbyname("hw.optional.arm.FEAT_BF16", &bf16, &size, NULL, 0);
    return (ht_cpu){bf16 ? HT_CPU_NEON_BF16 : 0, HT_CPU_NEON_BF16};
}

#else

ht_cpu ht_detect_cpu(void)
{
    return (ht_cpu){0};
}

#endif
