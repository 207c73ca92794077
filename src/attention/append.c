/* ht_append_kv: puts new keys and values in their places in a cache, quantized if it has scales. */
#include "attention/batch.h"
#include "core/overlap.h"
#include "elementwise/quantize.h"
#include "formats/operand.h"

#include <halftile/attention.h>

enum {
    MOST_ROWS = 16 /* that pass through a worker's scratch at a time */
};

ht_append_options ht_append_defaults(void)
{
    return (ht_append_options){.size = sizeof(ht_append_options)};
}

/* The keys, or the values. Both tensors have the batch's axes. */
typedef struct {
    const char *const *names; /* of the cache, the tokens and the cache's scales */
    ht_tensor cache, tokens;
    ht_quantizer quantizer;
    ht_encoding encoding;
} append_part;

/* A task: tokens of one sequence that lie side by side in the cache. */
typedef struct {
    int64_t sequence, token, count;
    int64_t page, row; /* without pages, the row counts from the sequence's first */
} token_run;

typedef struct {
    const ht_call *call;
    ht_quantize_options quantizing;
    ht_batch batch;
    int part_count;
    append_part parts[2];
    token_run *runs;
} append_job;

/* Whether each scale covers channels of just one head of one token. */
static bool tokens_own_scales(const ht_tensor *cache)
{
    for (int axis = 0; axis < cache->rank - 1; axis++)
        if (ht_scales_along(cache, axis) != cache->shape[axis])
            return false;
    return true;
}

static ht_status check_part(ht_call *call, const append_job *job, append_part *part,
                            const ht_tensor *k)
{
    const char *operation = call->operation, *cache_name = part->names[0], *name = part->names[1];
    const ht_tensor *cache = &part->cache, given = part->tokens;
    int rank = cache->rank;
    int64_t shape[HT_MAX_RANK];
    memcpy(shape, k->shape, sizeof shape);
    shape[rank - 3] = cache->shape[rank - 3];
    shape[rank - 1] = cache->shape[rank - 1];
    bool fits = ht_broadcast(&part->tokens, &given, rank, shape);
    for (int axis = 0; axis < 3; axis++)
        fits &= ht_length_of(&given, axis) == shape[rank - 1 - axis];
    int unseen = 0; /* axes that only the batch's checks added */
    while (rank - unseen > given.rank && shape[unseen] == 1)
        unseen++;
    if (!fits)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has shape %s, but %s needs %s", name,
                       ht_shape_text(given.rank, given.shape).text, cache_name,
                       ht_shape_text(rank - unseen, shape + unseen).text);
    if (shape[rank - 1] > HT_MAX_HEAD_SIZE)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has head size %" PRId64 ", but the limit is %d",
                       name, shape[rank - 1], HT_MAX_HEAD_SIZE);
    if (!cache->scales.data || ht_element_count(cache) == 0)
        return ht_check_no_self_overlap(operation, cache_name, cache);
    if (!job->quantizing.given_scales && !tokens_own_scales(cache))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s shares scales between tokens or heads, so they cannot be chosen: give "
                       "each row its own, or use the given scales",
                       cache_name);
    return ht_check_quantizing(call, cache, &part->tokens, part->names, &job->quantizing);
}

/* Of a cache, or of its scales. */
static ht_status check_apart(const char *operation, const append_job *job, int which,
                             const ht_tensor *written)
{
    const char *name = job->parts[which].names[0];
    for (int i = 0; i < job->part_count; i++) {
        const append_part *other = &job->parts[i];
        HT_TRY(ht_check_apart(operation, name, written, other->names[1], &other->tokens));
        if (i != which)
            HT_TRY(ht_check_apart(operation, name, written, other->names[0], &other->cache));
    }
    return ht_check_apart_from_batch(operation, name, written, &job->batch);
}

