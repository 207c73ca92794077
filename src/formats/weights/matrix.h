/* A matrix of weights [N, K] in any format, where it lies or in panels. */
#pragma once

#include "formats/weights/table.h"

/* A row of the table in table.h. */
typedef struct ht_weight_traits {
    ht_dtype type;
    int bits, axes;
    const char *name;
    int group;
} ht_weight_traits;

#define HT_FORMAT_TRAITS(argument, format, file, ...) [format] = {__VA_ARGS__},
__attribute__((unused)) static const ht_weight_traits ht_weight_formats[] = {
    HT_EACH_WEIGHT_FORMAT(HT_FORMAT_TRAITS, )};

typedef struct ht_weight_matrix {
    /* Where a byte holds several codes, the column stride is from byte to byte. */
    ht_matrix codes;
    ht_weight_format format;
    int64_t panel_rows, panel_bytes; /* 0 unless it is in panels; then it starts with one */
} ht_weight_matrix;

static inline ht_weight_format ht_format_of(ht_dtype value_type)
{
    return (ht_weight_format)value_type;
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
    int bits = ht_weight_formats[format].bits;
    return bits % 8 == 0 ? count * (bits / 8) : (count * bits + 7) >> 3;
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

/* Some rows and columns of w. The columns must start on a whole byte, and a whole pair. */
static inline void ht_take_weights(ht_weight_matrix *part, const ht_weight_matrix *w, ht_range rows,
                                   ht_range columns)
{
    const ht_matrix *all = &w->codes;
    int64_t down = rows.first * all->row_stride, across = columns.first * all->column_stride;
    if (w->panel_bytes)
        down += (rows.first >> __builtin_ctzll((uint64_t)w->panel_rows)) *
                (w->panel_bytes - w->panel_rows * all->row_stride);
    if (ht_weight_formats[w->format].bits < 8)
        across = ht_code_bytes(w->format, columns.first);
    *part = *w;
    part->codes.data += down + across;
    part->codes.rows = ht_length(rows);
    part->codes.columns = ht_length(columns);
    ht_move_scales(&part->codes, rows.first, columns.first);
}
