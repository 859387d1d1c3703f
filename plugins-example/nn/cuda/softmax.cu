// y = exp(x - max) / sum(exp(x - max)), along rows or along the middle axis of [outer, n, inner].
// As in PyTorch, a line that has NaN or +inf, or only -inf, becomes NaN.
#include "column_piece.cuh"

constexpr int HELD = 4;
// The maximum of nothing. With -inf, a masked element would give exp(-inf + inf), which is NaN.
constexpr float LOWEST = -3.402823466e38f;

template <class T, int N>
__device__ Floats<N> exponentials(const Floats<N>& values, float max) {
    return map([=](float value) { return exp_for<T>(value - max); }, values);
}

// The maximum and the sum of exponentials of elements that are not kept, in one pass.
template <class T>
struct Running {
    float max = LOWEST, sum = 0;

    __device__ float sum_below(float new_max) const { return sum * exp_for<T>(max - new_max); }

    template <int N>
    __device__ void add(const Floats<N>& values) {
        const float new_max = fmaxf(max, fold(Max(), values));
        sum = sum_below(new_max) + fold(Sum(), exponentials<T>(values, new_max));
        max = new_max;
    }

    __device__ void join(Running other) {
        const float new_max = fmaxf(max, other.max);
        sum = sum_below(new_max) + other.sum_below(new_max);
        max = new_max;
    }
};

template <int N, class T>
__device__ void softmax_rows(const T* __restrict__ x, T* __restrict__ y, i64 rows, i64 n) {
    const Row<N, HELD> row(rows, n);
    x += row.start;
    y += row.start;

    // All loads go out before the first one is needed.
    Pack<T, N> loaded[HELD];
    row.each_held([&](int slot, unsigned at) { loaded[slot] = Pack<T, N>::load(x + at); });
    Running<T> rest;
    row.each_of_rest([&](i64 at) { rest.add(load<N>(x + at)); });

    float max = rest.max;
    Floats<N> held[HELD];
    row.each_held([&](int slot, unsigned) {
        held[slot] = loaded[slot].floats();
        max = fmaxf(max, fold(Max(), held[slot]));
    });
    max = reduce_row(Max(), max, LOWEST);

    float sum = rest.sum_below(max);
    row.each_held([&](int slot, unsigned) {
        held[slot] = exponentials<T>(held[slot], max);
        sum += fold(Sum(), held[slot]);
    });
    const float scale = 1 / reduce_row(Sum(), sum, 0);

    const auto write = [&](Floats<N> values, i64 at) {
        store(y + at, map([=](float value) { return value * scale; }, values));
    };
    row.each_held([&](int slot, unsigned at) { write(held[slot], at); });
    row.each_of_rest([&](i64 at) { write(exponentials<T>(load<N>(x + at), max), at); });
}

// For any kind of tile or piece, once it is in shared memory.
template <class T, class Tile>
__device__ void softmax_of_tile(const Tile& tile, T* values, T* y) {
    float max = LOWEST, sum = 0;
    tile.each([&](unsigned at) { max = fmaxf(max, values[at]); });
    max = tile.reduce(Max(), max, LOWEST);
    const auto exponential = [&](unsigned at) { return exp_for<T>(float(values[at]) - max); };
    tile.each([&](unsigned at) { sum += exponential(at); });
    const float scale = 1 / tile.reduce(Sum(), sum, 0);
    tile.each([&](unsigned at) { values[at] = T(exponential(at) * scale); });
    __syncthreads();
    tile.put(y, values);
}

template <class T, class Tile>
__device__ void softmax_staged(const T* x, T* y, const Tile& tile) {
    Stage stage;
    T* values = tile.fetch(stage, x);
    wait_for_fetches();
    softmax_of_tile(tile, values, y);
}

template <class T>
__device__ void softmax_by_crews(const T* x, T* y, float* board, const Strips& strips) {
    struct Fetched {
        ColumnPiece<T> piece;
        T* values;
    };
    const auto fetch = [&](Stage stage, i64 strip) {
        const ColumnPiece<T> piece(board, strip, strips);
        return Fetched{piece, piece.fetch(stage, x)};
    };
    each_round(strips.count(), Stage(), fetch, [=](const Fetched& it) { softmax_of_tile(it.piece, it.values, y); });
}

