#include "conv/filter_survey.h"

#include "formats/operand.h"

#include <math.h>
#include <string.h>

enum {
    FILTER_AXIS = 0,
    CHANNEL_AXIS = 3,
    RUN = 64,  /* of weights along one of those axes, that are read at a time */
    GROUP = 4, /* of those, that loops take at once, which lets a compiler use vectors */
    KERNEL_TAPS = 9,
    FEWEST_TRAINED_SIZES = 6, /* a kernel that is the same upside down has at most 5 */
    SAMPLED_FILTERS = 16
};

typedef struct {
    int target;
    const ht_tensor *w;
    int64_t taps;
    float faint; /* negative until it is needed */
} surveyor;

typedef struct {
    int64_t filter, tap, channel;
} place;

/* Returns how many it read, which is RUN except at the end of the axis. Zeros fill the last
 * group. */
static int64_t read_run(const surveyor *s, float to[RUN], place first, int axis)
{
    int64_t width = s->w->shape[2];
    const int64_t index[] = {first.filter, first.tap / width, first.tap % width, first.channel};
    ht_matrix run;
    ht_place_matrix(&run, s->w, index, HT_NO_AXIS, axis);
    run.columns = ht_min(run.columns, RUN);
    memset(to + (run.columns - 1) / GROUP * GROUP, 0, GROUP * sizeof *to);
    HT_KERNELS(ht_matrix_kernels, s)->read(to, 0, &run);
    return run.columns;
}

static float largest(const float *values, int64_t count)
{
    float tops[GROUP] = {0}, top = 0;
    for (int64_t first = 0; first < count; first += GROUP)
        for (int i = 0; i < GROUP; i++)
            tops[i] = fabsf(values[first + i]) > tops[i] ? fabsf(values[first + i]) : tops[i];
    for (int i = 0; i < GROUP; i++)
        top = tops[i] > top ? tops[i] : top;
    return top;
}

/* Whether any weight is larger than `size`, from `at` to the end of the axis. */
static bool exceeds(const surveyor *s, place at, int axis, float size)
{
    for (int64_t *along = axis == FILTER_AXIS ? &at.filter : &at.channel;
         *along < s->w->shape[axis]; *along += RUN) {
        float values[RUN];
        if (largest(values, read_run(s, values, at, axis)) > size)
            return true;
    }
    return false;
}

static bool any_tap_exceeds(const surveyor *s, place at, int axis, float size)
{
    for (at.tap = 0; at.tap < s->taps; at.tap++)
        if (exceeds(s, at, axis, size))
            return true;
    return false;
}

/* Weight decay wears unused filters and channels down until rounding leaves a few specks of them,
 * which look like a design. They are told apart by being far smaller than a sample of the rest. */
static float faint_size(surveyor *s)
{
    if (s->faint >= 0)
        return s->faint;
    float top = 0, values[RUN];
    place at = {.tap = s->taps / 2};
    for (; at.filter < ht_min(s->w->shape[FILTER_AXIS], SAMPLED_FILTERS); at.filter++)
        top = fmaxf(top, largest(values, read_run(s, values, at, CHANNEL_AXIS)));
    return s->faint = 0x1p-12F * top;
}

/* A kernel is one filter's 3 x 3 weights for one channel. Designed ones have zeros or symmetries,
 * and so few different sizes; or they sum to zero, but for their rounding; or they are integers. */
static void judge_group(int *restrict looks_trained, const float *restrict kernels)
{
    float sizes[KERNEL_TAPS][GROUP], sum[GROUP] = {0}, total[GROUP] = {0};
    int different[GROUP] = {0}, has_fraction[GROUP] = {0};
    for (int tap = 0; tap < KERNEL_TAPS; tap++) {
        int is_new[GROUP];
        for (int i = 0; i < GROUP; i++) {
            float size = sizes[tap][i] = fabsf(kernels[tap * RUN + i]);
            is_new[i] = size != 0;
            has_fraction[i] |= size + 0x1p23F - 0x1p23F != size;
            sum[i] += kernels[tap * RUN + i];
            total[i] += size;
        }
        for (int earlier = 0; earlier < tap; earlier++)
            for (int i = 0; i < GROUP; i++)
                is_new[i] &= sizes[tap][i] != sizes[earlier][i];
        for (int i = 0; i < GROUP; i++)
            different[i] += is_new[i];
    }
    for (int i = 0; i < GROUP; i++)
        looks_trained[i] = (different[i] >= FEWEST_TRAINED_SIZES) & has_fraction[i] &
                           (fabsf(sum[i]) > 0x1p-7F * total[i]);
}

