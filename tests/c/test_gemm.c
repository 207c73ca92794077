/* Products of many rows: ragged columns, results written from registers, and the cuts
 * between tasks. */
#include "support/layers.h"
#include "support/support.h"

static void run_linear(const ht_tensor *out, const ht_tensor *x, const ht_tensor *w,
                       const ht_tensor *bias, const ht_linear_options *options)
{
    if (one_in(2)) {
        RUN(ht_linear(target, out, x, w, bias, options), out);
        return;
    }
    ht_packed *packed;
    MUST(ht_pack(target, &packed, w, NULL));
    RUN(ht_linear_packed(target, out, x, packed, bias, options), out);
    ht_packed_destroy(packed);
}

static ht_dtype wide_type(void)
{
    return PICK(HT_F32, HT_F16, HT_BF16);
}

/* Every remainder of a panel and of a tile. An infinity shows any term that should have
 * been left out, and was only multiplied by zero. */
static void ragged_products_are_exact(void)
{
    int64_t columns = case_index * 37 % 84 + 1, rows = random_between(33, 130);
    int64_t depth = PICK(random_size(40), random_between(60, 300), random_between(1020, 1100));
    array values = integer_array(SHAPE(rows, depth), -3, 3);
    values.at[random_between(0, values.count - 1)] = PICK_REAL(1, INFINITY);
    ht_dtype type = PICK(HT_F32, HT_F16, HT_BF16, HT_BF16, HT_E5M2);
    ht_tensor x = one_in(4) ? strided_input("x", type, values) : dense_input(type, values);
    ht_tensor w = strided_input("w", type, integer_array(SHAPE(columns, depth), -3, 3));
    ht_tensor bias = dense_input(wide_type(), integer_array(SHAPE(columns), -9, 9));
    ht_linear_options options = ht_linear_defaults();
    bool is_fused = one_in(2);
    options.activation = is_fused ? HT_RELU : HT_NO_ACTIVATION;

    array exact = reference_product(values, values_of(&w), 0).exact, biases = values_of(&bias);
    for (int64_t i = 0; is_fused && i < exact.count; i++) {
        exact.at[i] += biases.at[i % columns];
        exact.at[i] = exact.at[i] < 0 ? 0 : exact.at[i];
    }
    ht_tensor out = dense_result(wide_type(), exact.shape);
    run_linear(&out, &x, &w, is_fused ? &bias : NULL, &options);
    assert_values(&out, exact);
}

/* Tiny batches share a task, and a transposed a changes places with a narrow b. */
static void batches_of_narrow_products(void)
{
    int64_t batches = PICK(3, random_between(40, 150)), rows = random_between(13, 70);
    int64_t columns = random_size(24), depth = random_size(70);
    ht_dtype type = wide_type();
    ht_tensor a = dense_input(type, integer_array(SHAPE(batches, rows, depth), -3, 3));
    if (one_in(2))
        a = ht_transpose(dense_input(type, integer_array(SHAPE(batches, depth, rows), -3, 3)), 1,
                         2);
    ht_tensor b = strided_input("b", type, integer_array(SHAPE(batches, depth, columns), -3, 3));
    ht_tensor out = dense_result(wide_type(), SHAPE(batches, rows, columns));
    ht_context *context = context_with_threads(3);
    MUST(ht_matmul(context, &out, &a, &b, NULL));
    ht_context_destroy(context);
    for (int64_t i = 0; i < batches; i++) {
        ht_tensor x = ht_select(a, 0, i), w = ht_transpose(ht_select(b, 0, i), 0, 1);
        ht_tensor result = ht_select(out, 0, i);
        assert_values(&result, reference_product(values_of(&x), values_of(&w), 0).exact);
    }
}

/* Runs of any length, which the parts of a deep sum cut anywhere. */
static void few_filters_on_runs(void)
{
    int64_t channels = PICK(random_between(20, 50), random_between(120, 260));
    layer l = plain_layer(SHAPE(random_size(2), 7, random_between(7, 12), channels),
                          PICK(random_size(16), random_between(17, 76)), 3, PICK(1, 2), 1);
    l.geometry.dilation[1] = PICK(1, 2);
    check_dense_layer(l);
}

