/* The group, and how its ranks come to agree.
 *
 * A rank never leaves a call alone. It notes its first failure, skips its own work, and goes on to
 * the next agreement, where all ranks learn of it and leave together. */
#ifndef HALFTILE_MPI_GROUP_H
#define HALFTILE_MPI_GROUP_H

#include <halftile/mpi.h>

#define CACHE_LINE 64
#define MAX_TERMS 48

typedef enum operation {
    CREATE,
    REPLICATED_ATTENTION,
    RING_ATTENTION,
    REDUCE,
} operation;

typedef enum scratch_use {
    FOR_DIGEST,
    FOR_POSITIONS,
    FOR_TOTAL,
    FOR_PART,
    FOR_SENDING,
    FOR_RECEIVING,
    SCRATCH_USES,
} scratch_use;

/* How to show a term's value. */
typedef enum term_kind {
    NUMBER,
    REAL, /* the bits of a float */
    TYPE,
    CALL,
    DIGEST,
} term_kind;

/* Something that must be the same on every rank. */
typedef struct term {
    const char *name;
    term_kind kind;
    int axis; /* whose length it is, or -1 */
} term;

/* What each rank tells the others at the start of a call. */
typedef struct statement {
    int64_t failed;
    int64_t queries, keys;
    int64_t values[MAX_TERMS];
} statement;

typedef struct failure {
    ht_status status;
    char cause[400];
} failure;

struct ht_mpi_group {
    MPI_Comm communicator;
    int rank, ranks;
    ht_context *context;
    ht_mpi_options options;
    uint64_t sent_bytes;
    struct {
        void *memory;
        size_t bytes;
    } scratch[SCRATCH_USES];

    /* Of the call in progress. */
    operation operation;
    failure failure;
    statement own;
    term terms[MAX_TERMS];
    int term_count;

    /* One for each rank; four for each in `counts`. */
    statement *statements;
    ht_tensor *parts, *part_lses;
    int *counts;
};

/* False, with the error set, for a NULL group. */
bool ht_mpi_begin(ht_mpi_group *group, operation called);
/* For a rank that has no way to tell the others. */
ht_status ht_mpi_refuse_alone(operation called, const char *cause);

/* These note a failure, unless one is noted already. REFUSE is false, and ht_mpi_passed says
 * whether `status`, which comes from halftile, is HT_OK. */
__attribute__((format(printf, 3, 4))) void ht_mpi_note(ht_mpi_group *group, ht_status status,
                                                       const char *format, ...);
#define REFUSE(group, ...) (ht_mpi_note(group, HT_BAD_VALUE, __VA_ARGS__), false)
bool ht_mpi_passed(ht_mpi_group *group, ht_status status);

/* Which terms come next may depend only on the values of earlier ones. */
void ht_mpi_state(ht_mpi_group *group, const char *name, term_kind kind, int64_t value);
void ht_mpi_state_real(ht_mpi_group *group, const char *name, float value);
/* The rank, and the length of each axis but `sharded_axis`, which may be -1. */
void ht_mpi_state_shape(ht_mpi_group *group, const char *name, const ht_tensor *tensor,
                        int sharded_axis);
void ht_mpi_state_rounding(ht_mpi_group *group, ht_rounding rounding);

/* Collective. Each returns the status of the lowest rank that has failed. The first also gathers
 * the statements, and refuses terms that differ. */
ht_status ht_mpi_agree_on_terms(ht_mpi_group *group);
ht_status ht_mpi_agree(ht_mpi_group *group);

/* Room for `count` things, whose old contents are lost; or NULL, with a failure noted. */
void *ht_mpi_reserve(ht_mpi_group *group, scratch_use use, int64_t count, size_t size);

/* This rank's place in the sequence, by the gathered statements. */
typedef struct placement {
    ht_mpi_shard shard;
    int64_t earlier, total, longest; /* tokens on lower ranks, on all, and on the fullest */
} placement;
placement ht_mpi_place_keys(const ht_mpi_group *group);
placement ht_mpi_place_queries(const ht_mpi_group *group);

static inline int64_t smaller(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t larger(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

/* Part `index` of `count` things cut into `parts` that differ by at most one. */
static inline ht_mpi_span even_part(int64_t count, int64_t parts, int64_t index)
{
    int64_t least = count / parts, extra = count % parts;
    return (ht_mpi_span){index * least + smaller(index, extra), least + (index < extra)};
}

#endif
