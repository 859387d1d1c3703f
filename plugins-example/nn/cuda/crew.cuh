// Lines that are too long for one block's shared memory. The gridDim.x blocks with the same blockIdx.y are a crew: each
// holds one piece of the crew's lines, so that those are still read once.
//
// The launch must be cooperative. src/cuda/crews.rs chooses it.
#pragma once

#include <cooperative_groups.h>

#include "row_tile.cuh"

constexpr int CREW_THREADS = 512;

// Where the blocks post their partial results. A sheet has a float for each line of each block. A block may post again
// before a slower one has read, so each of a tile's two reductions has its own, and the next round has two others.
struct Board {
    float* sheets;
    mutable unsigned sheet;

    __device__ Board(float* sheets, unsigned tile) : sheets(sheets), sheet(tile / gridDim.y % 2 * 2) {}

    // A line, and the threads that share it in this block. Its posts start at `first`, and lie `step` apart.
    struct Line {
        bool exists;
        unsigned first, step;
        Team team;
    };

    // Posts this block's value, waits for all others, and combines this thread's share of the crew's values.
    template <class F>
    __device__ float exchange(F f, float value, float neutral, unsigned lines, Line line) const {
        float* posts = sheets + (sheet++ * gridDim.y + blockIdx.y) * gridDim.x * lines + line.first;
        if (line.exists && line.team.rank == 0) posts[blockIdx.x * line.step] = value;
        cooperative_groups::this_grid().sync();
        value = neutral;
#pragma unroll 1
        for (unsigned block = line.team.rank; line.exists && block < gridDim.x; block += line.team.size) {
            value = f(value, posts[block * line.step]);
        }
        return value;
    }
};

// The crews take tiles in turn, and call work(fetch(stage, tile)) for each. The next tile arrives while they work, in the
// other half of the shared memory that `kept` leaves. All go round equally often, so a tile past the last must be empty.
template <class Fetch, class Work>
__device__ void each_round(i64 tiles, Stage kept, Fetch fetch, Work work) {
    unsigned bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    const unsigned half = (bytes - kept.used) / 2;
    unsigned offset = 0;
    auto next = fetch(kept, blockIdx.y);
#pragma unroll 1
    for (i64 first = 0; first < tiles; first += gridDim.y) {
        const auto fetched = next;
        wait_for_fetches();
        offset = half - offset;
        next = fetch(Stage(kept.used + offset), first + gridDim.y + blockIdx.y);
        work(fetched);
    }
}

// A block's columns of up to blockDim.y rows.
struct RowPiece : RowTile {
    Board board;

    static __device__ i64 tiles(i64 rows) { return (rows + blockDim.y - 1) / blockDim.y; }

    // `most_width` is a multiple of a pack.
    __device__ RowPiece(float* sheets, i64 tile, i64 all_rows, i64 row_length, unsigned most_width)
        : RowTile(tile * blockDim.y, max(all_rows, tile * blockDim.y), most_width), board(sheets, tile) {
        length = row_length;
        left = blockIdx.x * most_width;
        start = first * length + left;
        width = min(length - left, most_width);
        // So that each row is aligned as it is in global memory.
        pitch = width + (length - width) % LANES<f16>;
    }

    template <class T>
    __device__ T* fetch(Stage& stage, const T* tensor) const {
        T* staged = stage.like(tensor + start, blockDim.y * pitch);
        if (has_row()) ::fetch(staged + threadIdx.y * pitch, tensor + own_start(), width, Team::row());
        return staged;
    }

    template <class T>
    __device__ void put(T* tensor, const T* staged) const {
        if (has_row()) ::put(tensor + own_start(), staged + threadIdx.y * pitch, width, Team::row());
    }

    template <class F>
    __device__ float reduce(F f, float value, float neutral) const {
        const Board::Line line = {has_row(), threadIdx.y * gridDim.x, 1, Team::row()};
        return reduce_row(f, board.exchange(f, reduce_row(f, value, neutral), neutral, blockDim.y, line), neutral);
    }

    __device__ i64 own_start() const { return start + (i64)threadIdx.y * length; }
};

// A norm of long rows. Each block keeps its columns of `all.weight`, and `Fetched` brings and finishes each of its pieces.
template <class Fetched, class Tensors>
__device__ void norm_by_crews(const Tensors& all, float* board, i64 rows, i64 d, unsigned width, float eps) {
    const auto piece = [&](i64 tile) { return RowPiece(board, tile, rows, d, width); };
    Stage kept;
    const auto* weights = piece(0).fetch_columns(kept, all.weight);
    each_round(RowPiece::tiles(rows), kept,
               [&](Stage stage, i64 tile) { return Fetched(stage, piece(tile), all); },
               [&](const Fetched& fetched) { fetched.write_results(all, weights, eps); });
}
