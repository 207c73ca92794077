/* The tensors of a drawn call, and the ways in which a caller gets them wrong. */
#include "draft.h"

#include "support/low_bit.h"

static bool holds_values(ht_dtype type)
{
    return type >= HT_F32 && type <= VALUE_TYPES;
}

static double draw_value(const draft *d, contents kind, ht_dtype type)
{
    double unit = random_uniform(-1, 1);
    switch (kind) {
    case SQUARES:
    case F32_SUMS: return 0.75 + unit / 4;
    case MASK: return type == HT_BOOL ? unit > -0.5 : unit;
    case LENGTHS: return fmin(round((unit + 1) * 0.6 * (double)d->keys), fmin(d->keys, INT32_MAX));
    case OFFSETS: return round(unit * (unit > 0.9 ? 9e18 : (double)d->keys));
    default: return unit;
    }
}

static array draw_values(const draft *d, contents kind, ht_dtype type, extents shape)
{
    array values = zeros(shape);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = draw_value(d, kind, type);
    /* Runs that are long enough to hide whole blocks of keys, or to blank a patch. */
    bool hides = kind == MASK && holds_values(type) && has_infinity(type);
    int64_t run = kind == MASK || (kind == VALUES && one_in(8)) ? random_size(3000) : 0;
    for (int64_t i = 0, phase = random_between(0, 2); run && i < values.count; i++)
        if (i / run % 3 == phase)
            values.at[i] = hides ? -INFINITY : 0;
    return values;
}

/* With its scales as a tensor of their own. */
static ht_tensor scales_of(const ht_tensor *tensor)
{
    const ht_scales *scales = &tensor->scales;
    ht_tensor grid = {scales->data, scales->dtype, .rank = tensor->rank};
    for (int axis = 0; axis < grid.rank; axis++) {
        int64_t last = tensor->shape[axis] - 1 + scales->origin[axis];
        grid.strides[axis] = scales->strides[axis];
        grid.shape[axis] = grid.strides[axis] ? last / scales->block[axis] + 1 : 1;
    }
    return grid;
}

static void scale_the_result(draft *d, sample *s)
{
    ht_tensor *out = &s->arguments[0].tensor;
    if (s->arguments[0].missing || count_of(shape_of(out)) == 0)
        return;
    add_random_scales(out);
    note_tensor("out, scaled", out);
    if (s->options.quantize.given_scales)
        return;
    s->scales = scales_of(out);
    d->faulty |= out->scales.cut;
}

void lay_out_tensors(draft *d)
{
    sample *s = d->sample;
    for (int i = 0; i < s->count; i++) {
        argument *a = &s->arguments[i];
        contents kind = d->contents[i];
        ht_dtype type = a->tensor.dtype;
        if (a->missing)
            continue;
        array values = draw_values(d, kind, type, shape_of(&a->tensor));
        if (d->given[i].count == values.count && (type == HT_I64 || type == HT_I32))
            values = reshaped(d->given[i], values.shape);
        /* Scales may be negative, and an empty tensor's may be too many. */
        bool may_have_scales = i >= s->results && values.count > 0 && holds_values(type) &&
                               (kind == VALUES || kind == F32_VALUES || d->wild);
        a->tensor = (may_have_scales ? random_input : strided_input)(a->name, type, values);
    }
    if (s->low_bit && !d->doubtful && !d->faulty)
        use_low_bit(s);
    if (s->operation == QUANTIZE && !s->arguments[0].low_bit)
        scale_the_result(d, s);
}

/* The argument's own, or any of its low-bit weights'. */
static ht_tensor *any_tensor(argument *a)
{
    const ht_tensor *parts[5];
    if (!a->low_bit)
        return &a->tensor;
    int count = list_parts(a->low_bit, parts);
    return (ht_tensor *)parts[random_between(0, count - 1)];
}

static int any_argument(const sample *s, int count)
{
    int index = (int)random_between(0, count - 1);
    return s->arguments[index].missing ? 0 : index;
}

