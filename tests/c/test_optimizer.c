/* ht_adamw and ht_sgd. */
#include "support/support.h"

enum {
    PARAMETER,
    MEAN,
    MEAN_SQUARE,
    MAX_MEAN_SQUARE,
    MOST_UPDATED,
    VELOCITY = MEAN
};

/* The tensors that a step updates, and what they should become. */
typedef struct {
    int count;
    ht_tensor tensors[MOST_UPDATED], gradient;
    array exact[MOST_UPDATED], slack[MOST_UPDATED], gradients;
} step_case;

static step_case random_case(extents shape, int count)
{
    static const char *const names[] = {"parameter", "mean", "mean_square", "max_mean_square"};
    step_case step = {.count = count};
    bool all_bf16 = one_in(2); /* which has a loop of its own */
    step.gradient =
        random_input("gradient", all_bf16 ? HT_BF16 : random_type(), normal_array(shape, 1));
    step.gradients = values_of(&step.gradient);
    for (int t = 0; t < count; t++) {
        array values = normal_array(shape, 1);
        for (int64_t i = 0; t >= MEAN_SQUARE && i < values.count; i++)
            values.at[i] *= values.at[i];
        step.tensors[t] = strided_input(names[t], all_bf16 ? HT_BF16 : random_type(), values);
        step.exact[t] = values_of(&step.tensors[t]);
        step.slack[t] = zeros(shape);
    }
    return step;
}

/* Sets an element to a sum, with the slack of a few f32 operations on `magnitude`. */
static double expect(step_case *step, int tensor, int64_t i, double value, double magnitude)
{
    step->slack[tensor].at[i] = 12 * F32_ROUNDOFF * magnitude;
    return step->exact[tensor].at[i] = value;
}

static void assert_stepped(const step_case *step, ht_rounding rounding)
{
    ht_stream stream = rounding.stochastic ? *rounding.stochastic : (ht_stream){0};
    rounding.stochastic = rounding.stochastic ? &stream : NULL;
    for (int t = step->count; t-- > 0; stream.offset -= (uint64_t)step->gradients.count)
        assert_rounded(&step->tensors[t], step->exact[t], step->slack[t], rounding);
}

static const ht_tensor *optional(const step_case *step, int tensor)
{
    return tensor < step->count ? &step->tensors[tensor] : NULL;
}

static void expect_adamw(step_case *step, int64_t i, double number, const ht_adamw_options *o)
{
    double coupled = o->coupled_weight_decay ? (float)o->weight_decay : 0;
    double decoupled = o->coupled_weight_decay ? 0 : o->weight_decay;
    double g = step->gradients.at[i] * (o->maximize ? -1 : 1);
    if (coupled != 0) /* both terms are f32, which shows if they cancel */
        g = (double)(float)g + (float)(coupled * step->exact[PARAMETER].at[i]);
    double kept = o->beta1 * step->exact[MEAN].at[i], taken = (1 - o->beta1) * g;
    double mean = expect(step, MEAN, i, kept + taken, fabs(kept) + fabs(taken));
    double square = o->beta2 * step->exact[MEAN_SQUARE].at[i] + (1 - o->beta2) * g * g;
    expect(step, MEAN_SQUARE, i, square, square);
    if (o->max_mean_square) {
        square = fmax(square, step->exact[MAX_MEAN_SQUARE].at[i]);
        expect(step, MAX_MEAN_SQUARE, i, square, square);
    }
    double size = o->learning_rate / (1 - pow(o->beta1, number)) /
                  (sqrt(square / (1 - pow(o->beta2, number))) + o->eps);
    double decayed = step->exact[PARAMETER].at[i] * (1 - o->learning_rate * decoupled);
    expect(step, PARAMETER, i, decayed - size * mean,
           fabs(decayed) + size * (fabs(kept) + fabs(taken)));
}

static void check_adamw(extents shape)
{
    step_case step = random_case(shape, one_in(3) ? MOST_UPDATED : MAX_MEAN_SQUARE);
    ht_adamw_options options = ht_adamw_defaults();
    options.rounding = random_rounding();
    options.learning_rate = PICK_REAL(0, 1e-3, 0.1, 0.5);
    options.beta1 = PICK_REAL(0, 0.5, 0.9);
    options.beta2 = PICK_REAL(0, 0.95, 0.999);
    options.eps = PICK_REAL(1e-8, 0.1);
    options.weight_decay = PICK_REAL(0, 0.01, 0.5);
    options.maximize = one_in(3);
    options.coupled_weight_decay = one_in(3);
    options.max_mean_square = optional(&step, MAX_MEAN_SQUARE);
    int64_t number = one_in(2) ? random_between(1, 3) : random_between(4, 100000);
    for (int64_t i = 0; i < step.gradients.count; i++)
        expect_adamw(&step, i, (double)number, &options);
    const ht_tensor *t = step.tensors;
    RUN(ht_adamw(target, &t[PARAMETER], &t[MEAN], &t[MEAN_SQUARE], &step.gradient, number,
                 &options),
        &t[PARAMETER], &t[MEAN], &t[MEAN_SQUARE], options.max_mean_square);
    assert_stepped(&step, options.rounding);
}

