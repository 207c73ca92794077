/* Integer arithmetic and type sizes, for every layer. */
#pragma once

#include <halftile/tensor.h>

enum {
    HT_CACHE_LINE = 64
};

#define HT_LAST_VALUE_TYPE HT_E5M2FNUZ

static inline int64_t ht_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t ht_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t ht_clamp(int64_t value, int64_t low, int64_t high)
{
    return ht_min(ht_max(value, low), high);
}

static inline int64_t ht_abs(int64_t value)
{
    return value < 0 ? -value : value;
}

/* For a count of at least 0. */
static inline int64_t ht_ceil_div(int64_t count, int64_t step)
{
    return count / step + (count % step != 0);
}

static inline int64_t ht_round_up(int64_t count, int64_t step)
{
    return ht_ceil_div(count, step) * step;
}

/* The size of the fewest parts that have at most `most` each, if they are as equal as can be. */
static inline int64_t ht_even_share(int64_t count, int64_t most)
{
    return ht_ceil_div(count, ht_ceil_div(count, most));
}

typedef struct ht_range {
    int64_t first, end;
} ht_range;

static inline int64_t ht_length(ht_range range)
{
    return range.end - range.first;
}

/* Up to `most` from `first` on, but not past `end`. */
static inline ht_range ht_range_from(int64_t first, int64_t most, int64_t end)
{
    return (ht_range){first, first + ht_min(end - first, most)};
}

static inline size_t ht_larger(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* For a valid type. */
static inline int64_t ht_element_bytes(ht_dtype dtype)
{
    if (dtype == HT_F32 || dtype == HT_I32)
        return 4;
    if (dtype == HT_F16 || dtype == HT_BF16)
        return 2;
    return dtype == HT_I64 ? 8 : 1;
}

static inline bool ht_is_fp8(ht_dtype dtype)
{
    return dtype >= HT_E4M3FN && dtype <= HT_LAST_VALUE_TYPE;
}

static inline bool ht_is_exact_in_bf16(ht_dtype dtype)
{
    return dtype == HT_BF16 || ht_is_fp8(dtype);
}

/* Products of such codes can leave f32's range either way, so their scales are applied first. */
static inline bool ht_has_f32_range(ht_dtype dtype)
{
    return dtype == HT_F32 || dtype == HT_BF16;
}

static inline bool ht_allows_int16(ht_math math)
{
    return math == HT_MATH_FAST || math == HT_MATH_INT8;
}

/* Asks for the line that lies `distance` bytes on, which need not exist. */
static inline void ht_prefetch(const void *base, int64_t distance)
{
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)distance));
}

/* Lays arrays out in scratch memory, each on a cache line. With no `base` it only measures, so one
 * function can both size a layout and place it. */
typedef struct ht_arena {
    char *base;
    size_t used; /* SIZE_MAX once the sum has overflowed */
} ht_arena;

static inline void *ht_take(ht_arena *arena, int64_t count, size_t element_bytes)
{
    size_t start = arena->used, bytes;
    if (__builtin_mul_overflow(count, element_bytes, &bytes) || bytes > SIZE_MAX / 4 ||
        start > SIZE_MAX / 4)
        arena->used = SIZE_MAX;
    else
        arena->used += (size_t)ht_round_up((int64_t)bytes, HT_CACHE_LINE);
    return arena->base ? arena->base + start : NULL;
}
