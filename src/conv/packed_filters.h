/* Filters that ht_pack has prepared. */
#pragma once

#include "conv/filter_survey.h"
#include "matmul/packed.h"

typedef struct ht_packed_filters {
    ht_packed packed;
    int64_t shape[4];
    ht_filter_survey survey;
    bool suits_winograd;
    const float *winograd; /* their transform; NULL if it does not suit them, or they are compact */
} ht_packed_filters;

/* For w [O, KH, KW, C / groups]. What it makes is the start of an ht_packed_filters. */
ht_status ht_pack_filters(ht_call *call, ht_packed **made, const ht_packed *header,
                          const ht_tensor *w);
