/* Part of int8.c: decodes one part of a panel. While a run's codes are in registers it multiplies
 * them by the first slices, which are usually all that a single row has. */
#pragma once

#include "matmul/engines/int8_group.h"

#include "formats/low_bit/run.h"

/* Prefetches the next panel, a run of a strip at a time. Memory is quickest in several streams, so
 * the strips take turns. */
typedef struct {
    uintptr_t start;
    uint64_t strip_bytes, run_bytes;
    uint64_t turn;
} panel_prefetcher;

/* Where the part lies. */
typedef struct {
    const fetched_strip *strips;
    int64_t first_word, first_scale;
    int scale_shift; /* from x's groups to the weights' */
    panel_prefetcher ahead;
} part_source;

/* A strip's progress through the part. Pointers serve gcc better than indices do. */
typedef struct {
    const char *words;
    u32v *codes;
    const group_terms *terms;
    const uint32_t *x_words;        /* of the first slice */
    const ht_slice_group *x_groups; /* likewise */
    u32v sums[FIRST_SLICES];
    f32v totals[FIRST_SLICES];
} strip_state;

INLINE const void *in_slice(const void *of_first, int slice)
{
    return (const char *)of_first + (size_t)slice * sizeof(ht_int8_slice);
}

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

INLINE void copy_terms(group_terms *to, const panel *p, const part_source *from, int strip,
                       ht_low_bit_format format)
{
    const fetched_strip *fetched = &from->strips[strip];
    const f32v *scales = fetched->scales + from->first_scale,
               *zeros = fetched->zeros + from->first_scale;
    const int last = ((p->columns - 1) | (RUN - 1)) >> p->group_shift, shift = from->scale_shift;
    for (int i = 0; i <= last; i++)
        to[i].scale = scales[i >> shift];
    for (int i = 0; p->has_zeros && i <= last; i++)
        to[i].zero = zeros[i >> shift] - (float)centre_of(format);
}

INLINE void start_group(strip_state *s)
{
    UNROLLED_FOR (i, FIRST_SLICES) {
        const ht_slice_group *x = in_slice(s->x_groups, i);
        s->sums[i] = (u32v)in_register((f32v)splat_bits(x->start));
    }
}

INLINE void end_group(strip_state *s, bool has_zeros, ht_low_bit_format format)
{
    UNROLLED_FOR (i, FIRST_SLICES)
        s->totals[i] =
            add_group(s->totals[i], s->sums[i], s->terms, in_slice(s->x_groups, i), has_zeros,
                      ht_has_flag(format, HT_HAS_MINS), has_short_sums(format));
    s->terms++;
    s->x_groups++;
}

/* `run` counts from the state's words, and `column` from the part's start. */
INLINE void multiply_run(strip_state *s, const panel *p, int run, int column, int group,
                         bool has_zeros, ht_low_bit_format format)
{
    u32v codes[RUN_WORDS];
    load_run_codes(codes, s->words, run, format);
    UNROLLED_FOR (i, RUN_WORDS) {
        if (group <= RUN ? 4 * i % group == 0 : i == 0 && (column & (p->group - 1)) == 0)
            start_group(s);
        *s->codes++ = codes[i];
        UNROLLED_FOR (j, FIRST_SLICES)
            s->sums[j] = add_products(s->sums[j], codes[i],
                                      splat_bits(*(const uint32_t *)in_slice(s->x_words, j)),
                                      has_short_sums(format));
        s->x_words++;
        bool ends_long_group = ((column + RUN) & (p->group - 1)) == 0 || column + RUN >= p->columns;
        if (group <= RUN ? 4 * (i + 1) % group == 0 : i == RUN_WORDS - 1 && ends_long_group)
            end_group(s, has_zeros, format);
    }
}

INLINE void prefetch_run(const panel_prefetcher *ahead, uint64_t turn, ht_low_bit_format format)
{
    int64_t bytes = ht_low_bit_bytes(format, HT_PART) * RUN / HT_PART +
                    (ht_has_flag(format, HT_OWN_SCALES) ? 0 : sizeof(float));
    uintptr_t at =
        ahead->start + turn % STRIPS * ahead->strip_bytes + turn / STRIPS * ahead->run_bytes;
    UNROLLED_FOR (i, ht_ceil_div(LANES * bytes,
                                 HT_CACHE_LINE)) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        __builtin_prefetch((const void *)(at + (uintptr_t)i * HT_CACHE_LINE), 0, 2);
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
    uint64_t turn = from->ahead.turn;
    for (int strip = 0; strip < p->strips; strip++) {
        strip_part *to = &p->w[strip];
        const ht_int8_slice *x = p->x->slices;
        strip_state s = {from->strips[strip].words + from->first_word * VECTOR_BYTES, to->codes,
                         to->terms, x->words, .x_groups = x->groups};
        if (ht_has_flag(format, HT_OWN_SCALES))
            decode_own_terms(to->terms, s.words, columns, has_zeros, format);
        else
            copy_terms(to->terms, p, from, strip, format);
        for (int at = 0; at < (period * RUN == HT_PART ? HT_PART : columns); at += period * RUN) {
            UNROLLED_FOR (run, period) {
                if (run > 0 && runs_in_block(format) == 1 && at + run * RUN >= columns)
                    break;
                prefetch_run(&from->ahead, turn++, format);
                multiply_run(&s, p, run, at + run * RUN, group, has_zeros, format);
            }
            s.words += ht_low_bit_bytes(format, period * RUN) * LANES;
        }
        UNROLLED_FOR (i, FIRST_SLICES)
            if (i < p->x->slice_count)
                add_total(p->sums + strip * LANES, s.totals[i], &x[i]);
    }
}

INLINE void multiply_strips_by_group(panel *p, const part_source *from, ht_low_bit_format format)
{
    if (ht_low_bit_formats[format].group)
        multiply_strips(p, from, ht_low_bit_formats[format].group, format);
    else if (p->group < RUN)
        multiply_strips(p, from, HT_FINEST_GROUP, format);
    else if (p->group == RUN || LONGEST_GROUP == RUN)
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
