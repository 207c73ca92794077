/* ht_attention's promises on Gaussian data, and on data that breaks block-scaled integers. */
#include "support/attention.h"
#include "support/support.h"

/* One head. */
typedef struct data {
    ht_dtype type;
    int64_t queries, keys, depth;
    array q, k, v;
} data;

static data gaussian_data(ht_dtype type, int64_t queries, int64_t keys, double deviation)
{
    data d = {type, queries, keys, .depth = PICK(32, 64, 64, 72, 128)};
    d.q = normal_array(SHAPE(queries, d.depth), deviation);
    d.k = normal_array(SHAPE(keys, d.depth), deviation);
    d.v = normal_array(SHAPE(keys, d.depth), deviation);
    return d;
}

static double rounding_error(ht_dtype type, array values, array exact)
{
    array rounded = zeros(values.shape);
    for (int64_t i = 0; i < values.count; i++)
        rounded.at[i] = round_to(type, values.at[i], HT_SATURATE_AUTO);
    return distance(rounded.at, exact.at, exact.count);
}

static void check_twice_the_floor(attention_call *call)
{
    ht_dtype type = call->out.dtype;
    array exact = check_attention(call).out;
    double error = distance(values_of(&call->out).at, exact.at, exact.count);
    double floor = rounding_error(type, exact, exact);
    if (error <= 2 * floor)
        return;
    double unfused = rounding_error(type, reference_attention(call, type).out, exact);
    if (error > unfused)
        fail_case("the error is %.2f times the floor, and unfused attention's %.2f", error / floor,
                  unfused / floor);
}

static void gaussian_data_is_within_twice_the_floor(void)
{
    ht_dtype type = case_index % 2 ? HT_BF16 : HT_F16;
    double deviation = 1 << case_index % 3;
    int64_t queries = PICK(4, 64, 128, 197, 300),
            keys = PICK(queries, 197, 150000 / (queries + 45));
    data d = gaussian_data(type, queries, keys, deviation);
    attention_call *call = dense_attention_call(type, d.q, d.k, d.v);
    call->options.causal = one_in(3);
    call->options.q_offset = HT_OFFSET_END;
    note("deviation %g, causal %d", deviation, call->options.causal);
    check_twice_the_floor(call);
    if (trade_bf16_for_int16(call))
        check_twice_the_floor(call);
}

static void so_it_is_where_weights_are_rounded_to_bf16(void)
{
    bool decodes = case_index % 2;
    data d = gaussian_data(
        HT_BF16, random_between(decodes ? 2 : 16, decodes ? MOST_DECODE_QUERIES : 100),
        PICK(random_between(2, 40), random_between(40, 300), 2000), 1 << case_index % 3);
    attention_call *call = dense_attention_call(d.type, d.q, d.k, d.v);
    if (decodes && one_in(2)) {
        call->k = dense_input(random_fp8_type(), d.k);
        call->v = dense_input(random_fp8_type(), d.v);
    }
    force_route(decodes ? "decode" : "prefill-bf16");
    check_twice_the_floor(call);
}

/* Errors of one sign in the exponential, or in rescaling, would stay under the bound for each
 * element. On this data plain f32 is near 5e-7, and 16-bit weights are above 1e-5. */
static void f32_results_are_of_f32_grade(void)
{
    data d = gaussian_data(HT_F32, PICK(1, 5, 130), PICK(200, 2000), 1);
    attention_call *call = dense_attention_call(PICK(HT_F32, HT_F16, HT_BF16), d.q, d.k, d.v);
    call->out = dense_result(HT_F32, shape_of(&call->out));
    array exact = check_attention(call).out;
    double error = distance(values_of(&call->out).at, exact.at, exact.count);
    if (error > 2e-6 * norm(exact.at, exact.count))
        fail_case("the relative error is %g", error / norm(exact.at, exact.count));
}

static double log_uniform(double low, double high)
{
    return exp(random_uniform(log(low), log(high)));
}

static void scale_row(array matrix, int64_t row, double factor)
{
    int64_t columns = last_of(matrix.shape);
    for (int64_t i = 0; i < columns; i++)
        matrix.at[row * columns + i] *= factor;
}

