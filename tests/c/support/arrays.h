/* Dense row-major float64 arrays, in which references are computed. */
#ifndef TESTS_ARRAYS_H
#define TESTS_ARRAYS_H

#include "random.h"

#include <halftile/halftile.h>

typedef struct extents {
    int rank;
    int64_t n[HT_MAX_RANK];
} extents;
#define SHAPE(...) ((extents){COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

typedef struct array {
    extents shape;
    int64_t count;
    double *at;
} array;

int64_t count_of(extents shape);
int64_t last_of(extents shape);
/* The axes of `outer`, then those of `inner`. */
extents joined(extents outer, extents inner);
/* Of the given rank, with at most `most` elements. */
extents random_shape(int rank, int64_t most);
/* A shape that broadcasts to `shape`: some axes are 1, and leading ones may be missing. */
extents random_broadcast_shape(extents shape);

array zeros(extents shape);
array filled(extents shape, double value);
array normal_array(extents shape, double deviation);
array integer_array(extents shape, int64_t low, int64_t high);
/* From doubles, at any alignment. */
array array_from(extents shape, const void *values);
#define VECTOR(...)                                                                                \
    array_from(SHAPE(COUNT_OF(((double[]){__VA_ARGS__}))), (const double[]){__VA_ARGS__})

/* Shares the values. */
array reshaped(array values, extents shape);
/* These copy. */
array broadcast(array values, extents shape);
array scaled_by(array values, double factor);
/* With HT_PANELS, [rows, columns] as [ceil(columns / 16), rows, 16]. */
array in_layout(array matrix, ht_layout layout, double padding);
array from_panels(array panels, int64_t columns);

/* Also gives the sum of the products' magnitudes. */
double dot(const double *a, const double *b, int64_t count, double *magnitude);
double norm(const double *a, int64_t count);
double distance(const double *a, const double *b, int64_t count);

/* For each index in row-major order, the sum over axes of ((index + origin) / block) * stride.
 * `blocks` and `origins` may both be NULL. */
int64_t *offset_table(extents shape, const int64_t *strides, const int64_t *blocks,
                      const int64_t *origins);

#endif
