/* Scaled tensors. Their parts are checked at each use, as a tensor's shape can change in place. */
#include "binding.h"

#include <structmember.h>

enum {
    DATA_SLOT,
    SCALE_SLOT,
    BLOCK_SLOT,
    ORIGIN_SLOT,
    CUT_SLOT,
    SLOTS
};
static const char *const slot_names[SLOTS] = {"_data", "_scale", "_block", "_origin", "_cut"};
static Py_ssize_t slot_offsets[SLOTS]; /* looking attributes up would outlast a small call */

bool scaled_load(void)
{
    const PyMemberDef *members = PyType_GetSlot(package.scaled, Py_tp_members);
    for (int i = 0; i < SLOTS; i++) {
        const PyMemberDef *member = members;
        while (member && member->name && strcmp(member->name, slot_names[i]) != 0)
            member++;
        if (!member || !member->name || member->type != T_OBJECT_EX)
            return PyErr_Format(PyExc_TypeError, "Scaled has no slot %s", slot_names[i]);
        slot_offsets[i] = member->offset;
    }
    return true;
}

static PyObject **slot(PyObject *scaled, int which)
{
    return (PyObject **)((char *)scaled + slot_offsets[which]);
}

bool is_scaled(PyObject *object)
{
    return Py_IS_TYPE(object, package.scaled);
}

/* None, or a tuple that covers the last axes. */
static Py_ssize_t axes_covered(PyObject *tuple)
{
    return PyTuple_CheckExact(tuple) ? Py_SIZE(tuple) : 0;
}

/* The item for `axis`, or else `missing`. */
static int64_t trailing(PyObject *tuple, int rank, int axis, int64_t missing)
{
    Py_ssize_t index = axes_covered(tuple) - (rank - axis);
    return index < 0 ? missing : PyLong_AsLongLong(PyTuple_GetItem(tuple, index));
}

int64_t count_blocks(int64_t size, int64_t block, int64_t origin)
{
    if (block == HT_WHOLE_AXIS)
        return 1;
    if (size == 0 || block == 1)
        return size;
    uint64_t last = (uint64_t)origin + (uint64_t)size - 1;
    return last < (uint64_t)block ? 1 : (int64_t)(last / (uint64_t)block) + 1;
}

static bool attach_axis(ht_tensor *tensor, int axis, const ht_tensor *scale, PyObject *block,
                        PyObject *origin)
{
    int64_t scales = scale->rank == tensor->rank ? scale->shape[axis] : 1;
    int64_t size = trailing(block, tensor->rank, axis, scales == 1 ? HT_WHOLE_AXIS : 1);
    int64_t start = trailing(origin, tensor->rank, axis, 0);

    bool shared = scales <= 1 || size == HT_WHOLE_AXIS;
    tensor->scales.strides[axis] = shared ? 0 : scale->strides[axis];
    tensor->scales.block[axis] = shared ? 1 : size;
    tensor->scales.origin[axis] = shared ? 0 : start;
    return tensor->shape[axis] == 0 || scales == count_blocks(tensor->shape[axis], size, start);
}

bool attach_scales(py_call *call, ht_tensor *tensor, const ht_tensor *scale, PyObject *block,
                   PyObject *origin)
{
    if (!is_value_type(tensor->dtype) && tensor->dtype != HT_I8)
        return refuse(call, PyExc_TypeError, "scaled data cannot be %s",
                      ht_dtype_name(tensor->dtype));
    if (!is_scale_type(scale->dtype))
        return refuse(call, PyExc_TypeError,
                      "scale is %s, but must be float32, float16, bfloat16 or float8_e8m0fnu",
                      ht_dtype_name(scale->dtype));
    if (axes_covered(block) > tensor->rank)
        return refuse(call, PyExc_ValueError, "block %R has more axes than data of shape %R", block,
                      shape_of(call, tensor));

    bool fits = scale->rank == tensor->rank || (block == Py_None && has_one_element(scale));
    for (int axis = 0; fits && axis < tensor->rank; axis++)
        fits = attach_axis(tensor, axis, scale, block, origin);
    tensor->scales.data = scale->data;
    tensor->scales.dtype = scale->dtype;
    if (fits)
        return true;
    if (block == Py_None)
        return refuse(call, PyExc_ValueError,
                      "scale has shape %R, but must have one element, or the rank of the data %R "
                      "and broadcast to it",
                      shape_of(call, scale), shape_of(call, tensor));
    return refuse(call, PyExc_ValueError,
                  "scale has shape %R, but must have one value for each block %R of the data %R",
                  shape_of(call, scale), block, shape_of(call, tensor));
}

bool substitute_scales(py_call *call, PyObject *object, ht_tensor *tensor, const ht_tensor *scale)
{
    return attach_scales(call, tensor, scale, *slot(object, BLOCK_SLOT),
                         *slot(object, ORIGIN_SLOT));
}

