#include "ops/patches.h"

#include "ops/operand.h"

#include <string.h>

enum {
    MOST_CACHED_FLOATS = 1 << 19
};

int64_t ht_next_wanted(const ht_layer *layer, int64_t *pixel, int64_t end)
{
    int64_t height = layer->down.outputs, width = layer->across.outputs;
    int64_t tiles_down = ht_ceil_div(height, HT_TILE_SIDE);
    int64_t tiles_across = ht_ceil_div(width, HT_TILE_SIDE);
    while (*pixel < end) {
        int64_t line = *pixel / width, column = *pixel % width;
        const bool *wanted = layer->wanted + tiles_across * (line / height * tiles_down +
                                                             line % height / HT_TILE_SIDE);
        int64_t limit = ht_min(width, column + end - *pixel);
        while (column < limit && !wanted[column / HT_TILE_SIDE])
            column++;
        int64_t stop = column;
        while (stop < limit && wanted[stop / HT_TILE_SIDE])
            stop++;
        *pixel = line * width + column;
        if (stop > column)
            return stop - column;
    }
    return 0;
}

void ht_read_elements(const ht_row_reader *reader, void *to, const ht_matrix *from)
{
    if (reader->as_bf16)
        HT_KERNELS(ht_words_kernels, reader)->read_bf16(to, reader->pitch, from);
    else
        HT_KERNELS(ht_matrix_kernels, reader)->read(to, reader->pitch, from);
}

ht_matrix ht_input_line(const ht_layer *layer, int64_t image, int64_t row, int64_t channel,
                        int64_t channels)
{
    if (row < 0 || row >= layer->down.size)
        return (ht_matrix){.columns = channels};
    ht_matrix line = ht_matrix_at(layer->x, (int64_t[]){image, row, 0, channel}, 2, 3);
    line.columns = channels;
    return line;
}

/* How many of `count` places, `step` apart from `first` on, come before `limit`. */
static int64_t places_before(int64_t limit, int64_t first, int64_t step, int64_t count)
{
    if (limit <= first)
        return 0;
    return ht_min(step == 1 ? limit - first : ht_ceil_div(limit - first, step), count);
}

static void clear_pixels(const ht_row_reader *reader, char *to, int64_t pixels, int64_t channels)
{
    int64_t bytes = ht_reader_bytes(reader);
    for (int64_t i = 0; i < pixels; i++)
        memset(to + i * reader->pitch * bytes, 0, (size_t)(channels * bytes));
}

void ht_read_pixels(const ht_row_reader *reader, void *to, const ht_matrix *line, int64_t first,
                    int64_t step, int64_t count)
{
    int64_t pitch = reader->pitch * ht_reader_bytes(reader);
    int64_t begin = places_before(0, first, step, count);
    int64_t end = places_before(line->rows, first, step, count);
    clear_pixels(reader, to, begin, line->columns);
    clear_pixels(reader, (char *)to + end * pitch, count - end, line->columns);

    /* Blocks of scales along the line cannot be strided. */
    const ht_scale_axis *along = &line->scales.rows;
    bool singly = step > 1 && line->scales.data && along->stride != 0 && along->block > 1;
    for (int64_t pixels = singly ? 1 : end - begin; begin < end; begin += pixels) {
        ht_matrix some = ht_matrix_rows(line, first + begin * step, pixels);
        some.row_stride *= pixels > 1 ? step : 1;
        some.scales.rows.stride *= pixels > 1 ? step : 1;
        ht_read_elements(reader, (char *)to + begin * pitch, &some);
    }
}

typedef struct {
    int64_t slots, *names;
    float *lines;
    size_t bytes;
} line_cache;

static line_cache lay_out_cache(const ht_layer *layer, void *base)
{
    const ht_tensor *x = layer->x;
    line_cache cache = {
        .slots = ht_min((layer->down.taps - 1) * layer->down.dilation + 1, layer->down.size)};
    int64_t floats = layer->across.size * layer->channels;
    if (x->strides[3] == 1 || layer->channels == 1 || cache.slots * floats > MOST_CACHED_FLOATS)
        cache.slots = 0;
    ht_arena arena = {.base = base};
    cache.names = ht_take(&arena, cache.slots, sizeof *cache.names);
    cache.lines = ht_take(&arena, cache.slots * floats, sizeof *cache.lines);
    cache.bytes = arena.used;
    return cache;
}

size_t ht_line_cache_bytes(const ht_layer *layer)
{
    return lay_out_cache(layer, NULL).bytes;
}

