/* The forward pass. A NULL context is the shared default, with a thread for each core. */
#include "support.h"
#include "vit.h"

static void layer_norm(const vit *model, ht_tensor out, ht_tensor x, const norm_layer *layer)
{
    ht_norm_options options = ht_layer_norm_defaults();
    options.eps = (float)model->config.eps;
    check(ht_layer_norm(NULL, &out, &x, &layer->weight, &layer->bias, &options));
}

/* The bias, the residual sum `add` and the activation are applied before the one rounding. */
static void linear(const vit *model, ht_tensor out, ht_tensor x, const dense_layer *layer,
                   const ht_tensor *add, ht_activation activation)
{
    ht_linear_options options = ht_linear_defaults();
    options.math = model->math;
    options.add = add;
    options.activation = activation;
    check(ht_linear_packed(NULL, &out, &x, layer->weight, &layer->bias, &options));
}

/* Any strides work, so splitting the heads and joining them again copy nothing. */
static void attend(const vit *model)
{
    int heads = model->config.heads;
    ht_tensor q = by_head(model->q, heads), k = by_head(model->k, heads);
    ht_tensor v = by_head(model->v, heads), out = by_head(model->attended, heads);
    ht_attention_options options = ht_attention_defaults();
    options.math = model->math;
    check(ht_attention(NULL, &out, &q, &k, &v, &options));
}

static void encode(const vit *model, const encoder_block *block)
{
    layer_norm(model, model->normed, model->x, &block->attention_norm);
    linear(model, model->q, model->normed, &block->query, NULL, HT_NO_ACTIVATION);
    linear(model, model->k, model->normed, &block->key, NULL, HT_NO_ACTIVATION);
    linear(model, model->v, model->normed, &block->value, NULL, HT_NO_ACTIVATION);
    attend(model);
    linear(model, model->x, model->attended, &block->projection, &model->x, HT_NO_ACTIVATION);

    layer_norm(model, model->normed, model->x, &block->mlp_norm);
    linear(model, model->hidden, model->normed, &block->up, NULL, HT_GELU);
    linear(model, model->x, model->hidden, &block->down, &model->x, HT_NO_ACTIVATION);
}

static void normalize(const vit *model, const uint8_t *pixels)
{
    const vit_config *config = &model->config;
    float *image = model->image.data;
    int64_t count = element_count(model->image);
    for (int64_t i = 0; i < count; i++)
        image[i] = (float)((pixels[i] * config->pixel_scale - config->mean[i % 3]) /
                           config->deviation[i % 3]);
}

/* The tokens after the first, as the convolution's [1, rows, columns, channels]. */
static ht_tensor patch_grid(const vit_config *config, ht_tensor tokens)
{
    int side = config->image_side / config->patch_side;
    return ht_view4(ht_select(tokens, -2, 1).data, tokens.dtype, 1, side, side, config->width);
}

/* x = the class token and the projected patches, plus their positions. */
static void embed(const vit *model)
{
    ht_tensor first = ht_select(model->x, 0, 0);
    ht_tensor terms[] = {ht_select(ht_select(model->class_token, 0, 0), 0, 0),
                         ht_select(ht_select(model->positions, 0, 0), 0, 0)};
    check(ht_reduce(NULL, &first, terms, 2, NULL, NULL));

    ht_tensor grid = patch_grid(&model->config, model->x);
    ht_tensor positions = patch_grid(&model->config, model->positions);
    ht_conv2d_options options = ht_conv2d_defaults();
    options.math = model->math;
    options.add = &positions;
    options.geometry.stride[0] = options.geometry.stride[1] = model->config.patch_side;
    check(ht_conv2d_packed(NULL, &grid, &model->image, model->patches.weight, &model->patches.bias,
                           &options));
}

const float *classify(const vit *model, const uint8_t *pixels)
{
    normalize(model, pixels);
    embed(model);
    for (int layer = 0; layer < model->config.layers; layer++)
        encode(model, &model->blocks[layer]);

    ht_tensor summary = ht_select(model->normed, 0, 0);
    layer_norm(model, summary, ht_select(model->x, 0, 0), &model->final_norm);
    linear(model, model->logits, summary, &model->classifier, NULL, HT_NO_ACTIVATION);
    return model->logits.data;
}
