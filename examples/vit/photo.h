#ifndef PHOTO_H
#define PHOTO_H

#include <stdint.h>

/* A photograph as transformers prepares it: upright, in 8-bit RGB without its alpha, and stretched
 * to [side, side, 3]. The caller frees it. */
uint8_t *load_photo(const char *path, int64_t side);

#endif
