/* From checked operands to a finished product. */
#include "matmul/matmul.h"

#include "core/check.h"
#include "core/route.h"
#include "core/view.h"

ht_status ht_check_operand(const char *operation, const char *name, const ht_tensor *tensor)
{
    HT_TRY(ht_check_tensor(operation, name, tensor, HT_VALUE_TYPES));
    if (tensor->rank == 0)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has no axes, but needs at least one", name);
    return HT_OK;
}

ht_status ht_multiply(ht_call *call, ht_result *result, const ht_tensor *x, const ht_weights *w,
                      ht_math math)
{
    int64_t count = ht_element_count(&result->out);
    if (count == 0)
        return HT_OK;
    const int64_t *shape = w->tensor.shape;
    int rank = w->tensor.rank;
    ht_matrix_loader rows;
    ht_product product; /* its plan is large, and need not be cleared */
    product.batches = 1;
    for (int axis = 0; axis < rank - 2; axis++)
        product.batches *= shape[axis];
    product.columns = shape[rank - 2];
    product.depth = shape[rank - 1];
    product.rows = count / (product.batches * product.columns);
    product.batches_are_groups = false;
    product.x = &rows.loader;
    product.w = w;
    product.result = result;
    product.math = math;
    product.grid.ragged_rows = 0;
    ht_open_matrix_loader(&rows, x, product.rows);
    ht_plan_product(call, &product);
    HT_TRY(ht_reserve(call, product.grid.workers, product.shared_bytes, product.worker_bytes));
    ht_start_result(result);
    ht_flush_if_harmless(call, result, x, &w->tensor, math, ht_rounds_to_int16(&product));
    ht_report_route(call, product.route);
    product.run(call, &product, call->shared_scratch);
    return HT_OK;
}
