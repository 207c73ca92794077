/* Casts, packing and linear layers on weights of 4 to 8 bits. */
#include "support/hooks.h"
#include "support/low_bit.h"
#include "support/products.h"
#include "support/support.h"

#include <string.h>

/* Each case has the next format. */
static low_bit_weights weights_of(int64_t rows, int64_t columns)
{
    const char *format = low_bit_formats[case_index % LOW_BIT_FORMATS];
    return random_low_bit(format, SHAPE(rows, columns_for(format, columns)));
}

static void casts_give_the_values(void)
{
    const char *format = low_bit_formats[case_index % LOW_BIT_FORMATS];
    extents shape = SHAPE(random_size(40), columns_for(format, random_size(2500)));
    low_bit_weights w = random_low_bit(format, one_in(3) ? joined(SHAPE(3), shape) : shape);
    ht_tensor out = random_result("out", one_in(2) ? HT_F32 : random_type(), w.values.shape);
    ht_cast_options options = ht_cast_defaults();
    options.rounding = random_rounding();
    RUN(ht_cast_quantized(target, &out, &w.w, &options), &out);
    assert_rounded(&out, w.values, zeros(w.values.shape), options.rounding);
}

static ht_linear_options options_for(const epilogue *e)
{
    ht_linear_options options = ht_linear_defaults();
    options.math = random_math();
    options.activation = e->activation;
    options.rounding = e->rounding;
    options.add = e->add;
    return options;
}

static void any_layer_is_right_on_any_route(void)
{
    const char *const routes[] = {NULL, "int8", "gemm bf16", "gemm f32", "gemm int16"};
    int64_t rows = random_size(70), columns = random_size(200);
    low_bit_weights w = weights_of(columns, random_size(1400));
    ht_tensor x =
        random_input("x", PICK(HT_BF16, random_type()), normal_array(SHAPE(rows, w.w.columns), 1));
    epilogue *e = random_epilogue(random_type(), SHAPE(rows, columns));
    ht_linear_options options = options_for(e);
    product p = reference_low_bit_product(values_of(&x), w.values, options.math);
    force_route(routes[case_index % COUNT_OF(routes)]);
    run_low_bit_linear(&e->out, &x, &w.w, e->bias, &options);
    assert_product(e, p);
}

/* With any strides and any kind of scales. */
static void int8_tensors_serve_as_weights(void)
{
    int64_t rows = random_size(40), columns = random_size(100), depth = random_size(700);
    array codes = integer_array(SHAPE(columns, depth), -128, 127);
    ht_tensor w = one_in(2) ? matrix_input(HT_I8, codes) : strided_input("w", HT_I8, codes);
    add_random_scales(&w);
    note_tensor("scaled w", &w);
    ht_tensor x = random_input("x", random_type(), normal_array(SHAPE(rows, depth), 0.01));
    epilogue *e = random_epilogue(random_type(), SHAPE(rows, columns));
    ht_linear_options options = options_for(e);
    product p = reference_low_bit_product(values_of(&x), values_of(&w), options.math);
    ht_packed *packed = NULL;
    if (one_in(2))
        RUN(ht_pack(target, &packed, &w, NULL), NULL);
    RUN(packed ? ht_linear_packed(target, &e->out, &x, packed, e->bias, &options)
               : ht_linear(target, &e->out, &x, &w, e->bias, &options),
        &e->out);
    ht_packed_destroy(packed);
    assert_product(e, p);
}

static void each_weight_comes_out_exactly(void)
{
    low_bit_weights w = weights_of(random_size(80), random_size(300));
    int64_t depth = w.w.columns, rows = PICK(1, 3, 40);
    array picks = zeros(SHAPE(rows, depth));
    for (int64_t i = 0; i < rows; i++)
        picks.at[i * depth + random_between(0, depth - 1)] = 1;
    ht_tensor x = dense_input(PICK(HT_F32, HT_BF16), picks);
    ht_tensor out = dense_result(HT_F32, SHAPE(rows, w.values.shape.n[0]));
    run_low_bit_linear(&out, &x, &w.w, NULL, NULL);
    assert_values(&out, reference_product(picks, w.values, 0).exact);
}

