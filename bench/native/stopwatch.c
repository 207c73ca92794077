/* Times the C calls that the Python binding makes, and weighs their scratch. The linker's --wrap
 * sends each one here. */
#define _POSIX_C_SOURCE 200809L

#include "stopwatch.h"

#include <malloc.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include <halftile/halftile.h>

/* Python sets and reads this. */
HT_API struct {
    int64_t repeats; /* of each call; 0 passes it straight through */
    int64_t nanoseconds;
} bench_stopwatch;

ht_context *bench_lent;
static _Atomic int64_t held_bytes;

static void *allocate(void *user, size_t bytes, size_t alignment)
{
    (void)user;
    void *memory = aligned_alloc(alignment, bytes);
    held_bytes += (int64_t)malloc_usable_size(memory);
    return memory;
}

static void release(void *user, void *memory)
{
    (void)user;
    held_bytes -= (int64_t)malloc_usable_size(memory);
    free(memory);
}

HT_API ht_status bench_lend_context(void);
/* Returns the bytes by which the context has grown. */
HT_API int64_t bench_end_loan(void);

ht_status bench_lend_context(void)
{
    ht_context_options options = ht_context_defaults();
    options.allocator = (ht_allocator){.allocate = allocate, .release = release};
    ht_status status = ht_context_create(&bench_lent, &options);
    held_bytes = 0;
    return status;
}

int64_t bench_end_loan(void)
{
    int64_t grown = held_bytes;
    ht_context_destroy(bench_lent);
    bench_lent = NULL;
    return grown;
}

int64_t bench_now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

#define TIMED(name, arguments, ...)                                                                \
    __typeof__(name) __real_##name, __wrap_##name;                                                 \
    ht_status __wrap_##name(ht_context *context, __VA_ARGS__)                                      \
    {                                                                                              \
        if (!bench_stopwatch.repeats)                                                              \
            return __real_##name arguments;                                                        \
        context = bench_lent ? bench_lent : context;                                               \
        ht_status status = HT_OK;                                                                  \
        int64_t start = bench_now();                                                               \
        for (int64_t i = 0; i < bench_stopwatch.repeats && status == HT_OK; i++)                   \
            status = __real_##name arguments;                                                      \
        bench_stopwatch.nanoseconds += bench_now() - start;                                        \
        return status;                                                                             \
    }

typedef const ht_tensor *view;

TIMED(ht_cast, (context, out, x, options), view out, view x, const ht_cast_options *options)
TIMED(ht_quantize, (context, out, x, options), view out, view x, const ht_quantize_options *options)
TIMED(ht_scaled_add, (context, x, y, a, b, options), view x, view y, float a, float b,
      const ht_scaled_add_options *options)
TIMED(ht_reduce, (context, out, partials, count, bias, options), view out, view partials,
      size_t count, view bias, const ht_reduce_options *options)
TIMED(ht_layer_norm, (context, out, x, weight, bias, options), view out, view x, view weight,
      view bias, const ht_norm_options *options)
TIMED(ht_rms_norm, (context, out, x, weight, options), view out, view x, view weight,
      const ht_norm_options *options)
TIMED(ht_rope, (context, out, x, cos, sin, options), view out, view x, view cos, view sin,
      const ht_rope_options *options)
TIMED(ht_softmax_block, (context, out, max, sum, scores, scale, options), view out, view max,
      view sum, view scores, float scale, const ht_softmax_block_options *options)
TIMED(ht_merge_block, (context, acc, acc_max, acc_sum, values, max, sum, first, last, options),
      view acc, view acc_max, view acc_sum, view values, view max, view sum, bool first, bool last,
      const ht_merge_block_options *options)
TIMED(ht_merge_attention, (context, out, lse, outs, lses, count, options), view out, view lse,
      view outs, view lses, size_t count, const ht_merge_attention_options *options)
TIMED(ht_attention, (context, out, q, k, v, options), view out, view q, view k, view v,
      const ht_attention_options *options)
TIMED(ht_append_kv, (context, k_cache, v_cache, k, v, options), view k_cache, view v_cache, view k,
      view v, const ht_append_options *options)
TIMED(ht_linear, (context, out, x, w, bias, options), view out, view x, view w, view bias,
      const ht_linear_options *options)
TIMED(ht_linear_packed, (context, out, x, w, bias, options), view out, view x, const ht_packed *w,
      view bias, const ht_linear_options *options)
TIMED(ht_linear_quantized, (context, out, x, w, bias, options), view out, view x,
      const ht_quantized *w, view bias, const ht_linear_options *options)
TIMED(ht_grouped_linear, (context, out, x, w, experts, bias, options), view out, view x,
      ht_any_weights w, view experts, view bias, const ht_linear_options *options)
TIMED(ht_matmul, (context, out, a, b, options), view out, view a, view b,
      const ht_matmul_options *options)
TIMED(ht_conv2d, (context, out, x, w, bias, options), view out, view x, view w, view bias,
      const ht_conv2d_options *options)
TIMED(ht_conv2d_packed, (context, out, x, w, bias, options), view out, view x, const ht_packed *w,
      view bias, const ht_conv2d_options *options)
