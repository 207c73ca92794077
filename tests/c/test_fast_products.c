/* The int16 bound, and the edges of the products' fast routes. */
#include "support/products.h"
#include "support/support.h"

static ht_tensor linear_as(ht_math math, const ht_tensor *x, const ht_tensor *w, bool packs)
{
    ht_tensor out = dense_result(HT_F32, SHAPE(x->shape[0], w->shape[0]));
    ht_linear_options options = ht_linear_defaults();
    options.math = math;
    if (!packs) {
        RUN(ht_linear(target, &out, x, w, NULL, &options), &out);
        return out;
    }
    ht_pack_options pack_options = ht_pack_defaults();
    pack_options.math = math;
    ht_packed *packed;
    MUST(ht_pack(target, &packed, w, &pack_options));
    RUN(ht_linear_packed(target, &out, x, packed, NULL, &options), &out);
    ht_packed_destroy(packed);
    return out;
}

static ht_tensor check_fast(array x_values, array w_values)
{
    ht_tensor x = dense_input(HT_F32, x_values), w = dense_input(HT_F32, w_values);
    product p = reference_product(values_of(&x), values_of(&w), FAST_MATH_ERROR);
    force_route("gemm int16");
    ht_tensor out = linear_as(HT_MATH_FAST, &x, &w, case_index % 2);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
    return out;
}

/* Equal elements all round the same way, and parallel rows give the largest int32 sums. Six spikes
 * are too many to be outliers, so they take the largest int16, which the crossed tile adds. */
static array parallel_rows(int64_t rows, int64_t depth)
{
    array values = filled(SHAPE(rows, depth), 1);
    for (int64_t row = 0; row < rows; row++) {
        double spike = row % 2 ? 1 : exp2(random_uniform(0, 17));
        int64_t spikes = row % 4 ? 2 : 6;
        for (int64_t i = 0; i < depth; i++)
            values.at[row * depth + i] = (row % 3 ? 1 : -1) * (i % 512 < spikes ? spike : 1);
    }
    return values;
}

static void int16_keeps_its_bound_where_errors_line_up(void)
{
    int64_t depth = PICK(512, 1024, random_between(400, 512), random_between(32, 1500));
    check_fast(parallel_rows(20, depth), parallel_rows(40, depth));
}

static void int16_is_as_fine_as_f16_on_gaussian_data(void)
{
    array x = normal_array(SHAPE(32, 1024), 1), w = normal_array(SHAPE(64, 1024), 1);
    ht_tensor out = check_fast(x, w);
    array exact = reference_product(x, w, 0).exact;
    assert_true(distance(values_of(&out).at, exact.at, exact.count) <
                0x1p-12 * norm(exact.at, exact.count));
}

/* Past 16,384 columns x is read in parts, and an earlier part may be the one that does not fit. */
static void what_int16_cannot_hold_is_redone_without_touching_the_rest(void)
{
    int64_t depth = case_index < 2 ? 16500 : random_between(32, 1200);
    array x = normal_array(SHAPE(17, depth), 1), w = normal_array(SHAPE(33, depth), 1);
    w.at[0] = -1e-7; /* far below a step, yet its product with infinity is not NaN */
    ht_tensor before = check_fast(x, w);
    double factor = PICK_REAL(1e30, 1e-30, INFINITY, NAN);
    for (int64_t i = 0; i < (isfinite(factor) ? depth : 1); i++)
        x.at[i] *= factor;
    ht_tensor after = check_fast(x, w);
    before = ht_slice(before, 0, 1, 17);
    after = ht_slice(after, 0, 1, 17);
    assert_same_bits(&before, &after);
    w.at[random_between(0, w.count - 1)] = PICK_REAL(1e-5 / factor, -INFINITY);
    check_fast(normal_array(x.shape, 1), w);
}

