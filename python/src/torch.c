/* PyTorch tensors. The module neither links to torch nor imports it: it finds what it needs in
 * the loaded package when the first tensor comes. */
#include "binding.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

static struct {
    _Atomic(PyObject *) tensor, parameter; /* the classes; `tensor` publishes the next line */
    PyObject *module, *dtypes[DTYPE_COUNT];
    atomic_bool loaded; /* publishes the rest, here and in the other files for torch */
    bool (*grad_enabled)(void);
    PyObject *increment_version, *forward_ad;
    PyObject *dual_level;    /* a name */
    PyObject *requires_grad; /* a descriptor, which is quicker to ask than the tensor */
    descrgetfunc get;
} torch;

PyObject *torch_find(const char *path)
{
    PyObject *module = PyErr_Occurred() ? NULL : PyImport_ImportModule("operator");
    PyObject *getter = module ? PyObject_CallMethod(module, "attrgetter", "s", path) : NULL;
    PyObject *found = getter ? PyObject_CallFunctionObjArgs(getter, torch.module, NULL) : NULL;
    Py_XDECREF(getter);
    Py_XDECREF(module);
    return found;
}

/* Runs `find` for one thread at a time. Either lock is let go while its holder waits, so `find` may
 * run twice, and must then find the same. */
static void exclusively(PyObject *module, void (*find)(PyObject *module))
{
#ifdef Py_GIL_DISABLED
    Py_BEGIN_CRITICAL_SECTION(module);
    find(module);
    Py_END_CRITICAL_SECTION();
#else
    find(module);
#endif
}

static void find_types(PyObject *module)
{
    PyObject *tensor = torch.tensor ? NULL : PyObject_GetAttrString(module, "Tensor");
    if (!tensor || !PyType_Check(tensor)) {
        Py_XDECREF(tensor);
        return;
    }
    torch.module = Py_NewRef(module);
    for (size_t i = 0; i < DTYPE_COUNT; i++) {
        torch.dtypes[i] = PyObject_GetAttrString(module, ht_dtype_name(all_dtypes[i]));
        PyErr_Clear(); /* load() reports a torch that is too old */
    }
    torch.tensor = tensor;
}

static bool is_imported(void)
{
    if (torch.tensor)
        return true;
    PyObject *name = PyUnicode_FromString("torch");
    PyObject *module = name ? PyImport_GetModule(name) : NULL; /* waits for an import to end */
    if (module)
        exclusively(module, find_types);
    Py_XDECREF(module);
    Py_XDECREF(name);
    PyErr_Clear();
    return torch.tensor;
}

static bool load_symbols(void)
{
    PyObject *file = torch_find("_C.__file__");
    PyObject *path = file ? PyUnicode_EncodeFSDefault(file) : NULL;
    void *library = path ? dlopen(PyBytes_AsString(path), RTLD_LAZY | RTLD_NOLOAD) : NULL;
    Py_XDECREF(path);
    Py_XDECREF(file);
    if (library)
        *(void **)&torch.grad_enabled = dlsym(library, "aoti_torch_grad_mode_is_enabled");
    if (!torch.grad_enabled || !torch_threads_load(library))
        return false;
    torch_handles_load(library);
    return true;
}

static void find_functions(PyObject *Py_UNUSED(module))
{
    if (torch.loaded)
        return;
    torch.requires_grad = torch_find("Tensor.requires_grad");
    if (torch.requires_grad)
        *(void **)&torch.get = PyType_GetSlot(Py_TYPE(torch.requires_grad), Py_tp_descr_get);
    torch.dual_level = PyUnicode_InternFromString("_current_level");
    torch.parameter = torch_find("nn.Parameter");
    torch.forward_ad = torch_find("autograd.forward_ad");
    /* What autograd.graph.increment_version calls, in a quarter of its time. */
    torch.increment_version = torch_find("_C._increment_version");
    torch.loaded = torch.get && torch.increment_version && torch_dlpack_load() && load_symbols();
}

static bool load(py_call *call)
{
    exclusively(torch.module, find_functions);
    if (torch.loaded)
        return true;
    PyErr_Clear();
    PyObject *version = hold(call, torch_find("__version__"));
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

static bool join_call(py_call *call)
{
    if (!torch.loaded && !load(call))
        return false;
    PyObject *level = PyObject_GetItem(PyModule_GetDict(torch.forward_ad), torch.dual_level);
    if (!level)
        PyErr_Clear();
    call->tracks_tangents = !level || PyLong_AsLong(level) >= 0;
    Py_XDECREF(level);
    call->tracks_gradients = torch.grad_enabled();
    call->uses_torch = true;
    return true;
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
        !check_false(call, torch.get(torch.requires_grad, object, NULL), name,
                     "requires a gradient, which this call does not compute; use torch.no_grad(), "
                     "detach() or halftile.torch"))
        return false;
    return !call->tracks_tangents ||
           check_false(call, has_tangent(call, object), name,
                       "has a forward gradient, which this call does not compute; use detach()");
}

bool torch_view(py_call *call, PyObject *object, const char *name, tensor_use use,
                ht_tensor *tensor)
{
    if (!call->uses_torch && !join_call(call))
        return false;
    if (use == WRITE)
        call->written[call->written_count++] = object;
    bool is_ordinary = torch_is_plain(object) && torch_handles_view(object, tensor);
    return (is_ordinary || torch_dlpack_view(call, object, name, tensor)) &&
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
        if (!call->uses_torch && torch_is_tensor(object) && !join_call(call))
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

/* Gives the system the pages of a dense tensor that it can read again from a file; no value is
 * lost. It also gives back the heaps' free room: weights that were loaded on other threads lay in
 * other heaps, where packs would not reuse it. */
PyObject *bind_page_out(py_call *call, PyObject *const *args)
{
    ht_tensor tensor;
    call->only_describes = true;
    if (!view_any(call, args[0], "tensor", READ, &tensor))
        return NULL;
#ifdef __GLIBC__
    malloc_trim(0);
#endif
#ifdef MADV_PAGEOUT
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)tensor.data % page;
    size_t bytes = tensor.dtype ? call->elements * ht_dtype_size(tensor.dtype) : 0;
    if (bytes > skipped)
        madvise((char *)tensor.data + skipped, (bytes - skipped) / page * page, MADV_PAGEOUT);
#endif
    return Py_NewRef(Py_None);
}

PyObject *torch_empty(py_call *call, ht_tensor *tensor, size_t bytes)
{
    PyObject *made = torch_handles_empty(tensor);
    if (!made)
        made = torch_dlpack_empty(tensor, torch.dtypes[dtype_index(tensor->dtype)]);
    if (made)
        ask_for_huge_pages(tensor->data, bytes);
    else
        refuse(call, PyExc_MemoryError, "no memory for a result of %zu bytes", bytes);
    return made;
}

bool torch_mark_written(py_call *call)
{
    PyObject *tensors = hold(call, PyTuple_New(call->written_count));
    for (int i = 0; tensors && i < call->written_count; i++)
        PyTuple_SetItem(tensors, i, Py_NewRef(call->written[i]));
    return tensors &&
           hold(call, PyObject_CallFunctionObjArgs(torch.increment_version, tensors, NULL));
}
