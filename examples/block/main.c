/* A ViT-sized patch convolution and encoder block on seeded data, through every IPU kernel. */
#include "exact.h"
#include "step.h"
#include "support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    PATCH = 16,
    GRID = 14,
    PATCH_VALUES = PATCH * PATCH * 3,
    TOKENS = GRID * GRID + 1,
    WIDTH = 768,
    HEADS = 12,
    HEAD_SIZE = WIDTH / HEADS,
    MLP_WIDTH = 3072,
    BLOCK_KEYS = 64,
    BLOCKS = (TOKENS + BLOCK_KEYS - 1) / BLOCK_KEYS,
    PARTIALS = 4,
};

#define SCORE_SCALE 0.125F /* 1 / sqrt(HEAD_SIZE) */
/* The relative error of rounding to f16 once, with a little room for f32 arithmetic. */
#define ROUNDING (0x1p-11 * 1.02)

static ht_tensor gaussian(double deviation, int rank, const int64_t *shape)
{
    ht_tensor wide = new_tensor(HT_F32, rank, shape), out = new_tensor(HT_F16, rank, shape);
    float *values = wide.data;
    for (int64_t i = element_count(wide); i-- > 0;) {
        double radius = deviation * sqrt(-2 * log(1 - drand48()));
        values[i] = (float)(radius * cos(2 * M_PI * drand48()));
    }
    check(ht_cast(NULL, &out, &wide, NULL));
    return out;
}

/* The IPU's FP8 is one-byte codes, and a metadata byte with their format and scale. */
static ht_tensor to_ipu_fp8(const char *name, ht_tensor x)
{
    ht_tensor codes = new_tensor(HT_E4M3FNUZ, x.rank, x.shape);
    ht_tensor scaled = ht_scaled(codes, new_tensor(HT_F32, SHAPE(1)));
    ht_quantize_options options = ht_quantize_defaults();
    options.power_of_two = true;
    step quantize = {.name = name, .call = "ht_quantize"};
    while (run_again(&quantize))
        check(ht_quantize(NULL, &scaled, &x, &options));

    uint8_t metadata = 0;
    check(ht_to_ipu(&metadata, &scaled));
    ht_tensor out = ht_from_ipu(codes, metadata);
    compare(&quantize, out, exact_values(x));
    finish(&quantize, 0, 0x1p-4);
    return out;
}

/* A dense FP8 tensor's codes in another shape. */
static ht_tensor reshape_fp8(ht_tensor x, int rank, const int64_t *shape)
{
    uint8_t metadata = 0;
    check(ht_to_ipu(&metadata, &x));
    return ht_from_ipu(ht_view(x.data, x.dtype, rank, shape), metadata);
}

/* The convolution as a product of the patches with the filters. */
static double *exact_patches(ht_tensor image, ht_tensor filters, ht_tensor partials)
{
    ht_tensor tiles = ht_transpose(reshape_fp8(image, SHAPE(GRID, PATCH, GRID, PATCH, 3)), 1, 2);
    ht_tensor patches = new_tensor(HT_F32, tiles.rank, tiles.shape);
    check(ht_cast(NULL, &patches, &tiles, NULL));
    return exact_product(ht_view2(patches.data, HT_F32, TOKENS - 1, PATCH_VALUES),
                         reshape_fp8(filters, SHAPE(WIDTH, PATCH_VALUES)), &partials);
}

/* A class token, then the patches, which are added to their positions as to the IPU's partials. */
static ht_tensor embed(void)
{
    int side = GRID * PATCH;
    ht_tensor image = to_ipu_fp8("image to FP8", gaussian(1, SHAPE(1, side, side, 3)));
    ht_tensor filters = to_ipu_fp8("filters to FP8",
                                   gaussian(1 / sqrt(PATCH_VALUES), SHAPE(WIDTH, PATCH, PATCH, 3)));
    ht_tensor positions = gaussian(0.2, SHAPE(1, GRID, GRID, WIDTH));
    ht_tensor tokens = gaussian(1, SHAPE(TOKENS, WIDTH));
    ht_tensor grid = ht_view(ht_select(tokens, 0, 1).data, HT_F16, 4, positions.shape);

    ht_conv2d_options options = ht_conv2d_defaults();
    options.geometry.stride[0] = options.geometry.stride[1] = PATCH;
    options.add = &positions;
    step conv = {.name = "FP8 patch convolution", .call = "ht_conv2d"};
    while (run_again(&conv))
        check(ht_conv2d(NULL, &grid, &image, &filters, NULL, &options));
    compare(&conv, grid, exact_patches(image, filters, positions));
    finish(&conv, element_count(grid) * PATCH_VALUES, 2 * ROUNDING);
    return tokens;
}

