/* ggml's tensors as halftile's. ggml lists four axes from the innermost, with strides in bytes. */
#pragma once

#include "backend.h"

/* NULL unless it is a quantized type that halftile reads. */
const char *format_of(const node *tensor);

bool is_float(const node *tensor);
bool is_quantized(const node *tensor);

/* Its innermost `rank` axes. Quantized rows become their bytes. */
ht_tensor view_of(const node *tensor, int rank);
ht_quantized quantized_view_of(const node *tensor, ht_tensor bytes);

/* Whether the node has nothing but its first sources and the parameters in a mask of bits. A later
 * ggml may add either, and ignoring it would give a wrong result. */
bool uses_only(const node *op, int sources, unsigned parameters);
