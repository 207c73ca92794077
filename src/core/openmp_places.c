/* Finds a loaded OpenMP runtime, and asks it for its places. */
#define _GNU_SOURCE
#include "core/common.h"

#ifdef __linux__
#include "core/openmp_places.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NULL unless the program is linked with a runtime. */
__attribute__((weak)) int omp_get_num_procs(void);
__attribute__((weak)) int omp_in_parallel(void);
__attribute__((weak)) int omp_get_place_num_procs(int place);
__attribute__((weak)) void omp_get_place_proc_ids(int place, int *ids);

typedef struct {
    int (*get_num_procs)(void), (*in_parallel)(void), (*get_place_num_procs)(int place);
    void (*get_place_proc_ids)(int place, int *ids);
} runtime;

/* False past the last place. */
static bool read_place(const runtime *openmp, int place, cpu_set_t *cpus)
{
    int count = openmp->get_place_num_procs(place), ids[CPU_SETSIZE];
    if (count < 1 || count > CPU_SETSIZE)
        return false;
    openmp->get_place_proc_ids(place, ids);
    CPU_ZERO(cpus);
    for (int i = 0; i < count; i++)
        CPU_SET((size_t)ids[i], cpus);
    return true;
}

/* Outside a parallel region, OpenMP pins only to the first place. Any other mask is the program's
 * own choice. */
static bool has_pinned(const runtime *openmp, ht_openmp_places *places)
{
    if (!openmp->get_num_procs || !openmp->in_parallel || !openmp->get_place_num_procs ||
        !openmp->get_place_proc_ids)
        return false;
    bool pinned = false;
    cpu_set_t cpus;
    CPU_ZERO(&places->all);
    for (int place = 0; read_place(openmp, place, &cpus); place++) {
        /* The mask is read last, as LLVM's runtime pins the thread when it is first asked. */
        if (place == 0 && sched_getaffinity(0, sizeof places->own, &places->own) != 0)
            return false;
        pinned |= CPU_EQUAL(&cpus, &places->own) && (place == 0 || openmp->in_parallel());
        CPU_OR(&places->all, &places->all, &cpus);
    }
    /* GOMP_CPU_AFFINITY may list CPUs that the process does not have. */
    places->cpus = (int)ht_min(CPU_COUNT(&places->all), openmp->get_num_procs());
    return pinned && places->cpus > CPU_COUNT(&places->own);
}

typedef struct {
    int to_skip;
    char path[PATH_MAX];
} library_search;

/* Python packages bring runtimes of their own, under names such as libgomp-e985bcbb.so.1. */
static int match_runtime(struct dl_phdr_info *library, size_t size, void *argument)
{
    (void)size;
    library_search *search = argument;
    const char *path = library->dlpi_name;
    bool matches = strstr(path, "/libgomp") || strstr(path, "/libomp") || strstr(path, "/libiomp");
    return matches && search->to_skip-- == 0 && snprintf(search->path, PATH_MAX, "%s", path) > 0;
}

static bool library_has_pinned(const char *path, ht_openmp_places *places)
{
    /* By name, since a reference to dlopen makes every static link print a warning. */
    void *(*open_library)(const char *path, int flags) = NULL;
    *(void **)&open_library = dlsym(RTLD_DEFAULT, "dlopen");
    void *library = open_library ? open_library(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library)
        return false;
    runtime openmp;
    *(void **)&openmp.get_num_procs = dlsym(library, "omp_get_num_procs");
    *(void **)&openmp.in_parallel = dlsym(library, "omp_in_parallel");
    *(void **)&openmp.get_place_num_procs = dlsym(library, "omp_get_place_num_procs");
    *(void **)&openmp.get_place_proc_ids = dlsym(library, "omp_get_place_proc_ids");
    bool pinned = has_pinned(&openmp, places);
    dlclose(library);
    return pinned;
}

bool ht_find_openmp_places(ht_openmp_places *places)
{
    /* A question starts a runtime up, so none is asked without cause. */
    if (!getenv("OMP_PROC_BIND") && !getenv("OMP_PLACES") && !getenv("GOMP_CPU_AFFINITY") &&
        !getenv("KMP_AFFINITY"))
        return false;
    const runtime linked = {omp_get_num_procs, omp_in_parallel, omp_get_place_num_procs,
                            omp_get_place_proc_ids};
    if (has_pinned(&linked, places))
        return true;
    /* One search for each, since opening a library in the middle of one can deadlock. */
    for (int index = 0;; index++) {
        library_search search = {.to_skip = index};
        if (!dl_iterate_phdr(match_runtime, &search))
            return false;
        if (library_has_pinned(search.path, places))
            return true;
    }
}
#endif
