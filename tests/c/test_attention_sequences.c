/* ht_attention on padded, packed and paged sequences. */
#include "support/sequences.h"
#include "support/support.h"

static batch_plan often_in_pairs(batch_plan plan)
{
    if (!one_in(3))
        return plan;
    return one_in(3) ? in_pairs(plan) : all_in_bf16(plan);
}

/* A server's step: prompts, drafts, single tokens, and sequences without queries or keys. */
static batch_plan mixed_step(int64_t most_keys)
{
    array queries = zeros(SHAPE(random_between(1, 6))), keys = zeros(queries.shape);
    bool alike = one_in(3);
    for (int64_t i = 0; i < keys.count; i++) {
        int64_t count = PICK(0, 1, 1, random_between(2, 6), random_between(20, 70));
        queries.at[i] = alike && i > 0 ? queries.at[0] : (double)(count + (alike && count == 0));
        keys.at[i] = one_in(8)
                         ? 0
                         : queries.at[i] * !one_in(6) +
                               (double)PICK(0, random_size(most_keys), random_size(most_keys));
    }
    return often_in_pairs(random_plan(queries, keys));
}

/* Long enough for split keys, beside a sequence that is not. */
static batch_plan long_step(void)
{
    double queries = (double)PICK(1, 1, 3, 40);
    batch_plan plan =
        random_plan(VECTOR(queries, PICK_REAL(1, queries), queries),
                    VECTOR((double)random_between(800, 1700), (double)random_size(100),
                           (double)random_between(1600, 3300)));
    plan.key_heads = queries > 3 ? 1 : plan.key_heads;
    plan.depth = plan.width = PICK(32, 40, 64);
    return often_in_pairs(plan);
}

static batch_plan any_step(void)
{
    return one_in(8) ? long_step() : mixed_step(300);
}

static batch_call with_options(batch_plan plan)
{
    batch_call b = new_batch_call(plan);
    choose_batch_options(&b);
    return b;
}

static void check_with_options(batch_plan plan)
{
    batch_call b = with_options(plan);
    check_batch(&b);
}

static void mixed_steps(void)
{
    batch_plan plan = mixed_step(200);
    if (one_in(3))
        plan.k.order = plan.v.order = ANY_STRIDES;
    check_with_options(plan);
}

static void long_steps(void)
{
    check_with_options(long_step());
}

static void every_mix_of_layouts(void)
{
    const int64_t pages[] = {0, 0, 1, 3, 16, 64, 1000};
    const int which = case_index % COUNT_OF(pages);
    double queries = (double)PICK(1, 4, 30);
    batch_plan plan = random_plan(filled(SHAPE(3), queries), integer_array(SHAPE(3), 100, 200));
    plan.q_layout = case_index / COUNT_OF(pages) % 2 ? PACKED : PADDED;
    plan.k_layout = which < PAGED ? which : PAGED;
    plan.page = pages[which];
    check_with_options(plan);
}

/* Without spare room they need no q_offset. */
static void causal_prompts(void)
{
    array lengths = integer_array(SHAPE(4), 0, PICK(10, 120));
    batch_plan plan = random_plan(lengths, lengths);
    plan.k_layout = PACKED;
    batch_call b = new_batch_call(plan);
    b.call->options.causal = true;
    b.call->options.q_offset = b.keys.kv_lengths ? 0 : HT_OFFSET_UNSET;
    check_batch(&b);
}

static void full_pages_need_no_lengths(void)
{
    int64_t page = PICK(1, 3, 16, 64), pages = random_between(1, 4);
    batch_plan plan = random_plan(filled(SHAPE(3), (double)PICK(1, 30)),
                                  filled(SHAPE(3), (double)(page * pages)));
    plan.k_layout = PAGED;
    plan.page = page;
    batch_call b = new_batch_call(plan);
    ht_tensor table = ht_slice(*b.call->options.pages, 1, 0, pages);
    b.call->options.pages = &table;
    b.call->options.kv_lengths = NULL;
    check_batch(&b);
}

