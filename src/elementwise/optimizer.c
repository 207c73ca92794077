/* ht_adamw and ht_sgd: checks a step, and turns its options into the kernel's factors. */
#include "elementwise/kernels/optimizer.h"

#include "core/check.h"
#include "core/overlap.h"
#include "elementwise/tile.h"

#include <halftile/optimizer.h>

#include <inttypes.h>
#include <math.h>

ht_adamw_options ht_adamw_defaults(void)
{
    return (ht_adamw_options){.size = sizeof(ht_adamw_options),
                              .learning_rate = 1e-3,
                              .beta1 = 0.9,
                              .beta2 = 0.999,
                              .eps = 1e-8,
                              .weight_decay = 1e-2};
}

ht_sgd_options ht_sgd_defaults(void)
{
    return (ht_sgd_options){.size = sizeof(ht_sgd_options), .learning_rate = 1e-3};
}

typedef struct {
    int count;
    const char *names[HT_MOST_UPDATED];
    const ht_tensor *updated[HT_MOST_UPDATED], *gradient;
    ht_encoding encodings[HT_MOST_UPDATED];
    ht_step_kernel *kernel;
    ht_step_factors factors;
} step_job;

static ht_status check_number(const char *operation, const char *name, double number, double lowest,
                              double limit)
{
    if (number >= lowest && number < limit)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "%s is %g, but must be at least %g and below %g", name,
                   number, lowest, limit);
}

static ht_status check_step(const char *operation, int64_t step)
{
    if (step >= 1)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "step is %" PRId64 ", but must be at least 1", step);
}

static ht_status check_tensors(const char *operation, const step_job *job)
{
    const ht_tensor *parameter = job->updated[HT_PARAMETER];
    HT_TRY(ht_check_tensor(operation, "gradient", job->gradient, HT_VALUE_TYPES));
    for (int i = 0; i < job->count; i++) {
        const char *name = job->names[i];
        const ht_tensor *tensor = job->updated[i];
        HT_TRY(ht_check_result(operation, name, tensor, HT_VALUE_TYPES));
        HT_TRY(ht_check_shape(operation, name, tensor, parameter->rank, parameter->shape));
        HT_TRY(ht_check_apart(operation, name, tensor, "gradient", job->gradient));
        for (int other = 0; other < i; other++)
            HT_TRY(ht_check_apart(operation, name, tensor, job->names[other], job->updated[other]));
    }
    return ht_check_shape(operation, "gradient", job->gradient, parameter->rank, parameter->shape);
}

static void step_tile(const void *argument, ht_tile *tile)
{
    const step_job *job = argument;
    ht_step_rows rows;
    rows.count = job->count;
    rows.gradient = ht_read_tile(tile, job->gradient);
    for (int i = 0; i < job->count; i++) {
        rows.before[i] = ht_read_tile(tile, job->updated[i]);
        rows.after[i] = ht_open_tile(tile, job->updated[i], &job->encodings[i]);
    }
    job->kernel(&rows, &job->factors);
    for (int i = 0; i < job->count; i++)
        ht_finish_tile(tile, job->updated[i], &job->encodings[i], &rows.after[i]);
}

/* An iterator keeps the order that noise needs only if its result is rounded. */
static const ht_tensor *first_rounded(const step_job *job)
{
    for (int i = 0; i < HT_MOST_UPDATED; i++)
        if (job->updated[i] && job->updated[i]->dtype != HT_F32)
            return job->updated[i];
    return job->updated[HT_PARAMETER];
}

static ht_status take_step(ht_call *call, step_job *job, const ht_rounding *rounding)
{
    HT_TRY(ht_check_rounding(call->operation, rounding));
    HT_TRY(check_tensors(call->operation, job));

    ht_iterator iterator;
    ht_start_iterator(&iterator, call, first_rounded(job), HT_BY_ELEMENT, rounding);
    ht_add_operand(&iterator, job->gradient);
    for (int i = 0; i < job->count; i++)
        ht_add_operand(&iterator, job->updated[i]);
    ht_join_axes(&iterator);
    HT_TRY(ht_reserve_iterator(&iterator, 2 * job->count + 1, 0.12 * job->count));

    job->encodings[HT_PARAMETER] = iterator.encoding;
    for (int i = 1; i < job->count; i++) {
        job->encodings[i] = ht_start_encoding(rounding, job->updated[i]);
        job->encodings[i].row_pitch = iterator.encoding.row_pitch;
    }
    ht_run_iterator(&iterator, step_tile, job);
    return HT_OK;
}

