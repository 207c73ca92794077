/* Reads and packs low-bit weights, a strip at a time. low_bit/matrix.h has the words. */
#pragma once

#include "core/kernels.h"
#include "formats/low_bit/matrix.h"

enum {
    HT_STRIP_SCRATCH_BYTES = 34 * 1024
};

typedef struct ht_strip_kernels {
    int64_t lanes;
    /* to[column * pitch + row], for whole strips. */
    void (*read_values)(float *to, int64_t pitch, const ht_low_bit_window *w, void *scratch);
    /* The same for code - zero, from a part's start. Their scales go to scales[group * pitch +
     * row], in the kernels' groups. Weights with mins are read a part at a time. Their zero is
     * run.h's nearest_zero, and the rest of each min comes HT_PART_RUNS groups after its scale. */
    void (*read_codes)(float *to, float *scales, int64_t pitch, const ht_low_bit_window *w,
                       void *scratch);
    /* One strip of weights that lie as rows. */
    void (*pack)(const ht_low_bit *packed, const ht_low_bit *w, int64_t matrix, int64_t row);
} ht_strip_kernels;
HT_DECLARE_KERNELS(ht_strip_kernels);

#ifdef HT_TARGET
#include "formats/low_bit/block.h"

enum {
    PART_WORDS = HT_PART / 4,
    /* Parts that are fetched together. In most formats so many make whole vectors of bytes. */
    FETCHED_PARTS = 4,
    MOST_FETCHED_GROUPS = FETCHED_PARTS * HT_PART_GROUPS,
    MOST_FETCHED_WORDS = FETCHED_PARTS * HT_PART / RUN * 34 / 4
};

/* Some parts of a strip, as they are stored. */
typedef struct fetched_strip {
    const ht_low_bit *w;
    ht_range columns;
    const char *words;
    f32v scales[MOST_FETCHED_GROUPS], zeros[MOST_FETCHED_GROUPS];
    u32v room[MOST_FETCHED_WORDS + LANES];
} fetched_strip;

/* From a part's start on, as many columns as there are, and as fit. The last row fills the lanes
 * that are left. */
#define fetch_strip HT_HERE(ht_fetch_strip)
void fetch_strip(fetched_strip *to, const ht_low_bit *w, int64_t matrix, int64_t row,
                 ht_range columns);

/* Where a column's code lies among a part's bytes. */
INLINE int place_of_code(int column, bool is_dealt)
{
    return is_dealt ? (column & ~7) | (column & 1) << 2 | (column >> 1 & 3) : column;
}

#endif
