/* ht_reduce, and through it the activations. */
#include "support/support.h"

enum {
    MOST_PARTIALS = 40
};

static void accumulate(array sum, array slack, array term, int terms)
{
    for (int64_t i = 0; i < sum.count; i++) {
        sum.at[i] += term.at[i];
        slack.at[i] += (terms + 1) * F32_ROUNDOFF * fabs(term.at[i]);
    }
}

static void check_reduce(extents shape, int count, ht_layout layout, bool dense)
{
    ht_reduce_options options = ht_reduce_defaults();
    options.rounding = random_rounding();
    options.activation = random_activation();
    options.layout = layout;
    int64_t columns = last_of(shape);
    ht_tensor bias = random_input("bias", random_type(), normal_array(SHAPE(columns), 1));
    /* Panels with no bias have no width but their own. */
    bool biased = !one_in(3) || (layout == HT_PANELS && columns % HT_PANEL_WIDTH != 0);
    note("biased %d", biased);

    ht_tensor partials[MOST_PARTIALS];
    int in_place = one_in(4) ? (int)random_between(0, count - 1) : -1;
    ht_dtype usual = random_type();
    array exact = zeros(shape), slack = zeros(shape);
    for (int i = 0; i < count; i++) {
        array values = normal_array(shape, PICK_REAL(1, 1, 4));
        ht_dtype type = one_in(4) ? random_type() : usual;
        values = in_layout(values, layout, NAN);
        partials[i] = dense
                          ? dense_input(type, values)
                          : (i == in_place ? strided_input : random_input)("partial", type, values);
        accumulate(exact, slack, as_rows(&partials[i], layout, columns), count);
    }
    accumulate(exact, slack, values_or(biased ? &bias : NULL, shape, 0), count);

    ht_tensor out = in_place >= 0 ? partials[in_place]
                    : dense       ? dense_result(random_type(), shape_of(&partials[0]))
                                  : random_result("out", random_type(), shape_of(&partials[0]));
    RUN(ht_reduce(target, &out, partials, (size_t)count, biased ? &bias : NULL, &options), &out);
    activate_reference(options.activation, out.dtype, exact, slack);
    assert_rounded(&out, in_layout(exact, layout, 0), in_layout(slack, layout, 0),
                   options.rounding);
}

static int random_count(void)
{
    return (int)random_size(one_in(8) ? MOST_PARTIALS : 5);
}

static void random_rows(void)
{
    check_reduce(random_shape((int)random_between(1, 4), 2000), random_count(), HT_ROWS, false);
}

static void random_panels(void)
{
    check_reduce(SHAPE(random_size(20), random_size(150)), random_count(), HT_PANELS, one_in(2));
}

static void large_tensors(void)
{
    int64_t rows = random_size(2000);
    check_reduce(SHAPE(rows, 100000 / rows), 2, case_index % 2 ? HT_PANELS : HT_ROWS, one_in(2));
}

static ht_tensor activated(ht_activation activation, ht_dtype type, const ht_tensor *x)
{
    ht_tensor out = dense_result(type, shape_of(x));
    ht_reduce_options options = ht_reduce_defaults();
    options.activation = activation;
    MUST(ht_reduce(target, &out, x, 1, NULL, &options));
    return out;
}

static void check_activation(ht_activation activation, ht_dtype type, const ht_tensor *x)
{
    ht_tensor out = activated(activation, type, x);
    array values = values_of(x), got = values_of(&out);
    for (int64_t i = 0; i < got.count; i++) {
        double exact = activate(activation, values.at[i]);
        double bound = fmax(spacing(type, exact), type == HT_F32 ? 1e-5 * fabs(exact) : 0);
        bool right = isfinite(exact) ? fabs(got.at[i] - exact) <= bound
                                     : encode(type, got.at[i]) == encode(type, exact);
        if (!right)
            fail_case("activation %d of %.9g in %s gave %.9g, not %.9g", activation, values.at[i],
                      ht_dtype_name(type), got.at[i], exact);
    }
}

