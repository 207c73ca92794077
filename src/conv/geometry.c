#include "conv/geometry.h"

#include "core/check.h"

#include <stdio.h>

enum {
    SETTINGS = 9,
    FIRST_PADDING = 4,
    GROUPS = 8
};

static const char *const setting_names[SETTINGS] = {
    "the vertical stride",     "the horizontal stride", "the vertical dilation",
    "the horizontal dilation", "the top padding",       "the bottom padding",
    "the left padding",        "the right padding",     "groups"};

static int64_t setting(const ht_conv_geometry *geometry, int index)
{
    if (index < FIRST_PADDING)
        return (index < 2 ? geometry->stride : geometry->dilation)[index % 2];
    return index == GROUPS ? geometry->groups : geometry->padding[index / 2 - 2][index % 2];
}

static ht_status check_setting(const char *operation, const ht_conv_geometry *geometry, int index,
                               bool allows_any)
{
    int64_t value = setting(geometry, index);
    bool is_padding = index >= FIRST_PADDING && index != GROUPS;
    if (allows_any && value == HT_ANY && index != GROUPS)
        return HT_OK;
    if (is_padding && value == HT_SAME_PADDING) {
        if (setting(geometry, index ^ 1) == HT_SAME_PADDING)
            return HT_OK;
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is HT_SAME_PADDING but %s is not",
                       setting_names[index], setting_names[index ^ 1]);
    }
    if (value < !is_padding || value > HT_MAX_EXTENT)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is %" PRId64 ", outside %d to 2^56",
                       setting_names[index], value, !is_padding);
    return HT_OK;
}

ht_status ht_check_geometry(const char *operation, const ht_conv_geometry *geometry,
                            const int64_t w_shape[4], bool allows_any)
{
    for (int index = 0; index < SETTINGS; index++)
        HT_TRY(check_setting(operation, geometry, index, allows_any));
    if (w_shape[1] == 0 || w_shape[2] == 0)
        return HT_FAIL(HT_BAD_VALUE, operation, "w has shape %s, with no taps",
                       ht_shape_text(4, w_shape).text);
    if (w_shape[0] % geometry->groups != 0)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w has %" PRId64 " filters, which do not divide into %" PRId64 " groups",
                       w_shape[0], geometry->groups);
    return HT_OK;
}

static ht_status place_axis(const char *operation, ht_conv_axis *axis, int index, int64_t size,
                            int64_t taps, const ht_conv_geometry *geometry)
{
    const char *name = index == 0 ? "height" : "width";
    const int64_t *padding = geometry->padding[index];
    *axis = (ht_conv_axis){size, 0, taps, geometry->stride[index], geometry->dilation[index], 0};
    int64_t reach;
    if (__builtin_mul_overflow(taps - 1, axis->dilation, &reach) || reach++ >= HT_MAX_EXTENT)
        return HT_FAIL(HT_BAD_VALUE, operation, "w's %s overflows with a dilation of %" PRId64,
                       name, axis->dilation);
    if (padding[0] == HT_SAME_PADDING) {
        axis->outputs = ht_ceil_div(size, axis->stride);
        axis->before = ht_max((axis->outputs - 1) * axis->stride + reach - size, 0) / 2;
        return HT_OK;
    }
    int64_t padded = size + padding[0] + padding[1];
    if (padded < reach)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "x's %s is %" PRId64 " with its padding, but w's is %" PRId64
                       " with its dilation",
                       name, padded, reach);
    axis->outputs = (padded - reach) / axis->stride + 1;
    axis->before = padding[0];
    return HT_OK;
}

ht_status ht_place_layer(const char *operation, ht_layer *layer, const int64_t x_shape[4],
                         const int64_t w_shape[4], const ht_conv_geometry *geometry)
{
    HT_TRY(ht_check_geometry(operation, geometry, w_shape, false));
    int64_t groups = geometry->groups;
    if (x_shape[3] % groups != 0 || x_shape[3] / groups != w_shape[3])
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "x has %" PRId64 " channels but w has %" PRId64 ", with groups = %" PRId64,
                       x_shape[3], w_shape[3], groups);
    *layer = (ht_layer){.images = x_shape[0],
                        .groups = groups,
                        .channels = w_shape[3],
                        .filters = w_shape[0] / groups};
    HT_TRY(place_axis(operation, &layer->down, 0, x_shape[1], w_shape[1], geometry));
    return place_axis(operation, &layer->across, 1, x_shape[2], w_shape[2], geometry);
}

static ht_text setting_text(int64_t value)
{
    ht_text shown = {"\"same\""};
    if (value != HT_SAME_PADDING)
        snprintf(shown.text, sizeof shown.text, "%" PRId64, value);
    return shown;
}

ht_status ht_check_same_geometry(const char *operation, const ht_conv_geometry *asked,
                                 const ht_conv_geometry *packed)
{
    for (int index = 0; index < SETTINGS; index++)
        if (setting(packed, index) != HT_ANY && setting(packed, index) != setting(asked, index))
            return HT_FAIL(HT_BAD_VALUE, operation, "%s is %s but w was packed for %s",
                           setting_names[index], setting_text(setting(asked, index)).text,
                           setting_text(setting(packed, index)).text);
    return HT_OK;
}

static ht_status check_extents(const char *operation, const char *name, const int64_t shape[4])
{
    if (!shape)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is NULL", name);
    char element;
    ht_tensor tensor = {&element, HT_F32, 4, .shape = {shape[0], shape[1], shape[2], shape[3]}};
    return ht_check_tensor(operation, name, &tensor, HT_VALUE_TYPES);
}

ht_status ht_conv2d_shape(int64_t out_shape[4], const int64_t x_shape[4], const int64_t w_shape[4],
                          const ht_conv_geometry *geometry)
{
    const char *operation = "ht_conv2d"; /* whose error this is */
    ht_conv2d_options defaults = ht_conv2d_defaults();
    if (!out_shape)
        return HT_FAIL(HT_BAD_VALUE, __func__, "out_shape is NULL");
    HT_TRY(check_extents(operation, "x", x_shape));
    HT_TRY(check_extents(operation, "w", w_shape));
    ht_layer layer;
    HT_TRY(ht_place_layer(operation, &layer, x_shape, w_shape,
                          geometry ? geometry : &defaults.geometry));
    const int64_t shape[] = {layer.images, layer.down.outputs, layer.across.outputs, w_shape[0]};
    HT_TRY(check_extents(operation, "out", shape));
    for (int axis = 0; axis < 4; axis++)
        out_shape[axis] = shape[axis];
    return HT_OK;
}
