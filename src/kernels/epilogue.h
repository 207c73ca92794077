/* What becomes of the sums of every product: out = activation(sums + bias + add). */
#ifndef HT_KERNELS_EPILOGUE_H
#define HT_KERNELS_EPILOGUE_H

#include "kernels/matrix.h"

typedef struct ht_epilogue {
    ht_matrix out, add; /* add.data is NULL for none */
    const float *bias;  /* likewise */
    ht_activation activation;
    ht_encoding encoding;
} ht_epilogue;

static inline bool ht_is_dense_epilogue(const ht_epilogue *e)
{
    return ht_has_dense_rows(&e->out) &&
           (!e->add.data || (ht_has_dense_rows(&e->add) && !e->add.scales.data));
}

/* Finishes `rows` rows of a dense epilogue from `first` on. The sums start with that row. */
typedef void ht_row_finisher(const ht_epilogue *epilogue, const float *sums, int64_t pitch,
                             int64_t first, int64_t rows);

typedef struct ht_epilogue_kernels {
    /* It may overwrite the sums. */
    void (*finish)(const ht_epilogue *epilogue, float *sums, int64_t pitch);
    ht_row_finisher *(*finisher)(const ht_epilogue *dense);
} ht_epilogue_kernels;
HT_DECLARE_KERNELS(ht_epilogue_kernels);

#endif
