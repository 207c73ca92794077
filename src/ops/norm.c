#include "kernels/norm.h"
#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "ops/tile.h"

#include <halftile/norms.h>

ht_norm_options ht_layer_norm_defaults(void)
{
    return (ht_norm_options){.size = sizeof(ht_norm_options), .eps = 1e-5F};
}

ht_norm_options ht_rms_norm_defaults(void)
{
    return (ht_norm_options){.size = sizeof(ht_norm_options), .eps = 1e-6F};
}

typedef struct {
    const ht_tensor *x, *weight, *bias;
    ht_norm norm;
} norm_job;

static ht_status check_vector(const char *operation, const char *name, const ht_tensor *vector,
                              const ht_tensor *out)
{
    if (!vector)
        return HT_OK;
    HT_TRY(ht_check_tensor(operation, name, vector, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, name, vector, 1, &out->shape[out->rank - 1]));
    return ht_check_same_or_apart(operation, "out", out, name, vector);
}

static ht_status check(const char *operation, const ht_tensor *out, const norm_job *job,
                       const ht_norm_options *options)
{
    HT_TRY(ht_check_rounding(operation, &options->rounding));
    if (!(options->eps >= 0))
        return HT_FAIL(HT_BAD_VALUE, operation, "eps is %g, but must be at least 0", options->eps);
    HT_TRY(ht_check_tensor(operation, "x", job->x, HT_VALUE_TYPES));
    HT_TRY(ht_check_has_rows(operation, "x", job->x));
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, job->x->rank, job->x->shape));
    HT_TRY(ht_check_same_or_apart(operation, "out", out, "x", job->x));
    HT_TRY(check_vector(operation, "weight", job->weight, out));
    return check_vector(operation, "bias", job->bias, out);
}

static const ht_tensor *add_vector(ht_walk *walk, ht_tensor *stretched, const ht_tensor *vector)
{
    if (!vector)
        return NULL;
    ht_broadcast(stretched, vector, walk->result->rank, walk->result->shape);
    ht_add_operand(walk, stretched);
    return stretched;
}

/* Chan's rule, where `later` covers `share` of the elements. */
static ht_moments join(ht_moments earlier, ht_moments later, double share)
{
    double step = later.mean - earlier.mean;
    return (ht_moments){earlier.mean + step * share,
                        later.variance * share +
                            (earlier.variance + step * step * share) * (1 - share)};
}

static void normalize_tile(const void *argument, ht_tile *tile)
{
    const norm_job *job = argument;
    const ht_walk *walk = tile->walk;
    const ht_norm_kernels *kernels = HT_KERNELS(ht_norm_kernels, walk->call);
    ht_moments moments[HT_TILE_ROWS], later[HT_TILE_ROWS];
    ht_rows x = {0}, weight = {0}, bias = {0};
    for (int64_t column = 0; ht_seek_chunk(tile, column); column += HT_CHUNK) {
        x = ht_read_tile(tile, job->x);
        kernels->measure(column ? later : moments, &x, tile->rows, tile->columns, &job->norm);
        for (int64_t row = 0; column > 0 && row < tile->rows; row++)
            moments[row] = join(moments[row], later[row],
                                (double)tile->columns / (double)(column + tile->columns));
    }
    /* Backwards, from the chunk that has just been read. */
    for (int64_t column = ht_first_column(tile);; x = ht_read_tile(tile, job->x)) {
        if (job->weight)
            weight = ht_read_tile(tile, job->weight);
        if (job->bias)
            bias = ht_read_tile(tile, job->bias);
        ht_destination to = ht_open_tile(tile, walk->result, &walk->encoding);
        kernels->normalize(&to, &x, &weight, &bias, moments, &job->norm);
        ht_finish_tile(tile, walk->result, &walk->encoding, &to);
        if (!ht_seek_chunk(tile, column -= HT_CHUNK))
            return;
    }
}

static ht_status normalize(ht_call *call, const ht_tensor *out, norm_job job,
                           const ht_norm_options *given)
{
    ht_norm_options options = job.norm.centred ? ht_layer_norm_defaults() : ht_rms_norm_defaults();
    HT_TRY(ht_read_options(call->operation, &options, given));
    HT_TRY(check(call->operation, out, &job, &options));
    if (ht_element_count(out) == 0)
        return HT_OK;

    ht_walk walk;
    ht_tensor weight, bias;
    ht_start_walk(&walk, call, out, HT_BY_ROW, &options.rounding);
    ht_add_operand(&walk, job.x);
    job.weight = add_vector(&walk, &weight, job.weight);
    job.bias = add_vector(&walk, &bias, job.bias);
    job.norm.eps = options.eps;
    ht_join_axes(&walk);
    walk.most_elements = HT_REREAD_BYTES / (walk.buffered ? 4 : ht_element_bytes(job.x->dtype));
    HT_TRY(ht_reserve_walk(&walk, 4, 0.1));
    ht_run_walk(&walk, normalize_tile, &job);
    return HT_OK;
}

ht_status ht_layer_norm(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                        const ht_tensor *weight, const ht_tensor *bias,
                        const ht_norm_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    norm_job job = {x, weight, bias, {.centred = true}};
    return ht_end(&call, normalize(&call, out, job, options));
}

ht_status ht_rms_norm(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                      const ht_tensor *weight, const ht_norm_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    norm_job job = {x, weight, NULL, {.centred = false}};
    return ht_end(&call, normalize(&call, out, job, options));
}
