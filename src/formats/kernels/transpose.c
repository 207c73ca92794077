/* Copies and transposes codes. A block has one vector in each row, and as many rows as columns. It
 * is transposed as squares of 32-bit words, which are then taken apart, so narrow types cost less.
 */
#include "formats/kernels/transpose.h"

#include "vector/span.h"

typedef struct {
    char *to;
    const char *from;
    int64_t to_pitch, from_pitch, rows, columns;
    int64_t ahead; /* 0, or the bytes to a block to prefetch: the CPU misses such short runs */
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

INLINE void transpose_block(block part, int64_t bytes)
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

INLINE void transpose_sized(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns,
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
                transpose_block(part, bytes);
            } else {
                part.rows = ht_min(rows - row, side);
                part.columns = ht_min(columns - column, side);
                transpose_block(part, bytes);
            }
        }
}

APART void transpose_blocks(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns)
{
    int64_t bytes = ht_element_bytes(from->dtype);
    if (bytes == 4)
        transpose_sized(to, from, rows, columns, 4);
    else if (bytes == 2)
        transpose_sized(to, from, rows, columns, 2);
    else
        transpose_sized(to, from, rows, columns, 1);
}

#ifdef HAS_BYTE_LOOKUP
enum {
    CLASHING_PITCH = 2048 /* a strip's rows would push each other out of the first cache */
};

/* Where bytes can be shuffled, narrow types are quicker in strips, which have 16 bytes of each row
 * and a vector of each column. The loads do the work that crosses a vector's quarters, and each
 * round of zips moves one bit of an element's index from the vector to the lane. */
INLINE void transpose_strip(ht_rows to, ht_rows from, int bytes)
{
    int count = 16 / bytes;
    u32v v[16], next[16];
    UNROLLED_FOR (i, count)
        v[i] = load_quarters(ht_row(&from, i), count * from.pitch);
    UNROLLED_FOR (round, __builtin_ctz((unsigned)count)) {
        UNROLLED_FOR (i, count / 2)
            zip_quarters(next + 2 * i, v[i], v[count / 2 + i], bytes);
        UNROLLED_FOR (i, count)
            v[i] = next[i];
    }
    UNROLLED_FOR (i, count)
        store(ht_row(&to, i), (f32v)v[i]);
}

/* The last strip each way overlaps the one before. */
INLINE void transpose_strips(ht_rows to, ht_rows from, int64_t rows, int64_t columns, int bytes)
{
    int64_t height = VECTOR_BYTES / bytes, width = 16 / bytes;
    to.dtype = from.dtype = bytes == 1 ? HT_E5M2 : HT_F16;
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t column = 0; column < columns; column += width) {
            int64_t top = ht_min(row, rows - height), left = ht_min(column, columns - width);
            /* The CPU cannot follow such short runs. Four strips ask for the lines below them. */
            const char *below = ht_rows_at(&from, top, left).data;
            UNROLLED_FOR (i, width)
                if (row + height < rows)
                    ht_prefetch(below, (height + column % height + i) * from.pitch);
            transpose_strip(ht_rows_at(&to, left, top), ht_rows_at(&from, top, left), bytes);
        }
}
#endif

static void transpose_rows(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns)
{
#ifdef HAS_BYTE_LOOKUP
    int64_t bytes = ht_element_bytes(from->dtype);
    if (bytes == 2 && rows >= VECTOR_BYTES / 2 && columns >= 8)
        transpose_strips(*to, *from, rows, columns, 2);
    else if (bytes == 1 && rows >= VECTOR_BYTES && columns >= 16 &&
             from->pitch % CLASHING_PITCH != 0)
        transpose_strips(*to, *from, rows, columns, 1);
    else
#endif
        transpose_blocks(to, from, rows, columns);
}

/* The last piece of a row may overlap the one before. */
INLINE void copy_in_pieces(ht_rows to, ht_rows from, int64_t rows, int64_t bytes, int64_t piece)
{
    for (int64_t row = 0; row < rows; row++) {
        char *target = ht_row(&to, row);
        const char *source = ht_row(&from, row);
        memcpy(target, source, (size_t)piece);
        for (int64_t done = piece; piece == 16 && done + piece < bytes; done += piece)
            memcpy(target + done, source + done, (size_t)piece);
        memcpy(target + bytes - piece, source + bytes - piece, (size_t)piece);
    }
}

static void copy(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns)
{
    int64_t bytes = columns * ht_element_bytes(from->dtype);
    if (bytes == 32) /* a row of a 16-bit panel */
        copy_in_pieces(*to, *from, rows, 32, MASKED_MOVES ? 32 : 16);
    else if (bytes >= 16)
        copy_in_pieces(*to, *from, rows, bytes, 16);
    else if (bytes >= 8)
        copy_in_pieces(*to, *from, rows, bytes, 8);
    else if (bytes >= 4)
        copy_in_pieces(*to, *from, rows, bytes, 4);
    else if (bytes >= 2)
        copy_in_pieces(*to, *from, rows, bytes, 2);
    else
        copy_in_pieces(*to, *from, rows, 1, 1);
}

const ht_transpose_kernels HT_HERE(ht_transpose_kernels) = {.copy = copy,
                                                            .transpose = transpose_rows};