void ht_clear_line_cache(const ht_layer *layer, void *cache)
{
    line_cache lines = lay_out_cache(layer, cache);
    for (int64_t slot = 0; slot < lines.slots; slot++)
        lines.names[slot] = -1;
}

static ht_matrix cached_line(const ht_layer *layer, const ht_row_reader *reader,
                             const line_cache *cache, int64_t image, int64_t row, int64_t group)
{
    ht_matrix line = ht_input_line(layer, image, row, group * layer->channels, layer->channels);
    if (reader->as_bf16)
        line.scales.data = NULL;
    if (cache->slots == 0 || line.rows == 0)
        return line;
    int64_t name = (image * layer->down.size + row) * layer->groups + group;
    int64_t slot = row % cache->slots;
    float *values = cache->lines + slot * line.rows * line.columns;
    if (cache->names[slot] != name)
        HT_KERNELS(ht_matrix_kernels, reader)->read(values, line.columns, &line);
    cache->names[slot] = name;
    return ht_f32_matrix(values, line.rows, line.columns, line.columns);
}

static void read_each_tap(const ht_conv_axis *across, const ht_row_reader *reader, char *to,
                          const ht_matrix *line, int64_t first, int64_t count)
{
    for (int64_t tap = 0; count > 0 && tap < across->taps; tap++)
        ht_read_pixels(reader, to + tap * line->columns * ht_reader_bytes(reader), line,
                       first + tap * across->dilation, across->stride, count);
}

static bool taps_lie_together(const ht_conv_axis *across, const ht_matrix *line)
{
    bool one_scale =
        !line->scales.data || (line->scales.rows.stride == 0 && line->scales.columns.stride == 0);
    return line->rows > 0 && across->dilation == 1 && one_scale && ht_has_dense_rows(line) &&
           line->row_stride == line->columns * ht_element_bytes(line->dtype);
}

/* Where the taps of a line are one run of memory, so is each patch's part of it. */
static void read_runs(const ht_conv_axis *across, const ht_row_reader *reader, char *to,
                      const ht_matrix *line, int64_t first, int64_t count)
{
    int64_t bytes = ht_reader_bytes(reader), channels = line->columns, taps = across->taps;
    int64_t whole = places_before(line->rows - taps + 1, first, across->stride, count);
    for (int64_t pixel = 0; pixel < count;) {
        int64_t start = first + pixel * across->stride;
        int64_t begin = ht_clamp(-start, 0, taps), end = ht_clamp(line->rows - start, begin, taps);
        char *patch = to + pixel * reader->pitch * bytes;
        ht_matrix runs = *line;
        runs.rows = end - begin == taps ? whole - pixel : 1;
        if (end - begin < taps)
            clear_pixels(reader, patch, 1, taps * channels);
        if (end > begin) {
            runs.data += (start + begin) * line->row_stride;
            runs.columns = (end - begin) * channels;
            runs.row_stride *= runs.rows > 1 ? across->stride : 1;
            runs.column_stride = ht_element_bytes(line->dtype);
            ht_read_elements(reader, patch + begin * channels * bytes, &runs);
        }
        pixel += runs.rows;
    }
}

static void read_image_scale(const ht_layer *layer, const ht_row_reader *reader, int64_t image,
                             int64_t count)
{
    ht_matrix pixels = ht_matrix_at(layer->x, (int64_t[]){image, 0, 0, 0}, HT_NO_AXIS, HT_NO_AXIS);
    pixels.rows = count;
    HT_KERNELS(ht_words_kernels, reader)->read_row_scales(reader->scales, &pixels);
}

void ht_read_patches(const ht_layer *layer, ht_row_reader reader, void *to, int64_t group,
                     int64_t pixel, int64_t count, void *cache)
{
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    line_cache lines = lay_out_cache(layer, cache);
    int64_t bytes = ht_reader_bytes(&reader), at[3];
    for (int64_t end = pixel + count; pixel < end; pixel += count) {
        ht_unravel(at, pixel, 3, (int64_t[]){layer->images, down->outputs, across->outputs});
        count = ht_min(end - pixel, across->outputs - at[2]);
        for (int64_t tap = 0; tap < down->taps; tap++) {
            int64_t row = at[1] * down->stride + tap * down->dilation - down->before;
            ht_matrix line = cached_line(layer, &reader, &lines, at[0], row, group);
            (taps_lie_together(across, &line) ? read_runs : read_each_tap)(
                across, &reader, (char *)to + tap * across->taps * layer->channels * bytes, &line,
                at[2] * across->stride - across->before, count);
        }
        to = (char *)to + count * reader.pitch * bytes;
        if (reader.scales) {
            read_image_scale(layer, &reader, at[0], count);
            reader.scales += count;
        }
    }
}
