/* The inner loops of product.c: some steps of some rows times a few vectors of a panel's columns.
 */
#ifndef HT_MATMUL_KERNELS_MICROKERNEL_H
#define HT_MATMUL_KERNELS_MICROKERNEL_H

#include "formats/weights/codes.h"
#include "matmul/kernels/gemm.h"
#include "vector/prefetcher.h"

enum {
    PANEL = SPAN_ELEMENTS,
    STRIP_COLUMNS = STRIP_VECTORS * LANES,
    TALL_ROWS = 2 * HT_STRIP_ROWS, /* of a narrow tile, which needs them to hide latency */
    STEPS_PER_FETCH = 8
};

/* Without masks, the end of a row or of a run costs more than folding or finishing saves. */
#ifdef HAS_MASKED_MOVES
#define MASKS_ARE_CHEAP true
#else
#define MASKS_ARE_CHEAP false
#endif

#ifdef HAS_BF16_NARROWING
#define ROUNDS_NAN_TO_BF16 true
#else
#define ROUNDS_NAN_TO_BF16 false
#endif

INLINE int strip_height(int64_t vectors)
{
    return 2 * vectors <= STRIP_VECTORS ? TALL_ROWS : HT_STRIP_ROWS;
}

/* Whether a strip of `height` would leave none of one or two rows, which waits on its own sums. */
INLINE bool suits_strip(int64_t left, int height)
{
    return left == height || left >= height + HT_LEAST_STRIP_ROWS;
}

/* Steps that lie side by side in each row of x, and have the same scales. */
typedef struct {
    int64_t x; /* in words, from the start of a row */
    int32_t w; /* likewise */
    int16_t steps;
    int16_t segment_end; /* in a segment's first piece: the piece after its last */
} piece;

/* A plain result, which strips of full height write from their registers. */
typedef struct {
    char *to; /* NULL to leave sums */
    int64_t stride;
    ht_dtype dtype;
    const float *bias;
    bool relu, checks, flushes, is_far;
    /* Some sum needs more care than strips take, if this is set or a column's total is not finite.
     */
    bool in_doubt;
    float *totals;
} strip_result;

typedef struct {
    const char *x; /* words, at any alignment */
    const uint32_t *w;
    int64_t rows, columns, x_stride;
    const int32_t *row_starts; /* in bytes; NULL where x_stride serves */
    const piece *pieces;
    int64_t piece_count;
    const uint64_t *used; /* NULL; or as in ht_runs, with a piece for each run from `first_run` */
    int64_t first_run;
    /* With `used`, a bit for each piece that does not follow the last in x, or start a quad. */
    uint64_t gaps;
    piece *chosen;                    /* room for the pieces of one strip */
    const float *x_scales, *w_scales; /* for pairs, or NULL; w's are [segment][PANEL] */
    float *sums, *totals;             /* the second is room for one strip */
    bool accumulate;
    strip_result result;
    prefetcher ahead, rows_ahead;
} strips;

typedef void strip_function(strips *s);

typedef struct {
    /* By the kind of words, and the vectors less one. */
    strip_function *plain[3][4];
} strip_kernels;
extern const strip_kernels HT_HERE(ht_strip_kernels);

#endif
