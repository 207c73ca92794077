/* What the bindings share. A binding reads its arguments, makes its results, and calls the library
 * between begin() and finish(). A function here that gives false or NULL has raised an exception.
 *
 * Python may have no GIL. So a static is atomic or is set once, before it is published, and no
 * reference is borrowed from a list or a dict that other threads can reach. */
#ifndef HALFTILE_BINDING_H
#define HALFTILE_BINDING_H

#include <Python.h>

#include <string.h>

#include <halftile/halftile.h>

#include "dlpack.h"

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define DTYPE_COUNT 13
#define HELD_INLINE 8
#define MAX_WRITTEN 4

typedef enum tensor_kind {
    NO_KIND,
    NUMPY_KIND,
    TORCH_KIND,
    DLPACK_KIND /* of any other library; its results are arrays */
} tensor_kind;
typedef enum tensor_use {
    READ,
    WRITE
} tensor_use;

/* One call from Python. It owns every reference that is made on the way, so that a binding has
 * nothing to release. */
typedef struct py_call {
    const char *name;
    tensor_kind kind;    /* of the first tensor, and so of new results */
    bool only_describes; /* reads no values, so tensors may need gradients */
    bool is_light;       /* takes a few instructions for a vector of elements */
    bool uses_torch;
    bool tracks_gradients, tracks_tangents; /* torch's modes, once uses_torch is set */
    uint64_t elements;                      /* of all its tensors */
    int held_count, written_count;
    PyObject *more_held; /* a list or NULL */
    ht_context *context;
    PyThreadState *thread; /* NULL while it has the GIL */

    /* These start unset. */
    PyObject *held[HELD_INLINE];
    PyObject *written[MAX_WRITTEN]; /* torch tensors, borrowed */
    ht_stream fresh_stream;
} py_call;

/* The arguments come in the order of the Python declaration that documents them. */
typedef PyObject *binding(py_call *call, PyObject *const *args);

binding bind_set_num_threads, bind_get_num_threads, bind_isa, bind_available_isas, bind_scaled,
    bind_from_ipu, bind_to_ipu, bind_cast, bind_quantize, bind_scaled_add, bind_reduce,
    bind_layer_norm, bind_rms_norm, bind_rope, bind_attention, bind_softmax_block, bind_merge_block,
    bind_merge_attention, bind_linear, bind_grouped_linear, bind_matmul, bind_conv2d, bind_pack,
    bind_unpack, bind_are_plain_floats, bind_adamw, bind_sgd, bind_release_scratch, bind_as_native,
    bind_quantized, bind_append_kv, bind_is_unchanged, bind_page_out, bind_describe;

/* The last arguments of an operation that returns a tensor. */
enum {
    OUT,
    OUT_DTYPE,
    STOCHASTIC,
    SATURATE,
    RESULT_ARGS
};

/* function.c */

typedef struct operation {
    const char *name;
    binding *bind;
    Py_ssize_t parameters;
} operation;

typedef struct declaration {
    PyObject *module, *doc;     /* strings */
    PyObject *names, *defaults; /* of the parameters: a tuple, and a dict by name */
    Py_ssize_t positional;
} declaration;

PyObject *make_function(const operation *wanted, const declaration *declared);

/* call.c */

void open_call(py_call *call, const char *name);
void close_call(py_call *call);
/* Raises "ht_<name>: <message>" and gives false. The format is PyUnicode_FromFormat's. */
__attribute__((cold)) bool refuse(const py_call *call, PyObject *exception, const char *format,
                                  ...);
/* Raises a TypeError: "<name> must be <wanted>, not <the object's type>". */
__attribute__((cold)) bool refuse_type(const py_call *call, PyObject *object, const char *name,
                                       const char *wanted);
bool refuse_rank(const py_call *call, const char *name, int rank);
/* Consumes the answer to a question about an argument, and refuses the argument if that is True. */
bool check_false(py_call *call, PyObject *answer, const char *name, const char *complaint);
/* Raises the library's last error unless `status` is HT_OK. */
bool succeeded(ht_status status);
/* Takes over a new reference until the call ends. NULL passes through. */
PyObject *hold(py_call *call, PyObject *object);
void count_elements(py_call *call, const ht_tensor *tensor);
/* Chooses call->context, and releases the GIL unless the call is small. */
bool begin(py_call *call);
/* Takes the GIL back if it must, and gives a new reference to `result` or raises. */
PyObject *finish(py_call *call, ht_status status, PyObject *result);

/* options.c */

