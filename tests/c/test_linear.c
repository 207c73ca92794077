/* ht_linear, and its packed weights. */
#include "support/products.h"
#include "support/support.h"

static void check_linear(const ht_tensor *x, const ht_tensor *w, ht_dtype out_type)
{
    extents rows = shape_of(x);
    rows.rank--;
    ht_linear_options options = ht_linear_defaults();
    options.math = random_math();
    product p = reference_product(reshaped(values_of(x), SHAPE(count_of(rows), w->shape[1])),
                                  values_of(w), math_error(options.math));
    epilogue *e = random_scaled_epilogue(out_type, joined(rows, SHAPE(w->shape[0])));
    options.activation = e->activation;
    options.rounding = e->rounding;
    options.add = e->add;
    options.output_scale = e->scale;
    run_linear_or_packed(&e->out, x, w, e->bias, &options);
    assert_product(e, p);
}

static void check_shape(extents rows, int64_t columns, int64_t depth)
{
    ht_dtype usual = random_type();
    ht_tensor x = random_input("x", usual, normal_array(joined(rows, SHAPE(depth)), 1));
    ht_tensor w = random_input("w", PICK(usual, random_type(), random_fp8_type()),
                               normal_array(SHAPE(columns, depth), 0.25));
    check_linear(&x, &w, PICK(usual, HT_F32, random_type()));
}

static void small_problems(void)
{
    check_shape(random_shape((int)random_between(0, 3), 40), random_size(100), random_size(150));
}

static void tiny_problems(void)
{
    check_shape(SHAPE(random_size(4)), random_size(12), random_size(12));
}

static void every_row_count_up_to_70(void)
{
    /* A stride prime to 70 spreads a run at low effort over the range. */
    check_shape(SHAPE(case_index * 29 % 70 + 1), random_size(150), random_size(400));
}

static void few_rows_on_large_weights(void)
{
    int64_t depth = PICK(256, 1024, random_size(5000) + 50);
    check_shape(SHAPE(random_size(9)), 150000 / depth + random_size(20), depth);
}

static void large_problems(void)
{
    /* Each size in turn passes the blocks that caches dictate. */
    int64_t sizes[3] = {random_between(70, 140), random_between(70, 140), random_between(70, 140)};
    sizes[case_index % 3] = random_between(600, 2200);
    check_shape(SHAPE(sizes[0]), sizes[1], sizes[2]);
}

static void deep_sums(void)
{
    check_shape(SHAPE(PICK(1, 4, 17)), random_between(32, 40), random_between(4000, 9000));
}

static void empty_shapes(void)
{
    check_shape(SHAPE(case_index % 3 == 0 ? 0 : random_size(40)),
                case_index % 3 == 1 ? 0 : random_size(40), case_index % 3 == 2 ? 0 : 5);
}

/* Per tensor, per row, DeepSeek's blocks and MXFP8's. */
static void scales_as_checkpoints_have_them(void)
{
    const int64_t blocks[][2] = {{1000, 1000}, {1, 1000}, {128, 128}, {1, 32}};
    const int64_t *block = blocks[case_index % 4];
    int64_t columns = random_between(100, 300), depth = PICK(256, 384, random_between(100, 400));
    array scales = zeros(SHAPE((columns - 1) / block[0] + 1, (depth - 1) / block[1] + 1));
    for (int64_t i = 0; i < scales.count; i++)
        scales.at[i] = exp2(random_uniform(-9, -3));
    ht_dtype scale_type = block[1] == 32 ? HT_E8M0 : random_scale_type();
    ht_tensor w = ht_block_scaled(dense_result(random_fp8_type(), SHAPE(columns, depth)),
                                  dense_input(scale_type, scales), block[0], block[1]);
    set_values(&w, normal_array(shape_of(&w), 0.1));
    note_tensor("w", &w);
    array rows = normal_array(SHAPE(PICK(1, 2, 4, random_size(70)), depth), 1);
    ht_tensor x = strided_input("x", PICK(HT_F32, HT_F16, HT_BF16), rows);
    check_linear(&x, &w, PICK(x.dtype, HT_F32));
}

static int64_t rows_of_any_route(void)
{
    return PICK(1, 3, 8, 20, 70);
}

