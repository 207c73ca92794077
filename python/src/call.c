/* The life of a call: its errors, its references, and the time without the GIL. */
#include "binding.h"

#include <stddef.h>

/* A call on fewer keeps the GIL: letting go and taking it back would be much of its time. */
#define SMALL_CALL_ELEMENTS (1U << 14)
#define SMALL_LIGHT_CALL_ELEMENTS (1U << 18)

void open_call(py_call *call, const char *name)
{
    memset(call, 0, offsetof(py_call, held));
    call->name = name;
}

void close_call(py_call *call)
{
    for (int i = 0; i < call->held_count; i++)
        Py_DECREF(call->held[i]);
    Py_XDECREF(call->more_held);
}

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

bool check_false(py_call *call, PyObject *answer, const char *name, const char *complaint)
{
    bool yes = answer == Py_True;
    Py_XDECREF(answer);
    return answer && (!yes || refuse(call, PyExc_ValueError, "%s %s", name, complaint));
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

PyObject *hold(py_call *call, PyObject *object)
{
    if (!object)
        return NULL;
    if (call->held_count < HELD_INLINE)
        return call->held[call->held_count++] = object;
    if (!call->more_held)
        call->more_held = PyList_New(0);
    bool held = call->more_held && PyList_Append(call->more_held, object) == 0;
    Py_DECREF(object);
    return held ? object : NULL;
}

void count_elements(py_call *call, const ht_tensor *tensor)
{
    uint64_t elements = 1; /* if it wraps, the library refuses the tensor */
    for (int axis = 0; axis < tensor->rank; axis++)
        elements *= (uint64_t)tensor->shape[axis];
    call->elements += elements;
}

bool begin(py_call *call)
{
    if (call->uses_torch) {
        call->context = torch_threads_context();
        if (!call->context)
            return false;
    }
    if (call->elements >= (call->is_light ? SMALL_LIGHT_CALL_ELEMENTS : SMALL_CALL_ELEMENTS))
        call->thread = PyEval_SaveThread();
    return true;
}

PyObject *finish(py_call *call, ht_status status, PyObject *result)
{
    if (call->thread)
        PyEval_RestoreThread(call->thread);
    if (!succeeded(status) || (call->written_count && !torch_mark_written(call)))
        return NULL;
    return Py_NewRef(result);
}
