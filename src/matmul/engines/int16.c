/* Dots of int16 pairs, for convolution under `math="fast"`. Each HT_KC elements of a row are
 * rounded to nearest, with a scale of their own. */
#define DOT DOT_I16
#define IS_FAST FAST_I16_DOT
#include "matmul/engines/int16_runs.h"
#include "matmul/engines/microkernel.h"
#include "matmul/kernels/words.h"

/* Returns the scale. */
static float quantize_run(char *to, const char *from, int64_t count)
{
    f32v two[2], scale, factor = i16_factor(measure_row(from, count), INT16_MAX, &scale);
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        load_two(two, from, at, count);
        store(to + 2 * at, (f32v)round_neighbours(two[0] * factor, two[1] * factor));
    }
    return scale[0];
}

static void pack_x(const ht_packed_rows *to, const ht_matrix *x, void *staging)
{
    int64_t most = ht_has_dense_rows(x) ? HT_MR : STAGED_ROWS;
    for (int64_t first = 0; first < x->rows; first += most)
        for (int64_t at = 0; at < x->columns; at += HT_KC) {
            ht_matrix part = as_f32_rows(ht_submatrix(x, first, ht_min(x->rows - first, most), at,
                                                      ht_min(x->columns - at, HT_KC)),
                                         staging);
            for (int64_t i = 0, row = first; i < part.rows; i++, row++)
                to->scales[at / HT_KC * to->scale_pitch + row] =
                    quantize_run(to->words + row * to->stride + 2 * at,
                                 part.data + i * part.row_stride, part.columns);
        }
}

/* Only zero becomes zero: packed weights have no other copy, and infinity times one is not NaN. */
INLINE f32v weights_in_steps(f32v weights, f32v factor)
{
    u32v size = (u32v)max(absolute(weights) * factor, splat(1));
    return blend(equal(weights, splat(0)), weights, (f32v)(size | ((u32v)weights & SIGN_BIT)));
}

static bool pair_steps(const ht_panel_room *to, const float *from, int64_t steps)
{
    run_size sizes[SPAN_VECTORS];
    measure_panel(sizes, from, steps);
    f32v factors[SPAN_VECTORS], scale;
    bool fits = true;
    UNROLLED_FOR (i, SPAN_VECTORS) {
        factors[i] = i16_factor(sizes[i], INT16_MAX, &scale);
        store(to->scales + i * LANES, scale);
        fits &= !any(is_nan(scale));
    }
    for (int64_t step = 0; step < steps; step += 2)
        UNROLLED_FOR (i, SPAN_VECTORS) {
            const float *low = from + step * PANEL + i * LANES;
            f32v high = step + 1 < steps ? load(low + PANEL) : splat(0);
            store((float *)to->words + step / 2 * PANEL + i * LANES,
                  (f32v)round_pairs(weights_in_steps(load(low), factors[i]),
                                    weights_in_steps(high, factors[i])));
        }
    return fits;
}

static void pack_w(ht_panel *panel, const ht_panel_room *room, const ht_weight_matrix *w)
{
    const ht_panel_kernels *read = &HT_HERE(ht_panel_kernels);
    if (w->format == HT_I16_PAIRS) {
        *panel = (ht_panel){.words = (const uint32_t *)w->codes.data,
                            read->read_scales(room->scales, &w->codes)};
        return;
    }
    if (w->codes.rows < PANEL)
        memset(room->staging, 0, (size_t)w->codes.columns * PANEL * sizeof(float));
    read->read_values(&(ht_panel_room){room->staging, room->scales, .staging = room->staging}, w);
    pair_steps(room, room->staging, w->codes.columns);
    *panel = (ht_panel){.words = room->words, room->scales};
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
