/* libFuzzer on the examples' safetensors reader. An input that starts with a brace is a header, a
 * newline and the data, so that a change to the header leaves its length right. Any other is the
 * file itself. */
#include "fuzzer.h"
#include "safetensors.h"

#include "support/support.h"

#include <jansson.h>
#include <sys/mman.h>

static int descriptor;
static char path[32];
static const char *mapped;
static size_t mapped_bytes;

/* The reader is compiled to call these in place of mmap and munmap, whose last page would hide a
 * read past the file's end. */
void *map_exactly(void *hint, size_t bytes, int protection, int flags, int file, off_t offset);
int unmap_exactly(void *memory, size_t bytes);

void *map_exactly(void *hint, size_t bytes, int protection, int flags, int file, off_t offset)
{
    (void)hint, (void)protection, (void)flags;
    char *memory = guarded_memory(bytes, true);
    assert_int_equal(pread(file, memory, bytes, offset), bytes);
    mapped = memory;
    mapped_bytes = bytes;
    return memory;
}

int unmap_exactly(void *memory, size_t bytes)
{
    assert_true(memory == mapped && bytes == mapped_bytes);
    mapped = NULL;
    return 0;
}

static void write_file(const uint8_t *bytes, size_t count)
{
    assert_int_equal(ftruncate(descriptor, 0), 0);
    off_t at = 0;
    const uint8_t *newline = count > 0 && bytes[0] == '{' ? memchr(bytes, '\n', count) : NULL;
    if (newline) {
        uint64_t header_bytes = (uint64_t)(newline + 1 - bytes);
        at = pwrite(descriptor, &header_bytes, sizeof header_bytes, 0);
    }
    assert_int_equal(pwrite(descriptor, bytes, count, at), count);
}

static void assert_explained(const char *cause)
{
    const char *message = safetensors_error();
    assert_memory_equal(message, path, strlen(path));
    assert_null(strpbrk(message, "\n\r\x1b"));
    assert_non_null(strstr(message, cause));
}

/* Returns its size in bytes. */
static size_t check_tensor(const safetensors *file, const char *name, const json_t *fields,
                           const char *data)
{
    const json_t *offsets = json_object_get(fields, "data_offsets");
    size_t begin = (size_t)json_integer_value(json_array_get(offsets, 0));
    size_t bytes = (size_t)json_integer_value(json_array_get(offsets, 1)) - begin;
    safetensors_entry entry;
    assert_true(safetensors_find(file, name, &entry));
    assert_ptr_equal(entry.data, data + begin);
    assert_in_range(begin + bytes, begin, mapped + mapped_bytes - data);

    assert_null(safetensors_metadata(file, "\x80")); /* no valid key; it replaces the message */
    ht_tensor tensor = safetensors_tensor(file, name);
    if (tensor.dtype == HT_NO_TYPE) {
        assert_explained(": tensor ");
        return bytes;
    }
    assert_int_equal(count_of(shape_of(&tensor)), entry.elements);
    assert_int_equal((size_t)entry.elements * ht_dtype_size(tensor.dtype), bytes);
    assert_memory_equal(bytes_of(&tensor), entry.data, bytes);
    return bytes;
}

static void check_contents(const safetensors *file)
{
    uint64_t header_bytes;
    memcpy(&header_bytes, mapped, sizeof header_bytes);
    const char *text = mapped + sizeof header_bytes, *data = text + header_bytes;
    json_t *header = json_loadb(text, header_bytes, 0, NULL);
    assert_true(json_is_object(header));
    size_t covered = 0;
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        const char *name = json_object_iter_key(at);
        if (strcmp(name, "__metadata__") != 0)
            covered += check_tensor(file, name, json_object_iter_value(at), data);
    }
    assert_ptr_equal(data + covered, mapped + mapped_bytes);

    const json_t *format = json_object_get(json_object_get(header, "__metadata__"), "format");
    assert_int_equal(safetensors_metadata(file, "format") != NULL, json_is_string(format));
    assert_int_equal(safetensors_tensor(file, "__metadata__").dtype, HT_NO_TYPE);
    assert_explained("no tensor named");
    json_decref(header);
}

static void open_file(void)
{
    assert_null(safetensors_open("")); /* so that a stale message shows */
    safetensors *file = safetensors_open(path);
    if (file)
        check_contents(file);
    else
        assert_explained("");
    safetensors_close(file);
    assert_null(mapped);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    descriptor = memfd_create("input", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    json_object_seed(1);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count)
{
    write_file(bytes, count);
    run_case(open_file);
    return 0;
}
