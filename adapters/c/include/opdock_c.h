/* opdock_c.h: load opdock plugins and call their ops, from C, C++ or Go. Link with libopdock_c.so.
 *
 * Errors     A function that can fail returns a status, and opdock_last_error gives its message. After a failure, a
 *            handle that it was to make is NULL. A NULL where none is allowed is an error. Nothing unwinds into C.
 * Ownership  A handle is yours, and has one function that frees it, which also takes NULL. Handles may be freed in any
 *            order: each keeps alive what it needs. What you pass in is borrowed until the function returns.
 * Threads    Any number of threads may use one handle at once, but none while it is being freed.
 * Text       It ends in a NUL, and is UTF-8, but for paths.
 * Versions   A later minor version only adds functions, statuses, flags, and fields at the ends of structs. Zero an
 *            options struct, and set its struct_size to its sizeof: zero is the default of every other field.
 */
#ifndef OPDOCK_C_H
#define OPDOCK_C_H

#include <stddef.h>
#include <stdint.h>

/* Tensors are DLPack's. Include your own dlpack.h first, unless it is <dlpack/dlpack.h>. With none, these serve. */
#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

#ifndef DLPACK_DLPACK_H_
enum { kDLCPU = 1, kDLCUDA = 2 };
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6 };
enum { kDLFloat8_e4m3fn = 10, kDLFloat8_e5m2 = 12, kDLFloat8_e8m0fnu = 14, kDLFloat4_e2m1fn = 17 };

typedef struct {
    int32_t device_type, device_id;
} DLDevice;

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} DLDataType;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for row-major */
    uint64_t byte_offset;
} DLTensor;

