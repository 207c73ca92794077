#include "matmul/packed.h"

#include "core/axes.h"
#include "core/check.h"
#include "core/target.h"
#include "core/view.h"
#include "formats/operand.h"
#include "formats/strip_packing.h"
#include "matmul/tuning.h"

#include <string.h>

ht_status ht_check_packed(const ht_call *call, const char *name, const ht_packed *w, int rank,
                          ht_math math)
{
    static const char *const math_names[] = {"default", "strict", "fast", "int8"};
    static const char *const uses[] = {[2] = "linear", "grouped_linear", "conv2d"};
    const char *operation = call->operation;
    if (!w)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is NULL", name);
    if (w->rank != rank)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s was packed for %s", name, uses[w->rank]);
    if (w->target != call->target)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s was packed for %s but the context uses %s",
                       name, ht_target_name(w->target), ht_target_name(call->target));
    HT_TRY(ht_check_math(operation, math));
    bool are_both_fast = ht_allows_int16(w->options.math) && ht_allows_int16(math);
    if (w->options.math != HT_MATH_DEFAULT && w->options.math != math && !are_both_fast)
        return HT_FAIL(HT_BAD_VALUE, operation, "math is %s but %s was packed for %s",
                       math_names[math], name, math_names[w->options.math]);
    return HT_OK;
}

/* Of [N, K] or [E, N, K]; none if they are empty. */
static int64_t matrices_in(const ht_tensor *w)
{
    return ht_element_count(w) == 0 ? 0 : w->rank == 3 ? w->shape[0] : 1;
}

/* Each matrix of a tensor to dense rows, `pitch` bytes apart, which lie along the axis `outer`. */
static void copy_elements(char *to, int64_t pitch, const ht_tensor *tensor, int outer, int inner)
{
    int64_t bytes = ht_element_bytes(tensor->dtype);
    for (int64_t matrix = 0; matrix < matrices_in(tensor); matrix++) {
        ht_matrix from = ht_matrix_at(tensor, (int64_t[]){matrix, 0, 0}, outer, inner);
        bool is_dense = from.column_stride == bytes;
        int64_t pieces = is_dense ? 1 : from.columns,
                piece_bytes = is_dense ? from.columns * bytes : bytes;
        for (int64_t row = 0; row < from.rows; row++, to += pitch)
            for (int64_t i = 0; i < pieces; i++)
                memcpy(to + i * bytes, from.data + row * from.row_stride + i * from.column_stride,
                       (size_t)piece_bytes);
    }
}

/* In the order that kernels read them: along N for panels, and otherwise along K. */
static void copy_scales(ht_weights *w, char *to)
{
    ht_tensor grid = ht_scales_view(&w->tensor);
    bool along_n = w->panel_width > 0;
    int outer = grid.rank - 2 + along_n, inner = grid.rank - 1 - along_n;
    copy_elements(to, grid.shape[inner] * ht_element_bytes(grid.dtype), &grid, outer, inner);
    int64_t *strides = w->tensor.scales.strides;
    w->tensor.scales.data = to;
    strides[0] = grid.strides[0] != 0 ? grid.shape[outer] * grid.shape[inner] : 0;
    strides[outer] = grid.strides[outer] != 0 ? grid.shape[inner] : 0;
    strides[inner] = grid.strides[inner] != 0;
}

/* It makes `*made`, with its scales, and leaves room for the codes. */
static ht_status allocate(const ht_call *call, ht_packed **made, char **codes,
                          const ht_packed *header, size_t header_bytes, const ht_weights *w,
                          size_t code_bytes)
{
    bool keeps_scales = w->tensor.scales.data && w->format != HT_I16_PAIRS;
    ht_arena arena = {0};
    ht_take(&arena, 1, header_bytes);
    size_t before_codes = arena.used;
    ht_take(&arena, 1, code_bytes);
    size_t before_scales = arena.used;
    if (keeps_scales) {
        ht_tensor grid = ht_scales_view(&w->tensor);
        ht_take(&arena, ht_element_count(&grid), (size_t)ht_element_bytes(grid.dtype));
    }
    const ht_allocator *allocator = &header->allocator;
    char *memory = arena.used <= SIZE_MAX / 4
                       ? allocator->allocate(allocator->user, arena.used, HT_CACHE_LINE)
                       : NULL;
    if (!memory)
        return HT_FAIL(HT_NO_RESOURCES, call->operation, "no memory for %zu bytes of weights",
                       arena.used);
    *made = (ht_packed *)memory;
    **made = *header;
    (*made)->bytes = arena.used;
    (*made)->weights = *w;
    if (keeps_scales)
        copy_scales(&(*made)->weights, memory + before_scales);
    *codes = memory + before_codes;
    return HT_OK;
}

ht_status ht_fill_packed(const ht_call *call, ht_packed **made, const ht_packed *header,
                         size_t header_bytes, ht_packing *packing)
{
    char *panels;
    HT_TRY(allocate(call, made, &panels, header, header_bytes, &packing->weights, packing->bytes));
    if (!ht_run_packing(call, packing, panels)) {
        ht_packed_destroy(*made);
        *made = NULL;
        return HT_OK;
    }
    (*made)->weights.panels = panels;
    if (packing->weights.format == HT_I16_PAIRS)
        (*made)->weights.tensor.scales = packing->weights.tensor.scales;
    return HT_OK;
}

