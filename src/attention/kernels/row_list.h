/* Kernels that read a cache in place go through a list of its rows' addresses. So their loops, and
 * their bits, are the same for a dense cache and for pages of any size. */
#pragma once

#include "attention/kernels/cache.h"

enum {
    LISTED_TOGETHER = 16
};

static const float zero_row[HT_MAX_HEAD_SIZE];

/* It may write a vector past the `end`. */
INLINE void list_zeros(const char **rows, const char *const *end)
{
    for (; rows < end; rows += LANES / 2)
        store(rows, (f32v)((u64v){0} + (uintptr_t)zero_row));
}

/* Pads the list with zero_row to a multiple of LISTED_TOGETHER, and returns its end. */
__attribute__((unused)) APART const char **list_rows(const char **rows, const ht_cache *cache,
                                                     ht_range keys)
{
    const ht_cache own = {.pages = {{.data = cache->pages.first.data,
                                     .rows = cache->pages.first.rows,
                                     .row_stride = cache->pages.first.row_stride},
                                    .stride = cache->pages.stride},
                          cache->table};
    u64v steps = {0};
    UNROLLED_FOR (i, LANES / 2)
        steps[i] = (uint64_t)(i * own.pages.first.row_stride);
    int64_t count = ht_length(keys), key = 0;
    for (; own.table.data && own.pages.first.rows == 1 && key < count; key++)
        rows[key] =
            own.pages.first.data + ht_integer(&own.table, keys.first + key) * own.pages.stride;
    for (ht_cache_cursor at = ht_seek_key(&own, keys.first); key < count;) {
        ht_matrix run = ht_next_run(&own, &at, count - key);
        for (int64_t row = 0; row < run.rows; row += LANES / 2)
            store(rows + key + row, (f32v)(steps + (uintptr_t)(run.data + row * run.row_stride)));
        key += run.rows;
    }
    list_zeros(rows + key, rows + ht_round_up(key, LISTED_TOGETHER));
    return rows + ht_round_up(key, LISTED_TOGETHER);
}

/* Lists rows whose codes lie side by side: in place, or else copied to `buffer`. So a route can
 * take any strides, with the same bits. */
static inline void list_dense_rows(const char **rows, char *buffer, const ht_cache *cache,
                                   ht_range keys)
{
    for (ht_cache_cursor at = ht_seek_key(cache, keys.first); keys.first < keys.end;) {
        ht_matrix run = ht_next_run(cache, &at, ht_length(keys));
        ht_rows dense = ht_rows_of(&run);
        if (!ht_has_dense_rows(&run)) {
            dense = (ht_rows){buffer, run.columns * ht_element_bytes(run.dtype), run.dtype};
            buffer += run.rows * dense.pitch;
            MATRIX.gather(&dense, &run);
        }
        for (int64_t row = 0; row < run.rows; row++)
            *rows++ = ht_row(&dense, row);
        keys.first += run.rows;
    }
}
