/* ht_quantize. */
#include "support/support.h"

typedef struct quantized {
    ht_tensor codes, scales, both;
} quantized;

static int64_t blocks_in(int64_t size, int64_t block)
{
    return block == HT_WHOLE_AXIS ? 1 : (size + block - 1) / block;
}

static quantized random_quantized(ht_dtype type, extents shape)
{
    extents grid = shape;
    for (int axis = 0; axis < grid.rank; axis++)
        grid.n[axis] = one_in(2) ? 1 : shape.n[axis];
    int64_t block[2] = {PICK(1, 3, 16, 128, HT_WHOLE_AXIS), PICK(1, 5, 32, 128, HT_WHOLE_AXIS)};
    bool blocked = shape.rank >= 2 && one_in(2);
    for (int i = 0; blocked && i < 2; i++)
        grid.n[grid.rank - 2 + i] = blocks_in(shape.n[grid.rank - 2 + i], block[i]);
    if (!blocked && one_in(4))
        grid.rank = 0;

    quantized out = {.codes = random_result("codes", type, shape),
                     .scales = random_result("scales", random_scale_type(), grid)};
    out.both = blocked ? ht_block_scaled(out.codes, out.scales, block[0], block[1])
                       : ht_scaled(out.codes, out.scales);
    note_tensor("out", &out.both);
    return out;
}

static double scale_for(double peak, ht_dtype type, ht_dtype scale_type, bool power_of_two)
{
    if (isinf(peak))
        return NAN;
    double scale = fmax((float)(peak / (type == HT_I8 ? 127 : largest_value(type))), 0x1p-126);
    if (power_of_two || scale_type == HT_E8M0)
        scale = exp2(ceil(log2(scale)));
    return scale_type == HT_E8M0 ? scale : round_up(scale_type, scale);
}

/* For each element of a scaled tensor, the index of its scale in `out->scales`. */
static int64_t *scale_indices(const quantized *out)
{
    ht_tensor numbered = out->both;
    int64_t stride = 1;
    for (int axis = out->scales.rank - 1; axis >= 0; axis--) {
        numbered.scales.strides[axis] = out->scales.shape[axis] == 1 ? 0 : stride;
        stride *= out->scales.shape[axis];
    }
    return scale_offsets(&numbered);
}

static void check_scales(const quantized *out, array x, bool power_of_two)
{
    const int64_t *indices = scale_indices(out);
    array scales = zeros(shape_of(&out->scales));
    for (int64_t i = 0; i < x.count; i++)
        if (isfinite(x.at[i]))
            scales.at[indices[i]] = fmax(scales.at[indices[i]], fabsf((float)x.at[i]));
        else if (out->codes.dtype == HT_I8)
            scales.at[indices[i]] = INFINITY;
    array got = values_of(&out->scales);
    for (int64_t i = 0; i < scales.count; i++) {
        double scale = scale_for(scales.at[i], out->codes.dtype, out->scales.dtype, power_of_two);
        if (got.at[i] != scale && !(isnan(got.at[i]) && isnan(scale)))
            fail_case("scale %" PRId64 " is %a, not %a", i, got.at[i], scale);
    }
}

/* From 8 to 16, the steps of E4M3 are 1. So its stochastic cast shows which way the same bits send
 * the same fraction. */
static void check_int8_codes(const ht_tensor *codes, array quotients, ht_rounding rounding)
{
    array sizes = zeros(quotients.shape), fractions = zeros(quotients.shape);
    for (int64_t i = 0; i < sizes.count; i++) {
        sizes.at[i] = isnan(quotients.at[i]) ? 0 : fmin(fabs(quotients.at[i]), 127);
        fractions.at[i] = 8 + (sizes.at[i] - floor(sizes.at[i]));
    }
    if (rounding.stochastic) {
        ht_stream stream = *rounding.stochastic;
        stream.offset -= (uint64_t)sizes.count;
        ht_cast_options options = ht_cast_defaults();
        options.rounding.stochastic = &stream;
        ht_tensor x = dense_input(HT_F32, fractions), out = dense_result(HT_E4M3FN, sizes.shape);
        MUST(ht_cast(baseline, &out, &x, &options));
        fractions = values_of(&out);
    }
    array got = values_of(codes);
    for (int64_t i = 0; i < got.count; i++) {
        double size =
            rounding.stochastic ? floor(sizes.at[i]) + fractions.at[i] - 8 : rint(sizes.at[i]);
        if (got.at[i] != copysign(size, quotients.at[i]))
            fail_case("code %" PRId64 " is %g for %.9g", i, got.at[i], quotients.at[i]);
    }
}

