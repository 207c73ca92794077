/* ht_quantize_weights. A first pass finds each matrix's largest magnitude, which sets NVFP4's
 * tensor scale and shows whether the weights can be held at all. The second chooses scales and
 * codes. */
#include "core/call.h"
#include "core/overlap.h"
#include "formats/kernels/low_bit_writer.h"
#include "formats/operand.h"
#include "formats/quantized.h"

#include <math.h>

/* Above this, the width of a group's range could overflow. */
#define LARGEST_WEIGHT 0x1p126F

ht_quantize_weights_options ht_quantize_weights_defaults(void)
{
    return (ht_quantize_weights_options){.size = sizeof(ht_quantize_weights_options)};
}

/* A task has one strip, and some of its groups. */
typedef struct {
    const ht_low_bit_writer *writer;
    const ht_tensor *w;
    bool given_scales;
    ht_low_bit out;
    int64_t piece_columns, pieces, strips; /* the last two are of a strip, and of a matrix */
    int64_t padding;                       /* bytes after a row's codes */
    uint32_t *peaks;                       /* the bits of an f32 for each tensor scale, or of one */
} job;

static ht_low_bit_window window_of(const job *j, int64_t task, ht_matrix *values)
{
    int64_t strip = task / j->pieces, lanes = j->writer->lanes;
    ht_low_bit_window window = {
        &j->out, strip / j->strips, ht_range_from(strip % j->strips * lanes, lanes, j->out.rows),
        ht_range_from(task % j->pieces * j->piece_columns, j->piece_columns, j->out.columns)};
    int rank = j->w->rank;
    const int64_t index[] = {window.matrix, window.rows.first, window.columns.first};
    ht_place_matrix(values, j->w, index + 3 - rank, rank - 2, rank - 1);
    values->rows = ht_length(window.rows);
    values->columns = ht_length(window.columns);
    return window;
}

static int64_t peak_count(const job *j)
{
    return j->out.tensor_scales.matrix_stride ? j->out.matrices : 1;
}

static uint32_t *peak_of(const job *j, int64_t matrix)
{
    return &j->peaks[matrix % peak_count(j)];
}

static float peak_value(const job *j, int64_t matrix)
{
    float peak;
    memcpy(&peak, peak_of(j, matrix), sizeof peak);
    return peak;
}

static void survey_piece(const void *argument, int64_t task, void *scratch)
{
    const job *j = argument;
    ht_matrix values;
    uint32_t *peak = peak_of(j, window_of(j, task, &values).matrix);
    uint32_t found = j->writer->find_peak(&values, scratch);
    uint32_t seen = __atomic_load_n(peak, __ATOMIC_RELAXED);
    while (found > seen && !__atomic_compare_exchange_n(peak, &seen, found, true, __ATOMIC_RELAXED,
                                                        __ATOMIC_RELAXED)) {
    }
}

/* A power of two, so that every weight is exact in bf16, through which some readers decode. The
 * largest group's scale can then put its largest weight at 4 as well as at 6. */
static float tensor_scale_for(const job *j, int64_t matrix)
{
    /* No less, or the least of E4M3 times it would be subnormal. */
    float least = fmaxf(peak_value(j, matrix) / (4 * ht_formats[HT_E4M3FN].largest), 0x1p-117F);
    return ldexpf(1, ilogbf(least) + 1);
}

static void write_piece(const void *argument, int64_t task, void *scratch)
{
    const job *j = argument;
    ht_matrix values;
    ht_low_bit_window to = window_of(j, task, &values);
    j->writer->write(&to, &values, j->given_scales, scratch);
    if (j->padding == 0 || to.columns.end < j->out.columns)
        return;
    const ht_plane *codes = &j->out.codes;
    char *end = codes->data + to.matrix * codes->matrix_stride +
                ht_low_bit_bytes(j->out.format, j->out.columns);
    for (int64_t row = to.rows.first; row < to.rows.end; row++)
        memset(end + row * codes->row_stride, 0, (size_t)j->padding);
}

static ht_status check_format(const char *operation, const job *j, const ht_quantized *out)
{
    const ht_low_bit *checked = &j->out;
    if (ht_has_flag(checked->format, HT_OWN_SCALES))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "out's format is %s, but GGUF's formats are only read", out->format);
    if (j->given_scales)
        return HT_OK;
    uint64_t types = checked->format == HT_MXFP4   ? HT_ONLY(HT_E8M0)
                     : checked->format == HT_NVFP4 ? HT_ONLY(HT_E4M3FN)
                                                   : HT_SCALE_TYPES & ~HT_ONLY(HT_E8M0);
    HT_TRY(ht_check_plain(operation, "out's scales", &out->scales, types));
    const ht_tensor *tensor_scale = &out->tensor_scale;
    if (tensor_scale->rank > 0 && tensor_scale->shape[tensor_scale->rank - 1] != 1)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "out's tensor_scale has shape %s, but must have one element, or be [E, 1]",
                       ht_shape_text(tensor_scale->rank, tensor_scale->shape).text);
    return HT_OK;
}

