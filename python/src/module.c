/* halftile._native. Its functions take every argument by position; the package's Python functions
 * give them names, defaults and documentation. */
#include "binding.h"

struct package package;

static PyObject *bind_set_classes(py_call *Py_UNUSED(call), PyObject *const *args)
{
    package.scaled = (PyTypeObject *)Py_NewRef(args[0]);
    package.stream = (PyTypeObject *)Py_NewRef(args[1]);
    package.packed = (PyTypeObject *)Py_NewRef(args[2]);
    package.report = (PyTypeObject *)Py_NewRef(args[3]);
    return Py_NewRef(Py_None);
}

typedef struct operation {
    const char *name;
    binding *bind;
    Py_ssize_t arguments;
} operation;

/* Each has a declaration in binding.h and in _native.pyi. */
static const operation operations[] = {
    {"set_classes", bind_set_classes, 4},
    {"set_num_threads", bind_set_num_threads, 1},
    {"get_num_threads", bind_get_num_threads, 0},
    {"isa", bind_isa, 0},
    {"available_isas", bind_available_isas, 0},
    {"scaled", bind_scaled, 3},
    {"from_ipu", bind_from_ipu, 1},
    {"to_ipu", bind_to_ipu, 1},
    {"cast", bind_cast, 2 + RESULT_ARGS},
    {"quantize", bind_quantize, 8},
    {"scaled_add", bind_scaled_add, 6},
    {"reduce", bind_reduce, 4 + RESULT_ARGS},
    {"layer_norm", bind_layer_norm, 4 + RESULT_ARGS},
    {"rms_norm", bind_rms_norm, 4 + RESULT_ARGS},
    {"attention", bind_attention, 14 + RESULT_ARGS},
    {"softmax_block", bind_softmax_block, 4 + RESULT_ARGS},
    {"merge_block", bind_merge_block, 9},
    {"merge_attention", bind_merge_attention, 2 + RESULT_ARGS},
    {"linear", bind_linear, 6 + RESULT_ARGS},
    {"matmul", bind_matmul, 3 + RESULT_ARGS},
    {"conv2d", bind_conv2d, 10 + RESULT_ARGS},
    {"pack", bind_pack, 6},
    {"adamw", bind_adamw, 13},
    {"sgd", bind_sgd, 11},
};

static PyObject *run(PyObject *capsule, PyObject *const *args, Py_ssize_t count)
{
    const operation *wanted = PyCapsule_GetPointer(capsule, NULL);
    py_call call = {.name = wanted->name};
    if (count != wanted->arguments) {
        refuse(&call, PyExc_TypeError, "takes %zd arguments, not %zd", wanted->arguments, count);
        return NULL;
    }
    PyObject *result = wanted->bind(&call, args);
    release(&call);
    return result;
}

static bool add_operation(PyObject *module, size_t index)
{
    static PyMethodDef methods[LENGTH(operations)];
    const char *name = operations[index].name;
    methods[index] = (PyMethodDef){name, (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL};
    PyObject *capsule = PyCapsule_New((void *)&operations[index], NULL, NULL);
    PyObject *function = capsule ? PyCFunction_New(&methods[index], capsule) : NULL;
    bool added = function && PyModule_AddObjectRef(module, name, function) == 0;
    Py_XDECREF(function);
    Py_XDECREF(capsule);
    return added;
}

static bool intern_names(void)
{
    package.data = PyUnicode_InternFromString("_data");
    package.scale = PyUnicode_InternFromString("_scale");
    package.block = PyUnicode_InternFromString("_block");
    package.origin = PyUnicode_InternFromString("_origin");
    package.cut = PyUnicode_InternFromString("_cut");
    package.state = PyUnicode_InternFromString("_state");
    package.handle = PyUnicode_InternFromString("_handle");
    return !PyErr_Occurred();
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "halftile._native",
                                     .m_size = -1};
    if (!intern_names() || !numpy_load() || !torch_threads_watch_forks())
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    bool complete = module && PyModule_AddStringConstant(module, "version", ht_version()) == 0;
    for (size_t index = 0; complete && index < LENGTH(operations); index++)
        complete = add_operation(module, index);
    if (!complete)
        Py_CLEAR(module);
    return module;
}
