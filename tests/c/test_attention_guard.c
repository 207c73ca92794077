/* Cases that each need one of the int16 route's checks or limits. */
#include "support/attention.h"
#include "support/support.h"

enum {
    QUERIES = 96,
    BLOCK = 96,
    DEPTH = 64
};

/* The scores are nearly `bias`. */
static attention_call *biased_call(ht_dtype type, int64_t heads, array bias, array v)
{
    int64_t keys = v.shape.n[0], queries = QUERIES / heads;
    attention_call *call = dense_attention_call(
        type, normal_array(SHAPE(heads, queries, DEPTH), 0.1),
        normal_array(SHAPE(1, keys, DEPTH), 1), reshaped(v, SHAPE(1, keys, last_of(v.shape))));
    use_mask(call, dense_input(HT_F32, reshaped(bias, SHAPE(heads, queries, keys))));
    trade_bf16_for_int16(call);
    return call;
}

/* From `first` on, key 0 has a weight of 1 and the others share `tail`. */
static array peaked_bias(int64_t first, double tail)
{
    array bias = zeros(SHAPE(QUERIES, BLOCK));
    for (int64_t query = first; query < QUERIES; query++)
        bias.at[query * BLOCK] = log((BLOCK - 1) / tail);
    return bias;
}

static void a_channel_fed_only_by_small_weights(void)
{
    array v = filled(SHAPE(BLOCK, 32), 1);
    v.at[5] = 0;
    check_attention(biased_call(HT_F16, 1, peaked_bias(0, 0.04 + 0.001 * case_index), v));
}

static void the_same_in_the_last_head_of_a_tile(void)
{
    array v = filled(SHAPE(BLOCK, 32), 1);
    v.at[5] = 0;
    check_attention(biased_call(HT_F16, 4, peaked_bias(QUERIES * 3 / 4, 0.01), v));
}

static void rows_fed_mostly_by_small_weights(void)
{
    array v = filled(SHAPE(BLOCK, 512), 1);
    for (int64_t channel = 1; channel < 512; channel++)
        v.at[channel] = 0;
    check_attention(biased_call(HT_F16, 1, peaked_bias(0, 0.095), v));
}

static void a_row_whose_peak_is_in_a_faint_channel(void)
{
    array v = filled(SHAPE(BLOCK, 32), 1);
    for (int64_t i = 0; i < v.count; i++)
        v.at[i] = i % 32 == 0 ? 1e-3 : i >= 32;
    check_attention(biased_call(HT_F16, 1, peaked_bias(QUERIES - 4, 0.003), v));
}

/* Channel 5 is zero in the first block, large in the hidden second, and faint in the third. */
static void a_channel_that_wakes_late(void)
{
    array v = filled(SHAPE(3 * BLOCK, 32), 1), bias = zeros(SHAPE(QUERIES, 3 * BLOCK));
    for (int64_t key = 0; key < 3 * BLOCK; key++) {
        v.at[key * 32 + 5] = key < BLOCK ? 0 : key < 2 * BLOCK ? 3 : 1e-5;
        for (int64_t query = 0; key >= BLOCK && query < QUERIES; query++) {
            bool hidden = key < 2 * BLOCK || query < case_index * QUERIES / 2;
            bias.at[query * 3 * BLOCK + key] = hidden ? -INFINITY : -1;
        }
    }
    check_attention(biased_call(HT_BF16, 1, bias, v));
}

static void weights_whose_squares_underflow(void)
{
    array bias = zeros(SHAPE(QUERIES, BLOCK));
    for (int64_t key = 0; key < BLOCK; key++)
        bias.at[key] = -55;
    attention_call *call = biased_call(HT_BF16, 1, bias, normal_array(SHAPE(BLOCK, 32), 1));
    use_sinks(call, dense_input(HT_F32, zeros(SHAPE(1))));
    check_attention(call);
}

/* The last block has one key, whose noise is the least that there can be. */
static void a_lone_key_of_tiny_weight(void)
{
    array v = zeros(SHAPE(BLOCK + 1, 32)), bias = filled(SHAPE(BLOCK + 1), -INFINITY);
    for (int64_t channel = 0; channel < 32; channel++)
        v.at[BLOCK * 32 + channel] = 1;
    bias.at[0] = 0;
    bias.at[BLOCK] = -35 - 5 * case_index;
    check_attention(biased_call(HT_BF16, 1, broadcast(bias, SHAPE(QUERIES, BLOCK + 1)), v));
}

