#include "formats/weights/codes.h"
#include "matmul/kernels/gemm.h"
#include "matmul/kernels/light_tiles.h"

enum {
    MOST_ROWS = STRIP_VECTORS == 4 ? 6 : 3, /* of a tile */
    LISTED_ROWS = 6,
    I16_ROWS = HT_LEAST_STRIP_ROWS - 1 /* any more suit the register tile */
};

enum {
    NEAR_BYTES = 12 << 10, /* of w, that the tiles of each few rows go over in turn */
    AHEAD_BYTES = 8 << 10, /* of a w that one tile goes over */
    STRIDED_STEPS = 32,    /* at a time, where each is a stream for the memory system */
    DECODED_STEPS = 128,
    LONGEST_JOINED_ROW = 128
};

/* How a step of w becomes words. */
typedef enum {
    FROM_F32,
    FROM_F16,
    FROM_BF16,
    FROM_PAIRS,
    PAIRING /* two steps of bf16 */
} reading;

typedef struct {
    int64_t x_pitch, w_pitch; /* in bytes; w's is from word to word */
    int64_t steps, last_lanes;
    int64_t sums_pitch;
    bool accumulate;
    uintptr_t ahead, pace; /* each step fetches there, and moves on; or the pace is 0 */
} tiling;

/* All are constants once inlined. */
typedef struct {
    reading way;
    int rows, vectors;
} tile_form;

INLINE int64_t lane_bytes(reading way)
{
    return way == FROM_F32 || way == FROM_PAIRS ? 4 : 2;
}

INLINE u32v pair_halves(u32v first, u32v second)
{
#ifdef HAS_BYTE_LOOKUP
    i32v places =
        lane_numbers() * 0x02020202 + (0x0100 + (0x0100 + VECTOR_BYTES * 0x0101) * 0x10000);
    return (u32v)look_up_bytes((const uint8_t *)(u32v[]){first, second}, (u8v)places);
#else
    return (u32v)widen_bf16(first) >> 16 | (u32v)widen_bf16(second);
#endif
}

INLINE f32v load_words(const tiling *t, const char *w, int vector, tile_form form)
{
    reading way = form.way;
    const char *from = w + vector * LANES * lane_bytes(way);
    int64_t count = vector + 1 < form.vectors ? LANES : t->last_lanes;
    if (lane_bytes(way) == 4)
        return (f32v)load_bytes(from, way == FROM_PAIRS ? VECTOR_BYTES : (size_t)count * 4);
    u32v codes = load_half_vector(from, count);
    if (way == PAIRING)
        return (f32v)pair_halves(codes, load_half_vector(from + t->w_pitch / 2, count));
    return way == FROM_F16 ? widen_f16(codes) : widen_bf16(codes);
}

INLINE void fetch_step(tiling *t, tile_form form)
{
    int64_t lines = ht_ceil_div(form.vectors * LANES * lane_bytes(form.way), HT_CACHE_LINE);
    UNROLLED_FOR (i, lines) {
        ht_prefetch(NULL, (int64_t)t->ahead + i * HT_CACHE_LINE);
        if (form.way == PAIRING)
            ht_prefetch(NULL, (int64_t)t->ahead + i * HT_CACHE_LINE + t->w_pitch / 2);
    }
    t->ahead += t->pace;
}

INLINE f32v load_row(const tiling *t, const char *x, int row)
{
    uint32_t word;
    memcpy(&word, x + row * t->x_pitch, sizeof word);
    return (f32v)splat_bits(word);
}

/* It holds the shorter side of the tile in registers, and goes along the longer. */
INLINE void add_step(f32v *sums, const tiling *t, const char *x, const char *w, tile_form form)
{
    bool holds_x = form.rows < form.vectors;
    f32v held[SPAN_VECTORS];
    int shorter = holds_x ? form.rows : form.vectors, longer = holds_x ? form.vectors : form.rows;
    UNROLLED_FOR (i, shorter)
        held[i] = holds_x ? load_row(t, x, i) : load_words(t, w, i, form);
    UNROLLED_FOR (j, longer) {
        f32v words = holds_x ? load_words(t, w, j, form) : load_row(t, x, j);
        UNROLLED_FOR (i, shorter) {
            f32v *sum = &sums[holds_x ? i * form.vectors + j : j * form.vectors + i];
            *sum = add_products(*sum, held[i], words, form.way >= FROM_PAIRS);
        }
    }
}

