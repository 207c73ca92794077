/* Copies rows of an operand as the words that the register tile takes. */
#include "formats/kernels/scale_groups.h"
#include "formats/kernels/transpose.h"
#include "formats/weights/codes.h"
#include "matmul/kernels/gemm.h"

enum {
    SIDE = SPAN_ELEMENTS /* of the squares that go through the matrix reader */
};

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

INLINE void copy_rows_as(const row_copy *copy, bool to_bf16, ht_dtype dtype, const fp8_table *table)
{
    ht_matrix from = *copy->from;
    int64_t bytes = ht_element_bytes(dtype), to_bytes = to_bf16 ? 2 : 4, pitch = copy->pitch;
    if (from.row_stride == from.columns * bytes && pitch == from.columns * to_bytes) {
        from.columns *= from.rows;
        from.rows = 1;
    }
    char *to = copy->to;
    if (to_bf16 && from.columns <= 2 * LANES) {
        for (int64_t row = 0; row < from.rows; row++) {
            u32v pairs[2];
            decode_to_bf16(pairs, from.data + row * from.row_stride, from.columns, dtype, table);
            store_bytes(to + row * pitch, pairs[0], 2 * (size_t)from.columns);
        }
        return;
    }
    for (int64_t row = 0; row < from.rows; row++, to += pitch, from.data += from.row_stride) {
        int64_t at = 0;
        for (; at + SPAN_ELEMENTS <= from.columns; at += SPAN_ELEMENTS)
            copy_span(to + at * to_bytes, from.data + at * bytes, SPAN_ELEMENTS, to_bf16, dtype,
                      table);
        if (at < from.columns)
            copy_span(to + at * to_bytes, from.data + at * bytes, from.columns - at, to_bf16, dtype,
                      table);
    }
}

INLINE void copy_rows_of_type(const void *state, ht_dtype dtype, const fp8_table *table)
{
    const row_copy *copy = state;
    if (!copy->to_bf16 && !WIDENS_BY_TABLE && ht_is_fp8(dtype))
        copy_rows_as(copy, false, dtype, table);
#ifdef HAS_BF16_DOT
    if (copy->to_bf16 && dtype != HT_F16)
        copy_rows_as(copy, true, dtype, table);
#endif
}

static __attribute__((noinline)) void copy_rows(void *to, int64_t pitch, bool to_bf16,
                                                const ht_matrix *from)
{
    with_constant_type(copy_rows_of_type, &(row_copy){to, pitch, to_bf16, from}, from->dtype);
}

/* Moves a square of unscaled codes into `space`. */
static void make_rows_dense(ht_matrix *square, float space[SIDE * SIDE])
{
    if (ht_is_fp8(square->dtype) && ht_has_dense_columns(square)) {
        ht_rows columns = {square->data, square->column_stride, square->dtype};
        HT_HERE(ht_transpose_kernels)
            .transpose(&(ht_rows){(char *)space, SIDE, square->dtype}, &columns, square->columns,
                       square->rows);
        *square = (ht_matrix){(char *)space,   square->dtype, square->rows,
                              square->columns, SIDE,          .column_stride = 1};
    } else {
        HT_HERE(ht_matrix_kernels).read(space, SIDE, square);
        *square = ht_f32_matrix(space, square->rows, square->columns, SIDE);
    }
}

static void read_bf16(void *to, int64_t pitch, const ht_matrix *from)
{
    if (ht_has_dense_rows(from)) {
        copy_rows(to, 2 * pitch, true, from);
        return;
    }
    if (from->dtype == HT_BF16 && ht_has_dense_columns(from)) {
        ht_rows columns = {from->data, from->column_stride, HT_BF16};
        HT_HERE(ht_transpose_kernels)
            .transpose(&(ht_rows){to, 2 * pitch, HT_BF16}, &columns, from->columns, from->rows);
        return;
    }
    float values[SIDE * SIDE];
    ht_matrix codes = without_scales(from);
    for (int64_t column = 0; column < from->columns; column += SIDE)
        for (int64_t row = 0; row < from->rows; row += SIDE) {
            ht_matrix part = ht_submatrix(&codes, row, ht_min(from->rows - row, SIDE), column,
                                          ht_min(from->columns - column, SIDE));
            make_rows_dense(&part, values);
            copy_rows((char *)to + 2 * (row * pitch + column), 2 * pitch, true, &part);
        }
}

INLINE void copy_loosely(char *to, int64_t pitch, const char *from, int64_t step, int64_t rows,
                         size_t bytes)
{
    for (; rows >= 4; rows -= 4, to += 4 * pitch, from += 4 * step)
        UNROLLED_FOR (i, 4)
            memcpy(to + i * pitch, from + i * step, bytes);
    for (int64_t i = 0; i < rows; i++)
        memcpy(to + i * pitch, from + i * step, bytes);
}

static void gather_runs(char *to, int64_t pitch, int64_t rows, const char *from, int64_t step,
                        const ht_runs *given)
{
    ht_runs runs = *given;
    for (int64_t run = 0; run < runs.count; run++, to += runs.bytes) {
        const char *first = from + runs.run_starts[run];
        if (runs.bytes <= VECTOR_BYTES / 2)
            copy_loosely(to, pitch, first, step, rows, VECTOR_BYTES / 2);
        else if (runs.bytes <= VECTOR_BYTES)
            copy_loosely(to, pitch, first, step, rows, VECTOR_BYTES);
        for (int64_t row = 0; runs.bytes > VECTOR_BYTES && row < rows; row++)
            for (int64_t at = 0; at < runs.bytes; at += VECTOR_BYTES)
                store(to + row * pitch + at, load(first + row * step + at));
    }
}

static void read_row_scales(float *to, const ht_matrix *from)
{
    read_segment_scales(to, 0, from);
}

const ht_words_kernels HT_HERE(ht_words_kernels) = {.copy_rows = copy_rows,
                                                    .read_bf16 = read_bf16,
                                                    .gather_runs = gather_runs,

                                                    .read_row_scales = read_row_scales};
