/* Loads the codes of any format, and compiles a loop once for each format. */
#pragma once

#include "formats/weights/matrix.h"

#ifdef HAS_BF16_DOT
#define HAS_BF16_PAIRS true
#else
#define HAS_BF16_PAIRS false
#endif

INLINE bool is_fp8_format(ht_weight_format format)
{
    return ht_is_fp8((ht_dtype)format);
}

/* Whether a loop could use it with bf16 dots. */
INLINE bool loads_as_bf16(ht_weight_format format)
{
    return HAS_BF16_PAIRS && ht_is_exact_in_bf16(ht_weight_formats[format].type);
}

/* Whether AS_MIXED_F32 differs from AS_F32. */
INLINE bool loads_mixed(ht_weight_format format)
{
    return !WIDENS_BY_TABLE && is_fp8_format(format);
}

/* The power of two by which codes that are loaded as f32 are too small. */
INLINE float shortfall_of(ht_weight_format format)
{
    return is_fp8_format(format) ? fp8_shortfall((ht_dtype)format) : 1;
}

/* `constant` is the loop's format, and `format` that of its codes. */
INLINE void start_reader(code_reader *reader, ht_weight_format constant, ht_weight_format format)
{
#ifdef HAS_BYTE_LOOKUP
    if (is_fp8_format(constant))
        reader->table = *bf16_table_of((ht_dtype)format);
#endif
    (void)constant, (void)format;
    reader->nan_watch = (u8v)splat_int(-1);
}

INLINE bool has_missed_nan(const code_reader *reader)
{
    return any_byte_equal((u32v)reader->nan_watch, splat_bits(0));
}

#define LOAD_CASE(argument, id, file, ...)                                                         \
    if (run.format == (id))                                                                        \
        return load_##file##_codes(values, run, form, reader);

INLINE bool load_directly(f32v *values, code_run run, code_form form, code_reader *reader)
{
    HT_EACH_WEIGHT_FORMAT(LOAD_CASE, )
    return false;
}

INLINE void load_codes(f32v *values, code_run run, code_form form, code_reader *reader)
{
    if (form == AS_F32 || form == AS_MIXED_F32) {
        load_directly(values, run, loads_mixed(run.format) ? form : AS_F32, reader);
        return;
    }
    if (load_directly(values, run, form, reader))
        return;
    f32v floats[2][SPAN_VECTORS];
    const int steps = form == AS_BF16 ? 1 : 2;
    UNROLLED_FOR (step, steps) {
        load_directly(floats[step], run, AS_F32, reader);
        UNROLLED_FOR (i, run.vectors)
            floats[step][i] *= shortfall_of(run.format);
        run.at = run.next;
    }
    UNROLLED_FOR (i, run.vectors * steps / 2)
        values[i] = (f32v)(form == AS_BF16 ? narrow_high_halves((u32v *)floats[0] + 2 * i)
                                           : (u32v)floats[0][i] >> 16 | (u32v)floats[1][i]);
}

/* Types that differ only in their tables share their loops. */
INLINE ht_weight_format loop_format(ht_weight_format format)
{
    if (WIDENS_BY_TABLE && is_fp8_format(format))
        return ht_formats[format].has_negative_zero ? HT_E4M3FN_CODES : HT_E4M3FNUZ_CODES;
    return format;
}

/* COMPILE_PER_FORMAT(loop) takes an INLINE `void loop(void *state, ht_weight_format constant)`, and
 * defines `loop_by_format(state, format)` to call it. Each format gets a function of its own, as
 * gcc allocates registers badly in one of many loops. */
#define FORMAT_FUNCTION(loop, id, ...)                                                             \
    APART void loop##_##id(void *state)                                                            \
    {                                                                                              \
        if (loop_format(id) == (id))                                                               \
            loop(state, id);                                                                       \
    }
#define FORMAT_CASE(loop, id, ...)                                                                 \
    case id:                                                                                       \
        loop##_##id(state);                                                                        \
        break;
#define COMPILE_PER_FORMAT(loop)                                                                   \
    HT_EACH_WEIGHT_FORMAT(FORMAT_FUNCTION, loop)                                                   \
    static void loop##_by_format(void *state, ht_weight_format format)                             \
    {                                                                                              \
        switch (loop_format(format)) {                                                             \
            HT_EACH_WEIGHT_FORMAT(FORMAT_CASE, loop)                                               \
        default: break;                                                                            \
        }                                                                                          \
    }
