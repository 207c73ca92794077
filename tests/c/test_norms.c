/* ht_layer_norm and ht_rms_norm. Even cases test the first, and odd cases the second. */
#include "support/support.h"

static bool centred(void)
{
    return case_index % 2 == 0;
}

static ht_norm_options default_options(void)
{
    return centred() ? ht_layer_norm_defaults() : ht_rms_norm_defaults();
}

static ht_status normalize(const ht_tensor *out, const ht_tensor *x, const ht_tensor *weight,
                           const ht_tensor *bias, const ht_norm_options *options)
{
    return centred() ? ht_layer_norm(target, out, x, weight, bias, options)
                     : ht_rms_norm(target, out, x, weight, options);
}

/* In place. The slack is that of f32 sums in two passes: the mean's error shifts every element, and
 * the variance's stretches them. */
static void normalize_row(double *x, double *slack, int64_t columns, double eps)
{
    double n = (double)columns, mean = 0, peak = 0, variance = 0;
    for (int64_t i = 0; centred() && i < columns; i++) {
        mean += x[i] / n;
        peak = fmax(peak, fabs(x[i]));
    }
    for (int64_t i = 0; i < columns; i++)
        variance += (x[i] - mean) * (x[i] - mean) / n;
    double roundoff = (8 + sqrt(n)) * F32_ROUNDOFF, shift = roundoff * peak / sqrt(variance + eps);
    for (int64_t i = 0; i < columns; i++) {
        x[i] = (x[i] - mean) / sqrt(variance + eps);
        slack[i] = shift + fabs(x[i]) * (roundoff + shift);
    }
}

static void check_norm(const ht_tensor *out, const ht_tensor *x, const ht_tensor *weight,
                       const ht_tensor *bias, const ht_norm_options *options)
{
    array exact = values_of(x), slack = zeros(exact.shape);
    int64_t columns = last_of(exact.shape);
    array weights = values_or(weight, SHAPE(columns), 1);
    array biases = values_or(centred() ? bias : NULL, SHAPE(columns), 0);
    double eps = options ? options->eps : centred() ? 1e-5 : 1e-6;
    double offset = options ? options->weight_offset : 0;
    for (int64_t start = 0; start < exact.count; start += columns) {
        double *row = exact.at + start, *row_slack = slack.at + start;
        normalize_row(row, row_slack, columns, eps);
        for (int64_t i = 0; i < columns; i++) {
            /* A scaled weight is rounded before the offset is added, and the two may cancel. */
            double gain = weights.at[i] + offset;
            double gain_slack = offset ? F32_ROUNDOFF * (fabs(weights.at[i]) + fabs(gain)) : 0;
            row_slack[i] = row_slack[i] * fabs(gain) + fabs(row[i]) * gain_slack +
                           2 * F32_ROUNDOFF * fabs(biases.at[i]);
            row[i] = row[i] * gain + biases.at[i];
        }
    }
    RUN(normalize(out, x, weight, bias, options), out);
    assert_rounded(out, exact, slack, options ? options->rounding : NEAREST);
}

static void check_shape(extents shape)
{
    ht_norm_options options = default_options();
    options.rounding = random_rounding();
    options.eps = (float)PICK_REAL(options.eps, 1e-12, 0.5);
    note("eps %g", options.eps);
    array values = normal_array(shape, PICK_REAL(0.01, 1, 1, 30));
    bool in_place = one_in(4);
    ht_tensor x = (in_place ? strided_input : random_input)("x", random_type(), values);
    ht_tensor out = in_place ? x : random_result("out", random_type(), shape);
    ht_tensor weight =
        random_input("weight", random_type(), normal_array(SHAPE(last_of(shape)), 1));
    ht_tensor bias = random_input("bias", random_type(), normal_array(SHAPE(last_of(shape)), 1));
    bool has_weight = !one_in(4);
    options.weight_offset = has_weight ? (float)PICK_REAL(0, 0, 1, -0.3) : 0;
    note("weight_offset %g", options.weight_offset);
    check_norm(&out, &x, has_weight ? &weight : NULL, one_in(4) ? NULL : &bias, &options);
}

static void random_tensors(void)
{
    check_shape(random_shape((int)random_between(1, 4), 3000));
}

static void large_tensors(void)
{
    int64_t rows = PICK(1, 3, 130, 2000);
    check_shape(SHAPE(rows, 100000 / rows));
}

static void threads_share_a_long_row_and_change_no_bit(void)
{
    extents shape = SHAPE(PICK(1, 2, 4), random_between(70000, 90000));
    ht_tensor x = random_input("x", random_type(), normal_array(shape, 1));
    ht_tensor weight =
        random_input("weight", random_type(), normal_array(SHAPE(last_of(shape)), 1));
    ht_tensor shared = random_result("out", HT_F32, shape), alone = dense_result(HT_F32, shape);
    int threads = ht_get_num_threads(target);
    MUST(ht_set_num_threads(target, 1));
    MUST(normalize(&alone, &x, &weight, NULL, NULL));
    MUST(ht_set_num_threads(target, 3));
    check_norm(&shared, &x, &weight, NULL, NULL);
    MUST(ht_set_num_threads(target, threads));
    assert_same_bits(&shared, &alone);
}

