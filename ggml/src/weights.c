/* Buffers for quantized weights. They stand in for ggml's own repacking, which no other back end
 * can read. A tensor that is set whole is packed, and its `extra` is then its only copy. Its plain
 * place is never touched, and so takes no memory, unless a view or a partial write needs it there.
 */
#include "views.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    ALIGNMENT = 64,
    HUGE_PAGE = 2 << 20
};

/* One mapping, with the plain places and then room for the packed tensors. */
typedef struct {
    char *start, *unused, *end;
    ht_context *packer;
} memory;

static char stays_plain; /* an `extra` */

bool is_in_weights(const node *tensor)
{
    return tensor->buffer && tensor->buffer->buft == &weights_type;
}

const ht_packed *packed_form(const node *tensor)
{
    return is_in_weights(tensor) && tensor->extra != &stays_plain ? tensor->extra : NULL;
}

static int rank_of(const node *tensor)
{
    return tensor->ne[2] > 1 ? 3 : 2;
}

static void unpack(const ht_packed *packed, const node *tensor, void *to)
{
    ht_tensor codes = view_of(tensor, rank_of(tensor));
    codes.data = to;
    if (ht_unpack_codes(&codes, packed) != HT_OK)
        GGML_ABORT(NAME ": %s", ht_last_error());
}

static void make_plain(node *tensor)
{
    node *whole = tensor->view_src ? tensor->view_src : tensor;
    if (packed_form(whole))
        unpack(whole->extra, whole, whole->data);
    if (whole->extra != &stays_plain) /* other threads may be reading it */
        whole->extra = &stays_plain;
}

static bool is_shared_mapping(uintptr_t first, uintptr_t end)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    bool is_shared = false;
    char *line = NULL, *rest;
    size_t capacity = 0;
    while (maps && !is_shared && getline(&line, &capacity, maps) > 0) /* "first-end r--s ..." */
        is_shared = strtoumax(line, &rest, 16) <= first && end <= strtoumax(rest + 1, &rest, 16) &&
                    rest[4] == 's';
    free(line);
    if (maps)
        fclose(maps);
    return is_shared;
}

/* llama.cpp keeps the whole file mapped. Pages of a shared mapping come back if they are read.
 * Where they are locked in memory, the lock moves to the copy that is used. */
static void release_source(const void *data, size_t bytes, const ht_packed *packed)
{
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), start = (uintptr_t)data;
    uintptr_t first = (start + page - 1) & -page, end = (start + bytes) & -page;
    char *pages = (char *)data + (first - start);
    if (first >= end || !is_shared_mapping(first, end) ||
        madvise(pages, end - first, MADV_DONTNEED) == 0)
        return;
    munlock(pages, end - first);
    madvise(pages, end - first, MADV_DONTNEED);
    mlock(packed, ht_packed_bytes(packed));
}

static bool pack(const memory *m, node *tensor, const void *data)
{
    if (!is_quantized(tensor) || tensor->extra || tensor->view_src || tensor->ne[3] > 1 ||
        !ggml_is_contiguous(tensor))
        return false;
    ht_quantized w = quantized_view_of(tensor, view_of(tensor, rank_of(tensor)));
    w.codes.data = (void *)data;
    ht_packed *packed;
    if (ht_pack_quantized(m->packer, &packed, &w, NULL) != HT_OK)
        return false;
    tensor->extra = packed;
    release_source(data, ggml_nbytes(tensor), packed);
    return true;
}

static void set_tensor(ggml_backend_buffer_t buffer, node *tensor, const void *data, size_t offset,
                       size_t bytes)
{
    if (bytes == ggml_nbytes(tensor) && buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
        pack(buffer->context, tensor, data))
        return;
    make_plain(tensor);
    memcpy((char *)tensor->data + offset, data, bytes);
}

static void memset_tensor(ggml_backend_buffer_t buffer, node *tensor, uint8_t value, size_t offset,
                          size_t bytes)
{
    (void)buffer;
    make_plain(tensor);
    memset((char *)tensor->data + offset, value, bytes);
}

static void get_tensor(ggml_backend_buffer_t buffer, const node *tensor, void *data, size_t offset,
                       size_t bytes)
{
    (void)buffer;
    char *copy = NULL;
    if (packed_form(tensor)) {
        copy = malloc(ggml_nbytes(tensor));
        GGML_ASSERT(copy && "no memory to unpack a weight");
        unpack(tensor->extra, tensor, copy);
    }
    memcpy(data, (copy ? copy : (const char *)tensor->data) + offset, bytes);
    free(copy);
}

static enum ggml_status init_tensor(ggml_backend_buffer_t buffer, node *tensor)
{
    (void)buffer;
    if (tensor->view_src)
        make_plain(tensor);
    return GGML_STATUS_SUCCESS;
}

void refuse_cache(void)
{
    fprintf(stderr,
            NAME ": its buffers hold only weights. Leave it out of --device: it is used anyway\n");
    _Exit(EXIT_FAILURE);
}

/* Only a cache is cleared. */
static void clear(ggml_backend_buffer_t buffer, uint8_t value)
{
    (void)buffer, (void)value;
    refuse_cache();
}

static void *get_base(ggml_backend_buffer_t buffer)
{
    return ((memory *)buffer->context)->start;
}

static void free_buffer(ggml_backend_buffer_t buffer)
{
    memory *m = buffer->context;
    ht_context_destroy(m->packer);
    munmap(m->start, (size_t)(m->end - m->start));
    free(m);
}

/* A tensor that finds no room stays plain. */
static void *allocate(void *user, size_t bytes, size_t alignment)
{
    memory *m = user;
    char *place = m->unused + (-(uintptr_t)m->unused & (alignment - 1));
    if (place > m->end || bytes > (size_t)(m->end - place))
        return NULL;
    m->unused = place + bytes;
    return place;
}

static void release(void *user, void *place)
{
    (void)user, (void)place;
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t bytes)
{
    const size_t plain = GGML_PAD(bytes, HUGE_PAGE), room = plain + plain / 8 + HUGE_PAGE;
    memory *m = calloc(1, sizeof *m);
    char *start = m ? mmap(NULL, plain + room, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                    : MAP_FAILED;
    if (start == MAP_FAILED) {
        free(m);
        return NULL;
    }
    *m = (memory){.start = start, .unused = start + plain, .end = start + plain + room};
#ifdef MADV_HUGEPAGE
    madvise(m->unused, room, MADV_HUGEPAGE);
#endif
    ggml_backend_buffer_t buffer =
        ggml_backend_buffer_init(type,
                                 (struct ggml_backend_buffer_i){.free_buffer = free_buffer,
                                                                .get_base = get_base,
                                                                .init_tensor = init_tensor,
                                                                .memset_tensor = memset_tensor,
                                                                .set_tensor = set_tensor,
                                                                .get_tensor = get_tensor,
                                                                .clear = clear},
                                 m, bytes);
    ht_context_options options = ht_context_defaults();
    options.threads = 1;
    options.allocator = (ht_allocator){allocate, release, m};
    if (ht_context_create(&m->packer, &options) == HT_OK)
        return buffer;
    ggml_backend_buffer_free(buffer);
    return NULL;
}

static const char *get_name(ggml_backend_buffer_type_t type)
{
    (void)type;
    return NAME;
}

static size_t get_alignment(ggml_backend_buffer_type_t type)
{
    (void)type;
    return ALIGNMENT;
}

struct ggml_backend_buffer_type weights_type = {
    .iface = {.get_name = get_name, .alloc_buffer = alloc_buffer, .get_alignment = get_alignment}};
