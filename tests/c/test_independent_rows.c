/* The bits of a row of a product, or of an image's convolution, do not depend on what the other
 * rows or images hold. Each case runs a call twice, and changes all but some rows in between. */
#include "support/layers.h"
#include "support/support.h"

/* Each of these sends a row down another path on some route: zeros, values that underflow, sums
 * that overflow, what int16 cannot hold, and what Winograd's guard refuses. */
static void draw_row(double *row, int64_t count)
{
    double size = PICK_REAL(1, 1, 1, 1, 0, 1e-39, 1e-33, 1e-20, 1e-6, 1e4, 1e20, 1e37);
    for (int64_t i = 0; i < count; i++)
        row[i] = size * random_normal();
    for (int64_t spots = PICK(0, 0, 1, 4); spots > 0; spots--) {
        double factor = PICK_REAL(0, 0, 1e-35, 300, 1e30, INFINITY, NAN);
        int64_t first = random_between(0, count - 1), end = first + PICK(1, random_size(count));
        for (int64_t i = first; i < end && i < count; i++)
            row[i] *= factor;
    }
}

/* An operand whose first axis has the rows, and perhaps a scale for each. */
typedef struct operand {
    ht_tensor tensor, scales;
    array values, scale_values;
    bool *is_kept;
} operand;

static void draw_rows(operand *x, bool all)
{
    int64_t rows = x->values.shape.n[0], length = x->values.count / rows;
    bool is_calm = one_in(all ? 2 : 8);
    for (int64_t row = 0; row < rows; row++) {
        if (!all && x->is_kept[row])
            continue;
        double *values = x->values.at + row * length;
        x->scale_values.at[row] = is_calm ? 0.5 : PICK_REAL(0.5, 3, 1e30, 1e-30, 0, INFINITY, NAN);
        if (is_calm && !(x->is_kept[row] && one_in(3)))
            memcpy(values, normal_array(SHAPE(length), 1).at, (size_t)length * sizeof *values);
        else
            draw_row(values, length);
    }
    ht_tensor codes = x->tensor;
    codes.scales.data = NULL;
    set_values(&codes, x->values);
    set_values(&x->scales, x->scale_values);
}

static operand random_operand(ht_dtype type, extents shape)
{
    extents grid = {shape.rank, {shape.n[0], 1, 1, 1}};
    operand x = {one_in(3) ? random_result("x", type, shape) : dense_result(type, shape),
                 dense_result(HT_F32, grid), zeros(shape), zeros(grid),
                 case_memory((size_t)shape.n[0] * sizeof(bool))};
    if (shape.rank == 2 && one_in(5))
        x.tensor = matrix_input(type, x.values);
    if (one_in(is_fp8(type) ? 2 : 8))
        x.tensor = ht_scaled(x.tensor, x.scales);
    note_tensor("x", &x.tensor);
    int64_t sure = random_between(0, shape.n[0] - 1);
    for (int64_t row = 0; row < shape.n[0]; row++)
        x.is_kept[row] = row == sure || (shape.n[0] > 2 && one_in(3));
    draw_rows(&x, true);
    return x;
}

static ht_tensor random_weights(ht_dtype usual, extents shape)
{
    ht_dtype type = PICK(usual, usual, random_type());
    array values = normal_array(shape, PICK_REAL(0.25, 0.25, 0.25, 1e-20));
    if (one_in(8))
        values.at[random_between(0, values.count - 1)] = PICK_REAL(1e30, INFINITY, NAN);
    if (one_in(2))
        return random_input("w", type, values);
    ht_tensor w = dense_input(type, values);
    if (is_fp8(type))
        give_one_scale(&w, PICK_REAL(0.01, 4, 1e20));
    note_tensor("w", &w);
    return w;
}

typedef struct call {
    enum {
        LINEAR,
        MATMUL,
        CONV2D
    } operation;
    ht_math math;
    ht_activation activation;
    ht_tensor w, bias;
    const ht_packed *packed;
    ht_conv_geometry geometry;
} call;

