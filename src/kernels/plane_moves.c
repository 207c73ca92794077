/* From x to planes of words, and from planes of sums to the result. */
#include "kernels/planes.h"
#include "kernels/vector/decode.h"
#include "kernels/vector/pixels.h"

/* Up to a vector of elements, with zeros after them. */
INLINE f32v load_some(const char *from, int64_t count, ht_dtype dtype)
{
    if (__builtin_constant_p(count) && count == LANES)
        return load_wide(from, dtype);
    f32v values;
    decoder type = make_decoder(dtype);
    decode_span(&values, from, 0, &type, VECTOR_SPAN(count));
    return values;
}

/* Of pixels, from each of which `elements` are read, and of the planes that they go to. */
typedef struct {
    int64_t pixels, elements, planes;
} square_size;

/* Pairs have no type. */
INLINE void load_pixels(f32v square[LANES], ht_pixels from, int64_t pixels, int64_t elements,
                        ht_dtype dtype)
{
    UNROLLED_FOR (i, LANES) {
        const char *pixel = from.data + (i < pixels ? i * from.pixel_stride : 0);
        if (__builtin_expect(i >= pixels, false))
            square[i] = splat(0);
        else if (dtype == HT_NO_TYPE)
            square[i] = (f32v)load_bytes(pixel, 2 * (size_t)elements);
        else
            square[i] = load_some(pixel, elements, dtype);
    }
}

INLINE void load_square(ht_dtype dtype, f32v square[LANES], ht_pixels from, square_size size)
{
    int64_t whole = dtype == HT_NO_TYPE ? 2 * LANES : LANES;
    if (size.elements >= whole)
        load_pixels(square, from, size.pixels, whole, dtype);
    else
        load_pixels(square, from, size.pixels, size.elements, dtype);
}

/* Within a loop, its many addresses would be spilled. */
APART void spread_square(uint32_t *to, int64_t stride, const ht_pixels *from,
                         const square_size *size)
{
    f32v square[LANES];
    WITH_CONSTANT_TYPE(from->dtype, load_square, square, *from, *size)
    transpose(square);
    int64_t planes = size->planes;
    UNROLLED_FOR (i, LANES)
        if (__builtin_expect(i < planes, true))
            store(to + i * stride, square[i]);
}

static void spread_pixels(const ht_planes *to, bool as_pairs, const ht_channel_block *x)
{
    int64_t reach = (x->columns - 1) * x->at.pixel_stride + VECTOR_BYTES;
    ht_pixels from = {NULL, as_pairs ? HT_NO_TYPE : x->at.dtype, 0, x->at.pixel_stride};
    for (int64_t line = 0; line < x->lines; line++)
        for (int64_t plane = 0; plane < to->count; plane += LANES) {
            uint32_t *words = to->words + plane * to->stride + line * to->pitch;
            const char *first =
                x->at.data + line * x->at.line_stride + (plane << as_pairs) * x->channel_stride;
            square_size size = {0, x->channels - (plane << as_pairs), to->count - plane};
            if (!(as_pairs && size.elements % 2) && (uintptr_t)first + (uintptr_t)reach <= x->end)
                size.elements = 2 * LANES;
            for (int64_t column = 0; column < x->columns; column += LANES) {
                from.data = first + column * from.pixel_stride;
                size.pixels = x->columns - column;
                spread_square(words + column, to->stride, &from, &size);
            }
        }
}

/* `is_last` says that the element after the last of them may not exist. */
INLINE f32v load_every_other(const char *from, int64_t count, bool is_last, ht_dtype dtype)
{
    int64_t elements = 2 * count - is_last;
    if (dtype == HT_BF16)
        return (f32v)(load_bytes(from, 2 * (size_t)elements) << 16);
    f32v low = load_some(from, ht_min(elements, LANES), dtype), high = splat(0);
    if (elements > LANES)
        high = load_some(from + LANES * ht_element_bytes(dtype), elements - LANES, dtype);
    return even_lanes(low, high);
}

