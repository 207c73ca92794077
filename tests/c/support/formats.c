#include "formats.h"

#include <float.h>
#include <math.h>
#include <string.h>

typedef struct format {
    int bits, mantissa_bits, bias;
    double largest;
    uint32_t infinity, nan; /* codes; 0 where there is none */
    bool signed_zero;
} format;

static const format formats[] = {
    [HT_F32] = {32, 23, 127, FLT_MAX, 0x7F800000, 0x7FC00000, true},
    [HT_F16] = {16, 10, 15, 65504, 0x7C00, 0x7E00, true},
    [HT_BF16] = {16, 7, 127, 0x1.FEp127, 0x7F80, 0x7FC0, true},
    [HT_E4M3FN] = {8, 3, 7, 448, 0, 0x7F, true},
    [HT_E5M2] = {8, 2, 15, 57344, 0x7C, 0x7E, true},
    [HT_E4M3FNUZ] = {8, 3, 8, 240, 0, 0x80, false},
    [HT_E5M2FNUZ] = {8, 2, 16, 57344, 0, 0x80, false},
};

static double power_of_two(int exponent)
{
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

/* Subnormals share the exponent of the smallest normal value. */
static int exponent_in(const format *f, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    int exponent = (int)(bits >> 52 & 0x7FF) - 1023;
    return exponent > 1 - f->bias ? exponent : 1 - f->bias;
}

int type_bytes(ht_dtype type)
{
    switch (type) {
    case HT_E8M0:
    case HT_I8:
    case HT_U8:
    case HT_BOOL: return 1;
    case HT_I32: return 4;
    case HT_I64: return 8;
    default: return formats[type].bits / 8;
    }
}

bool is_fp8(ht_dtype type)
{
    return type >= HT_E4M3FN && type <= HT_E5M2FNUZ;
}

bool has_infinity(ht_dtype type)
{
    return formats[type].infinity != 0;
}

double largest_value(ht_dtype type)
{
    return formats[type].largest;
}

double spacing(ht_dtype type, double value)
{
    return power_of_two(exponent_in(&formats[type], value) - formats[type].mantissa_bits);
}

double round_to(ht_dtype type, double value, ht_saturate saturate)
{
    const format *f = &formats[type];
    double step = spacing(type, value), rounded = rint(value / step) * step;
    if (!(fabs(rounded) > f->largest))
        return rounded == 0 && !f->signed_zero ? 0 : rounded;
    bool clamps_finite = saturate == HT_SATURATE_AUTO && is_fp8(type);
    if (saturate == HT_SATURATE_ON || (clamps_finite && isfinite(value)))
        return copysign(f->largest, value);
    return f->infinity ? copysign(INFINITY, value) : NAN;
}

double round_down(ht_dtype type, double value)
{
    return floor(value / spacing(type, value)) * spacing(type, value);
}

double round_up(ht_dtype type, double value)
{
    return -round_down(type, -value);
}

double decode(ht_dtype type, uint32_t code)
{
    const format *f = &formats[type];
    uint32_t sign = 1u << (f->bits - 1), one = 1u << f->mantissa_bits, rest = code & (sign - 1);
    int field = (int)(rest >> f->mantissa_bits);
    double magnitude = (field ? one + rest % one : rest) *
                       power_of_two((field ? field : 1) - f->bias - f->mantissa_bits);
    if (magnitude > f->largest)
        magnitude = rest == f->infinity ? INFINITY : NAN;
    if (code == sign && !f->signed_zero)
        return NAN;
    return copysign(magnitude, 0.5 - (code >= sign));
}

uint32_t encode(ht_dtype type, double value)
{
    const format *f = &formats[type];
    if (isnan(value))
        return f->nan;
    uint32_t sign = (uint32_t)(signbit(value) != 0) << (f->bits - 1);
    if (isinf(value))
        return sign | f->infinity;
    if (value == 0 && !f->signed_zero)
        return 0;
    /* A normal value's leading one carries into the exponent field. */
    uint32_t field = (uint32_t)(exponent_in(f, value) + f->bias - 1);
    return sign | ((field << f->mantissa_bits) + (uint32_t)(fabs(value) / spacing(type, value)));
}

/* Every target is little-endian. Copies of a constant size compile to one move. */
static void copy_bytes(void *to, const void *from, int bytes)
{
    switch (bytes) {
    case 1: memcpy(to, from, 1); break;
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    default: memcpy(to, from, 8); break;
    }
}

double load_element(ht_dtype type, const void *address)
{
    int64_t code = 0;
    copy_bytes(&code, address, type_bytes(type));
    switch (type) {
    case HT_E8M0: return code == 0xFF ? NAN : power_of_two((int)code - 127);
    case HT_BOOL: return code != 0;
    case HT_I8: return (int8_t)code;
    case HT_I32: return (int32_t)code;
    case HT_U8:
    case HT_I64: return (double)code;
    default: return decode(type, (uint32_t)code);
    }
}

static int64_t code_for(ht_dtype type, double value)
{
    switch (type) {
    case HT_E8M0: return isnan(value) ? 0xFF : ilogb(value) + 127;
    case HT_BOOL:
    case HT_I8:
    case HT_U8:
    case HT_I32:
    case HT_I64: return isnan(value) ? -1 : (int64_t)value;
    default:
        return encode(type, round_to(type, value, isinf(value) ? HT_SATURATE_OFF : HT_SATURATE_ON));
    }
}

void store_element(ht_dtype type, void *address, double value)
{
    int64_t code = code_for(type, value);
    copy_bytes(address, &code, type_bytes(type));
}

/* In forms that keep their precision in the negative tail. */
double activate(ht_activation activation, double x)
{
    if (activation == HT_NO_ACTIVATION || isnan(x))
        return x;
    if (x == -INFINITY)
        return -0.0;
    switch (activation) {
    case HT_GELU_TANH: return x / (1 + exp(-sqrt(8 / M_PI) * (x + 0.044715 * x * x * x)));
    case HT_GELU: return x / 2 * erfc(-x * M_SQRT1_2);
    case HT_SILU: return x / (1 + exp(-x));
    default: return x > 0 ? x : 0;
    }
}
