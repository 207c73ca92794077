#include "caches.h"

#include "support.h"

enum {
    BLOCK_CHANNELS = 32
};

int64_t length_of(const placement *p, int64_t sequence)
{
    return (int64_t)p->lengths.at[sequence];
}

static int64_t spare(int freedoms)
{
    return freedoms & SPARE_ROOM && one_in(2) ? random_size(20) : 0;
}

static int64_t room_of(const placement *p, int64_t sequence)
{
    if (p->layout == PACKED)
        return (int64_t)(p->list.at[sequence + 1] - p->list.at[sequence]);
    return p->rows * (p->layout == PAGED ? last_of(p->list.shape) : 1);
}

static void pack(placement *p, int freedoms)
{
    freedoms = one_in(2) ? freedoms : 0;
    p->entries = 1;
    p->list = zeros(SHAPE(p->lengths.count + 1));
    for (int64_t i = 0; i < p->lengths.count; i++) {
        p->rows += length_of(p, i) + spare(freedoms);
        p->list.at[i + 1] = (double)p->rows;
    }
}

static int64_t *shuffled(int64_t count)
{
    int64_t *order = case_memory((size_t)count * sizeof *order);
    for (int64_t i = 0; i < count; i++) {
        int64_t j = random_between(0, i);
        order[i] = order[j];
        order[j] = i;
    }
    return order;
}

static int64_t pages_for(const placement *p, int64_t tokens)
{
    return (tokens + p->rows - 1) / p->rows;
}

static void deal_pages(placement *p, int freedoms, ht_dtype type)
{
    int64_t width = pages_for(p, p->longest) + spare(freedoms);
    p->entries = PICK(1, 2);
    for (int64_t i = 0; i < p->lengths.count; i++)
        p->entries += pages_for(p, length_of(p, i));
    const int64_t *order = shuffled(p->entries), *next = order + 1;
    double huge = type == HT_I64 ? 0x1p62 : INT32_MAX;
    p->list = zeros(SHAPE(p->lengths.count, width));
    for (int64_t i = 0; i < p->lengths.count; i++) {
        double *row = p->list.at + i * width;
        int64_t used = pages_for(p, length_of(p, i)), shared = 0;
        if (freedoms & SHARED && i > 0 && one_in(2))
            shared = random_between(0, pages_for(p, length_of(p, i - 1)));
        for (int64_t j = 0; j < width; j++)
            row[j] = j >= used    ? PICK_REAL(-1, huge, (double)p->entries, (double)order[0])
                     : j < shared ? row[j - width]
                                  : (double)*next++;
    }
}

static const ht_tensor *kept_integers(const char *name, ht_dtype type, array values)
{
    ht_tensor *tensor = case_memory(sizeof *tensor);
    *tensor = strided_input(name, type, values);
    return tensor;
}

placement place_tokens(token_layout layout, array lengths, int64_t page, int freedoms)
{
    placement p = {.layout = layout, .lengths = lengths};
    note("\n  layout %d, lengths", layout);
    for (int64_t i = 0; i < lengths.count; i++) {
        p.longest = length_of(&p, i) > p.longest ? length_of(&p, i) : p.longest;
        note(" %g", lengths.at[i]);
    }
    ht_dtype type = PICK(HT_I32, HT_I64);
    if (layout == PADDED) {
        p.entries = freedoms & SHARED && one_in(4) ? 1 : lengths.count;
        p.rows = p.longest + spare(freedoms);
    } else if (layout == PACKED) {
        pack(&p, freedoms);
    } else {
        p.rows = page;
        deal_pages(&p, freedoms, type);
    }
    if (layout != PADDED)
        p.list_tensor = kept_integers(layout == PAGED ? "pages" : "starts", type, p.list);

    bool has_lengths = freedoms & SPARE_ROOM && one_in(4);
    for (int64_t i = 0; i < lengths.count; i++)
        has_lengths |= room_of(&p, i) > length_of(&p, i);
    if (has_lengths)
        p.kv_lengths = kept_integers("kv_lengths", PICK(HT_I32, HT_I64), lengths);
    return p;
}

slot slot_of(const placement *p, int64_t sequence, int64_t token)
{
    if (p->layout == PADDED)
        return (slot){sequence % p->entries, token};
    if (p->layout == PACKED)
        return (slot){0, (int64_t)p->list.at[sequence] + token};
    const double *pages = p->list.at + sequence * last_of(p->list.shape);
    return (slot){(int64_t)pages[token / p->rows], token % p->rows};
}

extents token_shape(const placement *p, int64_t heads, int64_t channels)
{
    return SHAPE(p->entries, heads, p->rows, channels);
}

ht_tensor as_passed(const placement *p, ht_tensor tensor)
{
    return p->layout == PACKED ? ht_select(tensor, 0, 0) : tensor;
}

const ht_tensor *list_if(const placement *p, token_layout layout)
{
    return p->layout == layout ? p->list_tensor : NULL;
}

static char *address_of(const ht_tensor *tensor, slot at, int64_t head, int64_t channel)
{
    const int64_t *strides = tensor->strides;
    int64_t offset =
        at.entry * strides[0] + head * strides[1] + at.row * strides[2] + channel * strides[3];
    return (char *)tensor->data + offset * type_bytes(tensor->dtype);
}

