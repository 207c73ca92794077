/* Keeps each thread's last error message. */
#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[HT_MESSAGE_BYTES];

const char *ht_last_error(void)
{
    return message;
}

const char *ht_version(void)
{
    return HT_VERSION;
}

void ht_set_error(const char *operation, const char *format, ...)
{
    char text[HT_MESSAGE_BYTES] = ""; /* the arguments may quote the last message */
    int used = snprintf(text, sizeof text, "%s: ", operation);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text + used, sizeof text - (size_t)used, format, arguments);
    va_end(arguments);
    memcpy(message, text, sizeof message);
}

ht_text ht_shape_text(int rank, const int64_t *shape)
{
    ht_text shown = {"["};
    size_t used = 1;
    for (int axis = 0; axis < rank; axis++)
        used += (size_t)snprintf(shown.text + used, sizeof shown.text - used, "%s%" PRId64,
                                 axis ? ", " : "", shape[axis]);
    shown.text[used] = ']';
    return shown;
}
