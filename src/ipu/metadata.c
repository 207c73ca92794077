/* The IPU's metadata byte: the top bit picks the FP8 format, and the low six a power of two. */
#include "core/call.h"
#include "core/check.h"
#include "core/view.h"
#include "formats/operand.h"

enum {
    F143_BIT = 0x80,
    EXPONENT_BITS = 0x3F
};

#define FOUR_POWERS(first) (first), (first)*2, (first)*4, (first)*8
#define SIXTEEN_POWERS(first)                                                                      \
    FOUR_POWERS(first), FOUR_POWERS((first)*0x1p4F), FOUR_POWERS((first)*0x1p8F),                  \
        FOUR_POWERS((first)*0x1p12F)

/* By the exponent's six bits, in two's complement. */
static const float scales[] = {SIXTEEN_POWERS(1.0F), SIXTEEN_POWERS(0x1p16F),
                               SIXTEEN_POWERS(0x1p-32F), SIXTEEN_POWERS(0x1p-16F)};

ht_tensor ht_from_ipu(ht_tensor codes, uint8_t metadata)
{
    if (ht_check_plain(__func__, "codes", &codes, HT_ANY_TYPE) != HT_OK)
        return ht_failed_view();
    if (ht_element_bytes(codes.dtype) != 1) {
        ht_set_error(__func__, "codes has type %s, but must have one byte an element",
                     ht_dtype_name(codes.dtype));
        return ht_failed_view();
    }
    codes.dtype = metadata & F143_BIT ? HT_E4M3FNUZ : HT_E5M2FNUZ;
    codes = ht_scaled(codes, ht_view1(&scales[metadata & EXPONENT_BITS], HT_F32, 1));
    codes.scales.cut = 1; /* every such view shares the table, so none may choose its scale */
    return codes;
}

static ht_status to_ipu(const ht_call *call, uint8_t *metadata, const ht_tensor *tensor)
{
    const char *operation = call->operation;
    if (!metadata)
        return HT_FAIL(HT_BAD_VALUE, operation, "metadata is NULL");
    HT_TRY(
        ht_check_tensor(operation, "tensor", tensor, HT_ONLY(HT_E4M3FNUZ) | HT_ONLY(HT_E5M2FNUZ)));
    float scale = 1;
    if (tensor->scales.data) {
        ht_tensor all = ht_scales_view(tensor);
        if (ht_element_count(&all) > 1)
            return HT_FAIL(HT_BAD_VALUE, operation,
                           "tensor has scales of shape %s, but the IPU's form has one",
                           ht_shape_text(all.rank, all.shape).text);
        ht_matrix only = ht_matrix_at(&all, NULL, HT_NO_AXIS, HT_NO_AXIS);
        only.columns = ht_element_count(&all);
        HT_KERNELS(ht_matrix_kernels, call)->read(&scale, 0, &only);
    }
    for (int bits = 0; bits <= EXPONENT_BITS; bits++)
        if (scales[bits] == scale) {
            *metadata = (uint8_t)(bits | (tensor->dtype == HT_E4M3FNUZ ? F143_BIT : 0));
            return HT_OK;
        }
    return HT_FAIL(HT_BAD_VALUE, operation,
                   "tensor has the scale %.9g, but the IPU's is a power of two from 2^-32 to 2^31",
                   scale);
}

ht_status ht_to_ipu(uint8_t *metadata, const ht_tensor *tensor)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, NULL));
    return ht_end(&call, to_ipu(&call, metadata, tensor));
}
