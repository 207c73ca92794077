/* Results: their types and shapes, and the caller's memory or new memory for them. */
#include "binding.h"

PyObject *make_tensor(py_call *call, ht_tensor *tensor)
{
    int64_t size = (int64_t)ht_dtype_size(tensor->dtype), bytes = size;
    int size_bits = __builtin_ctzll((uint64_t)size);
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        tensor->strides[axis] = bytes >> size_bits;
        if (tensor->shape[axis] && __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) {
            refuse(call, PyExc_ValueError, "the size of a result of shape %R overflows",
                   shape_of(call, tensor));
            return NULL;
        }
    }
    PyObject *made = call->kind == TORCH_KIND
                         ? torch_empty(call, tensor, is_empty(tensor) ? 0 : (size_t)bytes)
                         : numpy_empty(tensor);
    give_an_address(tensor);
    count_elements(call, tensor);
    return hold(call, made);
}

PyObject *make_result(py_call *call, PyObject *const *args, ht_tensor *out, ht_rounding *rounding)
{
    if (!read_rounding(call, args[STOCHASTIC], args[SATURATE], rounding) ||
        !read_dtype(call, args[OUT_DTYPE], "out_dtype", &out->dtype))
        return NULL;
    if (args[OUT] == Py_None)
        return make_tensor(call, out);

    ht_dtype asked = out->dtype;
    if (!view_plain(call, args[OUT], "out", WRITE, out))
        return NULL;
    if (!is_value_type(out->dtype)) {
        refuse_values(call, args[OUT], "out");
        return NULL;
    }
    return args[OUT_DTYPE] == Py_None || check_out_type(call, out, asked) ? args[OUT] : NULL;
}

bool check_out_type(py_call *call, const ht_tensor *out, ht_dtype asked)
{
    return out->dtype == asked || refuse(call, PyExc_ValueError, "out is %s, but %s was asked for",
                                         ht_dtype_name(out->dtype), ht_dtype_name(asked));
}

PyObject *with_tensors(py_call *call, PyObject *first, ht_tensor *tensors, int count)
{
    PyObject *tuple = hold(call, PyTuple_New(1 + count));
    for (int i = 0; tuple && i <= count; i++) {
        PyObject *item = i == 0 ? first : make_tensor(call, &tensors[i - 1]);
        if (!item || PyTuple_SetItem(tuple, i, Py_NewRef(item)) < 0)
            return NULL;
    }
    return tuple;
}

ht_dtype result_type(const ht_tensor *input)
{
    bool keeps_type = !input->scales.data && (input->dtype == HT_F16 || input->dtype == HT_BF16);
    return keeps_type ? input->dtype : HT_F32;
}

void plan_like(ht_tensor *result, ht_dtype dtype, const ht_tensor *like, int rank)
{
    clear_tensor(result);
    result->dtype = dtype;
    result->rank = rank < 0 ? 0 : rank;
    for (int axis = 0; axis < rank; axis++)
        result->shape[axis] = like->shape[axis];
}

void broadcast_axes(ht_tensor *out, int axes, const ht_tensor *operand, int operand_axes)
{
    for (int back = 1; back <= axes && back <= operand_axes; back++)
        if (out->shape[axes - back] == 1)
            out->shape[axes - back] = operand->shape[operand_axes - back];
}

PyObject *shape_of(py_call *call, const ht_tensor *tensor)
{
    return hold(call, integer_tuple(tensor->shape, tensor->rank));
}

PyObject *integer_tuple(const int64_t *integers, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *integer = PyLong_FromLongLong(integers[i]);
        if (!integer || PyTuple_SetItem(tuple, i, integer) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}
