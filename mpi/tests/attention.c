/* Both forms of sharded attention against ht_attention, on random problems. */
#include "harness.h"

#include <math.h>
#include <string.h>

#define CASES 1500
#define F32_ERROR 2e-5

typedef struct whole_problem {
    ht_mpi_order order;
    bool ring;
    int64_t batch, heads, key_heads, queries, keys;
    ht_tensor q, k, v, mask, sinks, offsets, lengths;
    ht_attention_options options;
} whole_problem;

/* This rank's part of `tokens` dealt at random, so that some shards are empty and others long. */
static ht_mpi_shard draw_shard(int64_t tokens, ht_mpi_order order)
{
    ht_mpi_shard own = {0};
    int64_t front = 0, back = tokens;
    for (int rank = 0; rank < rank_count; rank++) {
        int64_t length = rank == rank_count - 1 ? back - front
                         : one_in(4)            ? 0
                                                : draw(0, back - front);
        int64_t second_half = order == HT_MPI_ZIGZAG ? length / 2 : 0;
        back -= second_half;
        if (rank == own_rank)
            own = (ht_mpi_shard){{{front, length - second_half}, {back, second_half}}};
        front += length - second_half;
    }
    return own;
}

/* By its bytes, since masks are no values. */
static void copy_elements(ht_tensor to, ht_tensor from)
{
    for (int64_t i = count_of(from); i-- > 0;) {
        int64_t source = 0, target = 0, size = (int64_t)ht_dtype_size(from.dtype), rest = i;
        for (int axis = 0; axis < from.rank; rest /= from.shape[axis++]) {
            source += rest % from.shape[axis] * from.strides[axis];
            target += rest % from.shape[axis] * to.strides[axis];
        }
        memcpy((char *)to.data + target * size, (char *)from.data + source * size, (size_t)size);
    }
}

static ht_tensor take_unscaled(ht_tensor whole, int axis, ht_mpi_shard shard)
{
    ht_tensor shape = ht_slice(whole, axis, 0, shard.spans[0].count + shard.spans[1].count);
    ht_tensor own = blank(whole.dtype, shape.rank, shape.shape);
    int64_t at = 0;
    for (const ht_mpi_span *span = shard.spans; span < shard.spans + 2; at += span++->count)
        copy_elements(ht_slice(own, axis, at, at + span->count),
                      ht_slice(whole, axis, span->first, span->first + span->count));
    return own;
}

/* A shard of two spans is a copy, and then scales must be per token. */
static ht_tensor take(ht_tensor whole, int axis, ht_mpi_shard shard)
{
    ht_mpi_span first = shard.spans[0];
    if (shard.spans[1].count == 0)
        return ht_slice(whole, axis, first.first, first.first + first.count);
    ht_tensor own = take_unscaled(whole, axis, shard);
    if (!whole.scales.data)
        return own;
    ht_tensor rows = ht_slice(whole, -1, 0, 1);
    ht_tensor scales = ht_view(whole.scales.data, whole.scales.dtype, rows.rank, rows.shape);
    return ht_scaled(own, take_unscaled(scales, axis, shard));
}

static ht_tensor draw_cache(const whole_problem *p, int64_t channels)
{
    int64_t batch = one_in(5) ? 1 : p->batch;
    ht_tensor values = noise(draw_type(), SHAPE(batch, p->key_heads, p->keys, channels));
    if (one_in(6))
        values.strides[1] = 0;
    if (!one_in(3))
        return values;
    bool per_token = p->order == HT_MPI_ZIGZAG || one_in(2);
    int64_t rows = per_token ? 1 : draw(2, 20), columns = per_token ? channels : draw(1, channels);
    ht_tensor scales =
        blank(one_in(3) ? HT_E8M0 : HT_F32, SHAPE(batch, p->key_heads, (p->keys + rows - 1) / rows,
                                                  (channels + columns - 1) / columns));
    ht_tensor cache =
        ht_block_scaled(blank_strided(HT_E4M3FN, 4, values.shape), scales, rows, columns);
    OK(ht_quantize(NULL, &cache, &values, NULL));
    return cache;
}

static ht_tensor draw_integers(int64_t batch, int64_t least, int64_t most)
{
    ht_tensor integers = blank(one_in(2) ? HT_I32 : HT_I64, SHAPE(one_in(4) ? 1 : batch));
    for (int64_t i = 0; i < integers.shape[0]; i++)
        if (integers.dtype == HT_I32)
            ((int32_t *)integers.data)[i] = (int32_t)draw(least, most);
        else
            ((int64_t *)integers.data)[i] = draw(least, most);
    return integers;
}

