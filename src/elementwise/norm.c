/* ht_layer_norm and ht_rms_norm. A row longer than a chunk is measured first, and then written. */
#include "elementwise/kernels/norm.h"
#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "elementwise/tile.h"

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
    bool centred;
    float eps;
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

static void measure_chunk(const norm_job *job, ht_tile *tile, ht_moments *moments)
{
    ht_rows x = ht_read_tile(tile, job->x);
    HT_KERNELS(ht_norm_kernels, tile->iterator->call)
        ->measure(moments, &x, tile->rows, tile->columns,
                  &(ht_norm){.centred = job->centred, .eps = job->eps});
}

static void write_chunks(const norm_job *job, ht_tile *tile, const ht_moments *moments)
{
    const ht_iterator *iterator = tile->iterator;
    for (int64_t column = 0; ht_seek_chunk(tile, column); column += HT_CHUNK) {
        ht_rows x = ht_read_tile(tile, job->x);
        ht_norm norm = {job->centred, job->eps,
                        job->weight ? ht_read_tile(tile, job->weight) : (ht_rows){0},
                        job->bias ? ht_read_tile(tile, job->bias) : (ht_rows){0}};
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
    ht_join_axes(&iterator);
    bool is_short = ht_column_axis(&iterator)->length <= HT_CHUNK;
    if (is_short)
        iterator.most_rows = INT64_MAX;
    else
        iterator.most_elements = HT_CHUNK;
    HT_TRY(ht_reserve_iterator(&iterator, 4, 0.06));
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
