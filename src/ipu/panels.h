/* The IPU's layout, [ceil(columns / 16), rows, 16]. */
#pragma once

#include "elementwise/tile.h"

ht_status ht_check_panels(const char *operation, const char *name, const ht_tensor *tensor);

/* A view, with no data, of the [rows, columns] that the panels hold. It is for starting an
 * iterator. */
const ht_tensor *ht_unfold_panels(ht_tensor *rows, const ht_tensor *panels);

/* These are for an iterator by rows over [rows, columns]; the first stands for ht_add_operand. */
void ht_expect_panels(ht_iterator *iterator);
ht_rows ht_read_panels(ht_tile *tile, const ht_tensor *panels);
ht_destination ht_open_panels(ht_tile *tile, const ht_tensor *panels);
void ht_finish_panels(const ht_tile *tile, const ht_tensor *panels, const ht_rows *buffer);
