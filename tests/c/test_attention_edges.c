/* Faults that other attention kernels have shipped, and calls that must be refused. Each small
 * problem has D = 1 and scale 1, and runs in three types and six sizes: its rows are repeated and
 * its channels padded with zeros, so as to reach every route. */
#include "support/attention.h"
#include "support/support.h"

enum {
    VARIANTS = 6 * TYPE_VARIANTS
};

static int64_t variant_depth(void)
{
    return case_index / TYPE_VARIANTS % 2 ? 64 : 1;
}

static int64_t variant_copies(void)
{
    return (int64_t[]){1, 4, 130}[case_index / TYPE_VARIANTS / 2];
}

/* [heads, column.count, depth], zero but for the first channel. */
static array widened(array column, int64_t heads)
{
    array wide = zeros(SHAPE(heads, column.count, variant_depth()));
    for (int64_t row = 0; row < heads * column.count; row++)
        wide.at[row * variant_depth()] = column.at[row % column.count];
    return wide;
}

/* A single query is repeated along L, and several along the heads, which keeps their positions. */
static array repeated(array column)
{
    if (column.count == 1)
        return widened(filled(SHAPE(variant_copies()), column.at[0]), 1);
    return widened(column, variant_copies());
}

/* Repeating every key of a short list changes no result. */
static array per_key(array column)
{
    return broadcast(reshaped(column, SHAPE(column.count, 1)),
                     SHAPE(column.count, column.count > 4 ? 1 : variant_copies()));
}

static ht_tensor key_mask(ht_dtype type, array column)
{
    array mask = per_key(column);
    return dense_input(type, reshaped(mask, SHAPE(mask.count)));
}

static attention_call *small_call(array q, array k, array v)
{
    if (q.count == 1) {
        k = per_key(k);
        v = per_key(v);
    }
    attention_call *call = variant_call(repeated(q), widened(k, 1), widened(v, 1));
    call->options.scale = 1;
    return call;
}

/* A little more than f32 arithmetic needs, or than one rounding to f16. */
static double tolerance(void)
{
    return variant_type() == HT_F32 ? 1e-6 : 0x1p-11;
}

static void expect(const attention_call *call, array out)
{
    run_attention(call);
    assert_close(&call->out, repeated(out), tolerance());
}

static void expect_lse(const attention_call *call, double lse)
{
    assert_close(&call->lse, filled(shape_of(&call->lse), lse), tolerance());
}

static void a_row_that_sees_no_key(void)
{
    attention_call *call = small_call(VECTOR(0), VECTOR(0, 0), VECTOR(2, 6));
    use_mask(call, key_mask(HT_BOOL, VECTOR(0, 0)));
    expect(call, VECTOR(0));
    expect_lse(call, -INFINITY);
    use_mask(call, key_mask(HT_F16, VECTOR(-INFINITY, -INFINITY)));
    expect(call, VECTOR(0));
    expect_lse(call, -INFINITY);
    use_sinks(call, dense_input(HT_F32, VECTOR(-3)));
    expect(call, VECTOR(0));
    expect_lse(call, -3);
}

static void a_mask_and_a_position_far_from_every_key(void)
{
    attention_call *call = small_call(VECTOR(0), VECTOR(0, 0), VECTOR(2, 6));
    use_mask(call, key_mask(HT_BOOL, VECTOR(1, 1)));
    call->options.window_before = call->options.window_after = 5;
    for (int sign = -1; sign <= 1; sign += 2) {
        call->options.q_offset = sign * (INT64_C(1) << 30);
        expect(call, VECTOR(0));
        expect_lse(call, -INFINITY);
    }
}

static void the_lowest_float_is_only_a_bias(void)
{
    attention_call *call = small_call(VECTOR(0), VECTOR(0, 0), VECTOR(2, 6));
    use_mask(call, key_mask(HT_F32, VECTOR(-FLT_MAX, -FLT_MAX)));
    expect(call, VECTOR(4));
    expect_lse(call, -FLT_MAX);
    use_mask(call, key_mask(HT_F32, VECTOR(-FLT_MAX, 0)));
    expect(call, VECTOR(6));
}

