/* The steps of halftile.torch's optimizers. */
#include "binding.h"

/* The first arguments of both. */
enum {
    PARAMETER,
    GRADIENT,
    STEP,
    STREAM,
    MAXIMIZE,
    LEARNING_RATE,
    WEIGHT_DECAY,
    OWN_ARGS
};

enum {
    ROWS_AHEAD = 4,
    PREFETCHED_BYTES = 2048,
    CACHE_LINE = 64
};

static bool read_double(PyObject *object, double *number)
{
    *number = PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}

static bool read_step(py_call *call, PyObject *const *args, ht_tensor *parameter,
                      ht_tensor *gradient, int64_t *step, ht_rounding *rounding)
{
    return view_plain(call, args[PARAMETER], "parameter", WRITE, parameter) &&
           read_tensor(call, args[GRADIENT], "gradient", gradient) &&
           read_integer(call, args[STEP], "step", step) &&
           read_rounding(call, args[STREAM], Py_None, rounding);
}

static bool view_state(py_call *call, PyObject *object, const char *name, ht_tensor *storage,
                       const ht_tensor **tensor)
{
    *tensor = object == Py_None ? NULL : storage;
    return !*tensor || view_plain(call, object, name, WRITE, storage);
}

PyObject *bind_adamw(py_call *call, PyObject *const *args)
{
    enum {
        BETA1 = OWN_ARGS,
        BETA2,
        EPS,
        COUPLED,
        MEAN,
        MEAN_SQUARE,
        MAX_MEAN_SQUARE
    };
    ht_tensor parameter, gradient, mean, square, largest;
    int64_t step = 0;
    ht_adamw_options options = ht_adamw_defaults();
    if (!read_step(call, args, &parameter, &gradient, &step, &options.rounding) ||
        !read_flag(call, args[MAXIMIZE], "maximize", &options.maximize) ||
        !read_double(args[LEARNING_RATE], &options.learning_rate) ||
        !read_double(args[WEIGHT_DECAY], &options.weight_decay) ||
        !read_double(args[BETA1], &options.beta1) || !read_double(args[BETA2], &options.beta2) ||
        !read_double(args[EPS], &options.eps) ||
        !read_flag(call, args[COUPLED], "coupled", &options.coupled_weight_decay) ||
        !view_plain(call, args[MEAN], "mean", WRITE, &mean) ||
        !view_plain(call, args[MEAN_SQUARE], "mean_square", WRITE, &square) ||
        !view_state(call, args[MAX_MEAN_SQUARE], "max_mean_square", &largest,
                    &options.max_mean_square) ||
        !begin(call))
        return NULL;
    return finish(call,
                  ht_adamw(call->context, &parameter, &mean, &square, &gradient, step, &options),
                  Py_None);
}

/* A sparse tensor's indices are [axes, rows]. Each row of values lies at those first axes. */
static int64_t index_of(const ht_tensor *indices, int axis, int64_t row)
{
    return ((const int64_t *)indices->data)[axis * indices->strides[0] + row * indices->strides[1]];
}

static bool has_rows(const ht_tensor *tensor, int64_t rows)
{
    return !tensor || (tensor->rank > 0 && tensor->shape[0] == rows);
}

/* torch does not check the indices of a sparse tensor unless it is asked to. */
static bool check_rows(py_call *call, const ht_tensor *parameter, const ht_tensor *velocity,
                       const ht_tensor *gradient, const ht_tensor *indices)
{
    bool fits = indices->dtype == HT_I64 && indices->rank == 2 &&
                indices->shape[0] <= parameter->rank && has_rows(gradient, indices->shape[1]) &&
                has_rows(velocity, indices->shape[1]);
    for (int axis = 0; fits && axis < indices->shape[0]; axis++)
        for (int64_t row = 0; fits && row < indices->shape[1]; row++)
            fits = (uint64_t)index_of(indices, axis, row) < (uint64_t)parameter->shape[axis];
    return fits || refuse(call, PyExc_ValueError,
                          "a sparse gradient's indices do not fit a parameter of shape %R",
                          shape_of(call, parameter));
}

