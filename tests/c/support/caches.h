/* Where the tokens of sequences lie, and the caches that hold them. */
#ifndef TESTS_CACHES_H
#define TESTS_CACHES_H

#include "arrays.h"

typedef enum token_layout {
    PADDED,
    PACKED,
    PAGED
} token_layout;

/* Tokens lie in tensors [entries, heads, rows, channels]. An entry is a sequence or a page, and
 * packed tokens have just one. */
typedef struct slot {
    int64_t entry, row;
} slot;

typedef struct placement {
    token_layout layout;
    array lengths;
    int64_t entries, rows, longest;
    array list;                   /* the starts, or the page table */
    const ht_tensor *list_tensor; /* NULL if padded */
    const ht_tensor *kv_lengths;  /* mostly NULL where no sequence has room to spare */
} placement;

enum {
    SPARE_ROOM = 1, /* sequences may have room past their lengths */
    SHARED = 2      /* they may have the same pages, or the same entry */
};

/* Pages are shuffled, some are unused, and entries past a length name no page or an unused one. */
placement place_tokens(token_layout layout, array lengths, int64_t page, int freedoms);
int64_t length_of(const placement *p, int64_t sequence);
slot slot_of(const placement *p, int64_t sequence, int64_t token);
extents token_shape(const placement *p, int64_t heads, int64_t channels);
/* Without the first axis, if the tokens are packed. */
ht_tensor as_passed(const placement *p, ht_tensor tensor);
const ht_tensor *list_if(const placement *p, token_layout layout);

/* All the heads and channels of one token. */
void copy_token(const ht_tensor *to, slot to_slot, const ht_tensor *from, slot from_slot);
/* For one head of one token, sets `count` channels from `first` on. */
void set_channels(const ht_tensor *tensor, slot at, int64_t head, int64_t first, int64_t count,
                  double value);

typedef enum scale_kind {
    NO_SCALES,
    PER_TOKEN,
    PER_BLOCK, /* of 32 channels */
    PER_HEAD,
    PER_PAGE,
    PER_TENSOR
} scale_kind;

typedef enum memory_order {
    HEADS_OR_TOKENS_FIRST, /* [entries, heads, rows, channels] or [entries, rows, heads, channels]
                            */
    HEADS_FIRST,
    TOKENS_FIRST,
    ANY_STRIDES
} memory_order;

typedef struct cache_format {
    ht_dtype type;
    scale_kind kind;
    ht_dtype scale_type;
    double scale; /* a typical one; 0 makes the values near 1 */
    memory_order order;
} cache_format;

/* HT_I8 or an FP8 type. */
ht_dtype random_byte_type(void);
/* Of any type, and with scales mostly where that has one byte. */
cache_format random_cache_format(void);
/* The deviation of the codes that fill_cache draws. */
double code_deviation(cache_format format);

typedef struct cache {
    cache_format format;
    ht_tensor codes;
    ht_tensor scales; /* [entries, heads, rows, blocks], with zero strides where they are shared */
} cache;

/* Holds NaN, in its scales too. */
cache new_cache(const char *name, cache_format format, extents shape);
/* Gives random codes and scales to the tokens, and leaves the other slots. */
void fill_cache(const cache *c, const placement *p);
/* The codes with their scales. */
ht_tensor cache_tensor(const cache *c);
/* A dense copy of one sequence's codes and scales: [heads, length, channels]. */
ht_tensor gather_sequence(const cache *c, const placement *p, int64_t sequence);

#endif
