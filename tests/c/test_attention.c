/* ht_attention on random shapes, types, strides and options. */
#include "support/attention.h"
#include "support/support.h"

typedef struct sizes {
    extents batch;
    int64_t key_heads, group, queries, keys, depth, width;
    bool matrices;
} sizes;

static extents tensor_shape(sizes s, extents batch, int64_t heads, int64_t rows, int64_t columns)
{
    return s.matrices ? SHAPE(rows, columns) : joined(batch, SHAPE(heads, rows, columns));
}

/* Each value names its key, so that one key too many or too few shows even in 16 bits. */
static array one_hot_values(extents shape)
{
    array values = zeros(shape);
    int64_t width = last_of(shape);
    for (int64_t key = 0; key < values.count / width; key++)
        values.at[key * width + key % width] = 1;
    return values;
}

static attention_call *random_call(sizes s)
{
    /* Independent draws would seldom give all that pairs of bf16 need. */
    bool pairs = one_in(3);
    ht_dtype usual = pairs ? HT_BF16 : PICK(HT_F16, HT_BF16, random_type());
    ht_dtype k_type = pairs       ? (one_in(5) ? random_fp8_type() : usual)
                      : one_in(3) ? random_type()
                                  : usual;
    ht_dtype v_type = one_in(pairs ? 10 : 5) ? random_type() : k_type;
    if (pairs) {
        s.depth = paired_size(s.depth, k_type);
        s.width = paired_size(s.width, v_type);
    }
    /* One of the three may share itself along one batch axis. */
    extents batches[3] = {s.batch, s.batch, s.batch};
    if (s.batch.rank > 0 && one_in(3))
        batches[random_between(0, 2)].n[random_between(0, s.batch.rank - 1)] = 1;
    int64_t heads = s.key_heads * s.group;
    array q = normal_array(tensor_shape(s, batches[0], heads, s.queries, s.depth), PICK_REAL(1, 2));
    array k = normal_array(tensor_shape(s, batches[1], s.key_heads, s.keys, s.depth), 1);
    extents v_shape = tensor_shape(s, batches[2], s.key_heads, s.keys, s.width);
    array v = one_in(4) ? one_hot_values(v_shape) : normal_array(v_shape, 1);
    /* Wherever it falls, a NaN must reach the rows that see it and no others. */
    if (one_in(6)) {
        array spoiled = PICK_AS(array, q, k, k, v, v);
        spoiled.at[random_between(0, spoiled.count - 1)] = NAN;
    }

    attention_call *call = new_attention_call();
    call->options.math = random_math();
    call->options.rounding = random_rounding();
    ht_tensor (*input)(const char *, ht_dtype, array) =
        pairs && !one_in(6) ? dense_rows_input : random_input;
    call->q = input("q", usual, q);
    call->k = input("k", k_type, k);
    call->v = input("v", v_type, v);
    extents shape = tensor_shape(s, s.batch, heads, s.queries, s.width), rows = shape;
    rows.rank--;
    call->out = random_result("out", one_in(pairs ? 10 : 3) ? random_type() : usual, shape);
    call->lse = random_result("lse", HT_F32, rows);
    call->options.lse = one_in(3) ? NULL : &call->lse;
    choose_attention_options(call);
    return call;
}

static sizes random_sizes(int64_t most_heads, int64_t queries, int64_t keys)
{
    sizes s = {.queries = queries, .keys = keys, .matrices = one_in(8)};
    extents heads = random_shape(4, s.matrices ? 1 : most_heads);
    s.batch = s.matrices ? (extents){0} : heads;
    s.batch.rank = s.matrices ? 0 : (int)PICK(0, 1, 1, 2);
    s.key_heads = heads.n[2];
    s.group = heads.n[3];
    s.depth = PICK(64, 64, 72, 128, 16 * random_size(9), random_size(140), random_size(140));
    s.width = one_in(3) ? random_size(140) : s.depth;
    return s;
}

static void small_problems(void)
{
    int64_t queries = random_size(40);
    check_attention(random_call(random_sizes(12, queries, one_in(4) ? queries : random_size(70))));
}

static void many_queries(void)
{
    int64_t queries = random_between(60, 300);
    int64_t keys = one_in(3) ? queries : random_size(700) + PICK(0, 50);
    check_attention(random_call(random_sizes(100000 / (queries * keys) + 1, queries, keys)));
}

static void many_queries_on_many_keys(void)
{
    check_attention(
        random_call(random_sizes(2, random_between(60, 130), random_between(1000, 3000))));
}

static void few_queries_on_a_long_cache(void)
{
    sizes s = random_sizes(2, PICK(1, 1, 1, 2, random_size(9)), random_size(3500) + 100);
    s.group = s.matrices ? 1 : PICK(1, 2, 3, 4, 7, 8, 16);
    check_attention(random_call(s));
}

