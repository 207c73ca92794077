#include "kernels/quantize.h"

#include "kernels/vector/decode.h"

/* Magnitudes are compared as integers with this added, which wraps infinity and NaN below zero. */
#define RANK_OFFSET (1U << 23)

INLINE i32v rank_of(f32v x)
{
    return (i32v)((u32v)absolute(x) + RANK_OFFSET);
}

INLINE void raise_maxima(float *maxima, i32v ranks, int64_t count)
{
    i32v raised = max_int(rank_of(load_first(maxima, count)), ranks);
    store_first(maxima, (f32v)((u32v)raised - RANK_OFFSET), count);
}

typedef struct {
    decoder type;
    const char *row;
    float *maxima; /* where each column has its own */
    i32v top;      /* where they share one */
} finder;

INLINE void find_in_columns(void *state, int64_t column, span extent)
{
    finder *search = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, search->row, column, &search->type, extent);
    UNROLLED_FOR (i, extent.vectors)
        raise_maxima(search->maxima + column + i * LANES, rank_of(values[i]), extent.lanes);
}

INLINE void find_in_run(void *state, int64_t column, span extent)
{
    finder *search = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, search->row, column, &search->type, extent);
    i32v top = rank_of(values[0]);
    UNROLLED_FOR (i, extent.vectors - 1)
        top = max_int(top, rank_of(values[i + 1]));
    search->top = max_int(search->top, top);
}

/* The lanes of neighbouring blocks are folded together, for a fraction of the shuffles. */
typedef struct {
    i32v tops[LANES];
    int64_t count;
    float *maxima;
} block_batch;

static void flush(block_batch *batch)
{
    i32v top = batch->tops[0];
    if (batch->count == 1) {
        top = rank_of(splat(max_lanes((f32v)((u32v)top - RANK_OFFSET))));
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
    raise_maxima(batch->maxima, top, batch->count);
    batch->maxima += batch->count;
    batch->count = 0;
}

/* Blocks of one shape, `step` bytes apart. */
typedef struct {
    ht_rows first;
    int64_t count, step, rows, columns;
} block_line;

/* `vectors` is a constant: how many make a block of one row, or 0 for any block. */
INLINE void scan_as(int vectors, i32v *tops, decoder type, block_line line)
{
    for (int64_t i = 0; i < line.count; i++, line.first.data += line.step) {
        finder search = {.type = type, .row = line.first.data, .top = rank_of(splat(0))};
        if (vectors)
            find_in_run(&search, 0, (span){vectors, vectors == 1 ? line.columns : LANES});
        for (int64_t row = 0; !vectors && row < line.rows; row++, search.row += line.first.pitch)
            for_each_span(find_in_run, &search, line.columns);
        tops[i] = search.top;
    }
}

INLINE void scan(ht_dtype kind, i32v *tops, block_line line)
{
    decoder type = make_decoder_as(kind, line.first.dtype);
    if (line.rows == 1 && line.columns <= LANES)
        scan_as(1, tops, type, line);
    else if (line.rows == 1 && line.columns == 2 * LANES)
        scan_as(2, tops, type, line);
    else if (line.rows == 1 && line.columns == SPAN_ELEMENTS)
        scan_as(SPAN_VECTORS, tops, type, line);
    else
        scan_as(0, tops, type, line);
}

APART void add_blocks(block_batch *batch, block_line line)
{
    for (int64_t left = line.count; left > 0; left -= line.count) {
        line.count = ht_min(left, LANES - batch->count);
        WITH_CONSTANT_KIND(line.first.dtype, scan, batch->tops + batch->count, line)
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

static void find_in_blocks(float *maxima, int64_t pitch, const ht_rows *x, const ht_matrix *scaled)
{
    block_run down[3], across[3];
    cut_axis(down, scaled->scales.rows, scaled->rows);
    cut_axis(across, scaled->scales.columns, scaled->columns);
    int64_t blocks = across[0].count + across[1].count + across[2].count;
    block_batch batch;
    batch.count = 0;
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
    finder search = {.type = make_decoder(x->dtype)};
    for (int64_t i = 0, row = 0; row < scaled->rows; i++) {
        search.maxima = maxima + i * pitch;
        for (int64_t end = ht_elements_before(scaled->scales.rows, i + 1, scaled->rows); row < end;
             row++) {
            search.row = ht_row(x, row);
            for_each_span(find_in_columns, &search, scaled->columns);
        }
    }
}

/* To a value of `format`, or its largest. */
INLINE f32v round_up(f32v scale, const ht_format *format, bool to_power_of_two)
{
    f32v binade = max((f32v)((i32v)scale & INFINITY_BITS), splat(power_of_two(1 - format->bias)));
    float steps = power_of_two(format->mantissa_bits);
    if (format->mantissa_bits < 23)
        scale = round_down(scale / binade * -steps) * (-1 / steps) * binade;
    f32v largest = splat(format->largest);
    if (!to_power_of_two)
        return min(scale, largest);
    return min((f32v)(((i32v)min(scale, largest) + 0x7FFFFF) & INFINITY_BITS),
               (f32v)((i32v)largest & INFINITY_BITS));
}

static void write_scales(const ht_matrix *scales, float *maxima, ht_scale_rule rule)
{
    bool exponents = scales->dtype == HT_E8M0;
    const ht_format *format = &ht_formats[exponents ? HT_F32 : scales->dtype];
    int64_t count = scales->rows * scales->columns;
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t lanes = ht_min(count - i, LANES);
        f32v scale = max(load_first(maxima + i, lanes) / rule.largest, splat(FLT_MIN));
        /* The quotient may have been rounded up, and the largest code must stay finite under it. */
        scale = blend(is_finite(scale * rule.largest), scale, (f32v)((u32v)scale - 1));
        store_first(maxima + i, round_up(scale, format, rule.power_of_two || exponents), lanes);
    }
    ht_matrix packed = ht_in_one_row(scales);
    if (scales->dtype == HT_F32 && packed.rows == 1 && ht_has_dense_rows(&packed)) {
        memcpy(packed.data, maxima, (size_t)count * sizeof *maxima);
        return;
    }
    if (!exponents) {
        HT_HERE(ht_matrix_kernels).write(&packed, maxima, packed.columns, &(ht_encoding){0});
        return;
    }
    const uint32_t *bits = (const uint32_t *)maxima;
    for (int64_t row = 0; row < packed.rows; row++)
        for (int64_t column = 0; column < packed.columns; column++)
            packed.data[row * packed.row_stride + column * packed.column_stride] =
                (char)(*bits++ >> 23);
}

const ht_quantize_kernels HT_HERE(ht_quantize_kernels) = {.find_maxima = find_maxima,
                                                          .write_scales = write_scales};
