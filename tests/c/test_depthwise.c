/* Depthwise convolutions, and others whose groups are thin. */
#include "support/hooks.h"
#include "support/layers.h"
#include "support/support.h"

static void depthwise_layers(void)
{
    check_layer(random_layer(random_size(80), 1, PICK(1, 1, 1, 2, 3)));
}

/* Every width of filter that slides, at both strides, over lines of several microtiles. */
static void sliding_depthwise_layers(void)
{
    layer l = random_layer(PICK(16, 32, 72, random_size(300)), 1, 1);
    l.w.n[2] = 1 + case_index % 11;
    l.x.n[0] = 1;
    l.x.n[2] = l.w.n[2] + random_size(30);
    l.geometry.stride[1] = 1 + case_index / 11 % 2;
    l.geometry.dilation[1] = 1;
    (one_in(3) ? check_layer : check_dense_layer)(l);
}

static void narrow_groups(void)
{
    int64_t filters = PICK(2, 4, 8, 16, random_size(16), random_size(40));
    layer l = random_layer(random_size(PICK(12, 12, 40)), PICK(filters, filters, random_size(16)),
                           filters);
    (one_in(2) ? check_layer : check_dense_layer)(l);
}

/* A vector holds few such groups, or only a part of one. */
static void deep_groups_with_few_filters(void)
{
    layer l = random_layer(1 + random_size(PICK(8, 70)), random_between(5, 16), random_size(4));
    (one_in(2) ? check_layer : check_dense_layer)(l);
}

/* Codes times weights leave f32's range at either end, and the image's scale brings them back. */
static void depthwise_sums_that_need_their_scale(void)
{
    const int64_t depths[] = {1, 2, 3, 6, 8, 16};
    int64_t channels = depths[case_index / 2 % COUNT_OF(depths)];
    bool is_large = case_index % 2;
    layer l = pointwise_groups(20, channels);
    l.x.n[1] = 2;
    ht_tensor x = dense_input(HT_E5M2, filled(l.x, is_large ? 0x1p15 : 0x1p-16));
    ht_tensor w = dense_input(HT_BF16, filled(l.w, is_large ? 0x1p120 : 0x1p-120));
    give_one_scale(&x, is_large ? 0x1p-35 : 0x1p36);
    check_constant_result(&l, &x, &w, HT_MATH_DEFAULT,
                          (double)channels * (is_large ? 0x1p100 : 0x1p-100));
}

static void convolve_on_threads(const ht_tensor *out, const layer *l, const ht_tensor *x,
                                const ht_tensor *w, int threads)
{
    size_t widest = 1;
    ht_context_options settings = ht_context_defaults();
    settings.threads = threads;
    settings.executor = backwards_executor(&widest);
    ht_context *context = new_context(settings);
    ht_conv2d_options options = options_for(l);
    ht_status status = ht_conv2d(context, out, x, w, NULL, &options);
    ht_context_destroy(context);
    MUST(status);
    assert_in_range(widest, threads > 1 ? 2 : 1, threads);
}

/* Some workers meet only padding, whose zeros take their sign from the image's scale. */
static void threads_change_no_bit(void)
{
    int64_t channels = case_index % 2 ? PICK(2, 3, 8) : 1, groups = PICK(136, 144) / channels;
    layer l = plain_layer(SHAPE(1, 12, 60, groups * channels), groups * channels, 5, 1, 2);
    l.w.n[3] = channels;
    l.geometry.groups = groups;
    l.geometry.padding[0][0] = 50;
    ht_tensor x = dense_input(case_index < 4 ? HT_E4M3FN : HT_BF16, normal_array(l.x, 1));
    ht_tensor w = dense_input(HT_BF16, normal_array(l.w, 0.25));
    if (x.dtype == HT_E4M3FN)
        give_one_scale(&x, -0.75);
    ht_tensor alone = dense_result(PICK(HT_F32, HT_E5M2), place_layer(&l).out),
              shared = dense_result(alone.dtype, shape_of(&alone));
    convolve_on_threads(&alone, &l, &x, &w, 1);
    convolve_on_threads(&shared, &l, &x, &w, PICK(8, 13, 64));
    assert_same_bits(&alone, &shared);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(depthwise_layers, 80),
        RANDOM(sliding_depthwise_layers, 44),
        RANDOM(narrow_groups, 60),
        RANDOM(deep_groups_with_few_filters, 40),
        EACH(depthwise_sums_that_need_their_scale, 24),
        RANDOM(threads_change_no_bit, 6),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
