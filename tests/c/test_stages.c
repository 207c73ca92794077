/* ht_softmax_block, ht_merge_block and ht_merge_attention. */
#include "support/support.h"

/* The error of an f32 exp(a - b), relative to its value. */
static double exp_error(double a, double b)
{
    return F32_ROUNDOFF * (8 + 4 * (fabs(a) + fabs(b)));
}

/* A weight and its slack. Weights too small for a normal f32 may be flushed. */
typedef struct weight {
    double value, slack;
} weight;

static weight weigh(double score, double top)
{
    if (score == -INFINITY)
        return (weight){0, 0};
    double value = exp(score - top);
    return (weight){value, value * exp_error(score, top) + 2 * FLT_MIN};
}

static extents random_rows(ht_layout layout)
{
    return random_shape(layout == HT_PANELS ? 1 : (int)random_between(1, 3), 40);
}

typedef struct softmax {
    array weights, weight_slack, max, sum, sum_slack;
} softmax;

static softmax reference_softmax(array scores, extents rows, int64_t keys, double scale)
{
    softmax s = {zeros(scores.shape), zeros(scores.shape), filled(rows, -INFINITY), zeros(rows),
                 zeros(rows)};
    int64_t columns = last_of(scores.shape);
    for (int64_t row = 0; row < s.max.count; row++) {
        double *line = scores.at + row * columns;
        for (int64_t key = 0; key < keys; key++) {
            line[key] = line[key] == -INFINITY ? -INFINITY : scale * line[key];
            s.max.at[row] = fmax(s.max.at[row], line[key]);
        }
        for (int64_t key = 0; key < keys; key++) {
            weight w = weigh(line[key], s.max.at[row]);
            s.weights.at[row * columns + key] = w.value;
            s.weight_slack.at[row * columns + key] = w.slack;
            s.sum.at[row] += w.value;
            s.sum_slack.at[row] += w.slack + sqrt((double)keys) * F32_ROUNDOFF * w.value;
        }
    }
    return s;
}

static array random_scores(extents shape, int64_t keys, bool may_hide)
{
    array scores = normal_array(shape, PICK_REAL(0.1, 2, 2, 30));
    int64_t columns = last_of(shape);
    for (int64_t start = 0; start < scores.count; start += columns) {
        int hide_one_in = may_hide ? (int)PICK(0, 0, 1, 2, 10) : 0;
        for (int64_t key = 0; hide_one_in && key < keys; key++)
            if (one_in(hide_one_in))
                scores.at[start + key] = -INFINITY;
        for (int64_t key = keys; key < columns; key++)
            scores.at[start + key] = PICK_REAL(NAN, 1e30);
    }
    return scores;
}

static void check_softmax(extents rows, int64_t columns, ht_layout layout)
{
    ht_softmax_block_options options = ht_softmax_block_defaults();
    options.rounding = random_rounding();
    options.layout = layout;
    int64_t keys = one_in(2) ? columns : random_between(0, columns);
    if (keys < columns || (layout == HT_PANELS && columns % HT_PANEL_WIDTH != 0))
        options.keys = keys;
    float scale = (float)PICK_REAL(1, 0.125, 0.117851, 0, -0.3);
    note("keys %" PRId64 ", scale %g", keys, scale);

    ht_dtype type = random_type();
    bool hides = has_infinity(type) && one_in(2), in_place = one_in(4);
    array values = in_layout(random_scores(joined(rows, SHAPE(columns)), keys, hides), layout, NAN);
    /* Zero strides and negative scales would spread the junk, and turn -inf into +inf. */
    bool plain = in_place || hides || options.keys == keys;
    ht_tensor scores = (plain ? strided_input : random_input)("scores", type, values);
    ht_tensor weights =
        in_place ? scores : random_result("weights", random_type(), shape_of(&scores));
    ht_tensor max = random_result("row_max", HT_F32, rows);
    ht_tensor sum = random_result("row_sum", HT_F32, rows);
    softmax exact = reference_softmax(as_rows(&scores, layout, columns), rows, keys, scale);

    RUN(ht_softmax_block(target, &weights, &max, &sum, &scores, scale, &options), &weights, &max,
        &sum);
    assert_rounded(&weights, in_layout(exact.weights, layout, 0),
                   in_layout(exact.weight_slack, layout, 0), options.rounding);
    assert_close(&max, exact.max, 2 * F32_ROUNDOFF);
    assert_rounded(&sum, exact.sum, exact.sum_slack, NEAREST);
}

