/* Like outlet.h, for a result whose pixels lie side by side, as PyTorch's do. */
#ifndef HT_OPS_LINE_OUTLET_H
#define HT_OPS_LINE_OUTLET_H

#include "ops/layer.h"
#include "ops/outlet.h"

/* Stochastic rounding draws its bits a pixel at a time, so it rules lines out. */
bool ht_can_write_lines(const ht_result *result, const ht_layer *layer);

/* For some filters, and a rectangle within an image. */
typedef struct ht_line_writer {
    const ht_result *result;
    int64_t width; /* of the result's lines */
    ht_rectangle results;
    int64_t filter, filters;
    float *bias,
        *sums; /* scratch for each filter; and for each sum, unless the epilogue is plain */
} ht_line_writer;

ht_line_outlet ht_open_line_outlet(const ht_line_writer *writer);
void ht_close_line_outlet(const ht_line_writer *writer);

#endif
