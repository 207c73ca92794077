/* How decode reads the rows of a cache and their scales, and asks for them ahead of time. */
#pragma once

#include "attention/kernels/row_list.h"
#include "formats/kernels/bf16_pairs.h"
#include "formats/kernels/integers.h"

enum {
    SCORE_PITCH = HT_SPLIT_KEYS + 16,
    /* Whose rows stay in the first cache for all the passes over them. */
    TURN_KEYS = LISTED_TOGETHER
};

/* A kind of row: int8, with an f32 scale for each BLOCK_CHANNELS. The address of a row's scales is
 * listed SCALES_APART after its own. */
#define BLOCKS_OF_I8 HT_U8
enum {
    BLOCK_CHANNELS = 32,
    SCALES_APART = 2 * HT_SPLIT_KEYS + 256
};

/* How rows are read. Both are constants once inlined. Pairs of HT_F32 are words as they lie. */
typedef struct {
    ht_dtype kind;
    bool in_pairs; /* a word is two bf16, and not one f32 */
} row_form;

/* Asks for a list's rows in order, at the pace at which some passes over other rows go. */
typedef struct {
    const char *const *next;
    int64_t bytes; /* of a row */
    int64_t passes, credit;
} prefetcher;

/* Whether its codes can be multiplied, and any scale applied to the products. */
static inline bool multiplies_codes(const ht_matrix *cache)
{
    bool has_row_scales = ht_element_bytes(cache->dtype) == 1 &&
                          ht_scales_used(cache->scales.columns, cache->columns) == 1;
    return (!cache->scales.data || has_row_scales) && cache->columns % LANES == 0;
}

static inline bool has_blocks_of_i8(const ht_cache *cache)
{
    const ht_matrix *first = &cache->pages.first;
    ht_scale_axis across = first->scales.columns;
    return first->dtype == HT_I8 && first->scales.dtype == HT_F32 && ht_has_dense_rows(first) &&
           first->columns % BLOCK_CHANNELS == 0 && first->columns > BLOCK_CHANNELS &&
           across.block == BLOCK_CHANNELS && across.origin == 0 && across.stride == sizeof(float) &&
           first->scales.rows.block == 1 && (!cache->table.data || cache->pages.scales.block == 1);
}

/* For such a cache. */
static inline void list_block_scales(const char **rows, const ht_cache *cache, ht_range keys)
{
    ht_cache scales = {
        .pages = {ht_scales_of(&cache->pages.first), .stride = cache->pages.scales.stride},
        cache->table};
    scales.pages.first.rows = cache->pages.first.rows;
    list_rows(rows + SCALES_APART, &scales, keys);
}

INLINE void gather_scales_as(int64_t bytes, char *to, const ht_cache *cache, ht_range keys)
{
    const ht_cache own = *cache; /* which the stores cannot change */
    for (ht_cache_cursor at = ht_seek_key(&own, keys.first); keys.first < keys.end;) {
        ht_matrix run = ht_next_run(&own, &at, ht_length(keys));
        ht_scale_axis axis = run.scales.rows;
        int64_t row = 0, whole = VECTOR_BYTES / bytes;
        for (; axis.stride == bytes && axis.block == 1 && row + whole <= run.rows; row += whole)
            store(to + row * bytes, load(run.scales.data + row * bytes));
        for (; axis.block == 1 && row < run.rows; row++)
            memcpy(to + row * bytes, run.scales.data + row * axis.stride, (size_t)bytes);
        for (; row < run.rows; row++, run.scales.data += ht_advance_scales(&axis, 1))
            memcpy(to + row * bytes, run.scales.data, (size_t)bytes);
        to += run.rows * bytes;
        keys.first += run.rows;
    }
}

/* Those of small pages would each keep gather_scales waiting. */
static void prefetch_scales(const ht_cache *cache, ht_range keys)
{
    const ht_cache own = *cache;
    for (ht_cache_cursor at = ht_seek_key(&own, keys.first); keys.first < keys.end;) {
        ht_matrix run = ht_next_run(&own, &at, ht_min(ht_length(keys), TURN_KEYS));
        __builtin_prefetch(run.scales.data, 0, 2);
        keys.first += run.rows;
    }
}

/* One for each of `keys`, as f32. */
APART void gather_scales(float *scales, const ht_cache *cache, ht_range keys)
{
    ht_dtype dtype = cache->pages.first.scales.dtype;
    char narrow[2 * HT_SPLIT_KEYS];
    if (dtype == HT_F32) {
        gather_scales_as(4, (char *)scales, cache, keys);
        return;
    }
    if (dtype == HT_E8M0)
        gather_scales_as(1, narrow, cache, keys);
    else
        gather_scales_as(2, narrow, cache, keys);
    HT_HERE(ht_cast_kernels).decode(scales, 0, &(ht_rows){narrow, 0, dtype}, 1, ht_length(keys));
}

