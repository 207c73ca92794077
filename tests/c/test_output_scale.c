/* output_scale where kernels finish sums in their registers, and under the guards. The random
 * epilogues of the other tests have it too. */
#include "support/hostile.h"
#include "support/layers.h"
#include "support/low_bit.h"
#include "support/support.h"

/* Dense and of one type, with an addend that may be the result. */
static epilogue *plain_epilogue(ht_dtype type, extents shape)
{
    epilogue *e = case_memory(sizeof *e);
    ht_tensor *given = case_memory(3 * sizeof *given);
    given[0] = dense_input(HT_F32, normal_array(SHAPE(last_of(shape)), 1));
    given[1] = dense_input(HT_F32, normal_array(SHAPE(last_of(shape)), 1));
    given[2] = dense_input(type, normal_array(shape, 1));
    *e = (epilogue){dense_input(type, normal_array(shape, 1)), &given[0],
                    one_in(4) ? NULL : &given[1], one_in(2) ? &given[2] : &e->out,
                    .activation = PICK(HT_RELU, HT_NO_ACTIVATION)};
    e->scales = values_or(e->scale, shape, 1);
    e->biases = values_or(e->bias, shape, 0);
    e->addends = values_or(e->add, shape, 0);
    return e;
}

static void layers_finish_in_registers(void)
{
    static const char *const routes[] = {"gemm f32", "gemm bf16", "gemm int16", "winograd",
                                         "depthwise"};
    const char *route = routes[case_index % COUNT_OF(routes)];
    bool is_depthwise = strcmp(route, "depthwise") == 0;
    int64_t filters = random_between(20, 90),
            side = is_depthwise || route[0] == 'w' ? 3 : PICK(1, 3);
    layer l = plain_layer(
        SHAPE(2, random_between(5, 9), random_between(5, 9), is_depthwise ? filters : 16), filters,
        side, 1, side / 2);
    l.geometry.groups = is_depthwise ? filters : 1;
    l.w.n[3] /= l.geometry.groups;
    ht_tensor x = dense_input(HT_BF16, normal_array(l.x, 1));
    ht_tensor w = dense_input(HT_BF16, normal_array(l.w, 0.25));
    epilogue *e = plain_epilogue(PICK(HT_F32, HT_F16, HT_BF16), place_layer(&l).out);
    ht_conv2d_options options = options_for(&l);
    options.math = HT_MATH_FAST;
    options.activation = e->activation;
    options.add = e->add;
    options.output_scale = e->scale;
    product p = reference_conv(&l, values_of(&x), values_of(&w),
                               promised_error(&l, options.math, e->out.dtype));
    force_route(route);
    run_conv(&e->out, &x, &w, e->bias, &options);
    assert_product(e, p);
}

/* A row that is not finite puts its tiles in doubt, so they are finished again. */
static void a_sum_that_is_redone_adds_its_addend_once(void)
{
    array x_values = normal_array(SHAPE(24, 64), 1);
    x_values.at[random_between(0, x_values.count - 1)] = NAN;
    ht_tensor x = dense_input(HT_BF16, x_values);
    ht_tensor w = dense_input(HT_E4M3FN, normal_array(SHAPE(64, 64), 1));
    give_one_scale(&w, 0.5);
    epilogue *e = plain_epilogue(HT_F32, SHAPE(24, 64));
    ht_linear_options options = ht_linear_defaults();
    options.activation = e->activation;
    options.add = e->add;
    options.output_scale = e->scale;
    product p = reference_product(values_of(&x), values_of(&w), 0);
    run_linear_or_packed(&e->out, &x, &w, e->bias, &options);
    assert_product(e, p);
}

