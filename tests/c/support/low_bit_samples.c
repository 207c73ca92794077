/* Turns a sample into one on low-bit weights. */
#include "samples.h"

#include "low_bit.h"
#include "support.h"

bool draw_low_bit(operation op)
{
    return (op == CAST || op == QUANTIZE || op == LINEAR || op == GROUPED_LINEAR) && one_in(3);
}

int64_t low_bit_columns(int64_t columns)
{
    int64_t block = PICK(1, 32, 256);
    return (columns + block - 1) / block * block;
}

static bool replace(argument *a, bool is_chosen)
{
    extents shape = shape_of(&a->tensor);
    if (a->missing || shape.rank < 2 || shape.rank > 3 || count_of(shape) == 0)
        return false;
    const char *format;
    do
        format =
            low_bit_formats[random_between(0, (is_chosen ? WRITTEN_FORMATS : LOW_BIT_FORMATS) - 1)];
    while (columns_for(format, last_of(shape)) != last_of(shape));
    a->low_bit = case_memory(sizeof *a->low_bit);
    if (is_chosen) {
        *a->low_bit = random_low_bit_result(format, shape);
        return true;
    }
    low_bit_weights made = random_low_bit(format, shape);
    *a->low_bit = made.w;
    a->tensor = dense_input(HT_F32, made.values);
    return true;
}

void use_low_bit(sample *s)
{
    argument *a = s->arguments;
    if (s->operation == CAST && replace(&a[1], false))
        s->name = "ht_cast_quantized";
    if (s->operation == QUANTIZE && replace(&a[0], true)) {
        s->name = "ht_quantize_weights";
        s->options.quantize = ht_quantize_defaults(); /* which stand for its own */
    }
    if (!has_weight(s))
        return;
    int gate = s->operation == LINEAR ? 5 : 4;
    if (gate < s->count && !one_in(4))
        replace(&a[gate], false);
    replace(&a[2], false);
}
