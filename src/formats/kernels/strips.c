#include "formats/kernels/strips.h"

#include "formats/kernels/matrix.h"
#include "formats/low_bit/run.h"
#include "vector/span.h"

/* A plane's strip, from a column on, as [column][row]. */
INLINE ht_matrix strip_of(const ht_plane *plane, const ht_low_bit *w, int64_t matrix, int64_t row,
                          ht_range columns)
{
    int64_t down = w->strip_bytes ? row / LANES * w->strip_bytes : row * plane->row_stride;
    return (ht_matrix){plane->data + matrix * plane->matrix_stride + down +
                           columns.first * plane->column_stride,
                       plane->dtype,
                       ht_length(columns),
                       w->strip_bytes ? LANES : ht_min(w->rows - row, LANES),
                       plane->column_stride,
                       .column_stride = plane->row_stride};
}

INLINE void transpose_square(void *to, const char *from, int64_t stride)
{
    f32v square[LANES];
    load_transposed(square, from, stride);
    UNROLLED_FOR (i, LANES)
        store((f32v *)to + i, square[i]);
}

APART void transpose_edge(u32v *to, const char *from, int64_t stride, int64_t rows, int64_t bytes)
{
    f32v square[LANES];
    UNROLLED_FOR (i, LANES) {
        square[i] = (f32v)load_bytes(from, (size_t)bytes);
        from += i + 1 < rows ? stride : 0;
    }
    transpose(square);
    UNROLLED_FOR (i, LANES)
        if (4 * i < bytes)
            store(to + i, square[i]);
}

/* Zeros fill the last word. */
static void transpose_rows(u32v *to, const char *from, int64_t stride, int64_t rows, int64_t bytes)
{
    int64_t at = 0, last = bytes - VECTOR_BYTES;
    for (; rows == LANES && at <= last; at += VECTOR_BYTES)
        transpose_square(to + at / 4, from + at, stride);
    /* Whole vectors are much the quickest, so the last goes back over the one before. */
    if (at > 0 && at < bytes && bytes % 4 == 0) {
        transpose_square(to + last / 4, from + last, stride);
        return;
    }
    for (; at < bytes; at += VECTOR_BYTES)
        transpose_edge(to + at / 4, from + at, stride, rows, ht_min(bytes - at, VECTOR_BYTES));
}

static void interleave_columns(u32v *to, const ht_matrix *bytes)
{
    for (int64_t at = 0; at < bytes->rows; at += 4) {
        u32v word = {0};
        UNROLLED_FOR (i, 4)
            if (at + i < bytes->rows)
                word |= widen_u8(load_bytes(bytes->data + (at + i) * bytes->row_stride,
                                            (size_t)bytes->columns))
                        << 8 * i;
        store(to + at / 4, (f32v)word);
    }
}

/* For columns that start a part, of weights that lie as rows. */
static void transpose_codes(u32v *to, const ht_low_bit *w, int64_t matrix, int64_t row,
                            ht_range columns)
{
    int64_t end = ht_low_bit_bytes(w->format, w->columns),
            part = ht_low_bit_bytes(w->format, HT_PART);
    ht_range bytes = {ht_low_bit_bytes(w->format, columns.first),
                      ht_low_bit_bytes(w->format, columns.end)};
    ht_matrix strip = strip_of(&w->codes, w, matrix, row, bytes);
    if (strip.row_stride != 1)
        interleave_columns(to, &strip);
    else if (part % 4 == 0)
        transpose_rows(to, strip.data, strip.column_stride, strip.columns, strip.rows);
    else /* each part takes the start of the next, to end on a whole word */
        for (int64_t at = 0; at < strip.rows; at += part, to += (part + 3) / 4)
            transpose_rows(to, strip.data + at, strip.column_stride, strip.columns,
                           ht_min(ht_round_up(part, 4), end - bytes.first - at));
}

/* Rows are decoded first, as they are much longer than the strip is tall. */
static void read_dense_plane(f32v *to, const ht_matrix *strip)
{
    f32v rows[LANES][MOST_FETCHED_GROUPS / LANES];
    int64_t last = (strip->rows - 1) / LANES;
    UNROLLED_FOR (i, LANES)
        rows[i][last] = splat(0);
    HT_HERE(ht_cast_kernels)
        .decode((float *)rows, MOST_FETCHED_GROUPS,
                &(ht_rows){strip->data, strip->column_stride, strip->dtype}, LANES, strip->rows);
    for (int64_t i = 0; i <= last; i++)
        transpose_square(to + i * LANES, (const char *)&rows[0][i], sizeof rows[0]);
}