static void softmax_of_random_blocks(void)
{
    ht_layout layout = PICK(HT_ROWS, HT_PANELS);
    check_softmax(random_rows(layout), random_size(300), layout);
}

static void softmax_of_large_blocks(void)
{
    int64_t rows = PICK(1, 9, 200, 1500);
    check_softmax(SHAPE(rows), 80000 / rows, case_index % 2 ? HT_PANELS : HT_ROWS);
}

static void threads_share_a_long_softmax_and_change_no_bit(void)
{
    extents rows = SHAPE(PICK(1, 2)), shape = joined(rows, SHAPE(random_between(70000, 90000)));
    array values = normal_array(shape, 3);
    values.at[random_between(0, values.count - 1)] = PICK_REAL(-INFINITY, 20, NAN);
    ht_tensor scores = strided_input("scores", PICK(HT_F32, HT_F16), values), results[2][3];
    for (int i = 0; i < 2; i++) {
        ht_tensor *to = results[i];
        to[0] = dense_result(HT_F32, shape);
        to[1] = dense_result(HT_F32, rows);
        to[2] = dense_result(HT_F32, rows);
        ht_context *context = context_with_threads(i ? 3 : 1);
        MUST(ht_softmax_block(context, &to[0], &to[1], &to[2], &scores, 0.5F, NULL));
        ht_context_destroy(context);
    }
    for (int i = 0; i < 3; i++)
        assert_same_bits(&results[1][i], &results[0][i]);
    check_softmax(rows, last_of(shape), PICK(HT_ROWS, HT_PANELS));
}

static void softmax_keeps_a_visible_nan(void)
{
    array values = normal_array(SHAPE(3, 40), 1);
    values.at[40 + 3 * case_index] = NAN;
    ht_tensor scores = dense_input(HT_F16, values), weights = dense_result(HT_F16, values.shape);
    ht_tensor max = dense_result(HT_F32, SHAPE(3)), sum = dense_result(HT_F32, SHAPE(3));
    MUST(ht_softmax_block(target, &weights, &max, &sum, &scores, 1, NULL));
    for (int row = 0; row < 3; row++)
        assert_int_equal(isnan(values_of(&sum).at[row]) != 0, row == 1);
}

typedef struct block {
    ht_tensor values, max, sum;
} block;

/* Rows that saw no key come as ht_softmax_block leaves them. */
static block random_block(extents rows, int64_t width, ht_layout layout)
{
    array max = normal_array(rows, PICK_REAL(1, 5, 100)), sum = zeros(rows);
    array values = normal_array(joined(rows, SHAPE(width)), 3);
    for (int64_t row = 0; row < max.count; row++) {
        sum.at[row] = random_uniform(1, 50);
        if (one_in(4)) {
            max.at[row] = -INFINITY;
            sum.at[row] = 0;
            memset(values.at + row * width, 0, (size_t)width * sizeof(double));
        }
    }
    values = in_layout(values, layout, NAN);
    block b = {.values = values.shape.rank == 2 && one_in(2)
                             ? matrix_input(random_type(), values)
                             : random_input("values", random_type(), values)};
    b.max = strided_input("row_max", HT_F32, max);
    b.sum = strided_input("row_sum", HT_F32, sum);
    return b;
}

static void check_merge_step(const block *acc, const block *next, bool first, bool last,
                             ht_layout layout)
{
    extents rows = shape_of(&acc->max), shape = shape_of(&acc->values);
    int64_t width = last_of(shape);
    array out = values_or(first ? NULL : &acc->values, shape, 0), slack = zeros(shape);
    array max = values_or(first ? NULL : &acc->max, rows, -INFINITY);
    array sum = values_or(first ? NULL : &acc->sum, rows, 0), sum_slack = zeros(rows);
    array values = as_rows(&next->values, layout, width);
    array next_max = values_of(&next->max), next_sum = values_of(&next->sum);
    for (int64_t row = 0; row < max.count; row++) {
        double top = fmax(max.at[row], next_max.at[row]);
        weight p = weigh(max.at[row], top), q = weigh(next_max.at[row], top);
        max.at[row] = top;
        sum_slack.at[row] = p.slack * sum.at[row] + q.slack * next_sum.at[row];
        sum.at[row] = p.value * sum.at[row] + q.value * next_sum.at[row];
        double divisor = last && top > -INFINITY ? sum.at[row] : 1;
        for (int64_t i = row * width; i < (row + 1) * width; i++) {
            values.at[i] = next_max.at[row] == -INFINITY ? 0 : values.at[i];
            slack.at[i] = (p.slack * fabs(out.at[i]) + q.slack * fabs(values.at[i])) / divisor;
            out.at[i] = (p.value * out.at[i] + q.value * values.at[i]) / divisor;
            slack.at[i] += last ? fabs(out.at[i]) * sum_slack.at[row] / divisor : 0;
        }
    }

    ht_merge_block_options options = ht_merge_block_defaults();
    options.layout = layout;
    RUN(ht_merge_block(target, &acc->values, &acc->max, &acc->sum, &next->values, &next->max,
                       &next->sum, first, last, &options),
        &acc->values, &acc->max, &acc->sum);
    assert_rounded(&acc->values, out, slack, NEAREST);
    assert_values(&acc->max, max);
    assert_rounded(&acc->sum, sum, sum_slack, NEAREST);
}

