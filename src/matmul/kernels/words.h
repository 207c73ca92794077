/* What the engines share in turning operands of any format, strides and scales into words. */
#pragma once

#include "matmul/engines/engine.h"

typedef struct ht_words_kernels {
    /* The codes of dense rows, to rows `pitch` bytes apart: as bf16, or as f32 for a format that
     * ht_panel_kernels cannot transpose as it is. */
    void (*copy_rows)(void *to, int64_t pitch, bool to_bf16, const ht_matrix *from,
                      ht_weight_format format);
    /* The codes of a matrix, each of which a bf16 holds exactly, to rows `pitch` elements apart. */
    void (*read_bf16)(void *to, int64_t pitch, const ht_matrix *from);
    /* The scale of each row of a matrix whose scales do not change along a row. */
    void (*read_row_scales)(float *to, const ht_matrix *from);
} ht_words_kernels;
HT_DECLARE_KERNELS(ht_words_kernels);

/* panel.c has these, for at most a panel's rows of w and HT_KC along K. */
typedef struct ht_panel_kernels {
    /* As f32 words that include their scales. They may go to the start of the staging. */
    void (*read_values)(const ht_panel_room *to, const ht_weight_matrix *w);
    /* Without the scales, as f32 words or as bf16 pairs. Where neither axis is dense it cannot make
     * pairs: it then leaves f32 words in the staging, and returns false. */
    bool (*read_codes)(const ht_panel_room *to, const ht_weight_matrix *w, bool as_pairs);
    /* Returns `to`, as [scale group][panel_width]; or NULL if there are none, or too many. */
    const float *(*read_scales)(float *to, const ht_matrix *w);
} ht_panel_kernels;
HT_DECLARE_KERNELS(ht_panel_kernels);
