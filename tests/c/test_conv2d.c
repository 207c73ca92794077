/* ht_conv2d and its packed weights, on layers of every kind. */
#include "support/layers.h"
#include "support/support.h"

static void random_geometry(void)
{
    check_layer(random_layer(PICK(1, 1, random_size(4)), random_size(24), random_size(40)));
}

/* Enough results for several blocks, whose staged pixels run on over lines and images. */
static void many_patches(void)
{
    layer l = random_layer(PICK(1, 1, 2), PICK(2, 3, 4, 17, random_size(9)), 16 + random_size(20));
    const int64_t shapes[][3] = {{40, 1, 3}, {2, 25, 25}, {2, 0, 600}, {1, 400, 1}};
    const int64_t *more = shapes[case_index % COUNT_OF(shapes)];
    l.x.n[0] = more[0];
    l.x.n[1] += more[1];
    l.x.n[2] += more[2];
    (one_in(2) ? check_layer : check_dense_layer)(l);
}

/* Dense pixels that need neither padding nor conversion. */
static void unpadded_layers(void)
{
    layer l = random_layer(PICK(1, 1, 3), 16 + 2 * random_size(8), 16 + random_size(60));
    for (int axis = 0; axis < 2; axis++) {
        l.geometry.padding[axis][0] = l.geometry.padding[axis][1] = 0;
        l.x.n[1 + axis] = (l.w.n[1 + axis] - 1) * l.geometry.dilation[axis] + random_size(12);
    }
    check_dense_layer(l);
}

/* So much of each patch is padding that the rows of a block are sorted by what they can skip. */
static layer small_padded_layer(void)
{
    layer l =
        plain_layer(SHAPE(PICK(1, 2, 20), random_size(9), random_size(9), random_between(40, 70)),
                    PICK(19, 40, 70), 1, PICK(1, 1, 2), 0);
    for (int axis = 0; axis < 2; axis++) {
        int64_t kernel = l.w.n[1 + axis] = PICK(3, 5, 8);
        l.geometry.dilation[axis] = kernel == 3 ? PICK(1, 2, 6) : 1;
        l.geometry.padding[axis][0] = l.geometry.padding[axis][1] =
            kernel / 2 * l.geometry.dilation[axis];
    }
    if (l.x.n[0] > 2)
        l.x.n[1] = l.x.n[2] = 4;
    return l;
}

static void small_padded_layers(void)
{
    (one_in(2) ? check_layer : check_dense_layer)(small_padded_layer());
}

/* An infinite weight meets all the padding, wherever the tasks are cut. */
static void infinite_weights_meet_all_padding(void)
{
    layer l = plain_layer(SHAPE(3, 7, 7, 64), 40, 5, 1, 2);
    ht_dtype type = case_index % 2 ? HT_BF16 : HT_F32;
    array weights = normal_array(l.w, 0.25);
    weights.at[weights.count - 1 - case_index / 2 % 2] = INFINITY;
    ht_tensor x = dense_input(type, normal_array(l.x, 1)), w = dense_input(type, weights);
    check_plain_conv(&l, &x, &w, type);
}

/* One tap at a stride, which never meets some of the pixels. */
static void strided_pointwise_layers(void)
{
    int64_t groups = PICK(1, 8, 40);
    layer l = random_layer(groups, groups == 1 ? 20 : PICK(1, 4, 5), random_size(20));
    for (int axis = 0; axis < 2; axis++) {
        l.w.n[1 + axis] = 1;
        l.geometry.stride[axis] = PICK(2, 3);
        l.geometry.padding[axis][0] = 0;
        l.geometry.padding[axis][1] = PICK(0, 0, 3);
        l.x.n[1 + axis] = axis == 0 ? random_size(8) : PICK(random_size(8), random_between(32, 40));
    }
    check_layer(l);
}

/* The layers of ResNet, MobileNet and ViT, in small. */
static void common_layers(void)
{
    int64_t size = random_between(7, 22), batch = random_size(2);
    extents x =
        SHAPE(batch, size, PICK(size, random_between(7, 22)), PICK(32, 64, random_size(90)));
    int64_t filters = PICK(32, 64, random_size(90));
    layer depthwise = plain_layer(x, x.n[3], PICK(3, 3, 5), PICK(1, 2), 1);
    depthwise.geometry.groups = x.n[3];
    depthwise.w.n[3] = 1;
    const layer layers[] = {
        plain_layer(x, filters, 3, 1, PICK(0, 1, 1)),
        plain_layer(x, filters, 1, PICK(1, 1, 2), 0),
        plain_layer(x, filters, 3, 2, 1),
        plain_layer(SHAPE(batch, 2 * size, 2 * size, 3), filters, 7, 2, 3),
        plain_layer(SHAPE(batch, 64, 80, 3), filters, 16, 16, 0),
        plain_layer(SHAPE(1, 7, 7, random_between(200, 300)), filters, 3, 1, 1),
        plain_layer(SHAPE(batch, 9, random_between(100, 300), 17), 20, 3, 1, 1),
        depthwise,
    };
    check_layer(layers[case_index % COUNT_OF(layers)]);
}