/* Rows are measured in batches, and some of these must be measured again. */
static void a_row_does_not_depend_on_its_neighbours(void)
{
    int64_t rows = random_size(100), columns = random_size(200);
    array values = normal_array(SHAPE(rows, columns), 1);
    for (int64_t row = 0; row < rows; row++) {
        double size = PICK_REAL(1, 1, 1, 0, 1e30), offset = PICK_REAL(0, 0, 0, 100);
        for (int64_t i = row * columns; i < (row + 1) * columns; i++)
            values.at[i] = (values.at[i] + offset) * size;
    }
    ht_tensor x = dense_input(PICK(HT_F32, HT_BF16), values);
    ht_tensor together = dense_result(HT_F32, values.shape),
              apart = dense_result(HT_F32, values.shape);
    check_norm(&together, &x, NULL, NULL, NULL);
    for (int64_t row = 0; row < rows; row++) {
        ht_tensor from = ht_select(x, 0, row), to = ht_select(apart, 0, row);
        MUST(normalize(&to, &from, NULL, NULL, NULL));
    }
    assert_same_bits(&together, &apart);
}

/* The bits but for those of a NaN. */
static void assert_same_values(const ht_tensor *tensor, array expected)
{
    array got = values_of(tensor);
    for (int64_t i = 0; i < got.count; i++) {
        double a = got.at[i], b = expected.at[i];
        if (isnan(a) ? !isnan(b) : a != b || !signbit(a) != !signbit(b))
            fail_case("element %" PRId64 " is %.9g, not %.9g", i, a, b);
    }
}

typedef ht_tensor input_maker(const char *name, ht_dtype type, array values);

static ht_tensor plain_input(const char *name, ht_dtype type, array values)
{
    ht_tensor tensor = dense_input(type, values);
    note_tensor(name, &tensor);
    return tensor;
}

/* The sum and the norm, made by two calls on one thread, are each held to float64 elsewhere. */
static void check_residual(extents shape)
{
    input_maker *writable = one_in(2) ? plain_input : strided_input;
    double size = PICK_REAL(1, 1, 1, 1e20, 1e-39);
    array values = normal_array(shape, size);
    for (int64_t i = 0, mean = PICK(0, 0, 50); i < values.count; i++)
        values.at[i] += (double)mean * size;
    ht_tensor residual = writable("residual", random_type(), values);
    bool may_write_x = one_in(2);
    ht_dtype type = one_in(2) ? residual.dtype : random_type();
    ht_tensor x =
        one_in(12) ? residual
                   : (may_write_x ? writable : random_input)("x", type, normal_array(shape, size));
    ht_tensor out = one_in(3) ? residual
                    : may_write_x && one_in(2)
                        ? x
                        : writable("out", one_in(2) ? type : random_type(), zeros(shape));
    ht_tensor weight = writable("weight", random_type(), normal_array(SHAPE(last_of(shape)), 1));
    ht_tensor bias = writable("bias", weight.dtype, normal_array(SHAPE(last_of(shape)), 1));
    ht_norm_options options = default_options();
    options.rounding = random_rounding();
    options.weight_offset = (float)PICK(0, 1);
    ht_stream *stream = options.rounding.stochastic, start = stream ? *stream : (ht_stream){0};

    int threads = ht_get_num_threads(target);
    MUST(ht_set_num_threads(target, 1));
    remember_memory();
    MUST(ht_scaled_add(target, &residual, &x, 1, 1, NULL));
    MUST(normalize(&out, &residual, &weight, &bias, &options));
    array sums = values_of(&residual), norms = values_of(&out);
    restore_memory();

    if (stream)
        *stream = start;
    options.residual = &residual;
    MUST(ht_set_num_threads(target, 3));
    RUN(normalize(&out, &x, &weight, &bias, &options), &out, &residual);
    MUST(ht_set_num_threads(target, threads));
    assert_same_values(&residual, sums);
    assert_same_values(&out, norms);
    if (stream)
        assert_int_equal(stream->offset - start.offset, norms.count);
}

static void a_residual_gives_the_bits_of_two_calls(void)
{
    check_residual(random_shape((int)random_between(1, 4), 3000));
}

static void a_large_residual(void)
{
    int64_t rows = PICK(1, 3, 10, 130, 2000);
    check_residual(SHAPE(rows, 60000 / rows + random_between(0, 3)));
}

