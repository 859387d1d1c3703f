// c = a x b, for a CSR matrix a [m, k] and a dense b [k, n].
//
// a's structure is not trusted. A kernel cannot report an error without a synchronization, so a
// row with an offset or an index out of range becomes NaN.

using i64 = long long;

__device__ inline float not_a_number() { return __int_as_float(0x7fc00000); }

template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
    T lane[N];
};

// A thread sums a few neighbouring columns of one row of c, so neighbouring threads share a's entries and read b in
// whole lines. Each entry reads its row of b, and any reuse is left to the caches.
template <int N, class T, class Index>
__device__ void spmm(const Index* __restrict__ offsets, const Index* __restrict__ columns,
                     const T* __restrict__ values, const T* __restrict__ b, T* __restrict__ c,
                     i64 entries, i64 m, i64 k, i64 n) {
    const i64 packs = n / N, threads = (i64)gridDim.x * blockDim.x;
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < m * packs; i += threads) {
        const i64 row = i / packs, left = i % packs * N;
        const i64 begin = offsets[row];
        i64 end = offsets[row + 1];
        bool valid = 0 <= begin && begin <= end && end <= entries;
        if (!valid) end = begin;

        Pack<T, N> sum = {};
#pragma unroll 4
        for (i64 entry = begin; entry < end; ++entry) {
            const i64 column = columns[entry];
            const T value = values[entry];
            const bool inside = 0 <= column && column < k;
            valid &= inside;
            Pack<T, N> from_b = {};
            if (inside) from_b = *reinterpret_cast<const Pack<T, N>*>(b + column * n + left);
#pragma unroll
            for (int j = 0; j < N; ++j) sum.lane[j] += value * from_b.lane[j];
        }
#pragma unroll
        for (int j = 0; j < N; ++j) sum.lane[j] = valid ? sum.lane[j] : not_a_number();
        *reinterpret_cast<Pack<T, N>*>(c + row * n + left) = sum;
    }
}

constexpr int STRIP_THREADS = 512, WARP = 32, COLUMNS_OF_LANE = 4, ROWS_OF_WARP = 8;
constexpr unsigned ALL_LANES = 0xffffffff;

// A lane's columns of a row in global memory, shifted so that each of the warp's accesses starts at a sector. Those
// that would lie before the row wrap round, and so are past its end.
template <class T>
struct Lane {
    unsigned first;

    __device__ explicit Lane(const T* row) : first(threadIdx.x % WARP - (size_t)row % 32 / sizeof(T)) {}

    // Calls f(slot, column).
    template <class F>
    __device__ void each(unsigned width, F f) const {
#pragma unroll
        for (int slot = 0; slot < COLUMNS_OF_LANE; ++slot) {
            if (first + slot * WARP < width) f(slot, first + slot * WARP);
        }
    }
};

// Neighbouring entries of a, one in each lane. They may be of several rows.
template <class T, class Index>
struct Window {
    i64 start = 0, end = 0;
    // Negative if it is out of range.
    int column = 0;
    T value = 0;

    __device__ void move_to(i64 entry, i64 limit, const Index* columns, const T* values, i64 k) {
        start = entry / 8 * 8;
        end = min(start + WARP, limit);
        const i64 own = start + threadIdx.x % WARP;
        if (own >= end) return;
        const i64 given = columns[own];
        column = 0 <= given && given < k ? given : -1;
        value = values[own];
    }
};

extern __shared__ double dynamic_shared[];

// All of a thread's copies are in flight at once, until wait_for_fetches.
template <class T>
__device__ void fetch(T* shared, const T* global) {
    const unsigned to = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(__cvta_generic_to_global(global)),
                 "n"(sizeof(T))
                 : "memory");
}

