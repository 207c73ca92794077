#include "photo.h"
#include "support.h"

#include <errno.h>
#include <libexif/exif-data.h>
#include <math.h>
#include <stb_image.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WEIGHT_BITS 22

/* A strided view of RGB pixels, so that turning and mirroring copy nothing. */
typedef struct picture {
    uint8_t *pixels;
    int64_t height, width;
    int64_t down, right; /* bytes to the next pixel */
} picture;

static picture dense(uint8_t *pixels, int64_t height, int64_t width)
{
    return (picture){pixels, height, width, .down = width * 3, .right = 3};
}

static picture transposed(picture p)
{
    return (picture){p.pixels, p.width, p.height, .down = p.right, .right = p.down};
}

static picture mirrored(picture p)
{
    return (picture){p.pixels + (p.width - 1) * p.right, p.height, p.width, p.down, -p.right};
}

/* Phones store the sensor's rows as they come, and note the camera's orientation, from 1 to 8. */
static int read_orientation(const char *path)
{
    ExifData *exif = exif_data_new_from_file(path);
    if (!exif)
        return 1;
    const ExifEntry *entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    bool found = entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2;
    int orientation = found ? exif_get_short(entry->data, exif_data_get_byte_order(exif)) : 1;
    exif_data_unref(exif);
    return orientation;
}

static picture upright(picture p, int orientation)
{
    switch (orientation) {
    case 2: return mirrored(p);
    case 3: return transposed(mirrored(transposed(mirrored(p))));
    case 4: return transposed(mirrored(transposed(p)));
    case 5: return transposed(p);
    case 6: return mirrored(transposed(p));
    case 7: return mirrored(transposed(mirrored(p)));
    case 8: return transposed(mirrored(p));
    default: return p;
    }
}

static double tent(int64_t x, double centre, double reach)
{
    return fmax(0, 1 - fabs(((double)x + 0.5 - centre) / reach));
}

/* Pillow's antialiased bilinear filter, in its fixed-point arithmetic, so that the model sees the
 * very pixels that it would see in Python. */
static void resize_rows(picture to, picture from)
{
    double step = (double)from.width / (double)to.width, reach = fmax(step, 1);
    int32_t *weights = allocate(from.width, sizeof *weights);
    for (int64_t column = 0; column < to.width; column++) {
        double centre = ((double)column + 0.5) * step, total = 0;
        int64_t begin = (int64_t)fmax(centre - reach + 0.5, 0);
        int64_t end = (int64_t)fmin(centre + reach + 0.5, (double)from.width);
        for (int64_t x = begin; x < end; x++)
            total += tent(x, centre, reach);
        for (int64_t x = begin; x < end; x++)
            weights[x] = (int32_t)lround(ldexp(tent(x, centre, reach) / total, WEIGHT_BITS));

        for (int64_t row = 0; row < to.height; row++)
            for (int channel = 0; channel < 3; channel++) {
                int32_t sum = 1 << (WEIGHT_BITS - 1);
                for (int64_t x = begin; x < end; x++)
                    sum += weights[x] * from.pixels[row * from.down + x * from.right + channel];
                to.pixels[row * to.down + column * to.right + channel] =
                    (uint8_t)fmin(sum >> WEIGHT_BITS, UINT8_MAX);
            }
    }
    free(weights);
}

static picture decode(const char *path)
{
    FILE *file = fopen(path, "rb");
    if (!file)
        fail("%s: %s", path, strerror(errno));
    int width = 0, height = 0, channels = 0;
    uint8_t *pixels = stbi_load_from_file(file, &width, &height, &channels, 3);
    fclose(file);
    if (!pixels || width < 1 || height < 1)
        fail("%s: is not a whole JPEG, PNG, BMP or GIF picture (%s)", path,
             pixels ? "no pixels" : stbi_failure_reason());
    return dense(pixels, height, width);
}

uint8_t *load_photo(const char *path, int64_t side)
{
    picture stored = decode(path);
    picture whole = upright(stored, read_orientation(path));
    picture narrow = dense(allocate(whole.height * side, 3), whole.height, side);
    picture square = dense(allocate(side * side, 3), side, side);
    resize_rows(narrow, whole);
    resize_rows(transposed(square), transposed(narrow));
    stbi_image_free(stored.pixels);
    free(narrow.pixels);
    return square.pixels;
}
