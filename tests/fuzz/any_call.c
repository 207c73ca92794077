/* What must hold of every call. One that is refused has written nothing, and says why. One that is
 * accepted writes only its results, which are the same on any threads, and are near those of the
 * plainest target on dense f32 copies. */
#include "cases.h"
#include "draft.h"

#include "support/hooks.h"

enum {
    MOST_ELEMENTS = 1 << 17,
    MOST_WORK = 1 << 24,
    MOST_SCRATCH = 1 << 27
};

static bool is_affordable(const draft *d)
{
    double elements = 0;
    for (int i = 0; i < d->sample->count; i++) {
        const ht_tensor *tensor = argument_of(d->sample, i);
        double count = tensor != NULL, room = 1;
        for (int axis = 0; tensor && axis < tensor->rank; axis++) {
            count *= (double)tensor->shape[axis];
            room *= fmax((double)tensor->shape[axis], 1);
        }
        elements += room < 0x1p48 ? count : INFINITY; /* past that, strides overflow */
    }
    return elements <= 2 * MOST_ELEMENTS && d->work <= MOST_WORK;
}

static draft affordable_draft(void)
{
    /* The last five have the most routes. */
    operation op = random_between(one_in(3) ? ATTENTION : 0, OPERATIONS - 1);
    for (;;) {
        draft d = draw_draft(op);
        if (one_in(12))
            alter_an_argument(&d);
        if (is_affordable(&d))
            return d;
        note("too large.");
    }
}

/* The same call, strict and rounding to nearest, on dense copies of the values in f32. */
static sample *plain_copy(const draft *d)
{
    const sample *s = d->sample;
    sample *plain = memcpy(case_memory(sizeof *s), s, sizeof *s);
    for (int i = 0; i < s->count; i++) {
        const ht_tensor *given = argument_of(s, i);
        if (!given)
            continue;
        ht_tensor *copy = &plain->arguments[i].tensor;
        if (i >= s->results)
            plain->arguments[i].low_bit = NULL;
        if (given->dtype <= VALUE_TYPES)
            *copy = dense_input(HT_F32, values_of(given));
        else
            *copy = ht_view(bytes_of(given), given->dtype, given->rank, given->shape);
    }
    if (d->math)
        *(ht_math *)((char *)plain + ((char *)d->math - (char *)s)) = HT_MATH_STRICT;
    if (s->operation != MERGE_BLOCK)
        plain->options.common.rounding = NEAREST;
    return plain;
}

/* The copy would neither round a residual before its norm, nor put the norm in its place. */
static bool has_plain_copy(const draft *d)
{
    const sample *s = d->sample;
    const ht_tensor *residual = s->operation == RESIDUAL_NORM ? argument_of(s, 1) : NULL;
    if (residual && (residual->dtype != HT_F32 || residual->data == s->arguments[0].tensor.data))
        return false;
    return !d->wild && !d->faulty;
}

/* Quantizing has the same bits on every target, so its copy keeps the type and the rounding. */
static void compare_quantized(sample *plain, const sample *s)
{
    const ht_tensor *out = argument_of(s, 0);
    array got = values_of(out);
    ht_tensor *dense = &plain->arguments[0].tensor;
    *dense = dense_result(out->dtype, shape_of(out));
    dense->scales = out->scales;
    plain->options = s->options;
    if (s->options.common.rounding.stochastic)
        plain->options.common.rounding.stochastic = &plain->stream;
    restore_memory();
    MUST(call_sample(baseline, plain));
    array expected = values_of(dense);
    for (int64_t i = 0; i < got.count; i++)
        if (got.at[i] != expected.at[i])
            fail_case("element %" PRId64 " is %g, not %g", i, got.at[i], expected.at[i]);
}

static double magnitude_of_inputs(const sample *s)
{
    double product = 1;
    for (int i = 0; i < s->count; i++) {
        array values = argument_of(s, i) && argument_of(s, i)->dtype == HT_F32
                           ? values_of(argument_of(s, i))
                           : (array){0};
        double largest = 1;
        for (int64_t at = 0; at < values.count; at++)
            if (isfinite(values.at[at]) && fabs(values.at[at]) > largest)
                largest = fabs(values.at[at]);
        product *= largest;
    }
    return product;
}

