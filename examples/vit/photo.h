#ifndef PHOTO_H
#define PHOTO_H

#include <stdint.h>

/* A picture as a viewer shows it on white, in 8-bit RGB, and stretched to [side, side, 3] as
 * transformers does. The caller frees it. */
uint8_t *load_photo(const char *path, int64_t side);

#endif
