/* The bits of a query's result depend on that query, the keys and values that it sees, the options
 * and the shapes. Each test keeps those for one query, and changes all else, the threads too. */
#include "support/attention.h"
#include "support/support.h"

typedef struct problem {
    int64_t entries, key_heads, group, queries, keys;
    array q, k, v; /* [entries, heads, rows, channels] */
    attention_call *call;
    array visible; /* [entries, queries, keys] */
    bool hides_by_bias, in_pairs;
} problem;

static void scale_row(array rows, int64_t row, double factor)
{
    int64_t width = last_of(rows.shape);
    for (int64_t i = row * width; i < (row + 1) * width; i++)
        rows.at[i] *= factor;
}

/* Data near the guards' limits, where a decision that was shared would change. */
static array random_rows(extents shape, bool are_values)
{
    array rows = normal_array(shape, are_values ? 1 : PICK_REAL(1, 1, 2, 3, 8));
    int64_t width = last_of(shape);
    double spread = PICK_REAL(0, 0, 0.3, 1), offset = PICK_REAL(0, 0, 3);
    double zeros = are_values ? PICK_REAL(0, 0, 0, 0.01, 0.5) : 0;
    double outlier = PICK_REAL(1, 1, 1, 30, 300);
    for (int64_t i = 0; i < rows.count; i++)
        rows.at[i] = random_uniform(0, 1) < zeros ? 0
                     : i % width == 3             ? rows.at[i] * (are_values ? outlier : 1) + offset
                                                  : rows.at[i];
    for (int64_t row = 0; row < rows.count / width; row++)
        scale_row(rows, row, exp(spread * random_normal()));
    return rows;
}

static problem random_problem(void)
{
    problem p = {.entries = PICK(1, 1, 2), .key_heads = PICK(1, 1, 2), .group = PICK(1, 1, 2, 4)};
    p.queries =
        PICK(random_size(3), random_size(12), random_between(13, 95), random_between(96, 230));
    p.keys = PICK(p.queries, p.queries + random_size(200), random_between(100, 400));
    if (p.queries < 50 && one_in(4))
        p.keys = random_between(800, 1800);
    int64_t depth = PICK(32, 64, 64, 72, 128), width = PICK(depth, depth, random_between(32, 140));
    p.in_pairs = one_in(3);
    ht_dtype type = p.in_pairs ? HT_BF16 : PICK(HT_F16, HT_F16, HT_BF16, HT_F32);
    ht_dtype cache = one_in(6) ? random_fp8_type() : type;
    if (p.in_pairs) {
        depth = paired_size(depth, cache);
        width = paired_size(width, cache);
    }
    p.q = random_rows(SHAPE(p.entries, p.key_heads * p.group, p.queries, depth), false);
    p.k = random_rows(SHAPE(p.entries, p.key_heads, p.keys, depth), false);
    p.v = random_rows(SHAPE(p.entries, p.key_heads, p.keys, width), true);

    p.call = dense_attention_call(type, p.q, p.k, p.v);
    if (cache != type) {
        p.call->k = dense_input(cache, p.k);
        p.call->v = dense_input(cache, p.v);
        if (one_in(2))
            add_random_scales(&p.call->v);
    }
    if (!p.in_pairs)
        p.call->options.math = PICK(HT_MATH_DEFAULT, HT_MATH_DEFAULT, HT_MATH_FAST, HT_MATH_STRICT);
    /* Wider than the data, so that the result's rounding hides less. */
    if (p.call->options.math != HT_MATH_DEFAULT)
        p.call->out = dense_result(HT_F32, shape_of(&p.call->out));
    if (one_in(8))
        p.call->options.softcap = 20;
    if (one_in(8))
        use_sinks(p.call, dense_input(HT_F32, normal_array(SHAPE(p.key_heads * p.group), 2)));
    p.visible = filled(SHAPE(p.entries, p.queries, p.keys), 1);
    note("math %d; ", p.call->options.math);
    return p;
}

