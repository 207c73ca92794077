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

/* The length of the axis that is `from_end` before the last; 1 for a matrix's heads. */
static int64_t length_of(const ht_tensor *tensor, int from_end)
{
    return from_end < tensor->rank ? tensor->shape[tensor->rank - 1 - from_end] : 1;
}

static ht_status check_sizes(const char *operation, ht_attention_arguments *checked,
                             const ht_tensor *q, const ht_tensor *k, const ht_tensor *v)
{
    if (q->rank < 2 || k->rank != q->rank || v->rank != q->rank)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "q, k and v have ranks %d, %d and %d, but need one rank of at least 2",
                       q->rank, k->rank, v->rank);
    checked->batch_rank = q->rank > 3 ? q->rank - 3 : 0;
    int64_t heads = checked->heads = length_of(q, 2);
    int64_t key_heads = checked->key_heads = length_of(k, 2);
    checked->queries = length_of(q, 1);
    checked->keys = length_of(k, 1);
    checked->depth = length_of(q, 0);
    checked->value_depth = length_of(v, 0);

    if (length_of(k, 0) != checked->depth)
        return HT_FAIL(HT_BAD_VALUE, operation, "q has head size %" PRId64 " but k has %" PRId64,
                       checked->depth, length_of(k, 0));
    if (length_of(v, 1) != checked->keys)
        return HT_FAIL(HT_BAD_VALUE, operation, "k has %" PRId64 " keys but v has %" PRId64,
                       checked->keys, length_of(v, 1));
    if (length_of(v, 2) != key_heads)
        return HT_FAIL(HT_BAD_VALUE, operation, "k has %" PRId64 " heads but v has %" PRId64,
                       key_heads, length_of(v, 2));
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

/* [batch..., heads, rows, columns], where `shape` starts with the batch. */
static const int64_t *with_matrices(int64_t *shape, int batch_rank, int64_t heads, int64_t rows,
                                    int64_t columns)
{
    shape[batch_rank] = heads;
    shape[batch_rank + 1] = rows;
    shape[batch_rank + 2] = columns;
    return shape;
}