static void an_empty_residual(void)
{
    ht_tensor x = dense_input(HT_F16, zeros(case_index < 2 ? SHAPE(0, 5) : SHAPE(5, 0)));
    ht_tensor residual = dense_result(HT_F32, shape_of(&x));
    ht_norm_options options = default_options();
    options.residual = &residual;
    RUN(normalize(&x, &x, NULL, NULL, &options), &x);
}

static void refuses_a_bad_residual(void)
{
    ht_tensor all = dense_input(HT_F16, normal_array(SHAPE(60), 1));
    ht_tensor out = ht_slice(all, 0, 0, 20), x = ht_slice(all, 0, 40, 60);
    ht_tensor residual = ht_slice(all, 0, 20, 39);
    ht_norm_options options = default_options();
    options.residual = &residual;
    REFUSE(normalize(&out, &x, NULL, NULL, &options), HT_BAD_VALUE, "residual", "19", "20");
    residual = ht_slice(all, 0, 19, 39);
    REFUSE(normalize(&out, &x, NULL, NULL, &options), HT_BAD_VALUE, "residual", "overlaps", "out");
    residual = ht_slice(all, 0, 21, 41);
    REFUSE(normalize(&out, &x, NULL, NULL, &options), HT_BAD_VALUE, "residual", "overlaps", "x");
    residual = ht_slice(all, 0, 20, 40);
    REFUSE(normalize(&out, &x, &residual, NULL, &options), HT_BAD_VALUE, "residual", "weight");
    REFUSE(ht_layer_norm(target, &out, &x, NULL, &residual, &options), HT_BAD_VALUE, "bias");
}

static void check_plain(ht_dtype type, array values)
{
    ht_tensor x = dense_input(type, values), out = dense_result(HT_F32, values.shape);
    check_norm(&out, &x, NULL, NULL, NULL);
}

static void the_default_eps(void)
{
    check_plain(HT_F32, normal_array(SHAPE(3, 50), 2e-3));
}

/* The mean of the squares less the square of the mean would cancel to noise. */
static void a_large_mean(void)
{
    array values = normal_array(SHAPE(5, 777), 1);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] += 3000;
    check_plain(HT_F32, values);
}

static void squares_beyond_f16(void)
{
    check_plain(HT_F16, normal_array(SHAPE(5, 777), 2e4));
}

static void squares_beyond_f32(void)
{
    ht_norm_options options = default_options();
    options.eps = 0;
    array values = normal_array(SHAPE(3, random_size(300) + 8), exp2(random_uniform(-120, 120)));
    ht_tensor x = dense_input(PICK(HT_F32, HT_BF16), values);
    ht_tensor out = dense_result(HT_F32, values.shape);
    check_norm(&out, &x, NULL, NULL, &options);
}

static void rows_of_zeros(void)
{
    check_plain(HT_F16, zeros(SHAPE(2, 40)));
}

static void nan_stays_in_its_row(void)
{
    array values = normal_array(SHAPE(20, 21), 1);
    values.at[5 * 21 + 20] = values.at[11 * 21] = NAN;
    check_plain(HT_BF16, values);
}

static void refuses_a_bad_eps_or_weight(void)
{
    ht_tensor x = dense_input(HT_F16, zeros(SHAPE(3, 20)));
    ht_tensor out = dense_result(HT_F16, shape_of(&x));
    ht_tensor weight = dense_input(HT_F16, zeros(SHAPE(21)));
    REFUSE(normalize(&out, &x, &weight, NULL, NULL), HT_BAD_VALUE, "weight", "20", "21");
    ht_norm_options options = default_options();
    options.eps = -1;
    REFUSE(normalize(&out, &x, NULL, NULL, &options), HT_BAD_VALUE, "eps");
    options.eps = NAN;
    REFUSE(normalize(&out, &x, NULL, NULL, &options), HT_BAD_VALUE, "eps");
    options = default_options();
    options.weight_offset = 1;
    REFUSE(normalize(&out, &x, NULL, NULL, &options), HT_BAD_VALUE, "weight_offset", "no weight");
    options.weight_offset = NAN;
    REFUSE(normalize(&out, &x, NULL, NULL, &options), HT_BAD_VALUE, "weight_offset", "finite");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(random_tensors, 500),
        RANDOM(large_tensors, 6),
        RANDOM(threads_share_a_long_row_and_change_no_bit, 4),
        RANDOM(a_row_does_not_depend_on_its_neighbours, 40),
        RANDOM(a_residual_gives_the_bits_of_two_calls, 600),
        RANDOM(a_large_residual, 40),
        EACH(an_empty_residual, 4),
        EACH(refuses_a_bad_residual, 2),
        RANDOM(squares_beyond_f32, 60),
        EACH(the_default_eps, 2),
        EACH(a_large_mean, 2),
        EACH(squares_beyond_f16, 2),
        EACH(rows_of_zeros, 2),
        EACH(nan_stays_in_its_row, 2),
        EACH(refuses_a_bad_eps_or_weight, 2),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
