/* The rotation, for pairs in the two halves of a row and for pairs of neighbours. A row is a span
 * or two, so each span is taken down a run of rows, which share the work of finding its extent. */
#include "elementwise/kernels/rope.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/writer.h"

enum {
    RUN_ROWS = 16 /* where the heads do not make the run */
};

typedef struct {
    bool interleaved;
    decoder type, cos_type, sin_type;
    const char *x, *cos, *sin;
    int64_t x_gap, out_gap; /* in bytes, from the first members to the second */
    uint64_t position_gap;
    writer out;
    int64_t run;
    ht_rope_steps steps;
} turner;

/* The sine is negated for the first member of a pair. */
INLINE f32v turned(f32v own, f32v partner, f32v cosine, f32v sine)
{
    return fmadd(own, cosine, times(partner, sine));
}

INLINE void turn_halves(turner *row, int64_t column, span extent)
{
    f32v a[SPAN_VECTORS], b[SPAN_VECTORS], cosines[SPAN_VECTORS], sines[SPAN_VECTORS];
    decode_span(a, row->x, column, &row->type, extent);
    decode_span(b, row->x + row->x_gap, column, &row->type, extent);
    decode_span(cosines, row->cos, column, &row->cos_type, extent);
    decode_span(sines, row->sin, column, &row->sin_type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        f32v first = turned(a[i], b[i], cosines[i], -sines[i]);
        b[i] = turned(b[i], a[i], cosines[i], sines[i]);
        a[i] = first;
    }
    write_span(&row->out, column, a, extent);
    encode_span(row->out.row + row->out_gap, column, b, row->out.position + row->position_gap,
                &row->out.type, extent);
}

/* A vector of the tables serves two of `x`. */
INLINE void turn_neighbours(turner *row, int64_t column, span extent)
{
    f32v values[SPAN_VECTORS], cosines[SPAN_VECTORS], sines[SPAN_VECTORS];
    span pairs = RAGGED_SPAN((extent.vectors + 1) / 2, span_elements(extent) / 2);
    decode_span(values, row->x, column, &row->type, extent);
    decode_span(cosines, row->cos, column / 2, &row->cos_type, pairs);
    decode_span(sines, row->sin, column / 2, &row->sin_type, pairs);
    u32v first_signs = (u32v)~lane_numbers() << 31;
    UNROLLED_FOR (i, extent.vectors) {
        i32v pair = (lane_numbers() + i % 2 * LANES) >> 1;
        f32v sine = (f32v)((u32v)permute(sines[i / 2], pair) ^ first_signs);
        values[i] = turned(values[i], permute(values[i], lane_numbers() ^ 1),
                           permute(cosines[i / 2], pair), sine);
    }
    write_span(&row->out, column, values, extent);
}

INLINE void turn_span(void *state, int64_t column, span extent)
{
    turner row = *(turner *)state;
    for (int64_t left = row.run;;) {
        if (row.interleaved)
            turn_neighbours(&row, column, extent);
        else
            turn_halves(&row, column, extent);
        if (--left == 0)
            return;
        row.x += row.steps.x;
        row.cos += row.steps.cos;
        row.sin += row.steps.sin;
        row.out.row += row.steps.out;
        row.out.position += row.steps.position;
    }
}

/* `plain` is the type of `x` and the result, and `table_kind` that of both tables. */
INLINE void turn_rows(ht_dtype plain, ht_dtype table_kind, bool interleaved,
                      const ht_rotation *given)
{
    const ht_destination *to = given->to;
    turner state = {.interleaved = interleaved,
                    .type = make_decoder_as(plain, given->x->dtype),
                    .cos_type = make_decoder_as(table_kind, given->cos.dtype),
                    .sin_type = make_decoder_as(table_kind, given->sin.dtype),
                    .out = make_writer_as(plain, false, to),
                    .steps = given->head_steps};
    if (!interleaved) {
        state.x_gap = given->x[1].data - given->x->data;
        state.out_gap = to[1].at.data - to->at.data;
        state.position_gap = to[1].encoding.position - to->encoding.position;
    }
    bool has_heads = given->heads > 1;
    if (!has_heads)
        state.steps = (ht_rope_steps){to->at.pitch, given->x->pitch, given->cos.pitch,
                                      given->sin.pitch, to->encoding.row_pitch};
    for (int64_t row = 0; row < to->rows; row += has_heads ? 1 : RUN_ROWS) {
        state.run = has_heads ? given->heads : ht_min(to->rows - row, RUN_ROWS);
        state.x = ht_row(given->x, row);
        state.cos = ht_row(&given->cos, row);
        state.sin = ht_row(&given->sin, row);
        seek_row(&state.out, row);
        for_each_span_of(plain, turn_span, &state, to->columns);
    }
}

INLINE void turn_as(bool interleaved, const ht_rotation *rotation)
{
    ht_dtype plain = plain_type(rotation->to, rotation->x), tables = rotation->cos.dtype;
    if (rotation->sin.dtype != tables)
        plain = HT_NO_TYPE;
    if (plain != HT_NO_TYPE && tables == HT_F32)
        WITH_WIDE_TYPE(plain, turn_rows, HT_F32, interleaved, rotation)
    else if (plain == HT_F16 && tables == HT_F16)
        turn_rows(HT_F16, HT_F16, interleaved, rotation);
    else if (plain == HT_BF16 && tables == HT_BF16)
        turn_rows(HT_BF16, HT_BF16, interleaved, rotation);
    else
        turn_rows(HT_NO_TYPE, HT_NO_TYPE, interleaved, rotation);
}

static void turn(const ht_rotation *rotation)
{
    if (rotation->interleaved)
        turn_as(true, rotation);
    else
        turn_as(false, rotation);
}

const ht_rope_kernels HT_HERE(ht_rope_kernels) = {.turn = turn};
