/* Filters whose structure users rely on get plain sums, and trained ones keep Winograd's route. */
#include "support/layers.h"
#include "support/support.h"

typedef struct call {
    layer l;
    ht_math math;
    ht_dtype type; /* of the result */
    bool packs;
} call;

/* Large enough for Winograd's transform and for int16. */
static call random_call(int64_t kernel)
{
    int64_t dilation = PICK(1, 1, 2), side = dilation * PICK(16, 20);
    layer l = plain_layer(SHAPE(1, side, side, PICK(32, 40, 70)), PICK(32, 70), kernel, 1, 0);
    l.geometry.dilation[0] = l.geometry.dilation[1] = dilation;
    l.x.n[1] = l.x.n[2] = side + (kernel - 1) * dilation;
    bool is_fast = one_in(2);
    return (call){l, is_fast ? HT_MATH_FAST : HT_MATH_DEFAULT, is_fast ? HT_F32 : HT_F16,
                  one_in(2)};
}

static ht_tensor convolve(const call *c, const ht_tensor *x, const ht_tensor *w)
{
    ht_tensor out = dense_result(c->type, place_layer(&c->l).out);
    ht_conv2d_options options = options_for(&c->l);
    options.math = c->math;
    note("math %d, packed %d; ", c->math, c->packs);
    if (!c->packs) {
        MUST(ht_conv2d(target, &out, x, w, NULL, &options));
        return out;
    }
    ht_pack_options pack_options = ht_pack_defaults();
    pack_options.math = PICK(HT_MATH_DEFAULT, c->math);
    ht_packed *packed;
    MUST(ht_pack(target, &packed, w, &pack_options));
    MUST(ht_conv2d_packed(target, &out, x, packed, NULL, &options));
    ht_packed_destroy(packed);
    return out;
}

/* Default math gives an f32 result by the implicit GEMM, whatever the filters. */
static ht_tensor direct_result(call c, const ht_tensor *x, const ht_tensor *w)
{
    ht_tensor sums = convolve(&(call){c.l, HT_MATH_DEFAULT, HT_F32, c.packs}, x, w);
    return dense_input(c.type, values_of(&sums));
}

static ht_tensor filters_from(array values)
{
    ht_tensor w =
        random_result("w", PICK(HT_F16, HT_F16, HT_F32, HT_BF16, HT_E4M3FN), values.shape);
    if (w.dtype == HT_E4M3FN)
        give_one_scale(&w, 0.01);
    set_values(&w, values);
    return w;
}

/* Flat, a ramp or noise. */
static ht_tensor random_image(extents shape)
{
    array x = normal_array(shape, PICK_REAL(0, 0, 1));
    double down = PICK_REAL(0, 2), across = PICK_REAL(0, 1);
    for (int64_t i = 0; i < x.count; i++) {
        int64_t pixel = i / shape.n[3], row = pixel / shape.n[2], column = pixel % shape.n[2];
        x.at[i] += 200 + down * (double)row + across * (double)column;
    }
    return dense_input(HT_F16, x);
}

static const double classics[][9] = {
    {1, 0, -1, 2, 0, -2, 1, 0, -1},   /* Sobel */
    {3, 10, 3, 0, 0, 0, -3, -10, -3}, /* Scharr */
    {5, 5, 5, -3, 0, -3, -3, -3, -3}, /* Kirsch */
    {1, 1, 1, 1, -8, 1, 1, 1, 1},     /* Laplacian */
    {0, -1, 0, -1, 5, -1, 0, -1, 0},  /* sharpening */
    {1, 2, 1, 2, 4, 2, 1, 2, 1},      /* binomial blur */
    {1, 1, 1, 1, 1, 1, 1, 1, 1},      /* box blur */
    {0, 0, 0, 0, 1, 0, 0, 0, 0},      /* identity */
    {0, 0, 0, 0, 0, 0, 0, 0, 1},      /* a shift */
    {1, 2, 3, 4, 5, 6, -7, -7, -7}    /* nothing but a sum of zero */
};

/* In every filter or in one among trained ones, and on every channel or on one. */
static void classic_filters_at_any_scale(void)
{
    call c = random_call(3);
    const double *kernel = classics[case_index % COUNT_OF(classics)];
    int64_t filters = c.l.w.n[0], channels = c.l.w.n[3];
    int64_t only = one_in(2) ? random_between(0, filters - 1) : -1;
    bool is_diagonal = one_in(2), is_dyadic = case_index % COUNT_OF(classics) == 9;
    array w = normal_array(c.l.w, 0.05);
    for (int64_t filter = 0; filter < filters; filter++)
        for (int64_t channel = 0; channel < channels && (only < 0 || filter == only); channel++) {
            double scale = is_dyadic ? 0.01 / 4 : random_uniform(0.001, 0.2);
            scale *= !is_diagonal || channel == filter % channels;
            for (int tap = 0; tap < 9; tap++)
                w.at[(filter * 9 + tap) * channels + channel] = scale * kernel[tap];
        }
    ht_tensor x = random_image(c.l.x), weights = filters_from(w);
    ht_tensor out = convolve(&c, &x, &weights), direct = direct_result(c, &x, &weights);
    assert_same_bits(&out, &direct);
}

