#include "conv/kernels/gather.h"

#include "simd/simd.h"

INLINE void copy_loosely(char *to, int64_t pitch, const char *from, int64_t step, int64_t rows,
                         size_t bytes)
{
    for (; rows >= 4; rows -= 4, to += 4 * pitch, from += 4 * step)
        UNROLLED_FOR (i, 4)
            memcpy(to + i * pitch, from + i * step, bytes);
    for (int64_t i = 0; i < rows; i++)
        memcpy(to + i * pitch, from + i * step, bytes);
}

static void gather_runs(char *to, int64_t pitch, int64_t rows, const char *from, int64_t step,
                        const ht_runs *given)
{
    ht_runs runs = *given;
    for (int64_t run = 0; run < runs.count; run++, to += runs.bytes) {
        const char *first = from + runs.run_starts[run];
        if (runs.bytes <= VECTOR_BYTES / 2)
            copy_loosely(to, pitch, first, step, rows, VECTOR_BYTES / 2);
        else if (runs.bytes <= VECTOR_BYTES)
            copy_loosely(to, pitch, first, step, rows, VECTOR_BYTES);
        for (int64_t row = 0; runs.bytes > VECTOR_BYTES && row < rows; row++)
            for (int64_t at = 0; at < runs.bytes; at += VECTOR_BYTES)
                store(to + row * pitch + at, load(first + row * step + at));
    }
}

const ht_gather_kernels HT_HERE(ht_gather_kernels) = {.gather_runs = gather_runs};
