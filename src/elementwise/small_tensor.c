#include "elementwise/small_tensor.h"

enum {
    MOST_ELEMENTS = 1 << 15, /* too little work for a second thread */
    FEWEST_COPIED_ROWS = 12,
    LONGEST_COPIED_ROW = 27,
    LONGEST_COPIED_FOR_FP8 = 63 /* whose ragged spans cost more */
};

/* Counts the rows along all but the last axis, and finds the innermost axis that has several. It
 * gives 0 if those axes do not run on into each other. */
static int64_t count_rows(int *down, const ht_tensor *result, const ht_tensor *operand)
{
    int64_t rows = 1;
    for (int axis = result->rank - 2; axis >= 0; axis--) {
        if (result->shape[axis] == 1)
            continue;
        if (*down == HT_NO_AXIS)
            *down = axis;
        else if (operand->scales.data || result->strides[axis] != rows * result->strides[*down] ||
                 operand->strides[axis] != rows * operand->strides[*down])
            return 0;
        rows *= result->shape[axis];
    }
    return rows;
}

static ht_rows rows_of(const ht_tensor *tensor, int down)
{
    int64_t pitch = down == HT_NO_AXIS ? 0 : tensor->strides[down];
    return (ht_rows){tensor->data, pitch * ht_element_bytes(tensor->dtype), tensor->dtype};
}

/* Turns `rows` into dense ones in the buffer, if there is room. */
static bool move_to_buffer(ht_small_tensor *tile, ht_rows *rows)
{
    rows->data = tile->buffer + tile->used;
    rows->pitch = tile->columns * ht_element_bytes(rows->dtype);
    tile->used += ht_round_up(tile->rows * rows->pitch, HT_CACHE_LINE);
    return tile->used <= (int64_t)sizeof tile->buffer;
}

/* For an operand whose elements lie `stride` apart along a row. */
static bool transpose_codes(ht_small_tensor *tile, int64_t stride)
{
    int64_t bytes = ht_element_bytes(tile->codes.dtype);
    ht_rows columns = {tile->codes.data, stride * bytes, tile->codes.dtype};
    if (tile->codes.pitch != bytes || tile->rows < tile->moves->fewest_columns ||
        !move_to_buffer(tile, &tile->codes))
        return false;
    tile->moves->transpose(&tile->codes, &columns, tile->columns, tile->rows);
    return true;
}

/* Short rows are quicker to copy together than to take one by one. */
static bool gather_rows(ht_small_tensor *tile)
{
    int64_t longest = ht_is_fp8(tile->result.dtype) ? LONGEST_COPIED_FOR_FP8 : LONGEST_COPIED_ROW;
    if (tile->rows < FEWEST_COPIED_ROWS || tile->columns > longest)
        return true;
    if (!ht_runs_on(&tile->result, tile->columns) && !move_to_buffer(tile, &tile->to.at))
        return false;
    if (ht_runs_on(&tile->codes, tile->columns))
        return true;
    ht_rows apart = tile->codes;
    if (!move_to_buffer(tile, &tile->codes))
        return false;
    tile->moves->copy(&tile->codes, &apart, tile->rows, tile->columns);
    return true;
}

static void place_scales(ht_small_tensor *tile, const ht_scales *scales, int down, int across)
{
    ht_matrix *scaled = &tile->scaled;
    scaled->data = tile->codes.data;
    scaled->dtype = tile->codes.dtype;
    scaled->rows = tile->to.rows;
    scaled->columns = tile->to.columns;
    scaled->row_stride = scaled->column_stride = 0;
    scaled->scales.data = scales->data;
    scaled->scales.dtype = scales->dtype;
    scaled->scales.rows = ht_scale_axis_of(scales, down);
    scaled->scales.columns = ht_scale_axis_of(scales, across);
}

static bool is_shared_along(const ht_scales *scales, int axis)
{
    return !scales->data || axis == HT_NO_AXIS || scales->strides[axis] == 0;
}

bool ht_open_small_tensor(ht_small_tensor *tile, const ht_call *call, const ht_tensor *result,
                          const ht_tensor *operand, const ht_rounding *rounding)
{
    int down = HT_NO_AXIS, across = result->rank - 1;
    if (across < 0 || result->strides[across] != 1)
        return false;
    int64_t rows = count_rows(&down, result, operand), columns = result->shape[across];
    if (rows * columns == 0 || rows * columns > MOST_ELEMENTS)
        return false;
    ht_destination *to = &tile->to;
    tile->moves = HT_KERNELS(ht_transpose_kernels, call);
    tile->rows = to->rows = rows;
    tile->columns = to->columns = columns;
    to->at = rows_of(result, down);
    tile->result = rows_of(result, down); /* copying what was just stored would stall */
    tile->codes = rows_of(operand, down);
    tile->used = 0;
    if (operand->strides[across] != 1 && !transpose_codes(tile, operand->strides[across]))
        return false;

    const ht_scales *scales = &operand->scales;
    bool can_join = is_shared_along(scales, across) && is_shared_along(scales, down);
    if (can_join && !gather_rows(tile))
        return false;
    if (can_join && ht_runs_on(&to->at, columns) && ht_runs_on(&tile->codes, columns)) {
        to->rows = 1;
        to->columns = rows * columns;
    }
    if (scales->data)
        place_scales(tile, scales, down, across);
    to->encoding = ht_start_encoding(rounding, result);
    return true;
}
