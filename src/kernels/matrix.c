#include "kernels/matrix.h"

#include "kernels/vector/decode.h"
#include "kernels/vector/encode.h"

/* Elements that are gathered or scattered, or whose scales are spread out, at a time. */
enum {
    STRIP = 256
};

/* Below this many rows, gathering beats transposing a mostly empty square. */
enum {
    FEWEST_ROWS_TO_TRANSPOSE = LANES / 4 + 1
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

static bool worth_transposing(const ht_matrix *matrix)
{
    return matrix->row_stride == ht_element_bytes(matrix->dtype) &&
           matrix->rows >= FEWEST_ROWS_TO_TRANSPOSE;
}

/* Adds the two types that are read but are not values. */
INLINE void decode_any_span(f32v *values, const char *row, int64_t column, const decoder *type,
                            span extent)
{
    if (type->dtype < HT_E8M0) {
        decode_span(values, row, column, type, extent);
        return;
    }
    UNROLLED_FOR (i, extent.vectors) {
        i32v code = (i32v)widen_u8(load_bytes(row + column + i * LANES, (size_t)extent.lanes));
        if (type->dtype == HT_BOOL)
            values[i] = blend(less_int(splat_int(0), code), splat(0), splat(-INFINITY));
        else
            values[i] = blend(less_int(code, splat_int(0xFF)),
                              (f32v)max_int(code << 23, splat_int(1 << 22)), splat(NAN));
    }
}

typedef struct {
    float *to;
    const char *from;
    decoder type;
} row_reader;

INLINE void read_span(void *state, int64_t column, span extent)
{
    row_reader *reader = state;
    f32v values[SPAN_VECTORS];
    decode_any_span(values, reader->from, column, &reader->type, extent);
    store_floats(reader->to + column, values, extent);
}

static void read_dense(float *to, int64_t pitch, const ht_matrix *from)
{
    row_reader reader = {.type = make_decoder(from->dtype)};
    int64_t rows = from->rows, columns = from->columns;
    for (int64_t row = 0; row < rows; row++) {
        reader.to = to + row * pitch;
        reader.from = from->data + row * from->row_stride;
        for_each_span(read_span, &reader, columns);
    }
}

/* Writes the transpose of `rows` x `columns` floats, each at most LANES, from a whole square. */
INLINE void store_transposed(float *to, int64_t pitch, f32v square[LANES], int64_t rows,
                             int64_t columns)
{
    transpose(square);
    UNROLLED_FOR (i, LANES)
        if (i < columns)
            store_first(to + i * pitch, square[i], rows);
}

INLINE void read_whole_square(float *to, int64_t pitch, const char *from, int64_t stride,
                              ht_dtype dtype)
{
    decoder type = make_decoder(dtype);
    f32v square[LANES];
    UNROLLED_FOR (i, LANES)
        decode_span(&square[i], from + i * stride, 0, &type, VECTOR_SPAN(LANES));
    store_transposed(to, pitch, square, LANES, LANES);
}

/* `from` has dense rows, and is at most a square; its transpose is written. */
static void read_square(float *to, int64_t pitch, const ht_matrix *from)
{
    bool whole = from->rows == LANES && from->columns == LANES;
    if (whole && from->dtype == HT_F32) {
        read_whole_square(to, pitch, from->data, from->row_stride, HT_F32);
    } else if (whole && from->dtype == HT_F16) {
        read_whole_square(to, pitch, from->data, from->row_stride, HT_F16);
    } else if (whole && from->dtype == HT_BF16) {
        read_whole_square(to, pitch, from->data, from->row_stride, HT_BF16);
    } else {
        f32v square[LANES] = {0};
        read_dense((float *)square, LANES, from);
        store_transposed(to, pitch, square, from->rows, from->columns);
    }
}

static void read_transposed(float *to, int64_t pitch, const ht_matrix *from)
{
    ht_matrix square = {.dtype = from->dtype, .row_stride = from->column_stride};
    for (int64_t column = 0; column < from->columns; column += LANES)
        for (int64_t row = 0; row < from->rows; row += LANES) {
            square.data = from->data + row * from->row_stride + column * from->column_stride;
            square.rows = ht_min(from->columns - column, LANES);
            square.columns = ht_min(from->rows - row, LANES);
            read_square(to + row * pitch + column, pitch, &square);
        }
}

static void read_gathered(float *to, int64_t pitch, const ht_matrix *from)
{
    float codes[STRIP];
    ht_matrix strip = {.data = (char *)codes, .dtype = from->dtype, .rows = 1};
    int64_t bytes = ht_element_bytes(from->dtype);
    for (int64_t row = 0; row < from->rows; row++)
        for (int64_t column = 0; column < from->columns; column += STRIP) {
            strip.columns = ht_min(from->columns - column, STRIP);
            copy_strided(strip.data, bytes,
                         from->data + row * from->row_stride + column * from->column_stride,
                         from->column_stride, strip.columns, bytes);
            read_dense(to + row * pitch + column, 0, &strip);
        }
}

static void read_unscaled(float *to, int64_t pitch, const ht_matrix *from)
{
    if (ht_has_dense_rows(from))
        read_dense(to, pitch, from);
    else if (worth_transposing(from))
        read_transposed(to, pitch, from);
    else
        read_gathered(to, pitch, from);
}

/* `factors` has a step of 1, or of 0 for one factor. */
INLINE void multiply_run(float *values, int64_t count, const float *factors, int step)
{
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store(values + i, load(values + i) * (step ? load(factors + i) : splat(*factors)));
    if (i < count) {
        f32v factor = step ? load_first(factors + i, count - i) : splat(*factors);
        store_first(values + i, load_first(values + i, count - i) * factor, count - i);
    }
}

/* How many scales the first `count` elements of an axis use. */
static int64_t scales_used(ht_scale_axis axis, int64_t count)
{
    return axis.stride == 0 ? 1 : ht_ceil_div(axis.origin + count, axis.block);
}

/* How many of the first `count` elements come before the scale at `index`. */
static int64_t elements_before(ht_scale_axis axis, int64_t index, int64_t count)
{
    return index > 0 && axis.stride == 0 ? count
                                         : ht_clamp(index * axis.block - axis.origin, 0, count);
}

static void scale_row(float *values, int64_t count, const float *scales, ht_scale_axis axis)
{
    if (axis.stride != 0 && axis.block == 1) {
        multiply_run(values, count, scales, 1);
        return;
    }
    for (int64_t i = 0, begin = 0, end; begin < count; i++, begin = end) {
        end = elements_before(axis, i + 1, count);
        multiply_run(values + begin, end - begin, scales + i, 0);
    }
}

/* For a part with at most STRIP scales. */
static void scale_part(float *to, int64_t pitch, const ht_matrix *part)
{
    ht_scale_axis down = part->scales.rows, across = part->scales.columns;
    ht_matrix grid = {.data = part->scales.data,
                      .dtype = part->scales.dtype,
                      .rows = scales_used(down, part->rows),
                      .columns = scales_used(across, part->columns),
                      .row_stride = down.stride,
                      .column_stride = across.stride};
    float scales[STRIP];
    if (grid.columns == 1) {
        ht_matrix column = ht_transposed(&grid);
        read_unscaled(scales, 0, &column);
    } else {
        read_unscaled(scales, grid.columns, &grid);
    }
    for (int64_t i = 0, row = 0; i < grid.rows; i++)
        for (int64_t end = elements_before(down, i + 1, part->rows); row < end; row++)
            scale_row(to + row * pitch, part->columns, scales + i * grid.columns, across);
}

static void apply_scales(float *to, int64_t pitch, const ht_matrix *from)
{
    int64_t width = elements_before(from->scales.columns, STRIP - 1, from->columns);
    int64_t scale_rows = STRIP / (scales_used(from->scales.columns, width) + 1);
    int64_t height = from->scales.rows.stride == 0 ? from->rows : scale_rows;
    for (int64_t row = 0; row < from->rows; row += height)
        for (int64_t column = 0; column < from->columns; column += width) {
            ht_matrix part = ht_submatrix(from, row, ht_min(from->rows - row, height), column,
                                          ht_min(from->columns - column, width));
            scale_part(to + row * pitch + column, pitch, &part);
        }
}

static void read_matrix(float *to, int64_t pitch, const ht_matrix *from)
{
    if (from->rows == 0 || from->columns == 0)
        return;
    read_unscaled(to, pitch, from);
    if (from->scales.data)
        apply_scales(to, pitch, from);
}

typedef struct {
    char *to;
    const float *from;
    uint64_t position;
    encoder type;
} row_writer;

INLINE void write_span(void *state, int64_t column, span extent)
{
    row_writer *writer = state;
    f32v values[SPAN_VECTORS];
    load_floats(values, writer->from + column, extent);
    encode_span(writer->to, column, values, writer->position, &writer->type, extent);
}

static void write_dense(const ht_matrix *to, const float *from, int64_t pitch,
                        const ht_encoding *encoding)
{
    row_writer writer = {.type = make_encoder(to->dtype, encoding)};
    int64_t rows = to->rows, columns = to->columns;
    for (int64_t row = 0; row < rows; row++) {
        writer.to = to->data + row * to->row_stride;
        writer.from = from + row * pitch;
        writer.position = ht_encoding_at(*encoding, row, 0).position;
        for_each_span(write_span, &writer, columns);
    }
}

static void write_transposed(const ht_matrix *to, const float *from, int64_t pitch,
                             const ht_encoding *encoding)
{
    float flipped[LANES * SPAN_ELEMENTS];
    for (int64_t column = 0; column < to->columns; column += LANES)
        for (int64_t row = 0; row < to->rows; row += SPAN_ELEMENTS) {
            ht_matrix part = ht_submatrix(to, row, ht_min(to->rows - row, SPAN_ELEMENTS), column,
                                          ht_min(to->columns - column, LANES));
            ht_matrix source =
                ht_f32_matrix(from + row * pitch + column, part.rows, part.columns, pitch);
            source = ht_transposed(&source);
            part = ht_transposed(&part);
            read_transposed(flipped, SPAN_ELEMENTS, &source);
            write_dense(&part, flipped, SPAN_ELEMENTS, encoding);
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
    else if (worth_transposing(to) && !encoding->stochastic) /* noise runs along rows */
        write_transposed(to, from, pitch, encoding);
    else
        write_scattered(to, from, pitch, encoding);
}

const ht_matrix_kernels HT_HERE(ht_matrix_kernels) = {.read = read_matrix, .write = write_matrix};
