/* Arguments that are not tensors. */
#include "binding.h"

#include <math.h>
#include <sys/random.h>

bool read_flag(py_call *call, PyObject *object, const char *name, bool *flag)
{
    if (!PyBool_Check(object) && !PyLong_CheckExact(object) && !numpy_is_bool(object))
        return refuse_type(call, object, name, "True or False");
    *flag = PyObject_IsTrue(object) == 1;
    return true;
}

bool read_integer(py_call *call, PyObject *object, const char *name, int64_t *integer)
{
    int overflow = 0;
    *integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (PyBool_Check(object) || (*integer == -1 && PyErr_Occurred())) {
        PyErr_Clear();
        return refuse_type(call, object, name, "an integer");
    }
    if (overflow || *integer <= INT64_MIN + 1)
        return refuse(call, PyExc_ValueError, "%s is %R, which is out of range", name, object);
    return true;
}

static bool read_real(py_call *call, PyObject *object, const char *name, float *number)
{
    double real = PyLong_CheckExact(object) ? PyLong_AsDouble(object) : PyFloat_AsDouble(object);
    bool overflow = false;
    if (real == -1 && PyErr_Occurred()) {
        overflow = PyErr_ExceptionMatches(PyExc_OverflowError);
        PyErr_Clear();
        if (!overflow)
            return refuse_type(call, object, name, "a real number or a one-element tensor");
    }
    *number = (float)real;
    if (overflow || (isfinite(real) && isinf(*number)))
        return refuse(call, PyExc_ValueError, "%s is %R, too large for float32", name, object);
    return true;
}

static bool read_only_element(py_call *call, PyObject *object, const char *name, float *number)
{
    ht_tensor tensor;
    if (!(is_scaled(object) ? read_tensor(call, object, name, &tensor)
                            : view_any(call, object, name, READ, &tensor)))
        return false;
    if (!has_one_element(&tensor))
        return refuse(call, PyExc_ValueError, "%s must have one element, but its shape is %R", name,
                      shape_of(call, &tensor));
    if (is_value_type(tensor.dtype)) {
        ht_tensor decoded = ht_view(number, HT_F32, tensor.rank, tensor.shape);
        return succeeded(ht_cast(NULL, &decoded, &tensor, NULL));
    }
    PyObject *item = hold(call, PyObject_CallMethod(object, "item", NULL));
    return item && read_real(call, item, name, number);
}

bool read_number(py_call *call, PyObject *object, const char *name, float *number)
{
    bool is_plain = PyFloat_CheckExact(object) || PyLong_CheckExact(object);
    if (is_plain || !(is_scaled(object) || is_tensor(object)))
        return read_real(call, object, name, number);
    object = as_native(call, object, name);
    return object && read_only_element(call, object, name, number);
}

bool is_sequence(PyObject *object)
{
    return PyTuple_Check(object) || PyList_Check(object);
}

PyObject *read_sequence(py_call *call, PyObject *object, const char *name)
{
    if (!is_sequence(object)) {
        refuse_type(call, object, name, "a list or a tuple");
        return NULL;
    }
    /* Another thread could empty a list while the GIL is released. */
    return hold(call, PySequence_Tuple(object));
}

bool read_two(py_call *call, PyObject *object, const char *name, PyObject *items[2])
{
    PyObject *pair = read_sequence(call, object, name);
    if (!pair)
        return false;
    if (PyTuple_Size(pair) != 2)
        return refuse(call, PyExc_ValueError, "%s must be a pair, not %R", name, object);
    items[0] = PyTuple_GetItem(pair, 0);
    items[1] = PyTuple_GetItem(pair, 1);
    return true;
}

bool is_word(PyObject *object, const char *word)
{
    return PyUnicode_Check(object) && PyUnicode_CompareWithASCIIString(object, word) == 0;
}

