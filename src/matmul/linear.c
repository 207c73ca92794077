/* ht_linear, for weights in each of their forms. */
#include "core/check.h"
#include "core/overlap.h"
#include "formats/quantized.h"
#include "matmul/matmul.h"
#include "matmul/packed.h"

#include <string.h>

ht_linear_options ht_linear_defaults(void)
{
    return (ht_linear_options){.size = sizeof(ht_linear_options)};
}

/* `w_memory` is the caller's, which `out` must not overlap: NULL for packed weights. */
static ht_status linear(ht_call *call, const ht_tensor *out, const ht_tensor *x,
                        const ht_tensor *w_memory, const ht_weights *w, const ht_tensor *bias,
                        const ht_linear_options *given)
{
    const char *operation = call->operation;
    ht_linear_options options = ht_linear_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    if (w->tensor.rank != 2)
        return HT_FAIL(HT_BAD_VALUE, operation, "w has shape %s but must be [N, K]",
                       ht_shape_text(w->tensor.rank, w->tensor.shape).text);
    HT_TRY(ht_check_operand(operation, "x", x));
    int last = x->rank - 1;
    if (x->shape[last] != w->tensor.shape[1])
        return HT_FAIL(HT_BAD_VALUE, operation, "x has %" PRId64 " columns but w has %" PRId64,
                       x->shape[last], w->tensor.shape[1]);
    int64_t shape[HT_MAX_RANK];
    memcpy(shape, x->shape, sizeof shape);
    shape[last] = w->tensor.shape[0];
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, x->rank, shape));
    HT_TRY(ht_check_apart(operation, "out", out, "x", x));
    HT_TRY(ht_check_apart(operation, "out", out, "w", w_memory));

    ht_result result;
    HT_TRY(ht_check_product_result(call, &result, out,
                                   &(ht_result_options){bias, options.add, options.activation,
                                                        options.rounding, options.math}));
    return ht_multiply(call, &result, x, w, options.math);
}

ht_status ht_linear(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                    const ht_tensor *w, const ht_tensor *bias, const ht_linear_options *options)
{
    ht_weights weights;
    HT_TRY(ht_open_weights(__func__, "w", &weights, w));
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, linear(&call, out, x, w, &weights, bias, options));
}

static ht_status linear_packed(ht_call *call, const ht_tensor *out, const ht_tensor *x,
                               const ht_packed *w, const ht_tensor *bias,
                               const ht_linear_options *given)
{
    ht_linear_options options = ht_linear_defaults();
    HT_TRY(ht_read_options(call->operation, &options, given));
    HT_TRY(ht_check_packed(call, w, 2, options.math));
    return linear(call, out, x, NULL, &w->weights, bias, given);
}

ht_status ht_linear_packed(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                           const ht_packed *w, const ht_tensor *bias,
                           const ht_linear_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, linear_packed(&call, out, x, w, bias, options));
}

ht_status ht_linear_quantized(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                              const ht_quantized *w, const ht_tensor *bias,
                              const ht_linear_options *options)
{
    ht_weights weights;
    HT_TRY(ht_open_quantized(__func__, "w", &weights, w));
    HT_TRY(ht_check_result(__func__, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_apart_from_quantized(__func__, "out", out, "w", w));
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, linear(&call, out, x, NULL, &weights, bias, options));
}
