/* Dots of int16 pairs, for `math="fast"`. Each HT_KC elements of a row are rounded with a scale of
 * their own. Those that are not finite, or whose squares leave f32's range, get a NaN scale, which
 * marks their sums for recomputing. */
#define DOT DOT_I16
#define IS_FAST FAST_I16_DOT
#include "matmul/engines/microkernel.h"
#include "matmul/kernels/words.h"

enum {
    STAGED_ROWS = 48,
    STAGED_PITCH = HT_KC + LANES
};
_Static_assert(STAGED_ROWS *STAGED_PITCH * 4 <= HT_STAGING_BYTES, "the staging is too small");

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

INLINE void load_two(f32v two[2], const char *row, int64_t at, int64_t count)
{
    UNROLLED_FOR (i, 2)
        two[i] = count - at >= 2 * LANES
                     ? load(row + 4 * at + i * VECTOR_BYTES)
                     : (f32v)load_bytes(row + 4 * at + i * VECTOR_BYTES,
                                        4 * piece_of(count, at + i * LANES, LANES));
}

/* Returns the scale. What is not finite becomes some integer, which a NaN scale then hides. */
static float quantize_run(char *to, const char *from, int64_t count)
{
    f32v top[2] = {0}, squares[2] = {0}, two[2], scale;
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        load_two(two, from, at, count);
        UNROLLED_FOR (i, 2) {
            top[i] = max(top[i], absolute(two[i]));
            squares[i] = fmadd(two[i], two[i], squares[i]);
        }
    }
    f32v factor = i16_factor(splat(max_lanes(max(top[0], top[1]))),
                             splat(sum_lanes(squares[0] + squares[1])), &scale);
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        u32v codes[2];
        load_two(two, from, at, count);
        UNROLLED_FOR (i, 2)
            codes[i] = (u32v)round_to_int(two[i] * factor) & 0xFFFF;
        store(to + 2 * at, (f32v)narrow_to_u16(codes));
    }
    return scale[0];
}

static void pack_x(const ht_packed_rows *to, const ht_matrix *x, void *staging)
{
    bool is_f32 = x->dtype == HT_F32 && !x->scales.data && ht_has_dense_rows(x);
    int64_t most = ht_has_dense_rows(x) ? HT_MR : STAGED_ROWS; /* transposing needs more */
    for (int64_t first = 0; first < x->rows; first += most)
        for (int64_t at = 0; at < x->columns; at += HT_KC) {
            ht_matrix part = ht_submatrix(x, first, ht_min(x->rows - first, most), at,
                                          ht_min(x->columns - at, HT_KC));
            if (!is_f32) {
                HT_HERE(ht_matrix_kernels).read(staging, STAGED_PITCH, &part);
                part = ht_f32_matrix(staging, part.rows, part.columns, STAGED_PITCH);
            }
            for (int64_t i = 0, row = first; i < part.rows; i++, row++)
                to->scales[at / HT_KC * to->scale_pitch + row] =
                    quantize_run(to->words + row * to->stride + 2 * at,
                                 part.data + i * part.row_stride, part.columns);
        }
}

static bool measure_panel(f32v *factors, float *scales, const float *from, int64_t steps)
{
    f32v top[SPAN_VECTORS] = {0}, squares[SPAN_VECTORS] = {0};
    for (int64_t step = 0; step < steps; step++)
        UNROLLED_FOR (i, SPAN_VECTORS) {
            f32v weights = load(from + step * PANEL + i * LANES);
            top[i] = max(top[i], absolute(weights));
            squares[i] = fmadd(weights, weights, squares[i]);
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

/* Only zero becomes zero: packed weights have no other copy, and infinity times one is not NaN. */
INLINE u32v weights_to_i16(f32v weights, f32v factor)
{
    u32v size = (u32v)max(absolute(weights) * factor, splat(1));
    f32v steps =
        blend(equal(weights, splat(0)), weights, (f32v)(size | ((u32v)weights & SIGN_BIT)));
    return (u32v)round_to_int(steps) & 0xFFFF;
}

static bool pair_steps(const ht_panel_room *to, const float *from, int64_t steps)
{
    f32v factors[SPAN_VECTORS];
    bool fits = measure_panel(factors, to->scales, from, steps);
    for (int64_t step = 0; step < steps; step += 2)
        UNROLLED_FOR (i, SPAN_VECTORS) {
            const float *low = from + step * PANEL + i * LANES;
            f32v high = step + 1 < steps ? load(low + PANEL) : splat(0);
            store((float *)to->words + step / 2 * PANEL + i * LANES,
                  (f32v)(weights_to_i16(load(low), factors[i]) | weights_to_i16(high, factors[i])
                                                                     << 16));
        }
    return fits;
}

static void pack_w(ht_panel *panel, const ht_panel_room *room, const ht_weight_matrix *w)
{
    const ht_panel_kernels *read = &HT_HERE(ht_panel_kernels);
    if (w->format == HT_I16_PAIRS) {
        *panel =
            (ht_panel){(const uint32_t *)w->codes.data, read->read_scales(room->scales, &w->codes)};
        return;
    }
    if (w->codes.rows < PANEL)
        memset(room->staging, 0, (size_t)w->codes.columns * PANEL * sizeof(float));
    read->read_values(&(ht_panel_room){room->staging, room->scales, room->staging}, w);
    pair_steps(room, room->staging, w->codes.columns);
    *panel = (ht_panel){room->words, room->scales};
}

const ht_engine HT_DOT_HERE(ht_i16_engine) = {.route = "gemm int16",
                                              .words = HT_I16_PAIRS,
                                              .is_fast = IS_FAST,
                                              .nr = NR,
                                              .panel_width = PANEL,
                                              .kc = HT_KC,
                                              .short_kc = HT_KC,
                                              .long_kc = HT_KC,
                                              .pack_x = pack_x,
                                              .pack_w = pack_w,
                                              .pair_steps = pair_steps,
                                              .multiply = multiply_tiles};
