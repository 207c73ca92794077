/* Makes and destroys contexts, and keeps their scratch memory between calls. */
#include "core/context.h"

#include "core/check.h"
#include "core/common.h"
#include "core/cpu_count.h"
#include "core/target.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static void *allocate(void *user, size_t bytes, size_t alignment)
{
    (void)user;
    return aligned_alloc(alignment, bytes);
}

static void release(void *user, void *memory)
{
    (void)user;
    free(memory);
}

ht_context_options ht_context_defaults(void)
{
    return (ht_context_options){.size = sizeof(ht_context_options),
                                .threads = HT_AUTO_THREADS,
                                .allocator = {.allocate = allocate, .release = release}};
}

/* An empty variable counts as unset. */
static const char *environment(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

static ht_status check_threads(const char *operation, int threads)
{
    if (threads >= 1 && threads <= HT_MAX_THREADS)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "threads is %d, outside 1 to %d", threads,
                   HT_MAX_THREADS);
}

static ht_status choose_threads(const char *operation, int *threads)
{
    if (*threads != HT_AUTO_THREADS)
        return check_threads(operation, *threads);
    const char *text = environment("HALFTILE_NUM_THREADS");
    char *end = NULL;
    int64_t count = text ? strtol(text, &end, 10) : ht_min(ht_usable_cpus(), HT_MAX_THREADS);
    if (text && (*end != '\0' || count < 1 || count > HT_MAX_THREADS))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "HALFTILE_NUM_THREADS is \"%s\", not a number from 1 to %d", text,
                       HT_MAX_THREADS);
    *threads = (int)count;
    return HT_OK;
}

static ht_status configure(const char *operation, ht_context *context, ht_context_options options)
{
    HT_TRY(choose_threads(operation, &options.threads));
    *context = (ht_context){
        .threads = options.threads, .executor = options.executor, .allocator = options.allocator};
    if (options.isa)
        return ht_choose_target(operation, "isa", options.isa, &context->target);
    return ht_choose_target(operation, "HALFTILE_ISA", environment("HALFTILE_ISA"),
                            &context->target);
}

ht_status ht_context_create(ht_context **context, const ht_context_options *options)
{
    ht_context_options chosen = ht_context_defaults();
    HT_TRY(ht_read_options(__func__, &chosen, options));
    ht_allocator *allocator = &chosen.allocator;
    if (!context)
        return HT_FAIL(HT_BAD_VALUE, __func__, "context is NULL");
    if (!allocator->allocate || !allocator->release)
        return HT_FAIL(HT_BAD_VALUE, __func__, "the allocator needs both allocate and release");

    size_t bytes = (size_t)ht_round_up(sizeof(ht_context), HT_CACHE_LINE);
    ht_context *made = allocator->allocate(allocator->user, bytes, HT_CACHE_LINE);
    if (!made)
        return HT_FAIL(HT_NO_RESOURCES, __func__, "no memory for a context");
    ht_status status = configure(__func__, made, chosen);
    if (status == HT_OK)
        *context = made;
    else
        allocator->release(allocator->user, made);
    return status;
}

void ht_context_destroy(ht_context *context)
{
    if (!context)
        return;
    ht_allocator allocator = context->allocator;
    ht_pool_stop(&context->pool, &allocator);
    ht_release_scratch(context);
    allocator.release(allocator.user, context);
}

static struct {
    pthread_once_t once;
    ht_status status;
    char message[HT_MESSAGE_BYTES];
    ht_context context;
} shared = {.once = PTHREAD_ONCE_INIT};

_Atomic(ht_context *) ht_default_context;

static void configure_shared(void)
{
    shared.status = configure("the default context", &shared.context, ht_context_defaults());
    memcpy(shared.message, ht_last_error(), sizeof shared.message);
    if (shared.status == HT_OK)
        ht_default_context = &shared.context;
}

ht_status ht_make_default_context(const char *operation)
{
    pthread_once(&shared.once, configure_shared);
    return shared.status == HT_OK ? HT_OK : HT_FAIL(shared.status, operation, "%s", shared.message);
}

ht_status ht_set_num_threads(ht_context *context, int threads)
{
    HT_TRY(ht_resolve_context(__func__, &context));
    HT_TRY(check_threads(__func__, threads));
    context->threads = threads;
    return HT_OK;
}

int ht_get_num_threads(ht_context *context)
{
    return ht_resolve_context(__func__, &context) == HT_OK ? context->threads : 0;
}

const char *ht_isa(ht_context *context)
{
    return ht_resolve_context(__func__, &context) == HT_OK ? ht_target_name(context->target) : NULL;
}

void ht_release_scratch(ht_context *context)
{
    if (!context)
        context = ht_default_context;
    for (int i = 0; context && i < HT_KEPT_WORKSPACES; i++) {
        ht_workspace *workspace = atomic_exchange(&context->idle[i], NULL);
        if (workspace)
            context->allocator.release(context->allocator.user, workspace);
    }
}

ht_workspace *ht_borrow_workspace(ht_context *context, size_t bytes)
{
    ht_workspace *workspace = NULL;
    for (int i = 0; !workspace && i < HT_KEPT_WORKSPACES; i++)
        workspace = atomic_exchange(&context->idle[i], NULL);
    if (workspace && workspace->bytes >= bytes)
        return workspace;

    /* With room to spare, so that a cache growing by a token a call does not allocate each time. */
    const ht_allocator *allocator = &context->allocator;
    if (workspace) {
        allocator->release(allocator->user, workspace);
        bytes += bytes / 8;
    }
    bytes = (size_t)ht_round_up((int64_t)bytes, HT_CACHE_LINE);
    workspace = allocator->allocate(allocator->user, HT_CACHE_LINE + bytes, HT_CACHE_LINE);
    if (workspace)
        workspace->bytes = bytes;
    return workspace;
}

void ht_return_workspace(ht_context *context, ht_workspace *workspace)
{
    for (int i = 0; i < HT_KEPT_WORKSPACES; i++) {
        ht_workspace *none = NULL;
        if (atomic_compare_exchange_strong(&context->idle[i], &none, workspace))
            return;
    }
    context->allocator.release(context->allocator.user, workspace);
}
