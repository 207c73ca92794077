/* The int16 tile for CPUs that have more adders than multipliers. By Winograd's identity,
 *
 *     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1,
 *
 * two additions replace one of two dots. The last two products belong to one operand each, so their
 * sums, its "own terms", are found once, when it is packed. The int32 sums may wrap on the way. The
 * result is exactly the plain tile's, so long as no a + b overflows an int16. */
#pragma once

#include "vector/tile.h"

/* The last vector takes plain dots, which keeps adders and multipliers equally busy. */
INLINE bool is_crossed(int vector, int vectors)
{
    return SPARE_ADDERS && vector < vectors - 1;
}

/* The operands' sums need registers too. */
INLINE int crossed_tile_rows(int vectors)
{
    return SPARE_ADDERS && vectors == TILE_VECTORS ? TILE_ROWS / 2 : TILE_ROWS;
}

INLINE u32v add_halves(u32v a, u32v b)
{
    return (u32v)((u16v)a + (u16v)b);
}

/* Starts each sum at its column's `start`, less its row's own terms if it is crossed. A crossed
 * column's `start` must already lack its own. */
INLINE void start_crossed_tile(tile *sums, tile_shape shape, const uint32_t *row_terms,
                               int64_t first_row, const u32v *start)
{
    UNROLLED_FOR (row, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            sums->ints[row][i] =
                (i32v)(is_crossed(i, shape.vectors) ? start[i] - row_terms[first_row + row]
                                                    : start[i]);
}

/* `steps` is even. */
INLINE void multiply_crossed_tile(tile *sums, tile_shape shape, tile_operand a, tile_operand b,
                                  int64_t steps)
{
    const uint32_t *a_words = a.words, *b_words = b.words;
    for (int64_t step = 0; step < steps; step += 2, a_words += 2 * a.step, b_words += 2 * b.step) {
        u32v b0[MOST_TILE_VECTORS], b1[MOST_TILE_VECTORS];
        UNROLLED_FOR (i, shape.vectors) {
            b0[i] = (u32v)in_register(load(b_words + i * LANES));
            b1[i] = (u32v)in_register(load(b_words + b.step + i * LANES));
        }
        UNROLLED_FOR (row, shape.rows) {
            u32v a0 = splat_bits(a_words[row * a.row]);
            u32v a1 = splat_bits(a_words[row * a.row + a.step]);
            UNROLLED_FOR (i, shape.vectors) {
                i32v sum = sums->ints[row][i];
                sums->ints[row][i] =
                    is_crossed(i, shape.vectors)
                        ? dot_i16(sum, add_halves(a0, b1[i]), add_halves(a1, b0[i]))
                        : dot_i16(dot_i16(sum, a0, b0[i]), a1, b1[i]);
            }
        }
    }
}
