/* The routes of ht_linear for which x or w has few rows. */
#include "support/products.h"
#include "support/support.h"

/* Either operand may be the few rows, in place or copied. */
static void narrow_products_are_exact(void)
{
    int64_t rows = PICK(random_size(9), random_size(40), random_size(600));
    int64_t columns = rows > 24 ? random_size(13) : random_size(150);
    int64_t depth = random_between(1, 400000 / (rows + columns + rows * columns / 8));
    depth = PICK(depth, depth, random_between(1, 70));
    ht_dtype type = PICK(HT_F32, HT_F16, HT_BF16);
    array values[] = {integer_array(SHAPE(rows, depth), -3, 3),
                      integer_array(SHAPE(columns, depth), -3, 3)};
    ht_tensor x =
        one_in(4) ? strided_input("x", random_type(), values[0]) : dense_input(type, values[0]);
    ht_tensor w =
        one_in(2) ? strided_input("w", random_type(), values[1]) : dense_input(type, values[1]);
    check_exact_linear(&x, &w, HT_F32);
}

/* Column tiles of every shape, on weights that are packed or lie against a guard page. */
static void products_with_dense_columns_are_exact(void)
{
    int64_t rows = case_index % 24 + 1, columns = random_between(17, PICK(64, 200, 1500));
    int64_t depth = random_between(1, PICK(40, 400, 400000 / columns));
    ht_dtype type = PICK(HT_F32, HT_F16, HT_BF16, HT_BF16);
    ht_tensor x = strided_input("x", PICK(type, type, random_type()),
                                integer_array(SHAPE(rows, depth), -3, 3));
    type = one_in(4) ? random_fp8_type() : type;
    ht_tensor w =
        ht_transpose(dense_input(type, integer_array(SHAPE(depth, columns), -3, 3)), 0, 1);
    check_exact_linear(&x, &w, HT_F32);
}

/* Rows that no one stride reaches are gathered first. */
static void rows_in_several_runs_are_exact(void)
{
    int64_t runs = random_between(2, 4), run = PICK(2, 3, 100), depth = random_size(1500);
    int64_t columns = random_size(run > 3 ? 8 : 100);
    ht_dtype type = PICK(HT_F32, HT_F16, HT_BF16);
    ht_tensor all = dense_input(type, integer_array(SHAPE(runs, run + 1, depth), -3, 3));
    ht_tensor x = ht_slice(all, 1, 0, run);
    ht_tensor w = strided_input("w", type, integer_array(SHAPE(columns, depth), -3, 3));
    array exact =
        reference_product(reshaped(values_of(&x), SHAPE(runs * run, depth)), values_of(&w), 0)
            .exact;
    ht_tensor out = dense_result(HT_F32, SHAPE(runs, run, columns));
    run_linear_or_packed(&out, &x, &w, NULL, NULL);
    assert_values(&out, reshaped(exact, shape_of(&out)));
}

/* A ragged end must add nothing, not even infinity times zero. */
static void an_infinity_counts_once_wherever_it_lies(void)
{
    int64_t depth = random_between(33, 100);
    array values = filled(SHAPE(depth, depth), 1);
    for (int64_t i = 0; i < depth; i++)
        values.at[i * depth + i] = INFINITY;
    ht_tensor many = dense_input(HT_F32 + case_index % 3, values);
    ht_tensor few = dense_input(many.dtype, filled(SHAPE(random_size(4), depth), 2));
    check_exact_linear(case_index % 2 ? &many : &few, case_index % 2 ? &few : &many, HT_F32);
}

/* Few rows take w a part at a time: by its width, its depth, and the room for its scales. */
static void few_rows_are_exact_across_the_parts_of_w(void)
{
    const int64_t shapes[][2] = {{2100, 300}, {140, 4300}, {9, 17000}};
    const int64_t blocks[][2] = {{1, 32}, {128, 128}, {1, 20000}, {3000, 1}, {1, 192}};
    const int64_t *shape = shapes[case_index % 3], *block = blocks[case_index % 5];
    int64_t columns = shape[0] + random_size(70), depth = shape[1] + random_size(70);
    array scales =
        integer_array(SHAPE((columns - 1) / block[0] + 1, (depth - 1) / block[1] + 1), 1, 2);
    ht_tensor codes =
        one_in(2) ? dense_result(random_fp8_type(), SHAPE(columns, depth))
                  : ht_transpose(dense_result(random_fp8_type(), SHAPE(depth, columns)), 0, 1);
    set_values(&codes, integer_array(SHAPE(columns, depth), -3, 3));
    ht_tensor w =
        ht_block_scaled(codes, dense_input(random_scale_type(), scales), block[0], block[1]);
    note_tensor("w", &w);
    ht_tensor x = strided_input("x", PICK(HT_F16, HT_BF16),
                                integer_array(SHAPE(random_between(1, 12), depth), -3, 3));
    check_exact_linear(&x, &w, HT_F32);
}

