#include "conv/packed_filters.h"

#include "conv/conv.h"
#include "conv/geometry.h"
#include "conv/winograd.h"
#include "core/view.h"

#include <string.h>

/* Unless they are to be compact, filters are widened to the words that an engine reads. */
static void plan_panels(ht_packing *packing, const ht_call *call, const ht_packed *header,
                        const ht_tensor *w, bool tries_int16)
{
    int64_t groups = header->options.geometry.groups;
    if (ht_depthwise_suits(call->target, w->shape, groups)) {
        ht_plan_depthwise_packing(packing, call->target, w);
        return;
    }
    ht_tensor matrix;
    bool keeps_scales = ht_filters_as_matrix(&matrix, w, false);
    if (header->options.compact && keeps_scales) {
        ht_plan_packing(packing, call->target, w, groups, ht_same_width_format(header, &matrix),
                        false);
        return;
    }
    ht_weight_format pairs = ht_pairs_for(header, keeps_scales && ht_weights_suit_bf16(&matrix),
                                          tries_int16 && !header->options.compact);
    ht_plan_packing(packing, call->target, w, groups, pairs ? pairs : HT_F32_CODES,
                    pairs != HT_BF16_PAIRS);
}

static bool may_take_winograd(const ht_pack_options *options, const ht_tensor *w)
{
    const ht_conv_geometry *geometry = &options->geometry;
    return geometry->stride[0] <= 1 && geometry->stride[1] <= 1 &&
           options->math != HT_MATH_STRICT && ht_winograd_suits(w->shape, geometry->groups);
}

ht_status ht_pack_filters(ht_call *call, ht_packed **made, const ht_packed *header,
                          const ht_tensor *w)
{
    HT_TRY(ht_check_geometry(call->operation, &header->options.geometry, w->shape, true));
    ht_filter_survey survey = ht_survey_filters(call->target, w);
    bool may_transform = !survey.is_designed && may_take_winograd(&header->options, w);
    bool transforms = may_transform && !header->options.compact;
    ht_arena own = {0};
    ht_take(&own, 1, sizeof(ht_packed_filters));
    size_t before_transform = own.used;
    ht_take(&own, 1, transforms ? ht_winograd_filter_bytes(call->target, w->shape) : 0);

    ht_packing packing;
    plan_panels(&packing, call, header, w, ht_allows_i16(&survey));
    HT_TRY(
        ht_reserve(call, ht_workers_for(call, packing.tasks, (double)ht_element_count(w) / 4), 0,
                   ht_larger(packing.worker_bytes, ht_winograd_filter_worker_bytes(call->target))));
    HT_TRY(ht_fill_packed(call, made, header, own.used, &packing));
    if (!*made) {
        plan_panels(&packing, call, header, w, false);
        HT_TRY(ht_fill_packed(call, made, header, own.used, &packing));
    }
    ht_packed_filters *filters = (ht_packed_filters *)*made;
    float *transform = (float *)((char *)filters + before_transform);
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only int16 can leave it NULL
    filters->survey = survey;
    memcpy(filters->shape, w->shape, sizeof filters->shape);
    ht_plain_filters plain = {w->shape, .tensor = w};
    filters->winograd =
        transforms && ht_transform_filters(call, transform, &plain) ? transform : NULL;
    filters->suits_winograd =
        transforms ? filters->winograd != NULL
                   : may_transform && ht_has_whole_taps(&filters->packed.weights, w->shape[3]);
    return HT_OK;
}
