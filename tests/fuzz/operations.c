/* The options and shapes of each operation. They agree with each other, but for rare extremes. */
#include "draft.h"

#include "support/attention.h"
#include "support/caches.h"

static void draw_math(draft *d, ht_math *math)
{
    d->math = math;
    *math = draw_choice(d, "math", (int)random_between(0, HT_MATH_INT8), HT_MATH_INT8);
}

static void draw_activation(draft *d, ht_activation *activation)
{
    int usual = one_in(2) ? 0 : (int)random_between(0, LAST_ACTIVATION);
    d->activation = activation;
    *activation = draw_choice(d, "activation", usual, LAST_ACTIVATION);
}

static bool draw_panels(draft *d, ht_layout *layout)
{
    *layout = draw_choice(d, "layout", one_in(3), HT_PANELS);
    return *layout == HT_PANELS;
}

static extents first_axes(extents shape, int dropped)
{
    shape.rank -= dropped;
    return shape;
}

static extents any_rows(void)
{
    return draw_lengths(16, joined(leading_weights(6), one_in(6) ? SHAPE(4) : SHAPE(3, 4)));
}

static extents as_panels(extents matrix)
{
    return SHAPE((matrix.n[1] + HT_PANEL_WIDTH - 1) / HT_PANEL_WIDTH, matrix.n[0], HT_PANEL_WIDTH);
}

static extents with_ones(extents shape)
{
    for (int axis = 0; axis < shape.rank; axis++)
        shape.n[axis] = one_in(4) ? 1 : shape.n[axis];
    return shape;
}

static ht_dtype result_type(const draft *d)
{
    return d->sample->arguments[0].tensor.dtype;
}

/* With a last axis that suits the sample's weights. */
static extents for_weights(const sample *s, extents shape)
{
    if (s->low_bit)
        shape.n[shape.rank - 1] = low_bit_columns(last_of(shape));
    return shape;
}

static void draw_cast(draft *d, sample *s)
{
    extents shape = one_in(30) ? (extents){0} : any_rows();
    if (s->low_bit)
        shape = for_weights(s, draw_lengths(14, one_in(3) ? SHAPE(1, 3, 4) : SHAPE(3, 4)));
    add_result(d, "out", VALUES, shape);
    add_input(d, "x", VALUES, shape);
    if (s->operation == QUANTIZE) {
        s->options.quantize.given_scales = draw_flag("given_scales");
        s->options.quantize.power_of_two = draw_flag("power_of_two");
    }
    d->tolerance = 0;
}

static void draw_scaled_add(draft *d, sample *s)
{
    extents shape = one_in(30) ? (extents){0} : any_rows();
    add_result(d, "x", VALUES, shape);
    add_input(d, "y", VALUES, one_in(2) ? shape : random_broadcast_shape(shape));
    s->a = draw_real(d, "a", PICK_REAL(1, 1, 0, 0.9, -2));
    s->b = draw_real(d, "b", PICK_REAL(1, -1, 0, 0.3));
}

static void draw_reduce(draft *d, sample *s)
{
    bool panels = draw_panels(d, &s->options.reduce.layout);
    draw_activation(d, &s->options.reduce.activation);
    extents rows = panels ? draw_lengths(14, SHAPE(1, 1)) : any_rows();
    extents shape = panels ? as_panels(rows) : rows;
    add_result(d, "out", VALUES, shape);
    add_input(d, "partials", VALUES, shape);
    optional(add_input(d, "bias", VALUES, SHAPE(last_of(rows))), 2);
    for (int64_t more = random_between(0, one_in(8) ? 36 : 3); more > 0; more--)
        add_input(d, "partials", VALUES, shape);
}

static void draw_norm(draft *d, sample *s)
{
    extents shape = any_rows();
    add_result(d, "out", VALUES, shape);
    if (s->operation == RESIDUAL_NORM)
        add_result(d, "residual", VALUES, shape)->optional = true;
    add_input(d, "x", VALUES, shape);
    if (optional(add_input(d, "weight", VALUES, SHAPE(last_of(shape))), 2) && one_in(2))
        s->options.norm.weight_offset = draw_real(d, "weight_offset", 1);
    if (s->operation != RMS_NORM)
        optional(add_input(d, "bias", VALUES, SHAPE(last_of(shape))), 2);
    s->options.norm.eps = draw_real(d, "eps", PICK_REAL(1e-5, 0.5));
    d->tolerance = 2e-4; /* a row may be nearly constant */
}

