/* ht_quantize_weights. */
#include "support/low_bit.h"
#include "support/support.h"

static bool is(const ht_quantized *w, const char *format)
{
    return strcmp(w->format, format) == 0;
}

static bool is_fp4(const ht_quantized *w)
{
    return is(w, "mxfp4") || is(w, "nvfp4");
}

static int64_t group_of(const ht_quantized *w)
{
    return is(w, "mxfp4") ? 32 : is(w, "nvfp4") ? 16 : w->group;
}

static int top_code(const ht_quantized *w)
{
    return is(w, "int4") ? 15 : 255;
}

/* Each case has the next format. */
static const char *this_format(void)
{
    return low_bit_formats[case_index % WRITTEN_FORMATS];
}

static extents random_weight_shape(void)
{
    extents shape = SHAPE(random_size(40), columns_for(this_format(), random_size(1300)));
    return one_in(4) ? joined(SHAPE(random_size(3)), shape) : shape;
}

static void quantize(const ht_quantized *out, const ht_tensor *w, bool given_scales)
{
    ht_quantize_weights_options options = ht_quantize_weights_defaults();
    options.given_scales = given_scales;
    const ht_tensor *parts[5];
    list_parts(out, parts);
    parts[1] = given_scales ? NULL : parts[1];
    remember_memory();
    MUST(ht_quantize_weights(target, out, w, &options));
    assert_wrote_only(parts);
}

/* From the nearest value of a group. `zero` counts from the least code. */
static double distance_to_grid(const ht_quantized *w, double x, double scale, double zero)
{
    static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    if (!is_fp4(w))
        return fabs(x - (fmin(fmax(round(x / scale) + zero, 0), top_code(w)) - zero) * scale);
    double least = INFINITY;
    for (int i = 0; i < COUNT_OF(sizes); i++)
        least = fmin(least, fabs(fabs(x) - sizes[i] * fabs(scale)));
    return least;
}

/* One for each row. */
static array tensor_scales_of(const ht_quantized *w)
{
    extents rows = shape_of(&w->codes);
    rows.rank--;
    return values_or(is(w, "nvfp4") ? &w->tensor_scale : NULL, rows, 1);
}

static void assert_nearest_codes(const ht_quantized *out, array exact)
{
    array got = low_bit_values(out), scales = values_of(&out->scales);
    array factors = tensor_scales_of(out);
    double least_code = is(out, "int8") ? -128 : 0;
    array zero = values_or(out->zeros.rank ? &out->zeros : NULL, scales.shape,
                           least_code + (top_code(out) + 1) / 2.0);
    for (int64_t i = 0; i < exact.count; i++) {
        int64_t row = i / out->columns;
        int64_t at = row * last_of(scales.shape) + i % out->columns / group_of(out);
        double x = exact.at[i], scale = scales.at[at] * factors.at[row];
        double least = distance_to_grid(out, x, scale, zero.at[at] - least_code);
        if (!(fabs(got.at[i] - x) <= least + 8 * F32_ROUNDOFF * (fabs(x) + least) + 0x1p-149))
            fail_case("weight %" PRId64 " is %g for %g, under a scale of %g", i, got.at[i], x,
                      scale);
    }
}

/* Plain, or with outliers, or all on one side of zero; some groups are zero. */
static array any_weights(extents shape, double size)
{
    array weights = normal_array(shape, size);
    double shift = PICK_REAL(0, 0, 5, -5) * size;
    int64_t run = random_size(200), rarity = PICK(30, 3000);
    for (int64_t i = 0; i < weights.count; i++)
        weights.at[i] = i / run % 7 == 3 ? 0 : weights.at[i] * (i % rarity ? 1 : 20) + shift;
    return weights;
}

static void each_weight_gets_the_nearest_code(void)
{
    extents shape = random_weight_shape();
    ht_quantized out = random_low_bit_result(this_format(), shape);
    ht_tensor w = random_input("w", random_type(), any_weights(shape, PICK_REAL(1, 0.02)));
    quantize(&out, &w, false);
    assert_nearest_codes(&out, values_of(&w));
}

