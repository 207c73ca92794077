#include "kernels/product.h"

#include "kernels/vector/activation.h"
#include "kernels/vector/encode.h"
#include "kernels/vector/segments.h"
#include "kernels/vector/tile.h"
#include "kernels/vector/weights.h"

enum {
    PANEL = SPAN_ELEMENTS,
    STRIP_COLUMNS = STRIP_VECTORS * LANES,
    BLOCK_STEPS = HT_I16_BLOCK / 2, /* of a panel, turned into words at a time */
    STEPS_PER_FETCH = 8
};

/* The next block of weights, which is fetched a few lines at a time while this one is multiplied.
 */
typedef struct {
    uintptr_t run, at;
    int64_t run_bytes, stride, runs_left;
    int pace; /* lines per STEPS_PER_FETCH */
} fetcher;

static fetcher start_fetching(const ht_panel *panel, const char *data, int64_t columns,
                              int64_t chances)
{
    const ht_matrix *w = &panel->w;
    bool along_rows = ht_abs(w->column_stride) < ht_abs(w->row_stride);
    int64_t runs = along_rows ? w->rows : columns;
    int64_t stride = along_rows ? w->row_stride : w->column_stride;
    int64_t lanes = panel->is_packed ? PANEL : w->rows;
    int64_t bytes = along_rows ? columns * w->column_stride : lanes * w->row_stride;
    if (!data || bytes <= 0 || bytes > 4 * HT_I16_BLOCK)
        return (fetcher){0};
    if (bytes == stride) {
        bytes *= runs;
        runs = 1;
    }
    uintptr_t run = (uintptr_t)data;
    int64_t lines = runs * ht_ceil_div(bytes + (int64_t)(run % HT_CACHE_LINE), HT_CACHE_LINE);
    return (fetcher){
        run, run & -HT_CACHE_LINE, bytes, stride, runs, (int)ht_ceil_div(lines, chances)};
}

INLINE void fetch_some(fetcher *ahead)
{
    for (int i = 0; i < ahead->pace; i++) {
        __builtin_prefetch((const void *)ahead->at, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
        ahead->at += HT_CACHE_LINE;
        if (ahead->at >= ahead->run + (uintptr_t)ahead->run_bytes) {
            ahead->run += (uintptr_t)ahead->stride;
            ahead->at = ahead->run & -HT_CACHE_LINE;
            ahead->pace = --ahead->runs_left > 0 ? ahead->pace : 0;
        }
    }
}

/* Some steps of a block of rows and of a panel. */
typedef struct {
    float *sums;
    bool accumulate;
    const uint32_t *x, *w;
    int64_t rows, columns, x_pitch, steps;
    const float *x_scales, *w_scales;
    ht_scale_axis segments; /* in steps */
    fetcher ahead;
} block;

INLINE void store_tile(const block *b, int64_t row, int64_t column, int64_t segment,
                       const tile *sums, tile_shape shape)
{
    float *to = b->sums + row * PANEL + column;
    f32v values[HT_STRIP_ROWS][STRIP_VECTORS];
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            values[r][i] = tile_sum(sums, shape.kind, r, i);
    if (shape.kind != DOT_F32 && b->w_scales) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] *= load(b->w_scales + segment * PANEL + column + i * LANES);
    }
    if (shape.kind != DOT_F32 && b->x_scales) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] *= b->x_scales[row + r];
    }
    if (b->accumulate || segment > 0) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] += load(to + r * PANEL + i * LANES);
    }
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            store(to + r * PANEL + i * LANES, values[r][i]);
}

