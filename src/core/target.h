/* Choosing among the instruction sets in this build. A target is an index into their list. */
#pragma once

#include <halftile/base.h>

const char *ht_target_name(int target);

/* The target called `name`, or the best that the CPU runs for NULL. `source` is for the message. */
ht_status ht_choose_target(const char *operation, const char *source, const char *name,
                           int *target);
