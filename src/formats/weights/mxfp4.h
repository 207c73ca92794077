/* MXFP4: E2M1 codes, two to a byte with the first in the low half. */
#pragma once

#include "formats/weights/run.h"

/* From the low four bits of each lane. */
INLINE f32v decode_e2m1(u32v codes)
{
    static const float values[] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                   -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    if (LANES == 16)
        return permute(load(values), (i32v)(codes & 15));
    /* As normal numbers the two subnormal codes would be 0.5 and 0.75. */
    f32v normal = (f32v)(((codes & 7) << 22) + (126 << 23));
    return (f32v)((u32v)min(normal, normal + normal - 1) | (codes & 8) << 28);
}

INLINE bool load_mxfp4_codes(f32v *values, code_run run, code_form form, code_reader *reader)
{
    (void)reader;
    f32v words = (f32v)load_bytes(run.at, (size_t)run.count / 2);
    UNROLLED_FOR (i, (form == AS_F32) * run.vectors) {
        i32v places = lane_numbers() + i * LANES;
        values[i] = decode_e2m1((u32v)permute(words, places >> 3) >> (u32v)(4 * (places & 7)));
    }
    return form == AS_F32;
}
