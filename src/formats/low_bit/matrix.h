/* Checked low-bit weights, and how kernels walk them.
 *
 * A strip is as many rows as a vector has lanes, and a part is 256 columns. Kernels decode a strip
 * from its bytes transposed in words, so that each lane has a row:
 *
 *                  lane 0      lane 1           lane 15
 *     word 0       row 0       row 1       ...  row 15       bytes 0 to 3 of each
 *     word 1       row 0       row 1       ...  row 15       bytes 4 to 7
 *
 * Weights that lie as rows are transposed on the way. Packed ones are strips already: each has its
 * words, and then any scales, zeros and tensor scales, each as [group][lane]. */
#pragma once

#include "core/prefetcher.h"
#include "formats/low_bit/table.h"

enum {
    HT_PART = 256,
    HT_PART_RUNS = HT_PART / HT_RUN,
    HT_FINEST_GROUP = 16,
    HT_PART_GROUPS = HT_PART / HT_FINEST_GROUP /* at most */
};

/* An array [matrix][row][column]. Strides are in bytes. */
typedef struct ht_plane {
    char *data; /* NULL for none */
    ht_dtype dtype;
    int64_t matrix_stride, row_stride, column_stride;
} ht_plane;

typedef struct ht_low_bit {
    ht_low_bit_format format;
    int64_t matrices, rows, columns;
    int64_t group; /* a multiple of HT_FINEST_GROUP, which may be past the last column */
    /* Either axis of int8's codes may be the dense one; in other formats it is the columns. */
    ht_plane codes, scales, zeros, tensor_scales;
    int64_t strip_bytes; /* 0 unless they are packed */
} ht_low_bit;

/* Some rows and columns of one matrix. The rows start a strip. */
typedef struct ht_low_bit_window {
    const ht_low_bit *all;
    int64_t matrix;
    ht_range rows, columns;
} ht_low_bit_window;

/* Narrows a window to some of its own rows and columns. */
static inline void ht_take_low_bit(ht_low_bit_window *w, ht_range rows, ht_range columns)
{
    w->rows = (ht_range){w->rows.first + rows.first, w->rows.first + rows.end};
    w->columns = (ht_range){w->columns.first + columns.first, w->columns.first + columns.end};
}

/* The groups that kernels see: a power of two, so that none straddles two parts. */
static inline int ht_part_group(const ht_low_bit *w)
{
    return (int)ht_min(w->group & -w->group, HT_PART);
}

static inline int64_t ht_group_count(const ht_low_bit *w)
{
    return ht_ceil_div(w->columns, w->group);
}

/* Of a strip, for a row's first `columns`. Each part starts a word. */
static inline int64_t ht_strip_words(ht_low_bit_format format, int64_t columns)
{
    return columns / HT_PART * ((ht_low_bit_bytes(format, HT_PART) + 3) >> 2) +
           ((ht_low_bit_bytes(format, columns % HT_PART) + 3) >> 2);
}

/* What a row takes, with its scales. */
static inline int64_t ht_low_bit_row_bytes(const ht_low_bit *w)
{
    int64_t each = (w->scales.data ? ht_element_bytes(w->scales.dtype) : 0) + !!w->zeros.data;
    return ht_low_bit_bytes(w->format, w->columns) + each * ht_group_count(w);
}

/* Where a window's codes lie, for prefetching. */
static inline ht_memory_runs ht_low_bit_memory(const ht_low_bit_window *window)
{
    const ht_low_bit *w = window->all;
    const ht_plane *codes = &w->codes;
    uintptr_t start = (uintptr_t)codes->data + (uintptr_t)(window->matrix * codes->matrix_stride);
    int64_t rows = ht_length(window->rows), first = window->columns.first & -HT_PART;
    if (w->strip_bytes) {
        int64_t lanes = codes->column_stride / 4, skipped = ht_strip_words(w->format, first);
        start += (uintptr_t)(window->rows.first / lanes * w->strip_bytes + 4 * lanes * skipped);
        return (ht_memory_runs){start, ht_ceil_div(rows, lanes),
                                4 * lanes * ht_strip_words(w->format, window->columns.end - first),
                                w->strip_bytes};
    }
    int64_t bytes = ht_low_bit_bytes(w->format, window->columns.end - first);
    start += (uintptr_t)(window->rows.first * codes->row_stride +
                         ht_low_bit_bytes(w->format, first) * codes->column_stride);
    return codes->column_stride == 1 ? (ht_memory_runs){start, rows, bytes, codes->row_stride}
                                     : (ht_memory_runs){start, bytes, rows, codes->column_stride};
}