static void given_scales_are_kept(void)
{
    extents shape = random_weight_shape();
    ht_quantized out = random_low_bit(this_format(), shape).w;
    ht_tensor w = random_input("w", random_type(), any_weights(shape, 0.2));
    quantize(&out, &w, true);
    assert_nearest_codes(&out, values_of(&w));
}

static double squared_error(const ht_quantized *w, const double *x, int64_t count, double scale,
                            double zero)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += pow(distance_to_grid(w, x[i], scale, zero), 2);
    return sum;
}

/* Of a group under the scale that just covers it. */
static double plain_error(const ht_quantized *w, const double *x, int64_t count, double factor)
{
    double low = 0, high = 0, top = top_code(w);
    for (int64_t i = 0; i < count; i++)
        low = fmin(low, x[i]), high = fmax(high, x[i]);
    double peak = fmax(high, -low) / factor;
    double scale = is_fp4(w) ? peak / 6 : w->zeros.rank ? (high - low) / top : peak / (top / 2);
    scale = is(w, "mxfp4") ? exp2(ceil(log2(scale))) : round_up(w->scales.dtype, scale);
    double zero = w->zeros.rank ? round(-low / scale) : (top + 1) / 2;
    return squared_error(w, x, count, scale * factor, zero);
}

/* At any size that the scales can follow. */
static void the_search_beats_plain_scales(void)
{
    extents shape = SHAPE(2, 20, 768);
    ht_quantized out = random_low_bit_result(this_format(), shape);
    double size = out.scales.dtype == HT_F16 ? PICK_REAL(0.02, 1e4) : PICK_REAL(1, 1e-30, 1e37);
    note("size %g; ", size);
    ht_tensor w = dense_input(HT_F32, normal_array(shape, size));
    quantize(&out, &w, false);
    array exact = values_of(&w), factors = tensor_scales_of(&out);
    double plain = 0;
    for (int64_t row = 0; row < factors.count; row++)
        for (int64_t at = 0, group = group_of(&out); at < out.columns; at += group)
            plain +=
                plain_error(&out, exact.at + row * out.columns + at,
                            at + group < out.columns ? group : out.columns - at, factors.at[row]);
    double error = pow(distance(low_bit_values(&out).at, exact.at, exact.count), 2);
    /* With 8 bits, clipping a long group gains nothing. */
    if (!(error < (is_fp4(&out) || is(&out, "int4") || out.group <= 128 ? 0.98 : 1) * plain))
        fail_case("the squared error is %g times that of plain scales", error / plain);
}

/* In each group they reach the ends of the codes, as those of most quantizers do. */
static void weights_that_fit_are_held_exactly(void)
{
    extents shape = SHAPE(19, 1536);
    ht_quantized out = random_low_bit_result(this_format(), shape);
    array exact = zeros(shape);
    double scale = 1, low = 0, top = top_code(&out);
    for (int64_t i = 0; i < exact.count; i++) {
        int64_t place = i % out.columns % group_of(&out);
        if (place == 0) {
            scale = ldexp(is(&out, "mxfp4") ? 1 : PICK_REAL(1, -1.125, 1.75),
                          (int)random_between(-6, 0));
            low = out.zeros.rank ? (double)random_between(-(int64_t)top, 0) : -(top + 1) / 2;
        }
        double integer =
            low + (place < 2 ? (double)place * top : (double)random_between(0, (int64_t)top));
        double e2m1 = place == 0 ? 6 : PICK_REAL(0, 0.5, -1, 1.5, 2, -3, 4, -6);
        exact.at[i] = scale * (is_fp4(&out) ? e2m1 : integer);
    }
    ht_tensor w = dense_input(HT_F32, exact);
    quantize(&out, &w, false);
    assert_values(&w, low_bit_values(&out));
}

static void extreme_weights_stay_finite(void)
{
    extents shape = SHAPE(9, 96);
    ht_quantized out = random_low_bit_result(this_format(), shape);
    double most = out.scales.dtype == HT_F16 ? 65504 * floor(top_code(&out) / 2.0) : 0x1p126;
    array exact = zeros(shape);
    for (int64_t i = 96; i < exact.count; i++)
        exact.at[i] = i < 300 ? PICK_REAL(1e-45, -1e-39, 0) : PICK_REAL(most, -most, 1e-40, 1);
    ht_tensor w = dense_input(HT_F32, exact);
    quantize(&out, &w, false);
    array got = low_bit_values(&out);
    assert_rounded(&w, got, filled(shape, most / 6), NEAREST);
    assert_true(norm(got.at, 96) == 0);
}

