/* ht_attention: checks, plans and runs. attention.h says how. */
#include "attention/attention.h"

static ht_status attention(ht_call *call, const ht_tensor *out, const ht_tensor *q,
                           const ht_tensor *k, const ht_tensor *v,
                           const ht_attention_options *options)
{
    ht_attention_arguments arguments;
    HT_TRY(ht_check_attention(call->operation, &arguments, out, q, k, v, options));
    bool has_rows =
        arguments.batch.sequences > 0 && arguments.heads > 0 && arguments.batch.queries > 0;
    if (has_rows && (arguments.value_depth > 0 || arguments.lse.data)) {
        ht_attention_plan plan;
        ht_plan_attention(&plan, call, &arguments);
        return ht_run_attention(call, &plan);
    }
    if (arguments.options.report)
        *arguments.options.report = (ht_attention_report){0};
    return HT_OK;
}

ht_status ht_attention(ht_context *context, const ht_tensor *out, const ht_tensor *q,
                       const ht_tensor *k, const ht_tensor *v, const ht_attention_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, attention(&call, out, q, k, v, options));
}