/* No slack can hide a term that is dropped or taken twice, however deep the sum. */
static void sums_of_small_integers_are_exact(void)
{
    int64_t depth = random_size(6000), rows = rows_of_any_route();
    ht_tensor x = strided_input("x", random_type(), integer_array(SHAPE(rows, depth), -3, 3));
    ht_tensor w =
        strided_input("w", random_type(), integer_array(SHAPE(random_size(50), depth), -3, 3));
    check_exact_linear(&x, &w, PICK(HT_F32, HT_F32, HT_F16, HT_BF16));
}

/* The rows before it are finished by then, and must not have `add` added twice. */
static void a_late_sum_of_codes_may_overflow(void)
{
    int64_t rows = rows_of_any_route(), columns = random_size(150), depth = PICK(64, 700);
    array values = integer_array(SHAPE(rows, depth), -3, 3);
    int64_t huge = random_between(rows / 2, rows - 1);
    for (int64_t i = 0; i < depth; i++)
        values.at[huge * depth + i] = 0x1p120;
    ht_tensor x = dense_input(HT_BF16, values);
    ht_tensor w = ht_scaled(dense_input(HT_E4M3FN, filled(SHAPE(columns, depth), 256)),
                            dense_input(HT_F32, VECTOR(0x1p-12)));
    ht_tensor out = dense_input(HT_F32, filled(SHAPE(rows, columns), 1));
    array exact = reference_product(values, values_of(&w), 0).exact;
    for (int64_t i = 0; i < exact.count; i++)
        exact.at[i] += 1;
    ht_linear_options options = ht_linear_defaults();
    options.add = &out;
    run_linear_or_packed(&out, &x, &w, NULL, &options);
    assert_values(&out, exact);
}

static void sums_are_not_kept_in_16_bits(void)
{
    ht_tensor x = dense_input(HT_BF16, filled(SHAPE(rows_of_any_route(), 600), 1));
    ht_tensor w = dense_input(HT_BF16, filled(SHAPE(random_size(40), 600), 1));
    check_exact_linear(&x, &w, HT_BF16);
}

static array identity(int64_t size)
{
    array matrix = zeros(SHAPE(size, size));
    for (int64_t i = 0; i < size; i++)
        matrix.at[i * size + i] = 1;
    return matrix;
}

static void times_the_identity_values_come_back(void)
{
    ht_dtype type = HT_F32 + case_index % VALUE_TYPES;
    int64_t size = random_size(100);
    array values = zeros(SHAPE(rows_of_any_route(), size));
    for (int64_t i = 0; i < values.count; i++) {
        do
            values.at[i] = decode(type, (uint32_t)random_bits() >> (32 - 8 * type_bytes(type)));
        while (!isnormal((float)values.at[i]));
    }
    if (type == HT_F32 || type == HT_BF16)
        values.at[0] = 0x1p-126;
    ht_tensor data = strided_input("data", type, values);
    ht_tensor ones = strided_input("identity", PICK(type, random_type()), identity(size));
    bool as_x = one_in(2);
    check_exact_linear(as_x ? &data : &ones, as_x ? &ones : &data, PICK(type, HT_F32));
}

/* Shortcuts that decode FP8 in registers go wrong at NaN, infinity and subnormals. */
static void every_fp8_code_as_a_weight(void)
{
    int64_t depth = PICK(1, 64, 200, 530), rows = rows_of_any_route();
    ht_tensor w = dense_input(HT_E4M3FN + case_index % 4, zeros(SHAPE(256, depth)));
    for (int code = 0; code < 256; code++)
        ((uint8_t *)w.data)[code * depth + random_between(0, depth - 1)] = (uint8_t)code;
    ht_tensor x = dense_input(PICK(HT_F32, HT_F16, HT_BF16), filled(SHAPE(rows, depth), 3));
    check_exact_linear(&x, &w, HT_F32);
}

static void non_finite_values_stay_in_their_row_and_column(void)
{
    int64_t depth = random_size(200);
    array x = normal_array(SHAPE(rows_of_any_route(), depth), 1);
    array w = normal_array(SHAPE(random_size(70), depth), 1);
    x.at[random_between(0, x.count - 1)] = PICK_REAL(1, NAN, INFINITY);
    w.at[random_between(0, w.count - 1)] = PICK_REAL(1, NAN, -INFINITY);
    ht_tensor x_tensor = strided_input("x", random_type(), x);
    ht_tensor w_tensor = strided_input("w", random_type(), w);
    check_linear(&x_tensor, &w_tensor, PICK(HT_F32, HT_F16, HT_BF16));
}

