/* The life of a call: its errors, its references, and the time without the GIL. */
#include "binding.h"

bool refuse(const py_call *call, PyObject *exception, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *message = PyUnicode_FromFormatV(format, values);
    va_end(values);
    if (message)
        PyErr_Format(exception, "ht_%s: %U", call->name, message);
    Py_XDECREF(message);
    return false;
}

bool refuse_type(const py_call *call, PyObject *object, const char *name, const char *wanted)
{
    PyObject *type = PyType_GetName(Py_TYPE(object));
    if (type)
        refuse(call, PyExc_TypeError, "%s must be %s, not %U", name, wanted, type);
    Py_XDECREF(type);
    return false;
}

bool refuse_rank(const py_call *call, const char *name, int rank)
{
    return refuse(call, PyExc_ValueError, "%s has rank %d, but the most is %d", name, rank,
                  HT_MAX_RANK);
}

bool succeeded(ht_status status)
{
    if (status == HT_OK)
        return true;
    PyObject *exception = status == HT_BAD_TYPE       ? PyExc_TypeError
                          : status == HT_NO_RESOURCES ? PyExc_MemoryError
                                                      : PyExc_ValueError;
    PyErr_Format(exception, "%s", ht_last_error());
    return false;
}

bool append(PyObject **list, PyObject *object)
{
    if (*list)
        return PyList_Append(*list, object) == 0;
    *list = PyList_New(1);
    return *list && PyList_SetItem(*list, 0, Py_NewRef(object)) == 0;
}

PyObject *hold(py_call *call, PyObject *object)
{
    if (!object)
        return NULL;
    bool held = append(&call->temporaries, object);
    Py_DECREF(object);
    return held ? object : NULL;
}

bool begin(py_call *call)
{
    if (call->uses_torch) {
        call->context = torch_threads_context();
        if (!call->context)
            return false;
    }
    call->thread = PyEval_SaveThread();
    return true;
}

PyObject *finish(py_call *call, ht_status status, PyObject *result)
{
    PyEval_RestoreThread(call->thread);
    if (!succeeded(status) || (call->written && !torch_mark_written(call->written)))
        return NULL;
    return Py_NewRef(result);
}

void release(py_call *call)
{
    for (int i = 0; i < call->made_count; i++)
        Py_DECREF(call->made[i]);
    Py_XDECREF(call->written);
    Py_XDECREF(call->temporaries);
}