static void every_route_on_every_layout(void)
{
    attention_route route = case_index % ATTENTION_ROUTES;
    int64_t most = route == DECODE || one_in(2) ? MOST_DECODE_QUERIES / 4 : 50;
    batch_plan plan = random_plan(integer_array(SHAPE(3), route == PREFILL_BF16 ? 2 : 1, most),
                                  integer_array(SHAPE(3), 0, PICK(40, 300, 1000)));
    if (route == PREFILL_INT16) {
        plan.out_type = PICK(HT_F16, HT_BF16);
        plan.width = PICK(32, 50, 64);
    }
    batch_call b = with_options(route == PREFILL_BF16 ? all_in_bf16(plan) : often_in_pairs(plan));
    if (route == PREFILL_BF16 || route == PREFILL_INT16)
        b.call->options.math = HT_MATH_DEFAULT;
    force_route(attention_routes[route]);
    check_batch(&b);
    const bool exists[ATTENTION_ROUTES] = {true, has_bf16_route(), has_int16_route(), true};
    assert_route(attention_routes[exists[route] ? route : PREFILL_F32]);
}

static void assert_bits_of_dense_calls(const batch_call *b)
{
    run_attention(b->call);
    for (int64_t i = 0; i < b->queries.lengths.count; i++) {
        if (length_of(&b->queries, i) == 0)
            continue;
        attention_call *alone = sequence_call(b, i);
        ht_tensor out = alone->out, lse = alone->lse;
        alone->out = dense_result(out.dtype, shape_of(&out));
        alone->lse = dense_result(HT_F32, shape_of(&lse));
        MUST(attend_on(target, alone));
        assert_same_bits(&out, &alone->out);
        if (alone->options.lse)
            assert_same_bits(&lse, &alone->lse);
    }
}

static void assert_layout_changes_no_bit(token_layout layout, const char *route)
{
    batch_plan plan = any_step();
    plan.k_layout = layout;
    /* The result's rounding hides less in f32. */
    plan.out_type = one_in(2) ? HT_F32 : plan.out_type;
    if (route == attention_routes[PREFILL_BF16])
        plan = all_in_bf16(plan);
    batch_call b = one_in(2) ? with_options(plan) : new_batch_call(plan);
    force_route(route);
    assert_bits_of_dense_calls(&b);
}

static void prefill_has_the_bits_of_dense_calls(void)
{
    assert_layout_changes_no_bit(PICK(PADDED, PACKED, PAGED, PAGED),
                                 attention_routes[random_between(PREFILL_BF16, PREFILL_F32)]);
}

static void decode_without_pages_has_the_bits_of_dense_calls(void)
{
    assert_layout_changes_no_bit(PICK(PADDED, PACKED, PACKED), one_in(2) ? NULL : "decode");
}

static void decode_on_pages_has_the_bits_of_dense_calls(void)
{
    assert_layout_changes_no_bit(PAGED, one_in(2) ? NULL : "decode");
}

static void the_same_bits_on_any_number_of_threads(void)
{
    assert_same_on_other_threads(with_options(one_in(3) ? long_step() : mixed_step(500)).call);
}

/* Decode on small pages, or on keys that lie among other heads', where a task takes several. */
static batch_plan heads_in_turns(void)
{
    int64_t key_heads = PICK(2, 3, 5, 8, 8, 35), sequences = PICK(1, 1, 2);
    int64_t most_keys = key_heads < 8 && one_in(2) ? 1700 : 2400 / key_heads;
    batch_plan plan = random_plan(filled(SHAPE(sequences), (double)PICK(1, 1, 2, 5)),
                                  integer_array(SHAPE(sequences), most_keys / 4, most_keys));
    plan.key_heads = key_heads;
    plan.k_layout = PICK(PADDED, PAGED);
    plan.page = PICK(1, 3, 16);
    plan.depth = plan.width = PICK(32, 40, 64);
    plan.shares = false;
    plan = one_in(2) ? in_pairs(plan) : plan;
    if (plan.k_layout == PADDED)
        plan.k.order = plan.v.order = TOKENS_FIRST;
    force_route("decode");
    return plan;
}

