/* An engine is one kind of multiplication. It says how both operands become its 32-bit words, and
 * multiplies them in register tiles of `mr` rows by `nr` columns.
 *
 * A step is one word along K. A panel is the words of `panel_width` rows of w, step by step:
 *
 *     x    words[row * pitch + step]
 *     w    words[step * panel_width + row]
 */
#pragma once

#include "core/prefetcher.h"
#include "formats/weights/matrix.h"
#include "matmul/kernels/epilogue.h"

enum {
    HT_MR = 6,
    HT_TALL_MR = 2 * HT_MR, /* of a tile half as wide, which needs them to hide latency */
    HT_LEAST_MR = 3,        /* fewer would wait on their own sums for as long */
    HT_KC = 512,            /* the most elements along K that are made into words at a time */
    HT_STEPS_PER_PREFETCH = 8,
    HT_FINEST_SCALE_GROUP = 32, /* that is applied to sums */
    HT_MOST_SCALE_GROUPS = HT_KC / HT_FINEST_SCALE_GROUP + 1,
    HT_SPARE_STEPS = 16, /* that packing may overwrite after a panel's words */
    HT_STAGING_BYTES = 168 * 1024
};

/* Some rows of x as words. */
typedef struct ht_packed_rows {
    char *words;
    int64_t stride;      /* in bytes */
    float *scales;       /* NULL, or for each row */
    int64_t scale_pitch; /* if not 0, each HT_KC elements have their own, so far apart */
    int64_t part_stride; /* in bytes, from a row's record to that of its next part */
    int64_t first;       /* the first element's place along K */
} ht_packed_rows;

/* A panel as words. */
typedef struct ht_panel {
    const uint32_t *words;
    const float *scales; /* NULL, or [scale group][panel_width], for the sums */
    const float *mins;   /* NULL, or the same, to take from each of the group's weights */
} ht_panel;

/* Where a panel is made, unless it is words already. */
typedef struct ht_panel_room {
    void *words;
    float *scales;
    void *staging;      /* HT_STAGING_BYTES, which are free again afterwards */
    int64_t first;      /* the first element's place along K */
    const float *gains; /* NULL, or the epilogue's scales, by which a guarded engine weighs noise */
} ht_panel_room;

/* Steps that lie side by side in each row of x, and in one scale group. */
typedef struct ht_piece {
    int64_t x; /* in words, from the start of a row */
    int32_t w; /* likewise, of the panel */
    int16_t steps;
    int16_t group_end; /* in a scale group's first piece: the piece after its last */
} ht_piece;

/* Some steps of some rows times a panel. */
typedef struct ht_tiles {
    int64_t rows, columns;
    const char *x; /* at any alignment */
    int64_t x_stride;
    const int32_t *row_starts; /* in bytes; NULL where the stride serves */
    const float *x_scales;
    ht_panel w;
    const ht_piece *pieces;
    int64_t piece_count;

    float *sums;           /* [row][panel_width], with room for HT_LEAST_MR rows */
    bool accumulates;      /* onto the sums that are there */
    ht_plain_epilogue out; /* which it may apply, unless the data is NULL */
    /* Results and addends that tiles prefetch, one run for each row; of no bytes for none. */
    ht_memory_runs far[2];
    ht_prefetcher w_ahead, x_ahead;
    double *noise; /* for a guarded engine: the variance of each row's errors, over the panel */
} ht_tiles;

/* For a constant number of rows from `first` on. */
static inline __attribute__((always_inline)) void ht_prefetch_results(const ht_tiles *t,
                                                                      int64_t first, int rows)
{
    for (int i = 0; i < 2 && t->far[i].bytes; i++) {
        const ht_memory_runs runs = t->far[i];
        for (int64_t at = 0; at < runs.bytes; at += HT_CACHE_LINE)
#pragma GCC unroll 12
            for (int row = 0; row < rows; row++)
                ht_prefetch(NULL, (int64_t)(runs.start + (uintptr_t)at +
                                            (uintptr_t)(first + row) * (uintptr_t)runs.stride));
    }
}

typedef struct ht_engine {
    const char *route;
    ht_weight_format words;
    bool is_fast;    /* on this instruction set; if not, it must not multiply */
    bool is_guarded; /* it tells each row's noise, and finishes no rows */
    bool is_crossed; /* its tile is vector/crossed_tile.h's */
    int64_t nr, panel_width;
    /* Elements along K that are summed in registers. The short is for a panel that should stay in
     * the first cache, and the long for one that was packed beforehand. */
    int64_t kc, short_kc, long_kc;
    /* If not 0, each part of a row and of a panel is a record of the engine's own, of this size. */
    int64_t row_bytes, panel_bytes;

    /* It may overwrite a vector after each row, and has HT_STAGING_BYTES. */
    void (*pack_x)(const ht_packed_rows *to, const ht_matrix *x, void *staging);
    /* For at most `panel_width` rows of w, and HT_KC along K unless they are words already. */
    void (*pack_w)(ht_panel *panel, const ht_panel_room *room, const ht_weight_matrix *w);
    /* From f32 words to pairs; for int16, HT_KC steps at most. False if they cannot hold the
     * values. */
    bool (*pair_steps)(const ht_panel_room *to, const float *from, int64_t steps);
    /* Returns how many of the first rows it has finished; the others are left as sums. A scaled sum
     * that is in doubt is never finished, and is left not finite. */
    int64_t (*multiply)(ht_tiles *tiles);
} ht_engine;

typedef ht_engine ht_f32_engine, ht_bf16_engine, ht_i16_engine, ht_guarded_engine;
HT_DECLARE_KERNELS(ht_f32_engine);
HT_DECLARE_KERNELS(ht_bf16_engine);
HT_DECLARE_DOT_KERNELS(ht_i16_engine);
HT_DECLARE_DOT_KERNELS(ht_guarded_engine);

static inline int64_t ht_panel_width(int target)
{
    return ht_f32_engine_by_target[target]->panel_width;
}

static inline int64_t ht_steps_in(int64_t depth, ht_weight_format words)
{
    return words == HT_F32_CODES ? depth : (depth + 1) >> 1;
}

/* How often `multiply` prefetches at least, in HT_TALL_MR rows of a panel. */
static inline int64_t ht_prefetch_chances(const ht_engine *engine, int64_t columns, int64_t steps)
{
    int64_t halves = (columns - 1) >> (__builtin_ctzll((uint64_t)engine->nr) - 1);
    return (halves + 1) * ht_ceil_div(steps, HT_STEPS_PER_PREFETCH << engine->is_crossed);
}
