/* The layers that Winograd's transform takes, and those that its guard hands on. */
#include "support/hooks.h"
#include "support/layers.h"
#include "support/routes.h"
#include "support/support.h"

/* Large enough for Winograd's transform to pay, which smears each value over a tile. */
static layer winograd_layer(void)
{
    extents x = SHAPE(1, random_between(14, 24), random_between(14, 24), PICK(32, 40, 64));
    return plain_layer(x, PICK(32, 48, 64), 3, 1, PICK(0, 1, 1));
}

/* With default options, where no bias hides an error, and then with random ones. */
static void check_values(const layer *l, array x_values, array w_values, bool exact)
{
    double size = norm(x_values.at, x_values.count);
    bool needs_range = isfinite(size) && size > 1e20;
    ht_dtype type = needs_range ? HT_F32 : PICK(HT_F16, HT_F16, HT_BF16, HT_E5M2);
    ht_tensor x = strided_input("x", type, x_values), w = strided_input("w", type, w_values);
    ht_tensor out =
        dense_result(needs_range || type == HT_BF16 ? HT_BF16 : HT_F16, place_layer(l).out);
    product p = reference_conv(l, values_of(&x), values_of(&w),
                               promised_error(l, HT_MATH_DEFAULT, out.dtype));
    ht_conv2d_options options = options_for(l);
    run_conv(&out, &x, &w, NULL, &options);
    assert_rounded(&out, p.exact, scaled_by(p.slack, !exact), NEAREST);

    set_values(&w, w_values);
    check_conv(l, &x, &w, out.dtype);
}

static void scale_rectangle(array x, int64_t most, double factor)
{
    int64_t height = x.shape.n[1], width = x.shape.n[2], channels = x.shape.n[3];
    int64_t top = random_between(0, height - 1), left = random_between(0, width - 1);
    int64_t bottom = top + random_between(1, most), right = left + random_between(1, most);
    for (int64_t row = top; row < bottom && row < height; row++)
        for (int64_t column = left; column < right && column < width; column++)
            for (int64_t channel = 0; channel < channels; channel++)
                x.at[(row * width + column) * channels + channel] *= factor;
}

static void quiet_patches_beside_loud_ones(void)
{
    layer l = winograd_layer();
    array x = normal_array(l.x, 1);
    const double factors[] = {0, 1e-3, 0.1, 3000, 30, 1e37};
    double factor = factors[case_index % COUNT_OF(factors)];
    for (int i = 0; i < (factor > 1e4 ? 1 : 8); i++)
        scale_rectangle(x, factor > 1 ? 1 : 9, factor);
    check_values(&l, x, normal_array(l.w, 0.01), false);
}

/* Their squares vanish in f32, as those of zeros do. */
static void tiny_and_empty_tiles(void)
{
    layer l = winograd_layer();
    array values = scaled_by(normal_array(l.x, 1), 0x1p-90);
    scale_rectangle(values, 20, 0);
    ht_tensor x = strided_input("x", HT_BF16, values);
    ht_tensor w = dense_input(HT_BF16, normal_array(l.w, 0.1));
    check_plain_conv(&l, &x, &w, HT_BF16);
}

static void dense_winograd_layers(void)
{
    layer l = winograd_layer();
    l.x.n[2] = PICK(l.x.n[2], random_between(60, 80));
    l.w.n[0] = PICK(l.w.n[0], random_between(6, 70));
    l.x.n[3] = l.w.n[3] = PICK(l.w.n[3], random_between(6, 20));
    check_dense_layer(l);
}

/* Unpacked filters are transformed by each task, or else once for all. One that is not finite may
 * be found only after other results are made. */
static void late_filters_that_are_not_finite(void)
{
    const int64_t sides[] = {12, 28, 52};
    int64_t side = sides[case_index % 3], filters = side == 28 ? 70 : 130;
    layer l = plain_layer(SHAPE(1, side + 2, side + 2, 40), filters, 3, 1, 0);
    array weights = normal_array(l.w, 0.25);
    bool adds_out = case_index >= 6;
    if (case_index >= 3)
        weights.at[weights.count - 1] = INFINITY;
    ht_tensor x = dense_input(HT_F16, normal_array(l.x, 1)), w = dense_input(HT_F16, weights);
    ht_tensor out = dense_result(HT_F16, place_layer(&l).out);
    product p = reference_conv(&l, values_of(&x), values_of(&w),
                               promised_error(&l, HT_MATH_DEFAULT, HT_F16));
    for (int64_t i = 0; i < p.exact.count; i++)
        p.exact.at[i] += adds_out;
    ht_conv2d_options options = options_for(&l);
    options.add = adds_out ? &out : NULL;
    set_values(&out, filled(place_layer(&l).out, 1));
    RUN(ht_conv2d(target, &out, &x, &w, NULL, &options), &out);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
}

