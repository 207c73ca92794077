/* ht_mpi_reduce gives the bits of ht_reduce over the gathered partials. */
#include "harness.h"

#define CASES 1000
#define MAX_RANKS 16

static ht_tensor draw_result(ht_layout layout, int64_t *width)
{
    *width = draw(1, one_in(4) ? 3 : 150);
    if (layout == HT_PANELS)
        return blank_strided(draw_type(), SHAPE((*width + 15) / 16, draw(0, 9), HT_PANEL_WIDTH));
    int64_t shape[] = {draw(1, 3), draw(0, 7), *width};
    int rank = (int)draw(1, 3);
    return blank_strided(draw_type(), rank, shape + 3 - rank);
}

static void check_random_sum(ht_mpi_group *group)
{
    ht_reduce_options options = ht_reduce_defaults();
    options.layout = one_in(3) ? HT_PANELS : HT_ROWS;
    options.activation = (ht_activation)draw(HT_NO_ACTIVATION, HT_RELU);
    int64_t width = 0;
    ht_tensor out = draw_result(options.layout, &width);
    ht_tensor bias = noise(draw_type(), SHAPE(width));
    const ht_tensor *any_bias = one_in(4) ? NULL : &bias;

    ht_tensor partials[MAX_RANKS];
    bool in_place = one_in(5), scaled = !in_place && one_in(4);
    ht_dtype type = in_place ? out.dtype : draw_type();
    for (int rank = 0; rank < rank_count; rank++) {
        partials[rank] = noise(type, out.rank, out.shape);
        if (scaled)
            partials[rank] = ht_scaled(partials[rank], noise(HT_F32, SHAPE(1)));
    }

    ht_stream alone = {.seed = 5, .offset = 1000}, together = alone;
    bool stochastic = one_in(3);
    ht_tensor wanted = blank(out.dtype, out.rank, out.shape);
    options.rounding.stochastic = stochastic ? &alone : NULL;
    OK(ht_reduce(NULL, &wanted, partials, (size_t)rank_count, any_bias, &options));

    out = in_place ? partials[own_rank] : out;
    options.rounding.stochastic = stochastic ? &together : NULL;
    MPI_OK(ht_mpi_reduce(group, &out, &partials[own_rank], any_bias, &options));
    expect_same_bits(out, wanted);
    EXPECT(together.offset == alone.offset, "the stream did not advance by the whole result");
}

/* 2^24 swallows each 1 that is added to it alone, so any other order gives more. */
static void check_rank_order(ht_mpi_group *group)
{
    float terms[8], sums[8];
    for (int i = 0; i < 8; i++)
        terms[i] = own_rank == 0 ? 0x1p24F : 1;
    ht_tensor partial = ht_view1(terms, HT_F32, 8), out = ht_view1(sums, HT_F32, 8);
    MPI_OK(ht_mpi_reduce(group, &out, &partial, NULL, NULL));
    for (int i = 0; i < 8; i++)
        EXPECT(sums[i] == 0x1p24F, "the sum is %.9g", sums[i]);
}

void test_reduce(void)
{
    start_case("rank order", 0);
    EXPECT(rank_count <= MAX_RANKS, "too many ranks");
    ht_mpi_group *group = new_group(HT_MPI_CONTIGUOUS, 4096);
    check_rank_order(group);
    for (int seed = 0; seed < CASES; seed++) {
        start_case("random reduce", seed);
        check_random_sum(group);
    }
    ht_mpi_destroy(group);
}