typedef struct DLManagedTensorVersioned {
    struct {
        uint32_t major, minor;
    } version;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif
struct DLManagedTensorVersioned;

/* ---- The library ---- */

#define OPDOCK_C_VERSION_MAJOR 1
#define OPDOCK_C_VERSION_MINOR 0

/* The library's major version times 1000, plus its minor version. */
uint32_t opdock_c_version(void);

/* The most threads that compute in one call on the CPU. By default, and with 0, one for each core. */
void opdock_set_num_threads(size_t count);

/* ---- Errors ---- */

/* Anything but 0 is a failure, also a number that is not listed here. */
typedef int32_t opdock_status_t;

enum {
    OPDOCK_STATUS_OK = 0,
    OPDOCK_STATUS_INTERNAL = 1,       /* a bug in opdock itself */
    OPDOCK_STATUS_IO = 2,             /* the operating system refused something, such as reading a file */
    OPDOCK_STATUS_INVALID_PLUGIN = 3, /* the file is no plugin, or its manifest is wrong */
    OPDOCK_STATUS_INCOMPATIBLE = 4,   /* a plugin or a struct is of a version that this library cannot use */
    OPDOCK_STATUS_CONFLICT = 5,       /* another plugin has that name, or a bare name fits several ops */
    OPDOCK_STATUS_NOT_FOUND = 6,      /* no plugin, op or version has that name */
    OPDOCK_STATUS_WRONG_TYPE = 7,     /* a tensor or param is missing, unknown, or of the wrong type */
    OPDOCK_STATUS_WRONG_VALUE = 8,    /* a wrong value, shape or device, or a NULL */
    OPDOCK_STATUS_NO_KERNEL = 9,      /* the op has no kernel for these devices and dtypes */
    OPDOCK_STATUS_TRIMMED = 10,       /* the code was left out of this build of the plugin */
    OPDOCK_STATUS_FAILED = 11,        /* a kernel or hook reported a failure */
    OPDOCK_STATUS_PANICKED = 12,      /* the plugin panicked; it can still be called */
    OPDOCK_STATUS_CRASHED = 13,       /* an isolated plugin's worker ended; the next call starts another */
    OPDOCK_STATUS_TIMED_OUT = 14,
    OPDOCK_STATUS_CONTRACT = 15, /* the plugin broke its contract */
    OPDOCK_STATUS_OUT_OF_MEMORY = 16,
    OPDOCK_STATUS_LIMIT = 17,       /* a stated limit was passed */
    OPDOCK_STATUS_UNSUPPORTED = 18, /* this host cannot do that here */
    OPDOCK_STATUS_NO_DRIVER = 19,   /* no usable CUDA driver is installed */
    OPDOCK_STATUS_OLD_DRIVER = 20,
    OPDOCK_STATUS_NO_DEVICE = 21,
    OPDOCK_STATUS_DEVICE_FAULT = 22, /* an earlier kernel faulted; the device is unusable until the process exits */
    OPDOCK_STATUS_CAPTURE = 23,      /* not possible while the stream is being captured in a CUDA graph */
    OPDOCK_STATUS_DRIVER = 24,       /* another error of the CUDA driver */
    OPDOCK_STATUS_CANCELLED = 25
};

/* The message of this thread's last failure, or "". It is valid until this thread's next failure. */
const char *opdock_last_error(void);

/* Prints the host's log to stderr from now on. A process may call it once. The filter is a level, such as "warn", which
 * shows large copies, or "target=level" pairs. */
opdock_status_t opdock_log_to_stderr(const char *filter);

/* ---- Plugins ---- */

typedef struct opdock_host opdock_host_t;     /* a set of plugins, each with a name of its own */
typedef struct opdock_plugin opdock_plugin_t; /* one build of a plugin */

opdock_status_t opdock_host_new(opdock_host_t **host);
void opdock_host_free(opdock_host_t *host);

enum {
    OPDOCK_LOAD_ISOLATE = 1, /* run the plugin in worker processes, where a crash becomes an error; CPU only */
    OPDOCK_LOAD_IN_PLACE = 2 /* map the file itself and not a copy; it must then never be overwritten */
};

typedef struct {
    uint32_t struct_size;
    uint32_t flags;
    /* The rest needs OPDOCK_LOAD_ISOLATE. */
    const char *const *worker_command; /* a program and its arguments, then NULL; by default "opdock", "worker" */
    size_t workers;                    /* how many calls may run at once; by default 1 */
    double timeout_seconds;            /* a worker that takes longer over one step is killed; by default none is */
} opdock_load_options_t;

/* Loads a plugin, and so runs its code. options and plugin may be NULL. */
opdock_status_t opdock_load(const opdock_host_t *host, const char *path, const opdock_load_options_t *options,
                            opdock_plugin_t **plugin);

/* The same, but it takes the place of a plugin with its name, and keeps that one's options if options is NULL. Later
 * look-ups find the new code, and older handles stay on the old. After a failure nothing has changed. */
opdock_status_t opdock_reload(const opdock_host_t *host, const char *path, const opdock_load_options_t *options,
                              opdock_plugin_t **plugin);

/* Forgets a plugin. Handles to it go on working. */
opdock_status_t opdock_unload(const opdock_host_t *host, const char *name);

/* Sets *count to the number of plugins, and gives a handle to each of the first capacity of them, in order of name. */
opdock_status_t opdock_list_plugins(const opdock_host_t *host, opdock_plugin_t **plugins, size_t capacity,
                                    size_t *count);

typedef struct {
    const char *name;
    const char *version;
    const char *manifest_json; /* all that is known of its ops, as "opdock inspect --json" prints it */
    size_t op_count;
} opdock_plugin_info_t;

/* It lives as long as the handle. NULL gives NULL. */
const opdock_plugin_info_t *opdock_plugin_info(const opdock_plugin_t *plugin);
void opdock_plugin_free(opdock_plugin_t *plugin);

/* Makes this process a worker, and never returns. Call it first thing in the program that worker_command starts. */
void opdock_run_worker(void);

/* ---- Ops ---- */

typedef struct opdock_op opdock_op_t;       /* one version of an op */
typedef struct opdock_bound opdock_bound_t; /* an op with its params */

/* name is "plugin::op", or an "op" that only one plugin has. Version 0 is the newest. */
opdock_status_t opdock_find_op(const opdock_host_t *host, const char *name, uint32_t version, opdock_op_t **op);
opdock_status_t opdock_plugin_op(const opdock_plugin_t *plugin, size_t index, opdock_op_t **op);

enum {
    OPDOCK_ARGUMENT_OPTIONAL = 1,
    OPDOCK_ARGUMENT_LIST = 2,
    OPDOCK_ARGUMENT_MUTATED = 4,      /* an input that the op writes into */
    OPDOCK_ARGUMENT_ON_CPU = 8,       /* an input that is on the CPU, whatever the call's device */
    OPDOCK_ARGUMENT_INTERMEDIATE = 16 /* an output that is computed only if it is given */
};

/* This struct never grows. */
typedef struct {
    const char *name;
    uint32_t flags;
} opdock_argument_t;

typedef struct {
    const char *name;      /* such as "nn::rms_norm" */
    const char *signature; /* such as "rms_norm(x, weight?; eps=1e-5) -> y" */
    uint32_t version;
    size_t input_count;
    const opdock_argument_t *inputs;
    size_t output_count;
    const opdock_argument_t *outputs;
} opdock_op_info_t;

/* It lives as long as the handle. NULL gives NULL. */
const opdock_op_info_t *opdock_op_info(const opdock_op_t *op);
void opdock_op_free(opdock_op_t *op);

enum { OPDOCK_BIND_CPU_FALLBACK = 1 /* run on the CPU a CUDA call that has no kernel */ };

/* Checks the params, once for any number of calls. They are a JSON object, such as {"eps": 1e-6, "mode": "max"}, or
 * NULL for the defaults. */
opdock_status_t opdock_bind(const opdock_op_t *op, const char *params_json, uint32_t flags, opdock_bound_t **bound);
void opdock_bound_free(opdock_bound_t *bound);

/* ---- Deadlines and cancellation ---- */

typedef struct opdock_cancellation opdock_cancellation_t;

/* It stops the calls that are given it once it is cancelled, once its parent is, or timeout_seconds from now. parent may
 * be NULL. A timeout of 0 or less has passed already, and INFINITY is none. */
opdock_status_t opdock_cancellation_new(const opdock_cancellation_t *parent, double timeout_seconds,
                                        opdock_cancellation_t **cancellation);

/* Any thread may call it. It does not wait for the calls to stop, and NULL does nothing. */
void opdock_cancel(const opdock_cancellation_t *cancellation);
void opdock_cancellation_free(opdock_cancellation_t *cancellation);

/* ---- Calls ----
 *
 * Inputs and outputs are arrays with an entry for each argument, in the op's order. NULL stands for an optional one that
 * is left out, and those at the end may be missing. A list has an entry for each of its tensors. A list that is the
 * last argument takes all the entries that are left; any other needs the lengths in the options.
 *
 * The host checks dtypes, shapes, devices and overlap. You vouch that each tensor's memory is there, that outputs and
 * mutated inputs are writable, and that nothing else writes an argument, or reads a written one, during the call. */

typedef struct {
    uint32_t struct_size;
    /* A CUstream or cudaStream_t on the primary context of the tensors' device; by default the legacy stream. The call
     * returns once its work is queued. Tensors must last until that is done, and the stream until allocated outputs
     * are freed. */
    void *cuda_stream;
    /* For each of the op's inputs, and for each of its outputs, how many entries it has. */
    const size_t *input_lengths;
    const size_t *output_lengths;
    /* A call that it stops fails with CANCELLED or TIMED_OUT. If the kernel had started, what its outputs and mutated
     * inputs hold is not specified. CUDA work that is already queued goes on. */
    const opdock_cancellation_t *cancellation;
} opdock_call_options_t;

/* Runs the op into the given outputs. An output that is one of the inputs is computed in place if the op can do that,
 * and otherwise from a copy. After a failure, what the outputs hold is not specified. options may be NULL. */
opdock_status_t opdock_call(const opdock_bound_t *bound, const DLTensor *const *inputs, size_t input_count,
                            const DLTensor *const *outputs, size_t output_count, const opdock_call_options_t *options);

/* An op's outputs, laid out as opdock_call takes them. Only the library makes this struct. */
typedef struct {
    size_t count;
    const DLTensor *const *tensors; /* row-major; NULL for an output that was not computed */
    const size_t *lengths;          /* for each of the op's outputs, how many entries it has */
} opdock_outputs_t;

/* Runs the op into new tensors, which is the only way where a size depends on the data. It leaves out intermediates. */
opdock_status_t opdock_call_allocating(const opdock_bound_t *bound, const DLTensor *const *inputs, size_t input_count,
                                       const opdock_call_options_t *options, opdock_outputs_t **outputs);

/* Tells the outputs' shapes, dtypes and devices, and runs nothing. It reads no data pointer, and gives NULL for each.
 * A size that depends on the data is -1. */
opdock_status_t opdock_infer(const opdock_bound_t *bound, const DLTensor *const *inputs, size_t input_count,
                             const opdock_call_options_t *options, opdock_outputs_t **outputs);

/* Shares one computed tensor with no copy. It outlives outputs, until any thread calls its deleter. */
opdock_status_t opdock_outputs_export(const opdock_outputs_t *outputs, size_t index,
                                      struct DLManagedTensorVersioned **tensor);
void opdock_outputs_free(opdock_outputs_t *outputs);

/* ---- libtorch ---- */

/* Loads a plugin, and defines its ops in the dispatcher of the libtorch that the process has loaded, which must be 2.13 or
 * newer. It returns an opdock_status_t. Registering a plugin of the same name again swaps the code behind its ops. */
int opdock_torch_register(const char *plugin_path);

/* ---- Programs that JAX exported ---- */

/* An XLA_FFI_Handler for each platform. Register it with XLA or PJRT as the custom call "opdock". */
void *opdock_xla_cpu_handler(void);
void *opdock_xla_cuda_handler(void);

/* Lets those handlers run this plugin's ops, until the process ends or another of its name is offered. */
opdock_status_t opdock_xla_offer(const opdock_plugin_t *plugin);

#ifdef __cplusplus
}
#endif

#endif