static ht_tensor layer_norm(ht_tensor x)
{
    ht_tensor weight = gaussian(1, SHAPE(WIDTH)), bias = gaussian(0.1, SHAPE(WIDTH));
    ht_tensor out = new_tensor(HT_F16, x.rank, x.shape);
    step norm = {.name = "layer norm", .call = "ht_layer_norm"};
    while (run_again(&norm))
        check(ht_layer_norm(NULL, &out, &x, &weight, &bias, NULL));
    compare(&norm, out, exact_layer_norm(x, weight, bias, ht_layer_norm_defaults().eps));
    finish(&norm, 0, ROUNDING);
    return out;
}

static ht_tensor linear(const char *name, ht_tensor x, int64_t outputs)
{
    ht_tensor w = gaussian(1 / sqrt((double)x.shape[1]), SHAPE(outputs, x.shape[1]));
    ht_tensor bias = gaussian(0.1, SHAPE(outputs)),
              out = new_tensor(HT_F16, SHAPE(TOKENS, outputs));
    ht_packed *packed = NULL;
    check(ht_pack(NULL, &packed, &w, NULL));
    step product = {.name = name, .call = "ht_linear_packed"};
    while (run_again(&product))
        check(ht_linear_packed(NULL, &out, &x, packed, &bias, NULL));
    ht_packed_destroy(packed);
    compare(&product, out, exact_product(x, w, &bias));
    finish(&product, element_count(x) * outputs, ROUNDING);
    return out;
}

static ht_tensor matmul(const char *name, ht_tensor a, ht_tensor b)
{
    ht_tensor out = new_tensor(HT_F16, SHAPE(a.shape[0], a.shape[1], b.shape[2]));
    step product = {.name = name, .call = "ht_matmul"};
    while (run_again(&product))
        check(ht_matmul(NULL, &out, &a, &b, NULL));
    compare(&product, out, exact_product(a, ht_transpose(b, 1, 2), NULL));
    finish(&product, element_count(a) * b.shape[2], ROUNDING);
    return out;
}

/* What the IPU's first stage hands to its second, for each block of keys. */
typedef struct key_block {
    ht_tensor scores, v, weights, row_max, row_sum, values;
} key_block;

static key_block cut_block(ht_tensor scores, ht_tensor v, int64_t begin)
{
    int64_t end = begin + BLOCK_KEYS < TOKENS ? begin + BLOCK_KEYS : TOKENS;
    return (key_block){.scores = ht_slice(scores, 2, begin, end),
                       .v = ht_slice(v, 1, begin, end),
                       .weights = new_tensor(HT_F16, SHAPE(HEADS, TOKENS, end - begin)),
                       .row_max = new_tensor(HT_F32, SHAPE(HEADS, TOKENS)),
                       .row_sum = new_tensor(HT_F32, SHAPE(HEADS, TOKENS)),
                       .values = new_tensor(HT_F16, SHAPE(HEADS, TOKENS, HEAD_SIZE))};
}

static void softmax_blocks(const key_block *blocks)
{
    step softmax = {.name = "block softmax", .call = "ht_softmax_block"};
    while (run_again(&softmax))
        for (const key_block *b = blocks; b < blocks + BLOCKS; b++)
            check(ht_softmax_block(NULL, &b->weights, &b->row_max, &b->row_sum, &b->scores,
                                   SCORE_SCALE, NULL));
    for (const key_block *b = blocks; b < blocks + BLOCKS; b++)
        compare(&softmax, b->weights, exact_softmax_block(b->scores, SCORE_SCALE));
    finish(&softmax, 0, ROUNDING);
}

static void weigh_values(const key_block *blocks)
{
    step product = {.name = "weights times values", .call = "ht_matmul"};
    while (run_again(&product))
        for (const key_block *b = blocks; b < blocks + BLOCKS; b++)
            check(ht_matmul(NULL, &b->values, &b->weights, &b->v, NULL));
    for (const key_block *b = blocks; b < blocks + BLOCKS; b++)
        compare(&product, b->values, exact_product(b->weights, ht_transpose(b->v, 1, 2), NULL));
    finish(&product, (int64_t)TOKENS * TOKENS * WIDTH, ROUNDING);
}

/* Attention as the IPU does it. The merge's error is that of all four stages together. */
static ht_tensor staged_attention(ht_tensor q, ht_tensor k, ht_tensor v)
{
    ht_tensor scores = matmul("scores", q, ht_transpose(k, 1, 2));
    key_block blocks[BLOCKS];
    for (int64_t i = 0; i < BLOCKS; i++)
        blocks[i] = cut_block(scores, v, i * BLOCK_KEYS);
    softmax_blocks(blocks);
    weigh_values(blocks);

    ht_tensor out = new_tensor(HT_F32, SHAPE(TOKENS, WIDTH)), acc = by_head(out, HEADS);
    ht_tensor acc_max = new_tensor(HT_F32, SHAPE(HEADS, TOKENS));
    ht_tensor acc_sum = new_tensor(HT_F32, SHAPE(HEADS, TOKENS));
    step merge = {.name = "online merge (whole attention)", .call = "ht_merge_block"};
    while (run_again(&merge))
        for (const key_block *b = blocks; b < blocks + BLOCKS; b++)
            check(ht_merge_block(NULL, &acc, &acc_max, &acc_sum, &b->values, &b->row_max,
                                 &b->row_sum, b == blocks, b == blocks + BLOCKS - 1, NULL));
    compare(&merge, acc, exact_attention(q, k, v, SCORE_SCALE));
    merge.elements *= BLOCKS;
    finish(&merge, 0, 32 * ROUNDING);
    return out;
}

