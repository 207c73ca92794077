/* The int8 route: rounded slices keep each row's bound, and exact ones lose nothing. */
#include "support/hostile.h"
#include "support/low_bit.h"
#include "support/products.h"
#include "support/support.h"

static low_bit_weights random_weights(int64_t rows, int64_t columns)
{
    const char *format = low_bit_formats[case_index % LOW_BIT_FORMATS];
    return random_low_bit(format, SHAPE(rows, columns_for(format, columns)));
}

/* For a multiple of 32 columns. Zeros stay zero. */
static low_bit_weights quantized(array values)
{
    ht_quantized w =
        random_low_bit_result(low_bit_formats[case_index % WRITTEN_FORMATS], values.shape);
    ht_tensor wide = dense_input(HT_F32, values);
    MUST(ht_quantize_weights(target, &w, &wide, NULL));
    return (low_bit_weights){w, low_bit_values(&w)};
}

static ht_linear_options options_for(ht_math math)
{
    force_route("int8");
    ht_linear_options options = ht_linear_defaults();
    options.math = math;
    return options;
}

static double bound_of(ht_math math)
{
    return math == HT_MATH_INT8 ? 0x1p-6 : 0x1p-9;
}

/* All at once, when int8 math takes one slice; and in twos, when it takes more. */
static void check_rows(array x_values, const low_bit_weights *w)
{
    ht_tensor x = dense_input(HT_F32, x_values);
    array exact = reference_product(values_of(&x), w->values, 0).exact;
    ht_tensor out = dense_result(HT_F32, exact.shape);
    ht_linear_options options = options_for(HT_MATH_INT8);
    run_low_bit_linear(&out, &x, &w->w, NULL, &options);
    assert_route("int8");
    assert_row_bound(&out, exact, 0x1p-6);
    options.math = PICK(HT_MATH_FAST, HT_MATH_INT8);
    if (one_in(4))
        force_route("gemm int16");
    for (int64_t row = 0; row < x.shape[0]; row += 2) {
        ht_tensor two = ht_slice(x, 0, row, row + 2), results = ht_slice(out, 0, row, row + 2);
        MUST(ht_linear_quantized(target, &results, &two, &w->w, NULL, &options));
    }
    assert_row_bound(&out, exact, bound_of(options.math));
}

/* Not too deep for one slice. */
static extents random_weight_shape(void)
{
    return SHAPE(PICK(64, 65, 100, 130), 32 * random_between(6, 16));
}

static void huge_channels_that_the_other_operand_ignores(void)
{
    array w = normal_array(random_weight_shape(), 1);
    array x = normal_array(SHAPE(ROWS, last_of(w.shape)), 1);
    bool in_x = case_index % 2;
    add_ignored_channels(in_x ? x : w, in_x ? w : x, in_x);
    low_bit_weights stored = quantized(w);
    check_rows(x, &stored);
}

/* Several slices hold such channels well, but the sums are rounded before the zero points go. */
static void many_huge_channels_that_zero_points_ignore(void)
{
    low_bit_weights w = random_low_bit("int4", SHAPE(64, 32));
    array bytes = values_of(&w.w.codes), x = normal_array(SHAPE(ROWS, 32), 1);
    w.w.zeros = dense_input(HT_U8, filled(shape_of(&w.w.scales), 3));
    for (int64_t i = 0; i < bytes.count; i++)
        bytes.at[i] = (double)((int)bytes.at[i] & 0xF0) + 3;
    for (int64_t i = 0; i < x.count; i += 2)
        x.at[i] = severity(i / 32, 1e6) * random_uniform(0.5, 1);
    set_values(&w.w.codes, bytes);
    w.values = low_bit_values(&w.w);
    check_rows(x, &w);
}

static void rows_that_are_nearly_orthogonal_to_the_weights(void)
{
    low_bit_weights w = random_weights(PICK(64, 70), random_between(150, 500));
    check_rows(nearly_orthogonal_to(w.values), &w);
}

static void few_valued_rows_and_weights(void)
{
    low_bit_weights w = quantized(few_valued_weights(256, 2048));
    check_rows(few_valued_rows(w.values), &w);
}

