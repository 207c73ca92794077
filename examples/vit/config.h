#ifndef CONFIG_H
#define CONFIG_H

#include <jansson.h>

/* What a transformers folder's config.json and preprocessor_config.json say about a ViT. */
typedef struct vit_config {
    int layers, heads, width, mlp_width;
    int image_side, patch_side;
    double eps;
    double pixel_scale, mean[3], deviation[3]; /* the last two are of scaled pixels */
    int classes;
    json_t *labels; /* the caller's to release */
} vit_config;

vit_config read_config(const char *folder);
const char *label_of(const vit_config *config, int index);

#endif
