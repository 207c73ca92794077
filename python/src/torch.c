/* PyTorch tensors. The module neither links to torch nor imports it: it finds what it needs in
 * the loaded package when the first tensor comes. */
#include "binding.h"

#include <dlfcn.h>
#include <sys/mman.h>

/* What is used of DLPack 1's C exchange API, the cheapest public way to a tensor's memory. */
enum {
    DL_CPU = 1
};

typedef struct dl_tensor {
    char *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_exchange {
    uint32_t major, minor;
    void *previous, *allocate, *export_owned, *import_owned;
    int (*view)(void *object, dl_tensor *tensor);
} dl_exchange;

static const struct {
    uint8_t code, bits;
} dl_types[DTYPE_COUNT] = {{2, 32}, {2, 16}, {4, 16}, {10, 8}, {12, 8}, {11, 8},
                           {13, 8}, {14, 8}, {6, 8},  {0, 32}, {0, 64}};

static struct {
    PyObject *module, *tensor, *dtypes[DTYPE_COUNT];
    const dl_exchange *exchange; /* set last */
    bool (*grad_enabled)(void);
    PyObject *parameter, *plain_dispatch, *is_neg, *empty_strided, *increment_version, *forward_ad;
    PyObject *requires_grad, *dual_level; /* names */
} torch;

/* A new reference to the attribute of torch at a dotted path. */
static PyObject *find(const char *path)
{
    PyObject *module = PyErr_Occurred() ? NULL : PyImport_ImportModule("operator");
    PyObject *getter = module ? PyObject_CallMethod(module, "attrgetter", "s", path) : NULL;
    PyObject *found = getter ? PyObject_CallFunctionObjArgs(getter, torch.module, NULL) : NULL;
    Py_XDECREF(getter);
    Py_XDECREF(module);
    return found;
}

static bool is_imported(void)
{
    if (torch.tensor)
        return true;
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    PyObject *tensor = module ? PyObject_GetAttrString(module, "Tensor") : NULL;
    if (!tensor || !PyType_Check(tensor)) {
        PyErr_Clear();
        Py_XDECREF(tensor);
        return false;
    }
    torch.module = Py_NewRef(module);
    torch.tensor = tensor;
    for (size_t i = 0; i < DTYPE_COUNT; i++) {
        torch.dtypes[i] = PyObject_GetAttrString(module, ht_dtype_name(all_dtypes[i]));
        PyErr_Clear(); /* load() reports a torch that is too old */
    }
    return true;
}

static bool load_symbols(PyObject *sample)
{
    PyObject *file = find("_C.__file__");
    PyObject *path = file ? PyUnicode_EncodeFSDefault(file) : NULL;
    void *library = path ? dlopen(PyBytes_AsString(path), RTLD_LAZY | RTLD_NOLOAD) : NULL;
    Py_XDECREF(path);
    Py_XDECREF(file);
    if (library)
        *(void **)&torch.grad_enabled = dlsym(library, "aoti_torch_grad_mode_is_enabled");
    if (!torch.grad_enabled || !torch_threads_load(library))
        return false;
    torch_handles_load(library, sample);
    return true;
}

static bool load(py_call *call, PyObject *sample)
{
    torch.requires_grad = PyUnicode_InternFromString("requires_grad");
    torch.dual_level = PyUnicode_InternFromString("_current_level");
    torch.parameter = find("nn.Parameter");
    torch.plain_dispatch = find("Tensor.__torch_dispatch__");
    torch.is_neg = find("Tensor.is_neg");
    torch.forward_ad = find("autograd.forward_ad");
    torch.increment_version = find("autograd.graph.increment_version");
    PyObject *capsule = find("Tensor.__dlpack_c_exchange_api__");
    const dl_exchange *exchange =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    if (exchange && exchange->major == 1 && load_symbols(sample)) {
        torch.exchange = exchange;
        return true;
    }
    PyErr_Clear();
    PyObject *version = hold(call, find("__version__"));
    return version &&
           refuse(call, PyExc_TypeError,
                  "torch %S lacks the C interface that halftile uses, which came in 2.10", version);
}

bool torch_is_plain(PyObject *object)
{
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == torch.tensor || type == torch.parameter;
}

bool torch_is_tensor(PyObject *object)
{
    return is_imported() && PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor);
}

