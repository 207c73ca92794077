#include "low_bit.h"

#include "support.h"

const char *const low_bit_formats[LOW_BIT_FORMATS] = {"int8",  "uint8", "int4", "mxfp4",
                                                      "nvfp4", "Q8_0",  "Q4_0", "Q5_0",
                                                      "Q4_K",  "Q5_K",  "Q6_K", "MXFP4"};
enum {
    INT8,
    UINT8,
    INT4,
    MXFP4,
    NVFP4,
    Q8_0,
    Q4_0,
    Q5_0,
    Q4_K,
    Q5_K,
    Q6_K,
    GGUF_MXFP4
};

/* `spread` is about the RMS of a weight whose scale is 1. */
static const struct {
    int64_t block, bytes;
    double spread;
} layouts[] = {{1, 1, 74},      {1, 1, 74},      {2, 1, 5},        {32, 16, 3},
               {16, 8, 3},      {32, 34, 74},    {32, 18, 5},      {32, 22, 9},
               {256, 144, 300}, {256, 176, 600}, {256, 210, 1400}, {32, 17, 3}};

static int number_of(const char *format)
{
    int number = 0;
    while (strcmp(low_bit_formats[number], format) != 0)
        number++;
    return number;
}

int64_t columns_for(const char *format, int64_t columns)
{
    int number = number_of(format);
    int64_t unit = number <= INT4 ? 1 : layouts[number].block;
    return (columns + unit - 1) / unit * unit;
}

/* From the OCP Microscaling specification. */
static double e2m1(int code)
{
    static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return code & 8 ? -sizes[code & 7] : sizes[code];
}

static int nibble(uint8_t byte, int half)
{
    return byte >> 4 * half & 15;
}

static double f16_at(const uint8_t *bytes)
{
    return decode(HT_F16, bytes[0] | (uint32_t)bytes[1] << 8);
}

static double k_value(const uint8_t *block, int i, int code)
{
    const uint8_t *s = block + 4;
    int j = i / 32;
    int scale = j < 4 ? s[j] & 63 : nibble(s[j + 4], 0) + 16 * (s[j - 4] >> 6);
    int min = j < 4 ? s[j + 4] & 63 : nibble(s[j + 4], 1) + 16 * (s[j] >> 6);
    return f16_at(block) * scale * code - f16_at(block + 2) * min;
}

static double gguf_value(int format, const uint8_t *b, int i)
{
    int k_byte = i / 64 * 32 + i % 32, k_half = i / 32 % 2;
    switch (format) {
    case Q8_0: return f16_at(b) * (int8_t)b[2 + i];
    case Q4_0: return f16_at(b) * (nibble(b[2 + i % 16], i / 16) - 8);
    case Q5_0:
        return f16_at(b) * (nibble(b[6 + i % 16], i / 16) + 16 * (b[2 + i / 8] >> i % 8 & 1) - 16);
    case Q4_K: return k_value(b, i, nibble(b[16 + k_byte], k_half));
    case Q5_K:
        return k_value(b, i, nibble(b[48 + k_byte], k_half) + 16 * (b[16 + i % 32] >> i / 32 & 1));
    case GGUF_MXFP4: return ldexp(e2m1(nibble(b[1 + i % 16], i / 16)), b[0] - 127);
    default: break;
    }
    int top = b[128 + i / 128 * 32 + i % 32] >> i / 32 % 4 * 2 & 3;
    return f16_at(b + 208) * (int8_t)b[192 + i / 16] *
           (nibble(b[i / 128 * 64 + i % 64], i / 64 % 2) + 16 * top - 32);
}

static double code_at(int format, const uint8_t *row, int64_t column)
{
    if (format <= UINT8)
        return format == INT8 ? (int8_t)row[column] : row[column];
    int code = nibble(row[column / 2], column & 1);
    return format == INT4 ? code : e2m1(code);
}

static uint8_t *row_of(const ht_tensor *codes, int64_t row)
{
    int64_t rows = codes->shape[codes->rank - 2];
    return (uint8_t *)codes->data + row / rows * codes->strides[0] +
           row % rows * codes->strides[codes->rank - 2];
}

static extents with_last(extents shape, int64_t last)
{
    shape.n[shape.rank - 1] = last;
    return shape;
}

array low_bit_values(const ht_quantized *w)
{
    int format = number_of(w->format);
    int64_t block = layouts[format].block, group = w->group ? w->group : block;
    extents shape = with_last(shape_of(&w->codes), w->columns), rows = shape;
    rows.rank--;
    array values = zeros(shape);
    if (format >= Q8_0) {
        for (int64_t i = 0; i < values.count; i++)
            values.at[i] = (float)gguf_value(format,
                                             row_of(&w->codes, i / w->columns) +
                                                 i % w->columns / block * layouts[format].bytes,
                                             (int)(i % block));
        return values;
    }
    array scales = values_of(&w->scales);
    array offsets = values_or(w->zeros.rank ? &w->zeros : NULL, scales.shape,
                              format == UINT8  ? 128
                              : format == INT4 ? 8
                                               : 0);
    array tensor_scales = values_or(format == NVFP4 ? &w->tensor_scale : NULL, rows, 1);
    for (int64_t i = 0; i < values.count; i++) {
        int64_t row = i / w->columns, column = i % w->columns;
        int64_t at = row * last_of(scales.shape) + column / group;
        values.at[i] = (float)((code_at(format, row_of(&w->codes, row), column) - offsets.at[at]) *
                               (float)(scales.at[at] * tensor_scales.at[row]));
    }
    return values;
}

static double random_scale(int format)
{
    return random_uniform(0.05, 0.5) / layouts[format].spread;
}

