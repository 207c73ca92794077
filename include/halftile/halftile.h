/* halftile: low-precision neural-network kernels.
 *
 * What holds for every operation:
 *
 * - Arguments run: context, results, inputs, options. A NULL context is the shared default, and
 *   NULL options are the defaults. Options start from their `_defaults()` function; a zeroed struct
 *   is refused.
 * - Every tensor of values takes every value type, in any mix, with any strides and alignment.
 *   Inputs may carry scales. Arithmetic is f32 or better, and a result is rounded once.
 * - A result may be exactly an input of an elementwise operation or a norm, rope's `x`, or a
 *   product's `add`. Sharing bytes with an input in any other way is refused, as is a result that
 *   overlaps itself.
 * - A call that does not return HT_OK has written nothing, and ht_last_error() says why. The
 *   library never prints, aborts or exits.
 * - On one instruction set, results depend neither on the thread count nor on the caller's
 *   rounding and flush-to-zero modes, which are left as found.
 */
#ifndef HALFTILE_HALFTILE_H
#define HALFTILE_HALFTILE_H

#include <halftile/attention.h>
#include <halftile/base.h>
#include <halftile/context.h>
#include <halftile/elementwise.h>
#include <halftile/norms.h>
#include <halftile/optimizer.h>
#include <halftile/products.h>
#include <halftile/quantized.h>
#include <halftile/rope.h>
#include <halftile/stages.h>
#include <halftile/tensor.h>

#endif
