#include "matmul/kernels/epilogue.h"

#include "matmul/kernels/finish.h"

enum {
    SIDE = 64 /* of the squares that go through the matrix reader and writer */
};

/* Some rows and columns of a dense epilogue, and their sums. */
typedef struct {
    const ht_epilogue *epilogue;
    const float *sums;
    int64_t pitch;
    ht_range rows, columns;
} part;

/* With `is_plain`, the types are constants, and there are no gates or places. */
typedef struct {
    bool is_plain, for_f32;
    decoder add_type;
    encoder type;
} finisher;

INLINE void finish_down(const part *p, finisher *f, int64_t column, span extent)
{
    const ht_epilogue *e = p->epilogue;
    int64_t first = p->rows.first, pitch = p->pitch, stride = e->out.row_stride;
    int64_t add_stride = e->add.data ? e->add.row_stride : 0;
    const float *sums = p->sums + (column - p->columns.first);
    char *to = e->out.data + column * ht_element_bytes(f->type.kind);
    const char *add = e->add.data ? e->add.data + column * f->add_type.bytes : NULL;
    const float *gates = !f->is_plain && e->gates ? e->gates + column : NULL;
    const int64_t *places = f->is_plain ? NULL : e->places;
    uint64_t position = ht_encoding_at(e->encoding, 0, column).position,
             step = e->encoding.row_pitch;
    epilogue_steps steps = {ht_terms_from(e->terms, column), .add_type = &f->add_type,
                            e->activation, f->for_f32};
    if (f->is_plain)
        steps.activation = e->activation == HT_RELU ? HT_RELU : HT_NO_ACTIVATION;
    for (int64_t i = 0, rows = ht_length(p->rows); i < rows; i++) {
        int64_t row = places ? places[first + i] : first + i;
        f32v values[1][SPAN_VECTORS];
        load_floats(values[0], sums + i * pitch, extent);
        steps.add = add ? add + row * add_stride : NULL;
        steps.gates = gates ? gates + (first + i) * e->gates_pitch : NULL;
        apply_steps((sum_rows){values, 1, extent}, steps);
        round_row(to + row * stride, values[0], position + (uint64_t)row * step, &f->type, extent);
    }
}

INLINE void finish_across(const part *p, finisher *f)
{
    int64_t column = p->columns.first, end = p->columns.end;
    for (; column + SPAN_ELEMENTS <= end; column += SPAN_ELEMENTS)
        finish_down(p, f, column, FULL_SPAN);
    if (f->is_plain && column + SPAN_ELEMENTS / 2 <= end) {
        finish_down(p, f, column, (span){SPAN_VECTORS / 2, LANES});
        column += SPAN_ELEMENTS / 2;
    }
    for (; column < end; column += LANES)
        finish_down(p, f, column, VECTOR_SPAN(ht_min(end - column, LANES)));
}

/* A shallow product costs little more than its epilogue, so the usual ones have constant types. */
INLINE void finish_plain(ht_dtype dtype, const part *p)
{
    finish_across(
        p, &(finisher){true, false, make_decoder(dtype), make_encoder(dtype, &(ht_encoding){0})});
}

APART void finish_any(const part *p, bool for_f32)
{
    const ht_epilogue *e = p->epilogue;
    finish_across(p, &(finisher){false, for_f32, make_decoder(e->add.data ? e->add.dtype : HT_F32),
                                 make_encoder(e->out.dtype, &e->encoding)});
}

/* `for_f32` asks for activations that are accurate enough for an f32 result. */
static void finish_dense(const part *p, bool for_f32)
{
    const ht_epilogue *e = p->epilogue;
    if (!ht_is_plain_finish(e->out.dtype, &e->encoding, e->activation) ||
        (e->add.data && e->add.dtype != e->out.dtype) || e->gates || e->places) {
        finish_any(p, for_f32);
        return;
    }
    WITH_WIDE_TYPE(e->out.dtype, finish_plain, p)
}

static void finish_part(const ht_epilogue *e, const float *sums, int64_t pitch, ht_range rows,
                        ht_range columns)
{
    finish_dense(&(part){e, sums, pitch, rows, columns}, e->out.dtype == HT_F32);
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
    if (e->add.data || e->terms.scale || e->terms.bias || e->gates ||
        e->activation != HT_NO_ACTIVATION)
        finish_dense(&(part){&in_place, sums, pitch, {0, e->out.rows}, {0, e->out.columns}},
                     e->out.dtype == HT_F32);
    matrix->write(&e->out, sums, pitch, &e->encoding);
}

static void finish(const ht_epilogue *e, float *sums, int64_t pitch)
{
    if (ht_is_dense_epilogue(e)) {
        finish_part(e, sums, pitch, (ht_range){0, e->out.rows}, (ht_range){0, e->out.columns});
        return;
    }
    for (int64_t column = 0; column < e->out.columns; column += SIDE)
        for (int64_t row = 0; row < e->out.rows; row += SIDE) {
            int64_t rows = ht_min(e->out.rows - row, SIDE);
            int64_t columns = ht_min(e->out.columns - column, SIDE);
            ht_epilogue square = *e;
            square.out = ht_submatrix(&e->out, row, rows, column, columns);
            if (e->add.data)
                square.add = ht_submatrix(&e->add, row, rows, column, columns);
            square.terms = ht_terms_from(e->terms, column);
            square.gates = e->gates ? e->gates + row * e->gates_pitch + column : NULL;
            square.encoding = ht_encoding_at(e->encoding, row, column);
            finish_square(&square, sums + row * pitch + column, pitch);
        }
}

const ht_epilogue_kernels HT_HERE(ht_epilogue_kernels) = {.finish = finish,
                                                          .finish_part = finish_part};
