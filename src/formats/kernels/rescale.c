/* Applies scales to rows. Any that are not f32 in a simple grid are first made so, in parts. */
#include "formats/kernels/rescale.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/integers.h"
#include "formats/kernels/widen.h"

enum {
    STRIP = 2048,         /* scales that are converted, or spread out, at a time */
    SMALLEST_BAND = 2048, /* of elements, that is worth a call and a table of its own */
    WHOLE_ROW = 62,       /* a shift that leaves nothing of any column */
    LONGEST_JOINED_ROW = MASKED_MOVES ? LANES : SPAN_ELEMENTS - 1
};

/* An element's scale is
 * values[(row + row_origin) / row_block * pitch + ((column + column_origin) >> column_shift)].
 * Unless the shift is 0, each whole vector of a row has one scale. `row_origin` is less than
 * `row_block`, unless the pitch is 0. */
typedef struct {
    const float *values;
    int64_t pitch, row_block, row_origin, column_origin;
    int column_shift;
    bool has_odd_scale; /* see is_ordinary */
} scale_grid;

typedef struct {
    decoder type, result_type;
    scale_grid scales;
    const char *from;
    const float *row_scales;
    bool one_for_a_span, lifts, settles_nan;
    bool reads_int8, writes_int8; /* constants */
    ht_scaling scaling;
    writer out;
} rescaler;

INLINE void load_scales(f32v *scales, const rescaler *row, int64_t column, span extent)
{
    const scale_grid *grid = &row->scales;
    int64_t at = column + grid->column_origin;
    if (row->one_for_a_span) {
        UNROLLED_FOR (i, extent.vectors)
            scales[i] = splat(row->row_scales[at >> grid->column_shift]);
    } else if (grid->column_shift == 0) {
        load_floats(scales, row->row_scales + column, extent);
    } else {
        UNROLLED_FOR (i, extent.vectors)
            scales[i] = splat(row->row_scales[(at + i * LANES) >> grid->column_shift]);
    }
}

/* Moves a division out of the subnormals, which are slow, and leaves its nearest FP8 code as it is:
 * only a quotient below 2^-37 changes, and it keeps its sign. */
INLINE void lift(f32v *x, f32v *scale)
{
    f32v zoom = blend(less(absolute(*scale), splat(0x1p-64F)), splat(0x1p64F), splat(1));
    *scale *= zoom;
    f32v nudge = min(absolute(*scale), splat(1)) * 0x1p-62F;
    *x = fmadd(*x, zoom, (f32v)((u32v)nudge | ((u32v)*x & SIGN_BIT)));
}

INLINE void divide_span(f32v *values, f32v *scales, const rescaler *row, span extent)
{
    f32v limit = splat(row->scaling.limit);
    if (row->lifts) {
        UNROLLED_FOR (i, extent.vectors)
            lift(&values[i], &scales[i]);
    }
    if (row->scaling.limit == 0) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] /= scales[i];
    } else {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = blend(is_finite(values[i]), min(limit, max(-limit, values[i] / scales[i])),
                              values[i]);
    }
}

/* Only a scale that is zero or not finite can make a NaN, or meet one with another. Instruction
 * sets disagree on the sign and payload that then come out. */
INLINE lanemask is_ordinary(f32v scales)
{
    return less_int((i32v)((u32v)absolute(scales) + (SIGN_BIT - 1)),
                    splat_int(INT32_MIN + INFINITY_BITS - 1));
}

INLINE void rescale_span(void *state, int64_t column, span extent)
{
    rescaler *row = state;
    f32v values[SPAN_VECTORS], scales[SPAN_VECTORS], old[SPAN_VECTORS];
    if (row->reads_int8)
        decode_integer_span(values, row->from, column, HT_I8, extent);
    else
        decode_span(values, row->from, column, &row->type, extent);
    load_scales(scales, row, column, extent);
    if (row->scaling.use == HT_DIVIDING) {
        prefetch_span(row->from, column, row->scaling.prefetch, &row->type, extent);
        divide_span(values, scales, row, extent);
    } else {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = times(values[i], scales[i]);
    }
    if (row->settles_nan) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = blend(is_ordinary(scales[i]), values[i],
                              blend(is_nan(values[i]), splat(NAN), values[i]));
    }
    if (row->scaling.use == HT_ADDING) {
        decode_span(old, row->out.row, column, &row->result_type, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] =
                fmadd(values[i], splat(row->scaling.b), times(old[i], splat(row->scaling.a)));
    }
    if (row->writes_int8)
        write_int8_span(&row->out, column, values, extent);
    else
        write_span(&row->out, column, values, extent);
}

