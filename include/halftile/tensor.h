/* Tensors are borrowed views: the library never owns, keeps or frees their memory. */
#ifndef HALFTILE_TENSOR_H
#define HALFTILE_TENSOR_H

#include <halftile/base.h>

#define HT_MAX_RANK 8

typedef enum ht_dtype {
    HT_NO_TYPE, /* marks a view that a helper below could not make; every operation refuses it */

    /* The value types. */
    HT_F32,
    HT_F16,
    HT_BF16,
    HT_E4M3FN,   /* OCP: up to 448, no infinity */
    HT_E5M2,     /* OCP: up to 57344, with infinity */
    HT_E4M3FNUZ, /* the IPU's F143: up to 240, no infinity, no -0 */
    HT_E5M2FNUZ, /* the IPU's F152: up to 57344, no infinity, no -0 */

    HT_E8M0 = 32, /* scales only: 2^(byte - 127), and 0xFF is NaN */
    HT_BOOL,      /* masks only: one byte, non-zero attends */
    HT_I32,       /* lengths and offsets */
    HT_I64,
    HT_I8, /* quantized codes: written by ht_quantize, and read with their scales */
    HT_U8, /* the codes and zero points of an ht_quantized */
} ht_dtype;

/* The element at index i is multiplied by the scale at
 * sum over axes a of ((i[a] + origin[a]) / block[a]) * strides[a]. */
typedef struct ht_scales {
    void *data;     /* NULL when the tensor has no scales */
    ht_dtype dtype; /* HT_F32, HT_F16, HT_BF16 or HT_E8M0 */
    uint32_t cut;   /* non-zero once a slice shares a scale with elements outside it */
    int64_t strides[HT_MAX_RANK]; /* in scales; 0 shares one scale along the whole axis */
    int64_t block[HT_MAX_RANK];   /* elements per scale, at least 1 */
    int64_t origin[HT_MAX_RANK];  /* where in its block the first element lies */
} ht_scales;

typedef struct ht_tensor {
    void *data; /* the element at index 0, at any alignment */
    ht_dtype dtype;
    int32_t rank;
    int64_t shape[HT_MAX_RANK];
    int64_t strides[HT_MAX_RANK]; /* in elements; zero and negative are legal */
    ht_scales scales;
} ht_tensor;

/* "float16", "float8_e4m3fn" and so on, as NumPy and PyTorch spell them; NULL for no type. */
HT_API const char *ht_dtype_name(ht_dtype dtype);
/* The reverse; HT_NO_TYPE for an unknown name. */
HT_API ht_dtype ht_dtype_from_name(const char *name);
/* The bytes in one element; 0 for no type. */
HT_API size_t ht_dtype_size(ht_dtype dtype);

/* The helpers that return a tensor give one of HT_NO_TYPE when their arguments are bad, or are such
 * a tensor, so a chain of them needs no checks: the operation at its end reports the cause. */

/* Dense row-major views. */
HT_API ht_tensor ht_view(const void *data, ht_dtype dtype, int rank, const int64_t *shape);
HT_API ht_tensor ht_view1(const void *data, ht_dtype dtype, int64_t n0);
HT_API ht_tensor ht_view2(const void *data, ht_dtype dtype, int64_t n0, int64_t n1);
HT_API ht_tensor ht_view3(const void *data, ht_dtype dtype, int64_t n0, int64_t n1, int64_t n2);
HT_API ht_tensor ht_view4(const void *data, ht_dtype dtype, int64_t n0, int64_t n1, int64_t n2,
                          int64_t n3);

/* These carry the scales along. A negative axis counts from the last. */

/* Indices `begin` to `end - 1` of an axis. */
HT_API ht_tensor ht_slice(ht_tensor tensor, int axis, int64_t begin, int64_t end);
/* One index of an axis, which is dropped. */
HT_API ht_tensor ht_select(ht_tensor tensor, int axis, int64_t index);
/* Two axes exchanged. */
HT_API ht_tensor ht_transpose(ht_tensor tensor, int axis_a, int axis_b);

/* `data * scale`. `scale` has one element, or the rank of `data` and broadcasts to it. */
HT_API ht_tensor ht_scaled(ht_tensor data, ht_tensor scale);

/* `data * scale`, with one scale per block of the last two axes. The last block may be partial, and
 * HT_WHOLE_AXIS is one block for the axis. `scale` is
 * [..., ceil(rows / block_rows), ceil(columns / block_columns)], and its other axes broadcast. */
HT_API ht_tensor ht_block_scaled(ht_tensor data, ht_tensor scale, int64_t block_rows,
                                 int64_t block_columns);
#define HT_WHOLE_AXIS (-1)

/* The IPU's FP8 form is one-byte codes and a metadata byte: bit 7 is 1 for F143 and 0 for F152, and
 * bits 5 to 0 are a power-of-two scale from -32 to 31. The view takes both from the byte. Its scale
 * is a constant, which ht_quantize can use (`given_scales`) but not choose. */
HT_API ht_tensor ht_from_ipu(ht_tensor codes, uint8_t metadata);
/* The byte for a fnuz tensor that has no scale, or a single one that the byte can hold. */
HT_API ht_status ht_to_ipu(uint8_t *metadata, const ht_tensor *tensor);

#endif
