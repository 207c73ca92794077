/* A checked call of conv2d whose result is not empty, and the routes that plan and run it. */
#ifndef HT_CONV_CONV_H
#define HT_CONV_CONV_H

#include "conv/layer.h"
#include "matmul/packed.h"
#include "matmul/result.h"

enum {
    HT_SHORTEST_DROPPED_LINE = 32 /* gaps between shorter ones cost a copy more than they save */
};

typedef struct ht_convolution {
    const ht_tensor *w; /* one of these two is NULL */
    const ht_packed *packed;
    ht_math math;
    ht_tensor x;
    ht_layer layer;
    ht_result result;
} ht_convolution;

static inline const int64_t *ht_filter_shape(const ht_convolution *conv)
{
    return conv->packed ? conv->packed->shape : conv->w->shape;
}

static inline void ht_flush_for_layer(ht_call *call, const ht_convolution *conv)
{
    const ht_tensor *w = conv->packed ? &conv->packed->weights.tensor : conv->w;
    ht_flush_if_harmless(call, &conv->result, &conv->x, w, conv->math);
}

ht_status ht_convolve_depthwise(ht_call *call, ht_convolution *conv);
/* By the direct route, or by Winograd's. */
ht_status ht_convolve_dense(ht_call *call, ht_convolution *conv);

#endif