__device__ inline void wait_for_fetches() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// For a b whose rows are each used often. A block keeps a strip of b's columns in shared memory (blockIdx.x), and
// computes those for a band of rows (blockIdx.y). A warp takes a few neighbouring rows at a time.
template <class T, class Index>
__device__ void spmm_strips(const Index* __restrict__ offsets, const Index* __restrict__ columns,
                            const T* __restrict__ values, const T* __restrict__ b, T* __restrict__ c, i64 entries,
                            i64 m, i64 k, i64 n, i64 most_width, i64 band_rows) {
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const i64 left = blockIdx.x * most_width;
    const unsigned width = min(n - left, most_width);
    T* strip = reinterpret_cast<T*>(dynamic_shared);
#pragma unroll 1
    for (unsigned row = warp; row < k; row += STRIP_THREADS / WARP) {
        const T* from = b + row * n + left;
        Lane<T>(from).each(width, [=](int, unsigned column) { fetch(strip + row * width + column, from + column); });
    }
    wait_for_fetches();

    const i64 band_end = min(m, (blockIdx.y + 1) * band_rows);
    const i64 step = STRIP_THREADS / WARP * ROWS_OF_WARP;
#pragma unroll 1
    for (i64 first = blockIdx.y * band_rows + warp * ROWS_OF_WARP; first < band_end; first += step) {
        const int rows = min(band_end - first, (i64)ROWS_OF_WARP);
        const Index offset = lane <= rows ? offsets[first + lane] : 0;
        const i64 last_end = min((i64)__shfl_sync(ALL_LANES, offset, rows), entries);
        Window<T, Index> window;
#pragma unroll 1
        for (int row = 0; row < rows; ++row) {
            i64 entry = __shfl_sync(ALL_LANES, offset, row);
            const i64 end = __shfl_sync(ALL_LANES, offset, row + 1);
            bool valid = 0 <= entry && entry <= end && end <= entries;
            T* to = c + (first + row) * n + left;
            const Lane<T> own(to);
            T sums[COLUMNS_OF_LANE] = {};
            while (valid && entry < end) {
                if (entry < window.start || entry >= window.end) {
                    window.move_to(entry, max(end, last_end), columns, values, k);
                }
                const int last = min(end, window.end) - window.start;
#pragma unroll 4
                for (int holder = entry - window.start; holder < last; ++holder) {
                    const int of_b = __shfl_sync(ALL_LANES, window.column, holder);
                    const T value = __shfl_sync(ALL_LANES, window.value, holder);
                    valid &= of_b >= 0;
                    const T* from = strip + max(of_b, 0) * width;
                    own.each(width, [&](int slot, unsigned column) { sums[slot] += value * from[column]; });
                }
                entry = window.start + last;
            }
            own.each(width, [&](int slot, unsigned column) { to[column] = valid ? sums[slot] : not_a_number(); });
        }
    }
}

constexpr int NARROW_THREADS = 512, STAGED_ENTRIES = 2048;

// For a b that is too narrow to give each lane a column, and fits in shared memory. The blocks take tiles of rows in
// turn, with a thread for each element of c. A tile's entries pass through shared memory too, so they are read in order.
template <class T, class Index>
__device__ void spmm_narrow(const Index* __restrict__ offsets, const Index* __restrict__ columns,
                            const T* __restrict__ values, const T* __restrict__ b, T* __restrict__ c, i64 entries, i64 m,
                            i64 k, unsigned n) {
    // The gaps keep rows of equal lengths in different banks.
    const auto place_of = [](unsigned entry) { return entry + entry / WARP; };
    __shared__ Index staged_columns[STAGED_ENTRIES + STAGED_ENTRIES / WARP];
    __shared__ T staged_values[STAGED_ENTRIES + STAGED_ENTRIES / WARP];
    __shared__ Index staged_offsets[NARROW_THREADS + 1];
    T* whole_b = reinterpret_cast<T*>(dynamic_shared);
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < k * n; at += NARROW_THREADS) fetch(whole_b + at, b + at);

    // So many that each tile starts at a sector.
    const unsigned tile_rows = NARROW_THREADS / n / 8 * 8, row = threadIdx.x / n, left = threadIdx.x % n;