static ht_status check_overlap(const char *operation, const job *j, const ht_quantized *out)
{
    const ht_tensor *parts[] = {&out->codes, &out->scales, &out->zeros, &out->tensor_scale};
    const char *names[] = {"out's codes", "out's scales", "out's zeros", "out's tensor_scale"};
    size_t count = sizeof parts / sizeof parts[0], written = j->given_scales ? 1 : count;
    for (size_t i = 0; i < written; i++) {
        if (parts[i]->dtype == HT_NO_TYPE)
            continue;
        HT_TRY(ht_check_no_self_overlap(operation, names[i], parts[i]));
        HT_TRY(ht_check_apart(operation, names[i], parts[i], "w", j->w));
        for (size_t other = i + 1; other < count; other++)
            if (parts[other]->dtype != HT_NO_TYPE)
                HT_TRY(ht_check_apart(operation, names[i], parts[i], names[other], parts[other]));
    }
    return HT_OK;
}

static ht_status check_peak(const char *operation, const job *j, float peak)
{
    const ht_low_bit *out = &j->out;
    if (!isfinite(peak))
        return HT_FAIL(HT_BAD_VALUE, operation, "w has NaN or infinity, which %s cannot hold",
                       ht_low_bit_formats[out->format].name);
    int steps = ht_low_bit_formats[out->format].top / 2;
    float most =
        out->scales.dtype == HT_F16 ? ht_formats[HT_F16].largest * (float)steps : LARGEST_WEIGHT;
    if (peak > most && !j->given_scales)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w has a magnitude of %g, but with scales of %s the most is %g", peak,
                       ht_dtype_name(out->scales.dtype), most);
    return HT_OK;
}

static ht_status quantize(ht_call *call, const ht_quantized *out, const ht_tensor *w,
                          const ht_quantize_weights_options *given)
{
    const char *operation = call->operation;
    ht_quantize_weights_options options = ht_quantize_weights_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    job j = {HT_KERNELS(ht_low_bit_writer, call), w, .given_scales = options.given_scales};
    HT_TRY(ht_check_tensor(operation, "w", w, HT_VALUE_TYPES));
    HT_TRY(ht_check_quantized(operation, "out", &j.out, out));
    HT_TRY(check_format(operation, &j, out));
    int64_t shape[HT_MAX_RANK];
    int rank = ht_quantized_shape(shape, out);
    HT_TRY(ht_check_shape(operation, "w", w, rank, shape));
    HT_TRY(check_overlap(operation, &j, out));
    int64_t count = ht_element_count(w);
    if (count == 0)
        return HT_OK;

    j.padding = out->codes.shape[rank - 1] - ht_low_bit_bytes(j.out.format, j.out.columns);
    j.piece_columns = j.out.group * ht_clamp(2 * HT_PART / j.out.group, 1, HT_PART_GROUPS);
    j.pieces = ht_ceil_div(j.out.columns, j.piece_columns);
    j.strips = ht_ceil_div(j.out.rows, j.writer->lanes);
    int64_t tasks = j.out.matrices * j.strips * j.pieces;
    size_t peak_bytes = (size_t)peak_count(&j) * sizeof *j.peaks;
    HT_TRY(ht_reserve(call, ht_workers_for(call, tasks, 2 * (double)count), peak_bytes,
                      (size_t)(j.writer->lanes * j.piece_columns) * sizeof(float)));
    j.peaks = memset(call->shared_scratch, 0, peak_bytes);
    ht_parallel(call, tasks, survey_piece, &j);
    for (int64_t i = 0; i < peak_count(&j); i++)
        HT_TRY(check_peak(operation, &j, peak_value(&j, i)));

    const ht_plane *tensor_scales = &j.out.tensor_scales;
    for (int64_t i = 0; tensor_scales->data && !j.given_scales && i < peak_count(&j); i++)
        memcpy(tensor_scales->data + i * tensor_scales->matrix_stride,
               &(float){tensor_scale_for(&j, i)}, sizeof(float));
    ht_parallel(call, tasks, write_piece, &j);
    return HT_OK;
}

ht_status ht_quantize_weights(ht_context *context, const ht_quantized *out, const ht_tensor *w,
                              const ht_quantize_weights_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, quantize(&call, out, w, options));
}
