/* ht_rope. A task turns the pairs of its rows, a chunk at a time, and then casts the rest. */
#include "elementwise/kernels/rope.h"
#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "elementwise/tile.h"
#include "formats/kernels/cast.h"

#include <halftile/rope.h>

enum {
    CHUNK_PAIRS = HT_CHUNK / 2
};

ht_rope_options ht_rope_defaults(void)
{
    return (ht_rope_options){.size = sizeof(ht_rope_options)};
}

typedef struct {
    const ht_tensor *x;
    ht_tensor cos, sin; /* with x's other axes */
    int64_t pairs;
    bool interleaved, casts_rest;
    ht_rope_steps head_steps;
} rope_job;

static ht_status check_table(const char *operation, const char *name, ht_tensor *stretched,
                             const ht_tensor *table, const ht_tensor *out)
{
    HT_TRY(ht_check_tensor(operation, name, table, HT_VALUE_TYPES));
    HT_TRY(ht_check_has_rows(operation, name, table));
    if (2 * ht_length_of(table, 0) > ht_length_of(out, 0))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s has %" PRId64 " columns, one for each pair, but x has only %" PRId64
                       " channels",
                       name, ht_length_of(table, 0), ht_length_of(out, 0));
    int64_t shape[HT_MAX_RANK];
    memcpy(shape, out->shape, sizeof shape);
    shape[out->rank - 1] = ht_length_of(table, 0);
    HT_TRY(ht_check_broadcast(operation, name, stretched, table, HT_VALUE_TYPES, out->rank, shape));
    return ht_check_apart(operation, "out", out, name, table);
}

static ht_status check(const char *operation, const ht_tensor *out, const ht_tensor *cos,
                       const ht_tensor *sin, rope_job *job)
{
    HT_TRY(ht_check_tensor(operation, "x", job->x, HT_VALUE_TYPES));
    HT_TRY(ht_check_has_rows(operation, "x", job->x));
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, job->x->rank, job->x->shape));
    HT_TRY(ht_check_same_or_apart(operation, "out", out, "x", job->x));
    HT_TRY(check_table(operation, "cos", &job->cos, cos, out));
    HT_TRY(check_table(operation, "sin", &job->sin, sin, out));
    job->pairs = ht_length_of(cos, 0);
    if (ht_length_of(sin, 0) == job->pairs)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "cos has %" PRId64 " columns but sin has %" PRId64,
                   job->pairs, ht_length_of(sin, 0));
}

static void turn_chunk(const rope_job *job, ht_tile *tile, int64_t first, int64_t pairs)
{
    const ht_iterator *iterator = tile->iterator;
    int parts = job->interleaved ? 1 : 2;
    int64_t width = job->interleaved ? 2 * pairs : pairs;
    int64_t starts[] = {job->interleaved ? 2 * first : first, job->pairs + first};
    ht_rotation rotation;
    rotation.interleaved = job->interleaved;
    rotation.heads = iterator->nested.length;
    rotation.head_steps = job->head_steps;

    tile->next_buffer = tile->first_buffer;
    ht_seek_columns(tile, first, pairs);
    rotation.cos = ht_read_tile(tile, &job->cos);
    rotation.sin = ht_read_tile(tile, &job->sin);
    for (int i = 0; i < parts; i++) {
        ht_seek_columns(tile, starts[i], width);
        rotation.x[i] = ht_read_tile(tile, job->x);
        rotation.to[i] = ht_open_tile(tile, iterator->result, &iterator->encoding);
    }
    HT_KERNELS(ht_rope_kernels, iterator->call)->turn(&rotation);
    for (int i = 0; i < parts; i++) {
        ht_seek_columns(tile, starts[i], width);
        ht_finish_tile(tile, iterator->result, &iterator->encoding, &rotation.to[i]);
    }
}

static void cast_chunk(const rope_job *job, ht_tile *tile)
{
    const ht_iterator *iterator = tile->iterator;
    ht_rows x = ht_read_tile(tile, job->x);
    ht_destination to = ht_open_tile(tile, iterator->result, &iterator->encoding);
    const ht_cast_kernels *kernels = HT_KERNELS(ht_cast_kernels, iterator->call);
    if (iterator->nested.length == 1)
        kernels->cast(&to, &x);
    for (int64_t row = 0; iterator->nested.length > 1 && row < to.rows; row++) {
        ht_destination heads =
            ht_destination_part(&to, row, iterator->nested.length, 0, to.columns);
        heads.at.pitch = job->head_steps.out;
        heads.encoding.row_pitch = job->head_steps.position;
        kernels->cast(&heads, &(ht_rows){ht_row(&x, row), job->head_steps.x, x.dtype});
    }
    ht_finish_tile(tile, iterator->result, &iterator->encoding, &to);
}

static void rope_tile(const void *argument, ht_tile *tile)
{
    const rope_job *job = argument;
    for (int64_t first = 0; first < job->pairs; first += CHUNK_PAIRS)
        turn_chunk(job, tile, first, ht_min(job->pairs - first, CHUNK_PAIRS));
    for (int64_t column = 2 * job->pairs; job->casts_rest && ht_seek_chunk(tile, column);
         column += HT_CHUNK)
        cast_chunk(job, tile);
}

/* Whether a cast would leave every value as it is. The overlap has been checked. */
static bool is_own_cast(const ht_tensor *out, const ht_tensor *x, const ht_rounding *rounding)
{
    return out->data == x->data && out->dtype == x->dtype && !x->scales.data &&
           rounding->saturate != HT_SATURATE_ON;
}

static ht_status rope(ht_call *call, const ht_tensor *out, const ht_tensor *x, const ht_tensor *cos,
                      const ht_tensor *sin, const ht_rope_options *given)
{
    ht_rope_options options = ht_rope_defaults();
    HT_TRY(ht_read_options(call->operation, &options, given));
    HT_TRY(ht_check_rounding(call->operation, &options.rounding));
    rope_job job; /* clearing it would show in a call for one token */
    job.x = x;
    job.interleaved = options.interleaved;
    HT_TRY(check(call->operation, out, cos, sin, &job));
    if (ht_element_count(out) == 0)
        return HT_OK;

    ht_iterator iterator;
    ht_start_iterator(&iterator, call, out, HT_BY_ROW, &options.rounding);
    ht_add_operand(&iterator, x);
    ht_add_operand(&iterator, &job.cos);
    ht_add_operand(&iterator, &job.sin);
    iterator.may_nest = true;
    ht_join_axes(&iterator);
    job.head_steps =
        (ht_rope_steps){ht_nested_pitch(&iterator, out), ht_nested_pitch(&iterator, x),
                        ht_nested_pitch(&iterator, &job.cos), ht_nested_pitch(&iterator, &job.sin),
                        (uint64_t)iterator.nested.position_step};
    iterator.most_rows = INT64_MAX;
    job.casts_rest = 2 * job.pairs < ht_length_of(x, 0) && !is_own_cast(out, x, &options.rounding);
    if (job.casts_rest) /* while its rows are in cache */
        iterator.most_elements = HT_REREAD_BYTES / ht_element_bytes(x->dtype);
    HT_TRY(ht_reserve_iterator(&iterator, 6, 0.04));
    ht_run_iterator(&iterator, rope_tile, &job);
    return HT_OK;
}

ht_status ht_rope(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                  const ht_tensor *cos, const ht_tensor *sin, const ht_rope_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, rope(&call, out, x, cos, sin, options));
}
