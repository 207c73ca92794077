#include "kernels/cast.h"

#include "kernels/vector/decode.h"
#include "kernels/vector/writer.h"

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
    for (int64_t row = 0; row < to->rows; row++) {
        state.from = ht_row(from, row);
        seek_row(&state.out, row);
        for_each_span(cast_span, &state, to->columns);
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

#ifdef HAS_BYTE_LOOKUP
static void fill_table(widening_table *table, ht_dtype to, ht_dtype from, ht_saturate saturate)
{
    uint8_t codes[129];
    uint16_t results[129];
    for (int i = 0; i <= 128; i++)
        codes[i] = (uint8_t)i;
    ht_destination row = {{(char *)results, 0, to}, 1, 129, {.saturate = saturate}};
    cast_any(&row, &(ht_rows){(char *)codes, 0, from});
    for (int i = 0; i < 128; i++) {
        table->low[i] = (uint8_t)results[i];
        table->high[i] = (uint8_t)(results[i] >> 8);
    }
    table->sign_alone = results[128];
}

INLINE void widen_codes_to(char *to, const char *from, int64_t count, fp8_decoder type)
{
    widened_codes wide =
        widen_codes((u8v)load_bytes(from, (size_t)count), type.table, type.has_negative_zero);
    UNROLLED_FOR (i, 2) {
        i32v first = lane_numbers() * 2 + i * 2 * LANES;
        store_bytes(to + i * VECTOR_BYTES, pair_results(wide, first, first + 1),
                    (size_t)ht_clamp(2 * count - i * VECTOR_BYTES, 0, VECTOR_BYTES));
    }
}

/* From FP8 to 16 bits, which has nothing to round. False if that would not repay its table. */
static bool widen(const ht_destination *to, const ht_rows *from)
{
    const int64_t worth_a_table = 2048, rows = to->rows, columns = to->columns;
    fp8_decoder type = make_fp8_decoder(from->dtype);
    widening_table table;
    if (to->at.dtype != HT_BF16 || to->encoding.saturate == HT_SATURATE_ON) {
        if (rows * columns < worth_a_table || to->encoding.stochastic)
            return false;
        fill_table(&table, to->at.dtype, from->dtype, to->encoding.saturate);
        type.table = &table;
    }
    for (int64_t row = 0; row < rows; row++) {
        const char *codes = ht_row(from, row);
        char *results = ht_row(&to->at, row);
        int64_t i = 0;
        for (; i + SPAN_ELEMENTS <= columns; i += SPAN_ELEMENTS)
            widen_codes_to(results + 2 * i, codes + i, SPAN_ELEMENTS, type);
        if (i < columns)
            widen_codes_to(results + 2 * i, codes + i, columns - i, type);
    }
    return true;
}
#else
INLINE void widen_span(void *state, int64_t column, span extent)
{
    caster *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    store_high_halves(row->out.row + column * 2, (const u32v *)values, extent);
}

/* From FP8 to bf16, which has nothing to round. False for any other result. */
static bool widen(const ht_destination *to, const ht_rows *from)
{
    if (to->at.dtype != HT_BF16 || to->encoding.saturate == HT_SATURATE_ON)
        return false;
    caster state = {.type = make_decoder_as(ANY_FP8, from->dtype), .out = make_writer(to)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.from = ht_row(from, row);
        seek_row(&state.out, row);
        for_each_span(widen_span, &state, to->columns);
    }
    return true;
}
#endif

static void cast(const ht_destination *to, const ht_rows *from)
{
    if (ht_is_fp8(from->dtype) && ht_element_bytes(to->at.dtype) == 2 && widen(to, from))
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

INLINE void decode_rows(ht_dtype kind, float *to, int64_t pitch, const ht_rows *from, int64_t rows,
                        int64_t columns)
{
    reader state = {.type = make_decoder_as(kind, from->dtype)};
    for (int64_t row = 0; row < rows; row++) {
        state.from = ht_row(from, row);
        state.to = to + row * pitch;
        for_each_span(read_span, &state, columns);
    }
}

static void decode(float *to, int64_t pitch, const ht_rows *from, int64_t rows, int64_t columns)
{
    WITH_CONSTANT_TYPE(from->dtype, decode_rows, to, pitch, from, rows, columns)
}

const ht_cast_kernels HT_HERE(ht_cast_kernels) = {.cast = cast, .decode = decode};
