// The functions of CUDA's math library that formulas call, so that they give what a hand-written kernel would.
// `src/cuda/text.rs` takes all the PTX but the kernel at the end, which is there only to keep them from being dropped.

#define UNARY(name)                                                                 \
    extern "C" __device__ __noinline__ float name##_f32(float x) { return name##f(x); } \
    extern "C" __device__ __noinline__ double name##_f64(double x) { return name(x); }

UNARY(exp)
UNARY(log)
UNARY(tanh)
UNARY(erf)
UNARY(sin)
UNARY(cos)

extern "C" __device__ __noinline__ float pow_f32(float x, float y) { return powf(x, y); }
extern "C" __device__ __noinline__ double pow_f64(double x, double y) { return pow(x, y); }

extern "C" __global__ void keep(float* a, double* b) {
    a[0] = pow_f32(exp_f32(log_f32(tanh_f32(erf_f32(sin_f32(cos_f32(a[0])))))), a[1]);
    b[0] = pow_f64(exp_f64(log_f64(tanh_f64(erf_f64(sin_f64(cos_f64(b[0])))))), b[1]);
}
