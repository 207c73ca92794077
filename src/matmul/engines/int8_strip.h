/* Part of int8.c: decodes one part of a strip. While a run's codes are in registers it also
 * measures them, and multiplies them by the slices of a few rows. */
#include "formats/low_bit/run.h"

typedef struct {
    strip_part *to;
    const char *words;
    const f32v *scales, *zeros; /* the part's, where they are a tensor apart */
    int scale_shift;            /* from a column to those */
    int columns;
    bool is_halved; /* each run has two groups */
    bool has_zeros;

    const ht_int8_slice *slices, *last_slice;
    f32v *totals; /* for each slice */

    f32v *run_energies; /* NULL, or to add to */
    f32v energy;
    bool measures_codes; /* or else takes the worst that they could be */
} strip_job;

/* A weight near zero is the difference of two large terms, whose roundings an exact row must not
 * see. So the nearest code to zero is taken away in integers, and only the rest is a min. */
INLINE void centre_min(group_terms *terms, bool is_exact, ht_low_bit_format format)
{
    f32v centre = splat((float)centre_of(format)), zero = centre;
    if (is_exact) {
        zero = min(max(terms->min / terms->scale, splat(0)),
                   splat((float)ht_low_bit_formats[format].top));
        zero = (zero + 0x1p23F) - 0x1p23F;
        terms->zero = zero - centre;
    }
    terms->min = fmadd(-zero, terms->scale, terms->min);
}

/* `run` counts from `words`, and `column` from the part's start. */
INLINE group_terms load_terms(const strip_job *j, const char *words, int run, int half, int column,
                              ht_low_bit_format format)
{
    if (!ht_has_flag(format, HT_OWN_SCALES)) {
        int group = column >> j->scale_shift;
        return (group_terms){j->scales[group],
                             j->has_zeros ? j->zeros[group] - (float)centre_of(format) : splat(0),
                             {0}};
    }
    scale_and_min own = load_run_scale(words, run, half, format);
    group_terms terms = {own.scale, {0}, own.min};
    if (ht_has_flag(format, HT_HAS_MINS))
        centre_min(&terms, j->has_zeros, format);
    return terms;
}

/* The sum of (code - centre)^2, from that of code * (code - 2 * centre). A byte's is taken from its
 * top seven bits, so that the second factor fits. */
INLINE f32v squares_of(const u32v *codes, int words, ht_low_bit_format format)
{
    bool is_byte = centre_of(format) == 128, is_short = has_short_sums(format);
    int centre = centre_of(format) >> is_byte;
    u32v sums = {0};
    UNROLLED_FOR (i, words) {
        u32v some = is_byte ? codes[i] >> 1 & 0x7F7F7F7F : codes[i];
        sums = add_products(sums, some, (u32v)((u8v)some - (uint8_t)(2 * centre)), is_short);
    }
    f32v squares = sums_as_floats(sums, is_short) + (float)(4 * words * centre * centre);
    return is_byte ? fmadd(squares, splat(4), splat(4.0F * (float)words)) : squares;
}

INLINE f32v energy_of(const strip_job *j, const u32v *codes, int words, const group_terms *terms,
                      bool has_offsets, ht_low_bit_format format)
{
    f32v count = splat(4.0F * (float)words), scale = absolute(terms->scale);
    f32v offset = has_offsets ? absolute(fmadd(terms->zero, terms->scale, terms->min)) : splat(0);
    if (!j->measures_codes) {
        f32v largest = has_offsets ? fmadd(scale, splat((float)centre_of(format)), offset)
                                   : scale * (float)centre_of(format);
        return largest * largest * count;
    }
    f32v energy = squares_of(codes, words, format) * scale * scale;
    return has_offsets ? fmadd(offset * offset, count, energy) : energy;
}

INLINE void multiply_group(strip_job *j, const u32v *codes, int words, int column,
                           group_terms terms, ht_low_bit_format format)
{
    bool has_mins = ht_has_flag(format, HT_HAS_MINS), is_short = has_short_sums(format);
    bool may_have_zeros = has_mins || !ht_has_flag(format, HT_OWN_SCALES | HT_IS_E2M1);
    group_terms *kept = &j->to->terms[column / HT_FINEST_GROUP];
    kept->scale = terms.scale;
    if (may_have_zeros)
        kept->zero = terms.zero;
    if (has_mins)
        kept->min = terms.min;
    if (j->run_energies) {
        f32v energy = energy_of(j, codes, words, &terms, may_have_zeros, format);
        j->run_energies[column / RUN] += energy;
        j->energy += energy;
    }
    f32v *total = j->totals;
    for (const ht_int8_slice *x = j->slices; x < j->last_slice; x++, total++) {
        const ht_slice_group *group = &x->groups[column / (4 * words)];
        u32v sums = splat_bits(group->start);
        UNROLLED_FOR (i, words)
            sums = add_products(sums, codes[i], splat_bits(x->words[column / 4 + i]), is_short);
        f32v values = sums_as_floats(sums, is_short);
        if (may_have_zeros && j->has_zeros)
            values = take_zero(values, &terms, group);
        values = add_scaled(*total, values, &terms, group);
        *total = has_mins ? take_min(values, &terms, group) : values;
    }
}

INLINE void multiply_run(strip_job *j, const char *words, int run, int column, bool is_halved,
                         ht_low_bit_format format)
{
    u32v codes[RUN_WORDS];
    load_run_codes(codes, words, run, format);
    UNROLLED_FOR (i, RUN_WORDS)
        j->to->codes[column / 4 + i] = codes[i];
    UNROLLED_FOR (half, 1 + is_halved) {
        int first = column + half * HT_FINEST_GROUP;
        multiply_group(j, codes + half * RUN_WORDS / 2, RUN_WORDS >> is_halved, first,
                       load_terms(j, words, run, half, first, format), format);
    }
}

/* So many runs are whole blocks and whole words, and then the code repeats. */
INLINE int runs_in_period(ht_low_bit_format format)
{
    int bytes = (int)ht_low_bit_bytes(format, RUN);
    return runs_in_block(format) > 1 ? runs_in_block(format) : bytes % 2 ? 4 : bytes % 4 ? 2 : 1;
}

INLINE void multiply_runs(strip_job *job, bool is_halved, ht_low_bit_format format)
{
    strip_job j = *job; /* which no store can then change */
    const int period = runs_in_period(format);
    for (int at = 0; at < (period * RUN == HT_PART ? HT_PART : j.columns); at += period * RUN) {
        UNROLLED_FOR (run, period)
            if (run % runs_in_block(format) || run == 0 || at + run * RUN < j.columns)
                multiply_run(&j, j.words, run, at + run * RUN, is_halved, format);
        j.words += ht_low_bit_bytes(format, period * RUN) * LANES;
    }
    job->energy = j.energy;
}

#define STRIP_LOOP(id, ...)                                                                        \
    static void multiply_##id(strip_job *j)                                                        \
    {                                                                                              \
        int group = ht_low_bit_formats[id].group;                                                  \
        if (group ? group < RUN : j->is_halved)                                                    \
            multiply_runs(j, true, id);                                                            \
        else                                                                                       \
            multiply_runs(j, false, id);                                                           \
    }
HT_EACH_LOW_BIT_FORMAT(STRIP_LOOP)

#define STRIP_LOOP_ADDRESS(id, ...) multiply_##id,
static void (*const strip_loops[])(strip_job *) = {HT_EACH_LOW_BIT_FORMAT(STRIP_LOOP_ADDRESS)};
