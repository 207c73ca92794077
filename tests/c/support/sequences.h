/* Calls of ht_attention on several sequences, and the dense call on each that they stand for. */
#ifndef TESTS_SEQUENCES_H
#define TESTS_SEQUENCES_H

#include "attention.h"
#include "caches.h"

typedef struct batch_plan {
    array queries, keys; /* of each sequence */
    token_layout q_layout, k_layout;
    int64_t page, key_heads, group, depth, width;
    ht_dtype q_type, out_type;
    cache_format k, v;
    bool latent;         /* v is the first channels of k */
    bool shares;         /* sequences may have the same keys */
    bool dense_channels; /* in q */
} batch_plan;

/* Draws all but the lengths. Queries are padded only if their numbers are equal. */
batch_plan random_plan(array queries, array keys);
/* Changes the types and head sizes to ones that are multiplied as pairs of bf16. Caches of one byte
 * keep their formats. */
batch_plan in_pairs(batch_plan plan);
/* The same, with caches of bf16. */
batch_plan all_in_bf16(batch_plan plan);
int64_t random_page_size(void);

typedef struct batch_call {
    attention_call *call;
    placement queries, keys;
    cache k, v;
    bool latent;
} batch_call;

/* With an lse and a report, and otherwise default options. */
batch_call new_batch_call(batch_plan plan);
void choose_batch_options(const batch_call *b);

/* A sequence's rows of q, the results or the mask, which have `after` more axes. */
ht_tensor rows_of(const batch_call *b, int64_t sequence, ht_tensor tensor, int after);
/* On copies of its keys and values. The results are views of the batch's. */
attention_call *sequence_call(const batch_call *b, int64_t sequence);
/* Runs the call, and holds each sequence to the promise for any data. */
void check_batch(const batch_call *b);

#endif
