// Attention of one query for each sequence, over keys and values that lie in blocks of a cache.
//
// A bundle is up to HEADS query heads that share a KV head, and reads each key and value once for them all. The
// blockDim.x lanes of a team hold a pack of columns each, and a bundle's teams (threadIdx.y) take tokens in turn. Each team
// keeps a running softmax, and those are merged at the end. A thread block has one bundle, or with a StagedCache several
// (threadIdx.z).
//
//   blockIdx.x   the sequence, its KV heads, and which of their bundles
//   blockIdx.y   the part of the sequence. With several parts, `merge_parts` joins their results.
//   blockIdx.z   the tile of the result's columns, for a head that is wider than one team
//
// A sequence whose length or one of whose blocks is out of range gets NaN.
#pragma once

#include "paged_cache.cuh"

// How many tokens a team loads at once.
constexpr int BATCH = 4;
constexpr float LOWEST = -3.402823466e38f;

// One column of a softmax-weighted sum over some tokens. Each weight is exp(score - max).
struct Partial {
    float max, total, sum;
};

// What the parts of the sequences leave: `sums` is [rows of y, parts, d], and `scales` is [rows of y, parts, tiles].
struct Parts {
    float* sums;
    float2* scales;
};

// Joins the partial sums `part(0)` to `part(count - 1)`.
template <class T, class F>
__device__ Partial merge(unsigned count, F part) {
    Partial merged = {LOWEST, 0, 0};
#pragma unroll 1
    for (unsigned i = 0; i < count; ++i) merged.max = fmaxf(merged.max, part(i).max);
#pragma unroll 1
    for (unsigned i = 0; i < count; ++i) {
        const Partial each = part(i);
        const float weight = exp_for<T>(each.max - merged.max);
        merged.total += weight * each.total;
        merged.sum += weight * each.sum;
    }
    return merged;
}

template <class T>
__device__ T finish(Partial whole, int length) {
    return T(length == 0 ? 0 : whole.sum / whole.total);
}

template <int N>
__device__ float dot(const Floats<N>& a, const Floats<N>& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += a.lane[i] * b.lane[i];
    return sum;
}

// A lane's N columns of a tile, as one aligned pack or one element.
template <class T, int N>
struct Packed {
    using Values = Pack<T, N>;

    static __device__ unsigned column(int i) { return threadIdx.x * N + i; }
    static __device__ Values load(const T* tile, i64) { return Values::load(tile + column(0)); }
};

// A lane's N columns of a tile, a team's width apart. At any alignment, the team reads neighbouring elements at once.
template <class T, int N>
struct Spread {
    struct Values {
        T lane[N];

        __device__ Floats<N> floats() const {
            Floats<N> values;
#pragma unroll
            for (int i = 0; i < N; ++i) values.lane[i] = lane[i];
            return values;
        }
    };

    static __device__ unsigned column(int i) { return threadIdx.x + i * blockDim.x; }
    static __device__ Values load(const T* tile, i64 width) {
        Values values;
#pragma unroll
        for (int i = 0; i < N; ++i) values.lane[i] = column(i) < width ? tile[column(i)] : T(0.0f);
        return values;
    }
};

// One lane's columns of a team's softmax, for one head.
template <int N, class T>
struct Running {
    float max = LOWEST, total = 0;
    Floats<N> sum = {};

    template <class Values>
    __device__ void add(const float (&scores)[BATCH], const Values (&values)[BATCH]) {
        const float before = max;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) max = fmaxf(max, scores[i]);
        const float shrink = exp_for<T>(before - max);
        total *= shrink;
        sum = map([=](float sum) { return sum * shrink; }, sum);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const float weight = exp_for<T>(scores[i] - max);
            total += weight;
            sum = map([=](float sum, float value) { return sum + weight * value; }, sum, values[i].floats());
        }
    }
};

// The heads that a thread works for.
template <int HEADS, bool IS_STAGED>
struct Bundle {
    i64 sequence, first_head;
    KvHeads kv;
    // No heads, if the thread block has more bundles than it needs.
    int heads;
    // The bundle's threads, and how many come before them in the block.
    Team members;
    unsigned before;