static void values_are_copied_exactly(void)
{
    array bias = filled(SHAPE(QUERIES, BLOCK), -100);
    for (int64_t query = 0; query < QUERIES; query++)
        bias.at[query * BLOCK + query] = 0;
    attention_call *call = biased_call(HT_F16, 1, bias, normal_array(SHAPE(BLOCK, 32), 1));
    run_attention(call);
    array v = values_of(&call->v);
    assert_true(distance(values_of(&call->out).at, v.at, v.count) == 0);
}

static double int16_share(attention_call *call)
{
    check_attention(call);
    const ht_attention_report *work = call->options.report;
    return (double)work->int16_products / (double)all_products(work);
}

static void large_scores_take_f32_and_their_values_int16(void)
{
    extents shape = SHAPE(BLOCK, DEPTH);
    attention_call *call = dense_attention_call(HT_F16, normal_array(shape, 8),
                                                normal_array(shape, 8), normal_array(shape, 1));
    call->options.softcap = 1;
    double share = int16_share(call);
    assert_true(share <= 0.5 && share >= 0.45 * has_int16_route());
}

static void one_large_key_costs_only_its_own_scores(void)
{
    extents shape = SHAPE(2 * BLOCK, DEPTH);
    array k = normal_array(shape, 1);
    for (int64_t d = 0; d < DEPTH; d++)
        k.at[d] *= 100;
    attention_call *call =
        dense_attention_call(HT_F16, normal_array(shape, 1), k, normal_array(shape, 1));
    assert_true(int16_share(call) >= 0.95 * has_int16_route());
}

static void keys_that_share_an_offset_stay_on_int16(void)
{
    extents shape = SHAPE(2 * BLOCK, DEPTH);
    array k = normal_array(shape, 1);
    for (int64_t i = 0; i < k.count; i += DEPTH)
        k.at[i] += 200;
    attention_call *call =
        dense_attention_call(HT_F16, normal_array(shape, 1), k, normal_array(shape, 1));
    call->options.causal = case_index;
    assert_true(int16_share(call) >= 0.9 * has_int16_route());
}

static void sparse_values_take_f32(void)
{
    array v = normal_array(SHAPE(2 * BLOCK, DEPTH), 1);
    for (int64_t i = 0; i < v.count; i++)
        v.at[i] *= one_in(10);
    assert_true(int16_share(biased_call(HT_F16, 1, zeros(SHAPE(QUERIES, 2 * BLOCK)), v)) <= 0.5);
}

/* With equal queries a channel's error is one element's, and no other row averages it down. A few
 * keys lead by every margin, and hold nearly nothing in one channel. */
static void equal_queries_that_favour_a_few_keys(void)
{
    skip_where_qemu_flushes_f16();
    int64_t keys = random_between(60, 3 * BLOCK), width = PICK(32, 64, 72, 128);
    array v = one_in(2) ? normal_array(SHAPE(keys, width), 1) : filled(SHAPE(keys, width), 1);
    array bias = normal_array(SHAPE(keys), PICK_REAL(0, 1, 3));
    int64_t channel = random_between(0, width - 1);
    double lead = random_uniform(3, 16);
    for (int64_t i = random_size(12); i > 0; i--) {
        int64_t key = random_between(0, keys - 1);
        bias.at[key] = lead + random_normal();
        v.at[key * width + channel] *= PICK_REAL(0, 1e-3, 0.03);
    }
    attention_call *call =
        biased_call(PICK(HT_F16, HT_BF16), 1, broadcast(bias, SHAPE(QUERIES, keys)), v);
    call->options.scale = 0;
    check_attention(call);
}

/* Without dither, equal weights all round the same way. */
static void a_tail_of_equal_weights(void)
{
    array v = filled(SHAPE(BLOCK, 32), 1);
    v.at[5] = 0;
    attention_call *call = biased_call(HT_F16, 1, peaked_bias(0, 0.4 + 0.0015 * case_index), v);
    call->options.scale = 0;
    check_attention(call);
}

