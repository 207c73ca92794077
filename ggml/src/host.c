/* What the back end must know of the program that loads it. ggml's functions are that program's,
 * and its constants those of the source that the back end was built with. */
#include "backend.h"

#include <omp.h>
#include <stdio.h>
#include <string.h>

enum {
    OBJECT_BYTES = 32 /* that ggml puts before each tensor */
};

static bool has_faster_integers;
static int processors;

/* Either may have a suffix, such as "-dirty". */
static bool is_same_name(const char *theirs, const char *ours)
{
    size_t length = strlen(ours);
    return strncmp(theirs, ours, length) == 0 && (!theirs[length] || theirs[length] == '-');
}

/* Numbers and layouts change within a version, and source that is not in git has no commit. */
static bool has_same_numbers(void)
{
#define IS_OPERATOR(name) (strcmp(ggml_op_name(GGML_OP_##name), #name) == 0)
    return IS_OPERATOR(MUL_MAT) && IS_OPERATOR(MUL_MAT_ID) && IS_OPERATOR(RESHAPE) &&
           IS_OPERATOR(VIEW) && IS_OPERATOR(PERMUTE) && IS_OPERATOR(TRANSPOSE) &&
           IS_OPERATOR(FLASH_ATTN_EXT) && ggml_tensor_overhead() - sizeof(node) == OBJECT_BYTES;
}

static bool has_amx_buffers(ggml_backend_dev_t cpu)
{
    ggml_backend_dev_get_extra_bufts_t list = __extension__(ggml_backend_dev_get_extra_bufts_t)
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu),
                                          "ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t *type = list ? list(cpu) : NULL; type && *type; type++)
        if (strcmp(ggml_backend_buft_name(*type), "AMX") == 0)
            return true;
    return false;
}

bool suits_host(void)
{
    if (!is_same_name(ggml_version(), BUILT_VERSION) ||
        !is_same_name(ggml_commit(), BUILT_COMMIT) || !has_same_numbers()) {
        fprintf(stderr,
                NAME ": not loaded: it was built for ggml %s (commit %s), and this program has "
                     "another, %s (commit %s). Build it with this program's source: "
                     "make llama LLAMA_DIR=..., or make whisper WHISPER_DIR=...\n",
                BUILT_VERSION, BUILT_COMMIT, ggml_version(), ggml_commit());
        return false;
    }
    /* A bad environment variable gives no name, and the second call then says which it is. */
    if (!ht_isa(NULL) && ht_set_num_threads(NULL, 1) != HT_OK) {
        fprintf(stderr, NAME ": not loaded: %s\n", ht_last_error());
        return false;
    }
    processors = omp_get_num_procs();
    has_faster_integers = strncmp(ht_isa(NULL), "avx", 3) == 0;
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        enum ggml_backend_dev_type type = ggml_backend_dev_type(device);
        if (type == GGML_BACKEND_DEVICE_TYPE_CPU) {
            has_faster_integers &= !has_amx_buffers(device);
        } else if (type != GGML_BACKEND_DEVICE_TYPE_ACCEL) {
            fprintf(stderr, NAME ": not loaded: it would keep work from %s, a GPU\n",
                    ggml_backend_dev_name(device));
            return false;
        }
    }
    learn_precision(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    return true;
}

int processor_count(void)
{
    return processors;
}

bool leads_in_integers(void)
{
    return has_faster_integers;
}