void alter_an_argument(draft *d)
{
    sample *s = d->sample;
    argument *a = &s->arguments[any_argument(s, s->count < 4 ? s->count : PICK(4, s->count))];
    ht_tensor *tensor = &a->tensor;
    int axis = (int)random_between(0, tensor->rank > 0 ? tensor->rank - 1 : 0);
    int64_t length = tensor->shape[axis];
    d->doubtful = true;
    note("%s is altered; ", a->name);
    switch (random_between(0, 5)) {
    case 0: a->missing = a - s->arguments < 3; break; /* later ones may be in a list */
    case 1: tensor->dtype = PICK(random_type(), HT_E8M0, HT_BOOL, HT_I32, HT_I64); break;
    case 2: tensor->rank = (int)random_between(0, tensor->rank); break;
    case 3:
        while (tensor->rank < HT_MAX_RANK && !one_in(3))
            tensor->shape[tensor->rank++] = 1;
        break;
    default: tensor->shape[axis] = PICK(0, 1, length + 1, length / 2, length * 2);
    }
}

static void malform_scales(ht_tensor *tensor, int axis)
{
    static const float one = 1;
    ht_scales *scales = &tensor->scales;
    *scales = (ht_scales){(void *)&one, HT_F32, .block = {1, 1, 1, 1, 1, 1, 1, 1}};
    switch (tensor->rank > 0 ? random_between(0, 3) : 0) {
    case 0: scales->dtype = PICK(HT_NO_TYPE, HT_E5M2, HT_BOOL, 64, -1); break;
    case 1: scales->block[axis] = PICK(0, -1, INT64_MIN, INT64_MAX); break;
    case 2: scales->origin[axis] = PICK(1, -1, INT64_MIN, INT64_MAX); break;
    default: scales->strides[axis] = PICK(INT64_MIN, INT64_MAX, 1LL << 57);
    }
}

/* The result may still be sound. */
static void alter_low_bit(draft *d, ht_quantized *w)
{
    d->doubtful = d->wild = true;
    switch (random_between(0, 2)) {
    case 0:
        w->format = one_in(5) ? NULL : low_bit_formats[random_between(0, LOW_BIT_FORMATS - 1)];
        break;
    case 1: w->columns = mostly_between(w->columns - 2, w->columns + 2); break;
    default: w->group = PICK(extreme_integer(), 8, 16, 32, w->columns - 1, w->columns);
    }
    note("now %s, %" PRId64 " columns, group %" PRId64 "; ", w->format ? w->format : "", w->columns,
         w->group);
}

void malform_an_argument(draft *d)
{
    sample *s = d->sample;
    argument *a = &s->arguments[any_argument(s, s->count)];
    if (a->low_bit && one_in(2)) {
        alter_low_bit(d, a->low_bit);
        return;
    }
    ht_tensor *tensor = any_tensor(a);
    int axis = (int)random_between(0, tensor->rank > 0 ? tensor->rank - 1 : 0);
    int64_t fault = random_between(0, tensor->rank > 0 ? 7 : 4);
    d->faulty = true;
    note("%s has fault %" PRId64 "; ", a->name, fault);
    switch (fault) {
    case 0: s->options.common.size = (size_t)PICK(0, 8, 4096, -1); break;
    case 1: tensor->rank = (int32_t)PICK(-1, -2, HT_MAX_RANK + 1, INT32_MAX, INT32_MIN); break;
    case 2: tensor->dtype = PICK(HT_NO_TYPE, 31, HT_U8 + 1, 64, INT32_MAX, -1); break;
    case 3: *tensor = ht_select(*tensor, axis, -1); break;
    case 4: malform_scales(tensor, axis); break;
    case 5: tensor->shape[axis] = PICK(-1, INT64_MIN, INT64_MAX, 1LL << 57); break;
    case 6: tensor->strides[axis] = PICK(INT64_MIN, INT64_MAX, 1LL << 57, -(1LL << 57)); break;
    default:
        tensor->data = NULL;
        tensor->shape[axis] -= count_of(shape_of(tensor)) == 0 ? INT64_MAX : 0;
    }
}

/* Marks the tensor's bytes in a map of `memory`, and says whether any was marked before. */
static bool claim_bytes(bool *map, const char *memory, const ht_tensor *tensor, bool marks)
{
    const int64_t *offsets = element_offsets(tensor);
    int64_t size = type_bytes(tensor->dtype);
    bool *first = map + ((const char *)tensor->data - memory), taken = false;
    for (int64_t i = count_of(shape_of(tensor)); i-- > 0;) {
        for (int64_t byte = offsets[i] * size; byte < (offsets[i] + 1) * size; byte++) {
            taken |= first[byte];
            first[byte] |= marks;
        }
    }
    return taken;
}

