/* Statuses, and the options that several operations share. */
#ifndef HALFTILE_BASE_H
#define HALFTILE_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HT_VERSION "0.1.0"

#ifdef __cplusplus
#define HT_API extern "C" __attribute__((visibility("default")))
#else
#define HT_API __attribute__((visibility("default")))
#endif

typedef enum ht_status {
    HT_OK = 0,
    HT_BAD_VALUE,    /* a shape, an option, an overlap or an environment variable */
    HT_BAD_TYPE,     /* a tensor of a type that the argument does not take */
    HT_NO_RESOURCES, /* memory could not be had */
} ht_status;

/* Why this thread's last failed call failed: "ht_linear: x has 64 columns but w has 32". */
HT_API const char *ht_last_error(void);

/* The HT_VERSION of the library that is loaded. */
HT_API const char *ht_version(void);

/* Random bits for stochastic rounding. An element's bits are a hash of `seed` and of `offset` plus
 * its row-major index in the result, the same on every machine and in every release. A successful
 * call advances `offset`, atomically, by the elements in its result. */
typedef struct ht_stream {
    uint64_t seed;
    uint64_t offset;
} ht_stream;

/* What becomes of a value too large for the result's type. NaN always stays NaN. */
typedef enum ht_saturate {
    HT_SATURATE_AUTO, /* finite values clamp for FP8 results only; infinity is never hidden */
    HT_SATURATE_ON,   /* finite values and infinity clamp to the largest finite value */
    HT_SATURATE_OFF,  /* both become infinity, or NaN where the type has none */
} ht_saturate;

typedef struct ht_rounding {
    ht_stream *stochastic; /* NULL, the default, rounds to nearest with ties to even */
    ht_saturate saturate;  /* default HT_SATURATE_AUTO */
} ht_rounding;

typedef enum ht_activation {
    HT_NO_ACTIVATION,
    HT_GELU_TANH, /* the IPU's */
    HT_GELU,      /* by erf */
    HT_SILU,
    HT_RELU,
} ht_activation;

/* Which arithmetic attention and the products may use. docs/numerics.md gives the bounds. */
typedef enum ht_math {
    HT_MATH_DEFAULT, /* faster routes where the result's type hides them; none for an f32 result */
    HT_MATH_STRICT,  /* plain f32 throughout */
    HT_MATH_FAST,    /* those routes for any result type, and block-scaled int16 products */
    HT_MATH_INT8,    /* all that fast allows, and int8 rows against weights of 4 to 8 bits */
} ht_math;

typedef enum ht_layout {
    HT_ROWS,   /* [..., rows, columns] */
    HT_PANELS, /* the IPU's [ceil(columns / 16), rows, 16]; padding is ignored, and written as 0 */
} ht_layout;

#define HT_PANEL_WIDTH 16

#endif
