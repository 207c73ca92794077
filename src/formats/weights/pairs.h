/* The words of the bf16 and int16 engines, in panels: two neighbours along K share 32 bits. */
#pragma once

#include "formats/weights/run.h"

/* A panel has whole vectors, so the count does not matter. */
INLINE bool load_pairs_codes(f32v *values, code_run run, code_form form, code_reader *reader)
{
    (void)reader;
    if (form != AS_F32 && form != AS_BF16_STEPS)
        return false;
    const char *words = run.at - run.is_odd * 2 * SPAN_ELEMENTS;
    UNROLLED_FOR (i, run.vectors) {
        u32v pairs = (u32v)load(words + i * VECTOR_BYTES);
        u32v top = pairs << 16 * !run.is_odd & 0xFFFF0000;
        if (form == AS_BF16_STEPS)
            values[i] = (f32v)pairs;
        else
            values[i] = run.format == HT_I16_PAIRS ? to_float((i32v)top >> 16) : (f32v)top;
    }
    return true;
}