ht_dtype torch_dtype(PyObject *object)
{
    if (numpy_is_dtype(object) || !is_imported())
        return HT_NO_TYPE;
    for (size_t i = 0; i < DTYPE_COUNT; i++)
        if (torch.dtypes[i] == object)
            return all_dtypes[i];
    return HT_NO_TYPE;
}

static bool join_call(py_call *call, PyObject *first)
{
    if (!torch.exchange && !load(call, first))
        return false;
    PyObject *level = PyDict_GetItemWithError(PyModule_GetDict(torch.forward_ad), torch.dual_level);
    call->tracks_tangents = !level || PyLong_AsLong(level) >= 0;
    call->tracks_gradients = torch.grad_enabled();
    call->uses_torch = true;
    return true;
}

/* Consumes the answer to a question about a tensor, and refuses the tensor if that is True. */
static bool check_not(py_call *call, PyObject *answer, const char *name, const char *complaint)
{
    bool yes = answer == Py_True;
    Py_XDECREF(answer);
    return answer && (!yes || refuse(call, PyExc_ValueError, "%s %s", name, complaint));
}

static PyObject *has_tangent(py_call *call, PyObject *object)
{
    PyObject *dual = hold(call, PyObject_CallMethod(torch.forward_ad, "unpack_dual", "O", object));
    PyObject *tangent = dual ? hold(call, PyObject_GetAttrString(dual, "tangent")) : NULL;
    return tangent ? PyBool_FromLong(tangent != Py_None) : NULL;
}

static bool check_no_derivative(py_call *call, PyObject *object, const char *name)
{
    if (call->only_describes)
        return true;
    if (call->tracks_gradients &&
        !check_not(call, PyObject_GetAttr(object, torch.requires_grad), name,
                   "requires a gradient, which this call does not compute; use torch.no_grad(), "
                   "detach() or halftile.torch"))
        return false;
    return !call->tracks_tangents ||
           check_not(call, has_tangent(call, object), name,
                     "has a forward gradient, which this call does not compute; use detach()");
}

/* A subclass with a dispatcher of its own, such as a fake or distributed tensor, means something
 * other than its memory. */
static bool check_class(py_call *call, PyObject *object, const char *name)
{
    if (torch_is_plain(object))
        return true;
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject *dispatch = hold(call, PyObject_GetAttrString(type, "__torch_dispatch__"));
    return dispatch && (dispatch == torch.plain_dispatch ||
                        refuse_type(call, object, name, "a tensor that holds its own values"));
}

static bool refuse_memory(py_call *call, PyObject *object, const char *name)
{
    PyErr_Clear();
    PyObject *device = hold(call, PyObject_GetAttrString(object, "device"));
    PyObject *kind = device ? hold(call, PyObject_GetAttrString(device, "type")) : NULL;
    if (!kind)
        return false;
    if (!is_word(kind, "cpu"))
        return refuse(call, PyExc_ValueError, "%s is on device %S, but must be on the CPU", name,
                      device);
    return refuse(call, PyExc_TypeError,
                  "%s is not a strided tensor in memory: it is sparse, nested, quantized, freed or "
                  "inside a torch.func transform",
                  name);
}

/* The address of a tensor without storage is its offset, so only low addresses need the question.
 */
static bool has_storage(py_call *call, PyObject *object, const dl_tensor *view)
{
    uint64_t address = (uintptr_t)view->data + view->byte_offset;
    if (address >> 40)
        return true;
    PyObject *offset = hold(call, PyObject_CallMethod(object, "storage_offset", NULL));
    return offset && PyLong_AsUnsignedLongLong(offset) * (view->bits / 8) != address;
}

static void describe(const dl_tensor *view, ht_tensor *tensor)
{
    tensor->data = view->data ? view->data + view->byte_offset : NULL;
    tensor->rank = view->rank;
    for (int axis = 0; axis < view->rank; axis++) {
        tensor->shape[axis] = view->shape[axis];
        tensor->strides[axis] = view->strides[axis];
    }
    for (size_t i = 0; i < DTYPE_COUNT && !tensor->dtype; i++)
        if (dl_types[i].code == view->code && dl_types[i].bits == view->bits)
            tensor->dtype = all_dtypes[i];
}

