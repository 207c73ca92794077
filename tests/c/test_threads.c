/* Results do not depend on threads, or on the state that the calling thread is in. */
#include "support/hooks.h"
#include "support/samples.h"
#include "support/support.h"

#include <fenv.h>
#include <pthread.h>

#ifdef __has_feature
#define UNDER_TSAN __has_feature(thread_sanitizer)
#elif defined(__SANITIZE_THREAD__)
#define UNDER_TSAN true
#else
#define UNDER_TSAN false
#endif

/* The step is prime to OPERATIONS, and brings the heavy ones early in a run at low effort. */
static operation this_operation(void)
{
    return (ATTENTION + case_index * 7) % OPERATIONS;
}

static sample *this_sample(void)
{
    sample *s = large_sample(this_operation());
    if (one_in(3))
        MUST(pack_sample(target, s));
    note("packed %d; ", s->packed != NULL);
    return s;
}

static void assert_same_outcome(ht_context *context, sample *s, outcome expected)
{
    MUST(call_sample(context, s));
    assert_outcome(s, expected);
    restore_memory();
}

static void check_thread_counts(sample *s)
{
    outcome expected = expected_outcome(s);
    ht_context *context = context_with_threads(1);
    const int counts[] = {2, 7, 3};
    for (int i = 0; i < COUNT_OF(counts); i++) {
        note("%d threads; ", counts[i]);
        MUST(ht_set_num_threads(context, counts[i]));
        assert_same_outcome(context, s, expected);
    }
    ht_context_destroy(context);
    ht_packed_destroy(s->packed);
}

static void the_thread_count_changes_no_bit(void)
{
    check_thread_counts(this_sample());
}

static void a_sum_that_depends_on_its_order(void)
{
    int64_t depth = case_index ? 1 << 17 : 4096;
    array x = filled(SHAPE(1, depth), 1);
    x.at[0] = 0x1p24;
    x.at[depth - 1] = -0x1p24;
    sample *s = small_sample(MATMUL);
    s->arguments[0].tensor = dense_result(HT_F32, SHAPE(1, 1));
    s->arguments[1].tensor = dense_input(HT_F32, x);
    s->arguments[2].tensor = dense_input(HT_F32, filled(SHAPE(depth, 1), 1));
    check_thread_counts(s);
}

/* Threads share out the columns of a few rows, which must not move the cuts along the depth. */
static void a_few_rows_times_dense_weights(void)
{
    int64_t rows = random_between(1, 12), depth = random_between(300, 700);
    int64_t columns = random_between(90, 400);
    bool along_rows = one_in(3);
    sample *s = small_sample(MATMUL);
    s->arguments[0].tensor = dense_result(HT_F32, SHAPE(rows, columns));
    s->arguments[1].tensor = dense_input(random_type(), normal_array(SHAPE(rows, depth), 1));
    extents stored = along_rows ? SHAPE(columns, depth) : SHAPE(depth, columns);
    ht_tensor b = dense_input(random_type(), normal_array(stored, 1));
    s->arguments[2].tensor = along_rows ? ht_transpose(b, 0, 1) : b;
    note_tensor("a", &s->arguments[1].tensor);
    note_tensor("b", &s->arguments[2].tensor);
    check_thread_counts(s);
}

/* Filters in PyTorch's order are packed during the call, and a task must start at a panel. */
static void a_few_pixels_times_filters_that_need_packing(void)
{
    int64_t pixels = random_between(1, 3), filters = random_between(200, 900);
    sample *s = small_sample(CONV2D);
    ht_tensor w = dense_input(random_type(), normal_array(SHAPE(filters, 32, 3, 3), 1));
    s->arguments[0].tensor = dense_result(HT_F32, SHAPE(1, 1, pixels, filters));
    s->arguments[1].tensor = dense_input(HT_F16, normal_array(SHAPE(1, 3, pixels + 2, 32), 1));
    s->arguments[2].tensor = ht_transpose(ht_transpose(w, 1, 2), 2, 3);
    s->arguments[3].missing = true;
    check_thread_counts(s);
}

static size_t check_executor(sample *s, int threads)
{
    size_t widest = 0;
    ht_context_options options = ht_context_defaults();
    options.threads = threads;
    options.executor = backwards_executor(&widest);
    ht_context *context = new_context(options);
    assert_same_outcome(context, s, expected_outcome(s));
    assert_in_range(widest, 0, threads);
    ht_context_destroy(context);
    ht_packed_destroy(s->packed);
    return widest;
}

static void the_callers_executor_changes_no_bit(void)
{
    check_executor(this_sample(), (int)PICK(2, 5, 64, HT_MAX_THREADS));
}