/* Each row is nearly orthogonal to the few columns that the scale leaves large. */
static void the_row_bound_is_that_of_the_scaled_row(void)
{
    bool is_int8 = case_index % 2;
    low_bit_weights w = random_low_bit("int8", SHAPE(128, 256));
    double gain = case_index < 2 ? 1 : 0x1p90; /* which x is smaller by */
    array scales = filled(SHAPE(128), 1e-3 * gain), loud = zeros(SHAPE(16, 256));
    for (int64_t i = 0; i < 16; i++) {
        scales.at[8 * i] = PICK(-30, 30) * gain;
        memcpy(loud.at + i * 256, w.values.at + 8 * i * 256, 256 * sizeof(double));
    }
    array rows = nearly_orthogonal_to(loud);
    for (int64_t i = 0; i < rows.count; i++)
        rows.at[i] /= gain;
    ht_tensor x = dense_input(HT_F32, rows), scale = dense_input(HT_F32, scales);
    array exact = reference_product(values_of(&x), w.values, 0).exact;
    scales = values_or(&scale, exact.shape, 1);
    for (int64_t i = 0; i < exact.count; i++)
        exact.at[i] *= scales.at[i];
    ht_tensor out = dense_result(HT_F32, exact.shape);
    ht_linear_options options = ht_linear_defaults();
    options.math = is_int8 ? HT_MATH_INT8 : HT_MATH_FAST;
    options.output_scale = &scale;
    force_route(is_int8 ? "int8" : "gemm int16");
    run_low_bit_linear(&out, &x, &w.w, NULL, &options);
    assert_row_bound(&out, exact, is_int8 ? 0x1p-6 : 0x1p-9);
}

/* f32 would be far closer. */
static void an_uneven_scale_leaves_rows_in_int16(void)
{
    ht_tensor x = dense_input(HT_F32, normal_array(SHAPE(ROWS, 256), 1));
    ht_tensor w = dense_input(HT_F16, normal_array(SHAPE(64, 256), 1));
    array scales = filled(SHAPE(64), 1e-3);
    for (int64_t i = 0; i < 64; i += 3)
        scales.at[i] = i % 4 ? 5 : 10;
    ht_tensor scale = dense_input(HT_F32, scales), out = dense_result(HT_F32, SHAPE(ROWS, 64));
    ht_linear_options options = ht_linear_defaults();
    options.math = HT_MATH_FAST;
    options.output_scale = &scale;
    force_route("gemm int16");
    RUN(ht_linear(target, &out, &x, &w, NULL, &options), &out);
    if (!took_route("gemm int16"))
        skip_test("this instruction set has no int16 route");
    array got = values_of(&out), exact = reference_product(values_of(&x), values_of(&w), 0).exact;
    scales = values_or(&scale, exact.shape, 1);
    for (int64_t i = 0; i < exact.count; i++)
        exact.at[i] *= scales.at[i];
    int64_t rounded = 0;
    for (int64_t row = 0; row < ROWS; row++)
        rounded += row_error(got, exact, row) > 0x1p-17;
    assert_true(rounded > ROWS * 3 / 4);
}

static void refusals(void)
{
    ht_tensor x = dense_input(HT_F32, normal_array(SHAPE(1, 1, 2, 4), 1));
    ht_tensor filters = dense_input(HT_F32, normal_array(SHAPE(3, 1, 1, 4), 1));
    ht_tensor w = dense_input(HT_F32, normal_array(SHAPE(3, 4), 1));
    ht_tensor out = dense_result(HT_F32, SHAPE(1, 1, 2, 3));
    ht_tensor scale = dense_input(HT_F32, VECTOR(1, 2, 3)), fewer = ht_slice(scale, 0, 0, 2);
    ht_tensor shared = ht_select(ht_select(ht_select(out, 0, 0), 0, 0), 0, 0);
    ht_linear_options linear = ht_linear_defaults();
    ht_conv2d_options conv = ht_conv2d_defaults();
    linear.output_scale = conv.output_scale = &fewer;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &linear), HT_BAD_VALUE, "output_scale", "[3]");
    REFUSE(ht_conv2d(target, &out, &x, &filters, NULL, &conv), HT_BAD_VALUE, "output_scale", "[3]");
    linear.output_scale = &shared;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &linear), HT_BAD_VALUE, "output_scale", "overlap");
    linear.output_scale = &scale;
    linear.gate.tensor = &w;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &linear), HT_BAD_VALUE, "output_scale", "gate");
    linear.gate.tensor = NULL;
    ht_tensor stack = dense_input(HT_F32, normal_array(SHAPE(1, 3, 4), 1));
    ht_tensor experts = dense_input(HT_I32, zeros(SHAPE(1, 1, 2)));
    REFUSE(ht_grouped_linear(target, &out, &x, (ht_any_weights){.tensor = &stack}, &experts, NULL,
                             &linear),
           HT_BAD_VALUE, "output_scale", "experts");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(layers_finish_in_registers, 20),
        EACH(a_sum_that_is_redone_adds_its_addend_once, 6),
        EACH(the_row_bound_is_that_of_the_scaled_row, 4),
        ONCE(an_uneven_scale_leaves_rows_in_int16),
        ONCE(refusals),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
