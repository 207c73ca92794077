/* Decode's two products with the cache. Channels lie across the lanes, and each vector of the cache
 * is decoded once for a pass of up to four queries. */
#pragma once

#include "attention/kernels/decode_turns.h"
#include "vector/lanes.h"
#include "vector/tile.h"

enum {
    PASS_QUERIES = 4,
    MOST_SUMS = TILE_ROWS * TILE_VECTORS >= 24 ? 16 : 8,
    MOST_DOTTED_KEYS = LANES < 8 ? LANES : 8
};

/* Calls an INLINE `function` whose first argument is a constant: the queries in the next pass. */
#define WITH_PASS_QUERIES(left, function, ...)                                                     \
    switch (left) {                                                                                \
    case 1: function(1, __VA_ARGS__); break;                                                       \
    case 2: function(2, __VA_ARGS__); break;                                                       \
    case 3: function(3, __VA_ARGS__); break;                                                       \
    default: function(PASS_QUERIES, __VA_ARGS__); break;                                           \
    }

/* The keys whose sums and words are in registers together: a power of two. */
INLINE int dotted_keys(row_form form, int queries)
{
    return (int)ht_clamp(MOST_SUMS / (queries == 3 ? 4 : queries), 2,
                         ht_min(MOST_DOTTED_KEYS, MOST_SUMS / 2 / vectors_at_once(form)));
}

INLINE void add_dots(f32v sums[PASS_QUERIES][MOST_DOTTED_KEYS], int queries, row_form form,
                     ht_dtype dtype, query_rows q, const char *const *rows, int64_t word,
                     int vectors)
{
    const int together = dotted_keys(form, queries);
    f32v words[MOST_DOTTED_KEYS][SPAN_VECTORS];
    UNROLLED_FOR (key, together)
        read_key_words(words[key], form, dtype, rows + key, word, vectors);
    UNROLLED_FOR (i, vectors) {
        UNROLLED_FOR (key, together)
            words[key][i] = in_register(words[key][i]);
        UNROLLED_FOR (query, queries) {
            f32v factor = in_register(load(q.words + query * q.pitch + word + i * LANES));
            UNROLLED_FOR (key, together)
                sums[query][key] =
                    add_products(sums[query][key], words[key][i], factor, form.in_pairs);
        }
    }
}

/* For LANES of the turn's keys, from `key` on, and the queries from `first` on. */
INLINE void score_pass(int queries, row_form form, const cache_turn *k, prefetcher *ahead,
                       int64_t key, int64_t first)
{
    const int together = dotted_keys(form, queries), step = vectors_at_once(form);
    ht_dtype dtype = type_of_turn(form, k);
    query_rows q = {k->by_channel.words + first * k->by_channel.pitch, k->by_channel.pitch};
    f32v dots[PASS_QUERIES][LANES / 2];
    for (int64_t done = 0; done < LANES; done += together) {
        const char *const *rows = k->rows + key + done;
        f32v sums[PASS_QUERIES][MOST_DOTTED_KEYS];
        UNROLLED_FOR (query, queries)
            UNROLLED_FOR (i, together)
                sums[query][i] = splat(0);
        prefetch_for(ahead, together);
        int64_t word = 0, words = key + done < k->keys ? k->width >> form.in_pairs : 0;
        for (; word + step * LANES <= words; word += step * LANES)
            add_dots(sums, queries, form, dtype, q, rows, word, step);
        for (; step > 1 && form.kind == ANY_FP8 && !form.in_pairs && word < words; word += LANES)
            add_dots(sums, queries, form, dtype, q, rows, word, 1);
        UNROLLED_FOR (query, queries)
            UNROLLED_FOR (i, together / 2)
                dots[query][(done >> 1) + i] =
                    fold_lanes(sums[query][2 * i], sums[query][2 * i + 1], 0);
    }
    float *scores = k->by_key + first * SCORE_PITCH + key;
    UNROLLED_FOR (query, queries)
        store(scores + query * SCORE_PITCH, sum_each_pair(dots[query]));
}

INLINE void score_as(row_form form, const cache_turn *k)
{
    prefetcher ahead = k->ahead;
    for (int64_t key = 0; key < TURN_KEYS && key < k->keys; key += LANES)
        for (int64_t query = 0; query < k->queries; query += PASS_QUERIES)
            WITH_PASS_QUERIES(k->queries - query, score_pass, form, k, &ahead, key, query)
}

