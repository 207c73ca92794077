/* Reads safetensors files by mapping them. Tensors are read-only, may be misaligned, and last until
 * their file is closed. */
#ifndef SAFETENSORS_H
#define SAFETENSORS_H

#include <halftile/tensor.h>

typedef struct safetensors safetensors;

/* A dense row-major tensor of any of the format's types. */
typedef struct safetensors_entry {
    const void *data;
    const char *type; /* as the file spells it: "F64", "U8", "F8_E4M3" */
    int rank;
    int64_t shape[HT_MAX_RANK];
    int64_t elements;
} safetensors_entry;

/* Why this thread's last failed call failed, in one line that starts with the file's path. */
const char *safetensors_error(void);

/* Checks the whole header against the file. NULL on failure. */
safetensors *safetensors_open(const char *path);
/* NULL is ignored. */
void safetensors_close(safetensors *file);

/* False if the file has no such tensor. */
bool safetensors_find(const safetensors *file, const char *name, safetensors_entry *entry);
/* Of HT_NO_TYPE if the file has no such tensor, or halftile cannot view it. */
ht_tensor safetensors_tensor(const safetensors *file, const char *name);
/* NULL if the file has no such key. */
const char *safetensors_metadata(const safetensors *file, const char *key);

#endif
