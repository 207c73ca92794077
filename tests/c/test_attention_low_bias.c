/* Masks that hide keys with a very low bias in place of -inf. Each test runs in three types, for
 * a few queries or many, with the keys whole or split. */
#include "support/attention.h"
#include "support/support.h"

enum {
    VARIANTS = 4 * TYPE_VARIANTS,
    DEPTH = 32
};

static int64_t variant_queries(void)
{
    return case_index / TYPE_VARIANTS % 2 ? 100 : 5;
}

/* In whole blocks of keys. */
static int64_t variant_padding(void)
{
    return case_index / TYPE_VARIANTS / 2 % 2 ? 17 * 96 : 6 * 96;
}

static array gaussian_queries(void)
{
    return normal_array(SHAPE(variant_queries(), DEPTH), 1);
}

static array gaussian_keys(void)
{
    return normal_array(SHAPE(variant_padding() + 50, DEPTH), 1);
}

/* The keys are padded on the left, and the last `padded_queries` have nothing but padding. */
static void mask_padding(attention_call *call, double hidden, int64_t padded_queries)
{
    int64_t keys = call->k.shape[0], queries = variant_queries();
    array mask = zeros(SHAPE(queries, keys));
    for (int64_t i = 0; i < mask.count; i++)
        if (i % keys < variant_padding() || i / keys >= queries - padded_queries)
            mask.at[i] = hidden;
    use_mask(call, dense_input(variant_type(), mask));
}

static uint64_t products(attention_call *call)
{
    ht_attention_report work;
    call->options.report = &work;
    run_attention(call);
    call->options.report = NULL;
    return all_products(&work);
}

static void they_cost_and_give_what_infinity_does(void)
{
    attention_call *call = variant_call(gaussian_queries(), gaussian_keys(), gaussian_keys());
    mask_padding(call, -INFINITY, 0);
    uint64_t work = products(call);
    const char *out = bytes_of(&call->out), *lse = bytes_of(&call->lse);
    assert_true(work < (uint64_t)variant_queries() * 60 * 2 * DEPTH);

    mask_padding(call, -largest_value(variant_type()), 0);
    uint64_t low_work = products(call);
    /* Only prefill skips them, and only where the keys are whole. */
    if (variant_queries() == 100 && variant_padding() < 1000)
        assert_int_equal(low_work, work);
    assert_has_bytes(&call->out, out);
    assert_has_bytes(&call->lse, lse);
}

static void a_query_with_no_other_keys_attends_to_them(void)
{
    array v = gaussian_keys();
    for (int64_t i = 0; i < variant_padding() * DEPTH; i++)
        v.at[i] += 5;
    attention_call *call = variant_call(gaussian_queries(), gaussian_keys(), v);
    mask_padding(call, -2000, 1);
    check_attention(call);
    call->k = ht_slice(call->k, 0, 0, 500);
    call->v = ht_slice(call->v, 0, 0, 500);
    mask_padding(call, -2000, 0);
    check_attention(call);
}

static void a_score_can_outweigh_them(void)
{
    array q = gaussian_queries(), k = gaussian_keys();
    for (int64_t i = 0; i < q.count; i += DEPTH)
        q.at[i] = 100;
    for (int64_t i = 0; i < k.count; i += DEPTH)
        k.at[i] = i == 7 * DEPTH ? 200 : 0;
    attention_call *call = variant_call(q, k, gaussian_keys());
    mask_padding(call, -2000, 0);
    check_attention(call);
    assert_true(values_of(&call->lse).at[0] > 1000);
}

static void a_nan_under_them_reaches_the_result(void)
{
    array k = gaussian_keys(), v = gaussian_keys();
    (case_index < VARIANTS ? k : v).at[7 * DEPTH] = NAN;
    attention_call *call = variant_call(gaussian_queries(), k, v);
    mask_padding(call, -largest_value(variant_type()), 0);
    run_attention(call);
    assert_true(isnan(values_of(&call->out).at[0]));
}

/* Their sums overflow before they are dropped, unless a bound lets them be skipped. */
static void huge_values_under_them_let_no_other_query_matter(void)
{
    array q = gaussian_queries(), v = gaussian_keys();
    for (int64_t i = 0; i < variant_padding() * DEPTH; i++)
        v.at[i] = largest_value(variant_type());
    attention_call *call = variant_call(q, gaussian_keys(), v);
    mask_padding(call, -largest_value(variant_type()), 0);
    ht_tensor first = ht_select(call->out, 0, 0);
    run_attention(call);
    const char *bytes = bytes_of(&first);
    assert_true(fabs(values_of(&first).at[0]) < 5);

    q.at[q.count - 1] = NAN;
    set_values(&call->q, q);
    run_attention(call);
    assert_has_bytes(&first, bytes);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(they_cost_and_give_what_infinity_does, VARIANTS),
        EACH(a_query_with_no_other_keys_attends_to_them, VARIANTS),
        EACH(a_score_can_outweigh_them, VARIANTS),
        EACH(a_nan_under_them_reaches_the_result, 2 * VARIANTS),
        EACH(huge_values_under_them_let_no_other_query_matter, VARIANTS),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
