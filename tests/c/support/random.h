/* One seeded generator. The runner seeds it afresh for each case. */
#ifndef TESTS_RANDOM_H
#define TESTS_RANDOM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(items) ((int)(sizeof(items) / sizeof((items)[0])))

void seed_random(uint64_t seed);
/* After seed_random. Each byte shifts one of the next calls of random_between, so a fuzzer can
 * change one choice and keep the rest. */
void steer_random(const uint8_t *bytes, size_t count);
uint64_t random_bits(void);
/* Both ends included. */
int64_t random_between(int64_t low, int64_t high);
bool one_in(int chances);
double random_uniform(double low, double high);
double random_normal(void);
/* From 1 to `most`. Every order of magnitude is common, and so are the edges of vectors. */
int64_t random_size(int64_t most);

#define PICK_AS(type, ...)                                                                         \
    ((const type[]){__VA_ARGS__}[random_between(0, COUNT_OF(((const type[]){__VA_ARGS__})) - 1)])
/* One of the arguments. */
#define PICK(...) PICK_AS(int64_t, __VA_ARGS__)
#define PICK_REAL(...) PICK_AS(double, __VA_ARGS__)

#endif
