/* Decode's two products with the cache, whose rows are too short to repay the planning
 * and the whole spans of a GEMV. Both take dense rows of f32, f16 or bf16 in whole vectors. */
#pragma once

#include "attention/kernels/queries.h"
#include "formats/kernels/decode.h"
#include "vector/lanes.h"

enum {
    PASS_QUERIES = 4, /* that share one decoding */
    MOST_SUMS = TILE_ROWS * TILE_VECTORS >= 24 ? 16 : 8,
    MOST_DOTTED_KEYS = LANES < 8 ? LANES : 8,
    MOST_VALUE_VECTORS = MOST_SUMS / 4 < 3 ? 3 : 4
};

/* One row for each query. */
typedef struct {
    float *values;
    int64_t pitch;
} query_rows;

typedef struct {
    const char *data;
    int64_t stride, ahead; /* in bytes */
    int64_t keys, width;
    ht_dtype dtype;
} cache_rows;

static inline bool is_read_in_place(const ht_matrix *cache)
{
    return !ht_is_fp8(cache->dtype) && !cache->scales.data && ht_has_dense_rows(cache) &&
           cache->columns % LANES == 0;
}

static inline cache_rows rows_in_place(const ht_matrix *cache)
{
    uint32_t bytes = (uint32_t)ht_max(cache->columns * ht_element_bytes(cache->dtype), 1);
    int64_t ahead = (int64_t)((HT_PREFETCHED_BYTES / bytes + 1) * (uint64_t)cache->row_stride);
    return (cache_rows){cache->data, cache->row_stride, ahead,
                        cache->rows, cache->columns,    cache->dtype};
}

INLINE f32v cache_vector(ht_dtype dtype, const char *row, int64_t channel)
{
    f32v value;
    decoder type = make_decoder(dtype);
    decode_span(&value, row, channel, &type, VECTOR_SPAN(LANES));
    return value;
}

/* For up to LANES keys. The type and the counts that follow it are constants, here and below. */
INLINE void score_pass(ht_dtype dtype, int queries, query_rows scores, query_rows q, cache_rows k)
{
    int together = (int)ht_min(MOST_SUMS / queries, MOST_DOTTED_KEYS);
    f32v dots[PASS_QUERIES][LANES];
    for (int first = 0; first < LANES; first += together, k.data += together * k.stride) {
        f32v sums[PASS_QUERIES][MOST_DOTTED_KEYS];
        UNROLLED_FOR (query, queries)
            UNROLLED_FOR (key, together)
                sums[query][key] = splat(0);
        int64_t width = first < k.keys ? k.width : 0;
        for (int64_t channel = 0; channel < width; channel += LANES) {
            f32v factors[PASS_QUERIES];
            UNROLLED_FOR (query, queries)
                factors[query] = in_register(load(q.values + query * q.pitch + channel));
            UNROLLED_FOR (key, together) {
                const char *row = k.data + key * k.stride;
                ht_prefetch(row + channel * ht_element_bytes(dtype), k.ahead);
                f32v value = in_register(cache_vector(dtype, row, channel));
                UNROLLED_FOR (query, queries)
                    sums[query][key] = fmadd(factors[query], value, sums[query][key]);
            }
        }
        UNROLLED_FOR (query, queries)
            UNROLLED_FOR (key, together / 2)
                dots[query][first / 2 + key] =
                    add_neighbours(sums[query][2 * key], sums[query][2 * key + 1]);
    }
    UNROLLED_FOR (query, queries)
        store(scores.values + query * scores.pitch, sum_each_pair(dots[query]));
}

INLINE query_rows rows_from(query_rows rows, int64_t query, int64_t column)
{
    return (query_rows){rows.values + query * rows.pitch + column, rows.pitch};
}

