#include "kernels/sum.h"

#include "kernels/vector/activation.h"
#include "kernels/vector/decode.h"
#include "kernels/vector/writer.h"

typedef struct {
    const char *values;
    const decoder *type;
    float weight;
} row_term;

typedef struct {
    const row_term *first, *end;
    ht_activation activation;
    bool for_f32;
    writer out;
} adder;

INLINE void sum_span(void *state, int64_t column, span extent)
{
    adder *row = state;
    f32v sums[SPAN_VECTORS], values[SPAN_VECTORS];
    UNROLLED_FOR (i, extent.vectors)
        sums[i] = splat(-0.0F); /* which changes nothing that is added to it */
    for (const row_term *term = row->first; term < row->end; term++) {
        decode_span(values, term->values, column, term->type, extent);
        UNROLLED_FOR (i, extent.vectors)
            sums[i] = fmadd(values[i], splat(term->weight), sums[i]);
    }
    activate_span(sums, row->activation, row->for_f32, extent);
    write_span(&row->out, column, sums, extent);
}

/* Returns how many terms the row has. */
INLINE int gather_terms(row_term *present, const ht_term *terms, const decoder *types, int count,
                        int64_t row)
{
    int kept = 0;
    for (int i = 0; i < count; i++) {
        float weight = terms[i].row_weights ? terms[i].row_weights[row] : terms[i].weight;
        present[kept] = (row_term){ht_row(&terms[i].values, row), &types[i], weight};
        kept += !(terms[i].row_weights && weight == 0 && signbit(weight));
    }
    return kept;
}

static void sum(const ht_destination *to, const ht_term *terms, int count, ht_activation activation,
                bool for_f32)
{
    decoder types[HT_MOST_TERMS];
    for (int i = 0; i < count; i++)
        types[i] = make_decoder(terms[i].values.dtype);
    row_term present[HT_MOST_TERMS];
    adder state = {
        .first = present, .activation = activation, .for_f32 = for_f32, .out = make_writer(to)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.end = present + gather_terms(present, terms, types, count, row);
        seek_row(&state.out, to, row);
        if (state.end > present)
            for_each_span(sum_span, &state, to->columns);
        else
            memset(state.out.row, 0, (size_t)(to->columns * ht_element_bytes(to->at.dtype)));
    }
}

const ht_sum_kernels HT_HERE(ht_sum_kernels) = {.sum = sum};
