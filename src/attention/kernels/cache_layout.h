/* Where the keys, or the values, of one key head of one sequence lie. */
#pragma once

#include "core/integers.h"
#include "formats/kernels/matrix.h"

/* Matrices that are evenly spaced: one for each head, or for each page. */
typedef struct ht_stack {
    ht_matrix first; /* its data is NULL where there is no such tensor */
    int64_t stride;  /* in bytes */
    ht_scale_axis scales;
} ht_stack;

static inline __attribute__((always_inline)) ht_matrix
ht_stack_rows(const ht_stack *stack, int64_t which, int64_t row, int64_t rows)
{
    ht_matrix matrix = ht_matrix_rows(&stack->first, row, rows);
    ht_scale_axis axis = stack->scales;
    matrix.data += which * stack->stride;
    if (matrix.scales.data)
        matrix.scales.data += ht_advance_scales(&axis, which);
    return matrix;
}

typedef struct ht_cache {
    ht_stack pages;
    ht_integers table; /* with NULL data, the first page has all the keys */
} ht_cache;

/* Goes through a cache's keys in order. It divides only once, as a page may hold a single key. */
typedef struct ht_cache_cursor {
    int64_t entry, row; /* in the table, and in that page */
} ht_cache_cursor;

static inline ht_cache_cursor ht_seek_key(const ht_cache *cache, int64_t key)
{
    int64_t page = cache->pages.first.rows;
    return key < page || !cache->table.data ? (ht_cache_cursor){0, key}
                                            : (ht_cache_cursor){key / page, key % page};
}

static inline int64_t ht_page_at(const ht_cache *cache, ht_cache_cursor at)
{
    return cache->table.data ? ht_integer(&cache->table, at.entry) : 0;
}

/* The next unbroken run of rows: at least one, and at most `most`. */
static inline __attribute__((always_inline)) ht_matrix
ht_next_run(const ht_cache *cache, ht_cache_cursor *at, int64_t most)
{
    int64_t row = at->row, left = cache->pages.first.rows - row;
    int64_t page = ht_page_at(cache, *at);
    *at = most < left ? (ht_cache_cursor){at->entry, row + most}
                      : (ht_cache_cursor){at->entry + 1, 0};
    return ht_stack_rows(&cache->pages, page, row, ht_min(most, left));
}

/* The same from `key` on, with none from `end` on. */
static inline ht_matrix ht_run_at(const ht_cache *cache, int64_t key, int64_t end)
{
    ht_cache_cursor at = ht_seek_key(cache, key);
    return ht_next_run(cache, &at, end - key);
}
