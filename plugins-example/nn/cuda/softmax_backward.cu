// grad_x = y * (grad_y - sum(grad_y * y)), along rows or along the middle axis of [outer, n, inner].
#include "column_piece.cuh"

constexpr int HELD = 2;

template <class T, int N>
struct Both {
    Pack<T, N> grad_y, y;

    static __device__ Both load(const T* grad_y, const T* y, i64 at) {
        return {Pack<T, N>::load(grad_y + at), Pack<T, N>::load(y + at)};
    }
};

template <int N, class T>
__device__ void gradient_rows(const T* __restrict__ grad_y, const T* __restrict__ y,
                              T* __restrict__ grad_x, i64 rows, i64 n) {
    const Row<N, HELD> row(rows, n);
    grad_y += row.start;
    y += row.start;
    grad_x += row.start;

    using Packs = Both<T, N>;
    const auto read = [&](i64 at) { return Packs::load(grad_y, y, at); };
    Packs held[HELD];
    row.each_held([&](int slot, unsigned at) { held[slot] = read(at); });

    float dot = 0;
    const auto add = [&](Packs packs) {
        dot += fold(Sum(), map(Product(), packs.grad_y.floats(), packs.y.floats()));
    };
    row.each_held([&](int slot, unsigned) { add(held[slot]); });
    row.each_of_rest([&](i64 at) { add(read(at)); });
    dot = reduce_row(Sum(), dot, 0);

    const auto write = [&](Packs packs, i64 at) {
        const auto gradient = [=](float grad_y, float y) { return y * (grad_y - dot); };
        store(grad_x + at, map(gradient, packs.grad_y.floats(), packs.y.floats()));
    };
    row.each_held([&](int slot, unsigned at) { write(held[slot], at); });
    row.each_of_rest([&](i64 at) { write(read(at), at); });
}

// Any kind of tile or piece, on its way into shared memory.
template <class T, class Tile>
struct Fetched {
    Tile tile;
    T* gradients;
    const T* values;

    __device__ Fetched(Stage stage, const Tile& tile, const T* grad_y, const T* y)
        : tile(tile), gradients(tile.fetch(stage, grad_y)), values(tile.fetch(stage, y)) {}

    __device__ void write_gradient(T* grad_x) const {
        float dot = 0;
        tile.each([&](unsigned at) { dot += float(gradients[at]) * float(values[at]); });
        dot = tile.reduce(Sum(), dot, 0);
        tile.each([&](unsigned at) { gradients[at] = T(float(values[at]) * (float(gradients[at]) - dot)); });
        __syncthreads();
        tile.put(grad_x, gradients);
    }
};

template <class T, class Tile>
__device__ void gradient_staged(const T* grad_y, const T* y, T* grad_x, const Tile& tile) {
    const Fetched<T, Tile> fetched(Stage(), tile, grad_y, y);
    wait_for_fetches();
    fetched.write_gradient(grad_x);
}

template <class T>
__device__ void gradient_by_crews(const T* grad_y, const T* y, T* grad_x, float* board, const Strips& strips) {
    using Piece = Fetched<T, ColumnPiece<T>>;
    const auto fetch = [&](Stage stage, i64 strip) { return Piece(stage, {board, strip, strips}, grad_y, y); };
    each_round(strips.count(), Stage(), fetch, [=](const Piece& piece) { piece.write_gradient(grad_x); });
}

template <int N, class T>
__device__ void dot_bands(const T* __restrict__ grad_y, const T* __restrict__ y, float* dots, const Band<N>& band) {
    if (band.is_idle()) return;
    Floats<N> dot = {};
    const auto add = [](float dot, float grad_y, float y) { return dot + grad_y * y; };
    band.each([=](i64 at) { return Both<T, N>::load(grad_y, y, at); },
              [&](Both<T, N> packs, i64) { dot = map(add, dot, packs.grad_y.floats(), packs.y.floats()); });
#pragma unroll
    for (int i = 0; i < N; ++i) dots[band.partial_of(i)] = dot.lane[i];
}

// Leaves each line's total in the first band's place.
extern "C" __global__ void join_bands(float* dots, i64 bands, i64 lines) {
    const Column column(bands, lines);
    const float dot = column.sum(dots);
    if (column.writes_result()) dots[column.index] = dot;
}

template <int N, class T>
__device__ void gradient_bands(const T* __restrict__ grad_y, const T* __restrict__ y, T* __restrict__ grad_x,
                               const float* dots, const Band<N>& band) {
    if (band.is_idle()) return;
    Floats<N> dot;
#pragma unroll
    for (int i = 0; i < N; ++i) dot.lane[i] = dots[band.total_of(i)];
    const auto gradient = [](float dot, float grad_y, float y) { return y * (grad_y - dot); };
    band.each([=](i64 at) { return Both<T, N>::load(grad_y, y, at); },
              [&](Both<T, N> packs, i64 at) {
                  band.write(grad_x + at, map(gradient, dot, packs.grad_y.floats(), packs.y.floats()));
              });
}

#define SOFTMAX_BACKWARD(T)                                                                                    \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                                  \
    gradient_rows_##T(const T* __restrict__ grad_y, const T* __restrict__ y, T* __restrict__ grad_x, i64 rows, \
                      i64 n) {                                                                                 \
        if (aligned(grad_y, y, grad_x, n * sizeof(T))) {                                                       \
            gradient_rows<LANES<T>>(grad_y, y, grad_x, rows, n);                                               \
        } else {                                                                                               \
            gradient_rows<1>(grad_y, y, grad_x, rows, n);                                                      \
        }                                                                                                      \
    }                                                                                                          \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                                  \
    gradient_row_tiles_##T(const T* grad_y, const T* y, T* grad_x, i64 rows, i64 n) {                          \
        gradient_staged(grad_y, y, grad_x, RowTile::of_block(rows, n));                                        \
    }                                                                                                          \
    extern "C" __global__ void __launch_bounds__(MAX_COLUMN_THREADS)                                           \
    gradient_column_tiles_##T(const T* grad_y, const T* y, T* grad_x, i64 outer, i64 n, i64 inner, i64 width,  \
                              i64 slabs) {                                                                     \
        gradient_staged(grad_y, y, grad_x, ColumnTile<T>(blockIdx.x, outer, n, inner, width, slabs));          \
    }                                                                                                          \
    extern "C" __global__ void                                                                                 \
    dot_bands_##T(const T* grad_y, const T* y, float* dots, i64 outer, i64 n, i64 inner, i64 lanes) {          \
        if (lanes == 1) return dot_bands(grad_y, y, dots, Band<1>(outer, n, inner));                           \
        dot_bands(grad_y, y, dots, Band<LANES<T>>(outer, n, inner));                                           \
    }                                                                                                          \
    extern "C" __global__ void gradient_bands_##T(const T* grad_y, const T* y, T* grad_x, const float* dots,   \
                                                  i64 outer, i64 n, i64 inner, i64 lanes) {                    \
        if (lanes == 1) return gradient_bands(grad_y, y, grad_x, dots, Band<1>(outer, n, inner));              \
        gradient_bands(grad_y, y, grad_x, dots, Band<LANES<T>>(outer, n, inner));                              \
    }                                                                                                          \
    extern "C" __global__ void __launch_bounds__(CREW_THREADS, 1)                                              \
    gradient_crews_##T(const T* grad_y, const T* y, T* grad_x, float* board, const Strips strips) {            \
        gradient_by_crews(grad_y, y, grad_x, board, strips);                                                   \
    }

FOR_EACH_DTYPE(SOFTMAX_BACKWARD)
