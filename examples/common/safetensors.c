/* The format is an 8-byte length, a JSON header of that length, and then the tensors' bytes. */
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "safetensors.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define METADATA "__metadata__"
#define MAX_HEADER_BYTES 100000000 /* the format's own limit */

struct safetensors {
    char *map;
    size_t file_bytes;
    json_t *header;
    const char *data;
    int64_t data_bytes;
    char path[];
};

typedef struct element_type {
    const char *name;
    int bytes;
    ht_dtype dtype;
} element_type;

static const element_type element_types[] = {
    {"F32", 4, HT_F32},
    {"F16", 2, HT_F16},
    {"BF16", 2, HT_BF16},
    {"F8_E4M3", 1, HT_E4M3FN},
    {"F8_E5M2", 1, HT_E5M2},
    {"F8_E4M3FNUZ", 1, HT_E4M3FNUZ},
    {"F8_E5M2FNUZ", 1, HT_E5M2FNUZ},
    {"F8_E8M0", 1, HT_E8M0},
    {"BOOL", 1, HT_BOOL},
    {"I32", 4, HT_I32},
    {"I64", 8, HT_I64},
    {"F64", 8, HT_NO_TYPE},
    {"I8", 1, HT_NO_TYPE},
    {"I16", 2, HT_NO_TYPE},
    {"U8", 1, HT_NO_TYPE},
    {"U16", 2, HT_NO_TYPE},
    {"U32", 4, HT_NO_TYPE},
    {"U64", 8, HT_NO_TYPE},
};

/* Where a tensor lies in the data. */
typedef struct span {
    const char *name;
    json_int_t begin, end;
} span;

static _Thread_local char last_error[1024];

const char *safetensors_error(void)
{
    return last_error;
}

__attribute__((format(printf, 2, 3))) static void explain(const char *path, const char *format, ...)
{
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    snprintf(last_error, sizeof last_error, "%.500s: %s", path, cause);
    for (char *c = last_error; *c; c++) /* names come from the file, and could hold anything */
        if (iscntrl((unsigned char)*c))
            *c = '?';
}
#define REFUSE(file, ...) (explain((file)->path, __VA_ARGS__), false)

static const element_type *find_type(const char *name)
{
    for (size_t i = 0; i < sizeof element_types / sizeof *element_types; i++)
        if (strcmp(element_types[i].name, name) == 0)
            return &element_types[i];
    return NULL;
}

static bool read_shape(const json_t *shape, safetensors_entry *entry)
{
    if (!json_is_array(shape) || json_array_size(shape) > HT_MAX_RANK)
        return false;
    entry->rank = (int)json_array_size(shape);
    entry->elements = 1;
    for (int axis = 0; axis < entry->rank; axis++) {
        const json_t *length = json_array_get(shape, (size_t)axis);
        entry->shape[axis] = json_integer_value(length);
        if (!json_is_integer(length) || entry->shape[axis] < 0 ||
            __builtin_mul_overflow(entry->elements, entry->shape[axis], &entry->elements))
            return false;
    }
    return true;
}

static bool read_entry(const safetensors *file, const char *name, safetensors_entry *entry,
                       span *place)
{
    json_t *fields = json_object_get(file->header, name);
    json_t *shape = NULL;
    *entry = (safetensors_entry){0};
    *place = (span){.name = name};
    if (!fields || strcmp(name, METADATA) == 0)
        return REFUSE(file, "has no tensor named %s", name);
    if (json_unpack(fields, "{s:s, s:o, s:[II!]}", "dtype", &entry->type, "shape", &shape,
                    "data_offsets", &place->begin, &place->end) != 0)
        return REFUSE(file, "tensor %s lacks a dtype, a shape or two data_offsets", name);

    const element_type *type = find_type(entry->type);
    if (!type)
        return REFUSE(file, "tensor %s has the unknown type %s", name, entry->type);
    int64_t bytes = 0;
    if (!read_shape(shape, entry) || __builtin_mul_overflow(entry->elements, type->bytes, &bytes))
        return REFUSE(file, "tensor %s has a bad shape, or more than %d axes", name, HT_MAX_RANK);
    if (place->begin < 0 || place->end < place->begin || place->end - place->begin != bytes)
        return REFUSE(file,
                      "tensor %s has %" PRId64 " bytes by its shape, but lies at %lld to %lld",
                      name, bytes, place->begin, place->end);
    if (place->end > file->data_bytes)
        return REFUSE(file, "is cut short: tensor %s ends %lld bytes past the end", name,
                      place->end - file->data_bytes);
    entry->data = file->data + place->begin;
    return true;
}

