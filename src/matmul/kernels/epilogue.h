/* What becomes of the sums of every product: out = activation(sums + bias + add). */
#ifndef HT_MATMUL_KERNELS_EPILOGUE_H
#define HT_MATMUL_KERNELS_EPILOGUE_H

#include "formats/kernels/matrix.h"

typedef struct ht_epilogue {
    ht_matrix out, add; /* add.data is NULL for none */
    const float *bias;  /* likewise */
    ht_activation activation;
    ht_encoding encoding;
    bool is_far;  /* from the caches, so it is best fetched early */
    bool flushes; /* if so, no sum is subnormal */
} ht_epilogue;

static inline bool ht_is_dense_epilogue(const ht_epilogue *e)
{
    return ht_has_dense_rows(&e->out) &&
           (!e->add.data || (ht_has_dense_rows(&e->add) && !e->add.scales.data));
}

static inline void ht_move_epilogue(ht_epilogue *e, int64_t columns)
{
    e->out.data += columns * e->out.column_stride;
    e->add.data = e->add.data ? e->add.data + columns * e->add.column_stride : NULL;
    e->bias = e->bias ? e->bias + columns : NULL;
    e->encoding.position += (uint64_t)columns;
}

/* The usual kind: a wide result rounded to nearest, with at most an `add` of its own type and a
 * ReLU. */
static inline bool ht_is_plain_epilogue(const ht_epilogue *e)
{
    return !ht_is_fp8(e->out.dtype) && !e->encoding.stochastic &&
           e->encoding.saturate != HT_SATURATE_ON &&
           (e->activation == HT_NO_ACTIVATION || e->activation == HT_RELU) &&
           (!e->add.data || e->add.dtype == e->out.dtype);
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