static attention_call *short_heads(void)
{
    sizes s = random_sizes(2, random_between(6, one_in(4) ? 400 : 70), random_between(40, 260));
    s.group = s.matrices ? 1 : random_between(2, 900 / s.queries);
    s.depth = s.width = PICK(32, 64, random_size(80));
    return random_call(s);
}

static void short_heads_that_share_their_keys(void)
{
    check_attention(short_heads());
}

static void short_heads_on_any_number_of_threads(void)
{
    assert_same_on_other_threads(short_heads());
}

static void long_heads_on_any_number_of_threads(void)
{
    int64_t queries = random_between(60, 500);
    assert_same_on_other_threads(random_call(random_sizes(3, queries, PICK(queries, 700, 1700))));
}

/* So wide that few queries fit the cache: the first cut of a causal head takes several blocks. */
static void cuts_longer_than_a_block_of_queries(void)
{
    array rows = normal_array(SHAPE(330, HT_MAX_HEAD_SIZE), 1);
    attention_call *call = dense_attention_call(HT_F32, scaled_by(rows, 0.05), rows, rows);
    call->options.causal = true;
    check_attention(call);
    assert_same_on_other_threads(call);
}

static bool suits_bf16_route(const ht_tensor *tensor)
{
    int last = tensor->rank - 1;
    return tensor->dtype == HT_BF16 && !tensor->scales.data && tensor->shape[last] % 32 == 0;
}

/* A route runs on whatever it accepts, whether or not it would pay there. */
static void every_route_on_every_shape(void)
{
    int64_t queries = PICK(1, random_size(MOST_DECODE_QUERIES), random_size(130));
    sizes s = random_sizes(4, queries,
                           random_size(queries > MOST_DECODE_QUERIES || one_in(2) ? 200 : 2000));
    attention_call *call = random_call(s);
    bool all_bf16 = suits_bf16_route(&call->q) && suits_bf16_route(&call->k) &&
                    suits_bf16_route(&call->v) && call->out.dtype == HT_BF16;
    const bool accepts[] = {[DECODE] = s.group * queries <= MOST_DECODE_QUERIES,
                            [PREFILL_BF16] = has_bf16_route() && !is_strict(call) && all_bf16 &&
                                             s.group * queries > 1,
                            [PREFILL_INT16] = has_int16_route() && !is_strict(call) &&
                                              last_of(shape_of(&call->v)) >= 32,
                            [PREFILL_F32] = true};
    for (int i = 0; i < ATTENTION_ROUTES; i++) {
        force_route(attention_routes[i]);
        check_attention(call);
        assert_route(accepts[i] ? attention_routes[i] : "prefill-f32");
        if (!took_route("prefill-int16"))
            assert_int_equal(call->options.report->int16_products, 0);
        if (!took_route("prefill-bf16") && !(took_route("decode") && has_bf16_route()))
            assert_int_equal(call->options.report->bf16_products, 0);
    }
}

static void the_plan_chooses_by_shape(void)
{
    const char *int16 = has_int16_route() ? "prefill-int16" : "prefill-f32";
    bool pairs = has_bf16_route();
    const struct {
        ht_dtype type;
        int64_t queries, keys;
        const char *route;
    } shapes[] = {{HT_F16, 1, 500, "decode"},
                  {HT_F16, 100, 8, "prefill-f32"},
                  {HT_F16, 100, 100, int16},
                  {HT_BF16, 1, 500, "decode"},
                  {HT_BF16, pairs ? MOST_DECODE_QUERIES : 4, 500, "decode"},
                  {HT_BF16, MOST_DECODE_QUERIES + 1, 500, pairs ? "prefill-bf16" : int16},
                  {HT_BF16, 100, 8, pairs ? "prefill-bf16" : "prefill-f32"},
                  {HT_BF16, 100, 100, pairs ? "prefill-bf16" : int16},
                  {HT_BF16, 600, 600, int16}};
    array q = normal_array(SHAPE(shapes[case_index].queries, 64), 1);
    array k = normal_array(SHAPE(shapes[case_index].keys, 64), 1);
    attention_call *call = dense_attention_call(shapes[case_index].type, q, k, k);
    force_route(NULL);
    check_attention(call);
    assert_route(shapes[case_index].route);
    assert_int_equal(call->options.report->int16_products > 0, took_route("prefill-int16"));
}