static void change_channel(array matrix, int64_t channel, double factor, double offset)
{
    for (int64_t i = channel; i < matrix.count; i += last_of(matrix.shape))
        matrix.at[i] = matrix.at[i] * factor + offset;
}

static int64_t any_channel(const data *d)
{
    return random_between(0, d->depth - 1);
}

static int64_t any_key(const data *d)
{
    return PICK(0, d->keys - 1, random_between(0, d->keys - 1));
}

static void large_scores(const data *d)
{
    double factor = log_uniform(2, 300);
    for (int64_t row = 0; row < d->queries; row++)
        scale_row(d->q, row, factor);
}

static void outlying_channels(const data *d)
{
    for (int64_t i = random_size(6); i > 0; i--)
        change_channel(PICK_AS(array, d->q, d->k, d->v), any_channel(d), log_uniform(10, 3000), 0);
}

static void nearly_dead_channels(const data *d)
{
    for (int64_t i = random_size(d->depth); i > 0; i--)
        change_channel(PICK_AS(array, d->q, d->k, d->v), any_channel(d), log_uniform(1e-5, 0.01),
                       0);
}

/* Scores stay ordinary, though the norms are huge. */
static void channels_large_in_one_and_small_in_the_other(const data *d)
{
    for (int64_t i = random_size(8); i > 0; i--) {
        int64_t channel = any_channel(d);
        double factor = log_uniform(1e-3, 1e3);
        change_channel(d->q, channel, factor, 0);
        change_channel(d->k, channel, 1 / factor, 0);
    }
}

static void a_shared_offset(const data *d)
{
    array shifted = PICK_AS(array, d->k, d->k, d->q, d->v);
    double size = log_uniform(3, 500);
    for (int64_t i = random_size(d->depth); i > 0; i--)
        change_channel(shifted, any_channel(d), 1, size * random_normal());
}

/* Gives one key a score that is `lead` above the rest, for every query. */
static int64_t favour_a_key(const data *d, double lead)
{
    int64_t channel = any_channel(d), key = any_key(d);
    change_channel(d->q, channel, 0, 4);
    change_channel(d->k, channel, 0, 0);
    d->k.at[key * d->depth + channel] = lead * sqrt((double)d->depth) / 4;
    return key;
}

static void a_sink_with_a_tiny_value(const data *d)
{
    int64_t sink = favour_a_key(d, random_uniform(4, 25));
    scale_row(d->v, sink, PICK_REAL(0, 1e-4, 1e-2));
}

/* Equal weights all round the same way, and values of one sign keep that from cancelling. */
static void a_sink_with_a_long_flat_tail(const data *d)
{
    double spread = PICK_REAL(0, 1e-3, 0.1);
    for (int64_t key = 0; key < d->keys; key++)
        scale_row(d->k, key, spread);
    for (int64_t channel = 0; channel < d->depth; channel++)
        change_channel(d->v, channel, 0.1, 1);
    int64_t sink = favour_a_key(d, random_uniform(4, 16));
    scale_row(d->v, sink, PICK_REAL(0, 1, -1));
}

static void constant_rows(const data *d)
{
    const array matrices[] = {d->q, d->k, d->v};
    int64_t chosen = random_between(1, 7);
    bool along_rows = one_in(2);
    for (int m = 0; m < 3; m++)
        for (int64_t i = 0; chosen >> m & 1 && i < matrices[m].count; i++)
            matrices[m].at[i] = matrices[m].at[along_rows ? i - i % d->depth : i % d->depth];
}

static void one_huge_value_row(const data *d)
{
    int64_t key = one_in(2) ? any_key(d) : favour_a_key(d, -random_uniform(3, 30));
    scale_row(d->v, key, log_uniform(100, d->type == HT_F16 ? 1e4 : 1e12));
}

static void one_huge_element(const data *d)
{
    array matrix = PICK_AS(array, d->q, d->k, d->v, d->v);
    matrix.at[random_between(0, matrix.count - 1)] = log_uniform(100, 3e4);
}

