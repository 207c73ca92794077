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
    ht_column_terms terms;
    const char *add;
    int64_t add_stride, add_rows; /* any further rows take the last one's */
    const decoder *add_type;
    ht_activation activation;
    bool for_f32;
    const float *gates; /* for a single row */
} epilogue_steps;

INLINE void multiply_rows_by(sum_rows sums, const float *from)
{
    f32v factors[SPAN_VECTORS];
    load_floats(factors, from, sums.extent);
    UNROLLED_FOR (row, sums.rows)
        UNROLLED_FOR (i, sums.extent.vectors)
            sums.at[row][i] *= factors[i];
}

INLINE void apply_steps(sum_rows sums, epilogue_steps steps)
{
    f32v addends[SPAN_VECTORS];
    if (steps.terms.scale)
        multiply_rows_by(sums, steps.terms.scale);
    if (steps.terms.bias) {
        load_floats(addends, steps.terms.bias, sums.extent);
        UNROLLED_FOR (row, sums.rows)
            UNROLLED_FOR (i, sums.extent.vectors)
                sums.at[row][i] += addends[i];
    }
    if (steps.add) {
        UNROLLED_FOR (row, sums.rows) {
            if (row > 0 && row < steps.add_rows)
                steps.add += steps.add_stride;
            decode_span(addends, steps.add, 0, steps.add_type, sums.extent);
            UNROLLED_FOR (i, sums.extent.vectors)
                sums.at[row][i] += addends[i];
        }
    }
    if (steps.activation != HT_NO_ACTIVATION) {
        UNROLLED_FOR (row, sums.rows)
            activate_span(sums.at[row], steps.activation, steps.for_f32, sums.extent);
    }
    if (steps.gates)
        multiply_rows_by(sums, steps.gates);
}

/* `position` is that of the first sum in the random stream. */
INLINE void round_row(char *to, const f32v *sums, uint64_t position, encoder *type, span extent)
{
    f32v values[SPAN_VECTORS];
    UNROLLED_FOR (i, SPAN_VECTORS)
        values[i] = sums[i % extent.vectors];
    encode_span(to, 0, values, position, type, extent);
}

INLINE void finish_rows(ht_dtype dtype, const ht_plain_epilogue *e, int64_t offset, int64_t column,
                        sum_rows sums, int64_t count, bool flushes)
{
    int64_t stride = e->row_stride;
    offset += column * ht_element_bytes(dtype);
    decoder add_type = make_decoder(dtype);
    apply_steps(sums, (epilogue_steps){ht_terms_from(e->terms, column),
                                       e->add ? e->add + offset : NULL, stride, count, &add_type,
                                       .activation = e->relu ? HT_RELU : HT_NO_ACTIVATION});
    encoder type = make_encoder(dtype, &(ht_encoding){0});
    type.meets_no_subnormals = flushes;
    char *to = e->data + offset;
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
#ifdef HAS_BF16_NARROWING
    if (e->dtype == HT_BF16 && e->flushes) {
        finish_rows(HT_BF16, e, offset, column, sums, count, true);
        return;
    }
#endif
    WITH_WIDE_TYPE(e->dtype, finish_rows, e, offset, column, sums, count, false)
}
