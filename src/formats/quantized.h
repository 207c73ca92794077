/* Checks a caller's weights of 4 to 8 bits. */
#pragma once

#include "formats/low_bit/matrix.h"

#include <halftile/quantized.h>

/* `name` is the argument's. */
ht_status ht_check_quantized(const char *operation, const char *name, ht_low_bit *checked,
                             const ht_quantized *w);

/* [..., N, K], of checked weights. Returns the rank. */
int ht_quantized_shape(int64_t shape[HT_MAX_RANK], const ht_quantized *w);

/* `result` shares no byte with any tensor of checked weights. */
ht_status ht_check_apart_from_quantized(const char *operation, const char *result_name,
                                        const ht_tensor *result, const char *name,
                                        const ht_quantized *w);

/* For a checked int8 tensor [..., N, K] of rank 2 or 3. False unless it has a dense axis, and
 * scales that change with each row or with none, in whole groups. */
bool ht_view_as_low_bit(ht_low_bit *view, const ht_tensor *int8);
