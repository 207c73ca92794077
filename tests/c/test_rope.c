/* ht_rope. Even cases pair the two halves, and odd cases pair neighbours. */
#include "support/support.h"

static ht_rope_options default_options(void)
{
    ht_rope_options options = ht_rope_defaults();
    options.interleaved = case_index % 2;
    return options;
}

static extents with_columns(extents shape, int64_t columns)
{
    shape.n[shape.rank - 1] = columns;
    return shape;
}

/* The slack allows for two scaled factors, their product and the sum, each rounded to f32. */
static void check_rope(const ht_tensor *out, const ht_tensor *x, const ht_tensor *cos,
                       const ht_tensor *sin, const ht_rope_options *options)
{
    array exact = values_of(x), slack = zeros(exact.shape);
    int64_t columns = last_of(exact.shape), pairs = last_of(shape_of(cos));
    array cosines = values_or(cos, with_columns(exact.shape, pairs), 0);
    array sines = values_or(sin, cosines.shape, 0);
    for (int64_t i = 0; x->scales.data && i < exact.count; i++)
        slack.at[i] = F32_ROUNDOFF * fabs(exact.at[i]);
    for (int64_t i = 0; i < cosines.count; i++) {
        bool interleaved = options && options->interleaved;
        int64_t first = i / pairs * columns + i % pairs * (interleaved ? 2 : 1);
        int64_t second = first + (interleaved ? 1 : pairs);
        double a = exact.at[first], b = exact.at[second], c = cosines.at[i], s = sines.at[i];
        exact.at[first] = a * c - b * s;
        exact.at[second] = b * c + a * s;
        slack.at[first] = 4 * F32_ROUNDOFF * (fabs(a * c) + fabs(b * s));
        slack.at[second] = 4 * F32_ROUNDOFF * (fabs(b * c) + fabs(a * s));
    }
    RUN(ht_rope(target, out, x, cos, sin, options), out);
    assert_rounded(out, exact, slack, options ? options->rounding : NEAREST);
}

static ht_tensor random_table(const char *name, extents shape, int64_t pairs)
{
    shape.rank--;
    array values = normal_array(joined(random_broadcast_shape(shape), SHAPE(pairs)), 1);
    return random_input(name, random_type(), values);
}

static void check_shape(extents shape)
{
    ht_rope_options options = default_options();
    options.rounding = random_rounding();
    int64_t pairs = one_in(2) ? last_of(shape) / 2 : random_between(0, last_of(shape) / 2);
    ht_tensor x =
        (one_in(2) ? strided_input : random_input)("x", random_type(), normal_array(shape, 1));
    ht_tensor out = random_result("out", random_type(), shape);
    if (one_in(4))
        out = x = strided_input("in place", random_type(), normal_array(shape, 1));
    ht_tensor cos = random_table("cos", shape, pairs), sin = random_table("sin", shape, pairs);
    check_rope(&out, &x, &cos, &sin, &options);
}

static void random_tensors(void)
{
    check_shape(random_shape((int)random_between(1, 5), 3000));
}

static void rows_longer_than_a_chunk(void)
{
    check_shape(SHAPE(PICK(1, 2), PICK(1, 3), PICK(4097, 4098, 8192, random_between(4000, 13000))));
}

/* [heads, tokens, depth], out of the rows of a joined projection. */
static ht_tensor heads_of(ht_dtype type, extents shape)
{
    array rows = normal_array(SHAPE(shape.n[1], shape.n[0] + 2, shape.n[2]), 1);
    return ht_transpose(ht_slice(dense_input(type, rows), 1, 1, shape.n[0] + 1), 0, 1);
}

/* Nothing is staged, and each pair of types that has loops of its own is common. */
static void the_layouts_of_models(void)
{
    extents shape =
        SHAPE(random_size(9), PICK(1, random_size(50)), PICK(64, 128, 2 * random_between(1, 100)));
    int64_t pairs = PICK(shape.n[2] / 2, shape.n[2] / 2, random_size(shape.n[2] / 2));
    ht_dtype type = random_type(), table_type = one_in(2) ? HT_F32 : type;
    ht_tensor x = heads_of(type, shape);
    ht_tensor cache = dense_result(one_in(4) ? random_type() : type,
                                   SHAPE(shape.n[0], shape.n[1] + 5, shape.n[2]));
    const ht_tensor outs[] = {x, heads_of(type, shape), ht_slice(cache, 1, 3, shape.n[1] + 3)};
    extents tables = SHAPE(one_in(4) ? shape.n[0] : 1, shape.n[1], pairs);
    ht_tensor cos = dense_input(table_type, normal_array(tables, 1));
    ht_tensor sin = dense_input(table_type, normal_array(tables, 1));
    ht_rope_options options = default_options();
    options.rounding = random_rounding();
    note_tensor("x", &x);
    note_tensor("cos", &cos);
    check_rope(&outs[random_between(0, 2)], &x, &cos, &sin, &options);
}

