// With g = grad_y * weight and n = x * rstd:
//
//     grad_x = rstd * (g - n * mean(g * n))
//     grad_weight = the sum over rows of grad_y * n
//
// That sum is taken in two steps, not with atomics, so that every run gives the same bits. Rows that fit in
// the shared memory of a block or a crew are read once for both gradients. Longer ones are read once for each.
#include "column.cuh"
#include "crew.cuh"

constexpr int HELD = 2;

template <int N, class T>
__device__ void input_gradient(const T* __restrict__ grad_y, const T* __restrict__ x,
                               const T* __restrict__ weight, const float* __restrict__ rstd,
                               T* __restrict__ grad_x, i64 rows, i64 d) {
    const Row<N, HELD> row(rows, d);
    grad_y += row.start;
    x += row.start;
    grad_x += row.start;
    const float scale = row.index < rows ? rstd[row.index] : 0;

    struct Terms {
        Floats<N> g, n;
    };
    const auto read = [&](i64 at) {
        Terms terms{load<N>(grad_y + at), load<N>(x + at)};
        if (weight) terms.g = map(Product(), terms.g, load<N>(weight + at));
        terms.n = map([=](float value) { return value * scale; }, terms.n);
        return terms;
    };
    Terms held[HELD];
    row.each_held([&](int slot, unsigned at) { held[slot] = read(at); });

    float dot = 0;
    const auto add = [&](Terms terms) { dot += fold(Sum(), map(Product(), terms.g, terms.n)); };
    row.each_held([&](int slot, unsigned) { add(held[slot]); });
    row.each_of_rest([&](i64 at) { add(read(at)); });
    const float mean = reduce_row(Sum(), dot, 0) / d;

    const auto write = [&](Terms terms, i64 at) {
        const auto gradient = [=](float g, float n) { return scale * (g - n * mean); };
        store(grad_x + at, map(gradient, terms.g, terms.n));
    };
    row.each_held([&](int slot, unsigned at) { write(held[slot], at); });
    row.each_of_rest([&](i64 at) { write(read(at), at); });
}

// Sums the rows of each of gridDim.y interleaved bands into one row of `partial`.
template <class T>
__device__ void sum_bands(const T* __restrict__ grad_y, const T* __restrict__ x,
                          const float* __restrict__ rstd, float* __restrict__ partial, i64 rows,
                          i64 d) {
    const i64 column = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= d) return;
    constexpr int BATCH = 8;
    float sum = 0;
#pragma unroll 1
    for (i64 first = blockIdx.y; first < rows; first += BATCH * gridDim.y) {
        // A batch of loads goes out before the first is needed.
        float terms[BATCH][3] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const i64 row = first + i * gridDim.y;
            if (row >= rows) continue;
            terms[i][0] = grad_y[row * d + column];
            terms[i][1] = x[row * d + column];
            terms[i][2] = rstd[row];
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) sum += terms[i][0] * (terms[i][1] * terms[i][2]);
    }
    partial[blockIdx.y * d + column] = sum;
}

// weight, grad_x and grad_weight may be null. A band of rows leaves its sums in a row of `partial`. A lone band has the
// whole sum, and needs no `partial`.
template <class T>
struct Tensors {
    const T *grad_y, *x, *weight;
    const float* rstd;
    T *grad_x, *grad_weight;
    float* partial;
};

// What a block keeps for its columns, from one tile of its band to the next.
template <class T>
struct Columns {
    unsigned left, width;
    const T* weights;
    float* sums;

    __device__ Columns(Stage& kept, const RowTile& tile, const T* weight)
        : left(tile.left), width(tile.width), weights(tile.fetch_columns(kept, weight)),
          sums(kept.like<float>(nullptr, width)) {
        each([&](unsigned column) { sums[column] = 0; });
    }

    template <class F>
    __device__ void each(F f) const {
        const Team team = Team::block();
#pragma unroll 1
        for (unsigned column = team.rank; column < width; column += team.size) f(column);
    }

    __device__ void write_sums(const Tensors<T>& all, i64 band, i64 d) const {
        if (all.partial) {
            each([&](unsigned column) { all.partial[band * d + left + column] = sums[column]; });
        } else if (all.grad_weight) {
            each([&](unsigned column) { all.grad_weight[left + column] = T(sums[column]); });
        }
    }
};

// A RowTile or a RowPiece, on its way into shared memory.
template <class T, class Tile>
struct Fetched {
    Tile tile;
    T* gradients;
    const T* values;
    const float* scales;

    __device__ Fetched(Stage stage, const Tile& tile, const Tensors<T>& all)
        : tile(tile),
          gradients(tile.fetch(stage, all.grad_y)),
          values(tile.fetch(stage, all.x)),
          scales(stage.fetch(all.rstd + tile.first, tile.rows)) {}