void copy_token(const ht_tensor *to, slot to_slot, const ht_tensor *from, slot from_slot)
{
    int64_t run = to->strides[3] == 1 && from->strides[3] == 1 ? to->shape[3] : 1;
    for (int64_t head = 0; head < to->shape[1]; head++)
        for (int64_t i = 0; i < to->shape[3]; i += run)
            memcpy(address_of(to, to_slot, head, i), address_of(from, from_slot, head, i),
                   (size_t)(run * type_bytes(to->dtype)));
}

void set_channels(const ht_tensor *tensor, slot at, int64_t head, int64_t first, int64_t count,
                  double value)
{
    for (int64_t i = first; i < first + count; i++)
        store_element(tensor->dtype, address_of(tensor, at, head, i), value);
}

ht_dtype random_byte_type(void)
{
    return PICK(HT_I8, HT_I8, HT_E4M3FN, random_fp8_type(), random_fp8_type());
}

cache_format random_cache_format(void)
{
    cache_format format = {.type = PICK(HT_F16, HT_BF16, random_type(), random_byte_type()),
                           .scale_type = random_scale_type()};
    if (format.type == HT_I8 || (is_fp8(format.type) ? !one_in(4) : one_in(12)))
        format.kind = PICK(PER_TOKEN, random_between(PER_TOKEN, PER_TENSOR));
    return format;
}

double code_deviation(cache_format format)
{
    if (format.type == HT_I8)
        return 50;
    return format.kind != NO_SCALES && is_fp8(format.type) ? largest_value(format.type) / 4 : 1;
}

static ht_tensor ordered(const char *name, ht_dtype type, extents shape, memory_order order)
{
    if (order == ANY_STRIDES)
        return random_result(name, type, shape);
    const int64_t *n = shape.n;
    ht_tensor tensor = order == HEADS_FIRST || (order != TOKENS_FIRST && one_in(2))
                           ? dense_result(type, shape)
                           : ht_transpose(dense_result(type, SHAPE(n[0], n[2], n[1], n[3])), 1, 2);
    note_tensor(name, &tensor);
    return tensor;
}

cache new_cache(const char *name, cache_format format, extents shape)
{
    cache c = {format, .codes = ordered(name, format.type, shape, format.order)};
    scale_kind kind = format.kind;
    if (kind == NO_SCALES)
        return c;
    shape.n[3] = kind == PER_BLOCK ? (shape.n[3] + BLOCK_CHANNELS - 1) / BLOCK_CHANNELS : 1;
    const bool shared[] = {kind == PER_HEAD || kind == PER_TENSOR, kind == PER_TENSOR,
                           kind > PER_BLOCK};
    extents grid = shape;
    for (int axis = 0; axis < 3; axis++)
        grid.n[axis] = shared[axis] ? 1 : shape.n[axis];
    c.scales = ordered("its scales", format.scale_type, grid, format.order);
    for (int axis = 0; axis < 3; axis++) {
        c.scales.shape[axis] = shape.n[axis];
        c.scales.strides[axis] *= !shared[axis];
    }
    return c;
}

static void fill_token(const cache *c, slot at, bool mixed_signs)
{
    double deviation = code_deviation(c->format);
    double scale = c->format.scale != 0 ? c->format.scale : 1 / deviation;
    for (int64_t head = 0; head < c->codes.shape[1]; head++) {
        for (int64_t i = 0; i < c->codes.shape[3]; i++) {
            double code = deviation * random_normal();
            set_channels(&c->codes, at, head, i, 1,
                         c->format.type == HT_I8 ? fmax(fmin(code, 127), -128) : code);
        }
        for (int64_t i = 0; i < c->scales.shape[3]; i++)
            set_channels(&c->scales, at, head, i, 1,
                         exp2(random_uniform(-2, 1)) * (mixed_signs && one_in(2) ? -scale : scale));
    }
}

void fill_cache(const cache *c, const placement *p)
{
    bool mixed_signs = c->format.scale_type != HT_E8M0 && one_in(8);
    for (int64_t i = 0; i < p->lengths.count; i++)
        for (int64_t token = 0; token < length_of(p, i); token++)
            fill_token(c, slot_of(p, i, token), mixed_signs);
}

ht_tensor cache_tensor(const cache *c)
{
    if (c->format.kind == PER_BLOCK)
        return ht_block_scaled(c->codes, c->scales, 1, BLOCK_CHANNELS);
    return c->format.kind == NO_SCALES ? c->codes : ht_scaled(c->codes, c->scales);
}

ht_tensor gather_sequence(const cache *c, const placement *p, int64_t sequence)
{
    cache_format format = c->format;
    format.order = HEADS_FIRST;
    if (format.kind == PER_PAGE && p->layout == PAGED)
        format.kind = PER_TOKEN;
    int64_t length = length_of(p, sequence);
    cache dense =
        new_cache("a copy", format, SHAPE(1, c->codes.shape[1], length, c->codes.shape[3]));
    for (int64_t token = 0; token < length; token++) {
        copy_token(&dense.codes, (slot){0, token}, &c->codes, slot_of(p, sequence, token));
        copy_token(&dense.scales, (slot){0, token}, &c->scales, slot_of(p, sequence, token));
    }
    return ht_select(cache_tensor(&dense), 0, 0);
}
