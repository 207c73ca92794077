/* Whether checked tensors share bytes. Exact: interleaved views that share none pass. */
#pragma once

#include <halftile/tensor.h>

ht_status ht_check_no_self_overlap(const char *operation, const char *name,
                                   const ht_tensor *tensor);

/* `result` shares no byte with `other` or its scales. Either may be NULL. */
ht_status ht_check_apart(const char *operation, const char *result_name, const ht_tensor *result,
                         const char *other_name, const ht_tensor *other);

/* The same, but the two may also be exactly the same elements. */
ht_status ht_check_same_or_apart(const char *operation, const char *result_name,
                                 const ht_tensor *result, const char *other_name,
                                 const ht_tensor *other);
