/* How numbers are stored. No other folder knows: the rest of the library computes in f32, or on
 * words that this one has made. A stored number is a "code", and its value is the decoded code
 * times its scale, if it has one. Decoding is exact, and encoding rounds once.
 *
 * Take the first reader or writer that serves. All are in kernels/, but for the weights':
 *
 *     to                                             use
 *     read or write a few vectors inside a loop      decode.h; writer.h, which wraps encode.h
 *     the same for int8 and uint8                    integers.h
 *     cast dense rows (rows.h)                       cast.h
 *     the same, multiplying or dividing by scales    rescale.h
 *     copy or transpose codes as they are            transpose.h
 *     move any strides and scales to or from f32     matrix.h, which picks among those above
 *     apply scales to a product's sums               scale_groups.h
 *     load a product's weights                       weights/table.h
 *
 * operand.h makes a tensor into the matrix that these take. This file has the constants of the
 * floating-point types, and the description of how a result is to be rounded. */
#pragma once

#include <halftile/tensor.h>

#include <float.h>

typedef struct ht_format {
    float largest;
    int mantissa_bits, bias;
    int largest_code, nan_code; /* without the sign; the code after the largest is not finite */
    bool has_infinity, has_negative_zero;
} ht_format;

/* The codes of f32 are never looked at. */
__attribute__((unused)) static const ht_format ht_formats[] = {
    [HT_F32] = {FLT_MAX, 23, 127, 0, 0, true, true},
    [HT_F16] = {65504, 10, 15, 0x7BFF, 0x7E00, true, true},
    [HT_BF16] = {0x1.FEp127F, 7, 127, 0x7F7F, 0x7FC0, true, true},
    [HT_E4M3FN] = {448, 3, 7, 0x7E, 0x7F, false, true},
    [HT_E5M2] = {57344, 2, 15, 0x7B, 0x7E, true, true},
    [HT_E4M3FNUZ] = {240, 3, 8, 0x7F, 0x80, false, false},
    [HT_E5M2FNUZ] = {57344, 2, 16, 0x7F, 0x80, false, false},
};

/* -128 is read but never written, so that the codes are symmetric. */
#define HT_LARGEST_INT8 127.0F

typedef struct ht_encoding {
    ht_saturate saturate;
    bool stochastic;
    uint64_t seed;
    /* In the random stream: of a matrix's first element, and from one of its rows to the next. */
    uint64_t position, row_pitch;
} ht_encoding;

/* For the part of a matrix that starts at a row and a column. */
static inline ht_encoding ht_encoding_at(ht_encoding encoding, int64_t row, int64_t column)
{
    encoding.position += (uint64_t)row * encoding.row_pitch + (uint64_t)column;
    return encoding;
}
