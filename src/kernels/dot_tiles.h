/* Products whose lanes run along the sum, so that few columns leave none of them empty. Little is
 * prepared, which also suits products that are small. */
#ifndef HT_KERNELS_DOT_TILES_H
#define HT_KERNELS_DOT_TILES_H

#include "kernels/matrix.h"

enum {
    HT_DOTTED_ROWS = 16 /* of x, that are read at a time */
};

/* In floats, of the rows that an operand is copied to. */
static inline int64_t ht_dotted_pitch(int64_t depth)
{
    return ht_round_up(depth, 32) + 16;
}

typedef struct ht_dotting {
    bool accumulates;
    bool streams; /* the operand with more rows comes from a far cache, or from memory */
} ht_dotting;

typedef struct ht_dot_tile_kernels {
    int64_t lanes;
    /* Sets sums[x->rows][w->rows] to x times the transpose of w, or adds that to them. It spoils up
     * to three floats after each row. A sum's bits do not depend on the other rows of x or of w.
     * The scratch holds the copies of w's rows and of HT_DOTTED_ROWS more. */
    void (*multiply)(float *sums, int64_t pitch, const ht_matrix *x, const ht_matrix *w,
                     ht_dotting how, float *scratch);
} ht_dot_tile_kernels;
HT_DECLARE_KERNELS(ht_dot_tile_kernels);

#endif
