/* Quantization: into a new Scaled or a given one, with scales chosen or given. */
#include "binding.h"

enum {
    X,
    DTYPE,
    BLOCK,
    SCALE,
    SCALE_DTYPE,
    ZERO_POINT,
    POWER_OF_TWO,
    INTO,
    INTO_STOCHASTIC,
    INTO_SATURATE
};

static int64_t block_size(PyObject *block, int index)
{
    return PyLong_AsLongLong(PyTuple_GetItem(block, index));
}

/* None leaves `dtype` as it is, here and in the next. */
static bool read_code_type(py_call *call, PyObject *object, ht_dtype *dtype)
{
    if (object == Py_None)
        return true;
    *dtype = dtype_of(object);
    return is_value_type(*dtype) || *dtype == HT_I8 ||
           refuse(call, PyExc_TypeError,
                  "dtype must be int8, 'int4', 'mxfp4', 'nvfp4', an FP8 type, float16, "
                  "bfloat16 or float32, not %R",
                  object);
}

static bool read_scale_type(py_call *call, PyObject *object, ht_dtype *dtype)
{
    if (object == Py_None)
        return true;
    *dtype = dtype_of(object);
    return is_scale_type(*dtype) ||
           refuse(call, PyExc_TypeError,
                  "scale_dtype must be float32, float16, bfloat16 or float8_e8m0fnu, not %R",
                  object);
}

static bool check_scale_type(py_call *call, PyObject *object, const ht_tensor *scale)
{
    ht_dtype asked = scale->dtype;
    return read_scale_type(call, object, &asked) &&
           (asked == scale->dtype ||
            refuse(call, PyExc_ValueError, "the scales are %s, but scale_dtype is %s",
                   ht_dtype_name(scale->dtype), ht_dtype_name(asked)));
}

static void plan_scales(ht_tensor *scale, const ht_tensor *x, PyObject *block)
{
    plan_like(scale, HT_F32, x, x->rank);
    for (int axis = 0; axis < x->rank; axis++) {
        int index = axis - (x->rank - 2);
        if (block == Py_None)
            scale->shape[axis] = 1;
        else if (index >= 0)
            scale->shape[axis] = count_blocks(x->shape[axis], block_size(block, index), 0);
    }
}

/* For dense scales that cover no element, which the library does not write. */
static void fill_with_least_scale(const ht_tensor *scale)
{
    static const uint32_t codes[] = {
        [HT_F32] = 1 << 23, [HT_F16] = 1, [HT_BF16] = 1 << 7, [HT_E8M0] = 1};
    size_t size = ht_dtype_size(scale->dtype);
    int64_t count = scale->rank ? scale->shape[0] * scale->strides[0] : 1;
    for (int64_t i = 0; !is_empty(scale) && i < count; i++)
        memcpy((char *)scale->data + (size_t)i * size, &codes[scale->dtype], size);
}

static PyObject *quantize_anew(py_call *call, PyObject *const *args, PyObject *block,
                               const ht_tensor *x, const ht_quantize_options *options)
{
    ht_tensor out, scale;
    plan_like(&out, HT_F32, x, x->rank);
    plan_scales(&scale, x, block);
    if (args[DTYPE] == Py_None) {
        refuse(call, PyExc_TypeError, "dtype or out must be given");
        return NULL;
    }
    if (!read_code_type(call, args[DTYPE], &out.dtype) ||
        !read_scale_type(call, args[SCALE_DTYPE], &scale.dtype))
        return NULL;
    PyObject *scales =
        options->given_scales ? scale_tensor(call, args[SCALE]) : make_tensor(call, &scale);
    if (!scales || (options->given_scales && !view_plain(call, scales, "scale", READ, &scale)) ||
        !check_scale_type(call, args[SCALE_DTYPE], &scale) ||
        !attach_scales(call, &out, &scale, block, Py_None))
        return NULL;
    if (!options->given_scales && is_empty(x))
        fill_with_least_scale(&scale);
    PyObject *data = make_tensor(call, &out);
    PyObject *result = data ? make_scaled(call, data, scales, block) : NULL;
    if (!result || !begin(call))
        return NULL;
    return finish(call, ht_quantize(call->context, &out, x, options), result);
}

static bool has_block(const ht_tensor *out, PyObject *block)
{
    for (int index = 0; index < 2; index++) {
        int axis = out->rank - 2 + index;
        if (axis < 0)
            return false;
        int64_t asked = block_size(block, index), size = out->shape[axis];
        bool is_whole = out->scales.strides[axis] == 0;
        bool asks_whole = asked == HT_WHOLE_AXIS || asked >= size;
        if (!is_empty(out) && (is_whole ? !asks_whole : asked != out->scales.block[axis]))
            return false;
    }
    return true;
}

static bool check_agrees(py_call *call, PyObject *const *args, PyObject *block,
                         const ht_tensor *out)
{
    ht_dtype asked = out->dtype;
    if (!read_code_type(call, args[DTYPE], &asked) || !check_out_type(call, out, asked))
        return false;
    return block == Py_None || has_block(out, block) ||
           refuse(call, PyExc_ValueError, "out's scales do not cover blocks of %R", block);
}

/* Spreads `given` over the shape of `kept`, by zero strides. */
static bool spread_scales(py_call *call, ht_tensor *given, const ht_tensor *kept)
{
    if (given->dtype != kept->dtype)
        return refuse(call, PyExc_TypeError, "scale is %s, but out's scales are %s",
                      ht_dtype_name(given->dtype), ht_dtype_name(kept->dtype));
    ht_tensor spread = *kept;
    spread.data = given->data;
    bool single = has_one_element(given), fits = single || given->rank == kept->rank;
    for (int axis = 0; fits && axis < kept->rank; axis++) {
        bool shared = single || given->shape[axis] == 1;
        spread.strides[axis] = shared ? 0 : given->strides[axis];
        fits = shared || given->shape[axis] == kept->shape[axis];
    }
    if (!fits)
        return refuse(call, PyExc_ValueError, "scale has shape %R, but out's scales have %R",
                      shape_of(call, given), shape_of(call, kept));
    *given = spread;
    return true;
}

