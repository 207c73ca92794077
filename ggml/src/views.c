#include "views.h"

static ht_dtype float_type_of(const node *tensor)
{
    switch (tensor->type) {
    case GGML_TYPE_F32: return HT_F32;
    case GGML_TYPE_F16: return HT_F16;
    case GGML_TYPE_BF16: return HT_BF16;
    default: return HT_NO_TYPE;
    }
}

const char *format_of(const node *tensor)
{
    switch (tensor->type) {
    case GGML_TYPE_Q8_0: return "Q8_0";
    case GGML_TYPE_Q4_0: return "Q4_0";
    case GGML_TYPE_Q5_0: return "Q5_0";
    case GGML_TYPE_Q4_K: return "Q4_K";
    case GGML_TYPE_Q5_K: return "Q5_K";
    case GGML_TYPE_Q6_K: return "Q6_K";
    case GGML_TYPE_MXFP4: return "MXFP4";
    default: return NULL;
    }
}

bool is_float(const node *tensor)
{
    size_t strides = tensor->nb[0] | tensor->nb[1] | tensor->nb[2] | tensor->nb[3];
    return float_type_of(tensor) && (strides & (ggml_type_size(tensor->type) - 1)) == 0;
}

bool is_quantized(const node *tensor)
{
    return format_of(tensor) && tensor->nb[0] == ggml_type_size(tensor->type);
}

ht_tensor view_of(const node *tensor, int rank)
{
    ht_dtype type = tensor->type == GGML_TYPE_I32 ? HT_I32 : float_type_of(tensor);
    ht_tensor view = {.data = tensor->data, .dtype = type ? type : HT_U8, .rank = rank};
    int shift = __builtin_ctz((unsigned)ht_dtype_size(view.dtype));
    for (int axis = 0; axis < rank; axis++) {
        view.shape[rank - 1 - axis] = tensor->ne[axis];
        view.strides[rank - 1 - axis] = (int64_t)(tensor->nb[axis] >> shift);
    }
    if (!type) {
        view.shape[rank - 1] = (int64_t)ggml_row_size(tensor->type, tensor->ne[0]);
        view.strides[rank - 1] = 1;
    }
    return view;
}

ht_quantized quantized_view_of(const node *tensor, ht_tensor bytes)
{
    return (ht_quantized){.format = format_of(tensor), .columns = tensor->ne[0], .codes = bytes};
}

bool uses_only(const node *op, int sources, unsigned parameters)
{
    for (int i = sources; i < GGML_MAX_SRC; i++)
        if (op->src[i])
            return false;
    for (size_t i = 0; i < sizeof op->op_params / sizeof *op->op_params; i++)
        if (op->op_params[i] && !(parameters >> i & 1))
            return false;
    return true;
}
