#include "kernels/light_tiles.h"
#include "kernels/product.h"
#include "kernels/vector/lanes.h"
#include "kernels/vector/weights.h"

/* Of a tile, whose sums each fill a register. */
enum {
    MOST_ROWS = STRIP_VECTORS == 4 ? 4 : 3,
    MOST_COLUMNS = 4
};

enum {
    NEAR_FLOATS = 6144 /* of a copy that stays in the first cache while x goes past */
};

typedef struct {
    int64_t x_pitch, w_pitch; /* in bytes */
    int64_t depth;            /* at least a step */
    int64_t sums_pitch;
    bool accumulate;
    /* Four rows that a later tile will read. Each step moves on by `pace` bytes, or by none. */
    uintptr_t ahead, ahead_pitch, pace;
} tiling;

/* All are constants once inlined. */
typedef struct {
    ht_dtype x_type, w_type;
    int rows, columns;
} tile_form;

INLINE bool takes_pairs(ht_dtype x_type, ht_dtype w_type)
{
    return HAS_BF16_PAIRS && x_type == HT_BF16 && w_type == HT_BF16;
}

INLINE f32v load_words(const char *row, int64_t at, ht_dtype dtype, bool pairs)
{
    const char *from = row + at * ht_element_bytes(dtype);
    if (dtype == HT_F32 || pairs)
        return load(from);
    return dtype == HT_F16 ? widen_f16(load_bytes(from, VECTOR_BYTES / 2)) : load_bf16(from);
}

/* Only the bits of `kept` count. */
INLINE void add_step(f32v *sums, const tiling *t, const char *x, const char *w, int64_t at,
                     u32v kept, tile_form form)
{
    bool pairs = takes_pairs(form.x_type, form.w_type);
    f32v rows[MOST_ROWS];
    UNROLLED_FOR (r, form.rows)
        rows[r] = in_register(
            (f32v)((u32v)load_words(x + r * t->x_pitch, at, form.x_type, pairs) & kept));
    UNROLLED_FOR (c, form.columns) {
        f32v column = in_register(
            (f32v)((u32v)load_words(w + c * t->w_pitch, at, form.w_type, pairs) & kept));
        UNROLLED_FOR (r, form.rows) {
            f32v *sum = &sums[r * MOST_COLUMNS + c];
            *sum = add_products(*sum, rows[r], column, pairs);
        }
    }
}

INLINE u32v last_bytes(int64_t count)
{
    return (u32v)((u16v)(lane_numbers() * 0x20002 + 0x10000) >=
                  (uint16_t)((VECTOR_BYTES - count) / 2));
}

INLINE void store_sums(float *to, const f32v *sums, const tiling *t, tile_form form)
{
    typedef float row_of_sums __attribute__((vector_size(MOST_COLUMNS * sizeof(float))));
    UNROLLED_FOR (group, ht_ceil_div(form.rows * MOST_COLUMNS, LANES)) {
        int first = group * LANES / MOST_COLUMNS,
            rows = (int)ht_min(form.rows - first, LANES / MOST_COLUMNS);
        f32v totals = sum_first(sums + group * LANES, rows * MOST_COLUMNS);
        UNROLLED_FOR (r, rows) {
            float *place = to + (first + r) * t->sums_pitch;
            row_of_sums row = {totals[4 * r], totals[4 * r + 1], totals[4 * r + 2],
                               totals[4 * r + 3]},
                        old;
            if (t->accumulate) {
                memcpy(&old, place, sizeof old);
                row += old;
            }
            memcpy(place, &row, sizeof row);
        }
    }
}

/* Each line is asked for twice at least, which brings it sooner. */
INLINE void fetch_step(tiling *t)
{
    UNROLLED_FOR (again, 2)
        UNROLLED_FOR (i, MOST_COLUMNS)
            if (!again || t->pace > HT_CACHE_LINE / 2)
                ht_prefetch(NULL, (int64_t)(t->ahead + (uintptr_t)i * t->ahead_pitch) -
                                      again * HT_CACHE_LINE);
    t->ahead += t->pace;
}

