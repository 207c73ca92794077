/* Reads and writes matrices by their layout: dense, interleaved, transposed or scattered. */
#include "formats/kernels/matrix.h"

#include "formats/kernels/rescale.h"
#include "formats/kernels/transpose.h"
#include "simd/simd.h"

#include <stdalign.h>

enum {
    STRIP = 512, /* elements that are gathered or scattered at a time */
    SIDE = 64,   /* of the blocks of codes that are transposed at a time */
    MOST_INTERLEAVED = 4
};

INLINE void copy_sized(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                       int64_t count, size_t bytes)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, bytes);
}

static void copy_strided(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                         int64_t count, int64_t bytes)
{
    if (bytes == 4)
        copy_sized(to, to_stride, from, from_stride, count, 4);
    else if (bytes == 2)
        copy_sized(to, to_stride, from, from_stride, count, 2);
    else
        copy_sized(to, to_stride, from, from_stride, count, 1);
}

static void read_dense(float *to, int64_t pitch, const ht_matrix *from)
{
    ht_rows rows = ht_rows_of(from);
    HT_HERE(ht_cast_kernels).decode(to, pitch, &rows, from->rows, from->columns);
}

static void read_transposed(float *to, int64_t pitch, const ht_matrix *from)
{
    ht_rows columns = {from->data, from->column_stride, from->dtype};
    if (from->dtype == HT_F32) {
        ht_rows floats = ht_f32_rows(to, pitch);
        HT_HERE(ht_transpose_kernels).transpose(&floats, &columns, from->columns, from->rows);
        return;
    }
    alignas(HT_CACHE_LINE) uint16_t codes[SIDE * SIDE];
    ht_rows block = {(char *)codes, SIDE * sizeof *codes, from->dtype};
    for (int64_t column = 0; column < from->columns; column += SIDE)
        for (int64_t row = 0; row < from->rows; row += SIDE) {
            int64_t height = ht_min(from->rows - row, SIDE);
            int64_t width = ht_min(from->columns - column, SIDE);
            ht_rows part = ht_rows_at(&columns, column, row);
            HT_HERE(ht_transpose_kernels).transpose(&block, &part, width, height);
            HT_HERE(ht_cast_kernels)
                .decode(to + row * pitch + column, pitch, &block, height, width);
        }
}

static void gather_codes(const ht_rows *to, const ht_matrix *from)
{
    int64_t bytes = ht_element_bytes(from->dtype);
    if (ht_has_dense_columns(from)) {
        ht_rows columns = {from->data, from->column_stride, from->dtype};
        HT_HERE(ht_transpose_kernels).transpose(to, &columns, from->columns, from->rows);
        return;
    }
    for (int64_t row = 0; row < from->rows; row++)
        copy_strided(ht_row(to, row), bytes, from->data + row * from->row_stride,
                     from->column_stride, from->columns, bytes);
}

static void read_gathered(float *to, int64_t pitch, const ht_matrix *from)
{
    float codes[STRIP];
    ht_rows strip = {(char *)codes, 0, from->dtype};
    for (int64_t row = 0; row < from->rows; row++)
        for (int64_t column = 0; column < from->columns; column += STRIP) {
            ht_matrix part =
                ht_submatrix(from, row, 1, column, ht_min(from->columns - column, STRIP));
            gather_codes(&strip, &part);
            HT_HERE(ht_cast_kernels).decode(to + row * pitch + column, 0, &strip, 1, part.columns);
        }
}

/* Whether a few rows take turns in one dense run, as the channels of an image do. */
static bool is_interleaved(const ht_matrix *matrix)
{
    int64_t bytes = ht_element_bytes(matrix->dtype);
    return matrix->row_stride == bytes && matrix->column_stride == matrix->rows * bytes &&
           matrix->rows <= MOST_INTERLEAVED && matrix->columns >= LANES;
}

