/* Reads a checkpoint, and narrows and packs its weights. */
#include "support.h"
#include "vit.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* The tensor named `prefix` + `name` + `suffix`, which must have the given shape. */
static ht_tensor parameter(const vit *model, const char *prefix, const char *name,
                           const char *suffix, int rank, const int64_t *shape)
{
    char key[256];
    snprintf(key, sizeof key, "%s%s%s", prefix, name, suffix);
    ht_tensor tensor = safetensors_tensor(model->file, key);
    if (tensor.dtype == HT_NO_TYPE)
        fail("%s", safetensors_error());
    if (tensor.dtype != HT_F32 && tensor.dtype != HT_F16 && tensor.dtype != HT_BF16)
        fail("model.safetensors: %s is %s, not f32, f16 or bf16", key, ht_dtype_name(tensor.dtype));
    if (tensor.rank != rank || memcmp(tensor.shape, shape, (size_t)rank * sizeof *shape) != 0)
        fail("model.safetensors: %s lacks the shape that config.json gives it", key);
    return tensor;
}

static ht_packed *pack(vit *model, ht_tensor weight)
{
    void *codes = allocate(element_count(weight), ht_dtype_size(model->weight_type));
    float *scales = allocate(weight.shape[0], sizeof *scales);
    ht_tensor narrow = ht_view(codes, model->weight_type, weight.rank, weight.shape);
    if (model->weight_type == HT_E4M3FN) {
        int64_t per_output[] = {weight.shape[0], 1, 1, 1};
        narrow = ht_scaled(narrow, ht_view(scales, HT_F32, weight.rank, per_output));
        check(ht_quantize(NULL, &narrow, &weight, NULL));
    } else {
        check(ht_cast(NULL, &narrow, &weight, NULL));
    }

    ht_packed *packed = NULL;
    ht_pack_options options = ht_pack_defaults();
    options.math = model->math;
    check(ht_pack(NULL, &packed, &narrow, &options));
    model->packed_bytes += ht_packed_bytes(packed);
    free(codes); /* the packed weight is a copy */
    free(scales);
    return packed;
}

static dense_layer load_dense(vit *model, const char *prefix, const char *name, int outputs,
                              int inputs)
{
    ht_tensor weight = parameter(model, prefix, name, ".weight", SHAPE(outputs, inputs));
    ht_tensor bias = parameter(model, prefix, name, ".bias", SHAPE(outputs));
    return (dense_layer){pack(model, weight), bias};
}

static norm_layer load_norm(const vit *model, const char *prefix, const char *name)
{
    return (norm_layer){parameter(model, prefix, name, ".weight", SHAPE(model->config.width)),
                        parameter(model, prefix, name, ".bias", SHAPE(model->config.width))};
}

static void load_block(vit *model, int layer)
{
    char prefix[64];
    snprintf(prefix, sizeof prefix, "vit.encoder.layer.%d.", layer);
    int width = model->config.width, mlp_width = model->config.mlp_width;
    encoder_block *block = &model->blocks[layer];
    block->attention_norm = load_norm(model, prefix, "layernorm_before");
    block->query = load_dense(model, prefix, "attention.attention.query", width, width);
    block->key = load_dense(model, prefix, "attention.attention.key", width, width);
    block->value = load_dense(model, prefix, "attention.attention.value", width, width);
    block->projection = load_dense(model, prefix, "attention.output.dense", width, width);
    block->mlp_norm = load_norm(model, prefix, "layernorm_after");
    block->up = load_dense(model, prefix, "intermediate.dense", mlp_width, width);
    block->down = load_dense(model, prefix, "output.dense", width, mlp_width);
}

static void load_embeddings(vit *model)
{
    const char *prefix = "vit.embeddings.", *projection = "patch_embeddings.projection";
    int width = model->config.width, patch = model->config.patch_side;
    int64_t side = model->config.image_side / patch, tokens = side * side + 1;
    model->class_token = parameter(model, prefix, "cls_token", "", SHAPE(1, 1, width));
    model->positions = parameter(model, prefix, "position_embeddings", "", SHAPE(1, tokens, width));
    model->patches.bias = parameter(model, prefix, projection, ".bias", SHAPE(width));
    /* PyTorch's filters are [O, C, KH, KW], and halftile's [O, KH, KW, C]. */
    ht_tensor w = parameter(model, prefix, projection, ".weight", SHAPE(width, 3, patch, patch));
    model->patches.weight = pack(model, ht_transpose(ht_transpose(w, 1, 2), 2, 3));
}

static void allocate_activations(vit *model)
{
    const vit_config *config = &model->config;
    /* Every FP8 value is a bf16 value, and some processors multiply those twice as fast. */
    ht_dtype type = model->weight_type == HT_F16 ? HT_F16 : HT_BF16;
    int64_t tokens = model->positions.shape[1];
    ht_tensor *same[] = {&model->x, &model->normed, &model->q,
                         &model->k, &model->v,      &model->attended};
    for (size_t i = 0; i < sizeof same / sizeof(ht_tensor *); i++)
        *same[i] = new_tensor(type, SHAPE(tokens, config->width));
    model->hidden = new_tensor(type, SHAPE(tokens, config->mlp_width));
    model->image = new_tensor(HT_F32, SHAPE(1, config->image_side, config->image_side, 3));
    model->logits = new_tensor(HT_F32, SHAPE(config->classes));
}

vit load_vit(const char *folder, ht_dtype weight_type, ht_math math)
{
    vit model = {.config = read_config(folder), .weight_type = weight_type, .math = math};
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/model.safetensors", folder);
    model.file = safetensors_open(path);
    if (!model.file)
        fail("%s", safetensors_error());

    load_embeddings(&model);
    model.blocks = allocate(model.config.layers, sizeof *model.blocks);
    for (int layer = 0; layer < model.config.layers; layer++)
        load_block(&model, layer);
    model.final_norm = load_norm(&model, "vit.", "layernorm");
    model.classifier =
        load_dense(&model, "", "classifier", model.config.classes, model.config.width);
    allocate_activations(&model);
    return model;
}

void free_vit(vit *model)
{
    for (int layer = 0; layer < model->config.layers; layer++) {
        const encoder_block *block = &model->blocks[layer];
        ht_packed_destroy(block->query.weight);
        ht_packed_destroy(block->key.weight);
        ht_packed_destroy(block->value.weight);
        ht_packed_destroy(block->projection.weight);
        ht_packed_destroy(block->up.weight);
        ht_packed_destroy(block->down.weight);
    }
    ht_packed_destroy(model->patches.weight);
    ht_packed_destroy(model->classifier.weight);
    free(model->blocks);
    safetensors_close(model->file);
    json_decref(model->config.labels);
}
