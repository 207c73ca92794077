#include "random.h"

#include <math.h>

static uint64_t state;

static struct {
    const uint8_t *bytes;
    size_t left;
    uint64_t state; /* its own, which the number of values drawn does not move */
} steering;

/* SplitMix64. */
static uint64_t next(uint64_t *counter)
{
    uint64_t bits = *counter += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

static double open_unit(uint64_t bits)
{
    return ((double)(bits >> 12) + 0.5) * 0x1p-52;
}

void seed_random(uint64_t seed)
{
    state = next(&seed);
    steering.state = next(&seed);
    steering.left = 0;
}

void steer_random(const uint8_t *bytes, size_t count)
{
    steering.bytes = bytes;
    steering.left = count;
}

uint64_t random_bits(void)
{
    return next(&state);
}

int64_t random_between(int64_t low, int64_t high)
{
    uint64_t bits = steering.left ? next(&steering.state) + *steering.bytes++ : random_bits();
    steering.left -= steering.left > 0;
    return low + (int64_t)(bits % (uint64_t)(high - low + 1));
}

bool one_in(int chances)
{
    return random_between(1, chances) == 1;
}

double random_uniform(double low, double high)
{
    return low + (high - low) * open_unit(random_bits());
}

/* Mixes two draws from a table, since a logarithm and a cosine each would dominate the tests. */
double random_normal(void)
{
    enum {
        DRAWS = 4096
    };
    static double table[DRAWS];
    if (table[0] == 0) {
        uint64_t counter = 0;
        for (int i = 0; i < DRAWS; i++) {
            double radius = sqrt(-2 * log(open_unit(next(&counter))));
            table[i] = radius * cos(2 * M_PI * open_unit(next(&counter)));
        }
    }
    uint64_t bits = random_bits();
    return (table[bits % DRAWS] - table[(bits >> 32) % DRAWS]) * M_SQRT1_2;
}

int64_t random_size(int64_t most)
{
    int64_t size = (int64_t)exp(random_uniform(0, log((double)most + 1)));
    if (one_in(3))
        size = random_between(1, most);
    if (size > 12 && one_in(3))
        size = (size + 8) / 16 * 16 + PICK(-1, 0, 0, 1);
    return size < most ? size : most;
}