/* The bound is relative to each row and column, so a large neighbour must not coarsen them. */
static void rows_of_very_different_sizes(void)
{
    int64_t depth = random_between(64, 600);
    array both[] = {normal_array(SHAPE(random_between(30, 80), depth), 1),
                    normal_array(SHAPE(random_between(30, 80), depth), 1)};
    for (int m = 0; m < 2; m++) {
        for (int64_t start = 0; start < both[m].count; start += depth) {
            double factor = one_in(10) ? 0 : exp2(random_uniform(-40, 40));
            bool constant = one_in(5);
            for (int64_t i = start; i < start + depth; i++)
                both[m].at[i] = factor * (constant ? 1 : both[m].at[i] * (one_in(200) ? 500 : 1));
        }
    }
    ht_tensor x = dense_input(PICK(HT_F32, HT_BF16), both[0]), w = dense_input(x.dtype, both[1]);
    check_linear(&x, &w, HT_F32);
}

static void strict_math_gives_a_row_the_bits_that_it_has_alone(void)
{
    int64_t rows = random_size(80), columns = random_size(80), depth = random_size(600);
    ht_tensor x = random_input("x", random_type(), normal_array(SHAPE(rows, depth), 1));
    ht_tensor w = random_input("w", random_type(), normal_array(SHAPE(columns, depth), 1));
    ht_tensor all = dense_result(HT_F32, SHAPE(rows, columns));
    ht_tensor alone = dense_result(HT_F32, SHAPE(columns));
    ht_linear_options options = ht_linear_defaults();
    options.math = HT_MATH_STRICT;
    MUST(ht_linear(target, &all, &x, &w, NULL, &options));

    int64_t row = random_between(0, rows - 1);
    ht_tensor x_row = ht_select(x, 0, row), out_row = ht_select(all, 0, row);
    MUST(ht_linear(target, &alone, &x_row, &w, NULL, &options));
    assert_same_bits(&alone, &out_row);
}

static void weights_at_an_odd_address(void)
{
    ht_tensor w = ht_view2(guarded_memory(5, false) + 1, HT_BF16, 1, 2);
    set_values(&w, VECTOR(1, 2));
    ht_tensor x = dense_input(HT_BF16, VECTOR(3, 4)), out = dense_result(HT_BF16, SHAPE(1));
    run_linear_or_packed(&out, &x, &w, NULL, NULL);
    assert_values(&out, VECTOR(11));
}

static void packed_weights_keep_their_width_and_outlive_their_context(void)
{
    ht_dtype type = HT_F32 + case_index;
    ht_tensor w = dense_input(type, integer_array(SHAPE(384, 256), -3, 3));
    ht_context *context = context_with_threads(1);
    ht_packed *packed;
    MUST(ht_pack(context, &packed, &w, NULL));
    ht_context_destroy(context);
    size_t bytes = (size_t)384 * 256 * (size_t)type_bytes(type);
    assert_in_range(ht_packed_bytes(packed), bytes, bytes + bytes / 8);

    ht_tensor x = dense_input(HT_F16, integer_array(SHAPE(2, 256), -3, 3));
    ht_tensor out = dense_result(HT_F32, SHAPE(2, 384));
    RUN(ht_linear_packed(target, &out, &x, packed, NULL, NULL), &out);
    assert_values(&out, reference_product(values_of(&x), values_of(&w), 0).exact);
    ht_packed_destroy(packed);
    ht_packed_destroy(NULL);
}

static void packs_any_number_of_empty_rows_at_once(void)
{
    ht_tensor w = ht_view2(NULL, HT_E5M2, (int64_t)1 << 40, 0);
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, NULL));
    assert_in_range(ht_packed_bytes(packed), 1, 4096);
    ht_packed_destroy(packed);
}

