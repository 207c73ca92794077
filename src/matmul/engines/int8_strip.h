/* Part of int8.c: decodes one part of a panel. While a run's codes are in registers it multiplies
 * them by the first slices, which may be all that a single row has. */
#pragma once

#include "matmul/engines/int8_group.h"

#include "formats/low_bit/run.h"

/* Where the part lies. */
typedef struct {
    const fetched_strip *strips[STRIPS]; /* the last stands in for any that are missing */
    int64_t first_word, first_scale;
    int scale_shift;            /* from x's groups to the weights' */
    uintptr_t ahead, run_bytes; /* what to prefetch, and how much for each run */
} part_source;

INLINE const char *words_of(const part_source *from, int strip)
{
    return from->strips[strip]->words + from->first_word * VECTOR_BYTES;
}

/* Some strips' progress through the part. Pointers serve gcc better than indices do. */
typedef struct {
    const char *words[THIN_STRIPS];
    u32v *codes;              /* of the first strip */
    const group_terms *terms; /* likewise */
    const uint32_t *x_words[FIRST_SLICES];
    const ht_int8_slice *x[FIRST_SLICES];
    int64_t group;
    u32v sums[FIRST_SLICES][THIN_STRIPS];
    f32v totals[FIRST_SLICES][THIN_STRIPS];
} strip_state;

#define EACH_FIRST_SUM(slice, strip)                                                               \
    UNROLLED_FOR (slice, FIRST_SLICES)                                                             \
        UNROLLED_FOR (strip, THIN_STRIPS)

INLINE void centre_min(group_terms *terms, scale_and_min own, bool is_exact,
                       ht_low_bit_format format)
{
    f32v centre = splat((float)centre_of(format)), zero = centre;
    if (is_exact) {
        zero = nearest_zero(own, format);
        terms->zero = zero - centre;
    }
    terms->min = fmadd(-zero, own.scale, own.min);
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
            if (ht_has_flag(format, HT_HAS_MINS))
                centre_min(terms, own, has_zeros, format);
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
    u32v x[FIRST_SLICES][2];
    UNROLLED_FOR (n, FIRST_SLICES)
        UNROLLED_FOR (i, 2)
            x[n][i] = (u32v)in_register((f32v)splat_bits(s->x_words[n][words[i]]));
    UNROLLED_FOR (strip, THIN_STRIPS) {
        u32v codes[2];
        UNROLLED_FOR (i, 2)
            codes[i] = load_run_codes(s->words[strip], run, words[i], format);
        UNROLLED_FOR (i, 2) {
            *(u32v *)in_strip(s->codes + words[i], strip) = codes[i];
            UNROLLED_FOR (n, FIRST_SLICES)
                s->sums[n][strip] =
                    add_products(s->sums[n][strip], codes[i], x[n][i], has_short_sums(format));
        }
    }
}

INLINE void start_group(strip_state *s)
{
    UNROLLED_FOR (n, FIRST_SLICES) {
        u32v start = (u32v)in_register((f32v)splat_bits(s->x[n]->starts[s->group]));
        UNROLLED_FOR (strip, THIN_STRIPS)
            s->sums[n][strip] = start;
    }
}

INLINE void end_group(strip_state *s, bool has_zeros, ht_low_bit_format format)
{
    EACH_FIRST_SUM (n, strip)
        s->totals[n][strip] = add_group(s->totals[n][strip], s->sums[n][strip],
                                        in_strip(s->terms, strip), s->x[n], s->group, has_zeros,
                                        ht_has_flag(format, HT_HAS_MINS), has_short_sums(format));
    s->terms++;
    s->group++;
}

/* `run` counts from the state's words, and `column` from the part's start. */
INLINE void multiply_run(strip_state *s, const panel *p, int run, int column, int group,
                         bool has_zeros, ht_low_bit_format format)
{
    UNROLLED_FOR (pair, RUN_WORDS / 2) {
        if (group <= RUN ? 8 * pair % group == 0 : pair == 0 && (column & (p->group - 1)) == 0)
            start_group(s);
        multiply_pair(s, run, pair, format);
        bool ends_long_group = ((column + RUN) & (p->group - 1)) == 0 || column + RUN >= p->columns;
        if (group <= RUN ? 8 * (pair + 1) % group == 0 : 8 * (pair + 1) == RUN && ends_long_group)
            end_group(s, has_zeros, format);
    }
    s->codes += RUN_WORDS;
    UNROLLED_FOR (n, FIRST_SLICES)
        s->x_words[n] += RUN_WORDS;
}