static void one_head_uses_every_thread(void)
{
    int64_t queries = (const int64_t[]){1, 32, 512}[case_index], keys = queries > 32 ? 512 : 8192;
    sample *s = small_sample(ATTENTION);
    s->arguments[0].tensor = dense_result(HT_F16, SHAPE(queries, 64));
    s->arguments[1].tensor = dense_result(HT_F32, SHAPE(queries));
    for (int i = 2; i < 5; i++)
        s->arguments[i].tensor = dense_input(HT_F16, zeros(SHAPE(i == 2 ? queries : keys, 64)));
    assert_int_equal(check_executor(s, 4), 4);
}

/* ViT-B/16, a causal prompt, and decoding on two key heads. */
static void attention_plans_for_many_cores(void)
{
    const struct {
        int64_t heads, key_heads, queries, keys;
    } shapes[] = {{12, 12, 197, 197}, {9, 3, 512, 512}, {16, 2, 1, 16384}};
    int64_t heads = shapes[case_index].heads, queries = shapes[case_index].queries;
    extents cache = SHAPE(shapes[case_index].key_heads, shapes[case_index].keys, 64);
    ht_tensor q = dense_input(HT_BF16, normal_array(SHAPE(heads, queries, 64), 1));
    ht_tensor k = dense_input(HT_BF16, normal_array(cache, 1));
    ht_tensor out = dense_result(HT_BF16, shape_of(&q));
    ht_attention_options attention = ht_attention_defaults();
    attention.causal = case_index == 1;
    MUST(ht_attention(target, &out, &q, &k, &k, &attention));
    const char *expected = bytes_of(&out);

    size_t widest = 0;
    ht_context_options options = ht_context_defaults();
    options.isa = ht_isa(target);
    options.threads = 64;
    options.executor = backwards_executor(&widest);
    ht_context *context = new_context(options);
    out = dense_result(HT_BF16, shape_of(&q));
    MUST(ht_attention(context, &out, &q, &k, &k, &attention));
    ht_context_destroy(context);
    assert_has_bytes(&out, expected);
    assert_in_range(widest, 56, 64);
}

enum {
    CALLERS = 4
};

typedef struct caller {
    ht_context *context;
    sample *sample;
    pthread_barrier_t *start;
    ht_status status;
} caller;

static void *make_call(void *job)
{
    caller *c = job;
    pthread_barrier_wait(c->start);
    c->status = call_sample(c->context, c->sample);
    return NULL;
}

static void call_at_once(ht_context *context, sample *const samples[CALLERS])
{
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, CALLERS + 1);
    pthread_t threads[CALLERS];
    caller callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        callers[i] = (caller){context, samples[i], &start, HT_BAD_VALUE};
        assert_int_equal(pthread_create(&threads[i], NULL, make_call, &callers[i]), 0);
    }
    pthread_barrier_wait(&start);
    ht_status resized = ht_set_num_threads(context, (int)random_between(2, 4));
    ht_release_scratch(context);
    for (int i = 0; i < CALLERS; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&start);
    assert_int_equal(resized, HT_OK);
    for (int i = 0; i < CALLERS; i++)
        assert_int_equal(callers[i].status, HT_OK);
}

static void concurrent_calls_on_the_default_context(void)
{
    sample *samples[CALLERS];
    outcome expected[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        samples[i] = large_sample((case_index * CALLERS + i) % OPERATIONS);
        expected[i] = expected_outcome(samples[i]);
    }
    call_at_once(NULL, samples);
    for (int i = 0; i < CALLERS; i++)
        assert_outcome(samples[i], expected[i]);
}

static void threads_share_a_packed_weight(void)
{
    sample *first = large_sample(case_index % 2 ? CONV2D : LINEAR), *samples[CALLERS];
    first->options.common.rounding = NEAREST;
    MUST(pack_sample(target, first));
    const ht_tensor *out = &first->arguments[0].tensor;
    for (int i = 0; i < CALLERS; i++) {
        samples[i] = memcpy(case_memory(sizeof *first), first, sizeof *first);
        samples[i]->arguments[0].tensor = dense_result(out->dtype, shape_of(out));
    }
    /* These come first, so they would race to finish anything that packing left undone. */
    ht_context *context = context_with_threads(2);
    call_at_once(context, samples);
    ht_context_destroy(context);
    outcome expected = expected_outcome(first);
    for (int i = 0; i < CALLERS; i++)
        assert_has_bytes(&samples[i]->arguments[0].tensor, expected.bytes[0]);
    ht_packed_destroy(first->packed);
}

static void threads_share_a_stream(void)
{
    enum {
        COUNT = 20000
    };
    ht_stream stream = {.seed = random_bits()};
    sample *samples[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        samples[i] = small_sample(CAST);
        samples[i]->arguments[0].tensor = dense_result(HT_E4M3FN, SHAPE(COUNT));
        samples[i]->arguments[1].tensor = dense_input(HT_F32, filled(SHAPE(COUNT), 1.0625));
        samples[i]->options.cast.rounding.stochastic = &stream;
    }
    call_at_once(NULL, samples);
    assert_int_equal(stream.offset, CALLERS * COUNT);
    for (int i = 0; i < CALLERS; i++)
        for (int j = 0; j < i; j++)
            assert_memory_not_equal(samples[i]->arguments[0].tensor.data,
                                    samples[j]->arguments[0].tensor.data, COUNT);
}

