/* ht_mpi_reduce: each rank calls ht_reduce on its slice of every rank's partial. */
#include "slices.h"
#include "tensors.h"

#include <inttypes.h>

typedef struct reduction {
    ht_mpi_group *group;
    const ht_tensor *out, *partial, *bias;
    ht_reduce_options options;

    ht_dtype sent_type;
    int64_t columns;       /* of a row; 16 for panels */
    int64_t unit_elements; /* 1, or a whole panel's */
    sliced_array partials, sums;
    ht_mpi_span own; /* in elements */
    const void *sent;
    char *slices, *own_sums;
    void *all_sums;
} reduction;

static bool check_shapes(const reduction *r)
{
    const ht_tensor *out = r->out, *partial = r->partial;
    if (out->rank != partial->rank)
        return REFUSE(r->group, "out has %d axes but partial has %d", out->rank, partial->rank);
    for (int axis = 0; axis < out->rank; axis++)
        if (out->shape[axis] != partial->shape[axis])
            return REFUSE(r->group, "axis %d is %" PRId64 " long in out but %" PRId64 " in partial",
                          axis, out->shape[axis], partial->shape[axis]);
    if (r->options.layout == HT_PANELS && (out->rank != 3 || out->shape[2] != HT_PANEL_WIDTH))
        return REFUSE(r->group, "panels are [panels, rows, 16], and out is not");
    return true;
}

/* Has halftile check the types, the bias and the options, on a job with no rows. */
static bool rehearse(const reduction *r)
{
    ht_tensor out = r->options.layout == HT_PANELS
                        ? ht_view3(NULL, r->out->dtype, r->out->shape[0], 0, r->columns)
                        : ht_view2(NULL, r->out->dtype, 0, r->columns);
    ht_tensor partial = ht_view(NULL, r->partial->dtype, out.rank, out.shape);
    return ht_mpi_passed(r->group,
                         ht_reduce(r->group->context, &out, &partial, 1, r->bias, &r->options));
}

static bool check(reduction *r, const ht_reduce_options *options)
{
    if (options && options->size != sizeof *options)
        return REFUSE(r->group, "options must start from ht_reduce_defaults()");
    r->options = options ? *options : ht_reduce_defaults();
    if (!ht_mpi_check_result(r->group, "out", r->out) ||
        !ht_mpi_check_tensor(r->group, "partial", r->partial) || !check_shapes(r))
        return false;
    r->columns = r->out->rank ? r->out->shape[r->out->rank - 1] : 1;
    return rehearse(r);
}

static void state_terms(const reduction *r)
{
    ht_mpi_group *group = r->group;
    ht_mpi_state_shape(group, "out", r->out, -1);
    ht_mpi_state(group, "the type of out", TYPE, r->out->dtype);
    ht_mpi_state(group, "the type of partial", TYPE, r->partial->dtype);
    ht_mpi_state(group, "whether partial has scales", NUMBER, r->partial->scales.data != NULL);
    ht_mpi_state(group, "activation", NUMBER, r->options.activation);
    ht_mpi_state(group, "layout", NUMBER, r->options.layout);
    ht_mpi_state_rounding(group, r->options.rounding);
    ht_mpi_state_values(group, "bias", r->bias);
}

static void cut_slices(reduction *r)
{
    /* ht_reduce adds the f32 products of codes and scales, so those may travel in their place. */
    r->sent_type = r->partial->scales.data ? HT_F32 : r->partial->dtype;
    r->unit_elements = r->options.layout == HT_PANELS ? r->out->shape[1] * r->columns : 1;
    int64_t units = ht_mpi_count(r->out) / r->unit_elements;
    r->partials = (sliced_array){units, (size_t)r->unit_elements * ht_dtype_size(r->sent_type)};
    r->sums = (sliced_array){units, (size_t)r->unit_elements * ht_dtype_size(r->out->dtype)};
    ht_mpi_span slice = ht_mpi_own_slice(r->group, r->partials);
    r->own = (ht_mpi_span){slice.first * r->unit_elements, slice.count * r->unit_elements};
}

static const void *dense_partial(const reduction *r)
{
    const ht_tensor *partial = r->partial;
    if (!partial->scales.data && ht_mpi_is_dense(partial))
        return partial->data;
    void *room = ht_mpi_reserve(r->group, FOR_SENDING, r->partials.units, r->partials.unit_bytes);
    ht_tensor dense = ht_view(room, r->sent_type, partial->rank, partial->shape);
    if (room && partial->scales.data)
        ht_mpi_passed(r->group, ht_cast(r->group->context, &dense, partial, NULL));
    else if (room)
        ht_mpi_copy(&dense, partial);
    return room;
}

