/* Decodes and encodes dense rows, with loops of their own for the commonest pairs of types. */
#include "formats/kernels/cast.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/integers.h"
#include "formats/kernels/widen.h"

INLINE f32v decode_non_value(i32v code, ht_dtype dtype)
{
    if (dtype == HT_BOOL)
        return blend(less_int(splat_int(0), code), splat(0), splat(-INFINITY));
    f32v power = (f32v)max_int(code << 23, splat_int(1 << 22));
    return blend(less_int(code, splat_int(0xFF)), power, splat(NAN));
}

typedef struct {
    decoder type;
    const char *from;
    writer out;
} caster;

INLINE void read_span(void *state, int64_t column, span extent)
{
    caster *row = state;
    f32v values[SPAN_VECTORS];
    if (row->type.kind < HT_E8M0) {
        decode_span(values, row->from, column, &row->type, extent);
    } else if (row->type.kind >= HT_I8) {
        decode_integer_span(values, row->from, column, row->type.kind, extent);
    } else { /* these come as HT_NO_TYPE, so no span is ragged */
        UNROLLED_FOR (i, extent.vectors) {
            u32v codes = load_bytes(row->from + column + i * LANES, (size_t)extent.lanes);
            values[i] = decode_non_value((i32v)widen_u8(codes), row->type.kind);
        }
    }
    store_floats(row->out.row + column * (int64_t)sizeof(float), values, extent);
}

INLINE void read_rows_as(ht_dtype kind, ht_rows to, ht_rows from, int64_t rows, int64_t columns)
{
    caster state = {.type = make_decoder_as(kind, from.dtype)};
    for (int64_t row = 0; row < rows; row++) {
        state.from = ht_row(&from, row);
        state.out.row = ht_row(&to, row);
        for_each_span_of(kind, read_span, &state, columns);
    }
}

APART void read_rows(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns)
{
    if (ht_runs_on(to, columns) && ht_runs_on(from, columns)) {
        columns *= rows;
        rows = 1;
    }
    if (ht_is_fp8(from->dtype))
        read_rows_as(ANY_FP8, *to, *from, rows, columns);
    else
        WITH_CONSTANT_TYPE(from->dtype, read_rows_as, *to, *from, rows, columns)
}

static void decode(float *to, int64_t pitch, const ht_rows *from, int64_t rows, int64_t columns)
{
    ht_rows floats = ht_f32_rows(to, pitch);
    read_rows(&floats, from, rows, columns);
}

INLINE void cast_span(void *state, int64_t column, span extent)
{
    caster *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    write_span(&row->out, column, values, extent);
}

INLINE void cast_rows(ht_dtype from_kind, ht_dtype to_kind, bool stochastic,
                      const ht_destination *to, ht_rows from)
{
    caster state = {.type = make_decoder_as(from_kind, from.dtype),
                    .out = make_writer_as(to_kind, stochastic, to)};
    for (int64_t row = 0; row < state.out.to.rows; row++) {
        state.from = ht_row(&from, row);
        seek_row(&state.out, row);
        for_each_span_of(stochastic ? HT_NO_TYPE : from_kind, cast_span, &state,
                         state.out.to.columns);
    }
}

INLINE void round_to_half(ht_dtype from_kind, bool stochastic, const ht_destination *to,
                          const ht_rows *from)
{
    if (to->at.dtype == HT_F16)
        cast_rows(from_kind, HT_F16, stochastic, to, *from);
    else
        cast_rows(from_kind, HT_BF16, stochastic, to, *from);
}

APART void narrow_f32(const ht_destination *to, const ht_rows *from)
{
    if (to->encoding.stochastic)
        round_to_half(HT_F32, true, to, from);
    else
        round_to_half(HT_F32, false, to, from);
}

APART void round_to_nearest(const ht_destination *to, const ht_rows *from)
{
    if (ht_is_fp8(to->at.dtype))
        cast_rows(HT_NO_TYPE, ANY_FP8, false, to, *from);
    else
        round_to_half(HT_NO_TYPE, false, to, from);
}

APART void cast_any(const ht_destination *to, const ht_rows *from)
{
    cast_rows(HT_NO_TYPE, HT_NO_TYPE, false, to, *from);
}

INLINE void int8_span(void *state, int64_t column, span extent)
{
    caster *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    write_int8_span(&row->out, column, values, extent);
}

APART void round_to_int8(const ht_destination *to, const ht_rows *from)
{
    caster state = {.type = make_decoder(from->dtype), .out = make_int8_writer(to)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.from = ht_row(from, row);
        seek_row(&state.out, row);
        for_each_span(int8_span, &state, to->columns);
    }
}

static void cast(const ht_destination *to, const ht_rows *from)
{
    ht_destination joined;
    if (to->rows > 1 && ht_can_join_rows(to, from)) {
        joined = ht_destination_part(to, 0, 1, 0, to->rows * to->columns);
        to = &joined;
    }
    if (to->at.dtype == HT_I8) {
        round_to_int8(to, from);
        return;
    }
    if (ht_is_fp8(from->dtype) && HT_HERE(ht_widen_kernels).widen(to, from, 1))
        return;
    ht_dtype result = to->encoding.saturate == HT_SATURATE_ON ? HT_NO_TYPE : to->at.dtype;
    if (result == HT_F32)
        read_rows(&to->at, from, to->rows, to->columns);
    else if ((result == HT_F16 || result == HT_BF16) && from->dtype == HT_F32)
        narrow_f32(to, from);
    else if (result == HT_NO_TYPE || to->encoding.stochastic)
        cast_any(to, from);
    else
        round_to_nearest(to, from);
}

const ht_cast_kernels HT_HERE(ht_cast_kernels) = {.cast = cast, .decode = decode};
