/* What the example programs share. They stop at the first error, with one line that names it. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <halftile/halftile.h>

/* The rank and shape arguments of ht_view and new_tensor. */
#define SHAPE(...)                                                                                 \
    (int)(sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t)), (int64_t[])                           \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }

__attribute__((format(printf, 1, 2), noreturn)) void fail(const char *format, ...);
/* Fails with the library's message. */
void check(ht_status status);
/* Zeroed; the caller frees it. */
void *allocate(int64_t count, size_t size);

/* A dense tensor of zeros, whose memory is freed at exit. */
ht_tensor new_tensor(ht_dtype dtype, int rank, const int64_t *shape);
int64_t element_count(ht_tensor tensor);
/* A dense [tokens, heads * size] seen as [heads, tokens, size]. */
ht_tensor by_head(ht_tensor tensor, int64_t heads);

/* A monotonic clock. */
double seconds(void);

#endif
