#include "tensors.h"

#include "support.h"

extents shape_of(const ht_tensor *tensor)
{
    extents shape = {.rank = tensor->rank};
    memcpy(shape.n, tensor->shape, sizeof shape.n);
    return shape;
}

int64_t *element_offsets(const ht_tensor *tensor)
{
    return offset_table(shape_of(tensor), tensor->strides, NULL, NULL);
}

int64_t *scale_offsets(const ht_tensor *tensor)
{
    const ht_scales *scales = &tensor->scales;
    return offset_table(shape_of(tensor), scales->strides, scales->block, scales->origin);
}

static array gather(const void *data, ht_dtype type, extents shape, const int64_t *offsets)
{
    array values = zeros(shape);
    int64_t bytes = type_bytes(type);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = load_element(type, (const char *)data + offsets[i] * bytes);
    return values;
}

/* One for each element, or NULL. */
static const double *scales_of(const ht_tensor *tensor)
{
    const ht_scales *scales = &tensor->scales;
    if (!scales->data)
        return NULL;
    return gather(scales->data, scales->dtype, shape_of(tensor), scale_offsets(tensor)).at;
}

array values_of(const ht_tensor *tensor)
{
    array values = gather(tensor->data, tensor->dtype, shape_of(tensor), element_offsets(tensor));
    const double *scales = scales_of(tensor);
    for (int64_t i = 0; scales && i < values.count; i++)
        values.at[i] *= scales[i];
    return values;
}

array values_or(const ht_tensor *tensor, extents shape, double absent)
{
    return tensor ? broadcast(values_of(tensor), shape) : filled(shape, absent);
}

array as_rows(const ht_tensor *tensor, ht_layout layout, int64_t columns)
{
    return layout == HT_PANELS ? from_panels(values_of(tensor), columns) : values_of(tensor);
}

char *bytes_of(const ht_tensor *tensor)
{
    int64_t count = count_of(shape_of(tensor)), bytes = type_bytes(tensor->dtype);
    const int64_t *offsets = element_offsets(tensor);
    const char *data = tensor->data;
    char *dense = case_memory((size_t)(count * bytes));
    for (int64_t i = 0; i < count; i++)
        for (int64_t byte = 0; byte < bytes; byte++)
            dense[i * bytes + byte] = data[offsets[i] * bytes + byte];
    return dense;
}

void set_values(const ht_tensor *tensor, array values)
{
    assert_int_equal(values.count, count_of(shape_of(tensor)));
    const int64_t *offsets = element_offsets(tensor);
    const double *scales = scales_of(tensor);
    int64_t bytes = type_bytes(tensor->dtype);
    for (int64_t i = 0; i < values.count; i++)
        store_element(tensor->dtype, (char *)tensor->data + offsets[i] * bytes,
                      scales ? values.at[i] / scales[i] : values.at[i]);
}

static ht_tensor row_major(ht_dtype type, extents shape)
{
    ht_tensor tensor = {.dtype = type, .rank = shape.rank};
    int64_t stride = 1;
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        tensor.shape[axis] = shape.n[axis];
        tensor.strides[axis] = stride;
        stride *= shape.n[axis];
    }
    return tensor;
}

enum {
    MAY_REPEAT = 1,
    DENSE_ROWS = 2
};

static void scramble_strides(ht_tensor *tensor, int rules)
{
    int order[HT_MAX_RANK] = {0};
    for (int axis = 0; axis < tensor->rank; axis++)
        order[axis] = axis;
    /* Often the last axis stays dense, since kernels have routes of their own for that. */
    int movable = tensor->rank - (rules & DENSE_ROWS || one_in(2));
    for (int i = 1; i < movable; i++) {
        int j = (int)random_between(0, i), axis = order[i];
        order[i] = order[j];
        order[j] = axis;
    }
    int64_t stride = 1;
    for (int i = tensor->rank - 1; i >= 0; i--) {
        int axis = order[i];
        if (i < movable && one_in(tensor->rank + 2))
            stride = one_in(2) ? stride * 2 : stride + random_between(1, 5);
        tensor->strides[axis] = i < movable && one_in(6) ? -stride : stride;
        if (i < movable && rules & MAY_REPEAT && one_in(12))
            tensor->strides[axis] = 0;
        stride *= tensor->shape[axis] > 0 ? tensor->shape[axis] : 1;
    }
}

