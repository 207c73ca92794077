/* Random weights of 4 to 8 bits, with their values from a plain decoder. */
#ifndef TESTS_LOW_BIT_H
#define TESTS_LOW_BIT_H

#include "arrays.h"

enum {
    LOW_BIT_FORMATS = 12,
    WRITTEN_FORMATS = 5 /* the first ones */
};
extern const char *const low_bit_formats[LOW_BIT_FORMATS];

typedef struct low_bit_weights {
    ht_quantized w;
    array values; /* each is an f32 */
} low_bit_weights;

/* The nearest number of columns, no smaller, that the format can have. */
int64_t columns_for(const char *format, int64_t columns);

/* For a shape [N, K] or [E, N, K]. Codes are random bits, in any layout that the format allows, and
 * scales make the values' RMS about 0.05 to 0.5. */
low_bit_weights random_low_bit(const char *format, extents shape);
/* The same, with scales that ht_quantize_weights can choose. */
ht_quantized random_low_bit_result(const char *format, extents shape);
/* Those that it has, ended by NULL. Returns how many. */
int list_parts(const ht_quantized *w, const ht_tensor *parts[5]);
/* After the tensors have been changed. */
array low_bit_values(const ht_quantized *w);

/* Half the calls pack the weights first. */
void run_low_bit_linear(const ht_tensor *out, const ht_tensor *x, const ht_quantized *w,
                        const ht_tensor *bias, const ht_linear_options *options);

#endif