#pragma unroll 1
    for (i64 first = (i64)blockIdx.x * tile_rows; first < m; first += (i64)gridDim.x * tile_rows) {
        const unsigned rows = min(m - first, (i64)tile_rows);
        __syncthreads();
#pragma unroll 1
        for (unsigned at = threadIdx.x; at <= rows; at += NARROW_THREADS) fetch(staged_offsets + at, offsets + first + at);
        wait_for_fetches();
        const i64 begin = row < rows ? staged_offsets[row] : -1, end = row < rows ? staged_offsets[row + 1] : -1;
        const bool has_entries = 0 <= begin && begin <= end && end <= entries;
        i64 least = staged_offsets[0], most = staged_offsets[rows];
        if (__syncthreads_or(row < rows && !has_entries)) {
            // Some offset is wrong, so the others may be in any order.
            least = entries;
            most = 0;
#pragma unroll 1
            for (unsigned at = 0; at <= rows; ++at) {
                const i64 offset = staged_offsets[at];
                if (offset < 0 || offset > entries) continue;
                least = min(least, offset);
                most = max(most, offset);
            }
        }

        bool valid = has_entries;
        T sum = 0;
#pragma unroll 1
        for (i64 start = least / 8 * 8; start < most; start += STAGED_ENTRIES) {
            const unsigned count = min(most - start, (i64)STAGED_ENTRIES);
#pragma unroll 1
            for (unsigned at = threadIdx.x; at < count; at += NARROW_THREADS) {
                fetch(staged_columns + place_of(at), columns + start + at);
                fetch(staged_values + place_of(at), values + start + at);
            }
            wait_for_fetches();
            const auto clamped = [=](i64 entry) { return has_entries ? max(min(entry - start, (i64)count), 0ll) : 0; };
#pragma unroll 4
            for (unsigned at = clamped(begin), last = clamped(end); at < last; ++at) {
                const i64 column = staged_columns[place_of(at)];
                const bool inside = 0 <= column && column < k;
                valid &= inside;
                if (inside) sum += staged_values[place_of(at)] * whole_b[column * n + left];
            }
            __syncthreads();
        }
        if (row < rows) c[first * n + threadIdx.x] = valid ? sum : not_a_number();
    }
}

#define SPMM(types, T, Index)                                                                                       \
    extern "C" __global__ void                                                                                      \
    spmm_##types(const Index* offsets, const Index* columns, const T* values, const T* b, T* c, i64 entries,        \
                 i64 m, i64 k, i64 n) {                                                                             \
        if (((size_t)b | (size_t)c | n * sizeof(T)) % 16 == 0) {                                                    \
            spmm<16 / sizeof(T)>(offsets, columns, values, b, c, entries, m, k, n);                                 \
        } else {                                                                                                    \
            spmm<1>(offsets, columns, values, b, c, entries, m, k, n);                                              \
        }                                                                                                           \
    }                                                                                                               \
    extern "C" __global__ void __launch_bounds__(STRIP_THREADS)                                                     \
    spmm_strips_##types(const Index* offsets, const Index* columns, const T* values, const T* b, T* c, i64 entries, \
                        i64 m, i64 k, i64 n, i64 width, i64 band_rows) {                                            \
        spmm_strips(offsets, columns, values, b, c, entries, m, k, n, width, band_rows);                            \
    }                                                                                                               \
    extern "C" __global__ void __launch_bounds__(NARROW_THREADS)                                                    \
    spmm_narrow_##types(const Index* offsets, const Index* columns, const T* values, const T* b, T* c, i64 entries, \
                        i64 m, i64 k, i64 n) {                                                                      \
        spmm_narrow(offsets, columns, values, b, c, entries, m, k, n);                                              \
    }

SPMM(f32_i32, float, int)
SPMM(f32_i64, float, i64)
SPMM(f64_i32, double, int)
SPMM(f64_i64, double, i64)
