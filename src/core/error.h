/* The message behind a failed status. */
#pragma once

#include <halftile/tensor.h>

#include <inttypes.h>

enum {
    HT_MESSAGE_BYTES = 640
};

/* Sets this thread's message to "operation: ...". */
__attribute__((format(printf, 2, 3), cold)) void ht_set_error(const char *operation,
                                                              const char *format, ...);

/* return HT_FAIL(HT_BAD_VALUE, operation, format, ...); as a macro, analysers see its status. */
#define HT_FAIL(status, ...) (ht_set_error(__VA_ARGS__), (status))

#define HT_TRY(step)                                                                               \
    do {                                                                                           \
        ht_status step_status = (step);                                                            \
        if (step_status != HT_OK)                                                                  \
            return step_status;                                                                    \
    } while (0)

/* "[2, 3]", for use inside the statement that formats a message: ht_shape_text(...).text */
typedef struct ht_text {
    char text[HT_MAX_RANK * 22 + 3];
} ht_text;
__attribute__((cold)) ht_text ht_shape_text(int rank, const int64_t *shape);
