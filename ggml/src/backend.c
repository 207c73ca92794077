/* A back end: one of llama.cpp's contexts, say, has one. */
#include "backend.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    struct ggml_backend backend;
    /* A copy of the registered device, whose buffers are for weights. A graph's own tensors go by
     * this one to ggml's CPU buffers. */
    struct ggml_backend_device device;
    engine engine;
    int64_t first_queries; /* see may_be_probe */
    bool is_past_probes;
} instance;

const operation *operation_of(const node *op)
{
    switch (op->op) {
    case GGML_OP_MUL_MAT: return &mul_mat;
    case GGML_OP_MUL_MAT_ID: return &mul_mat_id;
    case GGML_OP_FLASH_ATTN_EXT: return &flash_attention;
    default: return NULL;
    }
}

static bool only_names_memory(const node *op)
{
    return op->op == GGML_OP_NONE || op->op == GGML_OP_RESHAPE || op->op == GGML_OP_VIEW ||
           op->op == GGML_OP_PERMUTE || op->op == GGML_OP_TRANSPOSE;
}

/* Under `-fa auto` llama.cpp first lays out trial graphs, all of one size, and turns flash
 * attention off if any device but the CPU claims it there. Graphs of another size follow at once.
 */
static bool may_be_probe(instance *self, const node *attention)
{
    int64_t queries = attention->ne[2] * attention->ne[3];
    if (self->first_queries == 0)
        self->first_queries = queries;
    self->is_past_probes |= queries != self->first_queries;
    return !self->is_past_probes;
}

static bool supports_op(ggml_backend_dev_t device, const node *op)
{
    if (op->view_src && !only_names_memory(op) && is_in_weights(op->view_src))
        refuse_cache();
    if (op->op == GGML_OP_FLASH_ATTN_EXT && may_be_probe(device->context, op))
        return false;
    return operation_of(op) ? operation_of(op)->takes(op) : only_names_memory(op);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph)
{
    instance *self = backend->context;
    self->is_past_probes = true;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const node *op = ggml_graph_node(graph, i);
        if (only_names_memory(op) || ggml_is_empty(op) || !(op->flags & GGML_TENSOR_FLAG_COMPUTE))
            continue;
        const operation *known = operation_of(op);
        if (!known || !known->takes(op)) {
            fprintf(stderr, NAME ": it cannot run %s, a %s\n", op->name, ggml_op_desc(op));
            return GGML_STATUS_FAILED;
        }
        ht_status status = known->run(&self->engine, op);
        if (status == HT_NO_RESOURCES)
            return GGML_STATUS_ALLOC_FAILED;
        if (status != HT_OK) {
            fprintf(stderr, NAME ": %s: %s\n", op->name, ht_last_error());
            return GGML_STATUS_FAILED;
        }
    }
    return GGML_STATUS_SUCCESS;
}

char *get_scratch(engine *e, size_t bytes)
{
    if (!e->scratch || bytes > e->scratch_bytes) {
        free(e->scratch);
        e->scratch_bytes = GGML_PAD(bytes + bytes / 2 + 1, 64); /* as a cache grows by steps */
        e->scratch = aligned_alloc(64, e->scratch_bytes);
    }
    return e->scratch;
}

/* On ggml's threads, as others would fight them for the cores. The team is always whole, since
 * OpenMP ends the threads that a smaller one leaves out. */
static void run_tasks(void *user, size_t count, void (*task)(void *, size_t), void *argument)
{
    const engine *e = user;
#pragma omp parallel for num_threads(e->threads) schedule(static, 1)
    for (size_t i = 0; i < count; i++)
        task(argument, i);
}

/* With more threads than processors OpenMP's sleep between regions, and are slow to wake.
 * halftile's own then serve, one for each processor. */
static ht_status start_threads(engine *e, int threads)
{
    const int processors = processor_count();
    ht_context_options options = ht_context_defaults();
    options.threads = threads < processors ? threads : processors;
    if (threads <= processors)
        options.executor = (ht_executor){run_tasks, e};
    if (e->context && (threads <= processors) == (e->threads <= processors)) {
        TRY(ht_set_num_threads(e->context, options.threads));
        e->threads = threads;
        return HT_OK;
    }
    ht_context *made;
    TRY(ht_context_create(&made, &options));
    ht_context_destroy(e->context);
    e->context = made;
    e->threads = threads;
    return HT_OK;
}

/* If it fails, those that were there go on. */
void set_threads(ggml_backend_t backend, int threads)
{
    engine *e = &((instance *)backend->context)->engine;
    if (threads != e->threads)
        start_threads(e, threads);
}

static const char *get_name(ggml_backend_t backend)
{
    (void)backend;
    return NAME;
}

static void destroy(ggml_backend_t backend)
{
    instance *self = backend->context;
    ht_context_destroy(self->engine.context);
    free(self->engine.scratch);
    free(self);
}

static ggml_backend_buffer_type_t get_cpu_buffer_type(ggml_backend_dev_t device)
{
    (void)device;
    return ggml_backend_cpu_buffer_type();
}

ggml_backend_t make_backend(ggml_backend_dev_t registered)
{
    static ggml_guid guid = "halftile backend";
    instance *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    if (start_threads(&self->engine, GGML_DEFAULT_N_THREADS) != HT_OK) {
        fprintf(stderr, NAME ": %s\n", ht_last_error());
        free(self);
        return NULL;
    }
    self->device = *registered;
    self->device.context = self;
    self->device.iface.supports_op = supports_op;
    self->device.iface.get_buffer_type = get_cpu_buffer_type;
    self->backend = (struct ggml_backend){
        .guid = &guid,
        .iface = {.get_name = get_name, .free = destroy, .graph_compute = compute},
        .device = &self->device,
        .context = self};
    return &self->backend;
}
