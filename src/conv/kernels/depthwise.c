/* A microtile is a few results side by side, whose sums stay in registers from the first tap to the
 * epilogue. A branch skips each pixel that is padding, so the image's edges need no code of their
 * own. */
#include "conv/kernels/depthwise.h"

#include "conv/kernels/pixel_vectors.h"

enum {
    PANEL = SPAN_ELEMENTS,
    PIXELS = HT_DEPTHWISE_MR,
    MOST_SLIDING_TAPS = 5,
    VECTORS = TILE_ROWS * TILE_VECTORS >= 24 ? 2 : 1 /* of filters, as the registers allow */
};

/* What a microtile's loops are compiled for. */
typedef struct {
    ht_group_form form;
    ht_dtype dtype;
    span extent;
} microtile_shape;

/* Neighbouring filters, whose groups lie within one vector of a pixel or are one larger group. */
typedef struct {
    int64_t filters, offset; /* the bytes to those words */
    uint8_t words[LANES];    /* the first of each filter's group, from there */
} filter_vector;

typedef struct {
    const ht_depthwise_window *window;
    int slide; /* 3 or 5 taps share each pixel that they decode, where the stride is 1 or 2 */
    int64_t sliding_taps;                         /* the first so many of each row of a filter */
    const ht_depthwise_step *singles, *steps_end; /* the sliding steps come first */
    int64_t row, column;                          /* of the first result */
    uintptr_t patch;                              /* its first pixel, which may be padding */
    const filter_vector *vectors;                 /* for groups */
} microtile;

typedef f32v microtile_sums[PIXELS][SPAN_VECTORS];

/* Offsets may lie far out in the padding, where they wrap around harmlessly. */
INLINE uintptr_t offset_of(const ht_depthwise_window *window, int64_t row, int64_t column)
{
    return (uintptr_t)row * (uintptr_t)window->x.line_stride +
           (uintptr_t)column * (uintptr_t)window->x.pixel_stride;
}

static ht_depthwise_step *list_taps(ht_depthwise_step *step, const ht_depthwise_window *window,
                                    ht_range rows, ht_range columns, int together)
{
    const ht_conv_axis *down = &window->down, *across = &window->across;
    for (int64_t row = rows.first; row < rows.end; row++)
        for (int64_t column = columns.first; column < columns.end; column += together)
            for (int64_t word = 0; word < window->group_words; word++)
                *step++ = (ht_depthwise_step){
                    offset_of(window, row * down->dilation, column * across->dilation) +
                        (uintptr_t)(word / LANES * VECTOR_BYTES),
                    ((row * across->taps + column) * window->group_words + word) * PANEL,
                    window->inside + column, (int32_t)(word % LANES)};
    return step;
}

static void list_steps(microtile *s, ht_range rows)
{
    const ht_depthwise_window *window = s->window;
    ht_range sliding = {0, s->sliding_taps}, rest = {s->sliding_taps, window->across.taps};
    ht_depthwise_step *singles = list_taps(window->steps, window, rows, sliding, s->slide);
    s->singles = singles;
    s->steps_end = list_taps(singles, window, rows, rest, 1);
}

/* For each step's column, a bit for each pixel that it reads, unless that is padding. */
INLINE void mark_inside(const microtile *s, int64_t left)
{
    const ht_conv_axis *across = &s->window->across;
    for (int64_t tap = 0; tap < across->taps; tap += tap < s->sliding_taps ? s->slide : 1) {
        int64_t first = left + tap * across->dilation;
        ht_range inside = tap < s->sliding_taps
                              ? ht_places_within(across, first, 1, 2 * PIXELS + MOST_SLIDING_TAPS)
                              : ht_places_within(across, first, across->stride, PIXELS);
        s->window->inside[tap] = (1U << inside.end) - (1U << inside.first);
    }
}

INLINE f32v add_product(f32v sum, f32v x, f32v w, ht_group_form form)
{
#ifdef HAS_BF16_DOT
    if (form == HT_BF16_GROUPS)
        return dot_bf16(sum, (u32v)x, (u32v)w);
#endif
    (void)form;
    return fmadd(x, w, sum);
}

INLINE void add_products(f32v *sums, const f32v *x, const f32v *w, microtile_shape shape)
{
    UNROLLED_FOR (i, shape.extent.vectors)
        sums[i] = add_product(sums[i], x[i], w[i], shape.form);
}

INLINE const char *pixel_at(uintptr_t x)
{
    return (const char *)x; /* NOLINT(performance-no-int-to-ptr) */
}

/* Some filters, as the steps find them. */
typedef struct {
    uintptr_t x, pixel_step;
    const float *w;
    int64_t gap; /* for groups: the bytes of x from one vector to the next */
    i32v words[VECTORS];
} operands;

