#include "kernels/cast.h"

#include "kernels/vector/decode.h"
#include "kernels/vector/writer.h"
#include "kernels/widen.h"

typedef struct {
    decoder type;
    const char *from;
    writer out;
} caster;

INLINE void cast_span(void *state, int64_t column, span extent)
{
    caster *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    write_span(&row->out, column, values, extent);
}

INLINE void cast_rows(ht_dtype from_kind, ht_dtype to_kind, bool stochastic,
                      const ht_destination *to, const ht_rows *from)
{
    caster state = {.type = make_decoder_as(from_kind, from->dtype),
                    .out = make_writer_as(to_kind, stochastic, to)};
    ht_rows source = *from;
    for (int64_t row = 0; row < state.out.to.rows; row++) {
        state.from = ht_row(&source, row);
        seek_row(&state.out, row);
        if (to_kind == HT_NO_TYPE || to_kind == ANY_FP8 || stochastic)
            for_each_span(cast_span, &state, state.out.to.columns);
        else
            for_each_light_span(cast_span, &state, state.out.to.columns);
    }
}

APART void cast_any(const ht_destination *to, const ht_rows *from)
{
    cast_rows(HT_NO_TYPE, HT_NO_TYPE, false, to, from);
}

INLINE void cast_to_nearest(ht_dtype to_kind, const ht_destination *to, const ht_rows *from){
    WITH_CONSTANT_KIND(from->dtype, cast_rows, to_kind, false, to, from)}

INLINE void cast_f32_stochastically(ht_dtype to_kind, const ht_destination *to, const ht_rows *from)
{
    cast_rows(HT_F32, to_kind, true, to, from);
}

static void cast(const ht_destination *to, const ht_rows *from)
{
    ht_destination joined;
    if (to->rows > 1 && ht_can_join_rows(to, from)) {
        joined = ht_destination_part(to, 0, 1, 0, to->rows * to->columns);
        to = &joined;
    }
    if (ht_is_fp8(from->dtype) && HT_HERE(ht_widen_kernels).widen(to, from, 1))
        return;
    if (is_rounded(to, false))
        WITH_CONSTANT_KIND(to->at.dtype, cast_to_nearest, to, from)
    else if (is_rounded(to, true) && from->dtype == HT_F32)
        WITH_CONSTANT_KIND(to->at.dtype, cast_f32_stochastically, to, from)
    else
        cast_any(to, from);
}

typedef struct {
    decoder type;
    const char *from;
    float *to;
} reader;

INLINE f32v decode_non_value(i32v code, ht_dtype dtype)
{
    if (dtype == HT_BOOL)
        return blend(less_int(splat_int(0), code), splat(0), splat(-INFINITY));
    f32v power = (f32v)max_int(code << 23, splat_int(1 << 22));
    return blend(less_int(code, splat_int(0xFF)), power, splat(NAN));
}

INLINE void read_span(void *state, int64_t column, span extent)
{
    reader *row = state;
    f32v values[SPAN_VECTORS];
    if (row->type.kind < HT_E8M0) {
        decode_span(values, row->from, column, &row->type, extent);
    } else {
        UNROLLED_FOR (i, extent.vectors) {
            u32v codes = load_bytes(row->from + column + i * LANES, (size_t)extent.lanes);
            values[i] = decode_non_value((i32v)widen_u8(codes), row->type.kind);
        }
    }
    store_floats(row->to + column, values, extent);
}

INLINE void decode_rows(ht_dtype kind, float *to, int64_t pitch, ht_rows from, int64_t rows,
                        int64_t columns)
{
    reader state = {.type = make_decoder_as(kind, from.dtype)};
    for (int64_t row = 0; row < rows; row++) {
        state.from = ht_row(&from, row);
        state.to = to + row * pitch;
        for_each_light_span(read_span, &state, columns);
    }
}

static void decode(float *to, int64_t pitch, const ht_rows *from, int64_t rows, int64_t columns)
{
    if (pitch == columns && ht_runs_on(from, columns)) {
        columns *= rows;
        rows = 1;
    }
    WITH_CONSTANT_TYPE(from->dtype, decode_rows, to, pitch, *from, rows, columns)
}

const ht_cast_kernels HT_HERE(ht_cast_kernels) = {.cast = cast, .decode = decode};
