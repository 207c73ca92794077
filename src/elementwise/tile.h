/* What a task calls to get its tile of each operand as dense rows, and to put a result in place. */
#pragma once

#include "elementwise/iterator.h"

/* The tile's part of `tensor`, with its strides and scales. */
ht_matrix ht_tile_matrix(const ht_tile *tile, const ht_tensor *tensor);

/* Rows of f32 for the tile, which last until `next_buffer` is put back. */
ht_rows ht_take_buffer(ht_tile *tile);

/* A buffer as rows of codes, before any folding. */
static inline ht_rows ht_buffer_of(const ht_iterator *iterator, char *buffer, ht_dtype dtype)
{
    return (ht_rows){buffer, ht_buffer_pitch(iterator, dtype), dtype};
}

/* The first element of each of the tile's rows, before any folding. */
static inline ht_rows ht_rows_in_place(const ht_tile *tile, const ht_tensor *tensor)
{
    int64_t bytes = ht_element_bytes(tensor->dtype), offset = 0;
    for (int axis = 0; axis < tensor->rank; axis++)
        offset += tile->index[axis] * tensor->strides[axis];
    int down = ht_row_axis(tile->iterator)->source;
    int64_t pitch = down == HT_NO_AXIS ? 0 : tensor->strides[down];
    return (ht_rows){(char *)tensor->data + offset * bytes, pitch * bytes, tensor->dtype};
}

/* The tile's values, where they lie or else staged in a buffer. */
ht_rows ht_read_tile(ht_tile *tile, const ht_tensor *tensor);
/* The same without its scales. */
ht_rows ht_read_codes(ht_tile *tile, const ht_tensor *tensor);

/* Where a kernel is to write the tile of `tensor`; ht_finish_tile then sees that it gets there.
 * `encoding` is for the tensor's first element: the iterator's own, or one like it. */
ht_destination ht_open_tile(ht_tile *tile, const ht_tensor *tensor, const ht_encoding *encoding);
void ht_finish_tile(const ht_tile *tile, const ht_tensor *tensor, const ht_encoding *encoding,
                    const ht_destination *written);
/* A destination of plain f32. */
ht_destination ht_open_buffer(ht_tile *tile);

/* The rest is for HT_BY_ROW. */

static inline int64_t ht_first_column(const ht_tile *tile)
{
    return tile->index[ht_column_axis(tile->iterator)->source];
}

/* Moves to some columns of the same rows, no more than a chunk has, and keeps the buffers. */
static inline void ht_seek_columns(ht_tile *tile, int64_t first, int64_t count)
{
    tile->index[ht_column_axis(tile->iterator)->source] = first;
    tile->columns = count;
}

/* Moves to the chunk that starts at `column` and frees the buffers. False outside the row. */
bool ht_seek_chunk(ht_tile *tile, int64_t column);

/* One value a row, of an f32 tensor that lacks the last axis. */
void ht_read_row_values(const ht_tile *tile, float *values, const ht_tensor *tensor);
void ht_write_row_values(const ht_tile *tile, const ht_tensor *tensor, const float *values);
