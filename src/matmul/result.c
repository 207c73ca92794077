#include "matmul/result.h"

#include "core/axes.h"
#include "core/check.h"
#include "core/overlap.h"
#include "formats/operand.h"

ht_status ht_check_bias(const char *operation, const char *name, ht_matrix *checked,
                        const ht_tensor *bias, const ht_tensor *out, int rank, const int64_t *shape)
{
    checked->data = NULL;
    if (!bias)
        return HT_OK;
    HT_TRY(ht_check_tensor(operation, name, bias, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, name, bias, rank, shape));
    HT_TRY(ht_check_apart(operation, "out", out, name, bias));
    ht_place_matrix(checked, bias, NULL, rank == 2 ? 0 : HT_NO_AXIS, rank - 1);
    return HT_OK;
}

ht_status ht_check_product_result(const ht_call *call, ht_result *result, const ht_tensor *out,
                                  const ht_result_options *options)
{
    const char *operation = call->operation;
    HT_TRY(ht_check_rounding(operation, &options->rounding));
    HT_TRY(ht_check_math(operation, options->math));
    HT_TRY(ht_check_activation(operation, options->activation));
    HT_TRY(ht_check_bias(operation, "bias", &result->bias, options->bias, out, 1,
                         &out->shape[out->rank - 1]));
    HT_TRY(ht_check_bias(operation, "output_scale", &result->scale, options->scale, out, 1,
                         &out->shape[out->rank - 1]));
    result->add.data = NULL;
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
    result->map = (ht_row_map){0};
    result->first_column = 0;
    result->gates = NULL;
    result->flushes = false;
    ht_merge_rows(&result->out);
    return HT_OK;
}

void ht_start_result(ht_result *result)
{
    result->encoding = ht_start_encoding(&result->rounding, &result->out);
}

void ht_flush_if_harmless(ht_call *call, ht_result *result, const ht_tensor *x, const ht_tensor *w,
                          ht_math math, bool rounds)
{
    bool scaled = x->scales.data || w->scales.data ||
                  (result->scale.data && result->scale.scales.data) ||
                  (result->bias.data && result->bias.scales.data) ||
                  (result->add.data && result->add.scales.data);
    bool wide_range = ht_has_f32_range(x->dtype) && ht_has_f32_range(w->dtype);
    result->flushes =
        math != HT_MATH_STRICT && !rounds && result->out.dtype == HT_BF16 && wide_range && !scaled;
    if (result->flushes)
        ht_flush_subnormals(call);
}

static int64_t terms_pitch(int64_t columns)
{
    return ht_round_up(columns, HT_CACHE_LINE / sizeof(float));
}

float *ht_take_terms(ht_arena *arena, int64_t columns)
{
    return ht_take(arena, 2 * terms_pitch(columns), sizeof(float));
}

static const float *read_term(const ht_result *result, float *to, const ht_matrix *term,
                              int64_t batch, int64_t column, int64_t columns)
{
    if (!term->data)
        return NULL;
    ht_matrix part = ht_submatrix(term, batch, 1, column, columns);
    HT_KERNELS(ht_matrix_kernels, result)->read(to, 0, &part);
    return to;
}

ht_column_terms ht_read_terms(const ht_result *result, float *room, int64_t batch, int64_t column,
                              int64_t columns)
{
    return (ht_column_terms){
        read_term(result, room + terms_pitch(columns), &result->scale, 0, column, columns),
        read_term(result, room, &result->bias, batch, column, columns)};
}

const float *ht_read_addends(const ht_result *result, const ht_sums *to, int64_t first,
                             int64_t rows)
{
    if (!result->add.data)
        return NULL;
    ht_matrix part;
    for (int64_t row = 0; row < rows; row += part.rows) {
        ht_place_rows(&part, &result->add, ht_mapped_row(result->map, first + row),
                      result->map.order ? 1 : rows - row, to->column - result->first_column,
                      to->columns);
        HT_KERNELS(ht_matrix_kernels, result)->read(to->values + row * to->pitch, to->pitch, &part);
    }
    return to->values;
}

static bool is_dense_matrix(const ht_tensor *tensor)
{
    return tensor->rank == 2 && tensor->strides[1] == 1 && !tensor->scales.data;
}

static void place_gates(ht_epilogue *epilogue, const ht_result *gates, int64_t row, int64_t column)
{
    epilogue->gates = NULL;
    if (!gates)
        return;
    epilogue->gates_pitch = gates->out.strides[0];
    epilogue->gates =
        (const float *)gates->out.data + row * gates->out.strides[0] + column - gates->first_column;
}

void ht_place_epilogue(ht_epilogue *epilogue, const ht_result *result, const ht_sums *sums,
                       int64_t first, int64_t rows)
{
    epilogue->terms = sums->terms;
    epilogue->activation = result->activation;
    epilogue->add.data = NULL;
    place_gates(epilogue, result->gates, first, sums->column);

    /* Rows that are out of order go one at a time, unless the kernel can scatter them. */
    const int64_t *order = result->map.order;
    bool scatters = order && is_dense_matrix(&result->out) &&
                    (!result->add.data || is_dense_matrix(&result->add));
    epilogue->places = scatters ? order + result->map.first + first : NULL;
    first = scatters ? 0 : ht_mapped_row(result->map, first);
    rows = order && !scatters ? 1 : rows;

    int64_t column = sums->column - result->first_column;
    epilogue->encoding = ht_encoding_at(result->encoding, first, column);
    ht_place_rows(&epilogue->out, &result->out, first, rows, column, sums->columns);
    if (result->add.data) {
        ht_place_rows(&epilogue->add, &result->add, first, epilogue->out.rows, column,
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
