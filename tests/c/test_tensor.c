/* The helpers that make views. */
#include "support/support.h"

static void type_names_and_sizes(void)
{
    const struct {
        ht_dtype type;
        const char *name;
    } types[] = {
        {HT_F32, "float32"},
        {HT_F16, "float16"},
        {HT_BF16, "bfloat16"},
        {HT_E4M3FN, "float8_e4m3fn"},
        {HT_E5M2, "float8_e5m2"},
        {HT_E4M3FNUZ, "float8_e4m3fnuz"},
        {HT_E5M2FNUZ, "float8_e5m2fnuz"},
        {HT_E8M0, "float8_e8m0fnu"},
        {HT_BOOL, "bool"},
        {HT_I32, "int32"},
        {HT_I64, "int64"},
    };
    for (int i = 0; i < COUNT_OF(types); i++) {
        assert_string_equal(ht_dtype_name(types[i].type), types[i].name);
        assert_int_equal(ht_dtype_from_name(types[i].name), types[i].type);
        assert_int_equal(ht_dtype_size(types[i].type), type_bytes(types[i].type));
    }
    const ht_dtype none[] = {HT_NO_TYPE, 20, 1000, -1};
    for (int i = 0; i < COUNT_OF(none); i++) {
        assert_null(ht_dtype_name(none[i]));
        assert_int_equal(ht_dtype_size(none[i]), 0);
    }
    assert_int_equal(ht_dtype_from_name("float64"), HT_NO_TYPE);
    assert_int_equal(ht_dtype_from_name(NULL), HT_NO_TYPE);
}

static void assert_view_holds(ht_tensor view, array expected)
{
    assert_int_equal(view.rank, expected.shape.rank);
    assert_memory_equal(view.shape, expected.shape.n, (size_t)view.rank * sizeof(int64_t));
    assert_memory_equal(values_of(&view).at, expected.at, (size_t)expected.count * sizeof(double));
}

static void views_are_row_major(void)
{
    array values = integer_array(SHAPE(120), -100, 100);
    const void *data = dense_input(HT_F16, values).data;
    assert_view_holds(ht_view1(data, HT_F16, 120), values);
    assert_view_holds(ht_view2(data, HT_F16, 8, 15), reshaped(values, SHAPE(8, 15)));
    assert_view_holds(ht_view3(data, HT_F16, 4, 5, 6), reshaped(values, SHAPE(4, 5, 6)));
    assert_view_holds(ht_view4(data, HT_F16, 2, 3, 4, 5), reshaped(values, SHAPE(2, 3, 4, 5)));
    assert_view_holds(ht_view(data, HT_F16, 0, NULL), array_from((extents){0}, values.at));
}

/* What a dense array holds under other strides, from the element at `start`. */
static array restrided(array values, int64_t start, const ht_tensor *layout)
{
    const int64_t *offsets = element_offsets(layout);
    array picked = zeros(shape_of(layout));
    for (int64_t i = 0; i < picked.count; i++)
        picked.at[i] = values.at[start + offsets[i]];
    return picked;
}

/* Takes a random step with a helper, and the same step by hand on the view's values. */
static ht_tensor checked_step(ht_tensor view)
{
    array values = values_of(&view);
    ht_tensor dense = ht_view(values.at, HT_F32, view.rank, view.shape), layout = dense;
    int a = (int)random_between(0, view.rank - 1), b = (int)random_between(0, view.rank - 1);
    int named = one_in(2) ? a : a - view.rank;
    int64_t begin = random_between(0, view.shape[a] - 1);
    if (one_in(3)) {
        view = ht_transpose(view, named, b);
        layout.shape[a] = dense.shape[b], layout.strides[a] = dense.strides[b];
        layout.shape[b] = dense.shape[a], layout.strides[b] = dense.strides[a];
        begin = 0;
    } else if (one_in(3)) {
        view = ht_select(view, named, begin);
        layout.rank--;
        for (int axis = a; axis < layout.rank; axis++)
            layout.shape[axis] = dense.shape[axis + 1],
            layout.strides[axis] = dense.strides[axis + 1];
    } else {
        layout.shape[a] = random_between(1, view.shape[a] - begin);
        view = ht_slice(view, named, begin, begin + layout.shape[a]);
    }
    note_tensor("then", &view);
    assert_view_holds(view, restrided(values, begin * dense.strides[a], &layout));
    return view;
}

static void slices_and_transposes_carry_scales_along(void)
{
    extents shape = random_shape((int)random_between(1, 5), 3000);
    ht_tensor view = strided_input("data", random_type(), normal_array(shape, 1));
    add_random_scales(&view);
    for (int step = 0; step < 5 && view.rank > 0; step++)
        view = checked_step(view);
}

static void scales_broadcast(void)
{
    extents shape = random_shape((int)random_between(1, 4), 500), grid = shape;
    for (int axis = 0; axis < grid.rank; axis++)
        grid.n[axis] = one_in(2) ? 1 : grid.n[axis];
    array scales = integer_array(one_in(4) ? SHAPE(1) : grid, 1, 200);
    ht_tensor ones = strided_input("data", random_type(), filled(shape, 1));
    assert_view_holds(ht_scaled(ones, strided_input("scale", HT_BF16, scales)),
                      broadcast(scales, shape));
}

