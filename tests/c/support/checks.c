#include "checks.h"

#include "support.h"

#include <ctype.h>

void assert_succeeded(ht_status status, const char *call)
{
    if (status != HT_OK)
        fail_case("%s gave status %d: %s", call, status, ht_last_error());
}

/* Short words must stand alone, or "x" would be found in "axis". */
static bool has_word(const char *text, const char *word, size_t length)
{
    for (const char *at = text; *at; at++) {
        if (strncasecmp(at, word, length) != 0)
            continue;
        bool starts = at == text || !isalnum((unsigned char)at[-1]);
        if (length > 3 || (starts && !isalnum((unsigned char)at[length])))
            return true;
    }
    return false;
}

static bool has_any_word(const char *text, const char *choices)
{
    for (;;) {
        size_t length = strcspn(choices, "|");
        if (has_word(text, choices, length))
            return true;
        if (!choices[length])
            return false;
        choices += length + 1;
    }
}

void assert_refused(ht_status status, const char *call, ht_status expected,
                    const char *const *words)
{
    if (status != expected)
        fail_case("%s gave status %d, not %d: %s", call, status, expected,
                  status == HT_OK ? "it was accepted" : ht_last_error());
    for (; *words; words++)
        if (!has_any_word(ht_last_error(), *words))
            fail_case("%s: the message \"%s\" lacks \"%s\"", call, ht_last_error(), *words);
    assert_wrote_only((const ht_tensor *[]){NULL});
}

/* For given bits, stochastic rounding is monotonic, so it maps bounds to bounds. The bits come from
 * the baseline ht_cast, whose own tests pin them down. `side` is -1 or 1. */
static array round_stochastically(ht_dtype type, array bounds, int side, ht_rounding rounding)
{
    float *wide = case_memory((size_t)bounds.count * sizeof *wide);
    for (int64_t i = 0; i < bounds.count; i++)
        wide[i] = (float)(side * round_up(HT_F32, side * bounds.at[i]));
    ht_tensor x = ht_view1(wide, HT_F32, bounds.count);
    ht_tensor out = ht_view1(case_memory((size_t)bounds.count * 4), type, bounds.count);

    ht_stream stream = *rounding.stochastic;
    stream.offset -= (uint64_t)bounds.count;
    ht_cast_options options = ht_cast_defaults();
    options.rounding = (ht_rounding){&stream, rounding.saturate};
    MUST(ht_cast(baseline, &out, &x, &options));
    return values_of(&out);
}

static array rounded_bound(ht_dtype type, array exact, array slack, int side, ht_rounding rounding)
{
    array bounds = zeros(exact.shape);
    for (int64_t i = 0; i < exact.count; i++) {
        if (isfinite(exact.at[i]) && !isfinite(slack.at[i]))
            fail_case("the reference gives element %" PRId64 " unlimited slack", i);
        bounds.at[i] = exact.at[i] + (isfinite(exact.at[i]) ? side * slack.at[i] : 0);
    }
    if (rounding.stochastic)
        return round_stochastically(type, bounds, side, rounding);
    for (int64_t i = 0; i < exact.count; i++)
        bounds.at[i] = round_to(type, bounds.at[i], rounding.saturate);
    return bounds;
}

static bool lies_within(double got, double exact, double slack, double low, double high)
{
    if (isnan(exact) || isnan(got))
        return isnan(got) && (isnan(low) || isnan(high));
    /* A NaN bound is an overflow in a type that has no infinity. Two are either past the same
     * end of its range, or have all of it between them. */
    if (isnan(low) && isnan(high))
        return slack > fabs(exact);
    return (isnan(low) || got >= low) && (isnan(high) || got <= high);
}

static void note_element(const ht_tensor *tensor, int64_t index)
{
    note_tensor("the result", tensor);
    note("\n  at index [");
    int64_t inner = count_of(shape_of(tensor));
    for (int axis = 0; axis < tensor->rank; axis++) {
        inner /= tensor->shape[axis];
        note(axis ? ", %" PRId64 : "%" PRId64, index / inner % tensor->shape[axis]);
    }
    note("]");
}

void assert_rounded(const ht_tensor *result, array exact, array slack, ht_rounding rounding)
{
    array got = values_of(result);
    assert_int_equal(got.count, exact.count);
    array low = rounded_bound(result->dtype, exact, slack, -1, rounding);
    array high = rounded_bound(result->dtype, exact, slack, 1, rounding);
    for (int64_t i = 0; i < got.count; i++) {
        if (lies_within(got.at[i], exact.at[i], slack.at[i], low.at[i], high.at[i]))
            continue;
        note_element(result, i);
        fail_case("got %.9g for %.9g, outside [%.9g, %.9g]", got.at[i], exact.at[i], low.at[i],
                  high.at[i]);
    }
}

void assert_values(const ht_tensor *result, array exact)
{
    assert_close(result, exact, 0);
}

void assert_close(const ht_tensor *result, array exact, double relative)
{
    array slack = zeros(exact.shape);
    for (int64_t i = 0; i < exact.count; i++)
        slack.at[i] = relative * fabs(exact.at[i]);
    assert_rounded(result, exact, slack, NEAREST);
}

void assert_has_bytes(const ht_tensor *tensor, const char *bytes)
{
    const char *own = bytes_of(tensor);
    size_t size = (size_t)type_bytes(tensor->dtype), count = (size_t)count_of(shape_of(tensor));
    if (memcmp(own, bytes, count * size) == 0)
        return;
    size_t at = 0;
    while (memcmp(own + at, bytes + at, size) == 0)
        at += size;
    note_element(tensor, (int64_t)(at / size));
    fail_case("the bits of %.9g differ from those of %.9g", load_element(tensor->dtype, own + at),
              load_element(tensor->dtype, bytes + at));
}

void assert_same_bits(const ht_tensor *a, const ht_tensor *b)
{
    assert_int_equal(a->dtype, b->dtype);
    assert_int_equal(count_of(shape_of(a)), count_of(shape_of(b)));
    assert_has_bytes(a, bytes_of(b));
}

/* Half an ulp before rounding is one ulp after it. FP8 results get bf16's grade. */
static double activation_error(ht_dtype type, double value)
{
    if (type == HT_F32)
        return 1e-5 * fabs(value) + spacing(HT_F32, 0);
    return spacing(is_fp8(type) ? HT_BF16 : type, value) / 2;
}

void activate_reference(ht_activation activation, ht_dtype type, array exact, array slack)
{
    const double steepest_slope = 1.13;
    for (int64_t i = 0; activation != HT_NO_ACTIVATION && i < exact.count; i++) {
        slack.at[i] = isfinite(exact.at[i]) ? slack.at[i] : 0;
        exact.at[i] = activate(activation, exact.at[i]);
        if (activation != HT_RELU)
            slack.at[i] = steepest_slope * slack.at[i] + activation_error(type, exact.at[i]);
    }
}
