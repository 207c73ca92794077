/* MUL_MAT and MUL_MAT_ID. Their sources are w, x and, for the second, each token's experts. */
#include "views.h"

#include <string.h>

static ht_linear_options options_for(const node *op)
{
    ht_linear_options options = ht_linear_defaults();
    options.math = math_of_product(op);
    return options;
}

static bool takes_operands(const node *op, int sources)
{
    const node *w = op->src[0];
    return uses_only(op, sources, 1 << SUMS_PRECISION | 1 << X_PRECISION) && is_float(op) &&
           is_float(op->src[1]) && (is_float(w) || (is_quantized(w) && leads_in_integers()));
}

/* `view` is of all of w, or of one of its stacks. */
static ht_status multiply_by_experts(engine *e, const node *op, const ht_tensor *out,
                                     const ht_tensor *x, const ht_tensor *view,
                                     const ht_tensor *experts)
{
    ht_quantized quantized = quantized_view_of(op->src[0], *view);
    ht_any_weights w = {.packed = packed_form(op->src[0])};
    if (!w.packed)
        w = quantized.format ? (ht_any_weights){.quantized = &quantized}
                             : (ht_any_weights){.tensor = view};
    ht_linear_options options = options_for(op);
    return ht_grouped_linear(e->context, out, x, w, experts, NULL, &options);
}

static ht_status multiply_by_matrix(engine *e, const node *op, const ht_tensor *out,
                                    const ht_tensor *x)
{
    const node *w = op->src[0];
    ht_linear_options options = options_for(op);
    if (packed_form(w))
        return ht_linear_packed(e->context, out, x, packed_form(w), NULL, &options);
    ht_tensor view = view_of(w, 2);
    ht_quantized quantized = quantized_view_of(w, view);
    return quantized.format ? ht_linear_quantized(e->context, out, x, &quantized, NULL, &options)
                            : ht_linear(e->context, out, x, &view, NULL, &options);
}

/* Each of w's matrices serves some neighbours in the batch, as a key head serves query heads. So
 * the two batch axes become [w's, neighbours, w's, neighbours]. */
static ht_tensor in_groups(const node *tensor, const node *w)
{
    ht_tensor whole = view_of(tensor, 4), split = whole;
    split.rank = 6;
    for (int axis = 0; axis < 2; axis++) {
        int64_t groups = w->ne[3 - axis], each = whole.shape[axis] / groups;
        split.shape[2 * axis] = groups;
        split.strides[2 * axis] = whole.strides[axis] * each;
        split.shape[2 * axis + 1] = each;
        split.strides[2 * axis + 1] = whole.strides[axis];
        split.shape[4 + axis] = whole.shape[2 + axis];
        split.strides[4 + axis] = whole.strides[2 + axis];
    }
    return split;
}

/* matmul takes no quantized operand, so the matrices stand in for experts. */
static ht_status multiply_by_quantized_batch(engine *e, const node *op)
{
    const node *w = op->src[0];
    int32_t *numbers = (int32_t *)get_scratch(e, (size_t)w->ne[2] * sizeof *numbers);
    if (!numbers)
        return HT_NO_RESOURCES;
    for (int32_t i = 0; i < w->ne[2]; i++)
        numbers[i] = i;
    for (int64_t i = 0; i < w->ne[3]; i++) {
        ht_tensor out = ht_select(in_groups(op, w), 0, i),
                  x = ht_select(in_groups(op->src[1], w), 0, i);
        ht_tensor stack = ht_select(view_of(w, 4), 0, i),
                  experts = ht_view(numbers, HT_I32, 4, x.shape);
        memcpy(experts.strides, (int64_t[]){0, 1, 0, 0}, sizeof(int64_t[4]));
        TRY(multiply_by_experts(e, op, &out, &x, &stack, &experts));
    }
    return HT_OK;
}

static bool takes_product(const node *op)
{
    return takes_operands(op, 2);
}

static ht_status run_product(engine *e, const node *op)
{
    const node *w = op->src[0];
    if (w->ne[2] * w->ne[3] == 1) {
        int rank = op->ne[2] * op->ne[3] == 1 ? 2 : 4;
        ht_tensor out = view_of(op, rank), x = view_of(op->src[1], rank);
        return multiply_by_matrix(e, op, &out, &x);
    }
    if (format_of(w))
        return multiply_by_quantized_batch(e, op);
    ht_tensor out = in_groups(op, w), x = in_groups(op->src[1], w);
    ht_tensor matrices = ht_transpose(in_groups(w, w), -1, -2);
    ht_matmul_options options = ht_matmul_defaults();
    options.math = math_of_product(op);
    return ht_matmul(e->context, &out, &x, &matrices, &options);
}

const operation mul_mat = {takes_product, run_product};

/* x has a row for each token, or for each choice. */
static bool takes_experts(const node *op)
{
    int64_t rows = op->src[1]->ne[1];
    return takes_operands(op, 3) && (rows == 1 || rows == op->ne[1]);
}

static int32_t choice_at(const node *experts, int64_t i)
{
    int32_t expert;
    size_t token = (size_t)(i / experts->ne[0]), slot = (size_t)(i % experts->ne[0]);
    memcpy(&expert, (const char *)experts->data + token * experts->nb[1] + slot * experts->nb[0],
           sizeof expert);
    return expert;
}

/* A choice of -1 gives zeros. It is first given the expert before it, which is read anyway. */
static ht_status run_experts(engine *e, const node *op)
{
    const node *w = op->src[0], *experts = op->src[2];
    const int64_t tokens = op->ne[2], top = op->ne[1];
    int32_t *choices = (int32_t *)get_scratch(e, (size_t)(tokens * top) * sizeof *choices);
    if (!choices)
        return HT_NO_RESOURCES;
    for (int64_t i = 0; i < tokens * top; i++) {
        int32_t expert = choice_at(experts, i);
        choices[i] = expert != -1 ? expert : i > 0 ? choices[i - 1] : 0;
    }
    ht_tensor out = view_of(op, 3), x = view_of(op->src[1], 3);
    if (x.shape[1] == 1) {
        x.shape[1] = top;
        x.strides[1] = 0;
    }
    ht_tensor stack = view_of(w, 3), chosen = ht_view2(choices, HT_I32, tokens, top);
    TRY(w->ne[2] == 1 ? multiply_by_matrix(e, op, &out, &x) /* as which it is packed */
                      : multiply_by_experts(e, op, &out, &x, &stack, &chosen));
    for (int64_t i = 0; i < tokens * top; i++)
        if (choice_at(experts, i) == -1)
            memset((char *)op->data + (size_t)(i / top) * op->nb[2] + (size_t)(i % top) * op->nb[1],
                   0, ggml_row_size(op->type, op->ne[0]));
    return HT_OK;
}

const operation mul_mat_id = {takes_experts, run_experts};
