/* ht_matmul. */
#include "core/axes.h"
#include "core/check.h"
#include "core/overlap.h"
#include "matmul/matmul.h"
#include "matmul/tuning.h"

ht_matmul_options ht_matmul_defaults(void)
{
    return (ht_matmul_options){.size = sizeof(ht_matmul_options)};
}

/* The shape of a [..., M, K] times b [..., K, N], whose rank is the larger of theirs. */
static bool product_shape(int64_t *shape, int rank, const ht_tensor *a, const ht_tensor *b)
{
    for (int back = 3; back <= rank; back++) {
        int64_t of_a = back <= a->rank ? a->shape[a->rank - back] : 1;
        int64_t of_b = back <= b->rank ? b->shape[b->rank - back] : 1;
        if (of_a != of_b && of_a != 1 && of_b != 1)
            return false;
        shape[rank - back] = of_a == 1 ? of_b : of_a;
    }
    shape[rank - 2] = a->shape[a->rank - 2];
    shape[rank - 1] = b->shape[b->rank - 1];
    return true;
}

/* The operands and the result of a matmul, with the axes that vectors lack. */
typedef struct {
    ht_tensor a, b, out;
} matrices;

static ht_status check_matrices(const char *operation, matrices *m, const ht_tensor *out,
                                const ht_tensor *a, const ht_tensor *b)
{
    HT_TRY(ht_check_operand(operation, "a", a));
    HT_TRY(ht_check_operand(operation, "b", b));
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    m->a = *a;
    m->b = *b;
    m->out = *out;
    if (a->rank == 1)
        ht_insert_axis(&m->a, 0);
    if (b->rank == 1)
        ht_insert_axis(&m->b, 1);
    int64_t columns = m->a.shape[m->a.rank - 1], rows = m->b.shape[m->b.rank - 2];
    if (columns != rows)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "a has %" PRId64 " columns but b has %" PRId64 " rows", columns, rows);

    int rank = (int)ht_max(m->a.rank, m->b.rank);
    int64_t shape[HT_MAX_RANK];
    if (!product_shape(shape, rank, &m->a, &m->b))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "a has shape %s and b has %s, whose leading axes do not broadcast",
                       ht_shape_text(a->rank, a->shape).text,
                       ht_shape_text(b->rank, b->shape).text);
    if (a->rank == 1)
        shape[rank - 2] = shape[rank - 1];
    HT_TRY(ht_check_shape(operation, "out", out, rank - (a->rank == 1) - (b->rank == 1), shape));
    if (b->rank == 1)
        ht_insert_axis(&m->out, m->out.rank);
    if (a->rank == 1)
        ht_insert_axis(&m->out, m->out.rank - 1);
    HT_TRY(ht_check_apart(operation, "out", out, "a", a));
    return ht_check_apart(operation, "out", out, "b", b);
}

/* Gives an operand the result's leading axes. */
static void stretch(ht_tensor *operand, const ht_tensor *out)
{
    while (operand->rank < out->rank)
        ht_insert_axis(operand, 0);
    for (int axis = 0; axis < out->rank - 2; axis++) {
        if (operand->shape[axis] == 1)
            operand->strides[axis] = operand->scales.strides[axis] = 0;
        operand->shape[axis] = out->shape[axis];
    }
}

/* Batches that share their weights are more rows for them. */
static void drop_shared_batches(ht_tensor *w)
{
    for (int axis = w->rank - 3; axis >= 0; axis--) {
        if (w->shape[axis] > 1 &&
            (w->strides[axis] != 0 || (w->scales.data && w->scales.strides[axis] != 0)))
            return;
        w->shape[axis] = 1;
    }
}

/* Weights suit any layout, so a transposed a that meets few columns is better off as weights. */
static bool gains_from_swapping(const matrices *m, const ht_matmul_options *options)
{
    int64_t side = ht_min(m->a.shape[m->a.rank - 2], m->a.shape[m->a.rank - 1]);
    int64_t columns = m->out.shape[m->out.rank - 1];
    bool is_transposed = m->a.strides[m->a.rank - 2] == 1 && m->a.strides[m->a.rank - 1] != 1;
    if (options->math == HT_MATH_STRICT ||
        (ht_allows_int16(options->math) && columns >= HT_FEWEST_I16_COLUMNS))
        return false;
    return is_transposed && columns <= side / 2 && !options->rounding.stochastic;
}

static ht_status matmul(ht_call *call, const ht_tensor *out, const ht_tensor *a, const ht_tensor *b,
                        const ht_matmul_options *given)
{
    ht_matmul_options options = ht_matmul_defaults();
    HT_TRY(ht_read_options(call->operation, &options, given));
    HT_TRY(ht_check_math(call->operation, options.math)); /* before a swap replaces it */
    matrices m;
    HT_TRY(check_matrices(call->operation, &m, out, a, b));
    ht_swap_last_axes(&m.b);

    if (gains_from_swapping(&m, &options)) {
        ht_tensor matrix = m.a;
        m.a = m.b;
        m.b = matrix;
        ht_swap_last_axes(&m.out);
        options.math = HT_MATH_DEFAULT; /* a guard would now watch the result's columns */
    }
    stretch(&m.a, &m.out);
    stretch(&m.b, &m.out);
    drop_shared_batches(&m.b);

    ht_result result;
    HT_TRY(ht_check_product_result(
        call, &result, &m.out,
        &(ht_result_options){.rounding = options.rounding, .math = options.math}));
    ht_weights w;
    ht_leave_in_place(&w, &m.b);
    return ht_multiply(call, &result, &m.a, &w, options.math);
}

ht_status ht_matmul(ht_context *context, const ht_tensor *out, const ht_tensor *a,
                    const ht_tensor *b, const ht_matmul_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, matmul(&call, out, a, b, options));
}