static void check_merge_chain(extents rows, int64_t width, int blocks, ht_layout layout)
{
    block acc = {.values = random_result("acc", HT_F32, joined(rows, SHAPE(width)))};
    acc.max = random_result("acc_max", HT_F32, rows);
    acc.sum = random_result("acc_sum", HT_F32, rows);
    for (int i = 0; i < blocks; i++) {
        block next = random_block(rows, width, layout);
        check_merge_step(&acc, &next, i == 0, i == blocks - 1, layout);
    }
}

static void merge_of_random_blocks(void)
{
    ht_layout layout = PICK(HT_ROWS, HT_PANELS);
    check_merge_chain(random_rows(layout), random_size(140), (int)random_size(4), layout);
}

static void merge_of_large_blocks(void)
{
    int64_t rows = random_between(40, 700);
    check_merge_chain(SHAPE(rows), 90000 / rows, 2, case_index % 2 ? HT_PANELS : HT_ROWS);
}

enum {
    MOST_PARTS = 20
};

typedef struct parts {
    int count;
    ht_tensor outs[MOST_PARTS], lses[MOST_PARTS];
} parts;

/* A part that saw no key may hold anything. */
static void add_random_part(parts *p, extents rows, int64_t width, bool writable)
{
    array lse = normal_array(rows, PICK_REAL(1, 5, 100));
    array out = normal_array(joined(rows, SHAPE(width)), 1);
    for (int64_t row = 0; row < lse.count; row++) {
        if (one_in(4)) {
            lse.at[row] = -INFINITY;
            out.at[row * width + random_between(0, width - 1)] = PICK_REAL(0, NAN, INFINITY);
        }
    }
    p->outs[p->count] = out.shape.rank == 2 && one_in(2)
                            ? matrix_input(random_type(), out)
                            : strided_input("part", random_type(), out);
    if (!writable && one_in(4))
        add_random_scales(&p->outs[p->count]);
    p->lses[p->count++] = strided_input("its lse", HT_F32, lse);
}

static array joint_lse(const parts *p, extents rows)
{
    array joint = filled(rows, -INFINITY);
    for (int part = 0; part < p->count; part++) {
        array lse = values_of(&p->lses[part]);
        for (int64_t row = 0; row < lse.count; row++)
            if (lse.at[row] > -INFINITY)
                joint.at[row] = fmax(joint.at[row], lse.at[row]) +
                                log1p(exp(-fabs(joint.at[row] - lse.at[row])));
    }
    return joint;
}

static void check_merge_attention(extents rows, int64_t width, int count)
{
    ht_merge_attention_options options = ht_merge_attention_defaults();
    options.rounding = random_rounding();
    int in_place = one_in(3) ? (int)random_between(0, count - 1) : -1;
    parts p = {0};
    for (int part = 0; part < count; part++)
        add_random_part(&p, rows, width, part == in_place);

    extents shape = joined(rows, SHAPE(width));
    array joint = joint_lse(&p, rows), exact = zeros(shape), slack = zeros(shape);
    for (int part = 0; part < count; part++) {
        array values = values_of(&p.outs[part]), lse = values_of(&p.lses[part]);
        for (int64_t i = 0; i < exact.count; i++) {
            weight w = weigh(lse.at[i / width], joint.at[i / width]);
            if (w.slack > 0) {
                exact.at[i] += w.value * values.at[i];
                slack.at[i] += (2 * w.slack + count * F32_ROUNDOFF * w.value) * fabs(values.at[i]);
            }
        }
    }
    array lse_slack = zeros(rows);
    for (int64_t row = 0; row < joint.count; row++)
        lse_slack.at[row] = exp_error(joint.at[row], count);

    ht_tensor out = in_place >= 0 ? p.outs[in_place] : random_result("out", random_type(), shape);
    ht_tensor own_lse = in_place >= 0 ? p.lses[in_place] : random_result("lse", HT_F32, rows);
    const ht_tensor *lse = one_in(4) ? NULL : &own_lse;
    RUN(ht_merge_attention(target, &out, lse, p.outs, p.lses, (size_t)count, &options), &out, lse);
    assert_rounded(&out, exact, slack, options.rounding);
    if (lse)
        assert_rounded(lse, joint, lse_slack, NEAREST);
}

