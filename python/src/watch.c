/* Whether the Python state that a frozen model's program relies on is as it was. Each call of the
 * model asks this about thousands of objects, which in Python would take longer than a small model.
 * halftile/torch/tracing/watch.py describes the snapshot. */
#include "binding.h"

enum {
    AHEAD = 12 /* objects */
};

typedef struct reader {
    PyObject *items, *end;
    Py_ssize_t next;
} reader;

/* NULL past the last. */
static PyObject *take(reader *from)
{
    return PyTuple_GetItem(from->items, from->next++);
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

static bool has_same_items(reader *from, PyObject *container)
{
    PyObject *items = PyObject_GetIter(container), *item = NULL;
    bool same = items != NULL;
    while (same && (item = PyIter_Next(items)))
        same = is_next(from, item);
    Py_XDECREF(items);
    return same;
}

static bool holds_the_same(reader *from, PyObject *watched)
{
    if (PyDict_Check(watched))
        return has_same_values(from, watched);
    if (!PyTuple_Check(watched))
        return has_same_items(from, watched);
    PyObject *owner = PyTuple_GetItem(watched, 0);
    if (!owner)
        return false;
    if (PyTuple_Size(watched) == 1) {
        PyObject *size = take(from);
        return size && PyObject_Size(owner) == PyLong_AsSsize_t(size);
    }
    binaryfunc look_up = PyDict_CheckExact(owner) ? PyObject_GetItem : PyObject_GetAttr;
    return is_next(from, look_up(owner, PyTuple_GetItem(watched, 1)));
}

/* A model's weights have pushed all of this out of the caches. Two of the words that end a dict
 * point to its tables; to prefetch any other address does no harm. */
static void prefetch_tables(PyObject *watched)
{
    if (!PyDict_CheckExact(watched))
        return;
    const char *words[2];
    memcpy(words, (const char *)watched + sizeof(PyObject) + sizeof words, sizeof words);
    for (int i = 0; i < 2; i++)
        for (uintptr_t line = 0; line < 3; line++)
            __builtin_prefetch(words[i] + 64 * line);
}

PyObject *bind_is_unchanged(py_call *Py_UNUSED(call), PyObject *const *args)
{
    PyObject *watched = args[0];
    reader from = {.items = args[1]};
    from.end = take(&from);
    bool same = from.end != NULL;
    for (Py_ssize_t i = 0, count = PyTuple_Size(watched); same && i < count; i++) {
        if (i + 2 * AHEAD < count) {
            const char *later = (const char *)PyTuple_GetItem(watched, i + 2 * AHEAD);
            __builtin_prefetch(later);
            __builtin_prefetch(later + 40);
            prefetch_tables(PyTuple_GetItem(watched, i + AHEAD));
        }
        same = holds_the_same(&from, PyTuple_GetItem(watched, i)) && take(&from) == from.end;
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}
