/* Checks the shapes and the geometry of a convolution. */
#pragma once

#include "conv/layer.h"

#include <halftile/products.h>

/* What can be checked without x. With `allows_any`, a setting may be HT_ANY. */
ht_status ht_check_geometry(const char *operation, const ht_conv_geometry *geometry,
                            const int64_t w_shape[4], bool allows_any);

/* Sets all of a layer but its `x`. */
ht_status ht_place_layer(const char *operation, ht_layer *layer, const int64_t x_shape[4],
                         const int64_t w_shape[4], const ht_conv_geometry *geometry);

/* A call's geometry against that which its weights were packed for. */
ht_status ht_check_same_geometry(const char *operation, const ht_conv_geometry *asked,
                                 const ht_conv_geometry *packed);