static int compare_spans(const void *left, const void *right)
{
    const span *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

/* The tensors must cover the data exactly. `spans` has room for all of them. */
static bool check_spans(const safetensors *file, span *spans)
{
    size_t count = 0;
    for (void *at = json_object_iter(file->header); at;
         at = json_object_iter_next(file->header, at)) {
        const char *name = json_object_iter_key(at);
        safetensors_entry entry;
        if (strcmp(name, METADATA) != 0 && !read_entry(file, name, &entry, &spans[count++]))
            return false;
    }
    qsort(spans, count, sizeof *spans, compare_spans);

    json_int_t covered = 0;
    for (size_t i = 0; i < count; i++) {
        if (spans[i].begin != covered)
            return REFUSE(file, "tensor %s %s", spans[i].name,
                          spans[i].begin < covered ? "overlaps another" : "follows a gap");
        covered = spans[i].end;
    }
    if (covered != file->data_bytes)
        return REFUSE(file, "has %lld bytes after its last tensor", file->data_bytes - covered);
    return true;
}

static bool check_tensors(const safetensors *file)
{
    span *spans = calloc(json_object_size(file->header) + 1, sizeof *spans);
    bool sound = spans ? check_spans(file, spans) : REFUSE(file, "%s", strerror(ENOMEM));
    free(spans);
    return sound;
}

static bool read_header(safetensors *file)
{
    uint64_t header_bytes = 0;
    memcpy(&header_bytes, file->map, sizeof header_bytes);
    const char *text = file->map + sizeof header_bytes;
    size_t rest = file->file_bytes - sizeof header_bytes;
    if (header_bytes > MAX_HEADER_BYTES || text[0] != '{')
        return REFUSE(file, "is not a safetensors file");
    if (header_bytes > rest)
        return REFUSE(file, "is cut short: it ends inside its header");

    json_error_t error;
    file->header = json_loadb(text, header_bytes, JSON_REJECT_DUPLICATES, &error);
    if (!file->header)
        return REFUSE(file, "has a damaged header: %s", error.text);
    file->data = text + header_bytes;
    file->data_bytes = (int64_t)(rest - header_bytes);
    return true;
}

static bool map_descriptor(safetensors *file, int descriptor)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return REFUSE(file, "%s", strerror(errno));
    if (!S_ISREG(facts.st_mode))
        return REFUSE(file, "is not a regular file");
    file->file_bytes = (size_t)facts.st_size;
    if (file->file_bytes <= sizeof(uint64_t))
        return REFUSE(file, "is cut short: it has only %zu bytes", file->file_bytes);
    void *map = mmap(NULL, file->file_bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (map == MAP_FAILED)
        return REFUSE(file, "cannot be mapped: %s", strerror(errno));
    file->map = map;
    return true;
}

static bool map_file(safetensors *file)
{
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return REFUSE(file, "%s", strerror(errno));
    bool mapped = map_descriptor(file, descriptor);
    close(descriptor);
    return mapped;
}

safetensors *safetensors_open(const char *path)
{
    size_t path_bytes = strlen(path) + 1;
    safetensors *file = calloc(1, sizeof *file + path_bytes);
    if (!file) {
        explain(path, "%s", strerror(ENOMEM));
        return NULL;
    }
    memcpy(file->path, path, path_bytes);
    if (map_file(file) && read_header(file) && check_tensors(file))
        return file;
    safetensors_close(file);
    return NULL;
}

void safetensors_close(safetensors *file)
{
    if (!file)
        return;
    if (file->map)
        munmap(file->map, file->file_bytes);
    json_decref(file->header);
    free(file);
}

bool safetensors_find(const safetensors *file, const char *name, safetensors_entry *entry)
{
    span place;
    return read_entry(file, name, entry, &place);
}

ht_tensor safetensors_tensor(const safetensors *file, const char *name)
{
    safetensors_entry entry;
    if (!safetensors_find(file, name, &entry))
        return (ht_tensor){.dtype = HT_NO_TYPE};
    ht_dtype dtype = find_type(entry.type)->dtype;
    ht_tensor tensor = ht_view(entry.data, dtype, entry.rank, entry.shape);
    if (dtype == HT_NO_TYPE)
        explain(file->path, "tensor %s is %s, which halftile does not take", name, entry.type);
    else if (tensor.dtype == HT_NO_TYPE) /* an empty one, whose other axes overflow */
        explain(file->path, "tensor %s cannot be viewed (%s)", name, ht_last_error());
    return tensor;
}

const char *safetensors_metadata(const safetensors *file, const char *key)
{
    const char *value =
        json_string_value(json_object_get(json_object_get(file->header, METADATA), key));
    if (!value)
        explain(file->path, "has no metadata named %s", key);
    return value;
}
