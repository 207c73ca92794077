/* Rearranges the axes of a checked tensor in place, with its scales. */
#pragma once

#include <halftile/tensor.h>

/* Joins neighbours among axes `first` to `last` where one stride can serve both. */
void ht_merge_axes(ht_tensor *tensor, int first, int last);
void ht_swap_last_axes(ht_tensor *tensor);
void ht_insert_axis(ht_tensor *tensor, int axis);

/* Gives a tensor at least two axes, and as few before the last as it can have. */
void ht_merge_rows(ht_tensor *tensor);
