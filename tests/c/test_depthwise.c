/* Depthwise convolutions, and others whose groups are thin. */
#include "support/layers.h"
#include "support/support.h"

static void depthwise_layers(void)
{
    check_layer(random_layer(random_size(80), 1, PICK(1, 1, 1, 2, 3)));
}

/* Every width of filter that slides, at both strides, over lines of several strips. */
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

/* Their filters would fill few lanes, were each group's channels left side by side. */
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
    l.x.n[1] = 2; /* too few results for planes */
    ht_tensor x = dense_input(HT_E5M2, filled(l.x, is_large ? 0x1p15 : 0x1p-16));
    ht_tensor w = dense_input(HT_BF16, filled(l.w, is_large ? 0x1p120 : 0x1p-120));
    give_one_scale(&x, is_large ? 0x1p-35 : 0x1p36);
    check_constant_result(&l, &x, &w, HT_MATH_DEFAULT,
                          (double)channels * (is_large ? 0x1p100 : 0x1p-100));
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(depthwise_layers, 80),
        RANDOM(sliding_depthwise_layers, 44),
        RANDOM(narrow_groups, 60),
        RANDOM(deep_groups_with_few_filters, 40),
        EACH(depthwise_sums_that_need_their_scale, 24),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
