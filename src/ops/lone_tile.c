#include "ops/lone_tile.h"

#include "kernels/flip.h"
#include "ops/tile.h"

enum {
    MOST_ELEMENTS = 1 << 15, /* too little work for a second thread */
    SHORT_ROW = 64,
    MOST_SHORT_ROWS = 64 /* a walk folds more than these, which then repays it */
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

/* For an operand whose columns are dense, `stride` elements apart. */
static bool flip_codes(ht_lone_tile *tile, const ht_call *call, int64_t stride)
{
    int64_t bytes = ht_element_bytes(tile->codes.dtype);
    int64_t rows = tile->to.rows, columns = tile->to.columns;
    if (tile->codes.pitch != bytes || rows * columns * bytes > (int64_t)sizeof tile->buffer)
        return false;
    ht_rows flipped = {tile->codes.data, stride * bytes, tile->codes.dtype};
    tile->codes.data = tile->buffer;
    tile->codes.pitch = columns * bytes;
    HT_KERNELS(ht_flip_kernels, call)->flip(&tile->codes, &flipped, columns, rows);
    return true;
}

static void place_scales(ht_lone_tile *tile, const ht_scales *scales, int down, int across)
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

bool ht_open_lone_tile(ht_lone_tile *tile, const ht_call *call, const ht_tensor *result,
                       const ht_tensor *operand, const ht_rounding *rounding)
{
    int down = HT_NO_AXIS, across = result->rank - 1;
    if (across < 0 || result->strides[across] != 1)
        return false;
    int64_t rows = count_rows(&down, result, operand), columns = result->shape[across];
    if (rows * columns == 0 || rows * columns > MOST_ELEMENTS)
        return false;
    ht_destination *to = &tile->to;
    to->at = rows_of(result, down);
    to->rows = rows;
    to->columns = columns;
    tile->codes = rows_of(operand, down);
    if (operand->strides[across] != 1 && !flip_codes(tile, call, operand->strides[across]))
        return false;

    const ht_scales *scales = &operand->scales;
    bool has_one_scale = !scales->data || (scales->strides[across] == 0 &&
                                           (down == HT_NO_AXIS || scales->strides[down] == 0));
    if (has_one_scale && ht_runs_on(&to->at, columns) && ht_runs_on(&tile->codes, columns)) {
        to->rows = 1;
        to->columns = rows * columns;
    } else if (!scales->data && columns < SHORT_ROW && rows > MOST_SHORT_ROWS) {
        return false;
    }
    if (scales->data)
        place_scales(tile, scales, down, across);
    to->encoding = ht_start_encoding(rounding, result);
    return true;
}
