#include "matmul/result.h"

#include "core/check.h"
#include "core/overlap.h"
#include "formats/operand.h"

static void move_axis(ht_tensor *tensor, int to, int from)
{
    tensor->shape[to] = tensor->shape[from];
    tensor->strides[to] = tensor->strides[from];
    tensor->scales.strides[to] = tensor->scales.strides[from];
    tensor->scales.block[to] = tensor->scales.block[from];
    tensor->scales.origin[to] = tensor->scales.origin[from];
}

static bool continues(const int64_t *strides, int outer, int64_t inner_extent)
{
    int64_t reach;
    return !__builtin_mul_overflow(strides[outer + 1], inner_extent, &reach) &&
           reach == strides[outer];
}

static bool can_merge(const ht_tensor *tensor, int outer)
{
    const ht_scales *scales = &tensor->scales;
    int64_t extent = tensor->shape[outer + 1];
    if (!continues(tensor->strides, outer, extent))
        return false;
    return !scales->data || (continues(scales->strides, outer, extent) &&
                             (scales->strides[outer + 1] == 0 ||
                              (scales->block[outer] == 1 && scales->block[outer + 1] == 1)));
}

void ht_merge_axes(ht_tensor *tensor, int first, int last)
{
    for (int outer = last - 1; outer >= first; outer--) {
        if (tensor->shape[outer + 1] != 1) {
            if (tensor->shape[outer] != 1 && !can_merge(tensor, outer))
                continue;
            tensor->shape[outer + 1] *= tensor->shape[outer];
            move_axis(tensor, outer, outer + 1);
        }
        tensor->rank--;
        for (int axis = outer + 1; axis < tensor->rank; axis++)
            move_axis(tensor, axis, axis + 1);
    }
}

static void swap(int64_t *values, int first)
{
    int64_t value = values[first];
    values[first] = values[first + 1];
    values[first + 1] = value;
}

void ht_swap_last_axes(ht_tensor *tensor)
{
    int first = tensor->rank - 2;
    swap(tensor->shape, first);
    swap(tensor->strides, first);
    swap(tensor->scales.strides, first);
    swap(tensor->scales.block, first);
    swap(tensor->scales.origin, first);
}

void ht_insert_axis(ht_tensor *tensor, int axis)
{
    for (int to = tensor->rank++; to > axis; to--)
        move_axis(tensor, to, to - 1);
    tensor->shape[axis] = tensor->scales.block[axis] = 1;
    tensor->strides[axis] = tensor->scales.strides[axis] = tensor->scales.origin[axis] = 0;
}

void ht_merge_rows(ht_tensor *tensor)
{
    if (tensor->rank == 1)
        ht_insert_axis(tensor, 0);
    ht_merge_axes(tensor, 0, tensor->rank - 2);
}

void ht_place_rows(ht_matrix *run, const ht_tensor *tensor, int64_t first, int64_t rows,
                   int64_t column, int64_t columns)
{
    int64_t index[HT_MAX_RANK];
    index[0] = first;
    if (tensor->rank > 2)
        ht_unravel(index, first, tensor->rank - 1, tensor->shape);
    index[tensor->rank - 1] = column;
    ht_place_matrix(run, tensor, index, tensor->rank - 2, tensor->rank - 1);
    run->rows = ht_min(run->rows, rows);
    run->columns = ht_min(run->columns, columns);
}

ht_status ht_check_product_result(const ht_call *call, ht_result *result, const ht_tensor *out,
                                  const ht_result_options *options)
{
    const char *operation = call->operation;
    const ht_tensor *bias = options->bias;
    HT_TRY(ht_check_rounding(operation, &options->rounding));
    HT_TRY(ht_check_choice(operation, "math", (int)options->math, HT_MATH_FAST));
    HT_TRY(ht_check_activation(operation, options->activation));
    result->bias.data = result->add.data = NULL;
    if (bias) {
        HT_TRY(ht_check_tensor(operation, "bias", bias, HT_VALUE_TYPES));
        HT_TRY(ht_check_shape(operation, "bias", bias, 1, &out->shape[out->rank - 1]));
        HT_TRY(ht_check_apart(operation, "out", out, "bias", bias));
        result->bias = ht_matrix_at(bias, NULL, HT_NO_AXIS, 0);
    }
    if (options->add) {
        result->add = (ht_tensor){0};
        HT_TRY(ht_check_broadcast(operation, "add", &result->add, options->add, HT_VALUE_TYPES,
                                  out->rank, out->shape));
        HT_TRY(ht_check_same_or_apart(operation, "out", out, "add", &result->add));
        ht_merge_rows(&result->add);
    }
    result->target = call->target;
    result->out = *out;
    result->activation = options->activation;
    result->rounding = options->rounding;
    ht_merge_rows(&result->out);
    return HT_OK;
}

void ht_start_result(ht_result *result)
{
    result->encoding = ht_start_encoding(&result->rounding, &result->out);
}

void ht_flush_if_harmless(ht_call *call, const ht_result *result, const ht_tensor *x,
                          const ht_tensor *w, ht_math math)
{
    bool scaled = x->scales.data || w->scales.data ||
                  (result->bias.data && result->bias.scales.data) ||
                  (result->add.data && result->add.scales.data);
    bool wide_range = ht_has_f32_range(x->dtype) && ht_has_f32_range(w->dtype);
    if (math == HT_MATH_DEFAULT && result->out.dtype == HT_BF16 && wide_range && !scaled)
        ht_flush_subnormals(call);
}

const float *ht_read_bias(const ht_result *result, float *to, int64_t column, int64_t columns)
{
    if (!result->bias.data)
        return NULL;
    ht_matrix part = ht_submatrix(&result->bias, 0, 1, column, columns);
    HT_KERNELS(ht_matrix_kernels, result)->read(to, 0, &part);
    return to;
}

void ht_place_epilogue(ht_epilogue *epilogue, const ht_result *result, const ht_sums *sums,
                       int64_t first, int64_t rows)
{
    epilogue->bias = sums->bias;
    epilogue->activation = result->activation;
    epilogue->encoding = ht_encoding_at(result->encoding, first, sums->column);
    epilogue->add.data = NULL;
    epilogue->is_far = epilogue->flushes = false;
    ht_place_rows(&epilogue->out, &result->out, first, rows, sums->column, sums->columns);
    if (result->add.data) {
        ht_place_rows(&epilogue->add, &result->add, first, epilogue->out.rows, sums->column,
                      sums->columns);
        epilogue->out.rows = epilogue->add.rows;
    }
}

void ht_finish_rows(const ht_result *result, ht_sums *sums, int64_t first, int64_t rows)
{
    ht_epilogue epilogue;
    for (int64_t row = first, end = first + rows; row < end; row += epilogue.out.rows) {
        ht_place_epilogue(&epilogue, result, sums, row, end - row);
        HT_KERNELS(ht_epilogue_kernels, result)->finish(&epilogue, sums->values, sums->pitch);
        sums->values += epilogue.out.rows * sums->pitch;
    }
}
