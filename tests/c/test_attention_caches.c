/* ht_attention on quantized caches, and on latent ones. */
#include "support/sequences.h"
#include "support/support.h"

static const ht_dtype byte_types[] = {HT_I8, HT_E4M3FN, HT_E5M2, HT_E4M3FNUZ, HT_E5M2FNUZ};
static const ht_dtype scale_types[] = {HT_F32, HT_F16, HT_BF16, HT_E8M0};

static cache_format random_quantized_format(void)
{
    cache_format format = {.type = random_byte_type(), .scale_type = random_scale_type()};
    format.kind = PICK(PER_TOKEN, random_between(PER_TOKEN, PER_TENSOR));
    return format;
}

/* Two sequences, with so many queries on each key head. */
static batch_plan quantized_plan(int64_t rows, int64_t most_keys)
{
    int64_t group = random_between(1, rows < MOST_DECODE_QUERIES ? rows : MOST_DECODE_QUERIES);
    while (rows % group != 0)
        group--;
    int64_t queries = rows / group;
    array keys = VECTOR((double)random_between(most_keys / 2, most_keys), (double)random_size(70));
    batch_plan plan = random_plan(filled(SHAPE(2), (double)queries), keys);
    plan.group = group;
    plan.depth = PICK(16, 40, 64, 80, 96, 128, 256);
    plan.width = one_in(4) ? PICK(16, 40, 64, 80, 96, 128, 256) : plan.depth;
    plan.out_type = PICK(plan.q_type, plan.q_type, HT_F32);
    plan.k = random_quantized_format();
    plan.v = one_in(3) ? random_quantized_format() : plan.k;
    return one_in(3) ? in_pairs(plan) : plan;
}

static int64_t prefill_rows(void)
{
    return random_between(MOST_DECODE_QUERIES + 1, 90);
}

static int64_t decode_or_prefill_rows(void)
{
    return PICK(1, random_size(8), random_size(MOST_DECODE_QUERIES), prefill_rows());
}

static void check_plan(batch_plan plan)
{
    batch_call b = new_batch_call(plan);
    if (one_in(2))
        choose_batch_options(&b);
    check_batch(&b);
}

static void every_type_with_every_kind_of_scale(void)
{
    int variant = case_index / COUNT_OF(byte_types) % 8;
    cache_format format = {.type = byte_types[case_index % COUNT_OF(byte_types)]};
    format.kind = variant < 4 ? PER_TOKEN : PER_BLOCK + variant - 4;
    format.scale_type = variant < 4 ? scale_types[variant] : random_scale_type();
    bool prefills = case_index >= 8 * COUNT_OF(byte_types);
    batch_plan plan =
        quantized_plan(prefills ? prefill_rows() : random_size(MOST_DECODE_QUERIES), 120);
    plan.k = plan.v = format;
    if (!prefills)
        force_route("decode");
    check_plan(plan);
}

static void every_number_of_queries_in_decode(void)
{
    batch_plan plan = quantized_plan(case_index % MOST_DECODE_QUERIES + 1, 150);
    int round = case_index / MOST_DECODE_QUERIES % 5;
    if (round % 3 == 0)
        plan.k = plan.v = (cache_format){.type = plan.q_type};
    force_route("decode");
    check_plan(round >= 3 ? in_pairs(plan) : plan);
    assert_route("decode");
}

static void keys_and_values_of_unlike_types(void)
{
    batch_plan plan = quantized_plan(decode_or_prefill_rows(), 150);
    *(one_in(2) ? &plan.k : &plan.v) = random_cache_format();
    if (one_in(4))
        plan.k.order = plan.v.order = ANY_STRIDES;
    check_plan(plan);
}

static void long_caches(void)
{
    batch_plan plan = quantized_plan(PICK(1, 4, 8, 32), 2000);
    plan.key_heads = 1;
    check_plan(plan);
}

