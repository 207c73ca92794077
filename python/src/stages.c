/* Attention in parts. */
#include "binding.h"

PyObject *bind_softmax_block(py_call *call, PyObject *const *args)
{
    enum {
        SCORES,
        SCALE,
        KEYS,
        LAYOUT,
        RESULT
    };
    ht_tensor scores;
    float scale = 0;
    ht_softmax_block_options options = ht_softmax_block_defaults();
    if (!read_tensor(call, args[SCORES], "scores", &scores) ||
        !read_number(call, args[SCALE], "scale", &scale) ||
        (args[KEYS] != Py_None && !read_integer(call, args[KEYS], "keys", &options.keys)) ||
        !read_layout(call, args[LAYOUT], &options.layout))
        return NULL;

    ht_tensor weights, rows[2];
    plan_like(&weights, result_type(&scores), &scores, scores.rank);
    plan_like(&rows[0], HT_F32, &scores, scores.rank - 1);
    if (options.layout == HT_PANELS && scores.rank == 3)
        rows[0] = (ht_tensor){.dtype = HT_F32, .rank = 1, .shape = {scores.shape[1]}};
    rows[1] = rows[0];
    PyObject *result = make_result(call, args + RESULT, &weights, &options.rounding);
    result = result ? with_tensors(call, result, rows, 2) : NULL;
    if (!result || !begin(call))
        return NULL;
    ht_status status =
        ht_softmax_block(call->context, &weights, &rows[0], &rows[1], &scores, scale, &options);
    return finish(call, status, result);
}

PyObject *bind_merge_block(py_call *call, PyObject *const *args)
{
    enum {
        ACC,
        ACC_MAX,
        ACC_SUM,
        VALUES,
        ROW_MAX,
        ROW_SUM,
        FIRST,
        LAST,
        LAYOUT
    };
    ht_tensor acc, acc_max, acc_sum, values, row_max, row_sum;
    bool first = false, last = false;
    ht_merge_block_options options = ht_merge_block_defaults();
    if (!view_plain(call, args[ACC], "acc", WRITE, &acc) ||
        !view_plain(call, args[ACC_MAX], "acc_max", WRITE, &acc_max) ||
        !view_plain(call, args[ACC_SUM], "acc_sum", WRITE, &acc_sum) ||
        !read_tensor(call, args[VALUES], "values", &values) ||
        !read_tensor(call, args[ROW_MAX], "row_max", &row_max) ||
        !read_tensor(call, args[ROW_SUM], "row_sum", &row_sum) ||
        !read_flag(call, args[FIRST], "first", &first) ||
        !read_flag(call, args[LAST], "last", &last) ||
        !read_layout(call, args[LAYOUT], &options.layout) || !begin(call))
        return NULL;
    ht_status status = ht_merge_block(call->context, &acc, &acc_max, &acc_sum, &values, &row_max,
                                      &row_sum, first, last, &options);
    return finish(call, status, args[ACC]);
}

PyObject *bind_merge_attention(py_call *call, PyObject *const *args)
{
    enum {
        OUTS,
        LSES,
        RESULT
    };
    tensor_list outs, lses;
    ht_merge_attention_options options = ht_merge_attention_defaults();
    if (!read_tensors(call, args[OUTS], "outs", &outs) ||
        !read_tensors(call, args[LSES], "lses", &lses))
        return NULL;
    if (outs.count != lses.count) {
        refuse(call, PyExc_ValueError, "outs has %zu parts but lses has %zu", outs.count,
               lses.count);
        return NULL;
    }

    const ht_tensor *first = outs.items;
    ht_tensor out, lse;
    plan_like(&out, result_type(first), first, first->rank);
    plan_like(&lse, HT_F32, first, first->rank - 1);
    PyObject *result = make_result(call, args + RESULT, &out, &options.rounding);
    result = result ? with_tensors(call, result, &lse, 1) : NULL;
    if (!result || !begin(call))
        return NULL;
    ht_status status =
        ht_merge_attention(call->context, &out, &lse, outs.items, lses.items, outs.count, &options);
    return finish(call, status, result);
}
