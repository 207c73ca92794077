/* Chooses arithmetic that leaves a model no less accurate than ggml's own would. */
#include "backend.h"

#include <stdlib.h>
#include <string.h>

enum {
    PRECISION_F32 = 10, /* ggml's hints grow coarser; 0 is none */
    PRECISION_Q8 = 30,
    MOST_STEPS = 12, /* from a query back to its product */
    SIDE = 64        /* enough for ggml's kernels of many rows */
};

static bool rounds_for_f16, is_fast_by_request;

/* Some versions round x to f16 for f16 weights, and some do not. 1 + 2^-14 tells which. */
static bool finds_rounding(ggml_backend_t cpu, struct ggml_context *memory)
{
    node *w = ggml_new_tensor_2d(memory, GGML_TYPE_F16, SIDE, SIDE);
    node *x = ggml_new_tensor_2d(memory, GGML_TYPE_F32, SIDE, SIDE);
    for (int i = 0; i < SIDE * SIDE; i++) {
        ((ggml_fp16_t *)w->data)[i] = ggml_fp32_to_fp16(1);
        ((float *)x->data)[i] = 1 + 0x1p-14F;
    }
    node *product = ggml_mul_mat(memory, w, x);
    struct ggml_cgraph *graph = ggml_new_graph(memory);
    ggml_build_forward_expand(graph, product);
    return ggml_backend_graph_compute(cpu, graph) == GGML_STATUS_SUCCESS &&
           *(const float *)product->data == SIDE;
}

void learn_precision(ggml_backend_dev_t cpu)
{
    const char *request = getenv("HALFTILE_GGML_FAST");
    is_fast_by_request = request && strcmp(request, "1") == 0;
    ggml_backend_t backend = cpu ? ggml_backend_dev_init(cpu, NULL) : NULL;
    if (!backend)
        return;
    struct ggml_context *memory = ggml_init((struct ggml_init_params){.mem_size = 1 << 20});
    rounds_for_f16 = finds_rounding(backend, memory);
    ggml_free(memory);
    ggml_backend_free(backend);
}

/* Where ggml rounds x, it does so to the weights' type or to int8, and halftile's int16 and int8
 * are finer than those. */
ht_math math_of_product(const node *op)
{
    enum ggml_type type = op->src[0]->type;
    int32_t least = op->op_params[X_PRECISION];
    bool is_exact = type == GGML_TYPE_F32 || (type == GGML_TYPE_F16 && !rounds_for_f16);
    if (least == PRECISION_F32 || (is_exact && !is_fast_by_request))
        return HT_MATH_DEFAULT;
    return least == 0 || least >= PRECISION_Q8 ? HT_MATH_INT8 : HT_MATH_FAST;
}

/* ggml's own is in f32. int16 adds a quarter to the error of an f16 cache, which shows only in a
 * model whose products are exact, so it follows the product that made the queries. An f32 cache
 * asks for more. */
ht_math math_of_attention(const node *op)
{
    const node *source = op->src[1]->type == GGML_TYPE_F32 ? NULL : op->src[0];
    for (int step = 0; source && step < MOST_STEPS; step++, source = source->src[0])
        if (source->op == GGML_OP_MUL_MAT)
            return math_of_product(source);
    return is_fast_by_request ? HT_MATH_FAST : HT_MATH_DEFAULT;
}