INLINE void score_as(ht_dtype dtype, query_rows scores, query_rows q, int64_t queries,
                     const cache_rows *k)
{
    for (int64_t next = 0; next < k->keys; next += LANES) {
        int64_t key = ht_clamp(k->keys - LANES, 0, next), query = 0;
        cache_rows some = *k;
        some.data += key * k->stride;
        for (; query + PASS_QUERIES <= queries; query += PASS_QUERIES)
            score_pass(dtype, PASS_QUERIES, rows_from(scores, query, key), rows_from(q, query, 0),
                       some);
        if (queries & 2)
            score_pass(dtype, 2, rows_from(scores, query, key), rows_from(q, query, 0), some);
        if (queries & 1)
            score_pass(dtype, 1, rows_from(scores, queries - 1, key), rows_from(q, queries - 1, 0),
                       some);
    }
}

/* Sets scores[query][key], in whole vectors. With fewer than LANES keys, it reads them up to a
 * multiple of MOST_DOTTED_KEYS. */
APART void score_keys(query_rows scores, query_rows q, int64_t queries, const cache_rows *k)
{
    WITH_WIDE_TYPE(k->dtype, score_as, scores, q, queries, k);
}

INLINE void weigh_pass(ht_dtype dtype, int vectors, int queries, query_rows sums,
                       query_rows weights, cache_rows v)
{
    f32v added[PASS_QUERIES][MOST_VALUE_VECTORS];
    UNROLLED_FOR (query, queries)
        UNROLLED_FOR (i, vectors)
            added[query][i] = splat(0);
    for (int64_t key = 0; key < v.keys; key++, v.data += v.stride) {
        f32v values[MOST_VALUE_VECTORS];
        UNROLLED_FOR (i, vectors) {
            if (i * LANES * ht_element_bytes(dtype) % HT_CACHE_LINE == 0)
                ht_prefetch(v.data + i * LANES * ht_element_bytes(dtype), v.ahead);
            values[i] = in_register(cache_vector(dtype, v.data, i * LANES));
        }
        UNROLLED_FOR (query, queries) {
            f32v weight = splat(weights.values[query * weights.pitch + key]);
            UNROLLED_FOR (i, vectors)
                added[query][i] = fmadd(weight, values[i], added[query][i]);
        }
    }
    UNROLLED_FOR (query, queries)
        UNROLLED_FOR (i, vectors) {
            float *sum = sums.values + query * sums.pitch + i * LANES;
            store(sum, load(sum) + added[query][i]);
        }
}

INLINE void weigh_channels(ht_dtype dtype, int vectors, query_rows sums, query_rows weights,
                           int64_t queries, cache_rows v)
{
    int64_t query = 0;
    for (; query + PASS_QUERIES <= queries; query += PASS_QUERIES)
        weigh_pass(dtype, vectors, PASS_QUERIES, rows_from(sums, query, 0),
                   rows_from(weights, query, 0), v);
    if (queries & 2)
        weigh_pass(dtype, vectors, 2, rows_from(sums, query, 0), rows_from(weights, query, 0), v);
    if (queries & 1)
        weigh_pass(dtype, vectors, 1, rows_from(sums, queries - 1, 0),
                   rows_from(weights, queries - 1, 0), v);
}

INLINE void weigh_as(ht_dtype dtype, query_rows sums, query_rows weights, int64_t queries,
                     cache_rows v)
{
    for (int64_t left = v.width / LANES, vectors; left > 0; left -= vectors) {
        /* A last pass over one vector would wait on its sums. */
        vectors = left == MOST_VALUE_VECTORS + 1 ? left - 2 : ht_min(left, MOST_VALUE_VECTORS);
        if (vectors == 1)
            weigh_channels(dtype, 1, sums, weights, queries, v);
        else if (vectors == 2)
            weigh_channels(dtype, 2, sums, weights, queries, v);
        else if (vectors < MOST_VALUE_VECTORS)
            weigh_channels(dtype, 3, sums, weights, queries, v);
        else
            weigh_channels(dtype, MOST_VALUE_VECTORS, sums, weights, queries, v);
        sums.values += vectors * LANES;
        v.data += vectors * LANES * ht_element_bytes(dtype);
    }
}

/* sums[query][channel] += weights[query][key] times v[key][channel], for so few keys that they stay
 * in the first cache. */
APART void weigh_values(query_rows sums, query_rows weights, int64_t queries, const cache_rows *v)
{
    WITH_WIDE_TYPE(v->dtype, weigh_as, sums, weights, queries, *v);
}
