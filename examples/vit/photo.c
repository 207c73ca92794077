#include "photo.h"
#include "support.h"

#include <errno.h>
#include <libexif/exif-data.h>
#include <math.h>
#include <stb_image.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jerror.h>
#include <jpeglib.h> /* after stdio.h, which it needs */

#define JPEG_FIRST_BYTE 0xFF
#define PNG_FIRST_BYTE 0x89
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

static void refuse_jpeg(j_common_ptr decoder)
{
    char cause[JMSG_LENGTH_MAX];
    decoder->err->format_message(decoder, cause);
    fail("%s: is not a whole RGB or grey JPEG (%s)", (const char *)decoder->client_data, cause);
}

/* libjpeg only warns of a cut or damaged file. These two warnings are cameras' harmless quirks. */
static void refuse_warnings(j_common_ptr decoder, int level)
{
    int code = decoder->err->msg_code;
    if (level < 0 && code != JWRN_NOT_SEQUENTIAL && code != JWRN_EXTRANEOUS_DATA)
        refuse_jpeg(decoder);
}

/* By libjpeg, as in Pillow. stb_image rounds otherwise, which can move a logit by 0.3. */
static picture decode_jpeg(FILE *file, const char *path)
{
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors),
                                          .client_data = (void *)path};
    errors.error_exit = refuse_jpeg;
    errors.emit_message = refuse_warnings;
    jpeg_create_decompress(&jpeg);
    jpeg_stdio_src(&jpeg, file);
    jpeg_read_header(&jpeg, TRUE);
    jpeg.out_color_space = JCS_RGB;
    jpeg_start_decompress(&jpeg);
    int64_t height = jpeg.output_height, width = jpeg.output_width;
    picture p = dense(allocate(height * width, 3), height, width);
    while (jpeg.output_scanline < height)
        jpeg_read_scanlines(&jpeg, &(uint8_t *){p.pixels + jpeg.output_scanline * p.down}, 1);
    jpeg_destroy_decompress(&jpeg);
    return p;
}

static picture decode_png(FILE *file, const char *path)
{
    int width = 0, height = 0, channels = 0;
    uint8_t *pixels = stbi_load_from_file(file, &width, &height, &channels, 3);
    if (!pixels || width < 1 || height < 1)
        fail("%s: is not a whole PNG (%s)", path, pixels ? "no pixels" : stbi_failure_reason());
    return dense(pixels, height, width);
}

/* stb_image does not notice when files of its other formats are cut short. */
static picture decode(const char *path)
{
    FILE *file = fopen(path, "rb");
    if (!file)
        fail("%s: %s", path, strerror(errno));
    int first = ungetc(getc(file), file);
    if (first != JPEG_FIRST_BYTE && first != PNG_FIRST_BYTE)
        fail("%s: is not a JPEG or PNG picture", path);
    picture p = first == JPEG_FIRST_BYTE ? decode_jpeg(file, path) : decode_png(file, path);
    fclose(file);
    return p;
}

uint8_t *load_photo(const char *path, int64_t side)
{
    picture stored = decode(path);
    picture whole = upright(stored, read_orientation(path));
    picture narrow = dense(allocate(whole.height * side, 3), whole.height, side);
    picture square = dense(allocate(side * side, 3), side, side);
    resize_rows(narrow, whole);
    resize_rows(transposed(square), transposed(narrow));
    free(stored.pixels);
    free(narrow.pixels);
    return square.pixels;
}