INLINE void multiply_strip(block *b, int64_t row, int64_t column, tile_shape shape)
{
    tile_operand x = {b->x + row * b->x_pitch, 1, b->x_pitch}, w = {b->w + column, PANEL, 0};
    for (int64_t segment = 0, step = 0; step < b->steps; segment++) {
        tile sums;
        clear_tile(&sums, shape);
        int64_t end = block_end(b->segments, segment, b->steps);
        while (step < end) {
            int64_t steps = b->ahead.pace ? ht_min(end - step, STEPS_PER_FETCH) : end - step;
            fetch_some(&b->ahead);
            multiply_tile(&sums, shape, x, w, steps);
            x.words = (const uint32_t *)x.words + steps;
            w.words = (const uint32_t *)w.words + steps * PANEL;
            step += steps;
        }
        store_tile(b, row, column, segment, &sums, shape);
    }
}

INLINE void multiply_block(block *b, dot_kind kind)
{
    for (int64_t row = 0; row < b->rows; row += HT_STRIP_ROWS)
        for (int64_t column = 0; column < b->columns; column += STRIP_COLUMNS) {
            int64_t rows = b->rows - row, columns = b->columns - column;
            if (columns <= LANES)
                multiply_strip(b, row, column, (tile_shape){kind, HT_STRIP_ROWS, 1});
            else if (STRIP_VECTORS > 2 && columns <= 2 * LANES)
                multiply_strip(b, row, column, (tile_shape){kind, HT_STRIP_ROWS, 2});
            else if (rows > 4)
                multiply_strip(b, row, column, (tile_shape){kind, HT_STRIP_ROWS, STRIP_VECTORS});
            else if (rows > 2)
                multiply_strip(b, row, column, (tile_shape){kind, 4, STRIP_VECTORS});
            else
                multiply_strip(b, row, column, (tile_shape){kind, 2, STRIP_VECTORS});
        }
}

#ifdef HAS_BF16_DOT
#define HAS_BF16_PAIRS true
#else
#define HAS_BF16_PAIRS false
#endif

static __attribute__((noinline)) void multiply_words(block *b, ht_words kind)
{
    if (HAS_BF16_PAIRS && kind == HT_BF16_PAIRS)
        multiply_block(b, DOT_BF16);
    else if (FAST_I16_DOT && kind == HT_I16_PAIRS)
        multiply_block(b, DOT_I16);
    else
        multiply_block(b, DOT_F32);
}

static bool multiply(float *sums, bool accumulate, const ht_row_block *x, const ht_panel *panel,
                     void *scratch)
{
    const ht_matrix *w = &panel->w;
    int shift = x->kind != HT_F32_WORDS;
    int64_t depth = (int64_t)BLOCK_STEPS << shift;
    int64_t tiles = ht_ceil_div(x->rows, HT_STRIP_ROWS) * ht_ceil_div(w->rows, STRIP_COLUMNS);
    bool fits = true;
    for (int64_t at = 0; at < w->columns; at += depth) {
        int64_t count = ht_min(w->columns - at, depth), rest = w->columns - at - count;
        ht_panel part = {ht_submatrix(w, 0, w->rows, at, count), panel->kind, panel->is_packed,
                         NULL};
        block b = {.sums = sums,
                   .accumulate = accumulate || at > 0,
                   .x = x->words + (at >> shift),
                   .rows = x->rows,
                   .columns = w->rows,
                   .x_pitch = x->pitch,
                   .steps = (count + shift) >> shift,
                   .x_scales = x->scales};
        if (x->kind == HT_I16_PAIRS)
            b.x_scales += at / depth * HT_BLOCK_ROWS;
        if (x->kind == HT_BF16_PAIRS) {
            b.segments = segments_of(&part.w);
            b.segments.block /= 2;
            b.segments.origin /= 2;
        }
        b.ahead = start_fetching(panel, rest ? part.w.data + count * w->column_stride : panel->next,
                                 ht_min(rest ? rest : w->columns, depth),
                                 tiles * ht_ceil_div(b.steps, STEPS_PER_FETCH));
        b.w = HT_HERE(ht_words_kernels).read_panel(scratch, &b.w_scales, &part, x->kind);
        for (int64_t i = 0; x->kind == HT_I16_PAIRS && i < PANEL; i += LANES)
            fits &= !any(is_nan(load(b.w_scales + i)));
        multiply_words(&b, x->kind);
    }
    return fits;
}

