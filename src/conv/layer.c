#include "conv/layer.h"

#include "formats/operand.h"
#include "matmul/kernels/words.h"

#include <string.h>

enum {
    SHORT_LINE = 32 /* pixels */
};

void ht_drop_unmet_pixels(ht_tensor *x, int index, ht_conv_axis *axis)
{
    if (axis->taps > 1 || axis->before > 0 || axis->stride >= axis->size ||
        (x->scales.data && x->scales.strides[index] != 0))
        return;
    x->shape[index] = axis->size = ht_ceil_div(axis->size, axis->stride);
    x->strides[index] *= axis->stride;
    axis->stride = 1;
}

void ht_read_elements(const ht_row_reader *reader, void *to, const ht_matrix *from)
{
    if (reader->as_bf16)
        HT_KERNELS(ht_words_kernels, reader)->read_bf16(to, reader->pitch, from);
    else
        HT_KERNELS(ht_matrix_kernels, reader)->read(to, reader->pitch, from);
}

/* For each image. */
static bool has_one_scale(const ht_tensor *x)
{
    const int64_t *strides = x->scales.strides;
    return (strides[1] | strides[2] | strides[3]) == 0;
}

bool ht_image_suits_bf16(const ht_tensor *x)
{
    return x->scales.data ? ht_is_fp8(x->dtype) && has_one_scale(x) : ht_is_exact_in_bf16(x->dtype);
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

/* The lines of a region that are within the image. The next two try to read them in one go. */
typedef struct {
    const ht_tensor *x;
    const ht_row_reader *reader;
    char *to;
    int64_t lines, line_bytes;
    ht_matrix first;
} line_copy;

/* Where pixels lie side by side both here and there, each line is a row. */
static bool read_lines_as_rows(line_copy *copy)
{
    const ht_tensor *x = copy->x;
    ht_matrix *all = &copy->first;
    if (copy->reader->pitch != all->columns || x->strides[2] != all->columns ||
        x->strides[3] != 1 || (x->scales.data && !has_one_scale(x)))
        return false;
    ht_row_reader reader = *copy->reader;
    reader.pitch = copy->line_bytes / ht_reader_bytes(&reader);
    all->columns *= all->rows;
    all->rows = copy->lines;
    all->row_stride = x->strides[1] * all->column_stride;
    ht_read_elements(&reader, copy->to, all);
    return true;
}

/* Where each line follows the last, all their pixels are rows. Short lines are worth moving apart
 * afterwards, if they then fill the squares of a transposition. */
static bool read_pixels_as_rows(line_copy *copy)
{
    const ht_tensor *x = copy->x;
    ht_matrix *all = &copy->first;
    int64_t bytes = all->rows * copy->reader->pitch * ht_reader_bytes(copy->reader);
    bool may_move =
        all->rows < SHORT_LINE && x->strides[3] != 1 && copy->reader->pitch == all->columns;
    if ((bytes != copy->line_bytes && !may_move) || x->strides[1] != x->strides[2] * all->rows ||
        (x->scales.data && !has_one_scale(x)))
        return false;
    all->rows *= copy->lines;
    ht_read_elements(copy->reader, copy->to, all);
    for (int64_t i = copy->lines - 1; bytes != copy->line_bytes && i > 0; i--)
        memmove(copy->to + i * copy->line_bytes, copy->to + i * bytes, (size_t)bytes);
    return true;
}

static void read_inside(const ht_layer *layer, const ht_row_reader *reader, char *to,
                        int64_t line_bytes, const ht_region *region, ht_range down, ht_range across)
{
    line_copy copy;
    copy.x = layer->x;
    copy.reader = reader;
    copy.to = to;
    copy.lines = down.end - down.first;
    copy.line_bytes = line_bytes;
    int64_t pixels = across.end - across.first;
    place_line(&copy.first, layer, region, down.first, across.first, pixels);
    if (read_lines_as_rows(&copy) || read_pixels_as_rows(&copy))
        return;
    const ht_tensor *x = layer->x;
    for (int64_t i = 0; i < copy.lines; i++) {
        if (i > 0 && x->scales.data)
            place_line(&copy.first, layer, region, down.first + i, across.first, pixels);
        else if (i > 0)
            copy.first.data += x->strides[1] * ht_element_bytes(x->dtype);
        ht_read_elements(reader, to + i * line_bytes, &copy.first);
    }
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
        ht_matrix some;
        place_line(&some, layer, region, 0, i * step, pixels);
        some.row_stride *= pixels > 1 ? step : 1;
        some.scales.rows.stride *= pixels > 1 ? step : 1;
        ht_read_elements(reader, (char *)to + i * pitch, &some);
    }
}

bool ht_has_plain_pixels(const ht_tensor *x)
{
    return x->strides[3] == 1 && !x->scales.data && !ht_is_fp8(x->dtype);
}

ht_pixels ht_take_pixels(const ht_layer *layer, const ht_region *region,
                         const ht_row_reader *reader, char *staged)
{
    if (region->rows == 0 || region->columns == 0)
        return (ht_pixels){.dtype = HT_F32};
    if (!staged) {
        ht_matrix line;
        place_line(&line, layer, region, 0, 0, region->columns);
        int64_t line_stride = layer->x->strides[1] * ht_element_bytes(line.dtype);
        return (ht_pixels){line.data, line.dtype, line_stride, line.row_stride};
    }
    int64_t pixel_bytes = reader->pitch * ht_reader_bytes(reader);
    ht_read_region(layer, reader, staged, region->columns * pixel_bytes, region);
    return (ht_pixels){staged, reader->as_bf16 ? HT_BF16 : HT_F32, region->columns * pixel_bytes,
                       pixel_bytes};
}
