/* f32, f16 and bf16. */
#pragma once

#include "formats/weights/run.h"

INLINE u32v load_bf16_codes(const char *from, int64_t count, int vector)
{
    return load_bytes(from + vector * VECTOR_BYTES,
                      2 * piece_of(count, 2 * vector * LANES, 2 * LANES));
}

INLINE void load_dense_floats(f32v *values, code_run run)
{
    bool is_constant = __builtin_constant_p(run.count);
    if (run.format == HT_F16_CODES && is_constant && run.count == run.vectors * LANES) {
        UNROLLED_FOR (i, run.vectors / 2)
            load_f16_pair(&values[2 * i], run.at + i * VECTOR_BYTES);
        return;
    }
    decoder type = make_decoder((ht_dtype)run.format);
    UNROLLED_FOR (i, run.vectors)
        decode_span(&values[i], run.at, i * LANES, &type,
                    VECTOR_SPAN((int64_t)piece_of(run.count, i * LANES, LANES)));
}

INLINE bool load_dense_codes(f32v *values, code_run run, code_form form, code_reader *reader)
{
    (void)reader;
    if (form == AS_F32) {
        load_dense_floats(values, run);
        return true;
    }
    if (run.format == HT_BF16_CODES && form == AS_BF16) {
        UNROLLED_FOR (i, run.vectors / 2)
            values[i] = (f32v)load_bf16_codes(run.at, run.count, i);
        return true;
    }
#ifdef HAS_BYTE_LOOKUP
    if (run.format == HT_BF16_CODES && form == AS_BF16_STEPS) {
        UNROLLED_FOR (i, run.vectors / 2)
            zip_quarters((u32v *)values + 2 * i,
                         deal_words(load_bf16_codes(run.at, run.count, i), 1),
                         deal_words(load_bf16_codes(run.next, run.count, i), 1), 2);
        return true;
    }
#endif
    return false;
}