/* Few panels are shared out in slices of their depth, some of several slabs. */
static void slices_of_the_depth_add_up(void)
{
    int64_t depth = case_index % 4 ? random_between(1024, 9000) : random_between(33000, 36000);
    int64_t columns = random_between(33, 1300000 / depth > 500 ? 500 : 1300000 / depth);
    ht_dtype type = PICK(HT_BF16, random_type());
    ht_tensor x = dense_input(type, integer_array(SHAPE(PICK(1, 2, 5), depth), -3, 3));
    ht_tensor w = dense_input(type, integer_array(SHAPE(depth, columns), -3, 3));
    w = ht_transpose(w, 0, 1);
    check_exact_linear(&x, &w, HT_F32);
}

/* Each product of x and a code is below f32's range, and the scale brings it back. */
static void tiny_rows_survive_large_scales(void)
{
    int64_t rows = random_size(12), columns = random_between(60, 200), depth = PICK(256, 700, 2000);
    array values = integer_array(SHAPE(rows, depth), -3, 3);
    int64_t tiny = random_between(0, rows - 1);
    for (int64_t i = 0; i < depth; i++)
        values.at[tiny * depth + i] *= 0x1p-126;
    ht_tensor x = dense_input(PICK(HT_BF16, HT_BF16, HT_F32), values);
    array codes = filled(SHAPE(depth, columns), 0x1p-9);
    ht_tensor w = one_in(2) ? ht_transpose(dense_input(HT_E4M3FN, codes), 0, 1)
                            : dense_input(HT_E4M3FN, reshaped(codes, SHAPE(columns, depth)));
    int64_t height = PICK(1, 32, 1000), width = PICK(32, 128, 5000);
    array scales = filled(SHAPE((columns - 1) / height + 1, (depth - 1) / width + 1), 0x1p60);
    w = ht_block_scaled(w, dense_input(HT_F32, scales), height, width);
    check_exact_linear(&x, &w, HT_F32);
}

static void check_bits_on_threads(const ht_tensor *x, const ht_tensor *w, int threads)
{
    ht_tensor outs[2];
    for (int i = 0; i < 2; i++) {
        ht_context *context = context_with_threads(i ? threads : 1);
        outs[i] = dense_result(HT_F32, SHAPE(x->shape[0], w->shape[0]));
        MUST(ht_linear(context, &outs[i], x, w, NULL, NULL));
        ht_context_destroy(context);
    }
    assert_same_bits(&outs[0], &outs[1]);
}

/* More threads cut w into narrower bands, and share out the slices of its depth. */
static void few_rows_have_the_same_bits_on_any_threads(void)
{
    const int64_t shapes[][3] = {{9, 300, 1200}, {40, 20, 5000}, {12, 1500, 24}, {3, 200, 5000}};
    const int64_t *shape = shapes[case_index % 4];
    int64_t rows = random_between(1, shape[0]), columns = random_between(shape[1] / 3, shape[1]);
    int64_t depth = random_between(shape[2] / 2, shape[2]);
    ht_tensor x = dense_input(random_type(), normal_array(SHAPE(rows, depth), 1));
    ht_tensor w =
        one_in(2)
            ? ht_transpose(dense_input(random_type(), normal_array(SHAPE(depth, columns), 1)), 0, 1)
            : random_input("w", random_type(), normal_array(SHAPE(columns, depth), 1));
    check_bits_on_threads(&x, &w, 4);
}

/* Threads move the edges of bands, whose spare sums must not touch their neighbours' signs. */
static void sums_that_underflow_have_one_sign_on_any_threads(void)
{
    ht_tensor x = dense_input(HT_F32, filled(SHAPE(8, 8192), 0x1p-100));
    ht_tensor w = dense_input(HT_F32, filled(SHAPE(26 + 4 * case_index, 8192), -0x1p-100));
    check_bits_on_threads(&x, &w, 2);
}

/* Filters in PyTorch's order are copied into panels, but only after the bands have been planned. */
static void bands_of_few_pixels_start_on_panels(void)
{
    ht_tensor x = dense_input(HT_F16, normal_array(SHAPE(1, 3, 3 + case_index, 200), 1));
    ht_tensor w = dense_input(HT_F16, normal_array(SHAPE(127, 200, 3, 3), 1));
    w = ht_transpose(ht_transpose(w, 1, 2), 2, 3);
    ht_tensor outs[2];
    for (int i = 0; i < 2; i++) {
        ht_context *context = context_with_threads(1 + 2 * i);
        outs[i] = dense_result(HT_F32, SHAPE(1, 1, 1 + case_index, 127));
        MUST(ht_conv2d(context, &outs[i], &x, &w, NULL, NULL));
        ht_context_destroy(context);
    }
    assert_same_bits(&outs[0], &outs[1]);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(narrow_products_are_exact, 80),
        RANDOM(products_with_dense_columns_are_exact, 96),
        RANDOM(rows_in_several_runs_are_exact, 30),
        RANDOM(an_infinity_counts_once_wherever_it_lies, 12),
        RANDOM(few_rows_are_exact_across_the_parts_of_w, 15),
        RANDOM(slices_of_the_depth_add_up, 8),
        RANDOM(tiny_rows_survive_large_scales, 30),
        RANDOM(few_rows_have_the_same_bits_on_any_threads, 48),
        EACH(sums_that_underflow_have_one_sign_on_any_threads, 2),
        EACH(bands_of_few_pixels_start_on_panels, 3),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