typedef struct inheritance {
    ht_context *context;
    sample *sample;
    outcome expected;
} inheritance;

static void repeat_the_call(void *job)
{
    inheritance *from_parent = job;
    assert_same_outcome(from_parent->context, from_parent->sample, from_parent->expected);
    ht_context_destroy(from_parent->context);
}

static void a_context_works_after_fork(void)
{
    if (is_emulated() || UNDER_TSAN)
        skip_test("qemu and ThreadSanitizer cannot start threads in a threaded program's child");
    inheritance job = {case_index % 2 ? context_with_threads(3) : NULL, this_sample(), {{0}, 0}};
    MUST(ht_set_num_threads(job.context, 3));
    job.expected = expected_outcome(job.sample);
    assert_same_outcome(job.context, job.sample, job.expected);
    in_child(repeat_the_call, &job);
    repeat_the_call(&job);
    ht_packed_destroy(job.sample->packed);
}

/* The register that holds the rounding and flush-to-zero modes, less any exception flags. */
#ifdef __x86_64__
#define FLUSH_TO_ZERO 0x8040u

static uint64_t float_mode(void)
{
    return __builtin_ia32_stmxcsr() & ~0x3Fu;
}

static void set_float_mode(uint64_t mode)
{
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#else
#define FLUSH_TO_ZERO 0x1000000u

static uint64_t float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#endif

/* The context's threads start during the call, and so inherit the mode. */
static void call_in_mode(sample *s, int rounding, bool flush, bool repack)
{
    note("rounding mode %#x, flush %d; ", (unsigned)rounding, flush);
    ht_context *context = context_with_threads(2);
    uint64_t usual = float_mode();
    fesetround(rounding);
    uint64_t odd = float_mode() | (flush ? FLUSH_TO_ZERO : 0);
    set_float_mode(odd);
    ht_status packed = repack ? pack_sample(context, s) : HT_OK, called = call_sample(context, s);
    uint64_t after_success = float_mode();
    ht_status refused = ht_cast(context, NULL, NULL, NULL);
    uint64_t after_refusal = float_mode();
    fesetround(FE_TONEAREST);
    set_float_mode(usual);

    ht_context_destroy(context);
    assert_true(packed == HT_OK && called == HT_OK && refused == HT_BAD_VALUE);
    assert_int_equal(after_success, odd);
    assert_int_equal(after_refusal, odd);
}

static void the_callers_float_mode_changes_no_bit(void)
{
    sample *s = this_sample();
    outcome expected = expected_outcome(s);
    ht_packed_destroy(s->packed);
    call_in_mode(s, (int)PICK(FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO), !one_in(4),
                 s->packed != NULL);
    assert_outcome(s, expected);
    ht_packed_destroy(s->packed);
}

static void flush_to_zero_spares_subnormals(void)
{
    sample *s = small_sample(CAST);
    s->arguments[0].tensor = dense_result(HT_BF16, SHAPE(70001));
    s->arguments[1].tensor = dense_input(HT_F32, filled(SHAPE(70001), 0x1p-130));
    call_in_mode(s, FE_TONEAREST, true, false);
    assert_values(&s->arguments[0].tensor, filled(SHAPE(70001), 0x1p-130));
}

int main(int argc, char **argv)
{
    const test kernels[] = {
        RANDOM(the_thread_count_changes_no_bit, 5 * OPERATIONS),
        EACH(a_sum_that_depends_on_its_order, 2),
        RANDOM(a_few_rows_times_dense_weights, 12),
        RANDOM(a_few_pixels_times_filters_that_need_packing, 4),
        RANDOM(the_callers_executor_changes_no_bit, 3 * OPERATIONS),
        EACH(one_head_uses_every_thread, 3),
        EACH(attention_plans_for_many_cores, 3),
        RANDOM(threads_share_a_packed_weight, 4),
        RANDOM(the_callers_float_mode_changes_no_bit, 3 * OPERATIONS),
        ONCE(flush_to_zero_spares_subnormals),
    };
    /* These use the default context, which has the library's own choice of target. */
    const test sharing[] = {
        RANDOM(concurrent_calls_on_the_default_context, OPERATIONS),
        RANDOM(threads_share_a_stream, 5),
        RANDOM(a_context_works_after_fork, OPERATIONS),
    };
    return run_on_every_target(kernels, COUNT_OF(kernels), argc, argv) |
           run_on_one_target(sharing, COUNT_OF(sharing), argc, argv);
}