static void rows_of_all_sizes(const data *d)
{
    array matrix = PICK_AS(array, d->q, d->k, d->v, d->v);
    for (int64_t row = 0; row < matrix.shape.n[0]; row++)
        scale_row(matrix, row, one_in(10) ? 0 : log_uniform(1e-4, 30));
}

static void sparse_values(const data *d)
{
    double faint = PICK_REAL(0, 1e-4, 1e-3);
    for (int64_t i = 0; i < d->v.count; i++)
        d->v.at[i] *= one_in(50) ? 1 : faint;
}

/* Each block of keys raises the running maximum, or none does. */
static void scores_on_a_slope(const data *d)
{
    int64_t channel = any_channel(d);
    double rise = PICK_REAL(-1, 1) * log_uniform(3, 300) * sqrt((double)d->depth) / 4;
    change_channel(d->q, channel, 0, 4);
    for (int64_t key = 0; key < d->keys; key++)
        d->k.at[key * d->depth + channel] = rise * (double)key / (double)d->keys;
}

/* In bf16, squares and products of these leave f32's range. */
static void the_ends_of_the_range(const data *d)
{
    double far = d->type == HT_F16 ? 0x1p10 : 0x1p70;
    double factor = PICK_REAL(far, 1 / far), value_factor = PICK_REAL(far, 1 / far);
    for (int64_t channel = 0; channel < d->depth; channel++) {
        change_channel(d->q, channel, factor, 0);
        change_channel(d->k, channel, 1 / factor, 0);
        change_channel(d->v, channel, value_factor, 0);
    }
}

/* clang-format off */
#define HOSTILITY(function) {#function, function}
/* clang-format on */
static const struct {
    const char *name;
    void (*apply)(const data *);
} hostilities[] = {
    HOSTILITY(the_ends_of_the_range),
    HOSTILITY(large_scores),
    HOSTILITY(outlying_channels),
    HOSTILITY(nearly_dead_channels),
    HOSTILITY(channels_large_in_one_and_small_in_the_other),
    HOSTILITY(a_shared_offset),
    HOSTILITY(a_sink_with_a_tiny_value),
    HOSTILITY(a_sink_with_a_long_flat_tail),
    HOSTILITY(constant_rows),
    HOSTILITY(one_huge_value_row),
    HOSTILITY(one_huge_element),
    HOSTILITY(rows_of_all_sizes),
    HOSTILITY(sparse_values),
    HOSTILITY(scores_on_a_slope),
};

static data ordinary_data(void)
{
    int64_t keys = one_in(15) ? random_between(1000, 2500) : random_between(64, 400);
    int64_t queries = random_between(96, keys > 400 ? 100 : 220);
    return gaussian_data(PICK(HT_F16, HT_F16, HT_BF16), queries, keys, 1);
}

static attention_call *call_on(const data *d)
{
    attention_call *call = dense_attention_call(d->type, d->q, d->k, d->v);
    if (one_in(6)) {
        call->options.math = HT_MATH_FAST;
        call->out = dense_result(HT_F32, shape_of(&call->out));
        note("fast math; ");
    }
    return call;
}

/* The tests below would prove nothing if their shapes were too small for the fast route. */
static void ordinary_data_takes_the_fast_route_where_there_is_one(void)
{
    data d = ordinary_data();
    attention_call *call = dense_attention_call(d.type, d.q, d.k, d.v);
    ht_attention_report report;
    call->options.report = &report;
    trade_bf16_for_int16(call);
    run_attention(call);
    if (has_int16_route())
        assert_true((double)report.int16_products > 0.9 * (double)all_products(&report));
}

static void apply_hostility(const data *d, int64_t kind)
{
    note("%s; ", hostilities[kind].name);
    hostilities[kind].apply(d);
}

static void hostile_data(void)
{
    skip_where_qemu_flushes_f16();
    data d = ordinary_data();
    apply_hostility(&d, case_index % COUNT_OF(hostilities));
    attention_call *call = call_on(&d);
    call->options.causal = one_in(4);
    call->options.q_offset = PICK(0, HT_OFFSET_END);
    note("causal %d", call->options.causal);
    check_fast_routes(call);
}

