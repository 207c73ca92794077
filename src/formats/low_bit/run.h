/* Decodes a run of a strip in any format. The run and the format are constants once inlined. */
#pragma once

#include "formats/low_bit/fp4.h"
#include "formats/low_bit/gguf_mxfp4.h"
#include "formats/low_bit/int4.h"
#include "formats/low_bit/int8.h"
#include "formats/low_bit/q4_0.h"
#include "formats/low_bit/q4_k.h"
#include "formats/low_bit/q5_0.h"
#include "formats/low_bit/q5_k.h"
#include "formats/low_bit/q6_k.h"
#include "formats/low_bit/q8_0.h"
#include "formats/low_bit/table.h"

/* The formats whose scales are a tensor apart have none to load. */
#define NO_SCALE(from, group) ((void)(from), (void)(group), (scale_and_min){{0}, {0}})
#define load_int8_scale NO_SCALE
#define load_uint8_scale NO_SCALE
#define load_int4_scale NO_SCALE
#define load_fp4_scale NO_SCALE

INLINE int runs_in_block(ht_low_bit_format format)
{
    return (ht_low_bit_formats[format].block + RUN - 1) / RUN;
}

INLINE strip_block block_of_run(const char *words, int run, ht_low_bit_format format)
{
    return (strip_block){words,
                         (int)ht_low_bit_bytes(format, (run - run % runs_in_block(format)) * RUN)};
}

INLINE u32v load_run_codes(const char *words, int run, int i, ht_low_bit_format format)
{
#define LOAD_CODES(id, file, ...)                                                                  \
    if (format == (id))                                                                            \
        return load_##file##_codes(block_of_run(words, run, id), run % runs_in_block(id), i);
    HT_EACH_LOW_BIT_FORMAT(LOAD_CODES)
    __builtin_unreachable();
}

/* A weight near zero is the difference of two large terms, whose roundings an exact product must
 * not see. So the code that is nearest to zero is taken away in integers, and only the rest is a
 * min. */
INLINE f32v nearest_zero(scale_and_min own, ht_low_bit_format format)
{
    /* Past twice the top code nothing cancels, and the rest would be rounded. */
    f32v steps = own.min / own.scale, top = splat((float)ht_low_bit_formats[format].top);
    f32v zero = blend(less(steps, top + top), min(max(steps, splat(0)), top), splat(0));
    return (zero + 0x1p23F) - 0x1p23F;
}

/* For one of the run's groups, in a format that has its own scales. */
INLINE scale_and_min load_run_scale(const char *words, int run, int group, ht_low_bit_format format)
{
    group += run % runs_in_block(format) * RUN / ht_low_bit_formats[format].group;
#define LOAD_SCALE(id, file, ...)                                                                  \
    if (format == (id))                                                                            \
        return load_##file##_scale(block_of_run(words, run, id), group);
    HT_EACH_LOW_BIT_FORMAT(LOAD_SCALE)
    __builtin_unreachable();
}
