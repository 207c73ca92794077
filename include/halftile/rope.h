/* Rotary position embeddings. */
#ifndef HALFTILE_ROPE_H
#define HALFTILE_ROPE_H

#include <halftile/context.h>
#include <halftile/tensor.h>

typedef struct ht_rope_options {
    size_t size;
    ht_rounding rounding;
    bool interleaved; /* pair i is channels 2i and 2i + 1; by default it is i and i + R / 2 */
} ht_rope_options;
HT_API ht_rope_options ht_rope_defaults(void);

/* Turns the first R channels of `x` in pairs, and casts the others. Pair i, (a, b), becomes
 *
 *     (a * cos[i] - b * sin[i], b * cos[i] + a * sin[i])
 *
 * `x` and `out` are [..., D], and `out` may be exactly `x`. `cos` and `sin` are [..., R / 2], where
 * R is at most D, and their other axes broadcast to those of `x`. */
HT_API ht_status ht_rope(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                         const ht_tensor *cos, const ht_tensor *sin,
                         const ht_rope_options *options);

#endif
