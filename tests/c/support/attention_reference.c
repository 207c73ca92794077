#include "attention.h"

#include "support.h"

/* A call's inputs, broadcast to its batch. Absent options hold neutral values. */
typedef struct inputs {
    int64_t heads, key_heads, queries, keys, depth, width;
    double *q, *k, *v, *mask, *lengths, *offsets, *sinks;
    double scale, softcap, before, after;
    ht_dtype unfused;
} inputs;

static double *added_mask(const ht_tensor *mask, extents scores)
{
    if (!mask)
        return NULL;
    array values = values_of(mask);
    for (int64_t i = 0; mask->dtype == HT_BOOL && i < values.count; i++)
        values.at[i] = values.at[i] != 0 ? 0 : -INFINITY;
    return broadcast(values, scores).at;
}

static inputs read_inputs(const attention_call *call)
{
    const ht_attention_options *options = &call->options;
    int rank = call->out.rank;
    extents batch = shape_of(&call->out);
    batch.rank = rank > 3 ? rank - 3 : 0;
    inputs in = {
        .heads = rank > 2 ? call->q.shape[rank - 3] : 1,
        .key_heads = rank > 2 ? call->k.shape[rank - 3] : 1,
        .queries = call->q.shape[rank - 2],
        .keys = call->k.shape[rank - 2],
        .depth = call->q.shape[rank - 1],
        .width = call->v.shape[rank - 1],
        .softcap = options->softcap,
        .before = (double)options->window_before,
        .after = options->causal ? 0 : (double)options->window_after,
    };
    in.scale = isnan(options->scale) ? 1 / sqrt((double)in.depth) : options->scale;
    in.q = values_or(&call->q, joined(batch, SHAPE(in.heads, in.queries, in.depth)), 0).at;
    in.k = values_or(&call->k, joined(batch, SHAPE(in.key_heads, in.keys, in.depth)), 0).at;
    in.v = values_or(&call->v, joined(batch, SHAPE(in.key_heads, in.keys, in.width)), 0).at;
    in.mask = added_mask(options->mask, joined(batch, SHAPE(in.heads, in.queries, in.keys)));
    in.sinks = values_or(options->sinks, SHAPE(in.heads), -INFINITY).at;
    in.lengths = values_or(options->kv_lengths, batch, (double)in.keys).at;
    double offset = options->q_offset == HT_OFFSET_UNSET ? 0 : (double)options->q_offset;
    in.offsets = values_or(options->q_offsets, batch, offset).at;
    for (int64_t b = 0; options->q_offset == HT_OFFSET_END && b < count_of(batch); b++)
        in.offsets[b] = in.lengths[b] - (double)in.queries;
    return in;
}

static double as_unfused(const inputs *in, double value)
{
    return in->unfused == HT_NO_TYPE ? value : round_to(in->unfused, value, HT_SATURATE_AUTO);
}

/* A visible key. `error` bounds what f32 arithmetic does to its score. */
typedef struct key {
    const double *value;
    double score, error;
} key;

static int64_t score_visible_keys(key *visible, const inputs *in, int64_t row)
{
    int64_t head = row / in->queries % in->heads, entry = row / in->queries / in->heads;
    int64_t first = (entry * in->key_heads + head / (in->heads / in->key_heads)) * in->keys;
    double position = (double)(row % in->queries) + in->offsets[entry];
    /* Equal terms round the same way, so the error can grow with the depth and not its root. */
    double roundoffs = 4 + (double)in->depth / 4;
    int64_t count = 0;
    for (int64_t j = 0; j < (int64_t)in->lengths[entry]; j++) {
        double bias = in->mask ? in->mask[row * in->keys + j] : 0, ahead = (double)j - position;
        if (bias == -INFINITY || ahead > in->after || -ahead > in->before)
            continue;
        double error;
        double score =
            dot(in->q + row * in->depth, in->k + (first + j) * in->depth, in->depth, &error);
        score = as_unfused(in, in->scale * as_unfused(in, score));
        error *= roundoffs * fabs(in->scale);
        if (isfinite(in->softcap)) {
            score = in->softcap * tanh(score / in->softcap);
            error += 4 * in->softcap;
        }
        visible[count++] = (key){in->v + (first + j) * in->width, score + bias,
                                 (error + 4 * fabs(bias)) * F32_ROUNDOFF};
    }
    return count;
}

static void add_value(double *restrict out, double *restrict magnitude, const double *value,
                      double weight, int64_t width)
{
    for (int64_t i = 0; i < width; i++) {
        out[i] += weight * value[i];
        magnitude[i] += fabs(weight * value[i]);
    }
}

