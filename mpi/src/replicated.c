/* ht_mpi_attention: each rank attends to its own keys, and the partial results are joined. */
#include "attention.h"
#include "slices.h"

/* Each row is followed by its lse, so that both travel in one message. */
static partial interleaved(float *rows, int rank, const int64_t *shape)
{
    int64_t channels = shape[rank - 1], padded[HT_MAX_RANK];
    for (int axis = 0; axis < rank; axis++)
        padded[axis] = shape[axis] + (axis == rank - 1);
    ht_tensor both = ht_view(rows, HT_F32, rank, padded);
    return (partial){ht_slice(both, -1, 0, channels), ht_select(both, -1, channels)};
}

static void fold_own_keys(problem *p)
{
    int64_t at = 0;
    for (int half = 0; half < 2; half++) {
        ht_mpi_span span = p->keys.shard.spans[half];
        ht_tensor k = ht_slice(*p->k, TOKEN_AXIS, at, at + span.count);
        ht_tensor v = ht_slice(*p->v, TOKEN_AXIS, at, at + span.count);
        ht_mpi_fold(p, &k, &v, span.first);
        at += span.count;
    }
}

/* Joins this rank's rows of every rank's partial result, into their place in `rows`. */
static void join(const problem *p, float *rows, float *slices, ht_mpi_span own)
{
    ht_mpi_group *group = p->group;
    int64_t shape[] = {own.count, length_of(p->out, CHANNEL_AXIS)}, row_floats = shape[1] + 1;
    for (int rank = 0; rank < group->ranks; rank++) {
        partial part = interleaved(slices + rank * own.count * row_floats, 2, shape);
        group->parts[rank] = part.out;
        group->part_lses[rank] = part.lse;
    }
    partial joined = interleaved(rows + own.first * row_floats, 2, shape);
    ht_mpi_passed(group, ht_merge_attention(group->context, &joined.out, &joined.lse, group->parts,
                                            group->part_lses, (size_t)group->ranks, NULL));
}

ht_status ht_mpi_attention(ht_mpi_group *group, const ht_tensor *out, const ht_tensor *q,
                           const ht_tensor *k, const ht_tensor *v,
                           const ht_attention_options *options)
{
    if (!ht_mpi_begin(group, REPLICATED_ATTENTION))
        return HT_BAD_VALUE;
    problem p = {.group = group, .out = out, .q = q, .k = k, .v = v};
    ht_status status = ht_mpi_pose(&p, options);
    if (status != HT_OK)
        return status;

    sliced_array array = {row_count(&p),
                          (size_t)(length_of(out, CHANNEL_AXIS) + 1) * sizeof(float)};
    float *slices = ht_mpi_reserve_slices(group, array);
    float *rows = ht_mpi_reserve(group, FOR_TOTAL, array.units, array.unit_bytes);
    p.total = interleaved(rows, out->rank, out->shape);
    ht_mpi_start_total(&p, group->rank == 0);
    fold_own_keys(&p);
    status = ht_mpi_agree(group);
    if (status != HT_OK)
        return status;

    ht_mpi_scatter(group, slices, rows, array);
    join(&p, rows, slices, ht_mpi_own_slice(group, array));
    status = ht_mpi_agree(group);
    if (status != HT_OK)
        return status;
    ht_mpi_gather(group, rows, NULL, array);
    return ht_mpi_finish(&p);
}