static void empty_shapes(void)
{
    int64_t sizes[] = {2, 5, 6};
    sizes[case_index % 3] = 0;
    check_layer(plain_layer(SHAPE(sizes[0], 4, 4, sizes[1]), sizes[2], 3, 1, 1));
}

/* Strict math keeps them, and any math keeps a subnormal scale of normal values. */
static void subnormals_that_must_count(void)
{
    int64_t channels = case_index % 2 ? 1 : 40;
    layer l = pointwise_groups(3, channels);
    ht_tensor x = dense_input(HT_F32, filled(l.x, 0x1p-130));
    ht_tensor w = dense_input(HT_F32, filled(l.w, 0x1p10));
    check_constant_result(&l, &x, &w, HT_MATH_STRICT, (double)channels * 0x1p-120);

    x = dense_input(HT_F16, filled(l.x, 0x1p10));
    w = dense_input(HT_F16, filled(l.w, 0x1p10));
    give_one_scale(case_index / 2 % 2 ? &x : &w, 0x1p-130);
    check_constant_result(&l, &x, &w, HT_MATH_DEFAULT, (double)channels * 0x1p-110);
}

static void assert_first_image_is_as_alone(const layer *l, const ht_tensor *out, const ht_tensor *x,
                                           const ht_tensor *w)
{
    ht_conv2d_options options = options_for(l);
    options.math = HT_MATH_STRICT;
    ht_tensor first = ht_slice(*x, 0, 0, 1), first_out = ht_slice(*out, 0, 0, 1);
    MUST(ht_conv2d(target, out, x, w, NULL, &options));
    array among_others = values_of(&first_out);
    MUST(ht_conv2d(target, &first_out, &first, w, NULL, &options));
    array alone = values_of(&first_out);
    assert_memory_equal(among_others.at, alone.at, (size_t)alone.count * sizeof *alone.at);
}

/* Such gaps vanish from a batch of one, so they must not choose the route. */
static void strict_bits_ignore_gaps_between_results(void)
{
    int64_t channels = 2 + case_index;
    layer l = plain_layer(SHAPE(2, 14, 40, channels), channels, 7, 1, 3);
    l.geometry.groups = channels;
    l.w.n[3] = 1;
    ht_tensor x = dense_input(HT_F32, normal_array(l.x, 1));
    ht_tensor w = dense_input(HT_F32, normal_array(l.w, 1));
    ht_tensor all = dense_result(HT_F32, SHAPE(2, 15, 40, channels + 1));
    ht_tensor out = ht_slice(ht_slice(all, 1, 0, 14), 3, 0, channels);
    assert_first_image_is_as_alone(&l, &out, &x, &w);
}

/* Each sum underflows, to a zero whose sign shows how its patch was read. */
static void strict_bits_ignore_gaps_between_images(void)
{
    layer l = plain_layer(SHAPE(2, 8, 8, 64), 16, 1, 2, 0);
    ht_tensor all = dense_input(HT_F32, filled(SHAPE(2, 9, 8, 64), 0x1p-100));
    ht_tensor x = ht_slice(all, 1, 0, 8), w = dense_input(HT_F32, filled(l.w, -0x1p-100));
    ht_tensor out = dense_result(HT_F32, place_layer(&l).out);
    assert_first_image_is_as_alone(&l, &out, &x, &w);
}

static void known_corners(void)
{
    ht_tensor x = dense_input(HT_F16, reshaped(VECTOR(1, 2, 3, 4), SHAPE(1, 2, 2, 1)));
    ht_tensor w = dense_input(HT_F16, reshaped(VECTOR(1, 1, 1, 2), SHAPE(1, 2, 2, 1)));
    ht_tensor out = dense_result(HT_F16, SHAPE(1, 1, 1, 1));
    RUN(ht_conv2d(target, &out, &x, &w, NULL, NULL), &out);
    assert_values(&out, VECTOR(14));

    x = dense_input(HT_F16, reshaped(VECTOR(1, 2, 3, 4, 5, 6, 7), SHAPE(1, 1, 7, 1)));
    w = dense_input(HT_F16, reshaped(VECTOR(1, 10), SHAPE(1, 1, 2, 1)));
    out = dense_result(HT_F16, SHAPE(1, 1, 2, 1));
    ht_conv2d_options options = ht_conv2d_defaults();
    options.geometry.stride[1] = 3;
    RUN(ht_conv2d(target, &out, &x, &w, NULL, &options), &out);
    assert_values(&out, VECTOR(21, 54));
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(random_geometry, 250),
        RANDOM(many_patches, 16),
        RANDOM(unpadded_layers, 30),
        RANDOM(small_padded_layers, 24),
        EACH(infinite_weights_meet_all_padding, 8),
        RANDOM(strided_pointwise_layers, 30),
        RANDOM(common_layers, 40),
        EACH(empty_shapes, 12),
        EACH(subnormals_that_must_count, 8),
        EACH(strict_bits_ignore_gaps_between_results, 4),
        ONCE(strict_bits_ignore_gaps_between_images),
        ONCE(known_corners),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