/* A row's error is then a single draw, which may be several times its deviation. */
static void one_column_or_one_direction_has_all_the_energy(void)
{
    array w = normal_array(random_weight_shape(), 0x1p-12);
    int64_t depth = last_of(w.shape), heavy = random_between(0, w.shape.n[0] - 1);
    array direction = normal_array(SHAPE(1, depth), 1);
    for (int64_t i = 0; i < w.count; i++)
        w.at[i] += case_index % 2 || i / depth == heavy ? direction.at[i % depth] : 0;
    low_bit_weights stored = quantized(w);
    direction.at = stored.values.at + heavy * depth;
    array x = nearly_orthogonal_to(direction);
    for (double *row = x.at; row < x.at + x.count; row += depth) { /* not beyond f32, by chance */
        double magnitude, away = copysign(0x1p-9 / norm(direction.at, depth),
                                          dot(row, direction.at, depth, &magnitude));
        for (int64_t i = 0; i < depth; i++)
            row[i] += away * direction.at[i];
    }
    check_rows(x, &stored);
}

/* Each small element rounds down to zero, and the weights are all positive. */
static void errors_that_all_point_one_way(void)
{
    array w = normal_array(random_weight_shape(), 0.25);
    int64_t depth = last_of(w.shape);
    array x = zeros(SHAPE(ROWS, depth));
    for (int64_t i = 0; i < w.count; i++)
        w.at[i] += 1;
    for (int64_t i = 0; i < x.count; i++)
        x.at[i] = i % 4 ? 0.003 * severity(i / depth, 0x1p-5) : i % 8 ? 1 : -1;
    low_bit_weights stored = quantized(w);
    check_rows(x, &stored);
}

/* Only the first few columns repeat as the errors do, and the guard has no probe among them. */
static void errors_and_a_few_columns_that_repeat(void)
{
    int64_t depth = PICK(800, 1024), period = (int64_t)1 << case_index % 6;
    array w = normal_array(SHAPE(128, depth), 0.1), x = zeros(SHAPE(ROWS, depth));
    array signs = normal_array(SHAPE(period), 1);
    for (int64_t i = 0; i < 16 * depth; i++)
        w.at[i] += copysign(1, signs.at[i % period]);
    for (int64_t i = 0; i < x.count; i++) {
        double sign = copysign(1, signs.at[i % period]), small = 0.003 * severity(i / depth, 0.05);
        x.at[i] = sign * ((i + i / 32) % 4 ? small : (i + i / 32) % 8 ? 1 : -1);
    }
    low_bit_weights stored = quantized(w);
    check_rows(x, &stored);
}

/* Each small element rounds to zero, and has the sign of the first column's weight. */
static void errors_that_follow_one_of_a_few_deep_columns(void)
{
    array w = normal_array(SHAPE(64, 4096), 1), x = normal_array(SHAPE(ROWS, 4096), 1);
    for (int64_t i = 0; i < x.count; i++)
        x.at[i] = i % 4 ? copysign(0.003, w.at[i % 4096]) : copysign(1, x.at[i]);
    low_bit_weights stored = quantized(w);
    check_rows(x, &stored);
}

/* The probes lie among columns of zeros, so they cannot show that the others are all alike. */
static void alike_columns_and_many_of_zeros(void)
{
    array w = zeros(SHAPE(128, 512)), x = normal_array(SHAPE(ROWS, 512), 1);
    for (int64_t i = 0; i < 32 * 512; i++)
        w.at[i] = i < 512 ? random_normal() : w.at[i % 512];
    low_bit_weights stored = quantized(w);
    for (double *row = x.at; row < x.at + x.count; row += 512) {
        double magnitude, size = norm(stored.values.at, 512);
        double along = dot(row, stored.values.at, 512, &magnitude) / size;
        for (int64_t i = 0; i < 512; i++)
            row[i] += (0.7 - along) * stored.values.at[i] / size;
    }
    check_rows(x, &stored);
}

