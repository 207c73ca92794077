/* ht_cast_quantized: the values of low-bit weights. */
#include "core/call.h"
#include "formats/kernels/strips.h"
#include "formats/operand.h"
#include "formats/quantized.h"

enum {
    TASK_COLUMNS = 4 * HT_PART
};

/* A task has one strip, and some of its columns. */
typedef struct {
    const ht_call *call;
    const ht_tensor *out;
    ht_low_bit w;
    ht_encoding encoding;
    int64_t lanes, strips, pieces; /* the last two are of a matrix, and of a strip */
} job;

static void cast_piece(const void *argument, int64_t task, void *scratch)
{
    const job *j = argument;
    int64_t strip = task / j->pieces;
    ht_low_bit_window w = {
        &j->w, strip / j->strips, ht_range_from(strip % j->strips * j->lanes, j->lanes, j->w.rows),
        ht_range_from(task % j->pieces * TASK_COLUMNS, TASK_COLUMNS, j->w.columns)};
    float *columns = scratch, *rows = columns + j->lanes * TASK_COLUMNS;
    const ht_matrix_kernels *kernels = HT_KERNELS(ht_matrix_kernels, j->call);
    HT_KERNELS(ht_strip_kernels, j->call)
        ->read_values(columns, j->lanes, &w, rows + j->lanes * TASK_COLUMNS);
    ht_matrix made = ht_f32_matrix(columns, ht_length(w.columns), ht_length(w.rows), j->lanes),
              upright = ht_transposed(&made), to;
    kernels->read(rows, TASK_COLUMNS, &upright);

    int64_t row = w.matrix * j->w.rows + w.rows.first;
    ht_encoding encoding = ht_encoding_at(j->encoding, row, w.columns.first);
    ht_place_rows(&to, j->out, row, upright.rows, w.columns.first, upright.columns);
    kernels->write(&to, rows, TASK_COLUMNS, &encoding);
}

static ht_status cast(ht_call *call, const ht_tensor *out, const ht_quantized *w,
                      const ht_cast_options *given)
{
    const char *operation = call->operation;
    ht_cast_options options = ht_cast_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(ht_check_rounding(operation, &options.rounding));
    job j = {call, out, .lanes = HT_KERNELS(ht_strip_kernels, call)->lanes};
    HT_TRY(ht_check_quantized(operation, "w", &j.w, w));
    int64_t shape[HT_MAX_RANK];
    int rank = ht_quantized_shape(shape, w);
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, rank, shape));
    HT_TRY(ht_check_apart_from_quantized(operation, "out", out, "w", w));
    int64_t count = ht_element_count(out);
    if (count == 0)
        return HT_OK;

    j.strips = ht_ceil_div(j.w.rows, j.lanes);
    j.pieces = ht_ceil_div(j.w.columns, TASK_COLUMNS);
    int64_t tasks = j.w.matrices * j.strips * j.pieces;
    HT_TRY(ht_reserve(call, ht_workers_for(call, tasks, 0.15 * (double)count), 0,
                      2 * (size_t)j.lanes * TASK_COLUMNS * sizeof(float) + HT_STRIP_SCRATCH_BYTES));
    j.encoding = ht_start_encoding(&options.rounding, out);
    ht_parallel(call, tasks, cast_piece, &j);
    return HT_OK;
}

ht_status ht_cast_quantized(ht_context *context, const ht_tensor *out, const ht_quantized *w,
                            const ht_cast_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, cast(&call, out, w, options));
}
