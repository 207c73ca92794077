/* A call's sequences, and where the tokens of each lie. Queries and keys are laid out apart:
 *
 *     padded    [batch..., heads, tokens, channels]    each entry of the batch is a sequence
 *     packed    [heads, all tokens, channels]          `starts` cuts the tokens into sequences
 *     paged     [pages, heads, page, channels]         keys only; a table lists each one's pages */
#pragma once

#include "attention/kernels/cache_layout.h"
#include "core/view.h"

/* The options that say so. Each tensor may be NULL. */
typedef struct ht_batch_options {
    const ht_tensor *q_starts, *kv_starts, *pages, *kv_lengths;
    bool uses_last_keys; /* just one for each query, so earlier pages need not be checked */
} ht_batch_options;

typedef struct ht_batch {
    ht_batch_options given;
    int rank;
    int64_t shape[HT_MAX_RANK], sequences;
    int64_t queries, keys; /* that a sequence could have at most */
    ht_tensor kv_lengths;  /* with the batch's shape */
} ht_batch;

typedef struct ht_sequence {
    int64_t number;
    /* Of its first token, in tensors with the batch's axes and three more. */
    int64_t query_index[HT_MAX_RANK], key_index[HT_MAX_RANK];
    int64_t queries, keys;
} ht_sequence;

static inline bool ht_is_padded(const ht_batch *batch)
{
    return !batch->given.q_starts && !batch->given.kv_starts && !batch->given.pages;
}

/* Checks the options against three checked tensors, whose `names` are for errors. It then gives
 * the tensors the batch's axes, which are of length 1 in a packed one. */
ht_status ht_check_batch(const char *operation, ht_batch *batch, ht_batch_options given,
                         ht_tensor *q, ht_tensor *k, ht_tensor *v, const char *const names[3]);
/* Checks integers that have one entry for each sequence, and gives them the batch's shape. */
ht_status ht_check_per_sequence(const char *operation, const char *name, ht_tensor *stretched,
                                const ht_tensor *tensor, const ht_batch *batch);
/* Refuses a result that overlaps one of the options. */
ht_status ht_check_apart_from_batch(const char *operation, const char *name,
                                    const ht_tensor *result, const ht_batch *batch);

void ht_place_sequence(ht_sequence *sequence, const ht_batch *batch, int64_t number);
int64_t ht_entry_of(const ht_tensor *per_sequence, const ht_batch *batch, int64_t number);
/* The matrices along `axis`, from `index` on. */
void ht_place_stack(ht_stack *stack, const ht_tensor *tensor, const int64_t *index, int axis);
/* For the key head that the sequence's `key_index` names. */
void ht_place_cache(ht_cache *cache, const ht_tensor *tensor, const ht_batch *batch,
                    const ht_sequence *sequence);
