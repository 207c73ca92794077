/* Every route of linear and conv2d, forced on any shape that it accepts. */
#include "support/attention.h"
#include "support/hooks.h"
#include "support/layers.h"
#include "support/support.h"

typedef enum {
    GEMV,
    SWAPPED_GEMV,
    GEMM_F32,
    GEMM_BF16,
    GEMM_INT16,
    DEPTHWISE,
    WINOGRAD,
    ROUTES
} route;

static const char *const names[] = {"gemv",       "swapped gemv", "gemm f32", "gemm bf16",
                                    "gemm int16", "depthwise",    "winograd"};

static bool has_bf16_engine(void)
{
    return strstr(ht_isa(target), "bf16") != NULL;
}

/* An engine that this instruction set lacks gives way to f32. */
static const char *expected_route(route forced)
{
    bool is_missing =
        (forced == GEMM_BF16 && !has_bf16_engine()) || (forced == GEMM_INT16 && !has_int16_route());
    return names[is_missing ? GEMM_F32 : forced];
}

static ht_dtype type_for(route forced)
{
    return forced == GEMM_BF16 ? PICK(HT_BF16, random_fp8_type()) : random_type();
}

static ht_math math_for(route forced)
{
    if (forced == GEMM_INT16)
        return HT_MATH_FAST;
    return forced == GEMM_F32 || forced == DEPTHWISE ? random_math()
                                                     : PICK(HT_MATH_DEFAULT, HT_MATH_FAST);
}

/* What GEMV reads once needs a dense axis, and scales that can wait for the sums. */
static ht_tensor read_once(ht_dtype type, array values)
{
    ht_tensor codes = matrix_input(type, values);
    if (!is_fp8(type) || one_in(3))
        return codes;
    int64_t rows = PICK(1, 16, 128), columns = PICK(64, 128, 1 << 20);
    array scales = integer_array(
        SHAPE((values.shape.n[0] - 1) / rows + 1, (values.shape.n[1] - 1) / columns + 1), 1, 3);
    return ht_block_scaled(codes, dense_input(HT_F32, scaled_by(scales, 0.3)), rows, columns);
}

static ht_tensor operand(const char *name, route forced, bool is_read_once, array values)
{
    if (is_read_once)
        return read_once(type_for(forced), values);
    return (forced == GEMM_BF16 ? strided_input : random_input)(name, type_for(forced), values);
}

static void each_route_of_linear_takes_any_shape(void)
{
    route forced = case_index % DEPTHWISE;
    int64_t rows = random_size(100), columns = random_size(200), depth = random_size(700);
    ht_tensor x = operand("x", forced, forced == SWAPPED_GEMV, normal_array(SHAPE(rows, depth), 1));
    ht_tensor w = operand("w", forced, forced == GEMV, normal_array(SHAPE(columns, depth), 0.25));
    epilogue *e = random_scaled_epilogue(random_type(), SHAPE(rows, columns));
    ht_linear_options options = ht_linear_defaults();
    options.math = math_for(forced);
    options.activation = e->activation;
    options.rounding = e->rounding;
    options.add = e->add;
    options.output_scale = e->scale;
    product p =
        reference_product(values_of(&x), values_of(&w), forced == GEMM_INT16 ? FAST_MATH_ERROR : 0);
    force_route(names[forced]);
    RUN(ht_linear(target, &e->out, &x, &w, e->bias, &options), &e->out);
    assert_route(expected_route(forced));
    assert_product(e, p);
}

static void packed_weights_take_each_route(void)
{
    route forced = PICK(GEMV, GEMM_F32, GEMM_BF16);
    int64_t rows = random_size(60), columns = random_size(300), depth = random_size(700);
    ht_tensor x = operand("x", forced, false, normal_array(SHAPE(rows, depth), 1));
    ht_tensor w = read_once(type_for(forced), normal_array(SHAPE(columns, depth), 0.25));
    product p = reference_product(values_of(&x), values_of(&w), 0);
    ht_tensor out = dense_result(HT_F32, p.exact.shape);
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, NULL));
    force_route(names[forced]);
    RUN(ht_linear_packed(target, &out, &x, packed, NULL, NULL), &out);
    ht_packed_destroy(packed);
    assert_route(expected_route(forced));
    assert_rounded(&out, p.exact, p.slack, NEAREST);
}

