/* What operations ask of the caller's allocator, and what they do when it or a thread fails. */
#include "support/hooks.h"
#include "support/samples.h"
#include "support/support.h"

#include <errno.h>
#include <pthread.h>

static ht_context_options booked_in(ledger *book, int threads)
{
    ht_context_options options = ht_context_defaults();
    options.isa = ht_isa(target);
    options.threads = threads;
    options.allocator = booked_allocator(book);
    return options;
}

static void a_warm_call_allocates_nothing(void)
{
    ledger book = {0};
    ht_context *context = new_context(booked_in(&book, (int)random_between(1, 3)));
    sample *s = large_sample(case_index % OPERATIONS), *smaller = small_sample(s->operation);
    if (one_in(2))
        MUST(pack_sample(context, s));
    outcome expected = expected_outcome(s);
    int requests = 0;
    for (int round = 0; round < 2; round++) {
        requests = book.requests;
        MUST(call_sample(context, s));
        assert_outcome(s, expected);
        restore_memory();
        MUST(call_sample(context, smaller));
    }
    assert_int_equal(book.requests, requests);
    ht_context_destroy(context);
    ht_packed_destroy(s->packed);
    assert_settled(&book);
}

static void scratch_can_be_released(void)
{
    ledger book = {0};
    ht_context *context = new_context(booked_in(&book, 1));
    size_t bare = book.bytes;
    sample *s = large_sample(case_index % OPERATIONS);
    outcome expected = expected_outcome(s);
    for (int round = 0; round < 2; round++) {
        MUST(call_sample(context, s));
        assert_outcome(s, expected);
        restore_memory();
        ht_release_scratch(context);
        assert_int_equal(book.bytes, bare);
    }
    ht_context_destroy(context);
    assert_settled(&book);
}

/* The linker sends the library's calls of pthread_create here. */
static struct {
    int requests;
    int failing_request; /* counted from 1, and those after it fail too; 0 for none */
    int started;
} threads;
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *job)
{
    if (++threads.requests >= threads.failing_request && threads.failing_request)
        return EAGAIN;
    threads.started++;
    return __real_pthread_create(thread, attributes, run, job);
}

typedef struct trial {
    sample *sample;
    bool packs;
    outcome expected;
    ledger book;
    int refusals;
} trial;

static trial new_trial(void)
{
    trial t = {.sample = large_sample(OPERATIONS - 1 - case_index % OPERATIONS),
               .packs = case_index / OPERATIONS % 2 == 0};
    if (t.packs)
        MUST(pack_sample(target, t.sample));
    t.expected = expected_outcome(t.sample);
    ht_packed_destroy(t.sample->packed);
    return t;
}

/* True if the status calls for another try, for which the shortage is over. */
static bool ran_out(ht_status status, trial *t)
{
    if (status == HT_OK)
        return false;
    assert_refused(status, "the call", HT_NO_RESOURCES, (const char *[]){"memory", NULL});
    assert_int_equal(t->sample->stream.offset, 0);
    t->book.failing_request = 0;
    t->refusals++;
    return true;
}

static void run_trial(trial *t, int workers)
{
    sample *s = t->sample;
    ht_context_options options = booked_in(&t->book, workers);
    ht_context *context = NULL;
    s->stream.offset = 0;
    t->refusals = 0;
    if (ran_out(ht_context_create(&context, &options), t))
        MUST(ht_context_create(&context, &options));
    if (t->packs && ran_out(pack_sample(context, s), t))
        MUST(pack_sample(context, s));
    if (ran_out(call_sample(context, s), t))
        MUST(call_sample(context, s));
    assert_outcome(s, t->expected);
    restore_memory();
    ht_context_destroy(context);
    ht_packed_destroy(s->packed);
    assert_settled(&t->book);
}

static void each_allocation_fails_in_turn(void)
{
    trial t = new_trial();
    for (int failing = 1; failing == 1 || t.book.requests >= failing - 1; failing++) {
        note("request %d fails; ", failing);
        t.book = (ledger){.failing_request = failing, .keeps_failing = one_in(2)};
        run_trial(&t, 3);
        /* The first is for the context. A call does without a thread that has no memory. */
        assert_in_range(t.refusals, failing == 1, t.book.requests >= failing);
    }
}

