/* Finds each block's largest finite magnitude, and makes it into a scale. */
#include "elementwise/kernels/quantize.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/round_up.h"

/* Magnitudes are compared as integers with an offset. This one wraps infinity and NaN below zero,
 * and 0 leaves them on top. */
#define FINITE_ONLY (1U << 23)

INLINE i32v rank_of(f32v x, uint32_t offset)
{
    return (i32v)((u32v)absolute(x) + offset);
}

INLINE f32v magnitude_of(i32v ranks, uint32_t offset)
{
    return (f32v)min_int((i32v)((u32v)ranks - offset), splat_int(INFINITY_BITS));
}

INLINE void raise_maxima(float *maxima, i32v ranks, uint32_t offset, int64_t count)
{
    i32v raised = max_int(rank_of(load_first(maxima, count), offset), ranks);
    store_first(maxima, magnitude_of(raised, offset), count);
}

/* Rows in which each column has a maximum of its own. */
typedef struct {
    decoder type;
    ht_rows x;
    int64_t rows;
    uint32_t offset;
    float *maxima;
} column_finder;

INLINE void find_in_columns(void *state, int64_t column, span extent)
{
    column_finder *band = state;
    i32v tops[SPAN_VECTORS] = {0};
    for (int64_t row = 0; row < band->rows; row++) {
        f32v values[SPAN_VECTORS];
        decode_span(values, ht_row(&band->x, row), column, &band->type, extent);
        UNROLLED_FOR (i, extent.vectors)
            tops[i] = max_int(tops[i], rank_of(values[i], band->offset));
    }
    UNROLLED_FOR (i, extent.vectors)
        raise_maxima(band->maxima + column + i * LANES, tops[i], band->offset, extent.lanes);
}

typedef struct {
    decoder type;
    const char *row;
    uint32_t offset;
    i32v top;
} finder;

INLINE void find_in_run(void *state, int64_t column, span extent)
{
    finder *search = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, search->row, column, &search->type, extent);
    i32v top = rank_of(values[0], search->offset);
    UNROLLED_FOR (i, extent.vectors - 1)
        top = max_int(top, rank_of(values[i + 1], search->offset));
    search->top = max_int(search->top, top);
}

/* The lanes of neighbouring blocks are folded together, for a fraction of the shuffles. */
typedef struct {
    i32v tops[LANES];
    int64_t count;
    uint32_t offset;
    float *maxima;
} block_batch;

static void flush(block_batch *batch)
{
    i32v top = batch->tops[0];
    if (batch->count == 1) {
        top = rank_of(splat(max_lanes(magnitude_of(top, batch->offset))), batch->offset);
    } else {
        f32v square[LANES];
        for (int64_t i = batch->count; i < LANES; i++)
            batch->tops[i] = top;
        UNROLLED_FOR (i, LANES)
            square[i] = (f32v)batch->tops[i];
        transpose(square);
        UNROLLED_FOR (i, LANES)
            top = i ? max_int(top, (i32v)square[i]) : (i32v)square[0];
    }
    raise_maxima(batch->maxima, top, batch->offset, batch->count);
    batch->maxima += batch->count;
    batch->count = 0;
}

/* Blocks of one shape, `step` bytes apart. */
typedef struct {
    ht_rows first;
    int64_t count, step, rows, columns;
} block_line;

/* `vectors` is a constant: how many make a block of one row, or 0 for any block. */
INLINE void scan_as(int vectors, i32v *tops, uint32_t offset, decoder type, block_line line)
{
    for (int64_t i = 0; i < line.count; i++, line.first.data += line.step) {
        finder search = {type, line.first.data, offset, rank_of(splat(0), offset)};
        if (vectors)
            find_in_run(&search, 0, (span){vectors, vectors == 1 ? line.columns : LANES});
        for (int64_t row = 0; !vectors && row < line.rows; row++, search.row += line.first.pitch)
            for_each_span(find_in_run, &search, line.columns);
        tops[i] = search.top;
    }
}

INLINE void scan(ht_dtype kind, i32v *tops, uint32_t offset, block_line line)
{
    decoder type = make_decoder_as(kind, line.first.dtype);
    if (line.rows == 1 && line.columns <= LANES)
        scan_as(1, tops, offset, type, line);
    else if (line.rows == 1 && line.columns == 2 * LANES)
        scan_as(2, tops, offset, type, line);
    else if (line.rows == 1 && line.columns == SPAN_ELEMENTS)
        scan_as(SPAN_VECTORS, tops, offset, type, line);
    else
        scan_as(0, tops, offset, type, line);
}

APART void add_blocks(block_batch *batch, block_line line)
{
    for (int64_t left = line.count; left > 0; left -= line.count) {
        line.count = ht_min(left, LANES - batch->count);
        WITH_CONSTANT_KIND(line.first.dtype, scan, batch->tops + batch->count, batch->offset, line)
        line.first.data += line.count * line.step;
        batch->count += line.count;
        if (batch->count == LANES)
            flush(batch);
    }
}

