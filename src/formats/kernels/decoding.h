/* The state of a kernel that decodes rows into other rows, with nothing to round. */
#pragma once

#include "formats/kernels/decode.h"
#include "formats/rows.h"

typedef struct {
    decoder type;
    ht_rows codes, results;
    const char *from;
    char *to;
} decoding;

INLINE void seek_decoding(void *state, int64_t row)
{
    decoding *at = state;
    at->from = ht_row(&at->codes, row);
    at->to = ht_row(&at->results, row);
}
