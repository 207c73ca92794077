/* ht_cast, rounding to nearest. */
#include "support/support.h"

static ht_tensor cast_on(ht_context *context, ht_dtype type, const ht_tensor *x,
                         ht_saturate saturate)
{
    ht_tensor out = dense_result(type, shape_of(x));
    ht_cast_options options = ht_cast_defaults();
    options.rounding.saturate = saturate;
    MUST(ht_cast(context, &out, x, &options));
    return out;
}

/* Compares codes, so the sign of zero counts. NaN may be any NaN, but the same on every target. */
static void check_cast(ht_dtype type, const ht_tensor *x, array values, ht_saturate saturate)
{
    ht_tensor out = cast_on(target, type, x, saturate);
    const char *codes = out.data;
    for (int64_t i = 0; i < values.count; i++) {
        double got = load_element(type, codes + i * type_bytes(type));
        double expected = round_to(type, values.at[i], saturate);
        if (encode(type, got) != encode(type, expected))
            fail_case("%s %a to %s with saturate %d gave %a, not %a", ht_dtype_name(x->dtype),
                      values.at[i], ht_dtype_name(type), saturate, got, expected);
    }
    ht_tensor same = cast_on(baseline, type, x, saturate);
    if (memcmp(out.data, same.data, (size_t)(values.count * type_bytes(type))) != 0)
        assert_same_bits(&out, &same);
}

static void check_each_saturation(ht_dtype type, const ht_tensor *x)
{
    array values = values_of(x);
    for (ht_saturate saturate = HT_SATURATE_AUTO; saturate <= HT_SATURATE_OFF; saturate++)
        check_cast(type, x, values, saturate);
}

static void every_code_to_every_type(void)
{
    ht_dtype from = HT_F16 + case_index / VALUE_TYPES, to = HT_F32 + case_index % VALUE_TYPES;
    size_t bytes = (size_t)type_bytes(from);
    uint32_t codes = 1u << 8 * bytes;
    ht_tensor x = dense_result(from, SHAPE(codes));
    for (uint32_t code = 0; code < codes; code++)
        memcpy((char *)x.data + code * bytes, &code, bytes);
    check_each_saturation(to, &x);
}

/* Long rows of one scale are looked up in tables, and short ones are not. */
static void every_fp8_code_through_scales(void)
{
    int64_t rows = PICK(1, 2, 40), columns = 256 * PICK(1, 9) + PICK(0, 37);
    int64_t height = PICK(1, 16, HT_WHOLE_AXIS);
    ht_tensor codes = dense_result(random_fp8_type(), SHAPE(rows, columns));
    for (int64_t i = 0; i < rows * columns; i++)
        ((uint8_t *)codes.data)[i] = (uint8_t)i;
    array scales = zeros(SHAPE(height == HT_WHOLE_AXIS ? 1 : (rows + height - 1) / height, 1));
    for (int64_t i = 0; i < scales.count; i++)
        scales.at[i] = PICK_REAL(1, -0.375, 0.375, 448, 0x1.8p-20, 0x1.8p-125, 0x1.8p90);
    ht_tensor x =
        ht_block_scaled(codes, dense_input(PICK(HT_F32, HT_BF16), scales), height, HT_WHOLE_AXIS);
    x = ht_slice(x, 0, random_between(0, rows - 1), rows);
    check_each_saturation(PICK(HT_F16, HT_BF16), &x);
}

/* The f32 values at, just below and just above the middle of each gap, the one past the largest
 * value included. Rounding twice goes wrong at the last two. */
static void f32_around_every_tie(void)
{
    ht_dtype type = HT_F16 + case_index;
    int64_t codes = encode(type, largest_value(type)) + 1;
    ht_tensor x = dense_result(HT_F32, SHAPE(codes, 3));
    float *values = x.data;
    for (int64_t code = 0; code < codes; code++) {
        double below = decode(type, (uint32_t)code);
        float tie = (float)((below + spacing(type, below) / 2) * PICK_REAL(-1, 1));
        values[3 * code] = nextafterf(tie, 0);
        values[3 * code + 1] = tie;
        values[3 * code + 2] = nextafterf(tie, tie * INFINITY);
    }
    check_each_saturation(type, &x);
}

static void f32_bit_patterns(void)
{
    /* Zeros, infinities, the ends of the range, and NaNs that truncation or a carry would lose. */
    const uint32_t special[] = {0,          1,          0x007FFFFF, 0x00800000, 0x7F7FFFFF,
                                0x7F800000, 0x7F800001, 0x7F800100, 0x7FC00000, 0x7FFFFFFF};
    enum {
        COUNT = 10007
    };
    ht_tensor x = dense_result(HT_F32, SHAPE(COUNT));
    uint32_t *bits = x.data;
    for (int i = 0; i < COUNT; i++) {
        bits[i] = (uint32_t)random_bits();
        if (one_in(8))
            bits[i] = (bits[i] & 0x80000000) | special[random_between(0, COUNT_OF(special) - 1)];
    }
    check_each_saturation(HT_F32 + case_index, &x);
}

