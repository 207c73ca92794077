/* The entry point, and the one device that it registers. */
#include "views.h"

#include <stdlib.h>
#include <string.h>

static const char *get_name(ggml_backend_dev_t device)
{
    (void)device;
    return NAME;
}

static const char *get_description(ggml_backend_dev_t device)
{
    (void)device;
    return ht_isa(NULL);
}

/* It has none of its own. */
static void get_memory(ggml_backend_dev_t device, size_t *available, size_t *total)
{
    (void)device;
    *available = *total = 0;
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t device)
{
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static void get_props(ggml_backend_dev_t device, struct ggml_backend_dev_props *props)
{
    *props = (struct ggml_backend_dev_props){
        .name = NAME, .description = get_description(device), .type = get_type(device)};
}

static ggml_backend_t init_backend(ggml_backend_dev_t device, const char *parameters)
{
    (void)parameters;
    return make_backend(device);
}

static ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t device)
{
    (void)device;
    return &weights_type;
}

/* llama.cpp asks this of each weight, and gives the buffers those that it accepts. The others stay
 * where the file is mapped. */
static bool supports_op(ggml_backend_dev_t device, const node *op)
{
    (void)device;
    const char *packs = getenv("HALFTILE_GGML_PACK");
    bool is_product = op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID;
    return is_product && operation_of(op)->takes(op) && format_of(op->src[0]) &&
           !(packs && strcmp(packs, "0") == 0);
}

static bool supports_buft(ggml_backend_dev_t device, ggml_backend_buffer_type_t type)
{
    (void)device;
    return type == &weights_type || ggml_backend_buft_is_host(type);
}

static const char *get_registry_name(ggml_backend_reg_t registry)
{
    (void)registry;
    return NAME;
}

static size_t get_device_count(ggml_backend_reg_t registry)
{
    (void)registry;
    return 1;
}

static ggml_backend_dev_t get_device(ggml_backend_reg_t registry, size_t index)
{
    (void)index;
    return registry->context;
}

static void *get_proc_address(ggml_backend_reg_t registry, const char *name)
{
    (void)registry;
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? __extension__(void *) set_threads
                                                           : NULL;
}

HT_API ggml_backend_reg_t ggml_backend_init(void);

ggml_backend_reg_t ggml_backend_init(void)
{
    static struct ggml_backend_device device = {.iface = {.get_name = get_name,
                                                          .get_description = get_description,
                                                          .get_memory = get_memory,
                                                          .get_type = get_type,
                                                          .get_props = get_props,
                                                          .init_backend = init_backend,
                                                          .get_buffer_type = get_buffer_type,
                                                          .supports_op = supports_op,
                                                          .supports_buft = supports_buft}};
    static struct ggml_backend_reg registry = {.api_version = GGML_BACKEND_API_VERSION,
                                               .iface = {.get_name = get_registry_name,
                                                         .get_device_count = get_device_count,
                                                         .get_device = get_device,
                                                         .get_proc_address = get_proc_address},
                                               .context = &device};
    device.reg = &registry;
    weights_type.device = &device;
    return suits_host() ? &registry : NULL;
}