    __device__ explicit Bundle(const Problem& p) {
        const unsigned bundles = (p.group + HEADS - 1) / HEADS, kv_heads = p.kv_heads;
        const unsigned own_bundles = IS_STAGED ? p.staged_bundles : 1, own_heads = IS_STAGED ? p.staged_heads : 1;
        const unsigned across = (bundles + own_bundles - 1) / own_bundles, down = (kv_heads + own_heads - 1) / own_heads;
        const unsigned number = IS_STAGED ? threadIdx.z : 0, first_kv = blockIdx.x / across % down * own_heads;
        const i64 in_group = (i64)(blockIdx.x % across * own_bundles + number % own_bundles) * HEADS;
        sequence = blockIdx.x / across / down;
        kv = {first_kv, min(own_heads, kv_heads - first_kv), number / own_bundles};
        first_head = (kv.first + kv.own) * p.group + in_group;
        heads = IS_STAGED && kv.own >= kv.count ? 0 : max(min(p.group - in_group, (i64)HEADS), 0ll);
        members = Team::block();
        before = number * members.size;
    }
};

template <class Cache, class Columns, int N, int HEADS, class T>
__device__ void attend(const T* __restrict__ q, const T* __restrict__ keys, const T* __restrict__ values,
                       const int* __restrict__ tables, const int* __restrict__ lengths, T* __restrict__ y, Parts parts,
                       const Problem& p, float scale) {
    const float infinity = __uint_as_float(0x7f800000), not_a_number = __uint_as_float(0x7fffffff);
    const Bundle<HEADS, Cache::IS_STAGED> bundle(p);
    const unsigned tile_width = blockDim.x * N;
    const i64 tile = (i64)blockIdx.z * tile_width, column = tile + Columns::column(0);
    const bool has_columns = bundle.heads > 0 && column < p.d;
    const auto own_columns = [&](const T* row) { return Columns::load(row + tile, p.d - tile); };
    q += bundle.sequence * p.q.token + bundle.first_head * p.q.head;

    const int length = lengths[bundle.sequence];
    // A length has 31 bits, so this clamp changes no quotient.
    const unsigned block_size = min(p.block_size, 1ll << 31);
    const bool fits = length == 0 || (length > 0 && block_size > 0 && (length - 1) / block_size < p.table_width);
    const unsigned tokens = fits ? length : 0, per_part = (tokens + gridDim.y - 1) / gridDim.y;
    const unsigned begin = blockIdx.y * per_part, end = min(begin + per_part, tokens);
    Cache cache(p, keys, values, bundle.kv, tables + bundle.sequence * p.table_stride, block_size, end);

    // The first team reads the queries for all, and hands them over where the sums will go.
    __shared__ float maxes[HEADS][THREADS], totals[HEADS][THREADS], sums[HEADS][THREADS * N];
    const auto sum_of = [&](int head, unsigned team, unsigned within) -> float& {
        return sums[head][bundle.before * N + team * tile_width + within];
    };
    Floats<N> queries[HEADS] = {};
    if (threadIdx.y == 0) {
#pragma unroll
        for (int head = 0; head < HEADS; ++head) {
            if (head < bundle.heads && has_columns) queries[head] = own_columns(q + head * p.q.head).floats();
        }
#pragma unroll
        for (int i = 0; i < HEADS * N; ++i) sum_of(i / N, 0, Columns::column(i % N)) = queries[i / N].lane[i % N];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < HEADS * N; ++i) queries[i / N].lane[i % N] = sum_of(i / N, 0, Columns::column(i % N));
    __syncthreads();

    Running<N, T> running[HEADS];
#pragma unroll
    for (int head = 0; head < HEADS; ++head) running[head].total = fits ? 0 : not_a_number;

    // All threads go round equally often, so that whole warps meet at the shuffles.
#pragma unroll 1
    for (unsigned first = begin; first < end; first += BATCH * blockDim.y) {
        cache.advance_to(first);
        // The tables are read first, so that no load of a key or value waits behind one.
        typename Cache::Place places[BATCH];
        // 0, or the score that masks a token past the end, or the one that spoils a token in no block.
        float forced[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const unsigned token = first + i * blockDim.y + threadIdx.y;
            places[i] = cache.find(token);
            forced[i] = token < end ? not_a_number : -infinity;
        }

        typename Columns::Values key[BATCH] = {}, value[BATCH] = {};
        const T* key_row[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (!cache.has(places[i])) continue;
            forced[i] = 0;
            key_row[i] = cache.key(places[i]);
            if (!has_columns) continue;
            key[i] = own_columns(key_row[i]);
            if constexpr (!Cache::IS_STAGED) value[i] = own_columns(cache.value(places[i]));
        }

        float scores[HEADS][BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
#pragma unroll
            for (int head = 0; head < HEADS; ++head) scores[head][i] = dot(queries[head], key[i].floats());
        }
        // A score needs the columns of the other tiles too. Only the kernels for one head are given such heads.
        if constexpr (HEADS == 1) {
#pragma unroll 1
            for (i64 other = threadIdx.x * N; gridDim.z > 1 && other < p.d; other += tile_width) {
                if (other == column) continue;
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    if (key_row[i]) scores[0][i] += dot(load<N>(q + other), load<N>(key_row[i] + other));
                }
            }
        }
#pragma unroll 1
        for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2) {
#pragma unroll
            for (int head = 0; head < HEADS; ++head) {
#pragma unroll
                for (int i = 0; i < BATCH; ++i) scores[head][i] += __shfl_xor_sync(0xffffffff, scores[head][i], distance);
            }
        }
        // Staged values are near, so they can wait for the keys' registers.
        if constexpr (Cache::IS_STAGED) {
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (has_columns && cache.has(places[i])) value[i] = own_columns(cache.value(places[i]));
            }
        }
