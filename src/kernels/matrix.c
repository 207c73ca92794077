#include "kernels/matrix.h"

#include "kernels/vector/decode.h"

/* Elements that are gathered or scattered, or whose scales are spread out, at a time. */
enum {
    STRIP = 512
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

static void read_dense(float *to, int64_t pitch, const ht_matrix *from)
{
    ht_rows rows = ht_rows_of(from);
    HT_HERE(ht_cast_kernels).decode(to, pitch, &rows, from->rows, from->columns);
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

/* It may write up to a vector past the end. */
INLINE void fill_loosely(float *to, int64_t count, float value)
{
    for (int64_t i = 0; i < count; i += LANES)
        store(to + i, splat(value));
}

/* Each row is one value. */
static void read_repeated(float *to, int64_t pitch, const ht_matrix *from)
{
    float values[STRIP];
    int64_t whole = from->columns / LANES * LANES;
    for (int64_t first = 0; first < from->rows; first += STRIP) {
        ht_matrix column = ht_submatrix(from, first, ht_min(from->rows - first, STRIP), 0, 1);
        column = ht_transposed(&column);
        (ht_has_dense_rows(&column) ? read_dense : read_gathered)(values, 0, &column);
        for (int64_t i = 0; i < column.columns; i++) {
            float *row = to + (first + i) * pitch;
            fill_loosely(row, whole, values[i]);
            if (whole < from->columns)
                store_first(row + whole, splat(values[i]), from->columns - whole);
        }
    }
}

static void read_unscaled(float *to, int64_t pitch, const ht_matrix *from)
{
    if (ht_has_dense_rows(from))
        read_dense(to, pitch, from);
    else if (from->column_stride == 0)
        read_repeated(to, pitch, from);
    else if (worth_transposing(from))
        read_transposed(to, pitch, from);
    else
        read_gathered(to, pitch, from);
}

/* Whether a shift finds each vector's scale. Other scales are spread out, one to an element. */
static bool is_regular(ht_scale_axis axis)
{
    bool power_of_two = (axis.block & (axis.block - 1)) == 0;
    return axis.stride == 0 || axis.block == 1 ||
           (power_of_two && axis.block >= LANES && axis.origin % LANES == 0);
}

static void spread_row(float *to, const float *scales, ht_scale_axis axis, int64_t columns)
{
    for (int64_t i = 0, begin = 0, end; begin < columns; i++, begin = end) {
        end = ht_elements_before(axis, i + 1, columns);
        fill_loosely(to + begin, end - begin, scales[i]);
    }
}

/* For a part with at most STRIP scales, once they are spread out. */
static void rescale_part(const ht_destination *to, const ht_rows *from, const ht_matrix *part,
                         ht_scaling scaling)
{
    ht_scale_axis down = part->scales.rows, across = part->scales.columns;
    ht_matrix scales = ht_scales_of(part);
    int64_t rows = scales.rows, columns = scales.columns;
    float values[STRIP], spread[STRIP + LANES];
    scales = ht_in_one_row(&scales);
    read_unscaled(values, scales.columns, &scales);

    ht_scale_grid grid = {.values = values,
                          .pitch = down.stride ? columns : 0,
                          .row_block = down.block,
                          .row_origin = down.origin,
                          .scaling = scaling};
    if (columns == 1) {
        grid.column_shift = 62;
    } else if (is_regular(across)) {
        grid.column_shift = __builtin_ctzll((uint64_t)across.block);
        grid.column_origin = across.origin;
    } else {
        for (int64_t row = 0; row < rows; row++)
            spread_row(spread + row * part->columns, values + row * columns, across, part->columns);
        grid.values = spread;
        grid.pitch = down.stride ? part->columns : 0;
    }
    HT_HERE(ht_cast_kernels).rescale(to, from, &grid);
}

static void rescale(const ht_destination *to, const ht_rows *from, const ht_matrix *scaled,
                    ht_scaling scaling)
{
    for (int64_t column = 0, width; column < to->columns; column += width) {
        ht_matrix band = ht_submatrix(scaled, 0, to->rows, column, to->columns - column);
        ht_scale_axis across = band.scales.columns;
        bool regular = is_regular(across);
        width =
            regular ? ht_elements_before(across, STRIP, band.columns) : ht_min(band.columns, STRIP);
        int64_t scale_rows = STRIP / (regular ? ht_scales_used(across, width) : width);
        for (int64_t row = 0; row < to->rows;) {
            ht_matrix part = ht_submatrix(&band, row, to->rows - row, 0, width);
            part.rows = ht_elements_before(part.scales.rows, scale_rows, part.rows);
            ht_destination here = {ht_rows_at(&to->at, row, column), part.rows, width,
                                   ht_encoding_at(to->encoding, row, column)};
            ht_rows source = ht_rows_at(from, row, column);
            rescale_part(&here, &source, &part, scaling);
            row += part.rows;
        }
    }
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
    rescale(&floats, &source, from, HT_MULTIPLY);
}

static void write_dense(const ht_matrix *to, const float *from, int64_t pitch,
                        const ht_encoding *encoding)
{
    ht_destination destination = {ht_rows_of(to), to->rows, to->columns, *encoding};
    ht_rows source = ht_f32_rows(from, pitch);
    HT_HERE(ht_cast_kernels).cast(&destination, &source);
}

/* Noise runs along rows, so values are rounded before they are flipped. */
static void write_transposed(const ht_matrix *to, const float *from, int64_t pitch,
                             const ht_encoding *encoding)
{
    enum {
        HEIGHT = SPAN_ELEMENTS,
        WIDTH = LANES
    };
    float codes[HEIGHT * WIDTH], flipped[WIDTH * HEIGHT];
    const ht_encoding exact = {.saturate = HT_SATURATE_OFF};
    for (int64_t column = 0; column < to->columns; column += WIDTH)
        for (int64_t row = 0; row < to->rows; row += HEIGHT) {
            ht_matrix part = ht_submatrix(to, row, ht_min(to->rows - row, HEIGHT), column,
                                          ht_min(to->columns - column, WIDTH));
            ht_matrix source =
                ht_f32_matrix(from + row * pitch + column, part.rows, part.columns, pitch);
            if (encoding->stochastic) {
                ht_encoding here = ht_encoding_at(*encoding, row, column);
                source = ht_f32_matrix(codes, part.rows, part.columns, WIDTH);
                source.dtype = to->dtype;
                source.column_stride = ht_element_bytes(to->dtype);
                write_dense(&source, from + row * pitch + column, pitch, &here);
            }
            source = ht_transposed(&source);
            part = ht_transposed(&part);
            read_transposed(flipped, HEIGHT, &source);
            write_dense(&part, flipped, HEIGHT, encoding->stochastic ? &exact : encoding);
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
    else if (worth_transposing(to))
        write_transposed(to, from, pitch, encoding);
    else
        write_scattered(to, from, pitch, encoding);
}

const ht_matrix_kernels HT_HERE(ht_matrix_kernels) = {
    .read = read_matrix, .write = write_matrix, .rescale = rescale};
