/* Copies rows of an operand as words. */
#include "matmul/kernels/words.h"

#include "formats/kernels/scale_groups.h"
#include "formats/kernels/transpose.h"
#include "formats/weights/codes.h"

enum {
    SIDE = SPAN_ELEMENTS /* of the squares that go through the matrix reader */
};

typedef struct {
    char *to;
    int64_t pitch; /* in bytes */
    bool to_bf16;
    const ht_matrix *from;
    ht_weight_format format;
} row_copy;

INLINE void copy_span(char *to, code_run run, bool to_bf16, code_reader *reader)
{
    f32v values[SPAN_VECTORS];
    load_codes(values, run, to_bf16 ? AS_BF16 : AS_F32, reader);
    UNROLLED_FOR (i, run.vectors >> to_bf16)
        store_bytes(to + i * VECTOR_BYTES,
                    (u32v)(to_bf16 ? values[i] : values[i] * shortfall_of(run.format)),
                    piece_of(run.count * (to_bf16 ? 2 : 4), i * VECTOR_BYTES, VECTOR_BYTES));
}

INLINE void copy_rows_as(const row_copy *copy, bool to_bf16, ht_weight_format format)
{
    ht_matrix from = *copy->from;
    int64_t bytes = to_bf16 ? 2 : 4, pitch = copy->pitch;
    if (from.row_stride == ht_code_bytes(format, from.columns) && pitch == from.columns * bytes) {
        from.columns *= from.rows;
        from.rows = 1;
    }
    code_reader reader;
    start_reader(&reader, format, copy->format);
    char *all = copy->to;
    for (int64_t row = 0; row < from.rows; row++) {
        code_run run = {format, SPAN_VECTORS, SPAN_ELEMENTS,
                        .at = from.data + row * from.row_stride};
        char *to = all + row * pitch;
        int64_t left = from.columns;
        for (; left >= SPAN_ELEMENTS; left -= SPAN_ELEMENTS, to += SPAN_ELEMENTS * bytes) {
            copy_span(to, run, to_bf16, &reader);
            run.at += ht_code_bytes(format, SPAN_ELEMENTS);
        }
        if (left > SPAN_ELEMENTS / 2)
            copy_span(to, (code_run){format, SPAN_VECTORS, left, .at = run.at}, to_bf16, &reader);
        else if (left > 0)
            copy_span(to, (code_run){format, SPAN_VECTORS / 2, left, .at = run.at}, to_bf16,
                      &reader);
    }
}

INLINE void copy_codes(void *state, ht_weight_format format)
{
    const row_copy *copy = state;
    if (!(ht_weight_formats[format].axes & HT_ALONG_K))
        return;
    if (!copy->to_bf16 && (loads_mixed(format) || !ht_is_value_format(format)))
        copy_rows_as(copy, false, format);
    if (copy->to_bf16 && (loads_as_bf16(format) || (HAS_BF16_PAIRS && format == HT_F32_CODES)))
        copy_rows_as(copy, true, format);
}
COMPILE_PER_FORMAT(copy_codes)

static void copy_rows(void *to, int64_t pitch, bool to_bf16, const ht_matrix *from,
                      ht_weight_format format)
{
    copy_codes_by_format(&(row_copy){to, pitch, to_bf16, from, format}, format);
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
        copy_rows(to, 2 * pitch, true, from, ht_format_of(from->dtype));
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
            copy_rows((char *)to + 2 * (row * pitch + column), 2 * pitch, true, &part,
                      ht_format_of(part.dtype));
        }
}

static void read_row_scales(float *to, const ht_matrix *from)
{
    read_group_scales(to, 0, from);
}

const ht_words_kernels HT_HERE(ht_words_kernels) = {
    .copy_rows = copy_rows, .read_bf16 = read_bf16, .read_row_scales = read_row_scales};
