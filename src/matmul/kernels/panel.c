/* Turns a panel of weights, of any format, strides and scales, into words. */
#include "formats/kernels/scale_groups.h"
#include "formats/kernels/strips.h"
#include "formats/weights/codes.h"
#include "matmul/kernels/words.h"

enum {
    PANEL = SPAN_ELEMENTS,
    STAGED_PITCH = HT_KC + LANES
};

typedef struct {
    float words[(HT_KC + HT_SPARE_STEPS) * PANEL];
    union {
        float rows[LANES * STAGED_PITCH];
        char strip[HT_STRIP_SCRATCH_BYTES];
    };
} staging;
_Static_assert(sizeof(staging) <= HT_STAGING_BYTES, "the staging is too small");

typedef struct {
    float *to;
    const ht_matrix *codes;
    ht_weight_format format;
    bool to_pairs;
    const float *scales; /* NULL, or [scale group][PANEL], for f32 words */
} panel_copy;

/* Row-major weights are transposed in squares. */

/* Whether whole words of codes can be transposed first, which takes fewer shuffles. */
INLINE bool transposes_codes(ht_weight_format format)
{
    return ht_is_value_format(format) && !loads_mixed(format);
}

/* Stores a vector of bf16 pairs as one step, or as two of f32. */
INLINE void store_pairs(float *to, u32v pairs, bool to_pairs)
{
    store(to, (f32v)(to_pairs ? pairs : pairs << 16));
    if (!to_pairs)
        store(to + PANEL, (f32v)(pairs & 0xFFFF0000));
}

/* Stores the steps in a vector that has a word of codes from each row. */
INLINE void store_steps(float *to, f32v words, bool to_pairs, ht_weight_format format,
                        const code_reader *reader)
{
#ifdef HAS_BYTE_LOOKUP
    if (is_fp8_format(format)) {
        u32v pairs[2];
        widen_fp8_words(pairs, words, format, reader);
        UNROLLED_FOR (i, 2)
            store_pairs(to + (i * PANEL << !to_pairs), pairs[i], to_pairs);
        return;
    }
#endif
    (void)reader;
    if (format == HT_BF16_CODES)
        store_pairs(to, (u32v)words, to_pairs);
    else
        store(to, words);
}

/* f16 is decoded here, and the other types after the transposition. The last row fills the lanes
 * that are left. */
INLINE void load_square(f32v square[LANES], const char *from, int64_t stride, int64_t rows,
                        int64_t columns, ht_weight_format format)
{
    UNROLLED_FOR (i, LANES) {
        u32v codes =
            load_bytes(from + ht_min(i, rows - 1) * stride, (size_t)ht_code_bytes(format, columns));
        square[i] = format == HT_F16_CODES ? widen_f16(codes) : (f32v)codes;
    }
}

INLINE void transpose_codes(void *state, ht_weight_format format)
{
    const panel_copy copy = *(const panel_copy *)state;
    if (!transposes_codes(format))
        return;
    ht_matrix w = *copy.codes;
    code_reader reader;
    start_reader(&reader, format, copy.format);
    int shift = loads_as_bf16(format) && copy.to_pairs;
    int64_t width = format == HT_F16_CODES ? LANES : VECTOR_BYTES / ht_code_bytes(format, 1);
    for (int64_t first = 0; first < w.rows; first += LANES)
        for (int64_t column = 0; column < w.columns; column += width) {
            const char *from = w.data + first * w.row_stride + ht_code_bytes(format, column);
            float *to = copy.to + (column >> shift) * PANEL + first;
            f32v square[LANES];
            if (w.rows - first >= LANES && w.columns - column >= width)
                load_square(square, from, w.row_stride, LANES, width, format);
            else
                load_square(square, from, w.row_stride, w.rows - first,
                            ht_min(w.columns - column, width), format);
            transpose(square);
            UNROLLED_FOR (i, LANES) {
                if (i % 4 == 0 && column + i * (width / LANES) >= w.columns)
                    break;
                store_steps(to + i * (width / LANES >> shift) * PANEL, square[i], shift, format,
                            &reader);
            }
        }
}
COMPILE_PER_FORMAT(transpose_codes)

/* Any other format is first decoded along its rows. */
static void read_row_major(panel_copy *copy, float *rows)
{
    if (transposes_codes(copy->format)) {
        transpose_codes_by_format(copy, copy->format);
        return;
    }
    const ht_matrix *w = copy->codes;
    for (int64_t first = 0; first < w->rows; first += LANES) {
        ht_matrix some = ht_matrix_rows(w, first, ht_min(w->rows - first, LANES));
        ht_matrix staged = ht_f32_matrix(rows, some.rows, some.columns, STAGED_PITCH);
        panel_copy decoded = {copy->to + first, &staged,
                              copy->to_pairs ? HT_BF16_CODES : HT_F32_CODES, copy->to_pairs, NULL};
        HT_HERE(ht_words_kernels)
            .copy_rows(rows, staged.row_stride, copy->to_pairs, &some, copy->format);
        transpose_codes_by_format(&decoded, decoded.format);
    }
}

/* Column-major weights are loaded a step at a time. */

