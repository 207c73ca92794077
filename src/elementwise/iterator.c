/* The first half of an iterator: it orders and joins the operands' axes. */
#include "elementwise/iterator.h"

enum {
    SHORTEST_REPEAT = 32, /* of a column's value; shorter rows are better folded */
    MOST_NESTED = 16384   /* elements; a tile with more repays what it takes to set up */
};

/* Largest stride first. */
static void sort_axes(ht_iterator_axis *axes, int count, const int64_t *strides)
{
    for (int i = 1; i < count; i++)
        for (int at = i;
             at > 0 && ht_abs(strides[axes[at - 1].source]) < ht_abs(strides[axes[at].source]);
             at--) {
            ht_iterator_axis moved = axes[at];
            axes[at] = axes[at - 1];
            axes[at - 1] = moved;
        }
}

void ht_start_iterator(ht_iterator *iterator, ht_call *call, const ht_tensor *result,
                       ht_iterator_kind kind, const ht_rounding *rounding)
{
    iterator->call = call;
    iterator->result = result;
    iterator->rounding = rounding;
    iterator->kind = kind;
    iterator->buffered = iterator->any_chunk = iterator->may_nest = false;
    iterator->nested = (ht_iterator_axis){.source = HT_NO_AXIS, .length = 1};
    iterator->most_elements = 0;
    iterator->most_rows = kind == HT_BY_ROW ? HT_TILE_ROWS : INT64_MAX;
    iterator->unit_rows = iterator->unit_columns = 1;
    iterator->shared_bytes = iterator->worker_bytes = 0;
    iterator->most_workers = call->threads;

    int rank = 0;
    for (int axis = 0; axis < result->rank; axis++)
        if (result->shape[axis] != 1 || (kind == HT_BY_ROW && axis == result->rank - 1))
            iterator->axes[rank++] =
                (ht_iterator_axis){.source = axis, .length = result->shape[axis]};
    if (rank == 0)
        iterator->axes[rank++] = (ht_iterator_axis){.source = HT_NO_AXIS, .length = 1};
    iterator->rank = rank;
    for (int64_t step = 1; rank-- > 0; step *= iterator->axes[rank].length)
        iterator->axes[rank].position_step = step;

    /* Noise runs along the last axis, so stochastic rounding keeps the order. */
    if (!ht_is_stochastic(iterator))
        sort_axes(iterator->axes, iterator->rank - (kind == HT_BY_ROW), result->strides);
    ht_add_operand(iterator, result);
}

static bool scales_run_on(const ht_scales *scales, int outer, int inner, int64_t inner_length)
{
    if (!scales->data || scales->strides[inner] == 0)
        return !scales->data || scales->strides[outer] == 0;
    int64_t block = scales->block[inner];
    return scales->block[outer] == 1 && scales->origin[inner] == 0 && inner_length % block == 0 &&
           scales->strides[outer] == inner_length / block * scales->strides[inner];
}

static void add_operand(ht_iterator *iterator, const ht_tensor *operand, bool dense, bool staged)
{
    iterator->buffered |= staged;
    for (int i = 0; i + 1 < iterator->rank; i++) {
        ht_iterator_axis *outer = &iterator->axes[i], *inner = outer + 1;
        int64_t stride = operand->strides[outer->source];
        bool runs_on = !(iterator->kind == HT_BY_ROW && i + 2 == iterator->rank) &&
                       stride == inner->length * operand->strides[inner->source] &&
                       scales_run_on(&operand->scales, outer->source, inner->source, inner->length);
        outer->apart |= !runs_on;
        outer->pitched |= !runs_on && !staged && stride != 0;
        outer->transposed |=
            !dense && stride == 1 && operand->strides[ht_column_axis(iterator)->source] != 0;
    }
}

void ht_add_operand(ht_iterator *iterator, const ht_tensor *operand)
{
    bool has_columns = operand->rank == iterator->result->rank;
    bool dense = !has_columns || ht_runs_along_tiles(iterator, operand);
    add_operand(iterator, operand, dense, has_columns && (!dense || operand->scales.data));
}

void ht_add_codes(ht_iterator *iterator, const ht_tensor *operand)
{
    bool dense = ht_runs_along_tiles(iterator, operand);
    if (operand->scales.data)
        iterator->kind = HT_BY_BLOCK;
    add_operand(iterator, operand, dense, !dense);
}

bool ht_is_column(const ht_iterator *iterator, const ht_tensor *operand)
{
    const ht_iterator_axis *across = ht_column_axis(iterator);
    return across->length >= SHORTEST_REPEAT && operand->strides[across->source] == 0 &&
           !operand->scales.data;
}

void ht_add_column(ht_iterator *iterator, const ht_tensor *operand)
{
    iterator->kind = HT_BY_BLOCK;
    add_operand(iterator, operand, true, false);
}

/* The rows of a tile are those that a transposed operand is dense along, else a long axis. */
static void choose_row_axis(ht_iterator *iterator)
{
    int last = iterator->rank - 2, best = last;
    for (int i = last - 1; i >= 0; i--) {
        const ht_iterator_axis *axis = &iterator->axes[i], *chosen = &iterator->axes[best];
        bool too_few = chosen->length * ht_column_axis(iterator)->length < HT_FOLDED_COLUMNS;
        if (axis->transposed != chosen->transposed ? axis->transposed
                                                   : too_few && axis->length > 4 * chosen->length)
            best = i;
    }
    ht_iterator_axis rows = iterator->axes[best];
    for (int i = best; i < last; i++)
        iterator->axes[i] = iterator->axes[i + 1];
    rows.pitched |= best != last; /* it was judged against another axis */
    iterator->axes[last] = rows;
}

static void nest_rows(ht_iterator *iterator)
{
    ht_iterator_axis *rows = &iterator->axes[iterator->rank - 2];
    if (iterator->buffered || rows->length * rows[1].length > MOST_NESTED)
        return;
    iterator->nested = *rows;
    *rows = rows[1];
    iterator->rank--;
}

void ht_join_axes(ht_iterator *iterator)
{
    int kept = 0;
    for (int i = 0; i < iterator->rank; i++) {
        if (i + 1 < iterator->rank && !iterator->axes[i].apart)
            iterator->axes[i + 1].length *= iterator->axes[i].length;
        else
            iterator->axes[kept++] = iterator->axes[i];
    }
    if (kept == 1) {
        iterator->axes[kept++] = iterator->axes[0];
        iterator->axes[0] = (ht_iterator_axis){.source = HT_NO_AXIS, .length = 1};
    }
    iterator->rank = kept;
    if (kept > 2 && iterator->may_nest)
        nest_rows(iterator);
    if (iterator->rank > 2)
        choose_row_axis(iterator);
}
