/* ht_unpack: the values of packed weights, read as a GEMM in f32 reads them. */
#include "conv/conv.h"
#include "core/overlap.h"
#include "formats/operand.h"
#include "matmul/kernels/words.h"

#include <inttypes.h>

enum {
    PART = 128 /* along the depth, which stays in the first cache */
};

/* A task has one panel of one matrix, which is an expert's or a group's; or one chosen row. */
typedef struct {
    const ht_call *call;
    const ht_weights *w;
    const ht_tensor *chosen;
    ht_tensor out; /* [N, K] or [E, N, K]; filters keep their taps if those do not merge */
    ht_encoding encoding;
    bool has_groups;
    int64_t rows, width, panels; /* of a matrix, a panel and a matrix */
} job;

typedef struct {
    ht_panel_room room;
    float *rows;
    size_t bytes;
} worker;

static worker lay_out_worker(const job *j, char *base)
{
    ht_arena arena = {.base = base};
    worker own = {0};
    own.room.words = own.room.staging = ht_take(&arena, HT_STAGING_BYTES, 1);
    own.room.scales = ht_take(&arena, HT_MOST_SCALE_GROUPS * j->width, sizeof(float));
    own.rows = ht_take(&arena, j->width * PART, sizeof(float));
    own.bytes = arena.used;
    return own;
}

/* `row` is counted through all the matrices. */
static void write_part(const job *j, const float *from, int64_t row, int64_t rows, ht_range depth)
{
    const ht_tensor *out = &j->out;
    ht_matrix to;
    for (int64_t at = depth.first; at < depth.end; at += to.columns) {
        if (out->rank == 4) {
            int64_t index[4] = {row};
            ht_unravel(index + 1, at, 3, out->shape + 1);
            ht_place_matrix(&to, out, index, 0, 3);
            to.rows = rows;
            to.columns = ht_min(to.columns, depth.end - at);
        } else {
            ht_place_rows(&to, out, row, rows, at, ht_length(depth));
        }
        ht_encoding encoding = ht_encoding_at(j->encoding, row, at);
        HT_KERNELS(ht_matrix_kernels, j->call)
            ->write(&to, from + (at - depth.first), PART, &encoding);
    }
}

static void unpack_panel(const void *argument, int64_t task, void *scratch)
{
    const job *j = argument;
    worker own = lay_out_worker(j, scratch);
    int64_t matrix = task / j->panels;
    ht_range rows = ht_range_from(task % j->panels * j->width, j->width, j->rows);
    int64_t out_row = matrix * j->rows + rows.first, skipped = 0;
    if (j->chosen) { /* a panel is read from its start */
        int64_t row = ht_integer_at(j->chosen, &task);
        skipped = row % j->width;
        rows = (ht_range){row - skipped, row + 1};
        matrix = 0;
        out_row = task;
    }
    const int64_t count = ht_length(rows) - skipped;
    ht_weight_matrix all, part;
    ht_place_weight_matrix(&all, j->w, matrix, j->rows, j->has_groups);
    for (int64_t at = 0; at < all.codes.columns; at += PART) {
        ht_range depth = ht_range_from(at, PART, all.codes.columns);
        ht_take_weights(&part, &all, rows, depth);
        HT_KERNELS(ht_panel_kernels, j->call)->read_values(&own.room, &part);
        ht_matrix steps = ht_f32_matrix((float *)own.room.words + skipped, ht_length(depth), count,
                                        j->width),
                  upright = ht_transposed(&steps);
        HT_KERNELS(ht_matrix_kernels, j->call)->read(own.rows, PART, &upright);
        write_part(j, own.rows, out_row, count, depth);
    }
}

static int64_t matrices_in(const ht_packed *w, const int64_t *shape)
{
    int64_t groups = w->options.geometry.groups;
    if (w->rank < 4)
        return w->rank == 3 ? shape[0] : 1;
    return ht_depthwise_suits(w->target, shape, groups) ? 1 : groups;
}

static ht_status check_chosen(const char *operation, const ht_tensor *out, const ht_tensor *chosen,
                              const ht_packed *w)
{
    HT_TRY(ht_check_tensor(operation, "rows", chosen, HT_INTEGER_TYPES));
    HT_TRY(ht_check_apart(operation, "out", out, "rows", chosen));
    if (w->rank != 2 || chosen->rank != 1)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w must be [N, K] and rows a vector, but they have ranks %d and %d", w->rank,
                       chosen->rank);
    for (int64_t i = 0, count = w->weights.tensor.shape[0]; i < chosen->shape[0]; i++) {
        int64_t row = ht_integer_at(chosen, &i);
        if (row < 0 || row >= count)
            return HT_FAIL(HT_BAD_VALUE, operation,
                           "rows has %" PRId64 " at %" PRId64 ", but w has %" PRId64
                           " rows, numbered from 0",
                           row, i, count);
    }
    return ht_check_shape(operation, "out", out, 2,
                          (int64_t[]){chosen->shape[0], w->weights.tensor.shape[1]});
}

static ht_status unpack(ht_call *call, const ht_tensor *out, const ht_packed *w,
                        const ht_tensor *chosen, const ht_cast_options *given)
{
    const char *operation = call->operation;
    ht_cast_options options = ht_cast_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(ht_check_rounding(operation, &options.rounding));
    if (!w)
        return HT_FAIL(HT_BAD_VALUE, operation, "w is NULL");
    HT_TRY(ht_check_packed(call, "w", w, w->rank, w->options.math));
    if (w->weights.format == HT_I16_PAIRS)
        return HT_FAIL(
            HT_BAD_VALUE, operation,
            "w was rounded to int16 for fast math; pack it with compact to keep its values");
    const int64_t *shape =
        w->rank == 4 ? ((const ht_packed_filters *)w)->shape : w->weights.tensor.shape;
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(chosen ? check_chosen(operation, out, chosen, w)
                  : ht_check_shape(operation, "out", out, w->rank, shape));
    int64_t count = ht_element_count(out), matrices = matrices_in(w, shape);
    if (count == 0)
        return HT_OK;

    job j = {call, &w->weights, chosen, .has_groups = w->rank == 4,
             .width = ht_panel_width(call->target)};
    if (w->rank < 4 || !ht_filters_as_matrix(&j.out, out, true))
        j.out = *out;
    j.rows = w->rank == 3 ? shape[1] : shape[0] / matrices;
    j.panels = ht_ceil_div(j.rows, j.width);
    int64_t tasks = chosen ? chosen->shape[0] : matrices * j.panels;
    double read = (double)count * (chosen ? (double)j.width / 2 : 1);
    HT_TRY(ht_reserve(call, ht_workers_for(call, tasks, 0.15 * read), 0,
                      lay_out_worker(&j, NULL).bytes));
    j.encoding = ht_start_encoding(&options.rounding, out);
    j.encoding.row_pitch = (uint64_t)(count / (chosen ? tasks : matrices * j.rows));
    ht_parallel(call, tasks, unpack_panel, &j);
    return HT_OK;
}

ht_status ht_unpack(ht_context *context, const ht_tensor *out, const ht_packed *w,
                    const ht_cast_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, unpack(&call, out, w, NULL, options));
}

ht_status ht_unpack_rows(ht_context *context, const ht_tensor *out, const ht_packed *w,
                         const ht_tensor *rows, const ht_cast_options *options)
{
    if (!rows)
        return HT_FAIL(HT_BAD_VALUE, __func__, "rows is NULL");
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, unpack(&call, out, w, rows, options));
}
