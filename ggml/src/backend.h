/* halftile as a ggml back end, on its public headers alone. docs/llama.md is the manual.
 *
 *     device.c      what ggml loads, once host.c has found that it may
 *     weights.c     the buffers in which llama.cpp's weights are packed
 *     backend.c     runs a graph's nodes: those of products.c and attention.c
 *     precision.c   chooses their arithmetic
 *
 * ggml's scheduler gives every other node to its own CPU back end. Both work in host memory, so
 * nothing is copied between them. */
#pragma once

#include <ggml-backend-impl.h>
#include <halftile/halftile.h>

#define NAME "halftile"

#define TRY(call)                                                                                  \
    do {                                                                                           \
        ht_status status_ = (call);                                                                \
        if (status_ != HT_OK)                                                                      \
            return status_;                                                                        \
    } while (0)

typedef struct ggml_tensor node;

/* What one of ggml's back ends computes with. It serves one thread at a time. */
typedef struct engine {
    ht_context *context;
    int threads;
    char *scratch;
    size_t scratch_bytes;
} engine;

/* At least so many bytes, until the next call; or NULL. */
char *get_scratch(engine *e, size_t bytes);

typedef struct operation {
    bool (*takes)(const node *op); /* if it can give just what ggml defines */
    ht_status (*run)(engine *e, const node *op);
} operation;
extern const operation mul_mat, mul_mat_id, flash_attention;

/* NULL for one that is left to ggml. */
const operation *operation_of(const node *op);

/* A back end of the registered device. */
ggml_backend_t make_backend(ggml_backend_dev_t registered);
void set_threads(ggml_backend_t backend, int threads);

extern struct ggml_backend_buffer_type weights_type;
bool is_in_weights(const node *tensor);
/* Ends the program, where ggml would abort: the CPU could not write a cache in those buffers. */
_Noreturn void refuse_cache(void);
/* NULL unless the tensor is packed; its `data` then holds nothing. */
const ht_packed *packed_form(const node *tensor);

/* A product's parameters: the least precision of its sums, which f32 always meets, and of x. */
enum {
    SUMS_PRECISION = 0,
    X_PRECISION = 3
};
/* `cpu` is ggml's own device, or NULL. */
void learn_precision(ggml_backend_dev_t cpu);
ht_math math_of_product(const node *op);
ht_math math_of_attention(const node *op);

/* False, once it has printed why, unless this is the ggml that it was built for, with no GPU. */
bool suits_host(void);
/* Counted at loading, before ggml pins any thread. */
int processor_count(void);
/* Whether halftile's integer products beat those that ggml has for this CPU. */
bool leads_in_integers(void);
