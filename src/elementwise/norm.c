/* ht_layer_norm and ht_rms_norm. A row longer than a chunk is measured first, and then written.
 * A residual is updated as it is measured. */
#include "elementwise/kernels/norm.h"
#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "elementwise/kernels/sum.h"
#include "elementwise/tile.h"

#include <halftile/norms.h>

#include <math.h>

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
    const ht_tensor *addend; /* unless NULL, `x` is the residual, and this is first added to it */
    bool kernel_adds, centred;
    float eps, weight_offset;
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

static ht_status check_residual(const char *operation, const ht_tensor *residual,
                                const ht_tensor *out, const norm_job *job)
{
    HT_TRY(ht_check_result(operation, "residual", residual, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "residual", residual, out->rank, out->shape));
    HT_TRY(ht_check_same_or_apart(operation, "out", out, "residual", residual));
    HT_TRY(ht_check_same_or_apart(operation, "residual", residual, "x", job->x));
    HT_TRY(ht_check_apart(operation, "residual", residual, "weight", job->weight));
    return ht_check_apart(operation, "residual", residual, "bias", job->bias);
}

static ht_status check(const char *operation, const ht_tensor *out, const norm_job *job,
                       const ht_norm_options *options)
{
    HT_TRY(ht_check_rounding(operation, &options->rounding));
    if (!(options->eps >= 0))
        return HT_FAIL(HT_BAD_VALUE, operation, "eps is %g, but must be at least 0", options->eps);
    if (!isfinite(options->weight_offset))
        return HT_FAIL(HT_BAD_VALUE, operation, "weight_offset is %g, but must be finite",
                       options->weight_offset);
    if (options->weight_offset != 0 && !job->weight)
        return HT_FAIL(HT_BAD_VALUE, operation, "weight_offset is %g, but there is no weight",
                       options->weight_offset);
    HT_TRY(ht_check_tensor(operation, "x", job->x, HT_VALUE_TYPES));
    HT_TRY(ht_check_has_rows(operation, "x", job->x));
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, job->x->rank, job->x->shape));
    HT_TRY(ht_check_same_or_apart(operation, "out", out, "x", job->x));
    HT_TRY(check_vector(operation, "weight", job->weight, out));
    HT_TRY(check_vector(operation, "bias", job->bias, out));
    return options->residual ? check_residual(operation, options->residual, out, job) : HT_OK;
}

static const ht_tensor *add_vector(ht_iterator *iterator, ht_tensor *stretched,
                                   const ht_tensor *vector)
{
    if (!vector)
        return NULL;
    ht_broadcast(stretched, vector, iterator->result->rank, iterator->result->shape);
    ht_add_operand(iterator, stretched);
    return stretched;
}

/* Chan's rule, where `later` is for the chunk at `column`. */
static ht_moments join(ht_moments earlier, ht_moments later, const ht_iterator *iterator,
                       int64_t column)
{
    int64_t end = ht_min(column + HT_CHUNK, ht_column_axis(iterator)->length);
    double share = (double)(end - column) / (double)end, step = later.mean - earlier.mean;
    return (ht_moments){earlier.mean + step * share,
                        later.variance * share +
                            (earlier.variance + step * step * share) * (1 - share)};
}

/* Gives the addend's tile to a kernel that adds as it measures. That takes only a residual of a
 * wide type that lies in rows; any other is updated here, and leaves the kernel nothing to add. */
static ht_rows take_addend(const norm_job *job, ht_tile *tile)
{
    if (!job->addend)
        return (ht_rows){0};
    if (job->kernel_adds)
        return ht_read_tile(tile, job->addend);
    const ht_encoding nearest = {0};
    ht_term terms[2] = {{.weight = 1}, {.weight = 1}};
    terms[0].values = ht_read_tile(tile, job->x);
    terms[1].values = ht_read_tile(tile, job->addend);
    ht_destination to = ht_open_tile(tile, job->x, &nearest);
    HT_KERNELS(ht_sum_kernels, tile->iterator->call)
        ->sum(&to, terms, 2, HT_NO_ACTIVATION, false, 0);
    ht_finish_tile(tile, job->x, &nearest, &to);
    tile->next_buffer = tile->first_buffer;
    return (ht_rows){0};
}

