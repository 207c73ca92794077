/* ht_scaled_add. */
#include "support/support.h"

static float random_factor(void)
{
    return (float)PICK_REAL(0, 1, 1, -1, random_normal(), random_normal(), 1e-3, 3e4);
}

static void check_scaled_add(const ht_tensor *x, const ht_tensor *y)
{
    ht_scaled_add_options options = ht_scaled_add_defaults();
    options.rounding = random_rounding();
    float a = random_factor(), b = random_factor();
    note("a %g, b %g", a, b);
    array exact = scaled_by(values_of(x), a), slack = zeros(exact.shape);
    array addend = scaled_by(values_or(y, exact.shape, 0), b);
    for (int64_t i = 0; i < exact.count; i++) {
        slack.at[i] = 3 * F32_ROUNDOFF * (fabs(exact.at[i]) + fabs(addend.at[i]));
        exact.at[i] += addend.at[i];
    }
    RUN(ht_scaled_add(target, x, y, a, b, &options), x);
    assert_rounded(x, exact, slack, options.rounding);
}

static void check_shape(extents shape)
{
    ht_tensor x = strided_input("x", random_type(), normal_array(shape, 2));
    extents y_shape = one_in(2) ? shape : random_broadcast_shape(shape);
    ht_tensor y = random_input("y", one_in(2) ? x.dtype : random_type(), normal_array(y_shape, 2));
    check_scaled_add(&x, &y);
}

static void random_tensors(void)
{
    check_shape(random_shape((int)random_between(0, 5), 3000));
}

static void large_tensors(void)
{
    int64_t rows = random_size(3000);
    check_shape(SHAPE(rows, 140000 / rows));
}

static void every_short_length(void)
{
    check_shape(SHAPE(case_index));
}

static void every_short_side(void)
{
    int64_t side = case_index % 70 + 1, other = random_size(one_in(4) ? 1000 : 140);
    extents shape = one_in(2) ? SHAPE(side, other) : SHAPE(other, side);
    ht_tensor x = matrix_input(random_type(), normal_array(shape, 2));
    ht_tensor y =
        matrix_input(PICK(x.dtype, random_type(), random_fp8_type()), normal_array(shape, 2));
    if (one_in(3))
        add_random_scales(&y);
    note_tensor("x", &x);
    note_tensor("y", &y);
    check_scaled_add(&x, &y);
}

static void y_is_a_column(void)
{
    int64_t rows = random_size(40);
    ht_tensor x =
        strided_input("x", random_type(), normal_array(SHAPE(rows, random_between(20, 200)), 2));
    ht_tensor y = strided_input("y", random_type(), normal_array(SHAPE(rows, 1), 2));
    check_scaled_add(&x, &y);
}

static void y_may_be_x(void)
{
    ht_tensor x = strided_input("x", random_type(), normal_array(random_shape(2, 3000), 2));
    check_scaled_add(&x, &x);
}

static void check_constant(ht_dtype type, double x_value, double y_value, float a, float b,
                           double expected)
{
    const extents shape = SHAPE(65);
    ht_tensor x = dense_input(type, filled(shape, x_value));
    ht_tensor y = dense_input(type, filled(shape, y_value));
    RUN(ht_scaled_add(target, &x, &y, a, b, NULL), &x);
    assert_values(&x, filled(shape, expected));
}

static void a_zero_factor_does_not_read_x(void)
{
    for (ht_dtype type = HT_F32; type <= HT_E5M2FNUZ; type++) {
        check_constant(type, NAN, 2, 0, 3, 6);
        check_constant(type, INFINITY, 2, -0.0f, 3, 6);
    }
}

static void factors_and_products_are_not_rounded_to_16_bits(void)
{
    check_constant(HT_F16, 0, 1024, 1, 0x1p-26f, 0x1p-16);
    check_constant(HT_F16, 1024, 0, 0x1p-26f, 1, 0x1p-16);
    check_constant(HT_F16, -49152, 32768, 1, 3, 49152);
    check_constant(HT_BF16, -1, 1, 1, 1 + 0x1p-20f, 0x1p-20);
}

static void non_finite_values_pass_through(void)
{
    for (ht_dtype type = HT_F32; type <= HT_BF16; type++) {
        check_constant(type, 1, NAN, 1, 1, NAN);
        check_constant(type, 1, INFINITY, 1, -1, -INFINITY);
        check_constant(type, INFINITY, INFINITY, 1, -1, NAN);
    }
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(random_tensors, 600),
        RANDOM(large_tensors, 6),
        EACH(every_short_length, 131),
        RANDOM(every_short_side, 420),
        RANDOM(y_may_be_x, 30),
        RANDOM(y_is_a_column, 60),
        ONCE(a_zero_factor_does_not_read_x),
        ONCE(factors_and_products_are_not_rounded_to_16_bits),
        ONCE(non_finite_values_pass_through),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
