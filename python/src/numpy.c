/* NumPy arrays, through NumPy's C API. */
#include "binding.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

static PyArray_Descr *descriptions[DTYPE_COUNT];
static struct known_type {
    const PyTypeObject *scalar_type;
    ht_dtype dtype;
    int size_bits;
} known_types[DTYPE_COUNT + 1]; /* the last stands for all others */

bool numpy_load(void)
{
    import_array1(false);
    /* Importing ml_dtypes teaches NumPy the names of bfloat16 and FP8. */
    PyObject *ml_dtypes = PyImport_ImportModule("ml_dtypes");
    bool loaded = ml_dtypes != NULL;
    for (size_t i = 0; loaded && i < DTYPE_COUNT; i++) {
        PyObject *name = PyUnicode_FromString(ht_dtype_name(all_dtypes[i]));
        loaded = name && PyArray_DescrConverter(name, &descriptions[i]);
        Py_XDECREF(name);
        if (loaded)
            known_types[i] = (struct known_type){descriptions[i]->typeobj, all_dtypes[i],
                                                 __builtin_ctzll(ht_dtype_size(all_dtypes[i]))};
    }
    Py_XDECREF(ml_dtypes);
    return loaded;
}

bool numpy_is_array(PyObject *object)
{
    return PyArray_Check(object) || PyArray_IsScalar(object, Generic);
}

bool numpy_is_dtype(PyObject *object)
{
    return PyType_Check(object) || PyArray_DescrCheck(object);
}

bool numpy_is_bool(PyObject *object)
{
    return PyArray_IsScalar(object, Bool);
}

static const struct known_type *find_type(const PyTypeObject *scalar_type)
{
    const struct known_type *type = known_types;
    while (type < known_types + DTYPE_COUNT && type->scalar_type != scalar_type)
        type++;
    return type;
}

ht_dtype numpy_dtype(PyObject *object)
{
    if (PyType_Check(object))
        return find_type((PyTypeObject *)object)->dtype;
    PyArray_Descr *descr = NULL;
    if (!PyArray_DescrConverter(object, &descr)) {
        PyErr_Clear();
        return HT_NO_TYPE;
    }
    ht_dtype dtype =
        PyArray_ISNBO(descr->byteorder) ? find_type(descr->typeobj)->dtype : HT_NO_TYPE;
    Py_DECREF((PyObject *)descr);
    return dtype;
}

static bool check_unmasked(py_call *call, PyObject *object, const char *name)
{
    PyObject *module = hold(call, PyImport_ImportModule("numpy.ma"));
    PyObject *masked = module ? hold(call, PyObject_GetAttrString(module, "MaskedArray")) : NULL;
    return masked &&
           (!PyObject_TypeCheck(object, (PyTypeObject *)masked) ||
            refuse(call, PyExc_TypeError,
                   "%s is a masked array, whose mask would be ignored; use filled()", name));
}

/* False for what an ht_tensor cannot say: swapped bytes, or strides of part of an element. */
static bool describe(PyArrayObject *array, ht_tensor *tensor)
{
    struct known_type type = *find_type(PyArray_DESCR(array)->typeobj);
    const npy_intp *shape = PyArray_DIMS(array), *strides = PyArray_STRIDES(array);
    npy_intp stride_bits = 0;
    int rank = PyArray_NDIM(array);
    tensor->data = PyArray_DATA(array);
    tensor->dtype = type.dtype;
    tensor->rank = rank;
    for (int axis = 0; axis < rank; axis++) {
        npy_intp extent = shape[axis], stride = strides[axis];
        tensor->shape[axis] = extent;
        tensor->strides[axis] = stride >> type.size_bits;
        stride_bits |= extent > 1 ? stride : 0;
    }
    return !type.dtype ||
           ((stride_bits & ((1 << type.size_bits) - 1)) == 0 && PyArray_ISNOTSWAPPED(array));
}

