/* What is used of DLPack 1's C interface. */
#ifndef HALFTILE_DLPACK_H
#define HALFTILE_DLPACK_H

#include <stdint.h>

/* Devices. The last two are the CPU's memory, pinned for a GPU. */
enum {
    DL_CPU = 1,
    DL_CUDA_HOST = 3,
    DL_ROCM_HOST = 11
};

/* Flags. */
enum {
    DL_READ_ONLY = 1,
    DL_COPIED = 2
};

typedef struct dl_tensor {
    char *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* in elements; NULL strides are dense */
    uint64_t byte_offset;
} dl_tensor;

/* What a capsule named "dltensor_versioned" holds. One named "dltensor" starts with a dl_tensor. */
typedef struct dl_versioned {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

typedef struct dl_exchange {
    uint32_t major, minor;
    void *previous, *allocate, *export_owned, *import_owned;
    int (*view)(void *object, dl_tensor *tensor);
} dl_exchange;

#endif