/* The last step ends with the rows, and leaves out what the one before has taken. */
INLINE void multiply_tile(float *to, const char *x, const char *w, tiling *t, tile_form form)
{
    if (form.rows > MOST_ROWS)
        return;
    bool pairs = takes_pairs(form.x_type, form.w_type);
    int64_t step = LANES << pairs, at = 0, last = t->depth - step;
    f32v sums[MOST_ROWS * MOST_COLUMNS];
    /* Spare sums are added to those of the next tile, and only -0 leaves a -0 as it is. */
    UNROLLED_FOR (i, MOST_ROWS * MOST_COLUMNS)
        sums[i] = splat(i % MOST_COLUMNS < form.columns ? 0.0F : -0.0F);
    if (t->pace == 0) {
        do
            add_step(sums, t, x, w, at, splat_bits(UINT32_MAX), form);
        while ((at += step) <= last);
    } else {
        tiling now = *t;
        do {
            fetch_step(&now);
            add_step(sums, &now, x, w, at, splat_bits(UINT32_MAX), form);
        } while ((at += step) <= last);
        t->ahead = now.ahead;
    }
    if (at < t->depth)
        add_step(sums, t, x, w, last, last_bytes((t->depth - at) * (4 >> pairs)), form);
    store_sums(to, sums, t, form);
}

typedef void tile_loop(float *to, const char *x, const char *w, tiling *t);

/* Each has a function of its own, as gcc allocates registers badly in one of many loops. */
// clang-format off
#define EACH_WIDTH(use, ...) use(__VA_ARGS__, 1) use(__VA_ARGS__, 2) use(__VA_ARGS__, 3) use(__VA_ARGS__, 4)
#define EACH_SHAPE(use, x, w) EACH_WIDTH(use, x, w, 1) EACH_WIDTH(use, x, w, 2) EACH_WIDTH(use, x, w, 3) EACH_WIDTH(use, x, w, 4)
#define EACH_TILE(use) EACH_SHAPE(use, F32, F32) EACH_SHAPE(use, F16, F32) EACH_SHAPE(use, BF16, F32) \
                       EACH_SHAPE(use, F16, F16) EACH_SHAPE(use, BF16, BF16)
