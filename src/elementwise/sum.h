/* Adds up any number of terms over a tile, and writes the iterator's result. */
#pragma once

#include "elementwise/kernels/sum.h"
#include "elementwise/tile.h"

typedef struct ht_sum {
    ht_tile *tile;
    int count;
    float largest; /* as the kernel takes it; 0 at the start */
    ht_term terms[HT_MOST_TERMS];
    ht_destination subtotal; /* once there are more terms than the kernel takes */
} ht_sum;

/* ht_reserve_iterator for a sum of this many terms. */
ht_status ht_reserve_sum(ht_iterator *iterator, size_t terms, double nanoseconds);

void ht_start_sum(ht_sum *sum, ht_tile *tile, size_t terms);
/* Makes room for a term of weight 1. The caller then reads its values. */
ht_term *ht_next_term(ht_sum *sum);
void ht_finish_sum(ht_sum *sum, ht_activation activation);

static inline ht_term *ht_add_term(ht_sum *sum, const ht_tensor *values)
{
    ht_term *term = ht_next_term(sum);
    term->values = ht_read_tile(sum->tile, values);
    return term;
}