INLINE void load_pair_steps(const panel_copy *copy, code_run run, code_reader *reader)
{
    static const char zeros[2 * PANEL] = {0};
    const char *from = copy->codes->data;
    float *to = copy->to;
    int64_t steps = copy->codes->columns, stride = copy->codes->column_stride;
    for (int64_t step = 0; step < steps; step += 2, to += PANEL) {
        f32v pairs[SPAN_VECTORS];
        run.at = from + step * stride;
        run.next = step + 1 < steps ? run.at + stride : zeros;
        load_codes(pairs, run, AS_BF16_STEPS, reader);
        store_floats(to, pairs, (span){run.vectors, LANES});
    }
}

INLINE void load_f32_steps(const panel_copy *copy, code_run run, code_reader *reader)
{
    const ht_matrix *w = copy->codes;
    ht_scale_axis along = copy->scales ? w->scales.columns : (ht_scale_axis){0};
    const char *from = w->data;
    float *to = copy->to;
    for (int64_t group = 0, step = 0, stride = w->column_stride; step < w->columns; group++) {
        const float *scales = copy->scales ? copy->scales + group * PANEL : NULL;
        for (int64_t end = ht_elements_before(along, group + 1, w->columns); step < end; step++) {
            f32v values[SPAN_VECTORS];
            run.at = from + step * stride;
            run.is_odd = step & 1;
            load_codes(values, run, AS_F32, reader);
            UNROLLED_FOR (i, run.vectors) {
                f32v value = values[i] * shortfall_of(run.format);
                store(to + step * PANEL + i * LANES,
                      scales ? value * load(scales + i * LANES) : value);
            }
        }
    }
}

INLINE void load_steps_of(const panel_copy *copy, code_run run)
{
    code_reader reader;
    start_reader(&reader, run.format, copy->format);
    if (loads_as_bf16(run.format) && !ht_is_pair_format(run.format) && copy->to_pairs)
        load_pair_steps(copy, run, &reader);
    else
        load_f32_steps(copy, run, &reader);
}

INLINE void load_steps(void *state, ht_weight_format format)
{
    const panel_copy *copy = state;
    int64_t rows = copy->codes->rows;
    if (!(ht_weight_formats[format].axes & HT_ALONG_N))
        return;
    if (rows == PANEL)
        load_steps_of(copy, (code_run){format, SPAN_VECTORS, .count = PANEL});
    else if (rows > PANEL / 2)
        load_steps_of(copy, (code_run){format, SPAN_VECTORS, .count = rows});
    else
        load_steps_of(copy, (code_run){format, SPAN_VECTORS / 2, .count = rows});
}
COMPILE_PER_FORMAT(load_steps)

static bool read_codes(const ht_panel_room *room, const ht_weight_matrix *w, bool as_pairs)
{
    panel_copy copy = {room->words, &w->codes, w->format, as_pairs, NULL};
    if (ht_is_column_major(w)) {
        load_steps_by_format(&copy, w->format);
        return true;
    }
    if (ht_is_row_major(w)) {
        read_row_major(&copy, ((staging *)room->staging)->rows);
        return true;
    }
    ht_matrix codes = without_scales(&w->codes), steps = ht_transposed(&codes);
    float *to = as_pairs ? room->staging : room->words;
    memset(to, 0, (size_t)codes.columns * PANEL * sizeof *to);
    HT_HERE(ht_matrix_kernels).read(to, PANEL, &steps);
    return !as_pairs;
}

static const float *read_scales(float *to, const ht_matrix *w)
{
    int64_t groups = w->scales.data ? ht_scales_used(w->scales.columns, w->columns) : 0;
    if (groups == 0 || groups > HT_MOST_SCALE_GROUPS)
        return NULL;
    if (w->rows < PANEL)
        memset(to, 0, (size_t)groups * PANEL * sizeof *to);
    read_group_scales(to, PANEL, w);
    return to;
}

static void read_values(const ht_panel_room *room, const ht_weight_matrix *w)
{
    if (w->format == HT_LOW_BIT_CODES) {
        HT_HERE(ht_strip_kernels)
            .read_values(room->words, PANEL, &w->low_bit, ((staging *)room->staging)->strip);
        return;
    }
    const float *scales = read_scales(room->scales, &w->codes);
    if (scales && ht_is_column_major(w)) {
        load_steps_by_format(&(panel_copy){room->words, &w->codes, w->format, false, scales},
                             w->format);
        return;
    }
    read_codes(room, w, false);
    if (!w->codes.scales.data)
        return;
    ht_matrix words = w->codes;
    words.data = room->words;
    words.dtype = HT_F32;
    words.row_stride = 4;
    words.column_stride = 4 * PANEL;
    if (scales) {
        load_steps_by_format(&(panel_copy){room->words, &words, HT_F32_CODES, false, scales},
                             HT_F32_CODES);
        return;
    }
    ht_matrix steps = ht_transposed(&words); /* the scales are too fine to list */
    HT_HERE(ht_matrix_kernels).read(room->words, PANEL, &steps);
}

const ht_panel_kernels HT_HERE(ht_panel_kernels) = {
    .read_values = read_values, .read_codes = read_codes, .read_scales = read_scales};