/* A small tile has several sets of sums, which take turns, to hide their latency. */
INLINE int sets_of(tile_form form)
{
    int count = form.rows * form.vectors;
    return count <= 2 ? 4 : count <= 2 * STRIP_VECTORS ? 2 : 1;
}

/* A large tile has more time for a needless fetch than for a branch. */
INLINE void add_steps(f32v *sums, tiling *t, const char *x, const char *w, tile_form form)
{
    int sets = sets_of(form);
    for (; t->steps >= sets; t->steps -= sets) {
        if (sets == 1 || __builtin_expect(t->pace != 0, false)) {
            UNROLLED_FOR (set, sets)
                fetch_step(t, form);
        }
        UNROLLED_FOR (set, sets) {
            add_step(sums + set * form.rows * form.vectors, t, x, w, form);
            x += sizeof(uint32_t);
            w += t->w_pitch;
        }
    }
    for (; sets > 1 && t->steps > 0; t->steps--, x += sizeof(uint32_t), w += t->w_pitch)
        add_step(sums, t, x, w, form);
}

INLINE void multiply_tile(float *to, const char *x, const char *w, tiling *given, tile_form form)
{
    if (form.rows > MOST_ROWS || (form.way >= FROM_PAIRS && !HAS_BF16_PAIRS))
        return;
    tiling t = *given;
    int count = form.rows * form.vectors, sets = sets_of(form);
    f32v sums[LISTED_ROWS * SPAN_VECTORS];
    UNROLLED_FOR (row, sets * form.rows)
        UNROLLED_FOR (i, form.vectors)
            sums[row * form.vectors + i] = splat(0);
    t.ahead = t.pace ? t.ahead : (uintptr_t)x;
    add_steps(sums, &t, x, w, form);
    given->ahead = t.ahead;
    UNROLLED_FOR (row, form.rows)
        UNROLLED_FOR (i, form.vectors) {
            f32v sum = sums[row * form.vectors + i];
            UNROLLED_FOR (set, sets - 1)
                sum += sums[(set + 1) * count + row * form.vectors + i];
            float *place = to + row * t.sums_pitch + i * LANES;
            store(place, t.accumulate ? sum + load(place) : sum);
        }
}

typedef void tile_loop(float *to, const char *x, const char *w, tiling *t);

/* Each has a function of its own, as gcc allocates registers badly in one of many loops. */
// clang-format off
#define EACH_WIDTH(use, ...) use(__VA_ARGS__, 1) use(__VA_ARGS__, 2) use(__VA_ARGS__, 3) use(__VA_ARGS__, 4)
#define EACH_SHAPE(use, way) EACH_WIDTH(use, way, 1) EACH_WIDTH(use, way, 2) EACH_WIDTH(use, way, 3) \
                             EACH_WIDTH(use, way, 4) EACH_WIDTH(use, way, 5) EACH_WIDTH(use, way, 6)
#define EACH_TILE(use) EACH_SHAPE(use, FROM_F32) EACH_SHAPE(use, FROM_F16) EACH_SHAPE(use, FROM_BF16) \
                       EACH_SHAPE(use, FROM_PAIRS) EACH_SHAPE(use, PAIRING)
#define DEFINE_TILE(way, rows, vectors) \
    static void tile_##way##_##rows##_##vectors(float *to, const char *x, const char *w, tiling *t) \
    { multiply_tile(to, x, w, t, (tile_form){way, rows, vectors}); }
#define LIST_TILE(way, rows, vectors) tile_##way##_##rows##_##vectors,
EACH_TILE(DEFINE_TILE)
// clang-format on

