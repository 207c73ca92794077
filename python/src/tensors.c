/* Tensor arguments, of any kind. */
#include "binding.h"

const ht_dtype all_dtypes[DTYPE_COUNT] = {HT_F32,      HT_F16,      HT_BF16, HT_E4M3FN, HT_E5M2,
                                          HT_E4M3FNUZ, HT_E5M2FNUZ, HT_E8M0, HT_BOOL,   HT_I32,
                                          HT_I64,      HT_I8,       HT_U8};

int dtype_index(ht_dtype dtype)
{
    int index = 0;
    while (all_dtypes[index] != dtype)
        index++;
    return index;
}

static tensor_kind kind_of(PyObject *object)
{
    if (torch_is_plain(object))
        return TORCH_KIND;
    if (numpy_is_array(object))
        return NUMPY_KIND;
    if (torch_is_tensor(object))
        return TORCH_KIND;
    return dlpack_is_tensor(object) ? DLPACK_KIND : NO_KIND;
}

bool is_tensor(PyObject *object)
{
    return kind_of(object) != NO_KIND;
}

PyObject *as_native(py_call *call, PyObject *object, const char *name)
{
    bool is_foreign = object && kind_of(object) == DLPACK_KIND;
    return is_foreign ? dlpack_array(call, object, name, READ) : object;
}

PyObject *bind_as_native(py_call *call, PyObject *const *args)
{
    return Py_XNewRef(as_native(call, args[0], "tensor"));
}

bool is_value_type(ht_dtype dtype)
{
    return dtype >= HT_F32 && dtype <= HT_E5M2FNUZ;
}

bool is_scale_type(ht_dtype dtype)
{
    return dtype == HT_F32 || dtype == HT_F16 || dtype == HT_BF16 || dtype == HT_E8M0;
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

void give_an_address(ht_tensor *tensor)
{
    static int64_t nothing;
    if (!tensor->data)
        tensor->data = &nothing;
}

/* Clearing a whole ht_tensor takes as long as the rest of making a view. */
void clear_tensor(ht_tensor *tensor)
{
    tensor->data = tensor->scales.data = NULL;
    tensor->dtype = tensor->scales.dtype = HT_NO_TYPE;
    tensor->scales.cut = 0;
    memset(tensor->shape, 0, sizeof tensor->shape);
}

static __attribute__((noinline)) tensor_kind
view_other(py_call *call, PyObject *object, const char *name, tensor_use use, ht_tensor *tensor)
{
    if (view_described(call, object, tensor))
        return TORCH_KIND;
    tensor_kind kind = kind_of(object);
    if (!kind && is_quantized(object)) {
        refuse(call, PyExc_TypeError,
               "%s cannot be a Quantized, which is for linear layers and cast", name);
        return NO_KIND;
    }
    if (!kind) {
        refuse_type(call, object, name, "a NumPy array, a torch tensor or a DLPack tensor");
        return NO_KIND;
    }
    if (kind == DLPACK_KIND && !(object = dlpack_array(call, object, name, use)))
        return NO_KIND;
    bool viewed = (kind == TORCH_KIND ? torch_view : numpy_view)(call, object, name, use, tensor);
    return viewed ? kind : NO_KIND;
}

bool view_any(py_call *call, PyObject *object, const char *name, tensor_use use, ht_tensor *tensor)
{
    clear_tensor(tensor);
    tensor_kind kind = numpy_view_plainly(object, use, tensor)
                           ? NUMPY_KIND
                           : view_other(call, object, name, use, tensor);
    if (!kind)
        return false;
    if (!call->kind)
        call->kind = kind;
    give_an_address(tensor);
    count_elements(call, tensor);
    return true;
}

bool refuse_values(py_call *call, PyObject *object, const char *name)
{
    object = as_native(call, object, name);
    PyObject *dtype = object ? hold(call, PyObject_GetAttrString(object, "dtype")) : NULL;
    return dtype && refuse(call, PyExc_TypeError,
                           "%s has type %S, but values must be float32, float16, bfloat16 or FP8",
                           name, dtype);
}

__attribute__((flatten, noinline)) bool
view_plain(py_call *call, PyObject *object, const char *name, tensor_use use, ht_tensor *tensor)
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
        object = as_native(call, object, name);
        if (!object || !view_any(call, object, name, READ, storage))
            return false;
        if (storage->dtype && storage->dtype != HT_I8 && storage->dtype != HT_U8)
            return true;
    }
    PyObject *integers = numpy_integers(call, object, name);
    return integers && view_any(call, integers, name, READ, storage);
}

bool read_tensors(py_call *call, PyObject *object, const char *name, tensor_list *list)
{
    PyObject *items = read_sequence(call, object, name);
    if (!items)
        return false;
    Py_ssize_t length = PyTuple_Size(items);
    if (length == 0)
        return refuse(call, PyExc_ValueError, "%s is empty, but must hold one or more tensors",
                      name);
    list->count = (size_t)length;
    list->items = list->few;
    if (list->count > LENGTH(list->few)) {
        PyObject *memory =
            hold(call, PyByteArray_FromStringAndSize(NULL, length * (Py_ssize_t)sizeof(ht_tensor)));
        if (!memory)
            return false;
        list->items = (ht_tensor *)PyByteArray_AsString(memory);
    }
    for (Py_ssize_t i = 0; i < length; i++)
        if (!read_tensor(call, PyTuple_GetItem(items, i), name, &list->items[i]))
            return false;
    return true;
}
