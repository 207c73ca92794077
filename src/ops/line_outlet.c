#include "ops/line_outlet.h"

#include <math.h>
#include <string.h>

bool ht_can_write_lines(const ht_result *result, const ht_layer *layer)
{
    const ht_tensor *out = &result->out;
    return out->strides[out->rank - 2] == 1 && !result->rounding.stochastic &&
           out->shape[out->rank - 2] % (layer->down.outputs * layer->across.outputs) == 0;
}

ht_line_outlet ht_open_line_outlet(const ht_line_writer *writer)
{
    const ht_result *result = writer->result;
    ht_rectangle results = writer->results;
    if (!ht_read_bias(result, writer->bias, writer->filter, writer->filters))
        memset(writer->bias, 0, (size_t)writer->filters * sizeof *writer->bias);
    if (!ht_has_plain_epilogue(result))
        return (ht_line_outlet){
            {(char *)writer->sums, HT_F32, 4 * results.columns, 4, writer->bias, -INFINITY},
            4 * results.lines * results.columns};
    ht_matrix place;
    ht_place_rows(&place, &result->out, results.line * writer->width + results.column, 1,
                  writer->filter, writer->filters);
    return (ht_line_outlet){{place.data, place.dtype, writer->width * place.row_stride,
                             place.row_stride, writer->bias,
                             result->activation == HT_RELU ? 0 : -INFINITY},
                            place.column_stride};
}

/* Each filter is a row of the epilogue. */
static void finish_pixels(const ht_line_writer *writer, float *sums, int64_t first, int64_t pixels)
{
    ht_sums filters = {.column = writer->filter, .columns = writer->filters};
    ht_epilogue epilogue;
    for (int64_t done = 0; done < pixels; done += epilogue.out.columns) {
        ht_place_epilogue(&epilogue, writer->result, &filters, first + done, pixels - done);
        epilogue.out = ht_transposed(&epilogue.out);
        if (epilogue.add.data)
            epilogue.add = ht_transposed(&epilogue.add);
        HT_KERNELS(ht_epilogue_kernels, writer->result)
            ->finish(&epilogue, sums + done, writer->results.lines * writer->results.columns);
    }
}

void ht_close_line_outlet(const ht_line_writer *writer)
{
    if (ht_has_plain_epilogue(writer->result))
        return;
    ht_rectangle results = writer->results;
    int64_t together = results.columns == writer->width ? results.lines : 1;
    for (int64_t line = 0; line < results.lines; line += together)
        finish_pixels(writer, writer->sums + line * results.columns,
                      (results.line + line) * writer->width + results.column,
                      together * results.columns);
}