/* Small integers times 2^exponent, which codes and scales share between them in any way. */
static ht_tensor far_from_one(const char *name, extents shape, int exponent)
{
    ht_dtype type = PICK(HT_BF16, HT_F32, random_fp8_type(), random_fp8_type());
    bool is_scaled = is_fp8(type) || one_in(4);
    int64_t reach = is_fp8(type) ? 6 : 20;
    int in_codes = is_scaled ? (int)random_between(-reach, reach) : exponent;
    array values = scaled_by(integer_array(shape, -3, 3), ldexp(1, in_codes));
    ht_tensor tensor = one_in(4) ? strided_input(name, type, values) : matrix_input(type, values);
    if (is_scaled) {
        int64_t rows = PICK(1, 16, 1000), columns = PICK(1, 32, 128, 9000, 9000);
        extents grid = SHAPE((shape.n[0] - 1) / rows + 1, (shape.n[1] - 1) / columns + 1);
        array scales = scaled_by(integer_array(grid, 1, 2), ldexp(1, exponent - in_codes));
        tensor = ht_block_scaled(tensor, dense_input(HT_F32, scales), rows, columns);
    }
    note_tensor(name, &tensor);
    return tensor;
}

/* The values and their products are within f32's range, but those of the codes may not be. */
static void no_route_loses_a_sum_to_its_scales(void)
{
    int64_t rows = random_size(40), columns = random_size(90), depth = random_size(1200);
    int of_x = (int)random_between(-105, 105), of_w;
    do
        of_w = (int)random_between(-105, 105);
    while (abs(of_x + of_w) > 105);
    ht_tensor x = far_from_one("x", SHAPE(rows, depth), of_x);
    ht_tensor w = far_from_one("w", SHAPE(columns, depth), of_w);
    force_route(names[case_index % GEMM_INT16]);
    check_exact_linear(&x, &w, HT_F32);
}

static layer layer_for(route forced)
{
    if (forced == WINOGRAD) {
        extents x =
            SHAPE(random_size(2), 2 + random_size(12), 2 + random_size(12), 5 + random_size(70));
        return plain_layer(x, 5 + random_size(90), 3, 1, PICK(0, 1, 2));
    }
    if (forced == SWAPPED_GEMV)
        return plain_layer(SHAPE(1, random_size(12), random_size(12), random_size(90)),
                           random_size(40), 1, 1, 0);
    return random_layer(PICK(1, 1, 2, 3), random_size(forced == DEPTHWISE ? 16 : 40),
                        random_size(70));
}

static void each_route_of_conv2d_takes_any_layer(void)
{
    route forced = case_index % ROUTES;
    layer l = layer_for(forced);
    ht_dtype x_type = type_for(forced),
             w_type = forced == WINOGRAD ? PICK(HT_F32, HT_F16) : type_for(forced);
    ht_tensor x = forced == SWAPPED_GEMV ? dense_input(x_type, normal_array(l.x, 1))
                                         : strided_input("x", x_type, normal_array(l.x, 1));
    ht_tensor w = dense_input(w_type, normal_array(l.w, 0.25));
    epilogue *e =
        random_scaled_epilogue(forced == WINOGRAD ? HT_F16 : random_type(), place_layer(&l).out);
    ht_conv2d_options options = options_for(&l);
    options.math = math_for(forced);
    options.activation = e->activation;
    options.rounding = e->rounding;
    options.add = e->add;
    options.output_scale = e->scale;
    double error = forced == WINOGRAD || forced == GEMM_INT16
                       ? promised_error(&l, options.math, e->out.dtype)
                       : 0;
    product p = reference_conv(&l, values_of(&x), values_of(&w), error);
    force_route(names[forced]);
    RUN(ht_conv2d(target, &e->out, &x, &w, e->bias, &options), &e->out);
    /* Filters that happen to look designed rule int16 out. */
    if (forced != GEMM_INT16 || l.w.n[1] * l.w.n[2] == 1 || !took_route(names[GEMM_F32]))
        assert_route(expected_route(forced));
    assert_product(e, p);
}

