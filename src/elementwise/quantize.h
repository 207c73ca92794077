/* The steps of ht_quantize that appending to a cache takes too. */
#pragma once

#include "core/call.h"
#include "elementwise/kernels/quantize.h"
#include "formats/kernels/rescale.h"

#include <halftile/elementwise.h>

typedef struct ht_quantizer {
    ht_scale_rule rule;
    ht_scaling scaling;
} ht_quantizer;
ht_quantizer ht_quantizer_for(ht_dtype codes, const ht_quantize_options *options);

/* Whether the checked `x` can be written to the checked `out`, which has scales. Only their bytes
 * are compared, and not their shapes. `names` are theirs, and that of the scales. */
ht_status ht_check_quantizing(ht_call *call, const ht_tensor *out, const ht_tensor *x,
                              const char *const names[3], const ht_quantize_options *options);

/* Writes the scales of `scaled`, which has whole blocks. `maxima` has room for a float for each. */
void ht_choose_scales(const ht_call *call, const ht_matrix *scaled, const ht_rows *x, float *maxima,
                      ht_scale_rule rule);
