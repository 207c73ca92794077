/* The shared context's threads, scratch and instruction set. */
#include "binding.h"

PyObject *bind_set_num_threads(py_call *call, PyObject *const *args)
{
    int64_t threads = 0;
    if (!read_integer(call, args[0], "the thread count", &threads))
        return NULL;
    if (threads < 1 || threads > HT_MAX_THREADS) {
        refuse(call, PyExc_ValueError, "the thread count is %R, but must be from 1 to %d", args[0],
               HT_MAX_THREADS);
        return NULL;
    }
    torch_threads_limit();
    return finish(call, ht_set_num_threads(NULL, (int)threads), Py_None);
}

PyObject *bind_get_num_threads(py_call *Py_UNUSED(call), PyObject *const *Py_UNUSED(args))
{
    int threads = ht_get_num_threads(NULL);
    return succeeded(threads ? HT_OK : HT_BAD_VALUE) ? PyLong_FromLong(threads) : NULL;
}

PyObject *bind_release_scratch(py_call *Py_UNUSED(call), PyObject *const *Py_UNUSED(args))
{
    ht_release_scratch(NULL);
    torch_threads_release_scratch();
    return Py_NewRef(Py_None);
}

PyObject *bind_isa(py_call *Py_UNUSED(call), PyObject *const *Py_UNUSED(args))
{
    const char *name = ht_isa(NULL);
    return succeeded(name ? HT_OK : HT_BAD_VALUE) ? PyUnicode_FromString(name) : NULL;
}

PyObject *bind_available_isas(py_call *call, PyObject *const *Py_UNUSED(args))
{
    PyObject *names = hold(call, PyList_New(0));
    for (int index = 0; names && ht_isa_name(index); index++) {
        PyObject *name = hold(call, PyUnicode_FromString(ht_isa_name(index)));
        if (!name || PyList_Append(names, name) < 0)
            return NULL;
    }
    return names ? PyList_AsTuple(names) : NULL;
}