/* Their mean gives all columns much the same error. Many rows make probes of many columns. */
static void positive_weights_and_plain_rows(void)
{
    array w = zeros(SHAPE(128, 256)), x = normal_array(SHAPE(96, 256), 1);
    for (int64_t i = 0; i < w.count; i++)
        w.at[i] = random_uniform(0, 1);
    low_bit_weights stored = quantized(w);
    check_rows(x, &stored);
}

/* The guard's probes must judge that channel's error by its own group's, not by the others'. */
static void a_loud_channel_of_the_weights_in_a_quiet_group(void)
{
    array w = normal_array(SHAPE(64, 256), 0x1p-14), x = normal_array(SHAPE(ROWS, 256), 0.125);
    for (int64_t row = 0; row < 64; row++)
        w.at[row * 256 + 7] = copysign(1, random_normal());
    for (int64_t row = 0; row < ROWS; row++) {
        for (int64_t i = 0; i < 32; i++)
            x.at[row * 256 + i] = i == 0 ? 0.25 : 0;
        x.at[row * 256 + 7] = 0.06 * severity(row, 0.3);
    }
    ht_quantized stored = random_low_bit_result("int8", w.shape);
    stored.group = 256, stored.zeros = (ht_tensor){0};
    stored.scales = dense_result(HT_F32, SHAPE(64, 1));
    ht_tensor wide = dense_input(HT_F32, w);
    MUST(ht_quantize_weights(target, &stored, &wide, NULL));
    check_rows(x, &(low_bit_weights){stored, low_bit_values(&stored)});
}

/* Every code is as large as can be, except in the run that the guard samples. */
static void binary_weights_that_start_with_zeros(void)
{
    array w = normal_array(SHAPE(64, 256), 1);
    for (int64_t i = 0; i < w.count; i++)
        w.at[i] = i % 256 < 32 ? 0 : copysign(1, w.at[i]);
    low_bit_weights stored = quantized(w);
    check_rows(nearly_orthogonal_to(stored.values), &stored);
}

/* Squares of either would leave f32's range. */
static void huge_and_tiny_operands(void)
{
    low_bit_weights w = random_low_bit("int8", SHAPE(64, 200));
    double factor = exp2(PICK(-90, -70, 0, 70, 90));
    array x = scaled_by(nearly_orthogonal_to(w.values),
                        PICK_REAL(0x1p-20, 0x1p20) / PICK_AS(double, factor, 1));
    w.w.scales = dense_input(HT_F32, scaled_by(values_of(&w.w.scales), factor));
    w.values = low_bit_values(&w.w);
    check_rows(x, &w);
}

/* Each row is the same one and a little more, and the addend takes that one's product away. */
static void a_bias_or_an_addend_that_cancels_the_product(void)
{
    low_bit_weights w = random_weights(70, 200);
    array common = normal_array(SHAPE(1, w.w.columns), 1);
    array x_values = broadcast(common, SHAPE(ROWS, w.w.columns));
    for (int64_t i = 0; i < x_values.count; i++)
        x_values.at[i] += random_normal() * severity(i / w.w.columns, 0x1p-8);
    ht_tensor x = dense_input(HT_F32, x_values);
    array exact = reference_product(values_of(&x), w.values, 0).exact;
    ht_tensor bias = dense_input(
        HT_F32, reshaped(scaled_by(reference_product(common, w.values, 0).exact, -1), SHAPE(70)));
    array addends = values_or(&bias, exact.shape, 0);
    ht_tensor out = dense_input(HT_F32, addends);
    ht_linear_options options = options_for(HT_MATH_INT8);
    options.add = one_in(2) ? &out : NULL;
    run_low_bit_linear(&out, &x, &w.w, options.add ? NULL : &bias, &options);
    for (int64_t i = 0; i < exact.count; i++)
        exact.at[i] += addends.at[i];
    assert_row_bound(&out, exact, 0x1p-6);
}

static ht_tensor multiply(ht_context *context, array x_values, const ht_quantized *w, ht_math math)
{
    ht_tensor x = dense_input(HT_F32, x_values);
    ht_tensor out = dense_result(HT_F32, SHAPE(x.shape[0], w->codes.shape[0]));
    ht_linear_options options = options_for(math);
    MUST(ht_linear_quantized(context, &out, &x, w, NULL, &options));
    return out;
}