static void draw_rope(draft *d, sample *s)
{
    extents shape = any_rows(), rows = first_axes(shape, 1);
    extents pairs = SHAPE(last_of(shape) / PICK(2, 2, 3));
    add_result(d, "out", VALUES, shape);
    add_input(d, "x", VALUES, shape);
    add_input(d, "cos", VALUES, joined(random_broadcast_shape(rows), pairs));
    add_input(d, "sin", VALUES, joined(random_broadcast_shape(rows), pairs));
    s->options.rope.interleaved = draw_flag("interleaved");
}

static void draw_softmax_block(draft *d, sample *s)
{
    bool panels = draw_panels(d, &s->options.softmax_block.layout);
    extents rows = panels ? draw_lengths(15, SHAPE(1, 1)) : any_rows();
    add_result(d, "weights", VALUES, panels ? as_panels(rows) : rows);
    add_result(d, "row_max", F32_VALUES, first_axes(rows, 1));
    add_result(d, "row_sum", F32_VALUES, first_axes(rows, 1));
    add_input(d, "scores", VALUES, panels ? as_panels(rows) : rows);
    s->a = draw_real(d, "scale", PICK_REAL(1, 0.125, 0, -3));
    s->options.softmax_block.keys =
        draw_integer(d, "keys", one_in(2) ? HT_ALL_KEYS : random_between(0, last_of(rows)));
}

static void draw_merge_block(draft *d, sample *s)
{
    bool panels = draw_panels(d, &s->options.merge_block.layout);
    extents rows = panels ? draw_lengths(15, SHAPE(1, 1)) : any_rows();
    add_result(d, "acc", F32_VALUES, rows);
    add_result(d, "acc_max", F32_VALUES, first_axes(rows, 1));
    add_result(d, "acc_sum", F32_SUMS, first_axes(rows, 1));
    add_input(d, "values", VALUES, panels ? as_panels(rows) : rows);
    add_input(d, "row_max", F32_VALUES, first_axes(rows, 1));
    add_input(d, "row_sum", F32_SUMS, first_axes(rows, 1));
    s->first = draw_flag("first");
    s->last = draw_flag("last");
}

static void draw_merge_attention(draft *d, sample *s)
{
    (void)s;
    extents shape = any_rows();
    add_result(d, "out", VALUES, shape);
    optional(add_result(d, "lse", F32_VALUES, first_axes(shape, 1)), 2);
    for (int64_t parts = random_between(1, one_in(8) ? 19 : 3); parts > 0; parts--) {
        add_input(d, "outs", VALUES, shape);
        add_input(d, "lses", F32_VALUES, first_axes(shape, 1));
    }
}

static void draw_adamw(draft *d, sample *s)
{
    extents shape = any_rows();
    add_result(d, "parameter", VALUES, shape);
    add_result(d, "mean", VALUES, shape);
    add_result(d, "mean_square", SQUARES, shape);
    optional(add_result(d, "max_mean_square", SQUARES, shape), 3);
    add_input(d, "gradient", VALUES, shape);
    s->step = draw_integer(d, "step", PICK(1, 2, 1000));
    ht_adamw_options *options = &s->options.adamw;
    options->learning_rate = draw_real(d, "learning_rate", 0.25);
    options->beta1 = draw_real(d, "beta1", PICK_REAL(0.9, 0));
    options->beta2 = draw_real(d, "beta2", PICK_REAL(0.999, 0.5));
    options->eps = draw_real(d, "eps", 1e-8);
    options->weight_decay = draw_real(d, "weight_decay", PICK_REAL(0.1, 0));
    options->coupled_weight_decay = draw_flag("coupled_weight_decay");
    options->maximize = draw_flag("maximize");
}

