/* The register tile behind every product. Its unit is a 32-bit word: one f32, or two int16 or bf16
 * that are neighbours along the summed axis.
 *
 *     sums[row][vector] += a[row * a.row + step * a.step] . b[step * b.step + vector * LANES ...]
 *
 * Each word of `a` is broadcast to all lanes, so `a` may have any strides. */
#pragma once

#include "simd/simd.h"

enum {
    TILE_COLUMNS = TILE_VECTORS * LANES
};

/* The same registers may be laid out as a wider or a taller tile. */
enum {
    MOST_TILE_ROWS = 12,
    MOST_TILE_VECTORS = 4,
    /* Products take a wider one than attention, as layers come in multiples of a power of two. */
    PRODUCT_VECTORS = TILE_ROWS * TILE_VECTORS >= 24 ? 4 : 2
};

typedef enum {
    DOT_F32,
    DOT_I16,
    DOT_BF16
} dot_kind;

/* The sums are `ints` for DOT_I16, and `floats` otherwise. */
typedef struct {
    f32v floats[MOST_TILE_ROWS][MOST_TILE_VECTORS];
    i32v ints[MOST_TILE_ROWS][MOST_TILE_VECTORS];
} tile;

/* All three must be constants once inlined. */
typedef struct {
    dot_kind kind;
    int rows, vectors;
} tile_shape;

/* Strides are in words. */
typedef struct {
    const void *words;
    int64_t step, row;
} tile_operand;

INLINE void clear_tile(tile *sums, tile_shape shape)
{
    UNROLLED_FOR (row, shape.rows)
        UNROLLED_FOR (i, shape.vectors) {
            sums->floats[row][i] = splat(0);
            sums->ints[row][i] = splat_int(0);
        }
}

INLINE void add_dot(tile *sums, dot_kind kind, int row, int i, uint32_t a, u32v b)
{
    if (kind == DOT_F32)
        sums->floats[row][i] = fmadd_word(a, (f32v)b, sums->floats[row][i]);
    if (kind == DOT_I16)
        sums->ints[row][i] = dot_i16(sums->ints[row][i], splat_bits(a), b);
#ifdef HAS_BF16_DOT
    if (kind == DOT_BF16)
        sums->floats[row][i] = dot_bf16_word(sums->floats[row][i], a, b);
#endif
}

/* Lane by lane, of words that are f32, or else bf16 pairs. */
INLINE f32v add_products(f32v sum, f32v x, f32v w, bool pairs)
{
#ifdef HAS_BF16_DOT
    if (pairs)
        return dot_bf16(sum, (u32v)x, (u32v)w);
#endif
    (void)pairs;
    return fmadd(x, w, sum);
}

/* `starts` is NULL, or has those of a's rows where they are not evenly spaced. */
INLINE void multiply_uneven_tile(tile *sums, tile_shape shape, tile_operand a,
                                 const int64_t *starts, tile_operand b, int64_t steps)
{
    const uint32_t *a_words = a.words, *b_words = b.words;
    for (int64_t step = 0; step < steps; step++, a_words += a.step, b_words += b.step) {
        u32v columns[MOST_TILE_VECTORS];
        UNROLLED_FOR (i, shape.vectors)
            columns[i] = (u32v)load(b_words + i * LANES);
        UNROLLED_FOR (row, shape.rows) {
            uint32_t word = a_words[starts ? starts[row] : row * a.row];
            UNROLLED_FOR (i, shape.vectors)
                add_dot(sums, shape.kind, row, i, word, columns[i]);
        }
    }
}

INLINE void multiply_tile(tile *sums, tile_shape shape, tile_operand a, tile_operand b,
                          int64_t steps)
{
    multiply_uneven_tile(sums, shape, a, NULL, b, steps);
}

INLINE f32v tile_sum(const tile *sums, dot_kind kind, int row, int i)
{
    return kind == DOT_I16 ? to_float(sums->ints[row][i]) : sums->floats[row][i];
}
