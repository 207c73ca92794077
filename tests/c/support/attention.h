/* Attention in float64, and the library's promises about it. */
#ifndef TESTS_ATTENTION_H
#define TESTS_ATTENTION_H

#include "arrays.h"

/* In the order in which they are tried. */
typedef enum attention_route {
    DECODE,
    PREFILL_BF16,
    PREFILL_INT16,
    PREFILL_F32,
    ATTENTION_ROUTES
} attention_route;
extern const char *const attention_routes[ATTENTION_ROUTES];

enum {
    MOST_DECODE_QUERIES = 24, /* on a key head */
    TYPE_VARIANTS = 4
};

/* The arguments of a call. `options` points into the struct, so it lives in case memory. */
typedef struct attention_call {
    ht_tensor out, q, k, v, mask, q_offsets, kv_lengths, sinks, lse;
    ht_attention_options options;
} attention_call;

/* With default options, and no tensors yet. */
attention_call *new_attention_call(void);
/* Dense tensors, all of one type, and an lse. */
attention_call *dense_attention_call(ht_dtype type, array q, array k, array v);
/* The same, in the type of the running case: f32, f16, bf16, and bf16 again with the int16 route in
 * place of its own. */
attention_call *variant_call(array q, array k, array v);
ht_dtype variant_type(void);

void use_mask(attention_call *call, ht_tensor mask);
void use_kv_lengths(attention_call *call, ht_tensor lengths);
void use_sinks(attention_call *call, ht_tensor sinks);
/* Gives each option a random value, or leaves its default. Needs `out` and `k`. */
void choose_attention_options(attention_call *call);
/* Its steps, but for kv_lengths. The first chooses the scale, soft cap, mask and sinks. */
void choose_scoring(attention_call *call, extents scores);
void choose_window(attention_call *call, int64_t keys);
void choose_offset(attention_call *call, extents batch, int64_t queries, int64_t keys,
                   bool lengths_differ);

ht_status attend_on(ht_context *context, const attention_call *call);
#define REFUSE_CALL(call, status, ...)                                                             \
    REFUSE(attend_on(target, call), status, "ht_attention", __VA_ARGS__)
void run_attention(const attention_call *call);
void run_attention_on_threads(const attention_call *call, int threads);
void assert_same_on_threads(attention_call *call, int threads);
void assert_same_on_other_threads(attention_call *call);
/* The most bytes that a context of one thread holds while it runs the call. */
size_t attention_scratch(const attention_call *call);
/* Of the target that is being tested. */
bool has_int16_route(void);
bool has_bf16_route(void);
/* Forces the int16 route, and returns true, if the call would take prefill-bf16. */
bool trade_bf16_for_int16(const attention_call *call);
/* The least head size from `channels` up whose rows of this type can be multiplied in pairs. */
int64_t paired_size(int64_t channels, ht_dtype type);

uint64_t all_products(const ht_attention_report *report);

typedef struct attention_reference {
    array out, lse;
    array magnitude;        /* the same attention over |v| */
    array slack, lse_slack; /* the errors that plain f32 arithmetic may make */
} attention_reference;

bool is_strict(const attention_call *call);

/* With a type other than HT_NO_TYPE, scores and weights are rounded to it, as in unfused
 * attention. */
attention_reference reference_attention(const attention_call *call, ht_dtype unfused);

/* Holds the results and the report of a call to the promise for any data. Returns the reference. */
attention_reference assert_attended(const attention_call *call);
/* Runs the call first. */
attention_reference check_attention(attention_call *call);
/* On the plan's route, and on the int16 one too if that was prefill-bf16. */
void check_fast_routes(attention_call *call);

#endif