/* Tiles leave these to the epilogue, wherever in a block they come. */
static void late_subnormals_and_overflows(void)
{
    int64_t rows = random_between(33, 250), columns = random_between(13, 80), depth = 40;
    bool overflows = case_index % 2;
    array values = integer_array(SHAPE(rows, depth), -3, 3);
    for (int64_t i = 0, odd = random_between(0, rows - 1); i < depth; i++)
        values.at[odd * depth + i] = overflows ? 0x1p120 : 0x1p-126;
    ht_tensor x = dense_input(overflows ? HT_BF16 : HT_F32, values);
    ht_tensor w = ht_scaled(dense_input(HT_E4M3FN, filled(SHAPE(columns, depth), 256)),
                            dense_input(HT_F32, VECTOR(0x1p-16)));
    ht_tensor out = dense_result(HT_BF16, SHAPE(rows, columns));
    run_linear(&out, &x, &w, NULL, NULL);
    assert_values(&out, reference_product(values, values_of(&w), 0).exact);
}

/* The products of the codes are subnormal, which bf16 dots flush. */
static void tiny_values_survive_large_scales(void)
{
    int64_t channels = PICK(32, 70, 300), filters = PICK(5, 20, 70), kernel = PICK(1, 2);
    layer l = plain_layer(SHAPE(1, 6, 9, channels), filters, kernel, 1, 0);
    bool scales_x = case_index % 2;
    ht_tensor x =
        dense_input(scales_x ? HT_E4M3FN : HT_BF16, filled(l.x, scales_x ? 0x1p-9 : 0x1p-120));
    ht_tensor w =
        dense_input(scales_x ? HT_BF16 : HT_E4M3FN, filled(l.w, scales_x ? 0x1p-120 : 0x1p-9));
    give_one_scale(scales_x ? &x : &w, 0x1p60);

    ht_tensor rows = ht_select(x, 0, 0), matrix = ht_select(ht_select(w, 1, 0), 1, 0);
    ht_tensor out = dense_result(PICK(HT_F32, HT_BF16), SHAPE(6, 9, filters));
    run_linear(&out, &rows, &matrix, NULL, NULL);
    assert_values(&out, filled(shape_of(&out), (double)channels * 0x1p-69));
    check_constant_result(&l, &x, &w, HT_MATH_DEFAULT,
                          (double)(kernel * kernel * channels) * 0x1p-69);
}

static void the_cuts_between_tasks_change_no_bit(void)
{
    int64_t rows = PICK(random_between(33, 80), random_between(200, 700));
    int64_t columns = PICK(random_between(13, 80), random_between(130, 400));
    int64_t depth = PICK(random_between(8, 70), random_between(500, 1300));
    ht_dtype type = wide_type();
    ht_tensor x = dense_input(type, normal_array(SHAPE(rows, depth), 1));
    ht_tensor w = random_input("w", PICK(type, HT_E4M3FN), normal_array(SHAPE(columns, depth), 1));
    ht_linear_options options = ht_linear_defaults();
    options.math = random_math();
    ht_dtype out_type = PICK(type, HT_F32);
    ht_tensor outs[2];
    for (int i = 0; i < 2; i++) {
        ht_context *context = context_with_threads(i ? PICK(2, 3, 5) : 1);
        outs[i] = dense_result(out_type, SHAPE(rows, columns));
        MUST(ht_linear(context, &outs[i], &x, &w, NULL, &options));
        ht_context_destroy(context);
    }
    assert_same_bits(&outs[0], &outs[1]);
}

/* Workers share out the odd panels of a small image by rows. */
static void the_cuts_in_a_layer_change_no_bit(void)
{
    layer l = plain_layer(SHAPE(1, random_between(5, 9), 8, random_between(20, 70)),
                          random_between(130, 330), PICK(3, 5), 1, 2);
    ht_dtype type = wide_type();
    ht_tensor x = dense_input(type, normal_array(l.x, 1)),
              w = dense_input(type, normal_array(l.w, 1));
    ht_conv2d_options options = options_for(&l);
    ht_tensor outs[2];
    for (int i = 0; i < 2; i++) {
        ht_context *context = context_with_threads(i ? PICK(2, 3) : 1);
        outs[i] = dense_result(HT_F32, place_layer(&l).out);
        MUST(ht_conv2d(context, &outs[i], &x, &w, NULL, &options));
        ht_context_destroy(context);
    }
    assert_same_bits(&outs[0], &outs[1]);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(ragged_products_are_exact, 84),
        RANDOM(batches_of_narrow_products, 12),
        RANDOM(few_filters_on_runs, 16),
        RANDOM(late_subnormals_and_overflows, 12),
        RANDOM(tiny_values_survive_large_scales, 16),
        RANDOM(the_cuts_between_tasks_change_no_bit, 16),
        RANDOM(the_cuts_in_a_layer_change_no_bit, 8),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
