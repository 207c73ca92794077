/* Whether planes beat the routes that give each filter a lane. The costs are cycles on Zen 5,
 * fitted to the times of random layers. */
#include "ops/depthwise.h"
#include "ops/planes.h"

enum {
    START_CYCLES = 1000,
    FEWEST_FOLDED_WORDS = 8,
    WINOGRAD_CHANNELS = 16 /* from which it gains more than planes can, if it has the filters */
};

/* As doubles, whose products cannot overflow. */
typedef struct {
    double lanes, images, results, pixels, taps, groups, channels, filters, words, phases;
} sizes;

static sizes sizes_of(const ht_plane_plan *plan, int64_t images)
{
    const ht_layer *layer = &plan->conv->layer;
    return (sizes){(double)ht_lanes(plan->target),
                   (double)images,
                   (double)(images * layer->down.outputs * layer->across.outputs),
                   (double)(images * layer->down.size * layer->across.size),
                   (double)(layer->down.taps * layer->across.taps),
                   (double)layer->groups,
                   (double)layer->channels,
                   (double)layer->filters,
                   (double)plan->group_words,
                   (double)(plan->down.phases * plan->across.phases)};
}

/* How many pieces a count needs. */
static double pieces(double count, double size)
{
    return (double)(int64_t)((count + size - 1) / size);
}

double ht_plane_cycles(const ht_plane_plan *plan, int64_t images)
{
    const ht_layer *layer = &plan->conv->layer;
    sizes n = sizes_of(plan, images);
    double lines = (double)layer->down.outputs;
    double spanned = lines * (double)plan->pitch * (double)plan->across.tasks;
    double tiled = n.images * 2 * pieces(spanned, 2 * n.lanes);
    double vectors = n.images * lines * pieces((double)layer->across.outputs, n.lanes);
    double cycles =
        0.66 * tiled * n.groups * (double)ht_max(layer->filters, 3) * (n.taps * n.words + 4);

    double squares = plan->are_pairs && layer->channels % 2 ? n.groups * pieces(n.words, n.lanes)
                                                            : pieces(n.groups * n.words, n.lanes);
    cycles += vectors * n.phases *
              (plan->reads_lines ? 5.5 * n.groups * n.words : 5.2 * n.lanes * squares);
    cycles +=
        n.images * n.groups * (80 + (plan->reads_lines && plan->decodes ? 140 * n.channels : 0));
    if (plan->decodes && !plan->reads_lines)
        cycles += n.pixels * n.groups * n.words / n.lanes * (layer->x->strides[3] == 1 ? 1.5 : 6.3);
    cycles += 3 * vectors * n.groups * n.filters;
    double per_weight = plan->conv->packed ? 0 : 1.5;
    return cycles + n.groups * n.taps * n.channels *
                        (14 * pieces(n.filters, n.lanes) + per_weight * n.filters);
}

static double depthwise_cycles(const ht_plane_plan *plan, sizes n)
{
    const ht_layer *layer = &plan->conv->layer;
    int64_t words = layer->channels % 2 ? layer->channels : plan->group_words;
    int64_t lanes = (int64_t)n.lanes, vectors = ht_ceil_div(layer->groups * layer->filters, lanes);
    double cycles = 0;
    if (ht_groups_need_planes(layer, words, lanes))
        cycles = 9.5 * n.phases * n.groups;
    else
        vectors = ht_max(vectors, ht_ceil_div(layer->groups, lanes / words));
    /* Only full vectors go two at a time. */
    bool are_full = vectors > 1 && vectors * lanes == layer->groups * layer->filters;
    double unslid = (double)(layer->down.taps * ht_unslid_taps(&layer->across));
    double per_tap = layer->across.stride > 1 ? 1.15 : are_full ? 0.6 : 0.9;
    cycles +=
        (double)vectors * ((per_tap * (n.taps - unslid) + 1.15 * unslid) * (double)words + 4.5);
    return n.results * cycles +
           (plan->conv->packed ? 0 : 6 * n.groups * n.filters * n.taps * n.channels);
}

static double direct_cycles(const ht_plane_plan *plan, sizes n)
{
    const ht_layer *layer = &plan->conv->layer;
    double vectors = layer->across.taps * plan->group_words >= FEWEST_FOLDED_WORDS
                         ? pieces(n.filters, 4) * 4 / n.lanes
                         : pieces(n.filters, n.lanes);
    double runs =
        layer->groups == 1 && layer->across.dilation == 1 ? (double)layer->down.taps : n.taps;
    double cycles = 0.64 * vectors * n.taps * n.words + 6.5 + 1.4 * runs;
    ht_dtype word_type = plan->are_pairs ? HT_BF16 : HT_F32;
    if (layer->groups > 1 && layer->x->strides[3] == 1 && layer->x->dtype != word_type)
        cycles += 4.2 * n.phases * pieces(n.words, n.lanes); /* each group is converted apart */
    if (plan->are_pairs && layer->channels % 2)
        cycles += 0.8 * n.taps * pieces(n.words, n.lanes);
    return n.groups *
           (n.results * cycles + (plan->conv->packed ? 0 : 0.6 * n.filters * n.taps * n.channels));
}

static bool suits_winograd(const ht_convolution *conv, int64_t lanes)
{
    const ht_layer *layer = &conv->layer;
    return layer->down.taps == 3 && layer->across.taps == 3 && layer->down.stride == 1 &&
           layer->groups == 1 && layer->channels >= WINOGRAD_CHANNELS &&
           layer->filters >= lanes * 3 / 4 && conv->math != HT_MATH_STRICT &&
           conv->result.out.dtype != HT_F32;
}

bool ht_planes_pay(const ht_plane_plan *plan)
{
    const ht_convolution *conv = plan->conv;
    bool transposes_twice = !plan->reads_lines && conv->x.strides[2] == 1 && conv->x.shape[2] > 1;
    if (transposes_twice || suits_winograd(conv, ht_lanes(plan->target)))
        return false;
    /* Strict math gives an image the same bits in any batch. */
    int64_t images = conv->math == HT_MATH_STRICT ? 1 : conv->layer.images;
    sizes n = sizes_of(plan, images);
    bool is_depthwise = ht_depthwise_suits(plan->target, ht_filter_shape(conv), conv->layer.groups);
    double cycles = is_depthwise ? depthwise_cycles(plan, n) : direct_cycles(plan, n);
    double channels = n.groups * n.channels;
    cycles +=
        n.pixels * (conv->x.strides[3] != 1 ? 6.3 * pieces(channels, n.lanes) : channels / n.lanes);
    if (plan->writes_lines)
        cycles += 8.5 * n.results * pieces(n.groups * n.filters, n.lanes);
    return 1.05 * ht_plane_cycles(plan, images) + START_CYCLES < cycles;
}