bool read_flag(py_call *call, PyObject *object, const char *name, bool *flag);
/* Refuses the lowest two values, which the library reads as markers. */
bool read_integer(py_call *call, PyObject *object, const char *name, int64_t *integer);
/* A real number or a one-element tensor. */
bool read_number(py_call *call, PyObject *object, const char *name, float *number);
/* A list or tuple, as a tuple that the call holds. */
PyObject *read_sequence(py_call *call, PyObject *object, const char *name);
bool is_sequence(PyObject *object);
bool read_two(py_call *call, PyObject *object, const char *name, PyObject *items[2]);
bool is_word(PyObject *object, const char *word);
bool read_math(py_call *call, PyObject *object, ht_math *math);
bool read_activation(py_call *call, PyObject *object, ht_activation *activation);
bool read_layout(py_call *call, PyObject *object, ht_layout *layout);
bool read_rounding(py_call *call, PyObject *stochastic, PyObject *saturate, ht_rounding *rounding);
/* A value type. None leaves `dtype` as it is. */
bool read_dtype(py_call *call, PyObject *object, const char *name, ht_dtype *dtype);
/* The type that a name or a dtype stands for, or HT_NO_TYPE. It raises nothing. */
ht_dtype dtype_of(PyObject *object);

/* tensors.c */

/* Every type. The files for NumPy and torch keep their own names for them in this order. */
extern const ht_dtype all_dtypes[DTYPE_COUNT];
int dtype_index(ht_dtype dtype);

bool is_tensor(PyObject *object);
/* For another library's tensor, a NumPy array on its memory, which the call holds. Anything else
 * passes through, NULL included. */
PyObject *as_native(py_call *call, PyObject *object, const char *name);
bool is_value_type(ht_dtype dtype);
bool is_scale_type(ht_dtype dtype);
bool is_empty(const ht_tensor *tensor);
bool has_one_element(const ht_tensor *tensor);
/* Sets what is read of a tensor before it is filled in: no memory, type or scales. */
void clear_tensor(ht_tensor *tensor);
/* Empty torch tensors have no address, and to the library scales without one are no scales. */
void give_an_address(ht_tensor *tensor);
/* Raises a TypeError that names the tensor's type. */
__attribute__((cold)) bool refuse_values(py_call *call, PyObject *object, const char *name);
/* An array, a torch tensor or a DLPack tensor. A type that the library lacks gives HT_NO_TYPE. */
bool view_any(py_call *call, PyObject *object, const char *name, tensor_use use, ht_tensor *tensor);
/* The same, refusing such a type. */
bool view_plain(py_call *call, PyObject *object, const char *name, tensor_use use,
                ht_tensor *tensor);
/* Any of those, or a Scaled. */
bool read_tensor(py_call *call, PyObject *object, const char *name, ht_tensor *tensor);
/* Points `tensor` at `storage`, or at NULL for None. */
bool read_optional(py_call *call, PyObject *object, const char *name, ht_tensor *storage,
                   const ht_tensor **tensor);
/* The same for integers, which may also be numbers and lists. */
bool read_integers(py_call *call, PyObject *object, const char *name, ht_tensor *storage,
                   const ht_tensor **tensor);

typedef struct tensor_list {
    size_t count;
    ht_tensor *items; /* `few`, or memory that the call holds */
    ht_tensor few[4];
} tensor_list;

/* A list or tuple of one or more tensors. */
bool read_tensors(py_call *call, PyObject *object, const char *name, tensor_list *list);

/* results.c */
/* Gives a tensor that has only a type and a shape dense memory, which the call holds. */
PyObject *make_tensor(py_call *call, ht_tensor *tensor);
/* Reads the RESULT_ARGS arguments. `out` comes with the default type and the shape, and leaves as
 * a view of the caller's tensor or of a new one, which is returned as a borrowed reference. */
PyObject *make_result(py_call *call, PyObject *const *args, ht_tensor *out, ht_rounding *rounding);
bool check_out_type(py_call *call, const ht_tensor *out, ht_dtype asked);
/* A tuple, which the call holds, of `first` and of `count` tensors from make_tensor. */
PyObject *with_tensors(py_call *call, PyObject *first, ht_tensor *tensors, int count);
/* The default type for a result from this input: its own if that is f16 or bf16, else f32. */
ht_dtype result_type(const ht_tensor *input);
/* Makes `result` a tensor without memory, with the first `rank` axes of `like`. */
void plan_like(ht_tensor *result, ht_dtype dtype, const ht_tensor *like, int rank);
/* Widens the first `axes` axes of `out` to take those of `operand`, aligned at their ends. Axes
 * that conflict are left for the library to report. */
void broadcast_axes(ht_tensor *out, int axes, const ht_tensor *operand, int operand_axes);
/* A tuple that the call holds. */
PyObject *shape_of(py_call *call, const ht_tensor *tensor);
/* A new reference. */
PyObject *integer_tuple(const int64_t *integers, int count);

/* scaled.c */

/* Finds the slots of package.scaled. */
bool scaled_load(void);
bool is_scaled(PyObject *object);
/* Views a Scaled, and its scales as a tensor of their own. */
bool view_scaled(py_call *call, PyObject *object, const char *name, tensor_use data_use,
                 tensor_use scale_use, ht_tensor *tensor, ht_tensor *scale);
/* Gives `tensor` these scales. `block` is None or a tuple over the last axes; `origin` too. */
bool attach_scales(py_call *call, ht_tensor *tensor, const ht_tensor *scale, PyObject *block,
                   PyObject *origin);
