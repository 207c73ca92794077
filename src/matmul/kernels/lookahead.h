/* The memory that a product's next part will read. */
#ifndef HT_MATMUL_KERNELS_LOOKAHEAD_H
#define HT_MATMUL_KERNELS_LOOKAHEAD_H

#include "matmul/kernels/microkernel.h"

/* Some depth of weights that lie as the set's do, from `data` on, which may be NULL. */
INLINE prefetcher fetch_weights(const ht_panel_set *set, const char *data, int64_t depth,
                                int64_t chances)
{
    const ht_panel *panel = &set->first;
    const ht_matrix *w = &panel->w;
    if (!data)
        return (prefetcher){0};
    if (panel->is_packed) {
        int pairs = panel->kind != HT_F32_WORDS;
        int64_t step_bytes = w->column_stride << pairs, used_bytes = step_bytes * w->rows / PANEL;
        if (used_bytes + HT_CACHE_LINE <= step_bytes)
            return prefetch_runs(data, depth >> pairs, used_bytes, step_bytes, chances);
        return prefetch_runs(data, ht_ceil_div(w->rows, PANEL), depth * w->column_stride,
                             set->stride, chances);
    }
    bool along_rows = ht_abs(w->column_stride) < ht_abs(w->row_stride);
    int64_t step = along_rows ? w->column_stride : w->row_stride;
    if (step <= 0 || step > 4)
        return (prefetcher){0};
    return along_rows ? prefetch_runs(data, w->rows, depth * step, w->row_stride, chances)
                      : prefetch_runs(data, depth, w->rows * step, w->column_stride, chances);
}

/* Each part of the depth fetches its share. */
INLINE prefetcher fetch_next_block(const ht_lines *next, int64_t at, int64_t depth, int64_t whole,
                                   int64_t chances)
{
    int64_t end = ht_min(at + depth, whole);
    if (next->count == 1) {
        int64_t start = next->bytes * at / whole;
        return prefetch_runs(next->data + start, 1, next->bytes * end / whole - start, 0, chances);
    }
    int64_t first = next->count * at / whole;
    return prefetch_runs(next->data + first * next->stride, next->count * end / whole - first,
                         next->bytes, next->stride, chances);
}

#endif