static void threads_and_layouts_change_no_bit(void)
{
    extents shape = SHAPE(PICK(2, 12), random_between(200, 300), PICK(64, 80, 128));
    ht_tensor x = heads_of(random_type(), shape);
    int64_t pairs = PICK(16, shape.n[2] / 2);
    ht_tensor cos = dense_input(HT_F32, normal_array(SHAPE(shape.n[1], pairs), 1));
    ht_tensor sin = dense_input(HT_F32, normal_array(SHAPE(shape.n[1], pairs), 1));
    ht_tensor shared = heads_of(x.dtype, shape), alone = random_result("out", x.dtype, shape);
    ht_rope_options options = default_options();
    ht_context *one = context_with_threads(1), *three = context_with_threads(3);
    MUST(ht_rope(one, &alone, &x, &cos, &sin, &options));
    MUST(ht_rope(three, &shared, &x, &cos, &sin, &options));
    ht_context_destroy(one);
    ht_context_destroy(three);
    assert_same_bits(&shared, &alone);
}

static void the_default_pairs_the_halves(void)
{
    ht_tensor x = dense_input(HT_F16, VECTOR(1, 2, 3, 4, 5));
    ht_tensor cos = dense_input(HT_F32, VECTOR(0, 1)), sin = dense_input(HT_F32, VECTOR(1, 0));
    RUN(ht_rope(target, &x, &x, &cos, &sin, NULL), &x);
    assert_values(&x, VECTOR(-3, 2, 1, 4, 5));
}

static void nan_stays_in_its_pair(void)
{
    array values = normal_array(SHAPE(3, 70), 1);
    values.at[5] = values.at[70 + 63] = values.at[2 * 70 + 64] = NAN;
    ht_tensor x = dense_input(HT_BF16, values), out = dense_result(HT_BF16, values.shape);
    ht_tensor table = dense_input(HT_F32, normal_array(SHAPE(3, 32), 1));
    ht_rope_options options = default_options();
    check_rope(&out, &x, &table, &table, &options);
}

/* In place they can be left alone, unless saturation, scales or another type would change them. */
static void the_other_channels_are_cast_in_place(void)
{
    ht_tensor out = dense_input(HT_F16, VECTOR(1, 2, 3, INFINITY)), x = out;
    ht_tensor table = dense_input(HT_F32, VECTOR(0.5));
    ht_rope_options options = default_options();
    if (case_index == 0)
        options.rounding.saturate = HT_SATURATE_ON;
    else if (case_index == 1)
        x = ht_scaled(x, table);
    else
        out.dtype = HT_BF16;
    check_rope(&out, &x, &table, &table, &options);
}

static void empty_tensors(void)
{
    const extents shapes[] = {SHAPE(0, 3, 8), SHAPE(2, 0, 8), SHAPE(2, 3, 0)};
    extents shape = shapes[case_index];
    ht_tensor x = dense_input(HT_F16, zeros(shape)), out = dense_result(HT_F32, shape);
    ht_tensor table = dense_input(HT_F32, zeros(SHAPE(shape.n[1], shape.n[2] / 2)));
    RUN(ht_rope(target, &out, &x, &table, &table, NULL), &out);
}

static void refuses_tables_that_do_not_fit(void)
{
    ht_tensor x = dense_input(HT_F32, zeros(SHAPE(2, 3, 21)));
    ht_tensor wide = dense_input(HT_F32, zeros(SHAPE(3, 11))), table = ht_slice(wide, 1, 0, 10);
    ht_tensor narrow = ht_slice(wide, 1, 0, 1), low = ht_slice(table, 0, 0, 2);
    ht_tensor number = ht_select(ht_select(table, 0, 0), 0, 0), inside = ht_slice(x, 2, 11, 21);
    REFUSE(ht_rope(target, &x, &x, &wide, &wide, NULL), HT_BAD_VALUE, "cos", "11", "21");
    REFUSE(ht_rope(target, &x, &x, &table, &narrow, NULL), HT_BAD_VALUE, "cos", "sin", "10");
    REFUSE(ht_rope(target, &x, &x, &table, &low, NULL), HT_BAD_VALUE, "sin", "broadcast");
    REFUSE(ht_rope(target, &x, &x, &number, &table, NULL), HT_BAD_VALUE, "cos", "rank");
    REFUSE(ht_rope(target, &number, &number, &table, &table, NULL), HT_BAD_VALUE, "x", "rank");
    REFUSE(ht_rope(target, &x, &x, &table, &inside, NULL), HT_BAD_VALUE, "sin", "overlaps");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(random_tensors, 600),
        RANDOM(rows_longer_than_a_chunk, 30),
        RANDOM(the_layouts_of_models, 400),
        RANDOM(threads_and_layouts_change_no_bit, 6),
        ONCE(the_default_pairs_the_halves),
        EACH(nan_stays_in_its_pair, 2),
        EACH(the_other_channels_are_cast_in_place, 3),
        EACH(empty_tensors, 3),
        ONCE(refuses_tables_that_do_not_fit),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
