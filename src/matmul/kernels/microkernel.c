#include "matmul/kernels/microkernel.h"

#include "vector/tile.h"

/* The sums of a tile as floats, with a lane for each column. */
typedef struct {
    f32v at[TALL_ROWS][STRIP_VECTORS];
    int rows, vectors;
} values;

/* One step, or up to a quad of them. */
INLINE void add_step(tile *sums, const char *const *x, int64_t at, const uint32_t *w,
                     tile_shape shape)
{
    u32v columns[STRIP_VECTORS];
    UNROLLED_FOR (i, shape.vectors)
        columns[i] = (u32v)in_register(load(w + i * LANES));
    UNROLLED_FOR (r, shape.rows) {
        uint32_t word;
        memcpy(&word, x[r] + 4 * at, sizeof word);
        UNROLLED_FOR (i, shape.vectors)
            add_dot(sums, shape.kind, r, i, word, columns[i]);
    }
}

INLINE void add_piece(tile *sums, strips *s, const char *const *x, const piece *p, tile_shape shape)
{

    const uint32_t *w = s->w + p->w;
    int64_t at = p->x;
    for (int64_t end = at + p->steps; at < end;) {
        int64_t stop = end;
        if (s->ahead.pace | s->rows_ahead.pace) {
            stop = ht_min(end, at + STEPS_PER_FETCH);
            prefetch_some(&s->ahead);
            prefetch_some(&s->rows_ahead);
        }
        do {
            add_step(sums, x, at, w, shape);
            w += PANEL;
        } while (++at < stop);
    }
}

/* The pieces that some rows use, joined where they can be. */
APART const piece *choose_pieces(const strips *s, int64_t row, int rows)
{
    uint64_t used = 0, breaks = s->gaps;
    for (int r = 0; r < rows; r++)
        used |= s->used[row + r];
    used = used >> s->first_run & UINT64_MAX >> (64 - s->piece_count);
    uint64_t firsts = used & (~(used << 1) | breaks), lasts = used & (~(used >> 1) | breaks >> 1);
    piece *to = s->chosen;
    for (; firsts; firsts &= firsts - 1, lasts &= lasts - 1, to++) {
        const piece *last = s->pieces + __builtin_ctzll(lasts);
        *to = s->pieces[__builtin_ctzll(firsts)];
        to->steps = (int16_t)(last->x + last->steps - to->x);
    }
    s->chosen->segment_end = (int16_t)(to - s->chosen);
    return s->chosen;
}

INLINE void find_rows(const char **x, const strips *s, int64_t row, int rows)
{
    if (s->row_starts) {
        UNROLLED_FOR (r, rows)
            x[r] = s->x + s->row_starts[row + r];
    } else {
        x[0] = s->x + row * s->x_stride;
        UNROLLED_FOR (r, rows - 1)
            x[r + 1] = x[r] + s->x_stride;
    }
}

INLINE void take_sums(values *v, const tile *sums, tile_shape shape)
{
    v->rows = shape.rows;
    v->vectors = shape.vectors;
    UNROLLED_FOR (r, shape.rows) {
        UNROLLED_FOR (i, shape.vectors)
            v->at[r][i] = tile_sum(sums, shape.kind, r, i);
    }
}

INLINE void scale_values(values *v, const float *w_scales, const float *x_scales)
{
    if (w_scales) {
        UNROLLED_FOR (r, v->rows)
            UNROLLED_FOR (i, v->vectors)
                v->at[r][i] *= load(w_scales + i * LANES);
    }
    if (x_scales) {
        UNROLLED_FOR (r, v->rows)
            UNROLLED_FOR (i, v->vectors)
                v->at[r][i] *= x_scales[r];
    }
}

INLINE void add_values(values *v, const float *from, int64_t pitch)
{
    UNROLLED_FOR (r, v->rows)
        UNROLLED_FOR (i, v->vectors)
            v->at[r][i] += load(from + r * pitch + i * LANES);
}

INLINE void store_values(float *to, const values *v)
{
    UNROLLED_FOR (r, v->rows)
        UNROLLED_FOR (i, v->vectors)
            store(to + r * PANEL + i * LANES, v->at[r][i]);
}

