/* Weighted sums of rows: a loop for any terms and activation, and a lighter one for two terms. */
#include "elementwise/kernels/sum.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/writer.h"
#include "vector/activation.h"
#include "vector/mean.h"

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

/* Two more kinds (span.h), for terms that repeat or cycle. They borrow types that no term has. */
#define REPEATED HT_E8M0
#define CYCLIC HT_BOOL

typedef struct {
    decoder type;
    const char *values;
    float weight, repeated;
} row_term;

INLINE row_term make_row_term(ht_dtype kind, const ht_term *term)
{
    if (kind == HT_NO_TYPE && term->repeats)
        return (row_term){.type = {.kind = REPEATED}};
    return (row_term){.type = make_decoder_as(kind, term->values.dtype)};
}

INLINE void seek_term(row_term *at, const ht_term *term, int64_t row)
{
    at->values = ht_row(&term->values, row);
    at->weight = weight_of(term, row);
    if (at->type.kind == REPEATED) {
        f32v first;
        decoder type = make_decoder(term->values.dtype);
        decode_span(&first, at->values, 0, &type, VECTOR_SPAN(1));
        at->repeated = first[0];
    }
}

INLINE void read_term(f32v *values, const row_term *term, int64_t column, span extent)
{
    if (term->type.kind == REPEATED) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = splat(term->repeated);
    } else {
        decode_span(values, term->values, column, &term->type, extent);
    }
}

typedef struct {
    const row_term *first, *unlike, *end;
    decoder shared; /* by the terms before `unlike`, which is often a wider bias */
    ht_activation activation;
    bool for_f32;
    float largest;
    writer out;
} adder;

INLINE void add_term(f32v *sums, const row_term *term, int64_t column, span extent)
{
    f32v values[SPAN_VECTORS];
    if (term->type.kind == CYCLIC) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] =
                load((const float *)term->values + (size_t)(column + i * LANES) % HT_PANEL_WIDTH);
    } else {
        read_term(values, term, column, extent);
    }
    prefetch_span(term->values, column, PREFETCH_BYTES, &term->type, extent);
    UNROLLED_FOR (i, extent.vectors)
        sums[i] = fmadd(values[i], splat(term->weight), sums[i]);
}

/* For one vector of a mean. Where all its terms are finite, an infinity is the sum's own. */
static __attribute__((noinline, cold)) f32v limit_mean(f32v mean, const row_term *term,
                                                       const row_term *end, float largest,
                                                       int64_t column, int64_t lanes)
{
    f32v probe = splat(0);
    for (; term < end; term++) {
        f32v value;
        read_term(&value, term, column, VECTOR_SPAN(lanes));
        probe += value * 0;
    }
    f32v finite = max(splat(-FLT_MAX), min(splat(FLT_MAX), mean));
    return pull_back(blend(is_nan(probe), mean, finite), largest, F32_MEAN_ERROR);
}

INLINE void sum_span(void *state, int64_t column, span extent)
{
    adder *row = state;
    f32v sums[SPAN_VECTORS];
    UNROLLED_FOR (i, extent.vectors)
        sums[i] = splat(-0.0F); /* which changes nothing that is added to it */
    const row_term *term = row->first;
    for (; term < row->unlike; term++)
        add_term(sums, &(row_term){row->shared, term->values, term->weight, 0}, column, extent);
    for (; term < row->end; term++)
        add_term(sums, term, column, extent);
    if (row->largest > 0)
        UNROLLED_FOR (i, extent.vectors)
            if (any(less(splat(row->largest), absolute(sums[i]))))
                sums[i] =
                    limit_mean(sums[i], row->first, row->end, row->largest, column + i * LANES,
                               ht_min(span_elements(extent) - i * LANES, LANES));
    activate_span(sums, row->activation, row->for_f32, extent);
    write_span(&row->out, column, sums, extent);
}

/* `plain` is the type of the first term and of the result, or HT_NO_TYPE. */
INLINE void sum_rows(ht_dtype plain, const ht_destination *to, const ht_term *terms, int count,
                     ht_activation activation, bool for_f32, float largest)
{
    row_term each[HT_MOST_TERMS], present[HT_MOST_TERMS];
    int alike = 0;
    for (int i = 0; i < count; i++) {
        each[i] = make_row_term(HT_NO_TYPE, &terms[i]);
        if (terms[i].cycles)
            each[i].type = (decoder){.kind = CYCLIC};
        alike += alike == i && each[i].type.kind == terms->values.dtype;
    }
    adder state = {.first = present,
                   .shared = make_decoder_as(plain, terms->values.dtype),
                   .activation = activation,
                   .for_f32 = for_f32,
                   .largest = largest,
                   .out = make_writer_as(plain, false, to)};
    for (int64_t row = 0; row < to->rows; row++) {
        row_term *end = present;
        state.unlike = present;
        for (int i = 0; i < count; i++) {
            if (is_absent(&terms[i], row))
                continue;
            end->type = each[i].type;
            seek_term(end++, &terms[i], row);
            state.unlike += i < alike;
        }
        state.end = end;
        seek_row(&state.out, row);
        if (end > present)
            for_each_span(sum_span, &state, state.out.to.columns);
        else
            memset(state.out.row, 0, (size_t)(to->columns * ht_element_bytes(to->at.dtype)));
    }
}