static void prepare(reduction *r)
{
    cut_slices(r);
    r->slices = ht_mpi_reserve_slices(r->group, r->partials);
    r->own_sums = ht_mpi_reserve(r->group, FOR_PART, r->own.count, ht_dtype_size(r->out->dtype));
    if (!r->slices || !r->own_sums)
        return;
    r->sent = dense_partial(r);
    r->all_sums = ht_mpi_is_dense(r->out)
                      ? r->out->data
                      : ht_mpi_reserve(r->group, FOR_TOTAL, r->sums.units, r->sums.unit_bytes);
}

/* Sums the block of the given shape that starts `at` elements into this rank's slice. */
static void sum_block(const reduction *r, int64_t at, int rank, const int64_t *shape,
                      ht_mpi_span columns)
{
    ht_mpi_group *group = r->group;
    int64_t sent_size = (int64_t)ht_dtype_size(r->sent_type);
    for (int source = 0; source < group->ranks; source++)
        group->parts[source] = ht_view(r->slices + (source * r->own.count + at) * sent_size,
                                       r->sent_type, rank, shape);
    ht_tensor out = ht_view(r->own_sums + at * (int64_t)ht_dtype_size(r->out->dtype), r->out->dtype,
                            rank, shape);
    ht_tensor bias = {0};
    if (r->bias)
        bias = ht_slice(*r->bias, 0, columns.first,
                        smaller(columns.first + columns.count, r->bias->shape[0]));

    ht_reduce_options options = r->options;
    ht_stream stream = {0};
    if (options.rounding.stochastic) {
        stream = *options.rounding.stochastic;
        stream.offset += (uint64_t)(r->own.first + at);
        options.rounding.stochastic = &stream;
    }
    ht_mpi_passed(group, ht_reduce(group->context, &out, group->parts, (size_t)group->ranks,
                                   r->bias ? &bias : NULL, &options));
}

static void sum_panels(const reduction *r)
{
    ht_mpi_span panels = ht_mpi_own_slice(r->group, r->partials);
    int64_t shape[] = {panels.count, r->out->shape[1], r->columns};
    if (panels.count > 0)
        sum_block(r, 0, 3, shape,
                  (ht_mpi_span){panels.first * r->columns, panels.count * r->columns});
}

/* A slice is the end of one row, then whole rows, then the start of another. */
static void sum_rows(const reduction *r)
{
    for (int64_t at = 0; at < r->own.count;) {
        int64_t column = (r->own.first + at) % r->columns, left = r->own.count - at;
        int64_t width = smaller(r->columns - column, left);
        int64_t shape[] = {width == r->columns ? left / width : 1, width};
        sum_block(r, at, 2, shape, (ht_mpi_span){column, width});
        at += shape[0] * width;
    }
}

ht_status ht_mpi_reduce(ht_mpi_group *group, const ht_tensor *out, const ht_tensor *partial,
                        const ht_tensor *bias, const ht_reduce_options *options)
{
    if (!ht_mpi_begin(group, REDUCE))
        return HT_BAD_VALUE;
    reduction r = {.group = group, .out = out, .partial = partial, .bias = bias};
    bool has_work = check(&r, options);
    if (has_work)
        state_terms(&r);
    has_work = has_work && ht_mpi_count(out) > 0;
    if (has_work)
        prepare(&r);
    ht_status status = ht_mpi_agree_on_terms(group);
    if (status != HT_OK || !has_work)
        return status;

    ht_mpi_scatter(group, r.slices, r.sent, r.partials);
    if (r.options.layout == HT_PANELS)
        sum_panels(&r);
    else
        sum_rows(&r);
    status = ht_mpi_agree(group);
    if (status != HT_OK)
        return status;

    ht_mpi_gather(group, r.all_sums, r.own_sums, r.sums);
    if (r.all_sums != out->data) {
        ht_tensor sums = ht_view(r.all_sums, out->dtype, out->rank, out->shape);
        ht_mpi_copy(out, &sums);
    }
    if (r.options.rounding.stochastic)
        __atomic_fetch_add(&r.options.rounding.stochastic->offset, ht_mpi_count(out),
                           __ATOMIC_RELAXED);
    return HT_OK;
}
