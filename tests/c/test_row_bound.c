/* Under fast math, each row's RMS error is within 2^-9 of that row's RMS. */
#include "support/hostile.h"
#include "support/products.h"
#include "support/support.h"

#include <float.h>

static ht_linear_options fast_options(void)
{
    force_route("gemm int16");
    ht_linear_options options = ht_linear_defaults();
    options.math = HT_MATH_FAST;
    return options;
}

/* By linear, packed or not, or by matmul. */
static void check_rows(array x_values, const ht_tensor *w)
{
    ht_tensor x = matrix_input(HT_F32, x_values);
    product p = reference_product(values_of(&x), values_of(w), FAST_MATH_ERROR);
    ht_tensor out = dense_result(HT_F32, p.exact.shape), b = ht_transpose(*w, 0, 1);
    ht_linear_options options = fast_options();
    ht_matmul_options matmul_options = ht_matmul_defaults();
    options.math = matmul_options.math = PICK(HT_MATH_FAST, HT_MATH_INT8);
    if (one_in(4))
        RUN(ht_matmul(target, &out, &x, &b, &matmul_options), &out);
    else
        run_linear_or_packed(&out, &x, w, NULL, &options);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
    assert_row_bound(&out, p.exact, 0x1p-9);
}

static void huge_channels_that_the_other_operand_ignores(void)
{
    int64_t depth = random_between(100, 1200);
    array x = normal_array(SHAPE(ROWS, depth), 1);
    array w = normal_array(SHAPE(random_between(32, 140), depth), 1);
    bool in_x = case_index % 2;
    add_ignored_channels(in_x ? x : w, in_x ? w : x, in_x);
    ht_tensor weights = strided_input("w", in_x ? random_type() : PICK(HT_F32, HT_F16, HT_BF16), w);
    check_rows(x, &weights);
}

static void rows_that_are_nearly_orthogonal_to_the_weights(void)
{
    extents shape = SHAPE(random_between(32, 70), random_between(200, 700));
    ht_tensor w = strided_input("w", random_type(), normal_array(shape, 1));
    if (one_in(2))
        add_random_scales(&w);
    check_rows(nearly_orthogonal_to(values_of(&w)), &w);
}

static void few_valued_rows_and_weights(void)
{
    array w = few_valued_weights(PICK(32, 70), 5760);
    ht_tensor weights = dense_input(HT_F32, w);
    check_rows(few_valued_rows(w), &weights);
}

/* Beside many ignored channels, a constant is a few steps or less. */
static void a_small_constant_beside_huge_channels(void)
{
    int64_t depth = random_between(500, 4000);
    array loud = zeros(SHAPE(ROWS, depth)), deaf = zeros(SHAPE(ROWS, depth));
    for (int64_t i = 0; i < loud.count; i++) {
        bool is_huge = i % depth % 16 == 0;
        double size = severity(case_index % 2 ? i / depth : ROWS - 1 - case_index, 1e5);
        loud.at[i] = is_huge ? size : 1;
        deaf.at[i] = is_huge ? 0 : random_uniform(0, 1);
    }
    ht_tensor w = dense_input(HT_F32, case_index % 2 ? deaf : loud);
    check_rows(case_index % 2 ? loud : deaf, &w);
}

