/* Casts, quantization, scaled add and the sum of partial results. */
#ifndef HALFTILE_ELEMENTWISE_H
#define HALFTILE_ELEMENTWISE_H

#include <halftile/context.h>
#include <halftile/tensor.h>

typedef struct ht_cast_options {
    size_t size;
    ht_rounding rounding;
} ht_cast_options;
HT_API ht_cast_options ht_cast_defaults(void);

/* out = x, of the same shape, rounded in one step. `x` may be HT_I8 with scales. */
HT_API ht_status ht_cast(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                         const ht_cast_options *options);

typedef struct ht_quantize_options {
    size_t size;
    ht_rounding rounding;
    bool given_scales; /* read out's scales instead of choosing them; default false */
    bool power_of_two; /* round chosen scales up to a power of two; default false */
} ht_quantize_options;
HT_API ht_quantize_options ht_quantize_defaults(void);

/* Writes the scales of `out` and its codes, the cast of the f32 quotient x / scale. A scale is the
 * largest finite |x| that it covers over the largest value of out's type, at least 2^-126, rounded
 * up where the scales are not f32, and at most their largest. Under it a finite value has a finite
 * code. Under a scale that was rounded up, a value within a code's step of FLT_MAX may round past
 * it, and then needs HT_SATURATE_ON to be cast back. Choosing scales for a slice that shares one
 * with elements outside it is refused, since that would change their values.
 *
 * HT_I8's codes run from -127 to 127, and always saturate. None stands for NaN or infinity, so a
 * block that holds either gets a scale of NaN, and under given scales it is refused. */
HT_API ht_status ht_quantize(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                             const ht_quantize_options *options);

typedef struct ht_scaled_add_options {
    size_t size;
    ht_rounding rounding;
} ht_scaled_add_options;
HT_API ht_scaled_add_options ht_scaled_add_defaults(void);

/* x = a * x + b * y, in place. `y` broadcasts to x's shape. With a = 0 the old x is not read. */
HT_API ht_status ht_scaled_add(ht_context *context, const ht_tensor *x, const ht_tensor *y, float a,
                               float b, const ht_scaled_add_options *options);

typedef struct ht_reduce_options {
    size_t size;
    ht_rounding rounding;
    ht_activation activation; /* default none */
    ht_layout layout;         /* of `out` and the partials; default HT_ROWS */
} ht_reduce_options;
HT_API ht_reduce_options ht_reduce_defaults(void);

/* out = activation(partials[0] + ... + partials[count - 1] + bias), summed in that order. The
 * partials, one or more, have out's shape. `bias` is [columns] or NULL; with HT_PANELS its length
 * is the true width. */
HT_API ht_status ht_reduce(ht_context *context, const ht_tensor *out, const ht_tensor *partials,
                           size_t count, const ht_tensor *bias, const ht_reduce_options *options);

#endif
