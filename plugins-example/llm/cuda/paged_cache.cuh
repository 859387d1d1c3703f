// Two ways for attention to reach a token's key and value: where they lie, or through shared memory.
#pragma once

#include "../../nn/cuda/tile.cuh"
#include "strides.cuh"

constexpr int THREADS = 128;

// Its twin is in src/paged_attention/cuda.rs.
struct Problem {
    HeadStrides q;
    CacheStrides keys, values;
    i64 table_stride, table_width, blocks, block_size, kv_heads, group, d;
    // The rest is for a StagedCache. A thread block takes this many KV heads, and bundles of each one's query heads.
    i64 staged_heads, staged_bundles, staged_tokens;
    // Whether those heads of a page's tokens lie one after the other, in both caches.
    i64 has_dense_pages;
};

// The KV heads of a thread block, and which of them is this thread's.
struct KvHeads {
    unsigned first, count, own;
};

// The tokens short of `end` of one sequence, in global memory.
template <class T>
struct PagedCache {
    static constexpr bool IS_STAGED = false;
    const Problem& p;
    const T *keys, *values;
    const int* table;
    unsigned block_size, end;

    struct Place {
        int block;
        unsigned slot;
    };

    __device__ PagedCache(const Problem& p, const T* keys, const T* values, KvHeads heads, const int* table,
                          unsigned block_size, unsigned end)
        : p(p),
          keys(keys + heads.first * p.keys.head),
          values(values + heads.first * p.values.head),
          table(table),
          block_size(block_size),
          end(end) {}

    __device__ void advance_to(unsigned) {}

    __device__ Place find(unsigned token) const {
        const unsigned page = token / block_size;
        return {token < end ? table[page] : -1, token - page * block_size};
    }

    __device__ bool has(Place place) const { return place.block >= 0 && place.block < p.blocks; }
    __device__ const T* key(Place place) const { return keys + place.block * p.keys.block + place.slot * p.keys.slot; }
    __device__ const T* value(Place place) const {
        return values + place.block * p.values.block + place.slot * p.values.slot;
    }
};

// For several bundles of query heads that need the same rows, and for KV heads that share sectors with their neighbours.
// The thread block fetches up to THREADS tokens at a time, each run of neighbouring ones as one span.
template <class T>
struct StagedCache {
    static constexpr bool IS_STAGED = true;
    PagedCache<T> paged;
    // `span` is a token's elements, and `own` is where the thread's head starts among those.
    unsigned span, own, first = 0, next = 0;

    // A token's offsets in shared memory, which are negative if it has none.
    struct alignas(8) Place {
        int key, value;
    };

    struct Entry {
        const T *key, *value;
        Place place;
        // How many elements to fetch from here. Only the first token of a run has any.
        unsigned run;
    };

    __device__ StagedCache(const Problem& p, const T* keys, const T* values, KvHeads heads, const int* table,
                           unsigned block_size, unsigned end)
        : paged(p, keys, values, heads, table, block_size, end), span(heads.count * p.d), own(heads.own * p.d) {}

    static __device__ Entry* entries() {
        __shared__ Entry of_token[THREADS];
        return of_token;
    }

    static __device__ T* stage() { return reinterpret_cast<T*>(dynamic_shared); }

    // Each run has a pack to spare, so that it can be aligned as it is in global memory.
    __device__ Entry entry_of(unsigned number) const {
        const unsigned token = first + number;
        const auto source = paged.find(token);
        if (!paged.has(source)) return {nullptr, nullptr, {-1, -1}, 0};
        const unsigned longest_run = paged.p.has_dense_pages ? paged.block_size : 1;
        const unsigned runs_before = token / longest_run - first / longest_run, within = token % longest_run;
        const auto offset_like = [=](const T* global) {
            const unsigned skew = ((size_t)global / sizeof(T) - number * span) % LANES<T>;
            return int(number * span + runs_before * LANES<T> + skew);
        };
        const int keys_room = Stage::room<T>(paged.p.staged_tokens * (span + LANES<T>)) / sizeof(T);
        const unsigned run = number == 0 || within == 0 ? min(longest_run - within, min(paged.end, next) - token) : 0;
        const T *key = paged.key(source), *value = paged.value(source);
        return {key, value, {offset_like(key), keys_room + offset_like(value)}, run * span};
    }

    // All threads call it together, with the first token of each batch.
    __device__ void advance_to(unsigned token) {
        if (token < next) return;
        const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        const unsigned count = paged.p.staged_tokens;
        first = token;
        next = token + count;
        __syncthreads();
        if (thread < count) entries()[thread] = entry_of(thread);
        __syncthreads();
        const Team warp = {thread % 32, 32};
#pragma unroll 1
        for (unsigned number = thread / 32; number < count; number += THREADS / 32) {
            const Entry& entry = entries()[number];
            if (entry.run == 0) continue;
            fetch(stage() + entry.place.key, entry.key, entry.run, warp);
            fetch(stage() + entry.place.value, entry.value, entry.run, warp);
        }
        wait_for_fetches();
    }

    __device__ Place find(unsigned token) const { return entries()[token - first].place; }
    __device__ bool has(Place place) const { return place.key >= 0; }
    __device__ const T* key(Place place) const { return stage() + place.key + own; }
    __device__ const T* value(Place place) const { return stage() + place.value + own; }
};
