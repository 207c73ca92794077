/* ht_attention's arguments, checked, and brought to one rank and one batch shape. */
#ifndef HT_ATTENTION_ARGUMENTS_H
#define HT_ATTENTION_ARGUMENTS_H

#include <halftile/attention.h>

typedef struct ht_attention_arguments {
    ht_attention_options options;
    int batch_rank;
    int64_t heads, key_heads, queries, keys, depth, value_depth;
    /* [batch..., heads, rows, columns]. The data of one that was not given is NULL. */
    ht_tensor out, q, k, v, mask, sinks, lse;
    ht_tensor q_offsets, kv_lengths; /* [batch...] */
} ht_attention_arguments;

ht_status ht_check_attention(const char *operation, ht_attention_arguments *checked,
                             const ht_tensor *out, const ht_tensor *q, const ht_tensor *k,
                             const ht_tensor *v, const ht_attention_options *options);

/* What one entry of the batch sees: query i the keys from `first_seen` + i to `last_seen` + i. */
typedef struct ht_attention_view {
    int64_t keys, first_seen, last_seen;
} ht_attention_view;
ht_attention_view ht_attention_view_of(const ht_attention_arguments *arguments,
                                       const int64_t *batch_index);

#endif
