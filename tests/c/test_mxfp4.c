/* Linear layers whose weights are MXFP4. */
#include "support/hooks.h"
#include "support/products.h"
#include "support/support.h"

enum {
    GROUP = 32
};

typedef struct {
    ht_quantized w;
    array values;
} weights;

/* E2M1, from the OCP Microscaling specification. */
static double value_of(unsigned code)
{
    static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return code & 8 ? -sizes[code & 7] : sizes[code];
}

static weights random_weights(int64_t rows, int64_t groups, int least_exponent, int most_exponent)
{
    int64_t depth = groups * GROUP, row_bytes = depth / 2 + PICK(0, 0, 5);
    uint8_t *codes = (uint8_t *)guarded_memory((size_t)((rows - 1) * row_bytes + depth / 2), true);
    array scales = zeros(SHAPE(rows, groups)), values = zeros(SHAPE(rows, depth));
    if (one_in(5)) {
        codes += (rows - 1) * row_bytes;
        row_bytes = -row_bytes;
    }
    for (int64_t i = 0; i < scales.count; i++)
        scales.at[i] = ldexp(1, (int)random_between(least_exponent, most_exponent));
    bool any_type = least_exponent >= -14 && most_exponent <= 15;
    ht_tensor held = strided_input("scales", any_type ? random_scale_type() : HT_E8M0, scales);
    if (least_exponent < most_exponent && one_in(4))
        held.strides[one_in(2)] = 0;
    scales = values_of(&held);
    for (int64_t i = 0; i < values.count; i += 2) {
        uint8_t byte = codes[i / depth * row_bytes + i % depth / 2] = (uint8_t)random_bits();
        values.at[i] = value_of(byte & 15) * scales.at[i / GROUP];
        values.at[i + 1] = value_of(byte >> 4) * scales.at[i / GROUP];
    }
    return (weights){{"mxfp4", {rows, depth}, codes, row_bytes, held}, values};
}

static void run_linear(const ht_tensor *out, const ht_tensor *x, const ht_quantized *w,
                       const ht_tensor *bias, const ht_linear_options *options)
{
    if (one_in(2)) {
        RUN(ht_linear_quantized(target, out, x, w, bias, options), out);
        return;
    }
    ht_packed *packed;
    RUN(ht_pack_quantized(target, &packed, w, NULL), NULL);
    memset((void *)w->codes, 0x77, (size_t)w->shape[1] / 2);
    set_values(&w->scales, filled(shape_of(&w->scales), NAN));
    RUN(ht_linear_packed(target, out, x, packed, bias, options), out);
    ht_packed_destroy(packed);
}

static void any_layer_is_right_on_any_route(void)
{
    const char *const routes[] = {NULL, "gemv", "gemm f32", "gemm bf16", "gemm int16"};
    const char *route = routes[case_index % COUNT_OF(routes)];
    int64_t rows = random_size(70), columns = random_size(200);
    weights w = random_weights(columns, random_size(40), -7, -1);
    ht_tensor x =
        random_input("x", PICK(HT_BF16, random_type()), normal_array(SHAPE(rows, w.w.shape[1]), 1));
    epilogue *e = random_epilogue(random_type(), SHAPE(rows, columns));
    ht_linear_options options = ht_linear_defaults();
    options.math = random_math();
    options.activation = e->activation;
    options.rounding = e->rounding;
    options.add = e->add;
    product p = reference_product(values_of(&x), w.values,
                                  options.math == HT_MATH_FAST ? FAST_MATH_ERROR : 0);
    force_route(route);
    run_linear(&e->out, &x, &w.w, e->bias, &options);
    assert_product(e, p);
}

