#include "ops/patches.h"

#include "kernels/winograd.h"
#include "ops/operand.h"

#include <string.h>

enum {
    MOST_CACHED_FLOATS = 1 << 19,
    FEWEST_DIRECT_CHANNELS = 64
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

/* Each slot holds a line with its padding, as the reader's elements. */
typedef struct {
    int64_t slots, pixels, slot_bytes, *names;
    const char **sources;
    char *lines;
    size_t bytes;
} line_cache;

static bool gains_from_cache(const ht_layer *layer)
{
    const ht_tensor *x = layer->x;
    bool is_reread =
        layer->across.taps > layer->across.stride || layer->down.taps > layer->down.stride;
    return x->strides[3] != 1 ||
           (layer->channels < FEWEST_DIRECT_CHANNELS && layer->across.taps > 1) ||
           (is_reread && (ht_is_fp8(x->dtype) || x->scales.data));
}

static line_cache lay_out_cache(const ht_layer *layer, void *base)
{
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    line_cache cache = {.pixels = ht_pixels_under(across, across->outputs)};
    double floats = (double)down->taps * (double)cache.pixels * (double)layer->channels;
    if (floats > MOST_CACHED_FLOATS || !gains_from_cache(layer))
        return cache;
    ht_arena arena = {.base = base};
    cache.slots = down->taps;
    cache.slot_bytes =
        ht_round_up(4 * cache.pixels * layer->channels, HT_CACHE_LINE) + HT_CACHE_LINE;
    cache.names = ht_take(&arena, 2 * cache.slots, sizeof *cache.names);
    cache.sources = ht_take(&arena, down->taps * across->taps, sizeof *cache.sources);
    cache.lines = ht_take(&arena, cache.slots, (size_t)cache.slot_bytes);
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
    for (int64_t i = 0; lines.names && i < 2 * lines.slots; i++)
        lines.names[i] = -1;
}

/* Some results of one line of one image. */
typedef struct {
    int64_t image, row, column, count, group;
} result_run;

static ht_region line_under(const ht_layer *layer, result_run run, int64_t tap)
{
    return (ht_region){run.image,
                       ht_first_pixel(&layer->down, run.row) + tap * layer->down.dilation,
                       1,
                       ht_first_pixel(&layer->across, run.column),
                       run.count,
                       run.group * layer->channels,
                       layer->channels};
}

static void read_each_tap(const ht_layer *layer, const ht_row_reader *reader, char *to,
                          result_run run)
{
    const ht_conv_axis *across = &layer->across;
    for (int64_t i = 0; i < layer->down.taps; i++) {
        ht_region line = line_under(layer, run, i);
        for (int64_t j = 0; j < across->taps; j++, line.column += across->dilation) {
            ht_read_spaced_pixels(layer, reader, to, across->stride, &line);
            to += layer->channels * ht_reader_bytes(reader);
        }
    }
}

static void read_through_cache(const ht_layer *layer, const ht_row_reader *reader, char *to,
                               result_run run, const line_cache *cache)
{
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    ht_row_reader dense = {reader->target, reader->as_bf16, layer->channels, NULL};
    int64_t pixel_bytes = layer->channels * ht_reader_bytes(reader), runs = 0;
    int64_t together = across->dilation == 1 ? across->taps : 1;
    int64_t slot = run.row * down->stride / down->dilation % down->taps;
    for (int64_t i = 0; i < down->taps; i++, slot = slot + 1 < down->taps ? slot + 1 : 0) {
        const int64_t name[] = {run.image * layer->groups + run.group,
                                run.row * down->stride + i * down->dilation};
        char *pixels = cache->lines + slot * cache->slot_bytes;
        if (memcmp(cache->names + 2 * slot, name, sizeof name) != 0) {
            ht_region line = line_under(layer, run, i);
            line.column = -across->before;
            line.columns = cache->pixels;
            ht_read_region(layer, &dense, pixels, cache->slot_bytes, &line);
            memcpy(cache->names + 2 * slot, name, sizeof name);
        }
        for (int64_t j = 0; j < across->taps; j += together)
            cache->sources[runs++] =
                pixels + (run.column * across->stride + j * across->dilation) * pixel_bytes;
    }
    HT_KERNELS(ht_words_kernels, reader)
        ->gather_runs(to, reader->pitch * ht_reader_bytes(reader), run.count, cache->sources, runs,
                      together * pixel_bytes,
                      across->outputs > 1 ? across->stride * pixel_bytes : 0);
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
        result_run run = {at[0], at[1], at[2], count, group};
        if (lines.names)
            read_through_cache(layer, &reader, to, run, &lines);
        else
            read_each_tap(layer, &reader, to, run);
        to = (char *)to + count * reader.pitch * bytes;
        if (reader.scales) {
            ht_read_image_scale(layer, reader.target, reader.scales, at[0], count);
            reader.scales += count;
        }
    }
}