INLINE void rescale_rows(ht_dtype from_kind, ht_dtype to_kind, const ht_destination *to,
                         ht_rows from, const scale_grid *grid, ht_scaling scaling, bool lifts)
{
    rescaler state = {.type = make_decoder_as(from_kind, from.dtype),
                      .result_type = make_decoder_as(to_kind, to->at.dtype),
                      .scales = *grid,
                      .one_for_a_span = INT64_C(1) << grid->column_shift >= SPAN_ELEMENTS &&
                                        grid->column_origin % SPAN_ELEMENTS == 0,
                      .lifts = lifts,
                      .settles_nan = to_kind == HT_NO_TYPE && grid->has_odd_scale,
                      .reads_int8 = from_kind == HT_I8,
                      .writes_int8 = to_kind == HT_I8,
                      .scaling = scaling,
                      .out = to_kind == HT_I8 ? make_int8_writer(to)
                                              : make_writer_as(to_kind, false, to)};
    state.row_scales = grid->values;
    for (int64_t row = 0, place = grid->row_origin; row < state.out.to.rows; row++, place++) {
        if (place == state.scales.row_block) {
            state.row_scales += state.scales.pitch;
            place = 0;
        }
        state.from = ht_row(&from, row);
        seek_row(&state.out, row);
        for_each_span(rescale_span, &state, state.out.to.columns);
    }
}

/* `use` is that of `scaling`, as a constant. */
INLINE void rescale_fp8(ht_dtype to_kind, ht_scale_use use, const ht_destination *to,
                        const ht_rows *from, const scale_grid *grid, ht_scaling scaling)
{
    scaling.use = use;
    rescale_rows(ANY_FP8, to_kind, to, *from, grid, scaling, false);
}

INLINE void multiply_int8(ht_dtype to_kind, const ht_destination *to, const ht_rows *from,
                          const scale_grid *grid)
{
    rescale_rows(HT_I8, to_kind, to, *from, grid, HT_MULTIPLY, false);
}

APART void rescale_int8(const ht_destination *to, const ht_rows *from, const scale_grid *grid,
                        int64_t prefetch)
{
    bool plain = is_rounded(to, false) && !grid->has_odd_scale;
    if (to->at.dtype == HT_I8)
        rescale_rows(HT_NO_TYPE, HT_I8, to, *from, grid,
                     (ht_scaling){.use = HT_DIVIDING, .prefetch = prefetch}, false);
    else
        WITH_CONSTANT_TYPE(plain ? to->at.dtype : HT_NO_TYPE, multiply_int8, to, from, grid)
}

/* A flood of subnormals shows in any sample. */
static bool starts_with_subnormal(const ht_rows *rows, int64_t columns)
{
    if (!ht_has_f32_range(rows->dtype))
        return false;
    f32v sample;
    decoder type = make_decoder(rows->dtype);
    decode_span(&sample, rows->data, 0, &type, VECTOR_SPAN(ht_min(columns, LANES)));
    sample = blend(equal(sample, splat(0)), splat(1), absolute(sample));
    return any(less(sample, splat(FLT_MIN)));
}

static void rescale_each(const ht_destination *to, const ht_rows *from, const scale_grid *grid,
                         ht_scaling scaling)
{
    bool divides = scaling.use == HT_DIVIDING, from_fp8 = ht_is_fp8(from->dtype),
         to_fp8 = ht_is_fp8(to->at.dtype);
    bool lifts =
        divides && to_fp8 && !to->encoding.stochastic && starts_with_subnormal(from, to->columns);
    bool plain = is_rounded(to, false) && scaling.limit == 0 && !lifts && !grid->has_odd_scale;
    if (from->dtype == HT_I8 || to->at.dtype == HT_I8)
        rescale_int8(to, from, grid, scaling.prefetch);
    else if (plain && divides && to_fp8 && !from_fp8)
        WITH_WIDE_TYPE(from->dtype, rescale_rows, ANY_FP8, to, *from, grid,
                       (ht_scaling){.use = HT_DIVIDING, .prefetch = scaling.prefetch}, false)
    else if (plain && scaling.use == HT_MULTIPLYING && from_fp8 && !to_fp8)
        WITH_WIDE_TYPE(to->at.dtype, rescale_fp8, HT_MULTIPLYING, to, from, grid, scaling)
    else if (plain && scaling.use == HT_ADDING && from_fp8 && !to_fp8)
        WITH_WIDE_TYPE(to->at.dtype, rescale_fp8, HT_ADDING, to, from, grid, scaling)
    else if (plain && scaling.use == HT_MULTIPLYING && to->at.dtype == HT_F32)
        rescale_rows(HT_NO_TYPE, HT_F32, to, *from, grid, HT_MULTIPLY, false);
    else
        rescale_rows(HT_NO_TYPE, HT_NO_TYPE, to, *from, grid, scaling, lifts);
}

