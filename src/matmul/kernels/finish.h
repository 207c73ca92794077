/* The epilogue of one span of sums. Every route inlines it, so a new step belongs here. */
#ifndef HT_MATMUL_KERNELS_FINISH_H
#define HT_MATMUL_KERNELS_FINISH_H

#include "formats/kernels/decode.h"
#include "formats/kernels/encode.h"
#include "matmul/kernels/epilogue.h"
#include "vector/activation.h"

/* What the rows of some columns share. */
typedef struct {
    f32v bias[SPAN_VECTORS];
    f32v floor; /* stands for ReLU, or for no activation, without a branch */
    ht_activation activation;
    bool for_f32;
    decoder add_type;
    encoder type;
} finisher;

/* Adding -0 changes no sum. */
INLINE void load_bias(finisher *f, const float *bias, int64_t column, span extent)
{
    UNROLLED_FOR (i, extent.vectors)
        f->bias[i] = splat(-0.0F);
    if (bias)
        load_floats(f->bias, bias + column, extent);
}

/* `dtype` is a constant. */
INLINE finisher make_plain_finisher(ht_dtype dtype, bool relu)
{
    return (finisher){.floor = splat(relu ? 0 : -INFINITY),
                      .add_type = make_decoder(dtype),
                      .type = make_encoder(dtype, &(ht_encoding){0})};
}

/* `add` may be NULL. `position` is that of the first sum in the random stream. */
INLINE void finish_span(char *to, const f32v *sums, const char *add, uint64_t position, finisher *f,
                        span extent)
{
    f32v values[SPAN_VECTORS], addends[SPAN_VECTORS];
    if (add)
        decode_span(addends, add, 0, &f->add_type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        f32v biased = sums[i] + f->bias[i];
        values[i] = max(f->floor, add ? biased + addends[i] : biased);
    }
    activate_span(values, f->activation, f->for_f32, extent);
    UNROLLED_FOR (i, SPAN_VECTORS - extent.vectors)
        values[extent.vectors + i] = values[i];
    encode_span(to, 0, values, position, &f->type, extent);
}

#endif