static void a_nan_scale_spoils_only_its_column(void)
{
    low_bit_weights w = random_low_bit(low_bit_formats[case_index % 5], SHAPE(40, 96));
    array scales = values_of(&w.w.scales);
    scales.at[7 * last_of(scales.shape)] = NAN;
    set_values(&w.w.scales, scales);
    ht_tensor x = dense_input(PICK(HT_F16, HT_BF16), integer_array(SHAPE(PICK(1, 30), 96), -3, 3));
    ht_tensor out = dense_result(HT_F32, SHAPE(x.shape[0], 40));
    run_low_bit_linear(&out, &x, &w.w, NULL, NULL);
    product p = reference_product(values_of(&x), low_bit_values(&w.w), 0);
    assert_true(isnan(p.exact.at[7]));
    assert_rounded(&out, p.exact, p.slack, NEAREST);
}

static int64_t bytes_in(const ht_tensor *tensor)
{
    return tensor->data ? count_of(shape_of(tensor)) * (int64_t)ht_dtype_size(tensor->dtype) : 0;
}

static void packing_keeps_the_width_and_needs_no_original(void)
{
    low_bit_weights w = weights_of(64, 2048);
    int64_t bytes = bytes_in(&w.w.codes) + bytes_in(&w.w.scales) + bytes_in(&w.w.zeros);
    ht_packed *packed;
    MUST(ht_pack_quantized(target, &packed, &w.w, NULL));
    assert_in_range(ht_packed_bytes(packed), bytes, bytes + bytes / 50 + 2048);

    ht_tensor *parts[] = {&w.w.codes, &w.w.scales, &w.w.zeros, &w.w.tensor_scale};
    for (int i = 0; i < COUNT_OF(parts); i++)
        if (parts[i]->data)
            set_values(parts[i], filled(shape_of(parts[i]), 1));
    ht_tensor x = dense_input(HT_BF16, normal_array(SHAPE(1, 2048), 1));
    ht_tensor out = dense_result(HT_F32, SHAPE(1, 64));
    RUN(ht_linear_packed(target, &out, &x, packed, NULL, NULL), &out);
    ht_packed_destroy(packed);
    product p = reference_product(values_of(&x), w.values, 0);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
}

static void packed_codes_come_back(void)
{
    const char *format = low_bit_formats[case_index % LOW_BIT_FORMATS];
    extents shape = SHAPE(random_size(40), columns_for(format, random_size(1200)));
    ht_quantized w = random_low_bit(format, one_in(2) ? joined(SHAPE(3), shape) : shape).w;
    if (strcmp(format, "int4") == 0 || strcmp(format, "uint8") == 0) /* whose rows may be padded */
        w.codes = ht_slice(w.codes, -1, 0, format[0] == 'i' ? (w.columns + 1) / 2 : w.columns);
    ht_packed *packed;
    MUST(ht_pack_quantized(target, &packed, &w, NULL));
    ht_tensor codes = dense_result(w.codes.dtype, shape_of(&w.codes));
    ht_tensor fewer = ht_slice(codes, -2, 1, codes.shape[codes.rank - 2]), floats = codes;
    floats.dtype = HT_E5M2;
    REFUSE(ht_unpack_codes(&fewer, packed), HT_BAD_VALUE, "codes", "shape");
    REFUSE(ht_unpack_codes(&floats, packed), HT_BAD_TYPE, "codes");
    REFUSE(ht_unpack_codes(&codes, NULL), HT_BAD_VALUE, "w is NULL");
    RUN(ht_unpack_codes(&codes, packed), &codes);
    ht_packed_destroy(packed);
    assert_memory_equal(values_of(&codes).at, values_of(&w.codes).at,
                        (size_t)count_of(shape_of(&codes)) * sizeof(double));
}

