/* The first half of a walk: it orders and joins the operands' axes. */
#include "ops/walk.h"

enum {
    SHORTEST_REPEAT = 32 /* of a column's value; shorter rows are better folded */
};

/* Largest stride first. */
static void sort_axes(ht_walk_axis *axes, int count, const int64_t *strides)
{
    for (int i = 1; i < count; i++)
        for (int at = i;
             at > 0 && ht_abs(strides[axes[at - 1].source]) < ht_abs(strides[axes[at].source]);
             at--) {
            ht_walk_axis moved = axes[at];
            axes[at] = axes[at - 1];
            axes[at - 1] = moved;
        }
}

void ht_start_walk(ht_walk *walk, ht_call *call, const ht_tensor *result, ht_walk_kind kind,
                   const ht_rounding *rounding)
{
    walk->call = call;
    walk->result = result;
    walk->rounding = rounding;
    walk->kind = kind;
    walk->buffered = walk->any_chunk = false;
    walk->most_elements = walk->task_columns = 0;
    walk->most_rows = kind == HT_BY_ROW ? HT_TILE_ROWS : INT64_MAX;
    walk->unit_rows = walk->unit_columns = 1;
    walk->shared_bytes = walk->worker_bytes = 0;
    walk->most_workers = call->threads;

    int rank = 0;
    for (int axis = 0; axis < result->rank; axis++)
        if (result->shape[axis] != 1 || (kind == HT_BY_ROW && axis == result->rank - 1))
            walk->axes[rank++] = (ht_walk_axis){.source = axis, .length = result->shape[axis]};
    if (rank == 0)
        walk->axes[rank++] = (ht_walk_axis){.source = HT_NO_AXIS, .length = 1};
    walk->rank = rank;
    for (int64_t step = 1; rank-- > 0; step *= walk->axes[rank].length)
        walk->axes[rank].position_step = step;

    /* Noise runs along the last axis, so stochastic rounding keeps the order. */
    if (!ht_is_stochastic(walk))
        sort_axes(walk->axes, walk->rank - (kind == HT_BY_ROW), result->strides);
    ht_add_operand(walk, result);
}

static bool scales_run_on(const ht_scales *scales, int outer, int inner, int64_t inner_length)
{
    if (!scales->data || scales->strides[inner] == 0)
        return !scales->data || scales->strides[outer] == 0;
    int64_t block = scales->block[inner];
    return scales->block[outer] == 1 && scales->origin[inner] == 0 && inner_length % block == 0 &&
           scales->strides[outer] == inner_length / block * scales->strides[inner];
}

static void add_operand(ht_walk *walk, const ht_tensor *operand, bool dense, bool staged)
{
    walk->buffered |= staged;
    for (int i = 0; i + 1 < walk->rank; i++) {
        ht_walk_axis *outer = &walk->axes[i], *inner = outer + 1;
        int64_t stride = operand->strides[outer->source];
        bool runs_on = !(walk->kind == HT_BY_ROW && i + 2 == walk->rank) &&
                       stride == inner->length * operand->strides[inner->source] &&
                       scales_run_on(&operand->scales, outer->source, inner->source, inner->length);
        outer->apart |= !runs_on;
        outer->pitched |= !runs_on && !staged && stride != 0;
        outer->transposed |=
            !dense && stride == 1 && operand->strides[ht_column_axis(walk)->source] != 0;
    }
}

void ht_add_operand(ht_walk *walk, const ht_tensor *operand)
{
    bool has_columns = operand->rank == walk->result->rank;
    bool dense = !has_columns || ht_runs_along_tiles(walk, operand);
    add_operand(walk, operand, dense, has_columns && (!dense || operand->scales.data));
}

void ht_add_codes(ht_walk *walk, const ht_tensor *operand)
{
    bool dense = ht_runs_along_tiles(walk, operand);
    if (operand->scales.data)
        walk->kind = HT_BY_BLOCK;
    add_operand(walk, operand, dense, !dense);
}

bool ht_is_column(const ht_walk *walk, const ht_tensor *operand)
{
    const ht_walk_axis *across = ht_column_axis(walk);
    return across->length >= SHORTEST_REPEAT && operand->strides[across->source] == 0 &&
           !operand->scales.data;
}

void ht_add_column(ht_walk *walk, const ht_tensor *operand)
{
    walk->kind = HT_BY_BLOCK;
    add_operand(walk, operand, true, false);
}

/* The rows of a tile are those that a transposed operand is dense along, else a long axis. */
static void choose_row_axis(ht_walk *walk)
{
    int last = walk->rank - 2, best = last;
    for (int i = last - 1; i >= 0; i--) {
        const ht_walk_axis *axis = &walk->axes[i], *chosen = &walk->axes[best];
        bool too_few = chosen->length * ht_column_axis(walk)->length < HT_FOLDED_COLUMNS;
        if (axis->transposed != chosen->transposed ? axis->transposed
                                                   : too_few && axis->length > 4 * chosen->length)
            best = i;
    }
    ht_walk_axis rows = walk->axes[best];
    for (int i = best; i < last; i++)
        walk->axes[i] = walk->axes[i + 1];
    rows.pitched |= best != last; /* it was judged against another axis */
    walk->axes[last] = rows;
}

void ht_join_axes(ht_walk *walk)
{
    int kept = 0;
    for (int i = 0; i < walk->rank; i++) {
        if (i + 1 < walk->rank && !walk->axes[i].apart)
            walk->axes[i + 1].length *= walk->axes[i].length;
        else
            walk->axes[kept++] = walk->axes[i];
    }
    if (kept == 1) {
        walk->axes[kept++] = walk->axes[0];
        walk->axes[0] = (ht_walk_axis){.source = HT_NO_AXIS, .length = 1};
    }
    walk->rank = kept;
    if (kept > 2)
        choose_row_axis(walk);
}
