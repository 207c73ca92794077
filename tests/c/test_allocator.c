/* What operations ask of the caller's allocator, and what they do when it fails. */
#include "support/samples.h"
#include "support/support.h"

#include <malloc.h>

typedef struct ledger {
    _Atomic int requests, live;
    _Atomic size_t bytes, peak;
    int failing_request; /* counted from 1; 0 for none */
    _Atomic bool misaligned;
} ledger;

static void *allocate(void *user, size_t bytes, size_t alignment)
{
    ledger *book = user;
    if (++book->requests == book->failing_request)
        return NULL;
    if (alignment == 0 || (alignment & (alignment - 1)) != 0 || bytes % alignment != 0)
        book->misaligned = true;
    void *memory = aligned_alloc(alignment, bytes);
    /* Scratch that is read before it is written then shows as NaN. */
    memset(memory, 0xFF, bytes);
    book->live++;
    book->bytes += malloc_usable_size(memory);
    if (book->bytes > book->peak)
        book->peak = book->bytes;
    return memory;
}

static void release(void *user, void *memory)
{
    ledger *book = user;
    book->live--;
    book->bytes -= malloc_usable_size(memory);
    free(memory);
}

static ht_context_options booked_in(ledger *book, int threads)
{
    ht_context_options options = ht_context_defaults();
    options.isa = ht_isa(target);
    options.threads = threads;
    options.allocator = (ht_allocator){allocate, release, book};
    return options;
}

static void assert_settled(const ledger *book)
{
    assert_int_equal(book->live, 0);
    assert_false(book->misaligned);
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

/* True if the status calls for another try. */
static bool ran_out(ht_status status, const sample *s)
{
    if (status == HT_OK)
        return false;
    assert_refused(status, "the call", HT_NO_RESOURCES, (const char *[]){"memory", NULL});
    assert_int_equal(s->stream.offset, 0);
    return true;
}

/* Returns how many requests were made. */
static int run_with_a_failure(sample *s, bool packs, int failing_request, outcome expected)
{
    ledger book = {.failing_request = failing_request};
    ht_context_options options = booked_in(&book, 3);
    ht_context *context = NULL;
    s->stream.offset = 0;
    if (ran_out(ht_context_create(&context, &options), s))
        MUST(ht_context_create(&context, &options));
    if (packs && ran_out(pack_sample(context, s), s))
        MUST(pack_sample(context, s));
    if (ran_out(call_sample(context, s), s))
        MUST(call_sample(context, s));
    assert_outcome(s, expected);
    restore_memory();
    ht_context_destroy(context);
    ht_packed_destroy(s->packed);
    assert_settled(&book);
    return book.requests;
}

static void each_allocation_fails_in_turn(void)
{
    sample *s = large_sample(OPERATIONS - 1 - case_index % OPERATIONS);
    bool packs = case_index / OPERATIONS % 2 == 0;
    if (packs)
        MUST(pack_sample(target, s));
    outcome expected = expected_outcome(s);
    ht_packed_destroy(s->packed);
    for (int failing = 1; run_with_a_failure(s, packs, failing, expected) >= failing; failing++)
        note("survived %d; ", failing);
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
    const test tests[] = {
        RANDOM(a_warm_call_allocates_nothing, 2 * OPERATIONS),
        RANDOM(each_allocation_fails_in_turn, OPERATIONS + 4),
        ONCE(attention_scratch_is_linear),
        RANDOM(no_operand_is_copied_whole_to_f32, 6),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
