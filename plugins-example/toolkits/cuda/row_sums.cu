// y[row] = the sum of x's row, by CUB.
#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_reduce.cuh>

// src/row_sums.rs has these too.
constexpr int THREADS = 128, SHORT_WIDTH = 96, SHORT_ROWS = 32;

// A block takes a row.
extern "C" __global__ void __launch_bounds__(THREADS) row_sums(const float* x, float* y, size_t width) {
    using Reduce = cub::BlockReduce<float, THREADS>;
    __shared__ Reduce::TempStorage storage;

    // Each warp starts at a sector's boundary, wherever the row does.
    const float* row = x + blockIdx.x * width;
    const long long lead = (size_t)row % 32 / sizeof(float);
    float sum = 0;
    for (long long column = threadIdx.x - lead; column < (long long)width; column += THREADS) {
        if (column >= 0) sum += row[column];
    }
    sum = Reduce(storage).Sum(sum);
    if (threadIdx.x == 0) y[blockIdx.x] = sum;
}

// Short rows share sectors, and so do their sums. A block reads several as one span, and a few lanes sum each.
extern "C" __global__ void __launch_bounds__(THREADS)
short_row_sums(const float* x, float* y, size_t all_rows, size_t width) {
    constexpr int LANES = THREADS / SHORT_ROWS;
    using Reduce = cub::WarpReduce<float, LANES>;
    __shared__ Reduce::TempStorage storage[SHORT_ROWS];
    __shared__ float span[SHORT_ROWS * SHORT_WIDTH];

    const size_t first = (size_t)blockIdx.x * SHORT_ROWS;
    const unsigned rows = min(all_rows - first, (size_t)SHORT_ROWS);
    for (unsigned at = threadIdx.x; at < rows * width; at += THREADS) span[at] = x[first * width + at];
    __syncthreads();

    const unsigned row = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    float sum = 0;
    for (unsigned column = lane; row < rows && column < width; column += LANES) sum += span[row * width + column];
    sum = Reduce(storage[row]).Sum(sum);
    if (lane == 0 && row < rows) y[first + row] = sum;
}
