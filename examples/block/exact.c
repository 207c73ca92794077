#include "exact.h"
#include "support.h"

#include <math.h>
#include <stdlib.h>

static int64_t columns_of(ht_tensor x)
{
    return x.shape[x.rank - 1];
}

/* Widening to f32 loses nothing. */
double *exact_values(ht_tensor x)
{
    int64_t count = element_count(x);
    float *singles = allocate(count, sizeof *singles);
    ht_tensor wide = ht_view(singles, HT_F32, x.rank, x.shape);
    check(ht_cast(NULL, &wide, &x, NULL));
    double *values = allocate(count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = singles[i];
    free(singles);
    return values;
}

/* Frees `x`, which holds `rows` rows for each matrix of w. */
static double *multiply(double *x, int64_t rows, ht_tensor w)
{
    int64_t depth = columns_of(w), columns = w.shape[w.rank - 2];
    int64_t all_rows = element_count(w) / (depth * columns) * rows;
    double *weights = exact_values(ht_transpose(w, -1, -2));
    double *out = allocate(all_rows * columns, sizeof *out);
    for (int64_t row = 0; row < all_rows; row++)
        for (int64_t k = 0; k < depth; k++) {
            const double *line = weights + (row / rows * depth + k) * columns;
            double factor = x[row * depth + k];
            for (int64_t column = 0; column < columns; column++)
                out[row * columns + column] += factor * line[column];
        }
    free(x);
    free(weights);
    return out;
}

/* out += factor * term, where `term` repeats to fill `count` elements. */
static void add_to(double *out, int64_t count, ht_tensor term, double factor)
{
    double *values = exact_values(term);
    int64_t period = element_count(term);
    for (int64_t i = 0; i < count; i++)
        out[i] += factor * values[i % period];
    free(values);
}

double *exact_product(ht_tensor x, ht_tensor w, const ht_tensor *add)
{
    double *out = multiply(exact_values(x), x.shape[x.rank - 2], w);
    if (add)
        add_to(out, element_count(x) / columns_of(x) * w.shape[w.rank - 2], *add, 1);
    return out;
}

double *exact_layer_norm(ht_tensor x, ht_tensor weight, ht_tensor bias, double eps)
{
    int64_t count = element_count(x), columns = columns_of(x);
    double *out = exact_values(x), *gain = exact_values(weight);
    for (double *row = out; row < out + count; row += columns) {
        double mean = 0, variance = 0;
        for (int64_t i = 0; i < columns; i++)
            mean += row[i] / (double)columns;
        for (int64_t i = 0; i < columns; i++)
            variance += (row[i] - mean) * (row[i] - mean) / (double)columns;
        for (int64_t i = 0; i < columns; i++)
            row[i] = (row[i] - mean) / sqrt(variance + eps) * gain[i];
    }
    add_to(out, count, bias, 1);
    free(gain);
    return out;
}

/* Returns the sum of the weights that replace the scores. */
static double exponentiate(double *scores, int64_t keys, double scale)
{
    double top = -INFINITY, sum = 0;
    for (int64_t key = 0; key < keys; key++)
        top = fmax(top, scale * scores[key]);
    for (int64_t key = 0; key < keys; key++) {
        scores[key] = exp(scale * scores[key] - top);
        sum += scores[key];
    }
    return sum;
}

double *exact_softmax_block(ht_tensor scores, double scale)
{
    double *out = exact_values(scores);
    for (int64_t start = 0; start < element_count(scores); start += columns_of(scores))
        exponentiate(out + start, columns_of(scores), scale);
    return out;
}

double *exact_attention(ht_tensor q, ht_tensor k, ht_tensor v, double scale)
{
    int64_t keys = k.shape[1];
    double *weights = exact_product(q, k, NULL);
    for (int64_t row = 0; row < q.shape[0] * q.shape[1]; row++) {
        double sum = exponentiate(weights + row * keys, keys, scale);
        for (int64_t key = 0; key < keys; key++)
            weights[row * keys + key] /= sum;
    }
    return multiply(weights, q.shape[1], ht_transpose(v, 1, 2));
}

double *exact_reduce_gelu(ht_tensor partials, ht_tensor bias)
{
    const double root_two_over_pi = 0.7978845608028654;
    int64_t count = element_count(partials) / partials.shape[0];
    double *out = allocate(count, sizeof *out);
    for (int64_t part = 0; part < partials.shape[0]; part++)
        add_to(out, count, ht_select(partials, 0, part), 1);
    add_to(out, count, bias, 1);
    for (double *x = out; x < out + count; x++)
        *x *= (1 + tanh(root_two_over_pi * (*x + 0.044715 * *x * *x * *x))) / 2;
    return out;
}

double *exact_scaled_add(ht_tensor x, ht_tensor y, double a, double b)
{
    double *out = allocate(element_count(x), sizeof *out);
    add_to(out, element_count(x), x, a);
    add_to(out, element_count(x), y, b);
    return out;
}
