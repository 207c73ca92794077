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

/* The first steps, which rows share. The terms start at the span's first column. */
INLINE void apply_terms(sum_rows sums, ht_column_terms terms)
{
    f32v values[SPAN_VECTORS];
    if (terms.scale) {
        load_floats(values, terms.scale, sums.extent);
        UNROLLED_FOR (row, sums.rows)
            UNROLLED_FOR (i, sums.extent.vectors)
                sums.at[row][i] *= values[i];
    }
    if (terms.bias) {
        load_floats(values, terms.bias, sums.extent);
        UNROLLED_FOR (row, sums.rows)
            UNROLLED_FOR (i, sums.extent.vectors)
                sums.at[row][i] += values[i];
    }
}

/* What follows for one row, before the rounding. `add` and `gates` are at the span, or NULL. */
typedef struct {
    const decoder *add_type;
    const char *add;
    ht_activation activation;
    bool for_f32;
    const float *gates;
} epilogue_steps;

INLINE void apply_steps(f32v *sums, epilogue_steps steps, span extent)
{
    f32v values[SPAN_VECTORS];
    if (steps.add) {
        decode_span(values, steps.add, 0, steps.add_type, extent);
        UNROLLED_FOR (i, extent.vectors)
            sums[i] += values[i];
    }
    if (steps.activation != HT_NO_ACTIVATION)
        activate_span(sums, steps.activation, steps.for_f32, extent);
    if (steps.gates) {
        load_floats(values, steps.gates, extent);
        UNROLLED_FOR (i, extent.vectors)
            sums[i] *= values[i];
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

INLINE void finish_rows(ht_dtype dtype, const ht_plain_epilogue *e, int64_t offset, sum_rows sums,
                        int64_t count, bool flushes)
{
    decoder add_type = make_decoder(dtype);
    encoder type = make_encoder(dtype, &(ht_encoding){0});
    type.meets_no_subnormals = flushes;
    char *to = e->data;
    const char *add = e->add;
    int64_t stride = e->row_stride;
    epilogue_steps steps = {&add_type, .activation = e->relu ? HT_RELU : HT_NO_ACTIVATION};
    UNROLLED_FOR (row, sums.rows) {
        if (row == 0 || row < count) {
            steps.add = add ? add + offset : NULL;
            apply_steps(sums.at[row], steps, sums.extent);
            round_row(to + offset, sums.at[row], 0, &type, sums.extent);
        }
        offset += stride;
    }
}

/* The first `count` rows go to the result, from `offset` bytes and `column` columns on. */
INLINE void finish_plainly(const ht_plain_epilogue *e, int64_t offset, int64_t column,
                           sum_rows sums, int64_t count)
{
    apply_terms(sums, ht_terms_from(e->terms, column));
    offset += column * (e->dtype == HT_F32 ? 4 : 2);
#ifdef HAS_BF16_NARROWING
    if (e->dtype == HT_BF16 && e->flushes) {
        finish_rows(HT_BF16, e, offset, sums, count, true);
        return;
    }
#endif
    WITH_WIDE_TYPE(e->dtype, finish_rows, e, offset, sums, count, false)
}