static ht_tensor draw_mask(const whole_problem *p)
{
    int64_t shape[] = {one_in(2) ? 1 : p->heads, one_in(3) ? 1 : p->queries, p->keys};
    if (one_in(2))
        return noise(HT_F16, 3, shape);
    ht_tensor mask = blank(HT_BOOL, 3, shape);
    for (int64_t i = count_of(mask); i-- > 0;)
        ((uint8_t *)mask.data)[i] = one_in(2);
    return mask;
}

static void draw_options(whole_problem *p)
{
    ht_attention_options *options = &p->options;
    *options = ht_attention_defaults();
    p->mask = draw_mask(p);
    p->sinks = noise(HT_F32, SHAPE(p->heads));
    p->offsets = draw_integers(p->batch, -10, p->keys);
    p->lengths = draw_integers(p->batch, 0, p->keys);
    options->math = one_in(3) ? HT_MATH_STRICT : HT_MATH_DEFAULT;
    options->scale = one_in(5) ? -0.2F : options->scale;
    options->softcap = one_in(5) ? 2 : options->softcap;
    options->causal = one_in(2);
    options->window_before = one_in(4) ? draw(0, 30) : HT_UNBOUNDED;
    options->window_after = one_in(4) ? draw(0, 30) : HT_UNBOUNDED;
    options->mask = one_in(4) ? &p->mask : NULL;
    options->sinks = one_in(3) ? &p->sinks : NULL;
    options->kv_lengths = one_in(4) ? &p->lengths : NULL;
    if (one_in(5))
        options->q_offsets = &p->offsets;
    else if (p->queries != p->keys || options->kv_lengths || one_in(3))
        options->q_offset = one_in(2) ? HT_OFFSET_END : draw(-10, p->keys);
}

static void draw_problem(whole_problem *p, bool ring)
{
    *p = (whole_problem){.order = one_in(2) ? HT_MPI_ZIGZAG : HT_MPI_CONTIGUOUS, .ring = ring};
    p->batch = draw(1, 3);
    p->key_heads = one_in(10) ? 9 : draw(1, 3);
    p->heads = p->key_heads * draw(1, 2);
    p->keys = draw(0, one_in(5) ? 4 : 120);
    p->queries = !ring ? draw(0, 6) : one_in(2) ? p->keys : draw(0, 60);
    bool pairs = one_in(4); /* of bf16, for the keys that suit them */
    int64_t channels = pairs ? 64 : draw(1, 40);
    p->q = noise(pairs ? HT_BF16 : draw_type(), SHAPE(p->batch, p->heads, p->queries, channels));
    p->k = draw_cache(p, channels);
    p->v = draw_cache(p, draw(1, 40));
    draw_options(p);
}

static void expect_right(ht_tensor out, ht_tensor lse, ht_tensor exact, ht_tensor exact_lse,
                         ht_math math)
{
    double unit = out.dtype == HT_F32 ? 0 : out.dtype == HT_F16 ? 0x1p-11 : 0x1p-8;
    /* In f32 arithmetic, a second rounding anywhere would show. Values are about 1. */
    double route = math == HT_MATH_STRICT ? 0 : 8 * fmin(unit, 0x1p-11);
    expect_near(out, exact, unit, F32_ERROR + route);
    expect_near(lse, exact_lse, 0, F32_ERROR + route);
}

