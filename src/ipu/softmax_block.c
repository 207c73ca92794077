/* ht_softmax_block: finds each row's top over all its chunks, and then writes its weights. */
#include "core/check.h"
#include "core/overlap.h"
#include "ipu/kernels/softmax.h"
#include "ipu/panels.h"

#include <halftile/stages.h>

#include <math.h>
#include <string.h>

ht_softmax_block_options ht_softmax_block_defaults(void)
{
    return (ht_softmax_block_options){.size = sizeof(ht_softmax_block_options),
                                      .keys = HT_ALL_KEYS};
}

typedef struct {
    const ht_tensor *weights, *row_max, *row_sum, *scores;
    bool panels;
    int64_t keys;
    ht_score_scale scale;
} softmax_job;

static ht_status check_matrices(const char *operation, const softmax_job *job)
{
    const ht_tensor *scores = job->scores;
    HT_TRY(ht_check_tensor(operation, "scores", scores, HT_VALUE_TYPES));
    HT_TRY(job->panels ? ht_check_panels(operation, "scores", scores)
                       : ht_check_has_rows(operation, "scores", scores));
    HT_TRY(ht_check_result(operation, "weights", job->weights, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "weights", job->weights, scores->rank, scores->shape));
    return ht_check_same_or_apart(operation, "weights", job->weights, "scores", scores);
}

static ht_status check_state(const char *operation, const char *name, const ht_tensor *state,
                             const softmax_job *job, const ht_tensor *rows)
{
    HT_TRY(ht_check_result(operation, name, state, HT_ONLY(HT_F32)));
    HT_TRY(ht_check_shape(operation, name, state, rows->rank - 1, rows->shape));
    HT_TRY(ht_check_apart(operation, name, state, "weights", job->weights));
    return ht_check_apart(operation, name, state, "scores", job->scores);
}

/* How many of the chunk's columns are keys. */
static int64_t keys_in_chunk(const softmax_job *job, const ht_tile *tile)
{
    return ht_clamp(job->keys - ht_first_column(tile), 0, tile->columns);
}

static ht_rows read_keys(const softmax_job *job, ht_tile *tile)
{
    int64_t columns = tile->columns;
    tile->columns = keys_in_chunk(job, tile);
    ht_rows scores =
        job->panels ? ht_read_panels(tile, job->scores) : ht_read_tile(tile, job->scores);
    tile->columns = columns;
    return scores;
}

static void write_weights(const softmax_job *job, ht_tile *tile, const ht_rows *scores,
                          const float *tops, double *sums)
{
    const ht_iterator *iterator = tile->iterator;
    ht_destination to = job->panels ? ht_open_panels(tile, job->weights)
                                    : ht_open_tile(tile, job->weights, &iterator->encoding);
    to.columns = keys_in_chunk(job, tile);
    HT_KERNELS(ht_softmax_kernels, iterator->call)
        ->exponentiate(&to, sums, scores, tops, job->scale);

    size_t ignored = (size_t)((tile->columns - to.columns) * ht_element_bytes(to.at.dtype));
    for (int64_t row = 0; ignored && row < to.rows; row++)
        memset(ht_rows_at(&to.at, row, to.columns).data, 0, ignored);
    if (job->panels)
        ht_finish_panels(tile, job->weights, &to.at);
    else
        ht_finish_tile(tile, job->weights, &iterator->encoding, &to);
}

static ht_rows find_tops(const softmax_job *job, ht_tile *tile, float *tops)
{
    ht_rows scores = read_keys(job, tile);
    HT_KERNELS(ht_softmax_kernels, tile->iterator->call)
        ->find_tops(tops, &scores, tile->rows, keys_in_chunk(job, tile), job->scale);
    return scores;
}

static void write_state(const softmax_job *job, const ht_tile *tile, float *tops,
                        const double *sums, int64_t rows)
{
    float rounded_sums[HT_TILE_ROWS];
    for (int64_t row = 0; row < rows; row++) {
        tops[row] *= job->scale.size;
        rounded_sums[row] = (float)sums[row];
    }
    ht_write_row_values(tile, job->row_max, tops);
    ht_write_row_values(tile, job->row_sum, rounded_sums);
}

static void softmax_rows(const void *job, ht_tile *tile)
{
    float tops[HT_TILE_ROWS];
    double sums[HT_TILE_ROWS];
    int64_t rows = tile->rows;
    for (int64_t row = 0; row < rows; row++) {
        tops[row] = -INFINITY;
        sums[row] = 0;
    }
    ht_rows scores = {0};
    for (int64_t column = 0; ht_seek_chunk(tile, column); column += HT_CHUNK)
        scores = find_tops(job, tile, tops);
    /* Backwards, from the chunk that has just been read. */
    for (int64_t column = ht_first_column(tile); tile->columns > 0; scores = read_keys(job, tile)) {
        write_weights(job, tile, &scores, tops, sums);
        if (!ht_seek_chunk(tile, column -= HT_CHUNK))
            break;
    }
    write_state(job, tile, tops, sums, rows);
}

static ht_status softmax_block(ht_call *call, softmax_job job, float scale,
                               const ht_softmax_block_options *given)
{
    const char *operation = call->operation;
    ht_softmax_block_options options = ht_softmax_block_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(ht_check_rounding(operation, &options.rounding));
    HT_TRY(ht_check_choice(operation, "layout", (int)options.layout, HT_PANELS));
    if (!isfinite(scale))
        return HT_FAIL(HT_BAD_VALUE, operation, "scale is %g, but must be finite", scale);
    job.panels = options.layout == HT_PANELS;
    job.keys = options.keys;
    job.scale = (ht_score_scale){(float)((scale > 0) - (scale < 0)), scale ? fabsf(scale) : 1};
    HT_TRY(check_matrices(operation, &job));

    ht_tensor unfolded;
    const ht_tensor *rows = job.panels ? ht_unfold_panels(&unfolded, job.weights) : job.weights;
    int64_t columns = rows->shape[rows->rank - 1];
    if (job.keys < 0 || (job.keys > columns && job.keys != HT_ALL_KEYS))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "keys is %" PRId64 ", but scores has %" PRId64 " columns", job.keys,
                       columns);
    HT_TRY(check_state(operation, "row_max", job.row_max, &job, rows));
    HT_TRY(check_state(operation, "row_sum", job.row_sum, &job, rows));
    HT_TRY(ht_check_apart(operation, "row_max", job.row_max, "row_sum", job.row_sum));

    ht_iterator iterator;
    ht_start_iterator(&iterator, call, rows, HT_BY_ROW, &options.rounding);
    if (job.panels)
        ht_expect_panels(&iterator);
    else
        ht_add_operand(&iterator, job.scores);
    ht_add_operand(&iterator, job.row_max);
    ht_add_operand(&iterator, job.row_sum);
    ht_join_axes(&iterator);
    iterator.most_elements =
        HT_REREAD_BYTES / (iterator.buffered ? 4 : ht_element_bytes(job.scores->dtype));
    HT_TRY(ht_reserve_iterator(&iterator, 2, 0.15));
    ht_run_iterator(&iterator, softmax_rows, &job);
    return HT_OK;
}

ht_status ht_softmax_block(ht_context *context, const ht_tensor *weights, const ht_tensor *row_max,
                           const ht_tensor *row_sum, const ht_tensor *scores, float scale,
                           const ht_softmax_block_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    softmax_job job = {
        .weights = weights, .row_max = row_max, .row_sum = row_sum, .scores = scores};
    return ht_end(&call, softmax_block(&call, job, scale, options));
}
