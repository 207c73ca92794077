#include "sequences.h"

#include "support.h"

int64_t random_page_size(void)
{
    return PICK(1, 3, 16, 16, 64, 1000);
}

static bool all_equal(array a, array b)
{
    return distance(a.at, b.at, a.count) == 0;
}

batch_plan random_plan(array queries, array keys)
{
    batch_plan plan = {.queries = queries, .keys = keys, .shares = true};
    plan.q_layout =
        all_equal(queries, filled(queries.shape, queries.at[0])) ? PICK(PADDED, PACKED) : PACKED;
    plan.k_layout = PICK(PADDED, PACKED, PAGED, PAGED);
    plan.page = random_page_size();
    plan.key_heads = PICK(1, 2);
    plan.group = PICK(1, 2, 3, 4);
    plan.depth = PICK(32, 40, 64, 64, 128, random_size(100));
    plan.width = one_in(4) ? random_size(100) : plan.depth;
    plan.q_type = PICK(HT_F32, HT_F16, HT_BF16, HT_BF16);
    plan.out_type = one_in(4) ? random_type() : plan.q_type;
    plan.k = random_cache_format();
    if (plan.k.kind == NO_SCALES && one_in(2))
        plan.k.type = plan.q_type;
    plan.v = one_in(4) ? random_cache_format() : plan.k;
    return plan;
}

batch_plan in_pairs(batch_plan plan)
{
    plan.q_type = plan.out_type = HT_BF16;
    plan.dense_channels = true;
    cache_format *formats[] = {&plan.k, &plan.v};
    for (int i = 0; i < 2; i++)
        if (type_bytes(formats[i]->type) > 1)
            *formats[i] = (cache_format){.type = HT_BF16};
    plan.depth = paired_size(plan.depth, plan.k.type);
    plan.width = paired_size(plan.width, plan.v.type);
    return plan;
}

batch_plan all_in_bf16(batch_plan plan)
{
    plan.k.type = plan.v.type = HT_BF16;
    return in_pairs(plan);
}

batch_call new_batch_call(batch_plan plan)
{
    batch_call b = {.call = new_attention_call(), .latent = plan.latent};
    b.queries = place_tokens(plan.q_layout, plan.queries, 0, 0);
    b.keys =
        place_tokens(plan.k_layout, plan.keys, plan.page, SPARE_ROOM | (plan.shares ? SHARED : 0));
    b.k = b.v = new_cache("k", plan.k, token_shape(&b.keys, plan.key_heads, plan.depth));
    fill_cache(&b.k, &b.keys);
    if (!plan.latent) {
        b.v = new_cache("v", plan.v, token_shape(&b.keys, plan.key_heads, plan.width));
        fill_cache(&b.v, &b.keys);
    }

    attention_call *call = b.call;
    call->k = as_passed(&b.keys, cache_tensor(&b.k));
    call->v = as_passed(&b.keys, cache_tensor(&b.v));
    if (plan.latent)
        call->v = ht_slice(call->v, -1, 0, plan.width);
    extents rows = token_shape(&b.queries, plan.key_heads * plan.group, 0);
    rows.rank--;
    array q = normal_array(joined(rows, SHAPE(plan.depth)), PICK_REAL(1, 2));
    call->q = as_passed(
        &b.queries, (plan.dense_channels ? dense_rows_input : strided_input)("q", plan.q_type, q));
    call->out =
        as_passed(&b.queries, random_result("out", plan.out_type, joined(rows, SHAPE(plan.width))));
    call->lse = as_passed(&b.queries, random_result("lse", HT_F32, rows));

    ht_attention_options *options = &call->options;
    options->lse = &call->lse;
    options->report = case_memory(sizeof *options->report);
    options->q_starts = list_if(&b.queries, PACKED);
    options->kv_starts = list_if(&b.keys, PACKED);
    options->pages = list_if(&b.keys, PAGED);
    options->kv_lengths = b.keys.kv_lengths;
    return b;
}

void choose_batch_options(const batch_call *b)
{
    attention_call *call = b->call;
    const placement *keys = &b->keys;
    call->options.math = random_math();
    if (one_in(4))
        call->options.lse = NULL;
    extents scores = shape_of(&call->out);
    scores.n[scores.rank - 1] = keys->rows;
    if (keys->layout == PAGED)
        scores.n[scores.rank - 1] = PICK(keys->longest, keys->rows * last_of(keys->list.shape));
    if (count_of(scores) > 0)
        choose_scoring(call, scores);
    choose_window(call, keys->longest + 1);
    choose_offset(call, keys->lengths.shape, b->queries.longest, keys->longest,
                  !all_equal(b->queries.lengths, keys->lengths));
}

/* An axis that broadcasts is left as it is. */
static ht_tensor narrowed(ht_tensor tensor, int after, int64_t first, int64_t count)
{
    int axis = tensor.rank - 1 - after;
    return axis < 0 || tensor.shape[axis] == 1 ? tensor
                                               : ht_slice(tensor, axis, first, first + count);
}

ht_tensor rows_of(const batch_call *b, int64_t sequence, ht_tensor tensor, int after)
{
    if (tensor.rank == after + 3)
        tensor = ht_select(tensor, 0, sequence % tensor.shape[0]);
    return narrowed(tensor, after, slot_of(&b->queries, sequence, 0).row,
                    length_of(&b->queries, sequence));
}

attention_call *sequence_call(const batch_call *b, int64_t sequence)
{
    const attention_call *whole = b->call;
    attention_call *call = new_attention_call();
    note("\n  sequence %" PRId64, sequence);
    call->q = rows_of(b, sequence, whole->q, 1);
    call->out = rows_of(b, sequence, whole->out, 1);
    call->lse = rows_of(b, sequence, whole->lse, 0);
    call->k = gather_sequence(&b->k, &b->keys, sequence);
    call->v = b->latent ? ht_slice(call->k, -1, 0, last_of(shape_of(&whole->v)))
                        : gather_sequence(&b->v, &b->keys, sequence);

    ht_attention_options *options = &call->options;
    *options = whole->options;
    options->q_starts = options->kv_starts = options->pages = options->kv_lengths = NULL;
    options->lse = options->lse ? &call->lse : NULL;
    if (options->q_offsets)
        options->q_offset =
            (int64_t)values_or(options->q_offsets, b->keys.lengths.shape, 0).at[sequence];
    options->q_offsets = NULL;
    if (options->mask) {
        int64_t first = b->keys.layout == PACKED ? slot_of(&b->keys, sequence, 0).row : 0;
        use_mask(call, narrowed(rows_of(b, sequence, *options->mask, 1), 0, first,
                                length_of(&b->keys, sequence)));
    }
    return call;
}

void check_batch(const batch_call *b)
{
    run_attention(b->call);
    for (int64_t i = 0; i < b->queries.lengths.count; i++)
        if (length_of(&b->queries, i) > 0)
            assert_attended(sequence_call(b, i));
}
