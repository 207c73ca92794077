/* Turns a panel of weights, of any type, strides and scales, into the register tile's words. */
#include "formats/kernels/scale_groups.h"
#include "formats/weights/codes.h"
#include "matmul/kernels/gemm.h"

enum {
    PANEL = SPAN_ELEMENTS,
    DEPTH = HT_I16_BLOCK,
    MOST_SEGMENTS = DEPTH / HT_FINEST_PAIR_SEGMENT + 1
};

typedef struct {
    float words[(DEPTH + 1) * PANEL];
    float staged[LANES * (DEPTH + LANES)];
    float scales[MOST_SEGMENTS * PANEL];
} panel_scratch;
_Static_assert(sizeof(panel_scratch) <= HT_PANEL_WORDS_BYTES, "the scratch is too small");

static void unpair_panel(float *to, const ht_panel *from)
{
    for (int64_t at = 0; at < ht_ceil_div(from->w.columns, 2) * PANEL; at += LANES) {
        u32v pairs = (u32v)load(from->w.data + 4 * at),
             halves[] = {pairs << 16, pairs & 0xFFFF0000};
        UNROLLED_FOR (i, 2)
            store(to + at + (at / PANEL + i) * PANEL,
                  from->kind == HT_I16_PAIRS ? to_float((i32v)halves[i] >> 16) : (f32v)halves[i]);
    }
}

typedef struct {
    float *to;
    const ht_matrix *w;
    bool to_pairs;
} panel_copy;

/* Stores a vector of bf16 pairs as one step, or as two of f32. */
INLINE void store_pairs(float *to, u32v pairs, bool to_pairs)
{
    store(to, (f32v)(to_pairs ? pairs : pairs << 16));
    if (!to_pairs)
        store(to + PANEL, (f32v)(pairs & 0xFFFF0000));
}

/* Stores the steps in a vector that has a word of codes from each row. */
INLINE void store_steps(float *to, f32v words, bool to_pairs, ht_dtype dtype,
                        const fp8_table *table)
{
#ifdef HAS_BYTE_LOOKUP
    if (ht_is_fp8(dtype)) {
        /* In each quarter, the first halves of the words come before the second. */
        i32v lane = lane_numbers(), start = (lane >> 2) * 16 + (lane & 1) * 8 + (lane & 2);
        u8v apart = look_up_bytes((const uint8_t *)(f32v[]){words, words},
                                  (u8v)(start * 0x01010101 + 0x05040100));
        u32v pairs[2];
        look_up_fp8(pairs, (u32v)apart, table, dtype);
        UNROLLED_FOR (i, 2)
            store_pairs(to + (i * PANEL << !to_pairs), pairs[i], to_pairs);
        return;
    }
#endif
    (void)table;
    if (dtype == HT_BF16)
        store_pairs(to, (u32v)words, to_pairs);
    else
        store(to, words);
}

/* f16 is decoded before it is transposed, and the other types after. */
INLINE int square_columns(ht_dtype dtype)
{
    return dtype == HT_F16 ? LANES : VECTOR_BYTES / (int)ht_element_bytes(dtype);
}

INLINE void load_square(f32v square[LANES], const char *from, int64_t stride, int64_t rows,
                        int64_t columns, ht_dtype dtype)
{
    UNROLLED_FOR (i, LANES) {
        u32v codes = load_bytes(from + ht_min(i, rows - 1) * stride,
                                (size_t)(columns * ht_element_bytes(dtype)));
        square[i] = dtype == HT_F16 ? widen_f16(codes) : (f32v)codes;
    }
}

/* From dense rows, in whole squares. The last row fills the lanes that are left. */
INLINE void transpose_rows_as(const void *state, ht_dtype dtype, const fp8_table *table)
{
    const panel_copy *copy = state;
    if (ht_is_fp8(dtype) && !WIDENS_BY_TABLE)
        return;
    ht_matrix w = *copy->w;
    int shift = HAS_BF16_PAIRS && copy->to_pairs && dtype != HT_F16 && dtype != HT_F32;
    int64_t width = square_columns(dtype), word_pitch = (width / LANES >> shift) * PANEL;
    for (int64_t first = 0; first < w.rows; first += LANES)
        for (int64_t column = 0; column < w.columns; column += width) {
            const char *from = w.data + first * w.row_stride + column * ht_element_bytes(dtype);
            float *to = copy->to + (column >> shift) * PANEL + first;
            f32v square[LANES];
            if (w.rows - first >= LANES && w.columns - column >= width)
                load_square(square, from, w.row_stride, LANES, width, dtype);
            else
                load_square(square, from, w.row_stride, w.rows - first,
                            ht_min(w.columns - column, width), dtype);
            transpose(square);
            UNROLLED_FOR (i, LANES) {
                if (i % 4 == 0 && column + i * (width / LANES) >= w.columns)
                    break;
                store_steps(to + i * word_pitch, square[i], shift, dtype, table);
            }
        }
}