static void merge_of_random_attention_parts(void)
{
    check_merge_attention(random_shape((int)random_between(0, 3), 30), random_size(140),
                          (int)random_size(one_in(8) ? MOST_PARTS : 4));
}

static void merge_of_large_attention_parts(void)
{
    int64_t rows = random_between(40, 300);
    check_merge_attention(case_index ? SHAPE(rows) : SHAPE(8, 150), case_index ? 90000 / rows : 64,
                          3);
}

static void check_merge_with_an_empty_state(double value, double lse_value)
{
    ht_tensor outs[] = {dense_input(HT_F16, filled(SHAPE(3, 33), value)),
                        dense_input(HT_F16, zeros(SHAPE(3, 33)))};
    ht_tensor lses[] = {dense_input(HT_F32, filled(SHAPE(3), lse_value)),
                        dense_input(HT_F32, filled(SHAPE(3), -INFINITY))};
    ht_tensor out = dense_result(HT_F32, SHAPE(3, 33)), lse = dense_result(HT_F32, SHAPE(3));
    RUN(ht_merge_attention(target, &out, &lse, outs, lses, 2, NULL), &out, &lse);
    assert_values(&out, values_of(&outs[0]));
    assert_values(&lse, values_of(&lses[0]));
}

static void merging_an_empty_state_changes_nothing(void)
{
    check_merge_with_an_empty_state(0, -INFINITY);
    check_merge_with_an_empty_state(5, 1);
}

static void refuses_state_that_is_not_f32_and_bad_counts(void)
{
    ht_tensor x = dense_input(HT_F16, zeros(SHAPE(3, 16)));
    ht_tensor out = dense_result(HT_F16, shape_of(&x));
    ht_tensor narrow = dense_result(HT_F16, SHAPE(3)), state[4];
    for (int i = 0; i < COUNT_OF(state); i++)
        state[i] = dense_input(HT_F32, zeros(SHAPE(3)));
    REFUSE(ht_softmax_block(target, &out, &narrow, state, &x, 1, NULL), HT_BAD_TYPE, "row_max");
    REFUSE(
        ht_merge_block(target, &out, state, state + 1, &x, state + 2, state + 3, true, true, NULL),
        HT_BAD_TYPE, "acc");
    REFUSE(ht_merge_attention(target, &out, NULL, &x, &narrow, 1, NULL), HT_BAD_TYPE, "lses");
    REFUSE(ht_merge_attention(target, &out, NULL, &x, state, 0, NULL), HT_BAD_VALUE,
           "count|outs|part");

    ht_softmax_block_options options = ht_softmax_block_defaults();
    options.keys = -1;
    REFUSE(ht_softmax_block(target, &out, state, state + 1, &x, 1, &options), HT_BAD_VALUE, "keys");
    options.keys = 17;
    REFUSE(ht_softmax_block(target, &out, state, state + 1, &x, 1, &options), HT_BAD_VALUE, "17");
    REFUSE(ht_softmax_block(target, &out, state, state + 1, &x, NAN, NULL), HT_BAD_VALUE, "scale");
    REFUSE(ht_softmax_block(target, &out, state, state, &x, 1, NULL), HT_BAD_VALUE, "row_max",
           "row_sum");
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(softmax_of_random_blocks, 300),
        RANDOM(softmax_of_large_blocks, 4),
        RANDOM(threads_share_a_long_softmax_and_change_no_bit, 4),
        EACH(softmax_keeps_a_visible_nan, 14),
        RANDOM(merge_of_random_blocks, 150),
        RANDOM(merge_of_large_blocks, 6),
        RANDOM(merge_of_random_attention_parts, 200),
        RANDOM(merge_of_large_attention_parts, 6),
        ONCE(merging_an_empty_state_changes_nothing),
        ONCE(refuses_state_that_is_not_f32_and_bad_counts),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
