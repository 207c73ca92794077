/* A sound call of each operation, for tests of what all operations promise. */
#ifndef TESTS_SAMPLES_H
#define TESTS_SAMPLES_H

#include <halftile/halftile.h>

typedef enum operation {
    CAST,
    QUANTIZE,
    SCALED_ADD,
    REDUCE,
    LAYER_NORM,
    RMS_NORM,
    RESIDUAL_NORM, /* a layer norm whose second result is its residual */
    ROPE,
    SOFTMAX_BLOCK,
    MERGE_BLOCK,
    MERGE_ATTENTION,
    ADAMW,
    SGD,
    APPEND_KV,
    ATTENTION,
    LINEAR,
    GROUPED_LINEAR,
    MATMUL,
    CONV2D,
    OPERATIONS
} operation;

enum {
    MOST_ARGUMENTS = 40,
    MOST_RESULTS = 4
};

typedef struct argument {
    const char *name; /* as messages must spell it */
    bool optional;
    bool missing; /* passed as NULL */
    ht_tensor tensor;
    ht_quantized *low_bit; /* passed in place of the tensor, if set */
} argument;

typedef struct sample {
    operation operation;
    const char *name;
    bool large, low_bit;
    /* The results come first. After the arguments that every call has come further partials or
     * parts, or the tensors of the options: call_sample shows their order. */
    int results, count;
    argument arguments[MOST_ARGUMENTS];
    ht_tensor scales;  /* those that ht_quantize or ht_append_kv writes */
    ht_packed *packed; /* used in place of w, if set */
    union {
        struct {
            size_t size;
            ht_rounding rounding; /* not in ht_merge_block's */
        } common;
        ht_cast_options cast;
        ht_quantize_options quantize;
        ht_scaled_add_options scaled_add;
        ht_reduce_options reduce;
        ht_norm_options norm;
        ht_rope_options rope;
        ht_softmax_block_options softmax_block;
        ht_merge_block_options merge_block;
        ht_merge_attention_options merge_attention;
        ht_adamw_options adamw;
        ht_sgd_options sgd;
        ht_append_options append;
        ht_attention_options attention;
        ht_linear_options linear;
        ht_matmul_options matmul;
        ht_conv2d_options conv2d;
    } options;
    bool no_options; /* passed as NULL */
    float a, b;      /* ht_scaled_add's factors; `a` is also ht_softmax_block's scale */
    bool first, last;
    int64_t step;
    ht_stream stream;
    uint64_t first_offset; /* where the stream stands before each call */
} sample;

/* With default options, and no arguments yet. */
sample *empty_sample(operation op);

/* Dense f32 tensors whose axes all exceed 1, with default options. */
sample *small_sample(operation op);
/* Work enough for several threads, with random shapes, types, strides and options. */
sample *large_sample(operation op);

/* Now and then, for an operation that has a form for low-bit weights. */
bool draw_low_bit(operation op);
/* A number of columns near this one, which more low-bit formats can have. */
int64_t low_bit_columns(int64_t columns);
/* Makes weights low-bit, where the operation and the shapes allow: those that it casts, quantizes
 * or multiplies by. The tensors that they replace get their values. */
void use_low_bit(sample *s);

void set_default_options(sample *s);
bool has_weight(const sample *s);
ht_status pack_weight(ht_context *context, sample *s, const ht_pack_options *options);
/* Sets `packed`, which the caller destroys, if the operation has a weight. */
ht_status pack_sample(ht_context *context, sample *s);
/* Uses neither cmocka nor case memory, so any thread may call it. */
ht_status call_sample(ht_context *context, sample *s);
/* NULL for one that is missing. */
const ht_tensor *argument_of(const sample *s, int index);
/* All that a call writes, ended by NULL. */
void list_results(const sample *s, const ht_tensor *results[MOST_RESULTS + 1]);

typedef struct outcome {
    const char *bytes[MOST_RESULTS];
    uint64_t offset;
} outcome;

/* Of the call that has just succeeded. */
outcome outcome_of(const sample *s);
/* What the call gives on one thread. Afterwards, restore_memory() undoes any call. */
outcome expected_outcome(sample *s);
void assert_outcome(const sample *s, outcome expected);

#endif
