/* Casts, scaled add, the sum of partial results, norms and rope. */
#include "binding.h"

PyObject *bind_cast(py_call *call, PyObject *const *args)
{
    enum {
        X,
        DTYPE,
        RESULT
    };
    ht_tensor x, out;
    ht_quantized w;
    ht_cast_options options = ht_cast_defaults();
    call->is_light = true;
    bool is_low_bit = is_quantized(args[X]);
    if (!(is_low_bit ? read_quantized(call, args[X], "x", &w, &x)
                     : read_tensor(call, args[X], "x", &x)))
        return NULL;
    if (args[DTYPE] == Py_None && args[RESULT + OUT] == Py_None &&
        args[RESULT + OUT_DTYPE] == Py_None) {
        refuse(call, PyExc_TypeError, "dtype or out must be given");
        return NULL;
    }
    plan_like(&out, HT_F32, &x, x.rank);
    if (!read_dtype(call, args[DTYPE], "dtype", &out.dtype))
        return NULL;
    ht_dtype asked = out.dtype;
    PyObject *result = make_result(call, args + RESULT, &out, &options.rounding);
    if (!result || (args[DTYPE] != Py_None && !check_out_type(call, &out, asked)) || !begin(call))
        return NULL;
    if (!is_low_bit)
        return finish(call, ht_cast(call->context, &out, &x, &options), result);
    make_row_a_matrix(&w, &out);
    return finish(call, ht_cast_quantized(call->context, &out, &w, &options), result);
}

PyObject *bind_scaled_add(py_call *call, PyObject *const *args)
{
    enum {
        X,
        Y,
        A,
        B,
        X_STOCHASTIC,
        X_SATURATE
    };
    ht_tensor x, y;
    float a = 0, b = 0;
    ht_scaled_add_options options = ht_scaled_add_defaults();
    call->is_light = true;
    if (!view_plain(call, args[X], "x", WRITE, &x) || !read_tensor(call, args[Y], "y", &y) ||
        !read_number(call, args[A], "a", &a) || !read_number(call, args[B], "b", &b) ||
        !read_rounding(call, args[X_STOCHASTIC], args[X_SATURATE], &options.rounding) ||
        !begin(call))
        return NULL;
    return finish(call, ht_scaled_add(call->context, &x, &y, a, b, &options), args[X]);
}

PyObject *bind_reduce(py_call *call, PyObject *const *args)
{
    enum {
        PARTIALS,
        BIAS,
        ACTIVATION,
        LAYOUT,
        RESULT
    };
    tensor_list partials;
    ht_tensor storage, out;
    const ht_tensor *bias = NULL;
    ht_reduce_options options = ht_reduce_defaults();
    if (!read_tensors(call, args[PARTIALS], "partials", &partials) ||
        !read_optional(call, args[BIAS], "bias", &storage, &bias) ||
        !read_activation(call, args[ACTIVATION], &options.activation) ||
        !read_layout(call, args[LAYOUT], &options.layout))
        return NULL;

    plan_like(&out, result_type(partials.items), partials.items, partials.items->rank);
    for (size_t i = 1; i < partials.count; i++)
        if (result_type(&partials.items[i]) != out.dtype)
            out.dtype = HT_F32;
    if (bias && result_type(bias) != out.dtype)
        out.dtype = HT_F32;
    PyObject *result = make_result(call, args + RESULT, &out, &options.rounding);
    if (!result || !begin(call))
        return NULL;
    ht_status status =
        ht_reduce(call->context, &out, partials.items, partials.count, bias, &options);
    return finish(call, status, result);
}

static PyObject *normalize(py_call *call, PyObject *const *args, bool centres)
{
    enum {
        X,
        WEIGHT,
        BIAS /* layer norm's only */
    };
    enum {
        EPS,
        RESIDUAL,
        WEIGHT_OFFSET,
        RESULT
    };
    PyObject *const *named = args + BIAS + centres;
    ht_tensor x, storage[2], residual, out;
    const ht_tensor *weight = NULL, *bias = NULL;
    ht_norm_options options = centres ? ht_layer_norm_defaults() : ht_rms_norm_defaults();
    if (!read_tensor(call, args[X], "x", &x) ||
        !read_optional(call, args[WEIGHT], "weight", &storage[0], &weight) ||
        (centres && !read_optional(call, args[BIAS], "bias", &storage[1], &bias)) ||
        !read_number(call, named[EPS], "eps", &options.eps) ||
        !read_number(call, named[WEIGHT_OFFSET], "weight_offset", &options.weight_offset))
        return NULL;
    options.residual = named[RESIDUAL] == Py_None ? NULL : &residual;
    if (options.residual && !view_plain(call, named[RESIDUAL], "residual", WRITE, &residual))
        return NULL;
    plan_like(&out, result_type(&x), &x, x.rank);
    PyObject *result = make_result(call, named + RESULT, &out, &options.rounding);
    if (!result || !begin(call))
        return NULL;
    ht_status status = centres ? ht_layer_norm(call->context, &out, &x, weight, bias, &options)
                               : ht_rms_norm(call->context, &out, &x, weight, &options);
    return finish(call, status, result);
}

PyObject *bind_layer_norm(py_call *call, PyObject *const *args)
{
    return normalize(call, args, true);
}

PyObject *bind_rms_norm(py_call *call, PyObject *const *args)
{
    return normalize(call, args, false);
}

PyObject *bind_rope(py_call *call, PyObject *const *args)
{
    enum {
        X,
        COS,
        SIN,
        INTERLEAVED,
        RESULT
    };
    ht_tensor x, cosines, sines, out;
    ht_rope_options options = ht_rope_defaults();
    call->is_light = true;
    if (!read_tensor(call, args[X], "x", &x) || !read_tensor(call, args[COS], "cos", &cosines) ||
        !read_tensor(call, args[SIN], "sin", &sines) ||
        !read_flag(call, args[INTERLEAVED], "interleaved", &options.interleaved))
        return NULL;
    plan_like(&out, result_type(&x), &x, x.rank);
    PyObject *result = make_result(call, args + RESULT, &out, &options.rounding);
    if (!result || !begin(call))
        return NULL;
    return finish(call, ht_rope(call->context, &out, &x, &cosines, &sines, &options), result);
}