/* A vector for each of the kernels' groups, and room for MOST_FETCHED_GROUPS. */
static void read_plane(f32v *to, const ht_plane *plane, const ht_low_bit *w, int64_t matrix,
                       int64_t row, ht_range columns)
{
    int group = ht_part_group(w), shift = __builtin_ctz((unsigned)group);
    ht_range stored = {columns.first >> shift, ((columns.end - 1) >> shift) + 1};
    int64_t groups = ht_length(stored);
    if (group < w->group)
        stored = (ht_range){columns.first / w->group, (columns.end - 1) / w->group + 1};
    ht_matrix strip = strip_of(plane, w, matrix, row, stored);
    if (w->strip_bytes) {
        HT_HERE(ht_cast_kernels)
            .decode((float *)to, 0, &(ht_rows){strip.data, 0, strip.dtype}, 1, strip.rows * LANES);
    } else if (strip.columns == LANES && strip.rows > 1 &&
               strip.row_stride == ht_element_bytes(strip.dtype)) {
        read_dense_plane(to, &strip);
    } else {
        memset(to, 0, (size_t)strip.rows * sizeof *to);
        HT_HERE(ht_matrix_kernels).read((float *)to, LANES, &strip);
    }
    int64_t from = ht_length(stored) - 1;
    for (int64_t i = groups - 1; group < w->group && i > 0; i--) {
        from -= columns.first + i * group < (stored.first + from) * w->group;
        to[i] = to[from];
    }
}

static void fetch_scales(fetched_strip *to, int64_t matrix, int64_t row)
{
    const ht_low_bit *w = to->w;
    int64_t groups =
        ((ht_length(to->columns) - 1) >> __builtin_ctz((unsigned)ht_part_group(w))) + 1;
    if (w->scales.data)
        read_plane(to->scales, &w->scales, w, matrix, row, to->columns);
    for (int64_t i = 0; !w->scales.data && i < groups; i++)
        to->scales[i] = splat(1);
    if (ht_has_flag(w->format, HT_IS_E2M1)) {
        to->zeros[0] = splat(1);
        if (w->tensor_scales.data)
            read_plane(to->zeros, &w->tensor_scales, w, matrix, row, (ht_range){0, 1});
        f32v tensor_scale = to->zeros[0];
        for (int64_t i = 0; i < groups; i++)
            to->scales[i] = to->scales[i] * tensor_scale * 0.5F;
    }
    if (w->zeros.data)
        read_plane(to->zeros, &w->zeros, w, matrix, row, to->columns);
    for (int64_t i = 0; w->zeros.data && w->zeros.dtype == HT_I8 && i < groups; i++)
        to->zeros[i] += 128;
    /* The last run may have a group that is past the last column. */
    if (groups < MOST_FETCHED_GROUPS)
        to->scales[groups] = to->zeros[groups] = splat(0);
}

void fetch_strip(fetched_strip *to, const ht_low_bit *w, int64_t matrix, int64_t row,
                 ht_range columns)
{
    to->w = w;
    to->columns = columns = ht_range_from(columns.first, FETCHED_PARTS * HT_PART, columns.end);
    int64_t words = ht_strip_words(w->format, ht_length(columns)),
            first = ht_strip_words(w->format, columns.first);
    to->words = (const char *)to->room;
    if (w->strip_bytes)
        to->words = strip_of(&w->codes, w, matrix, row, (ht_range){first, first}).data;
    else
        transpose_codes(to->room, w, matrix, row, columns);
    for (;
         !w->strip_bytes && words < ht_strip_words(w->format, ht_round_up(ht_length(columns), RUN));
         words++)
        to->room[words] = splat_bits(0);
    if (!ht_has_flag(w->format, HT_OWN_SCALES))
        fetch_scales(to, matrix, row);
}

/* One part, decoded as far as its last run. Past the last column the codes mean nothing. */
typedef struct decoded_part {
    u32v codes[PART_WORDS];
    f32v scales[HT_PART_GROUPS];
    f32v offsets[HT_PART_GROUPS]; /* zeros or mins, where the weights have either */
} decoded_part;

