/* Built-in functions for the bindings. A Python frame would take longer than a small call's work,
 * so the package only declares each signature, and the arguments are matched to it here. */
#include "binding.h"

#define MAX_PARAMETERS 18

/* The state of a module object that is made for each function: with any other `self`, Python would
 * show and pickle the function as a method. It lives as long as the process. */
typedef struct function {
    PyMethodDef method;
    const operation *operation;
    Py_ssize_t positional;
    PyObject *names[MAX_PARAMETERS], *defaults[MAX_PARAMETERS]; /* NULL for no default */
} function;

static Py_ssize_t find_parameter(const function *called, PyObject *name)
{
    Py_ssize_t count = called->operation->parameters;
    for (Py_ssize_t i = 0; i < count; i++)
        if (called->names[i] == name) /* interned, unless the caller computed it */
            return i;
    for (Py_ssize_t i = 0; i < count; i++)
        if (PyUnicode_Compare(called->names[i], name) == 0)
            return i;
    return -1;
}

static bool match_arguments(py_call *call, const function *called, PyObject *const *given,
                            Py_ssize_t positional, PyObject *keywords, PyObject **args)
{
    if (positional > called->positional)
        return refuse(call, PyExc_TypeError, "takes at most %zd positional arguments, not %zd",
                      called->positional, positional);
    Py_ssize_t parameters = called->operation->parameters;
    for (Py_ssize_t i = 0; i < parameters; i++)
        args[i] = i < positional ? given[i] : called->defaults[i];
    for (Py_ssize_t i = 0, count = keywords ? PyTuple_Size(keywords) : 0; i < count; i++) {
        PyObject *name = PyTuple_GetItem(keywords, i);
        Py_ssize_t place = find_parameter(called, name);
        if (place < positional)
            return refuse(call, PyExc_TypeError,
                          place < 0 ? "got an unexpected keyword argument %R"
                                    : "got multiple values for argument %R",
                          name);
        args[place] = given[positional + i];
    }
    for (Py_ssize_t i = positional; i < parameters; i++)
        if (!args[i])
            return refuse(call, PyExc_TypeError, "missing required argument %R", called->names[i]);
    return true;
}

static PyObject *run(PyObject *self, PyObject *const *given, Py_ssize_t positional,
                     PyObject *keywords)
{
    const function *called = PyModule_GetState(self);
    py_call call;
    open_call(&call, called->operation->name);
    PyObject *args[MAX_PARAMETERS], *result = NULL;
    if (match_arguments(&call, called, given, positional, keywords, args))
        result = called->operation->bind(&call, args);
    close_call(&call);
    return result;
}

static bool read_parameters(function *made, PyObject *names, PyObject *defaults)
{
    Py_ssize_t count = made->operation->parameters;
    if (PyTuple_Size(names) != count || count > MAX_PARAMETERS)
        return PyErr_Format(PyExc_TypeError, "%s takes %zd arguments, not %R",
                            made->operation->name, count, names);
    for (Py_ssize_t i = 0; i < count; i++) {
        made->names[i] = Py_NewRef(PyTuple_GetItem(names, i));
        made->defaults[i] = Py_XNewRef(PyDict_GetItem(defaults, made->names[i]));
    }
    return true;
}

PyObject *make_function(const operation *wanted, const declaration *declared)
{
    static PyModuleDef holder = {PyModuleDef_HEAD_INIT, .m_name = "halftile._native",
                                 .m_size = sizeof(function)};
    const char *doc = PyUnicode_AsUTF8AndSize(Py_NewRef(declared->doc), NULL);
    PyObject *self = doc ? PyModule_Create(&holder) : NULL;
    if (!self)
        return NULL;
    function *made = PyModule_GetState(self);
    *made = (function){.method = {wanted->name, (PyCFunction)(void (*)(void))run,
                                  METH_FASTCALL | METH_KEYWORDS, doc},
                       .operation = wanted,
                       .positional = declared->positional};
    if (!read_parameters(made, declared->names, declared->defaults))
        return NULL;
    return PyCFunction_NewEx(&made->method, self, declared->module);
}
