/* ht_reduce: activation(sum of partials + bias), on rows or panels. */
#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "elementwise/sum.h"
#include "ipu/panels.h"

#include <halftile/elementwise.h>

#include <string.h>

ht_reduce_options ht_reduce_defaults(void)
{
    return (ht_reduce_options){.size = sizeof(ht_reduce_options)};
}

typedef struct {
    const ht_tensor *partials;
    size_t count;
    const ht_tensor *bias; /* stretched to the result's shape, or NULL */
    bool bias_cycles;      /* a panel is then one row of a tile */
    ht_activation activation;
} reduce_job;

static ht_status check_options(const char *operation, ht_reduce_options *options,
                               const ht_reduce_options *given)
{
    HT_TRY(ht_read_options(operation, options, given));
    HT_TRY(ht_check_rounding(operation, &options->rounding));
    HT_TRY(ht_check_activation(operation, options->activation));
    return ht_check_choice(operation, "layout", (int)options->layout, HT_PANELS);
}

static ht_status check_partial(const char *operation, const char *name, const ht_tensor *partial,
                               const ht_tensor *out)
{
    HT_TRY(ht_check_tensor(operation, name, partial, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, name, partial, out->rank, out->shape));
    return ht_check_same_or_apart(operation, "out", out, name, partial);
}

static ht_status check_partials(const char *operation, const ht_tensor *out,
                                const ht_tensor *partials, size_t count)
{
    if (!partials || count == 0)
        return HT_FAIL(HT_BAD_VALUE, operation, "partials %s, but must hold at least one tensor",
                       count ? "is NULL" : "has a count of 0");
    HT_TRY(ht_check_tensor(operation, "partials[0]", partials, HT_VALUE_TYPES));
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, partials->rank, partials->shape));
    HT_TRY(ht_check_same_or_apart(operation, "out", out, "partials[0]", partials));
    for (size_t i = 1; i < count; i++)
        if (check_partial(operation, "", &partials[i], out) != HT_OK)
            return check_partial(operation, ht_name_item("partials", i).text, &partials[i], out);
    return HT_OK;
}

static ht_status check_bias(const char *operation, const ht_tensor *out, const ht_tensor *bias,
                            ht_layout layout)
{
    HT_TRY(ht_check_tensor(operation, "bias", bias, HT_VALUE_TYPES));
    HT_TRY(ht_check_has_rows(operation, "partials[0], with a bias,", out));
    if (layout == HT_ROWS)
        HT_TRY(ht_check_shape(operation, "bias", bias, 1, &out->shape[out->rank - 1]));
    else if (bias->rank != 1 || ht_ceil_div(bias->shape[0], HT_PANEL_WIDTH) != out->shape[0])
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "bias has shape %s, which is not the width of %" PRId64 " panels",
                       ht_shape_text(bias->rank, bias->shape).text, out->shape[0]);
    return ht_check_same_or_apart(operation, "out", out, "bias", bias);
}

static void reduce_tile(const void *argument, ht_tile *tile)
{
    const reduce_job *job = argument;
    ht_sum sum;
    ht_start_sum(&sum, tile, job->count + (job->bias != NULL));
    for (size_t i = 0; i < job->count; i++)
        ht_add_term(&sum, &job->partials[i]);
    if (job->bias && job->bias_cycles)
        *ht_next_term(&sum) =
            (ht_term){.values = ht_rows_in_place(tile, job->bias), .cycles = true, .weight = 1};
    else if (job->bias)
        ht_add_term(&sum, job->bias);
    ht_finish_sum(&sum, job->activation);
}

/* Whether the rows of a panel run on in every operand so far, and are too many to fold. */
static bool has_dense_panels(const ht_iterator *iterator)
{
    return iterator->rank > 1 && ht_column_axis(iterator)->source == 2 &&
           ht_row_axis(iterator)->source == 1 && !ht_row_axis(iterator)->apart &&
           ht_row_axis(iterator)->length > 2;
}

/* Whole panels of bias, to be filled in once there is scratch for them. Says if they cycle. */
static bool add_panel_bias(ht_iterator *iterator, ht_tensor *padded)
{
    bool cycles = has_dense_panels(iterator);
    *padded = ht_view(NULL, HT_F32, 3, iterator->result->shape);
    padded->strides[0] = HT_PANEL_WIDTH;
    padded->strides[1] = 0;
    padded->strides[2] = !cycles;
    if (padded->shape[1] > 0)
        iterator->shared_bytes = (size_t)padded->shape[0] * HT_PANEL_WIDTH * sizeof(float);
    (cycles ? ht_add_column : ht_add_operand)(iterator, padded);
    return cycles;
}

static void fill_panel_bias(ht_tensor *padded, const ht_iterator *iterator, const ht_tensor *bias)
{
    padded->data = memset(iterator->call->shared_scratch, 0, iterator->shared_bytes);
    ht_matrix given = ht_matrix_at(bias, NULL, HT_NO_AXIS, 0);
    HT_KERNELS(ht_matrix_kernels, iterator->call)->read(padded->data, 0, &given);
}

static void clear_padding(const ht_call *call, const ht_tensor *out, int64_t width)
{
    static const float zeros[HT_PANEL_WIDTH];
    const int64_t index[] = {width / HT_PANEL_WIDTH, 0, width % HT_PANEL_WIDTH};
    ht_matrix padding = ht_matrix_at(out, index, 1, 2);
    HT_KERNELS(ht_matrix_kernels, call)->write(&padding, zeros, 0, &(ht_encoding){0});
}

static ht_status reduce(ht_call *call, const ht_tensor *out, const ht_tensor *partials,
                        size_t count, const ht_tensor *bias, const ht_reduce_options *given)
{
    ht_reduce_options options = ht_reduce_defaults();
    HT_TRY(check_options(call->operation, &options, given));
    HT_TRY(check_partials(call->operation, out, partials, count));
    if (options.layout == HT_PANELS)
        HT_TRY(ht_check_panels(call->operation, "partials[0]", partials));
    if (bias)
        HT_TRY(check_bias(call->operation, out, bias, options.layout));

    ht_iterator iterator;
    ht_tensor stretched;
    ht_start_iterator(&iterator, call, out, HT_BY_ELEMENT, &options.rounding);
    for (size_t i = 0; i < count; i++)
        ht_add_operand(&iterator, &partials[i]);
    reduce_job job = {partials, count, bias ? &stretched : NULL, false, options.activation};
    if (bias && options.layout == HT_PANELS) {
        job.bias_cycles = add_panel_bias(&iterator, &stretched);
    } else if (bias) {
        ht_broadcast(&stretched, bias, out->rank, out->shape);
        ht_add_operand(&iterator, &stretched);
    }
    ht_join_axes(&iterator);
    HT_TRY(ht_reserve_sum(&iterator, count + (bias != NULL), options.activation ? 0.1 : 0));

    bool padded = bias && iterator.shared_bytes > 0;
    if (padded)
        fill_panel_bias(&stretched, &iterator, bias);
    ht_run_iterator(&iterator, reduce_tile, &job);
    if (padded && bias->shape[0] % HT_PANEL_WIDTH != 0)
        clear_padding(call, out, bias->shape[0]);
    return HT_OK;
}

ht_status ht_reduce(ht_context *context, const ht_tensor *out, const ht_tensor *partials,
                    size_t count, const ht_tensor *bias, const ht_reduce_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, reduce(&call, out, partials, count, bias, options));
}
