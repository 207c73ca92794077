/* Checks of arguments. Each names the operation and the argument in its message. */
#ifndef HT_CORE_CHECK_H
#define HT_CORE_CHECK_H

#include "common.h"
#include "core/error.h"

#include <halftile/tensor.h>

/* Sets of types. */
#define HT_ONLY(dtype) (UINT64_C(1) << (dtype))
#define HT_VALUE_TYPES (HT_ONLY(HT_LAST_VALUE_TYPE + 1) - HT_ONLY(HT_F32))
#define HT_SCALE_TYPES (HT_ONLY(HT_F32) | HT_ONLY(HT_F16) | HT_ONLY(HT_BF16) | HT_ONLY(HT_E8M0))
#define HT_INTEGER_TYPES (HT_ONLY(HT_I32) | HT_ONLY(HT_I64))
#define HT_ANY_TYPE (HT_VALUE_TYPES | HT_SCALE_TYPES | HT_INTEGER_TYPES | HT_ONLY(HT_BOOL))

/* A checked tensor's element count, and its extent in bytes, are at most this. So sums of a few of
 * them cannot overflow, whereas products can. */
#define HT_MAX_EXTENT (INT64_C(1) << 56)

/* A well-formed tensor of one of `types`, with or without scales. */
ht_status ht_check_tensor(const char *operation, const char *name, const ht_tensor *tensor,
                          uint64_t types);
/* The same without scales. */
ht_status ht_check_plain(const char *operation, const char *name, const ht_tensor *tensor,
                         uint64_t types);
/* The same, to be written: it does not overlap itself. */
ht_status ht_check_result(const char *operation, const char *name, const ht_tensor *tensor,
                          uint64_t types);

ht_status ht_check_shape(const char *operation, const char *name, const ht_tensor *tensor, int rank,
                         const int64_t *shape);
/* Checks an input and gives it stretched to a shape. */
ht_status ht_check_broadcast(const char *operation, const char *name, ht_tensor *stretched,
                             const ht_tensor *tensor, uint64_t types, int rank,
                             const int64_t *shape);

/* `options` holds the defaults. Copies the caller's over them, if any are given. */
ht_status ht_read_options(const char *operation, void *options, const void *given);
/* An enumeration's value, from 0 to `last`. */
ht_status ht_check_choice(const char *operation, const char *name, int value, int last);

static inline ht_status ht_check_activation(const char *operation, ht_activation activation)
{
    return ht_check_choice(operation, "activation", (int)activation, HT_RELU);
}

#endif
