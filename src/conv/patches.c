#include "conv/patches.h"
#include "conv/tile_axis.h"
#include "core/view.h"
#include "formats/operand.h"

#include <string.h>

enum {
    MOST_STAGED_FLOATS = 1 << 21,
    SPARE_BYTES = 32 << 10,         /* for later blocks, which then stage only their new pixels */
    FEWEST_FETCHED_BYTES = 8 << 10, /* the processor keeps up with less by itself */
    MOST_FETCHED_BYTES = 384 << 10,
    FEWEST_UNSTAGED_CHANNELS = 64,
    SHORT_LINE = 512 /* pixels, that are staged whole */
};

int64_t ht_next_wanted(const ht_layer *layer, int64_t *pixel, int64_t end)
{
    int64_t height = layer->down.outputs, width = layer->across.outputs;
    ht_tile_axis down = ht_tile_axis_of(&layer->down), across = ht_tile_axis_of(&layer->across);
    while (*pixel < end) {
        int64_t line = *pixel / width, column = *pixel % width;
        const bool *wanted =
            layer->wanted +
            across.tiles * (line / height * down.tiles + ht_tile_of_result(&down, line % height));
        int64_t limit = ht_min(width, column + end - *pixel);
        while (column < limit && !wanted[ht_tile_of_result(&across, column)])
            column++;
        int64_t stop = column;
        while (stop < limit && wanted[ht_tile_of_result(&across, stop)])
            stop++;
        *pixel = line * width + column;
        if (stop > column)
            return stop - column;
    }
    return 0;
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
    return pixels * (double)ht_max(layer->tap_depth, 1) <= MOST_STAGED_FLOATS ? (int64_t)pixels : 0;
}

static bool is_dense(const ht_tensor *x)
{
    int64_t stride = 1;
    for (int axis = 3; axis >= 0; stride *= x->shape[axis--])
        if (x->strides[axis] != stride && x->shape[axis] != 1)
            return false;
    return stride > 0;
}

static bool is_unpadded(const ht_conv_axis *axis)
{
    return axis->before == 0 && ht_pixels_under(axis, axis->outputs) <= axis->size;
}

static bool can_borrow(const ht_layer *layer, ht_words kind)
{
    const ht_tensor *x = layer->x;
    return x->dtype == (kind == HT_F32_WORDS ? HT_F32 : HT_BF16) && !x->scales.data &&
           (uintptr_t)x->data % 4 == 0 && is_dense(x) && ht_element_count(x) <= INT32_MAX / 4 &&
           is_unpadded(&layer->down) && is_unpadded(&layer->across) &&
           layer->tap_depth == layer->channels && (layer->groups == 1 || layer->across.taps == 1);
}

ht_patch_source ht_choose_patch_source(const ht_layer *layer, ht_words kind, ht_math math,
                                       bool may_borrow)
{
    if (kind == HT_I16_PAIRS || (kind == HT_BF16_PAIRS && layer->tap_depth % 2 != 0))
        return HT_COPIED_ROWS;
    bool borrows = may_borrow && can_borrow(layer, kind);
    if (borrows && math != HT_MATH_STRICT)
        return HT_BORROWED_PIXELS;
    ht_layer sized = *layer;
    sized.images = math == HT_MATH_STRICT ? HT_BLOCK_ROWS : ht_min(layer->images, HT_BLOCK_ROWS);
    int64_t results =
        sized.images * ht_min(layer->down.outputs * layer->across.outputs, HT_BLOCK_ROWS);
    results = ht_min(ht_round_up(results, HT_STRIP_ROWS), HT_BLOCK_ROWS);
    if (pixels_to_stage(&sized, results) == 0)
        return HT_COPIED_ROWS;
    return borrows ? HT_BORROWED_PIXELS : HT_STAGED_PIXELS;
}

static int64_t taps_in_run(const ht_layer *layer)
{
    return ht_runs_in_patch(layer) == layer->down.taps ? layer->across.taps : 1;
}

