/* Prints the default thread count on the main thread, and on another of OpenMP's. */
#include <halftile/halftile.h>

#include <stdio.h>

int main(void)
{
    int last = 0;
#pragma omp parallel for num_threads(2) lastprivate(last)
    for (int i = 0; i < 2; i++) {
        ht_context *context = NULL;
        last = ht_context_create(&context, NULL) == HT_OK ? ht_get_num_threads(context) : 0;
        ht_context_destroy(context);
    }
    printf("%d %d\n", ht_get_num_threads(NULL), last);
    return last == 0;
}
