/* Linear layers, matrix products, convolution, and packed weights. */
#include "binding.h"

/* Weights as they lie, or else packed or quantized, in which case `tensor` has only their shape,
 * and a type that holds their values. */
typedef struct weights {
    ht_packed *packed;
    const ht_quantized *quantized;
    ht_tensor tensor;
} weights;

static const char capsule_name[] = "halftile.Packed";

/* A Quantized is viewed in `storage`, or refused where that is NULL. */
static bool read_unpacked(py_call *call, PyObject *object, const char *name, ht_quantized *storage,
                          weights *w)
{
    w->packed = NULL;
    w->quantized = is_quantized(object) ? storage : NULL;
    return w->quantized ? read_quantized(call, object, name, storage, &w->tensor)
                        : read_tensor(call, object, name, &w->tensor);
}

static bool read_weights(py_call *call, PyObject *object, const char *name, ht_quantized *storage,
                         weights *w)
{
    if (!Py_IS_TYPE(object, package.packed))
        return read_unpacked(call, object, name, storage, w);
    PyObject *capsule = PyObject_GetAttr(object, package.handle);
    const weights *kept = capsule ? PyCapsule_GetPointer(capsule, capsule_name) : NULL;
    Py_XDECREF(capsule);
    if (!kept)
        return false;
    *w = *kept;
    count_elements(call, &w->tensor);
    return true;
}

static ht_any_weights any_weights(const weights *w)
{
    return (ht_any_weights){w->packed || w->quantized ? NULL : &w->tensor, w->quantized, w->packed};
}

/* The arguments of layers. A gate, or the geometry of conv2d, stands between the two groups. */
enum {
    X,
    W,
    BIAS,
    OPERAND_ARGS
};
enum {
    ADD,
    ACTIVATION,
    MATH,
    OPTION_ARGS
};

typedef struct layer {
    ht_tensor x, storage[2];
    weights w;
    const ht_tensor *bias, *add;
    ht_activation activation;
    ht_math math;
} layer;

static bool read_layer(py_call *call, PyObject *const *args, PyObject *const *option_args,
                       ht_quantized *storage, layer *asked)
{
    return read_tensor(call, args[X], "x", &asked->x) &&
           read_weights(call, args[W], "w", storage, &asked->w) &&
           read_optional(call, args[BIAS], "bias", &asked->storage[0], &asked->bias) &&
           read_optional(call, option_args[ADD], "add", &asked->storage[1], &asked->add) &&
           read_activation(call, option_args[ACTIVATION], &asked->activation) &&
           read_math(call, option_args[MATH], &asked->math);
}

static void plan_layer(ht_tensor *out, const layer *asked)
{
    plan_like(out, result_type(asked->add ? asked->add : &asked->x), &asked->x, asked->x.rank);
}

enum {
    GATE,
    GATE_BIAS,
    GATE_ARGS
};

/* The options point into it. */
typedef struct linear_layer {
    layer asked;
    weights gate;
    ht_quantized quantized[2];
    ht_tensor gate_bias;
    ht_linear_options options;
} linear_layer;

static bool read_linear(py_call *call, PyObject *const *args, PyObject *const *gate_args,
                        linear_layer *linear)
{
    ht_linear_options *options = &linear->options;
    *options = ht_linear_defaults();
    if (!read_layer(call, args, gate_args + GATE_ARGS, &linear->quantized[0], &linear->asked))
        return false;
    options->add = linear->asked.add;
    options->activation = linear->asked.activation;
    options->math = linear->asked.math;
    if (gate_args[GATE] != Py_None) {
        if (!read_weights(call, gate_args[GATE], "gate", &linear->quantized[1], &linear->gate))
            return false;
        options->gate = any_weights(&linear->gate);
    }
    return read_optional(call, gate_args[GATE_BIAS], "gate_bias", &linear->gate_bias,
                         &options->gate_bias);
}

PyObject *bind_linear(py_call *call, PyObject *const *args)
{
    enum {
        OUTPUT_SCALE = OPERAND_ARGS,
        KEYWORDS
    };
    linear_layer linear;
    ht_tensor scale;
    if (!read_linear(call, args, args + KEYWORDS, &linear) ||
        !read_optional(call, args[OUTPUT_SCALE], "output_scale", &scale,
                       &linear.options.output_scale))
        return NULL;
    const layer *asked = &linear.asked;
    const weights *w = &asked->w;
    ht_linear_options *options = &linear.options;
    ht_tensor out;
    plan_layer(&out, asked);
    if (out.rank > 0)
        out.shape[out.rank - 1] = w->tensor.shape[0];
    PyObject *result =
        make_result(call, args + KEYWORDS + GATE_ARGS + OPTION_ARGS, &out, &options->rounding);
    if (!result || !begin(call))
        return NULL;
    ht_context *context = call->context;
    const ht_tensor *x = &asked->x, *bias = asked->bias;
    ht_status status = w->packed ? ht_linear_packed(context, &out, x, w->packed, bias, options)
                       : w->quantized
                           ? ht_linear_quantized(context, &out, x, w->quantized, bias, options)
                           : ht_linear(context, &out, x, &w->tensor, bias, options);
    return finish(call, status, result);
}