ht_weight_format ht_pairs_for(const ht_packed *header, bool suit_bf16, bool suit_int16)
{
    ht_math math = header->options.math;
    if (suit_bf16 && HT_KERNELS(ht_bf16_engine, header)->is_fast && math != HT_MATH_STRICT)
        return HT_BF16_PAIRS;
    return suit_int16 && HT_KERNELS(ht_i16_engine, header)->is_fast && ht_allows_int16(math)
               ? HT_I16_PAIRS
               : HT_NO_FORMAT;
}

ht_weight_format ht_same_width_format(const ht_packed *header, const ht_tensor *w)
{
    ht_weight_format pairs =
        ht_pairs_for(header, w->dtype == HT_BF16 && ht_weights_suit_bf16(w), false);
    return pairs ? pairs : ht_format_of(w->dtype);
}

/* An odd number of cache lines keeps long rows off one cache set. Short rows stay dense. */
static ht_status pack_as_rows(const ht_call *call, ht_packed **made, const ht_packed *header,
                              const ht_weights *w)
{
    int last = w->tensor.rank - 1;
    int64_t bytes = ht_code_bytes(w->format, 1), rows = w->tensor.shape[last - 1],
            row_bytes = ht_code_bytes(w->format, w->tensor.shape[last]);
    int64_t lines = ht_ceil_div(row_bytes, HT_CACHE_LINE);
    int64_t pitch = lines < 16 ? row_bytes : (lines | 1) * HT_CACHE_LINE;
    ht_arena all = {0};
    ht_take(&all, matrices_in(&w->tensor) * rows, (size_t)pitch);
    char *codes;
    HT_TRY(allocate(call, made, &codes, header, sizeof *header, w, all.used));
    copy_elements(codes, pitch, &w->tensor, last - 1, last);
    ht_tensor *copy = &(*made)->weights.tensor;
    copy->data = codes;
    copy->strides[0] = all.used ? rows * pitch / bytes : 0;
    copy->strides[last - 1] = pitch / bytes;
    copy->strides[last] = 1;
    return HT_OK;
}

static ht_status pack_as_strips(ht_call *call, ht_packed **made, const ht_packed *header,
                                const ht_weights *w)
{
    ht_strip_packing packing;
    char *strips;
    HT_TRY(ht_reserve_strip_packing(call, &packing, &w->low_bit));
    HT_TRY(allocate(call, made, &strips, header, sizeof *header, w, packing.bytes));
    ht_pack_strips(call, &packing, &(*made)->weights.low_bit, strips);
    return HT_OK;
}

static void plan_panels(ht_packing *packing, const ht_call *call, const ht_tensor *w,
                        int64_t matrix, ht_weight_format format)
{
    ht_tensor one_tap = w->rank == 3 ? ht_select(*w, 0, matrix) : *w;
    ht_insert_axis(&one_tap, 1);
    ht_insert_axis(&one_tap, 1);
    ht_plan_packing(packing, call->target, &one_tap, 1, format, false);
}

/* Each matrix is packed by itself. */
static ht_status pack_as_panels(const ht_call *call, ht_packed **made, const ht_packed *header,
                                const ht_weights *w, ht_weight_format format)
{
    const ht_tensor *all = &w->tensor;
    ht_packing packing;
    plan_panels(&packing, call, all, 0, format);
    if (all->rank == 2)
        return ht_fill_packed(call, made, header, sizeof *header, &packing);
    ht_weights stack = packing.weights;
    stack.tensor = *all;
    stack.matrix_bytes = (int64_t)packing.bytes;
    ht_arena arena = {0};
    ht_take(&arena, all->shape[0], packing.bytes);
    char *panels;
    HT_TRY(allocate(call, made, &panels, header, sizeof *header, &stack, arena.used));
    for (int64_t matrix = all->shape[0] - 1; matrix >= 0; matrix--) {
        plan_panels(&packing, call, all, matrix, format);
        ht_run_packing(call, &packing, panels + matrix * stack.matrix_bytes);
    }
    (*made)->weights.panels = panels;
    (*made)->weights.tensor.data = NULL;
    return HT_OK;
}

/* Weights stay as rows where they are so few that GEMV swaps them with x, or where their format has
 * no panels. None become int16, as a row that is redone needs their own values. */
ht_status ht_pack_matrix(ht_call *call, ht_packed **made, const ht_packed *header,
                         const ht_weights *w)
{
    const ht_tensor *tensor = &w->tensor;
    if (w->format == HT_LOW_BIT_CODES)
        return pack_as_strips(call, made, header, w);
    if (tensor->shape[tensor->rank - 2] <= HT_MOST_SWAPPED_COLUMNS ||
        !ht_is_value_format(w->format) || matrices_in(tensor) == 0)
        return pack_as_rows(call, made, header, w);
    ht_packing packing;
    plan_panels(&packing, call, tensor, 0, ht_same_width_format(header, tensor));
    HT_TRY(ht_reserve(
        call, ht_workers_for(call, packing.tasks, (double)ht_element_count(&packing.source) / 4), 0,
        packing.worker_bytes));
    return pack_as_panels(call, made, header, w, packing.weights.format);
}

size_t ht_packed_bytes(const ht_packed *packed)
{
    return packed ? packed->bytes : 0;
}

void ht_packed_destroy(ht_packed *packed)
{
    if (packed)
        packed->allocator.release(packed->allocator.user, packed);
}
