/* The epilogue of sums in registers. Every route inlines it, so a new step belongs here. */
#pragma once

#include "formats/kernels/decode.h"
#include "formats/kernels/encode.h"
#include "matmul/kernels/epilogue.h"
#include "vector/activation.h"

/* A few rows of one span. Their count and the span's vectors are constants. */
typedef struct {
    f32v (*at)[SPAN_VECTORS];
    int rows;
    span extent;
} sum_rows;

/* What comes before the rounding. Each pointer is at the span's first column, or NULL. */
typedef struct {
    const float *bias;
    const char *add; /* for a single row */
    const decoder *add_type;
    ht_activation activation;
    bool for_f32;
    const float *gates; /* for a single row */
} epilogue_steps;

INLINE void add_to_rows(sum_rows sums, const f32v *addends)
{
    UNROLLED_FOR (row, sums.rows)
        UNROLLED_FOR (i, sums.extent.vectors)
            sums.at[row][i] += addends[i];
}

INLINE void apply_steps(sum_rows sums, epilogue_steps steps)
{
    f32v addends[SPAN_VECTORS];
    if (steps.bias) {
        load_floats(addends, steps.bias, sums.extent);
        add_to_rows(sums, addends);
    }
    if (steps.add) {
        decode_span(addends, steps.add, 0, steps.add_type, sums.extent);
        add_to_rows(sums, addends);
    }
    if (steps.activation != HT_NO_ACTIVATION) {
        UNROLLED_FOR (row, sums.rows)
            activate_span(sums.at[row], steps.activation, steps.for_f32, sums.extent);
    }
    if (steps.gates) {
        f32v gates[SPAN_VECTORS];
        load_floats(gates, steps.gates, sums.extent);
        UNROLLED_FOR (i, sums.extent.vectors)
            sums.at[0][i] *= gates[i];
    }
}

/* `position` is that of the first sum in the random stream. */
INLINE void round_row(char *to, const f32v *sums, uint64_t position, encoder *type, span extent)
{
    f32v values[SPAN_VECTORS];
    UNROLLED_FOR (i, SPAN_VECTORS)
        values[i] = sums[i % extent.vectors];
    encode_span(to, 0, values, position, type, extent);
}

INLINE void round_rows(ht_dtype dtype, char *to, int64_t stride, sum_rows sums, int64_t count,
                       bool flushes)
{
    encoder type = make_encoder(dtype, &(ht_encoding){0});
    type.meets_no_subnormals = flushes;
    UNROLLED_FOR (row, sums.rows) {
        if (row == 0 || row < count)
            round_row(to, sums.at[row], 0, &type, sums.extent);
        to += stride;
    }
}

/* The first `count` rows go to the result, from `offset` bytes and `column` columns on. */
INLINE void finish_plainly(const ht_plain_epilogue *e, int64_t offset, int64_t column,
                           sum_rows sums, int64_t count)
{
    apply_steps(sums, (epilogue_steps){e->bias ? e->bias + column : NULL,
                                       .activation = e->relu ? HT_RELU : HT_NO_ACTIVATION});
    char *to = e->data + offset + column * (e->dtype == HT_F32 ? 4 : 2);
#ifdef HAS_BF16_NARROWING
    if (e->dtype == HT_BF16 && e->flushes) {
        round_rows(HT_BF16, to, e->row_stride, sums, count, true);
        return;
    }
#endif
    WITH_WIDE_TYPE(e->dtype, round_rows, to, e->row_stride, sums, count, false)
}
