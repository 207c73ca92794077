/* Decode's products take the cache a turn of a few keys at a time. Heads whose rows lie close
 * together take their turns one after another, so that memory is read in order. */
#pragma once

#include "attention/kernels/decode_rows.h"

enum {
    TOUCHED_ROWS_AHEAD = 3 * TURN_KEYS /* beyond those that are prefetched */
};

/* One row of words for each query. */
typedef struct {
    float *words;
    int64_t pitch;
} query_rows;

/* One key head's part in a product. */
typedef struct {
    const ht_cache *cache;
    const char *const *rows;
    const char *const *ahead; /* each is prefetched as the same entry of `rows` is used */
    float *by_key;            /* [queries][SCORE_PITCH]: its scores, or its weights */
    query_rows by_channel;    /* its queries, or its sums */
} head_operands;

typedef enum {
    AS_CODES, /* in place, unless they have to be gathered */
    DECODED,  /* to words in a buffer, once for many passes, with the same bits */
    COPIED    /* to f32 in that buffer, times their scales */
} row_route;

typedef struct {
    const head_operands *heads;
    int64_t head_count, queries, width;
    ht_range keys;
    ht_dtype dtype; /* of the cache, or BLOCKS_OF_I8 */
    bool of_values, in_pairs;
    row_route route;
    float *buffer, *gathered;   /* [TURN_KEYS][width] */
    int64_t row_bytes, sharers; /* of a row, or 0 if it is not dense; and the heads that it spans */
} cache_product;

/* A turn's rows, as the passes read them. */
typedef struct {
    const char *const *rows;
    int64_t keys, width;
    ht_dtype dtype;
    bool in_pairs;
    prefetcher ahead;
    int64_t queries;
    float *by_key; /* from the turn's first */
    query_rows by_channel;
} cache_turn;

INLINE void decode_turn(row_form form, const cache_product *product, const char *const *rows)
{
    const bool across = form.in_pairs && product->of_values;
    const int step = vectors_at_once(form);
    ht_dtype dtype = product->dtype;
    int64_t width = product->width, words = form.in_pairs && !across ? width / 2 : width;
    f32v some[SPAN_VECTORS];
    for (int64_t key = 0; key < TURN_KEYS; key += 1 + across) {
        float *to = product->buffer + key * width;
        int64_t word = 0;
        for (; across && word < words; word += 2 * step * LANES) {
            read_value_words(some, form, dtype, rows + key, word, 2 * step);
            store_floats(to + word, some, (span){2 * step, LANES});
        }
        for (; word + step * LANES <= words; word += step * LANES) {
            read_key_words(some, form, dtype, rows + key, word, step);
            store_floats(to + word, some, (span){step, LANES});
        }
        for (; step > 1 && !form.in_pairs && word < words; word += LANES) {
            read_key_words(some, form, dtype, rows + key, word, 1);
            store(to + word, some[0]);
        }
    }
}

/* Lists the rows that the passes are to read in `staged`. */
APART void stage_turn(const char *staged[TURN_KEYS], const cache_product *product,
                      const head_operands *head, int64_t key)
{
    const char *const *rows = head->rows + key;
    ht_range keys = ht_range_from(product->keys.first + key, TURN_KEYS, product->keys.end);
    if (product->route == COPIED) {
        read_cache(product->buffer, product->width, head->cache, keys.first, ht_length(keys));
        for (int64_t i = 0; i < TURN_KEYS; i++)
            staged[i] = (const char *)(product->buffer + i * product->width);
    } else {
        list_dense_rows(staged, (char *)product->gathered, head->cache, keys);
    }
    for (int64_t i = 0; i < TURN_KEYS; i++) /* padding, and values that are left out */
        staged[i] = rows[i] == (const char *)zero_row ? rows[i] : staged[i];
    if (product->route != DECODED)
        return;
    WITH_ROW_FORM(product->dtype, product->in_pairs, decode_turn, product, staged)
    for (int64_t i = 0; i < TURN_KEYS; i++)
        staged[i] = (const char *)(product->buffer + i * product->width);
}

/* Calls `body`, which makes so many `passes` over a turn's rows. */
INLINE void take_turns(void (*body)(const cache_turn *), const cache_product *product,
                       int64_t passes)
{
    const cache_product own = *product;
    bool is_in_place = own.route == AS_CODES && own.row_bytes > 0;
    const char *staged[TURN_KEYS];
    cache_turn turn = {.rows = staged,
                       .width = own.width,
                       .dtype = own.route == AS_CODES ? own.dtype : HT_F32,
                       .in_pairs = own.in_pairs,
                       .ahead = {.bytes = own.row_bytes, .passes = passes * own.sharers},
                       .queries = own.queries};
    for (int64_t key = 0, keys = ht_length(own.keys); key < keys; key += TURN_KEYS)
        for (const head_operands *head = own.heads; head < own.heads + own.head_count; head++) {
            /* Its page is then in the TLB by the time that it is prefetched in full. */
            __builtin_prefetch(head->ahead[key + TOUCHED_ROWS_AHEAD], 0, 2);
            if (is_in_place)
                turn.rows = head->rows + key;
            else
                stage_turn(staged, product, head, key);
            turn.keys = ht_min(keys - key, TURN_KEYS);
            turn.ahead.next = head->ahead + key;
            turn.by_key = head->by_key + (own.in_pairs && own.of_values ? key / 2 : key);
            turn.by_channel = head->by_channel;
            body(&turn);
        }
}

/* FP8 comes as codes only if it has a negative zero, which spares the passes a test. */
INLINE ht_dtype type_of_turn(row_form form, const cache_turn *turn)
{
    if (form.kind == ANY_FP8 && !ht_formats[turn->dtype].has_negative_zero)
        __builtin_unreachable();
    return turn->dtype;
}
