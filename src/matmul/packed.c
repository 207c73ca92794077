#include "matmul/packed.h"

#include "conv/depthwise.h"
#include "conv/geometry.h"
#include "conv/winograd.h"
#include "core/check.h"
#include "core/target.h"
#include "core/view.h"
#include "formats/operand.h"

#include <string.h>

ht_pack_options ht_pack_defaults(void)
{
    return (ht_pack_options){.size = sizeof(ht_pack_options),
                             .geometry = {.stride = {HT_ANY, HT_ANY},
                                          .dilation = {HT_ANY, HT_ANY},
                                          .padding = {{HT_ANY, HT_ANY}, {HT_ANY, HT_ANY}},
                                          .groups = 1}};
}

ht_status ht_check_packed(const ht_call *call, const ht_packed *w, int rank, ht_math math)
{
    static const char *const math_names[] = {"default", "strict", "fast"};
    const char *operation = call->operation;
    if (!w)
        return HT_FAIL(HT_BAD_VALUE, operation, "w is NULL");
    if (w->rank != rank)
        return HT_FAIL(HT_BAD_VALUE, operation, "w was packed for %s",
                       w->rank == 2 ? "linear" : "conv2d");
    if (w->target != call->target)
        return HT_FAIL(HT_BAD_VALUE, operation, "w was packed for %s but the context uses %s",
                       ht_target_name(w->target), ht_target_name(call->target));
    HT_TRY(ht_check_choice(operation, "math", (int)math, HT_MATH_FAST));
    if (w->options.math != HT_MATH_DEFAULT && w->options.math != math)
        return HT_FAIL(HT_BAD_VALUE, operation, "math is %s but w was packed for %s",
                       math_names[math], math_names[w->options.math]);
    return HT_OK;
}

/* Linear weights keep their width. Filters are few, and take the form that the tile reads. */
static void plan_panels(ht_packing *packing, const ht_packed *packed, const ht_tensor *w,
                        bool tries_i16)
{
    const ht_product_kernels *kernels = HT_KERNELS(ht_product_kernels, packed);
    if (packed->rank == 4 &&
        ht_depthwise_suits(packed->target, w->shape, packed->options.geometry.groups)) {
        ht_plan_depthwise_packing(packing, packed->target, w);
        return;
    }
    bool is_linear = packed->rank == 2;
    ht_math math = packed->options.math;
    ht_tensor matrix;
    bool pairs = kernels->has_bf16_pairs && math != HT_MATH_STRICT &&
                 (is_linear ? w->dtype == HT_BF16 : ht_is_exact_in_bf16(w->dtype)) &&
                 ht_filters_as_matrix(&matrix, w, false) && ht_scales_suit_pairs(&matrix);
    bool i16 = tries_i16 && kernels->has_i16_pairs && math == HT_MATH_FAST &&
               !(is_linear && ht_is_fp8(w->dtype));
    ht_words kind = i16 ? HT_I16_PAIRS : HT_F32_WORDS;
    ht_plan_packing(packing, packed->target, w, packed->options.geometry.groups,
                    pairs ? HT_BF16_PAIRS : kind, is_linear ? w->dtype : HT_F32,
                    !is_linear && !pairs);
}

/* Those of a panel come to lie side by side. */
static void copy_scales(ht_tensor *w, char *to)
{
    ht_tensor grid = ht_scales_view(w);
    int64_t bytes = ht_element_bytes(grid.dtype);
    for (int64_t row = 0; grid.shape[1] > 0 && row < grid.shape[0]; row++)
        for (int64_t column = 0; column < grid.shape[1]; column++)
            memcpy(to + (column * grid.shape[0] + row) * bytes,
                   (char *)grid.data + (row * grid.strides[0] + column * grid.strides[1]) * bytes,
                   (size_t)bytes);
    w->scales.data = to;
    w->scales.strides[0] = grid.strides[0] != 0;
    w->scales.strides[1] = grid.strides[1] != 0 ? grid.shape[0] : 0;
}

typedef struct {
    ht_packed *packed;
    char *panels, *scales;
    float *winograd;
    size_t bytes;
} allocation;

static bool may_take_winograd(const ht_packed *packed)
{
    const ht_conv_geometry *geometry = &packed->options.geometry;
    for (int axis = 0; axis < 2; axis++)
        if (geometry->stride[axis] > 1)
            return false;
    return packed->options.math != HT_MATH_STRICT && !packed->survey.is_designed &&
           ht_winograd_suits(packed->shape, geometry->groups);
}