/* x as words, and how w meets them. */
typedef struct {
    const ht_light_product *product;
    ht_rows x;
    reading way;
    bool is_padded; /* w has whole vectors */
    tiling t;
} pass;

/* Multiplies `t.steps` steps from `step` on of one strip of w, which is a panel wide. */
static void multiply_strip(pass *p, int64_t column, int64_t step, const char *w)
{
    static tile_loop *const tiles[] = {EACH_TILE(LIST_TILE)};
    const ht_light_product *product = p->product;
    tiling *t = &p->t;
    int64_t columns = ht_min(product->w->rows - column, SPAN_ELEMENTS),
            vectors = ht_ceil_div(columns, LANES);
    t->last_lanes = p->is_padded ? LANES : columns - (vectors - 1) * LANES;
    t->accumulate = product->accumulates || step > 0;
    for (int64_t row = 0, rows; row < product->x->rows; row += rows) {
        rows = ht_next_share(product->x->rows - row, MOST_ROWS);
        tiles[((int64_t)p->way * LISTED_ROWS + rows - 1) * SPAN_VECTORS + vectors - 1](
            product->sums + row * product->pitch + column, ht_row(&p->x, row) + 4 * step, w, t);
        t->pace = product->panel_bytes ? t->pace : 0;
    }
}

static int64_t near_steps(const pass *p)
{
    return NEAR_BYTES / SPAN_ELEMENTS >> (p->way == FROM_F16 || p->way == FROM_BF16 ? 1 : 2);
}

/* Panels are one run of memory, and all the tiles share in fetching it. */
static void go_down_panels(pass *p, int64_t steps)
{
    const ht_light_product *product = p->product;
    tiling *t = &p->t;
    int64_t rows = product->x->rows, most = rows > MOST_ROWS ? near_steps(p) : steps;
    t->pace =
        product->streams ? (uintptr_t)ht_ceil_div(t->w_pitch, ht_ceil_div(rows, MOST_ROWS)) : 0;
    for (int64_t column = 0; column < product->w->rows; column += SPAN_ELEMENTS)
        for (int64_t step = 0; step < steps; step += t->steps) {
            const char *w = product->w->data + column / SPAN_ELEMENTS * product->panel_bytes +
                            step * t->w_pitch;
            t->steps = ht_next_share(steps - step, most);
            t->ahead = (uintptr_t)w + (rows > MOST_ROWS ? NEAR_BYTES : AHEAD_BYTES);
            multiply_strip(p, column, step, w);
        }
}

/* The first tile of each strip fetches a later strip. */
static void go_across(pass *p, int64_t step, int64_t steps)
{
    const ht_light_product *product = p->product;
    const ht_matrix *w = product->w;
    tiling *t = &p->t;
    int64_t most = product->x->rows > MOST_ROWS ? near_steps(p) : steps;
    if (product->streams)
        most = STRIDED_STEPS >> (p->way == PAIRING);
    for (int64_t done = 0; done < steps; done += t->steps) {
        t->steps = ht_next_share(steps - done, most);
        const char *first = w->data + (step + done) * t->w_pitch;
        for (int64_t column = 0; column < w->rows; column += SPAN_ELEMENTS) {
            int64_t next = column + SPAN_ELEMENTS;
            t->ahead = (uintptr_t)first +
                       (uintptr_t)(next < w->rows ? next * w->row_stride : t->steps * t->w_pitch);
            t->pace = product->streams ? (uintptr_t)t->w_pitch : 0;
            multiply_strip(p, column, step + done, first + column * w->row_stride);
        }
    }
}