footprint footprint_of(const ht_tensor *tensor)
{
    int64_t size = type_bytes(tensor->dtype);
    footprint room = {.bytes = count_of(shape_of(tensor)) > 0 ? size : 0};
    for (int axis = 0; room.bytes && axis < tensor->rank; axis++) {
        int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis] * size;
        room.bytes += llabs(reach);
        room.before_first -= reach < 0 ? reach : 0;
    }
    return room;
}

static void allocate(ht_tensor *tensor, bool flush_with_end, bool misaligned)
{
    footprint room = footprint_of(tensor);
    /* Guarded memory comes as 0xFF, which is NaN in all but the fnuz types. */
    char *memory = guarded_memory((size_t)(room.bytes + misaligned), flush_with_end);
    memory += misaligned && !flush_with_end;
    if (tensor->dtype == HT_E4M3FNUZ || tensor->dtype == HT_E5M2FNUZ)
        memset(memory, 0x80, (size_t)room.bytes);
    tensor->data = memory + room.before_first;
}

static ht_tensor random_layout(ht_dtype type, extents shape, int rules)
{
    ht_tensor tensor = row_major(type, shape);
    if (one_in(2))
        scramble_strides(&tensor, rules);
    allocate(&tensor, !one_in(3), one_in(5));
    return tensor;
}

/* Blocks usually cover the last two axes; a transposed view moves them, and a slice cuts them. */
static void choose_blocks(ht_scales *scales, int rank)
{
    for (int back = 1; back <= 2; back++) {
        int axis = one_in(6) ? (int)random_between(0, rank - 1) : rank - back;
        scales->block[axis] = PICK(1, 2, 3, 16, 32, 32, 64, 128, 128, random_size(50));
        scales->origin[axis] = one_in(4) ? random_between(0, scales->block[axis] - 1) : 0;
        scales->cut |= scales->origin[axis] != 0;
    }
}

void add_random_scales(ht_tensor *tensor)
{
    enum {
        SINGLE,
        PER_ROW,
        BROADCAST,
        BLOCKS
    };
    int64_t kind = random_between(SINGLE, tensor->rank >= 2 ? BLOCKS : BROADCAST);
    ht_scales *scales = &tensor->scales;
    for (int axis = 0; axis < HT_MAX_RANK; axis++)
        scales->block[axis] = 1;
    if (kind == BLOCKS)
        choose_blocks(scales, tensor->rank);

    extents grid = {.rank = tensor->rank};
    for (int axis = 0; axis < grid.rank; axis++) {
        bool shared = kind == SINGLE || (kind == PER_ROW && axis == grid.rank - 1) ||
                      (kind == BROADCAST && one_in(2)) || tensor->shape[axis] == 0;
        int64_t last = tensor->shape[axis] - 1 + scales->origin[axis];
        grid.n[axis] = shared ? 1 : last / scales->block[axis] + 1;
    }
    ht_tensor held = random_layout(random_scale_type(), grid, 0);
    array values = zeros(grid);
    bool mixed_signs = held.dtype != HT_E8M0 && one_in(8);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = exp2(random_uniform(-3, 1)) * (mixed_signs && one_in(2) ? -1 : 1);
    set_values(&held, values);

    scales->data = held.data;
    scales->dtype = held.dtype;
    for (int axis = 0; axis < grid.rank; axis++)
        scales->strides[axis] = grid.n[axis] == 1 ? 0 : held.strides[axis];
}

static void note_axes(const char *label, const int64_t *values, int rank)
{
    note(" %s [", label);
    for (int axis = 0; axis < rank; axis++)
        note(axis ? ", %" PRId64 : "%" PRId64, values[axis]);
    note("]");
}

