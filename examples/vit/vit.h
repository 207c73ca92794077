/* A Vision Transformer classifier. load.c prepares it, and forward.c runs it. */
#ifndef VIT_H
#define VIT_H

#include "config.h"
#include "safetensors.h"

#include <halftile/halftile.h>

typedef struct dense_layer {
    ht_packed *weight;
    ht_tensor bias;
} dense_layer;

typedef struct norm_layer {
    ht_tensor weight, bias;
} norm_layer;

typedef struct encoder_block {
    norm_layer attention_norm, mlp_norm;
    dense_layer query, key, value, projection, up, down;
} encoder_block;

typedef struct vit {
    vit_config config;
    ht_dtype weight_type;
    ht_math math;

    safetensors *file; /* the small parameters are read where they lie in it */
    ht_tensor class_token, positions;
    dense_layer patches, classifier;
    encoder_block *blocks;
    norm_layer final_norm;
    size_t packed_bytes;

    /* Activations, allocated once. Between the first and the last they are [tokens, channels]. */
    ht_tensor image, x, normed, q, k, v, attended, hidden, logits;
} vit;

vit load_vit(const char *folder, ht_dtype weight_type, ht_math math);
void free_vit(vit *model);

/* The logits, which last until the next call, for RGB `pixels` of the model's image size. */
const float *classify(const vit *model, const uint8_t *pixels);

#endif
