/* Masks that hide keys with a very low bias in place of -inf. */
#include "support/attention.h"
#include "support/support.h"

enum {
    LENGTH = 4 * 96,
    DEPTH = 32
};

static ht_dtype case_type(void)
{
    return HT_F32 + case_index % 3;
}

/* Query i sees the keys from `first` to i, or to the end. */
static ht_tensor mask_of(int64_t first, bool causal, double hidden)
{
    array mask = zeros(SHAPE(LENGTH, LENGTH));
    for (int64_t i = 0; i < mask.count; i++)
        mask.at[i] = i % LENGTH < first || (causal && i % LENGTH > i / LENGTH) ? hidden : 0;
    return dense_input(case_type(), mask);
}

static array gaussian_rows(void)
{
    return normal_array(SHAPE(LENGTH, DEPTH), 1);
}

static uint64_t products(attention_call *call)
{
    ht_attention_report work;
    call->options.report = &work;
    run_attention(call);
    call->options.report = NULL;
    return work.int16_products + work.f32_products;
}

static void they_cost_and_give_what_infinity_does(void)
{
    bool causal = case_index / 3;
    attention_call *call =
        dense_attention_call(case_type(), gaussian_rows(), gaussian_rows(), gaussian_rows());
    use_mask(call, mask_of(causal ? 0 : 200, causal, -INFINITY));
    uint64_t work = products(call);
    const char *out = bytes_of(&call->out), *lse = bytes_of(&call->lse);
    assert_true(work < (uint64_t)LENGTH * LENGTH * 2 * DEPTH * 2 / 3);

    use_mask(call, mask_of(causal ? 0 : 200, causal, -largest_value(case_type())));
    assert_int_equal(products(call), work);
    assert_has_bytes(&call->out, out);
    assert_has_bytes(&call->lse, lse);
}

/* As under left padding, the first 200 queries have only such keys. */
static void a_query_with_no_other_keys_attends_to_them(void)
{
    attention_call *call =
        dense_attention_call(case_type(), gaussian_rows(), gaussian_rows(), gaussian_rows());
    use_mask(call, mask_of(200, true, -2000));
    check_attention(call);
}

static void a_score_can_outweigh_them(void)
{
    array q = gaussian_rows(), k = gaussian_rows();
    for (int64_t i = 0; i < q.count; i += DEPTH) {
        q.at[i] = 100;
        k.at[i] = i == 7 * DEPTH ? 200 : 0;
    }
    attention_call *call = dense_attention_call(case_type(), q, k, gaussian_rows());
    use_mask(call, mask_of(200, false, -2000));
    check_attention(call);
    assert_true(values_of(&call->lse).at[0] > 1000);
}

static void a_nan_under_them_reaches_the_result(void)
{
    array k = gaussian_rows(), v = gaussian_rows();
    (case_index / 3 ? k : v).at[7 * DEPTH] = NAN;
    attention_call *call = dense_attention_call(case_type(), gaussian_rows(), k, v);
    use_mask(call, mask_of(200, false, -largest_value(case_type())));
    run_attention(call);
    assert_true(isnan(values_of(&call->out).at[0]));
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(they_cost_and_give_what_infinity_does, 6),
        EACH(a_query_with_no_other_keys_attends_to_them, 3),
        EACH(a_score_can_outweigh_them, 3),
        EACH(a_nan_under_them_reaches_the_result, 6),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