/* The index of the object among `words`, where NULL stands for None; or -1. */
static int read_choice(py_call *call, PyObject *object, const char *const *words, size_t count,
                       const char *rule)
{
    for (size_t i = 0; i < count; i++)
        if (words[i] ? is_word(object, words[i]) : object == Py_None)
            return (int)i;
    refuse(call, PyUnicode_Check(object) ? PyExc_ValueError : PyExc_TypeError, "%s, not %R", rule,
           object);
    return -1;
}

bool read_math(py_call *call, PyObject *object, ht_math *math)
{
    static const char *const words[] = {[HT_MATH_DEFAULT] = "default",
                                        [HT_MATH_STRICT] = "strict",
                                        [HT_MATH_FAST] = "fast",
                                        [HT_MATH_INT8] = "int8"};
    int choice = read_choice(call, object, words, LENGTH(words),
                             "math must be 'default', 'strict', 'fast' or 'int8'");
    *math = (ht_math)choice;
    return choice >= 0;
}

bool read_activation(py_call *call, PyObject *object, ht_activation *activation)
{
    static const char *const words[] = {
        [HT_GELU_TANH] = "gelu_tanh", [HT_GELU] = "gelu", [HT_SILU] = "silu", [HT_RELU] = "relu"};
    int choice = read_choice(call, object, words, LENGTH(words),
                             "activation must be None, 'gelu_tanh', 'gelu', 'silu' or 'relu'");
    *activation = (ht_activation)choice;
    return choice >= 0;
}

bool read_layout(py_call *call, PyObject *object, ht_layout *layout)
{
    static const char *const words[] = {[HT_ROWS] = "rows", [HT_PANELS] = "panels"};
    int choice =
        read_choice(call, object, words, LENGTH(words), "layout must be 'rows' or 'panels'");
    *layout = (ht_layout)choice;
    return choice >= 0;
}

static bool read_stream(py_call *call, PyObject *object, ht_stream **stream)
{
    if (object == Py_None || object == Py_False)
        return true;
    if (object == Py_True) {
        *stream = &call->fresh_stream;
        return getentropy(&call->fresh_stream.seed, sizeof call->fresh_stream.seed) == 0 ||
               PyErr_SetFromErrno(PyExc_OSError);
    }
    if (!PyObject_TypeCheck(object, package.stream))
        return refuse_type(call, object, "stochastic", "a Stream, True, False or None");

    /* The library advances the state where it lies. */
    PyObject *state = hold(call, PyObject_GetAttr(object, package.state));
    Py_buffer buffer;
    bool viewed = state && PyObject_GetBuffer(state, &buffer, PyBUF_WRITABLE) == 0;
    if (viewed) {
        *stream = buffer.buf;
        PyBuffer_Release(&buffer);
    }
    return viewed;
}

bool read_rounding(py_call *call, PyObject *stochastic, PyObject *saturate, ht_rounding *rounding)
{
    if (saturate != Py_None) {
        bool on = false;
        if (!read_flag(call, saturate, "saturate", &on))
            return false;
        rounding->saturate = on ? HT_SATURATE_ON : HT_SATURATE_OFF;
    }
    return read_stream(call, stochastic, &rounding->stochastic);
}

ht_dtype dtype_of(PyObject *object)
{
    ht_dtype dtype = HT_NO_TYPE;
    if (PyUnicode_Check(object)) {
        Py_ssize_t length = 0;
        const char *word = PyUnicode_AsUTF8AndSize(object, &length);
        if (word && strlen(word) == (size_t)length)
            dtype = ht_dtype_from_name(word);
        PyErr_Clear();
    }
    if (!dtype)
        dtype = torch_dtype(object);
    return dtype ? dtype : numpy_dtype(object);
}

bool read_dtype(py_call *call, PyObject *object, const char *name, ht_dtype *dtype)
{
    if (object == Py_None)
        return true;
    *dtype = dtype_of(object);
    return is_value_type(*dtype) ||
           refuse(call, PyExc_TypeError,
                  "%s must be float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, "
                  "float8_e4m3fnuz or float8_e5m2fnuz, not %R",
                  name, object);
}
