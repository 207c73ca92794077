#include "ipu/kernels/merge.h"
#include "core/check.h"
#include "core/overlap.h"
#include "elementwise/sum.h"

#include <halftile/stages.h>

ht_merge_attention_options ht_merge_attention_defaults(void)
{
    return (ht_merge_attention_options){.size = sizeof(ht_merge_attention_options)};
}

typedef struct {
    const ht_tensor *out, *lse, *outs, *lses;
    size_t count;
} merge_job;

static ht_status check_part(const char *operation, const merge_job *job, size_t i,
                            const char *out_name, const char *lse_name)
{
    const ht_tensor *first = job->outs;
    HT_TRY(ht_check_tensor(operation, out_name, &job->outs[i], HT_VALUE_TYPES));
    HT_TRY(ht_check_has_rows(operation, out_name, &job->outs[i]));
    HT_TRY(ht_check_shape(operation, out_name, &job->outs[i], first->rank, first->shape));
    HT_TRY(ht_check_tensor(operation, lse_name, &job->lses[i], HT_ONLY(HT_F32)));
    HT_TRY(ht_check_shape(operation, lse_name, &job->lses[i], first->rank - 1, first->shape));
    HT_TRY(ht_check_same_or_apart(operation, "out", job->out, out_name, &job->outs[i]));
    HT_TRY(ht_check_apart(operation, "out", job->out, lse_name, &job->lses[i]));
    HT_TRY(ht_check_same_or_apart(operation, "lse", job->lse, lse_name, &job->lses[i]));
    return ht_check_apart(operation, "lse", job->lse, out_name, &job->outs[i]);
}

static ht_status check(const char *operation, const merge_job *job)
{
    if (job->count == 0)
        return HT_FAIL(HT_BAD_VALUE, operation, "count is 0, but outs must hold at least one part");
    if (!job->outs || !job->lses)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is NULL", job->outs ? "lses" : "outs");
    HT_TRY(ht_check_result(operation, "out", job->out, HT_VALUE_TYPES));
    if (job->lse)
        HT_TRY(ht_check_result(operation, "lse", job->lse, HT_ONLY(HT_F32)));
    for (size_t i = 0; i < job->count; i++)
        if (check_part(operation, job, i, "", "") != HT_OK)
            return check_part(operation, job, i, ht_name_item("outs", i).text,
                              ht_name_item("lses", i).text);
    const ht_tensor *first = job->outs;
    HT_TRY(ht_check_shape(operation, "out", job->out, first->rank, first->shape));
    if (job->lse)
        HT_TRY(ht_check_shape(operation, "lse", job->lse, first->rank - 1, first->shape));
    return ht_check_apart(operation, "out", job->out, "lse", job->lse);
}

static void merge_tile(const void *argument, ht_tile *tile)
{
    const merge_job *job = argument;
    const ht_merge_kernels *kernels = HT_KERNELS(ht_merge_kernels, tile->iterator->call);
    ht_merge_state state;
    ht_row_values lses, weights[HT_MOST_TERMS];
    kernels->start(&state, tile->rows);
    for (size_t i = 0; i < job->count; i++) {
        ht_read_row_values(tile, lses, &job->lses[i]);
        kernels->raise(&state, lses);
    }
    for (size_t i = 0; i < job->count; i++) {
        ht_read_row_values(tile, lses, &job->lses[i]);
        kernels->weigh(&state, weights[0], lses, NULL, true);
    }

    for (int64_t column = 0; ht_seek_chunk(tile, column); column += tile->columns) {
        ht_sum sum;
        ht_start_sum(&sum, tile, job->count);
        /* Rounding to the nearest of a narrower type leaves room for f32's errors. */
        if (job->out->dtype == HT_F32 || tile->iterator->encoding.stochastic)
            sum.largest = ht_formats[job->out->dtype].largest;
        for (size_t i = 0; i < job->count; i++) {
            ht_term *term = ht_add_term(&sum, &job->outs[i]);
            float *weight = weights[term - sum.terms];
            term->row_weights = weight;
            ht_read_row_values(tile, lses, &job->lses[i]);
            kernels->weigh(&state, weight, lses, NULL, false);
            kernels->divide(&state, weight);
        }
        ht_finish_sum(&sum, HT_NO_ACTIVATION);
    }

    if (job->lse) {
        kernels->find_lses(&state, lses);
        ht_write_row_values(tile, job->lse, lses);
    }
}

static ht_status merge_attention(ht_call *call, const merge_job *job,
                                 const ht_merge_attention_options *given)
{
    ht_merge_attention_options options = ht_merge_attention_defaults();
    HT_TRY(ht_read_options(call->operation, &options, given));
    HT_TRY(ht_check_rounding(call->operation, &options.rounding));
    HT_TRY(check(call->operation, job));

    ht_iterator iterator;
    ht_start_iterator(&iterator, call, job->out, HT_BY_ROW, &options.rounding);
    if (job->lse)
        ht_add_operand(&iterator, job->lse);
    for (size_t i = 0; i < job->count; i++) {
        ht_add_operand(&iterator, &job->outs[i]);
        ht_add_operand(&iterator, &job->lses[i]);
    }
    ht_join_axes(&iterator);
    iterator.most_rows = HT_MERGED_ROWS;
    iterator.any_chunk = true;
    HT_TRY(ht_reserve_sum(&iterator, job->count, 0.05));
    ht_run_iterator(&iterator, merge_tile, job);
    return HT_OK;
}

ht_status ht_merge_attention(ht_context *context, const ht_tensor *out, const ht_tensor *lse,
                             const ht_tensor *outs, const ht_tensor *lses, size_t count,
                             const ht_merge_attention_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    merge_job job = {out, lse, outs, lses, count};
    return ht_end(&call, merge_attention(&call, &job, options));
}
