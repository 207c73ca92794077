/* Weights of 4 to 8 bits. Each format decodes to unsigned bytes, its codes, and along K each group
 * of them shares a scale:
 *
 *     weight = (code - zero) * scale - min
 *
 * To add one, write a header beside this as block.h describes, and give it a row here and an
 * include in run.h. It is then cast, packed and multiplied like the others. */
#pragma once

#include "core/common.h"

enum {
    HT_RUN = 32 /* codes are decoded so many at a time */
};

/* A format's flags. */
enum {
    HT_OWN_SCALES = 1, /* its blocks hold them; or else they are a tensor apart */
    HT_HAS_MINS = 2,
    HT_IS_DEALT = 4, /* each eight codes come out as the even ones, and then the odd */
    HT_IS_E2M1 = 8   /* whose values are whole numbers of halves */
};

/* A group of 0 is the caller's to choose. Codes go up to `top`. */
// clang-format off
#define HT_EACH_LOW_BIT_FORMAT(X)                                                                  \
    /* format        file        name     block bytes group zero top  flags */                     \
    X(HT_INT8,       int8,       "int8",  1,    1,    0,    128, 255, 0)                           \
    X(HT_UINT8,      uint8,      "uint8", 1,    1,    0,    128, 255, 0)                           \
    X(HT_INT4,       int4,       "int4",  2,    1,    0,    8,   15,  HT_IS_DEALT)                 \
    X(HT_MXFP4,      fp4,        "mxfp4", 32,   16,   32,   12,  24,  HT_IS_DEALT | HT_IS_E2M1)    \
    X(HT_NVFP4,      fp4,        "nvfp4", 16,   8,    16,   12,  24,  HT_IS_DEALT | HT_IS_E2M1)    \
    X(HT_Q8_0,       q8_0,       "Q8_0",  32,   34,   32,   128, 255, HT_OWN_SCALES)               \
    X(HT_Q4_0,       q4_0,       "Q4_0",  32,   18,   32,   8,   15,  HT_OWN_SCALES)               \
    X(HT_Q5_0,       q5_0,       "Q5_0",  32,   22,   32,   16,  31,  HT_OWN_SCALES)               \
    X(HT_Q4_K,       q4_k,       "Q4_K",  256,  144,  32,   0,   15,  HT_OWN_SCALES | HT_HAS_MINS) \
    X(HT_Q5_K,       q5_k,       "Q5_K",  256,  176,  32,   0,   31,  HT_OWN_SCALES | HT_HAS_MINS) \
    X(HT_Q6_K,       q6_k,       "Q6_K",  256,  210,  16,   32,  63,  HT_OWN_SCALES)               \
    X(HT_GGUF_MXFP4, gguf_mxfp4, "MXFP4", 32,   17,   32,   12,  24,  HT_OWN_SCALES)
// clang-format on

#define HT_LOW_BIT_ENUMERATOR(format, ...) format,
typedef enum ht_low_bit_format {
    HT_EACH_LOW_BIT_FORMAT(HT_LOW_BIT_ENUMERATOR) HT_LOW_BIT_FORMATS
} ht_low_bit_format;

typedef struct ht_low_bit_traits {
    const char *name;
    int block, block_bytes, group, zero, top, flags;
} ht_low_bit_traits;

#define HT_LOW_BIT_TRAITS(format, file, ...) [format] = {__VA_ARGS__},
__attribute__((unused)) static const ht_low_bit_traits ht_low_bit_formats[] = {
    HT_EACH_LOW_BIT_FORMAT(HT_LOW_BIT_TRAITS)};

static inline bool ht_has_flag(ht_low_bit_format format, int flag)
{
    return ht_low_bit_formats[format].flags & flag;
}

/* Of a row's first `columns` codes. */
static inline int64_t ht_low_bit_bytes(ht_low_bit_format format, int64_t columns)
{
    const ht_low_bit_traits *traits = &ht_low_bit_formats[format];
    return ((columns + traits->block - 1) >> __builtin_ctz((unsigned)traits->block)) *
           traits->block_bytes;
}