static void set_f16(uint8_t *bytes, double value)
{
    store_element(HT_F16, bytes, value);
}

static void set_own_scales(int format, uint8_t *block)
{
    double scale = random_scale(format);
    if (format == GGUF_MXFP4)
        block[0] = (uint8_t)(127 + ilogb(scale));
    else if (format == Q4_K || format == Q5_K)
        set_f16(block, scale), set_f16(block + 2, scale * (format == Q4_K ? 7.5 : 15.5));
    else
        set_f16(block + (format == Q6_K ? 208 : 0), one_in(2) ? scale : -scale);
}

/* Rows may be apart, misaligned or in reverse. */
static ht_tensor random_codes(int format, extents shape)
{
    int64_t block = layouts[format].block,
            used = (last_of(shape) + block - 1) / block * layouts[format].bytes;
    int64_t bytes = (format == UINT8 || format == INT4) && one_in(3) ? (used + 3) / 4 * 4 : used;
    int64_t rows = count_of(with_last(shape, 1)), pitch = bytes + PICK(0, 0, 5);
    ht_tensor codes =
        ht_view(NULL, format == INT8 ? HT_I8 : HT_U8, shape.rank, with_last(shape, bytes).n);
    if (rows * bytes == 0)
        return codes;
    codes.data = guarded_memory((size_t)((rows - 1) * pitch + bytes), !one_in(4));
    if (one_in(5)) {
        codes.data = (char *)codes.data + (rows - 1) * pitch;
        pitch = -pitch;
    }
    codes.strides[0] = pitch * shape.n[shape.rank - 2];
    codes.strides[shape.rank - 2] = pitch;
    for (int64_t row = 0; row < rows; row++) {
        uint8_t *to = row_of(&codes, row);
        for (int64_t i = 0; i < bytes; i++)
            to[i] = (uint8_t)random_bits();
        for (int64_t i = 0; format >= Q8_0 && i < bytes; i += layouts[format].bytes)
            set_own_scales(format, to + i);
    }
    note_tensor("codes", &codes);
    return codes;
}

static void add_scales(ht_quantized *w, int format, extents shape)
{
    int64_t group = layouts[format].block;
    if (format <= INT4)
        group = w->group =
            PICK(16, 32, 32, 48, 64, 128, 128, 256, 384, 512, w->columns + !w->columns);
    array scales = zeros(with_last(shape, (w->columns + group - 1) / group));
    for (int64_t i = 0; i < scales.count; i++)
        scales.at[i] = random_scale(format) * (format == NVFP4 ? 1024 : 1);
    ht_dtype usual = format == NVFP4 ? HT_E4M3FN : format == MXFP4 ? HT_E8M0 : HT_F16;
    w->scales = strided_input("scales", one_in(2) ? usual : random_scale_type(), scales);
    if (format <= INT4 && one_in(2)) {
        int64_t low = format == INT8 ? -128 : 0, high = format == INT4 ? 15 : low + 255;
        w->zeros = strided_input("zeros", w->codes.dtype, integer_array(scales.shape, low, high));
    }
    if (format != NVFP4)
        return;
    shape.rank--;
    array tensor_scales = zeros(random_broadcast_shape(shape));
    for (int64_t i = 0; i < tensor_scales.count; i++)
        tensor_scales.at[i] = random_uniform(0.5, 1.5) / 1024;
    w->tensor_scale = strided_input("tensor_scale", HT_F32, tensor_scales);
}

low_bit_weights random_low_bit(const char *format, extents shape)
{
    int number = number_of(format);
    ht_quantized w = {format, last_of(shape), .codes = random_codes(number, shape)};
    if (number < Q8_0)
        add_scales(&w, number, shape);
    note("%s with %d columns in groups of %d; ", format, (int)w.columns, (int)w.group);
    return (low_bit_weights){w, low_bit_values(&w)};
}

ht_quantized random_low_bit_result(const char *format, extents shape)
{
    int number = number_of(format);
    ht_quantized w = {format, last_of(shape), .codes = random_codes(number, shape)};
    add_scales(&w, number, shape);
    ht_dtype type = number == NVFP4   ? HT_E4M3FN
                    : number == MXFP4 ? HT_E8M0
                                      : PICK(HT_F32, HT_F16, HT_BF16);
    w.scales = random_result("scales instead", type, shape_of(&w.scales));
    extents each = shape.rank > 2 && !one_in(4) ? SHAPE(shape.n[0], 1) : (extents){0};
    if (number == NVFP4)
        w.tensor_scale = random_result("tensor_scale instead", HT_F32, each);
    note("%s with %d columns in groups of %d; ", format, (int)w.columns, (int)w.group);
    return w;
}

int list_parts(const ht_quantized *w, const ht_tensor *parts[5])
{
    const ht_tensor *all[] = {&w->codes, &w->scales, &w->zeros, &w->tensor_scale};
    int count = 0;
    for (int i = 0; i < COUNT_OF(all); i++)
        if (all[i]->dtype != HT_NO_TYPE)
            parts[count++] = all[i];
    parts[count] = NULL;
    return count;
}

void run_low_bit_linear(const ht_tensor *out, const ht_tensor *x, const ht_quantized *w,
                        const ht_tensor *bias, const ht_linear_options *options)
{
    if (one_in(2)) {
        RUN(ht_linear_quantized(target, out, x, w, bias, options), out);
        return;
    }
    note("packed; ");
    ht_packed *packed;
    RUN(ht_pack_quantized(target, &packed, w, NULL), NULL);
    RUN(ht_linear_packed(target, out, x, packed, bias, options), out);
    ht_packed_destroy(packed);
}
