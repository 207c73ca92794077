/* ht_conv2d, and its packed weights. */
#include "support/products.h"
#include "support/support.h"

typedef struct layer {
    extents x, w;
    ht_conv_geometry geometry;
} layer;

/* The shape of the result, and the padding before each axis. */
typedef struct placement {
    extents out;
    int64_t before[2];
} placement;

static placement place(const layer *l)
{
    placement p = {.out = SHAPE(l->x.n[0], 0, 0, l->w.n[0])};
    for (int axis = 0; axis < 2; axis++) {
        int64_t size = l->x.n[1 + axis], stride = l->geometry.stride[axis];
        int64_t reach = (l->w.n[1 + axis] - 1) * l->geometry.dilation[axis] + 1;
        const int64_t *padding = l->geometry.padding[axis];
        if (padding[0] == HT_SAME_PADDING) {
            p.out.n[1 + axis] = (size + stride - 1) / stride;
            int64_t missing = (p.out.n[1 + axis] - 1) * stride + reach - size;
            p.before[axis] = missing > 0 ? missing / 2 : 0;
        } else {
            p.out.n[1 + axis] = (size + padding[0] + padding[1] - reach) / stride + 1;
            p.before[axis] = padding[0];
        }
    }
    return p;
}

/* One row for each output pixel. */
static array patches_of(const layer *l, array x, int64_t group)
{
    placement p = place(l);
    const ht_conv_geometry *g = &l->geometry;
    int64_t taps = l->w.n[1] * l->w.n[2], channels = l->w.n[3];
    array patches = zeros(SHAPE(p.out.n[0] * p.out.n[1] * p.out.n[2], taps * channels));
    for (int64_t i = 0; i < patches.shape.n[0] * taps; i++) {
        int64_t pixel = i / taps, tap = i % taps, image = pixel / p.out.n[2] / p.out.n[1];
        int64_t row = pixel / p.out.n[2] % p.out.n[1] * g->stride[0] +
                      tap / l->w.n[2] * g->dilation[0] - p.before[0];
        int64_t column =
            pixel % p.out.n[2] * g->stride[1] + tap % l->w.n[2] * g->dilation[1] - p.before[1];
        if (row < 0 || row >= l->x.n[1] || column < 0 || column >= l->x.n[2])
            continue;
        int64_t start = ((image * l->x.n[1] + row) * l->x.n[2] + column) * l->x.n[3];
        memcpy(patches.at + i * channels, x.at + start + group * channels,
               (size_t)channels * sizeof(double));
    }
    return patches;
}

static product reference_conv(const layer *l, array x, array w, double norm_error)
{
    extents shape = place(l).out;
    product all = {zeros(shape), zeros(shape)};
    int64_t filters = l->w.n[0] / l->geometry.groups, depth = l->w.n[1] * l->w.n[2] * l->w.n[3];
    for (int64_t group = 0; group < l->geometry.groups; group++) {
        array own = array_from(SHAPE(filters, depth), w.at + group * filters * depth);
        product one = reference_product(patches_of(l, x, group), own, norm_error);
        for (int64_t i = 0; i < one.exact.count; i++) {
            int64_t at = i / filters * l->w.n[0] + group * filters + i % filters;
            all.exact.at[at] = one.exact.at[i];
            all.slack.at[at] = one.slack.at[i];
        }
    }
    return all;
}

/* Beyond plain f32, relative to the norms of the patch and the filter. */
static double promised_error(const layer *l, ht_math math, ht_dtype out_type)
{
    if (math == HT_MATH_STRICT || (math == HT_MATH_DEFAULT && out_type == HT_F32))
        return 0;
    double of_the_rms = 0x1p-12 / sqrt(fmax(1, (double)(l->w.n[1] * l->w.n[2] * l->w.n[3])));
    return of_the_rms + (math == HT_MATH_FAST ? FAST_MATH_ERROR : 0);
}

static void run_conv(const ht_tensor *out, const ht_tensor *x, const ht_tensor *w,
                     const ht_tensor *bias, const ht_conv2d_options *options)
{
    if (one_in(2)) {
        RUN(ht_conv2d(target, out, x, w, bias, options), out);
        return;
    }
    ht_pack_options pack_options = ht_pack_defaults();
    pack_options.geometry.groups = options->geometry.groups;
    bool told = one_in(2);
    if (told) {
        pack_options.math = options->math;
        pack_options.geometry = options->geometry;
    }
    note("packed, %s the options; ", told ? "with" : "without");
    ht_packed *packed;
    RUN(ht_pack(target, &packed, w, &pack_options), NULL);
    set_values(w, filled(shape_of(w), NAN));
    RUN(ht_conv2d_packed(target, out, x, packed, bias, options), out);
    ht_packed_destroy(packed);
}

static ht_conv2d_options options_for(const layer *l)
{
    ht_conv2d_options options = ht_conv2d_defaults();
    options.geometry = l->geometry;
    for (int axis = 0; axis < 2; axis++)
        note("\n  stride %" PRId64 ", dilation %" PRId64 ", padding (%" PRId64 ", %" PRId64 "); ",
             l->geometry.stride[axis], l->geometry.dilation[axis], l->geometry.padding[axis][0],
             l->geometry.padding[axis][1]);
    return options;
}

