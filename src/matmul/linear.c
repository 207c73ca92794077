/* ht_linear and ht_grouped_linear, for weights in each of their forms. */
#include "core/axes.h"
#include "core/check.h"
#include "core/overlap.h"
#include "formats/quantized.h"
#include "matmul/experts.h"
#include "matmul/matmul.h"
#include "matmul/packed.h"
#include "matmul/windows.h"

#include <string.h>

ht_linear_options ht_linear_defaults(void)
{
    return (ht_linear_options){.size = sizeof(ht_linear_options)};
}

typedef struct {
    const ht_tensor *out, *x, *bias;
    ht_any_weights w;
    bool is_grouped;
    const ht_tensor *experts;
} arguments;

/* What checked weights may need beside the caller's. */
typedef struct {
    const ht_weights *weights;
    ht_weights in_place;
} opened;

static int forms_given(ht_any_weights w)
{
    return !!w.tensor + !!w.quantized + !!w.packed;
}

/* For a checked `out`. */
static ht_status open_weights(const ht_call *call, const char *name, opened *made, ht_any_weights w,
                              const arguments *a, ht_math math)
{
    const char *operation = call->operation;
    int rank = a->is_grouped ? 3 : 2;
    if (forms_given(w) > 1)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s has more than one of tensor, quantized and packed", name);
    made->weights = w.packed ? &w.packed->weights : &made->in_place;
    if (w.packed)
        return ht_check_packed(call, name, w.packed, rank, math);
    HT_TRY(w.quantized ? ht_open_quantized(operation, name, &made->in_place, w.quantized)
                       : ht_open_weights(operation, name, &made->in_place, w.tensor));
    const ht_tensor *tensor = &made->in_place.tensor;
    if (tensor->rank != rank)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has shape %s but must be %s", name,
                       ht_shape_text(tensor->rank, tensor->shape).text,
                       a->is_grouped ? "[E, N, K]" : "[N, K]");
    return w.quantized ? ht_check_apart_from_quantized(operation, "out", a->out, name, w.quantized)
                       : ht_check_apart(operation, "out", a->out, name, w.tensor);
}

/* Gives x with a row for each of `experts`. */
static ht_status check_choices(const char *operation, ht_tensor *rows, const arguments *a)
{
    const ht_tensor *experts = a->experts, *x = a->x;
    HT_TRY(ht_check_plain(operation, "experts", experts, HT_INTEGER_TYPES));
    if (experts->rank == 0 || experts->rank == HT_MAX_RANK)
        return HT_FAIL(HT_BAD_VALUE, operation, "experts has %d axes, but must have 1 to %d",
                       experts->rank, HT_MAX_RANK - 1);
    int top = experts->rank - 1;
    *rows = *x;
    if (x->rank == experts->rank) {
        ht_insert_axis(rows, top);
        rows->shape[top] = experts->shape[top];
    }
    if (!ht_has_shape(experts, rows->rank - 1, rows->shape))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "experts has shape %s, so x must have a row for each token or for each "
                       "choice, but has shape %s",
                       ht_shape_text(experts->rank, experts->shape).text,
                       ht_shape_text(x->rank, x->shape).text);
    return ht_check_apart(operation, "out", a->out, "experts", experts);
}

static ht_status check_shapes(const char *operation, const ht_tensor *out, const ht_tensor *x,
                              const ht_tensor *w)
{
    int last = x->rank - 1;
    if (x->shape[last] != w->shape[w->rank - 1])
        return HT_FAIL(HT_BAD_VALUE, operation, "x has %" PRId64 " columns but w has %" PRId64,
                       x->shape[last], w->shape[w->rank - 1]);
    int64_t shape[HT_MAX_RANK];
    memcpy(shape, x->shape, sizeof shape);
    shape[last] = w->shape[w->rank - 2];
    return ht_check_shape(operation, "out", out, x->rank, shape);
}

static ht_status check_gate(const ht_call *call, ht_linear_layer *layer, opened *gate,
                            const arguments *a, const ht_linear_options *options)
{
    const char *operation = call->operation;
    const ht_tensor *w = &layer->w->tensor;
    layer->gate = NULL;
    if (forms_given(options->gate) == 0)
        return options->gate_bias
                   ? HT_FAIL(HT_BAD_VALUE, operation, "there is a gate_bias but no gate")
                   : HT_OK;
    HT_TRY(open_weights(call, "gate", gate, options->gate, a, options->math));
    layer->gate = gate->weights;
    HT_TRY(ht_check_shape(operation, "gate", &layer->gate->tensor, w->rank, w->shape));
    return ht_check_bias(operation, "gate_bias", &layer->gate_bias, options->gate_bias, a->out,
                         w->rank - 1, w->shape);
}

static ht_status linear(ht_call *call, const arguments *a, const ht_linear_options *given)
{
    const char *operation = call->operation;
    ht_linear_options options = ht_linear_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(ht_check_operand(operation, "x", a->x));
    HT_TRY(ht_check_result(operation, "out", a->out, HT_VALUE_TYPES));
    opened w, gate;
    HT_TRY(open_weights(call, "w", &w, a->w, a, options.math));
    const ht_tensor *matrices = &w.weights->tensor;
    ht_tensor rows;
    if (a->is_grouped)
        HT_TRY(check_choices(operation, &rows, a));
    ht_linear_layer layer = {a->is_grouped ? &rows : a->x, w.weights, .experts = a->experts,
                             .math = options.math};
    HT_TRY(check_shapes(operation, a->out, layer.x, matrices));
    HT_TRY(ht_check_apart(operation, "out", a->out, "x", a->x));
    HT_TRY(check_gate(call, &layer, &gate, a, &options));
    if (options.output_scale && (layer.gate || a->is_grouped))
        return HT_FAIL(HT_BAD_VALUE, operation, "output_scale cannot be used with %s",
                       layer.gate ? "a gate" : "experts");

    ht_result result;
    HT_TRY(ht_check_product_result(call, &result, a->out,
                                   &(ht_result_options){options.output_scale, NULL, options.add,
                                                        options.activation, options.rounding,
                                                        options.math}));
    HT_TRY(ht_check_bias(operation, "bias", &result.bias, a->bias, a->out, matrices->rank - 1,
                         matrices->shape));
    if (layer.experts)
        HT_TRY(ht_check_experts(operation, layer.experts, matrices->shape[0]));
    return layer.gate || layer.experts ? ht_multiply_in_windows(call, &result, &layer)
                                       : ht_multiply(call, &result, a->x, layer.w, options.math);
}

static ht_status call_linear(const char *operation, ht_context *context, const arguments *a,
                             const ht_linear_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, operation, context));
    return ht_end(&call, linear(&call, a, options));
}

ht_status ht_linear(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                    const ht_tensor *w, const ht_tensor *bias, const ht_linear_options *options)
{
    return call_linear(__func__, context, &(arguments){out, x, bias, .w.tensor = w}, options);
}

ht_status ht_linear_packed(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                           const ht_packed *w, const ht_tensor *bias,
                           const ht_linear_options *options)
{
    return call_linear(__func__, context, &(arguments){out, x, bias, .w.packed = w}, options);
}

ht_status ht_linear_quantized(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                              const ht_quantized *w, const ht_tensor *bias,
                              const ht_linear_options *options)
{
    return call_linear(__func__, context, &(arguments){out, x, bias, .w.quantized = w}, options);
}

ht_status ht_grouped_linear(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                            ht_any_weights w, const ht_tensor *experts, const ht_tensor *bias,
                            const ht_linear_options *options)
{
    return call_linear(__func__, context, &(arguments){out, x, bias, w, true, experts}, options);
}