    // Turns grad_y into grad_x.
    template <int N>
    __device__ void differentiate(const T* weights, bool has_weight) const {
        const float scale = tile.has_row() ? scales[threadIdx.y] : 0;
        const auto g_at = [&](unsigned at, unsigned column) {
            const Floats<N> grad_y = load<N>(gradients + at);
            return has_weight ? map(Product(), grad_y, load<N>(weights + column)) : grad_y;
        };
        const auto n_at = [&](unsigned at) { return map([=](float x) { return x * scale; }, load<N>(values + at)); };
        float dot = 0;
        tile.template each_pack<N>([&](unsigned at, unsigned column) {
            dot += fold(Sum(), map(Product(), g_at(at, column), n_at(at)));
        });
        const float mean = tile.reduce(Sum(), dot, 0) / tile.length;
        tile.template each_pack<N>([&](unsigned at, unsigned column) {
            const auto gradient = [=](float g, float n) { return scale * (g - n * mean); };
            store(gradients + at, map(gradient, g_at(at, column), n_at(at)));
        });
    }

    __device__ void use(const Tensors<T>& all, const Columns<T>& columns) const {
        if (all.grad_weight) {
            columns.each([&](unsigned column) {
#pragma unroll 1
                for (unsigned row = 0, at = column; row < tile.rows; ++row, at += tile.pitch) {
                    columns.sums[column] += float(gradients[at]) * (float(values[at]) * scales[row]);
                }
            });
            __syncthreads();
        }
        if (!all.grad_x) return;
        if (aligned(all.grad_y, all.x, all.weight, tile.length * sizeof(T))) {
            differentiate<LANES<T>>(columns.weights, all.weight);
        } else {
            differentiate<1>(columns.weights, all.weight);
        }
        __syncthreads();
        tile.put(all.grad_x, gradients);
    }
};

// A block takes a band of neighbouring rows, tile by tile.
template <class T>
__device__ void both_gradients(const Tensors<T>& all, i64 rows, unsigned d, i64 band_rows) {
    Stage kept;
    const Columns<T> columns(kept, RowTile(0, rows, d), all.weight);
    const i64 end = min(rows, (blockIdx.x + 1) * band_rows);
#pragma unroll 1
    for (i64 first = blockIdx.x * band_rows; first < end; first += blockDim.y) {
        const Fetched<T, RowTile> fetched(kept, RowTile(first, end, d), all);
        wait_for_fetches();
        fetched.use(all, columns);
        __syncthreads();
    }
    // With no rows, the weight is still on its way.
    wait_for_fetches();
    columns.write_sums(all, blockIdx.x, d);
}

// A crew's tiles are its band.
template <class T>
__device__ void both_by_crews(const Tensors<T>& all, float* board, i64 rows, i64 d, unsigned width) {
    const auto piece = [&](i64 tile) { return RowPiece(board, tile, rows, d, width); };
    Stage kept;
    const Columns<T> columns(kept, piece(0), all.weight);
    each_round(RowPiece::tiles(rows), kept,
               [&](Stage stage, i64 tile) { return Fetched<T, RowPiece>(stage, piece(tile), all); },
               [&](const auto& fetched) { fetched.use(all, columns); });
    columns.write_sums(all, blockIdx.y, d);
}

#define RMS_NORM_BACKWARD(T)                                                                       \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                      \
    input_gradient_##T(const T* __restrict__ grad_y, const T* __restrict__ x,                      \
                       const T* __restrict__ weight, const float* __restrict__ rstd,               \
                       T* __restrict__ grad_x, i64 rows, i64 d) {                                  \
        if (aligned(grad_y, x, weight, grad_x, d * sizeof(T))) {                                   \
            input_gradient<LANES<T>>(grad_y, x, weight, rstd, grad_x, rows, d);                    \
        } else {                                                                                   \
            input_gradient<1>(grad_y, x, weight, rstd, grad_x, rows, d);                           \
        }                                                                                          \
    }                                                                                              \
    extern "C" __global__ void sum_bands_##T(const T* grad_y, const T* x, const float* rstd,       \
                                             float* partial, i64 rows, i64 d) {                    \
        sum_bands(grad_y, x, rstd, partial, rows, d);                                              \
    }                                                                                              \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS)                                      \
    both_gradients_##T(const T* grad_y, const T* x, const T* weight, const float* rstd,            \
                       T* grad_x, T* grad_weight, float* partial, i64 rows, i64 d, i64 band) {     \
        both_gradients<T>({grad_y, x, weight, rstd, grad_x, grad_weight, partial}, rows, d, band); \
    }                                                                                              \
    extern "C" __global__ void                                                                     \
    weight_gradient_##T(const float* partial, T* grad_weight, i64 bands, i64 d) {                  \
        const Column column(bands, d);                                                             \
        const float sum = column.sum(partial);                                                     \
        if (column.writes_result()) grad_weight[column.index] = T(sum);                            \
    }                                                                                              \
    extern "C" __global__ void __launch_bounds__(CREW_THREADS, 1)                                  \
    both_by_crews_##T(const T* grad_y, const T* x, const T* weight, const float* rstd, T* grad_x,  \
                      T* grad_weight, float* partial, float* board, i64 rows, i64 d, i64 width) {  \
        const Tensors<T> all = {grad_y, x, weight, rstd, grad_x, grad_weight, partial};            \
        both_by_crews(all, board, rows, d, width);                                                 \
    }

FOR_EACH_DTYPE(RMS_NORM_BACKWARD)
