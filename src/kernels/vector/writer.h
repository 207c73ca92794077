/* Writes spans to the rows of a destination. */
#ifndef HT_KERNELS_VECTOR_WRITER_H
#define HT_KERNELS_VECTOR_WRITER_H

#include "kernels/rows.h"
#include "kernels/vector/encode.h"

typedef struct {
    encoder type;
    char *row;
    uint64_t position;
} writer;

/* `dtype` is that of `to`, apart so that it can be a constant. */
INLINE writer make_typed_writer(const ht_destination *to, ht_dtype dtype)
{
    return (writer){.type = make_encoder(dtype, &to->encoding)};
}

INLINE writer make_writer(const ht_destination *to)
{
    return make_typed_writer(to, to->at.dtype);
}

INLINE void seek_row(writer *out, const ht_destination *to, int64_t row)
{
    out->row = ht_row(&to->at, row);
    out->position = ht_encoding_at(to->encoding, row, 0).position;
}

INLINE void write_span(writer *out, int64_t column, f32v *values, span extent)
{
    encode_span(out->row, column, values, out->position, &out->type, extent);
}

#endif
