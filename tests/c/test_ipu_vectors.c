/* The IPU's conformance vectors, which tests/vectors/README.md describes. No result may be further
 * from `exact` than the IPU's, but for the last bits of f32. */
#include "support/support.h"

#include <glob.h>
#include <safetensors.h>

enum {
    SOFTMAX_FILES = 22,
    MERGE_FILES = 10,
    REDUCE_FILES = 11,
    SCALED_ADD_FILES = 25
};
enum {
    DECODE_FILES = 2,
    CONV_FILES = 13,
    CAST_FILES = 3
};

static safetensors *file;

/* Opens this case's file. Cases past the last file go round again, in the panel layout. */
static ht_layout open_case(const char *kind, int files)
{
    char pattern[4096];
    snprintf(pattern, sizeof pattern, "%s/%s_*.safetensors", VECTORS, kind);
    glob_t found;
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    assert_int_equal(found.gl_pathc, files);
    note("%s; ", found.gl_pathv[case_index % files]);
    safetensors_close(file);
    file = safetensors_open(found.gl_pathv[case_index % files]);
    globfree(&found);
    if (!file)
        fail_case("%s", safetensors_error());
    return case_index < files ? HT_ROWS : HT_PANELS;
}

static const char *text(const char *key)
{
    const char *value = safetensors_metadata(file, key);
    if (!value)
        fail_case("the file has no %s", key);
    return value;
}

static double number(const char *key)
{
    return strtod(text(key), NULL);
}

static ht_rounding overflow_mode(void)
{
    bool saturates = strcmp(text("f16_overflow"), "saturate") == 0;
    return (ht_rounding){.saturate = saturates ? HT_SATURATE_ON : HT_SATURATE_AUTO};
}

static safetensors_entry entry_of(const char *name, extents *shape)
{
    safetensors_entry entry;
    if (!safetensors_find(file, name, &entry))
        fail_case("%s", safetensors_error());
    shape->rank = entry.rank;
    memcpy(shape->n, entry.shape, sizeof shape->n);
    return entry;
}

/* A copy in guarded memory. */
static ht_tensor tensor_as(const char *name, ht_dtype type)
{
    extents shape;
    safetensors_entry entry = entry_of(name, &shape);
    ht_tensor copy = dense_result(type, shape);
    memcpy(copy.data, entry.data, (size_t)(entry.elements * type_bytes(type)));
    return copy;
}

static ht_tensor tensor(const char *name)
{
    return tensor_as(name, safetensors_tensor(file, name).dtype);
}

static ht_tensor tensor_in(ht_layout layout, const char *name)
{
    char packed[64];
    snprintf(packed, sizeof packed, "%s_packed", name);
    return tensor(layout == HT_PANELS ? packed : name);
}

static array values(const char *name)
{
    extents shape;
    safetensors_entry entry = entry_of(name, &shape);
    if (strcmp(entry.type, "F64") == 0)
        return array_from(shape, entry.data);
    ht_tensor stored = tensor(name);
    return values_of(&stored);
}

/* `sizes` are the magnitudes whose last f32 bits may differ. */
static void assert_as_near(array got, const char *ipu_name, const char *exact_name, array sizes)
{
    array ipu = values(ipu_name), exact = values(exact_name);
    assert_int_equal(got.count, exact.count);
    for (int64_t i = 0; i < got.count; i++) {
        double last_bits = 8 * F32_ROUNDOFF * fabs(sizes.at[i]);
        if (!(fabs(got.at[i] - exact.at[i]) <= fabs(ipu.at[i] - exact.at[i]) + last_bits))
            fail_case("element %" PRId64 " of %s is %.9g: got %.9g, and the IPU %.9g", i,
                      exact_name, exact.at[i], got.at[i], ipu.at[i]);
    }
}

static void softmax(void)
{
    ht_softmax_block_options options = ht_softmax_block_defaults();
    options.layout = open_case("softmax", SOFTMAX_FILES);
    options.keys = (int64_t)number("keys");
    options.rounding = overflow_mode();
    ht_tensor scores = tensor_in(options.layout, "scores");
    ht_tensor weights = dense_result(HT_F16, shape_of(&scores));
    extents rows = SHAPE((int64_t)number("rows"));
    ht_tensor max = dense_result(HT_F32, rows), sum = dense_result(HT_F32, rows);
    RUN(ht_softmax_block(target, &weights, &max, &sum, &scores, (float)number("scale"), &options),
        &weights, &max, &sum);

    array got = as_rows(&weights, options.layout, (int64_t)number("block_columns"));
    /* A weight inherits the absolute error of its exponent. */
    array sizes = values("exact");
    for (int64_t i = 0; i < sizes.count; i++)
        sizes.at[i] *= sizes.at[i] > 0 ? 1 - log(sizes.at[i]) : 0;
    assert_as_near(got, "ipu_out", "exact", sizes);
    assert_as_near(values_of(&max), "ipu_max", "exact_max", values("exact_max"));
    assert_as_near(values_of(&sum), "ipu_sum", "exact_sum", values("exact_sum"));
}

