/* Attention's tuned numbers, measured on Zen 5 by the benchmark's attention and many-cores
 * families. No promise rests on them; the limits that keep the promise are in the kernels, beside
 * their reasons. */
#pragma once

enum {
    /* Routes. Packing a key for int16 costs what so many queries save on it, packing a query what
     * so many keys save, and a task's start what so many scores save. */
    HT_KEY_COST = 20,
    HT_QUERY_COST = 18,
    HT_START_COST = 1200,
    HT_COSTS_AGAINST_BF16 = 9,   /* times those, as int16 saves so much less on bf16 than on f32 */
    HT_MOST_DECODE_QUERIES = 24, /* on a key head */

    /* Split-K. It is needed with so few queries on a key head, in f32, or so few in all. */
    HT_SPLIT_GROUP_QUERIES = 64,
    HT_SPLIT_SEQUENCE_QUERIES = 768,
    HT_SPLIT_KEYS = 768, /* the most in the first case; the second has twice as many */
    /* The first aims at a multiple of so many splits, if each has enough work to repay a task. */
    HT_SPLITS_WANTED = 64,
    HT_FEWEST_SPLIT_KEYS = 256,
    HT_LEAST_SPLIT_NANOSECONDS = 11000, /* by the plan's estimate, which is for a slower CPU */
    HT_JOINED_SPLITS = 8,               /* at a time */

    /* Decode's tasks take several key heads, up to so many queries in all, where one head's keys
     * lie in runs that are shorter than this. */
    HT_MOST_TASK_KEY_HEADS = 32,
    HT_MOST_TURN_QUERIES = 64,
    HT_SHORT_RUN_BYTES = 32 * 1024,

    /* Prefill's tasks. The queries and sums in flight should stay in the second-level cache. */
    HT_QUERY_BLOCK_BYTES = 640 * 1024,
    HT_FEWEST_TASK_QUERIES = 32,
    HT_MOST_TASKS_PER_WORKER = 4, /* that are made only to even out the work */

    /* Kernels. Keys are packed 96 at a time, which with a tile's scores fills the first cache. */
    HT_BLOCK_KEYS = 96,
    HT_PIECE_KEYS = 32,                /* in decode, the unit of splits and of skipping */
    HT_PREFETCHED_BYTES = 6144,        /* in decode, ahead of the row in use */
    HT_JOINTLY_PREFETCHED_BYTES = 768, /* the most, of one key in neighbouring heads */
    HT_LONE_PAIR_COST = 7 /* of one query and one heavy key, in pairs of a whole product */
};

/* A query tops up its floors while it has room for the noise of fewer blocks than this. */
#define HT_ROOM_IN_BLOCKS 12.0F
/* Values are uneven if u times their floor, as a share of their peak, is under this. Gaussian
 * values in f16 have five times as much. */
#define HT_UNEVEN_FLOOR 4.5e-6F
/* A block whose scores are not bounded by this is seldom worth skipping on trial. */
#define HT_LOW_SCORE (-1000.0F)
