/* Checks of arguments. Each names the operation and the argument in its message. */
#pragma once

#include "core/common.h"
#include "core/error.h"

#include <halftile/tensor.h>

#include <string.h>

/* Sets of types. */
#define HT_ONLY(dtype) (UINT64_C(1) << (dtype))
#define HT_VALUE_TYPES (HT_ONLY(HT_LAST_VALUE_TYPE + 1) - HT_ONLY(HT_F32))
#define HT_SCALED_TYPES (HT_VALUE_TYPES | HT_ONLY(HT_I8)) /* those that may have scales */
#define HT_SCALE_TYPES (HT_ONLY(HT_F32) | HT_ONLY(HT_F16) | HT_ONLY(HT_BF16) | HT_ONLY(HT_E8M0))
#define HT_INTEGER_TYPES (HT_ONLY(HT_I32) | HT_ONLY(HT_I64))
#define HT_ANY_TYPE                                                                                \
    (HT_SCALED_TYPES | HT_SCALE_TYPES | HT_INTEGER_TYPES | HT_ONLY(HT_BOOL) | HT_ONLY(HT_U8))

/* A checked tensor's element count, and its extent in bytes, are at most this. So sums of a few of
 * them cannot overflow, whereas products can. */
#define HT_MAX_EXTENT (INT64_C(1) << 56)

/* A well-formed tensor of one of `types`, with or without scales. */
ht_status ht_check_tensor(const char *operation, const char *name, const ht_tensor *tensor,
                          uint64_t types);
/* Of a value type, or int8 with scales. */
ht_status ht_check_values_or_int8(const char *operation, const char *name, const ht_tensor *tensor);
/* One of `types`, without scales. */
ht_status ht_check_plain(const char *operation, const char *name, const ht_tensor *tensor,
                         uint64_t types);
/* The same, to be written: it does not overlap itself. */
ht_status ht_check_result(const char *operation, const char *name, const ht_tensor *tensor,
                          uint64_t types);

static inline bool ht_has_shape(const ht_tensor *tensor, int rank, const int64_t *shape)
{
    if (tensor->rank != rank)
        return false;
    for (int64_t axis = 0; axis < rank; axis++)
        if (tensor->shape[axis] != shape[axis])
            return false;
    return true;
}

__attribute__((cold)) void ht_report_shape(const char *operation, const char *name,
                                           const ht_tensor *tensor, int rank, const int64_t *shape);

static inline ht_status ht_check_shape(const char *operation, const char *name,
                                       const ht_tensor *tensor, int rank, const int64_t *shape)
{
    if (ht_has_shape(tensor, rank, shape))
        return HT_OK;
    ht_report_shape(operation, name, tensor, rank, shape);
    return HT_BAD_VALUE;
}

/* Checks an input and gives it stretched to a shape. */
ht_status ht_check_broadcast(const char *operation, const char *name, ht_tensor *stretched,
                             const ht_tensor *tensor, uint64_t types, int rank,
                             const int64_t *shape);

/* `options` holds the defaults. Copies the caller's over them, if any are given. */
static inline ht_status ht_read_options(const char *operation, void *options, const void *given)
{
    if (!given)
        return HT_OK;
    size_t size = *(const size_t *)options, given_size = *(const size_t *)given;
    if (given_size != size)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "options has size %zu, not %zu: start from its defaults function",
                       given_size, size);
    memcpy(options, given, size);
    return HT_OK;
}

/* An enumeration's value, from 0 to `last`. */
static inline ht_status ht_check_choice(const char *operation, const char *name, int value,
                                        int last)
{
    if (value >= 0 && value <= last)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "%s is %d, which is none of its choices", name, value);
}

static inline ht_status ht_check_math(const char *operation, ht_math math)
{
    return ht_check_choice(operation, "math", (int)math, HT_MATH_INT8);
}

static inline ht_status ht_check_activation(const char *operation, ht_activation activation)
{
    return ht_check_choice(operation, "activation", (int)activation, HT_RELU);
}

/* "partials[3]", which is slow to make: check an item without it, and again with it on failure. */
typedef struct ht_item_name {
    char text[40];
} ht_item_name;
ht_item_name ht_name_item(const char *list, size_t index);

ht_status ht_check_has_rows(const char *operation, const char *name, const ht_tensor *tensor);

static inline ht_status ht_check_rounding(const char *operation, const ht_rounding *rounding)
{
    return ht_check_choice(operation, "saturate", (int)rounding->saturate, HT_SATURATE_OFF);
}
