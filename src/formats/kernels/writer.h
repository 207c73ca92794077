/* Writes spans to the rows of a destination. */
#pragma once

#include "formats/kernels/encode.h"
#include "formats/rows.h"

typedef struct {
    encoder type;
    ht_destination to; /* a copy, which the compiler knows that stores leave alone */
    char *row;
    uint64_t position;
} writer;

INLINE writer make_writer(const ht_destination *to)
{
    return (writer){.type = make_encoder(to->at.dtype, &to->encoding), .to = *to};
}

/* Whether `to` is rounded to nearest, or stochastically, with no more ado. */
INLINE bool is_rounded(const ht_destination *to, bool stochastically)
{
    return to->encoding.stochastic == stochastically && to->encoding.saturate != HT_SATURATE_ON;
}

/* For constants: the kind of `to`, and how it is_rounded. HT_NO_TYPE leaves both open. */
INLINE writer make_writer_as(ht_dtype kind, bool stochastic, const ht_destination *to)
{
    if (kind == HT_NO_TYPE)
        return make_writer(to);
    ht_encoding encoding = to->encoding;
    encoding.stochastic = stochastic;
    writer out = {.type = make_encoder(kind == ANY_FP8 ? to->at.dtype : kind, &encoding),
                  .to = *to};
    out.type.kind = kind;
    out.type.clamps_infinity = false;
    return out;
}

/* The type of `to` if it is wide, is also that of `from`, and is rounded to nearest. */
INLINE ht_dtype plain_type(const ht_destination *to, const ht_rows *from)
{
    bool alike = to->at.dtype == from->dtype && !ht_is_fp8(from->dtype);
    return alike && is_rounded(to, false) ? from->dtype : HT_NO_TYPE;
}

INLINE void seek_row(writer *out, int64_t row)
{
    out->row = ht_row(&out->to.at, row);
    out->position = out->to.encoding.position + (uint64_t)row * out->to.encoding.row_pitch;
}

INLINE void write_span(writer *out, int64_t column, f32v *values, span extent)
{
    encode_span(out->row, column, values, out->position, &out->type, extent);
}
