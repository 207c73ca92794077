/* ht_cast: from any type, strides and scales to any type and strides. */
#include "core/check.h"
#include "core/overlap.h"
#include "elementwise/small_tensor.h"
#include "elementwise/tile.h"
#include "formats/kernels/rescale.h"

#include <halftile/elementwise.h>

ht_cast_options ht_cast_defaults(void)
{
    return (ht_cast_options){.size = sizeof(ht_cast_options)};
}

static void cast_tile(const void *job, ht_tile *tile)
{
    const ht_tensor *x = job;
    const ht_iterator *iterator = tile->iterator;
    ht_destination to = ht_open_tile(tile, iterator->result, &iterator->encoding);
    ht_rows codes = ht_read_codes(tile, x);
    if (x->scales.data) {
        ht_matrix scaled = ht_tile_matrix(tile, x);
        HT_KERNELS(ht_rescale_kernels, iterator->call)->rescale(&to, &codes, &scaled, HT_MULTIPLY);
    } else {
        HT_KERNELS(ht_cast_kernels, iterator->call)->cast(&to, &codes);
    }
    ht_finish_tile(tile, iterator->result, &iterator->encoding, &to);
}

static ht_status cast(ht_call *call, const ht_tensor *out, const ht_tensor *x,
                      const ht_cast_options *given)
{
    const char *operation = call->operation;
    ht_cast_options options = ht_cast_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(ht_check_rounding(operation, &options.rounding));
    HT_TRY(ht_check_values_or_int8(operation, "x", x));
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, x->rank, x->shape));
    HT_TRY(ht_check_same_or_apart(operation, "out", out, "x", x));

    ht_destination to;
    ht_rows from;
    if (ht_open_small_tensor(&to, &from, out, x, &options.rounding)) {
        HT_KERNELS(ht_cast_kernels, call)->cast(&to, &from);
        return HT_OK;
    }

    ht_iterator iterator;
    ht_start_iterator(&iterator, call, out, HT_BY_ELEMENT, &options.rounding);
    ht_add_codes(&iterator, x);
    ht_join_axes(&iterator);
    HT_TRY(ht_reserve_iterator(&iterator, 2, x->scales.data ? 0.04 : 0.03));
    ht_run_iterator(&iterator, cast_tile, x);
    return HT_OK;
}

ht_status ht_cast(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                  const ht_cast_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, cast(&call, out, x, options));
}