/* Values worked out from the formats' definitions, which also check the reference. */
static void known_codes(void)
{
    const struct {
        double value;
        ht_dtype type;
        ht_saturate saturate;
        uint32_t code;
    } known[] = {
        {464, HT_E4M3FN, HT_SATURATE_AUTO, 0x7E},
        {465, HT_E4M3FN, HT_SATURATE_AUTO, 0x7E},
        {500, HT_E4M3FN, HT_SATURATE_AUTO, 0x7E},
        {464, HT_E4M3FN, HT_SATURATE_OFF, 0x7E},
        {-INFINITY, HT_E4M3FN, HT_SATURATE_ON, 0xFE},
        {1.0625 + 0x1p-20, HT_E4M3FN, HT_SATURATE_AUTO, 0x39},
        {3.0 / 512, HT_E4M3FN, HT_SATURATE_AUTO, 0x03},
        {-0.0, HT_E4M3FN, HT_SATURATE_AUTO, 0x80},
        {-1e-9, HT_E4M3FN, HT_SATURATE_AUTO, 0x80},
        {-0.0, HT_E4M3FNUZ, HT_SATURATE_AUTO, 0x00},
        {-1e-9, HT_E4M3FNUZ, HT_SATURATE_AUTO, 0x00},
        {-1e-9, HT_E5M2FNUZ, HT_SATURATE_AUTO, 0x00},
        {240, HT_E4M3FNUZ, HT_SATURATE_OFF, 0x7F},
        {248, HT_E4M3FNUZ, HT_SATURATE_OFF, 0x80},
        {INFINITY, HT_E5M2FNUZ, HT_SATURATE_AUTO, 0x80},
        {0x1p-17, HT_E5M2FNUZ, HT_SATURATE_AUTO, 0x01},
        {1e9, HT_E5M2, HT_SATURATE_AUTO, 0x7B},
        {INFINITY, HT_E5M2, HT_SATURATE_AUTO, 0x7C},
        {65519, HT_F16, HT_SATURATE_AUTO, 0x7BFF},
        {65520, HT_F16, HT_SATURATE_AUTO, 0x7C00},
        {65520, HT_F16, HT_SATURATE_ON, 0x7BFF},
        {0x1p-130, HT_BF16, HT_SATURATE_AUTO, 0x0008},
        {INFINITY, HT_F32, HT_SATURATE_ON, 0x7F7FFFFF},
    };
    for (int i = 0; i < COUNT_OF(known); i++) {
        ht_dtype type = known[i].type;
        assert_int_equal(encode(type, round_to(type, known[i].value, known[i].saturate)),
                         known[i].code);
        ht_tensor x = dense_input(HT_F32, filled(SHAPE(67), known[i].value));
        check_cast(type, &x, values_of(&x), known[i].saturate);
    }
}

static void check_cast_into(ht_tensor out, const ht_tensor *x)
{
    ht_cast_options options = ht_cast_defaults();
    options.rounding = random_rounding();
    RUN(ht_cast(target, &out, x, &options), &out);

    /* A scale may be applied in f32. */
    array exact = values_of(x), slack = zeros(exact.shape);
    for (int64_t i = 0; i < exact.count; i++)
        slack.at[i] = fabs(exact.at[i] - (float)exact.at[i]);
    assert_rounded(&out, exact, slack, options.rounding);
}

static void check_random_cast(extents shape)
{
    array values = normal_array(shape, PICK_REAL(1e-5, 0.01, 1, 1, 300, 5e4));
    ht_tensor x = random_input("x", random_type(), values);
    check_cast_into(random_result("out", random_type(), shape), &x);
}

static void random_tensors(void)
{
    check_random_cast(random_shape((int)random_between(0, HT_MAX_RANK), 3000));
}

static void large_tensors(void)
{
    int64_t rows = random_size(5000);
    check_random_cast(SHAPE(rows, 150000 / rows));
}

static void large_transposed_matrices(void)
{
    int64_t rows = random_between(16, 600) + PICK(0, 0, 2048), columns = 150000 / rows;
    rows = case_index ? rows : 2048; /* a pitch at which rows clash in the cache */
    ht_dtype type = PICK(random_fp8_type(), random_fp8_type(), random_type());
    ht_tensor x = ht_transpose(dense_input(type, normal_array(SHAPE(columns, rows), 1)), 0, 1);
    check_cast_into(dense_result(random_type(), shape_of(&x)), &x);
}

static void interleaved_channels(void)
{
    int64_t pixels = random_size(1200), channels = random_between(2, 5);
    ht_tensor x =
        ht_transpose(dense_input(random_type(), normal_array(SHAPE(pixels, channels), 1)), 0, 1);
    check_cast(random_type(), &x, values_of(&x), HT_SATURATE_AUTO);
}

