/* Normalization over the last axis. `weight` and `bias` are [columns] or NULL. */
#ifndef HALFTILE_NORMS_H
#define HALFTILE_NORMS_H

#include <halftile/context.h>
#include <halftile/tensor.h>

typedef struct ht_norm_options {
    size_t size;
    ht_rounding rounding;
    float eps;           /* at least 0; default 1e-5 for layer norm and 1e-6 for RMS norm */
    float weight_offset; /* added in f32 to `weight`, which it needs; default 0, and Gemma's is 1 */

    /* NULL, the default, or a tensor of x's shape: residual += x, and `out` is the norm of that sum
     * as it was stored. The bits are those of ht_scaled_add with default options and then the norm,
     * so `rounding` applies to `out` alone.
     *
     * Any of `out`, `x` and `residual` may be exactly another. Where `out` is `residual`, as in a
     * post-norm model, the norm replaces the sum. Any other overlap with `residual` is refused. */
    const ht_tensor *residual;
} ht_norm_options;
HT_API ht_norm_options ht_layer_norm_defaults(void);
HT_API ht_norm_options ht_rms_norm_defaults(void);

/* out = (x - mean) / sqrt(variance + eps) * weight + bias */
HT_API ht_status ht_layer_norm(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                               const ht_tensor *weight, const ht_tensor *bias,
                               const ht_norm_options *options);

/* out = x / sqrt(mean(x^2) + eps) * weight */
HT_API ht_status ht_rms_norm(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                             const ht_tensor *weight, const ht_norm_options *options);

#endif
