/* The tuned numbers of linear and matmul. They were measured on Zen 5, the first group by
 * `make crossovers`. They may change a sum's order, but never make it follow the thread count. */
#pragma once

/* Where routes cross over. */
enum {
    HT_MOST_ROW_MAJOR_GEMV_ROWS = 12,
    HT_MOST_GROUPED_GEMV_ROWS = 6, /* the same, in bf16 and with scale groups */
    HT_MOST_COLUMN_MAJOR_GEMV_ROWS = 12,
    HT_GEMV_WORDS_PER_ROW = 16, /* along K, that repay adding up the lanes of row-major sums */
    HT_MOST_SWAPPED_COLUMNS = 8,
    HT_FEWEST_ONE_SLICE_SUMS = 256, /* that repay the guard's probes */
    HT_DEEPEST_SPARE_SLICE = 4096,
    HT_FEWEST_I16_ROWS = 32,    /* this and the next were measured on Zen 3 */
    HT_FEWEST_I16_COLUMNS = 64, /* and the same depth */
    HT_FEWEST_I16_PIXELS = 16,  /* the same two, for convolution */
    HT_FEWEST_I16_FILTERS = 32,
    HT_FEWEST_CROSSED_ROWS = 192, /* and again, against bf16 */
    HT_FEWEST_CROSSED_COLUMNS = 768,
    HT_LEAST_CROSSED_DEPTH = 384,
    HT_FEWEST_LOW_BIT_CROSSED_ROWS = 96,    /* whose scales slow bf16 */
    HT_FEWEST_LOW_BIT_CROSSED_COLUMNS = 512 /* and the same depth */
};

/* Cycles for a vector of rows of low-bit weights, 32 deep, on Zen 3; the crossed tile's and
 * bf16's are from Zen 5. The int8 engine has its own, for a slice. */
enum {
    HT_F32_ROW_COST = 16,
    HT_I16_ROW_COST = 11,
    HT_CROSSED_ROW_COST = 8,
    HT_BF16_ROW_COST = 9,
    HT_WIDENING_COST = 90 /* to words for those, beyond the decoding that slices need too */
};

/* Rounding a row of a real model's x costs as much as multiplying it by so many columns. */
enum {
    HT_SLICING_COLUMNS = 384,
    HT_DITHERING_COLUMNS = 96
};

/* What stays in the caches, in bytes. */
enum {
    HT_GROUP_BYTES = 16 << 10, /* of x, in the first beside what goes past */
    HT_CLOSE_BYTES = 32 << 10, /* in the first */
    HT_NEAR_BYTES = 256 << 10, /* in the second, beside the other operand */
    HT_SET_BYTES = 512 << 10,  /* in the second, while the other goes past */
    HT_FAR_BYTES = 1 << 20,    /* in neither */
    HT_GUARDED_BLOCK_BYTES = 6 << 20,
    HT_BLOCK_BYTES = 4 << 20 /* of packed x, which is read in order and need fit none */
};

/* Blocks and tasks. */
enum {
    HT_MC = 288,
    HT_GUARDED_MC = 576,           /* more, as each block rounds the weights again */
    HT_RESULT_LEAD_ROWS = 24,      /* by which a far result is prefetched */
    HT_MOST_STREAMING_ROWS = 40,   /* up to which the weights' memory sets a GEMM's pace */
    HT_TASK_STEPS = 16384,         /* of one row and one panel, that repay starting a task */
    HT_SLICED_TASK_WORK = 1 << 21, /* the same for the int8 routes, in multiplications */
    HT_SPLIT_K_BYTES = 256 << 10,  /* of weights, that repay a GEMV's task */
    HT_SPLIT_K_TASKS = 64,         /* are enough */
    HT_BYTES_PER_NANOSECOND = 64,  /* about the most that one core reads from memory */
    HT_STEPS_PER_NANOSECOND = 120  /* of one row and one column */
};
