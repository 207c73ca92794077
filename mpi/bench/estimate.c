#include "estimate.h"

#include <math.h>
#include <stdio.h>

#define TOKENS 1048576.0
#define QUERY_CHANNELS (32 * 128)
#define KEY_CHANNELS (8 * 128)
#define LINK_GIGABITS 10
#define HOP_SECONDS 20e-6
#define COLLECTIVES 6 /* in a call of ht_mpi_attention */

static void print_machines(measurements here, int machines)
{
    double others = (machines - 1.0) / machines, link = LINK_GIGABITS * 1e9 / 8;
    double computing = QUERY_CHANNELS * TOKENS * TOKENS / here.causal_products / machines;
    double sending = others * here.ring_bytes * KEY_CHANNELS * TOKENS / link;
    double reading = KEY_CHANNELS * TOKENS / here.cache_values / machines;
    double joining = others * here.partial_bytes * QUERY_CHANNELS / link +
                     COLLECTIVES * log2(machines) * HOP_SECONDS;
    printf("| %8d | %12.0f | %10.1f | %8.1f | %11.2f | %11.2f | %8.1f |\n", machines, computing,
           sending, computing * machines / fmax(computing, sending), reading * 1e3, joining * 1e3,
           reading * machines / (reading + joining));
}

void print_estimate(measurements here)
{
    printf("\n**An estimate, not a measurement**: one layer of 32 on 8 heads x 128 over %.0f\n"
           "tokens, on P machines like this one. It scales the measured bytes, and the measured\n"
           "rates: %.0f GFLOP/s in the causal ring, and %.1f GB/s of keys and values for one\n"
           "query, which the processor's caches may flatter. It assumes links of %d Gb/s and\n"
           "%.0f µs. The ring sends while it computes, so it takes the longer of the two. One\n"
           "query reads, and then joins in %d collectives of log2 P hops.\n\n"
           "| Machines | Ring: computing, s | Sending, s | Speed-up | One query: reading, ms "
           "| Joining, ms | Speed-up |\n|--:|--:|--:|--:|--:|--:|--:|\n",
           TOKENS, 2 * here.causal_products / 1e9, 4 * here.cache_values / 1e9, LINK_GIGABITS,
           HOP_SECONDS * 1e6, COLLECTIVES);
    print_machines(here, 1);
    print_machines(here, 8);
    print_machines(here, 64);
}
