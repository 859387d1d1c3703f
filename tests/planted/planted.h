/* What the ops with planted faults share. Each op is correct, unless the variable PLANTED names one of its faults. */
#include <stdbool.h>
#include <stdlib.h>

#include "../fixtures/check/fixture.h"

static bool planted(const char *fault) {
    const char *chosen = getenv("PLANTED");
    return chosen && strcmp(chosen, fault) == 0;
}

typedef const OpdockTensor *Tensor;
typedef const OpdockCall *Call;

#define KERNEL_FUNCTION(name) static OpdockStatus name(const void *data __attribute__((unused)), Call call)
#define REQUIRE(condition, message) if (!(condition)) REFUSE(call->host, message)
#define MIN(a, b) ((int64_t)(a) < (int64_t)(b) ? (int64_t)(a) : (int64_t)(b))
#define FOR(i, count) for (int64_t i = 0; i < (int64_t)(count); i++)

/* Declares `name`, which points to `count` elements of the host's scratch. */
#define SCRATCH(type, name, count) \
    type *name;                    \
    if (call->host->scratch(call, (count) * sizeof(type), (void **)&name)) return OPDOCK_ERROR_HOST

static int64_t stride(Tensor tensor, int axis) {
    if (tensor->strides) return tensor->strides[axis];
    int64_t step = 1;
    for (int inner = axis + 1; inner < tensor->rank; inner++) step *= tensor->shape[inner];
    return step;
}

static float rounded_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    bits = isnan(value) ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    memcpy(&value, &bits, 4);
    return value;
}

/* One function serves the bf16, f32 and f64 kernels. */
static double get(Tensor tensor, int64_t at) {
    if (tensor->dtype.bits == 64) return ((double *)tensor->data)[at];
    if (tensor->dtype.bits == 32) return ((float *)tensor->data)[at];
    const uint32_t bits = (uint32_t)((uint16_t *)tensor->data)[at] << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static void put(Tensor tensor, int64_t at, double value) {
    if (tensor->dtype.bits == 64) {
        ((double *)tensor->data)[at] = value;
    } else if (tensor->dtype.bits == 32) {
        ((float *)tensor->data)[at] = value;
    } else {
        const float rounded = rounded_to_bf16(value);
        uint32_t bits;
        memcpy(&bits, &rounded, 4);
        ((uint16_t *)tensor->data)[at] = bits >> 16;
    }
}

#define PLAIN(type) "{\"dtype\": \"" #type "\"}"
#define ROWS(type) "{\"dtype\": \"" #type "\", \"rows\": true}"
#define MANIFEST(name, ...)                                   \
    "{\"manifest_version\": 1, \"name\": \"" #name "\", "     \
    JSON("requires": ["mutated_inputs", "rows", "input_arithmetic"]) ", \"ops\": [" __VA_ARGS__ "]}"
