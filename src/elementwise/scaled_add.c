/* ht_scaled_add: x = a * x + b * y, in place. */
#include "core/check.h"
#include "core/overlap.h"
#include "elementwise/small_tensor.h"
#include "elementwise/sum.h"
#include "formats/kernels/rescale.h"

#include <halftile/elementwise.h>

ht_scaled_add_options ht_scaled_add_defaults(void)
{
    return (ht_scaled_add_options){.size = sizeof(ht_scaled_add_options)};
}

typedef struct {
    const ht_tensor *y; /* with x's shape */
    bool y_is_column;
    float a, b;
} scaled_add_job;

static void add_tile(const void *argument, ht_tile *tile)
{
    const scaled_add_job *job = argument;
    ht_sum sum;
    ht_start_sum(&sum, tile, 2);
    if (job->a != 0)
        ht_add_term(&sum, tile->iterator->result)->weight = job->a;
    ht_term *y = ht_next_term(&sum);
    y->values = job->y_is_column ? ht_rows_in_place(tile, job->y) : ht_read_tile(tile, job->y);
    y->repeats = job->y_is_column;
    y->weight = job->b;
    ht_finish_sum(&sum, HT_NO_ACTIVATION);
}

/* A scaled `y` need not be staged, where `x` is written in place. */
static void add_scaled_tile(const void *argument, ht_tile *tile)
{
    const scaled_add_job *job = argument;
    const ht_iterator *iterator = tile->iterator;
    ht_destination x = ht_open_tile(tile, iterator->result, &iterator->encoding);
    ht_rows codes = ht_read_codes(tile, job->y);
    ht_matrix scaled = ht_tile_matrix(tile, job->y);
    HT_KERNELS(ht_rescale_kernels, iterator->call)
        ->rescale(&x, &codes, &scaled, (ht_scaling){.use = HT_ADDING, .a = job->a, .b = job->b});
}

static bool add_small(const ht_call *call, const ht_tensor *x, const scaled_add_job *job,
                      const ht_rounding *rounding)
{
    ht_destination to;
    ht_rows y;
    if (job->a == 0 || !ht_open_small_tensor(&to, &y, x, job->y, rounding))
        return false;
    const ht_term terms[] = {{.values = ht_rows_at(&to.at, 0, 0), .weight = job->a},
                             {.values = ht_rows_at(&y, 0, 0), .weight = job->b}};
    HT_KERNELS(ht_sum_kernels, call)->sum(&to, terms, 2, HT_NO_ACTIVATION, false, 0);
    return true;
}

static ht_status add_in_tiles(ht_call *call, const ht_tensor *x, scaled_add_job *job,
                              const ht_rounding *rounding)
{
    ht_iterator iterator;
    ht_start_iterator(&iterator, call, x, HT_BY_ELEMENT, rounding);
    bool rescales = job->y->scales.data && job->a != 0 && ht_runs_along_tiles(&iterator, x);
    job->y_is_column = ht_is_column(&iterator, job->y);
    if (rescales)
        ht_add_codes(&iterator, job->y);
    else
        (job->y_is_column ? ht_add_column : ht_add_operand)(&iterator, job->y);
    ht_join_axes(&iterator);
    HT_TRY(ht_reserve_sum(&iterator, 2, 0));
    ht_run_iterator(&iterator, rescales ? add_scaled_tile : add_tile, job);
    return HT_OK;
}

static ht_status scaled_add(ht_call *call, const ht_tensor *x, scaled_add_job job,
                            const ht_scaled_add_options *given)
{
    const char *operation = call->operation;
    ht_scaled_add_options options = ht_scaled_add_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(ht_check_rounding(operation, &options.rounding));
    HT_TRY(ht_check_result(operation, "x", x, HT_VALUE_TYPES));
    HT_TRY(ht_check_tensor(operation, "y", job.y, HT_VALUE_TYPES));
    ht_tensor stretched;
    if (!ht_has_shape(job.y, x->rank, x->shape)) {
        HT_TRY(ht_check_broadcast(operation, "y", &stretched, job.y, HT_VALUE_TYPES, x->rank,
                                  x->shape));
        job.y = &stretched;
    }
    HT_TRY(ht_check_same_or_apart(operation, "x", x, "y", job.y));
    if (add_small(call, x, &job, &options.rounding))
        return HT_OK;
    return add_in_tiles(call, x, &job, &options.rounding);
}

ht_status ht_scaled_add(ht_context *context, const ht_tensor *x, const ht_tensor *y, float a,
                        float b, const ht_scaled_add_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, scaled_add(&call, x, (scaled_add_job){.y = y, .a = a, .b = b}, options));
}