#pragma unroll
        for (int head = 0; head < HEADS; ++head) {
#pragma unroll
            for (int i = 0; i < BATCH; ++i) scores[head][i] = forced[i] == 0 ? scores[head][i] * scale : forced[i];
            running[head].add(scores[head], value);
        }
    }

    const unsigned thread = bundle.before + bundle.members.rank;
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
        maxes[head][thread] = running[head].max;
        totals[head][thread] = running[head].total;
#pragma unroll
        for (int i = 0; i < N; ++i) sum_of(head, threadIdx.y, Columns::column(i)) = running[head].sum.lane[i];
    }
    __syncthreads();
    // The heads of a bundle are neighbours in y, so with one tile its threads write one span.
    const unsigned width = min(p.d - tile, (i64)tile_width);
#pragma unroll 1
    for (unsigned item = bundle.members.rank; item < bundle.heads * width; item += bundle.members.size) {
        const unsigned head = item / width, within = item % width;
        const Partial merged = merge<T>(blockDim.y, [&](unsigned team) {
            const unsigned leader = bundle.before + team * blockDim.x;
            return Partial{maxes[head][leader], totals[head][leader], sum_of(head, team, within)};
        });
        const i64 row = bundle.sequence * p.kv_heads * p.group + bundle.first_head + head;
        if (gridDim.y == 1) {
            y[row * p.d + tile + within] = finish<T>(merged, length);
        } else {
            const i64 part = row * gridDim.y + blockIdx.y;
            parts.sums[part * p.d + tile + within] = merged.sum;
            if (within == 0) parts.scales[part * gridDim.z + blockIdx.z] = {merged.max, merged.total};
        }
    }
}

#define ATTEND(T, NAME, CACHE, COLUMNS, N, HEADS)                                                              \
    extern "C" __global__ void __launch_bounds__(THREADS, 2)                                                   \
    NAME##_##T(const T* __restrict__ q, const T* __restrict__ keys, const T* __restrict__ values,              \
               const int* __restrict__ tables, const int* __restrict__ lengths, T* __restrict__ y,             \
               float* sums, float2* scales, const Problem problem, float scale) {                              \
        const Parts parts = {sums, scales};                                                                    \
        attend<CACHE<T>, COLUMNS<T, N>, N, HEADS>(q, keys, values, tables, lengths, y, parts, problem, scale); \
    }
