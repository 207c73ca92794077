/* The general way to a torch tensor, through DLPack. It also says why one cannot be used. */
#include "binding.h"

static struct {
    const dl_exchange *exchange;
    PyObject *plain_dispatch, *is_neg, *empty_strided;
} torch;

bool torch_dlpack_load(void)
{
    /* What torch.compile's code allocates with. It takes a quarter of torch.empty's time, and
     * unlike a tensor from DLPack its result can be resized. */
    torch.empty_strided = torch_find("_C._dynamo.guards._empty_strided_cpu");
    PyErr_Clear(); /* a later torch may drop it, and does not need it */
    torch.plain_dispatch = torch_find("Tensor.__torch_dispatch__");
    torch.is_neg = torch_find("Tensor.is_neg");
    PyObject *capsule = torch_find("Tensor.__dlpack_c_exchange_api__");
    torch.exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    return torch.exchange && torch.exchange->major == 1;
}

/* A subclass with a dispatcher of its own, such as a fake or distributed tensor, means something
 * other than its memory. */
static bool check_class(py_call *call, PyObject *object, const char *name)
{
    if (torch_is_plain(object))
        return true;
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject *dispatch = hold(call, PyObject_GetAttrString(type, "__torch_dispatch__"));
    return dispatch && (dispatch == torch.plain_dispatch ||
                        refuse_type(call, object, name, "a tensor that holds its own values"));
}

static bool refuse_memory(py_call *call, PyObject *object, const char *name)
{
    PyErr_Clear();
    PyObject *device = hold(call, PyObject_GetAttrString(object, "device"));
    PyObject *kind = device ? hold(call, PyObject_GetAttrString(device, "type")) : NULL;
    if (!kind)
        return false;
    if (!is_word(kind, "cpu"))
        return refuse(call, PyExc_ValueError, "%s is on device %S, but must be on the CPU", name,
                      device);
    return refuse(call, PyExc_TypeError,
                  "%s is not a strided tensor in memory: it is sparse, nested, quantized, freed or "
                  "inside a torch.func transform",
                  name);
}

/* The address of a tensor without storage is its offset, so only a low one is in doubt. */
static bool has_storage(py_call *call, PyObject *object, const dl_tensor *view)
{
    uint64_t address = (uintptr_t)view->data + view->byte_offset;
    if (address >> 40)
        return true;
    PyObject *offset = hold(call, PyObject_CallMethod(object, "storage_offset", NULL));
    return offset && PyLong_AsUnsignedLongLong(offset) * (view->bits / 8) != address;
}

static void describe(const dl_tensor *view, ht_tensor *tensor)
{
    tensor->data = view->data ? view->data + view->byte_offset : NULL;
    tensor->rank = view->rank;
    for (int axis = 0; axis < view->rank; axis++) {
        tensor->shape[axis] = view->shape[axis];
        tensor->strides[axis] = view->strides[axis];
    }
    tensor->dtype = dlpack_dtype(view);
}

bool torch_dlpack_view(py_call *call, PyObject *object, const char *name, ht_tensor *tensor)
{
    if (!check_class(call, object, name))
        return false;
    dl_tensor view;
    if (torch.exchange->view(object, &view) != 0 || view.device_type != DL_CPU)
        return refuse_memory(call, object, name);
    if (view.rank > HT_MAX_RANK)
        return refuse_rank(call, name, view.rank);
    describe(&view, tensor);
    if (!is_empty(tensor) && !has_storage(call, object, &view))
        return refuse_memory(call, object, name);
    return check_false(call, PyObject_CallFunctionObjArgs(torch.is_neg, object, NULL), name,
                       "is lazily negated, so its memory has the wrong sign; use resolve_neg()");
}

PyObject *torch_dlpack_empty(ht_tensor *tensor, PyObject *dtype)
{
    PyObject *shape = torch.empty_strided ? integer_tuple(tensor->shape, tensor->rank) : NULL;
    PyObject *strides = shape ? integer_tuple(tensor->strides, tensor->rank) : NULL;
    PyObject *made =
        strides ? PyObject_CallFunctionObjArgs(torch.empty_strided, shape, strides, dtype, NULL)
                : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    dl_tensor view;
    if (!made || torch.exchange->view(made, &view) != 0) {
        Py_XDECREF(made);
        PyErr_Clear();
        return NULL;
    }
    tensor->data = view.data; /* a new tensor has no offset */
    return made;
}
