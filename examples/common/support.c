#include "support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define CACHE_LINE 64

typedef struct tensor_memory {
    struct tensor_memory *earlier;
    char bytes[];
} tensor_memory;

static tensor_memory *latest;

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

void check(ht_status status)
{
    if (status != HT_OK)
        fail("%s", ht_last_error());
}

void *allocate(int64_t count, size_t size)
{
    void *memory = calloc(count ? (size_t)count : 1, size);
    if (!memory)
        fail("out of memory");
    return memory;
}

static void free_tensors(void)
{
    while (latest) {
        tensor_memory *earlier = latest->earlier;
        free(latest);
        latest = earlier;
    }
}

ht_tensor new_tensor(ht_dtype dtype, int rank, const int64_t *shape)
{
    ht_tensor tensor = ht_view(NULL, dtype, rank, shape);
    size_t bytes = (size_t)element_count(tensor) * ht_dtype_size(dtype);
    tensor_memory *memory = allocate(1, sizeof *memory + CACHE_LINE + bytes);
    if (!latest)
        atexit(free_tensors);
    memory->earlier = latest;
    latest = memory;
    /* Any alignment works, but whole cache lines are faster. */
    tensor.data = memory->bytes + -(uintptr_t)memory->bytes % CACHE_LINE;
    return tensor;
}

int64_t element_count(ht_tensor tensor)
{
    int64_t count = 1;
    for (int axis = 0; axis < tensor.rank; axis++)
        count *= tensor.shape[axis];
    return count;
}

ht_tensor by_head(ht_tensor tensor, int64_t heads)
{
    int64_t tokens = tensor.shape[0], size = tensor.shape[1] / heads;
    return ht_transpose(ht_view3(tensor.data, tensor.dtype, tokens, heads, size), 0, 1);
}

double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
