/* What becomes of every product's sums: out = activation(scale * sums + bias + add) * gates. */
#pragma once

#include "formats/kernels/matrix.h"

/* An f32 for each column. Either may be NULL. */
typedef struct ht_column_terms {
    const float *scale, *bias;
} ht_column_terms;

static inline ht_column_terms ht_terms_from(ht_column_terms terms, int64_t column)
{
    return (ht_column_terms){terms.scale ? terms.scale + column : NULL,
                             terms.bias ? terms.bias + column : NULL};
}

typedef struct ht_epilogue {
    ht_matrix out, add; /* add.data is NULL for none */
    ht_column_terms terms;
    const float *gates; /* or NULL */
    int64_t gates_pitch;
    /* NULL; or, only if it is dense, the row of `out` and of `add` for each row of sums. */
    const int64_t *places;
    ht_activation activation;
    ht_encoding encoding;
} ht_epilogue;

static inline bool ht_is_dense_epilogue(const ht_epilogue *e)
{
    return ht_has_dense_rows(&e->out) &&
           (!e->add.data || (ht_has_dense_rows(&e->add) && !e->add.scales.data));
}

/* The usual kind, which kernels apply to sums that are still in their registers. */
typedef struct ht_plain_epilogue {
    char *data;
    ht_dtype dtype; /* f32, f16 or bf16, rounded to nearest */
    int64_t row_stride;
    ht_column_terms terms;
    const char *add; /* or NULL; of that type and stride */
    bool relu;
    bool flushes; /* so no sum is subnormal */
} ht_plain_epilogue;

/* Whether that kind can round and activate so. */
static inline bool ht_is_plain_finish(ht_dtype dtype, const ht_encoding *encoding,
                                      ht_activation activation)
{
    return !ht_is_fp8(dtype) && !encoding->stochastic && encoding->saturate != HT_SATURATE_ON &&
           (activation == HT_NO_ACTIVATION || activation == HT_RELU);
}

/* Whether that kind can stand in for a dense epilogue. */
static inline bool ht_is_plain_epilogue(const ht_epilogue *e)
{
    bool adds_alike =
        !e->add.data || (e->add.dtype == e->out.dtype && e->add.row_stride == e->out.row_stride);
    return adds_alike && !e->gates && !e->places &&
           ht_is_plain_finish(e->out.dtype, &e->encoding, e->activation);
}

typedef struct ht_epilogue_kernels {
    /* It may overwrite the sums. */
    void (*finish)(const ht_epilogue *epilogue, float *sums, int64_t pitch);
    /* For some rows and columns of a dense epilogue. The sums start with those. */
    void (*finish_part)(const ht_epilogue *dense, const float *sums, int64_t pitch, ht_range rows,
                        ht_range columns);
} ht_epilogue_kernels;
HT_DECLARE_KERNELS(ht_epilogue_kernels);