static void any_call_may_run_out_of_memory(void)
{
    low_bit_weights w = weights_of(random_size(80), random_size(200));
    ht_tensor x = dense_input(HT_BF16, integer_array(SHAPE(PICK(1, 30), w.w.columns), -3, 3));
    ht_tensor out = dense_result(HT_F32, SHAPE(x.shape[0], w.values.shape.n[0]));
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
    product p = reference_product(values_of(&x), w.values, 0);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
    ht_packed_destroy(packed);
    ht_context_destroy(context);
    assert_settled(&book);
}

static void empty_weights_give_zeros(void)
{
    int64_t rows = case_index < LOW_BIT_FORMATS ? 5 : 0;
    low_bit_weights w = weights_of(rows, rows ? 0 : 96);
    ht_tensor x = dense_input(HT_BF16, zeros(SHAPE(2, w.w.columns)));
    ht_tensor out = dense_result(HT_F32, SHAPE(2, rows)),
              none = dense_result(HT_F32, w.values.shape);
    run_low_bit_linear(&out, &x, &w.w, NULL, NULL);
    assert_values(&out, zeros(shape_of(&out)));
    RUN(ht_cast_quantized(target, &none, &w.w, NULL), NULL);
}

/* By each call. */
static void check_refused(const ht_quantized *w, ht_status status, const char *words)
{
    ht_tensor x = dense_input(HT_F32, zeros(SHAPE(1, 64))), out = dense_result(HT_F32, SHAPE(1, 4));
    ht_tensor values = dense_result(HT_F32, SHAPE(4, 64));
    ht_packed *packed = NULL;
    REFUSE(ht_linear_quantized(target, &out, &x, w, NULL, NULL), status, "ht_linear_quantized",
           words);
    REFUSE(ht_validate_quantized(w), status, "ht_validate_quantized", words);
    REFUSE(ht_cast_quantized(target, &values, w, NULL), status, "ht_cast_quantized", words);
    REFUSE(ht_pack_quantized(target, &packed, w, NULL), status, "ht_pack_quantized", words);
    assert_null(packed);
}

static ht_quantized plain_int4(void)
{
    return (ht_quantized){"int4", 64, dense_input(HT_U8, zeros(SHAPE(4, 32))), 32,
                          .scales = dense_input(HT_F16, filled(SHAPE(4, 2), 1))};
}

static void bad_codes_are_refused(void)
{
    const ht_quantized good = plain_int4();
    ht_quantized w = good;
    check_refused(NULL, HT_BAD_VALUE, "w is NULL");
    w.format = "mxfp5";
    check_refused(&w, HT_BAD_VALUE, "w's format is \"mxfp5\", but must be one of: int8, uint8,");
    w.format = NULL;
    check_refused(&w, HT_BAD_VALUE, "format");
    w.format = "Q4_K";
    check_refused(&w, HT_BAD_VALUE,
                  "columns are 64, which is no whole number of Q4_K's blocks of 256");
    w.format = "Q4_0";
    check_refused(&w, HT_BAD_VALUE, "32 bytes in a row, but 64 columns of Q4_0 take 36");
    w.format = "int8";
    check_refused(&w, HT_BAD_TYPE, "w's codes");
    w = good, w.columns = -64;
    check_refused(&w, HT_BAD_VALUE, "columns are -64");
    w.columns = INT64_MAX;
    check_refused(&w, HT_BAD_VALUE, "columns are 9223372036854775807");
    w = good, w.codes.rank = 1;
    check_refused(&w, HT_BAD_VALUE, "must be [N, bytes] or [E, N, bytes]");
    w = good, w.codes.strides[0] = 1, w.codes.strides[1] = 4;
    check_refused(&w, HT_BAD_VALUE, "a row's bytes must lie side by side");
    w = good, w.codes.data = NULL;
    check_refused(&w, HT_BAD_VALUE, "data is NULL");
}