static void measure_chunk(const norm_job *job, ht_tile *tile, ht_moments *moments)
{
    ht_norm norm = {.centred = job->centred, .eps = job->eps, .addend = take_addend(job, tile)};
    ht_rows x = ht_read_tile(tile, job->x);
    HT_KERNELS(ht_norm_kernels, tile->iterator->call)
        ->measure(moments, &x, tile->rows, tile->columns, &norm);
}

static void write_chunks(const norm_job *job, ht_tile *tile, const ht_moments *moments)
{
    const ht_iterator *iterator = tile->iterator;
    for (int64_t column = 0; ht_seek_chunk(tile, column); column += HT_CHUNK) {
        ht_rows addend = moments ? (ht_rows){0} : take_addend(job, tile);
        ht_rows x = ht_read_tile(tile, job->x);
        ht_norm norm = {job->centred,
                        job->eps,
                        job->weight_offset,
                        job->weight ? ht_read_tile(tile, job->weight) : (ht_rows){0},
                        job->bias ? ht_read_tile(tile, job->bias) : (ht_rows){0},
                        addend};
        ht_destination to = ht_open_tile(tile, iterator->result, &iterator->encoding);
        HT_KERNELS(ht_norm_kernels, iterator->call)->normalize(&to, &x, moments, &norm);
        ht_finish_tile(tile, iterator->result, &iterator->encoding, &to);
    }
}

static void normalize_short_rows(const void *job, ht_tile *tile)
{
    write_chunks(job, tile, NULL);
}

static void normalize_long_rows(const void *job, ht_tile *tile)
{
    ht_moments moments[HT_TILE_ROWS], later[HT_TILE_ROWS];
    for (int64_t column = 0; ht_seek_chunk(tile, column); column += HT_CHUNK) {
        measure_chunk(job, tile, column ? later : moments);
        for (int64_t row = 0; column > 0 && row < tile->rows; row++)
            moments[row] = join(moments[row], later[row], tile->iterator, column);
    }
    write_chunks(job, tile, moments);
}

static ht_status normalize(ht_call *call, const ht_tensor *out, norm_job job,
                           const ht_norm_options *given)
{
    ht_norm_options options = job.centred ? ht_layer_norm_defaults() : ht_rms_norm_defaults();
    HT_TRY(ht_read_options(call->operation, &options, given));
    HT_TRY(check(call->operation, out, &job, &options));
    if (ht_element_count(out) == 0)
        return HT_OK;

    ht_iterator iterator;
    ht_tensor weight, bias;
    ht_start_iterator(&iterator, call, out, HT_BY_ROW, &options.rounding);
    ht_add_operand(&iterator, job.x);
    job.weight = add_vector(&iterator, &weight, job.weight);
    job.bias = add_vector(&iterator, &bias, job.bias);
    job.eps = options.eps;
    job.weight_offset = options.weight_offset;
    if (options.residual) {
        job.addend = job.x;
        job.x = options.residual;
        ht_add_operand(&iterator, job.x);
        job.kernel_adds = ht_runs_along_tiles(&iterator, job.x) && !ht_is_fp8(job.x->dtype);
        iterator.buffered |= !job.kernel_adds; /* which keeps tiles within the cache */
    }
    ht_join_axes(&iterator);
    bool is_short = ht_column_axis(&iterator)->length <= HT_CHUNK;
    if (is_short)
        iterator.most_rows = INT64_MAX;
    else
        iterator.most_elements = HT_CHUNK;
    HT_TRY(ht_reserve_iterator(&iterator, 4, job.addend ? 0.1 : 0.06));
    ht_run_iterator(&iterator, is_short ? normalize_short_rows : normalize_long_rows, &job);
    return HT_OK;
}

ht_status ht_layer_norm(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                        const ht_tensor *weight, const ht_tensor *bias,
                        const ht_norm_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    norm_job job = {.x = x, .weight = weight, .bias = bias, .centred = true};
    return ht_end(&call, normalize(&call, out, job, options));
}

ht_status ht_rms_norm(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                      const ht_tensor *weight, const ht_norm_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    norm_job job = {.x = x, .weight = weight, .centred = false};
    return ht_end(&call, normalize(&call, out, job, options));
}