static allocation lay_out(const ht_packed *header, const ht_packing *packing, char *base)
{
    const ht_tensor *w = &packing->weights.tensor;
    ht_arena arena = {.base = base};
    allocation parts = {.packed = ht_take(&arena, 1, sizeof(ht_packed))};
    parts.panels = ht_take(&arena, 1, packing->bytes);
    if (w->scales.data && packing->weights.kind != HT_I16_PAIRS) {
        ht_tensor grid = ht_scales_view(w);
        parts.scales =
            ht_take(&arena, ht_element_count(&grid), (size_t)ht_element_bytes(grid.dtype));
    }
    if (may_take_winograd(header))
        parts.winograd =
            ht_take(&arena, 1, ht_winograd_filter_bytes(header->target, header->shape));
    parts.bytes = arena.used;
    return parts;
}

/* For panels of f32 words or bf16 pairs. */
static bool holds_finite_words(const ht_packing *packing)
{
    const ht_weights *w = &packing->weights;
    const uint32_t *words = (const uint32_t *)w->panels, exponent = 0x7F800000;
    bool finite = true, pairs = w->kind == HT_BF16_PAIRS;
    for (int64_t i = 0; i < packing->panels * w->panel_bytes / 4; i++)
        finite &= (~words[i] & exponent) && (!pairs || (~words[i] << 16 & exponent));
    return finite;
}

/* Leaves `*made` NULL if int16 was tried and cannot hold the values. */
static ht_status fill(ht_call *call, ht_packed **made, const ht_packed *header, const ht_tensor *w,
                      ht_packing *packing)
{
    const ht_allocator *allocator = &header->allocator;
    size_t bytes = lay_out(header, packing, NULL).bytes;
    char *memory =
        bytes <= SIZE_MAX / 4 ? allocator->allocate(allocator->user, bytes, HT_CACHE_LINE) : NULL;
    if (!memory)
        return HT_FAIL(HT_NO_RESOURCES, call->operation, "no memory for %zu bytes of weights",
                       bytes);
    allocation parts = lay_out(header, packing, memory);
    if (!ht_run_packing(call, packing, parts.panels)) {
        allocator->release(allocator->user, memory);
        return HT_OK;
    }
    *made = parts.packed;
    **made = *header;
    (*made)->bytes = bytes;
    (*made)->weights = packing->weights;
    (*made)->weights.are_finite = header->shape[1] > 1 && packing->weights.kind != HT_I16_PAIRS &&
                                  holds_finite_words(packing);
    if (parts.winograd && ht_transform_filters(call, parts.winograd, w))
        (*made)->winograd = parts.winograd;
    if (parts.scales)
        copy_scales(&(*made)->weights.tensor, parts.scales);
    return HT_OK;
}

static ht_status check_weights(const char *operation, ht_tensor *filters, const ht_tensor *w,
                               const ht_pack_options *options)
{
    HT_TRY(ht_check_choice(operation, "math", (int)options->math, HT_MATH_FAST));
    HT_TRY(ht_check_tensor(operation, "w", w, HT_VALUE_TYPES));
    if (w->rank != 2 && w->rank != 4)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w has shape %s but must be [N, K] or [O, KH, KW, C / groups]",
                       ht_shape_text(w->rank, w->shape).text);
    ht_conv_geometry none = ht_pack_defaults().geometry;
    if (w->rank == 2 && memcmp(&options->geometry, &none, sizeof none) != 0)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w is [N, K], for linear, which has no stride, dilation, padding or groups");
    *filters = *w;
    while (filters->rank < 4)
        ht_insert_axis(filters, 1);
    return ht_check_geometry(operation, &options->geometry, filters->shape, true);
}

static ht_status pack(ht_call *call, ht_packed **packed, const ht_tensor *w,
                      const ht_pack_options *given)
{
    ht_packed header = {.allocator = ht_call_allocator(call),
                        .target = call->target,
                        .options = ht_pack_defaults()};
    HT_TRY(ht_read_options(call->operation, &header.options, given));
    if (!packed)
        return HT_FAIL(HT_BAD_VALUE, call->operation, "packed is NULL");
    ht_tensor filters;
    HT_TRY(check_weights(call->operation, &filters, w, &header.options));
    header.rank = w->rank;
    memcpy(header.shape, filters.shape, sizeof header.shape);
    header.survey = ht_survey_filters(call->target, &filters);

    ht_packing packing;
    plan_panels(&packing, &header, &filters, ht_allows_i16(&header.survey));
    HT_TRY(
        ht_reserve(call, ht_workers_for(call, packing.tasks, (double)ht_element_count(w) / 4), 0,
                   ht_larger(packing.worker_bytes, ht_winograd_filter_worker_bytes(call->target))));
    ht_packed *made = NULL;
    HT_TRY(fill(call, &made, &header, &filters, &packing));
    if (!made) {
        plan_panels(&packing, &header, &filters, false);
        HT_TRY(fill(call, &made, &header, &filters, &packing));
    }
    *packed = made;
    return HT_OK;
}

ht_status ht_pack(ht_context *context, ht_packed **packed, const ht_tensor *w,
                  const ht_pack_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, pack(&call, packed, w, options));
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
