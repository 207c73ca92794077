/* halftile_mpi: attention over sharded keys, and sums of partial results, across MPI ranks.
 *
 * - Every call that returns a status is collective: all ranks make it, in the same order, and one
 *   thread at a time uses a group. Only the calling thread calls MPI.
 * - If arguments are bad on any rank, or disagree between ranks, every rank gets the same status
 *   and the same message, nothing is written, and the group stays usable. Only a NULL group or an
 *   unusable communicator is refused alone, since there is then no way to tell the others.
 * - Results are written last, so they may overlap inputs.
 * - If MPI itself fails, it ends the job. Ranks must share a byte order and a word size.
 */
#ifndef HALFTILE_MPI_H
#define HALFTILE_MPI_H

#include <halftile/halftile.h>
#include <mpi.h>

/* A private copy of a communicator, with grow-only scratch memory. */
typedef struct ht_mpi_group ht_mpi_group;

/* Where in the whole sequence each rank's tokens stand. Shards may be of any lengths, even 0. */
typedef enum ht_mpi_order {
    HT_MPI_CONTIGUOUS, /* rank 0's tokens, then rank 1's, and so on */
    /* The first halves of the shards in rank order, then the second halves in reverse; an odd token
     * belongs to the first half. Equal shards then have equal work under a causal mask. */
    HT_MPI_ZIGZAG,
} ht_mpi_order;

typedef struct ht_mpi_options {
    size_t size;
    ht_mpi_order order; /* of keys and of sharded queries; default HT_MPI_CONTIGUOUS */
    int64_t block_keys; /* about the most keys in a block of the ring; default 4096 */
} ht_mpi_options;
HT_API ht_mpi_options ht_mpi_defaults(void);

/* Why this thread's last failed ht_mpi call failed: "ht_mpi_reduce: rank 2: partial is NULL". */
HT_API const char *ht_mpi_last_error(void);

/* `context`, which may be NULL, does this rank's arithmetic and must outlive the group. */
HT_API ht_status ht_mpi_create(ht_mpi_group **group, MPI_Comm communicator, ht_context *context,
                               const ht_mpi_options *options);
/* Collective, and before MPI_Finalize. NULL is ignored. */
HT_API void ht_mpi_destroy(ht_mpi_group *group);

typedef struct ht_mpi_span {
    int64_t first, count;
} ht_mpi_span;

/* A shard is these tokens of the sequence, one span after the other. */
typedef struct ht_mpi_shard {
    ht_mpi_span spans[2];
} ht_mpi_shard;

/* This rank's part of `tokens` dealt evenly in the group's order. Not collective. */
HT_API ht_mpi_shard ht_mpi_even_shard(const ht_mpi_group *group, int64_t tokens);

typedef struct ht_mpi_usage {
    uint64_t sent_bytes; /* of tensors, to other ranks, since the group was made */
    size_t scratch_bytes;
} ht_mpi_usage;
HT_API ht_mpi_usage ht_mpi_get_usage(const ht_mpi_group *group);

/* The two forms of ht_attention for which `k` and `v` are this rank's shard of the keys.
 *
 * Options speak of the whole sequence and are the same on every rank: offsets, windows and
 * kv_lengths count positions in it, and every rank passes the sinks. A mask has a row for each of
 * this rank's queries, and a column for each key of the whole sequence. `lse` goes with `out`, and
 * `report` counts this rank's work. Partial results are f32, and are rounded once, at the end.
 * Packed sequences and pages are refused. */

/* Every rank passes the same `q`, and gets the same `out`. Only partial results travel. */
HT_API ht_status ht_mpi_attention(ht_mpi_group *group, const ht_tensor *out, const ht_tensor *q,
                                  const ht_tensor *k, const ht_tensor *v,
                                  const ht_attention_options *options);

/* `q` and `out` are this rank's shard of the queries. Keys and values go round a ring in their own
 * types, with their scales; those past kv_lengths travel too, but count for nothing. With
 * stochastic rounding the ranks take consecutive parts of the stream, and all advance past them. */
HT_API ht_status ht_mpi_ring_attention(ht_mpi_group *group, const ht_tensor *out,
                                       const ht_tensor *q, const ht_tensor *k, const ht_tensor *v,
                                       const ht_attention_options *options);

/* On every rank, the bits that ht_reduce gives for all ranks' partials in rank order. Every rank
 * passes the same `bias` and options, and a partial of the same type, below 2^31 elements. */
HT_API ht_status ht_mpi_reduce(ht_mpi_group *group, const ht_tensor *out, const ht_tensor *partial,
                               const ht_tensor *bias, const ht_reduce_options *options);

#endif