INLINE void decode_run(decoded_part *to, const char *words, int run, ht_low_bit_format format)
{
    UNROLLED_FOR (i, RUN_WORDS)
        to->codes[run * RUN_WORDS + i] = load_run_codes(words, run, i, format);
    const int groups =
        ht_has_flag(format, HT_OWN_SCALES) ? RUN / ht_low_bit_formats[format].group : 0;
    UNROLLED_FOR (i, groups) {
        scale_and_min own = load_run_scale(words, run, i, format);
        to->scales[run * groups + i] = own.scale;
        if (ht_has_flag(format, HT_HAS_MINS))
            to->offsets[run * groups + i] = own.min;
    }
}

#define DECODER(id, ...)                                                                           \
    static void decode_##id(decoded_part *restrict to, const char *restrict words, int64_t count)  \
    {                                                                                              \
        UNROLLED_FOR (run, HT_PART / RUN)                                                          \
            if (ht_low_bit_formats[id].block == HT_PART || run * RUN < count)                      \
                decode_run(to, words, run, id);                                                    \
    }
HT_EACH_LOW_BIT_FORMAT(DECODER)
#define DECODER_ADDRESS(id, ...) decode_##id,

static void decode_part(decoded_part *to, const fetched_strip *from, int64_t column)
{
    static void (*const decoders[])(decoded_part *, const char *,
                                    int64_t) = {HT_EACH_LOW_BIT_FORMAT(DECODER_ADDRESS)};
    const ht_low_bit *w = from->w;
    int64_t skipped = column - from->columns.first;
    int64_t count = ht_min(from->columns.end - column, HT_PART);
    decoders[w->format](to, from->words + ht_strip_words(w->format, skipped) * VECTOR_BYTES, count);
    if (ht_has_flag(w->format, HT_OWN_SCALES))
        return;
    int shift = __builtin_ctz((unsigned)ht_part_group(w));
    for (int64_t i = 0; i << shift < ht_round_up(count, RUN); i++) {
        to->scales[i] = from->scales[(skipped >> shift) + i];
        if (w->zeros.data)
            to->offsets[i] = from->zeros[(skipped >> shift) + i];
    }
}

typedef struct {
    fetched_strip strip;
    decoded_part part;
} workspace;
_Static_assert(sizeof(workspace) <= HT_STRIP_SCRATCH_BYTES, "the scratch is too small");

/* For `count` columns from `skipped` on, of the finest group that starts at `first`. */
INLINE void write_group(float *to, int64_t pitch, const decoded_part *part, const ht_low_bit *w,
                        int first, int skipped, int count, bool is_dealt)
{
    int group = first >> __builtin_ctz((unsigned)ht_part_group(w));
    f32v scale = part->scales[group];
    f32v zero =
        w->zeros.data ? part->offsets[group] : splat((float)ht_low_bit_formats[w->format].zero);
    f32v less_min = ht_has_flag(w->format, HT_HAS_MINS) ? -part->offsets[group] : splat(-0.0F);
    const u32v *codes = part->codes + first / 4;
    UNROLLED_FOR (i, HT_FINEST_GROUP) {
        if (i < skipped || i >= skipped + count)
            continue;
        int place = place_of_code(i, is_dealt);
        f32v code = to_float((i32v)(codes[place / 4] >> place % 4 * 8 & 0xFF));
        store(to, fmadd(code - zero, scale, less_min));
        to += pitch;
    }
}

/* `wanted` counts from the part's start, and `to` is for the first of them. */
static void write_values(float *to, int64_t pitch, const decoded_part *part, const ht_low_bit *w,
                         ht_range wanted)
{
    bool is_dealt = ht_has_flag(w->format, HT_IS_DEALT);
    for (int at = (int)wanted.first, count; at < wanted.end; at += count, to += count * pitch) {
        int first = at & -HT_FINEST_GROUP;
        count = (int)ht_min(first + HT_FINEST_GROUP, wanted.end) - at;
        if (count < HT_FINEST_GROUP)
            write_group(to, pitch, part, w, first, at - first, count, is_dealt);
        else if (is_dealt)
            write_group(to, pitch, part, w, first, 0, HT_FINEST_GROUP, true);
        else
            write_group(to, pitch, part, w, first, 0, HT_FINEST_GROUP, false);
    }
}

