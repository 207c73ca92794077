/* Dots of bf16 pairs, for codes that a bf16 holds exactly. Products are exact and sums are f32.
 * Scales are applied to the sums. */
#include "formats/kernels/strips.h"
#include "formats/weights/codes.h"

#define DOT DOT_BF16
#define IS_FAST HAS_BF16_PAIRS
#include "matmul/engines/microkernel.h"
#include "matmul/kernels/words.h"
#include "vector/lanes.h"

static void pack_x(const ht_packed_rows *to, const ht_matrix *x, void *staging)
{
    (void)staging;
    HT_HERE(ht_words_kernels).read_bf16(to->words, to->stride / 2, x);
    for (int64_t row = 0; x->columns % 2 != 0 && row < x->rows; row++)
        memset(to->words + row * to->stride + 2 * x->columns, 0, 2);
    if (to->scales)
        HT_HERE(ht_words_kernels).read_row_scales(to->scales, x);
}

static bool pair_steps(const ht_panel_room *to, const float *from, int64_t steps)
{
    for (int64_t step = 0; step < steps; step += 2)
        UNROLLED_FOR (i, SPAN_VECTORS) {
            const float *low = from + step * PANEL + i * LANES;
            u32v high = step + 1 < steps ? (u32v)load(low + PANEL) & 0xFFFF0000 : splat_bits(0);
            store((float *)to->words + step / 2 * PANEL + i * LANES,
                  (f32v)((u32v)load(low) >> 16 | high));
        }
    return true;
}

/* A code less its zero has at most eight bits, as a bf16 has. */
static void pack_low_bit(ht_panel *panel, const ht_panel_room *room, const ht_weight_matrix *w)
{
    float *codes = room->staging;
    if (w->codes.rows < PANEL) {
        memset(codes, 0, (size_t)w->codes.columns * PANEL * sizeof *codes);
        memset(room->scales, 0, HT_MOST_SCALE_GROUPS * PANEL * sizeof *room->scales);
    }
    _Static_assert(HT_KC * PANEL * sizeof *codes + HT_STRIP_SCRATCH_BYTES <= HT_STAGING_BYTES,
                   "the staging is too small");
    HT_HERE(ht_strip_kernels)
        .read_codes(codes, room->scales, PANEL, &w->low_bit, codes + HT_KC * PANEL);
    pair_steps(room, codes, w->codes.columns);
    bool has_mins = ht_has_flag(w->low_bit.all->format, HT_HAS_MINS);
    *panel = (ht_panel){room->words, room->scales,
                        has_mins ? room->scales + HT_PART_RUNS * PANEL : NULL};
}

static void pack_w(ht_panel *panel, const ht_panel_room *room, const ht_weight_matrix *w)
{
    if (w->format == HT_LOW_BIT_CODES) {
        pack_low_bit(panel, room, w);
        return;
    }
    const ht_panel_kernels *read = &HT_HERE(ht_panel_kernels);
    *panel = (ht_panel){.words = (const uint32_t *)w->codes.data,
                        read->read_scales(room->scales, &w->codes)};
    if (w->format == HT_BF16_PAIRS)
        return;
    panel->words = room->words;
    if (!read->read_codes(room, w, true))
        pair_steps(room, room->staging, w->codes.columns);
}

/* By the same dot as the codes meet, so that a subnormal is flushed for both. Weights with mins are
 * taken a part at a time, so each piece is a run. */
INLINE void sum_runs(float *to, const char *row, const ht_piece *runs)
{
    /* For Arm, gcc 12 would make a constant by an f16 instruction that the target lacks. */
    static const volatile uint32_t two_ones = 0x3F803F80;
    const f32v ones = (f32v)splat_bits(two_ones);
    f32v sums[HT_PART_RUNS + LANES] = {0};
    UNROLLED_FOR (run, HT_PART_RUNS)
        UNROLLED_FOR (i, HT_RUN / 2 / LANES)
            sums[run] =
                add_products(sums[run], load(row + 4 * runs[run].x + i * VECTOR_BYTES), ones, true);
    UNROLLED_FOR (i, ht_ceil_div(HT_PART_RUNS, LANES))
        store(to + i * LANES, sum_each(sums + i * LANES));
}