INLINE f32v read_vector(const operands *from, uintptr_t x, int i, int32_t word,
                        microtile_shape shape)
{
    const char *pixel = pixel_at(x);
    if (shape.form == HT_OWN_CHANNEL)
        return load_wide(pixel + i * LANES * ht_element_bytes(shape.dtype), shape.dtype);
    return permute(load(pixel + i * from->gap), from->words[i] + word);
}

/* Result p and tap t meet the step's pixel p * stride + t. */
INLINE void add_step(microtile_sums sums, const microtile *s, const ht_depthwise_step *step,
                     operands from, int taps, int stride, microtile_shape shape)
{
    int64_t tap_pitch = (shape.form == HT_OWN_CHANNEL ? 1 : s->window->group_words) * PANEL;
    f32v weights[MOST_SLIDING_TAPS][VECTORS], values[VECTORS];
    UNROLLED_FOR (tap, taps)
        UNROLLED_FOR (i, shape.extent.vectors)
            weights[tap][i] = load(from.w + step->w + tap * tap_pitch + i * LANES);
    uintptr_t x = from.x + step->x;
    uint32_t inside = *step->inside;
    int32_t word = step->word;
    UNROLLED_FOR (last, PIXELS + (taps - 1) / stride) /* the last result that meets the pixel */
        UNROLLED_FOR (phase, stride) {
            int pixel = last * stride + phase;
            if (pixel < (PIXELS - 1) * stride + taps &&
                __builtin_expect(inside >> pixel & 1, true)) {
                UNROLLED_FOR (i, shape.extent.vectors)
                    values[i] = read_vector(&from, x, i, word, shape);
                UNROLLED_FOR (back, (taps - phase + stride - 1) / stride)
                    if (back <= last && last - back < PIXELS)
                        add_products(sums[last - back], values, weights[phase + back * stride],
                                     shape);
            }
            x += from.pixel_step;
        }
}

INLINE void add_steps(microtile_sums sums, const microtile *s, operands from, int taps, int stride,
                      microtile_shape shape)
{
    for (const ht_depthwise_step *step = s->window->steps; step < s->singles; step++)
        add_step(sums, s, step, from, taps, stride, shape);
}

INLINE operands find_operands(const microtile *s, int64_t filter, const filter_vector *vector,
                              microtile_shape shape)
{
    const ht_depthwise_window *window = s->window;
    const char *panel = window->w + (uint64_t)filter / PANEL * (uint64_t)window->panel_bytes;
    operands from = {.pixel_step = (uintptr_t)window->x.pixel_stride,
                     .w = (const float *)panel + (uint64_t)filter % PANEL};
    if (shape.form == HT_OWN_CHANNEL) {
        from.x = s->patch + (uintptr_t)(filter * ht_element_bytes(shape.dtype));
        return from;
    }
    from.x = s->patch + (uintptr_t)vector->offset;
    from.gap = vector[shape.extent.vectors - 1].offset - vector->offset;
    UNROLLED_FOR (i, shape.extent.vectors)
        from.words[i] = (i32v)widen_u8(load_bytes(vector[i].words, LANES));
    return from;
}

INLINE void convolve_filters(const microtile *s, int64_t filter, const filter_vector *vector,
                             microtile_shape shape)
{
    const ht_depthwise_window *window = s->window;
    operands from = find_operands(s, filter, vector, shape);
    microtile_sums sums;
    UNROLLED_FOR (p, PIXELS)
        UNROLLED_FOR (i, shape.extent.vectors)
            sums[p][i] = splat(0);
    bool is_strided = window->across.stride > 1;
    if (s->slide == 3 && !is_strided)
        add_steps(sums, s, from, 3, 1, shape);
    else if (s->slide == 3)
        add_steps(sums, s, from, 3, 2, shape);
    else if (!is_strided)
        add_steps(sums, s, from, 5, 1, shape);
    else
        add_steps(sums, s, from, 5, 2, shape);
    from.pixel_step *= (uintptr_t)window->across.stride;
    for (const ht_depthwise_step *step = s->singles; step < s->steps_end; step++)
        add_step(sums, s, step, from, 1, 1, shape);

    if (shape.dtype == HT_BF16 && window->scale != 1) {
        UNROLLED_FOR (p, PIXELS)
            UNROLLED_FOR (i, shape.extent.vectors)
                sums[p][i] *= window->scale;
    }
    pixel_place at = {s->row, s->column, window->across.outputs - s->column, filter};
    write_pixels(&window->out, at, sums, PIXELS, shape.extent);
}

