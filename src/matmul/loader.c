#include "matmul/loader.h"

#include <string.h>

enum {
    LONGEST_JOINED_ROW = 128,
    QUANTIZED_ROWS = 4 * HT_STRIP_ROWS /* at a time */
};

void ht_lay_out_rows(ht_held_rows *held, const ht_product *product, ht_words widest,
                     ht_arena *arena)
{
    bool i16 = product->kind == HT_I16_PAIRS;
    int64_t depth = ht_min(product->depth, product->slab);
    size_t row_bytes = (size_t)ht_row_pitch(depth, widest) * 4;
    held->product = product;
    held->range.first = -1;
    held->block.kind = product->kind;
    held->words = ht_take(
        arena,
        product->patch_source == HT_COPIED_ROWS && !product->lends_x ? product->block_rows : 0,
        row_bytes);
    held->unquantized = ht_take(arena, i16 ? QUANTIZED_ROWS : 0, row_bytes);
    held->scales = ht_take(arena, i16 ? depth / HT_I16_BLOCK + 1 : 1, HT_BLOCK_ROWS * 4);
    if (product->layer)
        ht_lay_out_patches(&held->patches, product->layer, product->patch_source,
                           product->block_rows, widest, arena);
}

static void place_rows_of_x(ht_matrix *run, const ht_held_rows *held, int64_t row, int64_t rows)
{
    const ht_product *product = held->product;
    ht_place_rows(run, product->x, held->range.batch * product->rows + row, rows, held->start,
                  product->slab);
}

/* `pitch` is in elements. `scales` is where the rows' scales go, if they are left out. */
static void read_rows(const ht_held_rows *held, char *to, int64_t pitch, float *scales, int64_t row,
                      int64_t rows)
{
    const ht_product *product = held->product;
    ht_row_reader reader = {product->target, held->block.kind == HT_BF16_PAIRS, pitch};
    if (product->layer) {
        ht_copy_patches(&held->patches, &reader, to, (ht_range){row, row + rows});
        return;
    }
    for (int64_t done = 0; done < rows;) {
        ht_matrix run;
        place_rows_of_x(&run, held, row + done, rows - done);
        ht_read_elements(&reader, to + done * pitch * ht_reader_bytes(&reader), &run);
        if (scales)
            HT_KERNELS(ht_words_kernels, product)->read_row_scales(scales + done, &run);
        done += run.rows;
    }
}

static void append_rows(ht_held_rows *held, int64_t row, int64_t rows, int64_t depth)
{
    ht_row_block *block = &held->block;
    uint32_t *to = block->words + block->rows * block->pitch;
    bool pairs = block->kind == HT_BF16_PAIRS;
    read_rows(held, (char *)to, block->pitch << pairs,
              block->scales ? block->scales + block->rows : NULL, row, rows);
    for (int64_t i = 0, pitch = block->pitch; pairs && depth % 2 != 0 && i < rows; i++)
        memset((char *)(to + i * pitch) + 2 * depth, 0, 2);
    block->rows += rows;
}

static void append_quantized(ht_held_rows *held, int64_t row, int64_t rows, int64_t depth)
{
    ht_row_block *block = &held->block;
    int64_t pitch = ht_row_pitch(depth, HT_F32_WORDS);
    for (int64_t end = row + rows; row < end; row += rows, block->rows += rows) {
        rows = ht_min(end - row, QUANTIZED_ROWS);
        read_rows(held, (char *)held->unquantized, pitch, NULL, row, rows);
        ht_matrix values = ht_f32_matrix(held->unquantized, rows, depth, pitch);
        held->fits &=
            HT_KERNELS(ht_pairs_kernels, held->product)->quantize_rows(block, block->rows, &values);
    }
}

static void append_copies(ht_held_rows *held, int64_t row, int64_t rows, int64_t depth)
{
    (held->block.kind == HT_I16_PAIRS ? append_quantized : append_rows)(held, row, rows, depth);
}

static void append_patches(ht_held_rows *held, int64_t row, int64_t rows, int64_t depth)
{
    const ht_product *product = held->product;
    ht_row_block *block = &held->block;
    ht_range results = {row, row + rows};
    if (block->rows == 0)
        ht_stage_patches(&held->patches, product->target, block->kind, held->range.batch,
                         (ht_range){row, held->range.end});
    if (block->kind == HT_BF16_PAIRS && block->scales)
        ht_read_image_scales(product->layer, product->target, block->scales + block->rows, results);
    if (product->patch_source == HT_COPIED_ROWS)
        append_copies(held, row, rows, depth);
    else
        ht_lend_patches(&held->patches, block, results);
}

static void pad_block(const ht_row_block *block, int64_t depth)
{
    size_t rows = (size_t)(HT_LEAST_STRIP_ROWS - block->rows);
    if (block->runs.count == 0)
        memset(block->words + block->rows * block->pitch, 0, rows * (size_t)block->pitch * 4);
    int64_t sets = block->kind == HT_I16_PAIRS ? ht_ceil_div(depth, HT_I16_BLOCK) : 1;
    for (int64_t set = 0; block->scales && set < sets; set++)
        memset(block->scales + set * HT_BLOCK_ROWS + block->rows, 0, rows * sizeof(float));
}

/* The tile makes its own words of other types, but few rows must be f32. */
static bool lend_rows(ht_held_rows *held)
{
    ht_matrix *x = &held->source;
    int64_t rows = held->range.end - held->range.first;
    place_rows_of_x(x, held, held->range.first, rows);
    if (held->product->lends_x) {
        held->block =
            (ht_row_block){held->block.kind, rows, .source = x, .is_far = held->product->x_is_far};
        return true;
    }
    if (x->dtype != HT_F32 || x->scales.data || x->rows < rows || x->column_stride != 4 ||
        ((uintptr_t)x->data | (uintptr_t)x->row_stride) % 4 != 0)
        return false;
    held->block =
        (ht_row_block){HT_F32_WORDS, rows, x->row_stride / 4, (uint32_t *)x->data, .scales = NULL};
    return true;
}

/* Short rows of x are left as close as they came, so that they can be read as one. */
static int64_t pitch_of(const ht_product *product, int64_t depth, ht_words kind)
{
    if (product->layer || kind == HT_I16_PAIRS || depth > LONGEST_JOINED_ROW)
        return ht_row_pitch(depth, kind);
    return kind == HT_F32_WORDS ? depth : ht_ceil_div(depth, 2);
}

void ht_hold_rows(ht_held_rows *held, ht_row_range range, int64_t start, ht_words kind)
{
    const ht_product *product = held->product;
    if (held->range.first == range.first && held->range.end == range.end &&
        held->range.batch == range.batch && held->start == start && held->block.kind == kind)
        return;
    held->range = range;
    held->start = start;
    held->fits = true;

    int64_t depth = ht_min(product->depth - start, product->slab);
    bool has_scales = ht_x_of(product)->scales.data;
    bool keeps_scales = kind == HT_I16_PAIRS || (kind == HT_BF16_PAIRS && has_scales);
    held->block = (ht_row_block){kind, 0, pitch_of(product, depth, kind), held->words,
                                 .scales = keeps_scales ? held->scales : NULL};
    if ((product->lends_x || (product->few_rows && !product->layer)) && lend_rows(held))
        return;
    for (int64_t row = range.first, rows; (rows = ht_next_run(product, &row, range.end)) > 0;
         row += rows)
        (product->layer ? append_patches : append_copies)(held, row, rows, depth);
    if (!product->few_rows && held->block.rows > 0 && held->block.rows < HT_LEAST_STRIP_ROWS)
        pad_block(&held->block, depth);
}
