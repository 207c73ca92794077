/* Makes the call that a sample describes, and compares its outcomes. */
#include "samples.h"

#include "low_bit.h"
#include "support.h"

void set_default_options(sample *s)
{
    switch (s->operation) {
    case CAST: s->options.cast = ht_cast_defaults(); break;
    case QUANTIZE: s->options.quantize = ht_quantize_defaults(); break;
    case SCALED_ADD: s->options.scaled_add = ht_scaled_add_defaults(); break;
    case REDUCE: s->options.reduce = ht_reduce_defaults(); break;
    case RESIDUAL_NORM:
    case LAYER_NORM: s->options.norm = ht_layer_norm_defaults(); break;
    case RMS_NORM: s->options.norm = ht_rms_norm_defaults(); break;
    case ROPE: s->options.rope = ht_rope_defaults(); break;
    case SOFTMAX_BLOCK: s->options.softmax_block = ht_softmax_block_defaults(); break;
    case MERGE_BLOCK: s->options.merge_block = ht_merge_block_defaults(); break;
    case MERGE_ATTENTION: s->options.merge_attention = ht_merge_attention_defaults(); break;
    case ADAMW: s->options.adamw = ht_adamw_defaults(); break;
    case SGD: s->options.sgd = ht_sgd_defaults(); break;
    case APPEND_KV: s->options.append = ht_append_defaults(); break;
    case ATTENTION: s->options.attention = ht_attention_defaults(); break;
    case LINEAR:
    case GROUPED_LINEAR: s->options.linear = ht_linear_defaults(); break;
    case MATMUL: s->options.matmul = ht_matmul_defaults(); break;
    default: s->options.conv2d = ht_conv2d_defaults();
    }
}

const ht_tensor *argument_of(const sample *s, int index)
{
    return index < s->count && !s->arguments[index].missing ? &s->arguments[index].tensor : NULL;
}

bool has_weight(const sample *s)
{
    return s->operation == LINEAR || s->operation == GROUPED_LINEAR || s->operation == CONV2D;
}

ht_status pack_weight(ht_context *context, sample *s, const ht_pack_options *options)
{
    const ht_quantized *low_bit = s->arguments[2].low_bit;
    return low_bit ? ht_pack_quantized(context, &s->packed, low_bit, options)
                   : ht_pack(context, &s->packed, argument_of(s, 2), options);
}

ht_status pack_sample(ht_context *context, sample *s)
{
    if (!has_weight(s))
        return HT_OK;
    ht_pack_options options = ht_pack_defaults();
    if (s->operation == CONV2D)
        options.geometry = s->options.conv2d.geometry;
    return pack_weight(context, s, &options);
}

typedef struct tensor_list {
    ht_tensor at[MOST_ARGUMENTS];
    size_t count;
} tensor_list;

/* Argument `first`, and every `step`th from `second` on. NULL if the first is missing. */
static const ht_tensor *list_of(tensor_list *list, const sample *s, int first, int second, int step)
{
    list->at[0] = s->arguments[first].tensor;
    list->count = 1;
    for (int i = second; i < s->count; i += step)
        list->at[list->count++] = s->arguments[i].tensor;
    return argument_of(s, first) ? list->at : NULL;
}

static ht_any_weights weights_of(const sample *s, int index)
{
    const ht_quantized *low_bit = s->arguments[index].low_bit;
    if (index == 2 && s->packed)
        return (ht_any_weights){.packed = s->packed};
    return (ht_any_weights){low_bit ? NULL : argument_of(s, index), .quantized = low_bit};
}

static ht_status quantize_weights(ht_context *c, const sample *s)
{
    ht_quantize_weights_options options = ht_quantize_weights_defaults();
    options.size += s->options.quantize.size - sizeof s->options.quantize;
    return ht_quantize_weights(c, s->arguments[0].low_bit, argument_of(s, 1), &options);
}