static void run_call(const call *c, const ht_tensor *out, const ht_tensor *x)
{
    const ht_tensor *bias = c->bias.data ? &c->bias : NULL;
    ht_linear_options linear = ht_linear_defaults();
    ht_matmul_options matmul = ht_matmul_defaults();
    ht_conv2d_options conv = ht_conv2d_defaults();
    linear.math = matmul.math = conv.math = c->math;
    linear.activation = conv.activation = c->activation;
    conv.geometry = c->geometry;
    if (c->operation == MATMUL) {
        ht_tensor b = ht_transpose(c->w, 0, 1);
        MUST(ht_matmul(target, out, x, &b, &matmul));
    } else if (c->operation == LINEAR) {
        MUST(c->packed ? ht_linear_packed(target, out, x, c->packed, bias, &linear)
                       : ht_linear(target, out, x, &c->w, bias, &linear));
    } else {
        MUST(c->packed ? ht_conv2d_packed(target, out, x, c->packed, bias, &conv)
                       : ht_conv2d(target, out, x, &c->w, bias, &conv));
    }
}

static void check_independence(call c, extents x_shape, extents w_shape, extents out_shape)
{
    ht_dtype type = PICK(HT_F32, HT_BF16, random_type());
    operand x = random_operand(type, x_shape);
    c.w = random_weights(type, w_shape);
    c.math = PICK(HT_MATH_DEFAULT, HT_MATH_FAST, random_math());
    c.activation = PICK(HT_NO_ACTIVATION, HT_RELU, random_activation());
    if (one_in(2))
        c.bias = dense_input(HT_F32, normal_array(SHAPE(w_shape.n[0]), 1));
    ht_packed *packed = NULL;
    if (c.operation != MATMUL && one_in(2)) {
        ht_pack_options options = ht_pack_defaults();
        options.math = PICK(HT_MATH_DEFAULT, c.math);
        options.geometry.groups = c.operation == CONV2D ? c.geometry.groups : 1;
        MUST(ht_pack(target, &packed, &c.w, &options));
    }
    c.packed = packed;
    ht_dtype out_type = PICK(HT_F32, HT_BF16, random_type());
    note("math %d, packed %d, result type %d; ", c.math, packed != NULL, out_type);

    ht_tensor before = dense_result(out_type, out_shape), after = dense_result(out_type, out_shape);
    run_call(&c, &before, &x.tensor);
    draw_rows(&x, false);
    run_call(&c, &after, &x.tensor);
    ht_packed_destroy(packed);
    for (int64_t row = 0; row < x_shape.n[0]; row++)
        if (x.is_kept[row]) {
            ht_tensor was = ht_select(before, 0, row), is = ht_select(after, 0, row);
            assert_same_bits(&was, &is);
        }
}

static void check_product(int64_t rows, int64_t columns, int64_t depth)
{
    check_independence((call){.operation = PICK(LINEAR, LINEAR, MATMUL)}, SHAPE(rows, depth),
                       SHAPE(columns, depth), SHAPE(rows, columns));
}

static void few_rows(void)
{
    check_product(1 + random_size(13), random_size(150), random_size(700));
}

static void many_rows(void)
{
    check_product(random_between(14, 80), random_size(150), random_size(PICK(100, 1200)));
}

/* Past 16,384 columns x is read in parts. */
static void deep_rows(void)
{
    check_product(PICK(3, 17), PICK(2, 33), 16500);
}

static void check_images(layer l)
{
    l.x.n[0] = random_between(2, 4);
    check_independence((call){CONV2D, .geometry = options_for(&l).geometry}, l.x, l.w,
                       place_layer(&l).out);
}

static void images_in_any_layer(void)
{
    int64_t groups = PICK(1, 1, 3, 20), most = groups == 1 ? 40 : groups == 3 ? 12 : 1;
    check_images(random_layer(groups, random_size(most), random_size(most)));
}

static void images_that_winograd_takes(void)
{
    extents x = SHAPE(1, PICK(4, 7, 12, 15), PICK(4, 8, 14), PICK(16, 21, 32));
    check_images(plain_layer(x, PICK(20, 32, 66), 3, 1, PICK(0, 1, 1)));
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(few_rows, 200),
        RANDOM(many_rows, 150),
        RANDOM(deep_rows, 4),
        RANDOM(images_in_any_layer, 150),
        RANDOM(images_that_winograd_takes, 100),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
