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

PyObject *bind_sgd(py_call *call, PyObject *const *args)
{
    enum {
        MOMENTUM = OWN_ARGS,
        DAMPENING,
        NESTEROV,
        VELOCITY
    };
    ht_tensor parameter, gradient, storage;
    const ht_tensor *velocity = NULL;
    int64_t step = 0;
    ht_sgd_options options = ht_sgd_defaults();
    if (!read_step(call, args, &parameter, &gradient, &step, &options.rounding) ||
        !read_flag(call, args[MAXIMIZE], "maximize", &options.maximize) ||
        !read_double(args[LEARNING_RATE], &options.learning_rate) ||
        !read_double(args[WEIGHT_DECAY], &options.weight_decay) ||
        !read_double(args[MOMENTUM], &options.momentum) ||
        !read_double(args[DAMPENING], &options.dampening) ||
        !read_flag(call, args[NESTEROV], "nesterov", &options.nesterov) ||
        !view_state(call, args[VELOCITY], "velocity", &storage, &velocity) || !begin(call))
        return NULL;
    return finish(call, ht_sgd(call->context, &parameter, velocity, &gradient, step, &options),
                  Py_None);
}
