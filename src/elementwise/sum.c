/* Hands a sum's terms to the kernel, with a subtotal whenever there are more than it takes. */
#include "elementwise/sum.h"

ht_status ht_reserve_sum(ht_iterator *iterator, size_t terms, double nanoseconds)
{
    iterator->buffered |= terms > HT_MOST_TERMS;
    int buffers = terms > HT_MOST_TERMS ? HT_MOST_TERMS + 2 : (int)terms + 1;
    return ht_reserve_iterator(iterator, buffers, nanoseconds + 0.02 * (double)terms);
}

void ht_start_sum(ht_sum *sum, ht_tile *tile, size_t terms)
{
    sum->tile = tile;
    sum->count = 0;
    sum->largest = 0;
    if (terms > HT_MOST_TERMS)
        sum->subtotal = ht_open_buffer(tile);
}

static void add_up(const ht_sum *sum, const ht_destination *to, ht_activation activation)
{
    const ht_iterator *iterator = sum->tile->iterator;
    HT_KERNELS(ht_sum_kernels, iterator->call)
        ->sum(to, sum->terms, sum->count, activation, iterator->result->dtype == HT_F32,
              sum->largest);
}

ht_term *ht_next_term(ht_sum *sum)
{
    if (sum->count == HT_MOST_TERMS) {
        add_up(sum, &sum->subtotal, HT_NO_ACTIVATION);
        sum->terms[0] = (ht_term){.values = sum->subtotal.at, .weight = 1};
        sum->count = 1;
        sum->tile->next_buffer =
            (float *)sum->subtotal.at.data + sum->tile->iterator->buffer_floats;
    }
    ht_term *term = &sum->terms[sum->count++];
    *term = (ht_term){.weight = 1};
    return term;
}

void ht_finish_sum(ht_sum *sum, ht_activation activation)
{
    const ht_iterator *iterator = sum->tile->iterator;
    ht_destination to = ht_open_tile(sum->tile, iterator->result, &iterator->encoding);
    add_up(sum, &to, activation);
    ht_finish_tile(sum->tile, iterator->result, &iterator->encoding, &to);
}
