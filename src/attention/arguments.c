/* Checks ht_attention's arguments, and presents them as a list of sequences. */
#include "attention/attention.h"

#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "formats/operand.h"

#include <math.h>
#include <string.h>

ht_attention_options ht_attention_defaults(void)
{
    return (ht_attention_options){.size = sizeof(ht_attention_options),
                                  .scale = NAN,
                                  .softcap = INFINITY,
                                  .window_before = HT_UNBOUNDED,
                                  .window_after = HT_UNBOUNDED,
                                  .q_offset = HT_OFFSET_UNSET};
}

static ht_status check_numbers(const char *operation, const ht_attention_options *options)
{
    HT_TRY(ht_check_rounding(operation, &options->rounding));
    HT_TRY(ht_check_math(operation, options->math));
    if (isinf(options->scale))
        return HT_FAIL(HT_BAD_VALUE, operation, "scale is %g, but must be finite", options->scale);
    if (!(options->softcap >= FLT_MIN))
        return HT_FAIL(HT_BAD_VALUE, operation, "softcap is %g, but must be positive",
                       options->softcap);
    if (options->window_before < 0 || options->window_after < 0)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "the window has a side of %" PRId64 ", but its sides must be at least 0",
                       ht_min(options->window_before, options->window_after));
    if (options->q_offsets && options->q_offset != HT_OFFSET_UNSET)
        return HT_FAIL(HT_BAD_VALUE, operation, "q_offset and q_offsets are both given");
    return HT_OK;
}

static ht_status check_sizes(const char *operation, ht_attention_arguments *checked)
{
    const ht_tensor *q = &checked->q, *k = &checked->k, *v = &checked->v;
    int64_t heads = checked->heads = ht_length_of(q, 2);
    int64_t key_heads = checked->key_heads = ht_length_of(k, 2);
    checked->depth = ht_length_of(q, 0);
    checked->value_depth = ht_length_of(v, 0);

    if (ht_length_of(k, 0) != checked->depth)
        return HT_FAIL(HT_BAD_VALUE, operation, "q has head size %" PRId64 " but k has %" PRId64,
                       checked->depth, ht_length_of(k, 0));
    if (ht_length_of(v, 2) != key_heads)
        return HT_FAIL(HT_BAD_VALUE, operation, "k has %" PRId64 " heads but v has %" PRId64,
                       key_heads, ht_length_of(v, 2));
    if (heads > 0 && (key_heads == 0 || heads % key_heads != 0))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "q has %" PRId64 " heads, which is no multiple of k's %" PRId64, heads,
                       key_heads);
    if (checked->depth > HT_MAX_HEAD_SIZE || checked->value_depth > HT_MAX_HEAD_SIZE)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "q has head size %" PRId64 " and v %" PRId64 ", but the limit is %d",
                       checked->depth, checked->value_depth, HT_MAX_HEAD_SIZE);
    return HT_OK;
}

static ht_status check_operands(const char *operation, ht_attention_arguments *checked,
                                const ht_tensor *out, const ht_tensor *q, const ht_tensor *k,
                                const ht_tensor *v)
{
    static const char *const names[] = {"q", "k", "v"};
    const ht_attention_options *options = &checked->options;
    ht_batch_options layout = {options->q_starts, options->kv_starts, options->pages,
                               options->kv_lengths, .uses_last_keys = false};
    checked->q = *q;
    checked->k = *k;
    checked->v = *v;
    HT_TRY(ht_check_batch(operation, &checked->batch, layout, &checked->q, &checked->k, &checked->v,
                          names));
    HT_TRY(check_sizes(operation, checked));

    int rank = checked->q.rank;
    int64_t shape[HT_MAX_RANK];
    memcpy(shape, checked->q.shape, sizeof shape);
    shape[rank - 1] = checked->value_depth;
    HT_TRY(ht_check_shape(operation, "out", out, q->rank, shape + (rank - q->rank)));
    ht_broadcast(&checked->out, out, rank, shape);
    return HT_OK;
}

/* A page table mostly has room for far more keys than a mask was made for. */
static ht_status find_mask_columns(const char *operation, int64_t *columns, const ht_batch *batch,
                                   const ht_tensor *mask)
{
    int64_t own = ht_length_of(mask, 0), longest = 0;
    *columns = batch->keys;
    if (!batch->given.pages || own == 1)
        return HT_OK;
    for (int64_t number = 0; number < batch->sequences; number++) {
        ht_sequence sequence;
        ht_place_sequence(&sequence, batch, number);
        longest = ht_max(longest, sequence.keys);
    }
    *columns = own;
    if (own < longest || own > batch->keys)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "mask has %" PRId64
                       " columns, but needs from the longest sequence's %" PRId64 " to the %" PRId64
                       " that pages has room for",
                       own, longest, batch->keys);
    return HT_OK;
}

/* Gives a tensor `added` more axes of length 1, at its end. */
static ht_tensor extended(const ht_tensor *tensor, int added)
{
    ht_tensor longer = *tensor;
    for (; added > 0; added--, longer.rank++) {
        longer.shape[longer.rank] = longer.scales.block[longer.rank] = 1;
        longer.strides[longer.rank] = longer.scales.strides[longer.rank] = 0;
        longer.scales.origin[longer.rank] = 0;
    }
    return longer;
}