static void check_conv(const layer *l, const ht_tensor *x, const ht_tensor *w, ht_dtype out_type)
{
    ht_conv2d_options options = options_for(l);
    options.math = random_math();
    epilogue *e = random_epilogue(out_type, place(l).out);
    options.activation = e->activation;
    options.rounding = e->rounding;
    options.add = e->add;
    product p =
        reference_conv(l, values_of(x), values_of(w), promised_error(l, options.math, out_type));
    run_conv(&e->out, x, w, e->bias, &options);
    assert_product(e, p);
}

static void check_layer(layer l)
{
    int64_t shape[4];
    MUST(ht_conv2d_shape(shape, l.x.n, l.w.n, &l.geometry));
    assert_memory_equal(shape, place(&l).out.n, sizeof shape);

    ht_dtype usual = random_type();
    ht_tensor x = random_input("x", usual, normal_array(l.x, 1));
    ht_tensor w = random_input("w", PICK(usual, random_type()), normal_array(l.w, 0.25));
    check_conv(&l, &x, &w, PICK(usual, HT_F16, random_type()));
}

static layer plain_layer(extents x, int64_t filters, int64_t kernel, int64_t stride,
                         int64_t padding)
{
    return (layer){x,
                   SHAPE(filters, kernel, kernel, x.n[3]),
                   {{stride, stride}, {1, 1}, {{padding, padding}, {padding, padding}}, 1}};
}

static layer random_layer(int64_t groups, int64_t channels, int64_t filters)
{
    layer l = {SHAPE(random_size(3), 0, 0, groups * channels),
               SHAPE(groups * filters, 0, 0, channels),
               {.groups = groups}};
    bool same = one_in(5);
    for (int axis = 0; axis < 2; axis++) {
        int64_t kernel = l.w.n[1 + axis] = PICK(1, 3, 3, random_size(7));
        int64_t dilation = l.geometry.dilation[axis] = PICK(1, 1, 1, 2, 3);
        int64_t *padding = l.geometry.padding[axis];
        for (int side = 0; side < 2; side++)
            padding[side] = same ? HT_SAME_PADDING : PICK(0, 0, kernel / 2, random_size(5));
        int64_t least = same ? 1 : (kernel - 1) * dilation + 1 - padding[0] - padding[1];
        l.x.n[1 + axis] = (least > 1 ? least : 1) + random_size(12) - 1;
        l.geometry.stride[axis] = PICK(1, 1, 1, 2, random_size(5));
    }
    return l;
}

static void random_geometry(void)
{
    check_layer(random_layer(PICK(1, 1, random_size(4)), random_size(24), random_size(40)));
}

static void depthwise_layers(void)
{
    check_layer(random_layer(random_size(80), 1, PICK(1, 1, 1, 2, 3)));
}

static void check_plain_conv(const layer *l, const ht_tensor *x, const ht_tensor *w,
                             ht_dtype out_type)
{
    ht_tensor out = dense_result(out_type, place(l).out);
    ht_conv2d_options options = options_for(l);
    product p =
        reference_conv(l, values_of(x), values_of(w), promised_error(l, HT_MATH_DEFAULT, out_type));
    run_conv(&out, x, w, NULL, &options);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
}

/* Without strides, scales or a random epilogue, so that kernels read x and write the result where
 * they lie. */
