/* ht_quantize: chooses a scale for each block, and divides by it. Where a tile can hold whole
 * blocks, it does both while they are in cache. Otherwise a first pass finds the maxima, each
 * worker its own, and a second pass divides. */
#include "elementwise/quantize.h"
#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "elementwise/tile.h"

#include <math.h>
#include <string.h>

enum {
    LARGEST_TILE = 1 << 16,
    SMALLEST_TILE = 1 << 14,
    NARROWEST_TILE = 256,
    ELEMENTS_PER_MAXIMUM = 16 /* at least, over all workers: it bounds their scratch */
};

ht_quantize_options ht_quantize_defaults(void)
{
    return (ht_quantize_options){.size = sizeof(ht_quantize_options)};
}

typedef struct {
    const ht_tensor *x;
    ht_quantizer quantizer;
    bool chooses_in_tile;
    /* The maxima of the first pass: a dense array along the iterator's axes. */
    int64_t shape[HT_MAX_RANK], count;
} quantize_job;

ht_quantizer ht_quantizer_for(ht_dtype codes, const ht_quantize_options *options)
{
    /* A chosen scale is rounded, so a quotient can pass the largest code by a hair. */
    bool saturates = ht_element_bytes(codes) == 1 && options->rounding.saturate != HT_SATURATE_OFF;
    float largest = codes == HT_I8 ? HT_LARGEST_INT8 : ht_formats[codes].largest;
    return (ht_quantizer){
        {largest, options->power_of_two},
        {.use = HT_DIVIDING, .limit = options->given_scales || saturates ? 0 : largest}};
}

static ht_scale_axis scales_along(const ht_iterator *iterator, const ht_iterator_axis *axis)
{
    return ht_scale_axis_of(&iterator->result->scales, axis->source);
}

static int64_t block_along(const ht_iterator *iterator, const ht_iterator_axis *axis)
{
    return ht_elements_before(scales_along(iterator, axis), 1, axis->length);
}

static bool tiles_hold_blocks(const ht_iterator *iterator)
{
    for (int i = 0; i < iterator->rank; i++)
        if (scales_along(iterator, &iterator->axes[i]).origin != 0 ||
            (i < iterator->rank - 2 && block_along(iterator, &iterator->axes[i]) > 1))
            return false;
    const ht_iterator_axis *across = ht_column_axis(iterator);
    int64_t width = ht_max(block_along(iterator, across), ht_min(across->length, NARROWEST_TILE));
    return block_along(iterator, ht_row_axis(iterator)) * width <= LARGEST_TILE;
}

static void plan_choice(quantize_job *job, ht_iterator *iterator)
{
    job->chooses_in_tile = tiles_hold_blocks(iterator);
    if (job->chooses_in_tile) {
        iterator->buffered = true;
        iterator->unit_rows = block_along(iterator, ht_row_axis(iterator));
        iterator->unit_columns = block_along(iterator, ht_column_axis(iterator));
        if (iterator->unit_rows > 1)
            iterator->most_elements = LARGEST_TILE;
        return;
    }
    job->count = 1;
    for (int i = 0; i < iterator->rank; i++) {
        job->shape[i] =
            ht_scales_used(scales_along(iterator, &iterator->axes[i]), iterator->axes[i].length);
        job->count *= job->shape[i];
    }
    int64_t affordable = ht_element_count(iterator->result) / ELEMENTS_PER_MAXIMUM / job->count;
    iterator->most_workers = (int)ht_clamp(affordable, 1, iterator->most_workers);
    iterator->worker_bytes = (size_t)job->count * sizeof(float);
}

static void survey_tile(const void *argument, ht_tile *tile)
{
    const quantize_job *job = argument;
    const ht_iterator *iterator = tile->iterator;
    int64_t first = 0;
    for (int i = 0; i < iterator->rank; i++) {
        const ht_iterator_axis *axis = &iterator->axes[i];
        int64_t index = axis->source == HT_NO_AXIS ? 0 : tile->index[axis->source];
        first = first * job->shape[i] + ht_scales_used(scales_along(iterator, axis), index + 1) - 1;
    }
    ht_rows x = ht_read_tile(tile, job->x);
    ht_matrix scaled = ht_tile_matrix(tile, iterator->result);
    HT_KERNELS(ht_quantize_kernels, iterator->call)
        ->find_maxima((float *)tile->scratch + first, job->shape[iterator->rank - 1], &x, &scaled);
}

