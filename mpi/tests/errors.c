/* One rank's bad or differing argument gives every rank the same error, with nothing written. */
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    HEADS = 4,
    KEY_HEADS = 2,
    TOKENS = 6,
    SIZE = 8
};
typedef enum call {
    RING,
    REPLICATED,
    REDUCE
} call;

/* Arguments that are good until a fault changes them. */
typedef struct arguments {
    call called;
    ht_tensor out, lse, q, k, v, sinks, bias, extra;
    const ht_tensor *q_pointer;
    ht_attention_options attention;
    ht_reduce_options reduce;
    ht_stream stream;
} arguments;

static void make_good(arguments *a, call called)
{
    *a = (arguments){.called = called,
                     .out = blank(HT_F32, SHAPE(HEADS, TOKENS, SIZE)),
                     .lse = blank(HT_F32, SHAPE(HEADS, TOKENS)),
                     .q = dense_copy(noise(HT_F16, SHAPE(HEADS, TOKENS, SIZE)), HT_F16),
                     .k = noise(HT_F16, SHAPE(KEY_HEADS, TOKENS, SIZE)),
                     .v = noise(HT_F16, SHAPE(KEY_HEADS, TOKENS, SIZE)),
                     .sinks = noise(HT_F32, SHAPE(HEADS)),
                     .bias = noise(HT_F32, SHAPE(SIZE)),
                     .q_pointer = &a->q,
                     .attention = ht_attention_defaults(),
                     .reduce = ht_reduce_defaults()};
    a->attention.lse = &a->lse;
    a->attention.sinks = &a->sinks;
    a->attention.rounding.stochastic = a->reduce.rounding.stochastic = &a->stream;
}

static ht_status run(ht_mpi_group *group, const arguments *a)
{
    if (a->called == REDUCE)
        return ht_mpi_reduce(group, &a->out, a->q_pointer, &a->bias, &a->reduce);
    return (a->called == RING ? ht_mpi_ring_attention : ht_mpi_attention)(
        group, &a->out, a->q_pointer, &a->k, &a->v, &a->attention);
}

static void expect_shared_error(ht_status status, ht_status wanted, const char *words)
{
    EXPECT(status == wanted, "status %d, not %d, for \"%s\": %s", status, wanted, words,
           ht_mpi_last_error());
    EXPECT(strstr(ht_mpi_last_error(), words), "\"%s\" lacks \"%s\"", ht_mpi_last_error(), words);
    char first[512];
    snprintf(first, sizeof first, "%s", ht_mpi_last_error());
    MPI_Bcast(first, sizeof first, MPI_CHAR, 0, MPI_COMM_WORLD);
    EXPECT(strcmp(first, ht_mpi_last_error()) == 0, "rank 0 has \"%s\"", first);
}

static void expect_untouched(ht_tensor result)
{
    expect_same_bits(result, blank(result.dtype, result.rank, result.shape));
}

typedef struct verdict {
    const char *words; /* NULL past the last fault */
    ht_status status;
} verdict;
#define BAD(change, words)                                                                         \
    return (change), (verdict)                                                                     \
    {                                                                                              \
        words, HT_BAD_VALUE                                                                        \
    }
#define BAD_TYPE(change, words)                                                                    \
    return (change), (verdict)                                                                     \
    {                                                                                              \
        words, HT_BAD_TYPE                                                                         \
    }

static verdict spoil_any_call(arguments *a, int fault)
{
    switch (fault) {
    case 0: BAD(a->q_pointer = NULL, "is NULL");
    case 1: BAD(a->q.data = NULL, "has no data");
    case 2: BAD(a->q.shape[0] = INT64_MAX / 2, "too large");
    case 3: BAD(a->q = ht_slice(a->q, 0, 3, 99), "has no type");
    case 4: BAD(a->q.rank = 9, "has 9 axes");
    case 5: BAD(a->out.strides[1] = 1, "out overlaps itself");
    case 6: BAD(a->out = ht_scaled(a->out, ht_slice(a->bias, 0, 0, 1)), "out has scales");
    case 7: BAD(a->out.shape[1] = 5, "out");
    case 8: BAD(a->attention.size = a->reduce.size = 0, "options must start from");
    case 9: BAD_TYPE(a->out.dtype = HT_I32, "out");
    default: return (verdict){0};
    }
}