static void check_dense_layer(layer l)
{
    ht_dtype type = PICK(HT_BF16, HT_BF16, HT_F16, HT_F32, random_type());
    ht_tensor x = dense_input(type, normal_array(l.x, 1));
    ht_tensor w = dense_input(type, normal_array(l.w, 0.25));
    check_plain_conv(&l, &x, &w, PICK(HT_BF16, HT_F16, HT_F32));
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

/* Dense words without padding, which the tile reads from x itself. */
static void unpadded_layers(void)
{
    layer l = random_layer(PICK(1, 1, 3), 16 + 2 * random_size(8), 16 + random_size(60));
    for (int axis = 0; axis < 2; axis++) {
        l.geometry.padding[axis][0] = l.geometry.padding[axis][1] = 0;
        l.x.n[1 + axis] = (l.w.n[1 + axis] - 1) * l.geometry.dilation[axis] + random_size(12);
    }
    check_dense_layer(l);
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
    ht_tensor out = dense_result(needs_range || type == HT_BF16 ? HT_BF16 : HT_F16, place(l).out);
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

static void give_one_scale(ht_tensor *tensor, double scale)
{
    tensor->scales = (ht_scales){
        .data = dense_input(HT_F32, VECTOR(scale)).data, .dtype = HT_F32, .block = {1, 1, 1, 1}};
}

static layer pointwise_groups(int64_t groups, int64_t channels)
{
    layer l = plain_layer(SHAPE(1, 4, 9, groups * channels), groups, 1, 1, 0);
    l.geometry.groups = groups;
    l.w.n[3] = channels;
    return l;
}

static void check_constant_result(const layer *l, const ht_tensor *x, const ht_tensor *w,
                                  ht_math math, double expected)
{
    ht_tensor out = dense_result(PICK(HT_BF16, HT_BF16, HT_F32), place(l).out);
    ht_conv2d_options options = options_for(l);
    options.math = math;
    run_conv(&out, x, w, NULL, &options);
    assert_values(&out, filled(place(l).out, expected));
}

/* Codes times weights leave f32's range at either end, and the image's scale brings them back. */
static void depthwise_sums_that_need_their_scale(void)
{
    int64_t channels = 1 + case_index % 3;
    bool is_large = case_index / 3 % 2;
    layer l = pointwise_groups(20, channels);
    ht_tensor x = dense_input(HT_E5M2, filled(l.x, is_large ? 0x1p15 : 0x1p-16));
    ht_tensor w = dense_input(HT_BF16, filled(l.w, is_large ? 0x1p120 : 0x1p-120));
    give_one_scale(&x, is_large ? 0x1p-35 : 0x1p36);
    check_constant_result(&l, &x, &w, HT_MATH_DEFAULT,
                          (double)channels * (is_large ? 0x1p100 : 0x1p-100));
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

static void refuses_a_bad_geometry(void)
{
    layer l = plain_layer(SHAPE(1, 5, 5, 6), 4, 3, 1, 0);
    ht_tensor x = dense_input(HT_F16, zeros(l.x)), w = dense_input(HT_F16, zeros(l.w));
    ht_tensor out = dense_result(HT_F16, place(&l).out);
    ht_conv2d_options options = ht_conv2d_defaults();
    ht_conv_geometry *g = &options.geometry;
    const struct {
        int64_t *field, value;
        const char *word;
    } bad[] = {
        {&g->stride[0], 0, "stride"},
        {&g->stride[1], -1, "stride"},
        {&g->dilation[1], 0, "dilation"},
        {&g->dilation[0], 3, "7|dilation"},
        {&g->dilation[0], INT64_MAX, "dilation|overflow|large"},
        {&g->padding[1][0], -1, "padding"},
        {&g->padding[0][1], INT64_MAX, "padding|overflow|large"},
        {&g->padding[0][0], HT_SAME_PADDING, "padding"},
        {&g->groups, 0, "groups"},
        {&g->groups, 2, "group|channels"},
        {&g->groups, 5, "groups"},
    };
    for (int i = 0; i < COUNT_OF(bad); i++) {
        *g = l.geometry;
        *bad[i].field = bad[i].value;
        int64_t shape[4];
        REFUSE(ht_conv2d_shape(shape, l.x.n, l.w.n, g), HT_BAD_VALUE, bad[i].word);
        REFUSE(ht_conv2d(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "ht_conv2d",
               bad[i].word);
    }
}

static void refuses_a_packed_weight_made_for_something_else(void)
{
    ht_tensor x = dense_input(HT_F16, zeros(SHAPE(1, 5, 5, 6)));
    ht_tensor w = dense_input(HT_F16, zeros(SHAPE(4, 3, 3, 6)));
    ht_tensor out = dense_result(HT_F16, SHAPE(1, 3, 3, 4));
    ht_pack_options options = ht_pack_defaults();
    options.geometry.stride[0] = options.geometry.stride[1] = 2;
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, &options));
    REFUSE(ht_conv2d_packed(target, &out, &x, packed, NULL, NULL), HT_BAD_VALUE, "stride");
    ht_packed_destroy(packed);

    ht_tensor matrix = ht_view2(w.data, HT_F16, 4, 54);
    MUST(ht_pack(target, &packed, &matrix, NULL));
    REFUSE(ht_conv2d_packed(target, &out, &x, packed, NULL, NULL), HT_BAD_VALUE, "w", "linear");
    ht_packed_destroy(packed);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(random_geometry, 250),
        RANDOM(depthwise_layers, 80),
        RANDOM(sliding_depthwise_layers, 44),
        RANDOM(narrow_groups, 60),
        RANDOM(deep_groups_with_few_filters, 40),
        RANDOM(many_patches, 16),
        RANDOM(unpadded_layers, 30),
        RANDOM(strided_pointwise_layers, 30),
        RANDOM(common_layers, 40),
        EACH(empty_shapes, 12),
        RANDOM(quiet_patches_beside_loud_ones, 18),
        RANDOM(tiny_and_empty_tiles, 4),
        RANDOM(dense_winograd_layers, 8),
        RANDOM(filters_and_channels_of_very_different_sizes, 4),
        RANDOM(small_integers_give_exact_answers, 6),
        RANDOM(non_finite_values_reach_only_their_own_outputs, 8),
        EACH(depthwise_sums_that_need_their_scale, 12),
        EACH(subnormals_that_must_count, 8),
        ONCE(known_corners),
        ONCE(refuses_a_bad_geometry),
        ONCE(refuses_a_packed_weight_made_for_something_else),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
