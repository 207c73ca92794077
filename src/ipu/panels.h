/* What programs written for Graphcore's IPU need, beyond the elementwise operations:
 *
 *     reduce.c           adds up the partial products of a split matmul, with bias and activation
 *     softmax_block.c    attention's first stage: from a block of scores to weights
 *     merge_block.c      its second: folds that block's result into the running one
 *     metadata.c         the byte that gives an FP8 tensor's format and scale
 *
 * The first three take rows, or the IPU's own layout. That cuts a matrix into panels of 16 columns,
 * each stored whole before the next, as [ceil(columns / 16), rows, 16]. For 3 rows of 40 columns,
 * the elements lie at these offsets:
 *
 *               panel 0         panel 1         panel 2
 *     column    0 ... 15        16 ... 31       32 ... 39     padding
 *     row 0     0 ... 15        48 ... 63       96 ... 103    104 ... 111
 *     row 1     16 ... 31       64 ... 79       112 ... 119   120 ... 127
 *     row 2     32 ... 47       80 ... 95       128 ... 135   136 ... 143
 *
 * To reduce, panels are just a tensor of rank 3. The stages need whole rows, so they run an
 * iterator (elementwise/iterator.h) over [rows, columns], and this file moves each tile between
 * panels and a buffer of rows. These panels are unrelated to those of packed weights. */
#pragma once

#include "elementwise/tile.h"

ht_status ht_check_panels(const char *operation, const char *name, const ht_tensor *tensor);

/* A view with no data, of the [rows, columns] that the panels hold, to start an iterator on. */
const ht_tensor *ht_unfold_panels(ht_tensor *rows, const ht_tensor *panels);

/* For HT_BY_ROW, in place of ht_add_operand, ht_read_tile, ht_open_tile and ht_finish_tile. */
void ht_expect_panels(ht_iterator *iterator);
ht_rows ht_read_panels(ht_tile *tile, const ht_tensor *panels);
ht_destination ht_open_panels(ht_tile *tile, const ht_tensor *panels);
void ht_finish_panels(const ht_tile *tile, const ht_tensor *panels, const ht_rows *buffer);
