/* Weights of 4 to 8 bits. A Quantized's parts are checked at each use, as a Scaled's are. */
#include "binding.h"

/* The items of its state. */
enum {
    FORMAT,
    COLUMNS,
    GROUP,
    CODES,
    SCALE,
    ZERO,
    TENSOR_SCALE,
    ITEMS
};

bool is_quantized(PyObject *object)
{
    return Py_IS_TYPE(object, package.quantized);
}

static bool read_part(py_call *call, PyObject *state, int item, const char *name, ht_tensor *part)
{
    PyObject *object = PyTuple_GetItem(state, item);
    if (object == Py_None) {
        clear_tensor(part);
        part->rank = 0;
        return true;
    }
    if (!view_any(call, object, name, READ, part))
        return false;
    PyObject *dtype = part->dtype ? NULL : hold(call, PyObject_GetAttrString(object, "dtype"));
    return part->dtype || (dtype && refuse(call, PyExc_TypeError, "%s cannot be %S", name, dtype));
}

static bool read_format(py_call *call, PyObject *object, const char **format)
{
    if (!PyUnicode_Check(object))
        return refuse_type(call, object, "format", "a string");
    return PyArg_Parse(object, "s", format);
}

bool read_quantized(py_call *call, PyObject *object, const char *name, ht_quantized *w,
                    ht_tensor *outline)
{
    PyObject *state = hold(call, PyObject_GetAttr(object, package.state));
    if (!state)
        return false;
    if (!PyTuple_CheckExact(state) || PyTuple_Size(state) != ITEMS)
        return refuse(call, PyExc_TypeError, "%s is a Quantized whose state is not whole", name);
    if (!read_format(call, PyTuple_GetItem(state, FORMAT), &w->format) ||
        !read_integer(call, PyTuple_GetItem(state, COLUMNS), "a size in shape", &w->columns) ||
        !read_integer(call, PyTuple_GetItem(state, GROUP), "a size in block", &w->group) ||
        !read_part(call, state, CODES, "codes", &w->codes) ||
        !read_part(call, state, SCALE, "scale", &w->scales) ||
        !read_part(call, state, ZERO, "zero", &w->zeros) ||
        !read_part(call, state, TENSOR_SCALE, "tensor_scale", &w->tensor_scale))
        return false;
    plan_like(outline, HT_F32, &w->codes, w->codes.rank);
    if (outline->rank > 0)
        outline->shape[outline->rank - 1] = w->columns;
    return true;
}

/* Checks the parts of a new Quantized. */
PyObject *bind_quantized(py_call *call, PyObject *const *args)
{
    ht_quantized w;
    ht_tensor outline;
    call->only_describes = true;
    if (!is_quantized(args[0])) {
        refuse_type(call, args[0], "self", "a Quantized");
        return NULL;
    }
    bool fits =
        read_quantized(call, args[0], "w", &w, &outline) && succeeded(ht_validate_quantized(&w));
    return fits ? Py_NewRef(Py_None) : NULL;
}

static void make_one_row(ht_tensor *tensor)
{
    if (tensor->rank != 1)
        return;
    tensor->rank = 2;
    tensor->shape[1] = tensor->shape[0];
    tensor->strides[1] = tensor->strides[0];
    tensor->shape[0] = 1;
}

void make_row_a_matrix(ht_quantized *w, ht_tensor *values)
{
    if (w->codes.rank != 1)
        return;
    make_one_row(&w->codes);
    make_one_row(&w->scales);
    make_one_row(&w->zeros);
    make_one_row(values);
}

static const weight_format weight_formats[] = {{"int8", HT_I8, 1, 0, HT_BF16, false},
                                               {"int4", HT_U8, 2, 0, HT_BF16, false},
                                               {"mxfp4", HT_U8, 2, 32, HT_E8M0, false},
                                               {"nvfp4", HT_U8, 2, 16, HT_E4M3FN, true}};

const weight_format *find_weight_format(PyObject *dtype, bool has_zero_points)
{
    for (size_t i = 1; i < LENGTH(weight_formats); i++)
        if (is_word(dtype, weight_formats[i].name))
            return &weight_formats[i];
    return has_zero_points && dtype_of(dtype) == HT_I8 ? weight_formats : NULL;
}