/* Each key head sees one run of keys: often its neighbour's, or all, or none. Some of the values
 * that it does not see are NaN. */
static void mask_by_head(const batch_call *b, int64_t key_heads, int64_t group)
{
    int64_t keys = b->keys.layout == PAGED ? b->keys.longest : b->keys.rows, first = 0, end = keys;
    array mask = filled(SHAPE(key_heads * group, 1, keys), -INFINITY);
    double deviation = PICK_REAL(0, 1);
    for (int64_t head = 0; head < key_heads; head++) {
        if (one_in(2)) {
            first = PICK(0, random_between(0, keys));
            end = PICK(first, keys, keys, random_between(first, keys));
        }
        for (int64_t row = head * group; row < (head + 1) * group; row++)
            for (int64_t key = first; key < end; key++)
                mask.at[row * keys + key] = deviation * random_normal();
        bool spoils = b->v.format.type != HT_I8 && one_in(3);
        for (int64_t key = 0; spoils && key < length_of(&b->keys, 0); key++)
            if (key < first || key >= end)
                set_channels(&b->v.codes, slot_of(&b->keys, 0, key), head, 0, 1, NAN);
    }
    use_mask(b->call, dense_input(HT_F32, mask));
}

static void heads_in_turns_change_no_bit(void)
{
    batch_plan plan = heads_in_turns();
    batch_call b = one_in(2) ? with_options(plan) : new_batch_call(plan);
    if (case_index % 2)
        mask_by_head(&b, plan.key_heads, plan.group);
    check_batch(&b);
    assert_route("decode");
    restore_memory();
    assert_bits_of_dense_calls(&b);
    for (int threads = 1; threads <= 7; threads++) {
        restore_memory();
        assert_same_on_threads(b.call, threads);
    }
}

static void the_report_is_the_sum_of_the_sequences(void)
{
    batch_call b = with_options(any_step());
    ht_attention_report *report = b.call->options.report, sum = {0};
    for (int64_t i = 0; i < b.queries.lengths.count; i++) {
        if (length_of(&b.queries, i) == 0)
            continue;
        run_attention_on_threads(sequence_call(&b, i), 1);
        sum.int16_products += report->int16_products;
        sum.f32_products += report->f32_products;
        sum.bf16_products += report->bf16_products;
    }
    run_attention_on_threads(b.call, 1);
    assert_int_equal(report->int16_products, sum.int16_products);
    assert_int_equal(report->f32_products, sum.f32_products);
    assert_int_equal(report->bf16_products, sum.bf16_products);
}

/* Under these two pairings of math and type, an f32 result has what the other is rounded from. */
static void stochastic_rounding_goes_by_position_in_out(void)
{
    batch_plan plan = any_step();
    bool strict = one_in(2);
    plan.out_type = strict ? PICK(HT_F16, HT_BF16, random_fp8_type()) : HT_F16;
    attention_call *call = with_options(plan).call;
    call->options.math = strict ? HT_MATH_STRICT : HT_MATH_FAST;
    attention_call wide = *call;
    wide.out = dense_result(HT_F32, shape_of(&call->out));
    MUST(attend_on(target, &wide));

    ht_stream stream = {random_bits(), 1000};
    call->options.rounding.stochastic = &stream;
    run_attention(call);
    array exact = values_of(&wide.out);
    assert_int_equal(stream.offset, 1000 + exact.count);
    assert_rounded(&call->out, exact, zeros(exact.shape), call->options.rounding);
}

/* Cuts the rows of a single entry into pages, and claims two more pages than those. */
static void cut_into_pages(ht_tensor *tensor, int64_t page)
{
    tensor->shape[0] = tensor->shape[2] / page + 3;
    tensor->shape[2] = page;
    tensor->strides[0] = tensor->strides[2] * page;
    tensor->scales.strides[0] = tensor->scales.strides[2] * page;
}