static void write_all_scales(const quantize_job *job, const ht_iterator *iterator, float *maxima)
{
    ht_tensor view = ht_scales_view(iterator->result);
    int outer = iterator->rank - 2;
    int64_t rows = job->shape[outer], columns = job->shape[outer + 1];
    for (int64_t done = 0; done < job->count; done += rows * columns) {
        int64_t place[HT_MAX_RANK], index[HT_MAX_RANK] = {0};
        ht_unravel(place, done, iterator->rank, job->shape);
        for (int i = 0; i < outer; i++)
            index[iterator->axes[i].source] = place[i];
        ht_matrix scales = ht_matrix_at(&view, index, ht_row_axis(iterator)->source,
                                        ht_column_axis(iterator)->source);
        scales.rows = rows;
        scales.columns = columns;
        HT_KERNELS(ht_quantize_kernels, iterator->call)
            ->write_scales(&scales, maxima + done, job->quantizer.rule);
    }
}

static void choose_in_advance(const quantize_job *job, const ht_iterator *iterator)
{
    const ht_call *call = iterator->call;
    for (int worker = 0; worker < call->workers; worker++)
        memset(ht_worker_scratch(call, worker), 0, iterator->worker_bytes);
    ht_run_iterator(iterator, survey_tile, job);
    float *maxima = ht_worker_scratch(call, 0);
    for (int worker = 1; worker < call->workers; worker++) {
        const float *others = ht_worker_scratch(call, worker);
        for (int64_t i = 0; i < job->count; i++)
            maxima[i] = others[i] > maxima[i] ? others[i] : maxima[i];
    }
    write_all_scales(job, iterator, maxima);
}

void ht_choose_scales(const ht_call *call, const ht_matrix *scaled, const ht_rows *x, float *maxima,
                      ht_scale_rule rule)
{
    const ht_quantize_kernels *kernels = HT_KERNELS(ht_quantize_kernels, call);
    ht_matrix scales = ht_scales_of(scaled);
    memset(maxima, 0, (size_t)(scales.rows * scales.columns) * sizeof *maxima);
    kernels->find_maxima(maxima, scales.columns, x, scaled);
    kernels->write_scales(&scales, maxima, rule);
}

static void quantize_tile(const void *argument, ht_tile *tile)
{
    const quantize_job *job = argument;
    const ht_iterator *iterator = tile->iterator;
    ht_rows x = ht_read_tile(tile, job->x);
    ht_matrix scaled = ht_tile_matrix(tile, iterator->result);
    ht_destination to = ht_open_tile(tile, iterator->result, &iterator->encoding);
    ht_scaling scaling = job->quantizer.scaling;
    if (job->chooses_in_tile) {
        ht_choose_scales(iterator->call, &scaled, &x, (float *)ht_take_buffer(tile).data,
                         job->quantizer.rule);
        /* Dividing needs no memory, and the next tile's search needs little else. */
        scaling.prefetch = iterator->column_tiles > 1 ? tile->columns * ht_element_bytes(x.dtype)
                                                      : tile->rows * x.pitch;
    }
    HT_KERNELS(ht_rescale_kernels, iterator->call)->rescale(&to, &x, &scaled, scaling);
    ht_finish_tile(tile, iterator->result, &iterator->encoding, &to);
}

static void find_peak_in_tile(const void *x, ht_tile *tile)
{
    ht_rows values = ht_read_tile(tile, x);
    ht_matrix one_block = {.dtype = HT_I8,
                           .rows = tile->rows,
                           .columns = tile->columns,
                           .scales = {.rows.block = 1, .columns.block = 1}};
    HT_KERNELS(ht_quantize_kernels, tile->iterator->call)
        ->find_maxima(tile->scratch, 1, &values, &one_block);
}

