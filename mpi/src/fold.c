#include "attention.h"
#include "tensors.h"

/* MPI moves a message only while it is being called, so the ring does a block in a few slices of
 * heads and calls it in between. Heads share no work, which makes such a cut free. */
#define MAX_HEAD_SLICES 8
/* Long shards of queries go in tiles, so that a part stays small beside the total. Each tile packs
 * the block's keys anew, which is cheap only if tiles are long. */
#define TILE_ROWS 1024
/* A window this wide reaches every key from every legal offset. */
#define WIDEST_WINDOW (INT64_C(1) << 62)

/* Queries, by their rows on this rank, against keys, by their places in the whole sequence. */
typedef struct tile {
    ht_mpi_span rows, keys;
    const ht_tensor *k, *v;
} tile;

/* An axis that is missing, or broadcasts, stays as it is. */
static ht_tensor narrow(ht_tensor tensor, int axis, ht_mpi_span span)
{
    if (length_of(&tensor, axis) == 1)
        return tensor;
    return ht_slice(tensor, axis, span.first, span.first + span.count);
}

static ht_tensor narrow_queries(ht_tensor tensor, ht_mpi_span heads, ht_mpi_span rows)
{
    return narrow(narrow(tensor, HEAD_AXIS, heads), TOKEN_AXIS, rows);
}

static int64_t head_slices(const problem *p)
{
    bool in_ring = p->group->operation == RING_ATTENTION && p->group->ranks > 1;
    return in_ring ? smaller(length_of(p->k, HEAD_AXIS), MAX_HEAD_SLICES) : 1;
}

static int64_t heads_per_key_head(const problem *p)
{
    return length_of(p->out, HEAD_AXIS) / length_of(p->k, HEAD_AXIS);
}

/* The caller's options, but for those about the final result or the whole sequence. */
static ht_attention_options options_for_part(const problem *p, const ht_tensor *lse)
{
    ht_attention_options options = p->options;
    options.rounding = ht_attention_defaults().rounding;
    options.q_offset = HT_OFFSET_UNSET;
    options.mask = options.q_offsets = options.kv_lengths = options.sinks = NULL;
    options.report = NULL;
    options.lse = lse;
    /* The part is f32, but it is the final type that says how fine the arithmetic must be. */
    if (options.math == HT_MATH_DEFAULT && p->out->dtype != HT_F32)
        options.math = HT_MATH_FAST;
    return options;
}

void ht_mpi_start_total(problem *p, bool with_sinks)
{
    if (p->group->failure.status != HT_OK || row_count(p) == 0)
        return;
    int64_t widest = even_part(length_of(p->k, HEAD_AXIS), head_slices(p), 0).count;
    int64_t rows =
        p->batch * widest * heads_per_key_head(p) * smaller(length_of(p->q, TOKEN_AXIS), TILE_ROWS);
    size_t row_bytes = (size_t)(length_of(p->out, CHANNEL_AXIS) + 1) * sizeof(float);
    p->part = ht_mpi_reserve(p->group, FOR_PART, rows, row_bytes);

    ht_tensor k = ht_slice(*p->k, TOKEN_AXIS, 0, 0), v = ht_slice(*p->v, TOKEN_AXIS, 0, 0);
    ht_attention_options options = options_for_part(p, &p->total.lse);
    options.q_offset = 0;
    options.sinks = with_sinks ? p->options.sinks : NULL;
    ht_mpi_passed(p->group, ht_attention(p->group->context, &p->total.out, p->q, &k, &v, &options));
}