static verdict spoil_attention(arguments *a, int fault)
{
    static const int64_t too_long = 1000;
    switch (fault) {
    case 0: BAD(a->k.shape[2] = 7, "ht_attention");
    case 1: BAD(a->v.shape[1] = 5, "ht_attention");
    case 2: BAD(a->lse.data = a->out.data, "lse overlaps out");
    case 3: BAD(a->lse.shape[1] = 5, "lse has 5 rows");
    case 4: BAD_TYPE(a->lse.dtype = HT_F16, "lse");
    case 5: BAD(a->sinks.shape[0] = 3, "sinks");
    case 6: BAD(a->attention.softcap = -1, "softcap");
    case 7: BAD((a->extra = blank(HT_BOOL, SHAPE(5, 1)), a->attention.mask = &a->extra), "5 rows");
    case 8:
        a->extra = ht_view(&too_long, HT_I64, 0, NULL);
        BAD(a->attention.kv_lengths = &a->extra, "kv_lengths");
    default: return (verdict){0};
    }
}

/* Faults that need the whole sequence to show, made on every rank. */
static verdict spoil_sequence(arguments *a, int fault)
{
    switch (fault) {
    case 0:
        a->k.shape[1] = a->v.shape[1] = own_rank == 0 ? 5 : 0;
        BAD(a->attention.causal = true, "q_offset must say");
    case 1:
        a->extra = blank(HT_BOOL, SHAPE(TOKENS * rank_count + (own_rank == 0)));
        BAD(a->attention.mask = &a->extra, "columns but the ranks hold");
    case 2: BAD(a->attention.q_offset = INT64_MAX, "beyond 2^60");
    case 3:
        a->extra = blank(HT_I32, SHAPE(1, 1));
        BAD(a->attention.pages = &a->extra, "pages are not supported");
    default: return (verdict){0};
    }
}

static verdict differ_in_any_call(arguments *a, int fault)
{
    switch (fault) {
    case 0: BAD(a->called = (a->called + 1) % 3, "ranks disagree on the call");
    case 1: BAD(a->out.dtype = HT_BF16, "ranks disagree on the type of out");
    case 2: BAD(a->q.dtype = HT_BF16, "bfloat16 on rank");
    case 3: BAD(a->stream.seed = 1, "ranks disagree on the stream's seed");
    case 4:
        a->q.shape[0] = a->out.shape[0] = a->lse.shape[0] = 2;
        BAD(a->sinks.shape[0] = 2, "ranks disagree on axis 0 of out");
    default: return (verdict){0};
    }
}

static verdict differ_in_attention(arguments *a, int fault)
{
    switch (fault) {
    case 0: BAD(a->attention.causal = true, "ranks disagree on causal");
    case 1: BAD(a->attention.scale = 0.25F, "0.25 on rank");
    case 2: BAD(a->attention.window_before = 3, "ranks disagree on window_before");
    case 3: BAD(a->attention.math = HT_MATH_STRICT, "ranks disagree on math");
    case 4: BAD(a->attention.sinks = NULL, "ranks disagree on sinks");
    case 5: BAD(*(float *)a->sinks.data += 1, "ranks disagree on sinks");
    case 6: BAD(a->k.dtype = HT_BF16, "ranks disagree on the type of k");
    case 7: BAD(a->k.shape[0] = a->v.shape[0] = 1, "ranks disagree on axis 0 of k");
    default: return (verdict){0};
    }
}

static verdict differ_in_queries(arguments *a, int fault)
{
    if (fault == 0)
        BAD(((uint16_t *)a->q.data)[77] ^= 1, "ranks disagree on q");
    return (verdict){0};
}

static verdict spoil_reduce(arguments *a, int fault)
{
    switch (fault) {
    case 0: BAD(a->bias.shape[0] = 7, "bias");
    case 1: BAD(a->reduce.activation = (ht_activation)99, "activation");
    case 2: BAD(a->reduce.layout = HT_PANELS, "panels are");
    default: return (verdict){0};
    }
}

static verdict differ_in_reduce(arguments *a, int fault)
{
    switch (fault) {
    case 0: BAD(a->reduce.activation = HT_GELU, "ranks disagree on activation");
    case 1: BAD(*(float *)a->bias.data += 1, "ranks disagree on bias");
    default: return (verdict){0};
    }
}

#define EVERY_RANK (-1)