static bool view_through_dlpack(py_call *call, PyObject *object, const char *name,
                                ht_tensor *tensor)
{
    if (!check_class(call, object, name))
        return false;
    dl_tensor view;
    if (torch.exchange->view(object, &view) != 0 || view.device_type != DL_CPU)
        return refuse_memory(call, object, name);
    if (view.rank > HT_MAX_RANK)
        return refuse_rank(call, name, view.rank);
    describe(&view, tensor);
    if (!is_empty(tensor) && !has_storage(call, object, &view))
        return refuse_memory(call, object, name);
    return check_not(call, PyObject_CallFunctionObjArgs(torch.is_neg, object, NULL), name,
                     "is lazily negated, so its memory has the wrong sign; use resolve_neg()");
}

bool torch_view(py_call *call, PyObject *object, const char *name, tensor_use use,
                ht_tensor *tensor)
{
    if (!call->uses_torch && !join_call(call, object))
        return false;
    if (use == WRITE)
        call->written[call->written_count++] = object;
    bool is_ordinary = torch_is_plain(object) && torch_handles_view(object, tensor);
    return (is_ordinary || view_through_dlpack(call, object, name, tensor)) &&
           check_no_derivative(call, object, name);
}

PyObject *bind_are_plain_floats(py_call *call, PyObject *const *args)
{
    ht_dtype common = HT_NO_TYPE;
    call->only_describes = true;
    for (Py_ssize_t i = 0, count = PyTuple_Size(args[0]); i < count; i++) {
        PyObject *object = PyTuple_GetItem(args[0], i);
        if (object == Py_None)
            continue;
        if (!call->uses_torch && torch_is_tensor(object) && !join_call(call, object))
            return NULL;
        ht_tensor tensor;
        if (!torch_is_plain(object) || !view_any(call, object, "", READ, &tensor) ||
            !tensor.dtype || (common && tensor.dtype != common)) {
            PyErr_Clear();
            return Py_NewRef(Py_False);
        }
        common = tensor.dtype;
    }
    return PyBool_FromLong(common == HT_F32 || common == HT_F16 || common == HT_BF16);
}

/* As NumPy does for its arrays: one page fault then serves 2 MiB of a large result, not 4 KiB. */
static void ask_for_huge_pages(char *data, size_t bytes)
{
#ifdef MADV_HUGEPAGE
    const size_t huge_page = 2 << 20;
    size_t skipped = -(uintptr_t)data % huge_page;
    if (bytes >= 2 * huge_page)
        madvise(data + skipped, (bytes - skipped) / huge_page * huge_page, MADV_HUGEPAGE);
#else
    (void)data, (void)bytes;
#endif
}

static PyObject *empty_through_python(ht_tensor *tensor)
{
    /* What torch.compile's code allocates with. It takes a quarter of torch.empty's time, and
     * unlike a tensor from DLPack its result can be resized. */
    if (!torch.empty_strided)
        torch.empty_strided = find("_C._dynamo.guards._empty_strided_cpu");
    PyObject *dtype = torch.dtypes[dtype_index(tensor->dtype)];
    PyObject *shape = torch.empty_strided ? integer_tuple(tensor->shape, tensor->rank) : NULL;
    PyObject *strides = shape ? integer_tuple(tensor->strides, tensor->rank) : NULL;
    PyObject *made =
        strides ? PyObject_CallFunctionObjArgs(torch.empty_strided, shape, strides, dtype, NULL)
                : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    dl_tensor view;
    if (!made || torch.exchange->view(made, &view) != 0) {
        Py_XDECREF(made);
        PyErr_Clear();
        return NULL;
    }
    tensor->data = view.data; /* a new tensor has no offset */
    return made;
}

PyObject *torch_empty(py_call *call, ht_tensor *tensor, size_t bytes)
{
    PyObject *made = torch_handles_empty(tensor);
    if (!made)
        made = empty_through_python(tensor);
    if (made)
        ask_for_huge_pages(tensor->data, bytes);
    else
        refuse(call, PyExc_MemoryError, "no memory for a result of %zu bytes", bytes);
    return made;
}

bool torch_mark_written(py_call *call)
{
    for (int i = 0; i < call->written_count; i++) {
        PyObject *tensor = call->written[i];
        if (!torch_handles_mark_written(tensor) &&
            !hold(call, PyObject_CallFunctionObjArgs(torch.increment_version, tensor, NULL)))
            return false;
    }
    return true;
}