static void fold_heads(problem *p, const tile *t, ht_mpi_span key_heads)
{
    int64_t shared = heads_per_key_head(p);
    ht_mpi_span heads = {key_heads.first * shared, key_heads.count * shared};
    ht_tensor q = narrow_queries(*p->q, heads, t->rows);
    ht_tensor k = narrow(*t->k, HEAD_AXIS, key_heads), v = narrow(*t->v, HEAD_AXIS, key_heads);
    ht_tensor outs[2] = {narrow_queries(p->total.out, heads, t->rows)};
    ht_tensor lses[2] = {narrow(narrow(p->total.lse, -2, heads), -1, t->rows)};
    outs[1] = ht_view(p->part, HT_F32, outs[0].rank, outs[0].shape);
    lses[1] = ht_view(p->part + ht_mpi_count(&outs[1]), HT_F32, lses[0].rank, lses[0].shape);

    ht_attention_report report = {0};
    ht_attention_options options = options_for_part(p, &lses[1]);
    ht_tensor offsets = ht_view(p->block_offsets, HT_I64, batch_axes(p), p->out->shape);
    ht_tensor lengths = ht_view(p->block_lengths, HT_I64, batch_axes(p), p->out->shape);
    ht_tensor mask;
    options.q_offsets = &offsets;
    options.kv_lengths = p->options.kv_lengths ? &lengths : NULL;
    options.report = &report;
    if (p->options.mask) {
        mask = narrow(narrow_queries(*p->options.mask, heads, t->rows), -1, t->keys);
        options.mask = &mask;
    }

    ht_context *context = p->group->context;
    if (ht_mpi_passed(p->group, ht_attention(context, &outs[1], &q, &k, &v, &options)))
        ht_mpi_passed(p->group, ht_merge_attention(context, outs, lses, outs, lses, 2, NULL));
    p->report.int16_products += report.int16_products;
    p->report.f32_products += report.f32_products;
    p->report.bf16_products += report.bf16_products;
}

/* Those of `queries` that may see any of `keys`. */
static ht_mpi_span in_sight(const problem *p, ht_mpi_span queries, ht_mpi_span keys)
{
    int64_t before = smaller(p->options.window_before, WIDEST_WINDOW);
    int64_t after = p->options.causal ? 0 : smaller(p->options.window_after, WIDEST_WINDOW);
    int64_t first = larger(queries.first, keys.first - after - p->greatest_offset);
    int64_t end =
        smaller(queries.first + queries.count, keys.first + keys.count + before - p->least_offset);
    return (ht_mpi_span){first, end > first ? end - first : 0};
}

static void fold_tile(problem *p, const tile *t, int64_t first_query)
{
    for (int64_t entry = 0; entry < p->batch; entry++) {
        p->block_offsets[entry] = p->offsets[entry] + first_query - t->keys.first;
        p->block_lengths[entry] =
            smaller(larger(p->lengths[entry] - t->keys.first, 0), t->keys.count);
    }
    int64_t slices = head_slices(p);
    for (int64_t slice = 0; slice < slices && p->group->failure.status == HT_OK; slice++) {
        int arrived = 0;
        MPI_Testall(2, p->transfers, &arrived, MPI_STATUSES_IGNORE);
        fold_heads(p, t, even_part(length_of(p->k, HEAD_AXIS), slices, slice));
    }
}

void ht_mpi_fold(problem *p, const ht_tensor *k, const ht_tensor *v, int64_t position)
{
    ht_mpi_span keys = {position, length_of(k, TOKEN_AXIS)};
    if (p->group->failure.status != HT_OK || row_count(p) == 0 || keys.count == 0)
        return;
    int64_t row = 0;
    for (int half = 0; half < 2; half++) {
        ht_mpi_span queries = p->queries.shard.spans[half], seeing = in_sight(p, queries, keys);
        for (int64_t done = 0; done < seeing.count; done += TILE_ROWS) {
            int64_t first = seeing.first + done, count = smaller(seeing.count - done, TILE_ROWS);
            fold_tile(p, &(tile){{row + first - queries.first, count}, keys, k, v}, first);
        }
        row += queries.count;
    }
}

ht_status ht_mpi_finish(problem *p)
{
    ht_mpi_group *group = p->group;
    ht_stream *shared = p->options.rounding.stochastic, own = {0};
    uint64_t per_query =
        (uint64_t)(p->batch * length_of(p->out, HEAD_AXIS) * length_of(p->out, CHANNEL_AXIS));
    ht_cast_options options = ht_cast_defaults();
    options.rounding.saturate = p->options.rounding.saturate;
    if (shared) {
        own = (ht_stream){shared->seed, shared->offset + per_query * (uint64_t)p->queries.earlier};
        options.rounding.stochastic = &own;
    }
    ht_mpi_passed(group, ht_cast(group->context, p->out, &p->total.out, &options));
    ht_status status = ht_mpi_agree(group);
    if (status != HT_OK)
        return status;

    if (p->options.lse)
        ht_mpi_copy(p->options.lse, &p->total.lse);
    if (p->options.report)
        *p->options.report = p->report;
    if (shared)
        __atomic_fetch_add(&shared->offset, per_query * (uint64_t)p->queries.total,
                           __ATOMIC_RELAXED);
    return HT_OK;
}