/* Gives the view of a Scaled other scales, of the same shape as its own. */
bool substitute_scales(py_call *call, PyObject *object, ht_tensor *tensor, const ht_tensor *scale);
/* None, or the argument as a tuple of two plain integers that the call holds. */
PyObject *read_block(py_call *call, PyObject *object);
/* A new Scaled, which the call holds, from parts that are known to fit. */
PyObject *make_scaled(py_call *call, PyObject *data, PyObject *scale, PyObject *block);
int64_t count_blocks(int64_t size, int64_t block, int64_t origin);
/* as_native of `scale`, or for a number a new f32 tensor. The reference is borrowed. */
PyObject *scale_tensor(py_call *call, PyObject *scale);

/* quantized.c */

bool is_quantized(PyObject *object);
/* Views a Quantized, which the library then checks. `outline` gets the weights' shape. */
bool read_quantized(py_call *call, PyObject *object, const char *name, ht_quantized *w,
                    ht_tensor *outline);
/* The library takes no single row, so that and its `values` get another axis. */
void make_row_a_matrix(ht_quantized *w, ht_tensor *values);

/* A format that `quantize` gives as a Quantized. */
typedef struct weight_format {
    const char *name;
    ht_dtype code_type;
    int codes_per_byte, group; /* the group is 0 for the caller to choose */
    ht_dtype scale_type;       /* by default */
    bool has_tensor_scale;
} weight_format;

/* NULL for a `dtype` that makes a Scaled, or nothing. */
const weight_format *find_weight_format(PyObject *dtype, bool has_zero_points);
/* These make the whole call: into a new Quantized, and under the scales of `out`. */
PyObject *quantize_weights(py_call *call, const ht_tensor *x, const weight_format *format,
                           PyObject *block, ht_dtype scale_type, bool has_zero_points);
PyObject *quantize_codes(py_call *call, const ht_tensor *x, PyObject *out, PyObject *scale);

/* numpy.c */

bool numpy_load(void);
bool numpy_is_array(PyObject *object); /* or a NumPy scalar */
bool numpy_is_dtype(PyObject *object); /* or a scalar type */
bool numpy_is_bool(PyObject *object);
/* The quick way to an ordinary array. It raises nothing, and numpy_view takes all others. */
bool numpy_view_plainly(PyObject *object, tensor_use use, ht_tensor *tensor);
bool numpy_view(py_call *call, PyObject *object, const char *name, tensor_use use,
                ht_tensor *tensor);
PyObject *numpy_empty(ht_tensor *tensor);
PyObject *numpy_integers(py_call *call, PyObject *object, const char *name);
ht_dtype numpy_dtype(PyObject *object);
/* A new array on the view's memory, which keeps `owner` alive. */
PyObject *numpy_wrap(const dl_tensor *view, PyObject *type_name, bool writable, PyObject *owner);

/* dlpack.c */

bool dlpack_is_tensor(PyObject *object);
/* A NumPy array on the same memory, which the call holds. */
PyObject *dlpack_array(py_call *call, PyObject *object, const char *name, tensor_use use);
/* HT_NO_TYPE for one that the library lacks. */
ht_dtype dlpack_dtype(const dl_tensor *view);

/* torch.c */

/* A new reference to the attribute of torch at a dotted path. */
PyObject *torch_find(const char *path);
bool torch_is_plain(PyObject *object); /* quick, but misses subclasses and the first tensor */
bool torch_is_tensor(PyObject *object);
bool torch_view(py_call *call, PyObject *object, const char *name, tensor_use use,
                ht_tensor *tensor);
PyObject *torch_empty(py_call *call, ht_tensor *tensor, size_t bytes);
ht_dtype torch_dtype(PyObject *object);
bool torch_mark_written(py_call *call);

/* described.c */

/* False for any object that bind_describe did not make. It raises nothing. */
bool view_described(py_call *call, PyObject *object, ht_tensor *tensor);

/* torch_dlpack.c */

bool torch_dlpack_load(void);
bool torch_dlpack_view(py_call *call, PyObject *object, const char *name, ht_tensor *tensor);
/* NULL, with nothing raised, if there is no memory. */
PyObject *torch_dlpack_empty(ht_tensor *tensor, PyObject *dtype);

/* torch_handles.c */

void torch_handles_load(void *library);
bool torch_handles_view(PyObject *object, ht_tensor *tensor);
PyObject *torch_handles_empty(ht_tensor *tensor);

/* torch_threads.c */

bool torch_threads_watch_forks(void);
bool torch_threads_load(void *library);
/* With all of torch's threads; after torch_threads_limit, with no more than halftile's count. */
ht_context *torch_threads_context(void);
void torch_threads_limit(void);
void torch_threads_release_scratch(void);

/* module.c */

/* The package's classes, and interned names of attributes. */
extern struct package {
    PyTypeObject *scaled, *quantized, *stream, *packed, *report;
    PyObject *state, *handle, *dlpack;
} package;

#endif