static void check_codes(const ht_tensor *out, array x, ht_rounding rounding, bool chosen)
{
    ht_tensor codes = *out;
    codes.scales = (ht_scales){0};
    const int64_t *offsets = scale_offsets(out);
    ht_dtype type = out->scales.dtype;
    array quotients = zeros(x.shape);
    for (int64_t i = 0; i < x.count; i++) {
        double scale = load_element(type, (char *)out->scales.data + offsets[i] * type_bytes(type));
        quotients.at[i] = (float)x.at[i] / (float)scale;
        if (chosen && out->dtype != HT_I8 && isfinite(x.at[i]) &&
            fabs(quotients.at[i]) > largest_value(out->dtype))
            quotients.at[i] = copysign(largest_value(out->dtype), x.at[i]);
    }
    if (out->dtype == HT_I8)
        check_int8_codes(&codes, quotients, rounding);
    else
        assert_rounded(&codes, quotients, zeros(x.shape), rounding);
}

static array values_to_quantize(extents shape)
{
    array values = normal_array(shape, PICK_REAL(1e-3, 1, 1, 1000));
    for (int64_t odd = one_in(3) ? random_size(values.count) : 0; odd > 0; odd--)
        values.at[random_between(0, values.count - 1)] = PICK_REAL(0, 0, NAN, INFINITY, -INFINITY);
    return values;
}

static ht_quantize_options random_options(ht_dtype type)
{
    ht_quantize_options options = ht_quantize_defaults();
    options.rounding = random_rounding();
    if (type == HT_I8 && options.rounding.saturate == HT_SATURATE_OFF)
        options.rounding.saturate = HT_SATURATE_AUTO;
    return options;
}

static void check_chosen_scales(extents shape)
{
    ht_dtype type = PICK(PICK(HT_F16, HT_BF16), HT_I8, HT_I8, random_fp8_type(), random_fp8_type(),
                         random_fp8_type());
    ht_quantize_options options = random_options(type);
    options.power_of_two = one_in(3);
    note("power_of_two %d", options.power_of_two);
    ht_tensor x = random_input("x", random_type(), values_to_quantize(shape));
    quantized out = random_quantized(type, shape);
    RUN(ht_quantize(target, &out.both, &x, &options), &out.codes, &out.scales);
    check_scales(&out, values_of(&x), options.power_of_two);
    check_codes(&out.both, values_of(&x), options.rounding, true);
}

static void chosen_scales(void)
{
    check_chosen_scales(random_shape((int)random_between(0, 4), 4000));
}

static void chosen_scales_of_large_tensors(void)
{
    int64_t rows = random_size(2000);
    check_chosen_scales(SHAPE(rows, 140000 / rows));
}

/* These are divided in another way, which must keep each code and each zero's sign. */
static void a_flood_of_subnormals(void)
{
    extents shape = SHAPE(random_size(20), random_size(300));
    array values = normal_array(shape, 1e-39);
    for (int64_t odd = random_size(values.count); odd > 0; odd--)
        values.at[random_between(0, values.count - 1)] =
            PICK_REAL(0, -0.0, INFINITY, random_normal() * exp2(random_uniform(-130, 120)));
    values.at[0] = 1e-39;
    ht_tensor x = dense_input(PICK(HT_F32, HT_BF16), values);
    array scales = zeros(SHAPE(shape.n[0], 1));
    for (int64_t i = 0; i < scales.count; i++)
        scales.at[i] = PICK_REAL(-1, 1) * exp2(PICK_REAL(-126, random_uniform(-140, 120)));
    ht_tensor codes = dense_result(random_fp8_type(), shape);
    ht_tensor out = ht_scaled(codes, dense_input(HT_F32, scales));
    ht_quantize_options options = ht_quantize_defaults();
    options.given_scales = true;
    RUN(ht_quantize(target, &out, &x, &options), &out);

    array quotients = values_of(&x);
    for (int64_t i = 0; i < quotients.count; i++)
        quotients.at[i] = (float)quotients.at[i] / (float)scales.at[i / last_of(shape)];
    ht_tensor divided = dense_input(HT_F32, quotients), expected = dense_result(codes.dtype, shape);
    MUST(ht_cast(target, &expected, &divided, NULL));
    assert_same_bits(&codes, &expected);
}

