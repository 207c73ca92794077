/* A product's result, as a list of rows, and what happens to its sums on the way there. */
#pragma once

#include "core/call.h"
#include "matmul/kernels/epilogue.h"
#include "matmul/row_map.h"

typedef struct ht_result {
    int target;
    ht_tensor out, add;    /* add.data is NULL for none */
    ht_matrix scale, bias; /* likewise */
    ht_activation activation;
    ht_rounding rounding;
    ht_encoding encoding;
    bool flushes; /* subnormals */

    /* These are zero but for a product that is made a window at a time: see windows.h. */
    ht_row_map map;
    int64_t first_column;          /* of the product, which is the first of `out` */
    const struct ht_result *gates; /* dense f32, with no map, that multiply the sums */
} ht_result;

/* What a call asks to do to a product. */
typedef struct ht_result_options {
    const ht_tensor *scale, *bias, *add;
    ht_activation activation;
    ht_rounding rounding;
    ht_math math;
} ht_result_options;

/* NULL, or a vector or a matrix of this shape that lies apart from `out`. */
ht_status ht_check_bias(const char *operation, const char *name, ht_matrix *checked,
                        const ht_tensor *bias, const ht_tensor *out, int rank,
                        const int64_t *shape);
/* `out` is checked already, and has at least one axis. */
ht_status ht_check_product_result(const ht_call *call, ht_result *result, const ht_tensor *out,
                                  const ht_result_options *options);
/* Advances the stream, so call it only once nothing can fail. */
void ht_start_result(ht_result *result);
/* Flushes subnormals for the rest of a product with a bf16 result, as some CPUs are slow on them.
 * Not under scales, or if it `rounds` to int16, where one could stand for a normal value; nor with
 * an f16 or FP8 operand, where they hardly arise. */
void ht_flush_if_harmless(ht_call *call, ht_result *result, const ht_tensor *x, const ht_tensor *w,
                          ht_math math, bool rounds);

/* Sums for some columns of the result. */
typedef struct ht_sums {
    float *values;
    int64_t pitch, column, columns;
    ht_column_terms terms; /* from ht_read_terms */
} ht_sums;

/* Room for the terms of at most so many columns. */
float *ht_take_terms(ht_arena *arena, int64_t columns);
/* Only experts have a bias for each batch. */
ht_column_terms ht_read_terms(const ht_result *result, float *room, int64_t batch, int64_t column,
                              int64_t columns);
/* Reads `add` in place of the sums' values, for rows from `first` on. Returns them, or NULL. */
const float *ht_read_addends(const ht_result *result, const ht_sums *to, int64_t first,
                             int64_t rows);
/* For as many of `rows` rows from `first` on as one epilogue can reach. */
void ht_place_epilogue(ht_epilogue *epilogue, const ht_result *result, const ht_sums *sums,
                       int64_t first, int64_t rows);
/* Writes `rows` rows from `first` on, and moves the sums past them. */
void ht_finish_rows(const ht_result *result, ht_sums *sums, int64_t first, int64_t rows);