static array row_peaks(array matrix)
{
    int64_t columns = last_of(matrix.shape);
    array peaks = zeros(SHAPE(matrix.count / columns, 1));
    for (int64_t i = 0; i < matrix.count; i++)
        peaks.at[i / columns] = fmax(peaks.at[i / columns], fabs(matrix.at[i]));
    return broadcast(peaks, matrix.shape);
}

static void merge(void)
{
    ht_merge_block_options options = ht_merge_block_defaults();
    options.layout = open_case("merge", MERGE_FILES);
    int64_t blocks = (int64_t)number("blocks"), rows = (int64_t)number("rows");
    ht_tensor acc = dense_result(HT_F32, SHAPE(rows, (int64_t)number("value_dim")));
    ht_tensor acc_max = dense_result(HT_F32, SHAPE(rows)),
              acc_sum = dense_result(HT_F32, SHAPE(rows));
    for (int64_t i = 0; i < blocks; i++) {
        ht_tensor block = ht_select(tensor_in(options.layout, "block_values"), 0, i);
        ht_tensor max = ht_select(tensor("block_max"), 0, i);
        ht_tensor sum = ht_select(tensor("block_sum"), 0, i);
        RUN(ht_merge_block(target, &acc, &acc_max, &acc_sum, &block, &max, &sum, i == 0,
                           i == blocks - 1, &options),
            &acc, &acc_max, &acc_sum);
        ht_tensor ipu_max = ht_select(tensor("ipu_step_max"), 0, i);
        ht_tensor ipu_sum = ht_select(tensor("ipu_step_sum"), 0, i);
        assert_values(&acc_max, values_of(&ipu_max));
        assert_close(&acc_sum, values_of(&ipu_sum), 16 * F32_ROUNDOFF);
    }
    assert_as_near(values_of(&acc), "ipu_out", "exact", scaled_by(row_peaks(values("exact")), 0.5));
}

static double largest_gap(array a, array b)
{
    double gap = 0;
    for (int64_t i = 0; i < a.count; i++)
        gap = fmax(gap, fabs(a.at[i] - b.at[i]));
    return gap;
}

/* The IPU's GELU errs by many ulps but now and then lands on the nearest value, where halftile
 * promises one ulp. So each element is held to that promise, and the file as a whole to the IPU. */
static void reduce_bias_gelu(void)
{
    ht_reduce_options options = ht_reduce_defaults();
    options.layout = open_case("reduce_bias_gelu", REDUCE_FILES);
    options.activation = HT_GELU_TANH;
    options.rounding = overflow_mode();
    size_t count = (size_t)number("remote_count") + 1;
    ht_tensor *partials = case_memory(count * sizeof *partials), bias = tensor("bias");
    partials[0] = tensor_in(options.layout, "local");
    for (size_t i = 1; i < count; i++)
        partials[i] = ht_select(tensor_in(options.layout, "remote"), 0, (int64_t)i - 1);
    ht_tensor out = dense_result(HT_F16, shape_of(partials));
    RUN(ht_reduce(target, &out, partials, count, &bias, &options), &out);

    array exact = values("exact"), ipu = values("ipu_out");
    array got = as_rows(&out, options.layout, last_of(exact.shape));
    for (int64_t i = 0; i < got.count; i++) {
        double clamped = fmin(exact.at[i], largest_value(HT_F16));
        if (!(fabs(got.at[i] - clamped) <= spacing(HT_F16, clamped)))
            fail_case("element %" PRId64 " is %.9g, not %.9g", i, got.at[i], exact.at[i]);
    }
    assert_true(largest_gap(got, exact) <= largest_gap(ipu, exact));
    assert_true(distance(got.at, exact.at, exact.count) <= distance(ipu.at, exact.at, exact.count));
}

