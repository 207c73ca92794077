/* A block has one vector in each row, and as many rows as columns. It is transposed as squares of
 * 32-bit words, which are then taken apart, so narrow types cost less. */
#include "kernels/flip.h"

#include "simd/simd.h"

typedef struct {
    char *to;
    const char *from;
    int64_t to_pitch, from_pitch, rows, columns;
    int64_t
        ahead; /* 0, or the bytes to a block to prefetch: the CPU cannot, over such short runs */
} block;

INLINE void load_square(f32v square[LANES], block part, int64_t first_row, int64_t bytes)
{
    const char *from = part.from + first_row * part.from_pitch;
    UNROLLED_FOR (i, LANES)
        square[i] = first_row + i < part.rows ? (f32v)load_bytes(from + i * part.from_pitch,
                                                                 (size_t)(part.columns * bytes))
                                              : splat(0);
    UNROLLED_FOR (i, LANES)
        if (part.ahead)
            __builtin_prefetch(from + i * part.from_pitch + part.ahead);
    transpose(square);
}

/* Element `place` of every word, where `words` has a vector from each square. */
INLINE u32v pick(const u32v *words, int place, int64_t bytes)
{
    u32v picked[4];
    UNROLLED_FOR (i, 4 / bytes)
        picked[i] = bytes == 1 ? words[i] >> 8 * place & 0xFF : words[i] << 16 * (1 - place);
    return bytes == 1 ? narrow_to_u8(picked) : narrow_high_halves(picked);
}

INLINE void flip_block(block part, int64_t bytes)
{
    int64_t per_word = 4 / bytes;
    size_t length = (size_t)(part.rows * bytes);
    if (bytes == 4) {
        f32v square[LANES];
        load_square(square, part, 0, bytes);
        UNROLLED_FOR (i, LANES)
            if (i < part.columns)
                store_bytes(part.to + i * part.to_pitch, (u32v)square[i], length);
        return;
    }
    u32v words[LANES][4];
    for (int64_t which = 0; which < per_word; which++) {
        f32v square[LANES];
        if (which * LANES < part.rows)
            load_square(square, part, which * LANES, bytes);
        UNROLLED_FOR (i, LANES)
            words[i][which] = which * LANES < part.rows ? (u32v)square[i] : splat_bits(0);
    }
    for (int64_t column = 0; column < part.columns; column += per_word)
        UNROLLED_FOR (place, per_word)
            if (column + place < part.columns)
                store_bytes(part.to + (column + place) * part.to_pitch,
                            pick(words[column / per_word], place, bytes), length);
}

INLINE void flip_sized(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns,
                       int64_t bytes)
{
    int64_t side = VECTOR_BYTES / bytes, to_pitch = to->pitch, from_pitch = from->pitch;
    for (int64_t row = 0; row < rows; row += side)
        for (int64_t column = 0; column < columns; column += side) {
            block part = {ht_row(to, column) + row * bytes,
                          ht_row(from, row) + column * bytes,
                          to_pitch,
                          from_pitch,
                          side,
                          side,
                          0};
            if (row + side <= rows && column + side <= columns) {
                part.ahead = row + 2 * side <= rows ? side * from_pitch : 0;
                flip_block(part, bytes);
            } else {
                part.rows = ht_min(rows - row, side);
                part.columns = ht_min(columns - column, side);
                flip_block(part, bytes);
            }
        }
}

static void flip(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns)
{
    int64_t bytes = ht_element_bytes(from->dtype);
    if (bytes == 4)
        flip_sized(to, from, rows, columns, 4);
    else if (bytes == 2)
        flip_sized(to, from, rows, columns, 2);
    else
        flip_sized(to, from, rows, columns, 1);
}

const ht_flip_kernels HT_HERE(ht_flip_kernels) = {.flip = flip};
