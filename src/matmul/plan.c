/* Chooses a product's route, from the table in matmul.h. */
#include "core/route.h"
#include "formats/operand.h"
#include "matmul/engines/int8.h"
#include "matmul/kernels/gemv.h"
#include "matmul/routes.h"

void ht_place_x_as_weights(ht_weight_matrix *x, const ht_product *product, int64_t batch)
{
    product->x->view(&x->codes, product->x, NULL, &(ht_row_list){batch, .count = product->rows});
    x->format = ht_format_of(x->codes.dtype);
    x->panel_rows = x->panel_bytes = 0;
}

/* Reading a weight costs about as much as four rows, and a row as 16 columns. And a model's weights
 * are too many for the near caches, whatever one layer's size, so they may take longer to come. */
int ht_workers_for_product(const ht_call *call, const ht_product *product, int64_t steps)
{
    double arithmetic = (double)(product->rows + 4) * (double)(product->columns + 16) *
                        (double)steps * (1.0 / HT_STEPS_PER_NANOSECOND);
    double reading = ht_bytes_of_weights(product) * (1.0 / HT_BYTES_PER_NANOSECOND);
    return ht_workers_for(call, INT64_MAX,
                          (double)product->batches * (reading > arithmetic ? reading : arithmetic));
}

/* A convolution's filters may have been widened to f32 in their panels. */
static bool allows_bf16(const ht_call *call, const ht_product *product)
{
    bool is_held_wide = product->w->format == HT_F32_CODES;
    return !is_held_wide && product->math != HT_MATH_STRICT &&
           HT_KERNELS(ht_bf16_engine, call)->is_fast && product->x->suits_bf16 &&
           (product->w->format == HT_LOW_BIT_CODES || ht_weights_suit_bf16(&product->w->tensor));
}

/* Convolution promises nothing of a whole row, and so needs no guard. */
static const ht_engine *int16_engine_for(const ht_call *call, const ht_product *product)
{
    return product->batches_are_groups ? HT_KERNELS(ht_i16_engine, call)
                                       : HT_KERNELS(ht_guarded_engine, call);
}

static bool is_at_least(const ht_product *product, int64_t rows, int64_t side)
{
    return product->rows >= rows && ht_min(product->columns, product->depth) >= side;
}

/* Filters that were packed as int16 are there in no other form. */
static bool gains_from_int16(const ht_product *product, const ht_engine *int16)
{
    if (int16->is_guarded)
        return is_at_least(product, HT_FEWEST_I16_ROWS, HT_FEWEST_I16_COLUMNS);
    return product->w->format == HT_I16_PAIRS ||
           is_at_least(product, HT_FEWEST_I16_PIXELS, HT_FEWEST_I16_FILTERS);
}

/* Against bf16, which need not round either operand. */
static bool repays_crossing(const ht_product *product)
{
    if (product->w->format == HT_LOW_BIT_CODES)
        return is_at_least(product, HT_FEWEST_LOW_BIT_CROSSED_ROWS,
                           HT_FEWEST_LOW_BIT_CROSSED_COLUMNS);
    /* Weights that are not in panels cost more to round, through a copy. */
    int64_t rows = HT_FEWEST_CROSSED_ROWS * (product->w->panel_bytes ? 1 : 2);
    return is_at_least(product, rows, HT_LEAST_CROSSED_DEPTH) &&
           product->columns >= HT_FEWEST_CROSSED_COLUMNS;
}

const ht_engine *ht_choose_engine(const ht_call *call, const ht_product *product)
{
    const ht_engine *bf16 = HT_KERNELS(ht_bf16_engine, call),
                    *int16 = int16_engine_for(call, product);
    bool allows_int16 = ht_allows_int16(product->math) && int16->is_fast;
    bool int16_outruns_bf16 = allows_int16 && int16->is_crossed && repays_crossing(product);
    if (allows_bf16(call, product) && ht_takes_route(call, bf16->route, !int16_outruns_bf16))
        return bf16;
    if (allows_int16 && ht_takes_route(call, int16->route, gains_from_int16(product, int16)))
        return int16;
    return HT_KERNELS(ht_f32_engine, call);
}

/* For so many rows against `w`, in bf16 or not. */
static bool gains_from_gemv(int64_t rows, const ht_weight_matrix *w, bool pairs)
{
    if (!ht_is_row_major(w))
        return rows <= HT_MOST_COLUMN_MAJOR_GEMV_ROWS;
    bool has_groups = w->codes.scales.data && w->codes.scales.columns.stride != 0;
    return rows <=
               (has_groups && pairs ? HT_MOST_GROUPED_GEMV_ROWS : HT_MOST_ROW_MAJOR_GEMV_ROWS) &&
           w->codes.columns >> pairs >= rows * HT_GEMV_WORDS_PER_ROW;
}

