/* Convolutions with few filters in a group, and in PyTorch's order of axes. */
#include "support/layers.h"
#include "support/support.h"

static ht_tensor image(ht_dtype type, extents shape, bool channels_first)
{
    if (!channels_first)
        return dense_result(type, shape);
    ht_tensor planes = dense_result(type, SHAPE(shape.n[0], shape.n[3], shape.n[1], shape.n[2]));
    return ht_transpose(ht_transpose(planes, 1, 2), 2, 3);
}

typedef struct operands {
    ht_tensor x, w, out;
} operands;

static operands dense_operands(const layer *l, bool channels_first)
{
    ht_dtype type = PICK(HT_BF16, HT_BF16, HT_F16, HT_F32, random_fp8_type());
    operands all = {
        image(type, l->x, channels_first), image(one_in(6) ? random_type() : type, l->w, one_in(2)),
        image(PICK(HT_BF16, HT_F16, HT_F32), place_layer(l).out, channels_first != one_in(8))};
    set_values(&all.x, normal_array(l->x, 1));
    set_values(&all.w, normal_array(l->w, 0.25));
    note_tensor("x", &all.x);
    note_tensor("w", &all.w);
    note_tensor("out", &all.out);
    return all;
}

/* Mostly with an epilogue that kernels apply themselves. */
static void check_operands(const layer *l, const operands *all)
{
    extents shape = place_layer(l).out;
    ht_tensor bias = dense_input(HT_F32, normal_array(SHAPE(l->w.n[0]), 1));
    ht_conv2d_options options = options_for(l);
    options.math = one_in(8) ? HT_MATH_STRICT : HT_MATH_DEFAULT;
    options.activation = PICK(HT_NO_ACTIVATION, HT_NO_ACTIVATION, HT_RELU, random_activation());
    epilogue e = {all->out, .bias = one_in(2) ? &bias : NULL, .activation = options.activation};
    e.biases = values_or(e.bias, shape, 0);
    if (one_in(6)) {
        set_values(&all->out, normal_array(shape, 1));
        e.add = options.add = &all->out;
    }
    e.addends = values_or(e.add, shape, 0);
    product p = reference_conv(l, values_of(&all->x), values_of(&all->w),
                               promised_error(l, options.math, all->out.dtype));
    run_conv(&all->out, &all->x, &all->w, e.bias, &options);
    assert_product(&e, p);
}

static void check_in_some_form(layer l, bool channels_first)
{
    if (one_in(5)) {
        check_layer(l);
        return;
    }
    operands all = dense_operands(&l, channels_first);
    if (one_in(6))
        add_random_scales(&all.x);
    if (one_in(6))
        check_conv(&l, &all.x, &all.w, random_type());
    else
        check_operands(&l, &all);
}

static layer enlarged(layer l, int64_t lines, int64_t columns)
{
    l.x.n[1] += lines * l.geometry.stride[0];
    l.x.n[2] += columns * l.geometry.stride[1];
    return l;
}

static layer thin_layer(void)
{
    layer l =
        random_layer(PICK(1, 1, 2, random_size(7)), random_size(PICK(9, 9, 40)), random_size(14));
    l.x.n[0] = PICK(1, 1, 2);
    return enlarged(l, random_between(2, 8), random_between(10, 40));
}

static void few_filters(void)
{
    check_in_some_form(thin_layer(), one_in(2));
}

/* Many lines or long ones, or many channels, groups or filters. */
static void more_than_one_task_holds(void)
{
    const int64_t sizes[][5] = {{1, 3, 3, 150, 20},  {2, 2, 2, 0, 900}, {1, 301, 2, 10, 20},
                                {40, 4, 3, 5, 20},   {21, 5, 3, 5, 20}, {1, 4, 110, 5, 30},
                                {2, 70, 100, 12, 30}};
    const int64_t *size = sizes[case_index % COUNT_OF(sizes)];
    layer l = random_layer(size[0], size[1], size[2]);
    l.x.n[0] = 1;
    for (int axis = 1; axis < 3; axis++) /* to keep the reference quick */
        l.w.n[axis] = size[2] > 3 ? 1 : l.w.n[axis];
    check_in_some_form(enlarged(l, size[3], size[4]), size[2] > 3 || one_in(2));
}

/* Many heights of filter, at both strides, in one task or many. */
static void planar_depthwise_layers(void)
{
    bool is_large = one_in(8);
    layer l = random_layer(is_large ? 3 : random_size(PICK(6, 6, 140)), 1, 1);
    l.w.n[1] = 1 + case_index % 11;
    l.x.n[1] = (l.w.n[1] - 1) * l.geometry.dilation[0] + 1;
    l.geometry.stride[0] = l.geometry.stride[1] = 1 + case_index / 11 % 2;
    if (is_large)
        l.x.n[0] = l.w.n[2] = 1;
    l = enlarged(l, is_large ? 40 : random_size(l.x.n[3] > 6 ? 7 : 20),
                 is_large ? 450 : 10 + random_size(l.x.n[3] > 6 ? 7 : 40));
    check_in_some_form(l, true);
}

/* They fill only a part of a vector. */
static void depthwise_layers_of_few_channels(void)
{
    layer l = random_layer(PICK(2 + case_index % 10, 1 + random_size(40)), 1, 1);
    l.geometry.stride[0] = l.geometry.stride[1] = 1;
    check_in_some_form(enlarged(l, random_size(40), random_size(40)), false);
}

/* Groups, lines and the two channels of a pair all lie beside each other in memory. */
static void non_finite_pixels_reach_only_their_own_results(void)
{
    layer l =
        one_in(2) ? thin_layer() : enlarged(random_layer(random_size(5), 1, 1), 9, random_size(40));
    operands all = dense_operands(&l, one_in(2));
    array x = normal_array(l.x, 1);
    for (int i = 0; i < 12; i++)
        x.at[random_between(0, x.count - 1)] = NAN;
    set_values(&all.x, x);
    check_operands(&l, &all);
}

static void the_thread_count_changes_no_bit(void)
{
    layer l = case_index % 3 ? random_layer(PICK(1, 3), random_size(80), random_size(9))
                             : random_layer(random_size(20), 1, 1);
    l.geometry.stride[0] = l.geometry.stride[1];
    l = enlarged(l, 30, 30);
    operands all = dense_operands(&l, one_in(2));
    ht_conv2d_options options = options_for(&l);
    const char *expected = NULL;
    for (int threads = 1; threads < 8; threads += 3) {
        ht_context_options wanted = ht_context_defaults();
        wanted.threads = threads;
        ht_context *context = new_context(wanted);
        set_values(&all.out, zeros(shape_of(&all.out)));
        MUST(ht_conv2d(context, &all.out, &all.x, &all.w, NULL, &options));
        ht_context_destroy(context);
        expected = expected ? expected : bytes_of(&all.out);
        assert_has_bytes(&all.out, expected);
    }
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(few_filters, 120),
        RANDOM(more_than_one_task_holds, 21),
        RANDOM(planar_depthwise_layers, 66),
        RANDOM(depthwise_layers_of_few_channels, 40),
        RANDOM(non_finite_pixels_reach_only_their_own_results, 40),
        RANDOM(the_thread_count_changes_no_bit, 9),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