/* Head h holds only the code h, so its result is that value and its lse shows that key. */
static void every_code(void)
{
    batch_plan plan = random_plan(VECTOR(1), VECTOR(35));
    plan.key_heads = 256;
    plan.group = PICK(1, 4);
    plan.page = PICK(3, 16);
    plan.depth = plan.width = PICK(32, 64);
    plan.out_type = HT_F32;
    plan.k = (cache_format){.type = byte_types[case_index % COUNT_OF(byte_types)],
                            .kind = PER_TOKEN,
                            .scale_type = HT_F32};
    if (plan.k.type != HT_I8 && case_index / COUNT_OF(byte_types) % 2)
        plan.k.kind = NO_SCALES;
    plan.v = plan.k;
    if (case_index >= 2 * COUNT_OF(byte_types)) {
        skip_where_qemu_flushes_f16();
        plan.group = PICK(2, 4, 12);
        plan = in_pairs(plan);
    }
    batch_call b = new_batch_call(plan);
    for (int head = 0; head < 256; head++) {
        double code = load_element(plan.k.type, &(uint8_t){(uint8_t)head});
        for (int64_t key = 0; key < length_of(&b.keys, 0); key++) {
            slot at = slot_of(&b.keys, 0, key);
            set_channels(&b.k.codes, at, head, 0, plan.depth, isinf(code) ? 1 : code);
            set_channels(&b.v.codes, at, head, 0, plan.width, code);
            set_channels(&b.k.scales, at, head, 0, b.k.scales.shape[3], 0.75);
        }
    }
    check_batch(&b);
}

/* Puts junk in some of a token's codes or scales, for one head. */
static void spoil(const cache *c, slot at, int64_t head, double junk)
{
    bool owns_scales = c->format.kind == PER_TOKEN || c->format.kind == PER_BLOCK;
    bool in_scales = owns_scales && (c->format.type == HT_I8 || one_in(2));
    const ht_tensor *tensor = in_scales ? &c->scales : &c->codes;
    int64_t channels = tensor->shape[3], count = PICK(1, channels);
    if (tensor->dtype == HT_E8M0 && isinf(junk))
        junk = 0x1p127;
    if (tensor->dtype == HT_I8)
        junk = -128;
    set_channels(tensor, at, head, random_between(0, channels - count), count, junk);
}

/* Hides keys from the queries by causality, a window or a mask. Returns the mask, or all ones. */
static array hide_keys(const batch_call *b)
{
    ht_attention_options *options = &b->call->options;
    int64_t keys = b->keys.layout == PAGED ? b->keys.longest : b->keys.rows;
    array attends = filled(SHAPE(b->queries.rows, keys), 1);
    options->q_offset = random_between(0, b->keys.longest);
    options->causal = case_index % 3 == 0 || one_in(4);
    if (case_index % 3 == 1) {
        options->window_before = random_size(keys);
        options->window_after = random_size(keys);
    }
    if (case_index % 3 != 2)
        return attends;
    int64_t run = PICK(1, 5, 50);
    bool boolean = one_in(2), by_row = one_in(2);
    array mask = zeros(attends.shape);
    for (int64_t i = 0; i < mask.count; i++) {
        attends.at[i] = i >= keys && !by_row ? attends.at[i - keys]
                        : i % run != 0       ? attends.at[i - 1]
                                             : one_in(2);
        mask.at[i] = boolean ? attends.at[i] : log(attends.at[i]);
    }
    use_mask(b->call, dense_input(boolean ? HT_BOOL : HT_F32, mask));
    return attends;
}

static void hidden_junk_changes_no_bit(void)
{
    batch_plan plan = quantized_plan(decode_or_prefill_rows(), one_in(10) ? 1200 : 150);
    if (one_in(4))
        plan.k = plan.v = random_cache_format();
    else if (one_in(6))
        plan = all_in_bf16(plan);
    plan.shares = false;
    batch_call b = new_batch_call(plan);
    const ht_attention_options *options = &b.call->options;
    array attends = hide_keys(&b);
    int64_t query = random_between(0, length_of(&b.queries, 0) - 1);
    ht_tensor out = ht_select(rows_of(&b, 0, b.call->out, 1), 1, query);
    ht_tensor lse = ht_select(rows_of(&b, 0, b.call->lse, 0), 1, query);
    run_attention(b.call);
    const char *out_bytes = bytes_of(&out), *lse_bytes = bytes_of(&lse);

    int rarity = (int)PICK(1, 1, 10);
    for (int64_t key = 0; key < length_of(&b.keys, 0); key++) {
        int64_t ahead = key - query - options->q_offset;
        bool seen = attends.at[query * last_of(attends.shape) + key] != 0 &&
                    ahead <= (options->causal ? 0 : options->window_after) &&
                    -ahead <= options->window_before;
        for (int64_t head = 0; !seen && head < plan.key_heads; head++)
            for (int i = 0; i < 2; i++)
                if (one_in(rarity))
                    spoil(i ? &b.v : &b.k, slot_of(&b.keys, 0, key), head,
                          PICK_REAL(NAN, NAN, INFINITY, -INFINITY));
    }
    run_attention(b.call);
    assert_has_bytes(&out, out_bytes);
    assert_has_bytes(&lse, lse_bytes);
}

