/* Turns a panel of weights, of any type, strides and scales, into the register tile's words. */
#include "kernels/product.h"
#include "kernels/vector/segments.h"
#include "kernels/vector/weights.h"

enum {
    PANEL = SPAN_ELEMENTS,
    DEPTH = HT_I16_BLOCK
};

typedef struct {
    float words[(DEPTH + 1) * PANEL];
    float staged[(DEPTH + 1) * PANEL];
    float scales[(DEPTH / HT_FINEST_PAIR_SEGMENT + 1) * PANEL];
} panel_scratch;
_Static_assert(sizeof(panel_scratch) <= HT_PANEL_SCRATCH_BYTES, "the scratch is too small");

static void read_f32(float *to, int64_t pitch, const ht_matrix *from)
{
    HT_HERE(ht_matrix_kernels).read(to, pitch, from);
}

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

INLINE void load_transposed(f32v square[LANES], const char *from, int64_t stride, int64_t rows)
{
    UNROLLED_FOR (i, LANES)
        square[i] = i < rows ? load(from + i * stride) : splat(0);
    transpose(square);
}

/* From at most LANES rows of words, padded to whole squares, to the lanes of a panel's steps. */
static void transpose_words(float *to, const char *from, int64_t stride, int64_t rows,
                            int64_t steps)
{
    for (int64_t step = 0; step < steps; step += LANES) {
        f32v square[LANES];
        load_transposed(square, from + 4 * step, stride, rows);
        UNROLLED_FOR (i, LANES)
            store(to + (step + i) * PANEL, square[i]);
    }
}

#ifdef HAS_BYTE_LOOKUP
/* For whole spans of FP8, which are transposed four codes at a time and only then decoded. */
INLINE void transpose_quads(float *to, const ht_matrix *w, ht_dtype dtype)
{
    fp8_table table;
    fill_fp8_table(&table, w->dtype);
    const char *from = w->data;
    /* In each quarter, the first halves of the words come before the second. */
    i32v lane = lane_numbers(), start = (lane >> 2) * 16 + (lane & 1) * 8 + (lane & 2);
    u8v halves_apart = (u8v)(start * 0x01010101 + 0x05040100);
    for (int64_t first = 0, stride = w->row_stride, columns = w->columns; first < PANEL;
         first += LANES)
        for (int64_t column = 0; column < columns; column += SPAN_ELEMENTS) {
            f32v square[LANES];
            load_transposed(square, from + first * stride + column, stride, LANES);
            UNROLLED_FOR (i, LANES) {
                u32v pairs[2];
                look_up_fp8(pairs,
                            (u32v)look_up_bytes((const uint8_t *)(f32v[]){square[i], square[i]},
                                                halves_apart),
                            &table, dtype);
                UNROLLED_FOR (j, 2)
                    store(to + (column / 2 + 2 * i + j) * PANEL + first, (f32v)pairs[j]);
            }
        }
}
#endif

/* For dense rows, which are first decoded along their length. */
static void transpose_panel(panel_scratch *space, const ht_matrix *w, bool to_bf16)
{
#ifdef HAS_BYTE_LOOKUP
    if (to_bf16 && ht_is_fp8(w->dtype) && w->rows == PANEL && w->columns % SPAN_ELEMENTS == 0) {
        if (ht_formats[w->dtype].has_negative_zero)
            transpose_quads(space->words, w, HT_E4M3FN);
        else
            transpose_quads(space->words, w, HT_E4M3FNUZ);
        return;
    }
#endif
    int64_t steps = to_bf16 ? ht_ceil_div(w->columns, 2) : w->columns;
    int64_t bytes = w->columns * (to_bf16 ? 2 : 4), pitch = ht_round_up(bytes, VECTOR_BYTES);
    bool ready = w->dtype == (to_bf16 ? HT_BF16 : HT_F32) && bytes == pitch;
    for (int64_t first = 0; first < w->rows; first += LANES) {
        ht_matrix rows = ht_matrix_rows(w, first, ht_min(w->rows - first, LANES));
        if (!ready) {
            for (int64_t row = 1; bytes < pitch && row <= rows.rows; row++)
                store((char *)space->staged + row * pitch - VECTOR_BYTES, splat(0));
            HT_HERE(ht_words_kernels).copy_rows(space->staged, pitch, to_bf16, &rows);
        }
        transpose_words(space->words + first, ready ? rows.data : (char *)space->staged,
                        ready ? rows.row_stride : pitch, rows.rows, steps);
    }
}

