/* Elementwise operations: casts, quantizing, scaled add, norms, rope and optimizers. Their tensors
 * may have any rank and strides, but their kernels know only dense rows. The iterator stands
 * between. It sorts the axes by the result's strides, joins those that run on into each other in
 * every operand, and cuts the last two into tiles:
 *
 *     for each index of the outer axes             these two loops are the threads' tasks
 *         for each tile of rows x columns
 *             read each operand as dense rows      tile.h
 *             decode, compute in f32, encode       kernels/
 *             move the result into place, unless it was written there
 *
 * An operand with dense rows and no scales is used where it lies. Any other is "staged": copied,
 * transposed or scaled into a buffer in the worker's scratch. Rows too short to fill a kernel's
 * vectors are "folded": the kernel sees several of them as one.
 *
 * An operation checks its arguments, and then does this (cast.c is the shortest example):
 *
 *     ht_iterator iterator;
 *     ht_start_iterator(&iterator, call, out, HT_BY_ELEMENT, &rounding);
 *     ht_add_operand(&iterator, x);                every other tensor that tiles will ask for
 *     ht_join_axes(&iterator);
 *     HT_TRY(ht_reserve_iterator(&iterator, ...));
 *     ht_run_iterator(&iterator, task, &job);
 *
 * Stochastic rounding draws an element's noise from its row-major position in the result. So no cut
 * changes a bit, and the axes then keep their order. */
#pragma once

#include "core/call.h"
#include "formats/operand.h"

typedef enum ht_iterator_kind {
    HT_BY_ELEMENT, /* axes are joined and reordered freely, and short rows are folded together */
    HT_BY_BLOCK,   /* the same without folding, so that a tile's rows are those of its scales */
    HT_BY_ROW,     /* a task has whole rows of the last axis, and steps through them in chunks */
} ht_iterator_kind;

enum {
    HT_TILE_ROWS = 256, /* with HT_BY_ROW: the most in a tile, unless the operation allows more */
    HT_CHUNK = 4096,    /* with HT_BY_ROW: the columns that a task works on at a time */
    HT_FOLDED_COLUMNS = 512 /* about the length that short rows are folded to */
};

typedef struct ht_iterator_axis {
    int source; /* the innermost of the tensors' axes that it joins, or HT_NO_AXIS */
    int64_t length;
    int64_t position_step; /* in the random stream */
    bool apart;            /* some operand does not run on from it into the next axis */
    bool pitched;          /* and that one is neither staged nor repeated along it */
    bool transposed;       /* a staged operand is dense along it */
} ht_iterator_axis;

typedef struct ht_iterator {
    ht_call *call;
    const ht_tensor *result;
    const ht_rounding *rounding;
    ht_iterator_kind kind;
    int rank; /* at least 2 once joined: the last two axes are the tiles' */
    ht_iterator_axis axes[HT_MAX_RANK];
    bool buffered; /* whether tiles need buffers; an operation may set it for its own */

    /* Where tiles would be small and need no buffers, their rows' axis can be left to the kernel,
     * which runs along all of it from each row of a tile. An operation allows that before joining.
     */
    bool may_nest;
    ht_iterator_axis nested; /* of length 1 if there is none */

    /* An operation may change these before it reserves. */
    int64_t most_elements; /* in a tile, unless one unit is more; 0 leaves it open */
    int64_t most_rows;
    bool any_chunk; /* with HT_BY_ROW: chunks may be narrower, and then have `tile_columns` */
    int64_t unit_rows, unit_columns; /* tiles are cut at multiples of these */
    size_t shared_bytes, worker_bytes;
    int most_workers;

    /* The plan, which ht_reserve_iterator makes. */
    int64_t tile_rows, tile_columns, fold, row_tiles, column_tiles, tasks;
    int64_t buffer_pitch, buffer_floats;
    ht_encoding encoding;
} ht_iterator;

typedef struct ht_tile {
    const ht_iterator *iterator;
    int64_t index[HT_MAX_RANK]; /* of its first element, along the tensors' axes */
    int64_t rows, columns;
    int64_t fold;  /* kernels see this many rows as one */
    void *scratch; /* the iterator's `worker_bytes` */
    float *first_buffer, *next_buffer;
} ht_tile;

/* `rounding` may be NULL. */
void ht_start_iterator(ht_iterator *iterator, ht_call *call, const ht_tensor *result,
                       ht_iterator_kind kind, const ht_rounding *rounding);
/* The operand has the result's shape; or, with HT_BY_ROW, that shape without its last axis. */
void ht_add_operand(ht_iterator *iterator, const ht_tensor *operand);
/* The same for one whose scales the operation applies itself. They stop folding. */
void ht_add_codes(ht_iterator *iterator, const ht_tensor *operand);
/* The same for one that repeats a value along each row, and is to be read where it lies. It stops
 * folding. */
void ht_add_column(ht_iterator *iterator, const ht_tensor *operand);
/* Whether an operand suits ht_add_column: it repeats so, along rows too long to fold. */
bool ht_is_column(const ht_iterator *iterator, const ht_tensor *operand);
void ht_join_axes(ht_iterator *iterator);
/* Plans the tiles and takes threads and scratch. Nothing fails after it, so it also advances the
 * random stream. `buffers` is the most that a tile holds at once if all its operands are staged,
 * and `nanoseconds` is the cost of an element. */
ht_status ht_reserve_iterator(ht_iterator *iterator, int buffers, double nanoseconds);

typedef void ht_tile_task(const void *job, ht_tile *tile);
void ht_run_iterator(const ht_iterator *iterator, ht_tile_task *task, const void *job);

static inline bool ht_is_stochastic(const ht_iterator *iterator)
{
    return iterator->rounding && iterator->rounding->stochastic;
}

static inline const ht_iterator_axis *ht_row_axis(const ht_iterator *iterator)
{
    return &iterator->axes[iterator->rank - 2];
}

static inline const ht_iterator_axis *ht_column_axis(const ht_iterator *iterator)
{
    return &iterator->axes[iterator->rank - 1];
}

/* In bytes, along the nested axis. */
static inline int64_t ht_nested_pitch(const ht_iterator *iterator, const ht_tensor *tensor)
{
    int axis = iterator->nested.source;
    return axis == HT_NO_AXIS ? 0 : tensor->strides[axis] * ht_element_bytes(tensor->dtype);
}

/* In bytes, for a buffer that holds codes. An odd count of lines spreads rows over the cache. */
static inline int64_t ht_buffer_pitch(const ht_iterator *iterator, ht_dtype dtype)
{
    int64_t bytes = iterator->tile_columns * ht_element_bytes(dtype);
    if (iterator->fold > 1 || (iterator->kind != HT_BY_ROW && bytes <= HT_CACHE_LINE))
        return bytes;
    return (ht_ceil_div(bytes, HT_CACHE_LINE) | 1) * HT_CACHE_LINE;
}

/* Whether a tile's part of `tensor` has its rows' elements side by side. */
static inline bool ht_runs_along_tiles(const ht_iterator *iterator, const ht_tensor *tensor)
{
    const ht_iterator_axis *across = ht_column_axis(iterator);
    return across->length <= 1 || tensor->strides[across->source] == 1;
}