static void hide_by_position(const problem *p, bool causal, int64_t before, int64_t after)
{
    ht_attention_options *options = &p->call->options;
    options->causal = causal;
    options->window_before = before;
    options->window_after = after;
    options->q_offset = PICK(0, p->keys - p->queries, random_between(-3, 20));
    note("causal %d, window (%" PRId64 ", %" PRId64 "), q_offset %" PRId64 "; ", causal, before,
         after, options->q_offset);
    for (int64_t i = 0; i < p->visible.count; i++) {
        int64_t ahead = i % p->keys - i / p->keys % p->queries - options->q_offset;
        if (ahead > (causal ? 0 : after) || -ahead > before)
            p->visible.at[i] = 0;
    }
}

static void hide_by_length(const problem *p)
{
    array lengths = integer_array(SHAPE(p->entries), 1, p->keys);
    use_kv_lengths(p->call, dense_input(HT_I32, lengths));
    for (int64_t i = 0; i < p->visible.count; i++)
        if ((double)(i % p->keys) >= lengths.at[i / p->keys / p->queries])
            p->visible.at[i] = 0;
}

enum {
    RIGHT_PADDING,
    LEFT_PADDING,
    TRIANGLE,
    DOCUMENTS,
    SCATTERED,
    PATTERNS
};

static void hide_by_mask(problem *p, int pattern)
{
    int64_t cut = random_between(1, p->keys), document = random_between(5, 150);
    double low = PICK_REAL(-INFINITY, -INFINITY, -FLT_MAX, -1e9), bias = PICK_REAL(0, 0, 2);
    bool boolean = isinf(low) && one_in(2);
    note("pattern %d, hidden by %g; ", pattern, low);
    array mask = zeros(SHAPE(p->entries, 1, p->queries, p->keys));
    for (int64_t i = 0; i < mask.count; i++) {
        int64_t key = i % p->keys, place = i / p->keys % p->queries + p->keys - p->queries;
        const bool sees[PATTERNS] = {key < cut, key >= p->keys - cut, key <= place,
                                     key <= place && key / document == place / document, one_in(2)};
        p->visible.at[i] *= sees[pattern];
        mask.at[i] = boolean ? sees[pattern] : sees[pattern] ? bias * random_normal() : low;
    }
    use_mask(p->call, dense_input(boolean ? HT_BOOL : HT_F32, mask));
    p->hides_by_bias = !isinf(low);
}

/* Gives new values to the rows that are not `kept`: ordinary ones, and some junk. */
static void change_rows(const ht_tensor *tensor, array values, const bool *kept, bool finite)
{
    int64_t width = last_of(values.shape);
    array fresh = random_rows(values.shape, one_in(2));
    double junk = finite ? PICK_REAL(0, 1e-4, 3) : PICK_REAL(0, 1e-4, 1e3, 1e30, NAN, INFINITY);
    int rarity = (int)PICK(1, 3, 50);
    for (int64_t row = 0; row < values.count / width; row++)
        if (kept[row])
            memcpy(fresh.at + row * width, values.at + row * width, (size_t)width * sizeof(double));
        else if (one_in(rarity))
            scale_row(fresh, row, junk);
    /* As at first, the values are the codes, whatever scales there are. */
    ht_tensor codes = *tensor;
    codes.scales.data = NULL;
    for (int64_t i = 0; finite && i < fresh.count; i++)
        if (!kept[i / width])
            fresh.at[i] = fmax(fmin(fresh.at[i], 200), -200);
    set_values(&codes, fresh);
}