static void draw_sgd(draft *d, sample *s)
{
    extents shape = any_rows();
    add_result(d, "parameter", VALUES, shape);
    bool has_velocity = optional(add_result(d, "velocity", VALUES, shape), 2);
    add_input(d, "gradient", VALUES, shape);
    s->step = draw_integer(d, "step", PICK(1, 2));
    ht_sgd_options *options = &s->options.sgd;
    options->learning_rate = draw_real(d, "learning_rate", 0.25);
    options->momentum = draw_real(d, "momentum", has_velocity ? PICK_REAL(0.9, 0.9, 0) : 0);
    options->dampening = draw_real(d, "dampening", PICK_REAL(0, 0.5));
    options->weight_decay = draw_real(d, "weight_decay", PICK_REAL(0.1, 0));
    options->nesterov = draw_flag("nesterov");
    options->maximize = draw_flag("maximize");
}

/* Lengths and pages are drawn blindly, so they may not hold the tokens, or may collide. */
static void draw_append(draft *d, sample *s)
{
    /* Heads, new tokens, older ones and channels. */
    extents n = draw_lengths(14, SHAPE(2, 4, 2, 4)), batch = draw_lengths(3, leading_weights(5));
    int64_t rows = d->keys = n.n[1] + n.n[2],
            channels[] = {n.n[3], PICK(n.n[3], random_between(0, 40))};
    bool paged = batch.rank == 1 && one_in(2), has_v = !one_in(4);
    extents entries = paged ? SHAPE(rows + 1) : batch;
    const char *const names[] = {"k_cache", "v_cache", "k", "v"};
    for (int i = 0; i < 4; i++) {
        extents shape = i < 2 ? joined(entries, SHAPE(n.n[0], paged ? 3 : rows, channels[i]))
                              : joined(batch, SHAPE(n.n[0], n.n[1], channels[i % 2]));
        (i < 2 ? add_result : add_input)(d, names[i], VALUES, shape)->missing = i % 2 && !has_v;
    }
    bool cut = optional(add_input(d, "kv_lengths", LENGTHS, random_broadcast_shape(batch)), 3);
    if (paged)
        add_input(d, "pages", LENGTHS, joined(batch, SHAPE(rows / 3 + 1)));
    s->options.append.given_scales = draw_flag("given_scales");
    d->doubtful |= cut || paged || n.n[3] > HT_MAX_HEAD_SIZE;
    d->tolerance = 0;
}

/* Attention's shapes, without their channels. */
typedef struct attended {
    extents batch, heads, q, k, v, out;
    int64_t queries, columns;      /* in a sequence at most, and in the mask */
    placement of_queries, of_keys; /* only of sequences that may be packed or paged */
} attended;

/* `n` holds the key heads, their group, the queries and the keys. */
static attended draw_dense_batch(extents n)
{
    attended a = {draw_lengths(3, leading_weights(5)), .queries = n.n[2], .columns = n.n[3]};
    bool matrices = a.batch.rank == 0 && one_in(3);
    extents key_heads = matrices ? (extents){0} : SHAPE(n.n[0]);
    a.heads = matrices ? (extents){0} : SHAPE(n.n[0] * n.n[1]);
    /* Whichever has the whole batch, the others may broadcast. */
    extents batches[] = {with_ones(a.batch), with_ones(a.batch), with_ones(a.batch)};
    batches[random_between(0, 2)] = a.batch;
    a.out = joined(joined(a.batch, a.heads), SHAPE(a.queries));
    a.q = joined(joined(batches[0], a.heads), SHAPE(a.queries));
    a.k = joined(joined(batches[1], key_heads), SHAPE(a.columns));
    a.v = joined(joined(batches[2], key_heads), SHAPE(a.columns));
    return a;
}

static extents token_rows(const placement *p, int64_t heads)
{
    return p->layout == PACKED ? SHAPE(heads, p->rows) : SHAPE(p->entries, heads, p->rows);
}

static attended draw_sequences(extents n)
{
    attended a = {SHAPE(random_between(1, 4)), SHAPE(n.n[0] * n.n[1]), .queries = n.n[2]};
    token_layout of_keys = PICK(PADDED, PACKED, PAGED, PAGED);
    bool packed = of_keys == PADDED || one_in(2);
    array queries = integer_array(a.batch, packed ? 0 : a.queries, a.queries);
    a.of_queries = place_tokens(packed ? PACKED : PADDED, queries, 0, 0);
    a.of_keys = place_tokens(of_keys, integer_array(a.batch, 0, n.n[3]), PICK(1, 3, 16, 64),
                             SPARE_ROOM | SHARED);
    a.out = a.q = token_rows(&a.of_queries, a.heads.n[0]);
    a.k = a.v = token_rows(&a.of_keys, n.n[0]);
    a.columns = of_keys == PAGED ? a.of_keys.longest : a.of_keys.rows;
    return a;
}

