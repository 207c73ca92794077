#include "attention.h"

#include "hooks.h"
#include "support.h"

const char *const attention_routes[] = {"decode", "prefill-bf16", "prefill-int16", "prefill-f32"};

attention_call *new_attention_call(void)
{
    attention_call *call = case_memory(sizeof *call);
    call->options = ht_attention_defaults();
    return call;
}

attention_call *dense_attention_call(ht_dtype type, array q, array k, array v)
{
    attention_call *call = new_attention_call();
    call->q = dense_input(type, q);
    call->k = dense_input(type, k);
    call->v = dense_input(type, v);
    extents rows = q.shape;
    rows.rank--;
    call->out = dense_result(type, joined(rows, SHAPE(last_of(v.shape))));
    call->lse = dense_result(HT_F32, rows);
    call->options.lse = &call->lse;
    note_tensor("q", &call->q);
    note_tensor("v", &call->v);
    return call;
}

ht_dtype variant_type(void)
{
    return (ht_dtype[]){HT_F32, HT_F16, HT_BF16, HT_BF16}[case_index % TYPE_VARIANTS];
}

attention_call *variant_call(array q, array k, array v)
{
    attention_call *call = dense_attention_call(variant_type(), q, k, v);
    if (case_index % TYPE_VARIANTS == TYPE_VARIANTS - 1)
        trade_bf16_for_int16(call);
    return call;
}

void use_mask(attention_call *call, ht_tensor mask)
{
    call->mask = mask;
    call->options.mask = &call->mask;
}

void use_kv_lengths(attention_call *call, ht_tensor lengths)
{
    call->kv_lengths = lengths;
    call->options.kv_lengths = &call->kv_lengths;
}

void use_sinks(attention_call *call, ht_tensor sinks)
{
    call->sinks = sinks;
    call->options.sinks = &call->sinks;
}

/* 1 attends. Runs and bands hide whole blocks, which a kernel may skip. */
static array random_visibility(extents shape)
{
    enum {
        SCATTERED,
        ONE_RUN,
        BAND,
        RUN_PER_ROW
    };
    array visible = zeros(shape);
    int64_t keys = shape.rank ? last_of(shape) : 1, style = random_between(SCATTERED, RUN_PER_ROW);
    int64_t begin = random_between(0, keys / 2), length = random_size(keys);
    double density = PICK_REAL(0.02, 0.5, 0.95);
    for (int64_t row = 0; row < visible.count / keys; row++) {
        if (style == BAND)
            begin = (begin + 1) % keys;
        if (style == RUN_PER_ROW)
            begin = random_between(0, keys);
        for (int64_t key = 0; key < keys; key++)
            visible.at[row * keys + key] = style == SCATTERED
                                               ? random_uniform(0, 1) < density
                                               : key >= begin && key < begin + length;
    }
    return visible;
}

static ht_tensor random_mask(extents scores)
{
    array mask = random_visibility(random_broadcast_shape(scores));
    if (one_in(2))
        return strided_input("mask", HT_BOOL, scaled_by(mask, PICK_REAL(1, 1, 2, 128, 255)));
    ht_dtype type = random_type();
    double hidden = has_infinity(type) ? PICK_REAL(-INFINITY, -INFINITY, -1e4) : -200;
    double deviation = PICK_REAL(0, 2);
    for (int64_t i = 0; i < mask.count; i++)
        mask.at[i] = mask.at[i] != 0 ? deviation * random_normal() : hidden;
    /* A negative scale on a repeated -inf would give +inf. */
    return (isinf(hidden) ? strided_input : random_input)("mask", type, mask);
}

static ht_tensor random_integers(const char *name, extents batch, int64_t low, int64_t high)
{
    array values = integer_array(one_in(4) ? random_broadcast_shape(batch) : batch, low, high);
    if (one_in(4))
        values.at[0] = (double)PICK(low, high);
    note("\n  the first of %s is %g", name, values.at[0]);
    return strided_input(name, PICK(HT_I32, HT_I64), values);
}

void choose_scoring(attention_call *call, extents scores)
{
    ht_attention_options *options = &call->options;
    if (one_in(4))
        options->scale = (float)PICK_REAL(0, -0.1, 0.05, 0.3);
    if (one_in(5))
        options->softcap = (float)PICK_REAL(0.5, 3, 50);
    if (one_in(3))
        use_mask(call, random_mask(scores));
    if (one_in(5)) {
        int64_t heads = scores.rank > 2 ? scores.n[scores.rank - 3] : 1;
        array sinks = normal_array(SHAPE(heads), PICK_REAL(2, 50));
        use_sinks(call, random_input("sinks", random_type(), sinks));
    }
    note("\n  scale %g, softcap %g", options->scale, options->softcap);
}