static void mixed_hostile_data_with_options(void)
{
    data d = ordinary_data();
    /* Not the ends of the range, which another factor would push out of it. */
    for (int64_t i = random_between(2, 3); i > 0; i--)
        apply_hostility(&d, random_between(1, COUNT_OF(hostilities) - 1));
    attention_call *call = call_on(&d);
    if (one_in(2))
        choose_attention_options(call);
    check_fast_routes(call);
}

/* The queries become several heads, which share tiles but must each keep the promise. */
static void hostile_data_in_short_heads(void)
{
    skip_where_qemu_flushes_f16();
    int64_t heads = random_between(3, 10), queries = random_between(8, 30);
    data d = gaussian_data(PICK(HT_F16, HT_BF16), heads * queries, random_between(200, 300), 1);
    apply_hostility(&d, case_index % COUNT_OF(hostilities));
    d.q = reshaped(d.q, SHAPE(heads, queries, d.depth));
    d.k = reshaped(d.k, SHAPE(1, d.keys, d.depth));
    d.v = reshaped(d.v, SHAPE(1, d.keys, d.depth));
    check_fast_routes(call_on(&d));
}

static void hostile_data_in_pairs(void)
{
    bool decodes = case_index / COUNT_OF(hostilities) % 2;
    data d = gaussian_data(HT_BF16, random_between(2, decodes ? MOST_DECODE_QUERIES : 100),
                           one_in(6) ? random_between(1600, 2500) : random_between(2, 300), 1);
    apply_hostility(&d, case_index % COUNT_OF(hostilities));
    attention_call *call = dense_attention_call(d.type, d.q, d.k, d.v);
    if (one_in(3))
        choose_attention_options(call);
    force_route(decodes ? "decode" : "prefill-bf16");
    check_attention(call);
}

static void junk_in_hidden_slots(void)
{
    enum {
        BOOLEAN,
        ADDED,
        LENGTH,
        CAUSAL,
        WINDOW,
        SOME_ROWS,
        WAYS
    };
    int way = case_index % WAYS;
    data d = ordinary_data();
    int64_t cut = random_between(1, d.keys - 1);
    /* Visible junk has no single right answer when it is infinite, or its scores overflow. */
    double junk = way == SOME_ROWS ? PICK_REAL(NAN, 1e4) : PICK_REAL(NAN, INFINITY, 1e4, 1e38);
    note("way %d, cut %" PRId64 ", junk %g; ", way, cut, junk);
    array visible = zeros(SHAPE(d.keys)), bias = zeros(SHAPE(d.keys));
    for (int64_t key = 0; key < d.keys; key++) {
        visible.at[key] = way <= ADDED ? !one_in(5) : (way == WINDOW) == (key >= cut);
        bias.at[key] = log(visible.at[key]);
        if (visible.at[key] == 0)
            scale_row(PICK_AS(array, d.k, d.v), key, junk);
    }

    attention_call *call = call_on(&d);
    switch (way) {
    case BOOLEAN: use_mask(call, dense_input(HT_BOOL, visible)); break;
    case ADDED: use_mask(call, dense_input(d.type, bias)); break;
    case LENGTH:
        use_kv_lengths(call, dense_input(HT_I32, filled((extents){0}, (double)cut)));
        break;
    case WINDOW:
        call->options.window_before = 3;
        call->options.q_offset = cut + 3;
        break;
    default:
        call->options.causal = true;
        call->options.q_offset = cut - (way == CAUSAL ? d.queries : d.queries / 2);
    }
    check_fast_routes(call);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(gaussian_data_is_within_twice_the_floor, 24),
        RANDOM(so_it_is_where_weights_are_rounded_to_bf16, 36),
        RANDOM(f32_results_are_of_f32_grade, 8),
        RANDOM(ordinary_data_takes_the_fast_route_where_there_is_one, 6),
        RANDOM(hostile_data, 12 * COUNT_OF(hostilities)),
        RANDOM(hostile_data_in_short_heads, 42),
        RANDOM(mixed_hostile_data_with_options, 80),
        RANDOM(hostile_data_in_pairs, 10 * COUNT_OF(hostilities)),
        RANDOM(junk_in_hidden_slots, 48),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