static void each_weight_comes_out_exactly(void)
{
    weights w = random_weights(random_size(80), random_size(5), -120, 120);
    int64_t depth = w.w.shape[1];
    array identity = zeros(SHAPE(depth, depth));
    for (int64_t i = 0; i < depth; i++)
        identity.at[i * depth + i] = 1;
    ht_tensor x = dense_input(PICK(HT_F32, HT_BF16), identity);
    ht_tensor out = dense_result(HT_F32, SHAPE(depth, w.w.shape[0]));
    force_route(case_index % 2 ? "gemv" : NULL);
    run_linear(&out, &x, &w.w, NULL, NULL);
    if (case_index % 2)
        assert_route("gemv");
    assert_values(&out, reference_product(identity, w.values, 0).exact);
}

static void a_nan_scale_spoils_only_its_column(void)
{
    weights w = random_weights(40, 3, 0, 0);
    array scales = values_of(&w.w.scales);
    scales.at[7 * 3 + 1] = w.values.at[7 * 3 * GROUP] = NAN;
    set_values(&w.w.scales, scales);
    ht_tensor x =
        dense_input(PICK(HT_F16, HT_BF16), integer_array(SHAPE(PICK(1, 30), 3 * GROUP), -3, 3));
    ht_tensor out = dense_result(HT_F32, SHAPE(x.shape[0], 40));
    run_linear(&out, &x, &w.w, NULL, NULL);
    assert_values(&out, reference_product(values_of(&x), w.values, 0).exact);
}

static void packing_keeps_the_width(void)
{
    int64_t groups = 1 << case_index, rows = 4096 / groups;
    weights w = random_weights(rows, groups, -100, 100);
    ht_packed *packed;
    MUST(ht_pack_quantized(target, &packed, &w.w, NULL));
    assert_in_range(ht_packed_bytes(packed), 4096 * 16, 4096 * 19);
    ht_packed_destroy(packed);
}

static void either_call_may_run_out_of_memory(void)
{
    weights w = random_weights(random_size(80), random_size(5), 0, 3);
    ht_tensor x = dense_input(HT_BF16, integer_array(SHAPE(PICK(1, 30), w.w.shape[1]), -3, 3));
    ht_tensor out = dense_result(HT_F32, SHAPE(x.shape[0], w.w.shape[0]));
    ledger book = {0};
    ht_context_options options = ht_context_defaults();
    options.threads = 1;
    options.allocator = booked_allocator(&book);
    ht_context *context = new_context(options);
    ht_packed *packed = NULL;
    book.failing_request = book.requests + 1;
    REFUSE(ht_pack_quantized(context, &packed, &w.w, NULL), HT_NO_RESOURCES, "memory");
    assert_null(packed);
    book.failing_request = book.requests + 1;
    REFUSE(ht_linear_quantized(context, &out, &x, &w.w, NULL, NULL), HT_NO_RESOURCES, "memory");
    MUST(ht_pack_quantized(context, &packed, &w.w, NULL));
    RUN(ht_linear_packed(context, &out, &x, packed, NULL, NULL), &out);
    assert_values(&out, reference_product(values_of(&x), w.values, 0).exact);
    ht_packed_destroy(packed);
    ht_context_destroy(context);
    assert_settled(&book);
}

static void empty_weights_give_zeros(void)
{
    int64_t rows = case_index % 2 ? 5 : 0, groups = rows ? 0 : 3;
    ht_quantized w = {
        "mxfp4", {rows, groups * GROUP}, .scales = ht_view2(NULL, HT_E8M0, rows, groups)};
    ht_tensor x = dense_input(HT_BF16, zeros(SHAPE(2, w.shape[1])));
    ht_tensor out = dense_result(HT_F32, SHAPE(2, rows));
    ht_packed *packed;
    MUST(ht_pack_quantized(target, &packed, &w, NULL));
    RUN(case_index < 2 ? ht_linear_quantized(target, &out, &x, &w, NULL, NULL)
                       : ht_linear_packed(target, &out, &x, packed, NULL, NULL),
        &out);
    ht_packed_destroy(packed);
    assert_values(&out, zeros(shape_of(&out)));
}

