#include "matmul/weights.h"

#include "core/check.h"
#include "core/view.h"
#include "formats/operand.h"
#include "formats/quantized.h"

/* For weights whose `low_bit` is set. */
static void hold_as_low_bit(ht_weights *weights, int rank)
{
    const ht_low_bit *w = &weights->low_bit;
    ht_tensor shape = {.dtype = HT_I8, .rank = rank, .shape = {w->matrices}};
    shape.shape[rank - 2] = w->rows;
    shape.shape[rank - 1] = w->columns;
    ht_leave_in_place(weights, &shape);
    weights->format = HT_LOW_BIT_CODES;
}

ht_status ht_open_weights(const char *operation, const char *name, ht_weights *weights,
                          const ht_tensor *w)
{
    HT_TRY(ht_check_values_or_int8(operation, name, w));
    if (w->dtype == HT_I8 && (w->rank == 2 || w->rank == 3) &&
        ht_view_as_low_bit(&weights->low_bit, w))
        hold_as_low_bit(weights, w->rank);
    else
        ht_leave_in_place(weights, w);
    return HT_OK;
}

ht_status ht_open_quantized(const char *operation, const char *name, ht_weights *weights,
                            const ht_quantized *w)
{
    HT_TRY(ht_check_quantized(operation, name, &weights->low_bit, w));
    hold_as_low_bit(weights, w->codes.rank);
    return HT_OK;
}

void ht_place_weight_matrix(ht_weight_matrix *matrix, const ht_weights *w, int64_t batch,
                            int64_t rows, bool is_group)
{
    int rank = w->tensor.rank;
    int64_t index[HT_MAX_RANK], depth = w->tensor.shape[rank - 1];
    ht_unravel(index, batch, rank - 2, w->tensor.shape);
    index[rank - 2] = is_group ? batch * rows : 0;
    index[rank - 1] = 0;
    ht_matrix *codes = &matrix->codes;
    if (w->format == HT_LOW_BIT_CODES) {
        *codes = (ht_matrix){.columns = depth};
        matrix->low_bit =
            (ht_low_bit_window){&w->low_bit, rank > 2 ? batch : 0, {0, rows}, {0, depth}};
    } else {
        ht_place_matrix(codes, &w->tensor, index, rank - 2, rank - 1);
    }
    codes->rows = rows;
    matrix->format = w->format;
    matrix->panel_rows = w->panel_width;
    matrix->panel_bytes = w->panel_bytes;
    if (!w->panel_bytes)
        return;
    codes->row_stride = ht_code_bytes(w->format, ht_is_pair_format(w->format) ? 2 : 1);
    codes->column_stride = ht_code_bytes(w->format, w->panel_width);
    codes->data = w->panels;
    if (batch)
        codes->data += batch * (rank > 2 ? w->matrix_bytes
                                         : ht_ceil_div(rows, w->panel_width) * w->panel_bytes);
}
