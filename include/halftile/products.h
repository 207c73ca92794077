/* Linear layers, matrix products and convolution. A `bias` is [N], [E, N] or [O], or NULL. */
#ifndef HALFTILE_PRODUCTS_H
#define HALFTILE_PRODUCTS_H

#include <halftile/context.h>
#include <halftile/elementwise.h>
#include <halftile/quantized.h>
#include <halftile/tensor.h>

/* Weights prepared once: an immutable copy that threads may share. It lives in memory only, and
 * serves any context with the instruction set of the one that made it. */
typedef struct ht_packed ht_packed;

/* Linear weights in any of their forms. Set one, as in {.packed = w}. */
typedef struct ht_any_weights {
    const ht_tensor *tensor;
    const ht_quantized *quantized;
    const ht_packed *packed;
} ht_any_weights;

typedef struct ht_linear_options {
    size_t size;
    ht_rounding rounding;
    ht_math math;
    ht_activation activation;      /* default none */
    const ht_tensor *add;          /* broadcasts to `out`, and may be `out` itself; default NULL */
    ht_any_weights gate;           /* of w's shape, in any form and type; default none */
    const ht_tensor *gate_bias;    /* default NULL */
    const ht_tensor *output_scale; /* [N]; not with a gate or experts; default NULL */
} ht_linear_options;
HT_API ht_linear_options ht_linear_defaults(void);

/* out [..., N] = activation(x [..., K] times the transpose of w [N, K] + bias + add)
 *
 * An output_scale multiplies each column's f32 sums before the bias, so a batch norm or a layer
 * scale can be folded in without rounding the weights again.
 *
 * With a gate it is this, still rounded once:
 *
 *     activation(x gate' + gate_bias) * (x w' + bias + add)
 *
 * A tensor of weights may also be HT_I8 with scales. */
HT_API ht_status ht_linear(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                           const ht_tensor *w, const ht_tensor *bias,
                           const ht_linear_options *options);
HT_API ht_status ht_linear_packed(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                                  const ht_packed *w, const ht_tensor *bias,
                                  const ht_linear_options *options);

HT_API ht_status ht_linear_quantized(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                                     const ht_quantized *w, const ht_tensor *bias,
                                     const ht_linear_options *options);

/* A mixture of experts. Each row of out [..., top, N] is a linear layer, whose weights, biases and
 * gate are those of one expert in w [E, N, K]. `experts` [..., top] is HT_I32 or HT_I64, from 0 to
 * E - 1, and x is [..., K] or [..., top, K]. Experts that are not chosen are not read. */
HT_API ht_status ht_grouped_linear(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                                   ht_any_weights w, const ht_tensor *experts,
                                   const ht_tensor *bias, const ht_linear_options *options);

typedef struct ht_matmul_options {
    size_t size;
    ht_rounding rounding;
    ht_math math;
} ht_matmul_options;
HT_API ht_matmul_options ht_matmul_defaults(void);

/* out [..., M, N] = a [..., M, K] times b [..., K, N], as numpy.matmul: leading axes broadcast, and
 * a vector operand has no M or N, in itself or in `out`. */
HT_API ht_status ht_matmul(ht_context *context, const ht_tensor *out, const ht_tensor *a,
                           const ht_tensor *b, const ht_matmul_options *options);

/* Pairs are {height, width}. */
typedef struct ht_conv_geometry {
    int64_t stride[2];     /* default 1 */
    int64_t dilation[2];   /* default 1 */
    int64_t padding[2][2]; /* {{top, bottom}, {left, right}}; default 0 */
    int64_t groups;        /* default 1 */
} ht_conv_geometry;
/* On both sides of an axis: pad so that it has ceil(size / stride) outputs, any odd one last. */
#define HT_SAME_PADDING INT64_MIN

typedef struct ht_conv2d_options {
    size_t size;
    ht_rounding rounding;
    ht_math math;
    ht_activation activation; /* default none */
    const ht_tensor *add;     /* broadcasts to `out`, and may be `out` itself; default NULL */
    ht_conv_geometry geometry;
    const ht_tensor *output_scale; /* [O], as for ht_linear; default NULL */
} ht_conv2d_options;
HT_API ht_conv2d_options ht_conv2d_defaults(void);

/* out [N, OH, OW, O] = activation(x [N, H, W, C] correlated with w [O, KH, KW, C / groups] + bias +
 * add). Other orders, such as NCHW, are transposed views. */
HT_API ht_status ht_conv2d(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                           const ht_tensor *w, const ht_tensor *bias,
                           const ht_conv2d_options *options);
HT_API ht_status ht_conv2d_packed(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                                  const ht_packed *w, const ht_tensor *bias,
                                  const ht_conv2d_options *options);

/* The shape of ht_conv2d's result, or the error that it would give for these shapes. */
HT_API ht_status ht_conv2d_shape(int64_t out_shape[4], const int64_t x_shape[4],
                                 const int64_t w_shape[4], const ht_conv_geometry *geometry);

/* What the calls with a packed weight will ask for. One that asks for something else is refused. */
typedef struct ht_pack_options {
    size_t size;
    ht_math math;              /* the default, HT_MATH_DEFAULT, serves calls of any math */
    ht_conv_geometry geometry; /* default: one group, and HT_ANY stride, dilation and padding */
    /* Filters keep their values and, unless they are depthwise, their width, as linear weights
     * always do. Calls then make any int16 or Winograd form of them each time. Default false. */
    bool compact;
} ht_pack_options;
#define HT_ANY (INT64_MIN + 1)
HT_API ht_pack_options ht_pack_defaults(void);

/* Packs w [N, K] for ht_linear_packed, w [E, N, K] for ht_grouped_linear, or
 * w [O, KH, KW, C / groups] for ht_conv2d_packed. Linear weights keep their storage width. The
 * result may outlive `w` and the context. */
HT_API ht_status ht_pack(ht_context *context, ht_packed **packed, const ht_tensor *w,
                         const ht_pack_options *options);
HT_API ht_status ht_pack_quantized(ht_context *context, ht_packed **packed, const ht_quantized *w,
                                   const ht_pack_options *options);
/* out = the values of any packed weights, in their shape, with scales applied as by ht_cast. It
 * refuses filters that became int16, which only fast math without `compact` allows. */
HT_API ht_status ht_unpack(ht_context *context, const ht_tensor *out, const ht_packed *w,
                           const ht_cast_options *options);
/* out [T, K] = the values of `rows` [T] of w [N, K]; they are HT_I32 or HT_I64. So an output head
 * that is packed can serve as its model's embeddings too. */
HT_API ht_status ht_unpack_rows(ht_context *context, const ht_tensor *out, const ht_packed *w,
                                const ht_tensor *rows, const ht_cast_options *options);
/* The `codes` of packed weights of 4 to 8 bits, without any padding. For GGUF's formats that is all
 * of them. */
HT_API ht_status ht_unpack_codes(const ht_tensor *codes, const ht_packed *w);
HT_API size_t ht_packed_bytes(const ht_packed *packed);
/* NULL is ignored. */
HT_API void ht_packed_destroy(ht_packed *packed);

#endif