/* Whether two tensors of one shape and type hold different bytes; with `copy`, they no longer do.
 */
static bool compare(ht_tensor kept, ht_tensor given, bool copy)
{
    size_t size = ht_dtype_size(kept.dtype);
    bool differ = kept.rank == 0 && memcmp(kept.data, given.data, size) != 0;
    if (differ && copy)
        memmove(kept.data, given.data, size);
    for (int64_t i = 0; kept.rank > 0 && i < kept.shape[0]; i++)
        differ |= compare(ht_select(kept, 0, i), ht_select(given, 0, i), copy);
    return differ;
}

/* `out` must end up with the given scales. Usually they are its own, and nothing is copied. */
static PyObject *quantize_with_given(py_call *call, PyObject *const *args, const ht_tensor *x,
                                     ht_tensor *out, ht_tensor *kept,
                                     const ht_quantize_options *options)
{
    ht_tensor given;
    PyObject *scales = scale_tensor(call, args[SCALE]);
    if (!scales || !view_plain(call, scales, "scale", READ, &given) ||
        !spread_scales(call, &given, kept))
        return NULL;
    bool replaces = compare(*kept, given, false);
    if (replaces && out->scales.cut) {
        refuse(call, PyExc_ValueError,
               "out shares its scales with elements outside it, so scale must equal them");
        return NULL;
    }
    if (replaces && (!view_scaled(call, args[INTO], "out", READ, WRITE, out, kept) ||
                     !substitute_scales(call, args[INTO], out, &given)))
        return NULL;
    if (!begin(call))
        return NULL;
    ht_status status = ht_quantize(call->context, out, x, options);
    if (status == HT_OK && replaces)
        compare(*kept, given, true);
    return finish(call, status, args[INTO]);
}

static bool check_unused(py_call *call, bool is_used, const char *option, const char *result)
{
    return !is_used || refuse(call, PyExc_ValueError, "%s does not apply to %s", option, result);
}

static PyObject *quantize_low_bit(py_call *call, PyObject *const *args, PyObject *block,
                                  const ht_tensor *x, const ht_quantize_options *options,
                                  bool zero_point)
{
    const char *result = "a Quantized";
    if (!check_unused(call, options->power_of_two, "power_of_two", result) ||
        !check_unused(call, options->rounding.stochastic, "stochastic", result) ||
        !check_unused(call, args[INTO_SATURATE] != Py_None, "saturate", result))
        return NULL;
    if (is_quantized(args[INTO])) {
        result = "a Quantized as out, which has its own";
        bool fits = check_unused(call, args[DTYPE] != Py_None, "dtype", result) &&
                    check_unused(call, block != Py_None, "block", result) &&
                    check_unused(call, args[SCALE_DTYPE] != Py_None, "scale_dtype", result) &&
                    check_unused(call, zero_point, "zero_point", result);
        return fits ? quantize_codes(call, x, args[INTO], args[SCALE]) : NULL;
    }
    const weight_format *format = find_weight_format(args[DTYPE], zero_point);
    if (!format || (zero_point && format->group)) {
        refuse(call, PyExc_ValueError, "zero_point is for int8 and int4, not %R", args[DTYPE]);
        return NULL;
    }
    if (args[INTO] != Py_None || options->given_scales) {
        refuse(call, PyExc_ValueError,
               "scale and out go together for a Quantized: out=w, scale=w.scale");
        return NULL;
    }
    /* The library says which types a format's scales may have. */
    ht_dtype scale_type = format->scale_type;
    if (dtype_of(args[SCALE_DTYPE]) != scale_type &&
        !read_scale_type(call, args[SCALE_DTYPE], &scale_type))
        return NULL;
    return quantize_weights(call, x, format, block, scale_type, zero_point);
}

PyObject *bind_quantize(py_call *call, PyObject *const *args)
{
    ht_tensor x, out, scale;
    ht_quantize_options options = ht_quantize_defaults();
    options.given_scales = args[SCALE] != Py_None;
    bool zero_point = false;
    PyObject *block = read_block(call, args[BLOCK]);
    if (!block || !read_tensor(call, args[X], "x", &x) ||
        !read_flag(call, args[ZERO_POINT], "zero_point", &zero_point) ||
        !read_flag(call, args[POWER_OF_TWO], "power_of_two", &options.power_of_two) ||
        !read_rounding(call, args[INTO_STOCHASTIC], args[INTO_SATURATE], &options.rounding))
        return NULL;
    if (zero_point || is_quantized(args[INTO]) || find_weight_format(args[DTYPE], false))
        return quantize_low_bit(call, args, block, &x, &options, zero_point);
    if (args[INTO] == Py_None)
        return quantize_anew(call, args, block, &x, &options);

    if (!is_scaled(args[INTO])) {
        refuse_type(call, args[INTO], "out", "a Scaled or a Quantized");
        return NULL;
    }
    if (!view_scaled(call, args[INTO], "out", WRITE, options.given_scales ? READ : WRITE, &out,
                     &scale) ||
        !check_agrees(call, args, block, &out) ||
        !check_scale_type(call, args[SCALE_DTYPE], &scale))
        return NULL;
    if (options.given_scales)
        return quantize_with_given(call, args, &x, &out, &scale, &options);
    return begin(call) ? finish(call, ht_quantize(call->context, &out, &x, &options), args[INTO])
                       : NULL;
}