#define DEFINE_TILE(x_type, w_type, rows, columns) \
    static void tile_##x_type##_##w_type##_##rows##_##columns(float *to, const char *x, const char *w, tiling *t) \
    { multiply_tile(to, x, w, t, (tile_form){HT_##x_type, HT_##w_type, rows, columns}); }
#define LIST_TILE(x_type, w_type, rows, columns) tile_##x_type##_##w_type##_##rows##_##columns,
EACH_TILE(DEFINE_TILE)
// clang-format on

/* By rows, then columns. w is f32, or has the type of x. */
static tile_loop *const *tiles_for(ht_dtype x_type, ht_dtype w_type)
{
    static tile_loop *const tiles[] = {EACH_TILE(LIST_TILE)};
    return tiles + 4 * MOST_COLUMNS * (x_type - HT_F32 + (w_type == HT_F32 ? 0 : 2));
}

static bool is_plain(const ht_matrix *m)
{
    return !m->scales.data && !ht_is_fp8(m->dtype) &&
           m->column_stride == ht_element_bytes(m->dtype);
}

static ht_rows copy_rows(float *to, const ht_matrix *from, int64_t first, int64_t rows,
                         bool as_pairs)
{
    int64_t pitch = ht_copy_pitch(from->columns);
    ht_matrix some;
    if (rows < from->rows) {
        some = ht_matrix_rows(from, first, rows);
        from = &some;
    }
    if (as_pairs) {
        HT_HERE(ht_words_kernels).read_bf16(to, pitch + LANES, from);
        return (ht_rows){(char *)to, 2 * (pitch + LANES), HT_BF16};
    }
    for (int64_t row = 0; from->columns < LANES && row < rows; row++)
        store(to + row * pitch, splat(0));
    HT_HERE(ht_matrix_kernels).read(to, pitch, from);
    return ht_f32_rows(to, pitch);
}

/* Some rows of an operand. */
typedef struct {
    ht_rows at;
    int64_t rows;
} operand;

/* The operand with more rows goes past once, and is fetched early if it `streams`. */
static void multiply_rows(float *sums, tiling *t, const operand *x, const operand *w, bool streams)
{
    tile_loop *const *tiles = tiles_for(x->at.dtype, w->at.dtype);
    t->x_pitch = x->at.pitch;
    t->w_pitch = w->at.pitch;
    bool x_passes = x->rows > w->rows;
    const operand *outer = x_passes ? x : w, *inner = x_passes ? w : x;
    int most_outer = x_passes ? MOST_ROWS : MOST_COLUMNS,
        most_inner = x_passes ? MOST_COLUMNS : MOST_ROWS;
    t->ahead_pitch = (uintptr_t)outer->at.pitch;
    t->pace = 0;
    if (streams) {
        int64_t step_bytes = LANES * ht_element_bytes(outer->at.dtype)
                             << takes_pairs(x->at.dtype, w->at.dtype);
        t->pace = (uintptr_t)ht_ceil_div(step_bytes, ht_ceil_div(inner->rows, most_inner));
    }
    for (int64_t i = 0, some; i < outer->rows; i += some) {
        some = ht_next_share(outer->rows - i, most_outer);
        t->ahead = (uintptr_t)outer->at.data + (uintptr_t)(i + some) * t->ahead_pitch;
        for (int64_t j = 0, others; j < inner->rows; j += others) {
            others = ht_next_share(inner->rows - j, most_inner);
            int64_t row = x_passes ? i : j, column = x_passes ? j : i;
            int64_t rows = x_passes ? some : others, columns = x_passes ? others : some;
            tiles[(rows - 1) * MOST_COLUMNS + columns - 1](sums + row * t->sums_pitch + column,
                                                           ht_row(&x->at, row),
                                                           ht_row(&w->at, column), t);
        }
    }
}

/* How many rows of w are copied at a time. Many rows of x are read only once. */
static int64_t copied_at_once(const ht_matrix *x, const ht_matrix *w, int64_t left)
{
    int64_t pitch = ht_copy_pitch(w->columns);
    if (x->rows > HT_DOTTED_ROWS || !ht_has_dense_rows(w) || left * pitch <= NEAR_FLOATS)
        return left;
    return ht_next_share(left,
                         2 * MOST_COLUMNS * pitch <= NEAR_FLOATS ? 2 * MOST_COLUMNS : MOST_COLUMNS);
}

static void multiply(const ht_light_product *product)
{
    const ht_matrix *x = product->x, *w = product->w;
    int64_t depth = w->columns;
    tiling t = {.depth = ht_max(depth, LANES),
                .sums_pitch = product->pitch,
                .accumulate = product->accumulates};
    bool pairs = HAS_BF16_PAIRS && product->x_is_bf16 && !w->scales.data && depth >= 2 * LANES;
    bool x_in_place = is_plain(x) && depth >= LANES && (!pairs || x->dtype == HT_BF16);
    bool w_in_place = is_plain(w) && depth >= LANES &&
                      (pairs || w->dtype == HT_F32 ||
                       (x_in_place && w->dtype == x->dtype && !takes_pairs(x->dtype, w->dtype)));
    float *w_copy = product->copies + HT_DOTTED_ROWS * ht_copy_pitch(depth);
    operand some_x = {ht_rows_of(x), x->rows}, some_w = {ht_rows_of(w), w->rows};
    for (int64_t column = 0; column < w->rows; column += some_w.rows) {
        if (!w_in_place) {
            some_w.rows = copied_at_once(x, w, w->rows - column);
            some_w.at = copy_rows(w_copy, w, column, some_w.rows, pairs);
        }
        for (int64_t row = 0; row < x->rows; row += some_x.rows) {
            if (!x_in_place && column == 0) {
                some_x.rows = ht_min(x->rows - row, HT_DOTTED_ROWS);
                some_x.at = copy_rows(product->copies, x, row, some_x.rows, pairs);
            }
            multiply_rows(product->sums + row * product->pitch + column, &t, &some_x, &some_w,
                          product->streams &&
                              (some_x.rows > some_w.rows ? x_in_place : w_in_place));
        }
    }
}

const ht_dot_tile_kernels HT_HERE(ht_dot_tile_kernels) = {.multiply = multiply};