static void the_first_key_blocks_are_wholly_hidden(void)
{
    array v = zeros(SHAPE(1030)), visible = zeros(SHAPE(1030));
    v.at[1028] = 2;
    v.at[1029] = 6;
    visible.at[1028] = visible.at[1029] = 1;
    attention_call *call = small_call(VECTOR(0), zeros(SHAPE(1030)), v);
    use_mask(call, dense_input(HT_BOOL, visible));
    expect(call, VECTOR(4));
    expect_lse(call, M_LN2);
}

static void where_the_causal_diagonal_lies(void)
{
    attention_call *call = small_call(VECTOR(0, 0), VECTOR(0, 0, 0), VECTOR(3, 6, 12));
    call->options.causal = true;
    call->options.q_offset = 0;
    expect(call, VECTOR(3, 4.5));
    call->options.q_offset = HT_OFFSET_END;
    expect(call, VECTOR(4.5, 7));
    call->options.q_offset = -1;
    expect(call, VECTOR(0, 3));
    call->options.q_offset = INT64_MAX;
    expect(call, VECTOR(7, 7));
    call->options.q_offset = HT_OFFSET_END + 1;
    expect(call, VECTOR(0, 0));
}

static void junk_in_a_hidden_slot(void)
{
    attention_call *call = small_call(VECTOR(1), VECTOR(0, 0, NAN), VECTOR(2, 6, NAN));
    use_mask(call, key_mask(HT_BOOL, VECTOR(1, 1, 0)));
    expect(call, VECTOR(4));
    call->options.mask = NULL;
    use_kv_lengths(call, dense_input(HT_I32, filled((extents){0}, 2.0 * (double)variant_copies())));
    expect(call, VECTOR(4));

    call = small_call(VECTOR(1, 1), VECTOR(0, 0, NAN), VECTOR(2, 6, NAN));
    call->options.causal = true;
    call->options.q_offset = 0;
    expect(call, VECTOR(2, 4));
}

static void a_real_nan_is_not_swallowed(void)
{
    attention_call *call = small_call(VECTOR(NAN), VECTOR(1, 2), VECTOR(2, 6));
    run_attention(call);
    assert_values(&call->out, filled(shape_of(&call->out), NAN));
    expect_lse(call, NAN);

    call = small_call(VECTOR(1), VECTOR(1, 2), VECTOR(2, 6));
    use_mask(call, key_mask(HT_F32, VECTOR(0, NAN)));
    run_attention(call);
    assert_values(&call->out, filled(shape_of(&call->out), NAN));
}

static void scores_and_sums_beyond_f16(void)
{
    expect(small_call(VECTOR(300), VECTOR(300, 298), VECTOR(1, 5)), VECTOR(1));
    double large = round_to(variant_type(), 40000, HT_SATURATE_AUTO);
    expect(small_call(VECTOR(1), filled(SHAPE(4), 1), filled(SHAPE(4), large)), VECTOR(large));
}

/* Stochastic rounding may give the next value down. */
static void assert_means_of_largest(const ht_tensor *result, array exact)
{
    array out = values_of(result);
    for (int64_t i = 0; i < out.count; i++)
        assert_true(fabs(out.at[i] / exact.at[i] - 1) <= (result->dtype == HT_F32 ? 1e-5 : 0x1p-7));
}

/* A route that errs upwards by one part in 2^12 would make f16's infinite, and the others' sums
 * overflow an f32 before they are divided. Many keys are split into parts. */
static void the_mean_of_the_largest_values_is_finite(void)
{
    ht_dtype type = variant_type();
    int64_t keys = case_index / TYPE_VARIANTS % 2 ? 1700 : 300, queries = variant_copies();
    array signs = zeros(SHAPE(64));
    for (int64_t i = 0; i < signs.count; i++)
        signs.at[i] = i % 3 == 0 ? -largest_value(type) : largest_value(type);
    attention_call *call =
        variant_call(normal_array(SHAPE(queries, 64), 2), normal_array(SHAPE(keys, 64), 1),
                     broadcast(signs, SHAPE(keys, 64)));
    call->options.causal = true;
    call->options.q_offset = HT_OFFSET_END;
    ht_stream stream = {.seed = 1};
    for (int stochastic = 0; stochastic <= (type != HT_F32); stochastic++) {
        call->options.rounding.stochastic = stochastic ? &stream : NULL;
        run_attention(call);
        assert_means_of_largest(&call->out, broadcast(signs, shape_of(&call->out)));
    }
}

