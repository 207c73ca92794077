/* The experts that rows have chosen. */
#pragma once

#include "core/error.h"

#include <halftile/tensor.h>

/* For a checked tensor of integers, each of which must be one of `count` experts. */
ht_status ht_check_experts(const char *operation, const ht_tensor *experts, int64_t count);

/* Lists its elements, by their row-major numbers, expert by expert. `starts` gets where each of the
 * `count` experts begins in `order`, and then the end. */
void ht_sort_by_expert(int64_t *order, int64_t *starts, const ht_tensor *experts, int64_t count);