/* The last key lies against a guard page, as do its scales and the table's last entry. */
static void nothing_past_a_length_is_read(void)
{
    int64_t length = PICK(random_size(300), random_size(1200)), page = random_page_size();
    batch_plan plan = random_plan(VECTOR((double)PICK(1, 1, 3, 40)), VECTOR((double)length));
    plan.q_layout = plan.k_layout = PADDED;
    plan.key_heads = 1;
    batch_call b = new_batch_call(often_in_pairs(plan));
    attention_call *dense = sequence_call(&b, 0), *call = b.call;
    ht_tensor *caches[] = {&call->k, &call->v};
    const ht_tensor *copies[] = {&dense->k, &dense->v};
    for (int i = 0; i < 2; i++) {
        /* The copy's one head becomes the first two axes. */
        caches[i]->data = copies[i]->data;
        caches[i]->scales.data = copies[i]->scales.data;
        caches[i]->shape[2] = length;
        cut_into_pages(caches[i], page);
    }
    array numbers = zeros(SHAPE(1, (length + page - 1) / page + PICK(0, 2)));
    for (int64_t i = 0; i < numbers.count; i++)
        numbers.at[i] = (double)i;
    ht_tensor table = dense_input(PICK(HT_I32, HT_I64), numbers);
    table.shape[1] += 100;
    call->options.pages = &table;
    use_kv_lengths(call, dense_input(HT_I32, plan.keys));
    run_attention(call);
    assert_attended(dense);
}

/* Every entry of the table names the one page. */
static size_t scratch_for(int64_t queries, array lengths, int64_t table_width)
{
    attention_call *call =
        dense_attention_call(HT_F16, zeros(SHAPE(lengths.count, 4, queries, 32)),
                             zeros(SHAPE(1, 1, 16, 32)), filled(SHAPE(1, 1, 16, 32), 1));
    ht_tensor table = dense_input(HT_I32, zeros(SHAPE(lengths.count, 1)));
    table.shape[1] = table_width;
    table.strides[1] = 0;
    call->options.pages = &table;
    use_kv_lengths(call, dense_input(HT_I32, lengths));
    size_t bytes = attention_scratch(call);
    assert_close(&call->out, filled(shape_of(&call->out), 1), 0x1p-10);
    return bytes;
}

static void scratch_follows_the_lengths_and_not_the_table(void)
{
    const int64_t queries = case_index ? 24 : 1, wide = INT64_C(1) << 30;
    array lengths = filled(SHAPE(16), 20);
    assert_true(scratch_for(queries, lengths, wide) <= scratch_for(queries, lengths, 2) + 1024);
    lengths.at[3] = 16384;
    assert_true(scratch_for(queries, lengths, wide) <=
                scratch_for(queries, VECTOR(16384), 1024) + 1024);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(mixed_steps, 180),
        RANDOM(long_steps, 15),
        EACH(every_mix_of_layouts, 14),
        RANDOM(causal_prompts, 8),
        RANDOM(full_pages_need_no_lengths, 8),
        RANDOM(every_route_on_every_layout, 64),
        RANDOM(prefill_has_the_bits_of_dense_calls, 90),
        RANDOM(decode_without_pages_has_the_bits_of_dense_calls, 90),
        RANDOM(decode_on_pages_has_the_bits_of_dense_calls, 90),
        RANDOM(the_same_bits_on_any_number_of_threads, 30),
        RANDOM(heads_in_turns_change_no_bit, 24),
        RANDOM(the_report_is_the_sum_of_the_sequences, 18),
        RANDOM(stochastic_rounding_goes_by_position_in_out, 24),
        RANDOM(nothing_past_a_length_is_read, 90),
        EACH(scratch_follows_the_lengths_and_not_the_table, 2),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