static void huge_values_of_both_signs_under_every_option(void)
{
    array v = normal_array(SHAPE(2, 150, PICK(40, 64)), 1);
    for (int64_t i = 0; i < v.count; i++)
        v.at[i] = i % 2 ? v.at[i] : random_uniform(-2e38, 3e38);
    attention_call *call =
        dense_attention_call(PICK(HT_F32, HT_BF16), normal_array(SHAPE(4, PICK(1, 3, 70), 32), 1),
                             normal_array(SHAPE(2, 150, 32), 1), v);
    choose_attention_options(call);
    check_attention(call);
}

/* A sink leaves the key a weight of 2^-120, so the result is tiny, but not subnormal. */
static void tiny_weights_on_fp8_values_are_not_flushed(void)
{
    array v = filled(SHAPE(1, 64), 1.5);
    attention_call *call =
        dense_attention_call(HT_BF16, zeros(SHAPE(case_index / 4 + 1, 64)), v, v);
    call->v =
        dense_input((ht_dtype[]){HT_E4M3FN, HT_E5M2, HT_E4M3FNUZ, HT_E5M2FNUZ}[case_index % 4], v);
    use_sinks(call, dense_input(HT_F32, VECTOR(120 * M_LN2)));
    check_attention(call);
}

/* The first queries see only a NaN, so their search for huge values finds none. Rows this wide take
 * several blocks of queries, and later ones must search again. */
static void a_nan_before_them_does_not_hide_huge_values(void)
{
    enum {
        LENGTH = 400,
        ORDINARY = 150
    };
    array v = zeros(SHAPE(LENGTH, HT_MAX_HEAD_SIZE));
    v.at[0] = NAN;
    for (int64_t key = ORDINARY; key < LENGTH; key++)
        v.at[key * HT_MAX_HEAD_SIZE + 1] = 3e38;
    array q = zeros(SHAPE(LENGTH, HT_MAX_HEAD_SIZE));
    attention_call *call = dense_attention_call(HT_F32, q, q, v);
    call->options.causal = true;
    run_attention(call);
    array out = values_of(&call->out);
    for (int64_t query = ORDINARY; query < LENGTH; query++) {
        double mean = 3e38 * (double)(query + 1 - ORDINARY) / (double)(query + 1);
        assert_true(isnan(out.at[query * HT_MAX_HEAD_SIZE]));
        assert_true(fabs(out.at[query * HT_MAX_HEAD_SIZE + 1] / mean - 1) < 1e-5);
    }
}

static void the_merge_of_the_largest_values_is_finite(void)
{
    enum {
        MOST_PARTS = 12,
        ROWS = 3000
    };
    ht_dtype type = HT_F32 + case_index % 3;
    size_t count = (size_t[]){2, 3, 9, MOST_PARTS}[case_index / 3];
    array values = broadcast(scaled_by(VECTOR(1, -1, 1, 1, 1, 1, 1, -1, 1), largest_value(type)),
                             SHAPE(ROWS, 9));
    ht_tensor outs[MOST_PARTS], lses[MOST_PARTS], out = dense_result(type, values.shape);
    for (size_t i = 0; i < count; i++) {
        outs[i] = i ? outs[0] : dense_input(type, values);
        lses[i] = dense_input(HT_F32, normal_array(SHAPE(ROWS), 1));
    }
    ht_stream stream = {.seed = 1};
    ht_merge_attention_options options = ht_merge_attention_defaults();
    options.rounding.stochastic = type == HT_F32 ? NULL : &stream;
    MUST(ht_merge_attention(target, &out, NULL, outs, lses, count, &options));
    assert_means_of_largest(&out, values);
}

static void a_mean_that_its_type_cannot_hold_is_infinite(void)
{
    attention_call *call = small_call(VECTOR(0), VECTOR(0, 0), VECTOR(6e4, 6e4));
    call->v = dense_input(HT_F32, scaled_by(values_of(&call->v), 1.2));
    call->out = dense_result(HT_F16, shape_of(&call->out));
    run_attention(call);
    assert_true(values_of(&call->out).at[0] == INFINITY);
}

