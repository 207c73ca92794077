/* ht_mpi_ring_attention. Every shard is cut into the same number of blocks. In each round, each
 * rank puts one of its blocks on the ring, and the blocks go all the way round. So a rank holds two
 * blocks at a time, however large the other shards are. */
#include "attention.h"
#include "tensors.h"

#include <inttypes.h>
#include <limits.h>

enum {
    KEYS,
    VALUES
};

/* A tensor whose bytes follow the parcel's header, this far from its start. */
typedef struct enclosure {
    ht_tensor tensor;
    int64_t data_at, scales_at; /* scales_at is 0 where there are none */
} enclosure;

/* A block as it travels. It has a piece of each half of a zigzag shard, so that under a causal mask
 * it is the same work for every rank at every step. */
typedef struct parcel {
    int64_t bytes; /* whole cache lines, this header included */
    int64_t positions[2];
    enclosure contents[2][2]; /* by half, then KEYS or VALUES */
} parcel;

static int64_t whole_lines(int64_t bytes)
{
    return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* Lays `from` out densely at the parcel's end, but for axes that repeat, and returns where. Only
 * measures if `start` is NULL. */
static int64_t append(parcel *header, char *start, ht_tensor from, int64_t *strides)
{
    for (int axis = 0; axis < from.rank; axis++)
        if (from.strides[axis] == 0)
            from.shape[axis] = smaller(from.shape[axis], 1);
    int64_t at = header->bytes;
    ht_tensor to = ht_view(start ? start + at : NULL, from.dtype, from.rank, from.shape);
    if (start)
        ht_mpi_copy(&to, &from);
    for (int axis = 0; axis < from.rank; axis++)
        strides[axis] = from.strides[axis] == 0 ? 0 : to.strides[axis];
    header->bytes += whole_lines(ht_mpi_count(&from) * (int64_t)ht_dtype_size(from.dtype));
    return at;
}

/* The scales that a tensor uses, as a tensor. */
static ht_tensor scales_of(const ht_tensor *tensor)
{
    const ht_scales *scales = &tensor->scales;
    ht_tensor view = {.data = scales->data, .dtype = scales->dtype, .rank = tensor->rank};
    for (int axis = 0; axis < view.rank; axis++) {
        int64_t last = scales->origin[axis] + tensor->shape[axis] - 1;
        view.shape[axis] = tensor->shape[axis] == 0 ? 0 : last / scales->block[axis] + 1;
        view.strides[axis] = scales->strides[axis];
    }
    return view;
}

static enclosure enclose(parcel *header, char *start, ht_tensor tensor)
{
    enclosure made = {.tensor = tensor};
    made.data_at = append(header, start, tensor, made.tensor.strides);
    if (tensor.scales.data)
        made.scales_at = append(header, start, scales_of(&tensor), made.tensor.scales.strides);
    return made;
}

static ht_tensor unwrap(parcel *arrived, const enclosure *item)
{
    ht_tensor tensor = item->tensor;
    tensor.data = (char *)arrived + item->data_at;
    tensor.scales.data = item->scales_at ? (char *)arrived + item->scales_at : NULL;
    return tensor;
}

static int64_t round_count(const problem *p)
{
    return p->keys.longest ? (p->keys.longest - 1) / p->group->options.block_keys + 1 : 0;
}

/* Returns the bytes in this rank's parcel for a round. Only measures if `room` is NULL. */
static int64_t wrap(const problem *p, parcel *room, int64_t round)
{
    parcel header = {.bytes = whole_lines(sizeof header)};
    int64_t row = 0;
    for (int half = 0; half < 2; half++) {
        ht_mpi_span span = p->keys.shard.spans[half];
        ht_mpi_span piece = even_part(span.count, round_count(p), round);
        int64_t begin = row + piece.first, end = begin + piece.count;
        header.positions[half] = span.first + piece.first;
        header.contents[half][KEYS] =
            enclose(&header, (char *)room, ht_slice(*p->k, TOKEN_AXIS, begin, end));
        header.contents[half][VALUES] =
            enclose(&header, (char *)room, ht_slice(*p->v, TOKEN_AXIS, begin, end));
        row += span.count;
    }
    if (room)
        *room = header;
    return header.bytes;
}

/* Collective. The cache lines in the largest parcel of any rank. */
static int64_t largest_parcel(const problem *p)
{
    int64_t lines = 0;
    for (int64_t round = 0; round < round_count(p); round++)
        lines = larger(lines, wrap(p, NULL, round) / CACHE_LINE);
    MPI_Allreduce(MPI_IN_PLACE, &lines, 1, MPI_INT64_T, MPI_MAX, p->group->communicator);
    if (lines > INT_MAX)
        ht_mpi_note(p->group, HT_BAD_VALUE,
                    "a block of %" PRId64 " bytes is more than MPI can count: lower block_keys",
                    lines * CACHE_LINE);
    return lines;
}

static void fold_parcel(problem *p, parcel *held)
{
    for (int half = 0; half < 2; half++) {
        ht_tensor k = unwrap(held, &held->contents[half][KEYS]);
        ht_tensor v = unwrap(held, &held->contents[half][VALUES]);
        ht_mpi_fold(p, &k, &v, held->positions[half]);
    }
}

/* Collective. A rank that fails on the way still passes every parcel on. */
static void circulate(problem *p, parcel *held, parcel *coming, int capacity)
{
    ht_mpi_group *group = p->group;
    int next = (group->rank + 1) % group->ranks;
    int previous = (group->rank + group->ranks - 1) % group->ranks;
    MPI_Datatype line = MPI_DATATYPE_NULL;
    MPI_Type_contiguous(CACHE_LINE, MPI_BYTE, &line);
    MPI_Type_commit(&line);
    for (int64_t round = 0; round < round_count(p); round++) {
        wrap(p, held, round);
        for (int step = 1; step < group->ranks; step++) {
            MPI_Irecv(coming, capacity, line, previous, 0, group->communicator, &p->transfers[0]);
            MPI_Isend(held, (int)(held->bytes / CACHE_LINE), line, next, 0, group->communicator,
                      &p->transfers[1]);
            group->sent_bytes += (uint64_t)held->bytes;
            fold_parcel(p, held);
            MPI_Waitall(2, p->transfers, MPI_STATUSES_IGNORE);
            parcel *spent = held;
            held = coming;
            coming = spent;
        }
        fold_parcel(p, held);
    }
    MPI_Type_free(&line);
}

static void reserve_total(problem *p)
{
    const ht_tensor *out = p->out;
    size_t row_bytes = (size_t)(length_of(out, CHANNEL_AXIS) + 1) * sizeof(float);
    float *total = ht_mpi_reserve(p->group, FOR_TOTAL, row_count(p), row_bytes);
    if (total)
        p->total = (partial){ht_view(total, HT_F32, out->rank, out->shape),
                             ht_view(total + ht_mpi_count(out), HT_F32, out->rank - 1, out->shape)};
}

ht_status ht_mpi_ring_attention(ht_mpi_group *group, const ht_tensor *out, const ht_tensor *q,
                                const ht_tensor *k, const ht_tensor *v,
                                const ht_attention_options *options)
{
    if (!ht_mpi_begin(group, RING_ATTENTION))
        return HT_BAD_VALUE;
    problem p = {.group = group, .out = out, .q = q, .k = k, .v = v};
    ht_status status = ht_mpi_pose(&p, options);
    if (status != HT_OK)
        return status;

    reserve_total(&p);
    ht_mpi_start_total(&p, true);
    int64_t lines = largest_parcel(&p);
    parcel *held = ht_mpi_reserve(group, FOR_SENDING, lines, CACHE_LINE);
    parcel *coming = ht_mpi_reserve(group, FOR_RECEIVING, lines, CACHE_LINE);
    status = ht_mpi_agree(group);
    if (status != HT_OK)
        return status;

    circulate(&p, held, coming, (int)lines);
    status = ht_mpi_agree(group);
    return status == HT_OK ? ht_mpi_finish(&p) : status;
}