/* Some targets decode FP8 too small by a power of two, and make that up in x where they can. */
static void a_huge_row_does_not_change_its_neighbours(void)
{
    int64_t depth = random_size(300) + 1, columns = random_size(100);
    array x_values = normal_array(SHAPE(2, depth), 1);
    ht_tensor w = strided_input("w", random_fp8_type(), normal_array(SHAPE(columns, depth), 0.01));
    ht_tensor x = dense_input(HT_F32, x_values);
    ht_tensor before = ht_select(linear_as(HT_MATH_DEFAULT, &x, &w, case_index % 2), 0, 0);
    x_values.at[depth] = 3e38;
    set_values(&x, x_values);
    ht_tensor out = linear_as(HT_MATH_DEFAULT, &x, &w, case_index % 2);
    ht_tensor after = ht_select(out, 0, 0);
    assert_same_bits(&before, &after);
    product p = reference_product(values_of(&x), values_of(&w), 0);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
}

/* Sliced weights begin within a block of scales, which moves every segment's end. */
static void segments_begin_anywhere(void)
{
    int64_t block = PICK(32, 64, 96, 128), depth = PICK(700, 4200), rows = PICK(1, 3, 7, 10, 20);
    ht_dtype type = PICK(HT_BF16, random_fp8_type(), random_fp8_type());
    array scales = normal_array(SHAPE(5, (depth - 1) / block + 1), 1);
    ht_tensor codes = one_in(2) ? dense_result(type, SHAPE(70, depth))
                                : ht_transpose(dense_result(type, SHAPE(depth, 70)), 0, 1);
    set_values(&codes, normal_array(SHAPE(70, depth), 1));
    ht_tensor w = ht_block_scaled(codes, dense_input(HT_F32, scales), 16, block);
    w = ht_slice(ht_slice(w, 1, PICK(0, 1, 2, 32, 64), depth - PICK(0, 1)), 0, PICK(0, 3), 70);
    note_tensor("w", &w);
    ht_tensor x = dense_input(PICK(HT_BF16, HT_F16), normal_array(SHAPE(rows, w.shape[1]), 1));
    ht_tensor out = linear_as(HT_MATH_DEFAULT, &x, &w, one_in(2));
    product p = reference_product(values_of(&x), values_of(&w), 0);
    assert_rounded(&out, p.exact, p.slack, NEAREST);
}

/* Strict math, which test_conv2d.c holds to float64, is the reference for larger layers. */
static array strict_conv(const ht_tensor *x, const ht_tensor *w, extents shape,
                         ht_conv2d_options options)
{
    ht_tensor out = dense_result(HT_F32, shape);
    options.math = HT_MATH_STRICT;
    MUST(ht_conv2d(target, &out, x, w, NULL, &options));
    return values_of(&out);
}

static array squares_of(array values)
{
    array squares = zeros(values.shape);
    for (int64_t i = 0; i < values.count; i++)
        squares.at[i] = values.at[i] * values.at[i];
    return squares;
}

/* Loudness jumps between pixels by about as much as the guard allows, so both routes get tiles.
 * Each result must be written once, or `add` would count twice. */
static void winograd_shares_an_image_with_the_direct_route(void)
{
    int64_t channels = PICK(32, 200, 512), side = channels == 32 ? 42 : 19, filters = 33;
    array x_values = normal_array(SHAPE(2, side, side, channels), 1);
    for (int64_t pixel = 0; pixel < x_values.count; pixel += channels) {
        double loudness = one_in(30) ? random_uniform(20, 70) : 1;
        for (int64_t i = pixel; i < pixel + channels; i++)
            x_values.at[i] = (fabs(x_values.at[i]) + 1) * loudness;
    }
    ht_tensor x = strided_input("x", HT_F16, x_values);
    ht_tensor w = strided_input("w", HT_F16, normal_array(SHAPE(filters, 3, 3, channels), 0.01));
    ht_conv2d_options options = ht_conv2d_defaults();
    options.geometry.padding[0][0] = options.geometry.padding[1][1] = 2;
    extents shape = SHAPE(2, side, side, filters);
    array exact = strict_conv(&x, &w, shape, options), w_values = values_of(&w);
    ht_tensor squares = dense_input(HT_F32, squares_of(values_of(&x)));
    ht_tensor ones = dense_input(HT_F32, filled(SHAPE(1, 3, 3, channels), 1));
    array energies = strict_conv(&squares, &ones, SHAPE(2, side, side, 1), options);

    array slack = zeros(shape);
    for (int64_t filter = 0; filter < filters; filter++) {
        double size = norm(w_values.at + filter * 9 * channels, 9 * channels);
        for (int64_t i = filter; i < slack.count; i += filters) {
            slack.at[i] = 0x1p-12 * sqrt(energies.at[i / filters] / (double)(9 * channels)) * size;
            exact.at[i] += 1;
        }
    }
    ht_tensor out = dense_input(HT_F16, filled(shape, 1));
    options.add = &out;
    RUN(ht_conv2d(target, &out, &x, &w, NULL, &options), &out);
    assert_rounded(&out, exact, slack, NEAREST);
}