void choose_window(attention_call *call, int64_t keys)
{
    ht_attention_options *options = &call->options;
    options->causal = one_in(3);
    if (one_in(4))
        options->window_before = PICK(0, random_size(keys), random_size(keys), INT64_MAX - 1);
    if (one_in(6))
        options->window_after = PICK(0, random_size(keys), random_size(keys), INT64_MAX - 1);
    note("\n  causal %d, window (%" PRId64 ", %" PRId64 ")", options->causal,
         options->window_before, options->window_after);
}

void choose_offset(attention_call *call, extents batch, int64_t queries, int64_t keys,
                   bool lengths_differ)
{
    ht_attention_options *options = &call->options;
    bool placed = options->causal || options->window_before != HT_UNBOUNDED ||
                  options->window_after != HT_UNBOUNDED;
    bool needs_offset = placed && (lengths_differ || options->kv_lengths);
    if (!needs_offset && one_in(2))
        return;
    if (one_in(4)) {
        call->q_offsets = random_integers("q_offsets", batch, -queries, keys);
        options->q_offsets = &call->q_offsets;
    } else {
        options->q_offset = PICK(0, HT_OFFSET_END, HT_OFFSET_END, random_between(-queries, keys));
        note("\n  q_offset %" PRId64, options->q_offset);
    }
}

void choose_attention_options(attention_call *call)
{
    int rank = call->out.rank;
    extents scores = shape_of(&call->out), batch = scores;
    int64_t queries = scores.n[rank - 2], keys = scores.n[rank - 1] = call->k.shape[rank - 2];
    batch.rank = rank > 3 ? rank - 3 : 0;
    choose_scoring(call, scores);
    choose_window(call, keys);
    if (one_in(4))
        use_kv_lengths(call, random_integers("kv_lengths", batch, 0, keys));
    choose_offset(call, batch, queries, keys, queries != keys);
}

ht_status attend_on(ht_context *context, const attention_call *call)
{
    return ht_attention(context, &call->out, &call->q, &call->k, &call->v, &call->options);
}

void run_attention(const attention_call *call)
{
    RUN(attend_on(target, call), &call->out, call->options.lse);
}

void run_attention_on_threads(const attention_call *call, int threads)
{
    ht_context *context = context_with_threads(threads);
    force_route_on(context);
    ht_status status = attend_on(context, call);
    ht_context_destroy(context);
    MUST(status);
}

void assert_same_on_threads(attention_call *call, int threads)
{
    call->options.rounding.stochastic = NULL;
    remember_memory();
    MUST(attend_on(target, call));
    const char *out = bytes_of(&call->out), *lse = call->options.lse ? bytes_of(&call->lse) : NULL;
    restore_memory();
    run_attention_on_threads(call, threads);
    assert_has_bytes(&call->out, out);
    if (lse)
        assert_has_bytes(&call->lse, lse);
}

void assert_same_on_other_threads(attention_call *call)
{
    assert_same_on_threads(call, (int)PICK(1, 3, 8, 16, 64));
}

size_t attention_scratch(const attention_call *call)
{
    ledger book = {0};
    ht_context_options options = ht_context_defaults();
    options.threads = 1;
    options.allocator = booked_allocator(&book);
    ht_context *context = new_context(options);
    ht_status status = attend_on(context, call);
    ht_context_destroy(context);
    MUST(status);
    return book.peak;
}

bool has_int16_route(void)
{
#ifdef __x86_64__
    return strcmp(ht_isa(target), "avx512") != 0;
#else
    return false;
#endif
}

bool has_bf16_route(void)
{
    return strcmp(ht_isa(target), "avx512_bf16") == 0;
}

bool trade_bf16_for_int16(const attention_call *call)
{
    force_route(NULL);
    remember_memory();
    MUST(attend_on(target, call));
    restore_memory();
    if (!took_route("prefill-bf16"))
        return false;
    force_route("prefill-int16");
    return true;
}

int64_t paired_size(int64_t channels, ht_dtype type)
{
    int64_t unit = 64 / type_bytes(type);
    return (channels + unit - 1) / unit * unit;
}

uint64_t all_products(const ht_attention_report *report)
{
    return report->int16_products + report->f32_products + report->bf16_products;
}
