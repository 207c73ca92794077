/* A small job on one operand is a single tile for the calling thread. It needs no walk, whose
 * planning would take longer than the work, and no scratch. */
#ifndef HT_OPS_LONE_TILE_H
#define HT_OPS_LONE_TILE_H

#include "core/call.h"
#include "kernels/flip.h"
#include "ops/operand.h"

#include <stdalign.h>

typedef struct ht_lone_tile {
    ht_destination to;
    ht_rows codes;    /* the operand's, without its scales */
    ht_matrix scaled; /* set only if it has some */

    const ht_flip_kernels *moves;
    int64_t rows, columns; /* before any joining */
    ht_rows result;        /* which `to` may stand in for */
    int64_t used;          /* of the buffer */
    alignas(HT_CACHE_LINE) char buffer[HT_REREAD_BYTES];
} ht_lone_tile;

/* For checked tensors of one shape. It advances the random stream; the caller then runs a kernel
 * and closes the tile. False, with nothing done, for a job that is better walked. */
bool ht_open_lone_tile(ht_lone_tile *tile, const ht_call *call, const ht_tensor *result,
                       const ht_tensor *operand, const ht_rounding *rounding);

/* For a kernel that also reads `to`. */
static inline void ht_read_lone_result(const ht_lone_tile *tile)
{
    if (tile->to.at.data != tile->result.data)
        tile->moves->copy(&tile->to.at, &tile->result, tile->rows, tile->columns);
}

static inline void ht_close_lone_tile(const ht_lone_tile *tile)
{
    if (tile->to.at.data != tile->result.data)
        tile->moves->copy(&tile->result, &tile->to.at, tile->rows, tile->columns);
}

#endif
