#include "conv/layer.h"

#include "formats/operand.h"
#include "matmul/kernels/words.h"

#include <string.h>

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

/* [pixel][channel], for some pixels of one of a region's lines, which lie within the image. */
static void place_line(ht_matrix *line, const ht_layer *layer, const ht_region *region, int64_t row,
                       int64_t first, int64_t pixels)
{
    const int64_t index[] = {region->image, region->row + row * region->row_step,
                             region->column + first * region->column_step, region->channel};
    int64_t step = pixels > 1 ? region->column_step : 1;
    ht_place_matrix(line, layer->x, index, 2, 3);
    line->rows = pixels;
    line->columns = region->channels;
    line->row_stride *= step;
    line->scales.rows.stride *= step;
}

static void read_line(const ht_layer *layer, const ht_row_reader *reader, char *to,
                      const ht_region *region, int64_t row, ht_range pixels)
{
    /* Blocks of scales along the line cannot be strided. */
    const ht_scales *scales = &layer->x->scales;
    bool singly =
        region->column_step > 1 && scales->data && scales->strides[2] != 0 && scales->block[2] > 1;
    for (ht_matrix some; pixels.first < pixels.end; pixels.first += some.rows) {
        void *place = to + pixels.first * reader->pitch * ht_reader_bytes(reader);
        place_line(&some, layer, region, row, pixels.first, singly ? 1 : ht_length(pixels));
        if (reader->as_bf16)
            HT_KERNELS(ht_words_kernels, reader)->read_bf16(place, reader->pitch, &some);
        else
            HT_KERNELS(ht_matrix_kernels, reader)->read(place, reader->pitch, &some);
    }
}

static void clear(const ht_row_reader *reader, char *line, ht_range pixels, int64_t channels)
{
    int64_t bytes = ht_reader_bytes(reader),
            together = channels == reader->pitch ? ht_length(pixels) : 1;
    for (int64_t i = pixels.first; i < pixels.end; i += together)
        memset(line + i * reader->pitch * bytes, 0, (size_t)(together * channels * bytes));
}

void ht_read_region(const ht_layer *layer, const ht_row_reader *reader, char *to,
                    const ht_region *region)
{
    ht_range down = ht_places_within(&layer->down, region->row, region->row_step, region->rows);
    ht_range across =
        ht_places_within(&layer->across, region->column, region->column_step, region->columns);
    for (int64_t row = 0; row < region->rows; row++) {
        char *line = to + row * region->columns * reader->pitch * ht_reader_bytes(reader);
        ht_range inside = row >= down.first && row < down.end ? across : (ht_range){0, 0};
        clear(reader, line, (ht_range){0, inside.first}, region->channels);
        read_line(layer, reader, line, region, row, inside);
        clear(reader, line, (ht_range){inside.end, region->columns}, region->channels);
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
    int64_t line_stride = layer->x->strides[1] * ht_element_bytes(line.dtype) *
                          (region->rows > 1 ? region->row_step : 1);
    return (ht_pixels){line.data, line.dtype, line_stride, line.row_stride};
}
