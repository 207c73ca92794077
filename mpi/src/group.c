/* A group's life, its scratch memory, and where its ranks' tokens stand. */
#include "group.h"

#include <inttypes.h>
#include <stdlib.h>

ht_mpi_options ht_mpi_defaults(void)
{
    return (ht_mpi_options){.size = sizeof(ht_mpi_options), .block_keys = 4096};
}

static const char *why_unusable(MPI_Comm communicator)
{
    int started = 0, ended = 0, between_groups = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (!started || ended)
        return "MPI is not running";
    if (communicator == MPI_COMM_NULL)
        return "the communicator is MPI_COMM_NULL";
    MPI_Comm_test_inter(communicator, &between_groups);
    return between_groups ? "the communicator is an intercommunicator" : NULL;
}

static bool take_options(ht_mpi_group *group, const ht_mpi_options *options)
{
    if (options && options->size != sizeof *options)
        return REFUSE(group, "options must start from ht_mpi_defaults()");
    group->options = options ? *options : ht_mpi_defaults();
    if (group->options.order != HT_MPI_CONTIGUOUS && group->options.order != HT_MPI_ZIGZAG)
        return REFUSE(group, "order %d is unknown", (int)group->options.order);
    if (group->options.block_keys < 1)
        return REFUSE(group, "block_keys is %" PRId64 ", below 1", group->options.block_keys);
    ht_mpi_state(group, "order", NUMBER, group->options.order);
    ht_mpi_state(group, "block_keys", NUMBER, group->options.block_keys);
    return true;
}

static void release(ht_mpi_group *group)
{
    MPI_Comm_free(&group->communicator);
    for (int use = 0; use < SCRATCH_USES; use++)
        free(group->scratch[use].memory);
    free(group->statements);
    free(group->parts);
    free(group->part_lses);
    free(group->counts);
}

ht_status ht_mpi_create(ht_mpi_group **group, MPI_Comm communicator, ht_context *context,
                        const ht_mpi_options *options)
{
    const char *cause = why_unusable(communicator);
    if (cause)
        return ht_mpi_refuse_alone(CREATE, cause);

    /* On the stack, so that even a rank with no memory can say so. */
    ht_mpi_group draft = {.context = context};
    MPI_Comm_dup(communicator, &draft.communicator);
    MPI_Comm_set_errhandler(draft.communicator, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(draft.communicator, &draft.rank);
    MPI_Comm_size(draft.communicator, &draft.ranks);
    ht_mpi_begin(&draft, CREATE);
    if (!group)
        ht_mpi_note(&draft, HT_BAD_VALUE, "group is NULL");
    take_options(&draft, options);

    size_t ranks = (size_t)draft.ranks;
    ht_mpi_group *made = malloc(sizeof *made);
    draft.statements = calloc(ranks, sizeof *draft.statements);
    draft.parts = calloc(ranks, sizeof *draft.parts);
    draft.part_lses = calloc(ranks, sizeof *draft.part_lses);
    draft.counts = calloc(4 * ranks, sizeof *draft.counts);
    if (!made || !draft.statements || !draft.parts || !draft.part_lses || !draft.counts)
        ht_mpi_note(&draft, HT_NO_RESOURCES, "out of memory");

    ht_status status = ht_mpi_agree(&draft);
    if (status == HT_OK)
        status = ht_mpi_agree_on_terms(&draft);
    if (status == HT_OK && group && made) {
        *made = draft;
        *group = made;
    } else {
        release(&draft);
        free(made);
    }
    return status;
}

void ht_mpi_destroy(ht_mpi_group *group)
{
    if (group)
        release(group);
    free(group);
}

void *ht_mpi_reserve(ht_mpi_group *group, scratch_use use, int64_t count, size_t size)
{
    int64_t wanted = 0;
    bool too_many = __builtin_mul_overflow(count, size, &wanted);
    size_t bytes = ((size_t)wanted / CACHE_LINE + 1) * CACHE_LINE;
    if (too_many || bytes > group->scratch[use].bytes) {
        free(group->scratch[use].memory);
        group->scratch[use].memory = too_many ? NULL : aligned_alloc(CACHE_LINE, bytes);
        group->scratch[use].bytes = group->scratch[use].memory ? bytes : 0;
    }
    if (!group->scratch[use].memory)
        ht_mpi_note(group, HT_NO_RESOURCES, "no memory for %.0f bytes of scratch",
                    (double)count * (double)size);
    return group->scratch[use].memory;
}

ht_mpi_usage ht_mpi_get_usage(const ht_mpi_group *group)
{
    ht_mpi_usage usage = {.sent_bytes = group ? group->sent_bytes : 0};
    for (int use = 0; group && use < SCRATCH_USES; use++)
        usage.scratch_bytes += group->scratch[use].bytes;
    return usage;
}

static placement place(const ht_mpi_group *group, int64_t tokens,
                       int64_t (*length_on)(const ht_mpi_group *, int rank, int64_t tokens))
{
    placement found = {0};
    ht_mpi_span *front = &found.shard.spans[0], *back = &found.shard.spans[1];
    for (int rank = 0; rank < group->ranks; rank++) {
        int64_t length = length_on(group, rank, tokens);
        int64_t back_half = group->options.order == HT_MPI_ZIGZAG ? length / 2 : 0;
        found.total += length;
        found.longest = larger(found.longest, length);
        if (rank < group->rank) {
            found.earlier += length;
            front->first += length - back_half;
            back->first += length - back_half;
        } else if (rank == group->rank) {
            front->count = length - back_half;
            back->count = back_half;
            back->first += front->count;
        } else {
            back->first += length;
        }
    }
    return found;
}

static int64_t keys_on(const ht_mpi_group *group, int rank, int64_t tokens)
{
    (void)tokens;
    return group->statements[rank].keys;
}

static int64_t queries_on(const ht_mpi_group *group, int rank, int64_t tokens)
{
    (void)tokens;
    return group->statements[rank].queries;
}

static int64_t even_share(const ht_mpi_group *group, int rank, int64_t tokens)
{
    return even_part(tokens, group->ranks, rank).count;
}

placement ht_mpi_place_keys(const ht_mpi_group *group)
{
    return place(group, 0, keys_on);
}

placement ht_mpi_place_queries(const ht_mpi_group *group)
{
    return place(group, 0, queries_on);
}

ht_mpi_shard ht_mpi_even_shard(const ht_mpi_group *group, int64_t tokens)
{
    return group ? place(group, larger(tokens, 0), even_share).shard : (ht_mpi_shard){0};
}
