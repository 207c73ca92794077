/* The number formats in float64, written from their definitions and not from the library. */
#ifndef TESTS_FORMATS_H
#define TESTS_FORMATS_H

#include <halftile/halftile.h>

/* The unit roundoff of f32. */
#define F32_ROUNDOFF 0x1p-24

#define VALUE_TYPES 7
#define LAST_ACTIVATION HT_RELU

int type_bytes(ht_dtype type);
bool is_fp8(ht_dtype type);
bool has_infinity(ht_dtype type);
double largest_value(ht_dtype type);
/* The gap between the type's values around `value`: one ulp. */
double spacing(ht_dtype type, double value);

/* To nearest, ties to even. */
double round_to(ht_dtype type, double value, ht_saturate saturate);
/* The neighbours of a value within the type's range. */
double round_down(ht_dtype type, double value);
double round_up(ht_dtype type, double value);

double decode(ht_dtype type, uint32_t code);
/* Of a value that the type holds. */
uint32_t encode(ht_dtype type, double value);

/* One element, at any alignment. These also take scales, booleans and integers. `store_element`
 * rounds to nearest, and clamps finite values. */
double load_element(ht_dtype type, const void *address);
void store_element(ht_dtype type, void *address, double value);

double activate(ht_activation activation, double x);

#endif
