/* Whether the Python state that a frozen model's program relies on is as it was. Each call of the
 * model asks this about thousands of objects, which in Python would take longer than a small model.
 * halftile/torch/tracing/watch.py describes the snapshot. */
#include "binding.h"

typedef struct reader {
    PyObject *snapshot, *end;
    Py_ssize_t next;
} reader;

/* NULL past the last. */
static PyObject *take(reader *from)
{
    return PyTuple_GetItem(from->snapshot, from->next++);
}

static bool has_same_values(reader *from, PyObject *dict)
{
    bool same = true;
#ifdef Py_GIL_DISABLED
    Py_BEGIN_CRITICAL_SECTION(dict);
#endif
    PyObject *value = NULL;
    for (Py_ssize_t at = 0; same && PyDict_Next(dict, &at, NULL, &value);)
        same = value == take(from);
#ifdef Py_GIL_DISABLED
    Py_END_CRITICAL_SECTION();
#endif
    return same;
}

/* Consumes `found`. */
static bool is_next(reader *from, PyObject *found)
{
    if (!found)
        PyErr_Clear();
    bool same = (found ? found : from->end) == take(from);
    Py_XDECREF(found);
    return same;
}

static bool holds_the_same(reader *from, PyObject *watched)
{
    if (PyDict_Check(watched))
        return has_same_values(from, watched);
    if (PyList_Check(watched)) {
        bool same = true;
        for (Py_ssize_t i = 0; same && i < PyList_Size(watched); i++)
            same = is_next(from, PySequence_GetItem(watched, i));
        return same;
    }
    PyObject *owner = PyTuple_GetItem(watched, 0);
    if (!owner)
        return false;
    if (PyTuple_Size(watched) == 1) {
        PyObject *size = take(from);
        return size && PyObject_Size(owner) == PyLong_AsSsize_t(size);
    }
    PyObject *name = PyTuple_GetItem(watched, 1);
    return is_next(from,
                   (PyDict_CheckExact(owner) ? PyObject_GetItem : PyObject_GetAttr)(owner, name));
}

PyObject *bind_is_unchanged(py_call *Py_UNUSED(call), PyObject *const *args)
{
    reader from = {.snapshot = args[0]};
    from.end = take(&from);
    bool same = from.end != NULL;
    for (Py_ssize_t count = PyTuple_Size(args[0]); same && from.next < count;)
        same = holds_the_same(&from, take(&from)) && take(&from) == from.end;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}
