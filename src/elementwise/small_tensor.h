/* A small job on one operand is a single tile for the calling thread. It needs no iterator, whose
 * planning would take longer than the work, and no scratch. */
#pragma once

#include "core/call.h"
#include "formats/kernels/transpose.h"
#include "formats/operand.h"

#include <stdalign.h>

typedef struct ht_small_tensor {
    ht_destination to;
    ht_rows codes;    /* the operand's, without its scales */
    ht_matrix scaled; /* set only if it has some */

    const ht_transpose_kernels *moves;
    int64_t rows, columns; /* before any joining */
    ht_rows result;        /* which `to` may stand in for */
    int64_t used;          /* of the buffer */
    alignas(HT_CACHE_LINE) char buffer[HT_REREAD_BYTES];
} ht_small_tensor;

/* For checked tensors of one shape. It advances the random stream; the caller then runs a kernel
 * and closes the tile. False, with nothing done, for a job that is better left to an iterator. */
bool ht_open_small_tensor(ht_small_tensor *tile, const ht_call *call, const ht_tensor *result,
                          const ht_tensor *operand, const ht_rounding *rounding);

/* For a kernel that also reads `to`. */
static inline void ht_read_small_result(const ht_small_tensor *tile)
{
    if (tile->to.at.data != tile->result.data)
        tile->moves->copy(&tile->to.at, &tile->result, tile->rows, tile->columns);
}

static inline void ht_close_small_tensor(const ht_small_tensor *tile)
{
    if (tile->to.at.data != tile->result.data)
        tile->moves->copy(&tile->result, &tile->to.at, tile->rows, tile->columns);
}
