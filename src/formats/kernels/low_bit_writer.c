#include "formats/kernels/low_bit_writer.h"

#include "formats/kernels/scale_search.h"
#include "formats/low_bit/block.h"

/* A vector for each column. Lanes that have no row are zero. */
static void read_strip(f32v *to, const ht_matrix *values)
{
    if (values->rows < LANES)
        memset(to, 0, (size_t)values->columns * sizeof *to);
    ht_matrix columns = ht_transposed(values);
    HT_HERE(ht_matrix_kernels).read((float *)to, LANES, &columns);
}

static uint32_t find_peak(const ht_matrix *values, void *scratch)
{
    f32v *weights = scratch;
    int64_t count = values->rows * values->columns;
    weights[(count - 1) / LANES] = splat(0);
    HT_HERE(ht_matrix_kernels).read(scratch, values->columns, values);
    i32v peaks = {0};
    for (int64_t i = 0; i * LANES < count; i++)
        peaks = max_int(peaks, (i32v)absolute(weights[i]));
    int64_t peak = 0;
    UNROLLED_FOR (lane, LANES)
        peak = ht_max(peak, peaks[lane]);
    return (uint32_t)peak;
}

static char *place_in(const ht_plane *plane, const ht_low_bit_window *w, int64_t column)
{
    return plane->data + w->matrix * plane->matrix_stride + w->rows.first * plane->row_stride +
           column * plane->column_stride;
}

/* Each row gets the low `bytes` of its lane. */
INLINE void scatter(const ht_plane *plane, const ht_low_bit_window *w, int64_t column, u32v lanes,
                    size_t bytes)
{
    uint32_t words[LANES];
    store(words, (f32v)lanes);
    char *to = place_in(plane, w, column);
    for (int64_t row = 0, rows = ht_length(w->rows), stride = plane->row_stride; row < rows; row++)
        memcpy(to + row * stride, &words[row], bytes);
}

/* These overwrite a group's weights with their codes. */

INLINE void encode_e2m1(f32v *weights, int64_t count, f32v scale)
{
    for (int64_t i = 0; i < count; i++) {
        f32v size = nearest_multiple(absolute(weights[i] / scale), NULL, true);
        /* From 1 on, a code is f32's exponent and first bit of mantissa, less a constant. */
        i32v code =
            blend_int(less(size, splat(1)), round_to_int(size * 2), ((i32v)size >> 22) - 252);
        weights[i] = (f32v)((u32v)code | (u32v)weights[i] >> 31 << 3);
    }
}

INLINE void encode_integers(f32v *weights, int64_t count, grid on, int32_t least_code)
{
    for (int64_t i = 0; i < count; i++) {
        f32v steps = nearest_multiple(weights[i] / on.scale, &on, false) - on.least;
        weights[i] = (f32v)((round_to_int(steps) + least_code) & 0xFF);
    }
}

/* Writes any zero points, and gives the scales. */
static f32v encode_group(const ht_low_bit_window *to, int64_t index, f32v *weights, int64_t count,
                         float tensor_scale)
{
    const ht_low_bit *w = to->all;
    const ht_low_bit_traits *traits = &ht_low_bit_formats[w->format];
    weight_group group = survey_group(weights, count);
    if (traits->flags & HT_IS_E2M1) {
        f32v scale = search_e2m1(&group, w->scales.dtype, tensor_scale);
        encode_e2m1(weights, count, scale * tensor_scale);
        return scale;
    }
    int32_t least_code = w->format == HT_INT8 ? INT8_MIN : 0;
    grid on = search_integers(
        &group, (integer_rule){(float)traits->top, w->zeros.data != NULL, w->scales.dtype});
    if (w->zeros.data) {
        scatter(&w->zeros, to, index, (u32v)(least_code - round_to_int(on.least)), 1);
    } else {
        /* The longer side is that of the negative codes, so a negative scale turns the grid. */
        f32v least = splat((float)-traits->zero);
        on = (grid){blend(equal(on.least, least), on.scale, -on.scale), least,
                    least + (float)traits->top};
    }
    encode_integers(weights, count, on, least_code);
    return on.scale;
}

INLINE void write_codes(const ht_low_bit_window *to, const u32v *codes, int bits)
{
    const ht_plane *plane = &to->all->codes;
    int64_t count = ht_length(to->columns), byte = to->columns.first * bits / 8, at = 0;
    for (; at + 32 / bits <= count; at += 32 / bits, byte += 4) {
        u32v word = {0};
        UNROLLED_FOR (i, 32 / bits)
            word |= codes[at + i] << i * bits;
        scatter(plane, to, byte, word, 4);
    }
    for (; at < count; at += 8 / bits, byte++)
        scatter(plane, to, byte,
                bits == 4 && at + 1 < count ? codes[at] | codes[at + 1] << 4 : codes[at], 1);
}

static void write_scales(const ht_low_bit_window *to, const f32v *scales, ht_range groups)
{
    const ht_plane *plane = &to->all->scales;
    if (plane->dtype == HT_E8M0) {
        for (int64_t i = 0; i < ht_length(groups); i++)
            scatter(plane, to, groups.first + i, (u32v)scales[i] >> 23, 1);
        return;
    }
    ht_matrix strip = {place_in(plane, to, groups.first),
                       plane->dtype,
                       ht_length(groups),
                       ht_length(to->rows),
                       plane->column_stride,
                       .column_stride = plane->row_stride};
    HT_HERE(ht_matrix_kernels).write(&strip, (const float *)scales, LANES, &(ht_encoding){0});
}

static void write_strip(const ht_low_bit_window *to, const ht_matrix *values, float tensor_scale,
                        void *scratch)
{
    f32v *weights = scratch, scales[HT_PART_GROUPS];
    read_strip(weights, values);
    int64_t size = to->all->group;
    ht_range groups = {to->columns.first / size, ht_ceil_div(to->columns.end, size)};
    for (int64_t i = 0; i < ht_length(groups); i++)
        scales[i] = encode_group(to, groups.first + i, weights + i * size,
                                 ht_min(values->columns - i * size, size), tensor_scale);
    write_scales(to, scales, groups);
    if (ht_low_bit_bytes(to->all->format, RUN) == RUN)
        write_codes(to, scratch, 8);
    else
        write_codes(to, scratch, 4);
}

const ht_low_bit_writer HT_HERE(ht_low_bit_writer) = {
    .lanes = LANES, .find_peak = find_peak, .write = write_strip};
