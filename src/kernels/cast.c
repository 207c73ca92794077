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

static void cast_any(const ht_destination *to, const ht_rows *from)
{
    caster state = {.type = make_decoder(from->dtype), .out = make_writer(to)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.from = ht_row(from, row);
        seek_row(&state.out, to, row);
        for_each_span(cast_span, &state, to->columns);
    }
}

#ifdef HAS_BYTE_LOOKUP
/* Every FP8 value is exact in f16 and in bf16, so a table of the 128 magnitudes' results serves. */
typedef struct {
    uint8_t low[128], high[128];
} widening_table;

INLINE widening_table make_table(ht_dtype to, ht_dtype from, ht_saturate saturate)
{
    uint8_t codes[128];
    uint16_t results[128];
    for (int i = 0; i < 128; i++)
        codes[i] = (uint8_t)i;
    ht_destination row = {{(char *)results, 0, to}, 1, 128, {.saturate = saturate}};
    cast_any(&row, &(ht_rows){(char *)codes, 0, from});
    widening_table table;
    for (int i = 0; i < 128; i++) {
        table.low[i] = (uint8_t)results[i];
        table.high[i] = (uint8_t)(results[i] >> 8);
    }
    return table;
}

/* Each lookup's other byte has the index 0, which gives 0. */
INLINE u32v look_up_codes(const widening_table *table, u32v codes, bool sign_alone_is_nan, u32v nan)
{
    u16v low = (u16v)widen_half_i8(codes) & 0xFF, high = low << 8;
    u16v results = (u16v)look_up_bytes(table->low, (u8v)low) |
                   (u16v)look_up_bytes(table->high, (u8v)high) | (high & 0x8000);
    return sign_alone_is_nan ? (u32v)results | ((u32v)(results == 0x8000) & nan) : (u32v)results;
}

static void widen_by_table(const ht_destination *to, const ht_rows *from)
{
    widening_table table = make_table(to->at.dtype, from->dtype, to->encoding.saturate);
    bool fnuz = !ht_formats[from->dtype].has_negative_zero;
    u32v nan = splat_bits((uint32_t)ht_formats[to->at.dtype].nan_code * 0x10001);
    for (int64_t row = 0, columns = to->columns; row < to->rows; row++) {
        const char *codes = ht_row(from, row);
        char *results = ht_row(&to->at, row);
        int64_t i = 0;
        for (; i + 2 * LANES <= columns; i += 2 * LANES)
            store(results + 2 * i,
                  (f32v)look_up_codes(&table, load_bytes(codes + i, 2 * LANES), fnuz, nan));
        size_t rest = (size_t)(columns - i);
        if (rest > 0)
            store_bytes(results + 2 * i,
                        look_up_codes(&table, load_bytes(codes + i, rest), fnuz, nan), 2 * rest);
    }
}
#endif

INLINE void widen_span(void *state, int64_t column, span extent)
{
    caster *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    store_high_halves(row->out.row + column * 2, (const u32v *)values, extent);
}

/* FP8 to bf16 has nothing to round. */
static void widen_to_bf16(const ht_destination *to, const ht_rows *from)
{
    caster state = {.type = make_decoder(from->dtype)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.from = ht_row(from, row);
        seek_row(&state.out, to, row);
        for_each_span(widen_span, &state, to->columns);
    }
}

static void cast(const ht_destination *to, const ht_rows *from)
{
#ifdef HAS_BYTE_LOOKUP
    const int64_t worth_a_table = 2048;
    if (ht_is_fp8(from->dtype) && ht_element_bytes(to->at.dtype) == 2 && !to->encoding.stochastic &&
        to->rows * to->columns >= worth_a_table) {
        widen_by_table(to, from);
        return;
    }
#endif
    if (ht_is_fp8(from->dtype) && to->at.dtype == HT_BF16 &&
        to->encoding.saturate != HT_SATURATE_ON)
        widen_to_bf16(to, from);
    else
        cast_any(to, from);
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
    if (row->scales.scaling.prefetch)
        prefetch_span(row->from, column, row->scales.scaling.prefetch, &row->type, extent);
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

/* `plain` is the type of a product that is rounded in the default way, or HT_NO_TYPE. */
INLINE void rescale_rows(ht_dtype plain, const ht_destination *to, const ht_rows *from,
                         const ht_scale_grid *scales)
{
    caster state = {
        .type = make_decoder(from->dtype), .out = make_plain_writer(to, plain), .scales = *scales};
    if (plain != HT_NO_TYPE)
        state.scales.scaling = HT_MULTIPLY;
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

static void rescale(const ht_destination *to, const ht_rows *from, const ht_scale_grid *scales)
{
    WITH_CONSTANT_TYPE(scales->scaling.divides ? HT_NO_TYPE : plain_type(to, &to->at), rescale_rows,
                       to, from, scales)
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