/* Any other w is first made f32, with its scales applied. */
static void go_down_copies(pass *p)
{
    const ht_light_product *product = p->product;
    const ht_matrix *w = product->w;
    tiling *t = &p->t;
    p->is_padded = true;
    t->w_pitch = SPAN_ELEMENTS * sizeof(float);
    t->pace = 0;
    ht_panel part = {.kind = product->kind, .is_packed = product->panel_bytes != 0};
    for (int64_t column = 0; column < w->rows; column += SPAN_ELEMENTS)
        for (int64_t step = 0; step < w->columns; step += DECODED_STEPS) {
            t->steps = ht_min(w->columns - step, DECODED_STEPS);
            part.w =
                ht_submatrix(w, column, ht_min(w->rows - column, SPAN_ELEMENTS), step, t->steps);
            if (part.is_packed)
                part.w.data = w->data + column / SPAN_ELEMENTS * product->panel_bytes +
                              step * w->column_stride;
            const float *no_scales;
            multiply_strip(
                p, column, step,
                (const char *)HT_HERE(ht_panel_kernels)
                    .read_panel(product->panel_scratch, &no_scales, &part, HT_F32_WORDS));
        }
}

static ht_rows rows_as_f32(const ht_matrix *x, float *copies)
{
    if (x->dtype == HT_F32 && !x->scales.data && ht_has_dense_rows(x))
        return ht_rows_of(x);
    int64_t pitch = x->columns <= LONGEST_JOINED_ROW ? x->columns : ht_copy_pitch(x->columns);
    HT_HERE(ht_matrix_kernels).read(copies, pitch, x);
    return ht_f32_rows(copies, pitch);
}

/* If it `pads`, an odd row ends with a zero. */
static ht_rows rows_as_pairs(const ht_matrix *x, float *copies, bool pads)
{
    pads &= x->columns % 2 != 0;
    if (x->dtype == HT_BF16 && ht_has_dense_rows(x) && !pads)
        return ht_rows_of(x);
    int64_t pitch = ht_copy_pitch(x->columns) + LANES;
    HT_HERE(ht_words_kernels).read_bf16(copies, pitch, x);
    for (int64_t row = 0; pads && row < x->rows; row++)
        ((uint16_t *)copies)[row * pitch + x->columns] = 0;
    return (ht_rows){(char *)copies, 2 * pitch, HT_BF16};
}

static void start_pass(pass *p, const ht_light_product *product, ht_rows x, reading way)
{
    p->product = product;
    p->x = x;
    p->way = way;
    p->is_padded = product->panel_bytes != 0;
    p->t.x_pitch = x.pitch;
    p->t.w_pitch = product->w->column_stride * (way >= FROM_PAIRS ? 2 : 1);
    p->t.sums_pitch = product->pitch;
}

/* The last of an odd number of steps has nothing to be paired with. */
static void add_last_step(const ht_light_product *product)
{
    int64_t last = product->x->columns - 1;
    ht_matrix x = ht_submatrix(product->x, 0, product->x->rows, last, 1);
    ht_matrix w = ht_submatrix(product->w, 0, product->w->rows, last, 1);
    ht_light_product rest = *product;
    rest.w = &w;
    rest.accumulates = true;
    pass p;
    start_pass(&p, &rest, rows_as_f32(&x, product->copies), FROM_BF16);
    go_across(&p, 0, 1);
}

/* The block from `at` on, of one panel. */
INLINE void add_i16_block(const ht_light_product *product, const ht_row_block *x, int64_t column,
                          int64_t at, int rows)
{
    const ht_matrix *w = product->w;
    const char *from =
        w->data + column / SPAN_ELEMENTS * product->panel_bytes + at * w->column_stride;
    i32v sums[I16_ROWS][SPAN_VECTORS] = {0};
    for (int64_t step = at / 2, end = (ht_min(at + HT_I16_BLOCK, w->columns) + 1) / 2; step < end;
         step++, from += SPAN_VECTORS * VECTOR_BYTES) {
        UNROLLED_FOR (i, SPAN_VECTORS) {
            if (i * VECTOR_BYTES % HT_CACHE_LINE == 0 && product->streams)
                ht_prefetch(from, AHEAD_BYTES + i * VECTOR_BYTES);
            u32v words = (u32v)load(from + i * VECTOR_BYTES);
            UNROLLED_FOR (row, rows)
                sums[row][i] =
                    dot_i16(sums[row][i], splat_bits(x->words[row * x->pitch + step]), words);
        }
    }
    int64_t block = at / HT_I16_BLOCK;
    const float *scales =
        (const float *)(w->scales.data + block * w->scales.columns.stride) + column;
    UNROLLED_FOR (i, SPAN_VECTORS) {
        if (column + i * LANES >= w->rows)
            break;
        f32v scale = load_first(scales + i * LANES, ht_min(w->rows - column - i * LANES, LANES));
        UNROLLED_FOR (row, rows) {
            float *to = product->sums + row * product->pitch + column + i * LANES;
            f32v sum = to_float(sums[row][i]) * scale * x->scales[block * HT_BLOCK_ROWS + row];
            store(to, product->accumulates || at > 0 ? sum + load(to) : sum);
        }
    }
}