static void try_faults(ht_mpi_group *group, call called, verdict (*spoil)(arguments *, int),
                       int culprit)
{
    for (int fault = 0;; fault++) {
        start_case("faults", fault);
        arguments a, spare;
        make_good(&a, called);
        make_good(&spare, called);
        ht_tensor out = a.out, lse = a.lse;
        verdict wanted = spoil(culprit == own_rank || culprit == EVERY_RANK ? &a : &spare, fault);
        if (!wanted.words)
            return;
        expect_shared_error(run(group, &a), wanted.status, wanted.words);
        expect_untouched(out);
        expect_untouched(lse);
        EXPECT(a.stream.offset == 0, "a refused call advanced the stream");

        start_case("a good call after a fault", fault);
        make_good(&a, called);
        MPI_OK(run(group, &a));
    }
}

static void try_call(ht_mpi_group *group, call called, int culprit)
{
    try_faults(group, called, spoil_any_call, culprit);
    try_faults(group, called, called == REDUCE ? spoil_reduce : spoil_attention, culprit);
    if (called != REDUCE)
        try_faults(group, called, spoil_sequence, EVERY_RANK);
    if (rank_count == 1)
        return;
    try_faults(group, called, differ_in_any_call, culprit);
    try_faults(group, called, called == REDUCE ? differ_in_reduce : differ_in_attention, culprit);
    if (called == REPLICATED)
        try_faults(group, called, differ_in_queries, culprit);
}

static void *allocate_unless(void *starved, size_t bytes, size_t alignment)
{
    return *(bool *)starved ? NULL : aligned_alloc(alignment, bytes);
}

static void release(void *starved, void *memory)
{
    (void)starved;
    free(memory);
}

/* The last rank's context has scratch enough for the checks, and fails amid the work. */
static void try_starving(call called)
{
    start_case("no memory on one rank", (int)called);
    bool starved = false;
    ht_context_options options = ht_context_defaults();
    options.allocator = (ht_allocator){allocate_unless, release, &starved};
    ht_context *context = NULL;
    OK(ht_context_create(&context, &options));
    ht_mpi_group *group = NULL;
    MPI_OK(ht_mpi_create(&group, MPI_COMM_WORLD, context, NULL));

    arguments a;
    make_good(&a, called);
    MPI_OK(run(group, &a));
    make_good(&a, called);
    a.q = a.k = a.v = noise(HT_F16, SHAPE(HEADS, 100, 128));
    a.out = blank(HT_F32, 3, a.q.shape);
    a.attention.lse = NULL;
    starved = own_rank == rank_count - 1;
    expect_shared_error(run(group, &a), HT_NO_RESOURCES, "ht_attention");
    expect_untouched(a.out);
    starved = false;
    MPI_OK(run(group, &a));
    ht_mpi_destroy(group);
    ht_context_destroy(context);
}

static void try_creating(void)
{
    start_case("creation", 0);
    ht_mpi_group *group = NULL;
    ht_mpi_options options = ht_mpi_defaults();
    bool last = own_rank == rank_count - 1;
    options.block_keys = last ? 0 : 64;
    expect_shared_error(ht_mpi_create(&group, MPI_COMM_WORLD, NULL, &options), HT_BAD_VALUE,
                        "block_keys is 0");
    options.block_keys = last ? 32 : 64;
    if (rank_count > 1)
        expect_shared_error(ht_mpi_create(&group, MPI_COMM_WORLD, NULL, &options), HT_BAD_VALUE,
                            "ranks disagree on block_keys: 64 on rank 0, but 32 on rank");
    expect_shared_error(ht_mpi_create(last ? NULL : &group, MPI_COMM_WORLD, NULL, NULL),
                        HT_BAD_VALUE, "group is NULL");
    expect_shared_error(ht_mpi_create(&group, MPI_COMM_NULL, NULL, NULL), HT_BAD_VALUE,
                        "MPI_COMM_NULL");
    EXPECT(!group, "a refused call made a group");
    expect_shared_error(ht_mpi_reduce(NULL, NULL, NULL, NULL, NULL), HT_BAD_VALUE, "group is NULL");
}

void test_errors(void)
{
    try_creating();
    ht_mpi_group *group = new_group(HT_MPI_ZIGZAG, 4);
    for (int called = RING; called <= REDUCE; called++) {
        try_call(group, (call)called, 0);
        try_call(group, (call)called, rank_count - 1);
    }
    ht_mpi_destroy(group);
    try_starving(RING);
    try_starving(REPLICATED);
}
