#include "conv/patches.h"

#include "conv/kernels/gather.h"
#include "conv/tile_axis.h"
#include "formats/operand.h"
#include "matmul/tuning.h"

#include <string.h>

enum {
    MOST_STAGED_FLOATS = 1 << 21,
    SPARE_BYTES = 32 << 10, /* for later blocks, which then stage only their new pixels */
    SHORT_LINE = 512        /* pixels, that are staged whole */
};

typedef struct {
    const ht_layer *layer;
    ht_load_plan plan;
    ht_row_reader reader;
    int64_t height, width; /* of a padded image */
    int64_t capacity;      /* in pixels; 0 where none are staged */
    char *pixels;
    int64_t group;
    ht_range staged; /* counted through all the padded images */

    ht_runs runs;
    int32_t *row_starts;
    ht_packed_rows rows; /* the words are for copies */
} worker;

static const ht_layer *layer_of(const ht_loader *loader)
{
    return ((const ht_patch_loader *)loader)->layer;
}

/* A bound on how far the pixels of some consecutive results reach through the padded images, or 0
 * if staging them would be more work than reading each tap. */
static int64_t pixels_to_stage(const ht_layer *layer, int64_t results)
{
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    double width = (double)ht_pixels_under(across, across->outputs);
    double height = (double)ht_pixels_under(down, down->outputs);
    double taps = (double)down->taps * (double)across->taps;
    /* Transposing whole lines beats picking pixels from them one by one. */
    bool transposes = layer->x->strides[2] == 1 && layer->x->strides[3] != 1;
    double reads = taps * (double)(down->outputs * across->outputs);
    if (transposes ? height * width > 8 * reads : taps == 1 || height * width > 2 * reads)
        return 0;
    int64_t new_lines = ht_ceil_div(results - 1, across->outputs);
    double new_images = (double)ht_min(ht_ceil_div(new_lines, down->outputs), layer->images - 1);
    double line_gap = down->outputs > 1 ? (double)(down->stride - 1) * width : 0;
    double pixels = (double)results * (double)(across->outputs > 1 ? across->stride : 0) +
                    (double)(new_lines + 1) * (double)ht_pixels_under(across, 1) +
                    (double)new_lines * line_gap +
                    (new_images + 1) * (double)(ht_pixels_under(down, 1) - 1) * width +
                    (width <= SHORT_LINE ? 2 * width : 0);
    return pixels * (double)ht_max(layer->channels, 1) <= MOST_STAGED_FLOATS ? (int64_t)pixels : 0;
}

static bool offers_runs(const ht_loader *loader, bool as_bf16)
{
    const ht_layer *layer = layer_of(loader);
    int64_t results = layer->images * layer->down.outputs * layer->across.outputs;
    bool has_whole_words = !as_bf16 || layer->channels % 2 == 0;
    return has_whole_words && pixels_to_stage(layer, ht_min(results, HT_MC)) > 0;
}

/* A run is a line of a patch, or else one tap. */
static int64_t taps_in_run(const ht_layer *layer)
{
    return layer->across.dilation == 1 ? layer->across.taps : 1;
}

static int64_t pixel_bytes_of(const worker *own)
{
    return own->layer->channels * ht_reader_bytes(&own->reader);
}

static void lay_out_runs(worker *own, ht_arena *arena)
{
    const ht_conv_axis *down = &own->layer->down, *across = &own->layer->across;
    int64_t taps = taps_in_run(own->layer), count = down->taps * across->taps / taps;
    int32_t *start = ht_take(arena, count, sizeof *start);
    own->row_starts = ht_take(arena, own->plan.most_rows, sizeof *own->row_starts);
    own->runs = (ht_runs){own->row_starts, start, .count = count,
                          .bytes = taps * own->layer->channels * ht_reader_bytes(&own->reader)};
    for (int64_t i = 0; start && i < down->taps; i++)
        for (int64_t j = 0; j < across->taps; j += taps)
            *start++ = (int32_t)((i * down->dilation * own->width + j * across->dilation) *
                                 pixel_bytes_of(own));
}

