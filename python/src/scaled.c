/* Scaled tensors. Their parts are checked at each use, as a tensor's shape can change in place. */
#include "binding.h"

bool is_scaled(PyObject *object)
{
    return Py_IS_TYPE(object, package.scaled);
}

/* The item for `axis` of a tuple that covers the last axes, or else `missing`. */
static int64_t trailing(PyObject *tuple, int rank, int axis, int64_t missing)
{
    Py_ssize_t index = tuple == Py_None ? -1 : PyTuple_Size(tuple) - (rank - axis);
    return index < 0 ? missing : PyLong_AsLongLong(PyTuple_GetItem(tuple, index));
}

int64_t count_blocks(int64_t size, int64_t block, int64_t origin)
{
    if (block == HT_WHOLE_AXIS)
        return 1;
    return size == 0 ? 0 : (int64_t)(((uint64_t)origin + (uint64_t)size - 1) / (uint64_t)block) + 1;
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
    if (!is_value_type(tensor->dtype))
        return refuse(call, PyExc_TypeError, "scaled data cannot be %s",
                      ht_dtype_name(tensor->dtype));
    if (scale->dtype != HT_F32 && scale->dtype != HT_F16 && scale->dtype != HT_BF16 &&
        scale->dtype != HT_E8M0)
        return refuse(call, PyExc_TypeError,
                      "scale is %s, but must be float32, float16, bfloat16 or float8_e8m0fnu",
                      ht_dtype_name(scale->dtype));
    if (block != Py_None && PyTuple_Size(block) > tensor->rank)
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

/* Borrowed: a Scaled is immutable. */
static PyObject *part(PyObject *scaled, PyObject *name)
{
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(scaled, name);
    Py_XDECREF(value);
    return value;
}

bool substitute_scales(py_call *call, PyObject *object, ht_tensor *tensor, const ht_tensor *scale)
{
    PyObject *block = part(object, package.block), *origin = part(object, package.origin);
    return origin && attach_scales(call, tensor, scale, block, origin);
}

bool view_scaled(py_call *call, PyObject *object, const char *name, tensor_use data_use,
                 tensor_use scale_use, ht_tensor *tensor, ht_tensor *scale)
{
    PyObject *data = part(object, package.data), *scales = part(object, package.scale);
    PyObject *cut = part(object, package.cut);
    if (!cut || !view_plain(call, data, name, data_use, tensor) ||
        !view_plain(call, scales, "scale", scale_use, scale))
        return false;
    /* The library would take an expanded tensor for a scale that is meant to be shared. */
    for (int axis = 0; scale_use == WRITE && !is_empty(scale) && axis < scale->rank; axis++)
        if (scale->shape[axis] > 1 && scale->strides[axis] == 0)
            return refuse(call, PyExc_ValueError, "%s's scales overlap each other", name);
    tensor->scales.cut = cut == Py_True;
    return substitute_scales(call, object, tensor, scale);
}

PyObject *scale_tensor(py_call *call, PyObject *scale)
{
    if (!PyFloat_Check(scale) && !PyLong_Check(scale))
        return scale;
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

static bool set_parts(PyObject *scaled, PyObject *data, PyObject *scale, PyObject *block)
{
    return PyObject_SetAttr(scaled, package.data, data) == 0 &&
           PyObject_SetAttr(scaled, package.scale, scale) == 0 &&
           PyObject_SetAttr(scaled, package.block, block) == 0 &&
           PyObject_SetAttr(scaled, package.origin, Py_None) == 0 &&
           PyObject_SetAttr(scaled, package.cut, Py_False) == 0;
}

PyObject *make_scaled(py_call *call, PyObject *data, PyObject *scale, PyObject *block)
{
    PyObject *scaled = hold(call, PyType_GenericAlloc(package.scaled, 0));
    return scaled && set_parts(scaled, data, scale, block) ? scaled : NULL;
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
    PyObject *block = read_block(call, args[BLOCK]);
    if (!block || !view_plain(call, args[DATA], "data", READ, &data))
        return NULL;
    PyObject *scales = scale_tensor(call, args[SCALE]);
    if (!scales || !view_plain(call, scales, "scale", READ, &scale) ||
        !attach_scales(call, &data, &scale, block, Py_None) ||
        !set_parts(args[SELF], args[DATA], scales, block))
        return NULL;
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
