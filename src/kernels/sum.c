#include "kernels/sum.h"

#include "kernels/vector/activation.h"
#include "kernels/vector/decode.h"
#include "kernels/vector/writer.h"

/* With several streams and an activation to wait for, the CPU's own prefetching falls behind. */
enum {
    PREFETCH_BYTES = 1024
};

INLINE float weight_of(const ht_term *term, int64_t row)
{
    return term->row_weights ? term->row_weights[row] : term->weight;
}

INLINE bool is_absent(const ht_term *term, int64_t row)
{
    return term->row_weights && ((const uint32_t *)term->row_weights)[row] == SIGN_BIT;
}

typedef struct {
    const char *values;
    const decoder *type;
    float weight;
} row_term;

typedef struct {
    const row_term *first, *unlike, *end;
    ht_dtype shared; /* of the terms before `unlike`, which is often a wider bias */
    ht_activation activation;
    bool for_f32;
    writer out;
} adder;

INLINE void add_terms(ht_dtype shared, f32v *sums, const row_term *first, const row_term *end,
                      int64_t column, span extent)
{
    for (const row_term *term = first; term < end; term++) {
        f32v values[SPAN_VECTORS];
        decoder type = shared == HT_NO_TYPE ? *term->type : make_decoder(shared);
        decode_span(values, term->values, column, &type, extent);
        prefetch_span(term->values, column, PREFETCH_BYTES, &type, extent);
        UNROLLED_FOR (i, extent.vectors)
            sums[i] = fmadd(values[i], splat(term->weight), sums[i]);
    }
}

INLINE void sum_span(void *state, int64_t column, span extent)
{
    adder *row = state;
    f32v sums[SPAN_VECTORS];
    UNROLLED_FOR (i, extent.vectors)
        sums[i] = splat(-0.0F); /* which changes nothing that is added to it */
    const row_term *rest = extent.vectors > 1 ? row->unlike : row->first;
    WITH_CONSTANT_TYPE(row->shared, add_terms, sums, row->first, rest, column, extent)
    add_terms(HT_NO_TYPE, sums, rest, row->end, column, extent);
    activate_span(sums, row->activation, row->for_f32, extent);
    write_span(&row->out, column, sums, extent);
}

static void sum_any(const ht_destination *to, const ht_term *terms, int count,
                    ht_activation activation, bool for_f32)
{
    decoder types[HT_MOST_TERMS];
    for (int i = 0; i < count; i++)
        types[i] = make_decoder(terms[i].values.dtype);
    row_term present[HT_MOST_TERMS];
    adder state = {.first = present,
                   .shared = terms[0].values.dtype,
                   .activation = activation,
                   .for_f32 = for_f32,
                   .out = make_writer(to)};
    for (int64_t row = 0; row < to->rows; row++) {
        row_term *end = present;
        for (int i = 0; i < count; i++)
            if (!is_absent(&terms[i], row))
                *end++ =
                    (row_term){ht_row(&terms[i].values, row), &types[i], weight_of(&terms[i], row)};
        state.end = end;
        for (state.unlike = present;
             state.unlike < end && state.unlike->type->dtype == state.shared;)
            state.unlike++;
        seek_row(&state.out, to, row);
        if (end > present)
            for_each_span(sum_span, &state, to->columns);
        else
            memset(state.out.row, 0, (size_t)(to->columns * ht_element_bytes(to->at.dtype)));
    }
}

/* Two terms are so little work that the loop over them, and each branch on a type, would show. */
typedef struct {
    decoder x_type, y_type;
    const char *x, *y;
    f32v a, b;
    writer out;
} pair_adder;

INLINE void pair_span(void *state, int64_t column, span extent)
{
    pair_adder *row = state;
    f32v x[SPAN_VECTORS], y[SPAN_VECTORS];
    decode_span(x, row->x, column, &row->x_type, extent);
    decode_span(y, row->y, column, &row->y_type, extent);
    UNROLLED_FOR (i, extent.vectors)
        x[i] = fmadd(y[i], row->b, x[i] * row->a);
    write_span(&row->out, column, x, extent);
}

/* `shared` is the type of both terms and of the result, or HT_NO_TYPE. */
INLINE void sum_pair(ht_dtype shared, const ht_destination *to, const ht_term *terms)
{
    pair_adder state = {.x_type = make_decoder(known_or(shared, terms[0].values.dtype)),
                        .y_type = make_decoder(known_or(shared, terms[1].values.dtype)),
                        .out = make_typed_writer(to, known_or(shared, to->at.dtype))};
    for (int64_t row = 0; row < to->rows; row++) {
        state.x = ht_row(&terms[0].values, row);
        state.y = ht_row(&terms[1].values, row);
        state.a = splat(weight_of(&terms[0], row));
        state.b = splat(weight_of(&terms[1], row));
        seek_row(&state.out, to, row);
        for_each_span(pair_span, &state, to->columns);
    }
}

static bool is_whole_pair(const ht_term *terms, int count, int64_t rows)
{
    bool whole = count == 2;
    for (int64_t row = 0; whole && row < rows; row++)
        whole = !is_absent(&terms[0], row) && !is_absent(&terms[1], row);
    return whole;
}

static void sum(const ht_destination *to, const ht_term *terms, int count, ht_activation activation,
                bool for_f32)
{
    if (activation != HT_NO_ACTIVATION || !is_whole_pair(terms, count, to->rows)) {
        sum_any(to, terms, count, activation, for_f32);
        return;
    }
    bool same = terms[0].values.dtype == to->at.dtype && terms[1].values.dtype == to->at.dtype;
    WITH_CONSTANT_TYPE(same ? to->at.dtype : HT_NO_TYPE, sum_pair, to, terms)
}

const ht_sum_kernels HT_HERE(ht_sum_kernels) = {.sum = sum};