static __attribute__((noinline)) void transpose_rows(panel_copy copy)
{
    with_constant_type(transpose_rows_as, &copy, copy.w->dtype);
}

/* FP8 that has no table is first decoded along its rows. */
static void transpose_panel(panel_scratch *space, const ht_matrix *w, bool to_pairs)
{
    if (WIDENS_BY_TABLE || !ht_is_fp8(w->dtype)) {
        transpose_rows((panel_copy){space->words, w, to_pairs});
        return;
    }
    for (int64_t first = 0; first < w->rows; first += LANES) {
        ht_matrix rows = ht_matrix_rows(w, first, ht_min(w->rows - first, LANES));
        ht_matrix staged = ht_f32_matrix(space->staged, rows.rows, rows.columns, DEPTH + LANES);
        staged.dtype = to_pairs ? HT_BF16 : HT_F32;
        HT_HERE(ht_words_kernels).copy_rows(space->staged, staged.row_stride, to_pairs, &rows);
        transpose_rows((panel_copy){space->words + first, &staged, to_pairs});
    }
}

INLINE void interleave_steps(float *to, const ht_matrix *w, int64_t count, ht_dtype dtype,
                             const fp8_table *table)
{
    static const char zeros[2 * PANEL] = {0};
    const char *from = w->data;
    for (int64_t left = w->columns, stride = w->column_stride; left > 0; left -= 2, to += PANEL) {
        f32v pairs[SPAN_VECTORS];
        interleave_to_bf16((u32v *)pairs, SPAN_VECTORS, from, left > 1 ? from + stride : zeros,
                           count, dtype, table);
        store_floats(to, pairs, FULL_SPAN);
        from += left > 2 ? 2 * stride : 0;
    }
}

/* For dense columns, to bf16 pairs. */
INLINE void interleave_panel(const void *state, ht_dtype dtype, const fp8_table *table)
{
    const panel_copy *copy = state;
    if (dtype != HT_BF16 && !ht_is_fp8(dtype))
        return;
    if (copy->w->rows == PANEL)
        interleave_steps(copy->to, copy->w, PANEL, dtype, table);
    else
        interleave_steps(copy->to, copy->w, copy->w->rows, dtype, table);
}

/* Steps of f32 words, whose values are still to be multiplied by `shortfall` and their scales. */
INLINE void store_step(float *to, const f32v *values, int vectors, float shortfall,
                       const float *scales)
{
    UNROLLED_FOR (i, vectors) {
        f32v value = values[i] * shortfall;
        store(to + i * LANES, scales ? value * load(scales + i * LANES) : value);
    }
}

/* Steps whose elements are dense, and their scales: NULL, or [segment][PANEL]. */
typedef struct {
    float *to;
    const ht_matrix *w;
    const float *scales;
} step_copy;

INLINE void decode_steps_of(const step_copy *copy, int vectors, int64_t count, ht_dtype dtype,
                            const fp8_table *table)
{
    const ht_matrix *w = copy->w;
    ht_scale_axis along = copy->scales ? w->scales.columns : (ht_scale_axis){0};
    const char *from = w->data;
    float *to = copy->to;
    for (int64_t segment = 0, step = 0, stride = w->column_stride; step < w->columns; segment++) {
        const float *scales = copy->scales ? copy->scales + segment * PANEL : NULL;
        for (int64_t end = ht_elements_before(along, segment + 1, w->columns); step < end; step++) {
            f32v values[SPAN_VECTORS];
            decode_weights(values, vectors, from + step * stride, count, dtype, table);
            store_step(to + step * PANEL, values, vectors,
                       ht_is_fp8(dtype) ? fp8_shortfall(dtype) : 1, scales);
        }
    }
}