static void attend_row(const attention_reference *r, const inputs *in, int64_t row, key *visible)
{
    int64_t count = score_visible_keys(visible, in, row), start = row * in->width;
    double sink = in->sinks[row / in->queries % in->heads], top = sink;
    for (int64_t j = 0; j < count; j++)
        top = visible[j].score > top ? visible[j].score : top;
    double sum = sink > -INFINITY ? exp(sink - top) : 0, error = 0, peak = 0;
    for (int64_t j = 0; j < count; j++) {
        double drop = top - visible[j].score;
        /* A key far enough below the top has no weight in f32, whatever its error. */
        if (drop < 100 + visible[j].error)
            error = fmax(error, visible[j].error + 2 * drop * F32_ROUNDOFF);
        sum += visible[j].score = exp(-drop);
    }
    for (int64_t j = 0; j < count; j++) {
        add_value(r->out.at + start, r->magnitude.at + start, visible[j].value,
                  as_unfused(in, visible[j].score / sum), in->width);
        if (visible[j].score < 4 * FLT_MIN)
            peak += norm(visible[j].value, in->width);
    }

    double relative = expm1(fmin(2 * error, 50)) + (16 + (double)count / 2) * F32_ROUNDOFF;
    /* Weights and products below f32's normal range may be flushed. */
    double flushed = 4 * FLT_MIN * ((isfinite(peak) ? peak : 0) + (double)count);
    for (int64_t i = start; i < start + in->width; i++)
        r->slack.at[i] = relative * r->magnitude.at[i] + flushed;
    r->lse.at[row] = top + log(sum);
    r->lse_slack.at[row] = relative + 4 * F32_ROUNDOFF * fabs(r->lse.at[row]);
}

attention_reference reference_attention(const attention_call *call, ht_dtype unfused)
{
    inputs in = read_inputs(call);
    in.unfused = unfused;
    extents shape = shape_of(&call->out), rows = shape;
    rows.rank--;
    attention_reference r = {zeros(shape), zeros(rows), zeros(shape), zeros(shape), zeros(rows)};
    key *visible = case_memory((size_t)in.keys * sizeof *visible);
    for (int64_t row = 0; row < r.lse.count; row++)
        attend_row(&r, &in, row, visible);
    return r;
}

/* Each element's error, less what f32 arithmetic and roundings outside the promise may cause. */
static array excess_errors(const attention_call *call, const attention_reference *r)
{
    ht_dtype type = call->out.dtype;
    bool coarse = is_fp8(type) || call->options.rounding.stochastic;
    array errors = values_of(&call->out);
    for (int64_t i = 0; i < errors.count; i++) {
        double got = errors.at[i], exact = r->out.at[i];
        bool overflows = fabs(exact) > largest_value(type);
        if (!overflows && (isnan(exact) ? !isnan(got) : !isfinite(got)))
            fail_case("element %" PRId64 " is %g, not %g", i, got, exact);
        double rounding = coarse ? spacing(type, exact) : spacing(type, 0) / 2;
        errors.at[i] = overflows ? 0 : fmax(0, fabs(got - exact) - r->slack.at[i] - rounding);
    }
    return errors;
}

typedef struct line {
    const char *kind;
    int64_t number, start, step, count;
} line;

static void check_line(line l, array errors, array magnitude, double u)
{
    double error = 0, scale = 0;
    for (int64_t i = 0, at = l.start; i < l.count; i++, at += l.step) {
        error += errors.at[at] * errors.at[at];
        scale += isnan(magnitude.at[at]) ? 0 : magnitude.at[at] * magnitude.at[at];
    }
    if (sqrt(error) > 8 * u * sqrt(scale))
        fail_case("%s %" PRId64 ", from element %" PRId64 ", has an error of %.3gu, above 8u",
                  l.kind, l.number, l.start, sqrt(error / scale) / u);
}

static void check_rows_and_channels(const attention_call *call, const attention_reference *r,
                                    double u)
{
    array errors = excess_errors(call, r);
    int64_t width = last_of(errors.shape), queries = errors.shape.n[errors.shape.rank - 2];
    for (int64_t start = 0; start < errors.count; start += queries * width) {
        for (int64_t i = 0; i < queries; i++)
            check_line((line){"row", i, start + i * width, 1, width}, errors, r->magnitude, u);
        for (int64_t i = 0; i < width; i++)
            check_line((line){"channel", i, start + i, width, queries}, errors, r->magnitude, u);
    }
}

bool is_strict(const attention_call *call)
{
    ht_math math = call->options.math;
    return math == HT_MATH_STRICT || (math == HT_MATH_DEFAULT && call->out.dtype == HT_F32);
}

attention_reference assert_attended(const attention_call *call)
{
    const ht_attention_options *options = &call->options;
    attention_reference r = reference_attention(call, HT_NO_TYPE);

    ht_dtype type = call->out.dtype;
    if (is_strict(call)) {
        assert_int_equal(options->report->f32_products, all_products(options->report));
        assert_rounded(&call->out, r.out, r.slack, options->rounding);
    } else {
        double u = type == HT_F32 || type == HT_F16 ? 0x1p-11 : 0x1p-8;
        check_rows_and_channels(call, &r, u);
        for (int64_t row = 0; row < r.lse.count; row++)
            r.lse_slack.at[row] += 8 * u;
    }
    if (options->lse)
        assert_rounded(options->lse, r.lse, r.lse_slack, NEAREST);
    return r;
}

attention_reference check_attention(attention_call *call)
{
    call->options.report = case_memory(sizeof *call->options.report);
    run_attention(call);
    return assert_attended(call);
}

void check_fast_routes(attention_call *call)
{
    check_attention(call);
    restore_memory();
    if (trade_bf16_for_int16(call))
        check_attention(call);
}
