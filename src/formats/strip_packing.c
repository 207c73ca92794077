#include "formats/strip_packing.h"

#include "formats/kernels/strips.h"

#include <string.h>

/* Puts `columns` vectors of elements after the strip's bytes so far. */
static void append_plane(ht_plane *plane, ht_low_bit *packed, char *memory, int64_t lanes,
                         int64_t element_bytes, int64_t columns)
{
    if (!plane->data)
        return;
    plane->data = memory ? memory + packed->strip_bytes : NULL;
    plane->row_stride = element_bytes;
    plane->column_stride = lanes * element_bytes;
    packed->strip_bytes += columns * plane->column_stride;
}

/* With no `memory`, it only measures. Codes run to the end of a run, as decoders read so far. They
 * come last, as scales are read first, and so all that is prefetched is one stream. */
static void lay_out(ht_low_bit *packed, const ht_strip_packing *packing, char *memory)
{
    const ht_low_bit *w = packing->from;
    int64_t lanes = HT_KERNELS(ht_strip_kernels, packing)->lanes, groups = ht_group_count(w);
    *packed = *w;
    append_plane(&packed->scales, packed, memory, lanes, ht_element_bytes(w->scales.dtype), groups);
    append_plane(&packed->zeros, packed, memory, lanes, 1, groups);
    append_plane(&packed->tensor_scales, packed, memory, lanes, sizeof(float), 1);
    packed->strip_bytes = ht_round_up(packed->strip_bytes, 4 * lanes);
    append_plane(&packed->codes, packed, memory, lanes, 4,
                 ht_strip_words(w->format, ht_round_up(w->columns, HT_RUN)));
    ht_plane *planes[] = {&packed->codes, &packed->scales, &packed->zeros, &packed->tensor_scales};
    for (size_t i = 0; memory && i < sizeof planes / sizeof planes[0]; i++)
        planes[i]->matrix_stride = packing->strips * packed->strip_bytes;
}

ht_status ht_reserve_strip_packing(ht_call *call, ht_strip_packing *packing, const ht_low_bit *w)
{
    int64_t lanes = HT_KERNELS(ht_strip_kernels, call)->lanes;
    *packing =
        (ht_strip_packing){call->target, w, .strips = w->columns ? ht_ceil_div(w->rows, lanes) : 0};
    ht_low_bit measured;
    lay_out(&measured, packing, NULL);
    ht_arena arena = {0};
    ht_take(&arena, w->matrices * packing->strips, (size_t)measured.strip_bytes);
    packing->bytes = arena.used;
    return ht_reserve(
        call, ht_workers_for(call, w->matrices * packing->strips, (double)arena.used / 8), 0, 0);
}

static void pack_strip(const void *job, int64_t task, void *scratch)
{
    (void)scratch;
    const ht_strip_packing *packing = job;
    const ht_strip_kernels *kernels = HT_KERNELS(ht_strip_kernels, packing);
    kernels->pack(packing->to, packing->from, task / packing->strips,
                  task % packing->strips * kernels->lanes);
}

void ht_pack_strips(const ht_call *call, ht_strip_packing *packing, ht_low_bit *packed,
                    char *memory)
{
    lay_out(packed, packing, memory);
    packing->to = packed;
    ht_parallel(call, packed->matrices * packing->strips, pack_strip, packing);
}

void ht_unpack_strips(const ht_tensor *codes, const ht_low_bit *packed)
{
    const ht_plane *strips = &packed->codes;
    const int64_t lanes = strips->column_stride / 4,
                  part = ht_low_bit_bytes(packed->format, HT_PART);
    const int64_t bytes = codes->shape[codes->rank - 1];
    for (int64_t i = 0; i < packed->matrices * packed->rows; i++) {
        int64_t matrix = i / packed->rows, row = i % packed->rows;
        char *to = (char *)codes->data + matrix * codes->strides[0] +
                   row * codes->strides[codes->rank - 2];
        const char *word = strips->data + matrix * strips->matrix_stride +
                           row / lanes * packed->strip_bytes + row % lanes * 4;
        for (int64_t first = 0; first < bytes; first += part) /* each of which starts a word */
            for (int64_t at = first, end = ht_min(first + part, bytes); at < end; at += 4) {
                memcpy(to + at, word, (size_t)ht_min(end - at, 4));
                word += strips->column_stride;
            }
    }
}
