/* What the calls send, hold and compute, counted rather than timed. */
#include "harness.h"

#include <inttypes.h>

enum {
    HEADS = 2,
    SIZE = 64,
    BLOCK_KEYS = 256
};

typedef struct cost {
    ht_mpi_usage usage;
    ht_attention_report report;
} cost;

static cost attend(bool ring, int64_t queries, int64_t keys, ht_attention_options options)
{
    ht_tensor q = noise(HT_F16, SHAPE(HEADS, queries, SIZE)), out = blank(HT_F16, 3, q.shape);
    ht_tensor k = noise(HT_F16, SHAPE(HEADS, keys, SIZE));
    ht_mpi_group *group = new_group(HT_MPI_ZIGZAG, BLOCK_KEYS);
    cost spent = {0};
    options.report = &spent.report;
    MPI_OK((ring ? ht_mpi_ring_attention : ht_mpi_attention)(group, &out, &q, &k, &k, &options));
    spent.usage = ht_mpi_get_usage(group);
    ht_mpi_destroy(group);
    return spent;
}

static cost attend_afresh(bool ring, int64_t queries, int64_t keys)
{
    start_case(ring ? "ring costs" : "replicated costs", 0);
    return attend(ring, queries, keys, ht_attention_defaults());
}

static void check_only_partials_travel(void)
{
    cost few = attend_afresh(false, 2, 10), many = attend_afresh(false, 2, 2000);
    uint64_t partial_bytes = sizeof(float) * HEADS * 2 * (SIZE + 1);
    EXPECT(many.usage.sent_bytes == few.usage.sent_bytes, "the traffic grows with the keys");
    EXPECT(many.usage.sent_bytes <= 2 * partial_bytes, "%" PRIu64 " bytes", many.usage.sent_bytes);
    EXPECT(many.usage.scratch_bytes == few.usage.scratch_bytes, "the scratch grows with the keys");
}

static void check_ring_holds_two_blocks(void)
{
    int64_t long_shard = 8 * BLOCK_KEYS;
    cost even = attend_afresh(true, 8, BLOCK_KEYS);
    cost lopsided = attend_afresh(true, 8, own_rank == 0 ? long_shard : 0);
    EXPECT(lopsided.usage.scratch_bytes == even.usage.scratch_bytes,
           "the scratch grows with a shard");
    uint64_t blocks = (uint64_t)(rank_count - 1) * 2 * HEADS * BLOCK_KEYS * SIZE * sizeof(uint16_t);
    EXPECT(even.usage.sent_bytes >= blocks && even.usage.sent_bytes <= blocks + blocks / 50,
           "%" PRIu64 " bytes for blocks of %" PRIu64, even.usage.sent_bytes, blocks);
}

static void check_causal_balance(void)
{
    start_case("causal balance", 0);
    ht_attention_options options = ht_attention_defaults();
    options.causal = true;
    options.math = HT_MATH_STRICT;
    ht_attention_report own = attend(true, 512, 512, options).report;
    uint64_t least = 0, unmasked = UINT64_C(2) * HEADS * 512 * 512 * SIZE * (uint64_t)rank_count;
    MPI_Allreduce(&own.f32_products, &least, 1, MPI_UINT64_T, MPI_MIN, MPI_COMM_WORLD);
    EXPECT(own.int16_products + own.bf16_products == 0, "strict math took a fast route");
    EXPECT(own.f32_products <= least + least / 20, "this rank has more work than another");
    EXPECT(own.f32_products >= unmasked / 2 && own.f32_products <= unmasked * 4 / 5,
           "%" PRIu64 " products of %" PRIu64, own.f32_products, unmasked);
}

static void check_fast_route(void)
{
    start_case("the fast route", 0);
    ht_tensor x = noise(HT_F16, SHAPE(HEADS, 256, SIZE)), out = blank(HT_F16, 3, x.shape);
    ht_tensor k = noise(HT_F16, 3, x.shape);
    ht_attention_report alone = {0};
    ht_attention_options options = ht_attention_defaults();
    options.report = &alone;
    OK(ht_attention(NULL, &out, &x, &k, &k, &options));
    ht_attention_report sharded = attend_afresh(true, 256, 256).report;
    EXPECT((sharded.int16_products > sharded.f32_products) ==
               (alone.int16_products > alone.f32_products),
           "f32 partial results changed the route");
}

/* One query's keys are multiplied alike for any result but a strict one, partial or not. */
static void check_pairs_are_reported(void)
{
    start_case("pairs of bf16", 0);
    ht_tensor q = noise(HT_BF16, SHAPE(HEADS, 1, SIZE)), out = blank(HT_BF16, 3, q.shape);
    ht_tensor k = dense_copy(noise(HT_BF16, SHAPE(HEADS, BLOCK_KEYS, SIZE)), HT_BF16);
    ht_attention_report alone = {0}, shard = {0};
    ht_attention_options options = ht_attention_defaults();
    options.report = &alone;
    OK(ht_attention(NULL, &out, &q, &k, &k, &options));
    ht_mpi_group *group = new_group(HT_MPI_ZIGZAG, BLOCK_KEYS);
    options.report = &shard;
    MPI_OK(ht_mpi_attention(group, &out, &q, &k, &k, &options));
    EXPECT(shard.bf16_products == alone.bf16_products && shard.f32_products == alone.f32_products,
           "%" PRIu64 " products in pairs, not %" PRIu64, shard.bf16_products, alone.bf16_products);
    ht_mpi_destroy(group);
}

void test_costs(void)
{
    check_only_partials_travel();
    check_ring_holds_two_blocks();
    check_causal_balance();
    check_fast_route();
    check_pairs_are_reported();
}