static ht_status refuse_non_finite(ht_call *call, const char *name, const ht_tensor *x)
{
    ht_iterator iterator;
    ht_start_iterator(&iterator, call, x, HT_BY_BLOCK, NULL);
    ht_add_operand(&iterator, x);
    ht_join_axes(&iterator);
    iterator.worker_bytes = sizeof(float);
    HT_TRY(ht_reserve_iterator(&iterator, 1, 0.03));
    for (int worker = 0; worker < call->workers; worker++)
        *(float *)ht_worker_scratch(call, worker) = 0;
    ht_run_iterator(&iterator, find_peak_in_tile, x);
    for (int worker = 0; worker < call->workers; worker++)
        if (isinf(*(float *)ht_worker_scratch(call, worker)))
            return HT_FAIL(HT_BAD_VALUE, call->operation,
                           "%s has NaN or infinity, which int8 cannot hold under given scales",
                           name);
    return HT_OK;
}

ht_status ht_check_quantizing(ht_call *call, const ht_tensor *out, const ht_tensor *x,
                              const char *const names[3], const ht_quantize_options *options)
{
    const char *operation = call->operation;
    if (out->dtype == HT_I8 && options->rounding.saturate == HT_SATURATE_OFF)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "int8 has no code for an overflow, so saturate cannot be off");
    ht_tensor scales = ht_scales_view(out);
    HT_TRY(ht_check_no_self_overlap(operation, names[0], out));
    HT_TRY(ht_check_apart(operation, names[0], out, "its scales", &scales));
    if (options->given_scales) {
        if (out->dtype != HT_I8 || ht_element_count(x) == 0)
            return HT_OK;
        ht_call search; /* of its own, so that a refusal leaves the random stream as it was */
        HT_TRY(ht_begin(&search, operation, call->context));
        return ht_end(&search, refuse_non_finite(&search, names[1], x));
    }
    if (out->scales.cut)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s shares a scale with elements outside it, so its scales cannot be "
                       "chosen: slice at whole blocks, or use the given scales",
                       names[0]);
    HT_TRY(ht_check_no_self_overlap(operation, names[2], &scales));
    return ht_check_apart(operation, names[2], &scales, names[1], x);
}

static ht_status check(ht_call *call, const ht_tensor *out, const ht_tensor *x,
                       const ht_quantize_options *options)
{
    static const char *const names[] = {"out", "x", "out's scale"};
    const char *operation = call->operation;
    HT_TRY(ht_check_rounding(operation, &options->rounding));
    HT_TRY(ht_check_tensor(operation, "x", x, HT_VALUE_TYPES));
    HT_TRY(ht_check_tensor(operation, "out", out, HT_SCALED_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, x->rank, x->shape));
    if (ht_element_count(out) == 0)
        return HT_OK;
    if (!out->scales.data)
        return HT_FAIL(HT_BAD_VALUE, operation, "out has no scales: attach them with ht_scaled");
    HT_TRY(ht_check_quantizing(call, out, x, names, options));
    return ht_check_same_or_apart(operation, "out", out, "x", x);
}

static ht_status quantize(ht_call *call, const ht_tensor *out, const ht_tensor *x,
                          const ht_quantize_options *given)
{
    ht_quantize_options options = ht_quantize_defaults();
    HT_TRY(ht_read_options(call->operation, &options, given));
    HT_TRY(check(call, out, x, &options));
    if (ht_element_count(out) == 0)
        return HT_OK;

    quantize_job job = {.x = x, .quantizer = ht_quantizer_for(out->dtype, &options)};
    ht_iterator iterator;
    ht_start_iterator(&iterator, call, out, HT_BY_BLOCK, &options.rounding);
    ht_add_operand(&iterator, x);
    ht_join_axes(&iterator);
    iterator.most_elements = SMALLEST_TILE;
    if (!options.given_scales)
        plan_choice(&job, &iterator);
    HT_TRY(ht_reserve_iterator(&iterator, 3, 0.1));

    if (!options.given_scales && !job.chooses_in_tile)
        choose_in_advance(&job, &iterator);
    ht_run_iterator(&iterator, quantize_tile, &job);
    return HT_OK;
}

ht_status ht_quantize(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                      const ht_quantize_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, quantize(&call, out, x, options));
}