/* The other rows of the mask hide more keys, or none, or have other biases. */
static void change_mask(const problem *p, int64_t entry, int64_t query)
{
    if (!p->call->options.mask)
        return;
    array mask = values_of(&p->call->mask);
    bool boolean = p->call->mask.dtype == HT_BOOL;
    int64_t begin = PICK(0, random_between(0, p->keys)),
            end = PICK(p->keys, begin + 1, random_between(begin, p->keys));
    double hidden = boolean ? 0 : PICK_REAL(-INFINITY, -FLT_MAX), bias = PICK_REAL(0, 1);
    for (int64_t i = 0; i < mask.count; i++) {
        bool sees = i % p->keys >= begin && i % p->keys < end;
        if (i / p->keys != entry * p->queries + query)
            mask.at[i] = !sees ? hidden : boolean ? 1 : bias * random_normal();
    }
    set_values(&p->call->mask, mask);
}

static void assert_independent(const problem *p)
{
    attention_call *call = p->call;
    int64_t heads = p->key_heads * p->group;
    int64_t entry = random_between(0, p->entries - 1), head = random_between(0, heads - 1);
    int64_t query = random_between(0, PICK(p->queries, p->queries, 20) - 1) % p->queries;
    const double *visible = p->visible.at + (entry * p->queries + query) * p->keys;
    note("entry %" PRId64 ", head %" PRId64 ", query %" PRId64, entry, head, query);
    /* With nothing else to see, a query attends to the keys that a finite bias hides. */
    if (p->hides_by_bias && norm(visible, p->keys) == 0)
        return;

    ht_tensor out = ht_select(ht_select(ht_select(call->out, 0, entry), 0, head), 0, query);
    ht_tensor lse = ht_select(ht_select(ht_select(call->lse, 0, entry), 0, head), 0, query);
    if (!p->in_pairs)
        trade_bf16_for_int16(call);
    run_attention(call);
    const char *out_bytes = bytes_of(&out), *lse_bytes = bytes_of(&lse);

    bool *queries = case_memory((size_t)(p->entries * heads * p->queries));
    bool *keys = case_memory((size_t)(p->entries * p->key_heads * p->keys));
    queries[(entry * heads + head) * p->queries + query] = true;
    for (int64_t key = 0; key < p->keys; key++)
        keys[(entry * p->key_heads + head / p->group) * p->keys + key] = visible[key] != 0;
    change_rows(&call->q, p->q, queries, false);
    change_rows(&call->k, p->k, keys, p->hides_by_bias);
    change_rows(&call->v, p->v, keys, p->hides_by_bias);
    if (one_in(2))
        change_mask(p, entry, query);
    run_attention_on_threads(call, (int)PICK(1, 2, 5));
    assert_has_bytes(&out, out_bytes);
    assert_has_bytes(&lse, lse_bytes);
}

static void other_queries_change_nothing(void)
{
    problem p = random_problem();
    assert_independent(&p);
}

static void later_keys_change_nothing(void)
{
    problem p = random_problem();
    hide_by_position(&p, true, HT_UNBOUNDED, HT_UNBOUNDED);
    assert_independent(&p);
}

static void keys_outside_a_window_change_nothing(void)
{
    problem p = random_problem();
    hide_by_position(&p, one_in(2), PICK(random_size(p.keys), random_size(p.keys), HT_UNBOUNDED),
                     PICK(random_size(p.keys), HT_UNBOUNDED));
    assert_independent(&p);
}

static void keys_past_a_length_change_nothing(void)
{
    problem p = random_problem();
    hide_by_length(&p);
    if (one_in(2))
        hide_by_position(&p, true, HT_UNBOUNDED, HT_UNBOUNDED);
    assert_independent(&p);
}

static void masked_keys_change_nothing(void)
{
    problem p = random_problem();
    hide_by_mask(&p, case_index % PATTERNS);
    if (one_in(4))
        hide_by_position(&p, true, PICK(HT_UNBOUNDED, random_size(p.keys)), HT_UNBOUNDED);
    assert_independent(&p);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(other_queries_change_nothing, 45),
        RANDOM(later_keys_change_nothing, 75),
        RANDOM(keys_outside_a_window_change_nothing, 45),
        RANDOM(keys_past_a_length_change_nothing, 24),
        RANDOM(masked_keys_change_nothing, 24 * PATTERNS),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
