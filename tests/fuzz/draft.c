/* The parts of which operations.c draws its calls. */
#include "draft.h"

int64_t extreme_integer(void)
{
    int64_t size = PICK(0, 1LL << 15, 1LL << 31, 1LL << 32, 1LL << 56, 1LL << 62, INT64_MAX - 1);
    return one_in(3) ? -size - random_between(0, 2) : size + random_between(-1, 1);
}

int64_t mostly_between(int64_t low, int64_t high)
{
    if (high < low || one_in(30))
        return PICK(low - 1, high + 1, extreme_integer());
    return random_between(low, high);
}

int64_t draw_integer(draft *d, const char *name, int64_t usual)
{
    bool extreme = one_in(40);
    int64_t value = extreme ? extreme_integer() : usual;
    d->doubtful |= extreme;
    note("%s %" PRId64 "; ", name, value);
    return value;
}

float draw_real(draft *d, const char *name, double usual)
{
    bool extreme = one_in(40);
    double value = extreme ? PICK_REAL(NAN, INFINITY, FLT_MAX, 1e20, 1, 1e-40, 0) : usual;
    value *= extreme && one_in(3) ? -1 : 1;
    d->doubtful |= extreme;
    d->wild |= extreme;
    note("%s %g; ", name, value);
    return (float)value;
}

int draw_choice(draft *d, const char *name, int usual, int last)
{
    bool unknown = one_in(150);
    int value = unknown ? (int)PICK(-1, last + 1, INT32_MAX, INT32_MIN) : usual;
    d->faulty |= unknown;
    note("%s %d; ", name, value);
    return value;
}

bool draw_flag(const char *name)
{
    bool value = one_in(2);
    note("%s %d; ", name, value);
    return value;
}

extents draw_lengths(int bits, extents weights)
{
    double total = 1e-9, budget = (double)(one_in(2) ? bits : random_between(0, bits));
    for (int axis = 0; axis < weights.rank; axis++)
        total += (double)(weights.n[axis] = random_between(0, weights.n[axis] * 4));
    extents shape = weights;
    for (int axis = 0; axis < shape.rank; axis++) {
        int64_t most = (int64_t)exp2(budget * (double)weights.n[axis] / total);
        shape.n[axis] = random_between((most + 1) / 2, most);
        if (shape.n[axis] > 12 && one_in(2))
            shape.n[axis] = (shape.n[axis] + 8) / 16 * 16 + PICK(-1, 0, 0, 0, 1);
    }
    if (shape.rank > 0 && one_in(16)) {
        if (one_in(2))
            shape.n[random_between(0, shape.rank - 1)] =
                PICK(1LL << 33, 1LL << 40) + random_between(0, 1);
        shape.n[random_between(0, shape.rank - 1)] = 0;
    }
    return shape;
}

extents leading_weights(int most)
{
    extents weights = {.rank = (int)random_between(0, one_in(4) ? most : 1)};
    for (int axis = 0; axis < weights.rank; axis++)
        weights.n[axis] = 1;
    return weights;
}

static ht_dtype type_for(contents kind, const sample *s)
{
    if (kind == F32_VALUES || kind == F32_SUMS)
        return HT_F32;
    if (kind == LENGTHS || kind == OFFSETS)
        return PICK(HT_I32, HT_I64);
    if (kind == MASK && one_in(2))
        return HT_BOOL;
    /* Fast routes often need two tensors of one type. */
    ht_dtype earlier = s->count > 0 ? s->arguments[s->count - 1].tensor.dtype : HT_BOOL;
    return earlier <= VALUE_TYPES && one_in(3) ? earlier : random_type();
}

argument *add_input(draft *d, const char *name, contents kind, extents shape)
{
    sample *s = d->sample;
    argument added = {name, .tensor = {.dtype = type_for(kind, s), .rank = shape.rank}};
    memcpy(added.tensor.shape, shape.n, sizeof shape.n);
    d->contents[s->count] = kind;
    s->arguments[s->count] = added;
    return &s->arguments[s->count++];
}

argument *add_result(draft *d, const char *name, contents kind, extents shape)
{
    d->sample->results++;
    return add_input(d, name, kind, shape);
}

void add_list(draft *d, const char *name, const ht_tensor *list)
{
    argument *a = add_input(d, name, LENGTHS, list ? shape_of(list) : (extents){0});
    a->optional = true;
    a->missing = !list;
    if (!list)
        return;
    a->tensor.dtype = list->dtype;
    d->given[d->sample->count - 1] = values_of(list);
}

bool optional(argument *a, int chances)
{
    a->optional = true;
    a->missing = !one_in(chances);
    return !a->missing;
}
