/* The loader of a convolution's product, whose rows are the patches under its results.
 *
 * The pixels under a block of them are staged once, as words and with their padding. There each
 * patch is a few runs. The microkernel reads runs of whole words in place, and others are copied
 * into rows. */
#pragma once

#include "conv/layer.h"
#include "matmul/loader.h"

typedef struct ht_patch_loader {
    ht_loader loader;
    const ht_layer *layer;
    /* After ht_choose_tiles: whether to compute each of Winograd's tiles; NULL for all. */
    const bool *wanted;
} ht_patch_loader;

void ht_open_patch_loader(ht_patch_loader *made, const ht_layer *layer);
/* Before the product is planned, lets `wanted` choose its rows. */
void ht_choose_tiles(ht_patch_loader *loader);
