/* Planning an iterator takes longer than casting or adding a few hundred elements. So the calling
 * thread hands small dense tensors straight to a kernel, as one row. */
#pragma once

#include "formats/operand.h"

enum {
    HT_SMALL_ELEMENTS = 1 << 15 /* too little work for a second thread */
};

/* For checked tensors of one shape. False, with nothing done, if they need an iterator. Otherwise
 * it advances the random stream, and the caller must run its kernel. */
static inline bool ht_open_small_tensor(ht_destination *to, ht_rows *from, const ht_tensor *result,
                                        const ht_tensor *operand, const ht_rounding *rounding)
{
    int64_t count = 1;
    for (int axis = result->rank - 1; axis >= 0; count *= result->shape[axis--])
        if (result->shape[axis] != 1 &&
            (result->strides[axis] != count || operand->strides[axis] != count))
            return false;
    if (count == 0 || count > HT_SMALL_ELEMENTS || operand->scales.data)
        return false;
    *from = (ht_rows){operand->data, 0, operand->dtype};
    *to = (ht_destination){
        {result->data, 0, result->dtype}, 1, count, ht_start_encoding(rounding, result)};
    return true;
}