#ifdef HAS_MASKED_MOVES
/* The totals will not be finite unless all the values are. */
INLINE void add_to_totals(strip_result *result, const values *v)
{
    UNROLLED_FOR (i, v->vectors) {
        f32v total = load(result->totals + i * LANES);
        UNROLLED_FOR (r, v->rows / 2)
            total += v->at[2 * r][i] + v->at[2 * r + 1][i];
        store(result->totals + i * LANES, total);
    }
}

INLINE bool can_round_to_bf16(strip_result *result, const values *v)
{
#ifdef HAS_BF16_NARROWING
    if (result->flushes)
        return true;
    UNROLLED_FOR (r, v->rows / 2)
        UNROLLED_FOR (i, v->vectors)
            if (__builtin_expect(any_subnormal(v->at[2 * r][i], v->at[2 * r + 1][i]), false))
                return false;
#else
    add_to_totals(result, v);
#endif
    return true;
}

INLINE u32v round_to_bf16(f32v a, f32v b)
{
#ifdef HAS_BF16_NARROWING
    return narrow_to_bf16(a, b);
#else
    return narrow_high_halves(
        (u32v[]){(u32v)a + 0x7FFF + ((u32v)a >> 16 & 1), (u32v)b + 0x7FFF + ((u32v)b >> 16 & 1)});
#endif
}

INLINE void write_values(strip_result *result, int64_t row, const values *v, int64_t last_lanes,
                         ht_dtype dtype)
{
    int64_t stride = result->stride;
    char *to = result->to + row * stride;
    UNROLLED_FOR (r, v->rows) {
        const f32v *at = v->at[r];
        UNROLLED_FOR (i, v->vectors) {
            size_t lanes = i == v->vectors - 1 ? (size_t)last_lanes : LANES;
            if (dtype == HT_F32) {
                store_bytes(to + i * VECTOR_BYTES, (u32v)at[i], 4 * lanes);
            } else if (dtype == HT_F16) {
                store_half(to + i * VECTOR_BYTES / 2, narrow_to_f16(at[i]), 2 * lanes);
            } else if (i % 2 == 1) {
                store_bytes(to + (i - 1) * VECTOR_BYTES / 2, round_to_bf16(at[i - 1], at[i]),
                            2 * (LANES + lanes));
            } else if (i == v->vectors - 1) {
                store_half(to + i * VECTOR_BYTES / 2, round_to_bf16(at[i], at[i]), 2 * lanes);
            }
        }
        to += stride;
    }
}

/* Those of the next panel. */
INLINE void fetch_next_results(const strip_result *result, int64_t row, int rows)
{
    int64_t bytes = result->dtype == HT_F32 ? 4 * PANEL : 2 * PANEL;
    for (int64_t at = bytes; at < 2 * bytes; at += HT_CACHE_LINE)
        UNROLLED_FOR (r, rows)
            ht_prefetch(result->to, (row + r) * result->stride + at);
}

INLINE void finish_values(strips *s, int64_t row, values *v, dot_kind kind)
{
    strip_result *result = &s->result;
    int64_t last_lanes = s->columns - (v->vectors - 1) * LANES;
    if (v->vectors == SPAN_VECTORS && result->is_far)
        fetch_next_results(result, row, v->rows);
    if (kind == DOT_BF16 && result->checks)
        add_to_totals(result, v);
    if (result->bias) {
        f32v bias[STRIP_VECTORS];
        UNROLLED_FOR (i, v->vectors)
            bias[i] = load_first(result->bias + i * LANES, i < v->vectors - 1 ? LANES : last_lanes);
        add_values(v, (const float *)bias, 0);
    }
    if (result->relu) {
        UNROLLED_FOR (r, v->rows)
            UNROLLED_FOR (i, v->vectors)
                v->at[r][i] = max(splat(0), v->at[r][i]);
    }
    if (result->dtype == HT_F32)
        write_values(result, row, v, last_lanes, HT_F32);
    else if (result->dtype == HT_F16)
        write_values(result, row, v, last_lanes, HT_F16);
    else if (can_round_to_bf16(result, v))
        write_values(result, row, v, last_lanes, HT_BF16);
    else
        result->in_doubt = true;
}
#endif

