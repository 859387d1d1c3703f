// residual += x, then x = residual / sqrt(mean(residual^2) + eps) * weight, for each row of d elements.
#include "../../nn/cuda/crew.cuh"
#include "strides.cuh"

constexpr int HELD = 2;

template <int N, class T>
__device__ void add_rms_norm(T* __restrict__ x, const RowAxes& x_axes, T* __restrict__ residual,
                             const RowAxes& residual_axes, const T* __restrict__ weight, i64 rows, i64 d,
                             float eps) {
    const Row<N, HELD> row(rows, d);
    x += x_axes.offset_of(row.index);
    residual += residual_axes.offset_of(row.index);

    // All loads go out before the first one is needed.
    Pack<T, N> of_x[HELD], of_residual[HELD];
    row.each_held([&](int slot, unsigned at) {
        of_x[slot] = Pack<T, N>::load(x + at);
        of_residual[slot] = Pack<T, N>::load(residual + at);
    });

    // The norm is that of the residual as it is stored, so the sum is rounded first.
    float squares = 0;
    const auto add = [&](Floats<N> a, Floats<N> b, i64 at) {
        const Floats<N> sum = map([](float a, float b) { return float(T(a + b)); }, a, b);
        store(residual + at, sum);
        squares += fold(Sum(), map(Product(), sum, sum));
        return sum;
    };
    Floats<N> sums[HELD];
    row.each_held([&](int slot, unsigned at) { sums[slot] = add(of_x[slot].floats(), of_residual[slot].floats(), at); });
    row.each_of_rest([&](i64 at) { add(load<N>(x + at), load<N>(residual + at), at); });
    const float scale = rsqrtf(reduce_row(Sum(), squares, 0) / d + eps);

    const auto write = [&](Floats<N> sum, i64 at) {
        store(x + at, map([=](float sum, float weight) { return sum * scale * weight; }, sum, load<N>(weight + at)));
    };
    row.each_held([&](int slot, unsigned at) { write(sums[slot], at); });
    row.each_of_rest([&](i64 at) { write(load<N>(residual + at), at); });
}

// A tile's rows of one tensor, in shared memory. Rows with no gaps between them move as one span.
template <class T>
struct StagedRows {
    T *global, *shared, *own_row;
    unsigned count;
    Team team;

    __device__ StagedRows(Stage& stage, const RowTile& tile, T* tensor, const RowAxes& axes) {
        const bool is_gapless = axes.count <= 1 && axes.stride[0] == tile.width && tile.width == tile.length;
        const unsigned row_bytes = Stage::room<T>(tile.width);
        global = tensor + axes.offset_of(tile.first + (is_gapless ? 0 : threadIdx.y)) + tile.left;
        count = is_gapless ? tile.count : tile.has_row() ? tile.width : 0;
        team = is_gapless ? Team::block() : Team::row();
        shared = Stage{stage.used + (is_gapless ? 0 : threadIdx.y * row_bytes)}.like(global, count);
        own_row = shared + (is_gapless ? threadIdx.y * tile.width : 0);
        stage.used += blockDim.y * row_bytes;
        fetch(shared, global, count, team);
    }

    __device__ void put_back() const { put(global, shared, count, team); }
};

template <class T>
struct Tensors {
    T *x, *residual;
    const T* weight;
    const RowAxes &x_axes, &residual_axes;
};

// A RowTile or a RowPiece, on its way into shared memory. Its rows share one reading of the weight.
template <class T, class Tile>
struct Fetched {
    Tile tile;
    StagedRows<T> xs, residuals;

    __device__ Fetched(Stage& stage, const Tile& tile, const Tensors<T>& all)
        : tile(tile), xs(stage, tile, all.x, all.x_axes), residuals(stage, tile, all.residual, all.residual_axes) {}

    template <int N>
    __device__ void add_and_normalize(const T* weights, float eps) const {
        T *x = xs.own_row, *residual = residuals.own_row;
        float squares = 0;
        tile.template each_pack<N>([&](unsigned, unsigned at) {
            const auto add = [](float a, float b) { return float(T(a + b)); };
            const Floats<N> sum = map(add, load<N>(x + at), load<N>(residual + at));
            store(residual + at, sum);
            squares += fold(Sum(), map(Product(), sum, sum));
        });
        const float scale = rsqrtf(tile.reduce(Sum(), squares, 0) / tile.length + eps);
        const auto normalize = [=](float sum, float weight) { return sum * scale * weight; };
        tile.template each_pack<N>([&](unsigned, unsigned at) {
            store(x + at, map(normalize, load<N>(residual + at), load<N>(weights + at)));
        });
    }

    __device__ void write_results(const Tensors<T>& all, const T* weights, float eps) const {
        const i64 steps = tile.length | all.x_axes.stride_bits | all.residual_axes.stride_bits;
        if (aligned(all.x, all.residual, all.weight, steps * sizeof(T))) {
            add_and_normalize<LANES<T>>(weights, eps);
        } else {
            add_and_normalize<1>(weights, eps);
        }
        __syncthreads();
        xs.put_back();
        residuals.put_back();
    }
};

template <class T>
__device__ void add_rms_norm_staged(const Tensors<T>& all, const RowTile& tile, float eps) {
    Stage stage;
    const Fetched<T, RowTile> fetched(stage, tile, all);
    const T* weights = stage.fetch(all.weight, tile.width);
    wait_for_fetches();
    fetched.write_results(all, weights, eps);
}

#define ADD_RMS_NORM(T)                                                                            \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                      \
    add_rms_norm_##T(T* __restrict__ x, const RowAxes x_axes, T* __restrict__ residual,            \
                     const RowAxes residual_axes, const T* __restrict__ weight, i64 rows, i64 d,   \
                     float eps) {                                                                  \
        const i64 steps = d | x_axes.stride_bits | residual_axes.stride_bits;                      \
        if (aligned(x, residual, weight, steps * sizeof(T))) {                                     \
            add_rms_norm<LANES<T>>(x, x_axes, residual, residual_axes, weight, rows, d, eps);      \
        } else {                                                                                   \
            add_rms_norm<1>(x, x_axes, residual, residual_axes, weight, rows, d, eps);             \
        }                                                                                          \
    }                                                                                              \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                      \
    add_rms_norm_tiles_##T(T* x, const RowAxes x_axes, T* residual, const RowAxes residual_axes,   \
                           const T* weight, i64 rows, i64 d, float eps) {                          \
        const RowTile tile = RowTile::of_block(rows, d);                                           \
        add_rms_norm_staged<T>({x, residual, weight, x_axes, residual_axes}, tile, eps);           \
    }                                                                                              \
    extern "C" __global__ void __launch_bounds__(CREW_THREADS, 1)                                  \
    add_rms_norm_crews_##T(T* x, const RowAxes x_axes, T* residual, const RowAxes residual_axes,   \
                           const T* weight, float* board, i64 rows, i64 d, i64 width, float eps) { \
        const Tensors<T> all = {x, residual, weight, x_axes, residual_axes};                       \
        norm_by_crews<Fetched<T, RowPiece>>(all, board, rows, d, width, eps);                      \
    }

FOR_EACH_DTYPE(ADD_RMS_NORM)
