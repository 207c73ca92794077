/* A view must hold the values that its helper's definition gives, or else be refused. */
#include "cases.h"
#include "draft.h"

typedef struct modelled_view {
    ht_tensor view;
    /* The same steps, taken by hand on dense values. */
    const double *first;
    extents shape;
    int64_t strides[HT_MAX_RANK];
} modelled_view;

static modelled_view model(ht_tensor view, array values)
{
    modelled_view m = {view, values.at, values.shape, {0}};
    for (int64_t axis = m.shape.rank - 1, stride = 1; axis >= 0; stride *= m.shape.n[axis--])
        m.strides[axis] = stride;
    return m;
}

static array modelled_values(const modelled_view *m)
{
    array values = zeros(m->shape);
    const int64_t *offsets = offset_table(m->shape, m->strides, NULL, NULL);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = m->first[offsets[i]];
    return values;
}

/* The axis as the helper gets it, and counted from the first; -1 if there is no such axis. */
static int any_axis(int rank, int *given)
{
    *given = (int)mostly_between(-rank, rank - 1);
    note("axis %d; ", *given);
    return *given < -rank || *given >= rank ? -1 : (*given + rank) % rank;
}

/* Each step returns whether it was sound. */

static bool slice(modelled_view *m)
{
    int given, axis = any_axis(m->shape.rank, &given);
    int64_t length = axis < 0 ? 0 : m->shape.n[axis], begin = mostly_between(0, length / 2);
    int64_t end = mostly_between(length / 2, length);
    note("slice %" PRId64 " to %" PRId64 "; ", begin, end);
    m->view = ht_slice(m->view, given, begin, end);
    if (axis < 0 || begin < 0 || end < begin || end > length)
        return false;
    m->first += begin < end ? begin * m->strides[axis] : 0;
    m->shape.n[axis] = end - begin;
    return true;
}

static bool select_index(modelled_view *m)
{
    int given, axis = any_axis(m->shape.rank, &given);
    int64_t length = axis < 0 ? 0 : m->shape.n[axis], index = mostly_between(0, length - 1);
    note("select %" PRId64 "; ", index);
    m->view = ht_select(m->view, given, index);
    if (index < 0 || index >= length)
        return false;
    m->first += index * m->strides[axis];
    for (m->shape.rank--; axis < m->shape.rank; axis++) {
        m->shape.n[axis] = m->shape.n[axis + 1];
        m->strides[axis] = m->strides[axis + 1];
    }
    return true;
}

static bool transpose(modelled_view *m)
{
    int given_a, a = any_axis(m->shape.rank, &given_a);
    int given_b, b = any_axis(m->shape.rank, &given_b);
    m->view = ht_transpose(m->view, given_a, given_b);
    if (a < 0 || b < 0)
        return false;
    modelled_view old = *m;
    m->shape.n[a] = old.shape.n[b];
    m->shape.n[b] = old.shape.n[a];
    m->strides[a] = old.strides[b];
    m->strides[b] = old.strides[a];
    return true;
}

static bool attach_scales(modelled_view *m)
{
    int rank = m->shape.rank;
    bool blocked = one_in(2), sound = !m->view.scales.data && (!blocked || rank >= 2);
    int64_t sides[2] = {1, 1}, blocks[HT_MAX_RANK], origins[HT_MAX_RANK] = {0};
    extents grid = m->shape;
    for (int axis = 0; axis < rank; axis++) {
        int64_t length = m->shape.n[axis], side = one_in(3) ? HT_WHOLE_AXIS : 1;
        if (blocked && axis >= rank - 2)
            side = sides[axis - rank + 2] = PICK(HT_WHOLE_AXIS, mostly_between(1, length + 2));
        sound &= side >= 1 || side == HT_WHOLE_AXIS;
        blocks[axis] = side >= 1 ? side : INT64_MAX;
        grid.n[axis] = length > 0 ? (length - 1) / blocks[axis] + 1 : 1;
    }
    note("scales, in blocks %d of %" PRId64 " by %" PRId64, blocked, sides[0], sides[1]);
    array factors = integer_array(grid, 1, 2), values = modelled_values(m);
    ht_tensor scale = strided_input("scale", random_scale_type(), factors);
    const int64_t *offsets = offset_table(m->shape, model(scale, factors).strides, blocks, origins);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] *= factors.at[offsets[i]];
    ht_tensor data = m->view;
    *m = model(blocked ? ht_block_scaled(data, scale, sides[0], sides[1]) : ht_scaled(data, scale),
               values);
    return sound;
}

static bool from_ipu(modelled_view *m)
{
    uint8_t metadata = (uint8_t)random_between(0, 255), again = 0;
    note("metadata %#x; ", metadata);
    ht_tensor codes = m->view, view = m->view = ht_from_ipu(codes, metadata);
    ht_status status = ht_to_ipu(&again, &view);
    if (codes.scales.data || type_bytes(codes.dtype) != 1) {
        assert_int_not_equal(status, HT_OK);
        return false;
    }
    MUST(status);
    if (count_of(m->shape) > 0)
        assert_int_equal(again, metadata & 0xBF);
    codes.dtype = metadata & 0x80 ? HT_E4M3FNUZ : HT_E5M2FNUZ;
    *m = model(view, scaled_by(values_of(&codes), exp2((metadata & 31) - (metadata & 32))));
    return true;
}

void any_view(void)
{
    static bool (*const steps[])(modelled_view *) = {slice,     slice,         select_index,
                                                     transpose, attach_scales, from_ipu};
    extents shape = random_shape((int)random_between(0, one_in(4) ? HT_MAX_RANK : 3), 3000);
    ht_tensor view = random_input("the tensor", random_type(), normal_array(shape, 1));
    modelled_view m = model(view, values_of(&view));
    for (int64_t left = random_between(1, 5); left > 0; left--) {
        if (steps[random_between(0, COUNT_OF(steps) - 1)](&m))
            continue;
        ht_tensor out = dense_result(HT_F32, m.shape);
        assert_int_equal(m.view.dtype, HT_NO_TYPE);
        REFUSE(ht_cast(target, &out, &m.view, NULL), HT_BAD_VALUE, "could not be made");
        return;
    }
    ht_tensor out = dense_result(HT_F32, m.shape);
    RUN(ht_cast(target, &out, &m.view, NULL), &out);
    assert_values(&out, modelled_values(&m));
}