void note_tensor(const char *name, const ht_tensor *tensor)
{
    note("\n  %s at %p:", name, tensor->data);
    note_axes(ht_dtype_name(tensor->dtype), tensor->shape, tensor->rank);
    note_axes("strides", tensor->strides, tensor->rank);
    if (tensor->scales.data) {
        note("; %s scales:", ht_dtype_name(tensor->scales.dtype));
        note_axes("strides", tensor->scales.strides, tensor->rank);
        note_axes("block", tensor->scales.block, tensor->rank);
        note_axes("origin", tensor->scales.origin, tensor->rank);
    }
    note(" ");
}

ht_tensor dense_result(ht_dtype type, extents shape)
{
    ht_tensor tensor = row_major(type, shape);
    allocate(&tensor, true, false);
    return tensor;
}

ht_tensor dense_input(ht_dtype type, array values)
{
    ht_tensor tensor = dense_result(type, values.shape);
    set_values(&tensor, values);
    return tensor;
}

ht_tensor matrix_input(ht_dtype type, array values)
{
    int64_t rows = values.shape.n[0], columns = values.shape.n[1];
    int64_t gap = PICK(0, 0, 1, 40);
    bool transposed = one_in(3);
    ht_tensor tensor = transposed
                           ? ht_transpose(dense_result(type, SHAPE(columns, gap + rows)), 0, 1)
                           : dense_result(type, SHAPE(rows, gap + columns));
    tensor = ht_slice(tensor, !transposed, gap, tensor.shape[!transposed]);
    set_values(&tensor, values);
    return tensor;
}

ht_tensor random_result(const char *name, ht_dtype type, extents shape)
{
    ht_tensor tensor = random_layout(type, shape, 0);
    note_tensor(name, &tensor);
    return tensor;
}

ht_tensor strided_input(const char *name, ht_dtype type, array values)
{
    ht_tensor tensor = random_result(name, type, values.shape);
    set_values(&tensor, values);
    return tensor;
}

ht_tensor dense_rows_input(const char *name, ht_dtype type, array values)
{
    ht_tensor tensor = random_layout(type, values.shape, DENSE_ROWS);
    set_values(&tensor, values);
    note_tensor(name, &tensor);
    return tensor;
}

ht_tensor random_input(const char *name, ht_dtype type, array values)
{
    ht_tensor tensor = random_layout(type, values.shape, MAY_REPEAT);
    if (one_in(is_fp8(type) ? 2 : 6))
        add_random_scales(&tensor);
    set_values(&tensor, values);
    note_tensor(name, &tensor);
    return tensor;
}

ht_dtype random_type(void)
{
    return PICK(HT_F32, HT_F16, HT_BF16, random_fp8_type());
}

ht_dtype random_fp8_type(void)
{
    return PICK(HT_E4M3FN, HT_E5M2, HT_E4M3FNUZ, HT_E5M2FNUZ);
}

ht_dtype random_scale_type(void)
{
    return PICK(HT_F32, HT_F32, HT_F16, HT_BF16, HT_E8M0);
}

ht_activation random_activation(void)
{
    ht_activation activation = one_in(2) ? HT_NO_ACTIVATION : random_between(1, LAST_ACTIVATION);
    note("activation %d; ", activation);
    return activation;
}

ht_math random_math(void)
{
    ht_math math =
        PICK(HT_MATH_DEFAULT, HT_MATH_DEFAULT, HT_MATH_STRICT, PICK(HT_MATH_FAST, HT_MATH_INT8));
    note("math %d; ", math);
    return math;
}

ht_rounding random_rounding(void)
{
    ht_rounding rounding = {0};
    if (one_in(3))
        rounding.saturate = PICK(HT_SATURATE_ON, HT_SATURATE_OFF);
    if (one_in(4)) {
        rounding.stochastic = case_memory(sizeof(ht_stream));
        /* Some calls carry into the offset's upper half, or wrap it. */
        uint64_t offset = (uint64_t)PICK(0, 1LL << 32, (int64_t)random_bits());
        *rounding.stochastic = (ht_stream){random_bits(), offset - (uint64_t)PICK(0, 5, 100)};
    }
    note("%s, saturate %d; ", rounding.stochastic ? "stochastic" : "nearest", rounding.saturate);
    return rounding;
}
