#include "conv/outlet.h"

#include <math.h>
#include <string.h>

bool ht_has_plain_epilogue(const ht_result *result)
{
    return !ht_is_fp8(result->out.dtype) && !result->add.data && !result->rounding.stochastic &&
           result->rounding.saturate != HT_SATURATE_ON &&
           (result->activation == HT_NO_ACTIVATION || result->activation == HT_RELU);
}

bool ht_has_outlet(const ht_result *result)
{
    return result->out.rank == 2 && result->out.strides[1] == 1 && ht_has_plain_epilogue(result);
}

void ht_start_pixel_writer(ht_pixel_writer *writer, float *scratch)
{
    ht_sums *sums = &writer->sums;
    memset(scratch, 0, (size_t)sums->pitch * sizeof *scratch);
    writer->kernel_bias = scratch;
    sums->bias =
        ht_read_bias(writer->result, scratch + (ht_has_outlet(writer->result) ? 0 : sums->pitch),
                     sums->column, sums->columns);
}

ht_outlet ht_open_outlet(const ht_pixel_writer *writer, ht_rectangle results)
{
    const ht_result *result = writer->result;
    const ht_sums *sums = &writer->sums;
    if (!ht_has_outlet(result))
        return (ht_outlet){
            (char *)sums->values, HT_F32,   4 * results.columns * sums->pitch, 4 * sums->pitch,
            writer->kernel_bias,  -INFINITY};
    int64_t bytes = ht_element_bytes(result->out.dtype), stride = result->out.strides[0] * bytes;
    int64_t pixel = results.line * writer->width + results.column;
    return (ht_outlet){(char *)result->out.data + pixel * stride + sums->column * bytes,
                       result->out.dtype,
                       writer->width * stride,
                       stride,
                       writer->kernel_bias,
                       result->activation == HT_RELU ? 0 : -INFINITY};
}

void ht_close_outlet(const ht_pixel_writer *writer, ht_rectangle results)
{
    if (ht_has_outlet(writer->result))
        return;
    ht_sums sums = writer->sums;
    int64_t together = results.columns == writer->width ? results.lines : 1;
    for (int64_t line = results.line; line < results.line + results.lines; line += together)
        ht_finish_rows(writer->result, &sums, line * writer->width + results.column,
                       together * results.columns);
}