PyObject *bind_grouped_linear(py_call *call, PyObject *const *args)
{
    enum {
        EXPERTS = W + 1,
        EXPERTS_BIAS,
        KEYWORDS
    };
    linear_layer linear;
    ht_tensor storage, out;
    const ht_tensor *experts;
    PyObject *operands[OPERAND_ARGS] = {args[X], args[W], args[EXPERTS_BIAS]};
    if (!read_linear(call, operands, args + KEYWORDS, &linear) ||
        !read_integers(call, args[EXPERTS], "experts", &storage, &experts))
        return NULL;
    if (!experts) {
        refuse_type(call, Py_None, "experts", "an array of integers");
        return NULL;
    }
    const layer *asked = &linear.asked;
    plan_like(&out, result_type(asked->add ? asked->add : &asked->x), experts, experts->rank);
    if (out.rank < HT_MAX_RANK && asked->w.tensor.rank == 3) /* or else the library refuses them */
        out.shape[out.rank++] = asked->w.tensor.shape[1];
    PyObject *result = make_result(call, args + KEYWORDS + GATE_ARGS + OPTION_ARGS, &out,
                                   &linear.options.rounding);
    if (!result || !begin(call))
        return NULL;
    return finish(call,
                  ht_grouped_linear(call->context, &out, &asked->x, any_weights(&asked->w), experts,
                                    asked->bias, &linear.options),
                  result);
}

static void plan_product(ht_tensor *out, const ht_tensor *a, const ht_tensor *b)
{
    const ht_tensor *longer = a->rank > b->rank ? a : b, *shorter = longer == a ? b : a;
    ht_dtype dtype = result_type(a) == result_type(b) ? result_type(a) : HT_F32;
    plan_like(out, dtype, longer, longer->rank - 2);
    broadcast_axes(out, out->rank, shorter, shorter->rank - 2);
    if (a->rank > 1)
        out->shape[out->rank++] = a->shape[a->rank - 2];
    if (b->rank > 1)
        out->shape[out->rank++] = b->shape[b->rank - 1];
}

PyObject *bind_matmul(py_call *call, PyObject *const *args)
{
    enum {
        A,
        B,
        MATMUL_MATH,
        RESULT
    };
    ht_tensor a, b, out;
    ht_matmul_options options = ht_matmul_defaults();
    if (!read_tensor(call, args[A], "a", &a) || !read_tensor(call, args[B], "b", &b) ||
        !read_math(call, args[MATMUL_MATH], &options.math))
        return NULL;
    plan_product(&out, &a, &b);
    PyObject *result = make_result(call, args + RESULT, &out, &options.rounding);
    if (!result || !begin(call))
        return NULL;
    return finish(call, ht_matmul(call->context, &out, &a, &b, &options), result);
}

/* One integer for both, or a pair. */
static bool read_pair(py_call *call, PyObject *object, const char *name, int64_t pair[2])
{
    PyObject *items[2] = {object, object};
    return (!is_sequence(object) || read_two(call, object, name, items)) &&
           read_integer(call, items[0], name, &pair[0]) &&
           read_integer(call, items[1], name, &pair[1]);
}

static bool read_padding(py_call *call, PyObject *object, int64_t padding[2][2])
{
    if (PyUnicode_Check(object)) {
        int64_t each = is_word(object, "same") ? HT_SAME_PADDING : 0;
        padding[0][0] = padding[0][1] = padding[1][0] = padding[1][1] = each;
        return each || is_word(object, "valid") ||
               refuse(call, PyExc_ValueError,
                      "padding must be a number, a pair, two pairs, 'same' or 'valid', not %R",
                      object);
    }
    PyObject *axes[2] = {object, object};
    return (!is_sequence(object) || read_two(call, object, "padding", axes)) &&
           read_pair(call, axes[0], "padding", padding[0]) &&
           read_pair(call, axes[1], "padding", padding[1]);
}

enum {
    STRIDE,
    PADDING,
    DILATION,
    GROUPS,
    GEOMETRY_ARGS
};

/* None leaves an option as it is. */
static bool read_geometry(py_call *call, PyObject *const *args, ht_conv_geometry *geometry)
{
    return (args[STRIDE] == Py_None || read_pair(call, args[STRIDE], "stride", geometry->stride)) &&
           (args[PADDING] == Py_None || read_padding(call, args[PADDING], geometry->padding)) &&
           (args[DILATION] == Py_None ||
            read_pair(call, args[DILATION], "dilation", geometry->dilation)) &&
           read_integer(call, args[GROUPS], "groups", &geometry->groups);
}

