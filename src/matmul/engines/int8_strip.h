/* Part of int8.c: decodes one part of a panel. While a run's codes are in registers it multiplies
 * them by the first slice, which may be all that a single row has. */
#pragma once

#include "matmul/engines/int8_group.h"

#include "formats/low_bit/run.h"

enum {
    TOGETHER = 2 /* strips, which share each word of x */
};

/* The next panel, to prefetch a run at a time. */
typedef struct {
    uintptr_t start, strip_bytes, run_bytes;
} panel_ahead;

/* Where the part lies. */
typedef struct {
    const fetched_strip *strips[STRIPS]; /* the last stands in for any that are missing */
    int64_t first_word, first_scale;
    int scale_shift; /* from x's groups to the weights' */
    panel_ahead ahead;
} part_source;

INLINE const char *words_of(const part_source *from, int strip)
{
    return from->strips[strip]->words + from->first_word * VECTOR_BYTES;
}

/* Some strips' progress through the part. Pointers serve gcc better than indices do. */
typedef struct {
    const char *words[TOGETHER];
    u32v *codes;              /* of the first strip */
    const group_terms *terms; /* likewise */
    const uint32_t *x_words;
    const ht_slice_group *x_group;
    u32v sums[TOGETHER];
    f32v totals[TOGETHER];
} strip_state;

/* A weight near zero is the difference of two large terms, whose roundings an exact row must not
 * see. So the nearest code to zero is taken away in integers, and only the rest is a min. */
INLINE void centre_min(group_terms *terms, bool is_exact, ht_low_bit_format format)
{
    f32v centre = splat((float)centre_of(format)), zero = centre;
    if (is_exact) {
        /* Past twice the top code nothing cancels, and the rest would be rounded. */
        f32v steps = terms->min / terms->scale, top = splat((float)ht_low_bit_formats[format].top);
        zero = blend(less(steps, top + top), min(max(steps, splat(0)), top), splat(0));
        zero = (zero + 0x1p23F) - 0x1p23F;
        terms->zero = zero - centre;
    }
    terms->min = fmadd(-zero, terms->scale, terms->min);
}

INLINE void decode_own_terms(group_terms *restrict to, const char *restrict words, int columns,
                             bool has_zeros, ht_low_bit_format format)
{
    const int groups = RUN / ht_low_bit_formats[format].group;
    UNROLLED_FOR (run, HT_PART / RUN) {
        if (runs_in_block(format) == 1 && run * RUN >= columns)
            break;
        UNROLLED_FOR (i, groups) {
            scale_and_min own = load_run_scale(words, run, i, format);
            group_terms *terms = &to[run * groups + i];
            terms->scale = own.scale;
            if (ht_has_flag(format, HT_HAS_MINS)) {
                terms->min = own.min;
                centre_min(terms, has_zeros, format);
            }
        }
    }
}

/* For a whole part, whatever its columns, since that is quickest. */
INLINE void copy_terms(group_terms *to, const part_source *from, int strip, int group,
                       bool has_zeros, ht_low_bit_format format)
{
    const f32v *scales = from->strips[strip]->scales + from->first_scale;
    const f32v *zeros = from->strips[strip]->zeros + from->first_scale;
    const int shift = from->scale_shift, groups = HT_PART / (group > RUN ? 2 * RUN : group);
    UNROLLED_FOR (i, groups)
        to[i].scale = scales[i >> shift];
    if (has_zeros)
        UNROLLED_FOR (i, groups)
            to[i].zero = zeros[i >> shift] - (float)centre_of(format);
}

/* Two words that come from the same bytes, where any do. */
INLINE void multiply_pair(strip_state *s, int run, int pair, ht_low_bit_format format)
{
    const bool is_split = ht_has_flag(format, HT_OWN_SCALES) && runs_in_block(format) == 1;
    const int words[] = {is_split ? pair : 2 * pair,
                         is_split ? pair + RUN_WORDS / 2 : 2 * pair + 1};
    u32v x[2];
    UNROLLED_FOR (i, 2)
        x[i] = (u32v)in_register((f32v)splat_bits(s->x_words[words[i]]));
    UNROLLED_FOR (strip, TOGETHER) {
        u32v codes[2];
        UNROLLED_FOR (i, 2)
            codes[i] = load_run_codes(s->words[strip], run, words[i], format);
        UNROLLED_FOR (i, 2) {
            *(u32v *)in_strip(s->codes + words[i], strip) = codes[i];
            s->sums[strip] = add_products(s->sums[strip], codes[i], x[i], has_short_sums(format));
        }
    }
}

INLINE void end_group(strip_state *s, bool has_zeros, ht_low_bit_format format)
{
    UNROLLED_FOR (strip, TOGETHER)
        s->totals[strip] =
            add_group(s->totals[strip], s->sums[strip], in_strip(s->terms, strip), s->x_group,
                      has_zeros, ht_has_flag(format, HT_HAS_MINS), has_short_sums(format));
    s->terms++;
    s->x_group++;
}