static void given_scales(void)
{
    extents shape = random_shape((int)random_between(0, 4), 4000);
    ht_quantize_options options = ht_quantize_defaults();
    options.rounding = random_rounding();
    options.given_scales = true;
    ht_tensor x = random_input("x", random_type(), values_to_quantize(shape));
    ht_tensor out = random_result("codes", random_type(), shape);
    add_random_scales(&out);
    note_tensor("out", &out);
    RUN(ht_quantize(target, &out, &x, &options), &out);
    check_codes(&out, values_of(&x), options.rounding, false);
}

static void given_scales_for_int8(void)
{
    extents shape = random_shape((int)random_between(0, 4), one_in(20) ? 200000 : 4000);
    ht_quantize_options options = random_options(HT_I8);
    options.given_scales = true;
    array values =
        one_in(2) ? normal_array(shape, 30) : scaled_by(integer_array(shape, -99, 99), 0.25);
    ht_tensor x = random_input("x", random_type(), values);
    ht_tensor out = random_result("codes", HT_I8, shape);
    add_random_scales(&out);
    note_tensor("out", &out);
    RUN(ht_quantize(target, &out, &x, &options), &out);
    check_codes(&out, values_of(&x), options.rounding, false);

    values.at[random_between(0, values.count - 1)] = PICK_REAL(NAN, INFINITY, -INFINITY);
    x = strided_input("x", PICK(HT_F32, HT_F16, HT_BF16, HT_E5M2), values);
    ht_stream stream = {1, 2};
    options.rounding.stochastic = &stream;
    REFUSE(ht_quantize(target, &out, &x, &options), HT_BAD_VALUE, "ht_quantize", "NaN", "int8");
    assert_int_equal(stream.offset, 2);
}

static void int8_is_cast_with_its_scales(void)
{
    extents shape = random_shape((int)random_between(0, 4), one_in(20) ? 200000 : 4000);
    ht_cast_options options = ht_cast_defaults();
    options.rounding = random_rounding();
    ht_tensor x = strided_input("x", HT_I8, integer_array(shape, -128, 127));
    ht_tensor out = random_result("out", random_type(), shape);
    REFUSE(ht_cast(target, &out, &x, &options), HT_BAD_TYPE, "ht_cast", "int8", "scales");
    add_random_scales(&x);
    note_tensor("x", &x);
    RUN(ht_cast(target, &out, &x, &options), &out);
    array products = values_of(&x);
    for (int64_t i = 0; i < products.count; i++)
        products.at[i] = (float)products.at[i];
    assert_rounded(&out, products, zeros(shape), options.rounding);
}

static void int8_always_saturates(void)
{
    ht_tensor x = dense_input(HT_F32, VECTOR(1, 2));
    ht_tensor out = ht_scaled(dense_result(HT_I8, SHAPE(2)), dense_result(HT_F32, SHAPE(1)));
    ht_quantize_options options = ht_quantize_defaults();
    options.rounding.saturate = HT_SATURATE_OFF;
    REFUSE(ht_quantize(target, &out, &x, &options), HT_BAD_VALUE, "ht_quantize", "saturate");
}

/* Whatever their size and the codes' type, finite values come back finite and near. */
static void finite_values_come_back(void)
{
    ht_dtype type = HT_F32 + case_index;
    enum {
        ROWS = 200,
        COLUMNS = 35
    };
    array values = zeros(SHAPE(ROWS, COLUMNS));
    for (int row = 1; row < ROWS; row++)
        values.at[row * COLUMNS + row % COLUMNS] = exp2(random_uniform(-100, 127));
    values.at[COLUMNS + 1] = 1e-38;
    values.at[2 * COLUMNS + 2] = FLT_MAX;
    ht_tensor x = dense_input(HT_F32, values), back = dense_result(HT_F32, values.shape);
    ht_tensor scales = dense_result(HT_F32, SHAPE(ROWS, 1));
    ht_tensor out = ht_scaled(dense_result(type, values.shape), scales);
    RUN(ht_quantize(target, &out, &x, NULL), &out, &scales);
    RUN(ht_cast(target, &back, &out, NULL), &back);
    assert_close(&back, values_of(&x), spacing(type, 1) + 4 * F32_ROUNDOFF);
}