/* Leaves ones in their place. */
static void move_scales(float *to, int64_t pitch, decoded_part *part, int64_t groups)
{
    for (int64_t i = 0; i < groups; i++) {
        store(to + i * pitch, part->scales[i]);
        part->scales[i] = splat(1);
    }
}

/* Leaves the nearest zeros in their place, which with scales of one give code - zero. */
static void move_mins(float *to, int64_t pitch, decoded_part *part, ht_low_bit_format format)
{
    for (int64_t i = 0; i < HT_PART_RUNS; i++) {
        f32v zero = nearest_zero((scale_and_min){part->scales[i], part->offsets[i]}, format);
        store(to + i * pitch, fmadd(-zero, part->scales[i], part->offsets[i]));
        part->offsets[i] = zero;
    }
}

/* With no `scales`, they are applied. */
static void read_codes(float *to, float *scales, int64_t pitch, const ht_low_bit_window *w,
                       void *scratch)
{
    workspace *space = scratch;
    const int64_t first = w->columns.first, group = ht_part_group(w->all);
    ht_range all = {first & -HT_PART,
                    ht_min(ht_round_up(w->columns.end, HT_PART), w->all->columns)};
    for (int64_t row = 0; row < ht_length(w->rows); row += LANES)
        for (int64_t at = all.first; at < all.end; at += HT_PART) {
            if ((at - all.first) % (FETCHED_PARTS * HT_PART) == 0)
                fetch_strip(&space->strip, w->all, w->matrix, w->rows.first + row,
                            (ht_range){at, all.end});
            decode_part(&space->part, &space->strip, at);
            ht_range wanted = {ht_max(first - at, 0), ht_min(w->columns.end - at, HT_PART)};
            if (scales && ht_has_flag(w->all->format, HT_HAS_MINS))
                move_mins(scales + HT_PART_RUNS * pitch + row, pitch, &space->part, w->all->format);
            if (scales)
                move_scales(scales + (at - first) / group * pitch + row, pitch, &space->part,
                            ht_ceil_div(wanted.end, group));
            write_values(to + (at + wanted.first - first) * pitch + row, pitch, &space->part,
                         w->all, wanted);
        }
}

static void read_values(float *to, int64_t pitch, const ht_low_bit_window *w, void *scratch)
{
    read_codes(to, NULL, pitch, w, scratch);
}

static void pack_plane(const ht_plane *to, const ht_plane *from, const ht_low_bit *packed,
                       const ht_low_bit *w, int64_t matrix, int64_t row, int64_t columns)
{
    if (!from->data)
        return;
    ht_matrix source = strip_of(from, w, matrix, row, (ht_range){0, columns});
    char *next = strip_of(to, packed, matrix, row, (ht_range){0, columns}).data;
    for (int64_t i = 0; i < columns; i++)
        for (int64_t lane = 0; lane < LANES; lane++, next += to->row_stride)
            memcpy(next,
                   source.data + i * source.row_stride +
                       ht_min(lane, source.columns - 1) * source.column_stride,
                   (size_t)to->row_stride);
}

static void pack_strip(const ht_low_bit *packed, const ht_low_bit *w, int64_t matrix, int64_t row)
{
    u32v *to = (u32v *)strip_of(&packed->codes, packed, matrix, row, (ht_range){0, 0}).data;
    transpose_codes(to, w, matrix, row, (ht_range){0, w->columns});
    for (int64_t word = ht_strip_words(w->format, w->columns);
         word < ht_strip_words(w->format, ht_round_up(w->columns, RUN)); word++)
        to[word] = splat_bits(0);
    pack_plane(&packed->scales, &w->scales, packed, w, matrix, row, ht_group_count(w));
    pack_plane(&packed->zeros, &w->zeros, packed, w, matrix, row, ht_group_count(w));
    pack_plane(&packed->tensor_scales, &w->tensor_scales, packed, w, matrix, row, 1);
}

const ht_strip_kernels HT_HERE(ht_strip_kernels) = {
    .lanes = LANES, .read_values = read_values, .read_codes = read_codes, .pack = pack_strip};