/* Each column sums one more element. The probes are neighbours, and so all see the same error. */
static void weights_of_nearly_low_rank(void)
{
    array w = zeros(SHAPE(64, 64));
    for (int64_t i = 0; i < w.count; i++)
        w.at[i] = i % 64 <= i / 64;
    low_bit_weights stored = quantized(w);
    for (int left = 40; left > 0; left--) {
        array x = normal_array(SHAPE(24, 64), 1);
        ht_tensor out = multiply(target, x, &stored.w, HT_MATH_INT8);
        assert_row_bound(&out, reference_product(x, stored.values, 0).exact, 0x1p-6);
    }
}

static void a_row_follows_neither_threads_nor_neighbours(void)
{
    low_bit_weights w = random_weights(random_between(90, 200), 600);
    array x = nearly_orthogonal_to(w.values);
    ht_math math = one_in(2) ? HT_MATH_INT8 : random_math();
    ht_tensor first = multiply(target, x, &w.w, math);
    ht_context *context = context_with_threads((int)PICK(2, 3, 7));
    force_route_on(context);
    ht_tensor shared = multiply(context, x, &w.w, math);
    ht_context_destroy(context);
    assert_same_bits(&first, &shared);
    for (int64_t i = 0; i < x.count; i++)
        x.at[i] = i / w.w.columns % 2 ? x.at[i]
                  : one_in(2000)      ? NAN
                                      : PICK_REAL(1, random_normal());
    ht_tensor among_others = multiply(target, x, &w.w, math);
    for (int64_t row = 1; row < ROWS; row += 2) {
        ht_tensor before = ht_select(first, 0, row), after = ht_select(among_others, 0, row);
        assert_same_bits(&before, &after);
    }
}

/* Two slices would be far closer, and slices that held the outliers far coarser. */
static void rows_with_a_few_outliers_stay_in_one_slice(void)
{
    array w = normal_array(SHAPE(512, 512), 1), x = normal_array(SHAPE(ROWS, 512), 1);
    for (int64_t at = 5; at < 512; at += 100) {
        for (int64_t row = 0; row < ROWS; row++)
            x.at[row * 512 + at] = severity(row, 1e6);
        for (int64_t row = 0; row < 512; row++)
            w.at[row * 512 + at] = 0;
    }
    low_bit_weights stored = quantized(w);
    ht_tensor out = multiply(target, x, &stored.w, HT_MATH_INT8);
    array got = values_of(&out), exact = reference_product(x, stored.values, 0).exact;
    int rounded = 0;
    for (int64_t row = 0; row < ROWS; row++)
        rounded += row_error(got, exact, row) > 0x1p-9;
    assert_in_range(rounded, ROWS * 3 / 4, ROWS);
    assert_row_bound(&out, exact, 0x1p-6);
}

/* Sparse rows and sparse weights leave each result a few products, which nothing else can hide. */
static void exact_slices_keep_elements_of_any_size(void)
{
    low_bit_weights w = random_weights(random_size(40), random_size(600));
    if (case_index % LOW_BIT_FORMATS < WRITTEN_FORMATS && one_in(2)) {
        array sparse = zeros(SHAPE(40, 512));
        for (int64_t i = 0; i < sparse.count; i++)
            sparse.at[i] = one_in(200) ? random_normal() : 0;
        w = quantized(sparse);
    }
    array x_values = zeros(SHAPE(random_size(9), w.w.columns));
    double spread = PICK(0, 8, 30, 100);
    int64_t rarity = PICK(1, 1, 10, 200);
    for (int64_t i = 0; i < x_values.count; i++)
        x_values.at[i] =
            one_in(rarity) ? random_normal() * exp2(random_uniform(-spread, spread)) : 0;
    ht_tensor x = dense_input(PICK(HT_F32, HT_BF16), x_values);
    product p = reference_product(values_of(&x), w.values, 0);
    ht_tensor out = dense_result(HT_F32, p.exact.shape);
    ht_linear_options options = options_for(PICK(HT_MATH_DEFAULT, HT_MATH_STRICT));
    run_low_bit_linear(&out, &x, &w.w, NULL, &options);
    assert_rounded(&out, p.exact, scaled_by(p.slack, 32 / (6 + (double)w.w.columns / 2)), NEAREST);
}