static void check_random_problem(bool ring)
{
    whole_problem p;
    draw_problem(&p, ring);
    ht_tensor exact = blank(HT_F32, SHAPE(p.batch, p.heads, p.queries, p.v.shape[3]));
    ht_tensor exact_lse = blank(HT_F32, 3, exact.shape);
    p.options.lse = &exact_lse;
    OK(ht_attention(NULL, &exact, &p.q, &p.k, &p.v, &p.options));

    ht_mpi_shard keys = draw_shard(p.keys, p.order), queries = {{{0, p.queries}}};
    if (ring)
        queries = draw_shard(p.queries, p.order);
    ht_mpi_group *group = new_group(p.order, one_in(2) ? 4096 : draw(8, 40));
    ht_dtype out_type = one_in(2) ? HT_F32 : one_in(2) ? HT_F16 : HT_BF16;
    ht_tensor q = take(p.q, 2, queries), k = take(p.k, 2, keys), v = take(p.v, 2, keys);
    exact = take(exact, 2, queries);
    exact_lse = take(exact_lse, 2, queries);
    if (p.mask.shape[1] == p.queries)
        p.mask = take(p.mask, 1, queries);

    ht_tensor out = blank_strided(out_type, 4, exact.shape);
    ht_tensor lse = blank_strided(HT_F32, 3, exact.shape);
    p.options.lse = &lse;
    MPI_OK((ring ? ht_mpi_ring_attention : ht_mpi_attention)(group, &out, &q, &k, &v, &p.options));
    expect_right(out, lse, exact, exact_lse, p.options.math);
    if (!ring) {
        expect_same_on_all_ranks(out);
        expect_same_on_all_ranks(lse);
    }
    ht_mpi_destroy(group);
}

/* Matrices, with a NaN that causality hides from all but the last query. */
static void check_hidden_nan(ht_mpi_order order)
{
    enum {
        TOKENS = 8301
    }; /* several blocks of keys, and tiles of queries */
    static float zeros[TOKENS], values[TOKENS], means[TOKENS];
    for (int i = 0; i < TOKENS; i++) {
        values[i] = i == TOKENS - 1 ? NAN : (float)i;
        means[i] = values[i] / 2;
    }
    ht_mpi_group *group = new_group(order, 1000);
    ht_mpi_shard shard = ht_mpi_even_shard(group, TOKENS);
    ht_tensor qk = take(ht_view2(zeros, HT_F32, TOKENS, 1), 0, shard);
    ht_tensor v = take(ht_view2(values, HT_F32, TOKENS, 1), 0, shard);
    ht_attention_options options = ht_attention_defaults();
    options.causal = true;
    MPI_OK(ht_mpi_ring_attention(group, &v, &qk, &qk, &v, &options)); /* over its own input */
    expect_near(v, take(ht_view2(means, HT_F32, TOKENS, 1), 0, shard), F32_ERROR, 0);
    ht_mpi_destroy(group);
}

/* With one key the result is its value, so the rounding must be exactly ht_cast's. */
static void check_stochastic_rounding(bool ring)
{
    enum {
        ROWS = 3,
        CHANNELS = 50
    };
    ht_tensor zeros = blank(HT_F32, SHAPE(ROWS, 1)), v = noise(HT_F32, SHAPE(1, CHANNELS));
    memset(zeros.data, 0, ROWS * sizeof(float));
    int64_t all_rows = ring ? ROWS * rank_count : ROWS, first_row = ring ? ROWS * own_rank : 0;
    ht_tensor exact = v, wanted = blank(HT_BF16, SHAPE(all_rows, CHANNELS));
    exact.shape[0] = all_rows;
    exact.strides[0] = 0;
    ht_stream alone = {7, 100}, together = alone;
    ht_cast_options cast = ht_cast_defaults();
    cast.rounding.stochastic = &alone;
    OK(ht_cast(NULL, &wanted, &exact, &cast));

    ht_mpi_group *group = new_group(HT_MPI_CONTIGUOUS, 4096);
    ht_tensor k = ht_slice(zeros, 0, 0, own_rank == 0), out = blank(HT_BF16, SHAPE(ROWS, CHANNELS));
    v = ht_slice(v, 0, 0, own_rank == 0);
    ht_attention_options options = ht_attention_defaults();
    options.math = HT_MATH_STRICT;
    options.rounding.stochastic = &together;
    MPI_OK(
        (ring ? ht_mpi_ring_attention : ht_mpi_attention)(group, &out, &zeros, &k, &v, &options));
    expect_same_bits(out, ht_slice(wanted, 0, first_row, first_row + ROWS));
    EXPECT(together.offset == alone.offset, "the stream did not advance by the whole result");
    ht_mpi_destroy(group);
}

void test_attention(void)
{
    for (int seed = 0; seed < CASES; seed++) {
        start_case("random attention", seed);
        check_random_problem(seed % 2);
    }
    for (int variant = 0; variant < 2; variant++) {
        start_case("hidden NaN", variant);
        check_hidden_nan(variant ? HT_MPI_ZIGZAG : HT_MPI_CONTIGUOUS);
        start_case("stochastic attention", variant);
        check_stochastic_rounding(variant);
    }
}