/* Each kernel looks trained, but the channels cancel. */
static void filters_that_sum_to_zero_give_zero_on_a_flat_image(void)
{
    call c = random_call(3);
    array w = scaled_by(integer_array(c.l.w, -100, 100), 0x1p-9);
    for (int64_t first = 0, depth = 9 * c.l.w.n[3]; first < w.count; first += depth)
        for (int64_t i = 0; i < depth; i += 2)
            w.at[first + depth - 1 - i] = -w.at[first + i];
    ht_tensor x = dense_input(HT_F16, filled(c.l.x, 200)), weights = dense_input(HT_F16, w);
    ht_tensor out = convolve(&c, &x, &weights);
    assert_values(&out, zeros(shape_of(&out)));
}

/* The mask hides the last line of taps, as PixelCNN's does, in all channels or in some. */
static void pixels_under_masked_taps_change_nothing(void)
{
    int64_t kernel = PICK(3, 3, 3, 5);
    call c = random_call(kernel);
    int64_t channels = c.l.w.n[3], first_masked = PICK(0, channels / 2, channels - 1);
    int64_t future = random_between(8, c.l.x.n[1] - 1), dilation = c.l.geometry.dilation[0];
    array w = normal_array(c.l.w, 0.1), x = normal_array(c.l.x, 1);
    for (int64_t i = 0; i < w.count; i++)
        w.at[i] *= i / channels / kernel % kernel < kernel - 1 || i % channels < first_masked;
    ht_tensor weights = filters_from(w), image = dense_input(HT_F16, x);
    ht_tensor before = convolve(&c, &image, &weights);
    for (int64_t i = future * c.l.x.n[2] * channels; i < x.count; i++)
        x.at[i] = i % channels < first_masked ? x.at[i] : 8 * random_normal();
    set_values(&image, x);
    ht_tensor after = convolve(&c, &image, &weights);
    int64_t lines = future - (kernel - 2) * dilation;
    lines = lines < before.shape[1] ? lines : before.shape[1];
    before = ht_slice(before, 1, 0, lines);
    after = ht_slice(after, 1, 0, lines);
    assert_same_bits(&before, &after);
}

/* As in ResNet-50's first stage: some filters and channels are zero, and others nearly so. */
static array worn_filters(extents shape, int64_t dead_channel)
{
    array w = normal_array(shape, 0.1);
    int64_t channels = shape.n[3], faint_channel = (dead_channel + 5) % channels;
    for (int64_t i = 0; i < w.count; i++) {
        int64_t filter = i / channels / 9, tap = i / channels % 9, channel = i % channels;
        if (filter % 5 == 0 || channel == dead_channel)
            w.at[i] = 0;
        else if (filter == 7 || channel == faint_channel)
            w.at[i] = tap == 4 ? 0x1p-24 : 0;
    }
    return w;
}

static void worn_filters_keep_winograd_and_ignore_dead_channels(void)
{
    call c = random_call(3);
    int64_t channels = c.l.w.n[3], dead = PICK(0, random_between(0, channels - 1));
    array x = normal_array(c.l.x, 1);
    for (int64_t i = 0; i < 3 * c.l.x.n[2] * channels; i++)
        x.at[i] = 0; /* which sends some tiles to the implicit GEMM */
    ht_tensor w = strided_input("w", HT_F16, worn_filters(c.l.w, dead));
    ht_tensor image = dense_input(HT_F16, x), before = convolve(&c, &image, &w);
    ht_tensor direct = direct_result(c, &image, &w);
    array sums = values_of(&direct);
    assert_true(distance(values_of(&before).at, sums.at, sums.count) > 0);

    for (int64_t i = dead; i < x.count; i += channels)
        x.at[i] = PICK_REAL(0, 1, 1000) * random_normal();
    set_values(&image, x);
    ht_tensor after = convolve(&c, &image, &w);
    assert_same_bits(&before, &after);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(classic_filters_at_any_scale, 30),
        RANDOM(filters_that_sum_to_zero_give_zero_on_a_flat_image, 4),
        RANDOM(pixels_under_masked_taps_change_nothing, 12),
        RANDOM(worn_filters_keep_winograd_and_ignore_dead_channels, 8),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
