/* The names of the types. */
#include "core/common.h"

#include <string.h>

static const char *const names[] = {
    [HT_F32] = "float32",
    [HT_F16] = "float16",
    [HT_BF16] = "bfloat16",
    [HT_E4M3FN] = "float8_e4m3fn",
    [HT_E5M2] = "float8_e5m2",
    [HT_E4M3FNUZ] = "float8_e4m3fnuz",
    [HT_E5M2FNUZ] = "float8_e5m2fnuz",
    [HT_E8M0] = "float8_e8m0fnu",
    [HT_BOOL] = "bool",
    [HT_I32] = "int32",
    [HT_I64] = "int64",
    [HT_I8] = "int8",
    [HT_U8] = "uint8",
};
enum {
    TYPE_COUNT = sizeof names / sizeof *names
};

const char *ht_dtype_name(ht_dtype dtype)
{
    return (unsigned)dtype < TYPE_COUNT ? names[dtype] : NULL;
}

ht_dtype ht_dtype_from_name(const char *name)
{
    for (int dtype = 0; name && dtype < TYPE_COUNT; dtype++)
        if (names[dtype] && strcmp(names[dtype], name) == 0)
            return (ht_dtype)dtype;
    return HT_NO_TYPE;
}

size_t ht_dtype_size(ht_dtype dtype)
{
    return ht_dtype_name(dtype) ? (size_t)ht_element_bytes(dtype) : 0;
}