INLINE void prefetch_run(uintptr_t at, ht_low_bit_format format)
{
    int64_t bytes = ht_low_bit_bytes(format, HT_PART) * RUN / HT_PART +
                    (ht_has_flag(format, HT_OWN_SCALES) ? 0 : 2);
    UNROLLED_FOR (i, ht_ceil_div(THIN_STRIPS * LANES * bytes, HT_CACHE_LINE))
        ht_prefetch(NULL, (int64_t)at + i * HT_CACHE_LINE);
}

/* So many runs are whole blocks and whole words, and then the code repeats. */
INLINE int runs_in_period(ht_low_bit_format format)
{
    int bytes = (int)ht_low_bit_bytes(format, RUN);
    return runs_in_block(format) > 1 ? runs_in_block(format) : bytes % 2 ? 4 : bytes % 4 ? 2 : 1;
}

/* A thin panel's worth, from `first` on. Any `group` that is longer than a run stands for the
 * panel's. */
INLINE void multiply_strips(panel *restrict p, part_source *restrict from, int first, int group,
                            ht_low_bit_format format)
{
    const int period = runs_in_period(format), columns = p->columns;
    const bool may_have_zeros =
        ht_has_flag(format, HT_HAS_MINS) || !ht_has_flag(format, HT_OWN_SCALES | HT_IS_E2M1);
    const bool has_zeros = may_have_zeros && p->has_zeros;
    const ht_int8_slice *x = p->x->slices;
    strip_state s = {.codes = p->w[first].codes, p->w[first].terms};
    UNROLLED_FOR (n, FIRST_SLICES) {
        s.x[n] = n < p->x->slice_count ? x + n : x;
        s.x_words[n] = s.x[n]->words;
    }
    UNROLLED_FOR (i, THIN_STRIPS) {
        s.words[i] = words_of(from, first + i);
        if (ht_has_flag(format, HT_OWN_SCALES))
            decode_own_terms(p->w[first + i].terms, s.words[i], columns, has_zeros, format);
        else
            copy_terms(p->w[first + i].terms, from, first + i, group, has_zeros, format);
    }
    uintptr_t ahead = from->ahead;
    for (int at = 0; at < (period * RUN == HT_PART ? HT_PART : columns); at += period * RUN) {
        UNROLLED_FOR (run, period) {
            if (run > 0 && runs_in_block(format) == 1 && at + run * RUN >= columns)
                break;
            prefetch_run(ahead, format);
            ahead += from->run_bytes;
            multiply_run(&s, p, run, at + run * RUN, group, has_zeros, format);
        }
        UNROLLED_FOR (i, THIN_STRIPS)
            s.words[i] += ht_low_bit_bytes(format, period * RUN) * LANES;
    }
    from->ahead = ahead;
    EACH_FIRST_SUM (n, i)
        if (n == 0 || n < p->x->slice_count)
            add_total(p->sums + (first + i) * LANES, s.totals[n][i], x + n);
}

INLINE void multiply_strips_by_group(panel *p, part_source *from, int first,
                                     ht_low_bit_format format)
{
    if (ht_low_bit_formats[format].group)
        multiply_strips(p, from, first, ht_low_bit_formats[format].group, format);
    else if (p->group < RUN)
        multiply_strips(p, from, first, HT_FINEST_GROUP, format);
    else if (p->group == RUN || !HAS_LONG_GROUPS)
        multiply_strips(p, from, first, RUN, format);
    else
        multiply_strips(p, from, first, HT_PART, format);
}

#define STRIP_LOOP(id, ...)                                                                        \
    static void multiply_##id(panel *p, part_source *from, int first)                              \
    {                                                                                              \
        multiply_strips_by_group(p, from, first, id);                                              \
    }
HT_EACH_LOW_BIT_FORMAT(STRIP_LOOP)

#define STRIP_LOOP_ADDRESS(id, ...) multiply_##id,
static void (*const strip_loops[])(panel *, part_source *,
                                   int) = {HT_EACH_LOW_BIT_FORMAT(STRIP_LOOP_ADDRESS)};
