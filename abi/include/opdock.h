/* opdock.h: the contract between an opdock plugin and any host. Version 1.1.
 *
 * A plugin is a shared library that exports two symbols: the stamp (write OPDOCK_DEFINE_STAMP; once) and the function
 * opdock_plugin. It links to no host library: all that it needs arrives in the OpdockHost table.
 *
 * - Whoever allocates frees. Nothing unwinds across the boundary.
 * - Text is UTF-8 with a length, unless a field says otherwise.
 * - A struct with a struct_size may gain fields at its end in a later minor version. Read a later field only if
 *   struct_size covers it. In an array of such structs, the first one's struct_size is the stride.
 *   No struct has grown since 1.0.
 * - Zero a struct before filling it, so that each field of a later version reads as zero, which means "as before".
 * - Ignore flag bits that you do not know. A status that you do not know is a failure.
 * - A host may call any function of a plugin from any thread, and from several at once.
 * - A pointer that a function is given is valid until that function returns.
 * - An op or a kernel that uses anything marked "since 1.1" names it in its "requires", and is listed in the manifest's
 *   "later_ops" or its op's "later_kernels", where a host of version 1.0 does not look.
 */
#ifndef OPDOCK_H
#define OPDOCK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OPDOCK_VERSION_MAJOR 1
#define OPDOCK_VERSION_MINOR 1

/* ---- Errors: call the host's set_error on the thread that is about to return, then return a kind. ---- */

typedef int32_t OpdockStatus;

#define OPDOCK_OK 0
#define OPDOCK_ERROR_FAILED 1
#define OPDOCK_ERROR_INVALID_ARGUMENT 2 /* the caller's tensors or params are at fault */
#define OPDOCK_ERROR_PANIC 3
#define OPDOCK_ERROR_OUT_OF_MEMORY 4
#define OPDOCK_ERROR_TRIMMED 5 /* the code was left out of this build */
#define OPDOCK_ERROR_HOST 6    /* a host function failed: pass this on, and the host reports the cause */

/* ---- Tensors. Devices, dtypes and the first seven fields of a tensor have DLPack's layout and numbers. ---- */

#define OPDOCK_DEVICE_CPU 1
#define OPDOCK_DEVICE_CUDA 2

typedef struct OpdockDevice {
    int32_t kind;
    int32_t index;
} OpdockDevice;

#define OPDOCK_CODE_INT 0
#define OPDOCK_CODE_UINT 1
#define OPDOCK_CODE_FLOAT 2
#define OPDOCK_CODE_BFLOAT 4
#define OPDOCK_CODE_BOOL 6 /* one byte; any value but 0 is true */
/* Since 1.1: */
#define OPDOCK_CODE_COMPLEX 5         /* "c64" and "c128": the real part, then the imaginary; aligned to its whole size */
#define OPDOCK_CODE_FLOAT8_E4M3FN 10  /* "f8e4m3" */
#define OPDOCK_CODE_FLOAT8_E5M2 12    /* "f8e5m2" */
#define OPDOCK_CODE_FLOAT8_E8M0FNU 14 /* "f8e8m0" */
#define OPDOCK_CODE_FLOAT4_E2M1FN 17  /* "f4e2m1x2": 4 bits and 2 lanes. An element is one byte, low nibble first */

typedef struct OpdockDType {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes; /* 1, but for "f4e2m1x2" */
} OpdockDType;

#define OPDOCK_QUANTIZATION_NONE 0
#define OPDOCK_QUANTIZATION_PER_TENSOR 1 /* real = scale * (stored - zero_point) */

typedef struct OpdockQuantization {
    uint32_t scheme;
    int32_t zero_point;
    double scale;
} OpdockQuantization;

#define OPDOCK_FORMAT_DENSE 0
#define OPDOCK_FORMAT_COO 1
#define OPDOCK_FORMAT_CSR 2