static void check_choice(int64_t rows, int64_t columns, ht_dtype type, ht_math math, route expected)
{
    int64_t depth = columns > 576 ? columns : 576;
    ht_tensor x = dense_input(type, normal_array(SHAPE(rows, depth), 1));
    ht_tensor w = dense_input(type, normal_array(SHAPE(columns, depth), 1));
    ht_tensor out = dense_result(type, SHAPE(rows, columns));
    ht_linear_options options = ht_linear_defaults();
    options.math = math;
    force_route(NULL);
    MUST(ht_linear(target, &out, &x, &w, NULL, &options));
    assert_route(expected_route(expected));
}

static void plans_choose_as_documented(void)
{
    check_choice(1, 192, HT_BF16, HT_MATH_DEFAULT, GEMV);
    check_choice(1, 192, HT_BF16, HT_MATH_STRICT, GEMM_F32);
    check_choice(64, 8, HT_F16, HT_MATH_DEFAULT, SWAPPED_GEMV);
    check_choice(64, 192, HT_BF16, HT_MATH_DEFAULT, GEMM_BF16);
    check_choice(64, 192, HT_F16, HT_MATH_DEFAULT, GEMM_F32);
    check_choice(64, 192, HT_F16, HT_MATH_FAST, GEMM_INT16);
    check_choice(192, 512, HT_BF16, HT_MATH_FAST, has_bf16_engine() ? GEMM_BF16 : GEMM_INT16);
    if (has_int16_route() && has_bf16_engine())
        check_choice(384, 768, HT_BF16, HT_MATH_FAST, GEMM_INT16);
}

static void scaled_fp8_filters_stay_in_bf16_when_packed(void)
{
    layer l = plain_layer(SHAPE(1, 9, 9, 32), 64, 3, 2, 1);
    ht_tensor x = dense_input(HT_E4M3FN, normal_array(l.x, 1)),
              w = dense_input(HT_E4M3FN, normal_array(l.w, 1));
    give_one_scale(&w, 0.3);
    ht_tensor out = dense_result(HT_F32, place_layer(&l).out);
    ht_conv2d_options options = options_for(&l);
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, NULL));
    force_route(NULL);
    MUST(ht_conv2d_packed(target, &out, &x, packed, NULL, &options));
    ht_packed_destroy(packed);
    assert_route(expected_route(GEMM_BF16));
}

/* A layer with an H of 1 and one tap stands for a linear layer. */
typedef struct {
    route forced;
    layer l;
    ht_tensor x, w;
    ht_packed *packed;
} large_call;

/* Returns how many workers it had. */
static size_t run_on_threads(const large_call *call, const ht_tensor *out, int threads)
{
    size_t widest = 1;
    ht_context_options settings = ht_context_defaults();
    settings.threads = threads;
    settings.executor = backwards_executor(&widest);
    ht_context *usual = target;
    target = new_context(settings);
    ht_conv2d_options options = options_for(&call->l);
    options.math = call->forced == GEMM_INT16 ? HT_MATH_FAST : HT_MATH_DEFAULT;
    force_route(names[call->forced]);
    ht_status status = call->packed
                           ? ht_conv2d_packed(target, out, &call->x, call->packed, NULL, &options)
                           : ht_conv2d(target, out, &call->x, &call->w, NULL, &options);
    ht_context_destroy(target);
    target = usual;
    MUST(status);
    assert_route(expected_route(call->forced));
    return widest;
}