static ht_status check(ht_call *call, append_job *job, const ht_tensor *const caches[2],
                       const ht_tensor *const tokens[2], ht_batch_options layout)
{
    static const char *const names[][3] = {{"k_cache", "k", "k_cache's scale"},
                                           {"v_cache", "v", "v_cache's scale"}};
    const char *operation = call->operation;
    if (!caches[1] != !tokens[1])
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is NULL, but v_cache and v go together",
                       caches[1] ? "v" : "v_cache");
    job->part_count = caches[1] ? 2 : 1;
    for (int i = 0; i < job->part_count; i++) {
        HT_TRY(ht_check_values_or_int8(operation, names[i][0], caches[i]));
        HT_TRY(ht_check_tensor(operation, names[i][1], tokens[i], HT_VALUE_TYPES));
        job->parts[i] = (append_part){names[i], *caches[i], .tokens = *tokens[i]};
    }
    ht_tensor k = *tokens[0];
    if (job->part_count == 1)
        job->parts[1].cache = *caches[0];
    HT_TRY(ht_check_batch(operation, &job->batch, layout, &k, &job->parts[0].cache,
                          &job->parts[1].cache, (const char *const[]){"k", "k_cache", "v_cache"}));
    for (int i = 0; i < job->part_count; i++) {
        const ht_tensor *cache = &job->parts[i].cache;
        HT_TRY(check_part(call, job, &job->parts[i], &k));
        HT_TRY(check_apart(operation, job, i, cache));
        if (cache->scales.data && !job->quantizing.given_scales) {
            ht_tensor scales = ht_scales_view(cache);
            HT_TRY(check_apart(operation, job, i, &scales));
        }
    }
    return HT_OK;
}

/* Counts the runs, and lists them if there is a list. */
static ht_status list_runs(const char *operation, const append_job *job, int64_t *count)
{
    *count = 0;
    for (int64_t number = 0; number < job->batch.sequences; number++) {
        ht_sequence sequence;
        ht_place_sequence(&sequence, &job->batch, number);
        if (sequence.queries > sequence.keys)
            return HT_FAIL(HT_BAD_VALUE, operation,
                           "sequence %" PRId64 " has %" PRId64
                           " new tokens but a length of %" PRId64 ", which must count them",
                           number, sequence.queries, sequence.keys);
        if (sequence.queries == 0)
            continue;
        ht_cache cache;
        ht_place_cache(&cache, &job->parts[0].cache, &job->batch, &sequence);
        ht_cache_cursor at = ht_seek_key(&cache, sequence.keys - sequence.queries);
        for (int64_t token = 0; token < sequence.queries; ++*count) {
            token_run run = {number, token, .page = ht_page_at(&cache, at), .row = at.row};
            run.count = ht_next_run(&cache, &at, ht_min(sequence.queries - token, MOST_ROWS)).rows;
            token += run.count;
            if (job->runs)
                job->runs[*count] = run;
        }
    }
    return HT_OK;
}

/* Of a hash table that the new tokens at most half fill. */
static int slot_bits(const append_job *job)
{
    const ht_tensor *k = &job->parts[0].tokens;
    uint64_t tokens = (uint64_t)(k->shape[0] * k->shape[2]);
    return 65 - __builtin_clzll(tokens | 1);
}

/* Puts each new token's run in the table, under the token's place. */
static ht_status refuse_collisions(const append_job *job, int64_t count, const token_run **slots)
{
    int bits = slot_bits(job);
    uint64_t last = (UINT64_C(1) << bits) - 1;
    memset(slots, 0, (last + 1) * sizeof(const token_run *));
    for (const token_run *run = job->runs; run < job->runs + count; run++)
        for (int64_t row = run->row; row < run->row + run->count; row++) {
            uint64_t place =
                (uint64_t)run->page * (uint64_t)job->parts[0].cache.shape[2] + (uint64_t)row;
            uint64_t slot = place * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
            for (const token_run *other; (other = slots[slot]); slot = (slot + 1) & last)
                if (other != run && other->page == run->page && row >= other->row &&
                    row < other->row + other->count)
                    return HT_FAIL(HT_BAD_VALUE, job->call->operation,
                                   "row %" PRId64 " of page %" PRId64
                                   " would get two new tokens, from "
                                   "sequence %" PRId64 " and from sequence %" PRId64,
                                   row, run->page, other->sequence, run->sequence);
            slots[slot] = run;
        }
    return HT_OK;
}