static void scaled_add(void)
{
    open_case("scaled_add", SCALED_ADD_FILES);
    const char *op = text("op");
    double a = op[0] == 'a' ? number("a") : strstr(op, "minus_ax") ? 1 - number("a") : 1;
    double b = strstr(op, "minus_by") ? -number("b") : number("b");
    ht_tensor x = tensor("x"), y = tensor("y");
    array sizes = values_of(&x), addends = values_of(&y), lengths = values("lengths");
    for (int64_t i = 0; i < sizes.count; i++)
        sizes.at[i] = (fabs(a * sizes.at[i]) + fabs(b * addends.at[i])) / 2;

    ht_scaled_add_options options = ht_scaled_add_defaults();
    options.rounding = overflow_mode();
    for (int64_t i = 0, begin = 0; i < lengths.count; begin += (int64_t)lengths.at[i++]) {
        int64_t end = begin + (int64_t)lengths.at[i];
        ht_tensor x_piece = ht_slice(x, 0, begin, end), y_piece = ht_slice(y, 0, begin, end);
        RUN(ht_scaled_add(target, &x_piece, &y_piece, (float)a, (float)b, &options), &x_piece);
    }
    assert_as_near(values_of(&x), "ipu_out", "exact", sizes);
}

static void fp8_decode(void)
{
    open_case("fp8_decode", DECODE_FILES);
    ht_tensor codes = tensor_as("codes", HT_E4M3FNUZ), bytes = tensor_as("metadata_bytes", HT_BOOL);
    ht_tensor out = dense_result(HT_F32, SHAPE(bytes.shape[0], 256));
    for (int64_t i = 0; i < bytes.shape[0]; i++) {
        uint8_t metadata = ((const uint8_t *)bytes.data)[i], back;
        ht_tensor x = ht_from_ipu(codes, metadata), row = ht_select(out, 0, i);
        MUST(ht_cast(target, &row, &x, NULL));
        MUST(ht_to_ipu(&back, &x));
        assert_int_equal(back, metadata);
    }
    assert_values(&out, values("exact"));
}

static void conv_fp8(void)
{
    open_case("conv_fp8", CONV_FILES);
    ht_tensor x = ht_from_ipu(tensor_as("x", HT_E4M3FNUZ), (uint8_t)number("x_metadata_byte"));
    ht_tensor w = ht_from_ipu(tensor_as("w", HT_E4M3FNUZ), (uint8_t)number("w_metadata_byte"));
    /* From [KH, KW, C, O] to [O, KH, KW, C]. */
    w = ht_transpose(ht_transpose(ht_transpose(w, 2, 3), 1, 2), 0, 1);
    array exact = values("exact");
    bool accumulates = number("accumulate") != 0;
    ht_tensor out = accumulates ? tensor("partials") : dense_result(HT_F16, exact.shape);

    ht_conv2d_options options = ht_conv2d_defaults();
    options.geometry.stride[0] = (int64_t)number("stride_h");
    options.geometry.stride[1] = (int64_t)number("stride_w");
    options.rounding = overflow_mode();
    options.add = accumulates ? &out : NULL;
    RUN(ht_conv2d(target, &out, &x, &w, NULL, &options), &out);
    assert_as_near(values_of(&out), "ipu_out", "exact", row_peaks(exact));
}

static void cast_stochastic(void)
{
    enum {
        DRAWS = 2048
    };
    open_case("cast_stochastic", CAST_FILES);
    array below = values("below"), above = values("above"), chance = values("p_above");
    ht_tensor x = ht_view2(tensor("x").data, HT_F32, DRAWS, below.count);
    x.strides[0] = 0;
    ht_tensor out = dense_result(HT_F16, shape_of(&x));
    ht_cast_options options = ht_cast_defaults();
    options.rounding = overflow_mode();
    options.rounding.stochastic = &(ht_stream){.seed = random_bits()};
    MUST(ht_cast(target, &out, &x, &options));

    array got = values_of(&out);
    for (int64_t i = 0; i < below.count; i++) {
        double ups = 0, expected = DRAWS * chance.at[i];
        for (int64_t at = i; at < got.count; at += below.count) {
            assert_true(got.at[at] == below.at[i] || got.at[at] == above.at[i]);
            ups += got.at[at] != below.at[i];
        }
        /* Six deviations, and a few draws more for chances too small to be near normal. */
        double margin = 6 * sqrt(expected * (1 - chance.at[i])) + 5;
        if (above.at[i] != below.at[i] && fabs(ups - expected) > margin)
            fail_case("element %" PRId64 " rounded up %g times, not about %g", i, ups, expected);
    }
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(softmax, 2 * SOFTMAX_FILES),         EACH(merge, 2 * MERGE_FILES),
        EACH(reduce_bias_gelu, 2 * REDUCE_FILES), EACH(scaled_add, SCALED_ADD_FILES),
        EACH(fp8_decode, DECODE_FILES),           EACH(conv_fp8, CONV_FILES),
        EACH(cast_stochastic, CAST_FILES),
    };
    int status = run_on_every_target(tests, COUNT_OF(tests), argc, argv);
    safetensors_close(file);
    return status;
}