static void draw_positions(draft *d, const attended *a)
{
    ht_attention_options *options = &d->sample->options.attention;
    options->causal = draw_flag("causal");
    options->window_before =
        draw_integer(d, "before", one_in(4) ? random_between(0, d->keys) : HT_UNBOUNDED);
    options->window_after =
        draw_integer(d, "after", one_in(4) ? random_between(0, d->keys) : HT_UNBOUNDED);
    bool cut = a->of_keys.lengths.count > 0;
    if (cut)
        add_list(d, "kv_lengths", a->of_keys.kv_lengths);
    else
        cut = optional(add_input(d, "kv_lengths", LENGTHS, random_broadcast_shape(a->batch)), 4);
    if (optional(add_input(d, "q_offsets", OFFSETS, random_broadcast_shape(a->batch)), 5))
        return;
    int64_t plain = a->queries == d->keys && !cut ? HT_OFFSET_UNSET : 0;
    options->q_offset = draw_integer(
        d, "q_offset", PICK(plain, HT_OFFSET_END, random_between(-2 * a->queries, 2 * d->keys)));
}

static void draw_attention(draft *d, sample *s)
{
    /* Long caches, and the squarer shapes of the int16 route. */
    extents n = draw_lengths(21, one_in(2) ? SHAPE(1, 1, 2, 12, 6) : SHAPE(1, 1, 9, 9, 6));
    n.n[3] = one_in(5) ? n.n[2] : n.n[3];
    int64_t depth = n.n[4], value_depth = one_in(2) ? depth : random_between(0, 80);
    bool pairs = one_in(4);
    if (pairs) {
        depth = paired_size(depth, HT_BF16);
        value_depth = paired_size(value_depth, HT_BF16);
    }
    d->doubtful |= depth > HT_MAX_HEAD_SIZE;
    /* Their lists are made at once, so they must be short. */
    attended a = n.n[2] + n.n[3] < 5000 && one_in(3) ? draw_sequences(n) : draw_dense_batch(n);
    d->keys = a.columns;

    argument *values[4];
    values[0] = add_result(d, "out", VALUES, joined(a.out, SHAPE(value_depth)));
    optional(add_result(d, "lse", F32_VALUES, a.out), 2);
    values[1] = add_input(d, "q", VALUES, joined(a.q, SHAPE(depth)));
    values[2] = add_input(d, "k", VALUES, joined(a.k, SHAPE(depth)));
    values[3] = add_input(d, "v", VALUES, joined(a.v, SHAPE(value_depth)));
    for (int i = 0; pairs && i < COUNT_OF(values); i++)
        values[i]->tensor.dtype = HT_BF16;
    optional(add_input(d, "mask", MASK, random_broadcast_shape(joined(a.out, SHAPE(d->keys)))), 3);
    optional(add_input(d, "sinks", VALUES, a.heads.rank ? a.heads : SHAPE(1)), 4);
    draw_positions(d, &a);
    add_list(d, "q_starts", list_if(&a.of_queries, PACKED));
    add_list(d, "kv_starts", list_if(&a.of_keys, PACKED));
    add_list(d, "pages", list_if(&a.of_keys, PAGED));
    d->work = (double)count_of(a.out) * (double)d->keys * (double)(depth + value_depth + 8);

    ht_attention_options *options = &s->options.attention;
    draw_math(d, &options->math);
    options->scale = draw_real(d, "scale", PICK_REAL(NAN, NAN, 1, 0, -0.25));
    options->softcap = draw_real(d, "softcap", one_in(4) ? PICK_REAL(0.5, 30) : INFINITY);
    options->report = one_in(2) ? case_memory(sizeof *options->report) : NULL;
    d->tolerance = 1e-4;
    if (options->math >= HT_MATH_FAST || (!options->math && result_type(d) != HT_F32))
        d->tolerance = result_type(d) == HT_F32 || result_type(d) == HT_F16 ? 0x1p-8 : 0x1p-5;
}