/* What the copying of lines is compiled for. */
typedef struct {
    ht_dtype dtype;
    int step, channels; /* from pixel to pixel, and in a word */
    bool as_pairs;
} line_kind;

INLINE f32v load_words(const char *from, int64_t channel_stride, int64_t count, bool is_last,
                       line_kind kind)
{
    u32v values[2] = {0};
    UNROLLED_FOR (i, kind.channels)
        values[i] = (u32v)(kind.step == 1 ? load_some(from + i * channel_stride, count, kind.dtype)
                                          : load_every_other(from + i * channel_stride, count,
                                                             is_last, kind.dtype));
    return (f32v)(kind.as_pairs ? values[0] >> 16 | values[1] : values[0]);
}

INLINE void copy_plane(uint32_t *to, int64_t pitch, const char *from, ht_channel_block x,
                       line_kind kind)
{
    int64_t last = (x.columns - 1) & -(int64_t)LANES;
    int64_t bytes = kind.step * ht_element_bytes(kind.dtype);
    for (int64_t line = 0; line < x.lines; line++) {
        const char *pixels = from + line * x.at.line_stride;
        for (int64_t column = 0; column < last; column += LANES)
            store(to + line * pitch + column,
                  load_words(pixels + column * bytes, x.channel_stride, LANES, false, kind));
        store(to + line * pitch + last,
              load_words(pixels + last * bytes, x.channel_stride, x.columns - last, true, kind));
    }
}

INLINE void copy_planes(ht_dtype dtype, int step, ht_planes to, bool as_pairs, ht_channel_block x)
{
    for (int64_t plane = 0; plane < to.count; plane++, to.words += to.stride) {
        const char *from = x.at.data + (plane << as_pairs) * x.channel_stride;
        if (dtype != HT_BF16 || !as_pairs)
            copy_plane(to.words, to.pitch, from, x, (line_kind){dtype, step, 1, false});
        else if (2 * plane + 1 < x.channels)
            copy_plane(to.words, to.pitch, from, x, (line_kind){dtype, step, 2, true});
        else
            copy_plane(to.words, to.pitch, from, x, (line_kind){dtype, step, 1, true});
    }
}

static void copy_lines(const ht_planes *to, bool as_pairs, const ht_channel_block *from)
{
    if (from->at.pixel_stride == ht_element_bytes(from->at.dtype))
        WITH_WIDE_TYPE(from->at.dtype, copy_planes, 1, *to, as_pairs, *from)
    else
        WITH_WIDE_TYPE(from->at.dtype, copy_planes, 2, *to, as_pairs, *from)
}

/* In place, to planes of the result's words: two filters each, unless they are f32. */
INLINE void round_planes(ht_dtype dtype, ht_outlet out, ht_planes sums, int64_t pixels)
{
    encoder type = make_encoder(dtype, &(ht_encoding){0});
    int per_word = dtype == HT_F32 ? 1 : 2;
    for (int64_t filter = 0; filter < sums.count; filter += per_word) {
        const int64_t filters[] = {filter, ht_min(filter + per_word, sums.count) - 1};
        const f32v bias[] = {splat(out.bias[filters[0]]), splat(out.bias[filters[1]])};
        uint32_t *to = sums.words + filter / per_word * sums.stride;
        for (int64_t pixel = 0; pixel < pixels; pixel += LANES) {
            f32v values[SPAN_VECTORS], codes;
            UNROLLED_FOR (i, SPAN_VECTORS)
                values[i] =
                    max(splat(out.floor),
                        load(sums.words + filters[i % 2] * sums.stride + pixel) + bias[i % 2]);
            encode_span((char *)&codes, 0, values, 0, &type, (span){per_word, LANES});
            if (per_word == 2)
                codes = (f32v)((u32v)load_bf16(&codes) >> 16 |
                               (u32v)load_bf16((char *)&codes + VECTOR_BYTES / 2));
            store(to + pixel, codes);
        }
    }
}