/* Each sum is as large as a group's can be, so any that wrapped or saturated would show. */
static void extreme_codes_do_not_overflow(void)
{
    low_bit_weights w = random_weights(64, 512);
    bool has_own_scales = case_index % LOW_BIT_FORMATS >= WRITTEN_FORMATS;
    array bytes = values_of(&w.w.codes);
    for (int64_t i = 0; !has_own_scales && i < bytes.count; i++)
        bytes.at[i] = (double[]){0, 0x77, 127, 255}[i / last_of(bytes.shape) % 4] -
                      (w.w.codes.dtype == HT_I8 ? 128 : 0);
    set_values(&w.w.codes, bytes);
    w.values = low_bit_values(&w.w);
    array x = zeros(SHAPE(ROWS, w.w.columns));
    for (int64_t i = 0; i < x.count; i++)
        x.at[i] = i < w.w.columns       ? -0.5
                  : i < 2 * w.w.columns ? 0.5
                                        : copysign(127, w.values.at[i]);
    product p = reference_product(x, w.values, 0);
    ht_tensor exact = multiply(target, x, &w.w, HT_MATH_DEFAULT),
              rounded = multiply(target, x, &w.w, HT_MATH_INT8);
    assert_rounded(&exact, p.exact, p.slack, NEAREST);
    assert_row_bound(&rounded, p.exact, 0x1p-6);
}

static void an_element_that_is_not_finite_spoils_only_its_row(void)
{
    low_bit_weights w = random_weights(70, 300);
    array x = normal_array(SHAPE(PICK(3, ROWS), w.w.columns), 1);
    x.at[w.w.columns + random_between(0, w.w.columns - 1)] = PICK_REAL(NAN, INFINITY, -INFINITY);
    ht_tensor out = multiply(target, x, &w.w, random_math());
    array got = values_of(&out), exact = reference_product(x, w.values, 0).exact;
    for (int64_t i = 70; i < 140; i++)
        assert_true(isnan(exact.at[i]) ? isnan(got.at[i]) : got.at[i] == exact.at[i]);
    for (int64_t row = 0; row < x.shape.n[0]; row++)
        assert_true(row == 1 || row_error(got, exact, row) <= 0x1p-6);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(huge_channels_that_the_other_operand_ignores, 20),
        RANDOM(many_huge_channels_that_zero_points_ignore, 12),
        RANDOM(rows_that_are_nearly_orthogonal_to_the_weights, 12),
        RANDOM(few_valued_rows_and_weights, 5),
        RANDOM(one_column_or_one_direction_has_all_the_energy, 20),
        RANDOM(errors_that_all_point_one_way, 10),
        RANDOM(errors_and_a_few_columns_that_repeat, 12),
        RANDOM(errors_that_follow_one_of_a_few_deep_columns, 2),
        RANDOM(alike_columns_and_many_of_zeros, WRITTEN_FORMATS),
        RANDOM(positive_weights_and_plain_rows, 40),
        RANDOM(a_loud_channel_of_the_weights_in_a_quiet_group, 2),
        RANDOM(binary_weights_that_start_with_zeros, 15),
        RANDOM(huge_and_tiny_operands, 12),
        RANDOM(a_bias_or_an_addend_that_cancels_the_product, 12),
        RANDOM(weights_of_nearly_low_rank, 10),
        RANDOM(a_row_follows_neither_threads_nor_neighbours, 12),
        RANDOM(rows_with_a_few_outliers_stay_in_one_slice, WRITTEN_FORMATS),
        RANDOM(exact_slices_keep_elements_of_any_size, 240),
        EACH(extreme_codes_do_not_overflow, LOW_BIT_FORMATS),
        RANDOM(an_element_that_is_not_finite_spoils_only_its_row, 24),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