INLINE void convolve_microtile(const microtile *s, ht_group_form form, ht_dtype dtype)
{
    const filter_vector *vector = s->vectors;
    for (int64_t filter = 0, end = s->window->filters; filter < end;) {
        int64_t count = ht_min(end - filter, VECTORS * LANES);
        if (form != HT_OWN_CHANNEL) {
            bool are_whole = count == VECTORS * LANES && filter % count == 0 &&
                             vector[0].filters == LANES && vector[VECTORS - 1].filters == LANES;
            count = are_whole ? count : vector->filters;
        }
        if (count == VECTORS * LANES) {
            convolve_filters(s, filter, vector, (microtile_shape){form, dtype, {VECTORS, LANES}});
            vector += VECTORS;
        } else {
            count = ht_min(count, LANES);
            convolve_filters(s, filter, vector++,
                             (microtile_shape){form, dtype, VECTOR_SPAN(count)});
        }
        filter += count;
    }
}

/* Apart, they compile faster and keep their registers. */
typedef void microtile_kernel(const microtile *s);

static void convolve_f32(const microtile *s)
{
    convolve_microtile(s, HT_OWN_CHANNEL, HT_F32);
}

static void convolve_f16(const microtile *s)
{
    convolve_microtile(s, HT_OWN_CHANNEL, HT_F16);
}

static void convolve_bf16(const microtile *s)
{
    convolve_microtile(s, HT_OWN_CHANNEL, HT_BF16);
}

static void convolve_f32_groups(const microtile *s)
{
    convolve_microtile(s, HT_F32_GROUPS, HT_F32);
}

#ifdef HAS_BF16_DOT
static void convolve_bf16_groups(const microtile *s)
{
    convolve_microtile(s, HT_BF16_GROUPS, HT_BF16);
}
#endif

static microtile_kernel *kernel_for(const ht_depthwise_window *window)
{
#ifdef HAS_BF16_DOT
    if (window->form == HT_BF16_GROUPS)
        return convolve_bf16_groups;
#endif
    if (window->form == HT_F32_GROUPS)
        return convolve_f32_groups;
    if (window->x.dtype == HT_F32)
        return convolve_f32;
    return window->x.dtype == HT_F16 ? convolve_f16 : convolve_bf16;
}

static void list_vectors(filter_vector *vector, const ht_depthwise_window *window)
{
    int64_t words = window->group_words, group_start = 0, place = window->lost_filters;
    for (int64_t filter = 0; filter < window->filters; vector++) {
        int64_t start = group_start;
        int64_t most = ht_min(ht_min(window->filters - filter, PANEL - filter % PANEL), LANES);
        *vector = (filter_vector){.offset = 4 * start};
        for (; vector->filters < most && group_start + ht_min(words, LANES) <= start + LANES;
             filter++) {
            vector->words[vector->filters++] = (uint8_t)(group_start - start);
            place = place + 1 < window->group_filters ? place + 1 : 0;
            group_start += place == 0 ? words : 0;
        }
    }
}

static void convolve_row(microtile *s, microtile_kernel *kernel)
{
    const ht_depthwise_window *window = s->window;
    const ht_conv_axis *across = &window->across;
    int64_t top = ht_first_pixel(&window->down, s->row);
    int64_t last_interior = across->size - ht_pixels_under(across, PIXELS);
    bool was_interior = false;
    for (s->column = 0; s->column < across->outputs; s->column += PIXELS) {
        int64_t left = ht_first_pixel(across, s->column);
        bool is_interior = left >= 0 && left <= last_interior;
        if (!is_interior || !was_interior)
            mark_inside(s, left);
        was_interior = is_interior;
        s->patch = (uintptr_t)window->x.data + offset_of(window, top, left);
        kernel(s);
    }
}

static void convolve(const ht_depthwise_window *window)
{
    const ht_conv_axis *across = &window->across;
    filter_vector vectors[HT_MOST_DEPTHWISE_FILTERS];
    if (window->form != HT_OWN_CHANNEL)
        list_vectors(vectors, window);
    microtile s = {window, across->taps % 5 <= across->taps % 3 ? 5 : 3, .vectors = vectors};
    if (across->stride <= 2 && across->dilation == 1)
        s.sliding_taps = across->taps / s.slide * s.slide;
    for (ht_range listed = {-1, -1}; s.row < window->down.outputs; s.row++) {
        ht_range rows = ht_taps_within(&window->down, s.row);
        if (rows.first != listed.first || rows.end != listed.end)
            list_steps(&s, rows);
        listed = rows;
        convolve_row(&s, kernel_for(window));
    }
}

const ht_depthwise_kernels HT_HERE(ht_depthwise_kernels) = {.convolve = convolve};
