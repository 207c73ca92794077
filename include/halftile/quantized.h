/* Weights of 4 to 8 bits, read where they lie. docs/weights.md has each layout. */
#ifndef HALFTILE_QUANTIZED_H
#define HALFTILE_QUANTIZED_H

#include <halftile/elementwise.h>

/* Weights [N, K], or a stack of them [E, N, K]. Along K, each group of weights shares a scale.
 *
 *     format             a code is             group      a weight is
 *     "int8", "uint8"    a byte                any        (code - zero) * scale
 *     "int4"             0 to 15               any        (code - zero) * scale
 *     "mxfp4"            E2M1                  32         code * scale
 *     "nvfp4"            E2M1                  16         code * (scale * tensor_scale)
 *
 * Codes of four bits lie two to a byte, the first in the low half. GGUF's blocks hold their own
 * scales, and are named as there: "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K" and "MXFP4".
 *
 * A tensor that a format does not have is left zeroed. */
typedef struct ht_quantized {
    const char *format;
    int64_t columns; /* K: whole groups or blocks, but "any" group may be cut short at the end */
    /* [..., N, bytes], with a row's bytes side by side; HT_I8 for "int8", and otherwise HT_U8. A
     * row has the bytes that its codes need, which "int4" and "uint8" may pad to a multiple of 4.
     */
    ht_tensor codes;
    /* Where it is "any": a multiple of 16, or at least K. Otherwise 0, or the format's own. */
    int64_t group;
    /* [..., N, groups]: f32, f16, bf16, HT_E8M0 or HT_E4M3FN. */
    ht_tensor scales;
    /* Optional, for integers: of the scales' shape and the codes' type. The default is the middle
     * code: 0 for "int8", 128 for "uint8" and 8 for "int4". */
    ht_tensor zeros;
    /* For "nvfp4": f32, which broadcasts to [..., N]. */
    ht_tensor tensor_scale;
} ht_quantized;

/* HT_OK if the sizes, types and strides of `w` fit together. Every call that takes one checks it
 * so. */
HT_API ht_status ht_validate_quantized(const ht_quantized *w);

typedef struct ht_quantize_weights_options {
    size_t size;
    bool given_scales; /* read out's scales and zeros, and write only its codes; default false */
} ht_quantize_weights_options;
HT_API ht_quantize_weights_options ht_quantize_weights_defaults(void);

/* Makes `out`, in any format but GGUF's, hold w [..., N, K]. Each group gets the best of
 * several scales, and each weight the code that is nearest to the f32 quotient w / scale.
 * The bytes are the same on every instruction set. NaN and infinity are refused.
 *
 * Unless they are given, integers have scales of f32, f16 or bf16. They get zero points if `out`
 * has a tensor for them, and otherwise scales of either sign. "mxfp4" has scales of HT_E8M0.
 * "nvfp4" has scales of HT_E4M3FN, and a power of two as its tensor scale: one for all, or [E, 1].
 * A magnitude above 2^126, or too large for f16 scales, is refused. */
HT_API ht_status ht_quantize_weights(ht_context *context, const ht_quantized *out,
                                     const ht_tensor *w,
                                     const ht_quantize_weights_options *options);

/* out [..., N, K] = the values of w, each rounded to f32 and then to out's type. */
HT_API ht_status ht_cast_quantized(ht_context *context, const ht_tensor *out, const ht_quantized *w,
                                   const ht_cast_options *options);

#endif
