#include "ops/line_outlet.h"
#include "ops/planes.h"

enum {
    MOST_REACH = 64, /* of a filter, and of a stride */
    MOST_COLUMNS = 768,
    FEWEST_PIXELS = 192, /* of a band */
    MOST_PIXELS = 768,
    LINES_PER_HALO = 4,
    MOST_LINES_FOR_HALO = 24,
    NEAR_BYTES = 24 << 10, /* of planes that are to stay in the first cache */
    FAR_BYTES = 128 << 10, /* or in the second */
    SET_FILTERS = 96,
    FEWEST_RESULTS = 24, /* of an image */
    LIGHT_STEPS = 24,    /* for each word, which leave no time to wait for the second cache */
    TASKS_PER_WORKER = 4,
    SHARED_PLANE_WORDS = 1500, /* take as long to stage as two cores lose over a plane */
    LINE_WORDS = HT_CACHE_LINE / 4
};

/* An odd number of cache lines, so that neighbours fall in different sets. */
static int64_t odd_lines(int64_t words)
{
    return ht_round_up(words, LINE_WORDS) | LINE_WORDS;
}

static bool is_possible(const ht_convolution *conv)
{
    const ht_layer *layer = &conv->layer;
    const ht_weights *w = conv->packed ? &conv->packed->weights : NULL;
    if (w && (w->kind == HT_I16_PAIRS || w->tensor.scales.data))
        return false;
    return layer->down.outputs * layer->across.outputs >= FEWEST_RESULTS && layer->channels > 0 &&
           layer->down.size > 0 && layer->across.size > 0 &&
           ht_max(ht_pixels_under(&layer->down, 2), ht_pixels_under(&layer->across, 2)) <=
               MOST_REACH;
}

static ht_plane_axis phases_of(const ht_conv_axis *axis)
{
    ht_plane_axis planes = {.phases = 1};
    while (planes.phases < axis->taps && planes.phases * axis->dilation % axis->stride != 0)
        planes.phases++;
    planes.hop = planes.phases * axis->dilation / axis->stride;
    planes.halo = ht_phase_length(axis, &planes, 0, 0);
    return planes;
}

/* The padding after a whole line may be that before the next. */
static int64_t least_pitch(const ht_conv_axis *axis, const ht_plane_axis *planes)
{
    if (planes->size < axis->outputs)
        return planes->size + planes->halo;
    int64_t pitch = axis->outputs;
    for (int64_t phase = 0; phase < planes->phases; phase++) {
        int64_t length = ht_phase_length(axis, planes, phase, axis->outputs);
        ht_range inside =
            ht_places_within(axis, phase * axis->dilation - axis->before, axis->stride, length);
        pitch = ht_max(pitch, ht_max(inside.end, length - inside.first));
    }
    return pitch;
}

static bool has_bf16_filters(const ht_convolution *conv)
{
    return conv->packed ? conv->packed->weights.are_bf16_values
                        : ht_is_exact_in_bf16(conv->w->dtype) && !conv->w->scales.data;
}

static void plan_forms(ht_plane_plan *plan)
{
    const ht_convolution *conv = plan->conv;
    const ht_layer *layer = &conv->layer;
    const ht_tensor *x = layer->x;
    plan->reads_lines = x->strides[2] == 1 && layer->across.stride <= 2;
    plan->writes_lines = ht_can_write_lines(&conv->result, layer);
    plan->are_pairs = HT_KERNELS(ht_product_kernels, plan)->has_bf16_pairs &&
                      conv->math != HT_MATH_STRICT && ht_is_exact_in_bf16(x->dtype) &&
                      !x->scales.data && has_bf16_filters(conv) && layer->channels > 1;
    plan->group_words = (layer->channels + plan->are_pairs) >> plan->are_pairs;
    plan->decodes =
        x->scales.data || ht_is_fp8(x->dtype) || (!plan->reads_lines && x->strides[3] != 1);
    int64_t filters = layer->groups * layer->filters;
    plan->w_pitch = filters <= 3 * LINE_WORDS ? filters : odd_lines(filters);
}

static void plan_columns(ht_plane_plan *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    plan->down = phases_of(&layer->down);
    plan->across = phases_of(&layer->across);
    plan->across.size =
        ht_min(ht_round_up(ht_even_share(layer->across.outputs, MOST_COLUMNS), LINE_WORDS),
               layer->across.outputs);
    plan->across.tasks = ht_ceil_div(layer->across.outputs, plan->across.size);
    plan->pitch = least_pitch(&layer->across, &plan->across);
}

/* Enough that few are staged twice, and else so few that their planes stay in the first cache. */
static int64_t band_lines(const ht_plane_plan *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    int64_t planes = ht_clamp(layer->groups * plan->group_words, 1, 2 * LINE_WORDS) *
                     plan->down.phases * plan->across.phases;
    int64_t pixels = ht_clamp(NEAR_BYTES / (4 * planes), FEWEST_PIXELS, MOST_PIXELS);
    if (plan->reads_lines || plan->writes_lines) /* memory is quicker in long runs */
        pixels = MOST_PIXELS;
    if (plan->writes_lines && layer->filters > SET_FILTERS / 2) /* for all the channels to stay */
        pixels =
            ht_clamp(FAR_BYTES / 4 / (plan->group_words * plan->down.phases * plan->across.phases) -
                         (plan->down.halo + 2) * plan->pitch,
                     FEWEST_PIXELS, MOST_PIXELS);
    return ht_max(ht_ceil_div(pixels, plan->pitch),
                  ht_min(LINES_PER_HALO * plan->down.halo, MOST_LINES_FOR_HALO));
}

