// Up to blockDim.y neighbouring rows in shared memory. The blockDim.x threads with one threadIdx.y share a row.
#pragma once

#include "row.cuh"
#include "tile.cuh"

struct RowTile {
    i64 first, start;
    unsigned rows, width, count;
    // A RowPiece has only some columns, from `left`, of rows of this length. Its rows lie `pitch` apart.
    unsigned left, length, pitch;

    // From the row `first`, and short of the row `end`.
    __device__ RowTile(i64 first, i64 end, unsigned width)
        : first(first), start(first * width), rows(min(end - first, (i64)blockDim.y)), width(width), count(rows * width),
          left(0), length(width), pitch(width) {}

    static __device__ RowTile of_block(i64 rows, unsigned width) { return {(i64)blockIdx.x * blockDim.y, rows, width}; }

    // Threads past the last row still take part in reductions.
    __device__ bool has_row() const { return threadIdx.y < rows; }

    template <class T>
    __device__ T* fetch(Stage& stage, const T* tensor) const {
        return stage.fetch(tensor + start, count);
    }

    // The tile's columns of a single row, such as a weight. It may be null.
    template <class T>
    __device__ T* fetch_columns(Stage& stage, const T* row) const {
        return stage.fetch(row + left, row ? width : 0);
    }

    template <class T>
    __device__ void put(T* tensor, const T* staged) const {
        ::put(tensor + start, staged, count, Team::block());
    }

    // Calls f(offset in the tile, column) for each of this thread's packs of N elements.
    template <int N, class F>
    __device__ void each_pack(F f) const {
        const unsigned end = has_row() ? width : 0;
#pragma unroll 1
        for (unsigned column = threadIdx.x * N; column < end; column += blockDim.x * N) {
            f(threadIdx.y * pitch + column, column);
        }
    }

    // These two are as in a ColumnTile.
    template <class F>
    __device__ void each(F f) const {
        each_pack<1>([&](unsigned at, unsigned) { f(at); });
    }

    template <class F>
    __device__ float reduce(F f, float value, float neutral) const {
        return reduce_row(f, value, neutral);
    }
};