/* Small shapes that still fill many workers: by half panels, split-K and Winograd's phases. */
static void many_workers_change_no_bit(void)
{
    const large_call calls[] = {
        {GEMV, .l = plain_layer(SHAPE(1, 1, 12, 12000), 130, 1, 1, 0)},
        {SWAPPED_GEMV, .l = plain_layer(SHAPE(1, 1, 70, 24000), 12, 1, 1, 0)},
        {GEMM_F32, .l = plain_layer(SHAPE(1, 1, 197, 200), 250, 1, 1, 0)},
        {GEMM_BF16, .l = plain_layer(SHAPE(1, 14, 14, 70), 130, 3, 2, 1)},
        {GEMM_INT16, .l = plain_layer(SHAPE(1, 1, 50, 600), 300, 1, 1, 0)},
        {WINOGRAD, .l = plain_layer(SHAPE(1, 14, 14, 128), 140, 3, 1, 1)},
    };
    large_call call = calls[case_index / 2 % COUNT_OF(calls)];
    ht_dtype type = call.forced == GEMM_BF16 ? HT_BF16 : PICK(HT_F16, HT_BF16);
    array x = normal_array(call.l.x, 1);
    x.at[random_between(0, x.count - 1)] = 1000; /* which Winograd leaves to a product */
    call.x = dense_input(type, x);
    call.w = dense_input(type, normal_array(call.l.w, 0.1));
    if (case_index % 2 && call.forced != SWAPPED_GEMV)
        MUST(ht_pack(target, &call.packed, &call.w, NULL));
    ht_dtype out_type = call.forced == WINOGRAD ? HT_F16 : HT_F32;
    ht_tensor alone = dense_result(out_type, place_layer(&call.l).out),
              shared = dense_result(out_type, shape_of(&alone));
    run_on_threads(&call, &alone, 1);
    run_on_threads(&call, &shared, (int)random_between(2, 20));
    assert_same_bits(&alone, &shared);
    assert_in_range(run_on_threads(&call, &shared, 64), 10, 64);
    assert_same_bits(&alone, &shared);
    ht_packed_destroy(call.packed);
}

/* Workers start on scratch that is full of NaN, and meet operands of any layout and scales. */
static void any_linear_layer_has_one_result_on_any_workers(void)
{
    int64_t rows = random_size(150), columns = random_size(500);
    int64_t depth = random_between(100000, 600000) / (rows + columns + rows * columns / 40);
    ht_dtype usual = PICK(HT_BF16, random_type());
    ht_tensor x = random_input("x", usual, normal_array(SHAPE(rows, depth), 1));
    ht_tensor w =
        random_input("w", PICK(usual, random_fp8_type()), normal_array(SHAPE(columns, depth), 1));
    ht_linear_options options = ht_linear_defaults();
    ht_pack_options packing = ht_pack_defaults();
    options.math = packing.math = random_math();
    ht_packed *packed = NULL;
    if (one_in(2))
        MUST(ht_pack(target, &packed, &w, &packing));
    ht_dtype out_type = PICK(HT_F32, HT_BF16);
    ht_tensor outs[2];
    for (int i = 0; i < 2; i++) {
        ledger book = {0};
        size_t widest = 1;
        ht_context_options settings = ht_context_defaults();
        settings.threads = i ? (int)PICK(2, 7, 64) : 1;
        settings.executor = backwards_executor(&widest);
        settings.allocator = booked_allocator(&book);
        ht_context *context = new_context(settings);
        outs[i] = random_result("out", out_type, SHAPE(rows, columns));
        MUST(packed ? ht_linear_packed(context, &outs[i], &x, packed, NULL, &options)
                    : ht_linear(context, &outs[i], &x, &w, NULL, &options));
        ht_context_destroy(context);
    }
    ht_packed_destroy(packed);
    assert_same_bits(&outs[0], &outs[1]);
    product p = reference_product(values_of(&x), values_of(&w), math_error(options.math));
    assert_rounded(&outs[1], p.exact, p.slack, NEAREST);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(each_route_of_linear_takes_any_shape, 200),
        RANDOM(packed_weights_take_each_route, 100),
        RANDOM(no_route_loses_a_sum_to_its_scales, 200),
        RANDOM(each_route_of_conv2d_takes_any_layer, 210),
        ONCE(plans_choose_as_documented),
        ONCE(scaled_fp8_filters_stay_in_bf16_when_packed),
        RANDOM(many_workers_change_no_bit, 12),
        RANDOM(any_linear_layer_has_one_result_on_any_workers, 30),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