/* And so do equal values. */
static void a_floor_of_equal_values(void)
{
    int64_t keys = 10 * BLOCK;
    array v = filled(SHAPE(keys, 64), (60 + 0.25 * case_index) / 14000);
    array bias = zeros(SHAPE(QUERIES, keys));
    for (int64_t key = 0; key < keys; key++) {
        v.at[key * 64 + key % 63] = 1;
        for (int64_t i = 0; key % 40 == 20 && i < QUERIES; i++) {
            v.at[key * 64 + i % 64] = 1;
            bias.at[i * keys + key] = -INFINITY;
        }
    }
    check_attention(biased_call(HT_F16, 1, bias, v));
}

/* Without dither, they would all round to zero, and their errors would add up in one score. */
static void a_query_of_one_large_element_and_many_tiny_ones(void)
{
    const int64_t depth = 128;
    array q = filled(SHAPE(QUERIES, depth), 0.01), k = zeros(SHAPE(2 * BLOCK, depth));
    array v = zeros(SHAPE(2 * BLOCK, 32));
    for (int64_t key = 0; key < 2 * BLOCK; key++)
        for (int64_t d = 1; d < depth; d++) {
            double sign = key % 2 || key % 16 == 4 ? -1 : 1;
            k.at[key * depth + d] = v.at[key * 32 + d % 32] = sign;
            q.at[depth + d] = 8e-4;
        }
    q.at[depth] = 30;
    check_attention(dense_attention_call(HT_F16, q, k, v));
}

static void a_key_of_the_same_kind(void)
{
    const int64_t depth = 128;
    array q = normal_array(SHAPE(QUERIES, depth), 0.1), k = zeros(SHAPE(2 * BLOCK, depth));
    for (int64_t i = 0; i < q.count; i++) {
        q.at[i] = i % depth ? q.at[i] + 1 : 0;
        k.at[i % depth] = i % depth ? 8e-4 : 30;
    }
    array bias = zeros(SHAPE(2 * BLOCK));
    bias.at[0] = 8;
    attention_call *call = dense_attention_call(HT_F16, q, k, filled(SHAPE(2 * BLOCK, 32), 1));
    use_mask(call, dense_input(HT_F32, bias));
    check_attention(call);
}

/* Channel 5 is faint but at a few keys, which only query 0 favours. That makes it look loud in the
 * first part of the keys, though the query's weight is really all in the last. */
static void a_channel_that_is_loud_only_before_the_join(void)
{
    skip_where_qemu_flushes_f16();
    const int64_t keys = 32 * BLOCK;
    array v = normal_array(SHAPE(keys, 64), 10), bias = zeros(SHAPE(QUERIES, keys));
    for (int64_t key = 0; key < keys; key++) {
        bool loud = key % 64 == 32;
        v.at[key * 64 + 5] = loud ? 10 : v.at[key * 64 + 5] * 1e-4;
        bias.at[key] = loud ? 0 : -5;
        for (int64_t query = 1; query < QUERIES; query++)
            bias.at[query * keys + key] = loud ? -30 : 0;
    }
    bias.at[keys - 10] = 40;
    attention_call *call = biased_call(HT_F16, 1, bias, v);
    call->options.scale = 1.25F;
    check_attention(call);
}

/* So few channels can all cancel under flat attention, which leaves a floor below the noise. */
static void narrow_values_take_f32(void)
{
    array v = normal_array(SHAPE(BLOCK, 16), 1);
    assert_true(int16_share(biased_call(HT_F16, 1, zeros(SHAPE(QUERIES, BLOCK)), v)) == 0);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(a_channel_fed_only_by_small_weights, 4),
        ONCE(the_same_in_the_last_head_of_a_tile),
        EACH(rows_fed_mostly_by_small_weights, 8),
        ONCE(a_row_whose_peak_is_in_a_faint_channel),
        EACH(a_channel_that_wakes_late, 2),
        ONCE(weights_whose_squares_underflow),
        EACH(a_lone_key_of_tiny_weight, 6),
        ONCE(values_are_copied_exactly),
        ONCE(large_scores_take_f32_and_their_values_int16),
        ONCE(one_large_key_costs_only_its_own_scores),
        EACH(keys_that_share_an_offset_stay_on_int16, 2),
        ONCE(sparse_values_take_f32),
        RANDOM(equal_queries_that_favour_a_few_keys, 60),
        EACH(a_tail_of_equal_weights, 4),
        EACH(a_floor_of_equal_values, 4),
        ONCE(a_query_of_one_large_element_and_many_tiny_ones),
        ONCE(a_key_of_the_same_kind),
        ONCE(a_channel_that_is_loud_only_before_the_join),
        ONCE(narrow_values_take_f32),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