static void refuses_what_does_not_fit(void)
{
    ht_tensor x = dense_input(HT_F16, zeros(SHAPE(3, 64))), out = dense_result(HT_F16, SHAPE(3, 5));
    ht_tensor w = dense_input(HT_F16, zeros(SHAPE(5, 64))), narrow = ht_slice(w, 1, 0, 32);
    ht_tensor seven = dense_input(HT_F16, zeros(SHAPE(7)));
    REFUSE(ht_linear(target, &out, &x, &narrow, NULL, NULL), HT_BAD_VALUE,
           "ht_linear: x has 64 columns but w has 32");
    REFUSE(ht_linear(target, &out, &x, &seven, NULL, NULL), HT_BAD_VALUE, "w");
    REFUSE(ht_linear(target, &out, &x, &w, &seven, NULL), HT_BAD_VALUE, "bias", "7", "5");
    ht_tensor square = dense_input(HT_F16, zeros(SHAPE(64, 64)));
    REFUSE(ht_linear(target, &x, &x, &square, NULL, NULL), HT_BAD_VALUE, "out", "x");

    ht_linear_options options = ht_linear_defaults();
    options.add = &seven;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "add", "7");
    ht_tensor first_row = ht_select(out, 0, 0);
    options.add = &first_row;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "add", "out");
    options = ht_linear_defaults();
    options.activation = 9;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "activation");
    options = ht_linear_defaults();
    options.math = 9;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "math");
}

static void refuses_a_packed_weight_made_for_something_else(void)
{
    ht_tensor x = dense_input(HT_F16, zeros(SHAPE(3, 64))), out = dense_result(HT_F16, SHAPE(3, 5));
    ht_tensor w = dense_input(HT_F16, zeros(SHAPE(5, 64)));
    ht_tensor filters = ht_view4(w.data, HT_F16, 5, 1, 1, 64), row = ht_select(w, 0, 0);
    ht_pack_options fast = ht_pack_defaults();
    fast.math = HT_MATH_FAST;
    ht_linear_options strict = ht_linear_defaults();
    strict.math = HT_MATH_STRICT;

    ht_packed *packed;
    REFUSE(ht_pack(target, &packed, &row, NULL), HT_BAD_VALUE, "ht_pack", "w");
    REFUSE(ht_pack(target, NULL, &w, NULL), HT_BAD_VALUE, "ht_pack", "packed");
    REFUSE(ht_pack(target, &packed, &w, &(ht_pack_options){0}), HT_BAD_VALUE, "options");
    REFUSE(ht_linear_packed(target, &out, &x, NULL, NULL, NULL), HT_BAD_VALUE, "w");
    MUST(ht_pack(target, &packed, &filters, NULL));
    REFUSE(ht_linear_packed(target, &out, &x, packed, NULL, NULL), HT_BAD_VALUE, "w", "conv");
    ht_packed_destroy(packed);
    MUST(ht_pack(target, &packed, &w, &fast));
    REFUSE(ht_linear_packed(target, &out, &x, packed, NULL, &strict), HT_BAD_VALUE, "math");
    ht_packed_destroy(packed);
    if (strcmp(ht_isa(target), ht_isa(baseline)) != 0) {
        MUST(ht_pack(baseline, &packed, &w, NULL));
        REFUSE(ht_linear_packed(target, &out, &x, packed, NULL, NULL), HT_BAD_VALUE,
               ht_isa(baseline));
        ht_packed_destroy(packed);
    }
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(small_problems, 400),
        RANDOM(tiny_problems, 100),
        RANDOM(every_row_count_up_to_70, 140),
        RANDOM(few_rows_on_large_weights, 16),
        RANDOM(large_problems, 9),
        RANDOM(deep_sums, 8),
        EACH(empty_shapes, 18),
        RANDOM(scales_as_checkpoints_have_them, 24),
        RANDOM(sums_of_small_integers_are_exact, 24),
        RANDOM(a_late_sum_of_codes_may_overflow, 12),
        RANDOM(sums_are_not_kept_in_16_bits, 6),
        RANDOM(times_the_identity_values_come_back, 10 * VALUE_TYPES),
        RANDOM(every_fp8_code_as_a_weight, 32),
        RANDOM(non_finite_values_stay_in_their_row_and_column, 60),
        RANDOM(rows_of_very_different_sizes, 30),
        RANDOM(strict_math_gives_a_row_the_bits_that_it_has_alone, 30),
        EACH(weights_at_an_odd_address, 4),
        EACH(packed_weights_keep_their_width_and_outlive_their_context, VALUE_TYPES),
        ONCE(packs_any_number_of_empty_rows_at_once),
        ONCE(refuses_what_does_not_fit),
        ONCE(refuses_a_packed_weight_made_for_something_else),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
