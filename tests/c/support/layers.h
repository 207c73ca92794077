/* Convolutions in float64, and layers to try against them. */
#ifndef TESTS_LAYERS_H
#define TESTS_LAYERS_H

#include "products.h"

typedef struct layer {
    extents x, w;
    ht_conv_geometry geometry;
} layer;

/* The shape of the result, and the padding before each axis. */
typedef struct placement {
    extents out;
    int64_t before[2];
} placement;

placement place_layer(const layer *l);
product reference_conv(const layer *l, array x, array w, double norm_error);
/* Beyond plain f32, relative to the norms of the patch and the filter. */
double promised_error(const layer *l, ht_math math, ht_dtype out_type);
void run_conv(const ht_tensor *out, const ht_tensor *x, const ht_tensor *w, const ht_tensor *bias,
              const ht_conv2d_options *options);
ht_conv2d_options options_for(const layer *l);
void check_conv(const layer *l, const ht_tensor *x, const ht_tensor *w, ht_dtype out_type);
void check_layer(layer l);
layer plain_layer(extents x, int64_t filters, int64_t kernel, int64_t stride, int64_t padding);
layer random_layer(int64_t groups, int64_t channels, int64_t filters);
void check_plain_conv(const layer *l, const ht_tensor *x, const ht_tensor *w, ht_dtype out_type);
/* Without strides, scales or a random epilogue, so that kernels read x and write the result where
 * they lie. */
void check_dense_layer(layer l);
void give_one_scale(ht_tensor *tensor, double scale);
layer pointwise_groups(int64_t groups, int64_t channels);
void check_constant_result(const layer *l, const ht_tensor *x, const ht_tensor *w, ht_math math,
                           double expected);

#endif