static void bad_scales_are_refused(void)
{
    const ht_quantized good = plain_int4();
    ht_quantized w = good;
    w.group = 24;
    check_refused(&w, HT_BAD_VALUE, "group is 24, but must be a multiple of 16, or all 64 columns");
    w.group = 0;
    check_refused(&w, HT_BAD_VALUE, "group is 0");
    w.group = 64;
    check_refused(&w, HT_BAD_VALUE, "scales has shape [4, 2] but must have [4, 1]");
    w.format = "mxfp4";
    check_refused(&w, HT_BAD_VALUE, "group is 64, but mxfp4 has groups of 32");
    w.group = 0, w.zeros = dense_input(HT_U8, zeros(SHAPE(4, 2)));
    check_refused(&w, HT_BAD_VALUE, "zeros cannot be given for mxfp4");
    w = good, w.zeros = good.scales;
    check_refused(&w, HT_BAD_TYPE, "w's zeros");
    w = good, w.tensor_scale = dense_input(HT_F32, VECTOR(1));
    check_refused(&w, HT_BAD_VALUE, "tensor_scale cannot be given for int4");
    w = good, w.scales = (ht_tensor){0};
    check_refused(&w, HT_BAD_VALUE, "scales must be given for int4");
    w = good, w.scales.dtype = HT_I32;
    check_refused(&w, HT_BAD_TYPE, "w's scales");
    w = random_low_bit("nvfp4", SHAPE(4, 64)).w, w.tensor_scale = (ht_tensor){0};
    check_refused(&w, HT_BAD_VALUE, "tensor_scale must be given for nvfp4");
    w = random_low_bit("Q8_0", SHAPE(4, 64)).w, w.scales = good.scales;
    check_refused(&w, HT_BAD_VALUE, "scales cannot be given for Q8_0");
}

static void other_bad_arguments_are_refused(void)
{
    const ht_quantized w = plain_int4();
    ht_tensor x = dense_input(HT_F32, zeros(SHAPE(1, 64))), short_x = ht_slice(x, 1, 0, 32);
    ht_tensor out = dense_result(HT_E5M2, SHAPE(1, 4)),
              bare = dense_input(HT_I8, zeros(SHAPE(4, 64)));
    REFUSE(ht_linear_quantized(target, &out, &short_x, &w, NULL, NULL), HT_BAD_VALUE,
           "x has 32 columns but w has 64");
    REFUSE(ht_linear_quantized(target, &out, &x, &w, NULL, &(ht_linear_options){0}), HT_BAD_VALUE,
           "options");
    REFUSE(ht_linear(target, &out, &x, &bare, NULL, NULL), HT_BAD_TYPE,
           "int8, and so must have scales");
    REFUSE(ht_cast_quantized(target, &out, &w, NULL), HT_BAD_VALUE, "must have [4, 64]");
    REFUSE(ht_pack_quantized(target, NULL, &w, NULL), HT_BAD_VALUE, "packed");
    out.data = w.codes.data;
    REFUSE(ht_linear_quantized(target, &out, &x, &w, NULL, NULL), HT_BAD_VALUE, "out", "overlap");
    out.data = w.scales.data;
    REFUSE(ht_linear_quantized(target, &out, &x, &w, NULL, NULL), HT_BAD_VALUE, "out", "overlap");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(casts_give_the_values, 120),
        RANDOM(any_layer_is_right_on_any_route, 240),
        RANDOM(int8_tensors_serve_as_weights, 100),
        RANDOM(each_weight_comes_out_exactly, 60),
        RANDOM(a_nan_scale_spoils_only_its_column, 20),
        RANDOM(packing_keeps_the_width_and_needs_no_original, LOW_BIT_FORMATS),
        RANDOM(packed_codes_come_back, 60),
        RANDOM(any_call_may_run_out_of_memory, LOW_BIT_FORMATS),
        EACH(empty_weights_give_zeros, 2 * LOW_BIT_FORMATS),
        ONCE(bad_codes_are_refused),
        ONCE(bad_scales_are_refused),
        ONCE(other_bad_arguments_are_refused),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
