/* Reading keys and values as f32, and asking for them ahead of time. */
#pragma once

#include "attention/kernels/task.h"
#include "vector/span.h"

#define MATRIX HT_HERE(ht_matrix_kernels)

/* As f32, and padded with zeros to whole vectors. */
static inline void read_padded(float *to, int64_t pitch, const ht_matrix *rows)
{
    for (int64_t row = 0; row < rows->rows && rows->columns % LANES; row++)
        store(to + row * pitch + rows->columns / LANES * LANES, splat(0));
    MATRIX.read(to, pitch, rows);
}

static inline void read_cache(float *to, int64_t pitch, const ht_cache *cache, int64_t key,
                              int64_t count)
{
    ht_cache_cursor at = ht_seek_key(cache, key);
    for (int64_t done = 0; done < count;) {
        ht_matrix run = ht_next_run(cache, &at, count - done);
        read_padded(to + done * pitch, pitch, &run);
        done += run.rows;
    }
}

/* Into the second-level cache. */
INLINE void prefetch_rows(const ht_matrix *rows)
{
    int64_t bytes = ht_has_dense_rows(rows) ? rows->columns * rows->column_stride : 0;
    for (int64_t row = 0; row < rows->rows; row++) {
        const char *start = rows->data + row * rows->row_stride;
        for (int64_t at = -(int64_t)((uintptr_t)start % HT_CACHE_LINE); at < bytes;
             at += HT_CACHE_LINE)
            __builtin_prefetch(start + ht_max(at, 0), 0, 2);
    }
}

INLINE void prefetch_cache(const ht_cache *cache, int64_t key, int64_t end)
{
    for (ht_cache_cursor at = ht_seek_key(cache, key); key < end;) {
        ht_matrix run = ht_next_run(cache, &at, end - key);
        prefetch_rows(&run);
        key += run.rows;
    }
}