static void move_to(ht_tensor *tensor, char *lowest)
{
    ht_tensor codes = *tensor;
    codes.scales.data = NULL;
    array values = values_of(&codes);
    tensor->data = codes.data = lowest + footprint_of(tensor).before_first;
    set_values(&codes, values);
}

/* Into one block of memory: end to end, a byte closer than that, or anywhere. */
static void crowd(draft *d, ht_tensor *written, ht_tensor *other)
{
    bool swapped = one_in(2);
    ht_tensor *low = swapped ? other : written, *high = swapped ? written : other;
    int64_t low_bytes = footprint_of(low).bytes, high_bytes = footprint_of(high).bytes;
    int64_t start = PICK(low_bytes, low_bytes - 1, type_bytes(low->dtype), //
                         random_between(0, low_bytes));
    size_t bytes = (size_t)fmax((double)low_bytes, (double)(start + high_bytes));
    char *memory = guarded_memory(bytes, one_in(2));
    move_to(low, memory);
    move_to(high, memory + start);
    bool *map = case_memory(bytes);
    claim_bytes(map, memory, written, true);
    if (!claim_bytes(map, memory, other, false))
        return;
    d->wild = d->doubtful = true;
    d->faulty |= written->data != other->data;
}

/* Some operations allow it. */
static void make_same(draft *d, int result, int other)
{
    ht_tensor *written = &d->sample->arguments[result].tensor;
    ht_tensor *read = &d->sample->arguments[other].tensor;
    if (type_bytes(read->dtype) != type_bytes(written->dtype) || !holds_values(read->dtype))
        read->dtype = written->dtype;
    /* What updates a result in place then reads another type's bits. */
    d->wild |= read->dtype != written->dtype && d->sample->operation == SCALED_ADD;
    read->data = written->data;
    memcpy(read->strides, written->strides, sizeof read->strides);
    set_values(read, draw_values(d, VALUES, read->dtype, shape_of(read)));
    d->doubtful = true;
}

void overlap_two_arguments(draft *d)
{
    sample *s = d->sample;
    int result = any_argument(s, s->results), other = (int)random_between(1, s->count - 1);
    ht_tensor *written = any_tensor(&s->arguments[result]),
              *read = any_tensor(&s->arguments[other]);
    if (result == other || !argument_of(s, result) || !argument_of(s, other) ||
        count_of(shape_of(written)) == 0 || count_of(shape_of(read)) == 0)
        return;
    bool alike = !s->low_bit && written->rank == read->rank &&
                 !memcmp(written->shape, read->shape, (size_t)read->rank * sizeof *read->shape);
    if (read->scales.data && one_in(4)) {
        read->scales.data = written->data;
        d->faulty = true;
    } else if (alike && !one_in(3)) {
        make_same(d, result, other);
    } else {
        crowd(d, written, read);
    }
    note("\n  moved together:");
    note_tensor(s->arguments[result].name, written);
    note_tensor(s->arguments[other].name, read);
}

static void scramble(const ht_tensor *tensor)
{
    int64_t count = count_of(shape_of(tensor)), size = type_bytes(tensor->dtype);
    const int64_t *offsets = element_offsets(tensor);
    bool any_bits = one_in(2);
    double special = PICK_REAL(NAN, INFINITY, -INFINITY, 0, 3e38, -6e4, 1e-39, 1e-20);
    int64_t gap = PICK(1, 7, count);
    for (int64_t i = count > 0 ? random_between(0, gap - 1) : 0; i < count; i += gap) {
        char *element = (char *)tensor->data + offsets[i] * size;
        uint64_t bits = random_bits();
        if (any_bits || !holds_values(tensor->dtype))
            memcpy(element, &bits, (size_t)size);
        else
            store_element(tensor->dtype, element, special);
    }
}

void make_values_wild(argument *a)
{
    const ht_tensor *tensor = any_tensor(a);
    if (a->low_bit || holds_values(tensor->dtype))
        scramble(tensor);
    if (tensor->scales.data && one_in(2)) {
        ht_tensor grid = scales_of(tensor);
        scramble(&grid);
    }
}
