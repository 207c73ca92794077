/* The product of a block of rows and a panel of weights, on the register tile.
 * A panel is `panel_width` rows of w [N, K]. Both operands are first turned into words:
 *
 *     x    words[row * pitch + step]
 *     w    words[step * panel_width + row]
 *
 * where a step is one f32 along K, or a pair of bf16 or int16. */
#ifndef HT_MATMUL_KERNELS_GEMM_H
#define HT_MATMUL_KERNELS_GEMM_H

#include "matmul/kernels/epilogue.h"

typedef enum ht_words {
    HT_F32_WORDS,
    HT_I16_PAIRS,
    HT_BF16_PAIRS
} ht_words;

enum {
    HT_STRIP_ROWS = 6, /* of x, in one tile */
    HT_LEAST_STRIP_ROWS = 3,
    HT_MOST_SKIPPED_RUNS = 64,
    HT_BLOCK_ROWS = 288, /* the most in a block that has scales or runs */
    HT_I16_BLOCK = 512,  /* elements along K that share an int16 scale */
    HT_MOST_PART_STEPS = 1024,
    HT_MOST_SET_PANELS = 16,
    HT_FINEST_PAIR_SEGMENT = 32,
    HT_PANEL_WORDS_BYTES = 168 * 1024,
    HT_PANEL_SCRATCH_BYTES = HT_PANEL_WORDS_BYTES + 352 * 1024
};

/* Rows that each lie in `count` runs of `bytes`, at the row's start plus the run's. */
typedef struct ht_runs {
    const int32_t *row_starts, *run_starts; /* in bytes */
    const uint64_t *used; /* NULL; or for each row, a bit for each run that is not all zeros */
    int64_t count, bytes;
} ht_runs;

/* Evenly spaced stretches of memory. */
typedef struct ht_lines {
    const char *data;
    int64_t count, bytes, stride;
} ht_lines;

/* Rows are padded with zeros to whole words, and there are at least HT_LEAST_STRIP_ROWS to read. */
typedef struct ht_row_block {
    ht_words kind;
    int64_t rows, pitch;
    uint32_t *words;
    /* NULL, or [HT_BLOCK_ROWS]: for int16, one such set for each HT_I16_BLOCK elements. */
    float *scales;
    ht_lines
        next; /* the source of the next block, which is fetched early if the weights need not be */
    ht_runs runs; /* of whole words; if there are any, they stand in for the pitch */
    /* NULL; or in place of the words, the rows where they lie, dense and unscaled. If they are not
     * words, the kernel makes them so, a few rows at a time. */
    const ht_matrix *source;
    bool is_far; /* so the source is fetched early */
} ht_row_block;

typedef enum ht_panel_use {
    HT_REUSED,   /* by many rows */
    HT_STREAMED, /* past so few that memory sets the pace */
    HT_NEAR      /* the weights are small beside x, which is fetched early in their place */
} ht_panel_use;

typedef struct ht_panel {
    /* For pairs, `data` holds words as above, and the strides say only where each step starts. */
    ht_matrix w;
    ht_words kind;  /* HT_F32_WORDS stands for a plain matrix of any type */
    bool is_packed; /* each step has a whole panel's lanes, and follows the last */
    ht_panel_use use;
    bool is_finite;   /* known to be, as words */
    const char *next; /* the data of the panel that will probably follow, to be fetched early */
} ht_panel;

/* Neighbouring panels, which each row goes through at once. */
typedef struct ht_panel_set {
    ht_panel first; /* but with the rows of all; `next` is the next set's */
    int64_t stride; /* bytes from each panel to the next */
    /* The elements that are summed in registers: HT_I16_BLOCK for int16, and no more for others
     * unless they are words already, with no segments. */
    int64_t part_depth;
} ht_panel_set;

/* Each panel's are [rows of x][panel_width]. The rows before `sound` need nothing more. The others
 * are left as sums, and those that are not finite must be made again in f32: some of w got a NaN
 * scale as int16, or a sum of scaled bf16 pairs may have left f32's range. */
typedef struct ht_set_sums {
    float *values;
    int64_t stride;
    int64_t sound[HT_MOST_SET_PANELS]; /* before a call: all the rows, or else 0 */
} ht_set_sums;

/* The steps of a panel whose words stay in the first cache. */
static inline int64_t ht_close_steps(int64_t panel_width)
{
    return ht_min(8192 / panel_width, 256);
}

static inline void ht_next_panel(ht_panel *panel, int64_t bytes, int64_t rows)
{
    panel->w.data += bytes;
    if (panel->w.scales.data)
        panel->w.scales.data += ht_advance_scales(&panel->w.scales.rows, rows);
}

typedef struct ht_words_kernels {
    /* The codes of dense rows, to rows `pitch` bytes apart: as bf16, or as f32 from FP8 that has no
     * table. */
    void (*copy_rows)(void *to, int64_t pitch, bool to_bf16, const ht_matrix *from);
    /* The codes of a matrix, each of which a bf16 holds exactly, to rows `pitch` elements apart. */
    void (*read_bf16)(void *to, int64_t pitch, const ht_matrix *from);
    /* To rows `pitch` bytes apart, from rows that are `step` apart, whatever their row_starts. It
     * may read and write up to a vector too much. */
    void (*gather_runs)(char *to, int64_t pitch, int64_t rows, const char *from, int64_t step,
                        const ht_runs *runs);
    /* The scale of each row of a matrix whose scales do not change along a row. */
    void (*read_row_scales)(float *to, const ht_matrix *from);
} ht_words_kernels;
HT_DECLARE_KERNELS(ht_words_kernels);

typedef struct ht_pairs_kernels {
    /* Sets int16 rows from `first` on. A part that is not finite, or whose squares leave the range
     * of f32, gets a NaN scale; the result says whether there was none. */
    bool (*quantize_rows)(const ht_row_block *to, int64_t first, const ht_matrix *f32_rows);
    /* Turns f32 words of a panel into pairs; `to` may be `from`. For int16 there are at most
     * HT_I16_BLOCK steps, and scales are made as above. */
    bool (*pair_panel)(void *to, float *scales, const float *from, int64_t steps, ht_words kind);
} ht_pairs_kernels;
HT_DECLARE_KERNELS(ht_pairs_kernels);

typedef struct ht_panel_kernels {
    /* The words of a panel: in place if it is packed so, and else of at most HT_I16_BLOCK columns.
     * Pairs leave their scales, [segment][panel_width], in `*scales`, or else set it to NULL. */
    const uint32_t *(*read_panel)(void *scratch, const float **scales, const ht_panel *from,
                                  ht_words kind);
} ht_panel_kernels;
HT_DECLARE_KERNELS(ht_panel_kernels);

typedef struct ht_product_kernels {
    int64_t panel_width;
    bool has_bf16_pairs, has_i16_pairs; /* where they are faster than f32 */
    /* Sets the sums, or adds to them, or else finishes them with a dense epilogue. The scratch has
     * HT_PANEL_SCRATCH_BYTES, and room for a part's words of each panel but one. */
    void (*multiply_set)(ht_set_sums *sums, bool accumulate, const ht_row_block *x,
                         const ht_panel_set *w, const ht_epilogue *epilogue, void *scratch);
} ht_product_kernels;
HT_DECLARE_KERNELS(ht_product_kernels);

#endif
