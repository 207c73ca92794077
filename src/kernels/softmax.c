#include "kernels/softmax.h"

#include "kernels/sum.h"
#include "kernels/vector/decode.h"
#include "kernels/vector/exp.h"
#include "kernels/vector/writer.h"

typedef struct {
    decoder type;
    const char *row;
    float sign;
} score_reader;

INLINE lanemask is_hidden(f32v score)
{
    return equal(score, splat(-INFINITY));
}

/* Scores times the sign. Hidden ones, and lanes past the row's end, are -inf. */
INLINE void read_scores(f32v *scores, const score_reader *reader, int64_t column, span extent)
{
    decode_span(scores, reader->row, column, &reader->type, extent);
    if (extent.vectors == 1)
        scores[0] = blend(first_lanes(extent.lanes), scores[0], splat(-INFINITY));
    if (reader->sign <= 0) {
        UNROLLED_FOR (i, extent.vectors)
            scores[i] = blend(is_hidden(scores[i]), scores[i], scores[i] * reader->sign);
    }
}

typedef struct {
    score_reader scores;
    f32v top;
    i32v size; /* above infinity's once there is a NaN, which `top` may lose */
} top_finder;

INLINE void find_in_span(void *state, int64_t column, span extent)
{
    top_finder *row = state;
    f32v scores[SPAN_VECTORS];
    read_scores(scores, &row->scores, column, extent);
    f32v top = scores[0];
    i32v size = (i32v)absolute(top);
    UNROLLED_FOR (i, extent.vectors - 1) {
        top = max(top, scores[i + 1]);
        size = max_int(size, (i32v)absolute(scores[i + 1]));
    }
    row->top = max(row->top, top);
    row->size = max_int(row->size, size);
}

INLINE void find_in_rows(ht_dtype dtype, float *tops, const ht_rows *scores, int64_t rows,
                         int64_t columns, ht_score_scale scale)
{
    top_finder state = {
        .scores = {.type = make_decoder_as(dtype, scores->dtype), .sign = scale.sign}};
    for (int64_t row = 0; row < rows; row++) {
        state.scores.row = ht_row(scores, row);
        state.top = splat(tops[row]);
        state.size = (i32v)absolute(state.top);
        for_each_span(find_in_span, &state, columns);
        /* Adding zero settles which of the two zeros is the top, in whatever order they come. */
        tops[row] = any(is_nan((f32v)state.size)) ? NAN : max_lanes(state.top) + 0.0F;
    }
}

static void find_tops(float *tops, const ht_rows *scores, int64_t rows, int64_t columns,
                      ht_score_scale scale)
{
    WITH_CONSTANT_TYPE(scores->dtype, find_in_rows, tops, scores, rows, columns, scale)
}

/* Scores are halved, so that no difference of two overflows. */
typedef struct {
    score_reader scores;
    f32v half_top, factor, sum;
    bool poisoned;
    int64_t next_tile; /* in bytes; it is fetched while this one is read from cache */
    writer out;
} exponentiator;

INLINE void exponentiate_span(void *state, int64_t column, span extent)
{
    exponentiator *row = state;
    f32v values[SPAN_VECTORS];
    read_scores(values, &row->scores, column, extent);
    prefetch_span(row->scores.row, column, row->next_tile, &row->scores.type, extent);
    if (__builtin_expect(row->poisoned, false)) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = blend(is_hidden(values[i]), splat(0), splat(NAN));
    } else {
        UNROLLED_FOR (i, extent.vectors)
            values[i] =
                exp2v(times(fmadd(values[i], splat(0.5F), -row->half_top), row->factor), EXP_FULL);
    }
    row->sum += extent.vectors == 1 ? values[0] : (values[0] + values[1]) + (values[2] + values[3]);
    write_span(&row->out, column, values, extent);
}

INLINE void exponentiate_rows(ht_dtype plain, const ht_destination *to, double *sums,
                              const ht_rows *scores, const float *tops, ht_score_scale scale)
{
    exponentiator state = {
        .scores = {.type = make_decoder_as(plain, scores->dtype), .sign = scale.sign},
        .next_tile = to->rows * scores->pitch,
        .factor = min(splat(scale.size * (2 * LOG2_E)), splat(FLT_MAX)),
        .out = make_writer_as(plain, false, to)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.scores.row = ht_row(scores, row);
        state.half_top = softmax_shift(splat(tops[row])) * 0.5F;
        state.poisoned = isnan(tops[row]);
        state.sum = splat(0);
        seek_row(&state.out, row);
        for_each_span(exponentiate_span, &state, to->columns);
        sums[row] += sum_lanes(state.sum);
    }
}

static void exponentiate(const ht_destination *to, double *sums, const ht_rows *scores,
                         const float *tops, ht_score_scale scale)
{
    WITH_CONSTANT_TYPE(plain_type(to, scores), exponentiate_rows, to, sums, scores, tops, scale)
}

static void raise_tops(float *tops, const float *maxima, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t lanes = ht_min(count - i, LANES);
        f32v top = load_first(tops + i, lanes);
        store_first(tops + i, blend(is_nan(top), top, max(top, load_first(maxima + i, lanes))),
                    lanes);
    }
}

static void weigh(float *weights, float *totals, const float *maxima, const float *sums,
                  const float *tops, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t lanes = ht_min(count - i, LANES);
        f32v maximum = load_first(maxima + i, lanes);
        f32v weight = softmax_shrink(maximum, load_first(tops + i, lanes));
        store_first(weights + i, blend(is_hidden(maximum), splat(HT_ABSENT), weight), lanes);
        f32v sum = sums ? load_first(sums + i, lanes) : splat(1);
        if (totals)
            store_first(totals + i, fmadd(weight, sum, load_first(totals + i, lanes)), lanes);
    }
}

static void divide(float *weights, const float *totals, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t lanes = ht_min(count - i, LANES);
        f32v total = load_first(totals + i, lanes), weight = load_first(weights + i, lanes) / total;
        store_first(weights + i, blend(equal(total, splat(0)), splat(HT_ABSENT), weight), lanes);
    }
}

/* For x of at least 1, or NaN: 2 atanh((m - 1) / (m + 1)), where x is m times a power of two. */
INLINE f32v logarithm(f32v x)
{
    static const float series[] = {2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2};
    const float ln_2 = 0.693147181F;
    const int32_t root_half = 0x3F3504F3;
    i32v exponent = ((i32v)x - root_half) >> 23;
    f32v m = (f32v)((u32v)x - ((u32v)exponent << 23)), s = (m - 1) / (m + 1);
    return blend(is_nan(x), x,
                 fmadd(to_float(exponent), splat(ln_2), s * polynomial(s * s, series, 4)));
}

static void add_logarithms(float *tops, const float *totals, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t lanes = ht_min(count - i, LANES);
        f32v total = max(splat(1), load_first(totals + i, lanes));
        store_first(tops + i, load_first(tops + i, lanes) + logarithm(total), lanes);
    }
}

const ht_softmax_kernels HT_HERE(ht_softmax_kernels) = {.find_tops = find_tops,
                                                        .exponentiate = exponentiate,
                                                        .raise = raise_tops,
                                                        .weigh = weigh,
                                                        .divide = divide,
                                                        .add_logarithms = add_logarithms};
