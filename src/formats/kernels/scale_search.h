/* Chooses the scale of a group of weights: it tries a few, and keeps that with the least squared
 * error. Each lane has its own group and nothing is fused, so every target chooses the same. */
#pragma once

#include "formats/kernels/round_up.h"

enum {
    SHORT_GROUP = 32
};

typedef struct {
    const f32v *weights;
    int64_t count;
    f32v low, high; /* the least and the greatest of the weights and zero */
} weight_group;

/* The values that a group's codes can have: multiples of `scale`. Those of integers are from
 * `least` to `most`, and E2M1 has its own. */
typedef struct {
    f32v scale, least, most;
} grid;

INLINE weight_group survey_group(const f32v *weights, int64_t count)
{
    weight_group group = {weights, count, {0}, {0}};
    for (int64_t i = 0; i < count; i++) {
        group.low = min(group.low, weights[i]);
        group.high = max(group.high, weights[i]);
    }
    return group;
}

/* To the nearest multiple of `step`, a power of two, and to the even one at a tie. */
INLINE f32v round_to_step(f32v x, f32v step)
{
    f32v shift = step * 0x1.8p23F;
    return x + shift - shift;
}

/* Of the grid's multiples. For E2M1, `x` is a magnitude. */
INLINE f32v nearest_multiple(f32v x, const grid *on, bool is_e2m1)
{
    if (!is_e2m1)
        return round_to_step(max(min(x, on->most), on->least), splat(1));
    x = min(x, splat(6));
    return round_to_step(x, max((f32v)((i32v)x & INFINITY_BITS), splat(1)) * 0.5F);
}

typedef struct {
    const weight_group *group;
    f32v unit;   /* of the errors, whose squares could otherwise leave f32's range */
    grid best;   /* so far */
    f32v error;  /* its squared error */
    f32v fitted; /* the scale that suits its codes best, by least squares */
} search;

INLINE search start_search(const weight_group *group, grid first)
{
    return (search){group, first.scale, first, splat(INFINITY), first.scale};
}

/* Sums over weights, in units of the scale. */
typedef struct {
    f32v squares, moments, sizes; /* of miss * miss, miss * multiple and multiple * multiple */
} misses;

INLINE void add_miss(misses *sums, f32v x, float times, const grid *on, bool is_e2m1)
{
    x = is_e2m1 ? absolute(x) : x;
    f32v multiple = nearest_multiple(x, on, is_e2m1), miss = x - multiple;
    sums->squares += miss * miss * times;
    sums->moments += miss * multiple * times;
    sums->sizes += multiple * multiple * times;
}

INLINE void try_grid(search *s, grid tried, bool is_e2m1)
{
    const weight_group *group = s->group;
    f32v inverse = 1 / tried.scale;
    misses sums = {.sizes = splat(FLT_MIN)};
    for (int64_t i = 0; i < group->count; i++)
        add_miss(&sums, group->weights[i] * inverse, 1, &tried, is_e2m1);
    /* A model leans on its largest weights, and a long group's many others would have them clipped.
     * So they count as much as they would in a short group. */
    if (group->count > SHORT_GROUP) {
        float extra = (float)(group->count - SHORT_GROUP) / SHORT_GROUP;
        add_miss(&sums, group->low * inverse, extra, &tried, is_e2m1);
        add_miss(&sums, group->high * inverse, extra, &tried, is_e2m1);
    }
    f32v ratio = tried.scale / s->unit, error = sums.squares * ratio * ratio;
    lanemask wins = less(error, s->error);
    s->error = blend(wins, error, s->error);
    s->best =
        (grid){blend(wins, tried.scale, s->best.scale), blend(wins, tried.least, s->best.least),
               blend(wins, tried.most, s->best.most)};
    s->fitted = blend(wins, tried.scale * (1 + sums.moments / sums.sizes), s->fitted);
}

INLINE f32v stored_scale(f32v wanted, ht_dtype dtype)
{
    return round_scale_up(max(wanted, splat(FLT_MIN)), dtype, false);
}

typedef struct {
    float top; /* the codes run from 0 to this */
    bool has_zero_points;
    ht_dtype scale_type;
} integer_rule;

/* The farthest weights lie `overshoot` steps past the grid's ends. Without zero points the grid has
 * one more step on one side than on the other, and that goes to the side that needs it. */
INLINE grid integer_grid(const weight_group *group, integer_rule rule, float overshoot)
{
    float half = (rule.top + 1) / 2;
    f32v scale, least;
    if (rule.has_zero_points) {
        scale =
            stored_scale((group->high - group->low) / (rule.top + 2 * overshoot), rule.scale_type);
        least = round_to_step(((group->high + group->low) / scale - rule.top) * 0.5F, splat(1));
        least = max(min(least, splat(0)), splat(-rule.top));
    } else {
        scale = stored_scale(max(group->high, -group->low) / (half + overshoot), rule.scale_type);
        least = blend(less(-group->low, group->high), splat(1 - half), splat(-half));
    }
    return (grid){scale, least, least + rule.top};
}

INLINE grid search_integers(const weight_group *group, integer_rule rule)
{
    static const float overshoots[] = {0, -1, -0.75F, -0.5F, -0.25F, 0.25F, 0.5F, 1, 1.5F};
    search s = start_search(group, integer_grid(group, rule, 0));
    for (size_t i = 0; i < sizeof overshoots / sizeof overshoots[0]; i++)
        try_grid(&s, integer_grid(group, rule, overshoots[i]), false);
    /* Lowered by part of a step of its type, so that rounding up does not pass an exact scale. */
    float lowered = 1 - power_of_two(-2 - ht_formats[rule.scale_type].mantissa_bits);
    grid refitted = s.best;
    refitted.scale = stored_scale(s.fitted * lowered, rule.scale_type);
    try_grid(&s, refitted, false);
    return s.best;
}

/* These scales are coarse, so each is tried, from one that clips the largest weight to one that
 * puts it near 3. Beyond that, a scale's half has all the values that it would use. The result is
 * without `tensor_scale`. */
INLINE f32v search_e2m1(const weight_group *group, ht_dtype scale_type, f32v tensor_scale)
{
    bool is_power = scale_type == HT_E8M0;
    f32v peak = max(group->high, -group->low) / tensor_scale;
    f32v scale = stored_scale(peak / (is_power ? 12 : 7.5F), scale_type);
    search s = start_search(group, (grid){.scale = scale * tensor_scale});
    for (int left = is_power ? 2 : 11; left > 0; left--) {
        try_grid(&s, (grid){.scale = scale * tensor_scale}, true);
        scale = stored_scale(scale * 1.01F, scale_type);
    }
    return s.best.scale / tensor_scale;
}