/* It borrows the parts, as a Scaled is immutable. */
bool view_scaled(py_call *call, PyObject *object, const char *name, tensor_use data_use,
                 tensor_use scale_use, ht_tensor *tensor, ht_tensor *scale)
{
    for (int i = 0; i < SLOTS; i++)
        if (!*slot(object, i))
            return refuse(call, PyExc_AttributeError, "%s is a Scaled that has no %s", name,
                          slot_names[i]);
    if (!view_plain(call, *slot(object, DATA_SLOT), name, data_use, tensor) ||
        !view_plain(call, *slot(object, SCALE_SLOT), "scale", scale_use, scale))
        return false;
    /* The library would take an expanded tensor for a scale that is meant to be shared. */
    for (int axis = 0; scale_use == WRITE && !is_empty(scale) && axis < scale->rank; axis++)
        if (scale->shape[axis] > 1 && scale->strides[axis] == 0)
            return refuse(call, PyExc_ValueError, "%s's scales overlap each other", name);
    tensor->scales.cut = *slot(object, CUT_SLOT) == Py_True;
    return substitute_scales(call, object, tensor, scale);
}

PyObject *scale_tensor(py_call *call, PyObject *scale)
{
    if (!PyFloat_Check(scale) && !PyLong_Check(scale))
        return as_native(call, scale, "scale");
    float number = 0;
    ht_tensor tensor = {.dtype = HT_F32};
    PyObject *made = read_number(call, scale, "scale", &number) ? make_tensor(call, &tensor) : NULL;
    if (made)
        *(float *)tensor.data = number;
    return made;
}

static bool read_block_size(py_call *call, PyObject *object, int64_t *size)
{
    return read_integer(call, object, "a size in block", size) &&
           (*size > 0 || *size == HT_WHOLE_AXIS ||
            refuse(call, PyExc_ValueError, "a size in block must be positive or -1, not %R",
                   object));
}

PyObject *read_block(py_call *call, PyObject *object)
{
    if (object == Py_None)
        return object;
    PyObject *sequence = PySequence_Check(object) ? hold(call, PySequence_Tuple(object)) : NULL;
    PyErr_Clear();
    PyObject *items[2];
    int64_t sizes[2];
    if (!read_two(call, sequence ? sequence : object, "block", items) ||
        !read_block_size(call, items[0], &sizes[0]) || !read_block_size(call, items[1], &sizes[1]))
        return NULL;
    return hold(call, integer_tuple(sizes, 2));
}

static void set_parts(PyObject *scaled, PyObject *data, PyObject *scale, PyObject *block)
{
    PyObject *const parts[SLOTS] = {data, scale, block, Py_None, Py_False};
    for (int i = 0; i < SLOTS; i++) {
        PyObject *old = *slot(scaled, i);
        *slot(scaled, i) = Py_NewRef(parts[i]);
        Py_XDECREF(old);
    }
}

PyObject *make_scaled(py_call *call, PyObject *data, PyObject *scale, PyObject *block)
{
    PyObject *scaled = hold(call, PyType_GenericAlloc(package.scaled, 0));
    if (scaled)
        set_parts(scaled, data, scale, block);
    return scaled;
}

/* Checks the parts of a new Scaled, and sets them. */
PyObject *bind_scaled(py_call *call, PyObject *const *args)
{
    enum {
        SELF,
        DATA,
        SCALE,
        BLOCK
    };
    ht_tensor data, scale;
    call->only_describes = true;
    if (!is_scaled(args[SELF])) {
        refuse_type(call, args[SELF], "self", "a Scaled");
        return NULL;
    }
    PyObject *block = read_block(call, args[BLOCK]);
    PyObject *codes = block ? as_native(call, args[DATA], "data") : NULL;
    if (!codes || !view_plain(call, codes, "data", READ, &data))
        return NULL;
    PyObject *scales = scale_tensor(call, args[SCALE]);
    if (!scales || !view_plain(call, scales, "scale", READ, &scale) ||
        !attach_scales(call, &data, &scale, block, Py_None))
        return NULL;
    set_parts(args[SELF], codes, scales, block);
    return Py_NewRef(Py_None);
}

/* The name of the type and the scale that a metadata byte stands for. */
PyObject *bind_from_ipu(py_call *call, PyObject *const *args)
{
    int64_t byte = 0;
    if (!read_integer(call, args[0], "metadata_byte", &byte))
        return NULL;
    if (byte < 0 || byte > UINT8_MAX) {
        refuse(call, PyExc_ValueError, "metadata_byte is %R, but must be from 0 to 255", args[0]);
        return NULL;
    }
    const uint8_t one = 0x40; /* in both formats */
    float scale = 0;
    ht_tensor scaled = ht_from_ipu(ht_view1(&one, HT_E4M3FNUZ, 1), (uint8_t)byte);
    ht_tensor value = ht_view1(&scale, HT_F32, 1);
    if (!succeeded(ht_cast(NULL, &value, &scaled, NULL)))
        return NULL;
    return Py_BuildValue("sd", ht_dtype_name(scaled.dtype), (double)scale);
}

PyObject *bind_to_ipu(py_call *call, PyObject *const *args)
{
    ht_tensor tensor;
    uint8_t byte = 0;
    if (!read_tensor(call, args[0], "data", &tensor) || !succeeded(ht_to_ipu(&byte, &tensor)))
        return NULL;
    return PyLong_FromLong(byte);
}