/* Each row is the same one and a little more, and the addend takes that one's product away. */
static void a_bias_or_an_addend_that_cancels_the_product(void)
{
    int64_t depth = random_between(32, 700), columns = random_between(32, 140);
    array common = normal_array(SHAPE(1, depth), 1), x_values = zeros(SHAPE(ROWS, depth));
    for (int64_t i = 0; i < x_values.count; i++)
        x_values.at[i] = common.at[i % depth] + random_normal() * severity(i / depth, 0x1p-8);
    ht_tensor x = dense_input(HT_F32, x_values);
    ht_tensor w = dense_input(HT_F16, normal_array(SHAPE(columns, depth), 1));
    array exact = reference_product(values_of(&x), values_of(&w), 0).exact;
    array opposite = scaled_by(reference_product(common, values_of(&w), 0).exact, -1);
    ht_tensor bias = dense_input(HT_F32, reshaped(opposite, SHAPE(columns)));
    array addends = values_or(&bias, exact.shape, 0);
    ht_tensor out = strided_input("out", HT_F32, addends);
    ht_linear_options options = fast_options();
    options.add = case_index % 2 ? &out : NULL;
    options.activation = PICK(HT_NO_ACTIVATION, HT_RELU);
    run_linear_or_packed(&out, &x, &w, options.add ? NULL : &bias, &options);
    for (int64_t i = 0; i < exact.count; i++)
        exact.at[i] += addends.at[i];
    activate_reference(options.activation, HT_F32, exact, zeros(exact.shape));
    assert_row_bound(&out, exact, 0x1p-9);
}

/* As where some logits are masked. Every panel has one. */
static void an_infinite_addend_leaves_the_other_results_their_bound(void)
{
    array x_values = normal_array(SHAPE(ROWS, 512), 1), w_values = normal_array(SHAPE(128, 512), 1);
    for (int64_t i = 0; i < x_values.count; i += 16)
        x_values.at[i] *= severity(i / 512, 3000);
    for (int64_t i = 0; i < w_values.count; i += 16)
        w_values.at[i] = 0;
    array masks = zeros(SHAPE(128));
    for (int64_t i = 0; i < masks.count; i += 8)
        masks.at[i] = case_index / 2 ? -FLT_MAX : -INFINITY;
    ht_tensor x = dense_input(HT_F32, x_values), w = dense_input(HT_F32, w_values);
    ht_tensor mask = dense_input(HT_F32, masks), out = dense_result(HT_F32, SHAPE(ROWS, 128));
    ht_linear_options options = fast_options();
    options.add = case_index % 2 ? &mask : NULL;
    array exact = reference_product(values_of(&x), values_of(&w), 0).exact;
    run_linear_or_packed(&out, &x, &w, options.add ? NULL : &mask, &options);
    for (int64_t i = 0; i < exact.count; i += 8) {
        assert_true(((float *)out.data)[i] == masks.at[0]);
        exact.at[i] = ((float *)out.data)[i] = 0;
    }
    assert_row_bound(&out, exact, 0x1p-9);
}

static ht_tensor fast_linear(ht_context *context, array x_values, const ht_tensor *w)
{
    ht_tensor x = dense_input(HT_F32, x_values);
    ht_tensor out = dense_result(HT_F32, SHAPE(x.shape[0], w->shape[0]));
    ht_linear_options options = fast_options();
    MUST(ht_linear(context, &out, &x, w, NULL, &options));
    return out;
}

/* With few columns, a transposed a changes places with b, so its rows become the panels. */
static void a_transposed_matrix_keeps_the_bound_on_its_own_rows(void)
{
    array w_values = normal_array(SHAPE(PICK(32, 40, 64), 300), 1);
    ht_tensor w = dense_input(HT_F32, w_values), b = ht_transpose(w, 0, 1);
    array x = normal_array(SHAPE(4 * ROWS, 300), 1), hostile = nearly_orthogonal_to(values_of(&w));
    for (int64_t i = 0; i < hostile.count; i++)
        x.at[i / 300 * 4 * 300 + i % 300] = hostile.at[i];
    ht_tensor a = ht_transpose(dense_result(HT_F32, SHAPE(300, 4 * ROWS)), 0, 1);
    set_values(&a, x);
    array exact = reference_product(values_of(&a), values_of(&w), 0).exact;
    ht_tensor out = dense_result(HT_F32, exact.shape);
    ht_matmul_options options = ht_matmul_defaults();
    options.math = fast_options().math;
    RUN(ht_matmul(target, &out, &a, &b, &options), &out);
    assert_row_bound(&out, exact, 0x1p-9);
}