/* Each group is a convolution of its own, and small integers leave no room for error. The layers
 * are large enough to be cut along every axis. */
static void narrow_groups_match_separate_layers(void)
{
    int64_t channels = PICK(1, 1, 1, 2, 4), filters = PICK(channels, channels, 3),
            taps = PICK(3, 5);
    int64_t groups = PICK(20, 70, 210) / filters, shape[4];
    extents sides = case_index % 2 ? SHAPE(1, 5, 330) : SHAPE(1, 70, 25);
    ht_tensor x = strided_input("x", random_type(),
                                integer_array(joined(sides, SHAPE(groups * channels)), -3, 3));
    ht_tensor w =
        dense_input(HT_F16, integer_array(SHAPE(groups * filters, taps, taps, channels), -3, 3));
    ht_conv2d_options options = ht_conv2d_defaults();
    for (int axis = 0; axis < 2; axis++) {
        options.geometry.stride[axis] = PICK(1, 1, 2, 3);
        options.geometry.dilation[axis] = PICK(1, 1, 1, 9);
        options.geometry.padding[axis][0] = options.geometry.padding[axis][1] = HT_SAME_PADDING;
    }
    ht_conv2d_options grouped = options;
    grouped.geometry.groups = groups;
    MUST(ht_conv2d_shape(shape, x.shape, w.shape, &grouped.geometry));
    ht_tensor out = dense_result(HT_F32, SHAPE(shape[0], shape[1], shape[2], shape[3]));
    RUN(ht_conv2d(target, &out, &x, &w, NULL, &grouped), &out);
    for (int64_t group = groups - 1; group >= 0; group -= random_between(1, 9)) {
        ht_tensor own_x = ht_slice(x, 3, group * channels, (group + 1) * channels);
        ht_tensor own_w = ht_slice(w, 0, group * filters, (group + 1) * filters);
        ht_tensor own = ht_slice(out, 3, group * filters, (group + 1) * filters);
        assert_values(&own, strict_conv(&own_x, &own_w, shape_of(&own), options));
    }
}

static void strict_math_gives_an_image_the_bits_that_it_has_alone(void)
{
    int64_t groups = PICK(1, 1, 24), side = random_between(3, 9);
    ht_tensor x = strided_input("x", random_type(), normal_array(SHAPE(3, side, 3, 24), 1));
    ht_tensor w = strided_input("w", random_type(), normal_array(SHAPE(48, 3, 3, 24 / groups), 1));
    ht_conv2d_options options = ht_conv2d_defaults();
    options.geometry.groups = groups;
    array all = strict_conv(&x, &w, SHAPE(3, side - 2, 1, 48), options);
    ht_tensor first = ht_slice(x, 0, 0, 1);
    array alone = strict_conv(&first, &w, SHAPE(1, side - 2, 1, 48), options);
    assert_memory_equal(all.at, alone.at, (size_t)alone.count * sizeof *alone.at);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(int16_keeps_its_bound_where_errors_line_up, 16),
        EACH(int16_is_as_fine_as_f16_on_gaussian_data, 2),
        RANDOM(what_int16_cannot_hold_is_redone_without_touching_the_rest, 12),
        RANDOM(a_huge_row_does_not_change_its_neighbours, 40),
        RANDOM(segments_begin_anywhere, 40),
        RANDOM(winograd_shares_an_image_with_the_direct_route, 4),
        RANDOM(narrow_groups_match_separate_layers, 12),
        RANDOM(strict_math_gives_an_image_the_bits_that_it_has_alone, 12),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
