/* The quick way to an ordinary torch tensor: torch's stable C calls, which run no Python and which
 * no function mode sees. A function here that gives false or NULL has raised nothing: torch.c then
 * takes the general way, as it always does before torch 2.16. */
#include "binding.h"

#include <dlfcn.h>
#include <stdio.h>

/* Those that give a status give 0 for success. */
static struct {
    int32_t (*from_object)(PyObject *object, void **handle);
    int32_t (*to_object)(void *handle, PyObject *type, PyObject **object);
    int32_t (*release)(void *handle);
    int32_t (*empty)(int64_t rank, const int64_t *shape, const int64_t *strides, int32_t dtype,
                     int32_t device, int32_t device_index, void **handle);
    int32_t (*cpu)(void);
    int32_t (*device)(void *handle, int32_t *device);
    int32_t (*dtype)(void *handle, int32_t *dtype);
    int32_t (*rank)(void *handle, int64_t *rank);
    int32_t (*shape)(void *handle, int64_t **shape);
    int32_t (*strides)(void *handle, int64_t **strides);
    int32_t (*storage_bytes)(void *handle, int64_t *bytes);
    int32_t (*data)(void *handle, void **data);
    int32_t (*is_neg)(void *handle, bool *answer);
} torch;

static const struct {
    void *function;
    const char *name;
} symbols[] = {
    {&torch.from_object, "torch_tensor_from_pyobject"},
    {&torch.to_object, "torch_tensor_to_pyobject"},
    {&torch.release, "aoti_torch_delete_tensor_object"},
    {&torch.empty, "aoti_torch_empty_strided"},
    {&torch.cpu, "aoti_torch_device_type_cpu"},
    {&torch.device, "aoti_torch_get_device_type"},
    {&torch.dtype, "aoti_torch_get_dtype"},
    {&torch.rank, "aoti_torch_get_dim"},
    {&torch.shape, "aoti_torch_get_sizes"},
    {&torch.strides, "aoti_torch_get_strides"},
    {&torch.storage_bytes, "aoti_torch_get_storage_size"},
    {&torch.data, "torch_get_mutable_data_ptr"},
    {&torch.is_neg, "torch_is_neg"},
};

static bool usable;
static int32_t cpu, dtypes[DTYPE_COUNT]; /* torch's numbers */

static bool load_symbols(void *library)
{
    for (size_t i = 0; i < LENGTH(symbols); i++)
        if (!(*(void **)symbols[i].function = dlsym(library, symbols[i].name)))
            return false;
    for (int i = 0; i < DTYPE_COUNT; i++) {
        char name[64];
        snprintf(name, sizeof name, "aoti_torch_dtype_%s", ht_dtype_name(all_dtypes[i]));
        int32_t (*number)(void) = NULL;
        if (!(*(void **)&number = dlsym(library, name)))
            return false;
        dtypes[i] = number();
    }
    cpu = torch.cpu();
    return true;
}

void torch_handles_load(void *library)
{
    usable = load_symbols(library);
}

static ht_dtype dtype_numbered(int32_t number)
{
    for (int i = 0; i < DTYPE_COUNT; i++)
        if (dtypes[i] == number)
            return all_dtypes[i];
    return HT_NO_TYPE;
}

static bool holds_its_values(void *handle)
{
    int32_t device = 0;
    int64_t bytes = 0;
    bool negated = false;
    return torch.device(handle, &device) == 0 && device == cpu &&
           torch.storage_bytes(handle, &bytes) == 0 && bytes > 0 &&
           torch.is_neg(handle, &negated) == 0 && !negated;
}

static bool describe(void *handle, ht_tensor *tensor)
{
    void *data = NULL;
    int32_t dtype = 0;
    int64_t rank = 0, *shape = NULL, *strides = NULL;
    if (!holds_its_values(handle) || torch.dtype(handle, &dtype) != 0 ||
        torch.rank(handle, &rank) != 0 || rank > HT_MAX_RANK || torch.shape(handle, &shape) != 0 ||
        torch.strides(handle, &strides) != 0 || torch.data(handle, &data) != 0 || !data)
        return false;
    tensor->data = data;
    tensor->dtype = dtype_numbered(dtype);
    tensor->rank = (int)rank;
    for (int axis = 0; axis < rank; axis++) {
        tensor->shape[axis] = shape[axis];
        tensor->strides[axis] = strides[axis];
    }
    return true;
}

bool torch_handles_view(PyObject *object, ht_tensor *tensor)
{
    void *handle = NULL;
    if (!usable || torch.from_object(object, &handle) != 0)
        return false;
    bool described = describe(handle, tensor);
    torch.release(handle);
    return described;
}

PyObject *torch_handles_empty(ht_tensor *tensor)
{
    void *handle = NULL;
    if (!usable || torch.empty(tensor->rank, tensor->shape, tensor->strides,
                               dtypes[dtype_index(tensor->dtype)], cpu, -1, &handle) != 0)
        return NULL;
    PyObject *made = NULL;
    if (torch.data(handle, &tensor->data) != 0 || torch.to_object(handle, NULL, &made) != 0)
        PyErr_Clear();
    torch.release(handle);
    return made;
}