static void expect_sgd(step_case *step, int64_t i, bool first, const ht_sgd_options *o)
{
    double parameter = step->exact[PARAMETER].at[i];
    double g = step->gradients.at[i] * (o->maximize ? -1 : 1) + o->weight_decay * parameter;
    double magnitude = fabs(step->gradients.at[i]) + fabs(parameter);
    if (step->count > VELOCITY) {
        double old = first ? 0 : step->exact[VELOCITY].at[i];
        double velocity = first ? g : o->momentum * old + (1 - o->dampening) * g;
        magnitude += fabs(old);
        expect(step, VELOCITY, i, velocity, magnitude);
        g = o->nesterov ? g + o->momentum * velocity : velocity;
    }
    expect(step, PARAMETER, i, parameter - o->learning_rate * g, magnitude);
}

static void check_sgd(extents shape)
{
    step_case step = random_case(shape, one_in(3) ? 1 : 2);
    const ht_tensor *velocity = optional(&step, VELOCITY);
    ht_sgd_options options = ht_sgd_defaults();
    options.rounding = random_rounding();
    options.learning_rate = PICK_REAL(0, 1e-3, 0.1, 0.5);
    options.momentum = velocity ? PICK_REAL(0, 0.5, 0.9) : 0;
    options.dampening = PICK_REAL(0, 0.25);
    options.weight_decay = PICK_REAL(0, 0.01, 0.5);
    options.nesterov = one_in(2);
    options.maximize = one_in(3);
    int64_t number = random_between(1, 3);
    if (velocity && number == 1)
        set_values(velocity, filled(shape, NAN));
    for (int64_t i = 0; i < step.gradients.count; i++)
        expect_sgd(&step, i, number == 1, &options);
    RUN(ht_sgd(target, step.tensors, velocity, &step.gradient, number, &options), step.tensors,
        velocity);
    assert_stepped(&step, options.rounding);
}

static void check_both(extents shape)
{
    check_adamw(shape);
    check_sgd(shape);
}

static void random_tensors(void)
{
    check_both(random_shape((int)random_between(0, 5), 2000));
}

static void large_tensors(void)
{
    int64_t rows = random_size(1000);
    check_both(SHAPE(rows, 70000 / rows));
}

static void every_short_length(void)
{
    check_both(SHAPE(case_index));
}

static ht_tensor constant(double value)
{
    return dense_input(HT_BF16, filled(SHAPE(70), value));
}

static void a_nan_is_never_hidden(void)
{
    ht_tensor t[] = {constant(1), constant(1), constant(1), constant(1), constant(1)};
    t[case_index] = constant(NAN);
    ht_adamw_options options = ht_adamw_defaults();
    options.max_mean_square = &t[MAX_MEAN_SQUARE];
    MUST(ht_adamw(target, &t[PARAMETER], &t[MEAN], &t[MEAN_SQUARE], &t[4], 1, &options));
    assert_values(&t[PARAMETER], filled(SHAPE(70), NAN));
}

/* The reciprocal of such an eps is infinite. */
static void a_tiny_eps_leaves_an_idle_parameter_alone(void)
{
    ht_tensor p = constant(1), m = constant(0), v = constant(0), g = constant(0);
    ht_stream stream = {0};
    ht_adamw_options options = ht_adamw_defaults();
    options.rounding.stochastic = case_index ? &stream : NULL;
    options.eps = FLT_MIN;
    options.weight_decay = 0;
    MUST(ht_adamw(target, &p, &m, &v, &g, 1, &options));
    assert_values(&p, filled(SHAPE(70), 1));
}

static void bad_arguments_are_refused(void)
{
    ht_tensor p = constant(1), m = constant(1), v = constant(1), g = constant(1);
    ht_tensor part = ht_slice(v, 0, 0, 69);
    ht_stream stream = {0};
    ht_adamw_options adamw = ht_adamw_defaults();
    adamw.rounding.stochastic = &stream;
    REFUSE(ht_adamw(target, &p, &m, &v, &g, 0, &adamw), HT_BAD_VALUE, "ht_adamw", "step is 0");
    REFUSE(ht_adamw(target, &p, &m, &m, &g, 1, &adamw), HT_BAD_VALUE, "mean_square", "mean");
    REFUSE(ht_adamw(target, &p, &m, &v, &p, 1, &adamw), HT_BAD_VALUE, "parameter", "gradient");
    REFUSE(ht_adamw(target, &p, &m, &part, &g, 1, &adamw), HT_BAD_VALUE, "mean_square", "69");
    REFUSE(ht_adamw(target, NULL, &m, &v, &g, 1, &adamw), HT_BAD_VALUE, "parameter");
    adamw.beta2 = 1;
    REFUSE(ht_adamw(target, &p, &m, &v, &g, 1, &adamw), HT_BAD_VALUE, "beta2 is 1");
    assert_int_equal(stream.offset, 0);

    ht_sgd_options sgd = ht_sgd_defaults();
    REFUSE(ht_sgd(target, &p, NULL, &part, 1, &sgd), HT_BAD_VALUE, "ht_sgd", "gradient", "69");
    REFUSE(ht_sgd(target, &p, NULL, &g, 1, &(ht_sgd_options){0}), HT_BAD_VALUE, "options");
    sgd.momentum = 0.9;
    REFUSE(ht_sgd(target, &p, NULL, &g, 1, &sgd), HT_BAD_VALUE, "velocity");
    sgd.learning_rate = NAN;
    REFUSE(ht_sgd(target, &p, &m, &g, 1, &sgd), HT_BAD_VALUE, "learning_rate");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(random_tensors, 300),
        RANDOM(large_tensors, 3),
        EACH(every_short_length, 131),
        EACH(a_nan_is_never_hidden, 5),
        EACH(a_tiny_eps_leaves_an_idle_parameter_alone, 2),
        ONCE(bad_arguments_are_refused),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