#define OPDOCK_TENSOR_SORTED 1      /* sparse entries are known to be in order of row, then column */
#define OPDOCK_TENSOR_UNIQUE 2      /* sparse entries are known not to repeat */
#define OPDOCK_TENSOR_UNALLOCATED 4 /* an output that waits for allocate_output; only its types are set */

/* In a kernel, the host promises that:
 * - each tensor has the device, dtype and format of the kernel's manifest entry, and fits the op's shape patterns;
 * - data, rows and columns are never null, and are aligned for their element type;
 * - outputs hold initialized bytes of unspecified value;
 * - no output overlaps itself or another tensor, except that one which "reuses" an input may be that very input,
 *   with the same data, shape and element size, both contiguous;
 * - since 1.1, a "mutated" input may be written, and overlaps neither itself nor another tensor;
 * - since 1.1, an "on_cpu" input is on the CPU, whatever the kernel's device, and may be read until run returns.
 * Tensors overlap only if they share an element: another may lie in the gaps between one's rows or elements.
 * It does not promise that sparse indices are in range: a kernel checks each one that it follows. */
typedef struct OpdockTensor {
    void *data; /* the first element, or a sparse tensor's values */
    OpdockDevice device;
    int32_t rank; /* at most 32; 2 if sparse */
    OpdockDType dtype;
    const int64_t *shape;
    /* In elements. Null means row-major with no gaps, and is all that a kernel gets unless its entry says "strided", or
     * since 1.1 "rows". With "rows" the last stride is 1, unless the last size is 1 or the tensor is empty. */
    const int64_t *strides;
    uint64_t byte_offset; /* always 0 */
    uint32_t struct_size;
    uint32_t flags;
    uint64_t count; /* the product of shape, or the number of sparse entries */
    OpdockQuantization quantization;
    uint32_t format;
    uint32_t index_bits; /* 32 or 64 (signed) if sparse */
    void *rows;          /* COO: count rows. CSR: shape[0] + 1 offsets */
    void *columns;       /* count columns */
} OpdockTensor;

/* ---- Params: one value for each in the manifest, in that order, already checked and with defaults filled in. ---- */

#define OPDOCK_VALUE_NONE 0   /* an optional param that was left out */
#define OPDOCK_VALUE_BOOL 1   /* integer, 0 or 1 */
#define OPDOCK_VALUE_INT 2    /* integer: i32, i64, an integer scalar, or the position of a choice */
#define OPDOCK_VALUE_UINT 3   /* unsigned_integer: u32, u64, or a scalar past INT64_MAX */
#define OPDOCK_VALUE_FLOAT 4  /* real: f32, f64 or a float scalar */
#define OPDOCK_VALUE_STRING 5 /* text, of length bytes, with a NUL after them */
#define OPDOCK_VALUE_LIST 6   /* length items */
#define OPDOCK_VALUE_DTYPE 7
#define OPDOCK_VALUE_DEVICE 8

typedef union OpdockPayload {
    int64_t integer;
    uint64_t unsigned_integer;
    double real;
    const char *text;
    const struct OpdockValue *items;
    OpdockDType dtype;
    OpdockDevice device;
} OpdockPayload;

typedef struct OpdockValue {
    uint32_t kind;
    uint32_t length;
    OpdockPayload payload;
} OpdockValue;

/* ---- Frames ---- */

typedef struct OpdockHost OpdockHost;

#define OPDOCK_CALL_RECORD_REGIONS 1 /* the host wants enter_region called */
#define OPDOCK_CALL_CAN_CHECK_CANCELLED 2 /* the host answers opdock_check_cancelled */
#define OPDOCK_CALL_TAKES_EXTENDED_LAUNCHES 4 /* the host reads all of an OpdockExtendedLaunch */

/* inputs and outputs follow the manifest's order. A plain argument takes one place, which is null if the argument is
 * optional (or an intermediate) and absent. A list takes as many places as it has tensors, none of them null. */
