#include "kernels/cast.h"

#include "kernels/vector/decode.h"
#include "kernels/vector/writer.h"

typedef struct {
    decoder type;
    const char *from;
    writer out;
    ht_scale_grid scales; /* with `values` at the row's */
} caster;

INLINE void cast_span(void *state, int64_t column, span extent)
{
    caster *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    write_span(&row->out, column, values, extent);
}

static void cast(const ht_destination *to, const ht_rows *from)
{
    caster state = {.type = make_decoder(from->dtype), .out = make_writer(to)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.from = ht_row(from, row);
        seek_row(&state.out, to, row);
        for_each_span(cast_span, &state, to->columns);
    }
}

INLINE void load_scales(f32v *scales, const ht_scale_grid *grid, int64_t column, span extent)
{
    if (grid->column_shift == 0) {
        load_floats(scales, grid->values + column, extent);
        return;
    }
    UNROLLED_FOR (i, extent.vectors)
        scales[i] =
            splat(grid->values[(column + grid->column_origin + i * LANES) >> grid->column_shift]);
}

INLINE void rescale_span(void *state, int64_t column, span extent)
{
    caster *row = state;
    f32v values[SPAN_VECTORS], scales[SPAN_VECTORS], limit = splat(row->scales.scaling.limit);
    decode_span(values, row->from, column, &row->type, extent);
    load_scales(scales, &row->scales, column, extent);
    if (!row->scales.scaling.divides) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] *= scales[i];
    } else if (row->scales.scaling.limit == 0) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] /= scales[i];
    } else {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = blend(is_finite(values[i]), min(limit, max(-limit, values[i] / scales[i])),
                              values[i]);
    }
    write_span(&row->out, column, values, extent);
}

static void rescale(const ht_destination *to, const ht_rows *from, const ht_scale_grid *scales)
{
    caster state = {.type = make_decoder(from->dtype), .out = make_writer(to), .scales = *scales};
    for (int64_t row = 0; row < to->rows; row++) {
        state.from = ht_row(from, row);
        seek_row(&state.out, to, row);
        for_each_span(rescale_span, &state, to->columns);
        if (++state.scales.row_origin == scales->row_block) {
            state.scales.row_origin = 0;
            state.scales.values += scales->pitch;
        }
    }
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
    if (row->type.dtype < HT_E8M0) {
        decode_span(values, row->from, column, &row->type, extent);
    } else {
        UNROLLED_FOR (i, extent.vectors) {
            u32v codes = load_bytes(row->from + column + i * LANES, (size_t)extent.lanes);
            values[i] = decode_non_value((i32v)widen_u8(codes), row->type.dtype);
        }
    }
    store_floats(row->to + column, values, extent);
}

static void decode(float *to, int64_t pitch, const ht_rows *from, int64_t rows, int64_t columns)
{
    reader state = {.type = make_decoder(from->dtype)};
    for (int64_t row = 0; row < rows; row++) {
        state.from = ht_row(from, row);
        state.to = to + row * pitch;
        for_each_span(read_span, &state, columns);
    }
}

const ht_cast_kernels HT_HERE(ht_cast_kernels) = {
    .cast = cast, .rescale = rescale, .decode = decode};