static bool read_group(py_call *call, PyObject *block, const weight_format *format, ht_quantized *w)
{
    if (block == Py_None) {
        w->group = format->group ? format->group : 32;
        return true;
    }
    w->group = PyLong_AsLongLong(PyTuple_GetItem(block, 1));
    if (w->group == HT_WHOLE_AXIS)
        w->group = w->columns ? w->columns : 1;
    return PyLong_AsLongLong(PyTuple_GetItem(block, 0)) == 1 ||
           refuse(call, PyExc_ValueError,
                  "block is %R, but a group of %s lies within one row: "
                  "(1, size)",
                  block, format->name);
}

/* None for a part of no type. `rank` axes of `x`, of which the last becomes `last`. */
static PyObject *make_part(py_call *call, ht_tensor *part, ht_dtype dtype, const ht_tensor *x,
                           int rank, int64_t last)
{
    if (!dtype)
        return Py_None;
    plan_like(part, dtype, x, rank);
    if (rank > 0)
        part->shape[rank - 1] = last;
    return make_tensor(call, part);
}

static PyObject *make_quantized(py_call *call, ht_quantized *w, const ht_tensor *x,
                                const weight_format *format, ht_dtype scale_type,
                                ht_dtype zero_type)
{
    int rank = x->rank;
    int64_t bytes = count_blocks(w->columns, format->codes_per_byte, 0),
            groups = count_blocks(w->columns, w->group, 0);
    PyObject *codes = make_part(call, &w->codes, format->code_type, x, rank, bytes);
    PyObject *scale = codes ? make_part(call, &w->scales, scale_type, x, rank, groups) : NULL;
    PyObject *zero = scale ? make_part(call, &w->zeros, zero_type, x, rank, groups) : NULL;
    PyObject *tensor_scale =
        zero ? make_part(call, &w->tensor_scale, format->has_tensor_scale ? HT_F32 : HT_NO_TYPE, x,
                         rank == 3 ? 2 : 0, 1)
             : NULL;
    if (!tensor_scale)
        return NULL;
    /* The library writes none for weights that have no element. */
    int64_t unwritten = !format->has_tensor_scale || !is_empty(x) ? 0 : rank == 3 ? x->shape[0] : 1;
    for (int64_t i = 0; i < unwritten; i++)
        ((float *)w->tensor_scale.data)[i] = 1;
    PyObject *state =
        hold(call, Py_BuildValue("sLLOOOO", w->format, (long long)w->columns, (long long)w->group,
                                 codes, scale, zero, tensor_scale));
    PyObject *made = state ? hold(call, PyType_GenericAlloc(package.quantized, 0)) : NULL;
    return made && PyObject_SetAttr(made, package.state, state) == 0 ? made : NULL;
}

PyObject *quantize_weights(py_call *call, const ht_tensor *x, const weight_format *format,
                           PyObject *block, ht_dtype scale_type, bool has_zero_points)
{
    if (x->rank != 2 && x->rank != 3) {
        refuse(call, PyExc_ValueError, "x has shape %R, but %s is for weights [N, K] or [E, N, K]",
               shape_of(call, x), format->name);
        return NULL;
    }
    ht_quantized w = {format->name, .columns = x->shape[x->rank - 1]};
    if (!read_group(call, block, format, &w))
        return NULL;
    PyObject *made = make_quantized(call, &w, x, format, scale_type,
                                    has_zero_points ? format->code_type : HT_NO_TYPE);
    if (!made || !begin(call))
        return NULL;
    return finish(call, ht_quantize_weights(call->context, &w, x, NULL), made);
}

PyObject *quantize_codes(py_call *call, const ht_tensor *x, PyObject *out, PyObject *scale)
{
    ht_quantized w;
    ht_tensor outline;
    PyObject *state = read_quantized(call, out, "out", &w, &outline)
                          ? hold(call, PyObject_GetAttr(out, package.state))
                          : NULL;
    if (!state)
        return NULL;
    /* It may be some rows of a larger one, whose tensor scale must stay. */
    if (scale != PyTuple_GetItem(state, SCALE)) {
        refuse(call, PyExc_ValueError,
               "a Quantized keeps its scales, so out needs scale=out.scale");
        return NULL;
    }
    ht_quantize_weights_options options = ht_quantize_weights_defaults();
    options.given_scales = true;
    if (!view_any(call, PyTuple_GetItem(state, CODES), "out", WRITE, &w.codes) || !begin(call))
        return NULL;
    return finish(call, ht_quantize_weights(call->context, &w, x, &options), out);
}