APART void sum_any(const ht_destination *to, const ht_term *terms, int count,
                   ht_activation activation, bool for_f32, float largest)
{
    ht_dtype plain = plain_type(to, &terms->values);
    if (plain == HT_F16)
        sum_rows(HT_F16, to, terms, count, activation, false, largest);
    else if (plain == HT_BF16)
        sum_rows(HT_BF16, to, terms, count, activation, false, largest);
    else if (plain == HT_F32)
        sum_rows(HT_F32, to, terms, count, activation, for_f32, largest);
    else
        sum_rows(HT_NO_TYPE, to, terms, count, activation, for_f32, largest);
}

/* Two terms are so little work that the loop over them, and each branch on a type, would show. */
typedef struct {
    row_term x, y;
    writer out;
} pair_adder;

INLINE void pair_span(void *state, int64_t column, span extent)
{
    pair_adder *row = state;
    f32v x[SPAN_VECTORS], y[SPAN_VECTORS];
    read_term(x, &row->x, column, extent);
    read_term(y, &row->y, column, extent);
    UNROLLED_FOR (i, extent.vectors)
        x[i] = fmadd(y[i], splat(row->y.weight), times(x[i], splat(row->x.weight)));
    write_span(&row->out, column, x, extent);
}

/* `x_kind` is also the result's. */
INLINE void sum_pair(ht_dtype y_kind, ht_dtype x_kind, bool stochastic, const ht_destination *to,
                     const ht_term *terms)
{
    const ht_term x = terms[0], y = terms[1];
    pair_adder state = {.x = make_row_term(x_kind, &x),
                        .y = make_row_term(y_kind, &y),
                        .out = make_writer_as(x_kind, stochastic, to)};
    for (int64_t row = 0; row < state.out.to.rows; row++) {
        seek_term(&state.x, &x, row);
        seek_term(&state.y, &y, row);
        seek_row(&state.out, row);
        for_each_span(pair_span, &state, state.out.to.columns);
    }
}

/* `dtype` is that of the first term and the result. A second term of the same type is usual. */
INLINE void sum_wide_pair(ht_dtype dtype, const ht_destination *to, const ht_term *terms)
{
    if (terms[1].values.dtype != dtype || terms[1].repeats)
        sum_pair(HT_NO_TYPE, dtype, false, to, terms);
    else if (dtype != HT_F32 && to->encoding.stochastic)
        sum_pair(dtype, dtype, true, to, terms);
    else
        sum_pair(dtype, dtype, false, to, terms);
}

static bool has_absent_row(const ht_term *term, int64_t rows)
{
    i32v lowest = {0};
    for (int64_t row = 0; term->row_weights && row < rows; row += LANES)
        lowest =
            min_int(lowest, (i32v)load_first(term->row_weights + row, ht_min(rows - row, LANES)));
    return any(less_int(lowest, splat_int(INT32_MIN + 1)));
}

static void sum(const ht_destination *to, const ht_term *terms, int count, ht_activation activation,
                bool for_f32, float largest)
{
    if (largest > 0 || activation != HT_NO_ACTIVATION || count != 2 || terms[0].repeats ||
        terms[1].cycles || has_absent_row(&terms[0], to->rows) ||
        has_absent_row(&terms[1], to->rows)) {
        sum_any(to, terms, count, activation, for_f32, largest);
        return;
    }
    ht_dtype dtype = to->at.dtype;
    bool alike =
        terms[0].values.dtype == dtype && terms[1].values.dtype == dtype && !terms[1].repeats;
    if (plain_type(to, &terms[0].values) != HT_NO_TYPE ||
        (alike && ht_element_bytes(dtype) == 2 && is_rounded(to, true)))
        WITH_WIDE_TYPE(dtype, sum_wide_pair, to, terms)
    else
        sum_pair(HT_NO_TYPE, HT_NO_TYPE, false, to, terms);
}

const ht_sum_kernels HT_HERE(ht_sum_kernels) = {.sum = sum};