static ht_status check_score_tensors(const char *operation, ht_attention_arguments *checked,
                                     const ht_tensor *out)
{
    const ht_attention_options *options = &checked->options;
    int rank = checked->out.rank;
    int64_t shape[HT_MAX_RANK];
    memcpy(shape, checked->out.shape, sizeof shape);
    if (options->mask) {
        const uint64_t types = HT_VALUE_TYPES | HT_ONLY(HT_BOOL);
        HT_TRY(ht_check_tensor(operation, "mask", options->mask, types));
        HT_TRY(find_mask_columns(operation, &shape[rank - 1], &checked->batch, options->mask));
        HT_TRY(ht_check_broadcast(operation, "mask", &checked->mask, options->mask, types, rank,
                                  shape));
    }
    shape[rank - 1] = 1;
    if (options->sinks) {
        HT_TRY(ht_check_tensor(operation, "sinks", options->sinks, HT_VALUE_TYPES));
        HT_TRY(ht_check_shape(operation, "sinks", options->sinks, 1, &checked->heads));
        ht_tensor sinks = extended(options->sinks, 2);
        ht_broadcast(&checked->sinks, &sinks, rank, shape);
    }
    if (options->lse) {
        HT_TRY(ht_check_result(operation, "lse", options->lse, HT_ONLY(HT_F32)));
        HT_TRY(ht_check_shape(operation, "lse", options->lse, out->rank - 1, out->shape));
        ht_tensor lse = extended(options->lse, 1);
        ht_broadcast(&checked->lse, &lse, rank, shape);
    }
    return HT_OK;
}

static ht_status check_positions(const char *operation, ht_attention_arguments *checked)
{
    const ht_attention_options *options = &checked->options;
    const ht_batch *batch = &checked->batch;
    if (options->q_offsets)
        HT_TRY(ht_check_per_sequence(operation, "q_offset", &checked->q_offsets, options->q_offsets,
                                     batch));
    bool lengths_vary = options->kv_lengths || options->q_starts || options->kv_starts;
    checked->are_alike = batch->sequences == 1 || (!options->q_offsets && !lengths_vary);
    bool matters = options->causal || options->window_before != HT_UNBOUNDED ||
                   options->window_after != HT_UNBOUNDED;
    if (!matters || options->q_offsets || options->q_offset != HT_OFFSET_UNSET)
        return HT_OK;
    for (int64_t number = 0; number < ht_min(batch->sequences, lengths_vary ? INT64_MAX : 1);
         number++) {
        ht_sequence sequence;
        ht_place_sequence(&sequence, batch, number);
        if (sequence.queries != sequence.keys || options->kv_lengths)
            return HT_FAIL(
                HT_BAD_VALUE, operation,
                "%s with %" PRId64 " queries and %" PRId64 " keys%s needs q_offset: 0 puts the "
                "first query at the first key, and \"end\" (HT_OFFSET_END) the last at the last",
                options->causal ? "causal attention" : "a window", sequence.queries, sequence.keys,
                options->kv_lengths ? " by kv_lengths" : "");
    }
    return HT_OK;
}

static ht_status check_overlaps(const char *operation, const ht_tensor *out, const ht_tensor *q,
                                const ht_tensor *k, const ht_tensor *v,
                                const ht_attention_arguments *checked)
{
    const ht_attention_options *options = &checked->options;
    const struct {
        const char *name;
        const ht_tensor *tensor;
    } inputs[] = {{"q", q},
                  {"k", k},
                  {"v", v},
                  {"mask", options->mask},
                  {"sinks", options->sinks},
                  {"q_offset", options->q_offsets}};
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        HT_TRY(ht_check_apart(operation, "out", out, inputs[i].name, inputs[i].tensor));
        HT_TRY(ht_check_apart(operation, "lse", options->lse, inputs[i].name, inputs[i].tensor));
    }
    HT_TRY(ht_check_apart_from_batch(operation, "out", out, &checked->batch));
    HT_TRY(ht_check_apart_from_batch(operation, "lse", options->lse, &checked->batch));
    return ht_check_apart(operation, "out", out, "lse", options->lse);
}

ht_status ht_check_attention(const char *operation, ht_attention_arguments *checked,
                             const ht_tensor *out, const ht_tensor *q, const ht_tensor *k,
                             const ht_tensor *v, const ht_attention_options *options)
{
    checked->options = ht_attention_defaults();
    checked->mask.data = checked->sinks.data = checked->lse.data = NULL;
    HT_TRY(ht_read_options(operation, &checked->options, options));
    HT_TRY(check_numbers(operation, &checked->options));
    HT_TRY(ht_check_tensor(operation, "q", q, HT_VALUE_TYPES));
    HT_TRY(ht_check_values_or_int8(operation, "k", k));
    HT_TRY(ht_check_values_or_int8(operation, "v", v));
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(check_operands(operation, checked, out, q, k, v));
    HT_TRY(check_score_tensors(operation, checked, out));
    HT_TRY(check_positions(operation, checked));
    return check_overlaps(operation, out, q, k, v, checked);
}

/* offset + distance, kept where adding an index to it cannot overflow but still out of reach. */
static int64_t reach(int64_t offset, int64_t distance)
{
    const int64_t far = 4 * HT_MAX_EXTENT;
    int64_t sum;
    if (ht_abs(distance) == HT_UNBOUNDED || __builtin_add_overflow(offset, distance, &sum))
        return distance < 0 ? -far : far;
    return ht_clamp(sum, -far, far);
}

void ht_place_attended(ht_attended *sequence, const ht_attention_arguments *arguments,
                       int64_t number)
{
    const ht_attention_options *options = &arguments->options;
    ht_place_sequence(&sequence->tokens, &arguments->batch, number);
    int64_t offset = options->q_offset == HT_OFFSET_UNSET ? 0 : options->q_offset;
    if (options->q_offset == HT_OFFSET_END)
        offset = sequence->tokens.keys - sequence->tokens.queries;
    if (options->q_offsets)
        offset = ht_entry_of(&arguments->q_offsets, &arguments->batch, number);
    sequence->first_seen = reach(offset, -options->window_before);
    sequence->last_seen = reach(offset, options->causal ? 0 : options->window_after);
}
