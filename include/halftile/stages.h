/* Attention in parts: the IPU's two stages of FlashAttention, and the join of finished parts.
 * With HT_ROWS, every tensor of a stage may have the same further leading axes. */
#ifndef HALFTILE_STAGES_H
#define HALFTILE_STAGES_H

#include <halftile/context.h>
#include <halftile/tensor.h>

typedef struct ht_softmax_block_options {
    size_t size;
    ht_rounding rounding; /* of the weights */
    int64_t keys;         /* columns from here on are ignored; default HT_ALL_KEYS */
    ht_layout layout;     /* of `scores` and `weights`; default HT_ROWS */
} ht_softmax_block_options;
#define HT_ALL_KEYS INT64_MAX
HT_API ht_softmax_block_options ht_softmax_block_defaults(void);

/* For each row of `scores` [rows, columns], over its visible keys:
 *
 *     row_max = max(scale * scores)
 *     weights = exp(scale * scores - row_max)
 *     row_sum = sum(weights)
 *
 * `scale` is finite, and a score of -inf hides its key whatever it is. Hidden and ignored keys get
 * weight 0, and a row with no visible key has row_max -inf and row_sum 0. `row_max` and `row_sum`
 * are f32 [rows], and the sum is of the weights before rounding. `weights` may be exactly
 * `scores`. */
HT_API ht_status ht_softmax_block(ht_context *context, const ht_tensor *weights,
                                  const ht_tensor *row_max, const ht_tensor *row_sum,
                                  const ht_tensor *scores, float scale,
                                  const ht_softmax_block_options *options);

typedef struct ht_merge_block_options {
    size_t size;
    ht_layout layout; /* of `values`; default HT_ROWS */
} ht_merge_block_options;
HT_API ht_merge_block_options ht_merge_block_defaults(void);

/* Folds one block's `values` (its weights times its v), `row_max` and `row_sum` into the running
 * `acc` [rows, Dv], `acc_max` and `acc_sum` [rows]. All but `values` are f32.
 *
 *     top = max(acc_max, row_max)    p = exp(acc_max - top)    q = exp(row_max - top)
 *     acc = p * acc + q * values     acc_sum = p * acc_sum + q * row_sum     acc_max = top
 *
 * A row whose row_max is -inf adds nothing. With `first` the running state is not read. With
 * `last`, acc is then divided by acc_sum; a row that has seen no key is zero. */
HT_API ht_status ht_merge_block(ht_context *context, const ht_tensor *acc, const ht_tensor *acc_max,
                                const ht_tensor *acc_sum, const ht_tensor *values,
                                const ht_tensor *row_max, const ht_tensor *row_sum, bool first,
                                bool last, const ht_merge_block_options *options);

typedef struct ht_merge_attention_options {
    size_t size;
    ht_rounding rounding;
} ht_merge_attention_options;
HT_API ht_merge_attention_options ht_merge_attention_defaults(void);

/* Joins `count` results of ht_attention over disjoint sets of keys. `out` and each of `outs` are
 * [..., Dv]; `lse`, which may be NULL, and each of `lses` are f32 [...]. A part whose lse is -inf
 * adds nothing. `out` and `lse` may be exactly one of the parts. */
HT_API ht_status ht_merge_attention(ht_context *context, const ht_tensor *out, const ht_tensor *lse,
                                    const ht_tensor *outs, const ht_tensor *lses, size_t count,
                                    const ht_merge_attention_options *options);

#endif