static void draw_epilogue(draft *d, extents out, extents bias, ht_activation *activation)
{
    optional(add_input(d, "bias", VALUES, bias), 2);
    optional(add_input(d, "add", VALUES, one_in(2) ? out : random_broadcast_shape(out)), 3);
    draw_activation(d, activation);
}

/* Rounding errors add up like a random walk. */
static void tolerate_product(draft *d, int64_t depth)
{
    double step = *d->math == HT_MATH_INT8 && d->sample->low_bit ? 0x1p-6 : 0x1p-11;
    d->tolerance =
        *d->math >= HT_MATH_FAST ? step * sqrt((double)depth + 1) : 0x1p-21 * ((double)depth + 16);
}

/* After the other tensors. Each factor's error is multiplied by the other, which is a sum. */
static void finish_linear(draft *d, bool has_gate, extents w)
{
    if (has_gate)
        optional(add_input(d, "gate_bias", VALUES, first_axes(w, 1)), 2);
    draw_math(d, &d->sample->options.linear.math);
    tolerate_product(d, last_of(w));
    d->tolerance *= has_gate ? 8 * sqrt((double)last_of(w) + 1) : 1;
}

static void draw_linear(draft *d, sample *s)
{
    extents n = for_weights(s, draw_lengths(22, joined(leading_weights(5), SHAPE(4, 6, 6))));
    int64_t columns = n.n[n.rank - 2], depth = last_of(n);
    extents rows = one_in(12) ? (extents){0} : first_axes(n, 2), out = joined(rows, SHAPE(columns));
    add_result(d, "out", VALUES, out);
    add_input(d, "x", VALUES, joined(rows, SHAPE(depth)));
    add_input(d, "w", VALUES, SHAPE(columns, depth));
    draw_epilogue(d, out, SHAPE(columns), &s->options.linear.activation);
    finish_linear(d, optional(add_input(d, "gate", VALUES, SHAPE(columns, depth)), 4),
                  SHAPE(columns, depth));
}

static void draw_grouped_linear(draft *d, sample *s)
{
    /* Tokens, their choices, columns and depth. */
    extents n = for_weights(s, draw_lengths(20, joined(leading_weights(4), SHAPE(4, 1, 6, 6))));
    extents choices = first_axes(n, 2), out = first_axes(n, 1);
    extents w = SHAPE(random_size(20), last_of(out), last_of(n));
    add_result(d, "out", VALUES, out);
    add_input(d, "x", VALUES, joined(first_axes(choices, one_in(2)), SHAPE(last_of(n))));
    add_input(d, "w", VALUES, w);
    add_input(d, "experts", LENGTHS, choices);
    d->keys = w.n[0] - 1;
    bool has_gate = optional(add_input(d, "gate", VALUES, w), 2);
    draw_epilogue(d, out, first_axes(w, 1), &s->options.linear.activation);
    finish_linear(d, has_gate, w);
}

static void draw_matmul(draft *d, sample *s)
{
    extents n = draw_lengths(22, joined(leading_weights(5), SHAPE(4, 4, 4))),
            batch = first_axes(n, 3);
    extents rows = SHAPE(n.n[n.rank - 3]), columns = SHAPE(n.n[n.rank - 2]);
    extents of_a = batch, of_b = batch, depth = SHAPE(last_of(n));
    bool a_is_smaller = one_in(2);
    extents *smaller = a_is_smaller ? &of_a : &of_b;
    *smaller = random_broadcast_shape(batch);
    if (smaller->rank == 0 && one_in(4))
        (a_is_smaller ? &rows : &columns)->rank = 0;
    add_result(d, "out", VALUES, joined(joined(batch, rows), columns));
    add_input(d, "a", VALUES, joined(joined(of_a, rows), depth));
    add_input(d, "b", VALUES, joined(joined(of_b, depth), columns));
    draw_math(d, &s->options.matmul.math);
    tolerate_product(d, depth.n[0]);
}

