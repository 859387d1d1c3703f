// Kernels that reach the emulator through NVIDIA's compiler and headers.
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <mma.h>

// y has a row of results for each x.
template <class T>
__device__ void functions(const T* x, T* y) {
    const T value = x[threadIdx.x];
    const T results[] = {sin(value), exp(value), log(value), pow(value, T(1.7)), tanh(value), cbrt(value),
                         atan(value), fmod(value, T(0.3)), 1 / sqrt(value)};
    for (int i = 0; i < 9; ++i) y[9 * threadIdx.x + i] = results[i];
}

extern "C" __global__ void functions_f32(const float* x, float* y) { functions(x, y); }
extern "C" __global__ void functions_f64(const double* x, double* y) { functions(x, y); }

extern "C" __global__ void through_fp8(const float* x, float* y) { y[threadIdx.x] = float(__nv_fp8_e4m3(x[threadIdx.x])); }

struct Pair {
    char small;
    long long large;
};

// The sum of the first n integers, through a local array of each call.
__device__ __noinline__ Pair triangle(int n, const int* outer) {
    const int own[] = {n, n - 1};
    if (n == 0) return {1, *outer};
    const Pair rest = triangle(n - 1, own + n / 100);
    return {rest.small, rest.large + *outer};
}

__device__ int twice(int n) { return 2 * n; }
__device__ int negated(int n) { return -n; }
__device__ int (*const TABLE[])(int) = {twice, negated};
__constant__ int OFFSETS[] = {1000, 2000, 3000};

extern "C" __global__ void calls(const int* x, int* y) {
    const int n = x[threadIdx.x], zero = 0;
    assert(n >= 0);
    const Pair sum = triangle(n, &zero);
    y[threadIdx.x] = TABLE[n % 2](sum.large * sum.small) + OFFSETS[n % 3];
}

extern "C" __global__ void prints(const int* x, int* y) {
    *y = printf("%d|%5.2f|%-4s|%llx|%g|%e|%03u%%\n", *x, 3.14159, "ab", 255ll << 32, 1e-5, 1234.5, 7u);
}

// y = a * b for a [32, 16] by rows and b [16, 8] by columns. y is by columns.
extern "C" __global__ void product(const half* x, float* y) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 32, 8, 16, half, row_major> a;
    fragment<matrix_b, 32, 8, 16, half, col_major> b;
    fragment<accumulator, 32, 8, 16, float> sum;
    fill_fragment(sum, 0);
    load_matrix_sync(a, x, 16);
    load_matrix_sync(b, x + 32 * 16, 16);
    mma_sync(sum, a, b, sum);
    store_matrix_sync(y, sum, 32, mem_col_major);
}

// Each block takes over its neighbour's value, twice.
extern "C" __global__ void pass_on(int* x, int* y) {
    const auto grid = cooperative_groups::this_grid();
    const unsigned own = grid.thread_rank(), next = (own + blockDim.x) % grid.size();
    y[own] = x[next];
    grid.sync();
    x[own] = y[next];
}
