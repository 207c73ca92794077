#include "conv/layer.h"

#include "formats/operand.h"
#include "matmul/kernels/words.h"

#include <string.h>

static void read_elements(const ht_row_reader *reader, void *to, const ht_matrix *from)
{
    if (reader->as_bf16)
        HT_KERNELS(ht_words_kernels, reader)->read_bf16(to, reader->pitch, from);
    else
        HT_KERNELS(ht_matrix_kernels, reader)->read(to, reader->pitch, from);
}

bool ht_image_suits_bf16(const ht_tensor *x)
{
    const int64_t *strides = x->scales.strides;
    return x->scales.data ? ht_is_fp8(x->dtype) && (strides[1] | strides[2] | strides[3]) == 0
                          : ht_is_exact_in_bf16(x->dtype);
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
static void place_line(ht_matrix *line, const ht_layer *layer, const ht_region *region,
                       int64_t down, int64_t across, int64_t pixels)
{
    const int64_t index[] = {region->image, region->row + down, region->column + across,
                             region->channel};
    ht_place_matrix(line, layer->x, index, 2, 3);
    line->rows = pixels;
    line->columns = region->channels;
}

static void clear(char *line, int64_t first, int64_t end, int64_t pixel_bytes)
{
    if (first < end)
        memset(line + first * pixel_bytes, 0, (size_t)((end - first) * pixel_bytes));
}

void ht_read_region(const ht_layer *layer, const ht_row_reader *reader, void *to,
                    const ht_region *region)
{
    int64_t pixel_bytes = reader->pitch * ht_reader_bytes(reader);
    ht_range down = ht_places_within(&layer->down, region->row, 1, region->rows);
    ht_range across = ht_places_within(&layer->across, region->column, 1, region->columns);
    for (int64_t i = 0; i < region->rows; i++) {
        char *line = (char *)to + i * region->columns * pixel_bytes;
        ht_range inside = i >= down.first && i < down.end ? across : (ht_range){0, 0};
        if (ht_length(inside) > 0) {
            ht_matrix pixels;
            place_line(&pixels, layer, region, i, inside.first, ht_length(inside));
            read_elements(reader, line + inside.first * pixel_bytes, &pixels);
        }
        clear(line, 0, inside.first, pixel_bytes);
        clear(line, inside.end, region->columns, pixel_bytes);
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
        ht_matrix some;
        place_line(&some, layer, region, 0, i * step, pixels);
        some.row_stride *= pixels > 1 ? step : 1;
        some.scales.rows.stride *= pixels > 1 ? step : 1;
        read_elements(reader, (char *)to + i * pitch, &some);
    }
}

bool ht_has_plain_pixels(const ht_tensor *x)
{
    return x->strides[3] == 1 && !x->scales.data && !ht_is_fp8(x->dtype);
}

ht_pixels ht_take_pixels(const ht_layer *layer, const ht_region *region,
                         const ht_row_reader *reader, char *staged)
{
    if (staged) {
        int64_t pixel_bytes = reader->pitch * ht_reader_bytes(reader);
        ht_read_region(layer, reader, staged, region);
        return (ht_pixels){staged, reader->as_bf16 ? HT_BF16 : HT_F32,
                           region->columns * pixel_bytes, pixel_bytes};
    }
    if (region->rows == 0 || region->columns == 0)
        return (ht_pixels){.dtype = layer->x->dtype};
    ht_matrix line;
    place_line(&line, layer, region, 0, 0, region->columns);
    int64_t line_stride = layer->x->strides[1] * ht_element_bytes(line.dtype);
    return (ht_pixels){line.data, line.dtype, line_stride, line.row_stride};
}
