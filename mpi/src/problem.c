#include "attention.h"
#include "tensors.h"

#include <inttypes.h>
#include <string.h>

/* Keeps sums of offsets, positions and windows within 64 bits. */
#define MAX_OFFSET (INT64_C(1) << 60)

static bool check_tensors(const problem *p)
{
    const ht_attention_options *options = &p->options;
    const struct {
        const char *name;
        const ht_tensor *tensor;
    } inputs[] = {{"q", p->q},
                  {"k", p->k},
                  {"v", p->v},
                  {"mask", options->mask},
                  {"kv_lengths", options->kv_lengths}};
    enum {
        REQUIRED = 3
    };
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++)
        if ((i < REQUIRED || inputs[i].tensor) &&
            !ht_mpi_check_tensor(p->group, inputs[i].name, inputs[i].tensor))
            return false;
    if (!ht_mpi_check_result(p->group, "out", p->out) ||
        (options->lse && !ht_mpi_check_result(p->group, "lse", options->lse)))
        return false;
    if (options->lse && ht_mpi_ranges_meet(p->out, options->lse))
        return REFUSE(p->group, "lse overlaps out, or lies between its elements");
    return true;
}

static bool check_length(const problem *p, const char *name, int64_t length, const char *what,
                         const char *other, int64_t wanted)
{
    return length == wanted || REFUSE(p->group, "%s has %" PRId64 " %s but %s has %" PRId64, name,
                                      length, what, other, wanted);
}

/* The rehearsal has no rows, so it cannot check them, and would misquote a result's shape. */
static bool check_lengths(const problem *p)
{
    const ht_tensor *mask = p->options.mask, *lse = p->options.lse;
    int64_t rows = length_of(p->q, TOKEN_AXIS), heads = length_of(p->q, HEAD_AXIS);
    return check_length(p, "out", length_of(p->out, TOKEN_AXIS), "rows", "q", rows) &&
           check_length(p, "out", length_of(p->out, HEAD_AXIS), "heads", "q", heads) &&
           check_length(p, "out", length_of(p->out, CHANNEL_AXIS), "channels", "v",
                        length_of(p->v, CHANNEL_AXIS)) &&
           (!lse || (check_length(p, "lse", length_of(lse, -1), "rows", "q", rows) &&
                     check_length(p, "lse", length_of(lse, -2), "heads", "q", heads))) &&
           (!mask || length_of(mask, TOKEN_AXIS) == 1 ||
            check_length(p, "mask", length_of(mask, TOKEN_AXIS), "rows", "q", rows));
}

static ht_tensor with_length(ht_tensor tensor, int axis, int64_t length)
{
    if (tensor.rank + axis >= 0)
        tensor.shape[tensor.rank + axis] = length;
    return tensor;
}

static ht_tensor zeros_like(ht_tensor tensor)
{
    static int64_t zero;
    tensor.data = &zero;
    memset(tensor.strides, 0, sizeof tensor.strides);
    return tensor;
}

/* Has halftile check all that does not depend on the whole sequence, on a job with no queries. */
static bool rehearse(const problem *p)
{
    ht_attention_options options = p->options;
    ht_tensor out = with_length(*p->out, TOKEN_AXIS, 0), q = with_length(*p->q, TOKEN_AXIS, 0);
    ht_tensor lse, mask, lengths;
    if (options.lse) {
        lse = with_length(*options.lse, -1, 0);
        options.lse = &lse;
    }
    if (options.mask) {
        mask = with_length(with_length(zeros_like(*options.mask), TOKEN_AXIS, 1), -1, 1);
        options.mask = &mask;
    }
    if (options.kv_lengths) {
        lengths = zeros_like(*options.kv_lengths);
        options.kv_lengths = &lengths;
    }
    if (options.q_offset == HT_OFFSET_UNSET && !options.q_offsets)
        options.q_offset = 0;
    options.report = NULL;
    return ht_mpi_passed(p->group, ht_attention(p->group->context, &out, &q, p->k, p->v, &options));
}

static bool check(problem *p, const ht_attention_options *options)
{
    if (options && options->size != sizeof *options)
        return REFUSE(p->group, "options must start from ht_attention_defaults()");
    p->options = options ? *options : ht_attention_defaults();
    if (p->options.q_starts || p->options.kv_starts || p->options.pages)
        return REFUSE(p->group, "q_starts, kv_starts and pages are not supported across ranks");
    return check_tensors(p) && check_lengths(p) && rehearse(p);
}

/* One value for each batch entry; 0 where there is no tensor. */
static void read_integers(const problem *p, int64_t *values, const ht_tensor *tensor)
{
    for (int64_t entry = 0; entry < p->batch; entry++) {
        values[entry] = 0;
        if (!tensor)
            continue;
        int64_t at = 0, rest = entry;
        for (int axis = -1; axis >= -batch_axes(p); axis--) {
            int64_t length = p->out->shape[batch_axes(p) + axis];
            if (length_of(tensor, axis) > 1)
                at += rest % length * tensor->strides[tensor->rank + axis];
            rest /= length;
        }
        int32_t narrow = 0;
        if (tensor->dtype == HT_I64) {
            memcpy(&values[entry], (const char *)tensor->data + at * 8, sizeof *values);
        } else {
            memcpy(&narrow, (const char *)tensor->data + at * 4, sizeof narrow);
            values[entry] = narrow;
        }
    }
}

