#include "hooks.h"

#include "support.h"

#include <malloc.h>

static void *allocate(void *user, size_t bytes, size_t alignment)
{
    ledger *book = user;
    int request = ++book->requests, failing = book->failing_request;
    if (request == failing || (book->keeps_failing && failing && request > failing))
        return NULL;
    if (alignment == 0 || (alignment & (alignment - 1)) != 0 || bytes % alignment != 0)
        book->misaligned = true;
    void *memory = aligned_alloc(alignment, bytes);
    if (!memory)
        return NULL;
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

ht_allocator booked_allocator(ledger *book)
{
    return (ht_allocator){allocate, release, book};
}

void assert_settled(const ledger *book)
{
    assert_int_equal(book->live, 0);
    assert_false(book->misaligned);
}

static void run_backwards(void *user, size_t count, void (*task)(void *, size_t), void *job)
{
    size_t *widest = user;
    *widest = count > *widest ? count : *widest;
    while (count--)
        task(job, count);
}

ht_executor backwards_executor(size_t *widest)
{
    return (ht_executor){run_backwards, widest};
}