INLINE void store_pixels(char *to, int64_t pixel_stride, const f32v square[LANES], int64_t pixels,
                         size_t bytes)
{
    UNROLLED_FOR (i, LANES)
        if (__builtin_expect(i < pixels, true))
            store_bytes(to + i * pixel_stride, (u32v)square[i], bytes);
}

APART void gather_square(char *to, int64_t pixel_stride, const uint32_t *from, int64_t stride,
                         int64_t pixels, int64_t bytes)
{
    f32v square[LANES];
    UNROLLED_FOR (i, LANES)
        square[i] = 4 * i < bytes ? load(from + i * stride) : splat(0);
    transpose(square);
    if (bytes >= VECTOR_BYTES)
        store_pixels(to, pixel_stride, square, pixels, VECTOR_BYTES);
    else if (bytes == VECTOR_BYTES / 2)
        store_pixels(to, pixel_stride, square, pixels, VECTOR_BYTES / 2);
    else
        store_pixels(to, pixel_stride, square, pixels, (size_t)bytes);
}

static void write_plane_pixels(const ht_outlet *out, const ht_planes *sums, int64_t lines,
                               int64_t columns)
{
    WITH_WIDE_TYPE(out->dtype, round_planes, *out, *sums, (lines - 1) * sums->pitch + columns)
    int64_t bytes = sums->count * ht_element_bytes(out->dtype), stride = out->pixel_stride;
    for (int64_t line = 0; line < lines; line++)
        for (int64_t column = 0; column < columns; column += LANES)
            for (int64_t done = 0; done < bytes; done += VECTOR_BYTES)
                gather_square(out->data + line * out->line_stride + column * stride + done, stride,
                              sums->words + done / 4 * sums->stride + line * sums->pitch + column,
                              sums->stride, columns - column, bytes - done);
}

typedef struct {
    char *to;
    const uint32_t *sums;
    f32v bias, floor;
    encoder type;
} line_writer;

INLINE void write_line_span(void *state, int64_t column, span extent)
{
    line_writer *line = state;
    f32v values[SPAN_VECTORS];
    load_floats(values, line->sums + column, extent);
    UNROLLED_FOR (i, SPAN_VECTORS)
        values[i] = i < extent.vectors ? max(line->floor, values[i] + line->bias) : splat(0);
    encode_span(line->to, column, values, 0, &line->type, extent);
}

INLINE void write_lines_as(ht_dtype dtype, ht_outlet out, int64_t filter_stride, ht_planes sums,
                           int64_t lines, int64_t columns)
{
    line_writer own = {.floor = splat(out.floor), .type = make_encoder(dtype, &(ht_encoding){0})};
    for (int64_t filter = 0; filter < sums.count; filter++) {
        own.bias = splat(out.bias[filter]);
        for (int64_t line = 0; line < lines; line++) {
            own.to = out.data + filter * filter_stride + line * out.line_stride;
            own.sums = sums.words + filter * sums.stride + line * sums.pitch;
            for_each_span_of(dtype, write_line_span, &own, columns);
        }
    }
}

static void write_lines(const ht_line_outlet *out, const ht_planes *sums, int64_t lines,
                        int64_t columns)
{
    if (sums->pitch == columns && out->at.line_stride == columns * out->at.pixel_stride) {
        columns *= lines;
        lines = 1;
    }
    WITH_WIDE_TYPE(out->at.dtype, write_lines_as, out->at, out->filter_stride, *sums, lines,
                   columns)
}

const ht_plane_moves_kernels HT_HERE(ht_plane_moves_kernels) = {.spread_pixels = spread_pixels,
                                                                .copy_lines = copy_lines,
                                                                .write_pixels = write_plane_pixels,
                                                                .write_lines = write_lines};
