#include "ops/tile.h"

#include "kernels/flip.h"

#include <string.h>

static const ht_matrix_kernels *matrix_kernels(const ht_tile *tile)
{
    return HT_KERNELS(ht_matrix_kernels, tile->walk->call);
}

ht_matrix ht_tile_matrix(const ht_tile *tile, const ht_tensor *tensor)
{
    ht_matrix matrix = ht_matrix_at(tensor, tile->index, ht_row_axis(tile->walk)->source,
                                    ht_column_axis(tile->walk)->source);
    matrix.rows = tile->rows;
    matrix.columns = tile->columns;
    return matrix;
}

static inline ht_rows rows_in_place(const ht_tile *tile, const ht_tensor *tensor)
{
    int64_t bytes = ht_element_bytes(tensor->dtype), offset = 0;
    for (int axis = 0; axis < tensor->rank; axis++)
        offset += tile->index[axis] * tensor->strides[axis];
    int down = ht_row_axis(tile->walk)->source;
    int64_t pitch = down == HT_NO_AXIS ? 0 : tensor->strides[down] * tile->fold;
    return (ht_rows){(char *)tensor->data + offset * bytes, pitch * bytes, tensor->dtype};
}

ht_rows ht_take_buffer(ht_tile *tile)
{
    float *buffer = tile->next_buffer;
    tile->next_buffer += tile->walk->buffer_floats;
    return ht_f32_rows(buffer, tile->walk->buffer_pitch * tile->fold);
}

/* The codes keep their type, which the kernel decodes for next to nothing. */
static ht_rows flip_into(char *buffer, const ht_tile *tile, const ht_matrix *matrix)
{
    ht_rows rows = {buffer, ht_buffer_pitch(tile->walk, matrix->dtype), matrix->dtype};
    ht_rows columns = {matrix->data, matrix->column_stride, matrix->dtype};
    HT_KERNELS(ht_flip_kernels, tile->walk->call)
        ->flip(&rows, &columns, matrix->columns, matrix->rows);
    rows.pitch *= tile->fold;
    return rows;
}

ht_rows ht_read_tile(ht_tile *tile, const ht_tensor *tensor)
{
    if (!tensor->scales.data && ht_runs_along_tiles(tile->walk, tensor)) {
        ht_rows rows = rows_in_place(tile, tensor);
        if (rows.pitch != 0 || tile->fold == 1)
            return rows;
    }
    ht_matrix matrix = ht_tile_matrix(tile, tensor);
    ht_rows rows = ht_take_buffer(tile);
    if (!matrix.scales.data && ht_has_dense_columns(&matrix) && matrix.column_stride != 0)
        return flip_into(rows.data, tile, &matrix);
    if (matrix.row_stride == 0 && (!matrix.scales.data || matrix.scales.rows.stride == 0)) {
        matrix.rows = tile->fold;
        rows.pitch = 0;
    }
    matrix_kernels(tile)->read((float *)rows.data, tile->walk->buffer_pitch, &matrix);
    return rows;
}

static ht_encoding tile_encoding(const ht_tile *tile, ht_encoding encoding)
{
    const ht_walk *walk = tile->walk;
    for (int i = 0; encoding.stochastic && i < walk->rank; i++)
        if (walk->axes[i].source != HT_NO_AXIS)
            encoding.position +=
                (uint64_t)(tile->index[walk->axes[i].source] * walk->axes[i].position_step);
    return encoding;
}

static ht_destination folded(const ht_tile *tile, ht_rows at, ht_encoding encoding)
{
    encoding.row_pitch *= (uint64_t)tile->fold;
    return (ht_destination){at, tile->fold == 1 ? tile->rows : tile->rows / tile->fold,
                            tile->columns * tile->fold, encoding};
}

ht_destination ht_open_buffer(ht_tile *tile)
{
    return folded(tile, ht_take_buffer(tile), (ht_encoding){0});
}

ht_destination ht_open_tile(ht_tile *tile, const ht_tensor *tensor, const ht_encoding *encoding)
{
    if (!ht_runs_along_tiles(tile->walk, tensor))
        return ht_open_buffer(tile);
    return folded(tile, rows_in_place(tile, tensor), tile_encoding(tile, *encoding));
}

void ht_finish_tile(const ht_tile *tile, const ht_tensor *tensor, const ht_encoding *encoding,
                    const ht_destination *written)
{
    if (ht_runs_along_tiles(tile->walk, tensor))
        return;
    ht_matrix matrix = ht_tile_matrix(tile, tensor);
    ht_encoding here = tile_encoding(tile, *encoding);
    matrix_kernels(tile)->write(&matrix, (float *)written->at.data, tile->walk->buffer_pitch,
                                &here);
}

bool ht_seek_chunk(ht_tile *tile, int64_t column)
{
    const ht_walk_axis *across = ht_column_axis(tile->walk);
    if (column < 0 || column >= across->length)
        return false;
    tile->index[across->source] = column;
    tile->columns = ht_min(across->length - column, HT_CHUNK);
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
            ht_matrix_at(tensor, tile->index, HT_NO_AXIS, ht_row_axis(tile->walk)->source);
        row.columns = tile->rows;
        matrix_kernels(tile)->read(values, 0, &row);
        return;
    }
    ht_rows rows = rows_in_place(tile, tensor);
    copy_floats((char *)values, sizeof *values, rows.data, rows.pitch, tile->rows);
}

void ht_write_row_values(const ht_tile *tile, const ht_tensor *tensor, const float *values)
{
    ht_rows rows = rows_in_place(tile, tensor);
    copy_floats(rows.data, rows.pitch, (const char *)values, sizeof *values, tile->rows);
}
