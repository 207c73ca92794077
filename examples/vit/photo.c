#include "photo.h"
#include "support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <vips/vips.h>

#define WEIGHT_BITS 22

/* A strided view of RGB pixels, so that transposing copies nothing. */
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

static __attribute__((noreturn)) void refuse(const char *path, const char *cause)
{
    fail("%s: is not a whole picture of a known format (%.*s)", path, (int)strcspn(cause, "\n"),
         cause);
}

/* libjpeg only warns of damage. Its warning of extraneous bytes is a harmless quirk of cameras. */
static void refuse_damage(const char *domain, GLogLevelFlags level, const char *warning, void *path)
{
    (void)domain, (void)level;
    if (strstr(warning, "Corrupt JPEG data") && !strstr(warning, "extraneous"))
        refuse(path, warning);
}

/* Each ink darkens what the others leave, as in Pillow. libvips would assume a printing press. */
static int mix_inks(VipsObject *owner, VipsImage *inks, VipsImage **rgb)
{
    VipsImage **step = (VipsImage **)vips_object_local_array(owner, 6);
    return vips_cast_uchar(inks, &step[0], "shift", TRUE, NULL) ||
           vips_invert(step[0], &step[1], NULL) ||
           vips_extract_band(step[1], &step[2], 0, "n", 3, NULL) ||
           vips_extract_band(step[1], &step[3], 3, NULL) ||
           vips_multiply(step[2], step[3], &step[4], NULL) ||
           vips_linear1(step[4], &step[5], 1.0 / 255, 0.5, "uchar", TRUE, NULL) ||
           vips_copy(step[5], rgb, "interpretation", VIPS_INTERPRETATION_sRGB, NULL);
}

/* In floats, as libvips would round integers down. */
static int lay_on_white(VipsObject *owner, VipsImage *rgba, VipsImage **rgb)
{
    VipsImage **step = (VipsImage **)vips_object_local_array(owner, 2);
    VipsArrayDouble *white = vips_array_double_newv(1, 255.0);
    int failed = vips_cast_float(rgba, &step[0], NULL) ||
                 vips_flatten(step[0], &step[1], "background", white, NULL) ||
                 vips_linear1(step[1], rgb, 1, 0.5, "uchar", TRUE, NULL);
    vips_area_unref(VIPS_AREA(white));
    return failed;
}

/* NULL if a step fails. Every step is freed with `owner`. */
static VipsImage *as_displayed(VipsObject *owner, VipsImage *stored)
{
    VipsImage **step = (VipsImage **)vips_object_local_array(owner, 4);
    bool failed = vips_autorot(stored, &step[0], NULL) ||
                  (vips_image_get_interpretation(stored) == VIPS_INTERPRETATION_CMYK
                       ? mix_inks(owner, step[0], &step[1])
                       : vips_colourspace(step[0], &step[1], VIPS_INTERPRETATION_sRGB, NULL)) ||
                  (vips_image_hasalpha(step[1]) ? lay_on_white(owner, step[1], &step[2])
                                                : vips_copy(step[1], &step[2], NULL)) ||
                  vips_extract_band(step[2], &step[3], 0, "n", 3, NULL);
    return failed ? NULL : step[3];
}

/* The caller frees the pixels with g_free. */
static picture read_picture(const char *path)
{
    char *bytes;
    size_t size;
    GError *error = NULL;
    if (!g_file_get_contents(path, &bytes, &size, &error))
        fail("%s", error->message);
    if (VIPS_INIT("vit"))
        fail("%s", vips_error_buffer());
    vips_cache_set_max(0); /* or it would keep each picture, and point into `bytes` */
    guint handler = g_log_set_handler("VIPS", G_LOG_LEVEL_WARNING, refuse_damage, (void *)path);
    VipsImage *stored =
        vips_image_new_from_buffer(bytes, size, "", "fail_on", VIPS_FAIL_ON_ERROR, NULL);
    VipsBandFormat samples = stored ? vips_image_get_format(stored) : VIPS_FORMAT_UCHAR;
    if (samples != VIPS_FORMAT_UCHAR && samples != VIPS_FORMAT_USHORT)
        fail("%s: has samples of type %s, so its white is unknown; save it with 8 or 16 bits", path,
             vips_enum_nick(VIPS_TYPE_BAND_FORMAT, samples));
    VipsObject *owner = VIPS_OBJECT(vips_image_new());
    VipsImage *shown = stored ? as_displayed(owner, stored) : NULL;
    uint8_t *pixels = shown ? vips_image_write_to_memory(shown, NULL) : NULL;
    if (!pixels)
        refuse(path, vips_error_buffer());
    picture whole = dense(pixels, vips_image_get_height(shown), vips_image_get_width(shown));
    g_object_unref(owner);
    g_object_unref(stored);
    g_log_remove_handler("VIPS", handler);
    g_free(bytes);
    return whole;
}

uint8_t *load_photo(const char *path, int64_t side)
{
    picture whole = read_picture(path);
    picture narrow = dense(allocate(whole.height * side, 3), whole.height, side);
    picture square = dense(allocate(side * side, 3), side, side);
    resize_rows(narrow, whole);
    resize_rows(transposed(square), transposed(narrow));
    g_free(whole.pixels);
    free(narrow.pixels);
    return square.pixels;
}
