/* How floating-point weights are stored. A weight is its code times its scale, and a format says
 * how codes lie.
 *
 * To add one, write a header beside this that defines load_<file>_codes as run.h describes, and
 * give it a row and an include here. Shared templates make its GEMV loops and its packer. */
#pragma once

#include "formats/kernels/matrix.h"

/* The axes of w [N, K] along which a format's codes can be loaded. */
enum {
    HT_ALONG_K = 1,
    HT_ALONG_N = 2,
    HT_EITHER_AXIS = HT_ALONG_K | HT_ALONG_N
};

/* The value types come first, in their order. `type` is one that holds every code. */
// clang-format off
#define HT_EACH_WEIGHT_FORMAT(X, argument)                                                         \
    /*          format             file   type         bytes axes */                               \
    X(argument, HT_F32_CODES,      dense, HT_F32,      4,    HT_EITHER_AXIS)                       \
    X(argument, HT_F16_CODES,      dense, HT_F16,      2,    HT_EITHER_AXIS)                       \
    X(argument, HT_BF16_CODES,     dense, HT_BF16,     2,    HT_EITHER_AXIS)                       \
    X(argument, HT_E4M3FN_CODES,   fp8,   HT_E4M3FN,   1,    HT_EITHER_AXIS)                       \
    X(argument, HT_E5M2_CODES,     fp8,   HT_E5M2,     1,    HT_EITHER_AXIS)                       \
    X(argument, HT_E4M3FNUZ_CODES, fp8,   HT_E4M3FNUZ, 1,    HT_EITHER_AXIS)                       \
    X(argument, HT_E5M2FNUZ_CODES, fp8,   HT_E5M2FNUZ, 1,    HT_EITHER_AXIS)                       \
    X(argument, HT_BF16_PAIRS,     pairs, HT_BF16,     2,    HT_ALONG_N)                           \
    X(argument, HT_I16_PAIRS,      pairs, HT_F32,      2,    HT_ALONG_N)
// clang-format on

#define HT_FORMAT_ENUMERATOR(argument, format, ...) format,
typedef enum ht_weight_format {
    HT_NO_FORMAT,
    HT_EACH_WEIGHT_FORMAT(HT_FORMAT_ENUMERATOR, )
    /* These two have no loops of their own: */
    HT_LOW_BIT_CODES, /* see low_bit/table.h */
    HT_I8_CODES /* of strides or scales that those cannot have, which are read as any matrix */
} ht_weight_format;
_Static_assert((int)HT_E5M2FNUZ_CODES == (int)HT_LAST_VALUE_TYPE, "a value type lacks its row");

#ifdef HT_TARGET
#include "formats/weights/dense.h"
#include "formats/weights/fp8.h"
#include "formats/weights/pairs.h"
#endif
