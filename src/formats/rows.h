/* What streaming kernels read and write: rows of any type, whose elements lie side by side. */
#pragma once

#include "core/common.h"
#include "formats/format.h"

/* What is read twice stays in the first cache if it has at most this many bytes. */
enum {
    HT_REREAD_BYTES = 1 << 14
};

typedef struct ht_rows {
    char *data;
    int64_t pitch; /* in bytes; 0 repeats one row */
    ht_dtype dtype;
} ht_rows;

/* A kernel's result, whose shape is also that of its inputs. It may be exactly one of them. */
typedef struct ht_destination {
    ht_rows at;
    int64_t rows, columns;
    ht_encoding encoding;
} ht_destination;

static inline ht_rows ht_f32_rows(const float *data, int64_t pitch)
{
    return (ht_rows){(char *)data, pitch * (int64_t)sizeof *data, HT_F32};
}

static inline char *ht_row(const ht_rows *rows, int64_t row)
{
    return rows->data + row * rows->pitch;
}

static inline ht_rows ht_rows_at(const ht_rows *rows, int64_t row, int64_t column)
{
    return (ht_rows){ht_row(rows, row) + column * ht_element_bytes(rows->dtype), rows->pitch,
                     rows->dtype};
}

static inline ht_destination ht_destination_part(const ht_destination *to, int64_t row,
                                                 int64_t rows, int64_t column, int64_t columns)
{
    return (ht_destination){ht_rows_at(&to->at, row, column), rows, columns,
                            ht_encoding_at(to->encoding, row, column)};
}

/* Whether nothing lies between the rows. */
static inline bool ht_runs_on(const ht_rows *rows, int64_t columns)
{
    return rows->pitch == columns * ht_element_bytes(rows->dtype);
}

/* Whether a kernel can take all the rows as one. */
static inline bool ht_can_join_rows(const ht_destination *to, const ht_rows *from)
{
    return ht_runs_on(&to->at, to->columns) && ht_runs_on(from, to->columns) &&
           (!to->encoding.stochastic || to->encoding.row_pitch == (uint64_t)to->columns);
}