typedef struct OpdockCall {
    uint32_t struct_size;
    uint32_t flags;
    const OpdockHost *host;
    const OpdockValue *params;
    const void *bound;            /* from bind, or null */
    const void *state;            /* from create_state for this device, or null */
    const uint32_t *list_lengths; /* one for each list argument: inputs first, then outputs */
    uint32_t input_count;         /* places in inputs */
    uint32_t output_count;
    OpdockDevice device;
    void *stream; /* on CUDA the CUstream for all work, with the device's primary context current */
    const OpdockTensor *const *inputs;
    const OpdockTensor *const *outputs;
    const void *host_data; /* the host's own */
} OpdockCall;

/* Hooks run in this order, and only those that the manifest lists. The same inputs and params must get the same
 * answers, because a host remembers them. */
#define OPDOCK_HOOK_VALIDATE 4 /* since 1.1: give no answer, and fail to refuse the call */
#define OPDOCK_HOOK_DEVICE 0   /* answer once, for all outputs */
#define OPDOCK_HOOK_SHAPE 1    /* this and the next two: answer once for each place in outputs, absent or not */
#define OPDOCK_HOOK_DTYPE 2
#define OPDOCK_HOOK_FORMAT 3

/* During inference a size below OPDOCK_DIM_MIN_NUMBER stands for a framework's symbol. Compute with the host's dim_
 * functions, which take numbers and symbols alike. */
#define OPDOCK_DIM_MIN_NUMBER (-(INT64_C(1) << 62))
#define OPDOCK_DIM_DATA_DEPENDENT INT64_MIN /* in an answer: only the kernel can tell */

#define OPDOCK_DIM_ADD 0
#define OPDOCK_DIM_SUB 1
#define OPDOCK_DIM_MUL 2
#define OPDOCK_DIM_DIV 3 /* rounds down */
#define OPDOCK_DIM_MIN 4
#define OPDOCK_DIM_MAX 5

typedef struct OpdockInfer {
    uint32_t struct_size;
    uint32_t hook;
    const OpdockHost *host;
    const OpdockValue *params;
    const void *bound;
    const uint32_t *list_lengths; /* of the inputs' lists */
    uint32_t input_count;
    uint32_t output_count;             /* the answers wanted; 0 for the shape hook if it decides a list's length */
    const OpdockTensor *const *inputs; /* with no data, strides, count or indices */
    const void *host_data;
} OpdockInfer;

/* ---- The host's services ---- */

#define OPDOCK_LOG_ERROR 1
#define OPDOCK_LOG_WARN 2
#define OPDOCK_LOG_INFO 3
#define OPDOCK_LOG_DEBUG 4
#define OPDOCK_LOG_TRACE 5

#define OPDOCK_COPY_ON_DEVICE 0
#define OPDOCK_COPY_TO_DEVICE 1   /* the source may be freed as soon as this returns */
#define OPDOCK_COPY_FROM_DEVICE 2 /* waits for the stream, so it cannot be captured in a graph */

#define OPDOCK_ALIGNMENT 64

typedef struct OpdockTask {
    const void *data;
    void (*run)(const void *data, size_t index);
} OpdockTask;

typedef struct OpdockLaunch {
    uint32_t struct_size;
    uint32_t shared_bytes;
    const uint8_t *image; /* PTX or a cubin that never moves or changes: the host knows modules by this address */
    size_t image_length;
    const char *name; /* the kernel's, ending in NUL */
    uint64_t grid[3];
    uint32_t block[3];
    uint32_t argument_count;
    const void *const *arguments; /* the address of each value */
    const size_t *argument_sizes;
} OpdockLaunch;

