/* Products in float64, and what the library may add to their errors. */
#ifndef TESTS_PRODUCTS_H
#define TESTS_PRODUCTS_H

#include "arrays.h"

/* Under HT_MATH_FAST, relative to the product of the row's and the column's 2-norms. */
#define FAST_MATH_ERROR 0x1p-10
/* That for any math that allows int16, and otherwise 0. */
double math_error(ht_math math);

typedef struct product {
    array exact, slack;
} product;

/* x [M, K] times the transpose of w [N, K]. The slack is that of an f32 sum in any order, plus
 * `norm_error` times the two norms. */
product reference_product(array x, array w, double norm_error);
/* For low-bit weights, on which int8 math bounds only the error of a whole row. */
product reference_low_bit_product(array x, array w, ht_math math);

/* A result, and what linear and conv2d do to a product on the way there. */
typedef struct epilogue {
    ht_tensor out;
    const ht_tensor *scale, *bias, *add;
    ht_activation activation;
    ht_rounding rounding;
    array scales, biases,
        addends; /* broadcast, and read before the call, since `add` may be `out` */
} epilogue;

epilogue *random_epilogue(ht_dtype type, extents shape);
/* The same, perhaps with an output_scale. */
epilogue *random_scaled_epilogue(ht_dtype type, extents shape);
/* After the call. */
void assert_product(const epilogue *e, product p);

/* Half the calls pack the weight first, and spoil the original to show that it is not needed. */
void run_linear_or_packed(const ht_tensor *out, const ht_tensor *x, const ht_tensor *w,
                          const ht_tensor *bias, const ht_linear_options *options);
/* For sums that f32 holds without rounding. */
void check_exact_linear(const ht_tensor *x, const ht_tensor *w, ht_dtype out_type);

#endif