/* `run` counts from the state's words, and `column` from the part's start. */
INLINE void multiply_run(strip_state *s, const panel *p, int run, int column, int group,
                         bool has_zeros, ht_low_bit_format format)
{
    UNROLLED_FOR (pair, RUN_WORDS / 2) {
        if (group <= RUN ? 8 * pair % group == 0 : pair == 0 && (column & (p->group - 1)) == 0) {
            u32v start = (u32v)in_register((f32v)splat_bits(s->x_group->start));
            UNROLLED_FOR (strip, TOGETHER)
                s->sums[strip] = start;
        }
        multiply_pair(s, run, pair, format);
        bool ends_long_group = ((column + RUN) & (p->group - 1)) == 0 || column + RUN >= p->columns;
        if (group <= RUN ? 8 * (pair + 1) % group == 0 : 8 * (pair + 1) == RUN && ends_long_group)
            end_group(s, has_zeros, format);
    }
    s->codes += RUN_WORDS;
    s->x_words += RUN_WORDS;
}

INLINE void prefetch_runs(uintptr_t at, uintptr_t strip_bytes, ht_low_bit_format format)
{
    int64_t bytes = ht_low_bit_bytes(format, HT_PART) * RUN / HT_PART +
                    (ht_has_flag(format, HT_OWN_SCALES) ? 0 : 4);
    UNROLLED_FOR (strip, TOGETHER)
        UNROLLED_FOR (i, ht_ceil_div(LANES * bytes,
                                     HT_CACHE_LINE)) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
            __builtin_prefetch((const void *)(at + strip * strip_bytes + i * HT_CACHE_LINE), 0, 2);
}

/* So many runs are whole blocks and whole words, and then the code repeats. */
INLINE int runs_in_period(ht_low_bit_format format)
{
    int bytes = (int)ht_low_bit_bytes(format, RUN);
    return runs_in_block(format) > 1 ? runs_in_block(format) : bytes % 2 ? 4 : bytes % 4 ? 2 : 1;
}

/* Any `group` that is longer than a run stands for the panel's. */
INLINE void multiply_strips(panel *restrict p, const part_source *restrict from, int group,
                            ht_low_bit_format format)
{
    const int period = runs_in_period(format), columns = p->columns;
    const bool may_have_zeros =
        ht_has_flag(format, HT_HAS_MINS) || !ht_has_flag(format, HT_OWN_SCALES | HT_IS_E2M1);
    const bool has_zeros = may_have_zeros && p->has_zeros;
    const ht_int8_slice *x = p->x->slices;
    for (int strip = 0; strip < STRIPS; strip++)
        if (ht_has_flag(format, HT_OWN_SCALES))
            decode_own_terms(p->w[strip].terms, words_of(from, strip), columns, has_zeros, format);
        else
            copy_terms(p->w[strip].terms, from, strip, group, has_zeros, format);
    for (int first = 0; first < STRIPS; first += TOGETHER) {
        strip_state s = {.codes = p->w[first].codes, p->w[first].terms, x->words, x->groups};
        UNROLLED_FOR (strip, TOGETHER)
            s.words[strip] = words_of(from, first + strip);
        uintptr_t ahead = from->ahead.start + (uintptr_t)first * from->ahead.strip_bytes;
        for (int at = 0; at < (period * RUN == HT_PART ? HT_PART : columns); at += period * RUN) {
            UNROLLED_FOR (run, period) {
                if (run > 0 && runs_in_block(format) == 1 && at + run * RUN >= columns)
                    break;
                prefetch_runs(ahead, from->ahead.strip_bytes, format);
                ahead += from->ahead.run_bytes;
                multiply_run(&s, p, run, at + run * RUN, group, has_zeros, format);
            }
            UNROLLED_FOR (strip, TOGETHER)
                s.words[strip] += ht_low_bit_bytes(format, period * RUN) * LANES;
        }
        UNROLLED_FOR (strip, TOGETHER)
            add_total(p->sums + (first + strip) * LANES, s.totals[strip], x);
    }
}

INLINE void multiply_strips_by_group(panel *p, const part_source *from, ht_low_bit_format format)
{
    if (ht_low_bit_formats[format].group)
        multiply_strips(p, from, ht_low_bit_formats[format].group, format);
    else if (p->group < RUN)
        multiply_strips(p, from, HT_FINEST_GROUP, format);
    else if (p->group == RUN || !HAS_LONG_GROUPS)
        multiply_strips(p, from, RUN, format);
    else
        multiply_strips(p, from, HT_PART, format);
}

#define STRIP_LOOP(id, ...)                                                                        \
    static void multiply_##id(panel *p, const part_source *from)                                   \
    {                                                                                              \
        multiply_strips_by_group(p, from, id);                                                     \
    }
HT_EACH_LOW_BIT_FORMAT(STRIP_LOOP)

#define STRIP_LOOP_ADDRESS(id, ...) multiply_##id,
static void (*const strip_loops[])(panel *, const part_source *) = {
    HT_EACH_LOW_BIT_FORMAT(STRIP_LOOP_ADDRESS)};