static void add_row_as_f32(const ht_light_product *product, int64_t row)
{
    ht_matrix x = ht_matrix_rows(product->x, row, 1);
    ht_light_product alone = *product;
    alone.sums += row * product->pitch;
    alone.x = &x;
    alone.accumulates = true;
    pass p;
    start_pass(&p, &alone, rows_as_f32(&x, product->copies), FROM_F32);
    go_down_copies(&p);
}

/* A row that int16 cannot hold first counts as zeros, and is then added in f32. */
static void multiply_as_i16(const ht_light_product *product)
{
    int64_t rows = product->x->rows, depth = product->x->columns, pitch = ht_copy_pitch(depth);
    ht_row_block x = {HT_I16_PAIRS, rows, pitch / 2, product->panel_scratch,
                      .scales = (float *)product->panel_scratch + pitch};
    bool fits[I16_ROWS];
    for (int64_t row = 0; row < rows; row++) {
        ht_matrix given = ht_matrix_rows(product->x, row, 1);
        ht_matrix values = ht_f32_matrix(product->copies, 1, depth, pitch);
        HT_HERE(ht_matrix_kernels).read(product->copies, pitch, &given);
        fits[row] = HT_HERE(ht_pairs_kernels).quantize_rows(&x, row, &values);
        for (int64_t block = 0; !fits[row] && block * HT_I16_BLOCK < depth; block++)
            x.scales[block * HT_BLOCK_ROWS + row] = 0;
    }
    for (int64_t column = 0; column < product->w->rows; column += SPAN_ELEMENTS)
        for (int64_t at = 0; at < depth; at += HT_I16_BLOCK) {
            if (rows == 1)
                add_i16_block(product, &x, column, at, 1);
            else
                add_i16_block(product, &x, column, at, I16_ROWS);
        }
    for (int64_t row = 0; row < rows; row++)
        if (!fits[row])
            add_row_as_f32(product, row);
}

static void multiply(const ht_light_product *product)
{
    const ht_matrix *x = product->x, *w = product->w;
    int64_t depth = w->columns;
    pass p;
    if (FAST_I16_DOT && product->kind == HT_I16_PAIRS) {
        multiply_as_i16(product);
    } else if (w->scales.data || ht_is_fp8(w->dtype) ||
               w->row_stride != ht_element_bytes(w->dtype)) {
        start_pass(&p, product, rows_as_f32(x, product->copies), FROM_F32);
        go_down_copies(&p);
    } else if (product->kind == HT_BF16_PAIRS) {
        start_pass(&p, product, rows_as_pairs(x, product->copies, true), FROM_PAIRS);
        go_down_panels(&p, (depth + 1) / 2);
    } else if (product->x_is_bf16 && w->dtype == HT_BF16 && !product->panel_bytes &&
               depth >= LANES) {
        start_pass(&p, product, rows_as_pairs(x, product->copies, false), PAIRING);
        go_across(&p, 0, depth / 2);
        if (depth % 2 != 0)
            add_last_step(product);
    } else {
        start_pass(&p, product, rows_as_f32(x, product->copies), (reading)(w->dtype - HT_F32));
        product->panel_bytes ? go_down_panels(&p, depth) : go_across(&p, 0, depth);
    }
}

const ht_column_tile_kernels HT_HERE(ht_column_tile_kernels) = {.multiply = multiply};