/* Short sides have routes of their own, and so has each length of a row's tail. */
static void every_short_side(void)
{
    int64_t side = case_index % 70 + 1, other = random_size(one_in(4) ? 2000 : 140);
    extents shape = one_in(2) ? SHAPE(side, other) : SHAPE(other, side);
    ht_tensor x =
        matrix_input(one_in(3) ? random_fp8_type() : random_type(), normal_array(shape, 1));
    if (one_in(3))
        add_random_scales(&x);
    note_tensor("x", &x);
    check_cast_into(matrix_input(random_type(), filled(shape, NAN)), &x);
}

/* A scale that is zero or not finite makes one NaN on every target, and leaves others alone. */
static void nan_from_an_odd_scale(void)
{
    const uint32_t odd[] = {0, 0x80000000, 0x7F800000, 0xFF800000, 0xFFC12345, 0x7F801234};
    int64_t rows = random_between(2, 40), columns = random_size(200),
            row = random_between(0, rows - 1);
    ht_tensor codes = dense_input(PICK(HT_F32, HT_BF16, HT_E5M2), zeros(SHAPE(rows, columns)));
    memset(codes.data, 0xFF, (size_t)(rows * columns * type_bytes(codes.dtype)));
    ht_tensor scales = dense_input(HT_F32, filled(SHAPE(rows, 1), 2));
    uint32_t scale = ((uint32_t *)scales.data)[row] = odd[case_index % COUNT_OF(odd)];
    ht_tensor odd_row = ht_select(codes, 0, row);
    if (one_in(2))
        set_values(&odd_row, filled(SHAPE(columns), scale << 1 ? 0 : INFINITY));
    ht_tensor x = ht_scaled(codes, scales), out = cast_on(target, HT_F32, &x, HT_SATURATE_AUTO);
    const uint32_t *bits = out.data;
    for (int64_t i = 0; i < rows * columns; i++)
        assert_int_equal(bits[i] & 0xFFC00000, i / columns == row ? 0x7FC00000 : 0xFFC00000);
    assert_int_equal(bits[row * columns], 0x7FC00000);
    check_each_saturation(random_type(), &x);
}

static void every_short_length(void)
{
    check_random_cast(SHAPE(case_index));
}

static void in_place(void)
{
    array values = normal_array(random_shape(2, 3000), 1);
    for (int64_t i = 0; i < values.count; i += 7)
        values.at[i] = INFINITY;
    ht_tensor x = strided_input("x", random_type(), values);
    array before = values_of(&x);
    ht_cast_options options = ht_cast_defaults();
    options.rounding.saturate = HT_SATURATE_ON;
    RUN(ht_cast(target, &x, &x, &options), &x);
    assert_rounded(&x, before, zeros(before.shape), options.rounding);
}

static void every_e8m0_scale(void)
{
    ht_tensor scales = dense_result(HT_E8M0, SHAPE(256, 1));
    array exact = zeros(SHAPE(256, 19));
    for (int code = 0; code < 256; code++) {
        ((uint8_t *)scales.data)[code] = (uint8_t)code;
        for (int i = 0; i < 19; i++)
            exact.at[code * 19 + i] = code == 0xFF ? NAN : ldexp(1.5, code - 127);
    }
    ht_tensor x = ht_scaled(dense_input(HT_E4M3FN, filled(exact.shape, 1.5)), scales);
    ht_tensor out = cast_on(target, HT_F32, &x, HT_SATURATE_AUTO);
    assert_values(&out, exact);
}

static void a_partial_last_block(void)
{
    ht_tensor ones = dense_input(HT_E4M3FN, filled(SHAPE(192, 128), 1));
    ht_tensor scales = dense_input(HT_F32, reshaped(VECTOR(1, 2), SHAPE(2, 1)));
    ht_tensor x = ht_block_scaled(ones, scales, 128, 128);
    ht_tensor out = cast_on(target, HT_F32, &x, HT_SATURATE_AUTO);
    ht_tensor first = ht_slice(out, 0, 0, 128), second = ht_slice(out, 0, 128, 192);
    assert_values(&first, filled(shape_of(&first), 1));
    assert_values(&second, filled(shape_of(&second), 2));
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(every_code_to_every_type, (VALUE_TYPES - 1) * VALUE_TYPES),
        EACH(f32_around_every_tie, VALUE_TYPES - 1),
        EACH(f32_bit_patterns, VALUE_TYPES),
        RANDOM(every_fp8_code_through_scales, 40),
        ONCE(known_codes),
        RANDOM(random_tensors, 600),
        RANDOM(large_tensors, 6),
        RANDOM(large_transposed_matrices, 10),
        RANDOM(interleaved_channels, 40),
        EACH(every_short_length, 131),
        RANDOM(every_short_side, 700),
        RANDOM(nan_from_an_odd_scale, 36),
        RANDOM(in_place, 30),
        ONCE(every_e8m0_scale),
        ONCE(a_partial_last_block),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
