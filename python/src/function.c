/* Built-in functions for the bindings. A Python frame would take longer than a small call's work,
 * so the package only declares each signature, and the arguments are matched to it here. */
#include "binding.h"

#define MAX_PARAMETERS 24

/* Which parameter each of a call's arguments is for. */
typedef struct matching {
    Py_ssize_t positional, count; /* of the arguments */
    PyObject *keywords;           /* the names of the others, or NULL */
    uint8_t places[MAX_PARAMETERS];
} matching;

/* The state of a module object that is made for each function: with any other `self`, Python would
 * show and pickle the function as a method. It lives as long as the process. */
typedef struct function {
    PyMethodDef method;
    const operation *operation;
    Py_ssize_t positional;
    PyObject *names[MAX_PARAMETERS], *defaults[MAX_PARAMETERS]; /* NULL for no default */
    matching last; /* a call site always gives the same tuple of names, which this keeps alive */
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

static __attribute__((noinline)) bool match_arguments(py_call *call, const function *called,
                                                      Py_ssize_t positional, PyObject *keywords,
                                                      matching *last)
{
    if (positional > called->positional)
        return refuse(call, PyExc_TypeError, "takes at most %zd positional arguments, not %zd",
                      called->positional, positional);
    matching found = {.positional = positional, .keywords = keywords};
    bool is_given[MAX_PARAMETERS] = {false};
    for (Py_ssize_t count = positional + (keywords ? PyTuple_Size(keywords) : 0);
         found.count < count; found.count++) {
        Py_ssize_t keyword = found.count - positional;
        PyObject *name = keyword < 0 ? NULL : PyTuple_GetItem(keywords, keyword);
        Py_ssize_t place = name ? find_parameter(called, name) : found.count;
        if (place < 0 || is_given[place])
            return refuse(call, PyExc_TypeError,
                          place < 0 ? "got an unexpected keyword argument %R"
                                    : "got multiple values for argument %R",
                          name);
        is_given[place] = true;
        found.places[found.count] = (uint8_t)place;
    }
    for (Py_ssize_t i = 0; i < called->operation->parameters; i++)
        if (!is_given[i] && !called->defaults[i])
            return refuse(call, PyExc_TypeError, "missing required argument %R", called->names[i]);
    hold(call, last->keywords); /* releasing it here could run code that calls again */
    Py_XINCREF(keywords);
    *last = found;
    return true;
}

static PyObject *run(PyObject *self, PyObject *const *given, Py_ssize_t positional,
                     PyObject *keywords)
{
    function *called = PyModule_GetState(self);
#ifdef Py_GIL_DISABLED /* nothing would guard the shared one, so each call matches anew */
    matching *last = &(matching){.positional = -1};
#else
    matching *last = &called->last;
#endif
    py_call call;
    open_call(&call, called->operation->name);
    if ((positional != last->positional || keywords != last->keywords) &&
        !match_arguments(&call, called, positional, keywords, last))
        return NULL;
    PyObject *args[MAX_PARAMETERS];
    memcpy(args, called->defaults, sizeof args);
    for (Py_ssize_t i = 0; i < last->count; i++)
        args[last->places[i]] = given[i];
    PyObject *result = called->operation->bind(&call, args);
    close_call(&call);
#ifdef Py_GIL_DISABLED
    Py_XDECREF(last->keywords);
#endif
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
                       .positional = declared->positional,
                       .last = {.positional = -1}};
    if (!read_parameters(made, declared->names, declared->defaults))
        return NULL;
    return PyCFunction_NewEx(&made->method, self, declared->module);
}
