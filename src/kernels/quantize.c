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
    i32v *tops;    /* where a span has several blocks, of 2^shift columns */
    int shift;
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

INLINE void find_in_short_blocks(void *state, int64_t column, span extent)
{
    finder *search = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, search->row, column, &search->type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        i32v *top = &search->tops[(column + i * LANES) >> search->shift];
        *top = max_int(*top, rank_of(values[i]));
    }
}

/* The lanes of neighbouring blocks are folded together, for a fraction of the shuffles. */
typedef struct {
    i32v tops[LANES];
    int64_t count;
    float *maxima;
} block_batch;

static void flush(block_batch *batch)
{
    f32v square[LANES];
    UNROLLED_FOR (i, LANES) {
        square[i] = (f32v)batch->tops[i];
        batch->tops[i] = splat_int(0);
    }
    transpose(square);
    i32v top = (i32v)square[0];
    UNROLLED_FOR (i, LANES - 1)
        top = max_int(top, (i32v)square[i + 1]);
    raise_maxima(batch->maxima, top, batch->count);
    batch->maxima += batch->count;
    batch->count = 0;
}

/* Scans one row of `count` blocks, from the block `first`. */
INLINE void scan_blocks(i32v *tops, finder *search, const char *row, const ht_matrix *scaled,
                        int64_t first, int64_t count)
{
    ht_scale_axis across = scaled->scales.columns;
    int64_t begin = ht_elements_before(across, first, scaled->columns);
    if (across.stride != 0 && across.origin == 0 &&
        (across.block == LANES || across.block == 2 * LANES)) {
        search->row = row + begin * search->type.bytes;
        search->tops = tops;
        search->shift = __builtin_ctzll((uint64_t)across.block);
        for_each_span(find_in_short_blocks, search,
                      ht_min(count * across.block, scaled->columns - begin));
        return;
    }
    int64_t end = ht_elements_before(across, first + 1, scaled->columns);
    for (int64_t i = 0; i < count; i++) {
        search->row = row + begin * search->type.bytes;
        search->top = tops[i];
        for_each_span(find_in_run, search, end - begin);
        tops[i] = search->top;
        begin = end;
        end = ht_min(end + across.block, scaled->columns);
    }
}

static void find_in_blocks(float *maxima, int64_t pitch, const ht_rows *x, const ht_matrix *scaled)
{
    finder search = {.type = make_decoder(x->dtype)};
    block_batch batch = {.maxima = maxima};
    int64_t blocks = ht_scales_used(scaled->scales.columns, scaled->columns);
    for (int64_t i = 0, begin = 0, end; begin < scaled->rows; i++, begin = end) {
        end = ht_elements_before(scaled->scales.rows, i + 1, scaled->rows);
        if (batch.count == 0)
            batch.maxima = maxima + i * pitch;
        for (int64_t first = 0, count; first < blocks; first += count) {
            count = ht_min(blocks - first, LANES - batch.count);
            for (int64_t row = begin; row < end; row++)
                scan_blocks(batch.tops + batch.count, &search, ht_row(x, row), scaled, first,
                            count);
            batch.count += count;
            if (batch.count == LANES)
                flush(&batch);
        }
        if (batch.count > 0 && (pitch != blocks || end == scaled->rows))
            flush(&batch);
    }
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
        store_first(maxima + i, round_up(scale, format, rule.power_of_two || exponents), lanes);
    }
    ht_matrix packed = ht_in_one_row(scales);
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
