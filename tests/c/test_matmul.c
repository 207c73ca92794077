/* ht_matmul. */
#include "support/products.h"
#include "support/support.h"

/* `a` is [..., M, K] and `b` is [..., K, N], with leading axes that broadcast to `batch`. */
static product reference_matmul(ht_tensor a, ht_tensor b, extents batch, double norm_error)
{
    int64_t rows = a.shape[a.rank - 2], depth = a.shape[a.rank - 1], columns = b.shape[b.rank - 1];
    b = ht_transpose(b, -1, -2);
    array xs = values_or(&a, joined(batch, SHAPE(rows, depth)), 0);
    array ws = values_or(&b, joined(batch, SHAPE(columns, depth)), 0);
    extents shape = joined(batch, SHAPE(rows, columns));
    product all = {zeros(shape), zeros(shape)};
    for (int64_t i = 0; i < count_of(batch); i++) {
        product one = reference_product(
            array_from(SHAPE(rows, depth), xs.at + i * rows * depth),
            array_from(SHAPE(columns, depth), ws.at + i * columns * depth), norm_error);
        size_t bytes = (size_t)one.exact.count * sizeof(double);
        memcpy(all.exact.at + i * one.exact.count, one.exact.at, bytes);
        memcpy(all.slack.at + i * one.exact.count, one.slack.at, bytes);
    }
    return all;
}

static extents broadcast_shapes(extents a, extents b)
{
    extents longer = a.rank > b.rank ? a : b, shorter = a.rank > b.rank ? b : a;
    for (int back = 1; back <= shorter.rank; back++)
        if (longer.n[longer.rank - back] == 1)
            longer.n[longer.rank - back] = shorter.n[shorter.rank - back];
    return longer;
}

static void check_matmul(extents batch, int64_t rows, int64_t columns, int64_t depth)
{
    extents a_batch = one_in(2) ? batch : random_broadcast_shape(batch);
    extents b_batch = one_in(2) ? batch : random_broadcast_shape(batch);
    batch = broadcast_shapes(a_batch, b_batch);
    ht_dtype usual = random_type();
    ht_tensor a = random_input("a", usual, normal_array(joined(a_batch, SHAPE(rows, depth)), 1));
    ht_tensor b = random_input("b", PICK(usual, random_type()),
                               normal_array(joined(b_batch, SHAPE(depth, columns)), 0.25));
    ht_matmul_options options = ht_matmul_defaults();
    options.math = random_math();
    options.rounding = random_rounding();
    product p = reference_matmul(a, b, batch, math_error(options.math));

    /* A lone row or column is passed as a vector. */
    extents shape = batch;
    if (a.rank == 2 && rows == 1)
        a = ht_select(a, 0, 0);
    else
        shape = joined(shape, SHAPE(rows));
    if (b.rank == 2 && columns == 1)
        b = ht_select(b, 1, 0);
    else
        shape = joined(shape, SHAPE(columns));
    ht_tensor out = random_result("out", PICK(usual, HT_F32, random_type()), shape);
    RUN(ht_matmul(target, &out, &a, &b, &options), &out);
    assert_rounded(&out, p.exact, p.slack, options.rounding);
}

static void small_problems(void)
{
    check_matmul(random_shape((int)random_between(0, 3), 8),
                 PICK(1, random_size(50), random_size(50)),
                 PICK(1, random_size(70), random_size(70)), random_size(100));
}

static void many_small_matrices(void)
{
    check_matmul(random_shape(HT_MAX_RANK - 2, 600), random_size(8), random_size(8),
                 random_size(16));
}

static void large_problems(void)
{
    check_matmul(SHAPE(random_size(3)), PICK(1, 3, random_between(60, 200)),
                 random_between(60, 300), random_between(60, 500));
}

/* The operands then change places, and each must keep its own type. */
static void a_transposed_a_meets_a_narrow_b_of_any_type(void)
{
    int64_t rows = random_between(30, 90), columns = random_size(15),
            depth = random_between(30, 90);
    array values = integer_array(SHAPE(depth, rows), -3, 3);
    ht_tensor a = ht_transpose(dense_input(HT_F32 + case_index % VALUE_TYPES, values), 0, 1);
    ht_tensor w = strided_input("b", HT_F32 + case_index / VALUE_TYPES,
                                integer_array(SHAPE(columns, depth), -3, 3));
    ht_tensor b = ht_transpose(w, 0, 1), out = dense_result(HT_F32, SHAPE(rows, columns));
    RUN(ht_matmul(target, &out, &a, &b, NULL), &out);
    assert_values(&out, reference_product(values_of(&a), values_of(&w), 0).exact);
}

static void empty_shapes(void)
{
    int64_t sizes[] = {2, 3, 4, 5};
    sizes[case_index % 4] = 0;
    check_matmul(SHAPE(sizes[0]), sizes[1], sizes[2], sizes[3]);
}

static void refuses_shapes_that_do_not_fit(void)
{
    const struct {
        extents out, a, b;
        const char *words[2];
    } bad[] = {
        {SHAPE(3, 5), SHAPE(3, 8), SHAPE(9, 5), {"8", "9"}},
        {SHAPE(7, 3, 5), SHAPE(7, 3, 8), SHAPE(6, 8, 5), {"6", "7"}},
        {SHAPE(1, 5), SHAPE(8), SHAPE(8, 5), {"out", "5"}},
        {SHAPE(5), {0}, SHAPE(1, 5), {"a", "a"}},
    };
    for (int i = 0; i < COUNT_OF(bad); i++) {
        ht_tensor a = dense_input(HT_F16, zeros(bad[i].a)),
                  b = dense_input(HT_F16, zeros(bad[i].b));
        ht_tensor out = dense_result(HT_F16, bad[i].out);
        REFUSE(ht_matmul(target, &out, &a, &b, NULL), HT_BAD_VALUE, "ht_matmul", bad[i].words[0],
               bad[i].words[1]);
    }
}

/* Swapping them changes the math too. */
static void refuses_an_unknown_math_where_the_operands_change_places(void)
{
    ht_tensor a = ht_transpose(dense_input(HT_F16, zeros(SHAPE(40, 40))), 0, 1);
    ht_tensor b = dense_input(HT_F16, zeros(SHAPE(40, 2))),
              out = dense_result(HT_F16, SHAPE(40, 2));
    ht_matmul_options options = ht_matmul_defaults();
    options.math = HT_MATH_INT8 + 1;
    REFUSE(ht_matmul(target, &out, &a, &b, &options), HT_BAD_VALUE, "math");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(small_problems, 300),
        RANDOM(many_small_matrices, 12),
        RANDOM(large_problems, 12),
        EACH(empty_shapes, 16),
        EACH(a_transposed_a_meets_a_narrow_b_of_any_type, VALUE_TYPES * VALUE_TYPES),
        ONCE(refuses_shapes_that_do_not_fit),
        ONCE(refuses_an_unknown_math_where_the_operands_change_places),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
