/* Each step's formula in float64, on the inputs that the step had. Results are dense and row-major,
 * and the caller frees them. */
#ifndef EXACT_H
#define EXACT_H

#include <halftile/tensor.h>

double *exact_values(ht_tensor x);
/* x [..., M, K] times the transpose of w [..., N, K], plus `add`, if any, repeated to fit. */
double *exact_product(ht_tensor x, ht_tensor w, const ht_tensor *add);
double *exact_layer_norm(ht_tensor x, ht_tensor weight, ht_tensor bias, double eps);
/* exp(scale * (scores - the row's largest)) */
double *exact_softmax_block(ht_tensor scores, double scale);
/* Of [heads, tokens, size] tensors. */
double *exact_attention(ht_tensor q, ht_tensor k, ht_tensor v, double scale);
/* Over the first axis of `partials`. */
double *exact_reduce_gelu(ht_tensor partials, ht_tensor bias);
double *exact_scaled_add(ht_tensor x, ht_tensor y, double a, double b);

#endif