/* Rows of FP8 codes that share one scale may be worth a table of their 16-bit results. Narrower
 * blocks are not, as memory is slow to read down them. */
static void rescale_by_grid(const ht_destination *to, const ht_rows *from, const scale_grid *grid,
                            ht_scaling scaling)
{
    int64_t height = grid->pitch ? grid->row_block : grid->row_origin + to->rows;
    if (!WIDENS_BY_TABLE || scaling.use != HT_MULTIPLYING || !ht_is_fp8(from->dtype) ||
        ht_element_bytes(to->at.dtype) != 2 || grid->column_shift != WHOLE_ROW ||
        ht_min(height, to->rows) * to->columns <
            (height < to->rows ? SMALLEST_BAND : HT_WORTH_A_TABLE)) {
        rescale_each(to, from, grid, scaling);
        return;
    }
    scale_grid band = {.values = grid->values,
                       .row_block = 1,
                       .column_shift = WHOLE_ROW,
                       .has_odd_scale = grid->has_odd_scale};
    for (int64_t top = 0, bottom = height - grid->row_origin; top < to->rows;
         top = bottom, bottom += height, band.values += grid->pitch) {
        ht_destination part =
            ht_destination_part(to, top, ht_min(bottom, to->rows) - top, 0, to->columns);
        ht_rows codes = ht_rows_at(from, top, 0);
        if (!HT_HERE(ht_widen_kernels).widen(&part, &codes, *band.values))
            rescale_each(&part, &codes, &band, scaling);
    }
}

static bool is_power_of_two(int64_t count)
{
    return (count & (count - 1)) == 0;
}

/* Whether a shift finds each vector's scale. Other scales are spread out, one to an element. */
static bool is_regular(ht_scale_axis axis)
{
    return axis.stride == 0 || axis.block == 1 ||
           (is_power_of_two(axis.block) && axis.block >= LANES && axis.origin % LANES == 0);
}

static bool has_odd_scale(const float *values, int64_t pitch, int64_t rows, int64_t columns)
{
    if (pitch == columns) {
        columns *= rows;
        rows = 1;
    }
    f32v odd = splat(0);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t at = 0; at < columns; at += LANES) {
            int64_t count = ht_min(columns - at, LANES);
            f32v scales = load_first(values + row * pitch + at, count);
            odd = blend(is_ordinary(blend(first_lanes(count), scales, splat(1))), odd, splat(1));
        }
    return any(less(splat(0), odd));
}

INLINE scale_grid grid_of(const ht_matrix *scaled, const float *values, int64_t pitch)
{
    ht_scale_axis down = scaled->scales.rows, across = scaled->scales.columns;
    return (scale_grid){.values = values,
                        .pitch = down.stride ? pitch : 0,
                        .row_block = down.block,
                        .row_origin = down.origin,
                        .column_origin = across.stride ? across.origin : 0,
                        .column_shift =
                            across.stride ? __builtin_ctzll((uint64_t)across.block) : WHOLE_ROW};
}

/* It may write up to a vector past the end. */
static void spread_row(float *to, const float *scales, ht_scale_axis axis, int64_t columns)
{
    int64_t begin = 0, end = axis.block - axis.origin;
    // NOLINTBEGIN(clang-analyzer-core.CallAndMessage): a kernel has read every scale used
    for (; axis.block <= LANES && begin < columns; begin = end, end += axis.block)
        store(to + begin, splat(*scales++));
    for (; begin < columns; begin = end, end += axis.block) {
        f32v scale = splat(*scales++);
        for (int64_t i = begin; i < ht_min(end, columns); i += LANES)
            store(to + i, scale);
    }
    // NOLINTEND(clang-analyzer-core.CallAndMessage)
}