/* Writes `rows` rows along `axis`, which is that of the heads or that of the tokens. */
static void write_rows(const append_job *job, const append_part *part, const ht_sequence *at,
                       int axis, int64_t rows, float *scratch)
{
    const ht_call *call = job->call;
    int last = part->cache.rank - 1;
    ht_matrix from = ht_matrix_at(&part->tokens, at->query_index, axis, last);
    ht_matrix to = ht_matrix_at(&part->cache, at->key_index, axis, last);
    from.rows = to.rows = rows;
    HT_KERNELS(ht_matrix_kernels, call)->read(scratch, from.columns, &from);
    if (to.scales.data) {
        ht_destination floats = {
            .at = ht_f32_rows(scratch, to.columns), .rows = rows, .columns = to.columns};
        if (!job->quantizing.given_scales)
            ht_choose_scales(call, &to, &floats.at, scratch + rows * to.columns,
                             part->quantizer.rule);
        HT_KERNELS(ht_rescale_kernels, call)
            ->rescale(&floats, &floats.at, &to, part->quantizer.scaling);
    }
    ht_encoding encoding =
        ht_encoding_at(part->encoding, ht_row_number(&part->tokens, at->query_index), 0);
    if (axis == last - 2)
        encoding.row_pitch *= (uint64_t)part->tokens.shape[last - 1];
    HT_KERNELS(ht_matrix_kernels, call)->write(&to, scratch, to.columns, &encoding);
}

static void append_run(const void *argument, int64_t task, void *scratch)
{
    const append_job *job = argument;
    const token_run *run = &job->runs[task];
    int head_axis = job->batch.rank, token_axis = head_axis + 1;
    ht_sequence at;
    ht_place_sequence(&at, &job->batch, run->sequence);
    at.query_index[token_axis] += run->token;
    at.key_index[token_axis] += run->row;
    if (job->batch.given.pages)
        at.key_index[0] = run->page;
    for (const append_part *part = job->parts; part < job->parts + job->part_count; part++) {
        int64_t heads = ht_length_of(&part->cache, 0) > 0 ? part->cache.shape[head_axis] : 0;
        /* A lone token's heads go together. */
        for (int64_t head = 0; head < heads; head += run->count == 1 ? MOST_ROWS : 1) {
            at.query_index[head_axis] = at.key_index[head_axis] = head;
            if (run->count == 1)
                write_rows(job, part, &at, head_axis, ht_min(heads - head, MOST_ROWS), scratch);
            else
                write_rows(job, part, &at, token_axis, run->count, scratch);
        }
    }
}

static ht_status append(ht_call *call, const ht_tensor *const caches[2],
                        const ht_tensor *const tokens[2], const ht_append_options *given)
{
    const char *operation = call->operation;
    ht_append_options options = ht_append_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(ht_check_rounding(operation, &options.rounding));
    append_job job;
    job.call = call;
    job.quantizing =
        (ht_quantize_options){.rounding = options.rounding, .given_scales = options.given_scales};
    job.runs = NULL;
    HT_TRY(check(call, &job, caches, tokens,
                 (ht_batch_options){options.q_starts, options.kv_starts, options.pages,
                                    options.kv_lengths, .uses_last_keys = true}));
    int64_t count, elements = 0, widest = 0;
    for (const append_part *part = job.parts; part < job.parts + job.part_count; part++) {
        elements += ht_element_count(&part->tokens);
        widest = ht_max(widest, ht_length_of(&part->cache, 0));
    }
    if (elements == 0)
        return HT_OK;

    HT_TRY(list_runs(operation, &job, &count));
    size_t slots = options.pages ? (size_t)1 << slot_bits(&job) : 0;
    HT_TRY(ht_reserve(call, ht_workers_for(call, count, (double)elements * 0.2),
                      (size_t)count * sizeof *job.runs + slots * sizeof(const token_run *),
                      (size_t)(2 * MOST_ROWS * widest) * sizeof(float)));
    job.runs = call->shared_scratch;
    HT_TRY(list_runs(operation, &job, &count));
    if (options.pages)
        HT_TRY(refuse_collisions(&job, count, (const token_run **)(job.runs + count)));
    for (append_part *part = job.parts; part < job.parts + job.part_count; part++) {
        ht_tensor written = part->tokens;
        written.dtype = part->cache.dtype;
        part->encoding = ht_start_encoding(&options.rounding, &written);
        part->quantizer = ht_quantizer_for(written.dtype, &job.quantizing);
    }
    ht_parallel(call, count, append_run, &job);
    return HT_OK;
}

ht_status ht_append_kv(ht_context *context, const ht_tensor *k_cache, const ht_tensor *v_cache,
                       const ht_tensor *k, const ht_tensor *v, const ht_append_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    const ht_tensor *const caches[] = {k_cache, v_cache}, *const tokens[] = {k, v};
    return ht_end(&call, append(&call, caches, tokens, options));
}
