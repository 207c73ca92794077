/* Rows of x as int8, to multiply by the codes of low-bit weights. Each part of a row is
 *
 *     x = outliers + slice 0 + slice 1 + ...        slice = code * its group's factor * step
 *
 * A slice holds what the slices before it left over. The outliers are the few elements that would
 * make a group's factor large, and stay in f32. In an exact row they also take what the last slice
 * leaves. Otherwise that is the row's error: see slice_guard.h. */
#pragma once

#include "formats/kernels/matrix.h"
#include "formats/low_bit/matrix.h"

enum {
    HT_READ_ROWS = 16, /* of x at a time */
    HT_MOST_SLICES = 8,
    HT_MOST_LEFTOVERS = 20, /* which cost as much as a slice */
    HT_MOST_OUTLIERS = HT_PART * 3 / 8
};

/* How an engine wants its slices. */
typedef struct ht_slicing {
    int slices;          /* of each part; 0 for as many as make it exact */
    int group;           /* a power of two that divides the weights' */
    int centre;          /* the code that `starts` take away */
    int largest;         /* of a rounded slice's codes */
    int first_slices;    /* of a part, which are never crossed */
    bool is_crossed;     /* see engines/int8_crossed.h */
    bool is_thin;        /* of the panels: see engines/int8_group.h */
    bool is_dealt;       /* as the weights' codes are */
    bool has_short_sums; /* in int16, of each word's first two bytes and of its last two */
    bool limits_pairs;   /* so that no two neighbours add up to more than 128 */
    float outlier_ratio; /* to the mean size; over 8 / 3 */
} ht_slicing;

typedef struct ht_int8_slice {
    _Alignas(HT_CACHE_LINE) uint32_t words[HT_PART / 4];
    /* For each group. Its sums start at minus `centre` times the sum of its codes. */
    uint32_t starts[HT_PART_GROUPS], crossed_starts[HT_PART_GROUPS];
    uint32_t factors[HT_PART_GROUPS]; /* whole: as both halves for short sums, or else as a float */
    float less_sums[HT_PART_GROUPS];  /* minus the sum of its codes, times the factor */
    float step;
    int32_t row;
} ht_int8_slice;

typedef struct ht_outlier {
    float value;
    uint16_t row, place; /* the second is that of its weights among a part's codes */
} ht_outlier;

/* One part of some rows. Both lists are in the order of the rows, and each row has a slice. */
typedef struct ht_sliced_part {
    ht_int8_slice *slices;
    ht_outlier *outliers;
    int64_t slice_count, outlier_count;
} ht_sliced_part;

/* One part of up to HT_READ_ROWS rows. */
typedef struct ht_some_of_x {
    float (*values)[HT_PART];
    int first_row, rows, columns;
} ht_some_of_x;

typedef struct ht_slice_kernels {
    /* The values are left as their errors. */
    void (*add_rows)(ht_sliced_part *to, const ht_slicing *how, const ht_some_of_x *x);
} ht_slice_kernels;
HT_DECLARE_KERNELS(ht_slice_kernels);
