// Lines along the middle axis of [outer, length, inner]. Neighbouring threads in x take neighbouring lines, and the
// blockDim.y threads with the same threadIdx.x share one. Both sizes of a block are powers of two.
#pragma once

#include "tile.cuh"

constexpr int MAX_COLUMN_THREADS = 1024;

__device__ inline float* value_of_each_thread() {
    __shared__ float values[MAX_COLUMN_THREADS];
    return values;
}

// Combines the values of a column's threads, and gives each of them the result.
template <class F>
__device__ float reduce_column(F f, float value) {
    float* values = value_of_each_thread();
    const unsigned own = Team::block().rank;
    values[own] = value;
    __syncthreads();
#pragma unroll 1
    for (unsigned distance = blockDim.y / 2; distance > 0; distance /= 2) {
        if (threadIdx.y < distance) values[own] = f(values[own], values[own + distance * blockDim.x]);
        __syncthreads();
    }
    value = values[threadIdx.x];
    __syncthreads();
    return value;
}

// A column of a matrix of partial results, [bands, columns].
struct Column {
    i64 index, columns, bands;

    // Threads past the last column get an empty one, and still take part in reductions.
    __device__ Column(i64 bands, i64 columns)
        : index((i64)blockIdx.x * blockDim.x + threadIdx.x), columns(columns), bands(index < columns ? bands : 0) {}

    __device__ bool writes_result() const { return threadIdx.y == 0 && index < columns; }

    // Calls f with the offset of each of this thread's elements.
    template <class F>
    __device__ void each(F f) const {
#pragma unroll 4
        for (i64 band = threadIdx.y; band < bands; band += blockDim.y) f(band * columns + index);
    }

    __device__ float sum(const float* partial) const {
        float sum = 0;
        each([&](i64 at) { sum += partial[at]; });
        return reduce_column(Sum(), sum);
    }
};

// Whole lines in shared memory: a strip of `width` columns of one slab [length, inner], or several whole slabs.
template <class T>
struct ColumnTile {
    i64 start, inner;
    unsigned length, slabs, columns, pitch;

    __device__ ColumnTile(unsigned tile, i64 outer, unsigned length, i64 inner, unsigned width, unsigned most_slabs)
        : inner(inner), length(length) {
        const unsigned strips = (inner + width - 1) / width;
        const i64 slab = (i64)(tile / strips) * most_slabs, left = (i64)(tile % strips) * width;
        start = slab * length * inner + left;
        slabs = min(outer - slab, (i64)most_slabs);
        columns = min(inner - left, (i64)width);
        // So that each row is aligned as it is in global memory.
        pitch = columns + (inner - columns) % LANES<T>;
    }

    // Calls f(offset in the tensor, offset in the tile, count, team) for this thread's spans.
    template <class F>
    __device__ void each_span(const T* tensor, F f) const {
        const Team block = Team::block();
        if (columns == inner) return f(start, 0, slabs * length * pitch, block);
        // A row's ragged ends take a warp, to be moved at once.
        const bool is_ragged = ((size_t)(tensor + start) | inner * sizeof(T)) % SECTOR_BYTES != 0;
        const unsigned size = is_ragged ? 32 : 1 << (31 - __clz(columns / LANES<T>));
#pragma unroll 1
        for (unsigned row = block.rank / size; row < length; row += block.size / size) {
            f(start + row * inner, row * pitch, columns, Team{block.rank % size, size});
        }
    }

    __device__ T* fetch(Stage& stage, const T* tensor) const {
        T* staged = stage.like(tensor + start, slabs * length * pitch);
        each_span(tensor, [=](i64 from, unsigned to, unsigned count, Team team) {
            ::fetch(staged + to, tensor + from, count, team);
        });
        return staged;
    }

    __device__ void put(T* tensor, const T* staged) const {
        each_span(tensor, [=](i64 to, unsigned from, unsigned count, Team team) {
            ::put(tensor + to, staged + from, count, team);
        });
    }

    // Calls f with the offset in the tile of each of this thread's elements.
    template <class F>
    __device__ void each(F f) const {
        const unsigned slab = threadIdx.x / columns, top = slab * length * pitch + threadIdx.x % columns;
        const unsigned end = slab < slabs ? length : 0;
#pragma unroll 1
        for (unsigned row = threadIdx.y; row < end; row += blockDim.y) f(top + row * pitch);
    }

    template <class F>
    __device__ float reduce(F f, float value, float) const {
        return reduce_column(f, value);
    }
};

// For lines that not even a crew can hold. Each is cut into interleaved bands, and a thread takes one band of N
// neighbouring lines. A first kernel leaves a partial result for each band, and a last one uses their total.
template <int N>
struct Band {
    static constexpr int BATCH = 4;
    i64 start, length, inner, index, bands, pack, packs;

    __device__ Band(i64 outer, i64 line_length, i64 inner)
        : inner(inner), index(blockIdx.y * blockDim.y + threadIdx.y), bands(gridDim.y * blockDim.y), packs(outer * inner / N) {
        const unsigned strips = (inner / N + blockDim.x - 1) / blockDim.x;
        const i64 slab = blockIdx.x / strips, left = ((i64)(blockIdx.x % strips) * blockDim.x + threadIdx.x) * N;
        start = slab * line_length * inner + left;
        length = left < inner ? line_length : 0;
        pack = (slab * inner + left) / N;
    }

    __device__ bool is_idle() const { return length == 0; }

    // Where a line's total is. The order suits the threads' stores, and is nobody else's concern.
    __device__ i64 total_of(int lane) const { return lane * packs + pack; }
    __device__ i64 partial_of(int lane) const { return index * packs * N + total_of(lane); }

    // As `store`. In the loop below, the compiler would cut a plain store of 16 bytes into four.
    template <class T>
    static __device__ void write(T* to, const Floats<N>& values) {
        if constexpr (N == 1) {
            store(to, values);
        } else {
            __stwb(reinterpret_cast<uint4*>(to), Pack<T, N>::narrow(values));
        }
    }

    // Calls use(read(offset), offset) for each row. A batch of reads goes out before the first is needed.
    template <class Read, class Use>
    __device__ void each(Read read, Use use) const {
        const i64 step = bands * inner, end = start + length * inner;
#pragma unroll 1
        for (i64 at = start + index * inner; at < end; at += BATCH * step) {
            decltype(read(at)) batch[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (at + i * step < end) batch[i] = read(at + i * step);
            }
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (at + i * step < end) use(batch[i], at + i * step);
            }
        }
    }
};
