#include "conv/pixel_writer.h"

bool ht_has_plain_epilogue(const ht_result *result)
{
    ht_encoding encoding = {result->rounding.saturate,
                            .stochastic = result->rounding.stochastic != NULL};
    const ht_tensor *out = &result->out, *add = &result->add;
    bool adds_alike =
        !add->data || (add->dtype == out->dtype && !add->scales.data && add->rank == 2 &&
                       add->strides[0] == out->strides[0] && add->strides[1] == 1);
    return out->rank == 2 && out->strides[1] == 1 && adds_alike &&
           ht_is_plain_finish(out->dtype, &encoding, result->activation);
}

ht_pixel_epilogue ht_open_pixels(const ht_pixel_writer *writer, ht_rectangle results)
{
    const ht_result *result = writer->result;
    const ht_sums *sums = &writer->sums;
    if (!ht_has_plain_epilogue(result))
        return (ht_pixel_epilogue){{(char *)sums->values, HT_F32, .row_stride = 4 * sums->pitch},
                                   4 * results.columns * sums->pitch};
    int64_t bytes = ht_element_bytes(result->out.dtype), stride = result->out.strides[0] * bytes;
    int64_t offset =
        (results.line * writer->width + results.column) * stride + sums->column * bytes;
    const char *add = result->add.data ? (const char *)result->add.data + offset : NULL;
    return (ht_pixel_epilogue){{(char *)result->out.data + offset, result->out.dtype, stride,
                                sums->terms, add, result->activation == HT_RELU, result->flushes},
                               writer->width * stride};
}

void ht_close_pixels(const ht_pixel_writer *writer, ht_rectangle results)
{
    if (ht_has_plain_epilogue(writer->result))
        return;
    ht_sums sums = writer->sums;
    int64_t together = results.columns == writer->width ? results.lines : 1;
    for (int64_t line = results.line; line < results.line + results.lines; line += together)
        ht_finish_rows(writer->result, &sums, line * writer->width + results.column,
                       together * results.columns);
}
