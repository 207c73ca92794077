#include "ops/tiny_product.h"

#include "ops/operand.h"

enum {
    MOST_TERMS = 128
};

/* A strict row must have the bits that it has among many. */
bool ht_is_tiny_product(const ht_product *product)
{
    int64_t results = product->rows * product->columns;
    return product->depth > 0 && product->depth <= MOST_TERMS && results <= MOST_TERMS &&
           results * product->depth <= MOST_TERMS && product->x->rank == 2 &&
           product->w->tensor.rank == 2 && !product->w->in_panels &&
           product->math != HT_MATH_STRICT;
}

static void read_all(float *to, const ht_tensor *tensor, const ht_result *result)
{
    ht_matrix matrix;
    ht_place_matrix(&matrix, tensor, NULL, 0, 1);
    HT_KERNELS(ht_matrix_kernels, result)->read(to, matrix.columns, &matrix);
}

void ht_run_tiny_product(const ht_product *product)
{
    float x[MOST_TERMS], w[MOST_TERMS], values[MOST_TERMS], bias[MOST_TERMS];
    int64_t columns = product->columns, depth = product->depth;
    read_all(x, product->x, product->result);
    read_all(w, &product->w->tensor, product->result);
    for (int64_t row = 0; row < product->rows; row++)
        for (int64_t column = 0; column < columns; column++) {
            float sum = 0;
            for (int64_t i = 0; i < depth; i++)
                sum += x[row * depth + i] * w[column * depth + i];
            values[row * columns + column] = sum;
        }
    ht_sums sums = {values, columns, 0, columns, ht_read_bias(product->result, bias, 0, columns)};
    ht_finish_rows(product->result, &sums, 0, product->rows);
}