static void a_cache_grows_by_slices(void)
{
    int64_t heads = random_size(4), tokens = random_size(40), width = random_size(130);
    ht_tensor x = strided_input("x", random_type(), normal_array(SHAPE(heads, tokens, width), 3));
    ht_dtype type = random_fp8_type();
    ht_tensor scales[2], caches[2];
    for (int i = 0; i < 2; i++) {
        scales[i] = random_result("scales", HT_F32, SHAPE(heads, tokens, 1));
        caches[i] = ht_scaled(random_result("cache", type, shape_of(&x)), scales[i]);
    }
    MUST(ht_quantize(target, &caches[0], &x, NULL));
    for (int64_t begin = 0, end; begin < tokens; begin = end) {
        end = random_between(begin + 1, tokens);
        ht_tensor part = ht_slice(x, 1, begin, end), slots = ht_slice(caches[1], 1, begin, end);
        ht_tensor their_scales = ht_slice(scales[1], 1, begin, end);
        RUN(ht_quantize(target, &slots, &part, NULL), &slots, &their_scales);
    }
    assert_same_bits(&caches[1], &caches[0]);
    assert_same_bits(&scales[1], &scales[0]);
}

static void the_ipu_form_has_a_given_scale(void)
{
    ht_tensor x = dense_input(HT_F32, normal_array(SHAPE(100), 0.01));
    ht_tensor out = ht_from_ipu(dense_result(HT_E4M3FNUZ, SHAPE(100)), 0x80 | (-10 & 0x3F));
    REFUSE(ht_quantize(target, &out, &x, NULL), HT_BAD_VALUE, "ht_quantize", "scale");
    ht_quantize_options options = ht_quantize_defaults();
    options.given_scales = true;
    RUN(ht_quantize(target, &out, &x, &options), &out);
    out.scales = (ht_scales){0};
    assert_values(&out, scaled_by(values_of(&x), 1024));
}

static void refuses_scales_that_it_cannot_choose(void)
{
    ht_tensor x = dense_input(HT_F32, normal_array(SHAPE(8, 8), 1));
    ht_tensor codes = dense_result(HT_E4M3FN, SHAPE(8, 8));
    REFUSE(ht_quantize(target, &codes, &x, NULL), HT_BAD_VALUE, "ht_quantize", "out", "scale");

    ht_tensor blocks = ht_block_scaled(codes, dense_result(HT_F32, SHAPE(2, 2)), 4, 4);
    ht_tensor single = ht_scaled(codes, dense_result(HT_F32, SHAPE(1)));
    const ht_tensor cut[] = {ht_slice(blocks, 0, 2, 8), ht_slice(blocks, 0, 0, 6),
                             ht_slice(single, 0, 0, 6)};
    ht_tensor part = ht_slice(x, 0, 0, 6);
    for (int i = 0; i < COUNT_OF(cut); i++)
        REFUSE(ht_quantize(target, &cut[i], &part, NULL), HT_BAD_VALUE, "ht_quantize", "scale");

    ht_tensor scales_in_x = ht_scaled(codes, ht_slice(x, 1, 0, 1));
    REFUSE(ht_quantize(target, &scales_in_x, &x, NULL), HT_BAD_VALUE, "ht_quantize", "x");
    ht_tensor scales_in_codes = ht_scaled(codes, ht_view2(codes.data, HT_F32, 8, 1));
    REFUSE(ht_quantize(target, &scales_in_codes, &x, NULL), HT_BAD_VALUE, "ht_quantize", "scale");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(chosen_scales, 500),
        RANDOM(chosen_scales_of_large_tensors, 6),
        RANDOM(a_flood_of_subnormals, 100),
        RANDOM(given_scales, 150),
        RANDOM(given_scales_for_int8, 100),
        RANDOM(int8_is_cast_with_its_scales, 200),
        ONCE(int8_always_saturates),
        EACH(finite_values_come_back, VALUE_TYPES),
        RANDOM(a_cache_grows_by_slices, 20),
        ONCE(the_ipu_form_has_a_given_scale),
        ONCE(refuses_scales_that_it_cannot_choose),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
