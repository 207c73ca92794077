#include "ops/layer.h"

#include "ops/operand.h"
#include "ops/weights.h"

#include <string.h>

enum {
    SHORT_LINE = 32 /* pixels */
};

void ht_read_elements(const ht_row_reader *reader, void *to, const ht_matrix *from)
{
    if (reader->as_bf16)
        HT_KERNELS(ht_words_kernels, reader)->read_bf16(to, reader->pitch, from);
    else
        HT_KERNELS(ht_matrix_kernels, reader)->read(to, reader->pitch, from);
}

bool ht_image_suits_bf16(const ht_tensor *x)
{
    const int64_t *strides = x->scales.strides;
    if (x->scales.data)
        return ht_is_fp8(x->dtype) && (strides[1] | strides[2] | strides[3]) == 0;
    return ht_is_exact_in_bf16(x->dtype);
}

void ht_read_image_scales(const ht_layer *layer, int target, float *to, ht_range results)
{
    int64_t area = layer->down.outputs * layer->across.outputs;
    for (ht_matrix pixels; results.first < results.end; results.first += pixels.rows) {
        const int64_t index[] = {results.first / area, 0, 0, 0};
        ht_place_matrix(&pixels, layer->x, index, HT_NO_AXIS, HT_NO_AXIS);
        pixels.rows = ht_min(results.end - results.first, area - results.first % area);
        ht_words_kernels_by_target[target]->read_row_scales(to, &pixels);
        to += pixels.rows;
    }
}

/* [pixel][channel], from a place that is some way into the region and within the image. */
static ht_matrix line_of(const ht_layer *layer, const ht_region *region, int64_t down,
                         int64_t across, int64_t pixels)
{
    const int64_t index[] = {region->image, region->row + down, region->column + across,
                             region->channel};
    ht_matrix line = ht_matrix_at(layer->x, index, 2, 3);
    line.rows = pixels;
    line.columns = region->channels;
    return line;
}

static void clear(char *line, int64_t first, int64_t end, int64_t pixel_bytes)
{
    if (first < end)
        memset(line + first * pixel_bytes, 0, (size_t)((end - first) * pixel_bytes));
}

/* Whether whole lines, one after another, are one matrix. */
static bool lines_join(const ht_tensor *x)
{
    const int64_t *scale_strides = x->scales.strides;
    return x->strides[1] == x->strides[2] * x->shape[2] &&
           (!x->scales.data || (scale_strides[1] | scale_strides[2]) == 0);
}

/* Reads the part of a region that is not padding, to `to` on. Short lines are read in one go, which
 * above all fills the squares of a transposition, and are then moved apart. */
static void read_inside(const ht_layer *layer, const ht_row_reader *reader, char *to,
                        int64_t line_bytes, const ht_region *region, ht_range down, ht_range across)
{
    int64_t lines = down.end - down.first, pixels = across.end - across.first;
    int64_t bytes = pixels * reader->pitch * ht_reader_bytes(reader);
    bool is_cheap = bytes == line_bytes || (pixels < SHORT_LINE && layer->x->strides[3] != 1 &&
                                            reader->pitch == region->channels);
    bool joins = is_cheap && pixels == layer->across.size && lines_join(layer->x);
    for (int64_t i = 0; i < (joins ? 1 : lines); i++) {
        ht_matrix line =
            line_of(layer, region, down.first + i, across.first, joins ? lines * pixels : pixels);
        if (reader->pitch == line.columns && !line.scales.data && line.columns > 1 &&
            ht_has_dense_rows(&line))
            line = ht_in_one_row(&line);
        ht_read_elements(reader, to + i * line_bytes, &line);
    }
    for (int64_t i = lines - 1; joins && bytes != line_bytes && i > 0; i--)
        memmove(to + i * line_bytes, to + i * bytes, (size_t)bytes);
}

void ht_read_region(const ht_layer *layer, const ht_row_reader *reader, void *to,
                    int64_t line_bytes, const ht_region *region)
{
    int64_t pixel_bytes = reader->pitch * ht_reader_bytes(reader);
    ht_range down = ht_places_within(&layer->down, region->row, 1, region->rows);
    ht_range across = ht_places_within(&layer->across, region->column, 1, region->columns);
    if (down.first < down.end && across.first < across.end)
        read_inside(layer, reader,
                    (char *)to + down.first * line_bytes + across.first * pixel_bytes, line_bytes,
                    region, down, across);
    for (int64_t i = 0; i < region->rows; i++) {
        ht_range kept = i >= down.first && i < down.end ? across : (ht_range){0, 0};
        clear((char *)to + i * line_bytes, 0, kept.first, pixel_bytes);
        clear((char *)to + i * line_bytes, kept.end, region->columns, pixel_bytes);
    }
}

void ht_read_spaced_pixels(const ht_layer *layer, const ht_row_reader *reader, void *to,
                           int64_t step, const ht_region *region)
{
    int64_t bytes = ht_reader_bytes(reader), pitch = reader->pitch * bytes;
    ht_range inside = {0, 0};
    if (region->row >= 0 && region->row < layer->down.size)
        inside = ht_places_within(&layer->across, region->column, step, region->columns);
    for (int64_t i = 0; i < region->columns; i++)
        if (i < inside.first || i >= inside.end)
            clear((char *)to + i * pitch, 0, region->channels, bytes);

    /* Blocks of scales along the line cannot be strided. */
    const ht_scales *scales = &layer->x->scales;
    bool singly = step > 1 && scales->data && scales->strides[2] != 0 && scales->block[2] > 1;
    int64_t pixels = singly ? 1 : inside.end - inside.first;
    for (int64_t i = inside.first; i < inside.end; i += pixels) {
        ht_matrix some = line_of(layer, region, 0, i * step, pixels);
        some.row_stride *= pixels > 1 ? step : 1;
        some.scales.rows.stride *= pixels > 1 ? step : 1;
        ht_read_elements(reader, (char *)to + i * pitch, &some);
    }
}