/* Long taps are read straight into their rows, unless many patches share each conversion. */
static bool copies_twice(const ht_layer *layer)
{
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    return layer->channels < FEWEST_UNSTAGED_CHANNELS || layer->x->strides[3] != 1 ||
           down->taps > 2 * down->stride || across->taps > 2 * across->stride;
}

void ht_lay_out_patches(ht_patches *patches, const ht_layer *layer, ht_patch_source source,
                        int64_t block_rows, ht_words widest, ht_arena *arena)
{
    const ht_tensor *x = layer->x;
    *patches = (ht_patches){layer, source, x->shape[1], x->shape[2], x->shape[3], .group = -1};
    if (source != HT_BORROWED_PIXELS) {
        int64_t pixel_bytes = ht_max(layer->tap_depth, 1) * (widest == HT_BF16_PAIRS ? 2 : 4);
        int64_t least = source == HT_STAGED_PIXELS || copies_twice(layer)
                            ? pixels_to_stage(layer, block_rows)
                            : 0;
        patches->depth = layer->tap_depth;
        if (least == 0)
            return;
        patches->height = ht_pixels_under(&layer->down, layer->down.outputs);
        patches->width = ht_pixels_under(&layer->across, layer->across.outputs);
        patches->capacity = least + ht_max(least / 2, SPARE_BYTES / pixel_bytes);
        patches->pixels = ht_take(arena, patches->capacity * pixel_bytes + HT_CACHE_LINE, 1);
    }
    patches->runs = layer->down.taps * layer->across.taps / taps_in_run(layer);
    patches->starts = ht_take(arena, block_rows + HT_LEAST_STRIP_ROWS, sizeof *patches->starts);
    patches->used = ht_take(arena, block_rows + HT_LEAST_STRIP_ROWS, sizeof *patches->used);
    patches->run_starts = ht_take(arena, patches->runs, sizeof *patches->run_starts);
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
static int64_t corner_of(const ht_patches *patches, result_run run)
{
    const ht_layer *layer = patches->layer;
    return (run.image * patches->height + run.row * layer->down.stride) * patches->width +
           run.column * layer->across.stride;
}

static int64_t pixel_bytes_of(const ht_patches *patches)
{
    return patches->depth * ht_reader_bytes(&patches->reader);
}

static ht_range pixels_under(const ht_patches *patches, ht_range results)
{
    const ht_layer *layer = patches->layer;
    int64_t width = patches->width;
    int64_t reach =
        (ht_pixels_under(&layer->down, 1) - 1) * width + ht_pixels_under(&layer->across, 1);
    result_run last = first_run(layer, (ht_range){results.end - 1, results.end});
    ht_range pixels = {corner_of(patches, first_run(layer, results)),
                       corner_of(patches, last) + reach};
    if (width <= SHORT_LINE)
        return (ht_range){pixels.first / width * width, ht_round_up(pixels.end, width)};
    return pixels;
}

static void clear_spare_channel(const ht_patches *patches, char *to, int64_t pitch, int64_t pixels)
{
    const ht_layer *layer = patches->layer;
    if (layer->tap_depth == layer->channels)
        return;
    bool as_bf16 = patches->reader.as_bf16;
    to += layer->channels * ht_reader_bytes(&patches->reader);
    for (int64_t i = 0; i < pixels; i++) {
        if (as_bf16)
            memset(to + i * pitch, 0, 2);
        else
            memset(to + i * pitch, 0, 4);
    }
}

static void stage_up_to(ht_patches *patches, int64_t end)
{
    const ht_layer *layer = patches->layer;
    ht_range *staged = &patches->staged;
    int64_t width = patches->width, bytes = pixel_bytes_of(patches), at[3];
    while (staged->end < end) {
        ht_unravel(at, staged->end, 3, (int64_t[]){layer->images, patches->height, width});
        int64_t columns = ht_min(end - staged->end, width - at[2]);
        int64_t rows =
            columns == width ? ht_min((end - staged->end) / width, patches->height - at[1]) : 1;
        ht_region region = {.image = at[0],
                            .row = at[1] - layer->down.before,
                            .rows = rows,
                            .column = at[2] - layer->across.before,
                            .columns = columns,
                            .channel = patches->group * layer->channels,
                            .channels = layer->channels};
        char *to = patches->pixels + (staged->end - staged->first) * bytes;
        ht_read_region(layer, &patches->reader, to, width * bytes, &region);
        staged->end += rows * columns;
    }
    int64_t fresh = ht_max(staged->end - staged->first - patches->cleared, 0);
    clear_spare_channel(patches, patches->pixels + patches->cleared * bytes, bytes, fresh);
    patches->cleared += fresh;
}

static void place_runs(ht_patches *patches)
{
    const ht_conv_axis *down = &patches->layer->down, *across = &patches->layer->across;
    int32_t *start = patches->run_starts;
    for (int64_t i = 0; i < down->taps; i++)
        for (int64_t j = 0; j < across->taps; j += taps_in_run(patches->layer))
            *start++ = (int32_t)((i * down->dilation * patches->width + j * across->dilation) *
                                 pixel_bytes_of(patches));
}

void ht_stage_patches(ht_patches *patches, int target, ht_words kind, int64_t group,
                      ht_range results)
{
    bool as_bf16 = kind == HT_BF16_PAIRS;
    bool is_same = patches->group == group && patches->reader.as_bf16 == as_bf16;
    patches->cleared = patches->reader.as_bf16 == as_bf16 ? patches->cleared : 0;
    patches->group = group;
    patches->reader = (ht_row_reader){target, as_bf16, patches->layer->tap_depth};
    if (!is_same && patches->runs > 0)
        place_runs(patches);
    if (patches->source == HT_BORROWED_PIXELS)
        patches->pixels = (char *)patches->layer->x->data +
                          group * patches->layer->channels * ht_reader_bytes(&patches->reader);
    if (patches->capacity == 0)
        return;
    ht_range needed = pixels_under(patches, results), staged = patches->staged;
    if (!is_same || needed.first < staged.first || needed.first > staged.end ||
        needed.end - staged.first > patches->capacity)
        patches->staged = (ht_range){needed.first, needed.first};
    stage_up_to(patches, needed.end);
}

/* The bytes from the first staged pixel to the run's first patch, and from each to the next. */
static int64_t start_of(const ht_patches *patches, result_run run)
{
    return (corner_of(patches, run) - patches->staged.first) * pixel_bytes_of(patches);
}

static int64_t step_of(const ht_patches *patches)
{
    const ht_conv_axis *across = &patches->layer->across;
    return across->outputs > 1 ? across->stride * pixel_bytes_of(patches) : 0;
}

static ht_runs runs_of(const ht_patches *patches)
{
    return (ht_runs){patches->starts, patches->run_starts, NULL, patches->runs,
                     taps_in_run(patches->layer) * patches->layer->tap_depth *
                         ht_reader_bytes(&patches->reader)};
}

static void read_each_tap(const ht_patches *patches, const ht_row_reader *reader, char *to,
                          result_run run)
{
    const ht_layer *layer = patches->layer;
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    ht_region line = {.image = run.image,
                      .rows = 1,
                      .columns = run.count,
                      .channel = patches->group * layer->channels,
                      .channels = layer->channels};
    for (int64_t i = 0; i < down->taps; i++)
        for (int64_t j = 0; j < across->taps; j++) {
            line.row = ht_first_pixel(down, run.row) + i * down->dilation;
            line.column = ht_first_pixel(across, run.column) + j * across->dilation;
            ht_read_spaced_pixels(layer, reader, to, across->stride, &line);
            clear_spare_channel(patches, to, reader->pitch * ht_reader_bytes(reader), run.count);
            to += pixel_bytes_of(patches);
        }
}

void ht_copy_patches(const ht_patches *patches, const ht_row_reader *reader, void *to,
                     ht_range results)
{
    int64_t pitch = reader->pitch * ht_reader_bytes(reader);
    ht_runs runs = runs_of(patches);
    for (result_run run = first_run(patches->layer, results); run.count > 0;
         move_on(patches->layer, &run)) {
        if (patches->capacity > 0)
            HT_KERNELS(ht_words_kernels, reader)
                ->gather_runs(to, pitch, run.count, patches->pixels + start_of(patches, run),
                              step_of(patches), &runs);
        else
            read_each_tap(patches, reader, to, run);
        to = (char *)to + run.count * pitch;
    }
}

/* One for each tap of an output that meets a pixel, `step` bits apart. */
static uint64_t bits_of_taps(const ht_conv_axis *axis, int64_t output, int64_t step)
{
    uint64_t bits = 0;
    for (ht_range taps = ht_taps_within(axis, output); taps.first < taps.end; taps.first++)
        bits |= UINT64_C(1) << taps.first * step;
    return bits;
}

static void mark_used_runs(const ht_layer *layer, uint64_t *used, ht_range results)
{
    int64_t step = layer->across.taps / taps_in_run(layer);
    uint64_t line = UINT64_MAX >> (64 - step);
    for (result_run run = first_run(layer, results); run.count > 0; move_on(layer, &run)) {
        uint64_t down = bits_of_taps(&layer->down, run.row, step);
        for (int64_t i = 0; i < run.count; i++)
            *used++ = down * line;
    }
}

/* Padding that can be skipped. All the parts of a block that is only partly wanted must agree. */
static bool meets_padding(const ht_layer *layer, ht_range results)
{
    const ht_conv_axis *down = &layer->down;
    if (layer->wanted || is_unpadded(down))
        return !is_unpadded(down);
    result_run run = first_run(layer, results);
    int64_t lines = 1 + ht_ceil_div(run.rest, layer->across.outputs);
    return ht_first_pixel(down, run.row) < 0 || run.row + lines > down->outputs ||
           ht_pixels_under(down, run.row + lines) - down->before > down->size;
}

void ht_lend_patches(const ht_patches *patches, ht_row_block *block, ht_range results)
{
    const ht_layer *layer = patches->layer;
    block->words = (uint32_t *)patches->pixels;
    block->runs = runs_of(patches);
    if (patches->runs <= HT_MOST_SKIPPED_RUNS && meets_padding(layer, results)) {
        mark_used_runs(layer, patches->used + block->rows, results);
        block->runs.used = patches->used;
    }
    int64_t step = step_of(patches);
    for (result_run run = first_run(layer, results); run.count > 0; move_on(layer, &run)) {
        int32_t *starts = patches->starts + block->rows;
        for (int64_t i = 0, start = start_of(patches, run); i < run.count; i++)
            starts[i] = (int32_t)(start + i * step);
        block->rows += run.count;
    }
    for (int64_t row = block->rows; row < HT_LEAST_STRIP_ROWS; row++) {
        patches->starts[row] = patches->starts[0];
        patches->used[row] = 0;
    }
}

/* The bytes of a dense x up to the end of the last line that a result meets. */
static int64_t bytes_through(const ht_layer *layer, int64_t result)
{
    const ht_conv_axis *down = &layer->down;
    const ht_tensor *x = layer->x;
    result_run run = first_run(layer, (ht_range){result, result + 1});
    int64_t lines = ht_clamp(ht_pixels_under(down, run.row + 1) - down->before, 0, down->size);
    return (run.image * down->size + lines) * x->shape[2] * x->shape[3] *
           ht_element_bytes(x->dtype);
}

void ht_find_next_pixels(const ht_layer *layer, ht_row_block *block, ht_range results)
{
    if (layer->groups > 1 || layer->down.stride > layer->down.taps || !is_dense(layer->x))
        return;
    int64_t start = bytes_through(layer, results.first - 1);
    int64_t bytes = bytes_through(layer, results.end - 1) - start;
    if (bytes >= FEWEST_FETCHED_BYTES && bytes <= MOST_FETCHED_BYTES)
        block->next = (ht_lines){(const char *)layer->x->data + start, 1, bytes, 0};
}