/* Adds to ones, which `out` holds if it is `add` too. */
static void add_on_threads(const ht_tensor *out, const ht_tensor *add, const layer *l,
                           const ht_tensor operands[2], int threads)
{
    size_t widest = 1;
    ht_context_options settings = ht_context_defaults();
    settings.threads = threads;
    settings.executor = backwards_executor(&widest);
    ht_context *usual = target;
    target = new_context(settings);
    ht_conv2d_options options = options_for(l);
    options.math = HT_MATH_FAST;
    options.add = add;
    set_values(add, filled(shape_of(add), 1));
    force_route("winograd");
    ht_status status = ht_conv2d(target, out, &operands[0], &operands[1], NULL, &options);
    ht_context_destroy(target);
    target = usual;
    MUST(status);
    assert_route("winograd");
}

/* Both decide who transforms the filters, and 64 workers take the steps as phases. */
static void adding_in_place_and_threads_change_no_bit(void)
{
    layer l = plain_layer(SHAPE(1, 14, 14, PICK(99, 128)), PICK(128, 140), 3, 1, 1);
    array pixels = normal_array(l.x, 1), weights = normal_array(l.w, 0.1);
    if (case_index % 3 == 1)
        scale_rectangle(pixels, 1, 1000); /* for unsafe tiles */
    if (case_index % 3 == 2)
        weights.at[weights.count - 1] = 0x1p50; /* for unsuited filters */
    const ht_tensor operands[] = {dense_input(HT_F16, pixels), dense_input(HT_F32, weights)};
    ht_tensor apart = dense_result(HT_F32, place_layer(&l).out),
              other = dense_result(HT_F32, shape_of(&apart)),
              ones = dense_result(HT_F32, shape_of(&apart));
    add_on_threads(&apart, &ones, &l, operands, 1);
    const int threads[] = {1, 3, 64};
    for (int i = 0; i < 6; i++) {
        add_on_threads(&other, i % 2 ? &ones : &other, &l, operands, threads[i / 2]);
        assert_same_bits(&apart, &other);
    }
}

/* Phases of unequal lengths, and dark pixels whose tiles go to the implicit GEMM. */
static void dilated_winograd_layers(void)
{
    layer l =
        plain_layer(SHAPE(random_size(2), 0, 0, PICK(16, 19, 32)), random_between(30, 70), 3, 1, 0);
    for (int axis = 0; axis < 2; axis++) {
        int64_t dilation = l.geometry.dilation[axis] = PICK(1 + axis, 2, 3, 5);
        l.geometry.padding[axis][0] = PICK(0, dilation, random_size(12));
        l.geometry.padding[axis][1] = PICK(0, dilation);
        l.x.n[1 + axis] = random_between(22, 34);
    }
    array values = normal_array(l.x, 1);
    scale_rectangle(values, 16, PICK_REAL(0, 1e-4));
    ht_tensor x = dense_input(PICK(HT_F16, HT_F16, HT_E4M3FN), values);
    ht_tensor w = dense_input(HT_F16, normal_array(l.w, 0.25));
    check_plain_conv(&l, &x, &w, HT_F16);
}

static void filters_and_channels_of_very_different_sizes(void)
{
    layer l = winograd_layer();
    array x = normal_array(l.x, 1), w = normal_array(l.w, 0.01);
    int64_t channels = l.x.n[3], loud = random_between(0, channels - 1);
    for (int64_t i = loud; i < x.count; i += channels)
        x.at[i] *= 1000;
    for (int64_t i = 0; i < w.count; i++)
        w.at[i] *= i / (9 * channels) % 3 == 0 && i / channels % 9 != 0 ? 0 : PICK_REAL(1, 1e-2);
    check_values(&l, x, w, false);
}

static void small_integers_give_exact_answers(void)
{
    layer l = winograd_layer();
    check_values(&l, integer_array(l.x, PICK(-4, 0), 4), integer_array(l.w, -2, 2), true);
}

static void non_finite_values_reach_only_their_own_outputs(void)
{
    layer l = winograd_layer();
    array x = normal_array(l.x, 1), w = normal_array(l.w, 0.1);
    /* Whether padding times a non-finite weight counts is left open, so those go unpadded. */
    array spoiled = l.geometry.padding[0][0] == 0 && one_in(2) ? w : x;
    for (int i = 0; i < 3; i++)
        spoiled.at[random_between(0, spoiled.count - 1)] = PICK_REAL(NAN, INFINITY, -INFINITY);
    check_values(&l, x, w, false);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(quiet_patches_beside_loud_ones, 18),
        RANDOM(tiny_and_empty_tiles, 4),
        RANDOM(dense_winograd_layers, 8),
        RANDOM(late_filters_that_are_not_finite, 9),
        RANDOM(adding_in_place_and_threads_change_no_bit, 3),
        RANDOM(dilated_winograd_layers, 10),
        RANDOM(filters_and_channels_of_very_different_sizes, 4),
        RANDOM(small_integers_give_exact_answers, 6),
        RANDOM(non_finite_values_reach_only_their_own_outputs, 8),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