typedef struct {
    const float *sums, *bias;
    const char *add;
    char *to;
    uint64_t position;
    ht_activation activation;
    bool for_f32;
    decoder add_type;
    encoder type;
} finisher;

INLINE void finish_span(void *state, int64_t column, span extent)
{
    finisher *row = state;
    f32v values[SPAN_VECTORS], more[SPAN_VECTORS];
    load_floats(values, row->sums + column, extent);
    if (row->bias) {
        load_floats(more, row->bias + column, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] += more[i];
    }
    if (row->add) {
        decode_span(more, row->add, column, &row->add_type, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] += more[i];
    }
    activate_span(values, row->activation, row->for_f32, extent);
    encode_span(row->to, column, values, row->position, &row->type, extent);
}

static void finish_dense(const ht_epilogue *e, const float *sums, int64_t pitch, bool for_f32)
{
    finisher row = {.bias = e->bias,
                    .activation = e->activation,
                    .for_f32 = for_f32,
                    .add_type = make_decoder(e->add.data ? e->add.dtype : HT_F32),
                    .type = make_encoder(e->out.dtype, &e->encoding)};
    for (int64_t i = 0; i < e->out.rows; i++) {
        row.sums = sums + i * pitch;
        row.add = e->add.data ? e->add.data + i * e->add.row_stride : NULL;
        row.to = e->out.data + i * e->out.row_stride;
        row.position = ht_encoding_at(e->encoding, i, 0).position;
        for_each_span(finish_span, &row, e->out.columns);
    }
}

/* For at most a square of PANEL, through the matrix reader and writer. */
static void finish_staged(ht_epilogue e, float *sums, int64_t pitch)
{
    const ht_matrix_kernels *matrix = &HT_HERE(ht_matrix_kernels);
    float addends[PANEL * PANEL];
    if (e.add.data) {
        matrix->read(addends, PANEL, &e.add);
        e.add = ht_f32_matrix(addends, e.out.rows, e.out.columns, PANEL);
    }
    ht_epilogue in_place = e;
    in_place.out = ht_f32_matrix(sums, e.out.rows, e.out.columns, pitch);
    in_place.encoding = (ht_encoding){0};
    if (e.add.data || e.bias || e.activation != HT_NO_ACTIVATION)
        finish_dense(&in_place, sums, pitch, e.out.dtype == HT_F32);
    matrix->write(&e.out, sums, pitch, &e.encoding);
}

static void finish(const ht_epilogue *e, float *sums, int64_t pitch)
{
    if (ht_has_dense_rows(&e->out) &&
        (!e->add.data || (ht_has_dense_rows(&e->add) && !e->add.scales.data))) {
        finish_dense(e, sums, pitch, e->out.dtype == HT_F32);
        return;
    }
    for (int64_t row = 0; row < e->out.rows; row += PANEL)
        for (int64_t column = 0; column < e->out.columns; column += PANEL) {
            int64_t rows = ht_min(e->out.rows - row, PANEL);
            int64_t columns = ht_min(e->out.columns - column, PANEL);
            ht_epilogue part = *e;
            part.out = ht_submatrix(&e->out, row, rows, column, columns);
            if (e->add.data)
                part.add = ht_submatrix(&e->add, row, rows, column, columns);
            part.bias = e->bias ? e->bias + column : NULL;
            part.encoding = ht_encoding_at(e->encoding, row, column);
            finish_staged(part, sums + row * pitch + column, pitch);
        }
}

const ht_product_kernels HT_HERE(ht_product_kernels) = {.panel_width = PANEL,
                                                        .has_bf16_pairs = HAS_BF16_PAIRS,
                                                        .has_i16_pairs = FAST_I16_DOT,
                                                        .multiply = multiply,
                                                        .finish = finish};
