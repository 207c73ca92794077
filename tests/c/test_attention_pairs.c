/* What the routes that multiply pairs of bf16 keep exact, and what they report. */
#include "support/attention.h"
#include "support/support.h"

typedef struct sizes {
    int64_t queries, keys, depth, width;
} sizes;

/* Even cases decode and odd ones prefill. Some have their keys split. */
static sizes force_a_paired_route(void)
{
    bool decodes = case_index % 2 == 0;
    force_route(decodes ? "decode" : "prefill-bf16");
    return (sizes){random_between(2, decodes ? MOST_DECODE_QUERIES : 110),
                   one_in(4) ? random_between(1600, 2000) : random_size(300), PICK(64, 96, 128),
                   PICK(32, 64, 96, 160)};
}

static attention_call *call_with_values(sizes s, double deviation, array v)
{
    return dense_attention_call(HT_BF16, normal_array(SHAPE(s.queries, s.depth), deviation),
                                normal_array(SHAPE(s.keys, s.depth), 1), v);
}

/* Of either sign, and from 2^-reach up to 2^reach. */
static array values_of_all_sizes(extents shape, double reach)
{
    array v = zeros(shape);
    for (int64_t i = 0; i < v.count; i++)
        v.at[i] = round_to(HT_BF16, PICK_REAL(-1, 1) * exp2(random_uniform(-reach, reach)),
                           HT_SATURATE_AUTO);
    return v;
}

/* Keys of random signs are so far apart that each query gives weight only to its own. */
static void one_hot_attention_copies_a_value(void)
{
    sizes s = force_a_paired_route();
    array k = zeros(SHAPE(s.keys, s.depth)), v = values_of_all_sizes(SHAPE(s.keys, s.width), 120);
    for (int64_t i = 0; i < k.count; i++)
        k.at[i] = PICK_REAL(-1, 1);
    array q = zeros(SHAPE(s.queries, s.depth)), copies = zeros(SHAPE(s.queries, s.width));
    for (int64_t query = 0; query < s.queries; query++) {
        int64_t key = PICK(0, s.keys - 1, random_between(0, s.keys - 1));
        memcpy(q.at + query * s.depth, k.at + key * s.depth, (size_t)s.depth * sizeof *q.at);
        memcpy(copies.at + query * s.width, v.at + key * s.width, (size_t)s.width * sizeof *v.at);
    }
    attention_call *call = dense_attention_call(HT_BF16, q, k, v);
    call->options.scale = (float)random_uniform(20, 100);
    run_attention(call);
    assert_values(&call->out, copies);
}

/* This needs the denominator to be the sum of the weights as they were rounded. */
static void the_mean_of_equal_values_is_that_value(void)
{
    sizes s = force_a_paired_route();
    array value = values_of_all_sizes(SHAPE(s.width), 100);
    attention_call *call =
        call_with_values(s, PICK_REAL(0, 0.01, 1, 4), broadcast(value, SHAPE(s.keys, s.width)));
    call->options.causal = one_in(2);
    call->options.q_offset = random_between(0, s.keys);
    run_attention(call);
    assert_values(&call->out, broadcast(value, shape_of(&call->out)));
}

static void values_at_the_ends_of_the_range(void)
{
    sizes s = force_a_paired_route();
    double deviation = (double[]){0x1p-128, 0x1p-120, 0x1p-100, 0x1p125}[case_index / 2 % 4];
    attention_call *call = call_with_values(s, 1, normal_array(SHAPE(s.keys, s.width), deviation));
    if (one_in(2))
        choose_attention_options(call);
    check_attention(call);
}

static void prefill_reports_whole_blocks_of_pairs(void)
{
    sizes s = {100, 200, 64, 32};
    attention_call *call = call_with_values(s, 1, normal_array(SHAPE(s.keys, s.width), 1));
    force_route("prefill-bf16");
    check_attention(call);
    const ht_attention_report *report = call->options.report;
    uint64_t work = (uint64_t)(s.queries * s.keys * (s.depth + s.width));
    assert_in_range(all_products(report), work, work * 3 / 2);
    assert_int_equal(report->bf16_products, has_bf16_route() ? all_products(report) : 0);
}

static void decode_reports_each_product_by_its_arithmetic(void)
{
    enum {
        KEYS = 100
    };
    const struct {
        ht_dtype q, k, v, out;
        ht_math math;
        int64_t queries, depth, width;
        int64_t paired; /* of the channels of keys and values */
    } calls[] = {
        {HT_BF16, HT_BF16, HT_BF16, HT_BF16, HT_MATH_DEFAULT, 2, 64, 32, 64 + 32},
        {HT_BF16, HT_BF16, HT_BF16, HT_BF16, HT_MATH_DEFAULT, 1, 64, 32, 64},
        {HT_BF16, HT_BF16, HT_BF16, HT_BF16, HT_MATH_STRICT, 2, 64, 32, 0},
        {HT_BF16, HT_BF16, HT_BF16, HT_F32, HT_MATH_DEFAULT, 2, 64, 32, 0},
        {HT_BF16, HT_BF16, HT_BF16, HT_F32, HT_MATH_FAST, 2, 64, 32, 64},
        {HT_BF16, HT_BF16, HT_BF16, HT_F16, HT_MATH_DEFAULT, 2, 64, 32, 64},
        {HT_F16, HT_BF16, HT_BF16, HT_BF16, HT_MATH_DEFAULT, 2, 64, 32, 32},
        {HT_BF16, HT_F16, HT_F16, HT_BF16, HT_MATH_DEFAULT, 2, 64, 32, 0},
        {HT_BF16, HT_BF16, HT_BF16, HT_BF16, HT_MATH_DEFAULT, 2, 48, 32, 32},
        {HT_BF16, HT_E4M3FN, HT_E5M2FNUZ, HT_BF16, HT_MATH_DEFAULT, 2, 128, 64, 128 + 64},
        {HT_BF16, HT_E4M3FN, HT_E5M2, HT_BF16, HT_MATH_DEFAULT, 2, 64, 32, 64},
    };
    force_route("decode");
    for (int i = 0; i < COUNT_OF(calls); i++) {
        int64_t queries = calls[i].queries, depth = calls[i].depth, width = calls[i].width;
        note("\n  call %d", i);
        array k = normal_array(SHAPE(KEYS, depth), 1), v = normal_array(SHAPE(KEYS, width), 1);
        attention_call *call =
            dense_attention_call(calls[i].q, normal_array(SHAPE(queries, depth), 1), k, v);
        call->k = dense_input(calls[i].k, k);
        call->v = dense_input(calls[i].v, v);
        call->out = dense_result(calls[i].out, shape_of(&call->out));
        call->options.math = calls[i].math;
        check_attention(call);
        const ht_attention_report *report = call->options.report;
        assert_int_equal(all_products(report), queries * KEYS * (depth + width));
        assert_int_equal(report->bf16_products,
                         has_bf16_route() ? queries * KEYS * calls[i].paired : 0);
    }
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(one_hot_attention_copies_a_value, 24),
        RANDOM(the_mean_of_equal_values_is_that_value, 24),
        RANDOM(values_at_the_ends_of_the_range, 24),
        ONCE(prefill_reports_whole_blocks_of_pairs),
        ONCE(decode_reports_each_product_by_its_arithmetic),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