static void activations_of_every_16_bit_input(void)
{
    ht_activation activation = HT_GELU_TANH + case_index / 2;
    ht_tensor x = dense_result(case_index % 2 ? HT_BF16 : HT_F16, SHAPE(1 << 16));
    for (int code = 0; code < 1 << 16; code++)
        ((uint16_t *)x.data)[code] = (uint16_t)code;
    check_activation(activation, x.dtype, &x);
    check_activation(activation, HT_F32, &x);
}

static void activations_of_f32_inputs(void)
{
    array values = zeros(SHAPE(20001));
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = i % 4 ? random_uniform(-15, 8) : random_uniform(-110, 0);
    ht_tensor x = dense_input(HT_F32, values);
    for (ht_dtype type = HT_F32; type <= HT_BF16; type++)
        check_activation(HT_GELU_TANH + case_index, type, &x);
}

static void gelu_far_out(void)
{
    ht_tensor x = dense_input(HT_F32, VECTOR(INFINITY, -INFINITY, 12, 3e38, -6));
    for (ht_activation gelu = HT_GELU_TANH; gelu <= HT_GELU; gelu++) {
        ht_tensor out = activated(gelu, HT_F32, &x);
        ht_tensor far = ht_slice(out, 0, 0, 4), tail = ht_slice(out, 0, 4, 5);
        assert_values(&far, VECTOR(INFINITY, 0, 12, 3e38));
        assert_true(signbit(values_of(&far).at[1]));
        assert_close(&tail, VECTOR(gelu == HT_GELU ? -5.9195e-9 : -8.4396e-11), 2e-5);
    }
}

static void sums_are_f32_and_in_order(void)
{
    const double terms[] = {60000, 60000, 0x1p-10, -60000, -60000, 0x1p-12};
    const extents shape = SHAPE(3, 37);
    ht_tensor partials[COUNT_OF(terms)], out = dense_result(HT_F16, shape);
    for (int i = 0; i < COUNT_OF(terms); i++)
        partials[i] = dense_input(HT_F16, filled(shape, terms[i]));
    RUN(ht_reduce(target, &out, partials, COUNT_OF(terms), NULL, NULL), &out);
    assert_values(&out, filled(shape, 0x1p-12));
}

static void refuses_shapes_and_options_that_do_not_fit(void)
{
    ht_tensor x = dense_input(HT_F16, zeros(SHAPE(2, 3, 16)));
    ht_tensor out = dense_result(HT_F16, shape_of(&x));
    ht_tensor bias = dense_input(HT_F16, zeros(SHAPE(33)));
    REFUSE(ht_reduce(target, &out, &x, 0, NULL, NULL), HT_BAD_VALUE, "ht_reduce", "partial|count");
    REFUSE(ht_reduce(target, &out, &x, 1, &bias, NULL), HT_BAD_VALUE, "bias", "33");

    ht_reduce_options options = ht_reduce_defaults();
    options.layout = HT_PANELS;
    REFUSE(ht_reduce(target, &out, &x, 1, &bias, &options), HT_BAD_VALUE, "bias", "33");
    ht_tensor narrow_x = ht_slice(x, 2, 0, 15), narrow_out = ht_slice(out, 2, 0, 15);
    REFUSE(ht_reduce(target, &narrow_out, &narrow_x, 1, NULL, &options), HT_BAD_VALUE, "16");
    options.layout = 7;
    REFUSE(ht_reduce(target, &out, &x, 1, NULL, &options), HT_BAD_VALUE, "layout");
    options = ht_reduce_defaults();
    options.activation = 7;
    REFUSE(ht_reduce(target, &out, &x, 1, NULL, &options), HT_BAD_VALUE, "activation");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(random_rows, 300),
        RANDOM(random_panels, 150),
        RANDOM(large_tensors, 4),
        EACH(activations_of_every_16_bit_input, 2 * LAST_ACTIVATION),
        EACH(activations_of_f32_inputs, LAST_ACTIVATION),
        ONCE(gelu_far_out),
        ONCE(sums_are_f32_and_in_order),
        ONCE(refuses_shapes_and_options_that_do_not_fit),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