template <int N, class T>
__device__ void scan_bands(const T* __restrict__ x, float* maxima, float* sums, const Band<N>& band) {
    if (band.is_idle()) return;
    Running<T> lines[N];
    band.each([=](i64 at) { return Pack<T, N>::load(x + at); },
              [&](Pack<T, N> pack, i64) {
                  const Floats<N> values = pack.floats();
#pragma unroll
                  for (int i = 0; i < N; ++i) lines[i].add(Floats<1>{{values.lane[i]}});
              });
#pragma unroll
    for (int i = 0; i < N; ++i) {
        maxima[band.partial_of(i)] = lines[i].max;
        sums[band.partial_of(i)] = lines[i].sum;
    }
}

// Leaves each line's maximum and sum in the first band's place.
extern "C" __global__ void join_bands(float* maxima, float* sums, i64 bands, i64 lines) {
    const Column column(bands, lines);
    Running<float> own;
    column.each([&](i64 at) { own.join({maxima[at], sums[at]}); });
    const float max = reduce_column(Max(), own.max);
    const float sum = reduce_column(Sum(), own.sum_below(max));
    if (column.writes_result()) {
        maxima[column.index] = max;
        sums[column.index] = sum;
    }
}

template <int N, class T>
__device__ void normalize_bands(const T* __restrict__ x, T* __restrict__ y, const float* maxima, const float* sums,
                                const Band<N>& band) {
    if (band.is_idle()) return;
    Floats<N> max, scale;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        max.lane[i] = maxima[band.total_of(i)];
        scale.lane[i] = 1 / sums[band.total_of(i)];
    }
    const auto normalize = [](float value, float max, float scale) { return exp_for<T>(value - max) * scale; };
    band.each([=](i64 at) { return Pack<T, N>::load(x + at); },
              [&](Pack<T, N> pack, i64 at) { band.write(y + at, map(normalize, pack.floats(), max, scale)); });
}

#define SOFTMAX(T)                                                                                           \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                                \
    softmax_rows_##T(const T* __restrict__ x, T* __restrict__ y, i64 rows, i64 n) {                          \
        if (aligned(x, y, n * sizeof(T))) {                                                                  \
            softmax_rows<LANES<T>>(x, y, rows, n);                                                           \
        } else {                                                                                             \
            softmax_rows<1>(x, y, rows, n);                                                                  \
        }                                                                                                    \
    }                                                                                                        \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                                \
    softmax_row_tiles_##T(const T* x, T* y, i64 rows, i64 n) {                                               \
        softmax_staged(x, y, RowTile::of_block(rows, n));                                                    \
    }                                                                                                        \
    extern "C" __global__ void __launch_bounds__(MAX_COLUMN_THREADS)                                         \
    softmax_column_tiles_##T(const T* x, T* y, i64 outer, i64 n, i64 inner, i64 width, i64 slabs) {          \
        softmax_staged(x, y, ColumnTile<T>(blockIdx.x, outer, n, inner, width, slabs));                      \
    }                                                                                                        \
    extern "C" __global__ void                                                                               \
    scan_bands_##T(const T* x, float* maxima, float* sums, i64 outer, i64 n, i64 inner, i64 lanes) {         \
        if (lanes == 1) return scan_bands(x, maxima, sums, Band<1>(outer, n, inner));                        \
        scan_bands(x, maxima, sums, Band<LANES<T>>(outer, n, inner));                                        \
    }                                                                                                        \
    extern "C" __global__ void normalize_bands_##T(const T* x, T* y, const float* maxima, const float* sums, \
                                                   i64 outer, i64 n, i64 inner, i64 lanes) {                 \
        if (lanes == 1) return normalize_bands(x, y, maxima, sums, Band<1>(outer, n, inner));                \
        normalize_bands(x, y, maxima, sums, Band<LANES<T>>(outer, n, inner));                                \
    }                                                                                                        \
    extern "C" __global__ void __launch_bounds__(CREW_THREADS, 1)                                            \
    softmax_crews_##T(const T* x, T* y, float* board, const Strips strips) {                                 \
        softmax_by_crews(x, y, board, strips);                                                               \
    }

FOR_EACH_DTYPE(SOFTMAX)
