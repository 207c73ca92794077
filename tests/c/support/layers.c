#include "layers.h"

#include "support.h"

placement place_layer(const layer *l)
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
    placement p = place_layer(l);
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

product reference_conv(const layer *l, array x, array w, double norm_error)
{
    extents shape = place_layer(l).out;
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

double promised_error(const layer *l, ht_math math, ht_dtype out_type)
{
    if (math == HT_MATH_STRICT || (math == HT_MATH_DEFAULT && out_type == HT_F32))
        return 0;
    double of_the_rms = 0x1p-12 / sqrt(fmax(1, (double)(l->w.n[1] * l->w.n[2] * l->w.n[3])));
    return of_the_rms + math_error(math);
}

void run_conv(const ht_tensor *out, const ht_tensor *x, const ht_tensor *w, const ht_tensor *bias,
              const ht_conv2d_options *options)
{
    if (one_in(2)) {
        RUN(ht_conv2d(target, out, x, w, bias, options), out);
        return;
    }
    ht_pack_options pack_options = ht_pack_defaults();
    pack_options.geometry.groups = options->geometry.groups;
    pack_options.compact = one_in(2);
    bool told = one_in(2);
    if (told) {
        pack_options.math = options->math;
        pack_options.geometry = options->geometry;
    }
    note("packed%s, %s the options; ", pack_options.compact ? " compactly" : "",
         told ? "with" : "without");
    ht_packed *packed;
    RUN(ht_pack(target, &packed, w, &pack_options), NULL);
    set_values(w, filled(shape_of(w), NAN));
    RUN(ht_conv2d_packed(target, out, x, packed, bias, options), out);
    ht_packed_destroy(packed);
}

ht_conv2d_options options_for(const layer *l)
{
    ht_conv2d_options options = ht_conv2d_defaults();
    options.geometry = l->geometry;
    for (int axis = 0; axis < 2; axis++)
        note("\n  stride %" PRId64 ", dilation %" PRId64 ", padding (%" PRId64 ", %" PRId64 "); ",
             l->geometry.stride[axis], l->geometry.dilation[axis], l->geometry.padding[axis][0],
             l->geometry.padding[axis][1]);
    return options;
}

void check_conv(const layer *l, const ht_tensor *x, const ht_tensor *w, ht_dtype out_type)
{
    ht_conv2d_options options = options_for(l);
    options.math = random_math();
    epilogue *e = random_scaled_epilogue(out_type, place_layer(l).out);
    options.activation = e->activation;
    options.rounding = e->rounding;
    options.add = e->add;
    options.output_scale = e->scale;
    product p =
        reference_conv(l, values_of(x), values_of(w), promised_error(l, options.math, out_type));
    run_conv(&e->out, x, w, e->bias, &options);
    assert_product(e, p);
}

void check_layer(layer l)
{
    int64_t shape[4];
    MUST(ht_conv2d_shape(shape, l.x.n, l.w.n, &l.geometry));
    assert_memory_equal(shape, place_layer(&l).out.n, sizeof shape);

    ht_dtype usual = random_type();
    ht_tensor x = random_input("x", usual, normal_array(l.x, 1));
    ht_tensor w = random_input("w", PICK(usual, random_type()), normal_array(l.w, 0.25));
    check_conv(&l, &x, &w, PICK(usual, HT_F16, random_type()));
}

layer plain_layer(extents x, int64_t filters, int64_t kernel, int64_t stride, int64_t padding)
{
    return (layer){x,
                   SHAPE(filters, kernel, kernel, x.n[3]),
                   {{stride, stride}, {1, 1}, {{padding, padding}, {padding, padding}}, 1}};
}

layer random_layer(int64_t groups, int64_t channels, int64_t filters)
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

void check_plain_conv(const layer *l, const ht_tensor *x, const ht_tensor *w, ht_dtype out_type)
{
    ht_tensor out = dense_result(out_type, place_layer(l).out);
    ht_conv2d_options options = options_for(l);
    product p =
        reference_conv(l, values_of(x), values_of(w), promised_error(l, HT_MATH_DEFAULT, out_type));
    run_conv(&out, x, w, NULL, &options);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
}

void check_dense_layer(layer l)
{
    ht_dtype type = PICK(HT_BF16, HT_BF16, HT_F16, HT_F32, random_type());
    ht_tensor x = dense_input(type, normal_array(l.x, 1));
    ht_tensor w = dense_input(type, normal_array(l.w, 0.25));
    check_plain_conv(&l, &x, &w, PICK(HT_BF16, HT_F16, HT_F32));
}

void give_one_scale(ht_tensor *tensor, double scale)
{
    tensor->scales = (ht_scales){
        .data = dense_input(HT_F32, VECTOR(scale)).data, .dtype = HT_F32, .block = {1, 1, 1, 1}};
}

layer pointwise_groups(int64_t groups, int64_t channels)
{
    layer l = plain_layer(SHAPE(1, 4, 9, groups * channels), groups, 1, 1, 0);
    l.geometry.groups = groups;
    l.w.n[3] = channels;
    return l;
}

void check_constant_result(const layer *l, const ht_tensor *x, const ht_tensor *w, ht_math math,
                           double expected)
{
    ht_tensor out = dense_result(PICK(HT_BF16, HT_BF16, HT_F32), place_layer(l).out);
    ht_conv2d_options options = options_for(l);
    options.math = math;
    run_conv(&out, x, w, NULL, &options);
    assert_values(&out, filled(place_layer(l).out, expected));
}
