#include "matmul/kernels/epilogue.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/encode.h"
#include "vector/activation.h"

enum {
    SIDE = 64 /* of the squares that go through the matrix reader and writer */
};

typedef struct {
    const float *sums, *bias;
    const char *add;
    char *to;
    uint64_t position;
    ht_activation activation;
    bool for_f32;
    decoder add_type;
    encoder type;
} finisher;

INLINE void finish_span(void *state, int64_t column, span extent)
{
    finisher *row = state;
    f32v values[SPAN_VECTORS], more[SPAN_VECTORS];
    load_floats(values, row->sums + column, extent);
    if (row->bias) {
        load_floats(more, row->bias + column, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] += more[i];
    }
    if (row->add) {
        decode_span(more, row->add, column, &row->add_type, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] += more[i];
    }
    activate_span(values, row->activation, row->for_f32, extent);
    UNROLLED_FOR (i, SPAN_VECTORS - extent.vectors)
        values[extent.vectors + i] = values[i];
    encode_span(row->to, column, values, row->position, &row->type, extent);
}

static void finish_as(const ht_epilogue *e, const float *sums, int64_t pitch, int64_t first,
                      int64_t rows, bool for_f32)
{
    finisher row = {.bias = e->bias,
                    .activation = e->activation,
                    .for_f32 = for_f32,
                    .add_type = make_decoder(e->add.data ? e->add.dtype : HT_F32),
                    .type = make_encoder(e->out.dtype, &e->encoding)};
    for (int64_t i = 0; i < rows; i++) {
        row.sums = sums + i * pitch;
        row.add = e->add.data ? e->add.data + (first + i) * e->add.row_stride : NULL;
        row.to = e->out.data + (first + i) * e->out.row_stride;
        row.position = ht_encoding_at(e->encoding, first + i, 0).position;
        for_each_span(finish_span, &row, e->out.columns);
    }
}

static void finish_any(const ht_epilogue *e, const float *sums, int64_t pitch, int64_t first,
                       int64_t rows)
{
    finish_as(e, sums, pitch, first, rows, e->out.dtype == HT_F32);
}

/* Some rows of a plain epilogue. */
typedef struct {
    const ht_epilogue *epilogue;
    const float *sums;
    int64_t pitch, first, rows;
} plain_rows;

INLINE void finish_down(const plain_rows *p, int64_t column, span extent, ht_dtype dtype, bool bare)
{
    const ht_epilogue *e = p->epilogue;
    int64_t stride = e->out.row_stride, add_stride = !bare && e->add.data ? e->add.row_stride : 0;
    finisher row = {.sums = p->sums,
                    .bias = bare ? NULL : e->bias,
                    .add = !bare && e->add.data ? e->add.data + p->first * add_stride : NULL,
                    .to = e->out.data + p->first * stride,
                    .activation = !bare && e->activation == HT_RELU ? HT_RELU : HT_NO_ACTIVATION,
                    .add_type = make_decoder(dtype),
                    .type = make_encoder(dtype, &(ht_encoding){0})};
    for (int64_t left = p->rows;;) {
        finish_span(&row, column, extent);
        if (--left == 0)
            break;
        row.sums += p->pitch;
        row.to += stride;
        row.add = row.add ? row.add + add_stride : NULL;
    }
}

INLINE void finish_across(const plain_rows *p, ht_dtype dtype, bool bare)
{
    int64_t column = 0, columns = p->epilogue->out.columns;
    for (; column + SPAN_ELEMENTS <= columns; column += SPAN_ELEMENTS)
        finish_down(p, column, FULL_SPAN, dtype, bare);
    if (column + SPAN_ELEMENTS / 2 <= columns) {
        finish_down(p, column, (span){SPAN_VECTORS / 2, LANES}, dtype, bare);
        column += SPAN_ELEMENTS / 2;
    }
    for (; column < columns; column += LANES)
        finish_down(p, column, VECTOR_SPAN(ht_min(columns - column, LANES)), dtype, bare);
}

/* A shallow product costs little more than its epilogue, so the usual ones have constant types. */
INLINE void finish_plain(const ht_epilogue *e, const float *sums, int64_t pitch, int64_t first,
                         int64_t rows, ht_dtype dtype)
{
    plain_rows p = {e, sums, pitch, first, rows};
    if (!e->bias && !e->add.data && e->activation == HT_NO_ACTIVATION)
        finish_across(&p, dtype, true);
    else
        finish_across(&p, dtype, false);
}

static void finish_f32(const ht_epilogue *e, const float *sums, int64_t pitch, int64_t first,
                       int64_t rows)
{
    finish_plain(e, sums, pitch, first, rows, HT_F32);
}

static void finish_f16(const ht_epilogue *e, const float *sums, int64_t pitch, int64_t first,
                       int64_t rows)
{
    finish_plain(e, sums, pitch, first, rows, HT_F16);
}

static void finish_bf16(const ht_epilogue *e, const float *sums, int64_t pitch, int64_t first,
                        int64_t rows)
{
    finish_plain(e, sums, pitch, first, rows, HT_BF16);
}

static ht_row_finisher *choose_finisher(const ht_epilogue *e)
{
    ht_dtype dtype = e->out.dtype;
    if (!ht_is_plain_epilogue(e))
        return finish_any;
    if (dtype == HT_F32)
        return finish_f32;
    return dtype == HT_F16 ? finish_f16 : finish_bf16;
}

static void finish_square(ht_epilogue *e, float *sums, int64_t pitch)
{
    const ht_matrix_kernels *matrix = &HT_HERE(ht_matrix_kernels);
    float addends[SIDE * SIDE];
    if (e->add.data) {
        matrix->read(addends, SIDE, &e->add);
        e->add = ht_f32_matrix(addends, e->out.rows, e->out.columns, SIDE);
    }
    ht_epilogue in_place = *e;
    in_place.out = ht_f32_matrix(sums, e->out.rows, e->out.columns, pitch);
    in_place.encoding = (ht_encoding){0};
    if (e->activation != HT_NO_ACTIVATION && e->activation != HT_RELU)
        finish_as(&in_place, sums, pitch, 0, e->out.rows, e->out.dtype == HT_F32);
    else if (e->add.data || e->bias || e->activation == HT_RELU)
        finish_f32(&in_place, sums, pitch, 0, e->out.rows);
    matrix->write(&e->out, sums, pitch, &e->encoding);
}

static void finish(const ht_epilogue *e, float *sums, int64_t pitch)
{
    if (ht_is_dense_epilogue(e)) {
        choose_finisher(e)(e, sums, pitch, 0, e->out.rows);
        return;
    }
    for (int64_t column = 0; column < e->out.columns; column += SIDE)
        for (int64_t row = 0; row < e->out.rows; row += SIDE) {
            int64_t rows = ht_min(e->out.rows - row, SIDE);
            int64_t columns = ht_min(e->out.columns - column, SIDE);
            ht_epilogue part = *e;
            part.out = ht_submatrix(&e->out, row, rows, column, columns);
            if (e->add.data)
                part.add = ht_submatrix(&e->add, row, rows, column, columns);
            part.bias = e->bias ? e->bias + column : NULL;
            part.encoding = ht_encoding_at(e->encoding, row, column);
            finish_square(&part, sums + row * pitch + column, pitch);
        }
}

const ht_epilogue_kernels HT_HERE(ht_epilogue_kernels) = {.finish = finish,
                                                          .finisher = choose_finisher};