static void read_interleaved(float *to, int64_t pitch, const ht_matrix *from)
{
    alignas(HT_CACHE_LINE) float run[MOST_INTERLEAVED * STRIP];
    int32_t rows = (int32_t)from->rows;
    for (int64_t first = 0; first < from->columns; first += STRIP) {
        int64_t columns = ht_min(from->columns - first, STRIP);
        ht_rows codes = {from->data + first * from->column_stride, 0, from->dtype};
        HT_HERE(ht_cast_kernels).decode(run, 0, &codes, 1, rows * columns);
        for (int32_t row = 0; row < rows; row++) {
            i32v places = lane_numbers() * rows + row;
            for (int64_t column = 0; column < columns; column += LANES) {
                f32v values = {0};
                for (int32_t i = 0; i < rows; i++)
                    values =
                        blend(less_int(places, splat_int(i * LANES)), values,
                              permute(load(run + column * rows + i * LANES), places & (LANES - 1)));
                store_first(to + row * pitch + first + column, values,
                            ht_min(columns - column, LANES));
            }
        }
    }
}

static void read_unscaled(float *to, int64_t pitch, const ht_matrix *from)
{
    if (ht_has_dense_rows(from))
        read_dense(to, pitch, from);
    else if (is_interleaved(from))
        read_interleaved(to, pitch, from);
    else if (ht_has_dense_columns(from))
        read_transposed(to, pitch, from);
    else
        read_gathered(to, pitch, from);
}

static void read_matrix(float *to, int64_t pitch, const ht_matrix *from)
{
    if (from->rows == 0 || from->columns == 0)
        return;
    bool in_one_pass = from->scales.data && ht_has_dense_rows(from);
    if (!in_one_pass)
        read_unscaled(to, pitch, from);
    if (!from->scales.data)
        return;
    ht_destination floats = {
        .at = ht_f32_rows(to, pitch), .rows = from->rows, .columns = from->columns};
    ht_rows source = in_one_pass ? ht_rows_of(from) : floats.at;
    HT_HERE(ht_rescale_kernels).rescale(&floats, &source, from, HT_MULTIPLY);
}

static void write_dense(const ht_matrix *to, const float *from, int64_t pitch,
                        const ht_encoding *encoding)
{
    ht_destination destination = {ht_rows_of(to), to->rows, to->columns, *encoding};
    ht_rows source = ht_f32_rows(from, pitch);
    HT_HERE(ht_cast_kernels).cast(&destination, &source);
}

static void write_transposed(const ht_matrix *to, const float *from, int64_t pitch,
                             const ht_encoding *encoding)
{
    alignas(HT_CACHE_LINE) float codes[SIDE * SIDE];
    ht_rows columns = {to->data, to->column_stride, to->dtype}, floats = ht_f32_rows(from, pitch);
    ht_rows block = {(char *)codes, SIDE * ht_element_bytes(to->dtype), to->dtype};
    for (int64_t column = 0; column < to->columns; column += SIDE)
        for (int64_t row = 0; row < to->rows; row += SIDE) {
            ht_destination rounded = {block, ht_min(to->rows - row, SIDE),
                                      ht_min(to->columns - column, SIDE),
                                      ht_encoding_at(*encoding, row, column)};
            ht_rows source = ht_rows_at(&floats, row, column);
            ht_rows part = ht_rows_at(&columns, column, row);
            HT_HERE(ht_cast_kernels).cast(&rounded, &source);
            HT_HERE(ht_transpose_kernels).transpose(&part, &block, rounded.rows, rounded.columns);
        }
}

static void write_scattered(const ht_matrix *to, const float *from, int64_t pitch,
                            const ht_encoding *encoding)
{
    float codes[STRIP];
    ht_matrix strip = {.data = (char *)codes, .dtype = to->dtype, .rows = 1};
    int64_t bytes = ht_element_bytes(to->dtype);
    for (int64_t row = 0; row < to->rows; row++)
        for (int64_t column = 0; column < to->columns; column += STRIP) {
            strip.columns = ht_min(to->columns - column, STRIP);
            ht_encoding here = ht_encoding_at(*encoding, row, column);
            write_dense(&strip, from + row * pitch + column, 0, &here);
            copy_strided(to->data + row * to->row_stride + column * to->column_stride,
                         to->column_stride, strip.data, bytes, strip.columns, bytes);
        }
}

static void write_matrix(const ht_matrix *to, const float *from, int64_t pitch,
                         const ht_encoding *encoding)
{
    if (ht_has_dense_rows(to))
        write_dense(to, from, pitch, encoding);
    else if (ht_has_dense_columns(to))
        write_transposed(to, from, pitch, encoding);
    else
        write_scattered(to, from, pitch, encoding);
}

const ht_matrix_kernels HT_HERE(ht_matrix_kernels) = {
    .read = read_matrix, .gather = gather_codes, .write = write_matrix};