/* For each pass over `keys` more rows. */
INLINE void prefetch_for(prefetcher *ahead, int keys)
{
    for (ahead->credit += keys; ahead->credit > 0; ahead->credit -= ahead->passes) {
        uintptr_t line = (uintptr_t)*ahead->next++, end = line + (uintptr_t)ahead->bytes;
        /* One instruction in strict order, which the CPU's own prefetcher then follows. */
        for (line &= -(uintptr_t)HT_CACHE_LINE; line < end; line += HT_CACHE_LINE)
            __builtin_prefetch((const void *)line); // NOLINT(performance-no-int-to-ptr)
    }
}

/* The vectors of words that are best read at once, along one row. */
INLINE int vectors_at_once(row_form form)
{
    if (form.in_pairs)
        return form.kind == HT_F32 ? 1 : paired_vectors(form.kind);
    if (form.kind == BLOCKS_OF_I8)
        return 2;
    return form.kind != ANY_FP8 ? 1 : WIDENS_BY_TABLE ? SPAN_VECTORS : 2;
}

/* Keys' words hold neighbouring channels. Pairs come `vectors_at_once`. */
INLINE void read_key_words(f32v *words, row_form form, ht_dtype dtype, const char *const *listed,
                           int64_t word, int vectors)
{
    const char *row = listed[0];
    decoder type = make_decoder_as(form.kind, dtype);
    if (form.in_pairs && form.kind != HT_F32)
        read_pairs_along(words, form.kind, dtype, row, 2 * word);
    else if (form.kind == HT_I8 || form.kind == BLOCKS_OF_I8)
        decode_integer_span(words, row, word, HT_I8, (span){vectors, LANES});
    else if (form.kind == ANY_FP8)
        decode_fp8_but_factor(words, row + word, dtype, vectors);
    else
        UNROLLED_FOR (i, vectors)
            decode_span(&words[i], row, word + i * LANES, &type, VECTOR_SPAN(LANES));
    UNROLLED_FOR (i, (form.kind == BLOCKS_OF_I8) * vectors) {
        float scale;
        size_t block = (size_t)word / BLOCK_CHANNELS + (size_t)i * LANES / BLOCK_CHANNELS;
        memcpy(&scale, listed[SCALES_APART] + block * sizeof scale, sizeof scale);
        words[i] *= scale;
    }
}

/* Values' words hold one channel of neighbouring keys. Pairs come twice `vectors_at_once`. */
INLINE void read_value_words(f32v *words, row_form form, ht_dtype dtype, const char *const *rows,
                             int64_t channel, int vectors)
{
    if (!form.in_pairs || form.kind == HT_F32) {
        read_key_words(words, form, dtype, rows, channel, vectors);
        return;
    }
    UNROLLED_FOR (i, vectors)
        if (i % (2 * vectors_at_once(form)) == 0)
            read_pairs_across(words + i, form.kind, dtype, rows[0], rows[1], channel + i * LANES);
}

/* Calls an INLINE `function` whose first argument is the rows' form, as a constant. */
#define WITH_ROW_FORM(dtype, in_pairs, function, ...)                                              \
    if (READS_BF16_PAIRS && (in_pairs)) {                                                          \
        switch (dtype) {                                                                           \
        case HT_F32: function((row_form){HT_F32, true}, __VA_ARGS__); break;                       \
        case HT_BF16: function((row_form){HT_BF16, true}, __VA_ARGS__); break;                     \
        case HT_I8: function((row_form){HT_I8, true}, __VA_ARGS__); break;                         \
        default: function((row_form){ANY_FP8, true}, __VA_ARGS__); break;                          \
        }                                                                                          \
    } else {                                                                                       \
        switch (dtype) {                                                                           \
        case HT_F32: function((row_form){HT_F32, false}, __VA_ARGS__); break;                      \
        case HT_F16: function((row_form){HT_F16, false}, __VA_ARGS__); break;                      \
        case HT_BF16: function((row_form){HT_BF16, false}, __VA_ARGS__); break;                    \
        case BLOCKS_OF_I8: function((row_form){BLOCKS_OF_I8, false}, __VA_ARGS__); break;          \
        case HT_I8: function((row_form){HT_I8, false}, __VA_ARGS__); break;                        \
        default: function((row_form){ANY_FP8, false}, __VA_ARGS__); break;                         \
        }                                                                                          \
    }
