/* Moves dense rows from any type to any other, through their scales if they have some. */
#ifndef HT_KERNELS_CAST_H
#define HT_KERNELS_CAST_H

#include "kernels/rows.h"
#include "kernels/table.h"

typedef struct ht_scaling {
    bool divides;     /* instead of multiplying */
    float limit;      /* unless 0, the largest magnitude of a finite value's quotient */
    int64_t prefetch; /* unless 0, the bytes from each element to one that will be read soon */
} ht_scaling;
#define HT_MULTIPLY ((ht_scaling){0})

/* An element's scale is
 * values[(row + row_origin) / row_block * pitch + ((column + column_origin) >> column_shift)].
 * Unless the shift is 0, each whole vector of a row has one scale. */
typedef struct ht_scale_grid {
    const float *values;
    int64_t pitch, row_block, row_origin, column_origin;
    int column_shift;
    ht_scaling scaling;
} ht_scale_grid;

typedef struct ht_cast_kernels {
    void (*cast)(const ht_destination *to, const ht_rows *from);
    void (*rescale)(const ht_destination *to, const ht_rows *from, const ht_scale_grid *scales);
    /* A cast to f32 with less to set up, which also reads HT_E8M0 and HT_BOOL. */
    void (*decode)(float *to, int64_t pitch, const ht_rows *from, int64_t rows, int64_t columns);
} ht_cast_kernels;
HT_DECLARE_KERNELS(ht_cast_kernels);

#endif