/* An axis has a first block, any whole ones after it, and what is left over. */
typedef struct {
    int64_t start, count, length;
} block_run;

static void cut_axis(block_run runs[3], ht_scale_axis axis, int64_t length)
{
    int64_t head = axis.stride == 0 ? length
                   : axis.origin    ? ht_min(axis.block - axis.origin, length)
                                    : 0;
    int64_t whole = head < length ? (length - head) / axis.block : 0,
            end = head + whole * axis.block;
    runs[0] = (block_run){0, head > 0, head};
    runs[1] = (block_run){head, whole, axis.block};
    runs[2] = (block_run){end, end < length, length - end};
}

static uint32_t offset_for(const ht_matrix *scaled)
{
    return scaled->dtype == HT_I8 ? 0 : FINITE_ONLY;
}

static void find_in_blocks(float *maxima, int64_t pitch, const ht_rows *x, const ht_matrix *scaled)
{
    block_run down[3], across[3];
    cut_axis(down, scaled->scales.rows, scaled->rows);
    cut_axis(across, scaled->scales.columns, scaled->columns);
    int64_t blocks = across[0].count + across[1].count + across[2].count;
    block_batch batch;
    batch.count = 0;
    batch.offset = offset_for(scaled);
    batch.maxima = maxima;
    for (const block_run *band = down; band < down + 3; band++) {
        if (pitch == 1 && band->count > 0)
            add_blocks(&batch,
                       (block_line){ht_rows_at(x, band->start, 0), band->count,
                                    band->length * x->pitch, band->length, scaled->columns});
        for (int64_t i = 0; pitch > 1 && i < band->count; i++) {
            for (const block_run *run = across; run < across + 3; run++)
                if (run->count > 0)
                    add_blocks(
                        &batch,
                        (block_line){ht_rows_at(x, band->start + i * band->length, run->start),
                                     run->count, run->length * ht_element_bytes(x->dtype),
                                     band->length, run->length});
            if (pitch > blocks && batch.count > 0)
                flush(&batch);
            batch.maxima += pitch - blocks;
        }
    }
    if (batch.count > 0)
        flush(&batch);
}

static void find_maxima(float *maxima, int64_t pitch, const ht_rows *x, const ht_matrix *scaled)
{
    if (scaled->scales.columns.stride == 0 || scaled->scales.columns.block > 1) {
        find_in_blocks(maxima, pitch, x, scaled);
        return;
    }
    column_finder band = {
        .type = make_decoder(x->dtype), .offset = offset_for(scaled), .maxima = maxima};
    for (int64_t i = 1, row = 0; row < scaled->rows; i++, row += band.rows, band.maxima += pitch) {
        band.x = ht_rows_at(x, row, 0);
        band.rows = ht_elements_before(scaled->scales.rows, i, scaled->rows) - row;
        for_each_span(find_in_columns, &band, scaled->columns);
    }
}

INLINE f32v scale_for(f32v maximum, ht_scale_rule rule, ht_dtype dtype)
{
    f32v scale = max(maximum / rule.largest, splat(FLT_MIN));
    /* The quotient may have been rounded up, and the largest code must stay finite under it. */
    scale = blend(is_finite(scale * rule.largest), scale, (f32v)((u32v)scale - 1));
    return dtype != HT_F32 || rule.power_of_two ? round_scale_up(scale, dtype, rule.power_of_two)
                                                : scale;
}

static void write_exponents(const ht_matrix *scales, const uint32_t *bits)
{
    for (int64_t row = 0; row < scales->rows; row++)
        for (int64_t column = 0; column < scales->columns; column++)
            scales->data[row * scales->row_stride + column * scales->column_stride] =
                (char)(*bits++ >> 23);
}

static void write_scales(const ht_matrix *scales, float *maxima, ht_scale_rule rule)
{
    ht_matrix packed = ht_in_one_row(scales);
    bool in_place = scales->dtype == HT_F32 && packed.rows == 1 && ht_has_dense_rows(&packed);
    char *to = in_place ? packed.data : (char *)maxima;
    int64_t count = scales->rows * scales->columns;
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t lanes = ht_min(count - i, LANES);
        f32v maximum = load_first(maxima + i, lanes);
        f32v scale = blend(is_finite(maximum), scale_for(maximum, rule, scales->dtype), splat(NAN));
        store_floats(to + i * (int64_t)sizeof(float), &scale, VECTOR_SPAN(lanes));
    }
    if (scales->dtype == HT_E8M0)
        write_exponents(&packed, (const uint32_t *)maxima);
    else if (!in_place)
        HT_HERE(ht_matrix_kernels).write(&packed, maxima, packed.columns, &(ht_encoding){0});
}

const ht_quantize_kernels HT_HERE(ht_quantize_kernels) = {.find_maxima = find_maxima,
                                                          .write_scales = write_scales};