static void a_row_at_the_edge_follows_neither_threads_nor_neighbours(void)
{
    ht_tensor w = dense_input(HT_F16, normal_array(SHAPE(random_between(90, 230), 1000), 1));
    array x = nearly_orthogonal_to(values_of(&w));
    ht_tensor first = fast_linear(target, x, &w);
    ht_context *context = context_with_threads((int)PICK(2, 3, 7));
    force_route_on(context);
    ht_tensor shared = fast_linear(context, x, &w);
    ht_context_destroy(context);
    assert_same_bits(&first, &shared);
    for (int64_t i = 0; i < x.count; i++)
        x.at[i] = i / 1000 % 2 ? x.at[i] : one_in(2000) ? NAN : random_normal();
    ht_tensor among_others = fast_linear(target, x, &w);
    for (int64_t row = 1; row < ROWS; row += 2) {
        ht_tensor before = ht_select(first, 0, row), after = ht_select(among_others, 0, row);
        assert_same_bits(&before, &after);
    }
}

/* f32 would be far closer. */
static void rows_with_a_few_outliers_stay_in_int16(void)
{
    array x = normal_array(SHAPE(ROWS, 768), 1), w_values = normal_array(SHAPE(128, 768), 1);
    for (int64_t at = 5; at < 20; at += 5) {
        for (int64_t row = 0; row < ROWS; row++)
            x.at[row * 768 + at] = severity(row, pow(10, (double)at / 2));
        for (int64_t row = 0; row < 128; row++)
            w_values.at[row * 768 + at] = 0;
    }
    ht_tensor w = dense_input(HT_F32, w_values);
    ht_tensor out = fast_linear(target, x, &w);
    if (!took_route("gemm int16"))
        skip_test("this instruction set has no int16 route");
    array got = values_of(&out), exact = reference_product(x, w_values, 0).exact;
    for (int64_t row = 0; row < ROWS; row++)
        assert_true(row_error(got, exact, row) > 0x1p-15 && row_error(got, exact, row) < 0x1p-11);
}

/* Heavy tails leave outliers of every size. Packed panels are rounded where they lie, and other
 * weights from a copy. */
static void heavy_tailed_rows_keep_their_bound_and_bits_when_packed(void)
{
    array values = normal_array(SHAPE(ROWS, PICK(512, 516, 518)), 1);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = pow(values.at[i], (double)(1 + i / last_of(values.shape) % 7));
    ht_dtype type = (ht_dtype[]){HT_F32, HT_F16, HT_BF16}[case_index];
    ht_tensor x = dense_input(HT_F32, values);
    ht_tensor w = dense_input(type, normal_array(SHAPE(100, x.shape[1]), 1));
    ht_tensor unpacked = fast_linear(target, values, &w),
              out = dense_result(HT_F32, shape_of(&unpacked));
    ht_linear_options options = fast_options();
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, NULL));
    RUN(ht_linear_packed(target, &out, &x, packed, NULL, &options), &out);
    ht_packed_destroy(packed);
    assert_row_bound(&out, reference_product(values_of(&x), values_of(&w), 0).exact, 0x1p-9);
    if (took_route("gemm int16"))
        assert_same_bits(&out, &unpacked);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(huge_channels_that_the_other_operand_ignores, 24),
        RANDOM(rows_that_are_nearly_orthogonal_to_the_weights, 16),
        RANDOM(few_valued_rows_and_weights, 12),
        EACH(a_small_constant_beside_huge_channels, 8),
        RANDOM(a_bias_or_an_addend_that_cancels_the_product, 16),
        EACH(an_infinite_addend_leaves_the_other_results_their_bound, 4),
        RANDOM(a_transposed_matrix_keeps_the_bound_on_its_own_rows, 4),
        RANDOM(a_row_at_the_edge_follows_neither_threads_nor_neighbours, 4),
        ONCE(rows_with_a_few_outliers_stay_in_int16),
        EACH(heavy_tailed_rows_keep_their_bound_and_bits_when_packed, 3),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
