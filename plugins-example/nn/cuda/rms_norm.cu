// y = x * rstd * weight for each row of d elements, where rstd = 1 / sqrt(mean(x^2) + eps).
// weight and rstd may be null.
#include "crew.cuh"

constexpr int HELD = 4;

template <int N, class T>
__device__ void rms_norm(const T* __restrict__ x, const T* __restrict__ weight, T* __restrict__ y,
                         float* __restrict__ rstd, i64 rows, i64 d, float eps) {
    const Row<N, HELD> row(rows, d);
    x += row.start;
    y += row.start;

    // All loads go out before the first one is needed.
    Pack<T, N> held[HELD];
    row.each_held([&](int slot, unsigned at) { held[slot] = Pack<T, N>::load(x + at); });

    float squares = 0;
    const auto add = [&](Floats<N> values) { squares += fold(Sum(), map(Product(), values, values)); };
    row.each_held([&](int slot, unsigned) { add(held[slot].floats()); });
    row.each_of_rest([&](i64 at) { add(load<N>(x + at)); });
    const float scale = rsqrtf(reduce_row(Sum(), squares, 0) / d + eps);
    if (rstd && threadIdx.x == 0 && row.index < rows) rstd[row.index] = scale;

    const auto write = [&](Floats<N> values, i64 at) {
        values = map([=](float value) { return value * scale; }, values);
        store(y + at, weight ? map(Product(), values, load<N>(weight + at)) : values);
    };
    row.each_held([&](int slot, unsigned at) { write(held[slot].floats(), at); });
    row.each_of_rest([&](i64 at) { write(load<N>(x + at), at); });
}

template <class T>
struct Tensors {
    const T *x, *weight;
    T* y;
    float* rstd;
};

// A RowTile or a RowPiece, on its way into shared memory. Its rows share one reading of the weight.
template <class T, class Tile>
struct Fetched {
    Tile tile;
    T* values;
    float* scales;

    __device__ Fetched(Stage stage, const Tile& tile, const Tensors<T>& all)
        : tile(tile), values(tile.fetch(stage, all.x)), scales(stage.like(all.rstd + tile.first, blockDim.y)) {}

    template <int N>
    __device__ void normalize(const T* weights, bool has_weight, float eps) const {
        float squares = 0;
        tile.template each_pack<N>([&](unsigned at, unsigned) {
            const Floats<N> x = load<N>(values + at);
            squares += fold(Sum(), map(Product(), x, x));
        });
        const float scale = rsqrtf(tile.reduce(Sum(), squares, 0) / tile.length + eps);
        if (threadIdx.x == 0) scales[threadIdx.y] = scale;
        tile.template each_pack<N>([&](unsigned at, unsigned column) {
            const Floats<N> scaled = map([=](float value) { return value * scale; }, load<N>(values + at));
            store(values + at, has_weight ? map(Product(), scaled, load<N>(weights + column)) : scaled);
        });
    }

    __device__ void write_results(const Tensors<T>& all, const T* weights, float eps) const {
        if (aligned(all.x, all.weight, tile.length * sizeof(T))) {
            normalize<LANES<T>>(weights, all.weight, eps);
        } else {
            normalize<1>(weights, all.weight, eps);
        }
        __syncthreads();
        tile.put(all.y, values);
        if (all.rstd && tile.left == 0) put(all.rstd + tile.first, scales, tile.rows, Team::block());
    }
};

template <class T>
__device__ void rms_norm_staged(const Tensors<T>& all, const RowTile& tile, float eps) {
    Stage stage;
    const T* weights = tile.fetch_columns(stage, all.weight);
    const Fetched<T, RowTile> fetched(stage, tile, all);
    wait_for_fetches();
    fetched.write_results(all, weights, eps);
}

#define RMS_NORM(T)                                                                                   \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                         \
    rms_norm_##T(const T* __restrict__ x, const T* __restrict__ weight, T* __restrict__ y,            \
                 float* __restrict__ rstd, i64 rows, i64 d, float eps) {                              \
        if (aligned(x, weight, y, d * sizeof(T))) {                                                   \
            rms_norm<LANES<T>>(x, weight, y, rstd, rows, d, eps);                                     \
        } else {                                                                                      \
            rms_norm<1>(x, weight, y, rstd, rows, d, eps);                                            \
        }                                                                                             \
    }                                                                                                 \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                         \
    rms_norm_tiles_##T(const T* x, const T* weight, T* y, float* rstd, i64 rows, i64 d, float eps) {  \
        rms_norm_staged<T>({x, weight, y, rstd}, RowTile::of_block(rows, d), eps);                    \
    }                                                                                                 \
    extern "C" __global__ void __launch_bounds__(CREW_THREADS, 1)                                     \
    rms_norm_crews_##T(const T* x, const T* weight, T* y, float* rstd, float* board, i64 rows, i64 d, \
                       i64 width, float eps) {                                                        \
        const Tensors<T> all = {x, weight, y, rstd};                                                  \
        norm_by_crews<Fetched<T, RowPiece>>(all, board, rows, d, width, eps);                         \
    }

FOR_EACH_DTYPE(RMS_NORM)