/* By both calls. */
static void check_refused(const ht_quantized *w, ht_status status, const char *words)
{
    ht_tensor x = dense_input(HT_F32, zeros(SHAPE(1, 64))), out = dense_result(HT_F32, SHAPE(1, 4));
    ht_packed *packed = NULL;
    REFUSE(ht_linear_quantized(target, &out, &x, w, NULL, NULL), status, "ht_linear_quantized",
           words);
    REFUSE(ht_pack_quantized(target, &packed, w, NULL), status, "ht_pack_quantized", words);
    assert_null(packed);
}

static void bad_weights_are_refused(void)
{
    const ht_quantized good = random_weights(4, 2, 0, 0).w;
    ht_quantized w = good;
    check_refused(NULL, HT_BAD_VALUE, "w is NULL");
    w.format = "mxfp5";
    check_refused(&w, HT_BAD_VALUE, "format is \"mxfp5\", but must be one of: \"mxfp4\"");
    w.format = NULL;
    check_refused(&w, HT_BAD_VALUE, "format");
    w = good, w.shape[1] = 48;
    check_refused(&w, HT_BAD_VALUE, "48 columns, which do not divide into mxfp4's groups of 32");
    w.shape[1] = 32;
    check_refused(&w, HT_BAD_VALUE, "scales has shape [4, 2] but must have [4, 1]");
    w.shape[1] = -64;
    check_refused(&w, HT_BAD_VALUE, "negative shape [4, -64]");
    w.shape[1] = INT64_MAX - 31;
    check_refused(&w, HT_BAD_VALUE, "overflows");
    w = good, w.shape[0] = INT64_MAX;
    check_refused(&w, HT_BAD_VALUE, "overflows");
    w = good, w.row_bytes = INT64_MIN;
    check_refused(&w, HT_BAD_VALUE, "overflows");
    w.row_bytes = 0;
    check_refused(&w, HT_BAD_VALUE, "row_bytes is 0, but a row's codes take 32");
    w = good, w.codes = NULL;
    check_refused(&w, HT_BAD_VALUE, "w has elements but its data is NULL");
    w = good, w.scales.data = NULL;
    check_refused(&w, HT_BAD_VALUE, "scales has elements but its data is NULL");
    w = good, w.scales.dtype = HT_I32;
    check_refused(&w, HT_BAD_TYPE, "scales");
}

static void other_bad_arguments_are_refused(void)
{
    const ht_quantized w = random_weights(4, 2, 0, 0).w;
    ht_tensor x = dense_input(HT_F32, zeros(SHAPE(1, 64))), short_x = ht_slice(x, 1, 0, 32);
    ht_tensor out = dense_result(HT_E5M2, SHAPE(1, 4));
    REFUSE(ht_linear_quantized(target, &out, &short_x, &w, NULL, NULL), HT_BAD_VALUE,
           "x has 32 columns but w has 64");
    REFUSE(ht_linear_quantized(target, &out, &x, &w, NULL, &(ht_linear_options){0}), HT_BAD_VALUE,
           "options");
    REFUSE(ht_pack_quantized(target, NULL, &w, NULL), HT_BAD_VALUE, "packed");
    out.data = (void *)w.codes;
    REFUSE(ht_linear_quantized(target, &out, &x, &w, NULL, NULL), HT_BAD_VALUE, "out", "overlap");
    out.data = w.scales.data;
    REFUSE(ht_linear_quantized(target, &out, &x, &w, NULL, NULL), HT_BAD_VALUE, "out", "overlap");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(any_layer_is_right_on_any_route, 200),
        RANDOM(each_weight_comes_out_exactly, 20),
        RANDOM(a_nan_scale_spoils_only_its_column, 8),
        EACH(packing_keeps_the_width, 8),
        RANDOM(either_call_may_run_out_of_memory, 8),
        EACH(empty_weights_give_zeros, 4),
        ONCE(bad_weights_are_refused),
        ONCE(other_bad_arguments_are_refused),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
