// The kernels that read the caches where they lie, and the one that joins the parts of sequences.
#include "attention.cuh"

// There is a thread for each element of y.
template <class T>
__device__ void merge_parts(Parts parts, const int* __restrict__ lengths, T* __restrict__ y, i64 elements, i64 heads,
                            i64 count, i64 d, i64 tile_width) {
    const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x, row = at / d, column = at % d;
    if (at >= elements) return;
    const i64 tiles = (d + tile_width - 1) / tile_width;
    const float* sums = parts.sums + row * count * d + column;
    const float2* scales = parts.scales + row * count * tiles + column / tile_width;
    const Partial whole = merge<T>(count, [&](unsigned part) {
        const float2 scale = scales[part * tiles];
        return Partial{scale.x, scale.y, sums[part * d]};
    });
    y[at] = finish<T>(whole, lengths[row / heads]);
}

#define PAGED_ATTENTION(T)                                                                                         \
    ATTEND(T, attend_one_head, PagedCache, Packed, LANES<T>, 1)                                                    \
    ATTEND(T, attend_four_heads, PagedCache, Packed, LANES<T>, 4)                                                  \
    ATTEND(T, attend_eight_heads, PagedCache, Packed, LANES<T>, 8)                                                 \
    ATTEND(T, attend_unaligned, PagedCache, Packed, 1, 1)                                                          \
    extern "C" __global__ void                                                                                     \
    merge_parts_##T(float* sums, float2* scales, const int* __restrict__ lengths, T* __restrict__ y, i64 elements, \
                    i64 heads, i64 count, i64 d, i64 tile_width) {                                                 \
        merge_parts({sums, scales}, lengths, y, elements, heads, count, d, tile_width);                            \
    }

FOR_EACH_DTYPE(PAGED_ATTENTION)
