/* Causal attention over 4096 tokens, of which each rank holds only its share. */
#include <halftile/mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    HEADS = 2,
    TOKENS = 4096,
    SIZE = 64
};

static void check(ht_status status)
{
    if (status == HT_OK)
        return;
    fprintf(stderr, "%s\n", ht_mpi_last_error()); /* the same on every rank */
    MPI_Finalize();
    exit(EXIT_FAILURE);
}

int main(int count, char **arguments)
{
    int threading = 0;
    MPI_Init_thread(&count, &arguments, MPI_THREAD_FUNNELED, &threading);
    ht_mpi_options sharding = ht_mpi_defaults();
    sharding.order = HT_MPI_ZIGZAG;
    ht_mpi_group *group = NULL;
    check(ht_mpi_create(&group, MPI_COMM_WORLD, NULL, &sharding));

    /* Zero queries weigh all visible keys alike, and each value is its token's position. */
    static float zeros[HEADS][TOKENS][SIZE], values[HEADS][TOKENS], means[HEADS][TOKENS];
    ht_mpi_shard shard = ht_mpi_even_shard(group, TOKENS); /* the tokens that this rank holds */
    int64_t own = 0;
    for (const ht_mpi_span *span = shard.spans; span < shard.spans + 2; span++)
        for (int64_t token = span->first; token < span->first + span->count; token++, own++)
            values[0][own] = values[1][own] = (float)token;

    ht_tensor q = ht_view3(zeros, HT_F32, HEADS, own, SIZE), k = q;
    ht_tensor v = ht_slice(ht_view3(values, HT_F32, HEADS, TOKENS, 1), 1, 0, own);
    ht_tensor out = ht_slice(ht_view3(means, HT_F32, HEADS, TOKENS, 1), 1, 0, own);
    ht_attention_options options = ht_attention_defaults();
    options.causal = true;
    check(ht_mpi_ring_attention(group, &out, &q, &k, &v, &options));

    printf("token %.0f sees a mean position of %.1f\n", values[0][own - 1], means[0][own - 1]);
    ht_mpi_destroy(group);
    MPI_Finalize();
    return EXIT_SUCCESS;
}