static void the_mask_comes_after_the_scale(void)
{
    attention_call *call = small_call(VECTOR(1, 1), VECTOR(0, 0), VECTOR(2, 6));
    call->options.causal = true;
    call->options.scale = 0;
    expect(call, VECTOR(2, 4));
    call->options.scale = -1;
    expect(call, VECTOR(2, 4));
    call->options.causal = false;
    use_mask(call, dense_input(HT_F32, reshaped(VECTOR(0, -INFINITY, 0, 0), SHAPE(2, 2))));
    expect(call, VECTOR(2, 4));
}

static void a_transposed_v(void)
{
    array v = reshaped(VECTOR(1, 2, 3, 4), SHAPE(2, 2));
    attention_call *call =
        dense_attention_call(variant_type(), zeros(SHAPE(1, 1)), zeros(SHAPE(2, 1)), v);
    call->v = ht_transpose(call->v, 0, 1);
    run_attention(call);
    assert_values(&call->out, VECTOR(1.5, 3.5));
}

static attention_call *zero_call(extents q, extents k, extents v)
{
    return dense_attention_call(HT_F16, zeros(q), zeros(k), zeros(v));
}

static void empty_shapes(void)
{
    run_attention(zero_call(SHAPE(2, 0, 8), SHAPE(2, 5, 8), SHAPE(2, 5, 8)));
    run_attention(zero_call(SHAPE(0, 2, 3, 8), SHAPE(0, 2, 5, 8), SHAPE(0, 2, 5, 8)));

    attention_call *call = zero_call(SHAPE(2, 40, 8), SHAPE(2, 0, 8), SHAPE(2, 0, 8));
    run_attention(call);
    assert_values(&call->out, zeros(SHAPE(2, 40, 8)));
    expect_lse(call, -INFINITY);

    call = zero_call(SHAPE(2, 40, 8), SHAPE(2, 5, 8), SHAPE(2, 5, 0));
    run_attention(call);
    expect_lse(call, log(5));
}

static void refuses_shapes_that_do_not_fit(void)
{
    const struct {
        extents q, k, v;
        const char *words[2];
    } bad[] = {
        {SHAPE(2, 3, 8), SHAPE(0, 5, 8), SHAPE(0, 5, 8), {"heads", "0"}},
        {SHAPE(6, 3, 8), SHAPE(4, 5, 8), SHAPE(4, 5, 8), {"6", "4"}},
        {SHAPE(4, 3, 8), SHAPE(4, 5, 8), SHAPE(2, 5, 8), {"v", "2"}},
        {SHAPE(2, 3, 8), SHAPE(2, 5, 9), SHAPE(2, 5, 8), {"8", "9"}},
        {SHAPE(2, 3, 8), SHAPE(2, 5, 8), SHAPE(2, 7, 8), {"5", "7"}},
        {SHAPE(2, 3, 8), SHAPE(5, 8), SHAPE(2, 5, 8), {"k", "rank|axes"}},
        {SHAPE(7, 2, 3, 8), SHAPE(6, 2, 5, 8), SHAPE(6, 2, 5, 8), {"6", "7"}},
        {SHAPE(3, 1025), SHAPE(5, 1025), SHAPE(5, 8), {"1025", "1024"}},
        {SHAPE(3, 8), SHAPE(5, 8), SHAPE(5, 1025), {"1025", "1024"}},
    };
    for (int i = 0; i < COUNT_OF(bad); i++) {
        attention_call *call = zero_call(bad[i].q, bad[i].k, bad[i].v);
        REFUSE_CALL(call, HT_BAD_VALUE, bad[i].words[0], bad[i].words[1]);
    }
}

static attention_call *sound_call(void)
{
    return zero_call(SHAPE(2, 4, 3, 8), SHAPE(2, 2, 5, 8), SHAPE(2, 2, 5, 8));
}

static void refuses_an_ambiguous_position(void)
{
    attention_call *call = sound_call();
    call->options.causal = true;
    REFUSE_CALL(call, HT_BAD_VALUE, "q_offset", "0", "end");
    call = sound_call();
    call->options.window_before = 2;
    REFUSE_CALL(call, HT_BAD_VALUE, "q_offset");
    call = zero_call(SHAPE(2, 1, 5, 8), SHAPE(2, 1, 5, 8), SHAPE(2, 1, 5, 8));
    call->options.causal = true;
    use_kv_lengths(call, dense_input(HT_I32, VECTOR(5, 4)));
    REFUSE_CALL(call, HT_BAD_VALUE, "q_offset");
}