/* For bands of at most so many lines. */
static void set_lines(ht_plane_plan *plan, int64_t most)
{
    int64_t outputs = plan->conv->layer.down.outputs;
    int64_t lines = plan->down.size = ht_even_share(outputs, most);
    plan->down.tasks = ht_ceil_div(outputs, lines);
    plan->phase_stride = ht_round_up((plan->down.size + plan->down.halo) * plan->pitch +
                                         plan->across.halo + LINE_WORDS,
                                     LINE_WORDS);
    plan->plane_stride = odd_lines(plan->phase_stride * plan->down.phases * plan->across.phases);
    plan->sums_stride = odd_lines(lines * plan->pitch + HT_PLANE_TILE_PIXELS);
}

/* Whole pixels are transposed a vector of words at a time. */
static void plan_staging(ht_plane_plan *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    int64_t unit = plan->reads_lines ? 1 : LINE_WORDS;
    int64_t bytes = layer->filters * layer->down.taps * layer->across.taps <= LIGHT_STEPS
                        ? NEAR_BYTES
                        : FAR_BYTES;
    int64_t words = ht_max(bytes / (4 * plan->plane_stride) / unit, 1) * unit;
    bool may_join = !plan->are_pairs || layer->channels % 2 == 0;
    plan->staged_groups =
        may_join ? ht_even_share(layer->groups, ht_max(words / plan->group_words, 1)) : 1;
    words = ht_round_up(ht_even_share(plan->group_words, words), unit);
    plan->staged_channels = ht_min(words << plan->are_pairs, layer->channels);
}

static void plan_sets(ht_plane_plan *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    bool stays = plan->staged_channels == layer->channels;
    int64_t most = plan->writes_lines && stays ? HT_PLANE_TILE_FILTERS : SET_FILTERS;
    plan->set_filters = ht_min(
        ht_round_up(ht_even_share(layer->filters, most), HT_PLANE_TILE_FILTERS), layer->filters);
    plan->parts = ht_ceil_div(layer->filters, plan->set_filters);
    plan->staged_groups = ht_min(plan->staged_groups, ht_max(SET_FILTERS / layer->filters, 1));
    plan->set_groups = plan->staged_groups;
    if (!plan->writes_lines) /* enough filters to fill a transposition */
        plan->set_groups =
            ht_round_up(ht_even_share(layer->groups, ht_max(SET_FILTERS / 2 / layer->filters, 1)),
                        plan->staged_groups);
    if (plan->parts > 1)
        plan->set_groups = plan->staged_groups = 1;
    plan->set_groups = ht_min(plan->set_groups, layer->groups);
    plan->sets = ht_ceil_div(layer->groups, plan->set_groups) * plan->parts;
}

/* Cores that write parts of one plane fetch each other's lines. But each must then stage all of x.
 */
static bool gains_from_sharing_filters(const ht_plane_plan *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    if (!plan->writes_lines || layer->groups > 1 || layer->images % plan->workers == 0 ||
        (plan->parts % plan->workers != 0 && plan->parts < 3 * plan->workers))
        return false;
    double words = (double)(layer->images * layer->down.outputs * layer->across.outputs) *
                   (double)(plan->down.phases * plan->across.phases * plan->group_words);
    return words < SHARED_PLANE_WORDS * (double)layer->filters;
}

/* Nothing here changes the order of a sum. */
static void plan_tasks(const ht_call *call, ht_plane_plan *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    double nanoseconds = ht_plane_cycles(plan, layer->images) / HT_CYCLES_PER_NANOSECOND;
    int64_t strips = layer->images * plan->across.tasks;
    plan->workers = ht_workers_for(call, strips * plan->sets * layer->down.outputs, nanoseconds);
    plan->shares_filters = gains_from_sharing_filters(plan);
    if (plan->shares_filters) {
        plan->task_sets = ht_ceil_div(plan->sets, plan->workers);
        return;
    }
    int64_t wanted = plan->workers > 1 ? plan->workers * TASKS_PER_WORKER : 1;
    int64_t splits = ht_ceil_div(plan->sets, plan->parts);
    if (strips * plan->down.tasks * splits < wanted)
        set_lines(plan,
                  ht_ceil_div(layer->down.outputs, ht_round_up(plan->down.tasks, plan->workers)));
    int64_t bands = strips * plan->down.tasks;
    if (bands < wanted && bands % plan->workers != 0)
        splits = ht_round_up(ht_min(splits, wanted), plan->workers);
    else
        splits = ht_min(splits, ht_ceil_div(2 * wanted, bands));
    plan->task_sets = ht_ceil_div(plan->sets, splits);
}

bool ht_plan_planes(const ht_call *call, ht_plane_plan *plan, const ht_convolution *conv)
{
    if (!is_possible(conv))
        return false;
    *plan = (ht_plane_plan){.conv = conv, .target = call->target};
    plan_forms(plan);
    plan_columns(plan);
    if (!ht_planes_pay(plan))
        return false;
    set_lines(plan, band_lines(plan));
    plan_staging(plan);
    plan_sets(plan);
    plan_tasks(call, plan);
    return true;
}