static void fused_attention(ht_tensor q, ht_tensor k, ht_tensor v)
{
    ht_tensor out = new_tensor(HT_F16, q.rank, q.shape);
    step fused = {.name = "the same attention, fused", .call = "ht_attention"};
    while (run_again(&fused))
        check(ht_attention(NULL, &out, &q, &k, &v, NULL));
    compare(&fused, out, exact_attention(q, k, v, SCORE_SCALE));
    finish(&fused, (int64_t)2 * TOKENS * TOKENS * WIDTH, 8 * ROUNDING);
}

static ht_tensor stochastic_cast(ht_tensor x)
{
    ht_tensor out = new_tensor(HT_F16, x.rank, x.shape);
    ht_stream stream = {.seed = 1};
    ht_cast_options options = ht_cast_defaults();
    options.rounding.stochastic = &stream;
    step cast = {.name = "stochastic cast to f16", .call = "ht_cast"};
    while (run_again(&cast))
        check(ht_cast(NULL, &out, &x, &options));
    compare(&cast, out, exact_values(x));
    finish(&cast, 0, 2 * ROUNDING); /* either neighbour */
    return out;
}

static ht_tensor add_residual(ht_tensor x, ht_tensor y)
{
    const float a = 1, b = 0.7F;
    ht_tensor sum = new_tensor(HT_F16, x.rank, x.shape);
    step add = {.name = "residual sum", .call = "ht_scaled_add"};
    while (run_again(&add)) {
        check(ht_cast(NULL, &sum, &x, NULL)); /* the sum is made in place */
        restart_clock(&add);
        check(ht_scaled_add(NULL, &sum, &y, a, b, NULL));
    }
    compare(&add, sum, exact_scaled_add(x, y, a, b));
    finish(&add, 0, ROUNDING);
    return sum;
}

/* The MLP's first layer, split along its inputs as it is over the IPU's tiles. */
static ht_tensor split_linear_gelu(ht_tensor x)
{
    ht_tensor w = gaussian(1 / sqrt(WIDTH), SHAPE(PARTIALS, WIDTH / PARTIALS, MLP_WIDTH));
    ht_tensor stack = matmul("MLP up, in partial sums", by_head(x, PARTIALS), w);
    ht_tensor partials[PARTIALS];
    for (int i = 0; i < PARTIALS; i++)
        partials[i] = ht_select(stack, 0, i);

    ht_tensor bias = gaussian(0.1, SHAPE(MLP_WIDTH));
    ht_tensor out = new_tensor(HT_F16, SHAPE(TOKENS, MLP_WIDTH));
    ht_reduce_options options = ht_reduce_defaults();
    options.activation = HT_GELU_TANH;
    step reduce = {.name = "reduce + bias + GELU", .call = "ht_reduce"};
    while (run_again(&reduce))
        check(ht_reduce(NULL, &out, partials, PARTIALS, &bias, &options));
    compare(&reduce, out, exact_reduce_gelu(stack, bias));
    finish(&reduce, 0, 2 * ROUNDING); /* activations promise one ulp */
    return out;
}

int main(void)
{
    if (!ht_isa(NULL))
        fail("%s", ht_last_error());
    printf("halftile %s (%s, threads: %d)\n\n", ht_version(), ht_isa(NULL),
           ht_get_num_threads(NULL));
    print_heading();
    srand48(1);

    ht_tensor x = embed(), normed = layer_norm(x);
    ht_tensor q = by_head(linear("queries", normed, WIDTH), HEADS);
    ht_tensor k = by_head(linear("keys", normed, WIDTH), HEADS);
    ht_tensor v = by_head(linear("values", normed, WIDTH), HEADS);
    ht_tensor attended = staged_attention(q, k, v);
    fused_attention(q, k, v);
    x = add_residual(x, linear("projection", stochastic_cast(attended), WIDTH));
    add_residual(x, linear("MLP down", split_linear_gelu(layer_norm(x)), WIDTH));

    puts("\nEvery step is within its bound. An error is the largest difference from float64,\n"
         "relative to the exact value, or to the result's RMS where that is larger.");
    return EXIT_SUCCESS;
}