ht_status call_sample(ht_context *c, sample *s)
{
    const ht_tensor *t[MOST_ARGUMENTS];
    for (int i = 0; i < MOST_ARGUMENTS; i++)
        t[i] = argument_of(s, i);
    const void *options = s->no_options ? NULL : &s->options;
    const argument *a = s->arguments;
    tensor_list parts, lses;
    s->stream.offset = s->first_offset;
    switch (s->operation) {
    case CAST:
        return a[1].low_bit ? ht_cast_quantized(c, t[0], a[1].low_bit, options)
                            : ht_cast(c, t[0], t[1], options);
    case QUANTIZE:
        return a[0].low_bit ? quantize_weights(c, s) : ht_quantize(c, t[0], t[1], options);
    case SCALED_ADD: return ht_scaled_add(c, t[0], t[1], s->a, s->b, options);
    case REDUCE:
        t[1] = list_of(&parts, s, 1, 3, 1);
        return ht_reduce(c, t[0], t[1], parts.count, t[2], options);
    case LAYER_NORM: return ht_layer_norm(c, t[0], t[1], t[2], t[3], options);
    case RMS_NORM: return ht_rms_norm(c, t[0], t[1], t[2], options);
    case RESIDUAL_NORM:
        s->options.norm.residual = t[1];
        return ht_layer_norm(c, t[0], t[2], t[3], t[4], options);
    case ROPE: return ht_rope(c, t[0], t[1], t[2], t[3], options);
    case SOFTMAX_BLOCK: return ht_softmax_block(c, t[0], t[1], t[2], t[3], s->a, options);
    case MERGE_BLOCK:
        return ht_merge_block(c, t[0], t[1], t[2], t[3], t[4], t[5], s->first, s->last, options);
    case MERGE_ATTENTION:
        t[2] = list_of(&parts, s, 2, 4, 2);
        t[3] = list_of(&lses, s, 3, 5, 2);
        return ht_merge_attention(c, t[0], t[1], t[2], t[3], parts.count, options);
    case ADAMW:
        s->options.adamw.max_mean_square = t[3];
        return ht_adamw(c, t[0], t[1], t[2], t[4], s->step, options);
    case SGD: return ht_sgd(c, t[0], t[1], t[2], s->step, options);
    case APPEND_KV:
        s->options.append.kv_lengths = t[4];
        s->options.append.pages = t[5];
        s->options.append.q_starts = t[6];
        return ht_append_kv(c, t[0], t[1], t[2], t[3], options);
    case ATTENTION:
        s->options.attention.lse = t[1];
        s->options.attention.mask = t[5];
        s->options.attention.sinks = t[6];
        s->options.attention.kv_lengths = t[7];
        s->options.attention.q_offsets = t[8];
        s->options.attention.q_starts = t[9];
        s->options.attention.kv_starts = t[10];
        s->options.attention.pages = t[11];
        return ht_attention(c, t[0], t[2], t[3], t[4], options);
    case MATMUL: return ht_matmul(c, t[0], t[1], t[2], options);
    case LINEAR:
        s->options.linear.add = t[4];
        s->options.linear.gate = weights_of(s, 5);
        s->options.linear.gate_bias = t[6];
        return s->packed      ? ht_linear_packed(c, t[0], t[1], s->packed, t[3], options)
               : a[2].low_bit ? ht_linear_quantized(c, t[0], t[1], a[2].low_bit, t[3], options)
                              : ht_linear(c, t[0], t[1], t[2], t[3], options);
    case GROUPED_LINEAR:
        s->options.linear.gate = weights_of(s, 4);
        s->options.linear.add = t[6];
        s->options.linear.gate_bias = t[7];
        return ht_grouped_linear(c, t[0], t[1], weights_of(s, 2), t[3], t[5], options);
    default:
        s->options.conv2d.add = t[4];
        return s->packed ? ht_conv2d_packed(c, t[0], t[1], s->packed, t[3], options)
                         : ht_conv2d(c, t[0], t[1], t[2], t[3], options);
    }
}

/* How far a successful call moves the stream. */
static uint64_t noise_used(const sample *s)
{
    if (s->operation == MERGE_BLOCK || !s->options.common.rounding.stochastic)
        return 0;
    /* ht_append_kv counts its two inputs, and not the caches. */
    bool appends = s->operation == APPEND_KV;
    int first = appends ? 2 : 0;
    int count = appends || s->operation == ADAMW || s->operation == SGD ? s->results : 1;
    uint64_t used = 0;
    for (int i = first; i < first + count; i++)
        used += argument_of(s, i) ? (uint64_t)count_of(shape_of(argument_of(s, i))) : 0;
    return used;
}

void list_results(const sample *s, const ht_tensor *results[MOST_RESULTS + 1])
{
    if (s->arguments[0].low_bit) {
        list_parts(s->arguments[0].low_bit, results);
        return;
    }
    for (int i = 0; i < s->results; i++)
        if (argument_of(s, i))
            *results++ = argument_of(s, i);
    if (s->scales.data)
        *results++ = &s->scales;
    *results = NULL;
}

outcome outcome_of(const sample *s)
{
    const ht_tensor *results[MOST_RESULTS + 1];
    list_results(s, results);
    outcome seen = {.offset = s->stream.offset};
    for (int i = 0; results[i]; i++)
        seen.bytes[i] = bytes_of(results[i]);
    assert_int_equal(seen.offset - s->first_offset, noise_used(s));
    return seen;
}

outcome expected_outcome(sample *s)
{
    ht_context *alone = context_with_threads(1);
    remember_memory();
    MUST(call_sample(alone, s));
    ht_context_destroy(alone);
    outcome expected = outcome_of(s);
    restore_memory();
    return expected;
}

void assert_outcome(const sample *s, outcome expected)
{
    const ht_tensor *results[MOST_RESULTS + 1];
    list_results(s, results);
    for (int i = 0; results[i]; i++)
        assert_has_bytes(results[i], expected.bytes[i]);
    assert_int_equal(s->stream.offset, expected.offset);
}
