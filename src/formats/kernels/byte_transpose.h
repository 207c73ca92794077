/* Quicker ways to transpose, for instruction sets that permute bytes. Each round of perfect
 * shuffles moves one bit of an element's index from the vector to the lane, or back. */
#pragma once

#include "formats/rows.h"
#include "simd/simd.h"

#ifdef HAS_BYTE_LOOKUP

#define TRANSPOSES_THIN true

enum {
    MOST_WAYS = 16,
    CLASHING_PITCH = 2048 /* a strip's rows would push each other out of the first cache */
};

#define EACH_BYTE(value) ((uint32_t)(value)*0x01010101U)

/* Long rows of `length` bytes, and short ones of `count` elements that run on into each other. The
 * short ones are padded to `ways`, a power of two. */
typedef struct {
    char *long_rows, *short_rows;
    int64_t pitch, length, count;
    uint32_t bytes; /* in an element */
} thin_matrix;

INLINE u32v byte_numbers(void)
{
    return (u32v)lane_numbers() * EACH_BYTE(4) + 0x03020100;
}

INLINE u32v shuffle_two(u32v a, u32v b, u32v order)
{
    return (u32v)look_up_bytes((const uint8_t *)(u32v[]){a, b}, (u8v)order);
}

/* Where each byte of short rows of `used` bytes lies, once they are padded to `padded`. */
INLINE u32v padded_places(uint32_t used, uint32_t padded)
{
    uint16_t reciprocal = (uint16_t)((4095 + used) / used);
    u16v pairs = (u16v)byte_numbers();
    u16v rows = ((pairs & 0xFF) * reciprocal >> 12) | ((pairs >> 8) * reciprocal >> 12 << 8);
    return byte_numbers() + (u32v)(rows * (uint16_t)(padded - used));
}

INLINE void interleave(int ways, thin_matrix at)
{
    u32v place = byte_numbers(), within = place & EACH_BYTE(at.bytes - 1);
    u32v zip = (place >> 1 & EACH_BYTE(32 - at.bytes)) + within +
               (place & EACH_BYTE(at.bytes)) * (VECTOR_BYTES / at.bytes);
    u32v unpad = padded_places((uint32_t)at.count * at.bytes, (uint32_t)ways * at.bytes);
    int64_t piece = VECTOR_BYTES / ways * at.count;
    for (int64_t done = 0; done < at.length; done += VECTOR_BYTES) {
        int64_t used = ht_min(at.length - done, VECTOR_BYTES);
        u32v v[MOST_WAYS], next[MOST_WAYS];
        UNROLLED_FOR (i, ways)
            v[i] =
                load_bytes(at.long_rows + ht_min(i, at.count - 1) * at.pitch + done, (size_t)used);
        UNROLLED_FOR (round, __builtin_ctz((unsigned)ways)) {
            UNROLLED_FOR (i, ways)
                next[i] = shuffle_two(v[i / 2], v[(ways + i) / 2], zip + EACH_BYTE(i % 2 * 32));
            UNROLLED_FOR (i, ways)
                v[i] = next[i];
        }
        char *to = at.short_rows + done * at.count;
        UNROLLED_FOR (i, ways)
            if (i * piece < used * at.count)
                store_bytes(to + i * piece, shuffle_two(v[i], v[i], unpad),
                            (size_t)ht_min(used * at.count - i * piece, piece));
    }
}

INLINE void deinterleave(int ways, thin_matrix at)
{
    uint32_t padded = (uint32_t)ways * at.bytes;
    u32v place = byte_numbers(), unzip = 2 * place - (place & EACH_BYTE(at.bytes - 1));
    u32v rows = (place & EACH_BYTE(VECTOR_BYTES - padded)) >> __builtin_ctz(padded);
    u32v pad = place - rows * (padded - (uint32_t)at.count * at.bytes);
    int64_t piece = VECTOR_BYTES / ways * at.count;
    for (int64_t done = 0; done < at.length; done += VECTOR_BYTES) {
        int64_t used = ht_min(at.length - done, VECTOR_BYTES);
        const char *from = at.short_rows + done * at.count;
        u32v v[MOST_WAYS], next[MOST_WAYS];
        UNROLLED_FOR (i, ways) {
            v[i] = i * piece < used * at.count
                       ? load_bytes(from + i * piece,
                                    (size_t)ht_min(used * at.count - i * piece, piece))
                       : splat_bits(0);
            v[i] = shuffle_two(v[i], v[i], pad);
        }
        UNROLLED_FOR (round, __builtin_ctz((unsigned)ways)) {
            UNROLLED_FOR (i, ways)
                next[i] = shuffle_two(v[2 * i % ways], v[2 * i % ways + 1],
                                      unzip + EACH_BYTE(2 * i < ways ? 0 : at.bytes));
            UNROLLED_FOR (i, ways)
                v[i] = next[i];
        }
        UNROLLED_FOR (i, ways)
            if (i < at.count)
                store_bytes(at.long_rows + i * at.pitch + done, v[i], (size_t)used);
    }
}

INLINE void with_constant_ways(void (*shuffle)(int ways, thin_matrix at), const ht_rows *long_rows,
                               const ht_rows *short_rows, int64_t count, int64_t length)
{
    int64_t bytes = ht_element_bytes(long_rows->dtype);
    thin_matrix at = {long_rows->data, short_rows->data, long_rows->pitch, length * bytes,
                      count,           (uint32_t)bytes};
    if (count <= 4)
        shuffle(4, at);
    else if (count <= 8)
        shuffle(8, at);
    else
        shuffle(MOST_WAYS, at);
}

/* A strip has 16 bytes of each row, and a vector of each column. The loads do the part of the work
 * that crosses a vector's quarters. */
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

/* False, with nothing done, for a matrix that suits none of them. */
INLINE bool transpose_by_bytes(const ht_rows *to, const ht_rows *from, int64_t rows,
                               int64_t columns)
{
    int64_t bytes = ht_element_bytes(from->dtype), most = bytes == 4 ? MOST_WAYS / 2 : MOST_WAYS;
    if (rows > 1 && rows <= most && to->pitch == rows * bytes)
        with_constant_ways(interleave, from, to, rows, columns);
    else if (columns <= most && from->pitch == columns * bytes)
        with_constant_ways(deinterleave, &(ht_rows){to->data, to->pitch, from->dtype}, from,
                           columns, rows);
    else if (bytes == 2 && rows >= VECTOR_BYTES / 2 && columns >= 8)
        transpose_strips(*to, *from, rows, columns, 2);
    else if (bytes == 1 && rows >= VECTOR_BYTES && columns >= 16 &&
             from->pitch % CLASHING_PITCH != 0)
        transpose_strips(*to, *from, rows, columns, 1);
    else
        return false;
    return true;
}

#else
#define TRANSPOSES_THIN false
#define transpose_by_bytes(to, from, rows, columns) false
#endif
