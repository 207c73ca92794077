/* Tensor arguments and results, of either kind. */
#include "binding.h"

static tensor_kind kind_of(PyObject *object)
{
    if (torch_is_plain(object))
        return TORCH_KIND;
    if (numpy_is_array(object))
        return NUMPY_KIND;
    return torch_is_tensor(object) ? TORCH_KIND : NO_KIND;
}

bool is_tensor(PyObject *object)
{
    return kind_of(object) != NO_KIND;
}

bool is_value_type(ht_dtype dtype)
{
    return dtype >= HT_F32 && dtype <= HT_E5M2FNUZ;
}

bool is_empty(const ht_tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0)
            return true;
    return false;
}

bool has_one_element(const ht_tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] != 1)
            return false;
    return true;
}

/* Empty torch tensors have no address, and to the library scales without one are no scales. */
static void give_an_address(ht_tensor *tensor)
{
    static int64_t nothing;
    if (!tensor->data)
        tensor->data = &nothing;
}

/* Clearing a whole ht_tensor takes as long as the rest of making a view. */
static void clear(ht_tensor *tensor)
{
    tensor->data = tensor->scales.data = NULL;
    tensor->dtype = tensor->scales.dtype = HT_NO_TYPE;
    tensor->scales.cut = 0;
    memset(tensor->shape, 0, sizeof tensor->shape);
}

bool view_any(py_call *call, PyObject *object, const char *name, tensor_use use, ht_tensor *tensor)
{
    clear(tensor);
    tensor_kind kind = kind_of(object);
    if (!kind)
        return refuse_type(call, object, name, "a NumPy array or a torch tensor");
    if (!(kind == TORCH_KIND ? torch_view : numpy_view)(call, object, name, use, tensor))
        return false;
    if (!call->kind)
        call->kind = kind;
    give_an_address(tensor);
    return true;
}

static bool refuse_values(py_call *call, PyObject *object, const char *name)
{
    PyObject *dtype = hold(call, PyObject_GetAttrString(object, "dtype"));
    return dtype && refuse(call, PyExc_TypeError,
                           "%s has type %S, but values must be float32, float16, bfloat16 or FP8",
                           name, dtype);
}

bool view_plain(py_call *call, PyObject *object, const char *name, tensor_use use,
                ht_tensor *tensor)
{
    if (is_scaled(object))
        return refuse(call, PyExc_TypeError, "%s cannot be a Scaled%s", name,
                      use == WRITE ? ", which only quantize writes" : "");
    return view_any(call, object, name, use, tensor) &&
           (tensor->dtype || refuse_values(call, object, name));
}

bool read_tensor(py_call *call, PyObject *object, const char *name, ht_tensor *tensor)
{
    ht_tensor scale;
    return is_scaled(object) ? view_scaled(call, object, name, READ, READ, tensor, &scale)
                             : view_plain(call, object, name, READ, tensor);
}

bool read_optional(py_call *call, PyObject *object, const char *name, ht_tensor *storage,
                   const ht_tensor **tensor)
{
    *tensor = object == Py_None ? NULL : storage;
    return object == Py_None || read_tensor(call, object, name, storage);
}

bool read_integers(py_call *call, PyObject *object, const char *name, ht_tensor *storage,
                   const ht_tensor **tensor)
{
    *tensor = object == Py_None ? NULL : storage;
    if (object == Py_None)
        return true;
    if (is_tensor(object)) {
        if (!view_any(call, object, name, READ, storage))
            return false;
        if (storage->dtype)
            return true;
    }
    PyObject *integers = numpy_integers(call, object, name);
    return integers && view_any(call, integers, name, READ, storage);
}

ht_tensor *read_tensors(py_call *call, PyObject *object, const char *name, size_t *count)
{
    PyObject *items = read_sequence(call, object, name);
    if (!items)
        return NULL;
    Py_ssize_t length = PyTuple_Size(items);
    if (length == 0) {
        refuse(call, PyExc_ValueError, "%s is empty, but must hold one or more tensors", name);
        return NULL;
    }
    PyObject *memory =
        hold(call, PyByteArray_FromStringAndSize(NULL, length * (Py_ssize_t)sizeof(ht_tensor)));
    if (!memory)
        return NULL;
    ht_tensor *tensors = (ht_tensor *)PyByteArray_AsString(memory);
    for (Py_ssize_t i = 0; i < length; i++)
        if (!read_tensor(call, PyTuple_GetItem(items, i), name, &tensors[i]))
            return NULL;
    *count = (size_t)length;
    return tensors;
}

PyObject *make_tensor(py_call *call, ht_tensor *tensor)
{
    int64_t size = (int64_t)ht_dtype_size(tensor->dtype), bytes = size;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        tensor->strides[axis] = bytes / size;
        if (tensor->shape[axis] && __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) {
            refuse(call, PyExc_ValueError, "the size of a result of shape %R overflows",
                   shape_of(call, tensor));
            return NULL;
        }
    }
    PyObject *made = call->kind == TORCH_KIND
                         ? torch_empty(call, tensor, is_empty(tensor) ? 0 : (size_t)bytes)
                         : numpy_empty(tensor);
    if (made)
        call->made[call->made_count++] = made;
    give_an_address(tensor);
    return made;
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

ht_tensor f32_like(const ht_tensor *like, int rank)
{
    ht_tensor result;
    clear(&result);
    result.dtype = HT_F32;
    result.rank = rank < 0 ? 0 : rank;
    memcpy(result.shape, like->shape, sizeof result.shape);
    return result;
}

ht_tensor result_like(const ht_tensor *like, int rank)
{
    ht_tensor result = f32_like(like, rank);
    result.dtype = result_type(like);
    return result;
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
