/* Tensors in guarded memory. Bytes between their elements hold NaN, as do fresh results. */
#ifndef TESTS_TENSORS_H
#define TESTS_TENSORS_H

#include "arrays.h"

extents shape_of(const ht_tensor *tensor);
/* In row-major order, counted in elements and in scales. */
int64_t *element_offsets(const ht_tensor *tensor);
int64_t *scale_offsets(const ht_tensor *tensor);

/* The bytes from a tensor's lowest to its highest, and how many of them lie before `data`. */
typedef struct footprint {
    int64_t bytes, before_first;
} footprint;
footprint footprint_of(const ht_tensor *tensor);

/* The exact values, scales applied. */
array values_of(const ht_tensor *tensor);
/* The same, broadcast; `absent` everywhere for a NULL tensor. */
array values_or(const ht_tensor *tensor, extents shape, double absent);
/* The same, as [rows, columns] if the tensor holds panels. */
array as_rows(const ht_tensor *tensor, ht_layout layout, int64_t columns);
/* The elements' bytes in row-major order. */
char *bytes_of(const ht_tensor *tensor);
/* Stores the nearest values that the tensor can hold. */
void set_values(const ht_tensor *tensor, array values);

/* Row-major, and ending at a guard page. */
ht_tensor dense_result(ht_dtype type, extents shape);
ht_tensor dense_input(ht_dtype type, array values);

/* A matrix that is dense, has a pitch or is transposed, at random, and ends at a guard page. */
ht_tensor matrix_input(ht_dtype type, array values);

/* These are dense, padded, sliced, permuted, reversed or misaligned at random, and lie against
 * either guard. The name describes them when the case fails. */
ht_tensor random_result(const char *name, ht_dtype type, extents shape);
ht_tensor strided_input(const char *name, ht_dtype type, array values);
/* This keeps a stride of 1 on its last axis. */
ht_tensor dense_rows_input(const char *name, ht_dtype type, array values);
/* This may also have zero strides, and scales of any kind: read it back with values_of. */
ht_tensor random_input(const char *name, ht_dtype type, array values);

/* Gives the tensor scales of a random kind, type and layout, near 1. */
void add_random_scales(ht_tensor *tensor);
void note_tensor(const char *name, const ht_tensor *tensor);

/* Any value type; the three wide ones more often. */
ht_dtype random_type(void);
ht_dtype random_fp8_type(void);
ht_dtype random_scale_type(void);
ht_activation random_activation(void);
ht_math random_math(void);
/* Mostly the default. A stream lasts for the case. */
ht_rounding random_rounding(void);

#endif