static bool read_positions(problem *p)
{
    p->batch = 1;
    for (int axis = 0; axis < batch_axes(p); axis++)
        p->batch *= p->out->shape[axis];
    p->offsets = ht_mpi_reserve(p->group, FOR_POSITIONS, 4 * p->batch, sizeof(int64_t));
    if (!p->offsets)
        return false;
    p->lengths = p->offsets + p->batch;
    p->block_offsets = p->lengths + p->batch;
    p->block_lengths = p->block_offsets + p->batch;
    read_integers(p, p->offsets, p->options.q_offsets);
    read_integers(p, p->lengths, p->options.kv_lengths);
    return true;
}

static void state_integers(const problem *p, const char *name, const int64_t *values, bool given)
{
    uint64_t digest = given ? ht_mpi_digest(values, (size_t)p->batch * sizeof *values) : 0;
    ht_mpi_state(p->group, name, DIGEST, (int64_t)digest);
}

static void state_terms(const problem *p)
{
    ht_mpi_group *group = p->group;
    const ht_attention_options *options = &p->options;
    bool replicated = group->operation == REPLICATED_ATTENTION;
    group->own.queries = length_of(p->q, TOKEN_AXIS);
    group->own.keys = length_of(p->k, TOKEN_AXIS);
    int token_axis = p->out->rank + TOKEN_AXIS;
    ht_mpi_state_shape(group, "out", p->out, replicated ? -1 : token_axis);
    ht_mpi_state_shape(group, "k", p->k, token_axis);
    ht_mpi_state(group, "the type of out", TYPE, p->out->dtype);
    ht_mpi_state(group, "the type of q", TYPE, p->q->dtype);
    ht_mpi_state(group, "the type of k", TYPE, p->k->dtype);
    ht_mpi_state(group, "the type of v", TYPE, p->v->dtype);
    ht_mpi_state_rounding(group, options->rounding);
    ht_mpi_state(group, "math", NUMBER, options->math);
    ht_mpi_state_real(group, "scale", options->scale);
    ht_mpi_state_real(group, "softcap", options->softcap);
    ht_mpi_state(group, "whether there is a mask", NUMBER, options->mask != NULL);
    ht_mpi_state(group, "causal", NUMBER, options->causal);
    ht_mpi_state(group, "window_before", NUMBER, options->window_before);
    ht_mpi_state(group, "window_after", NUMBER, options->window_after);
    ht_mpi_state(group, "q_offset", NUMBER, options->q_offset);
    state_integers(p, "q_offsets", p->offsets, options->q_offsets != NULL);
    state_integers(p, "kv_lengths", p->lengths, options->kv_lengths != NULL);
    ht_mpi_state_values(group, "sinks", options->sinks);
    ht_mpi_state_values(group, "q", replicated ? p->q : NULL);
}

static bool check_sequence(const problem *p)
{
    const ht_attention_options *options = &p->options;
    int64_t queries = p->queries.total, keys = p->keys.total;
    int64_t columns = options->mask ? length_of(options->mask, -1) : 1;
    if (columns != 1 && columns != keys)
        return REFUSE(p->group, "mask has %" PRId64 " columns but the ranks hold %" PRId64 " keys",
                      columns, keys);
    bool positional = options->causal || options->window_before != HT_UNBOUNDED ||
                      options->window_after != HT_UNBOUNDED;
    if (positional && options->q_offset == HT_OFFSET_UNSET && !options->q_offsets &&
        (queries != keys || options->kv_lengths))
        return REFUSE(p->group,
                      "with %" PRId64 " queries and %" PRId64 " keys in all%s, q_offset must say "
                      "where the queries stand: 0 for the first key, or HT_OFFSET_END for the last",
                      queries, keys, options->kv_lengths ? ", and kv_lengths" : "");
    return true;
}

static bool settle_positions(problem *p)
{
    const ht_attention_options *options = &p->options;
    p->least_offset = MAX_OFFSET;
    p->greatest_offset = -MAX_OFFSET;
    for (int64_t entry = 0; entry < p->batch; entry++) {
        int64_t *length = &p->lengths[entry], *offset = &p->offsets[entry];
        if (!options->kv_lengths)
            *length = p->keys.total;
        if (*length < 0 || *length > p->keys.total)
            return REFUSE(p->group,
                          "kv_lengths has %" PRId64 " but the ranks hold %" PRId64 " keys", *length,
                          p->keys.total);
        if (options->q_offset == HT_OFFSET_END)
            *offset = *length - p->queries.total;
        else if (options->q_offset != HT_OFFSET_UNSET)
            *offset = options->q_offset;
        if (*offset < -MAX_OFFSET || *offset > MAX_OFFSET)
            return REFUSE(p->group, "the query offset %" PRId64 " is beyond 2^60", *offset);
        p->least_offset = smaller(p->least_offset, *offset);
        p->greatest_offset = larger(p->greatest_offset, *offset);
    }
    return true;
}

ht_status ht_mpi_pose(problem *p, const ht_attention_options *options)
{
    ht_mpi_group *group = p->group;
    bool sound = check(p, options) && read_positions(p);
    if (sound)
        state_terms(p);
    ht_status status = ht_mpi_agree_on_terms(group);
    if (status != HT_OK || !sound)
        return status;

    int64_t rows = group->own.queries;
    placement everywhere = {.shard.spans = {{0, rows}}, .total = rows, .longest = rows};
    p->queries = group->operation == RING_ATTENTION ? ht_mpi_place_queries(group) : everywhere;
    p->keys = ht_mpi_place_keys(group);
    p->transfers[0] = p->transfers[1] = MPI_REQUEST_NULL;
    if (check_sequence(p))
        settle_positions(p);
    return HT_OK;
}