static void each_thread_fails_in_turn(void)
{
    trial t = new_trial();
    for (int failing = 1; failing < 4; failing++) {
        note("thread %d fails; ", failing);
        threads.requests = 0;
        threads.failing_request = failing;
        run_trial(&t, 4);
        threads.failing_request = 0;
        assert_int_equal(t.refusals, 0);
    }
}

static void a_thread_that_failed_starts_in_a_later_call(void)
{
    ht_context *context = context_with_threads(3);
    ht_tensor x = dense_input(HT_F32, filled(SHAPE(1 << 20), 3));
    threads.started = 0;
    for (int allowed = 0; allowed < 3; allowed++) {
        ht_tensor out = dense_result(HT_F16, SHAPE(1 << 20));
        threads.failing_request = threads.requests + 1 + allowed - threads.started;
        ht_status status = ht_cast(context, &out, &x, NULL);
        threads.failing_request = 0;
        MUST(status);
        assert_values(&out, values_of(&x));
        assert_int_equal(threads.started, allowed);
    }
    ht_context_destroy(context);
}

/* The most memory held during a call on one thread, with f16 zeros of the given shapes. */
static size_t peak_bytes(operation op, const extents *shapes, int count)
{
    sample *s = small_sample(op);
    for (int i = 0, given = 0; i < s->count; i++) {
        s->arguments[i].missing = s->arguments[i].optional;
        if (!s->arguments[i].optional && given < count) {
            extents shape = shapes[given++];
            s->arguments[i].tensor =
                ht_view(case_memory((size_t)count_of(shape) * 2), HT_F16, shape.rank, shape.n);
        }
    }
    ledger book = {0};
    ht_context *context = new_context(booked_in(&book, 1));
    MUST(call_sample(context, s));
    ht_context_destroy(context);
    return book.peak;
}
#define PEAK_BYTES(op, ...)                                                                        \
    peak_bytes(op, (extents[]){__VA_ARGS__}, COUNT_OF(((extents[]){__VA_ARGS__})))

static size_t attention_bytes(int64_t queries, int64_t keys)
{
    return PEAK_BYTES(ATTENTION, SHAPE(queries, 16), SHAPE(queries, 16), SHAPE(keys, 16),
                      SHAPE(keys, 16));
}

static void attention_scratch_is_linear(void)
{
    assert_in_range(attention_bytes(512, 4096), 0, 512 * 4096);
    assert_in_range(attention_bytes(64, 16384), 0, attention_bytes(64, 4096) * 9 / 2);
}

static void no_operand_is_copied_whole_to_f32(void)
{
    const extents tall = SHAPE(4096, 512), wide = SHAPE(512, 4096), image = SHAPE(2, 256, 256, 16);
    size_t half_a_copy = (size_t)count_of(tall) * sizeof(float) / 2, peak = 0;
    switch (case_index) {
    case 0: peak = PEAK_BYTES(CAST, tall, tall); break;
    case 1: peak = PEAK_BYTES(LAYER_NORM, tall, tall); break;
    case 2: peak = PEAK_BYTES(LINEAR, SHAPE(4096, 32), tall, SHAPE(32, 512)); break;
    case 3: peak = PEAK_BYTES(LINEAR, SHAPE(32, 4096), SHAPE(32, 512), tall); break;
    case 4: peak = PEAK_BYTES(MATMUL, SHAPE(32, 4096), SHAPE(32, 512), wide); break;
    default: peak = PEAK_BYTES(CONV2D, SHAPE(2, 254, 254, 8), image, SHAPE(8, 3, 3, 16));
    }
    assert_in_range(peak, 0, half_a_copy);
}

int main(int argc, char **argv)
{
    const test kernels[] = {
        RANDOM(a_warm_call_allocates_nothing, 2 * OPERATIONS),
        RANDOM(scratch_can_be_released, OPERATIONS),
        RANDOM(each_allocation_fails_in_turn, OPERATIONS + 4),
        ONCE(attention_scratch_is_linear),
        RANDOM(no_operand_is_copied_whole_to_f32, 6),
    };
    const test pool[] = {
        RANDOM(each_thread_fails_in_turn, OPERATIONS + 4),
        ONCE(a_thread_that_failed_starts_in_a_later_call),
    };
    return run_on_every_target(kernels, COUNT_OF(kernels), argc, argv) |
           run_on_one_target(pool, COUNT_OF(pool), argc, argv);
}