/* Rows lie far apart, and waiting for one takes longer than stepping it. */
static void prefetch_row(const ht_tensor *parameter, const ht_tensor *indices, int64_t row,
                         int64_t width)
{
    int64_t size = (int64_t)ht_dtype_size(parameter->dtype);
    const char *start = parameter->data;
    for (int axis = 0; axis < indices->shape[0]; axis++)
        start += index_of(indices, axis, row) * parameter->strides[axis] * size;
    for (int64_t at = 0; at < width * size && at < PREFETCHED_BYTES; at += CACHE_LINE)
        __builtin_prefetch(start + at, 1);
}

/* A row's random bits follow from its place in the parameter, so that with no velocity they are
 * those of a dense step. The stream stays where it is. */
static ht_status sgd_on_rows(ht_context *context, const ht_tensor *parameter,
                             const ht_tensor *velocity, const ht_tensor *gradient,
                             const ht_tensor *indices, int64_t step, ht_sgd_options options)
{
    ht_stream start = options.rounding.stochastic ? *options.rounding.stochastic : (ht_stream){0};
    ht_stream stream = start;
    if (options.rounding.stochastic)
        options.rounding.stochastic = &stream;
    uint64_t width = 1;
    for (int axis = 1; axis < gradient->rank; axis++)
        width *= (uint64_t)gradient->shape[axis];

    ht_status status = HT_OK;
    for (int64_t row = 0; status == HT_OK && row < indices->shape[1]; row++) {
        if (row + ROWS_AHEAD < indices->shape[1])
            prefetch_row(parameter, indices, row + ROWS_AHEAD, (int64_t)width);
        ht_tensor stepped = *parameter, slope = ht_select(*gradient, 0, row), speed;
        uint64_t place = 0;
        for (int axis = 0; axis < indices->shape[0]; axis++) {
            int64_t index = index_of(indices, axis, row);
            stepped = ht_select(stepped, 0, index);
            place = place * (uint64_t)parameter->shape[axis] + (uint64_t)index;
        }
        if (velocity)
            speed = ht_select(*velocity, 0, row);
        stream.offset = start.offset + place * width * (velocity ? 2 : 1);
        status = ht_sgd(context, &stepped, velocity ? &speed : NULL, &slope, step, &options);
    }
    return status;
}

PyObject *bind_sgd(py_call *call, PyObject *const *args)
{
    enum {
        MOMENTUM = OWN_ARGS,
        DAMPENING,
        NESTEROV,
        VELOCITY,
        INDICES
    };
    ht_tensor parameter, gradient, storage[2];
    const ht_tensor *velocity = NULL, *indices = NULL;
    int64_t step = 0;
    ht_sgd_options options = ht_sgd_defaults();
    if (!read_step(call, args, &parameter, &gradient, &step, &options.rounding) ||
        !read_flag(call, args[MAXIMIZE], "maximize", &options.maximize) ||
        !read_double(args[LEARNING_RATE], &options.learning_rate) ||
        !read_double(args[WEIGHT_DECAY], &options.weight_decay) ||
        !read_double(args[MOMENTUM], &options.momentum) ||
        !read_double(args[DAMPENING], &options.dampening) ||
        !read_flag(call, args[NESTEROV], "nesterov", &options.nesterov) ||
        !view_state(call, args[VELOCITY], "velocity", &storage[0], &velocity) ||
        !read_optional(call, args[INDICES], "indices", &storage[1], &indices) ||
        (indices && !check_rows(call, &parameter, velocity, &gradient, indices)) || !begin(call))
        return NULL;
    ht_status status =
        indices
            ? sgd_on_rows(call->context, &parameter, velocity, &gradient, indices, step, options)
            : ht_sgd(call->context, &parameter, velocity, &gradient, step, &options);
    return finish(call, status, Py_None);
}
