/* Widens FP8 codes to 16 bits, by table or by moving bits. */
#include "formats/kernels/widen.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/writer.h"

typedef struct {
    decoder type;
    const char *from;
    char *to;
} widener;

INLINE void widen_rows(span_body *body, decoder type, ht_destination to, ht_rows from)
{
    for (int64_t row = 0; row < to.rows; row++)
        for_each_span_of(ANY_FP8, body, &(widener){type, ht_row(&from, row), ht_row(&to.at, row)},
                         to.columns);
}

#ifdef HAS_BYTE_LOOKUP

static void fill_table(widening_table *table, const ht_destination *to, ht_dtype from, float scale)
{
    alignas(VECTOR_BYTES) uint8_t results[2 * sizeof table->low];
    decoder type = make_decoder_as(ANY_FP8, from);
    encoder result = make_encoder(to->at.dtype, &(ht_encoding){.saturate = to->encoding.saturate});
    u8v numbers = (u8v)(lane_numbers() * 0x04040404 + 0x03020100);
    for (int first = 0; first < (int)sizeof table->low; first += SPAN_ELEMENTS) {
        f32v values[SPAN_VECTORS];
        u8v codes = numbers + (uint8_t)first;
        decode_span(values, (const char *)&codes, 0, &type, FULL_SPAN);
        UNROLLED_FOR (i, SPAN_VECTORS)
            values[i] *= scale;
        encode_span((char *)results, first, values, 0, &result, FULL_SPAN);
        store(table->low + first, (f32v)look_up_bytes(results + 2 * first, numbers * 2));
        store(table->high + first, (f32v)look_up_bytes(results + 2 * first, numbers * 2 + 1));
    }
    table->sign_alone = (uint16_t)(0x8000 | ht_formats[to->at.dtype].nan_code);
}

INLINE void widen_span(void *state, int64_t column, span extent)
{
    widener *row = state;
    fp8_decoder type = row->type.fp8;
    u8v codes = (u8v)load_bytes(row->from + column, piece_bytes(extent, 0, SPAN_VECTORS, 1));
    widened_codes wide = widen_codes(codes, type.table, type.has_negative_zero);
    UNROLLED_FOR (i, (extent.vectors + 1) / 2) {
        i32v first = lane_numbers() * 2 + i * 2 * LANES;
        store_pair(row->to + column * 2, i, pair_results(wide, first, first + 1), extent);
    }
}

static bool widen(const ht_destination *to, const ht_rows *from, float scale)
{
    if (ht_element_bytes(to->at.dtype) != 2)
        return false;
    decoder type = make_decoder_as(ANY_FP8, from->dtype);
    widening_table table;
    if (scale != 1 || to->at.dtype != HT_BF16 || to->encoding.saturate == HT_SATURATE_ON) {
        if (to->rows * to->columns < HT_WORTH_A_TABLE || to->encoding.stochastic ||
            !(scale > 0 && scale <= FLT_MAX))
            return false;
        fill_table(&table, to, from->dtype, scale);
        type.fp8.table = &table;
    }
    widen_rows(widen_span, type, *to, *from);
    return true;
}

#else

typedef int8_t i8v __attribute__((vector_size(VECTOR_BYTES)));

INLINE void widen_to_bf16(void *state, int64_t column, span extent)
{
    widener *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    store_high_halves(row->to + column * 2, (const u32v *)values, extent);
}

/* Only a NaN changes more than its place. */
INLINE void widen_e5m2_to_f16(void *state, int64_t column, span extent)
{
    widener *row = state;
    u32v codes = load_bytes(row->from + column, (size_t)span_elements(extent));
    u8v nan = (u8v)((i8v)(codes & 0x7F7F7F7F) > 0x7C);
    codes = (u32v)(((u8v)codes & ~(nan & 1)) | (nan & 2));
    UNROLLED_FOR (i, (extent.vectors + 1) / 2)
        store_pair(row->to + column * 2, i,
                   (u32v)((u16v)widen_half_i8(i ? second_half(codes) : codes) << 8), extent);
}

/* With no tables, these are the casts that need no arithmetic. */
static bool widen(const ht_destination *to, const ht_rows *from, float scale)
{
    bool to_f16 = from->dtype == HT_E5M2 && to->at.dtype == HT_F16;
    if (scale != 1 || !(to_f16 || to->at.dtype == HT_BF16) ||
        to->encoding.saturate == HT_SATURATE_ON)
        return false;
    if (to_f16)
        widen_rows(widen_e5m2_to_f16, make_decoder_as(ANY_FP8, HT_E5M2), *to, *from);
    else
        widen_rows(widen_to_bf16, make_decoder_as(ANY_FP8, from->dtype), *to, *from);
    return true;
}

#endif

const ht_widen_kernels HT_HERE(ht_widen_kernels) = {.widen = widen};
