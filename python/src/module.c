/* halftile._native: the table of bindings, which the package's declarations ask for by name. */
#include "binding.h"

struct package package;

static const operation operations[] = {
    {"set_num_threads", bind_set_num_threads, 1},
    {"get_num_threads", bind_get_num_threads, 0},
    {"release_scratch", bind_release_scratch, 0},
    {"isa", bind_isa, 0},
    {"available_isas", bind_available_isas, 0},
    {"scaled", bind_scaled, 4},
    {"quantized", bind_quantized, 1},
    {"as_native", bind_as_native, 1},
    {"from_ipu", bind_from_ipu, 1},
    {"to_ipu", bind_to_ipu, 1},
    {"cast", bind_cast, 2 + RESULT_ARGS},
    {"quantize", bind_quantize, 10},
    {"scaled_add", bind_scaled_add, 6},
    {"reduce", bind_reduce, 4 + RESULT_ARGS},
    {"layer_norm", bind_layer_norm, 6 + RESULT_ARGS},
    {"rms_norm", bind_rms_norm, 5 + RESULT_ARGS},
    {"rope", bind_rope, 4 + RESULT_ARGS},
    {"attention", bind_attention, 17 + RESULT_ARGS},
    {"append_kv", bind_append_kv, 11},
    {"softmax_block", bind_softmax_block, 4 + RESULT_ARGS},
    {"merge_block", bind_merge_block, 9},
    {"merge_attention", bind_merge_attention, 2 + RESULT_ARGS},
    {"linear", bind_linear, 9 + RESULT_ARGS},
    {"grouped_linear", bind_grouped_linear, 9 + RESULT_ARGS},
    {"matmul", bind_matmul, 3 + RESULT_ARGS},
    {"conv2d", bind_conv2d, 11 + RESULT_ARGS},
    {"pack", bind_pack, 7},
    {"unpack", bind_unpack, 2 + RESULT_ARGS},
    {"are_plain_floats", bind_are_plain_floats, 1},
    {"is_unchanged", bind_is_unchanged, 2},
    {"page_out", bind_page_out, 1},
    {"describe", bind_describe, 1},
    {"adamw", bind_adamw, 14},
    {"sgd", bind_sgd, 12},
};

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name = NULL;
    declaration declared;
    if (!PyArg_ParseTuple(args, "sUUO!nO!", &name, &declared.module, &declared.doc, &PyTuple_Type,
                          &declared.names, &declared.positional, &PyDict_Type, &declared.defaults))
        return NULL;
    for (size_t i = 0; i < LENGTH(operations); i++)
        if (strcmp(operations[i].name, name) == 0)
            return make_function(&operations[i], &declared);
    return PyErr_Format(PyExc_LookupError, "%s has no binding", name);
}

static PyObject *set_classes(PyObject *Py_UNUSED(module), PyObject *args)
{
    if (!PyArg_ParseTuple(args, "OOOOO", &package.scaled, &package.quantized, &package.stream,
                          &package.packed, &package.report))
        return NULL;
    Py_INCREF(args); /* which keeps them */
    return scaled_load() ? Py_NewRef(Py_None) : NULL;
}

static bool intern_names(void)
{
    package.state = PyUnicode_InternFromString("_state");
    package.handle = PyUnicode_InternFromString("_handle");
    package.dlpack = PyUnicode_InternFromString("__dlpack__");
    return !PyErr_Occurred();
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef methods[] = {
        {"bind", bind, METH_VARARGS, NULL}, {"set_classes", set_classes, METH_VARARGS, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "halftile._native",
                                     .m_size = -1, .m_methods = methods};
    if (!intern_names() || !numpy_load() || !torch_threads_watch_forks())
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "version", ht_version()) != 0)
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) != 0)
        Py_CLEAR(module);
#endif
    return module;
}
