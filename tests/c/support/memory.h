/* Memory that lasts until the end of the running case. */
#ifndef TESTS_MEMORY_H
#define TESTS_MEMORY_H

#include <halftile/halftile.h>

/* Zeroed. */
void *case_memory(size_t bytes);

/* Between two regions that fault when touched, and flush against the one after it or before it.
 * AddressSanitizer, where it runs, watches the other side. */
char *guarded_memory(size_t bytes, bool flush_with_end);

/* Takes a copy of all guarded memory, for the two calls below. */
void remember_memory(void);
void restore_memory(void);
/* Fails if a guarded byte has changed, other than in the elements of a NULL-ended list. */
void assert_wrote_only(const ht_tensor *const *results);

/* The runner calls this after each case. */
void release_case_memory(void);

#endif