/* All the keys are one row, and each entry sees four of them. */
static void windows_far_apart_cost_only_what_they_see(void)
{
    const int64_t keys = INT64_C(1) << 44;
    array value = integer_array(SHAPE(1, 1, 1, 8), 1, 9);
    attention_call *call =
        dense_attention_call(HT_F32, normal_array(SHAPE(2, 1, 1, 8), 1), value, value);
    call->k.shape[2] = call->v.shape[2] = keys;
    call->k.strides[2] = call->v.strides[2] = 0;
    call->q_offsets = dense_input(HT_I64, VECTOR(3, (double)keys - 1));
    call->options.q_offsets = &call->q_offsets;
    call->options.window_before = 3;
    call->options.window_after = 0;
    run_attention(call);
    assert_has_bytes(&call->out, bytes_of((ht_tensor[]){
                                     dense_input(HT_F32, broadcast(value, SHAPE(2, 1, 1, 8)))}));
}

static void more_queries_than_one_task_takes(void)
{
    sizes s = random_sizes(1, random_between(1000, 2300), random_between(50, 250));
    s.depth = s.width = random_between(16, 40);
    check_attention(random_call(s));
}

static void every_small_query_count(void)
{
    check_attention(random_call(random_sizes(2, case_index % 34 + 1, random_between(90, 200))));
}

static void wide_heads(void)
{
    sizes s = random_sizes(2, random_size(130), random_size(150));
    s.depth = PICK(HT_MAX_HEAD_SIZE, 576, 256, random_size(HT_MAX_HEAD_SIZE));
    s.width = PICK(HT_MAX_HEAD_SIZE, 512, 256, random_size(HT_MAX_HEAD_SIZE));
    check_attention(random_call(s));
}

static void parts_merge_into_the_whole(void)
{
    int64_t queries = random_size(40), keys = random_size(300);
    ht_dtype type = case_index % 2 ? HT_BF16 : HT_F32;
    int64_t depth = type == HT_BF16 ? 32 : 24, width = type == HT_BF16 ? 64 : 20;
    attention_call *whole = dense_attention_call(type, normal_array(SHAPE(4, queries, depth), 1),
                                                 normal_array(SHAPE(2, keys, depth), 1),
                                                 normal_array(SHAPE(2, keys, width), 1));
    whole->options.causal = true;
    whole->options.q_offset = keys - queries;
    use_sinks(whole, dense_input(HT_F32, normal_array(SHAPE(4), 2)));

    int64_t cuts[] = {0, random_between(0, keys / 2), random_between(keys / 2, keys), keys};
    ht_tensor outs[3], lses[3];
    for (int i = 0; i < 3; i++) {
        attention_call part = *whole;
        part.k = ht_slice(whole->k, 1, cuts[i], cuts[i + 1]);
        part.v = ht_slice(whole->v, 1, cuts[i], cuts[i + 1]);
        part.out = outs[i] = dense_result(type, shape_of(&whole->out));
        lses[i] = dense_result(HT_F32, shape_of(&whole->lse));
        part.options.lse = &lses[i];
        part.options.q_offset -= cuts[i];
        part.options.sinks = i == 1 ? &whole->sinks : NULL;
        run_attention(&part);
    }
    MUST(ht_merge_attention(target, &whole->out, &whole->lse, outs, lses, 3, NULL));
    if (type == HT_BF16) {
        assert_attended(whole);
        return;
    }
    attention_reference exact = reference_attention(whole, HT_NO_TYPE);
    assert_rounded(&whole->out, exact.out, scaled_by(exact.slack, 2), NEAREST);
    assert_rounded(&whole->lse, exact.lse, scaled_by(exact.lse_slack, 2), NEAREST);
}

/* The cache claims more keys than it has, and ends at a guard page, as do its scales. */
static void keys_past_the_length_are_never_read(void)
{
    int64_t queries = PICK(1, random_size(80), 130), length = random_size(400),
            depth = PICK(64, random_size(130), random_size(130));
    attention_call *call = dense_attention_call(
        PICK(HT_F32, HT_F16, HT_BF16), normal_array(SHAPE(1, 2, queries, depth), 1),
        zeros(SHAPE(1, 1, 0, depth)), zeros(SHAPE(1, 1, 0, depth)));
    ht_tensor *cache[] = {&call->k, &call->v};
    ht_dtype type = one_in(3) ? call->q.dtype : random_type();
    for (int i = 0; i < 2; i++) {
        *cache[i] = dense_input(type, normal_array(SHAPE(1, 1, length, depth), 1));
        if (is_fp8(type))
            *cache[i] =
                ht_scaled(*cache[i], dense_input(HT_F32, filled(SHAPE(1, 1, length, 1), 2)));
    }
    use_kv_lengths(call, dense_input(HT_I32, VECTOR((double)length)));
    attention_reference exact = reference_attention(call, HT_NO_TYPE);

    call->k.shape[2] = call->v.shape[2] = length + random_size(300);
    run_attention(call);
    assert_rounded(&call->lse, exact.lse, filled(exact.lse.shape, 8 * 0x1p-8), NEAREST);
}

