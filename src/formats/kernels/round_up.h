/* Rounds a scale to its type before it is used, so that codes are chosen for the stored one. */
#pragma once

#include "formats/format.h"
#include "formats/kernels/decode.h"

/* To a value of `dtype`, or its largest. `scale` is at least FLT_MIN. */
INLINE f32v round_scale_up(f32v scale, ht_dtype dtype, bool to_power_of_two)
{
    const ht_format *format = &ht_formats[dtype == HT_E8M0 ? HT_F32 : dtype];
    f32v binade = max((f32v)((i32v)scale & INFINITY_BITS), splat(power_of_two(1 - format->bias)));
    float steps = power_of_two(format->mantissa_bits);
    if (format->mantissa_bits < 23)
        scale = round_down(scale / binade * -steps) * (-1 / steps) * binade;
    f32v largest = splat(format->largest);
    if (!to_power_of_two && dtype != HT_E8M0)
        return min(scale, largest);
    return min((f32v)(((i32v)min(scale, largest) + 0x7FFFFF) & INFINITY_BITS),
               (f32v)((i32v)largest & INFINITY_BITS));
}