/* For a run of kernels along an axis. Returns how many there are. */
static int64_t judge_kernels(const surveyor *s, int looks_trained[RUN], place at, int axis)
{
    float kernels[KERNEL_TAPS * RUN];
    int64_t count = 0;
    for (at.tap = 0; at.tap < KERNEL_TAPS; at.tap++)
        count = read_run(s, kernels + at.tap * RUN, at, axis);
    for (int64_t first = 0; first < count; first += GROUP)
        judge_group(looks_trained + first, kernels + first);
    return count;
}

static bool is_designed_filter(surveyor *s, int64_t filter)
{
    place at = {.filter = filter};
    if (!any_tap_exceeds(s, at, CHANNEL_AXIS, faint_size(s)))
        return false;
    for (; at.channel < s->w->shape[CHANNEL_AXIS]; at.channel += RUN) {
        int looks_trained[RUN];
        for (int64_t i = 0, count = judge_kernels(s, looks_trained, at, CHANNEL_AXIS); i < count;
             i++)
            if (looks_trained[i])
                return false;
    }
    return true;
}

/* The first channel clears most filters. `*sample` becomes one that it cleared, if there is any. */
static bool has_designed_filter(surveyor *s, int64_t *sample)
{
    for (place at = {0}; at.filter < s->w->shape[FILTER_AXIS]; at.filter += RUN) {
        int looks_trained[RUN];
        for (int64_t i = 0, count = judge_kernels(s, looks_trained, at, FILTER_AXIS); i < count;
             i++) {
            if (looks_trained[i])
                *sample = at.filter + i;
            else if (is_designed_filter(s, at.filter + i))
                return true;
        }
    }
    return false;
}

/* For a weight that is zero in one filter. Returns whether a mask has made it so in all. */
static bool is_masked(surveyor *s, ht_filter_survey *survey, place at)
{
    if (ht_is_dead_channel(survey, at.channel) || exceeds(s, at, FILTER_AXIS, 0))
        return false;
    if (any_tap_exceeds(s, at, FILTER_AXIS, 0))
        return any_tap_exceeds(s, at, FILTER_AXIS, faint_size(s));
    survey->has_dead_channel = true;
    if (at.channel < HT_LISTED_CHANNELS)
        survey->dead_channels[at.channel / 64] |= UINT64_C(1) << at.channel % 64;
    return false;
}

/* Adds a run to the sums, and returns whether a mask has made any of it zero. */
static bool add_run(surveyor *s, ht_filter_survey *survey, double sums[GROUP], place at)
{
    float values[RUN];
    int64_t count = read_run(s, values, at, CHANNEL_AXIS);
    int zeros = 0;
    for (int64_t first = 0; first < count; first += GROUP)
        for (int i = 0; i < GROUP; i++) {
            sums[i] += values[first + i];
            zeros |= values[first + i] == 0;
        }
    for (int64_t i = 0; zeros && i < count; i++)
        if (values[i] == 0 && is_masked(s, survey, (place){0, at.tap, at.channel + i}))
            return true;
    return false;
}

/* One filter shows what all have in common: a mask, or a sum of exactly zero over all channels. */
static bool shares_a_design(surveyor *s, ht_filter_survey *survey, int64_t filter)
{
    double sums[GROUP] = {0}, sum = 0;
    for (place at = {.filter = filter}; at.tap < s->taps; at.tap++)
        for (at.channel = 0; at.channel < s->w->shape[CHANNEL_AXIS]; at.channel += RUN)
            if (add_run(s, survey, sums, at))
                return true;
    for (int i = 0; i < GROUP; i++)
        sum += sums[i];
    return sum == 0 && any_tap_exceeds(s, (place){.filter = filter}, CHANNEL_AXIS, 0);
}

ht_filter_survey ht_survey_filters(int target, const ht_tensor *w)
{
    ht_filter_survey survey = {0};
    if (ht_element_count(w) == 0 || w->shape[1] * w->shape[2] == 1)
        return survey;
    ht_tensor seen = *w; /* a broadcast axis can be longer than memory, and only repeats itself */
    for (int axis = 0; axis < 4; axis++)
        if (w->strides[axis] == 0 && (!w->scales.data || w->scales.strides[axis] == 0))
            seen.shape[axis] =
                ht_min(w->shape[axis], axis == CHANNEL_AXIS ? HT_LISTED_CHANNELS : 3);
    surveyor s = {target, &seen, seen.shape[1] * seen.shape[2], .faint = -1};
    int64_t sample = 0;
    bool is_3x3 = w->shape[1] == 3 && w->shape[2] == 3;
    survey.is_designed =
        (is_3x3 && has_designed_filter(&s, &sample)) || shares_a_design(&s, &survey, sample);
    return survey;
}
