/* ht_merge_block: a weighted sum of the running result and a block's, with weights for each row. */
#include "core/check.h"
#include "core/overlap.h"
#include "elementwise/sum.h"
#include "ipu/kernels/merge.h"
#include "ipu/panels.h"

#include <halftile/stages.h>

ht_merge_block_options ht_merge_block_defaults(void)
{
    return (ht_merge_block_options){.size = sizeof(ht_merge_block_options)};
}

/* The results come first. */
enum {
    ACC,
    ACC_MAX,
    ACC_SUM,
    VALUES,
    ROW_MAX,
    ROW_SUM,
    OPERANDS
};
static const char *const names[] = {"acc", "acc_max", "acc_sum", "values", "row_max", "row_sum"};

typedef struct {
    const ht_tensor *tensors[OPERANDS];
    bool first, last, panels;
} merge_job;

static ht_status check_shape(const char *operation, const merge_job *job, int which)
{
    const ht_tensor *acc = job->tensors[ACC], *tensor = job->tensors[which];
    if (which == ACC && job->panels && acc->rank != 2)
        return HT_FAIL(HT_BAD_VALUE, operation, "acc has rank %d, but with panels must have 2",
                       acc->rank);
    if (which == ACC)
        return ht_check_has_rows(operation, "acc", acc);
    if (which != VALUES || !job->panels)
        return ht_check_shape(operation, names[which], tensor, acc->rank - (which != VALUES),
                              acc->shape);
    const int64_t shape[] = {ht_ceil_div(acc->shape[1], HT_PANEL_WIDTH), acc->shape[0],
                             HT_PANEL_WIDTH};
    return ht_check_shape(operation, "values", tensor, 3, shape);
}

static ht_status check(const char *operation, const merge_job *job)
{
    for (int i = 0; i < OPERANDS; i++) {
        const ht_tensor *tensor = job->tensors[i];
        uint64_t types = i == VALUES ? HT_VALUE_TYPES : HT_ONLY(HT_F32);
        HT_TRY(
            (i < VALUES ? ht_check_result : ht_check_tensor)(operation, names[i], tensor, types));
        HT_TRY(check_shape(operation, job, i));
        for (int result = 0; result < i && result < VALUES; result++)
            HT_TRY(
                ht_check_apart(operation, names[result], job->tensors[result], names[i], tensor));
    }
    return HT_OK;
}

/* Updates the maxima and the sums, and gives the weights of the old and the new values. */
static void merge_states(const merge_job *job, const ht_tile *tile, ht_row_values weights[2])
{
    const ht_merge_kernels *kernels = HT_KERNELS(ht_merge_kernels, tile->iterator->call);
    ht_merge_state state;
    ht_row_values maxima[2], sums;
    kernels->start(&state, tile->rows);
    for (int side = job->first; side < 2; side++) {
        ht_read_row_values(tile, maxima[side], job->tensors[side ? ROW_MAX : ACC_MAX]);
        kernels->raise(&state, maxima[side]);
    }
    for (int side = job->first; side < 2; side++) {
        ht_read_row_values(tile, sums, job->tensors[side ? ROW_SUM : ACC_SUM]);
        kernels->weigh(&state, weights[side], maxima[side], sums, true);
    }
    for (int side = job->first; job->last && side < 2; side++)
        kernels->divide(&state, weights[side]);
    ht_write_row_values(tile, job->tensors[ACC_MAX], state.tops);
    ht_write_row_values(tile, job->tensors[ACC_SUM], state.totals);
}

static void merge_tile(const void *argument, ht_tile *tile)
{
    const merge_job *job = argument;
    ht_row_values weights[2];
    merge_states(job, tile, weights);
    for (int64_t column = 0; ht_seek_chunk(tile, column); column += tile->columns) {
        ht_sum sum;
        ht_start_sum(&sum, tile, 2);
        if (!job->first)
            ht_add_term(&sum, job->tensors[ACC])->row_weights = weights[0];
        ht_term *term = ht_next_term(&sum);
        term->values = (job->panels ? ht_read_panels : ht_read_tile)(tile, job->tensors[VALUES]);
        term->row_weights = weights[1];
        ht_finish_sum(&sum, HT_NO_ACTIVATION);
    }
}

static ht_status merge_block(ht_call *call, merge_job *job, const ht_merge_block_options *given)
{
    ht_merge_block_options options = ht_merge_block_defaults();
    HT_TRY(ht_read_options(call->operation, &options, given));
    HT_TRY(ht_check_choice(call->operation, "layout", (int)options.layout, HT_PANELS));
    job->panels = options.layout == HT_PANELS;
    HT_TRY(check(call->operation, job));

    ht_iterator iterator;
    ht_start_iterator(&iterator, call, job->tensors[ACC], HT_BY_ROW, NULL);
    for (int i = ACC_MAX; i < OPERANDS; i++)
        if (i == VALUES && job->panels)
            ht_expect_panels(&iterator);
        else
            ht_add_operand(&iterator, job->tensors[i]);
    ht_join_axes(&iterator);
    iterator.most_rows = HT_MERGED_ROWS;
    iterator.any_chunk = true;
    HT_TRY(ht_reserve_sum(&iterator, 2, 0.05));
    ht_run_iterator(&iterator, merge_tile, job);
    return HT_OK;
}

ht_status ht_merge_block(ht_context *context, const ht_tensor *acc, const ht_tensor *acc_max,
                         const ht_tensor *acc_sum, const ht_tensor *values,
                         const ht_tensor *row_max, const ht_tensor *row_sum, bool first, bool last,
                         const ht_merge_block_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    merge_job job = {{acc, acc_max, acc_sum, values, row_max, row_sum}, first, last, false};
    return ht_end(&call, merge_block(&call, &job, options));
}
