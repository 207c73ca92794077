#include "config.h"
#include "support.h"

#include <limits.h>
#include <string.h>

#define MAX_SIZE 65536
#define PILLOW_BILINEAR 2

static json_t *load_json(const char *path)
{
    json_error_t error;
    json_t *json = json_load_file(path, 0, &error);
    if (!json)
        fail("%s: %s", path, error.text);
    return json;
}

static int read_size(const char *path, const json_t *json, const char *key)
{
    json_int_t size = json_integer_value(json_object_get(json, key));
    if (size < 1 || size > MAX_SIZE)
        fail("%s: %s must be a whole number from 1 to %d", path, key, MAX_SIZE);
    return (int)size;
}

static void read_architecture(const char *path, vit_config *config)
{
    json_t *json = load_json(path);
    json_error_t error;
    const char *model = NULL, *activation = NULL;
    if (json_unpack_ex(json, &error, 0, "{s:s, s:s, s:F, s?O}", "model_type", &model, "hidden_act",
                       &activation, "layer_norm_eps", &config->eps, "id2label", &config->labels))
        fail("%s: does not describe a ViT classifier (%s)", path, error.text);
    if (!config->labels) /* transformers leaves its default out */
        config->labels = json_pack("{s:s, s:s}", "0", "LABEL_0", "1", "LABEL_1");
    if (strcmp(model, "vit") != 0 || strcmp(activation, "gelu") != 0)
        fail("%s: describes a %s with %s, not a vit with gelu", path, model, activation);
    config->layers = read_size(path, json, "num_hidden_layers");
    config->heads = read_size(path, json, "num_attention_heads");
    config->width = read_size(path, json, "hidden_size");
    config->mlp_width = read_size(path, json, "intermediate_size");
    config->image_side = read_size(path, json, "image_size");
    config->patch_side = read_size(path, json, "patch_size");
    config->classes = (int)json_object_size(config->labels);
    json_decref(json);

    if (config->width % config->heads != 0)
        fail("%s: %d heads do not divide hidden_size %d", path, config->heads, config->width);
    for (int index = 0; index == 0 || index < config->classes; index++)
        if (!label_of(config, index))
            fail("%s: id2label has no label %d", path, index);
}

static void read_preprocessing(const char *path, vit_config *config)
{
    json_t *json = load_json(path);
    json_error_t error;
    double *mean = config->mean, *deviation = config->deviation;
    double factor = 1.0 / 255;
    int filter = PILLOW_BILINEAR, rescale = true, normalize = true, crop = false;
    if (json_unpack_ex(json, &error, 0, "{s:[FFF!], s:[FFF!], s?i, s?b, s?F, s?b, s?b}",
                       "image_mean", &mean[0], &mean[1], &mean[2], "image_std", &deviation[0],
                       &deviation[1], &deviation[2], "resample", &filter, "do_rescale", &rescale,
                       "rescale_factor", &factor, "do_normalize", &normalize, "do_center_crop",
                       &crop))
        fail("%s: does not describe a ViT's preprocessing (%s)", path, error.text);
    if (filter != PILLOW_BILINEAR || !normalize || crop)
        fail("%s: asks for other than bilinear resizing and normalization", path);
    config->pixel_scale = rescale ? factor : 1;
    json_decref(json);
}

vit_config read_config(const char *folder)
{
    vit_config config = {0};
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/config.json", folder);
    read_architecture(path, &config);
    snprintf(path, sizeof path, "%s/preprocessor_config.json", folder);
    read_preprocessing(path, &config);
    return config;
}

const char *label_of(const vit_config *config, int index)
{
    char key[16];
    snprintf(key, sizeof key, "%d", index);
    return json_string_value(json_object_get(config->labels, key));
}