/* For a part with at most STRIP scales, once they are spread out. */
static void rescale_part(const ht_destination *to, const ht_rows *from, const ht_matrix *part,
                         ht_scaling scaling)
{
    ht_matrix scales = ht_scales_of(part);
    int64_t rows = scales.rows, columns = scales.columns;
    float values[STRIP], spread[STRIP + LANES];
    scales = ht_in_one_row(&scales);
    HT_HERE(ht_matrix_kernels).read(values, scales.columns, &scales);

    scale_grid grid = grid_of(part, values, columns);
    if (columns == 1) {
        grid.column_shift = WHOLE_ROW;
        grid.column_origin = 0;
    } else if (!is_regular(part->scales.columns)) {
        for (int64_t row = 0; row < rows; row++)
            spread_row(spread + row * part->columns, values + row * columns, part->scales.columns,
                       part->columns);
        grid = grid_of(part, spread, part->columns);
        grid.column_shift = 0;
    }
    grid.has_odd_scale = has_odd_scale(values, columns, rows, columns);
    rescale_by_grid(to, from, &grid, scaling);
}

static void rescale_in_parts(const ht_destination *to, const ht_rows *from, const ht_matrix *scaled,
                             ht_scaling scaling)
{
    for (int64_t column = 0, width; column < to->columns; column += width) {
        ht_matrix band = ht_submatrix(scaled, 0, to->rows, column, to->columns - column);
        ht_scale_axis across = band.scales.columns;
        bool regular = is_regular(across);
        width =
            regular ? ht_elements_before(across, STRIP, band.columns) : ht_min(band.columns, STRIP);
        int64_t scale_rows = STRIP / ht_max(regular ? ht_scales_used(across, width) : width, 1);
        for (int64_t row = 0; row < to->rows;) {
            ht_matrix part = ht_submatrix(&band, row, to->rows - row, 0, width);
            part.rows = ht_elements_before(part.scales.rows, scale_rows, part.rows);
            ht_destination here = ht_destination_part(to, row, part.rows, column, width);
            ht_rows source = ht_rows_at(from, row, column);
            rescale_part(&here, &source, &part, scaling);
            row += part.rows;
        }
    }
}

static bool can_use_in_place(const ht_matrix *scaled)
{
    ht_scale_axis across = scaled->scales.columns;
    return scaled->scales.dtype == HT_F32 && (uintptr_t)scaled->scales.data % sizeof(float) == 0 &&
           (across.stride == 0 || (across.stride == sizeof(float) && is_regular(across)));
}

/* Short rows that have one scale each, such as MX blocks, make the blocks of one long row. */
static bool can_join_rows(const ht_destination *to, const ht_rows *from, const ht_matrix *scaled)
{
    bool is_short = to->columns <= LONGEST_JOINED_ROW || to->columns == 2 * LANES;
    return to->rows >= LANES && is_short && scaled->scales.rows.block <= INT32_MAX &&
           scaled->scales.columns.stride == 0 && ht_can_join_rows(to, from);
}

static void rescale(const ht_destination *to, const ht_rows *from, const ht_matrix *scaled,
                    ht_scaling scaling)
{
    ht_destination row;
    ht_matrix blocks;
    if (can_join_rows(to, from, scaled)) {
        row = ht_destination_part(to, 0, 1, 0, to->rows * to->columns);
        blocks = ht_transposed(scaled);
        blocks.scales.columns.block *= to->columns;
        blocks.scales.columns.origin *= to->columns;
        to = &row;
        scaled = &blocks;
    }
    if (!can_use_in_place(scaled)) {
        rescale_in_parts(to, from, scaled, scaling);
        return;
    }
    scale_grid grid = grid_of(scaled, (const float *)scaled->scales.data,
                              scaled->scales.rows.stride / (int64_t)sizeof(float));
    grid.has_odd_scale =
        has_odd_scale(grid.values, grid.pitch, ht_scales_used(scaled->scales.rows, to->rows),
                      ht_scales_used(scaled->scales.columns, to->columns));
    rescale_by_grid(to, from, &grid, scaling);
}

const ht_rescale_kernels HT_HERE(ht_rescale_kernels) = {.rescale = rescale};
