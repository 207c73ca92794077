#include "products.h"

#include "support.h"

static array row_norms(array matrix)
{
    array norms = zeros(SHAPE(matrix.shape.n[0]));
    for (int64_t row = 0; row < norms.count; row++)
        norms.at[row] = norm(matrix.at + row * matrix.shape.n[1], matrix.shape.n[1]);
    return norms;
}

double math_error(ht_math math)
{
    return math == HT_MATH_FAST || math == HT_MATH_INT8 ? FAST_MATH_ERROR : 0;
}

product reference_product(array x, array w, double norm_error)
{
    int64_t rows = x.shape.n[0], columns = w.shape.n[0], depth = x.shape.n[1];
    product p = {zeros(SHAPE(rows, columns)), zeros(SHAPE(rows, columns))};
    array x_norms = row_norms(x), w_norms = row_norms(w);
    for (int64_t column = 0; column < columns; column++) {
        for (int64_t row = 0; row < rows; row++) {
            double magnitude;
            int64_t i = row * columns + column;
            p.exact.at[i] = dot(x.at + row * depth, w.at + column * depth, depth, &magnitude);
            p.slack.at[i] = (6 + (double)depth / 2) * F32_ROUNDOFF * magnitude +
                            norm_error * x_norms.at[row] * w_norms.at[column];
        }
    }
    return p;
}

product reference_low_bit_product(array x, array w, ht_math math)
{
    product p = reference_product(x, w, math_error(math));
    array norms = row_norms(p.exact);
    for (int64_t i = 0; math == HT_MATH_INT8 && i < p.slack.count; i++)
        p.slack.at[i] += 0x1p-6 * norms.at[i / w.shape.n[0]];
    return p;
}

static const ht_tensor *kept(ht_tensor tensor)
{
    return memcpy(case_memory(sizeof tensor), &tensor, sizeof tensor);
}

epilogue *random_epilogue(ht_dtype type, extents shape)
{
    epilogue *e = case_memory(sizeof *e);
    e->activation = random_activation();
    e->rounding = random_rounding();
    e->out = random_result("out", type, shape);
    if (one_in(2))
        e->bias = kept(random_input("bias", random_type(), normal_array(SHAPE(last_of(shape)), 1)));
    if (one_in(5)) {
        note("add is out; ");
        set_values(&e->out, normal_array(shape, 1));
        e->add = &e->out;
    } else if (one_in(4)) {
        array addends = normal_array(one_in(2) ? shape : random_broadcast_shape(shape), 1);
        e->add = kept(random_input("add", random_type(), addends));
    }
    e->scales = filled(shape, 1);
    e->biases = values_or(e->bias, shape, 0);
    e->addends = values_or(e->add, shape, 0);
    return e;
}

epilogue *random_scaled_epilogue(ht_dtype type, extents shape)
{
    epilogue *e = random_epilogue(type, shape);
    if (one_in(3))
        e->scale = kept(
            random_input("output_scale", random_type(), normal_array(SHAPE(last_of(shape)), 1)));
    e->scales = values_or(e->scale, shape, 1);
    return e;
}

void assert_product(const epilogue *e, product p)
{
    for (int64_t i = 0; i < p.exact.count; i++) {
        if (e->scale) {
            p.exact.at[i] *= e->scales.at[i];
            p.slack.at[i] =
                p.slack.at[i] * fabs(e->scales.at[i]) + 2 * F32_ROUNDOFF * fabs(p.exact.at[i]);
        }
        p.exact.at[i] += e->biases.at[i] + e->addends.at[i];
        p.slack.at[i] += 4 * F32_ROUNDOFF * (fabs(e->biases.at[i]) + fabs(e->addends.at[i]));
    }
    activate_reference(e->activation, e->out.dtype, p.exact, p.slack);
    assert_rounded(&e->out, p.exact, p.slack, e->rounding);
}

void run_linear_or_packed(const ht_tensor *out, const ht_tensor *x, const ht_tensor *w,
                          const ht_tensor *bias, const ht_linear_options *options)
{
    if (one_in(2)) {
        RUN(ht_linear(target, out, x, w, bias, options), out);
        return;
    }
    ht_pack_options pack_options = ht_pack_defaults();
    if (options && one_in(2))
        pack_options.math = options->math;
    note("packed for math %d; ", pack_options.math);
    ht_packed *packed;
    RUN(ht_pack(target, &packed, w, &pack_options), NULL);
    set_values(w, filled(shape_of(w), NAN));
    RUN(ht_linear_packed(target, out, x, packed, bias, options), out);
    ht_packed_destroy(packed);
}

void check_exact_linear(const ht_tensor *x, const ht_tensor *w, ht_dtype out_type)
{
    array exact = reference_product(values_of(x), values_of(w), 0).exact;
    ht_tensor out = dense_result(out_type, exact.shape);
    run_linear_or_packed(&out, x, w, NULL, NULL);
    assert_values(&out, exact);
}