static attention_call *batch_of_three(int64_t keys)
{
    int64_t queries = PICK(1, 1, 3, random_size(100)), depth = PICK(64, random_size(100));
    attention_call *call = dense_attention_call(
        PICK(HT_F32, HT_F16, HT_BF16), normal_array(SHAPE(3, PICK(1, 4), queries, depth), 2),
        normal_array(SHAPE(3, 1, keys, depth), 1), normal_array(SHAPE(3, 1, keys, depth), 1));
    call->options.math = PICK(HT_MATH_STRICT, random_math());
    return call;
}

static void assert_first_entry_is(const attention_call *call, const char *out, const char *lse)
{
    run_attention(call);
    ht_tensor first_out = ht_select(call->out, 0, 0), first_lse = ht_select(call->lse, 0, 0);
    assert_has_bytes(&first_out, out);
    assert_has_bytes(&first_lse, lse);
}

static void a_padded_entry_has_the_bits_that_it_has_alone(void)
{
    int64_t keys = PICK(random_size(300), random_size(2500)), length = random_size(keys);
    attention_call *call = batch_of_three(keys);
    use_kv_lengths(call, dense_input(HT_I64, VECTOR((double)length, (double)keys, 1)));
    run_attention(call);
    const char *out = bytes_of(&call->out), *lse = bytes_of(&call->lse);

    call->options.kv_lengths = NULL;
    call->k = ht_slice(call->k, 2, 0, length);
    call->v = ht_slice(call->v, 2, 0, length);
    ht_tensor *tensors[] = {&call->out, &call->lse, &call->q, &call->k, &call->v};
    for (int i = 0; i < COUNT_OF(tensors); i++)
        *tensors[i] = ht_slice(*tensors[i], 0, 0, 1);
    assert_first_entry_is(call, out, lse);
}

static void entries_of_very_different_lengths(void)
{
    int64_t queries = PICK(1, 3, 40), keys = random_between(1600, 3300);
    attention_call *call = dense_attention_call(
        PICK(HT_F16, HT_BF16), normal_array(SHAPE(5, 4, queries, 32), 1),
        normal_array(SHAPE(1, 2, keys, 32), 1), normal_array(SHAPE(1, 2, keys, 32), 1));
    array lengths = zeros(SHAPE(5));
    for (int64_t i = 0; i < lengths.count; i++)
        lengths.at[i] = (double)PICK(0, random_size(100), random_size(keys), keys);
    use_kv_lengths(call, dense_input(HT_I32, lengths));
    call->options.causal = one_in(2);
    call->options.window_before = PICK(HT_UNBOUNDED, random_size(keys));
    call->options.q_offset = HT_OFFSET_END;
    check_attention(call);
}

/* The cache is one key, repeated. */
static size_t scratch_for(array lengths)
{
    attention_call *call =
        dense_attention_call(HT_F16, zeros(SHAPE(lengths.count, 4, 24, 32)),
                             zeros(SHAPE(1, 1, 1, 32)), filled(SHAPE(1, 1, 1, 32), 1));
    call->k.shape[2] = call->v.shape[2] = 16384;
    call->k.strides[2] = call->v.strides[2] = 0;
    use_kv_lengths(call, dense_input(HT_I32, lengths));
    size_t bytes = attention_scratch(call);
    assert_close(&call->out, filled(shape_of(&call->out), 1), 0x1p-10);
    return bytes;
}

static void short_entries_add_no_scratch_to_a_long_one(void)
{
    array lengths = filled(SHAPE(16), 20);
    lengths.at[3] = 16384;
    assert_true(scratch_for(lengths) <= scratch_for(VECTOR(16384)) + 1024);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(small_problems, 450),
        RANDOM(many_queries, 150),
        RANDOM(many_queries_on_many_keys, 9),
        RANDOM(few_queries_on_a_long_cache, 36),
        RANDOM(short_heads_that_share_their_keys, 45),
        RANDOM(short_heads_on_any_number_of_threads, 45),
        RANDOM(long_heads_on_any_number_of_threads, 30),
        ONCE(cuts_longer_than_a_block_of_queries),
        RANDOM(every_route_on_every_shape, 180),
        EACH(the_plan_chooses_by_shape, 9),
        ONCE(windows_far_apart_cost_only_what_they_see),
        RANDOM(more_queries_than_one_task_takes, 6),
        RANDOM(every_small_query_count, 2 * 34),
        RANDOM(wide_heads, 18),
        RANDOM(parts_merge_into_the_whole, 20),
        RANDOM(keys_past_the_length_are_never_read, 60),
        RANDOM(a_padded_entry_has_the_bits_that_it_has_alone, 32),
        RANDOM(entries_of_very_different_lengths, 10),
        ONCE(short_entries_add_no_scratch_to_a_long_one),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
