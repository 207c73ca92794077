/* Loops that run at the machine's limits, on the calling thread. Python times them. */
#include <halftile/base.h>

/* bench_<arithmetic>_<instruction set> does `steps` rounds of independent multiply-adds, and gives
 * their count. The caller checks that the CPU has the instructions. */
#define PEAK(name, features, vector, per_lane, step)                                               \
    HT_API int64_t bench_##name(int64_t steps);                                                    \
    features int64_t bench_##name(int64_t steps)                                                   \
    {                                                                                              \
        vector sums[CHAINS(vector)] = {0}, x = {0};                                                \
        for (int64_t i = 0; i < steps; i++) {                                                      \
            _Pragma("GCC unroll 24") for (int chain = 0; chain < CHAINS(vector); chain++)          \
            {                                                                                      \
                vector sum = sums[chain];                                                          \
                HIDE(x);                                                                           \
                sum = (vector)(step);                                                              \
                HIDE(sum);                                                                         \
                sums[chain] = sum;                                                                 \
            }                                                                                      \
        }                                                                                          \
        return steps * CHAINS(vector) * (int64_t)(sizeof(vector) / 4) * (per_lane);                \
    }

/* Three quarters of the registers, which hides the latency. */
#define CHAINS(vector) (sizeof(vector) == 64 ? 24 : 12)

typedef float f32x4 __attribute__((vector_size(16)));

#ifdef __x86_64__
#include <immintrin.h>

#define HIDE(value) __asm__ volatile("" : "+v"(value))
#define WITH(features) __attribute__((target(features)))

PEAK(f32_portable, , f32x4, 1, sum + x * x)
PEAK(f32_avx2, WITH("avx2,fma"), __m256, 1, _mm256_fmadd_ps(x, x, sum))
PEAK(f32_avx512, WITH("avx512f"), __m512, 1, _mm512_fmadd_ps(x, x, sum))
typedef int32_t i32x8 __attribute__((vector_size(32)));
typedef int32_t i32x16 __attribute__((vector_size(64)));
PEAK(int16_avx2, WITH("avx2"), i32x8, 2, sum + (i32x8)_mm256_madd_epi16((__m256i)x, (__m256i)x))
PEAK(int16_avx_vnni, WITH("avxvnni"), i32x8, 2,
     _mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x))
PEAK(int16_avx512, WITH("avx512bw"), i32x16, 2,
     sum + (i32x16)_mm512_madd_epi16((__m512i)x, (__m512i)x))
PEAK(int16_avx512_vnni, WITH("avx512vnni"), i32x16, 2,
     _mm512_dpwssd_epi32((__m512i)sum, (__m512i)x, (__m512i)x))
/* Without VNNI the sums stay in 16 bits, as they can for a while with 4-bit weights. */
typedef uint16_t u16x16 __attribute__((vector_size(32)));
typedef uint16_t u16x32 __attribute__((vector_size(64)));
PEAK(int8_avx2, WITH("avx2"), u16x16, 4, sum + (u16x16)_mm256_maddubs_epi16((__m256i)x, (__m256i)x))
PEAK(int8_avx_vnni, WITH("avxvnni"), i32x8, 4,
     _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x))
PEAK(int8_avx512, WITH("avx512bw"), u16x32, 4,
     sum + (u16x32)_mm512_maddubs_epi16((__m512i)x, (__m512i)x))
PEAK(int8_avx512_vnni, WITH("avx512vnni"), i32x16, 4,
     _mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)x))
PEAK(bf16_avx512_bf16, WITH("avx512bf16"), __m512, 2,
     _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x))

#elif defined(__aarch64__)
#include <arm_neon.h>

#define HIDE(value) __asm__ volatile("" : "+w"(value))

PEAK(f32_portable, , f32x4, 1, vfmaq_f32(sum, x, x))

#else
#define HIDE(value) __asm__ volatile("" : "+m"(value))

PEAK(f32_portable, , f32x4, 1, sum + x * x)
#endif

/* A buffer, of which each step of the plain loop takes `width` cache lines. */
typedef struct stream {
    char *data;
    int64_t width;
} stream;

#define LINE 64

/* Reads the sources and writes the result, side by side, with next to no arithmetic. The vector
 * must fit a register: gcc keeps a wider one on the stack, which is slower than memory itself. */
#define WALK(name, features, bytes)                                                                \
    features static uint64_t name(const stream *sources, int count, const stream *result,          \
                                  int64_t begin, int64_t end)                                      \
    {                                                                                              \
        typedef uint64_t vector __attribute__((vector_size(bytes), aligned(1), may_alias));        \
        vector mix = {0};                                                                          \
        for (int64_t step = begin; step < end; step++) {                                           \
            for (const stream *source = sources; source < sources + count; source++) {             \
                const vector *in = (vector *)(source->data + step * source->width * LINE);         \
                for (int64_t i = 0; i < source->width * (LINE / (bytes)); i++)                     \
                    mix ^= in[i];                                                                  \
            }                                                                                      \
            vector *out = (vector *)(result->data + step * result->width * LINE);                  \
            for (int64_t i = 0, n = result->width * (LINE / (bytes)); i < n; i++)                  \
                out[i] = mix;                                                                      \
        }                                                                                          \
        uint64_t total = 0;                                                                        \
        for (int i = 0; i < (bytes) / 8; i++)                                                      \
            total ^= mix[i];                                                                       \
        return total;                                                                              \
    }

WALK(walk_portable, , 16)
#ifdef __x86_64__
WALK(walk_avx2, WITH("avx2"), 32)
WALK(walk_avx512, WITH("avx512f"), 64)
#endif

HT_API uint64_t bench_plain_loop(const stream *sources, int count, const stream *result,
                                 int64_t begin, int64_t end, int64_t repeats);

uint64_t bench_plain_loop(const stream *sources, int count, const stream *result, int64_t begin,
                          int64_t end, int64_t repeats)
{
    __typeof__(walk_portable) *walk = walk_portable;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        walk = __builtin_cpu_supports("avx512f") ? walk_avx512 : walk_avx2;
#endif
    uint64_t total = 0;
    for (int64_t i = 0; i < repeats; i++)
        total += walk(sources, count, result, begin, end);
    return total;
}
