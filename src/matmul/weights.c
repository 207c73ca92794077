#include "matmul/weights.h"

#include "core/check.h"
#include "core/view.h"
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
