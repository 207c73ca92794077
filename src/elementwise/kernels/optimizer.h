/* One optimizer step over dense rows. */
#pragma once

#include "core/kernels.h"
#include "formats/rows.h"

/* The tensors that a step updates. SGD's velocity stands in the mean's place. */
enum {
    HT_PARAMETER,
    HT_MEAN,
    HT_MEAN_SQUARE,
    HT_MAX_MEAN_SQUARE,
    HT_MOST_UPDATED,
    HT_VELOCITY = HT_MEAN
};

typedef struct ht_step_rows {
    int count; /* of the updated tensors */
    ht_rows before[HT_MOST_UPDATED], gradient;
    ht_destination after[HT_MOST_UPDATED];
} ht_step_rows;

/* new = keep * old + take * observed */
typedef struct ht_average {
    float keep, take;
} ht_average;

typedef struct ht_adamw_factors {
    ht_average mean, mean_square;
    ht_average parameter; /* observes mean / (sqrt(mean_square) + eps) */
    float eps;
    float coupled_decay; /* the share of the parameter that is added to the gradient */
} ht_adamw_factors;

typedef struct ht_sgd_factors {
    float sign, weight_decay, learning_rate;
    ht_average velocity;
    bool first, nesterov;
} ht_sgd_factors;

typedef union ht_step_factors {
    ht_adamw_factors adamw;
    ht_sgd_factors sgd;
} ht_step_factors;

typedef void ht_step_kernel(const ht_step_rows *rows, const ht_step_factors *factors);

typedef struct ht_optimizer_kernels {
    ht_step_kernel *adamw, *sgd;
} ht_optimizer_kernels;
HT_DECLARE_KERNELS(ht_optimizer_kernels);