static bool check_rank_4(py_call *call, const ht_tensor *tensor, const char *name, const char *axes)
{
    return tensor->rank == 4 || refuse(call, PyExc_ValueError, "%s has shape %R, but must be %s",
                                       name, shape_of(call, tensor), axes);
}

PyObject *bind_conv2d(py_call *call, PyObject *const *args)
{
    enum {
        OUTPUT_SCALE = OPERAND_ARGS + GEOMETRY_ARGS,
        OPTIONS
    };
    layer asked;
    ht_tensor scale;
    ht_conv2d_options options = ht_conv2d_defaults();
    PyObject *const *option_args = args + OPTIONS;
    if (!read_layer(call, args, option_args, NULL, &asked) ||
        !read_optional(call, args[OUTPUT_SCALE], "output_scale", &scale, &options.output_scale) ||
        !read_geometry(call, args + OPERAND_ARGS, &options.geometry) ||
        !check_rank_4(call, &asked.x, "x", "[N, H, W, C]") ||
        !check_rank_4(call, &asked.w.tensor, "w", "[O, KH, KW, C / groups]"))
        return NULL;
    options.add = asked.add;
    options.activation = asked.activation;
    options.math = asked.math;

    ht_tensor out;
    plan_layer(&out, &asked);
    if (!succeeded(
            ht_conv2d_shape(out.shape, asked.x.shape, asked.w.tensor.shape, &options.geometry)))
        return NULL;
    PyObject *result = make_result(call, option_args + OPTION_ARGS, &out, &options.rounding);
    if (!result || !begin(call))
        return NULL;
    ht_status status =
        asked.w.packed
            ? ht_conv2d_packed(call->context, &out, &asked.x, asked.w.packed, asked.bias, &options)
            : ht_conv2d(call->context, &out, &asked.x, &asked.w.tensor, asked.bias, &options);
    return finish(call, status, result);
}

static void destroy_weights(PyObject *capsule)
{
    weights *w = PyCapsule_GetPointer(capsule, capsule_name);
    ht_packed_destroy(w->packed);
    PyMem_Free(w);
}

/* Gives the handle, the shape and the bytes of a new Packed. */
PyObject *bind_pack(py_call *call, PyObject *const *args)
{
    enum {
        WEIGHTS,
        PACK_MATH,
        COMPACT,
        GEOMETRY
    };
    weights given;
    ht_quantized quantized;
    ht_pack_options options = ht_pack_defaults();
    if (!read_unpacked(call, args[WEIGHTS], "w", &quantized, &given) ||
        !read_math(call, args[PACK_MATH], &options.math) ||
        !read_flag(call, args[COMPACT], "compact", &options.compact) ||
        !read_geometry(call, args + GEOMETRY, &options.geometry))
        return NULL;

    weights *w = PyMem_Malloc(sizeof *w);
    if (!w)
        return PyErr_NoMemory();
    *w = (weights){0};
    plan_like(&w->tensor, result_type(&given.tensor), &given.tensor, given.tensor.rank);
    PyObject *capsule = PyCapsule_New(w, capsule_name, destroy_weights);
    if (!capsule)
        PyMem_Free(w);
    if (!hold(call, capsule) || !begin(call))
        return NULL;
    ht_status status = given.quantized
                           ? ht_pack_quantized(call->context, &w->packed, &quantized, &options)
                           : ht_pack(call->context, &w->packed, &given.tensor, &options);
    capsule = finish(call, status, capsule);
    if (!capsule)
        return NULL;
    return Py_BuildValue("NOn", capsule, shape_of(call, &given.tensor),
                         (Py_ssize_t)ht_packed_bytes(w->packed));
}

PyObject *bind_unpack(py_call *call, PyObject *const *args)
{
    enum {
        PACKED,
        ROWS,
        RESULT
    };
    weights w;
    ht_cast_options options = ht_cast_defaults();
    if (!Py_IS_TYPE(args[PACKED], package.packed)) {
        refuse_type(call, args[PACKED], "w", "a Packed");
        return NULL;
    }
    ht_tensor storage;
    const ht_tensor *rows;
    if (!read_weights(call, args[PACKED], "w", NULL, &w) ||
        !read_integers(call, args[ROWS], "rows", &storage, &rows))
        return NULL;
    if (rows && rows->rank == 1) /* or else the library refuses them */
        w.tensor.shape[0] = rows->shape[0];
    PyObject *result = make_result(call, args + RESULT, &w.tensor, &options.rounding);
    if (!result || !begin(call))
        return NULL;
    ht_status status = rows ? ht_unpack_rows(call->context, &w.tensor, w.packed, rows, &options)
                            : ht_unpack(call->context, &w.tensor, w.packed, &options);
    return finish(call, status, result);
}
