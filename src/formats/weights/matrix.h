/* A matrix of weights [N, K] in any format, where it lies or in panels. */
#pragma once

#include "formats/low_bit/matrix.h"
#include "formats/weights/table.h"

/* A row of the table in table.h. */
typedef struct ht_weight_traits {
    ht_dtype type;
    int bytes, axes;
} ht_weight_traits;

#define HT_FORMAT_TRAITS(argument, format, file, ...) [format] = {__VA_ARGS__},
__attribute__((unused)) static const ht_weight_traits ht_weight_formats[] = {
    [HT_LOW_BIT_CODES] = {HT_I8, 1, 0},
    [HT_I8_CODES] = {HT_I8, 1, 0},
    HT_EACH_WEIGHT_FORMAT(HT_FORMAT_TRAITS, )};

typedef struct ht_weight_matrix {
    ht_matrix codes; /* of low-bit weights, only its shape counts */
    ht_weight_format format;
    int64_t panel_rows, panel_bytes; /* 0 unless it is in panels; then it starts with one */
    ht_low_bit_window low_bit;       /* only for HT_LOW_BIT_CODES */
} ht_weight_matrix;

static inline ht_weight_format ht_format_of(ht_dtype dtype)
{
    return dtype == HT_I8 ? HT_I8_CODES : (ht_weight_format)dtype;
}

/* Whether the matrix kernels can read its codes. */
static inline bool ht_is_value_format(ht_weight_format format)
{
    return (int)format <= (int)HT_LAST_VALUE_TYPE;
}

static inline bool ht_is_pair_format(ht_weight_format format)
{
    return format == HT_BF16_PAIRS || format == HT_I16_PAIRS;
}

/* Of codes that lie side by side. */
static inline int64_t ht_code_bytes(ht_weight_format format, int64_t count)
{
    return count * ht_weight_formats[format].bytes;
}

static inline bool ht_is_row_major(const ht_weight_matrix *w)
{
    return ht_weight_formats[w->format].axes & HT_ALONG_K &&
           w->codes.column_stride == ht_code_bytes(w->format, 1);
}

static inline bool ht_is_column_major(const ht_weight_matrix *w)
{
    return w->panel_bytes || (ht_weight_formats[w->format].axes & HT_ALONG_N &&
                              w->codes.row_stride == ht_code_bytes(w->format, 1));
}

/* Some rows and columns of w. The columns must start on a whole pair. */
static inline void ht_take_weights(ht_weight_matrix *part, const ht_weight_matrix *w, ht_range rows,
                                   ht_range columns)
{
    const ht_matrix *all = &w->codes;
    int64_t down = rows.first * all->row_stride, across = columns.first * all->column_stride;
    if (w->panel_bytes)
        down += (rows.first >> __builtin_ctzll((uint64_t)w->panel_rows)) *
                (w->panel_bytes - w->panel_rows * all->row_stride);
    *part = *w;
    if (w->format == HT_LOW_BIT_CODES)
        ht_take_low_bit(&part->low_bit, rows, columns);
    else
        part->codes.data += down + across;
    part->codes.rows = ht_length(rows);
    part->codes.columns = ht_length(columns);
    ht_move_scales(&part->codes, rows.first, columns.first);
}