static void draw_geometry(draft *d, ht_conv_geometry *geometry, bool dense)
{
    bool same = one_in(4);
    for (int axis = 0; axis < 2; axis++) {
        geometry->stride[axis] = draw_integer(d, "stride", dense ? 1 : PICK(1, 2, 2, 3, 7));
        geometry->dilation[axis] = draw_integer(d, "dilation", dense ? 1 : PICK(1, 1, 2, 5));
        for (int side = 0; side < 2; side++)
            geometry->padding[axis][side] =
                draw_integer(d, "padding", same ? HT_SAME_PADDING : PICK(0, 0, 1, 1, 2, 9));
    }
}

static void draw_conv2d(draft *d, sample *s)
{
    /* Images, height, width, groups, and each group's channels and filters. */
    extents n = draw_lengths(19, one_in(2) ? SHAPE(1, 4, 4, 0, 6, 6) : SHAPE(1, 4, 4, 6, 1, 1));
    bool for_winograd = one_in(6);
    if (for_winograd)
        n = SHAPE(PICK(1, 1, 2), random_between(6, 26), random_between(6, 26), 1,
                  random_between(16, 70), random_between(16, 70));
    int64_t groups = n.n[3], side = for_winograd ? 3 : PICK(1, 3, 3, 5, 0);
    extents taps = side ? SHAPE(side, side) : SHAPE(random_between(1, 9), random_between(1, 9));
    extents x = SHAPE(n.n[0], n.n[1], n.n[2], groups * n.n[4]);
    extents w = SHAPE(groups * n.n[5], taps.n[0], taps.n[1], n.n[4]), out = SHAPE(1, 1, 1, 1);
    ht_conv2d_options *options = &s->options.conv2d;
    draw_geometry(d, &options->geometry, for_winograd || one_in(3));
    options->geometry.groups = draw_integer(d, "groups", groups);
    if (ht_conv2d_shape(out.n, x.n, w.n, &options->geometry) != HT_OK) {
        d->faulty = true;
        d->work = one_in(4) ? 0 : INFINITY; /* they would be too common */
    }
    add_result(d, "out", VALUES, out);
    add_input(d, "x", VALUES, x);
    add_input(d, "w", VALUES, w);
    draw_epilogue(d, out, SHAPE(last_of(out)), &options->activation);
    draw_math(d, &options->math);
    int64_t depth = count_of(taps) * n.n[4];
    d->work += (double)count_of(out) * (double)depth;
    tolerate_product(d, depth);
    if (options->math != HT_MATH_STRICT) /* Winograd's promise */
        d->tolerance += 0x1p-12 * sqrt((double)depth);
}

static void draw_rounding(draft *d, sample *s)
{
    ht_rounding *rounding = &s->options.common.rounding;
    *rounding = random_rounding();
    rounding->saturate = draw_choice(d, "saturate", (int)rounding->saturate, HT_SATURATE_OFF);
    if (!rounding->stochastic)
        return;
    s->stream = *rounding->stochastic;
    s->first_offset = s->stream.offset;
    rounding->stochastic = &s->stream;
}

draft draw_draft(operation op)
{
    static void (*const drawers[])(draft *, sample *) = {
        [CAST] = draw_cast,
        [QUANTIZE] = draw_cast,
        [SCALED_ADD] = draw_scaled_add,
        [REDUCE] = draw_reduce,
        [LAYER_NORM] = draw_norm,
        [RMS_NORM] = draw_norm,
        [RESIDUAL_NORM] = draw_norm,
        [ROPE] = draw_rope,
        [SOFTMAX_BLOCK] = draw_softmax_block,
        [MERGE_BLOCK] = draw_merge_block,
        [MERGE_ATTENTION] = draw_merge_attention,
        [ADAMW] = draw_adamw,
        [SGD] = draw_sgd,
        [APPEND_KV] = draw_append,
        [ATTENTION] = draw_attention,
        [LINEAR] = draw_linear,
        [GROUPED_LINEAR] = draw_grouped_linear,
        [MATMUL] = draw_matmul,
        [CONV2D] = draw_conv2d,
    };
    draft d = {.sample = empty_sample(op), .tolerance = 1e-5};
    note("\n%s; ", d.sample->name);
    d.sample->low_bit = draw_low_bit(op);
    drawers[op](&d, d.sample);
    if (op != MERGE_BLOCK)
        draw_rounding(&d, d.sample);
    /* Its noise goes by position in the new tokens, and not in the results. */
    d.wild |= op == APPEND_KV && d.sample->options.common.rounding.stochastic;
    return d;
}