static void scales_cover_blocks(void)
{
    int64_t rows = random_size(40), columns = random_size(40), layers = PICK(1, 3);
    int64_t tall = random_size(50), wide = random_size(50);
    int64_t down = (rows - 1) / tall + 1, across = (columns - 1) / wide + 1;
    array scales = integer_array(SHAPE(layers, down, across), 1, 200);
    array expected = zeros(SHAPE(3, rows, columns));
    for (int64_t i = 0; i < expected.count; i++) {
        int64_t layer = i / columns / rows % layers, row = i / columns % rows;
        expected.at[i] = scales.at[(layer * down + row / tall) * across + i % columns / wide];
    }
    ht_tensor ones = strided_input("data", random_type(), filled(expected.shape, 1));
    assert_view_holds(ht_block_scaled(ones, strided_input("scale", HT_F16, scales),
                                      down == 1 && one_in(2) ? HT_WHOLE_AXIS : tall,
                                      across == 1 && one_in(2) ? HT_WHOLE_AXIS : wide),
                      expected);
}

/* The cause must survive further helpers, and reach the operation's message. */
static void assert_bad_view(ht_tensor view, const char *helper)
{
    assert_int_equal(view.dtype, HT_NO_TYPE);
    view = ht_transpose(ht_slice(view, 0, 0, 0), 0, 0);
    ht_tensor out = dense_result(HT_F32, SHAPE(4, 6));
    REFUSE(ht_cast(target, &out, &view, NULL), HT_BAD_VALUE, "ht_cast", helper);
}

static void bad_arguments_give_a_view_that_operations_refuse(void)
{
    ht_tensor x = dense_input(HT_E4M3FN, zeros(SHAPE(4, 6)));
    assert_bad_view(ht_view(x.data, HT_F32, HT_MAX_RANK + 1, x.shape), "ht_view");
    assert_bad_view(ht_view2(x.data, HT_F32, 4, -6), "ht_view");
    assert_bad_view(ht_view3(x.data, HT_F32, 1LL << 32, 1LL << 32, 2), "ht_view");
    assert_bad_view(ht_slice(x, 2, 0, 1), "ht_slice");
    assert_bad_view(ht_slice(x, 0, -1, 1), "ht_slice");
    assert_bad_view(ht_slice(x, 0, 3, 2), "ht_slice");
    assert_bad_view(ht_slice(x, 0, 0, 5), "ht_slice");
    assert_bad_view(ht_select(x, -3, 0), "ht_select");
    assert_bad_view(ht_select(x, 1, 6), "ht_select");
    assert_bad_view(ht_select(x, 1, INT64_MAX), "ht_select");
    assert_bad_view(ht_transpose(x, 0, 2), "ht_transpose");
    assert_bad_view(ht_from_ipu(dense_input(HT_F16, zeros(SHAPE(4))), 0), "ht_from_ipu");

    ht_tensor grid = dense_input(HT_F32, zeros(SHAPE(2, 2)));
    assert_bad_view(ht_scaled(x, dense_input(HT_F32, zeros(SHAPE(6)))), "ht_scaled");
    assert_bad_view(ht_scaled(x, grid), "ht_scaled");
    assert_bad_view(ht_scaled(x, x), "ht_scaled");
    assert_bad_view(ht_block_scaled(x, grid, 2, 2), "ht_block_scaled");
    assert_bad_view(ht_block_scaled(x, grid, 0, 3), "ht_block_scaled");
    assert_bad_view(ht_block_scaled(ht_block_scaled(x, grid, 2, 3), grid, 2, 3), "ht_block_scaled");
}

static void the_ipu_byte_holds_only_what_it_can(void)
{
    ht_tensor codes = dense_input(HT_E5M2FNUZ, zeros(SHAPE(2, 3)));
    uint8_t byte = 0xAA;
    MUST(ht_to_ipu(&byte, &codes));
    assert_int_equal(byte, 0);
    ht_tensor eighth = ht_scaled(codes, dense_input(HT_BF16, VECTOR(0.125)));
    MUST(ht_to_ipu(&byte, &eighth));
    assert_int_equal(byte, 0x3D);

    const double scales[] = {3, 0x1p32, 0x1p-33, -2, 0, NAN};
    for (int i = 0; i < COUNT_OF(scales); i++) {
        ht_tensor scaled = ht_scaled(codes, dense_input(HT_F32, VECTOR(scales[i])));
        REFUSE(ht_to_ipu(&byte, &scaled), HT_BAD_VALUE, "ht_to_ipu", "scale");
    }
    ht_tensor per_row = ht_scaled(codes, dense_input(HT_F32, reshaped(VECTOR(1, 2), SHAPE(2, 1))));
    REFUSE(ht_to_ipu(&byte, &per_row), HT_BAD_VALUE, "scale");
    codes.dtype = HT_E4M3FN;
    REFUSE(ht_to_ipu(&byte, &codes), HT_BAD_TYPE, "float8_e4m3fn");
    assert_int_equal(byte, 0x3D);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        ONCE(type_names_and_sizes),
        ONCE(views_are_row_major),
        RANDOM(slices_and_transposes_carry_scales_along, 500),
        RANDOM(scales_broadcast, 100),
        RANDOM(scales_cover_blocks, 100),
        ONCE(bad_arguments_give_a_view_that_operations_refuse),
        ONCE(the_ipu_byte_holds_only_what_it_can),
    };
    return run_on_one_target(tests, COUNT_OF(tests), argc, argv);
}