APART void score_turn(const cache_turn *k)
{
    /* Along a row, bf16 is in pairs as it lies. */
    WITH_ROW_FORM(k->in_pairs && k->dtype == HT_BF16 ? HT_F32 : k->dtype, k->in_pairs, score_as, k)
}

/* Sets the scores, in whole vectors. */
static void score_keys(const cache_product *k)
{
    take_turns(score_turn, k, ht_ceil_div(k->queries, PASS_QUERIES));
}

/* For `vectors` of channels from `channel` on, and the queries from `first` on. */
INLINE void weigh_pass(int vectors, int queries, row_form form, const cache_turn *v,
                       prefetcher *ahead, int64_t channel, int64_t first)
{
    const int keys_per_word = 1 + form.in_pairs;
    ht_dtype dtype = type_of_turn(form, v);
    const float *weights = v->by_key + first * SCORE_PITCH;
    f32v added[PASS_QUERIES][SPAN_VECTORS];
    UNROLLED_FOR (query, queries)
        UNROLLED_FOR (i, vectors)
            added[query][i] = splat(0);
    for (const char *const *row = v->rows, *const *end = row + v->keys; row < end;
         row += keys_per_word, weights++) {
        prefetch_for(ahead, keys_per_word);
        f32v words[SPAN_VECTORS];
        read_value_words(words, form, dtype, row, channel, vectors);
        UNROLLED_FOR (i, vectors)
            words[i] = in_register(words[i]);
        UNROLLED_FOR (query, queries) {
            uint32_t weight;
            memcpy(&weight, weights + query * SCORE_PITCH, sizeof weight);
            UNROLLED_FOR (i, vectors)
                added[query][i] = add_products(added[query][i], (f32v)splat_bits(weight), words[i],
                                               form.in_pairs);
        }
    }
    int64_t pitch = v->by_channel.pitch;
    float *sums = v->by_channel.words + first * pitch + channel;
    UNROLLED_FOR (query, queries) {
        UNROLLED_FOR (i, vectors)
            ((f32v *)sums)[i] += added[query][i];
        sums += pitch;
    }
}

/* The vectors of channels that the next pass takes, of so many that are left. */
INLINE int weighed_vectors(int64_t queries, int64_t left)
{
    bool has_room = ht_min(queries, PASS_QUERIES) * SPAN_VECTORS <= MOST_SUMS;
    return left >= SPAN_VECTORS && has_room ? SPAN_VECTORS : left >= 2 ? 2 : 1;
}

INLINE void weigh_channels(int queries, row_form form, const cache_turn *v, prefetcher *ahead,
                           int64_t first)
{
    for (int64_t channel = 0, vectors; channel < v->width; channel += vectors * LANES) {
        vectors = weighed_vectors(queries, (v->width - channel) / LANES);
        if (vectors == SPAN_VECTORS || (form.in_pairs && vectors_at_once(form) > 1))
            weigh_pass(SPAN_VECTORS, queries, form, v, ahead, channel, first);
        else if (vectors == 2 || form.in_pairs || form.kind == BLOCKS_OF_I8)
            weigh_pass(2, queries, form, v, ahead, channel, first);
        else
            weigh_pass(1, queries, form, v, ahead, channel, first);
    }
}

INLINE void weigh_as(row_form form, const cache_turn *v)
{
    prefetcher ahead = v->ahead;
    for (int64_t query = 0; query < v->queries; query += PASS_QUERIES)
        WITH_PASS_QUERIES(v->queries - query, weigh_channels, form, v, &ahead, query)
}

APART void weigh_turn(const cache_turn *v)
{
    WITH_ROW_FORM(v->dtype, v->in_pairs, weigh_as, v)
}

/* Adds weights times values to the sums. */
static void weigh_values(const cache_product *v)
{
    int64_t passes = 0;
    for (int64_t query = 0; query < v->queries; query += PASS_QUERIES)
        for (int64_t left = v->width / LANES; left > 0; passes++)
            left -= weighed_vectors(v->queries - query, left);
    take_turns(weigh_turn, v, passes);
}
