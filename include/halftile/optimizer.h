/* Optimizer steps that update a parameter and its state in one pass, by PyTorch's formulas.
 *
 * The parameter, its state and its gradient have one shape and share no bytes. The step uses the
 * new state before that is rounded. A stream gives its bits to the parameter and then to each state
 * tensor in the order of the arguments, and advances past all of them. */
#ifndef HALFTILE_OPTIMIZER_H
#define HALFTILE_OPTIMIZER_H

#include <halftile/context.h>
#include <halftile/tensor.h>

/* Every number is finite and at least 0. */
typedef struct ht_adamw_options {
    size_t size;
    ht_rounding rounding;
    double learning_rate; /* default 1e-3 */
    double beta1, beta2;  /* below 1; default 0.9 and 0.999 */
    double eps;           /* default 1e-8 */
    double weight_decay;  /* default 1e-2 */
    bool maximize;        /* negates the gradient; default false */
    /* Adam's decay in place of AdamW's: weight_decay * parameter is added to the gradient, and is
     * left out of the step. Default false. */
    bool coupled_weight_decay;
    /* AMSGrad's state: the largest mean square so far, which then scales the step. Default NULL. */
    const ht_tensor *max_mean_square;
} ht_adamw_options;
HT_API ht_adamw_options ht_adamw_defaults(void);

/* mean = beta1 * mean + (1 - beta1) * gradient
 * mean_square = beta2 * mean_square + (1 - beta2) * gradient^2
 * parameter -= learning_rate * (weight_decay * parameter + m / (sqrt(v) + eps))
 *
 * where m = mean / (1 - beta1^step) and v = mean_square / (1 - beta2^step). The state starts at
 * zero, and `step` at 1. Keep the state in bf16 or f32: f16 loses the square of 0.005. */
HT_API ht_status ht_adamw(ht_context *context, const ht_tensor *parameter, const ht_tensor *mean,
                          const ht_tensor *mean_square, const ht_tensor *gradient, int64_t step,
                          const ht_adamw_options *options);

/* Every number is finite and, except for `dampening`, at least 0. */
typedef struct ht_sgd_options {
    size_t size;
    ht_rounding rounding;
    double learning_rate;                     /* default 1e-3 */
    double momentum, dampening, weight_decay; /* default 0 */
    bool nesterov, maximize;                  /* default false */
} ht_sgd_options;
HT_API ht_sgd_options ht_sgd_defaults(void);

/* g = gradient + weight_decay * parameter
 * velocity = momentum * velocity + (1 - dampening) * g, or at step 1 just g, and is not read
 * parameter -= learning_rate * (nesterov ? g + momentum * velocity : velocity)
 *
 * With no momentum `velocity` may be NULL, and the parameter then moves by learning_rate * g. */
HT_API ht_status ht_sgd(ht_context *context, const ht_tensor *parameter, const ht_tensor *velocity,
                        const ht_tensor *gradient, int64_t step, const ht_sgd_options *options);

#endif
