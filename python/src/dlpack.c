/* Tensors of other libraries, through `__dlpack__`. Each becomes a NumPy array on the same memory.
 * numpy.from_dlpack would not do, as it refuses bfloat16 and FP8. */
#include "binding.h"

ht_dtype dlpack_dtype(const dl_tensor *view)
{
    static const struct {
        ht_dtype dtype;
        uint8_t code, bits;
    } types[DTYPE_COUNT] = {{HT_F32, 2, 32},      {HT_F16, 2, 16},  {HT_BF16, 4, 16},
                            {HT_E4M3FN, 10, 8},   {HT_E5M2, 12, 8}, {HT_E4M3FNUZ, 11, 8},
                            {HT_E5M2FNUZ, 13, 8}, {HT_E8M0, 14, 8}, {HT_BOOL, 6, 8},
                            {HT_I32, 0, 32},      {HT_I64, 0, 64},  {HT_I8, 0, 8},
                            {HT_U8, 1, 8}};
    for (size_t i = 0; i < DTYPE_COUNT; i++)
        if (types[i].code == view->code && types[i].bits == view->bits && view->lanes == 1)
            return types[i].dtype;
    return HT_NO_TYPE;
}

bool dlpack_is_tensor(PyObject *object)
{
    return !PyType_Check(object) && PyObject_HasAttr(object, package.dlpack);
}

/* NumPy's name. The types that the library lacks serve as lengths and numbers. */
static PyObject *type_name(py_call *call, const dl_tensor *view, const char *name)
{
    static const char *const kinds[] = {"int", "uint", "float"};
    ht_dtype dtype = dlpack_dtype(view);
    if (dtype)
        return hold(call, PyUnicode_FromString(ht_dtype_name(dtype)));
    bool has_usual_width = view->bits == 16 || view->bits == 32 || view->bits == 64;
    if (view->code < LENGTH(kinds) && view->lanes == 1 && has_usual_width)
        return hold(call, PyUnicode_FromFormat("%s%d", kinds[view->code], view->bits));
    refuse(call, PyExc_TypeError,
           "%s has DLPack's type %d, in %d lanes of %d bits, but values must be float32, float16, "
           "bfloat16 or FP8",
           name, view->code, view->lanes, view->bits);
    return NULL;
}

static bool check_device(py_call *call, const char *name, int64_t device)
{
    return device == DL_CPU || device == DL_CUDA_HOST || device == DL_ROCM_HOST ||
           refuse(call, PyExc_ValueError,
                  "%s is on DLPack's device type %lld, but must be on the CPU", name,
                  (long long)device);
}

/* Before the export, which on another device may wait for its work or copy. */
static bool check_declared_device(py_call *call, PyObject *object, const char *name)
{
    if (!PyObject_HasAttrString(object, "__dlpack_device__"))
        return true;
    PyObject *pair = hold(call, PyObject_CallMethod(object, "__dlpack_device__", NULL));
    PyObject *type = pair ? hold(call, PySequence_GetItem(pair, 0)) : NULL;
    int64_t device = 0;
    return type && read_integer(call, type, "a DLPack device", &device) &&
           check_device(call, name, device);
}

static PyObject *export_capsule(py_call *call, PyObject *object)
{
    PyObject *method = hold(call, PyObject_GetAttr(object, package.dlpack));
    PyObject *none = method ? hold(call, PyTuple_New(0)) : NULL;
    PyObject *options = none ? hold(call, Py_BuildValue("{s(ii)}", "max_version", 1, 1)) : NULL;
    PyObject *capsule = options ? PyObject_Call(method, none, options) : NULL;
    if (options && !capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* before DLPack 1 */
        PyErr_Clear();
        capsule = PyObject_CallNoArgs(method);
    }
    return hold(call, capsule);
}

/* A producer's BufferError says why it cannot export a tensor. */
static void restate_refusal(py_call *call, const char *name)
{
    if (!PyErr_ExceptionMatches(PyExc_BufferError))
        return;
    PyObject *type = NULL, *cause = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &cause, &traceback);
    refuse(call, PyExc_TypeError, "%s cannot be read through DLPack: %S", name,
           cause ? cause : type);
    Py_XDECREF(type);
    Py_XDECREF(cause);
    Py_XDECREF(traceback);
}

/* Sets `unwritable` to the reason, if the tensor is. */
static const dl_tensor *open_capsule(py_call *call, PyObject *capsule, const char *name,
                                     const char **unwritable)
{
    if (PyCapsule_IsValid(capsule, "dltensor")) { /* as JAX exports its immutable arrays */
        *unwritable = "counts as read-only, since DLPack before version 1 cannot say otherwise";
        return PyCapsule_GetPointer(capsule, "dltensor");
    }
    const dl_versioned *export = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!export || export->major != 1) {
        PyErr_Clear();
        refuse(call, PyExc_TypeError, "%s.__dlpack__() gave no capsule of DLPack 0 or 1", name);
        return NULL;
    }
    if (export->flags & DL_READ_ONLY)
        *unwritable = "is read-only";
    else if (export->flags & DL_COPIED)
        *unwritable = "exports a copy of itself, so it cannot be written";
    return &export->tensor;
}

PyObject *dlpack_array(py_call *call, PyObject *object, const char *name, tensor_use use)
{
    PyObject *capsule =
        check_declared_device(call, object, name) ? export_capsule(call, object) : NULL;
    if (!capsule) {
        restate_refusal(call, name);
        return NULL;
    }
    const char *unwritable = NULL;
    const dl_tensor *view = open_capsule(call, capsule, name, &unwritable);
    if (!view || !check_device(call, name, view->device_type))
        return NULL;
    if (use == WRITE && unwritable) {
        refuse(call, PyExc_ValueError, "%s %s", name, unwritable);
        return NULL;
    }
    if (view->rank < 0 || view->rank > HT_MAX_RANK) {
        refuse_rank(call, name, view->rank);
        return NULL;
    }
    /* The capsule keeps its name, so it is still the one to release the tensor. */
    PyObject *type = type_name(call, view, name);
    return type ? hold(call, numpy_wrap(view, type, !unwritable, capsule)) : NULL;
}
