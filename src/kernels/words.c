/* Turns the operands of a product into the words that the register tile takes. */
#include "kernels/flip.h"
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

/* Rows of dense elements, to f32 or to bf16. */
typedef struct {
    char *to;
    int64_t pitch; /* in bytes */
    bool to_bf16;
    const ht_matrix *from;
} row_copy;

INLINE void copy_span(char *to, const char *from, int64_t count, bool to_bf16, ht_dtype dtype,
                      const fp8_table *table)
{
    if (to_bf16) {
        u32v pairs[2];
        decode_to_bf16(pairs, from, count, dtype, table);
        UNROLLED_FOR (i, 2)
            store_bytes(to + i * VECTOR_BYTES, pairs[i],
                        2 * piece_of(count, 2 * i * LANES, 2 * LANES));
        return;
    }
    f32v values[SPAN_VECTORS];
    decode_weights(values, SPAN_VECTORS, from, count, dtype, table);
    UNROLLED_FOR (i, SPAN_VECTORS)
        store_bytes(to + i * VECTOR_BYTES, (u32v)(values[i] * fp8_shortfall(dtype)),
                    4 * piece_of(count, i * LANES, LANES));
}

INLINE void copy_rows_as(const row_copy *copy, bool to_bf16, ht_dtype dtype)
{
    fp8_table table;
    if (ht_is_fp8(dtype))
        fill_fp8_table(&table, copy->from->dtype);
    ht_matrix from = *copy->from;
    int64_t bytes = ht_element_bytes(dtype), to_bytes = to_bf16 ? 2 : 4, pitch = copy->pitch;
    if (from.row_stride == from.columns * bytes && pitch == from.columns * to_bytes) {
        from.columns *= from.rows;
        from.rows = 1;
    }
    char *to = copy->to;
    for (int64_t row = 0; row < from.rows; row++, to += pitch, from.data += from.row_stride) {
        int64_t at = 0;
        for (; at + SPAN_ELEMENTS <= from.columns; at += SPAN_ELEMENTS)
            copy_span(to + at * to_bytes, from.data + at * bytes, SPAN_ELEMENTS, to_bf16, dtype,
                      &table);
        if (at < from.columns)
            copy_span(to + at * to_bytes, from.data + at * bytes, from.columns - at, to_bf16, dtype,
                      &table);
    }
}

INLINE void copy_rows_of_type(const void *state, ht_dtype dtype)
{
    const row_copy *copy = state;
    if (!copy->to_bf16 && ht_is_fp8(dtype))
        copy_rows_as(copy, false, dtype);
#ifdef HAS_BF16_DOT
    if (copy->to_bf16 && dtype != HT_F16)
        copy_rows_as(copy, true, dtype);
#endif
}

static __attribute__((noinline)) void copy_rows(row_copy copy)
{
    with_constant_type(copy_rows_of_type, &copy, copy.from->dtype);
}

static void read_bf16(void *to, int64_t pitch, const ht_matrix *from)
{
    if (ht_has_dense_rows(from)) {
        copy_rows((row_copy){to, 2 * pitch, true, from});
        return;
    }
    if (from->dtype == HT_BF16 && ht_has_dense_columns(from)) {
        ht_rows columns = {from->data, from->column_stride, HT_BF16};
        HT_HERE(ht_flip_kernels)
            .flip(&(ht_rows){to, 2 * pitch, HT_BF16}, &columns, from->columns, from->rows);
        return;
    }
    float values[PANEL * PANEL];
    ht_matrix codes = without_scales(from);
    for (int64_t column = 0; column < from->columns; column += PANEL)
        for (int64_t row = 0; row < from->rows; row += PANEL) {
            ht_matrix part = ht_submatrix(&codes, row, ht_min(from->rows - row, PANEL), column,
                                          ht_min(from->columns - column, PANEL));
            read_f32(values, PANEL, &part);
            part = ht_f32_matrix(values, part.rows, part.columns, PANEL);
            copy_rows((row_copy){(char *)to + 2 * (row * pitch + column), 2 * pitch, true, &part});
        }
}

static void gather_runs(char *to, int64_t pitch, int64_t count, const char *const *sources,
                        int64_t runs, int64_t bytes, int64_t step)
{
    for (int64_t run = 0; run < runs; run++, to += bytes) {
        const char *from = sources[run];
        if (bytes <= VECTOR_BYTES / 2) {
            for (int64_t row = 0; row < count; row++)
                memcpy(to + row * pitch, from + row * step, VECTOR_BYTES / 2);
            continue;
        }
        for (int64_t row = 0; row < count; row++)
            for (int64_t at = 0; at < bytes; at += VECTOR_BYTES)
                store(to + row * pitch + at, load(from + row * step + at));
    }
}

static void read_row_scales(float *to, const ht_matrix *from)
{
    read_segment_scales(to, 0, from);
}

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
INLINE void transpose_quads(float *to, const ht_matrix *w, bool has_negative_zero)
{
    fp8_table table;
    fill_fp8_table(&table, w->dtype);
    const char *from = w->data;
    i32v quads = 4 * lane_numbers();
    for (int64_t first = 0, stride = w->row_stride, columns = w->columns; first < PANEL;
         first += LANES)
        for (int64_t column = 0; column < columns; column += SPAN_ELEMENTS) {
            f32v square[LANES];
            load_transposed(square, from + first * stride + column, stride, LANES);
            UNROLLED_FOR (i, LANES) {
                bf16_bytes bytes = look_up_fp8((u8v)square[i], &table, has_negative_zero);
                UNROLLED_FOR (j, 2)
                    store(to + (column / 2 + 2 * i + j) * PANEL + first,
                          (f32v)pair_bf16(&bytes, quads + 2 * j, quads + 2 * j + 1));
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
            transpose_quads(space->words, w, true);
        else
            transpose_quads(space->words, w, false);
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
            copy_rows((row_copy){(char *)space->staged, pitch, to_bf16, &rows});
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
        copy_rows((row_copy){(char *)space->words, 4 * PANEL, false, &steps});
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
        pair_panel(space->words, space->scales, space->words, w->columns, kind);
    return (const uint32_t *)space->words;
}

const ht_words_kernels HT_HERE(ht_words_kernels) = {.read_bf16 = read_bf16,
                                                    .gather_runs = gather_runs,
                                                    .read_row_scales = read_row_scales,
                                                    .quantize_rows = quantize_rows,
                                                    .pair_panel = pair_panel,
                                                    .read_panel = read_panel};
