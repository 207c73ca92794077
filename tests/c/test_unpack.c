/* Packed weights give their values back, and compact filters keep their width. */
#include "support/layers.h"
#include "support/low_bit.h"
#include "support/support.h"

static void check_rows(const ht_packed *packed, extents shape)
{
    int64_t last = shape.n[0] - 1, chosen[] = {last, 0, last / 2, last};
    ht_tensor rows = {chosen, HT_I64, 1, {COUNT_OF(chosen)}, .strides = {1}};
    ht_tensor all = dense_result(HT_F32, shape),
              some = dense_result(HT_F32, SHAPE(COUNT_OF(chosen), shape.n[1]));
    RUN(ht_unpack(target, &all, packed, NULL), &all);
    RUN(ht_unpack_rows(target, &some, packed, &rows, NULL), &some);
    for (int i = 0; i < COUNT_OF(chosen); i++) {
        ht_tensor got = ht_select(some, 0, i), expected = ht_select(all, 0, chosen[i]);
        assert_same_bits(&got, &expected);
    }
    chosen[1] = last + 1;
    REFUSE(ht_unpack_rows(target, &some, packed, &rows, NULL), HT_BAD_VALUE, "rows has", "at 1");
    REFUSE(ht_unpack_rows(target, &some, packed, NULL, NULL), HT_BAD_VALUE, "rows is NULL");
    rows = (ht_tensor){some.data, HT_I32, 1, {COUNT_OF(chosen)}, .strides = {1}};
    REFUSE(ht_unpack_rows(target, &some, packed, &rows, NULL), HT_BAD_VALUE, "out", "rows");
}

/* It destroys the weights. Only a scale's product is rounded. */
static void check_values(ht_packed *packed, array values, bool is_scaled)
{
    ht_tensor out = random_result("out", one_in(2) ? HT_F32 : random_type(), values.shape);
    ht_cast_options options = ht_cast_defaults();
    options.rounding = random_rounding();
    RUN(ht_unpack(target, &out, packed, &options), &out);
    if (values.shape.rank == 2 && values.count > 0)
        check_rows(packed, values.shape);
    ht_packed_destroy(packed);
    array slack = zeros(values.shape);
    for (int64_t i = 0; is_scaled && i < slack.count; i++)
        slack.at[i] = F32_ROUNDOFF * fabs(values.at[i]);
    assert_rounded(&out, values, slack, options.rounding);
}

static void check_tensor(extents shape, ht_pack_options options)
{
    ht_tensor w = random_input("w", random_type(), normal_array(shape, 1));
    array values = values_of(&w);
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, &options));
    set_values(&w, filled(shape, NAN));
    check_values(packed, values, w.scales.data);
}

static void matrices_and_experts(void)
{
    extents shape = SHAPE(random_size(140), random_size(400));
    ht_pack_options options = ht_pack_defaults();
    options.math = random_math();
    check_tensor(one_in(3) ? joined(SHAPE(random_size(3)), shape) : shape, options);
}

static void filters(void)
{
    ht_pack_options options = ht_pack_defaults();
    options.math = random_math();
    options.compact = math_error(options.math) > 0 || one_in(2);
    options.geometry.groups = PICK(1, 1, 3, 20);
    int64_t most = options.geometry.groups > 3 ? 3 : 70;
    check_tensor(SHAPE(options.geometry.groups * random_size(most), PICK(1, 3), PICK(1, 3, 4),
                       random_size(most)),
                 options);
}

static void low_bit_weights_of_each_format(void)
{
    const char *format = low_bit_formats[case_index % LOW_BIT_FORMATS];
    extents shape = SHAPE(random_size(80), columns_for(format, random_size(600)));
    low_bit_weights w = random_low_bit(format, one_in(2) ? joined(SHAPE(2), shape) : shape);
    ht_packed *packed;
    MUST(ht_pack_quantized(target, &packed, &w.w, NULL));
    check_values(packed, w.values, false);
}

static void compact_filters_keep_their_width_and_take_winograd(void)
{
    layer l = plain_layer(SHAPE(1, 8, 8, 48), 64, 3, 1, 1);
    ht_dtype type = (ht_dtype[]){HT_F32, HT_F16, HT_BF16, HT_E4M3FN}[case_index];
    ht_tensor x = dense_input(HT_F16, normal_array(l.x, 1)),
              w = dense_input(type, normal_array(l.w, 1));
    ht_pack_options pack_options = ht_pack_defaults();
    ht_conv2d_options options = options_for(&l);
    pack_options.compact = true;
    pack_options.math = options.math = HT_MATH_FAST;
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, &pack_options));
    assert_true(ht_packed_bytes(packed) < (size_t)count_of(l.w) * ht_dtype_size(type) + 2048);
    ht_tensor out = dense_result(HT_F32, place_layer(&l).out),
              unpacked = dense_result(HT_F32, shape_of(&out));
    force_route("winograd");
    RUN(ht_conv2d_packed(target, &out, &x, packed, NULL, &options), &out);
    assert_route("winograd");
    ht_packed_destroy(packed);
    RUN(ht_conv2d(target, &unpacked, &x, &w, NULL, &options), &unpacked);
    assert_same_bits(&out, &unpacked);
}

static void refusals(void)
{
    ht_tensor w = dense_input(HT_F16, normal_array(SHAPE(32, 1, 1, 32), 1));
    ht_tensor out = dense_result(HT_F32, shape_of(&w)), fewer = ht_slice(out, 0, 0, 31),
              integers = out;
    integers.dtype = HT_I32;
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, NULL));
    REFUSE(ht_unpack(target, &out, NULL, NULL), HT_BAD_VALUE, "w is NULL");
    REFUSE(ht_unpack(target, NULL, packed, NULL), HT_BAD_VALUE, "out is NULL");
    REFUSE(ht_unpack(target, &fewer, packed, NULL), HT_BAD_VALUE, "out", "shape");
    REFUSE(ht_unpack(target, &integers, packed, NULL), HT_BAD_TYPE, "out");
    size_t wide_bytes = ht_packed_bytes(packed);
    ht_packed_destroy(packed);

    ht_pack_options options = ht_pack_defaults();
    options.math = HT_MATH_FAST;
    MUST(ht_pack(target, &packed, &w, &options));
    if (ht_packed_bytes(packed) < wide_bytes)
        REFUSE(ht_unpack(target, &out, packed, NULL), HT_BAD_VALUE, "int16", "compact");
    ht_packed_destroy(packed);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(matrices_and_experts, 40),
        RANDOM(filters, 60),
        EACH(low_bit_weights_of_each_format, LOW_BIT_FORMATS),
        EACH(compact_filters_keep_their_width_and_take_winograd, 4),
        ONCE(refusals),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
