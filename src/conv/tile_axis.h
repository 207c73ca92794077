/* How Winograd's tiles cover one axis of the results. Under a dilation, every so many results meet
 * the same pixels, as a plain layer's neighbours do. Each such phase has its own run of tiles. */
#pragma once

#include "conv/axis.h"
#include "conv/kernels/winograd.h"

typedef struct ht_tile_axis {
    int64_t phases, tiles;
    int64_t run, long_runs; /* the phases after those have one tile less */
} ht_tile_axis;

static inline ht_tile_axis ht_tile_axis_of(const ht_conv_axis *axis)
{
    int64_t phases = axis->dilation, run = ht_ceil_div(axis->outputs, phases * HT_TILE_SIDE);
    int64_t long_runs = ht_min(axis->outputs - (run - 1) * HT_TILE_SIDE * phases, phases);
    return (ht_tile_axis){phases, (run - 1) * phases + long_runs, run, long_runs};
}

static inline int64_t ht_first_of_tile(const ht_tile_axis *axis, int64_t tile)
{
    if (axis->phases == 1)
        return tile * HT_TILE_SIDE;
    int64_t later = tile - axis->long_runs * axis->run;
    if (later < 0)
        return tile / axis->run + tile % axis->run * HT_TILE_SIDE * axis->phases;
    return axis->long_runs + later / (axis->run - 1) +
           later % (axis->run - 1) * HT_TILE_SIDE * axis->phases;
}

static inline int64_t ht_tile_of_result(const ht_tile_axis *axis, int64_t result)
{
    if (axis->phases == 1)
        return result / HT_TILE_SIDE;
    int64_t phase = result % axis->phases;
    return phase * (axis->run - 1) + ht_min(phase, axis->long_runs) +
           result / axis->phases / HT_TILE_SIDE;
}