/* The numbers are CUlaunchAttributeID's. A host refuses one that it does not know. */
#define OPDOCK_LAUNCH_COOPERATIVE 2
#define OPDOCK_LAUNCH_CLUSTER 4 /* the blocks of a cluster along each axis */
#define OPDOCK_LAUNCH_PROGRAMMATIC_DEPENDENT 6
#define OPDOCK_LAUNCH_PRIORITY 8 /* the bits of an int32_t */

typedef struct OpdockLaunchAttribute {
    uint32_t id;
    uint32_t value[3]; /* zeros after those that it needs */
} OpdockLaunchAttribute;

typedef struct OpdockCubin {
    const uint8_t *image; /* it never moves or changes */
    size_t image_length;
} OpdockCubin;

/* Give it to opdock_launch_extended. A later version adds fields at the end of this struct, and none to OpdockLaunch. */
typedef struct OpdockExtendedLaunch {
    OpdockLaunch launch; /* its struct_size is that of the whole */
    /* Made from the launch's PTX, and the same at each launch of it. The host takes the first that the device can run. */
    const OpdockCubin *cubins;
    const OpdockLaunchAttribute *attributes;
    uint32_t cubin_count;
    uint32_t attribute_count;
} OpdockExtendedLaunch;

/* The table lives as long as the process. A function that takes a call may be used until that call returns, from any
 * thread, and from several at once. One that takes a frame may be used on the hook's thread. */
struct OpdockHost {
    uint32_t struct_size;
    uint32_t minor_version;
    void (*set_error)(const char *message, size_t length);
    void (*log)(uint32_t level, const char *message, size_t length);

    /* How many threads parallel_for may use, the caller among them. */
    size_t (*thread_count)(const OpdockCall *call);
    /* Runs the task once for each index below count, and returns when none is running. It may be nested. */
    OpdockStatus (*parallel_for)(const OpdockCall *call, size_t count, OpdockTask task);
    /* Initialized memory on the call's device, aligned to OPDOCK_ALIGNMENT, that lasts as long as the call's work. */
    OpdockStatus (*scratch)(const OpdockCall *call, size_t bytes, void **memory);
    /* Allocates the OPDOCK_TENSOR_UNALLOCATED output at this place, exactly once. A dense one ignores entries. */
    OpdockStatus (*allocate_output)(const OpdockCall *call, uint32_t output, const int64_t *shape, uint32_t rank,
                                    uint64_t entries, const OpdockTensor **tensor);
    /* Notes that a region in the manifest ran. */
    void (*enter_region)(const OpdockCall *call, const char *key, size_t length);

    /* These queue work on the call's stream. A launch's grid, block and argument sizes are checked first. */
    OpdockStatus (*cuda_launch)(const OpdockCall *call, const OpdockLaunch *launch);
    OpdockStatus (*cuda_copy)(const OpdockCall *call, uint32_t direction, void *to, const void *from, size_t bytes);
    OpdockStatus (*cuda_fill)(const OpdockCall *call, void *to, uint8_t byte, size_t bytes);
    /* Reads a CUdevice_attribute of the call's device. */
    OpdockStatus (*cuda_attribute)(const OpdockCall *call, int32_t attribute, int32_t *value);

    OpdockStatus (*answer_device)(const OpdockInfer *frame, OpdockDevice device);
    OpdockStatus (*answer_shape)(const OpdockInfer *frame, const int64_t *shape, uint32_t rank);
    OpdockStatus (*answer_dtype)(const OpdockInfer *frame, OpdockDType dtype, OpdockQuantization quantization);
    OpdockStatus (*answer_format)(const OpdockInfer *frame, uint32_t format, uint32_t index_bits);
    OpdockStatus (*dim_apply)(const OpdockInfer *frame, uint32_t op, int64_t a, int64_t b, int64_t *result);
    /* Sets equal to 0 if the two differ. Otherwise sets it to 1, and the framework holds them equal from then on. */
    OpdockStatus (*dim_require_equal)(const OpdockInfer *frame, int64_t a, int64_t b, uint32_t *equal);
    /* The number behind a size. This fixes a symbol, so that the framework compiles again for each other value. */
    OpdockStatus (*dim_value)(const OpdockInfer *frame, int64_t dim, int64_t *value);
};

