/* A torch tensor that has been read once, for the many calls that a frozen model makes on its own
 * buffers and weights. To read one anew, and to count a write to it, takes longer than a small
 * kernel does. The tensor must keep its memory, and autograd is not told of writes. */
#include "binding.h"

static const char capsule_name[] = "halftile.Described";

typedef struct described {
    ht_tensor tensor;
    PyObject *owner;
} described;

static void release(PyObject *capsule)
{
    described *own = PyCapsule_GetPointer(capsule, capsule_name);
    Py_DECREF(own->owner);
    PyMem_Free(own);
}

PyObject *bind_describe(py_call *call, PyObject *const *args)
{
    ht_tensor tensor;
    if (!view_any(call, args[0], "tensor", READ, &tensor))
        return NULL;
    if (call->kind != TORCH_KIND || !tensor.dtype)
        return Py_NewRef(args[0]);
    described *own = PyMem_Malloc(sizeof *own);
    if (!own)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(own, capsule_name, release);
    if (capsule)
        *own = (described){tensor, Py_NewRef(args[0])};
    else
        PyMem_Free(own);
    return capsule;
}

bool view_described(py_call *call, PyObject *object, ht_tensor *tensor)
{
    if (!PyCapsule_CheckExact(object) || PyCapsule_GetName(object) != capsule_name)
        return false;
    const ht_tensor *own = &((described *)PyCapsule_GetPointer(object, capsule_name))->tensor;
    tensor->data = own->data;
    tensor->dtype = own->dtype;
    tensor->rank = own->rank;
    memcpy(tensor->shape, own->shape, sizeof own->shape);
    memcpy(tensor->strides, own->strides, sizeof own->strides);
    call->uses_torch = true;
    return true;
}
