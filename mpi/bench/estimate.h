#ifndef ESTIMATE_H
#define ESTIMATE_H

/* Rates are those of all the ranks on this machine together. Bytes are what a rank would send if
 * there were very many ranks. */
typedef struct measurements {
    double causal_products; /* multiply-adds a second in the ring */
    double ring_bytes;      /* for each element of k */
    double cache_values;    /* elements of k a second, for one query */
    double partial_bytes;   /* for each element of that query's result */
} measurements;

/* What many such machines would give, as Markdown. */
void print_estimate(measurements here);

#endif
