#include "matmul/packed.h"

#include "core/axes.h"
#include "core/check.h"
#include "core/target.h"
#include "core/view.h"
#include "formats/operand.h"
#include "formats/strip_packing.h"
#include "matmul/tuning.h"

#include <string.h>

ht_status ht_check_packed(const ht_call *call, const ht_packed *w, int rank, ht_math math)
{
    static const char *const math_names[] = {"default", "strict", "fast", "int8"};
    const char *operation = call->operation;
    if (!w)
        return HT_FAIL(HT_BAD_VALUE, operation, "w is NULL");
    if (w->rank != rank)
        return HT_FAIL(HT_BAD_VALUE, operation, "w was packed for %s",
                       w->rank == 2 ? "linear" : "conv2d");
    if (w->target != call->target)
        return HT_FAIL(HT_BAD_VALUE, operation, "w was packed for %s but the context uses %s",
                       ht_target_name(w->target), ht_target_name(call->target));
    HT_TRY(ht_check_math(operation, math));
    bool are_both_fast = ht_allows_int16(w->options.math) && ht_allows_int16(math);
    if (w->options.math != HT_MATH_DEFAULT && w->options.math != math && !are_both_fast)
        return HT_FAIL(HT_BAD_VALUE, operation, "math is %s but w was packed for %s",
                       math_names[math], math_names[w->options.math]);
    return HT_OK;
}

/* Elements of any strides, which count bytes, to dense rows. */
static void copy_elements(char *to, int64_t pitch, const ht_matrix *from, int64_t bytes)
{
    bool is_dense = from->column_stride == bytes;
    int64_t pieces = is_dense ? 1 : from->columns,
            piece_bytes = is_dense ? from->columns * bytes : bytes;
    for (int64_t row = 0; from->columns > 0 && row < from->rows; row++)
        for (int64_t i = 0; i < pieces; i++)
            memcpy(to + row * pitch + i * bytes,
                   from->data + row * from->row_stride + i * from->column_stride,
                   (size_t)piece_bytes);
}

/* In the order that kernels read them: along N for panels, and otherwise along K. */
static void copy_scales(ht_weights *w, char *to)
{
    ht_tensor grid = ht_scales_view(&w->tensor);
    int outer = w->panel_width > 0, inner = !outer;
    ht_matrix from = ht_matrix_at(&grid, NULL, outer, inner);
    int64_t bytes = ht_element_bytes(grid.dtype);
    copy_elements(to, from.columns * bytes, &from, bytes);
    w->tensor.scales.data = to;
    w->tensor.scales.strides[outer] = grid.strides[outer] != 0 ? from.columns : 0;
    w->tensor.scales.strides[inner] = grid.strides[inner] != 0;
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

/* An odd number of cache lines keeps long rows off one cache set. Short rows stay dense. */
static ht_status pack_as_rows(const ht_call *call, ht_packed **made, const ht_packed *header,
                              const ht_weights *w)
{
    int64_t bytes = ht_code_bytes(w->format, 1),
            row_bytes = ht_code_bytes(w->format, w->tensor.shape[1]);
    int64_t lines = ht_ceil_div(row_bytes, HT_CACHE_LINE);
    int64_t pitch = lines < 16 ? row_bytes : (lines | 1) * HT_CACHE_LINE;
    ht_arena rows = {0};
    ht_take(&rows, w->tensor.shape[0], (size_t)pitch);
    char *codes;
    HT_TRY(allocate(call, made, &codes, header, sizeof *header, w, rows.used));
    ht_matrix from = ht_matrix_at(&w->tensor, NULL, 0, 1);
    from.columns = row_bytes / bytes;
    copy_elements(codes, pitch, &from, bytes);
    ht_tensor *copy = &(*made)->weights.tensor;
    copy->data = codes;
    copy->strides[0] = pitch / bytes;
    copy->strides[1] = 1;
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

/* Weights stay as rows where they are so few that GEMV swaps them with x, or where their format has
 * no panels. Those that int16 turns out not to hold are packed again, as they are. */
ht_status ht_pack_matrix(ht_call *call, ht_packed **made, const ht_packed *header,
                         const ht_weights *w)
{
    if (w->format == HT_LOW_BIT_CODES)
        return pack_as_strips(call, made, header, w);
    if (w->tensor.shape[0] <= HT_MOST_SWAPPED_COLUMNS || !ht_is_value_format(w->format))
        return pack_as_rows(call, made, header, w);
    ht_tensor one_tap = w->tensor;
    ht_insert_axis(&one_tap, 1);
    ht_insert_axis(&one_tap, 1);
    ht_weight_format pairs =
        ht_pairs_for(header, w->format == HT_BF16_CODES && ht_weights_suit_bf16(&w->tensor),
                     !ht_is_fp8(w->tensor.dtype));
    ht_packing packing;
    ht_plan_packing(&packing, call->target, &one_tap, 1, pairs ? pairs : w->format, false);
    HT_TRY(ht_reserve(call,
                      ht_workers_for(call, packing.tasks, (double)ht_element_count(&one_tap) / 4),
                      0, packing.worker_bytes));
    HT_TRY(ht_fill_packed(call, made, header, sizeof *header, &packing));
    if (*made)
        return HT_OK;
    ht_plan_packing(&packing, call->target, &one_tap, 1, w->format, false);
    return ht_fill_packed(call, made, header, sizeof *header, &packing);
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
