/* A softmax in two passes: each row's top score, and then its exponentials. */
#include "ipu/kernels/softmax.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/writer.h"
#include "vector/exp.h"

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
    int64_t next_tile; /* in bytes; it is prefetched while this one is read from cache */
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

const ht_softmax_kernels HT_HERE(ht_softmax_kernels) = {.find_tops = find_tops,
                                                        .exponentiate = exponentiate};
