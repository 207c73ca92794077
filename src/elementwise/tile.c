/* Stages a tile's operands and results, where kernels cannot use them in place. */
#include "elementwise/tile.h"

#include "formats/kernels/transpose.h"

#include <string.h>

static const ht_matrix_kernels *matrix_kernels(const ht_tile *tile)
{
    return HT_KERNELS(ht_matrix_kernels, tile->iterator->call);
}

ht_matrix ht_tile_matrix(const ht_tile *tile, const ht_tensor *tensor)
{
    ht_matrix matrix = ht_matrix_at(tensor, tile->index, ht_row_axis(tile->iterator)->source,
                                    ht_column_axis(tile->iterator)->source);
    matrix.rows = tile->rows;
    matrix.columns = tile->columns;
    return matrix;
}

/* Whether a kernel can take the rows where they lie. */
static bool can_fold(const ht_tile *tile, const ht_rows *rows)
{
    return tile->fold == 1 || ht_runs_on(rows, tile->columns);
}

static ht_rows fold(const ht_tile *tile, ht_rows rows)
{
    return (ht_rows){rows.data, rows.pitch * tile->fold, rows.dtype};
}

static char *take_bytes(ht_tile *tile)
{
    float *buffer = tile->next_buffer;
    tile->next_buffer += tile->iterator->buffer_floats;
    return (char *)buffer;
}

ht_rows ht_take_buffer(ht_tile *tile)
{
    return fold(tile, ht_f32_rows((float *)take_bytes(tile), tile->iterator->buffer_pitch));
}

/* Codes that only need to be moved keep their type, which kernels decode for next to nothing. */
static ht_rows stage(ht_tile *tile, const ht_tensor *tensor, bool scaled)
{
    const ht_iterator *iterator = tile->iterator;
    const ht_transpose_kernels *transposes = HT_KERNELS(ht_transpose_kernels, iterator->call);
    ht_matrix matrix = ht_tile_matrix(tile, tensor);
    if (!scaled)
        matrix.scales.data = NULL;
    bool repeats = matrix.row_stride == 0 && (!scaled || matrix.scales.rows.stride == 0);
    matrix.rows = repeats ? tile->fold : matrix.rows;
    ht_rows buffer = ht_buffer_of(iterator, take_bytes(tile), matrix.dtype);
    if (!scaled && ht_runs_along_tiles(iterator, tensor)) {
        ht_rows rows = ht_rows_of(&matrix);
        transposes->copy(&buffer, &rows, matrix.rows, matrix.columns);
    } else if (!scaled && ht_has_dense_columns(&matrix) && matrix.column_stride != 0) {
        ht_rows columns = {matrix.data, matrix.column_stride, matrix.dtype};
        transposes->transpose(&buffer, &columns, matrix.columns, matrix.rows);
    } else {
        buffer = ht_buffer_of(iterator, buffer.data, HT_F32);
        matrix_kernels(tile)->read((float *)buffer.data, iterator->buffer_pitch, &matrix);
    }
    buffer.pitch = repeats ? 0 : buffer.pitch;
    return fold(tile, buffer);
}

ht_rows ht_read_codes(ht_tile *tile, const ht_tensor *tensor)
{
    if (ht_runs_along_tiles(tile->iterator, tensor)) {
        ht_rows rows = ht_rows_in_place(tile, tensor);
        if (can_fold(tile, &rows))
            return fold(tile, rows);
    }
    return stage(tile, tensor, false);
}

ht_rows ht_read_tile(ht_tile *tile, const ht_tensor *tensor)
{
    return tensor->scales.data ? stage(tile, tensor, true) : ht_read_codes(tile, tensor);
}

static ht_encoding tile_encoding(const ht_tile *tile, ht_encoding encoding)
{
    const ht_iterator *iterator = tile->iterator;
    for (int i = 0; encoding.stochastic && i < iterator->rank; i++)
        if (iterator->axes[i].source != HT_NO_AXIS)
            encoding.position +=
                (uint64_t)(tile->index[iterator->axes[i].source] * iterator->axes[i].position_step);
    return encoding;
}

static ht_destination destination(const ht_tile *tile, ht_rows at, ht_encoding encoding)
{
    encoding.row_pitch *= (uint64_t)tile->fold;
    return (ht_destination){at, tile->fold == 1 ? tile->rows : tile->rows / tile->fold,
                            tile->columns * tile->fold, encoding};
}

ht_destination ht_open_buffer(ht_tile *tile)
{
    return destination(tile, ht_take_buffer(tile), (ht_encoding){0});
}

ht_destination ht_open_tile(ht_tile *tile, const ht_tensor *tensor, const ht_encoding *encoding)
{
    if (!ht_runs_along_tiles(tile->iterator, tensor))
        return ht_open_buffer(tile);
    ht_rows rows = ht_rows_in_place(tile, tensor);
    if (!can_fold(tile, &rows))
        rows = ht_buffer_of(tile->iterator, take_bytes(tile), tensor->dtype);
    return destination(tile, fold(tile, rows), tile_encoding(tile, *encoding));
}

void ht_finish_tile(const ht_tile *tile, const ht_tensor *tensor, const ht_encoding *encoding,
                    const ht_destination *written)
{
    if (ht_runs_along_tiles(tile->iterator, tensor)) {
        ht_rows rows = ht_rows_in_place(tile, tensor);
        if (can_fold(tile, &rows))
            return;
        ht_rows codes = ht_buffer_of(tile->iterator, written->at.data, tensor->dtype);
        HT_KERNELS(ht_transpose_kernels, tile->iterator->call)
            ->copy(&rows, &codes, tile->rows, tile->columns);
        return;
    }
    ht_matrix matrix = ht_tile_matrix(tile, tensor);
    ht_encoding here = tile_encoding(tile, *encoding);
    matrix_kernels(tile)->write(&matrix, (float *)written->at.data, tile->iterator->buffer_pitch,
                                &here);
}

bool ht_seek_chunk(ht_tile *tile, int64_t column)
{
    const ht_iterator_axis *across = ht_column_axis(tile->iterator);
    if (column < 0 || column >= across->length)
        return false;
    ht_seek_columns(tile, column, ht_min(across->length - column, tile->iterator->tile_columns));
    tile->next_buffer = tile->first_buffer;
    return true;
}

static void copy_floats(char *to, int64_t to_pitch, const char *from, int64_t from_pitch,
                        int64_t count)
{
    if (count > 4 && to_pitch == from_pitch) {
        memcpy(to, from, (size_t)count * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_pitch, from + i * from_pitch, sizeof(float));
}

void ht_read_row_values(const ht_tile *tile, float *values, const ht_tensor *tensor)
{
    if (tensor->scales.data) {
        ht_matrix row =
            ht_matrix_at(tensor, tile->index, HT_NO_AXIS, ht_row_axis(tile->iterator)->source);
        row.columns = tile->rows;
        matrix_kernels(tile)->read(values, 0, &row);
        return;
    }
    ht_rows rows = ht_rows_in_place(tile, tensor);
    copy_floats((char *)values, sizeof *values, rows.data, rows.pitch, tile->rows);
}

void ht_write_row_values(const ht_tile *tile, const ht_tensor *tensor, const float *values)
{
    ht_rows rows = ht_rows_in_place(tile, tensor);
    copy_floats(rows.data, rows.pitch, (const char *)values, sizeof *values, tile->rows);
}