/* A min's share of a product is that times the sum of its run of x. The tiles then add to these. */
static void take_mins(ht_tiles *t)
{
    for (int64_t row = 0; row < t->rows; row++) {
        float x[HT_PART_RUNS + LANES], *to = t->sums + row * PANEL;
        sum_runs(x, t->x + row * t->x_stride, t->pieces);
        f32v x_scale = splat(t->x_scales ? -t->x_scales[row] : -1);
        UNROLLED_FOR (i, SPAN_VECTORS) {
            f32v sum = {0};
            UNROLLED_FOR (run, HT_PART_RUNS)
                sum = fmadd(splat(x[run]), load(t->w.mins + run * PANEL + i * LANES), sum);
            store(to + i * LANES,
                  fmadd(sum, x_scale, t->accumulates ? load(to + i * LANES) : splat(0)));
        }
    }
}

/* Each column's largest scale, or 1. Returns whether any scale of a sum is above 1. */
static bool find_gains(f32v gains[SPAN_VECTORS], const ht_tiles *t)
{
    f32v top = splat(1);
    UNROLLED_FOR (i, SPAN_VECTORS)
        gains[i] = splat(1);
    const float *scales = t->w.scales;
    for (int64_t piece = 0; scales && piece < t->piece_count; piece = t->pieces[piece].group_end) {
        UNROLLED_FOR (i, SPAN_VECTORS) {
            gains[i] = max(absolute(load(scales + i * LANES)), gains[i]);
            top = max(gains[i], top);
        }
        scales += PANEL;
    }
    for (int64_t row = 0; t->x_scales && row < t->rows; row += LANES)
        top = max(absolute(load_first(t->x_scales + row, ht_min(t->rows - row, LANES))), top);
    return any(less(splat(1), top));
}

/* The dot flushes subnormals, which a large scale would have made normal. Sums that are small
 * enough to miss them are marked for recomputing. */
static int64_t multiply_scaled(ht_tiles *t)
{
    f32v gains[SPAN_VECTORS];
    if (!(t->w.scales || t->x_scales) || !find_gains(gains, t))
        return multiply_tiles(t);
    t->out.data = NULL;
    multiply_tiles(t);
    for (int64_t row = 0; row < t->rows; row++) {
        f32v x_gain = max(absolute(splat(t->x_scales ? t->x_scales[row] : 1)), splat(1));
        for (int64_t i = 0; i * LANES < t->columns; i++) {
            float *sums = t->sums + row * PANEL + i * LANES;
            f32v gain = x_gain * gains[i], sum = load(sums);
            f32v least = blend(less(splat(1), gain), gain * 0x1p-80F, splat(0));
            store(sums, blend(less(absolute(sum), least), splat(NAN), sum));
        }
    }
    return 0;
}

static int64_t multiply(ht_tiles *t)
{
    if (!t->w.mins)
        return multiply_scaled(t);
    bool accumulates = t->accumulates;
    take_mins(t);
    t->accumulates = true;
    int64_t finished = multiply_scaled(t);
    t->accumulates = accumulates;
    return finished;
}

const ht_engine HT_HERE(ht_bf16_engine) = {.route = "gemm bf16",
                                           .words = HT_BF16_PAIRS,
                                           .is_fast = IS_FAST,
                                           .nr = NR,
                                           .panel_width = PANEL,
                                           .kc = HT_KC,
                                           .short_kc = 2 * CLOSE_STEPS,
                                           .long_kc = 4 * HT_KC,
                                           .pack_x = pack_x,
                                           .pack_w = pack_w,
                                           .pair_steps = pair_steps,
                                           .multiply = multiply};
