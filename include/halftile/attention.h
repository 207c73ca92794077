/* Fused attention. docs/attention.md explains the routes that it takes. */
#ifndef HALFTILE_ATTENTION_H
#define HALFTILE_ATTENTION_H

#include <halftile/context.h>
#include <halftile/tensor.h>

#define HT_MAX_HEAD_SIZE 1024

#define HT_OFFSET_UNSET INT64_MIN
#define HT_OFFSET_END (INT64_MIN + 1) /* the last query stands at the last valid key */
#define HT_UNBOUNDED INT64_MAX

/* The multiply-adds behind a call's result, in whole blocks, by the arithmetic that did them. */
typedef struct ht_attention_report {
    uint64_t int16_products;
    uint64_t f32_products;
    uint64_t bf16_products;
} ht_attention_report;

/* "Batch" means the axes before the heads. */
typedef struct ht_attention_options {
    size_t size;
    ht_rounding rounding;
    ht_math math;

    /* Scores are scale * q.k, then softcap * tanh(score / softcap), then the mask. */
    float scale;   /* zero and negative are legal; the default, NaN, stands for 1 / sqrt(D) */
    float softcap; /* positive; the default, infinity, caps nothing */
    /* Broadcasts to [..., Hq, L, S]. HT_BOOL attends where true. A value type is added, and only
     * -inf hides. Default NULL, as for every tensor here. */
    const ht_tensor *mask;

    /* Query i stands at key position i + q_offset, and sees the keys from `window_before` before it
     * to `window_after` after it, inclusive; with `causal`, none after it. */
    bool causal;
    int64_t window_before, window_after; /* at least 0; default HT_UNBOUNDED */
    /* Of either sign, or HT_OFFSET_END; 0 is PyTorch's top-left. The default, HT_OFFSET_UNSET, is
     * refused when position matters and is ambiguous: a sequence's L differs from its S, or there
     * are kv_lengths. */
    int64_t q_offset;
    const ht_tensor *q_offsets; /* in its place, integers that broadcast to the batch */

    /* Integers from 0 to S that broadcast to the batch. Keys, values and scales past them are never
     * read. */
    const ht_tensor *kv_lengths;

    /* Sequences of any lengths, end to end. Each has B + 1 integers, which rise from 0 to the
     * number of tokens. With `q_starts`, q is [Hq, L, D] for the L tokens of all sequences, and the
     * mask and the results have those rows. With `kv_starts`, k is [Hkv, S, D], and the mask has
     * those columns. Positions and lengths count within each sequence. */
    const ht_tensor *q_starts, *kv_starts;
    /* In place of `kv_starts`, integers [B, most pages]. k is then [P, Hkv, page, D], and key j of
     * sequence b is row j % page of page pages[b][j / page]. Entries past a sequence's length may
     * hold anything; those behind a window must still name some page. A mask needs only the columns
     * of the longest sequence. */
    const ht_tensor *pages;

    const ht_tensor *sinks; /* [Hq]: one more score per head, which has no value */

    const ht_tensor *lse; /* a result, f32 [..., Hq, L]: the natural log of the denominator */
    ht_attention_report *report; /* a result; default NULL */
} ht_attention_options;
HT_API ht_attention_options ht_attention_defaults(void);

/* out [..., Hq, L, Dv] = softmax(scores) v, for q [..., Hq, L, D], k [..., Hkv, S, D] and
 * v [..., Hkv, S, Dv], all of one rank. Query head h uses key head h / (Hq / Hkv). A batch axis of
 * q, k or v may be 1, and broadcasts. Matrices are a single head. k and v may be HT_I8 with scales,
 * and may overlap: in latent attention, v is a slice of k.
 *
 * A row that sees no key is zero, with lse -inf or its sink. Hidden keys and values, and other
 * queries, change no bit of a row, even as NaN; a NaN in a visible one reaches it. */
HT_API ht_status ht_attention(ht_context *context, const ht_tensor *out, const ht_tensor *q,
                              const ht_tensor *k, const ht_tensor *v,
                              const ht_attention_options *options);

typedef struct ht_append_options {
    size_t size;
    ht_rounding rounding;
    bool given_scales; /* read the caches' scales instead of choosing them; default false */
    /* As in the call to ht_attention that follows, so the lengths count the new tokens. */
    const ht_tensor *kv_lengths, *q_starts, *kv_starts, *pages;
} ht_append_options;
HT_API ht_append_options ht_append_defaults(void);

/* Writes each sequence's new keys and values as its last ones. `k` and `v` are laid out as
 * ht_attention's q is, and the caches as its k and v. `v_cache` and `v` may both be NULL.
 *
 * A cache with scales gets those of ht_quantize, and its codes. Only scales that belong to one head
 * of one token can be chosen. A stream's positions are those of casting k, and then v.
 * Two new tokens for one place are refused. Nothing checks that no other sequence reads that place,
 * so copy a shared page before it grows. */
HT_API ht_status ht_append_kv(ht_context *context, const ht_tensor *k_cache,
                              const ht_tensor *v_cache, const ht_tensor *k, const ht_tensor *v,
                              const ht_append_options *options);

#endif