static ht_status check_operands(const char *operation, ht_attention_arguments *checked,
                                const ht_tensor *out, const ht_tensor *q, const ht_tensor *k,
                                const ht_tensor *v)
{
    int batch_rank = checked->batch_rank, rank = batch_rank + 3;
    int64_t shape[HT_MAX_RANK];
    for (int axis = 0; axis < batch_rank; axis++) {
        shape[axis] = q->shape[axis] != 1 ? q->shape[axis] : k->shape[axis];
        shape[axis] = shape[axis] != 1 ? shape[axis] : v->shape[axis];
    }
    int64_t heads = checked->heads, key_heads = checked->key_heads, keys = checked->keys;
    bool fits =
        ht_broadcast(&checked->q, q, rank,
                     with_matrices(shape, batch_rank, heads, checked->queries, checked->depth)) &&
        ht_broadcast(&checked->k, k, rank,
                     with_matrices(shape, batch_rank, key_heads, keys, checked->depth)) &&
        ht_broadcast(&checked->v, v, rank,
                     with_matrices(shape, batch_rank, key_heads, keys, checked->value_depth));
    if (!fits)
        return HT_FAIL(HT_BAD_VALUE, operation, "q, k and v have the unlike batches %s, %s and %s",
                       ht_shape_text(batch_rank, q->shape).text,
                       ht_shape_text(batch_rank, k->shape).text,
                       ht_shape_text(batch_rank, v->shape).text);
    with_matrices(shape, batch_rank, heads, checked->queries, checked->value_depth);
    HT_TRY(ht_check_shape(operation, "out", out, q->rank, shape + (rank - q->rank)));
    ht_broadcast(&checked->out, out, rank, shape);
    checked->sequences = 1;
    for (int axis = 0; axis < batch_rank; axis++)
        checked->sequences *= shape[axis];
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
    shape[rank - 1] = checked->keys;
    if (options->mask)
        HT_TRY(ht_check_broadcast(operation, "mask", &checked->mask, options->mask,
                                  HT_VALUE_TYPES | HT_ONLY(HT_BOOL), rank, shape));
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

static ht_status check_lengths(const char *operation, const ht_tensor *lengths, int64_t keys)
{
    for (int64_t entry = 0, count = ht_element_count(lengths); entry < count; entry++) {
        int64_t index[HT_MAX_RANK];
        ht_unravel(index, entry, lengths->rank, lengths->shape);
        int64_t length = ht_integer_at(lengths, index);
        if (length < 0 || length > keys)
            return HT_FAIL(HT_BAD_VALUE, operation,
                           "kv_lengths has %" PRId64 " at entry %" PRId64 ", outside 0 to %" PRId64,
                           length, entry, keys);
    }
    return HT_OK;
}

/* A call without batch axes is a batch of one, so it may be given a list of one. */
static ht_status check_per_entry(const char *operation, const char *name, ht_tensor *stretched,
                                 const ht_tensor *tensor, const ht_attention_arguments *checked)
{
    HT_TRY(ht_check_plain(operation, name, tensor, HT_INTEGER_TYPES));
    ht_tensor given = *tensor;
    given.rank = ht_element_count(tensor) == 1 ? 0 : tensor->rank;
    return ht_check_broadcast(operation, name, stretched, &given, HT_INTEGER_TYPES,
                              checked->batch_rank, checked->out.shape);
}

static ht_status check_positions(const char *operation, ht_attention_arguments *checked)
{
    const ht_attention_options *options = &checked->options;
    if (options->q_offsets)
        HT_TRY(check_per_entry(operation, "q_offset", &checked->q_offsets, options->q_offsets,
                               checked));
    if (options->kv_lengths) {
        HT_TRY(check_per_entry(operation, "kv_lengths", &checked->kv_lengths, options->kv_lengths,
                               checked));
        HT_TRY(check_lengths(operation, options->kv_lengths, checked->keys));
    }
    checked->are_alike = checked->sequences == 1 || (!options->q_offsets && !options->kv_lengths);
    bool matters = options->causal || options->window_before != HT_UNBOUNDED ||
                   options->window_after != HT_UNBOUNDED;
    bool given = options->q_offsets || options->q_offset != HT_OFFSET_UNSET;
    if (matters && !given && (checked->queries != checked->keys || options->kv_lengths))
        return HT_FAIL(
            HT_BAD_VALUE, operation,
            "%s with %" PRId64 " queries and %" PRId64 " keys%s needs q_offset: 0 puts the "
            "first query at the first key, and \"end\" (HT_OFFSET_END) the last at the last",
            options->causal ? "causal attention" : "a window", checked->queries, checked->keys,
            options->kv_lengths ? " cut by kv_lengths" : "");
    return HT_OK;
}

static ht_status check_overlaps(const char *operation, const ht_tensor *out, const ht_tensor *q,
                                const ht_tensor *k, const ht_tensor *v,
                                const ht_attention_options *options)
{
    const struct {
        const char *name;
        const ht_tensor *tensor;
    } inputs[] = {{"q", q},
                  {"k", k},
                  {"v", v},
                  {"mask", options->mask},
                  {"sinks", options->sinks},
                  {"q_offset", options->q_offsets},
                  {"kv_lengths", options->kv_lengths}};
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        HT_TRY(ht_check_apart(operation, "out", out, inputs[i].name, inputs[i].tensor));
        HT_TRY(ht_check_apart(operation, "lse", options->lse, inputs[i].name, inputs[i].tensor));
    }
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
    HT_TRY(ht_check_tensor(operation, "k", k, HT_VALUE_TYPES));
    HT_TRY(ht_check_tensor(operation, "v", v, HT_VALUE_TYPES));
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(check_sizes(operation, checked, q, k, v));
    HT_TRY(check_operands(operation, checked, out, q, k, v));
    HT_TRY(check_score_tensors(operation, checked, out));
    HT_TRY(check_positions(operation, checked));
    return check_overlaps(operation, out, q, k, v, &checked->options);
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

ht_sequence ht_sequence_at(const ht_attention_arguments *arguments, int64_t number)
{
    const ht_attention_options *options = &arguments->options;
    ht_sequence sequence = {.first_row = number * arguments->heads * arguments->queries,
                            .queries = arguments->queries,
                            .keys = arguments->keys};
    ht_unravel(sequence.index, number, arguments->batch_rank, arguments->out.shape);
    if (options->kv_lengths)
        sequence.keys = ht_integer_at(&arguments->kv_lengths, sequence.index);
    int64_t offset = options->q_offset == HT_OFFSET_UNSET ? 0 : options->q_offset;
    if (options->q_offset == HT_OFFSET_END)
        offset = sequence.keys - sequence.queries;
    if (options->q_offsets)
        offset = ht_integer_at(&arguments->q_offsets, sequence.index);
    sequence.first_seen = reach(offset, -options->window_before);
    sequence.last_seen = reach(offset, options->causal ? 0 : options->window_after);
    return sequence;
}