typedef struct {
    float *to;
    const ht_matrix *w;
} panel_copy;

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
INLINE void interleave_panel(const void *state, ht_dtype dtype)
{
    const panel_copy *copy = state;
    if (dtype != HT_BF16 && !ht_is_fp8(dtype))
        return;
    fp8_table table;
    if (ht_is_fp8(dtype))
        fill_fp8_table(&table, copy->w->dtype);
    if (copy->w->rows == PANEL)
        interleave_steps(copy->to, copy->w, PANEL, dtype, &table);
    else
        interleave_steps(copy->to, copy->w, copy->w->rows, dtype, &table);
}

/* A panel's codes as f32 words, without its scales. */
static void decode_panel(panel_scratch *space, const ht_panel *from)
{
    ht_matrix codes = without_scales(&from->w), steps = ht_transposed(&codes);
    bool fp8 = ht_is_fp8(codes.dtype);
    if (from->kind != HT_F32_WORDS)
        unpair_panel(space->words, from);
    else if (fp8 && ht_has_dense_rows(&steps))
        HT_HERE(ht_words_kernels).copy_rows(space->words, 4 * PANEL, false, &steps);
    else if (fp8 && ht_has_dense_rows(&codes))
        transpose_panel(space, &codes, false);
    else
        read_f32(space->words, PANEL, &steps);
}

static void scale_panel(float *words, const ht_matrix *w)
{
    ht_matrix in_place = ht_transposed(w);
    in_place.data = (char *)words;
    in_place.dtype = HT_F32;
    in_place.row_stride = 4 * PANEL;
    in_place.column_stride = 4;
    read_f32(words, PANEL, &in_place);
}

static const uint32_t *read_panel(void *scratch, const float **scales, const ht_panel *from,
                                  ht_words kind)
{
    panel_scratch *space = scratch;
    const ht_matrix *w = &from->w;
    bool keeps_scales = w->scales.data && kind != HT_F32_WORDS &&
                        (kind == HT_BF16_PAIRS || from->kind == HT_I16_PAIRS);
    if (keeps_scales && w->rows < PANEL)
        memset(space->scales, 0, sizeof space->scales);
    if (keeps_scales)
        read_segment_scales(space->scales, PANEL, w);
    *scales = keeps_scales || kind == HT_I16_PAIRS ? space->scales : NULL;

    bool plain_words = from->is_packed && w->dtype == HT_F32 && !w->scales.data;
    if (from->kind == kind && (kind != HT_F32_WORDS || plain_words))
        return (const uint32_t *)w->data;

    if (HAS_BF16_PAIRS && kind == HT_BF16_PAIRS && w->row_stride == ht_element_bytes(w->dtype)) {
        with_constant_type(interleave_panel, &(panel_copy){space->words, w}, w->dtype);
        return (const uint32_t *)space->words;
    }
    if (w->rows < PANEL)
        memset(space->words, 0, (size_t)w->columns * PANEL * sizeof(float));
    if (kind == HT_BF16_PAIRS && w->column_stride == ht_element_bytes(w->dtype)) {
        transpose_panel(space, w, true);
        return (const uint32_t *)space->words;
    }
    decode_panel(space, from);
    if (w->scales.data && !keeps_scales)
        scale_panel(space->words, w);
    if (kind != HT_F32_WORDS)
        HT_HERE(ht_pairs_kernels)
            .pair_panel(space->words, space->scales, space->words, w->columns, kind);
    return (const uint32_t *)space->words;
}

const ht_panel_kernels HT_HERE(ht_panel_kernels) = {.read_panel = read_panel};