static void refuses_bad_numbers(void)
{
    const float softcaps[] = {0, -1, NAN};
    for (int i = 0; i < COUNT_OF(softcaps); i++) {
        attention_call *call = sound_call();
        call->options.softcap = softcaps[i];
        REFUSE_CALL(call, HT_BAD_VALUE, "softcap");
    }
    attention_call *call = sound_call();
    call->options.q_offset = 0;
    call->options.window_after = -1;
    REFUSE_CALL(call, HT_BAD_VALUE, "window", "-1");
    call = sound_call();
    call->options.math = 9;
    REFUSE_CALL(call, HT_BAD_VALUE, "math");
}

static void refuses_bad_optional_tensors(void)
{
    attention_call *call = sound_call();
    use_kv_lengths(call, dense_input(HT_I32, VECTOR(5, 6)));
    REFUSE_CALL(call, HT_BAD_VALUE, "kv_lengths", "6");
    use_kv_lengths(call, dense_input(HT_I64, VECTOR(5, -1)));
    REFUSE_CALL(call, HT_BAD_VALUE, "kv_lengths", "-1");
    use_kv_lengths(call, dense_input(HT_I32, VECTOR(5, 5, 5)));
    REFUSE_CALL(call, HT_BAD_VALUE, "kv_lengths", "3");
    use_kv_lengths(call, dense_input(HT_F32, VECTOR(5, 5)));
    REFUSE_CALL(call, HT_BAD_TYPE, "kv_lengths", "float32");

    call = sound_call();
    use_mask(call, dense_input(HT_BOOL, zeros(SHAPE(3, 6))));
    REFUSE_CALL(call, HT_BAD_VALUE, "mask", "6");
    use_mask(call, dense_input(HT_I32, zeros(SHAPE(3, 5))));
    REFUSE_CALL(call, HT_BAD_TYPE, "mask", "int32");
    use_mask(call, ht_view2(call->out.data, HT_BOOL, 3, 5));
    REFUSE_CALL(call, HT_BAD_VALUE, "mask", "out");

    call = sound_call();
    use_sinks(call, dense_input(HT_F32, zeros(SHAPE(2))));
    REFUSE_CALL(call, HT_BAD_VALUE, "sinks", "2", "4");

    call = sound_call();
    call->lse = dense_result(HT_F16, SHAPE(2, 4, 3));
    REFUSE_CALL(call, HT_BAD_TYPE, "lse", "float16");
    call->lse = ht_view3(call->out.data, HT_F32, 2, 4, 3);
    REFUSE_CALL(call, HT_BAD_VALUE, "lse", "out");

    call = sound_call();
    call->out = call->q;
    REFUSE_CALL(call, HT_BAD_VALUE, "out", "q");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(a_row_that_sees_no_key, VARIANTS),
        EACH(a_mask_and_a_position_far_from_every_key, VARIANTS),
        EACH(the_lowest_float_is_only_a_bias, VARIANTS),
        EACH(the_first_key_blocks_are_wholly_hidden, VARIANTS),
        EACH(where_the_causal_diagonal_lies, VARIANTS),
        EACH(junk_in_a_hidden_slot, VARIANTS),
        EACH(a_real_nan_is_not_swallowed, VARIANTS),
        EACH(scores_and_sums_beyond_f16, VARIANTS),
        EACH(the_mean_of_the_largest_values_is_finite, VARIANTS),
        EACH(the_merge_of_the_largest_values_is_finite, 12),
        RANDOM(huge_values_of_both_signs_under_every_option, 32),
        EACH(tiny_weights_on_fp8_values_are_not_flushed, 8),
        ONCE(a_nan_before_them_does_not_hide_huge_values),
        EACH(a_mean_that_its_type_cannot_hold_is_infinite, VARIANTS),
        EACH(the_mask_comes_after_the_scale, VARIANTS),
        EACH(a_transposed_v, 3),
        ONCE(empty_shapes),
        ONCE(refuses_shapes_that_do_not_fit),
        ONCE(refuses_an_ambiguous_position),
        ONCE(refuses_bad_numbers),
        ONCE(refuses_bad_optional_tensors),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
