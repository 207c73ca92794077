/* All that a test program needs. */
#ifndef TESTS_SUPPORT_H
#define TESTS_SUPPORT_H

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "arrays.h"
#include "checks.h"
#include "formats.h"
#include "memory.h"
#include "random.h"
#include "routes.h"
#include "runner.h"
#include "tensors.h"

#endif