static void *lay_out(const ht_loader *loader, const ht_load_plan *plan, ht_arena *arena)
{
    const ht_layer *layer = layer_of(loader);
    worker *place = ht_take(arena, 1, sizeof *place), unplaced, *own = place ? place : &unplaced;
    *own = (worker){layer, *plan, {plan->target, plan->as_bf16, layer->channels}, .group = -1};
    if (plan->as_bf16 && layer->x->scales.data)
        own->rows.scales = ht_take(arena, plan->most_rows, sizeof(float));
    if (!plan->as_runs) { /* gathering needs a cache line to spare */
        int64_t bytes =
            layer->down.taps * layer->across.taps * layer->channels * ht_reader_bytes(&own->reader);
        own->rows.stride = ht_round_up(bytes, HT_CACHE_LINE) + HT_CACHE_LINE;
        own->rows.words = ht_take(arena, plan->most_rows, (size_t)own->rows.stride);
    }
    int64_t least = pixels_to_stage(layer, plan->most_rows);
    if (least == 0)
        return place;
    own->height = ht_pixels_under(&layer->down, layer->down.outputs);
    own->width = ht_pixels_under(&layer->across, layer->across.outputs);
    own->capacity = least + ht_max(least / 2, SPARE_BYTES / ht_max(pixel_bytes_of(own), 1));
    own->pixels = ht_take(arena, own->capacity * pixel_bytes_of(own) + HT_CACHE_LINE, 1);
    lay_out_runs(own, arena);
    return place;
}

/* Some results of one line, and how many follow. */
typedef struct {
    int64_t image, row, column, count, rest;
} result_run;

static result_run first_run(const ht_layer *layer, ht_range results)
{
    int64_t at[3], width = layer->across.outputs, all = results.end - results.first;
    ht_unravel(at, results.first, 3, (int64_t[]){layer->images, layer->down.outputs, width});
    int64_t count = ht_min(all, width - at[2]);
    return (result_run){at[0], at[1], at[2], count, all - count};
}

static void move_on(const ht_layer *layer, result_run *run)
{
    run->row = run->row + 1 < layer->down.outputs ? run->row + 1 : 0;
    run->image += run->row == 0;
    run->column = 0;
    run->count = ht_min(run->rest, layer->across.outputs);
    run->rest -= run->count;
}

/* Where the first patch starts in the padded images. */
static int64_t corner_of(const worker *own, result_run run)
{
    const ht_layer *layer = own->layer;
    return (run.image * own->height + run.row * layer->down.stride) * own->width +
           run.column * layer->across.stride;
}

static ht_range pixels_under(const worker *own, ht_range results)
{
    const ht_layer *layer = own->layer;
    int64_t width = own->width;
    int64_t reach =
        (ht_pixels_under(&layer->down, 1) - 1) * width + ht_pixels_under(&layer->across, 1);
    result_run last = first_run(layer, (ht_range){results.end - 1, results.end});
    ht_range pixels = {corner_of(own, first_run(layer, results)), corner_of(own, last) + reach};
    if (width <= SHORT_LINE)
        return (ht_range){pixels.first / width * width, ht_round_up(pixels.end, width)};
    return pixels;
}

static void stage_up_to(worker *own, int64_t end)
{
    const ht_layer *layer = own->layer;
    ht_range *staged = &own->staged;
    int64_t width = own->width, bytes = pixel_bytes_of(own), at[3];
    while (staged->end < end) {
        ht_unravel(at, staged->end, 3, (int64_t[]){layer->images, own->height, width});
        int64_t columns = ht_min(end - staged->end, width - at[2]);
        int64_t rows =
            columns == width ? ht_min((end - staged->end) / width, own->height - at[1]) : 1;
        ht_region region = {.image = at[0],
                            .row = at[1] - layer->down.before,
                            .rows = rows,
                            .row_step = 1,
                            .column = at[2] - layer->across.before,
                            .columns = columns,
                            .column_step = 1,
                            .channel = own->group * layer->channels,
                            .channels = layer->channels};
        char *to = own->pixels + (staged->end - staged->first) * bytes;
        ht_read_region(layer, &own->reader, to, &region);
        staged->end += rows * columns;
    }
}

/* From the first of a list's results to its last. */
static ht_range extent_of(const ht_row_list *list)
{
    if (list->chosen)
        return (ht_range){list->chosen[0], list->chosen[list->count - 1] + 1};
    return (ht_range){list->first, list->first + list->count};
}

/* Makes the results ready to be copied, or read as runs, and reads their scales. */
static void stage(worker *own, const ht_row_list *list)
{
    const ht_layer *layer = own->layer;
    for (int64_t at = 0; own->rows.scales && at < list->count;) {
        ht_range results = ht_run_of_rows(list, at);
        ht_read_image_scales(layer, own->plan.target, own->rows.scales + at, results);
        at += ht_length(results);
    }
    bool is_same = own->group == list->batch;
    own->group = list->batch;
    if (own->capacity == 0)
        return;
    ht_range needed = pixels_under(own, extent_of(list)), staged = own->staged;
    if (!is_same || needed.first < staged.first || needed.first > staged.end ||
        needed.end - staged.first > own->capacity)
        own->staged = (ht_range){needed.first, needed.first};
    stage_up_to(own, needed.end);
}

