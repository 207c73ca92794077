/* Times the C calls that the Python binding makes. The linker's --wrap sends each one here. */
#define _POSIX_C_SOURCE 200809L

#include <time.h>

#include <halftile/halftile.h>

/* Python sets and reads this. */
HT_API struct {
    int64_t repeats; /* of each call; 0 passes it straight through */
    int64_t nanoseconds;
} bench_stopwatch;

static int64_t now(void)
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
        ht_status status = HT_OK;                                                                  \
        int64_t start = now();                                                                     \
        for (int64_t i = 0; i < bench_stopwatch.repeats && status == HT_OK; i++)                   \
            status = __real_##name arguments;                                                      \
        bench_stopwatch.nanoseconds += now() - start;                                              \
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
TIMED(ht_softmax_block, (context, out, max, sum, scores, scale, options), view out, view max,
      view sum, view scores, float scale, const ht_softmax_block_options *options)
TIMED(ht_merge_block, (context, acc, acc_max, acc_sum, values, max, sum, first, last, options),
      view acc, view acc_max, view acc_sum, view values, view max, view sum, bool first, bool last,
      const ht_merge_block_options *options)
TIMED(ht_merge_attention, (context, out, lse, outs, lses, count, options), view out, view lse,
      view outs, view lses, size_t count, const ht_merge_attention_options *options)
TIMED(ht_attention, (context, out, q, k, v, options), view out, view q, view k, view v,
      const ht_attention_options *options)
TIMED(ht_linear, (context, out, x, w, bias, options), view out, view x, view w, view bias,
      const ht_linear_options *options)
TIMED(ht_linear_packed, (context, out, x, w, bias, options), view out, view x, const ht_packed *w,
      view bias, const ht_linear_options *options)
TIMED(ht_matmul, (context, out, a, b, options), view out, view a, view b,
      const ht_matmul_options *options)
TIMED(ht_conv2d, (context, out, x, w, bias, options), view out, view x, view w, view bias,
      const ht_conv2d_options *options)
TIMED(ht_conv2d_packed, (context, out, x, w, bias, options), view out, view x, const ht_packed *w,
      view bias, const ht_conv2d_options *options)
