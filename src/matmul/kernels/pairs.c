/* Rounds f32 operands to pairs of int16, in blocks that share a scale. */
#include "matmul/kernels/gemm.h"
#include "vector/span.h"

#include <math.h>

enum {
    PANEL = SPAN_ELEMENTS,
    DEPTH = HT_I16_BLOCK
};

/* The factor that brings a block's largest element within int16, and its 2-norm within 46,320,
 * so that even after rounding no sum of products leaves an int32. */
INLINE f32v i16_factor(f32v top, f32v squares, f32v *scale)
{
    f32v step = max(top * (1.0F / 32767), square_root(squares) * (1.0F / 46320));
    lanemask in_range = less(splat(0x1p-50F), top);
    *scale = blend(in_range, step, blend(equal(top, splat(0)), splat(0), splat(NAN)));
    *scale = blend(less(squares, splat(0x1p100F)), *scale, splat(NAN));
    return blend(less(splat(0), *scale), 1 / *scale, splat(0));
}

/* What is not finite becomes some integer, which its NaN scale then hides. */
INLINE u32v to_i16(f32v values, f32v factor)
{
    return (u32v)round_to_int(values * factor) & 0xFFFF;
}

static float quantize_run(uint32_t *to, const float *from, int64_t count)
{
    f32v top[2] = {0}, squares[2] = {0}, scale;
    for (int64_t at = 0; at < count; at += 2 * LANES)
        UNROLLED_FOR (i, 2) {
            f32v values = load(from + at + i * LANES);
            top[i] = max(top[i], absolute(values));
            squares[i] = fmadd(values, values, squares[i]);
        }
    f32v factor = i16_factor(splat(max_lanes(max(top[0], top[1]))),
                             splat(sum_lanes(squares[0] + squares[1])), &scale);
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        u32v codes[] = {to_i16(load(from + at), factor), to_i16(load(from + at + LANES), factor)};
        store(to + at / 2, (f32v)narrow_to_u16(codes));
    }
    return scale[0];
}

static bool quantize_rows(const ht_row_block *to, int64_t first, const ht_matrix *from)
{
    bool fits = true;
    for (int64_t row = 0; row < from->rows; row++) {
        float *values = (float *)(from->data + row * from->row_stride);
        for (int64_t at = from->columns; at % (2 * LANES) != 0; at++)
            values[at] = 0;
        for (int64_t at = 0; at < from->columns; at += DEPTH) {
            float scale = quantize_run(to->words + (first + row) * to->pitch + at / 2, values + at,
                                       ht_min(from->columns - at, DEPTH));
            to->scales[at / DEPTH * HT_BLOCK_ROWS + first + row] = scale;
            fits &= !isnan(scale);
        }
    }
    return fits;
}

static bool measure_panel(f32v *factors, float *scales, const float *from, int64_t steps)
{
    f32v top[SPAN_VECTORS] = {0}, squares[SPAN_VECTORS] = {0};
    for (int64_t step = 0; step < steps; step++)
        UNROLLED_FOR (i, SPAN_VECTORS) {
            f32v values = load(from + step * PANEL + i * LANES);
            top[i] = max(top[i], absolute(values));
            squares[i] = fmadd(values, values, squares[i]);
        }
    bool fits = true;
    UNROLLED_FOR (i, SPAN_VECTORS) {
        f32v scale;
        factors[i] = i16_factor(top[i], squares[i], &scale);
        store(scales + i * LANES, scale);
        fits &= !any(is_nan(scale));
    }
    return fits;
}

/* Only zero becomes zero. Packed weights have no other copy, and infinity times one must not be
 * NaN.
 */
INLINE u32v weight_to_i16(f32v values, f32v factor)
{
    u32v size = (u32v)max(absolute(values) * factor, splat(1));
    f32v steps = blend(equal(values, splat(0)), values, (f32v)(size | ((u32v)values & SIGN_BIT)));
    return (u32v)round_to_int(steps) & 0xFFFF;
}

static bool pair_panel(void *to, float *scales, const float *from, int64_t steps, ht_words kind)
{
    f32v factors[SPAN_VECTORS] = {0};
    bool fits = kind != HT_I16_PAIRS || measure_panel(factors, scales, from, steps);
    for (int64_t step = 0; step < steps; step += 2)
        UNROLLED_FOR (i, SPAN_VECTORS) {
            const float *values = from + step * PANEL + i * LANES;
            f32v low = load(values), high = step + 1 < steps ? load(values + PANEL) : splat(0);
            u32v pairs = kind == HT_I16_PAIRS ? weight_to_i16(low, factors[i]) |
                                                    weight_to_i16(high, factors[i]) << 16
                                              : (u32v)low >> 16 | ((u32v)high & 0xFFFF0000);
            store((float *)to + step / 2 * PANEL + i * LANES, (f32v)pairs);
        }
    return fits;
}

const ht_pairs_kernels HT_HERE(ht_pairs_kernels) = {.quantize_rows = quantize_rows,
                                                    .pair_panel = pair_panel};
