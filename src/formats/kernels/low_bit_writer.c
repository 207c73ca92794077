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

/* A plane's values for some groups, as [group][row]. */
static ht_matrix groups_in(const ht_plane *plane, const ht_low_bit_window *w, ht_range groups)
{
    return (ht_matrix){place_in(plane, w, groups.first),
                       plane->dtype,
                       ht_length(groups),
                       ht_length(w->rows),
                       plane->column_stride,
                       .column_stride = plane->row_stride};
}

static f32v read_group(const ht_plane *plane, const ht_low_bit_window *w, int64_t index,
                       float absent)
{
    f32v values = splat(absent);
    if (plane->data) {
        ht_matrix stored = groups_in(plane, w, (ht_range){index, index + 1});
        HT_HERE(ht_matrix_kernels).read((float *)&values, LANES, &stored);
    }
    return values;
}

static int32_t least_code(const ht_low_bit *w)
{
    return w->format == HT_INT8 ? INT8_MIN : 0;
}

static grid given_grid(const ht_low_bit_window *to, int64_t index)
{
    const ht_low_bit *w = to->all;
    const ht_low_bit_traits *traits = &ht_low_bit_formats[w->format];
    f32v least = (float)least_code(w) -
                 read_group(&w->zeros, to, index, (float)(least_code(w) + traits->zero));
    return (grid){read_group(&w->scales, to, index, 1), least, least + (float)traits->top};
}

/* Also writes any zero points. */
static grid choose_grid(const ht_low_bit_window *to, int64_t index, weight_group group,
                        f32v tensor_scale)
{
    const ht_low_bit *w = to->all;
    const ht_low_bit_traits *traits = &ht_low_bit_formats[w->format];
    if (traits->flags & HT_IS_E2M1)
        return (grid){.scale = search_e2m1(&group, w->scales.dtype, tensor_scale)};
    grid on = search_integers(
        &group, (integer_rule){(float)traits->top, w->zeros.data != NULL, w->scales.dtype});
    if (w->zeros.data) {
        scatter(&w->zeros, to, index, (u32v)(least_code(w) - round_to_int(on.least)), 1);
        return on;
    }
    /* The longer side is that of the negative codes, so a negative scale turns the grid. */
    f32v least = splat((float)-traits->zero);
    return (grid){blend(equal(on.least, least), on.scale, -on.scale), least,
                  least + (float)traits->top};
}

/* These overwrite a group's weights with their codes. */

INLINE void encode_e2m1(f32v *weights, int64_t count, f32v scale)
{
    for (int64_t i = 0; i < count; i++) {
        f32v x = weights[i] / scale, size = nearest_multiple(absolute(x), NULL, true);
        /* From 1 on, a code is f32's exponent and first bit of mantissa, less a constant. */
        i32v code =
            blend_int(less(size, splat(1)), round_to_int(size * 2), ((i32v)size >> 22) - 252);
        weights[i] = (f32v)blend_int(less(x, splat(0)), code | 8, code);
    }
}

INLINE void encode_integers(f32v *weights, int64_t count, grid on, int32_t first_code)
{
    for (int64_t i = 0; i < count; i++) {
        f32v steps = nearest_multiple(weights[i] / on.scale, &on, false) - on.least;
        weights[i] = (f32v)((round_to_int(steps) + first_code) & 0xFF);
    }
}

INLINE void write_codes(const ht_low_bit_window *to, const u32v *codes, int bits)
{
    const ht_plane *plane = &to->all->codes;
    const int per_word = 32 / bits;
    int64_t count = ht_length(to->columns), byte = to->columns.first * bits / 8, at = 0;
    for (; at + per_word <= count; at += per_word, byte += 4) {
        u32v word = {0};
        UNROLLED_FOR (i, per_word)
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
    ht_matrix strip = groups_in(plane, to, groups);
    HT_HERE(ht_matrix_kernels).write(&strip, (const float *)scales, LANES, &(ht_encoding){0});
}

static void write_strip(const ht_low_bit_window *to, const ht_matrix *values, bool given_scales,
                        void *scratch)
{
    const ht_low_bit *w = to->all;
    read_strip(scratch, values);
    f32v scales[HT_PART_GROUPS], tensor_scale = read_group(&w->tensor_scales, to, 0, 1);
    ht_range groups = {to->columns.first / w->group, ht_ceil_div(to->columns.end, w->group)};
    for (int64_t i = 0, index = groups.first; index < groups.end; i++, index++) {
        f32v *weights = (f32v *)scratch + i * w->group;
        int64_t count = ht_min(values->columns - i * w->group, w->group);
        grid on = given_scales ? given_grid(to, index)
                               : choose_grid(to, index, survey_group(weights, count), tensor_scale);
        scales[i] = on.scale;
        if (ht_has_flag(w->format, HT_IS_E2M1))
            encode_e2m1(weights, count, on.scale * tensor_scale);
        else
            encode_integers(weights, count, on, least_code(w));
    }
    if (!given_scales)
        write_scales(to, scales, groups);
    if (ht_low_bit_bytes(w->format, RUN) == RUN)
        write_codes(to, scratch, 8);
    else
        write_codes(to, scratch, 4);
}

const ht_low_bit_writer HT_HERE(ht_low_bit_writer) = {
    .lanes = LANES, .find_peak = find_peak, .write = write_strip};