static void compare_results(const draft *d, sample *plain)
{
    const sample *s = d->sample;
    double magnitude = magnitude_of_inputs(plain);
    MUST(call_sample(baseline, plain));
    ht_stream stream = {s->stream.seed, s->first_offset};
    for (int i = 0; i < s->results; i++) {
        const ht_tensor *result = argument_of(s, i);
        if (!result)
            continue;
        array exact = values_of(argument_of(plain, i)), slack = zeros(exact.shape);
        for (int64_t at = 0; at < exact.count; at++) {
            slack.at[at] = d->tolerance * (magnitude + fabs(exact.at[at]));
            if (d->activation && *d->activation && result->dtype != HT_F32)
                slack.at[at] += 0x1p-8 * fabs(exact.at[at]);
        }
        ht_rounding rounding = NEAREST;
        if (s->operation != MERGE_BLOCK && (i == 0 || d->contents[i] != F32_VALUES))
            rounding = s->options.common.rounding;
        stream.offset += (uint64_t)exact.count;
        rounding.stochastic = rounding.stochastic ? &stream : NULL;
        assert_rounded(result, exact, slack, rounding);
    }
}

static void check_refusal(const draft *d, ht_status status, const ledger *book, const char *name)
{
    bool ran_out = book->failing_request && book->requests >= book->failing_request;
    if (!d->doubtful && !d->faulty && !ran_out)
        fail_case("a sound call was refused: %s", ht_last_error());
    assert_int_equal(status == HT_NO_RESOURCES, ran_out);
    assert_in_range(status, HT_BAD_VALUE, HT_NO_RESOURCES);
    assert_refused(status, "the call", status, (const char *[]){name, NULL});
    assert_int_equal(d->sample->stream.offset, d->sample->first_offset);
}

static ht_status pack_weights(const draft *d, ht_context *context)
{
    sample *s = d->sample;
    ht_pack_options options = ht_pack_defaults();
    options.math = one_in(2) ? *d->math : HT_MATH_DEFAULT;
    options.compact = one_in(2);
    if (s->operation == CONV2D && one_in(2))
        options.geometry = s->options.conv2d.geometry;
    else if (s->operation == CONV2D)
        options.geometry.groups = s->options.conv2d.geometry.groups;
    note("packed for math %d, stride %" PRId64 "; ", options.math, options.geometry.stride[0]);
    ht_status status = pack_weight(context, s, &options);
    assert_int_equal(ht_packed_bytes(s->packed) > 0, status == HT_OK);
    return status;
}

static void check_acceptance(const draft *d, ht_context *context, sample *plain)
{
    sample *s = d->sample;
    if (d->faulty)
        fail_case("a faulty call was accepted");
    const ht_tensor *results[MOST_RESULTS + 1];
    list_results(s, results);
    assert_wrote_only(results);
    outcome first = outcome_of(s);
    restore_memory();

    int threads = (int)PICK(2, 3, 7);
    note("again on %d threads; ", threads);
    MUST(ht_set_num_threads(context, threads));
    MUST(call_sample(context, s));
    assert_wrote_only(results);
    assert_outcome(s, first);
    if (plain && s->arguments[0].low_bit) { /* whose bytes are the same on every target */
        restore_memory();
        MUST(call_sample(baseline, plain));
        assert_outcome(s, first);
    } else if (plain && s->operation == QUANTIZE) {
        compare_quantized(plain, s);
    } else if (plain) {
        compare_results(d, plain);
    }
}

static void make_call(const draft *d, bool packs, sample *plain)
{
    sample *s = d->sample;
    ledger book = {0};
    size_t widest = 0;
    ht_context_options options = ht_context_defaults();
    options.threads = 1;
    options.allocator = booked_allocator(&book);
    options.executor = backwards_executor(&widest);
    ht_context *context = new_context(options);
    book.failing_request = one_in(40) ? book.requests + (int)random_between(1, 3) : 0;

    remember_memory();
    ht_status status = packs ? pack_weights(d, context) : HT_OK;
    if (status != HT_OK) {
        check_refusal(d, status, &book, "ht_pack");
    } else if ((status = call_sample(context, s)) != HT_OK) {
        check_refusal(d, status, &book, s->name);
    } else {
        book.failing_request = 0;
        check_acceptance(d, context, plain);
    }
    ht_context_destroy(context);
    ht_packed_destroy(s->packed);
    assert_settled(&book);
    assert_in_range(book.peak, 0, MOST_SCRATCH);
}

void any_call(void)
{
    draft d = affordable_draft();
    sample *s = d.sample;
    bool wild_values = one_in(5), overlaps = one_in(5), malformed = one_in(20);
    d.wild |= wild_values;
    lay_out_tensors(&d);
    for (int i = 0; wild_values && i < s->count; i++)
        if (argument_of(s, i) && one_in(2))
            make_values_wild(&s->arguments[i]);
    d.doubtful |= d.wild && s->arguments[0].low_bit; /* which has no code for NaN */
    if (overlaps)
        overlap_two_arguments(&d);
    else if (malformed && argument_of(s, 0))
        malform_an_argument(&d);
    note("\n  wild %d; ", d.wild);

    /* A result may lie on the weights that a packed call no longer reads. */
    bool packs = has_weight(s) && !overlaps && one_in(2);
    make_call(&d, packs, has_plain_copy(&d) ? plain_copy(&d) : NULL);
}