static void a_visible_nan_reaches_the_result(void)
{
    batch_plan plan = quantized_plan(decode_or_prefill_rows(), one_in(10) ? 1200 : 150);
    bool in_keys = one_in(2);
    cache_format *format = in_keys ? &plan.k : &plan.v;
    if (format->type == HT_I8)
        format->kind = PICK(PER_TOKEN, PER_BLOCK);
    batch_call b = new_batch_call(plan);
    /* The last query sees every key, and the others may not. */
    b.call->options.causal = true;
    b.call->options.q_offset = HT_OFFSET_END;
    int64_t last = length_of(&b.keys, 0) - 1;
    spoil(in_keys ? &b.k : &b.v, slot_of(&b.keys, 0, PICK(0, last, random_between(0, last))),
          random_between(0, plan.key_heads - 1), NAN);
    check_batch(&b);
    array out = values_of(&b.call->out);
    assert_true(isnan(norm(out.at, out.count)));
}

/* A subnormal query may count as zero, so there are none. */
static void check_extremes(batch_plan plan)
{
    plan.q_type = PICK(HT_F32, HT_BF16);
    plan.out_type = PICK(plan.q_type, HT_F32);
    if (one_in(3))
        plan = in_pairs(plan);
    plan.k.scale_type = plan.v.scale_type = PICK(HT_F32, HT_BF16, HT_E8M0);
    note("scales %g and %g; ", plan.k.scale, plan.v.scale);
    batch_call b = new_batch_call(plan);
    double key_size = plan.k.scale != 0 ? plan.k.scale * code_deviation(plan.k) : 1;
    array q = normal_array(shape_of(&b.call->q), 1 / key_size);
    for (int64_t i = 0; i < q.count; i++)
        q.at[i] = fabs(q.at[i]) < FLT_MIN ? 0 : q.at[i];
    set_values(&b.call->q, q);
    b.call->options.math = random_math();
    check_batch(&b);
}

/* At the far end, the products of the queries and the codes alone overflow. */
static void tiny_key_scales_with_huge_queries(void)
{
    batch_plan plan = quantized_plan(decode_or_prefill_rows(), 100);
    plan.k.scale = PICK_REAL(0x1p-40, 0x1p-100, 0x1p-124);
    check_extremes(plan);
}

/* And here they underflow. */
static void huge_key_scales_with_tiny_queries(void)
{
    batch_plan plan = quantized_plan(decode_or_prefill_rows(), 100);
    plan.k.scale = PICK_REAL(0x1p40, 0x1p100, 0x1p122) / code_deviation(plan.k);
    check_extremes(plan);
}

static void extreme_value_scales(void)
{
    batch_plan plan = quantized_plan(decode_or_prefill_rows(), 100);
    plan.v.scale = PICK_REAL(0x1p-105, 0x1p-60, 0x1p60, 0x1p124) / code_deviation(plan.v);
    check_extremes(plan);
}

/* DeepSeek's: the values are the first 512 of the keys' 576 channels. */
static void latent_attention(void)
{
    int64_t heads = case_index & 1 ? 128 : 16, most_keys = heads == 16 && one_in(3) ? 1000 : 130;
    batch_plan plan = quantized_plan(1, most_keys);
    plan.key_heads = 1;
    plan.group = heads;
    plan.queries = filled(SHAPE(2), (double)PICK(1, 1, 2));
    plan.depth = 576;
    plan.width = 512;
    plan.latent = true;
    plan.k_layout = case_index & 2 ? PAGED : PADDED;
    plan.page = PICK(1, 16, 64);
    if (case_index & 4) {
        plan.q_type = plan.out_type = PICK(HT_F16, HT_BF16);
        plan.k = (cache_format){.type = plan.q_type};
    }
    check_plan(plan);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(every_type_with_every_kind_of_scale, 16 * COUNT_OF(byte_types)),
        RANDOM(every_number_of_queries_in_decode, 5 * MOST_DECODE_QUERIES),
        RANDOM(keys_and_values_of_unlike_types, 45),
        RANDOM(long_caches, 9),
        EACH(every_code, 4 * COUNT_OF(byte_types)),
        RANDOM(hidden_junk_changes_no_bit, 150),
        RANDOM(a_visible_nan_reaches_the_result, 45),
        RANDOM(tiny_key_scales_with_huge_queries, 48),
        RANDOM(huge_key_scales_with_tiny_queries, 48),
        RANDOM(extreme_value_scales, 48),
        RANDOM(latent_attention, 16),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
