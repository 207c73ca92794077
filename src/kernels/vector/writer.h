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

/* The type of `to` if it is also that of `from` and is rounded in the default way. */
INLINE ht_dtype plain_type(const ht_destination *to, const ht_rows *from)
{
    bool plain = !to->encoding.stochastic && to->encoding.saturate != HT_SATURATE_ON;
    return plain && to->at.dtype == from->dtype ? from->dtype : HT_NO_TYPE;
}

/* For a constant from plain_type. */
INLINE writer make_plain_writer(const ht_destination *to, ht_dtype plain)
{
    return plain == HT_NO_TYPE ? make_writer(to)
                               : (writer){.type = make_encoder(plain, &(ht_encoding){0})};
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