/* If so, it completes the plan. */
static bool takes_gemv(const ht_call *call, ht_product *product, bool swaps)
{
    const ht_loader *x = product->x;
    const ht_weights *w = product->w;
    if (swaps && product->grid.ragged_rows)
        return false;
    if (swaps && !(x->is_matrix && x->is_even && ht_is_value_format(w->format) && !w->panel_bytes))
        return false;
    const char *route = swaps ? "swapped gemv" : "gemv";
    int64_t few = swaps ? product->columns : product->rows;
    bool may_pay =
        swaps ? few <= HT_MOST_SWAPPED_COLUMNS && few < product->rows : few <= HT_GEMV_ROWS;
    if (!ht_takes_route(call, route, may_pay))
        return false;
    ht_weight_matrix read_once;
    (swaps ? ht_place_x_as_weights : ht_place_weights)(&read_once, product, 0);
    bool pairs = allows_bf16(call, product) && !(swaps ? &w->tensor : x->x)->scales.data;
    if (!HT_KERNELS(ht_gemv_kernels, call)->accepts(&read_once) ||
        !ht_takes_route(call, route, gains_from_gemv(few, &read_once, pairs)))
        return false;
    product->route = route;
    product->gemm.engine = NULL;
    product->gemv.few_are_bf16 = pairs;
    ht_plan_gemv(call, product, &read_once, swaps);
    return true;
}

/* One slice needs enough columns and depth for its errors to even out. And errors that follow one
 * column, which the guard may not see, add K / N times what chance does. Otherwise a 16-bit row is
 * exact in about as few slices as the guard would need. A second slice that the engine takes with
 * the first costs a single row less than the probes would, until depth puts its bound in doubt. */
static int choose_slices(const ht_product *product)
{
    const ht_tensor *x = product->x->x;
    bool has_spare_slice = product->rows < HT_KERNELS(ht_int8_engine, product)->first_slices &&
                           product->depth <= HT_DEEPEST_SPARE_SLICE;
    if (product->math == HT_MATH_INT8 && !has_spare_slice &&
        product->rows * product->columns >= HT_FEWEST_ONE_SLICE_SUMS &&
        ht_min(product->columns, product->depth) >= HT_GUARDED_COLUMNS &&
        product->depth <= HT_MOST_DEPTH_PER_COLUMN * product->columns)
        return 1;
    if (!ht_allows_int16(product->math) || (product->x->suits_bf16 && !x->scales.data))
        return 0;
    return product->math == HT_MATH_INT8 ? 2 : 3;
}

/* Against what a GEMM would cost, in the units of tuning.h. */
static bool gains_from_slices(const ht_call *call, const ht_product *product)
{
    ht_dtype type = product->x->x->scales.data ? HT_F32 : product->x->x->dtype;
    double slices = product->slices  ? product->slices
                    : type == HT_F32 ? 4.5
                    : type == HT_F16 ? 3.3
                                     : 2.4;
    double cost = slices * HT_KERNELS(ht_int8_engine, call)->slice_cost(product->w->low_bit.format);
    const ht_engine *gemm = ht_choose_engine(call, product);
    if (product->slices)
        cost *= 1 + HT_SLICING_COLUMNS / (double)product->columns;
    if (gemm->words == HT_I16_PAIRS)
        cost -= (gemm->is_crossed ? HT_CROSSED_ROW_COST : HT_I16_ROW_COST) *
                (1 + HT_DITHERING_COLUMNS / (double)product->columns);
    else
        cost -= gemm->words == HT_F32_CODES ? HT_F32_ROW_COST : HT_BF16_ROW_COST;
    /* Strict math keeps to one route, whatever the number of rows. */
    return cost * (double)(product->math == HT_MATH_STRICT ? 4 : product->rows) <= HT_WIDENING_COST;
}

/* If so, it completes the plan. */
static bool takes_slices(const ht_call *call, ht_product *product)
{
    if (product->w->format != HT_LOW_BIT_CODES || !product->x->is_matrix || product->depth == 0)
        return false;
    product->slices = choose_slices(product);
    if (!ht_takes_route(call, "int8", gains_from_slices(call, product)))
        return false;
    ht_plan_sliced(call, product);
    return true;
}

void ht_plan_product(const ht_call *call, ht_product *product)
{
    product->target = call->target;
    if (takes_slices(call, product))
        return;
    /* The order of GEMV's sums follows the number of rows. That may not show under strict math, nor
     * where a loader chooses rows by what they hold. */
    bool allows_gemv =
        product->math != HT_MATH_STRICT && !product->x->choose_rows && product->depth > 0;
    if (allows_gemv && (takes_gemv(call, product, true) || takes_gemv(call, product, false)))
        return;
    ht_plan_gemm(call, product, ht_choose_engine(call, product));
}
