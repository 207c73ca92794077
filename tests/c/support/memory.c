#include "memory.h"

#include "support.h"

#include <sys/mman.h>

/* A multiple of every page size, and wide enough to catch a read from the next row. */
#define GUARD_BYTES ((size_t)1 << 20)
#define PAGE_BYTES ((size_t)sysconf(_SC_PAGESIZE))

typedef struct allocation {
    struct allocation *next;
    max_align_t data[];
} allocation;

typedef struct region {
    struct region *next;
    char *pages, *watched, *copy;
    size_t page_bytes, bytes;
} region;

/* NULL without AddressSanitizer. */
__attribute__((weak)) void __asan_poison_memory_region(const volatile void *start, size_t bytes);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *start, size_t bytes);

static allocation *allocations;
static region *regions;

void *case_memory(size_t bytes)
{
    allocation *fresh = calloc(1, sizeof *fresh + bytes);
    if (!fresh)
        fail_case("no memory for %zu bytes", bytes);
    fresh->next = allocations;
    allocations = fresh;
    return fresh->data;
}

char *guarded_memory(size_t bytes, bool flush_with_end)
{
    size_t whole = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    char *map = mmap(NULL, whole + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (map == MAP_FAILED || /* qemu refuses an empty range */
        (whole > 0 && mprotect(map + GUARD_BYTES, whole, PROT_READ | PROT_WRITE) != 0))
        fail_case("could not map %zu bytes", bytes);
    region *fresh = case_memory(sizeof *fresh);
    char *pages = memset(map + GUARD_BYTES, 0xFF, whole);
    char *memory = pages + (flush_with_end ? whole - bytes : 0);
    *fresh = (region){regions, pages, .watched = pages, .page_bytes = whole, .bytes = whole};
    regions = fresh;
    if (__asan_poison_memory_region) {
        __asan_poison_memory_region(pages, whole);
        __asan_unpoison_memory_region(memory, bytes);
        fresh->watched = memory;
        fresh->bytes = bytes;
    }
    return memory;
}

void remember_memory(void)
{
    for (region *r = regions; r; r = r->next) {
        if (!r->copy)
            r->copy = case_memory(r->bytes);
        memcpy(r->copy, r->watched, r->bytes);
    }
}

void restore_memory(void)
{
    for (region *r = regions; r; r = r->next)
        if (r->copy)
            memcpy(r->watched, r->copy, r->bytes);
}

static void accept_changes(char *allowed, const region *r, const ht_tensor *result)
{
    uintptr_t start = (uintptr_t)result->data - (uintptr_t)r->watched;
    if (start >= r->bytes)
        return;
    int64_t bytes = type_bytes(result->dtype), count = count_of(shape_of(result));
    const int64_t *offsets = element_offsets(result);
    char *to = allowed + start;
    const char *from = r->watched + start;
    for (int64_t i = 0; i < count; i++)
        for (int64_t byte = offsets[i] * bytes; byte < (offsets[i] + 1) * bytes; byte++)
            to[byte] = from[byte];
}

void assert_wrote_only(const ht_tensor *const *results)
{
    for (region *r = regions; r; r = r->next) {
        if (!r->copy || memcmp(r->copy, r->watched, r->bytes) == 0)
            continue;
        char *allowed = memcpy(case_memory(r->bytes), r->copy, r->bytes);
        for (int i = 0; results[i]; i++)
            accept_changes(allowed, r, results[i]);
        if (memcmp(allowed, r->watched, r->bytes) == 0)
            continue;
        size_t byte = 0;
        while (allowed[byte] == r->watched[byte])
            byte++;
        fail_case("the call changed a byte that it must leave alone, at %p",
                  (void *)(r->watched + byte));
    }
}

void release_case_memory(void)
{
    for (; regions; regions = regions->next) {
        if (__asan_unpoison_memory_region)
            __asan_unpoison_memory_region(regions->pages, regions->page_bytes);
        munmap(regions->pages - GUARD_BYTES, regions->page_bytes + 2 * GUARD_BYTES);
    }
    while (allocations) {
        allocation *next = allocations->next;
        free(allocations);
        allocations = next;
    }
}