bool numpy_view_plainly(PyObject *object, tensor_use use, ht_tensor *tensor)
{
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_CheckExact(object) && PyArray_NDIM(array) <= HT_MAX_RANK &&
           (use == READ || PyArray_ISWRITEABLE(array)) && describe(array, tensor);
}

static PyArray_Descr *new_reference_to(ht_dtype dtype)
{
    return (PyArray_Descr *)Py_NewRef((PyObject *)descriptions[dtype_index(dtype)]);
}

bool numpy_view(py_call *call, PyObject *object, const char *name, tensor_use use,
                ht_tensor *tensor)
{
    if (!PyArray_Check(object)) {
        if (use == WRITE)
            return refuse(call, PyExc_TypeError, "%s is a NumPy scalar, which is immutable", name);
        object = hold(call, PyArray_FromScalar(object, NULL));
    }
    if (!object || (!PyArray_CheckExact(object) && !check_unmasked(call, object, name)))
        return false;

    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_NDIM(array) > HT_MAX_RANK)
        return refuse_rank(call, name, PyArray_NDIM(array));
    if (use == WRITE && !PyArray_ISWRITEABLE(array))
        return refuse(call, PyExc_ValueError, "%s is read-only", name);
    if (describe(array, tensor))
        return true;

    if (use == WRITE)
        return refuse(call, PyExc_ValueError,
                      "%s must be in native byte order, with strides of whole elements", name);
    PyObject *copy = hold(call, PyArray_FromArray(array, new_reference_to(tensor->dtype),
                                                  NPY_ARRAY_ENSURECOPY | NPY_ARRAY_C_CONTIGUOUS));
    return copy && describe((PyArrayObject *)copy, tensor);
}

PyObject *numpy_empty(ht_tensor *tensor)
{
    npy_intp shape[HT_MAX_RANK];
    for (int axis = 0; axis < tensor->rank; axis++)
        shape[axis] = tensor->shape[axis];
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, new_reference_to(tensor->dtype),
                                           tensor->rank, shape, NULL, NULL, 0, NULL);
    if (array)
        tensor->data = PyArray_DATA((PyArrayObject *)array);
    return array;
}

PyObject *numpy_wrap(const dl_tensor *view, PyObject *type_name, bool writable, PyObject *owner)
{
    npy_intp shape[HT_MAX_RANK], strides[HT_MAX_RANK];
    bool has_elements = true;
    for (int axis = 0; axis < view->rank; axis++) {
        shape[axis] = view->shape[axis];
        strides[axis] = view->strides ? view->strides[axis] * (view->bits / 8) : 0;
        has_elements &= shape[axis] != 0;
    }
    if (!view->data && has_elements) /* NumPy would allocate, and its bytes would pass for values */
        return PyErr_Format(PyExc_ValueError, "a DLPack tensor has elements but no memory");
    PyArray_Descr *descr = NULL;
    if (!PyArray_DescrConverter(type_name, &descr))
        return NULL;
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, descr, view->rank, shape,
                                           view->strides ? strides : NULL,
                                           view->data ? view->data + view->byte_offset : NULL,
                                           writable && view->data ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner)) < 0)
        Py_CLEAR(array);
    return array;
}

PyObject *numpy_integers(py_call *call, PyObject *object, const char *name)
{
    /* By way of Python's integers, so that a large unsigned value cannot wrap. */
    if (is_tensor(object))
        object = hold(call, PyObject_CallMethod(object, "tolist", NULL));
    PyArrayObject *array = object ? (PyArrayObject *)hold(call, PyArray_FROM_O(object)) : NULL;
    if (!array) {
        PyErr_Clear();
        refuse(call, PyExc_ValueError, "%s must be an integer, or a regular array of them", name);
        return NULL;
    }
    if (!PyArray_ISSIGNED(array) && PyArray_SIZE(array) > 0) {
        refuse(call, PyExc_TypeError, "%s must hold integers that fit int64, not %S values", name,
               (PyObject *)PyArray_DESCR(array));
        return NULL;
    }
    return hold(call, PyArray_FromArray(array, new_reference_to(HT_I64), NPY_ARRAY_FORCECAST));
}
