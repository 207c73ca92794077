/* What happens to scores after their product: the soft cap, the mask and the window. */
#pragma once

#include "attention/kernels/queries.h"

static inline ht_range intersect(ht_range a, ht_range b)
{
    return (ht_range){ht_max(a.first, b.first), ht_min(a.end, b.end)};
}

/* The keys whose position lets any query from `first` to `last` see them. With the two exchanged,
 * it gives those that all of them see. */
static inline ht_range keys_in_view(const ht_attention_task *task, int64_t first, int64_t last)
{
    return intersect((ht_range){task->first_seen + first, task->last_seen + last + 1}, task->keys);
}

static inline ht_range keys_seen_by_any(const ht_attention_task *task, query_run run)
{
    return has_one_head(task, run) ? keys_in_view(task, run.query, run.query + run.rows - 1)
                                   : keys_in_view(task, 0, task->settings->queries - 1);
}

static inline ht_range keys_seen_by_all(const ht_attention_task *task, query_run run)
{
    return has_one_head(task, run) ? keys_in_view(task, run.query + run.rows - 1, run.query)
                                   : keys_in_view(task, task->settings->queries - 1, 0);
}

/* The slow way, for a query that is padded with zeros to whole vectors. */
static inline float dot_with_key(const ht_attention_task *task, const float *query, int64_t key)
{
    float row[HT_MAX_HEAD_SIZE];
    read_cache(row, 0, &task->k, key, 1);
    f32v sum = splat(0);
    for (int64_t d = 0; d < task->settings->depth; d += LANES)
        sum = fmadd(load(query + d), load(row + d), sum);
    return sum_lanes(sum);
}

/* softcap * tanh(score / softcap), to f32's relative accuracy however large the cap. */
INLINE f32v cap_score(f32v score, float softcap)
{
    static const float odd_terms[] = {-0.00571751874F, 0.0206518956F, -0.0537443012F, 0.133315086F,
                                      -0.333332837F};
    f32v x = score * (1 / softcap), square = x * x, series = polynomial(square, odd_terms, 4);
    f32v decay = exp2v(absolute(x) * (-2 * LOG2_E), EXP_FULL);
    f32v far = (f32v)((u32v)((1 - decay) / (1 + decay) * softcap) | ((u32v)x & SIGN_BIT));
    return blend(less(absolute(x), splat(0.625F)), fmadd(series * square, score, score), far);
}

/* Hiding replaces the score, which may be NaN. */
INLINE f32v add_bias(f32v score, f32v bias)
{
    return blend(equal(bias, splat(-INFINITY)), bias, score + bias);
}

/* Whether each element of a dense row has the bytes of `element`. */
static inline bool row_repeats(const char *row, int64_t row_bytes, const char *element,
                               int64_t bytes)
{
    uint32_t word = (uint32_t)load_bytes(element, (size_t)bytes)[0];
    u32v pattern = splat_bits(word * (bytes == 1 ? 0x01010101U : bytes == 2 ? 0x10001U : 1));
    if (row_bytes < VECTOR_BYTES)
        return memcmp(row, &pattern, (size_t)row_bytes) == 0;
    u32v different = (u32v)load(row + row_bytes - VECTOR_BYTES) ^ pattern;
    for (int64_t at = 0; at + VECTOR_BYTES < row_bytes; at += VECTOR_BYTES)
        different |= (u32v)load(row + at) ^ pattern;
    return !any(less_int(splat_int(0), (i32v)((different | different >> 1) & ~SIGN_BIT)));
}

/* Whether every element has the bytes of `element`; or false, where that is slow to find out. */
static inline bool matrix_repeats(ht_matrix matrix, const char *element)
{
    int64_t bytes = ht_element_bytes(matrix.dtype);
    matrix.rows = matrix.row_stride ? matrix.rows : 1;
    matrix.columns = matrix.column_stride ? matrix.columns : 1;
    if (!ht_has_dense_rows(&matrix))
        matrix = ht_transposed(&matrix);
    if (!ht_has_dense_rows(&matrix))
        return false;
    for (int64_t row = 0; row < matrix.rows; row++)
        if (!row_repeats(matrix.data + row * matrix.row_stride, matrix.columns * bytes, element,
                         bytes))
            return false;
    return true;
}

/* The bias that the mask gives to all of these scores, or NaN if they have no one bias. It looks
 * only at the mask's bytes, which is far cheaper than applying it. */
static inline float uniform_bias(const ht_attention_task *task, query_run run, ht_range keys)
{
    const ht_stack *mask = &task->mask;
    if (!mask->first.data)
        return 0;
    if (mask->first.scales.data)
        return NAN;
    ht_matrix corner = ht_stack_rows(mask, run.head, run.query, 1);
    corner = ht_submatrix(&corner, 0, 1, keys.first, 1);
    for (int64_t row = 0; row < run.rows;) {
        ht_matrix rows = run_rows(task, mask, run, row);
        if (!matrix_repeats(ht_submatrix(&rows, 0, rows.rows, keys.first, ht_length(keys)),
                            corner.data))
            return NAN;
        row += rows.rows;
    }

    float bias;
    MATRIX.read(&bias, 1, &corner);
    return bias;
}