/* The bytes from the first staged pixel to the run's first patch, and from each to the next. */
static int64_t start_of(const worker *own, result_run run)
{
    return (corner_of(own, run) - own->staged.first) * pixel_bytes_of(own);
}

static int64_t step_of(const worker *own)
{
    const ht_conv_axis *across = &own->layer->across;
    return across->outputs > 1 ? across->stride * pixel_bytes_of(own) : 0;
}

static void read_each_tap(const worker *own, const ht_row_reader *reader, char *to, result_run run)
{
    const ht_layer *layer = own->layer;
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    ht_region line = {.image = run.image,
                      .rows = 1,
                      .row_step = 1,
                      .columns = run.count,
                      .column_step = across->stride,
                      .channel = own->group * layer->channels,
                      .channels = layer->channels};
    for (int64_t i = 0; i < down->taps; i++)
        for (int64_t j = 0; j < across->taps; j++) {
            line.row = ht_first_pixel(down, run.row) + i * down->dilation;
            line.column = ht_first_pixel(across, run.column) + j * across->dilation;
            ht_read_region(layer, reader, to, &line);
            to += pixel_bytes_of(own);
        }
}

static void view(ht_matrix *rows, const ht_loader *loader, void *state, const ht_row_list *all)
{
    const ht_layer *layer = layer_of(loader);
    worker *own = state;
    ht_row_list list = ht_some_rows(all, 0, own->plan.most_rows);
    while (ht_length(extent_of(&list)) > own->plan.most_rows)
        list.count--;
    stage(own, &list);
    int64_t bytes = ht_reader_bytes(&own->reader), stride = own->rows.stride;
    ht_row_reader reader = {own->plan.target, own->plan.as_bf16, stride / bytes};
    for (int64_t at = 0; at < list.count;)
        for (result_run run = first_run(layer, ht_run_of_rows(&list, at)); run.count > 0;
             at += run.count, move_on(layer, &run)) {
            char *to = own->rows.words + at * stride;
            if (own->capacity > 0)
                HT_KERNELS(ht_gather_kernels, &reader)
                    ->gather_runs(to, stride, run.count, own->pixels + start_of(own, run),
                                  step_of(own), &own->runs);
            else
                read_each_tap(own, &reader, to, run);
        }
    int64_t depth = layer->down.taps * layer->across.taps * layer->channels;
    for (int64_t row = 0; reader.as_bf16 && depth % 2 != 0 && row < list.count; row++)
        memset(own->rows.words + row * stride + 2 * depth, 0, 2);
    *rows = (ht_matrix){own->rows.words,
                        reader.as_bf16 ? HT_BF16 : HT_F32,
                        list.count,
                        depth,
                        stride,
                        bytes,
                        {(char *)own->rows.scales, HT_F32, {sizeof(float), 1, 0}, {0, 1, 0}}};
}

static void find_runs(ht_row_block *block, void *state, const ht_row_list *list)
{
    worker *own = state;
    const ht_layer *layer = own->layer;
    stage(own, list);
    *block = (ht_row_block){{own->pixels, .scales = own->rows.scales}, own->runs};
    int64_t step = step_of(own);
    for (int64_t at = 0; at < list->count;)
        for (result_run run = first_run(layer, ht_run_of_rows(list, at)); run.count > 0;
             at += run.count, move_on(layer, &run))
            for (int64_t i = 0, start = start_of(own, run); i < run.count; i++)
                own->row_starts[at + i] = (int32_t)(start + i * step);
}

static int64_t choose_rows(int64_t *chosen, const ht_loader *loader, ht_range results)
{
    const ht_layer *layer = layer_of(loader);
    const bool *wanted = ((const ht_patch_loader *)loader)->wanted;
    ht_tile_axis down = ht_tile_axis_of(&layer->down), across = ht_tile_axis_of(&layer->across);
    int64_t count = 0, result = results.first;
    for (result_run run = first_run(layer, results); run.count > 0; move_on(layer, &run)) {
        int64_t line = across.tiles * (run.image * down.tiles + ht_tile_of_result(&down, run.row));
        for (int64_t i = 0; i < run.count; i++, result++)
            if (!wanted || wanted[line + ht_tile_of_result(&across, run.column + i)])
                chosen[count++] = result;
    }
    return count;
}

void ht_choose_tiles(ht_patch_loader *loader)
{
    loader->loader.choose_rows = choose_rows;
}

void ht_open_patch_loader(ht_patch_loader *made, const ht_layer *layer)
{
    *made = (ht_patch_loader){{.x = layer->x,
                               .suits_bf16 = ht_image_suits_bf16(layer->x),
                               .is_even = true,
                               .view = view,
                               .offers_runs = offers_runs,
                               .lay_out = lay_out,
                               .find_runs = find_runs},
                              layer,
                              NULL};
}