/* ---- What a plugin exports. All of it stays valid and unchanged for the rest of the process. ---- */

typedef struct OpdockKernel {
    uint32_t struct_size;
    const void *data;
    /* Preprocess, compute and postprocess. Null only if the manifest says that the kernel was trimmed.
     * It is not called when the call has outputs and all of them are empty, unless the op has a mutated input. */
    OpdockStatus (*run)(const void *data, const OpdockCall *call);
} OpdockKernel;

/* Any function may be null, except infer when the manifest lists a hook. */
typedef struct OpdockOp {
    uint32_t struct_size;
    uint32_t kernel_count;       /* of the op's "kernels" alone */
    const OpdockKernel *kernels; /* one for each of "kernels", then one for each of "later_kernels" */
    const void *data;            /* the first argument of each function below */
    /* Reads params once into a form of the plugin's own. */
    OpdockStatus (*bind)(const void *data, const OpdockHost *host, const OpdockValue *params, void **bound);
    OpdockStatus (*unbind)(const void *data, const OpdockHost *host, void *bound);
    OpdockStatus (*infer)(const void *data, const OpdockInfer *frame);
    /* Runs before a bound op's first kernel on each device, with a call that has no tensors. */
    OpdockStatus (*create_state)(const void *data, const OpdockCall *call, void **state);
    /* Runs after all work that uses the state, and before unbind. */
    OpdockStatus (*drop_state)(const void *data, const OpdockHost *host, void *state);
} OpdockOp;

/* Fails once the call is cancelled or past its deadline, and from then on. The kernel should soon return that status.
 * Any of the call's threads may ask. A host never stops a kernel in its own process, nor leaves out a task. */
static inline OpdockStatus opdock_check_cancelled(const OpdockCall *call) {
    const OpdockTask none = {NULL, NULL};
    return call->flags & OPDOCK_CALL_CAN_CHECK_CANCELLED ? call->host->parallel_for(call, 0, none) : OPDOCK_OK;
}

/* An older host would ignore the cubins, which is harmless, and the attributes, which is not. So there they are an error. */
static inline OpdockStatus opdock_launch_extended(const OpdockCall *call, const OpdockExtendedLaunch *launch) {
    static const char too_old[] = "launch attributes need a newer opdock";
    if (launch->attribute_count > 0 && !(call->flags & OPDOCK_CALL_TAKES_EXTENDED_LAUNCHES)) {
        call->host->set_error(too_old, sizeof too_old - 1);
        return OPDOCK_ERROR_FAILED;
    }
    return call->host->cuda_launch(call, &launch->launch);
}

typedef struct OpdockPlugin {
    uint32_t struct_size;
    uint32_t op_count;    /* of the manifest's "ops" alone */
    const OpdockOp *ops;  /* one for each of "ops", then one for each of "later_ops" */
    const char *manifest; /* JSON, at most 16 MiB */
    size_t manifest_length;
} OpdockPlugin;

/* The host reads this from the file before it runs any of the plugin's code. */
typedef struct OpdockStamp {
    char magic[8];
    uint32_t major;
    uint32_t minor;
} OpdockStamp;

#define OPDOCK_EXPORT __attribute__((visibility("default")))

OPDOCK_EXPORT extern const OpdockStamp opdock_abi_version;
#define OPDOCK_DEFINE_STAMP const OpdockStamp opdock_abi_version = {"opdock", OPDOCK_VERSION_MAJOR, OPDOCK_VERSION_MINOR}

/* The entry point. It may be called more than once. */
OPDOCK_EXPORT OpdockStatus opdock_plugin(const OpdockHost *host, const OpdockPlugin **plugin);

#ifdef __cplusplus
}
#endif

#endif