static void padding_is_zero(void)
{
    ht_quantized out = {"int4", 3, dense_result(HT_U8, SHAPE(1, 4)), 16,
                        .scales = dense_result(HT_F32, SHAPE(1, 1))};
    ht_tensor w = dense_input(HT_F32, reshaped(VECTOR(-8, 7, 1), SHAPE(1, 3)));
    quantize(&out, &w, false);
    assert_memory_equal(out.codes.data, "\xF0\x09\0\0", 4);
}

static void weights_that_cannot_be_held_are_refused(void)
{
    extents shape = random_weight_shape();
    ht_quantized out = random_low_bit_result(this_format(), shape);
    array weights = normal_array(shape, 1);
    double odd = PICK_REAL(NAN, INFINITY, -INFINITY, out.scales.dtype == HT_F16 ? -1e7 : -3e38);
    weights.at[PICK(0, weights.count - 1, random_between(0, weights.count - 1))] = odd;
    ht_tensor w = strided_input("w", PICK(HT_F32, HT_BF16), weights);
    REFUSE(ht_quantize_weights(target, &out, &w, NULL), HT_BAD_VALUE, "ht_quantize_weights",
           isfinite(odd) ? "the most is" : "NaN or infinity");
}

static void bad_arguments_are_refused(void)
{
    const ht_quantized good = {"nvfp4", 32, dense_result(HT_U8, SHAPE(4, 16)),
                               .scales = dense_result(HT_E4M3FN, SHAPE(4, 2)),
                               .tensor_scale = dense_result(HT_F32, SHAPE(1))};
    const ht_tensor w = dense_input(HT_F32, zeros(SHAPE(4, 32))), fewer = ht_slice(w, 0, 0, 3);
    REFUSE(ht_quantize_weights(target, NULL, &w, NULL), HT_BAD_VALUE, "out is NULL");
    REFUSE(ht_quantize_weights(target, &good, NULL, NULL), HT_BAD_VALUE, "w is NULL");
    REFUSE(ht_quantize_weights(target, &good, &fewer, NULL), HT_BAD_VALUE, "must have [4, 32]");
    REFUSE(ht_quantize_weights(target, &good, &w, &(ht_quantize_weights_options){0}), HT_BAD_VALUE,
           "options");
    ht_quantized out = random_low_bit("Q4_0", SHAPE(4, 32)).w;
    REFUSE(ht_quantize_weights(target, &out, &w, NULL), HT_BAD_VALUE, "Q4_0", "only read");
    out = good, out.scales.dtype = HT_E8M0;
    REFUSE(ht_quantize_weights(target, &out, &w, NULL), HT_BAD_TYPE, "out's scales", "e4m3fn");
    out = good, out.tensor_scale = dense_result(HT_F32, SHAPE(4));
    REFUSE(ht_quantize_weights(target, &out, &w, NULL), HT_BAD_VALUE, "one element, or be [E, 1]");
    out = good, out.scales.strides[0] = 0;
    REFUSE(ht_quantize_weights(target, &out, &w, NULL), HT_BAD_VALUE, "scales", "overlap|share");
    out = good, out.tensor_scale.data = out.codes.data;
    REFUSE(ht_quantize_weights(target, &out, &w, NULL), HT_BAD_VALUE, "codes", "tensor_scale");
    out = good, out.scales.data = w.data;
    REFUSE(ht_quantize_weights(target, &out, &w, NULL), HT_BAD_VALUE, "scales", "overlap");
    MUST(ht_validate_quantized(&good));
    quantize(&good, &w, false);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(each_weight_gets_the_nearest_code, 150),
        RANDOM(given_scales_are_kept, 60),
        RANDOM(the_search_beats_plain_scales, 30),
        RANDOM(weights_that_fit_are_held_exactly, 25),
        RANDOM(extreme_weights_stay_finite, 40),
        ONCE(padding_is_zero),
        RANDOM(weights_that_cannot_be_held_are_refused, 60),
        ONCE(bad_arguments_are_refused),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