/* Both corrections of the averages' bias go into the step's size and into eps. */
static ht_adamw_factors adamw_factors(const ht_adamw_options *options, double step)
{
    double root = sqrt(1 - pow(options->beta2, step));
    double size = options->learning_rate * root / (1 - pow(options->beta1, step));
    double decoupled = options->coupled_weight_decay ? 0 : options->weight_decay;
    float sign = options->maximize ? -1.0f : 1; /* which the kernel applies after coupled decay */
    return (ht_adamw_factors){
        .mean = {(float)options->beta1, (float)(1 - options->beta1) * sign},
        .mean_square = {(float)options->beta2, (float)(1 - options->beta2)},
        .parameter = {(float)(1 - options->learning_rate * decoupled), (float)-size},
        .eps = (float)(options->eps * root),
        .coupled_decay = (float)(options->weight_decay - decoupled) * sign,
    };
}

static ht_status adamw(ht_call *call, step_job *job, int64_t step, const ht_adamw_options *given)
{
    const char *operation = call->operation;
    ht_adamw_options options = ht_adamw_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(check_step(operation, step));
    HT_TRY(check_number(operation, "learning_rate", options.learning_rate, 0, FLT_MAX));
    HT_TRY(check_number(operation, "beta1", options.beta1, 0, 1));
    HT_TRY(check_number(operation, "beta2", options.beta2, 0, 1));
    HT_TRY(check_number(operation, "eps", options.eps, 0, FLT_MAX));
    HT_TRY(check_number(operation, "weight_decay", options.weight_decay, 0, FLT_MAX));

    job->updated[HT_MAX_MEAN_SQUARE] = options.max_mean_square;
    job->count = HT_MAX_MEAN_SQUARE + (options.max_mean_square != NULL);
    job->kernel = HT_KERNELS(ht_optimizer_kernels, call)->adamw;
    job->factors.adamw = adamw_factors(&options, (double)step);
    return take_step(call, job, &options.rounding);
}

ht_status ht_adamw(ht_context *context, const ht_tensor *parameter, const ht_tensor *mean,
                   const ht_tensor *mean_square, const ht_tensor *gradient, int64_t step,
                   const ht_adamw_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    step_job job = {.names = {"parameter", "mean", "mean_square", "max_mean_square"},
                    .updated = {parameter, mean, mean_square},
                    .gradient = gradient};
    return ht_end(&call, adamw(&call, &job, step, options));
}

static ht_status sgd(ht_call *call, step_job *job, int64_t step, const ht_sgd_options *given)
{
    const char *operation = call->operation;
    ht_sgd_options options = ht_sgd_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(check_step(operation, step));
    HT_TRY(check_number(operation, "learning_rate", options.learning_rate, 0, FLT_MAX));
    HT_TRY(check_number(operation, "momentum", options.momentum, 0, FLT_MAX));
    HT_TRY(check_number(operation, "dampening", options.dampening, -FLT_MAX, FLT_MAX));
    HT_TRY(check_number(operation, "weight_decay", options.weight_decay, 0, FLT_MAX));

    job->count = HT_VELOCITY + (job->updated[HT_VELOCITY] || options.momentum != 0);
    job->kernel = HT_KERNELS(ht_optimizer_kernels, call)->sgd;
    job->factors.sgd = (ht_sgd_factors){
        .sign = options.maximize ? -1.0f : 1,
        .weight_decay = (float)options.weight_decay,
        .learning_rate = (float)options.learning_rate,
        .velocity = {(float)options.momentum, (float)(1 - options.dampening)},
        .first = step == 1,
        .nesterov = options.nesterov,
    };
    return take_step(call, job, &options.rounding);
}

ht_status ht_sgd(ht_context *context, const ht_tensor *parameter, const ht_tensor *velocity,
                 const ht_tensor *gradient, int64_t step, const ht_sgd_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    step_job job = {
        .names = {"parameter", "velocity"}, .updated = {parameter, velocity}, .gradient = gradient};
    return ht_end(&call, sgd(&call, &job, step, options));
}