INLINE void decode_steps_as(const void *state, ht_dtype dtype, const fp8_table *table)
{
    const step_copy *copy = state;
    if (copy->w->rows == PANEL)
        decode_steps_of(copy, SPAN_VECTORS, PANEL, dtype, table);
    else if (copy->w->rows > PANEL / 2)
        decode_steps_of(copy, SPAN_VECTORS, copy->w->rows, dtype, table);
    else
        decode_steps_of(copy, SPAN_VECTORS / 2, copy->w->rows, dtype, table);
}

static __attribute__((noinline)) void decode_steps(step_copy copy)
{
    with_constant_type(decode_steps_as, &copy, copy.w->dtype);
}

/* The words as a matrix that has w's scales. */
static ht_matrix words_of(float *words, const ht_matrix *w)
{
    ht_matrix in_place = *w;
    in_place.data = (char *)words;
    in_place.dtype = HT_F32;
    in_place.row_stride = 4;
    in_place.column_stride = 4 * PANEL;
    return in_place;
}

/* A panel as f32 words, times `scales` if it is not NULL. */
static void decode_panel(panel_scratch *space, const ht_panel *from, const float *scales)
{
    const ht_matrix *w = &from->w;
    int64_t bytes = ht_element_bytes(w->dtype);
    if (from->kind == HT_F32_WORDS && w->row_stride == bytes) {
        decode_steps((step_copy){space->words, w, scales});
        return;
    }
    if (from->kind != HT_F32_WORDS) {
        unpair_panel(space->words, from);
    } else if (w->column_stride == bytes) {
        transpose_panel(space, w, false);
    } else {
        ht_matrix codes = without_scales(w), steps = ht_transposed(&codes);
        memset(space->words, 0, (size_t)w->columns * PANEL * sizeof(float));
        HT_HERE(ht_matrix_kernels).read(space->words, PANEL, &steps);
    }
    if (scales) {
        ht_matrix words = words_of(space->words, w);
        decode_steps((step_copy){space->words, &words, scales});
    }
}

/* For scales too fine to list. */
static void scale_panel(float *words, const ht_matrix *w)
{
    ht_matrix in_place = words_of(words, w), steps = ht_transposed(&in_place);
    HT_HERE(ht_matrix_kernels).read(words, PANEL, &steps);
}

static const float *list_scales(panel_scratch *space, const ht_matrix *w)
{
    int64_t segments = w->scales.data ? ht_scales_used(w->scales.columns, w->columns) : 0;
    if (segments == 0 || segments > MOST_SEGMENTS)
        return NULL;
    if (w->rows < PANEL)
        memset(space->scales, 0, (size_t)segments * PANEL * sizeof(float));
    read_segment_scales(space->scales, PANEL, w);
    return space->scales;
}

static const uint32_t *read_panel(void *scratch, const float **scales, const ht_panel *from,
                                  ht_words kind)
{
    panel_scratch *space = scratch;
    const ht_matrix *w = &from->w;
    bool plain_words = from->is_packed && w->dtype == HT_F32 && !w->scales.data;
    bool keeps_scales = kind == HT_BF16_PAIRS || (kind == HT_I16_PAIRS && from->kind == kind);
    const float *listed = list_scales(space, w);
    *scales = keeps_scales ? listed : NULL;
    if (from->kind == kind && (kind != HT_F32_WORDS || plain_words))
        return (const uint32_t *)w->data;

    int64_t bytes = ht_element_bytes(w->dtype);
    if (HAS_BF16_PAIRS && kind == HT_BF16_PAIRS && w->row_stride == bytes) {
        with_constant_type(interleave_panel, &(panel_copy){space->words, w, true}, w->dtype);
    } else if (HAS_BF16_PAIRS && kind == HT_BF16_PAIRS && w->column_stride == bytes) {
        transpose_panel(space, w, true);
    } else {
        if (kind != HT_F32_WORDS && w->rows < PANEL)
            memset(space->words, 0, (size_t)w->columns * PANEL * sizeof(float));
        decode_panel(space, from, keeps_scales ? NULL : listed);
        if (w->scales.data && !listed)
            scale_panel(space->words, w);
        if (kind != HT_F32_WORDS)
            HT_HERE(ht_pairs_kernels)
                .pair_panel(space->words, space->scales, space->words, w->columns, kind);
        *scales = kind == HT_I16_PAIRS ? space->scales : *scales;
    }
    return (const uint32_t *)space->words;
}

const ht_panel_kernels HT_HERE(ht_panel_kernels) = {.read_panel = read_panel};