INLINE void multiply_strip(strips *s, int64_t row, tile_shape shape)
{
    static const float zeros[PANEL];
    bool has_segments = shape.kind == DOT_BF16;
    const piece *pieces = s->used ? choose_pieces(s, row, shape.rows) : s->pieces;
    ht_range taken = {0, pieces->segment_end};
    const char *x[TALL_ROWS];
    find_rows(x, s, row, shape.rows);
    const float *earlier = s->accumulate ? s->sums + row * PANEL : NULL, *w_scales = s->w_scales;
    values v;
    for (;; w_scales += PANEL) {
        tile sums;
        clear_tile(&sums, shape);
        for (; taken.first < taken.end; taken.first++)
            add_piece(&sums, s, x, pieces + taken.first, shape);
        take_sums(&v, &sums, shape);
        if (shape.kind != DOT_I16 && s->row_starts)
            add_values(&v, zeros,
                       0); /* a run of zeros would have made an underflow's -0 positive */
        if (shape.kind != DOT_F32)
            scale_values(&v, w_scales, s->x_scales ? s->x_scales + row : NULL);
        if (earlier)
            add_values(&v, earlier, PANEL);
        if (!has_segments || s->used || taken.end == s->piece_count)
            break;
        store_values(s->totals, &v);
        earlier = s->totals;
        taken.end = s->pieces[taken.end].segment_end;
    }
#ifdef HAS_MASKED_MOVES
    if (shape.rows >= HT_STRIP_ROWS && s->result.to) {
        finish_values(s, row, &v, shape.kind);
        return;
    }
#endif
    store_values(s->sums + row * PANEL, &v);
}

INLINE void multiply_strips(strips *s, dot_kind kind, int vectors)
{
    if (vectors > STRIP_VECTORS || (kind == DOT_I16 && !FAST_I16_DOT) ||
        (kind == DOT_BF16 && !HAS_BF16_PAIRS))
        return;
    int64_t row = 0, rows = s->rows;
    for (; strip_height(vectors) == TALL_ROWS && suits_strip(rows - row, TALL_ROWS);
         row += TALL_ROWS)
        multiply_strip(s, row, (tile_shape){kind, TALL_ROWS, vectors});
    for (; suits_strip(rows - row, HT_STRIP_ROWS); row += HT_STRIP_ROWS)
        multiply_strip(s, row, (tile_shape){kind, HT_STRIP_ROWS, vectors});
    for (; suits_strip(rows - row, 4); row += 4)
        multiply_strip(s, row, (tile_shape){kind, 4, vectors});
    if (rows - row == 5)
        multiply_strip(s, row, (tile_shape){kind, 5, vectors});
    else if (row < rows)
        multiply_strip(s, row, (tile_shape){kind, HT_LEAST_STRIP_ROWS, vectors});
}

/* Apart, as gcc allocates registers badly in a function of many loops. */
// clang-format off
static void f32_strips_1(strips *s) { multiply_strips(s, DOT_F32, 1); }
static void f32_strips_2(strips *s) { multiply_strips(s, DOT_F32, 2); }
static void f32_strips_3(strips *s) { multiply_strips(s, DOT_F32, 3); }
static void f32_strips_4(strips *s) { multiply_strips(s, DOT_F32, 4); }
static void i16_strips_1(strips *s) { multiply_strips(s, DOT_I16, 1); }
static void i16_strips_2(strips *s) { multiply_strips(s, DOT_I16, 2); }
static void i16_strips_3(strips *s) { multiply_strips(s, DOT_I16, 3); }
static void i16_strips_4(strips *s) { multiply_strips(s, DOT_I16, 4); }
static void bf16_strips_1(strips *s) { multiply_strips(s, DOT_BF16, 1); }
static void bf16_strips_2(strips *s) { multiply_strips(s, DOT_BF16, 2); }
static void bf16_strips_3(strips *s) { multiply_strips(s, DOT_BF16, 3); }
static void bf16_strips_4(strips *s) { multiply_strips(s, DOT_BF16, 4); }
// clang-format on

const strip_kernels HT_HERE(ht_strip_kernels) = {
    .plain = {[HT_F32_WORDS] = {f32_strips_1, f32_strips_2, f32_strips_3, f32_strips_4},
              [HT_I16_PAIRS] = {i16_strips_1, i16_strips_2, i16_strips_3, i16_strips_4},
              [HT_BF16_PAIRS] = {bf16_strips_1, bf16_strips_2, bf16_strips_3, bf16_strips_4}}};
